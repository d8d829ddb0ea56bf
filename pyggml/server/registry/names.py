"""Which model a name means. A name is only ever compared: it never becomes a path or an address."""

from __future__ import annotations

import os
from collections.abc import Sequence

from pyggml.api import ApiError
from pyggml.formats.stores import ollama
from pyggml.server.registry.sources import Source

_SITES = ("https://", "hf.co/", "huggingface.co/", "registry.ollama.ai/", "ollama.com/", "library/")
_MAX_LISTED_CHARACTERS = 4000


def matching(name: str, sources: Sequence[Source]) -> list[Source]:
    """Those that fit best: by the very name, by the source as given, by another spelling, or by a shorter form."""
    plain = _plain(name)
    return (
        [source for source in sources if name == source.name]
        or [source for source in sources if name == source.given]
        or [source for source in sources if plain in (_plain(source.name), _plain(source.given))]
        or [source for source in sources if plain in _short_forms(source)]
    )


def not_found(problem: str, sources: Sequence[Source], status: int = 404) -> ApiError:
    """The refusal, with the names to choose from."""
    names = ", ".join(source.name for source in sources)
    advice = f"choose one of {names:.{_MAX_LISTED_CHARACTERS}}"
    if not sources:
        advice = "the server has no models yet; get one with `pyggml pull`"
    return ApiError(status, f"{problem}: {advice}", code="model_not_found", param="model")


def _plain(name: str) -> str:
    """Without what clients add or leave out at will."""
    name = name.lower().removeprefix(ollama.PREFIX)
    for site in _SITES:
        name = name.removeprefix(site)
    return name.removesuffix(":latest").removesuffix(".gguf")


def _short_forms(source: Source) -> set[str]:
    """For owner/name:Q4_K_M, also name:Q4_K_M, owner/name and name. To Ollama, a name with no tag means only latest."""
    if source.given.startswith(ollama.PREFIX):
        return set()
    whole = _plain(source.given)
    forms = {whole, os.path.basename(whole)}
    return (forms | {form.partition(":")[0] for form in forms}) - {""}
