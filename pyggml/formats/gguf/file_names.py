"""Choose a model among the files of a folder or a repository, by their names."""

from __future__ import annotations

import re
from collections.abc import Iterable

from pyggml.errors import ModelError
from pyggml.formats.gguf.reader import SPLIT_SUFFIX, split_names

DEFAULT_TAG = "Q4_K_M"
HEAD_TAG = "mtp"  # names the draft head that lies beside a model

# Hidden files, such as macOS's ._NAME; vision projectors, importance matrices and draft heads, which lie beside models.
_NOT_A_MODEL = re.compile(
    r"(^|/)(\.|__macosx/|(mtp|eagle3|dflash|dspark)[-_/])|mmproj|(^|/)imatrix[^/]*$|[-._]imatrix\.gguf$", re.IGNORECASE
)
_ASSISTANT = r"gemma-?4-[^/]{0,40}-(it|qat)-assistant"
# A draft head if it lies beside a model. "MTP" in capitals is the usual name of a whole model with such a head.
_MAYBE_A_HEAD = re.compile(rf"([-._](mtp|(?i:eagle3|dflash|dspark))|(?i:{_ASSISTANT}))[-._][^/]*$")
_HEAD = re.compile(rf"((^|/)mtp[-_/]|{_ASSISTANT}).*\.gguf$", re.IGNORECASE)  # of the kind that can be run
_TYPE = re.compile(r"(?<![a-z0-9])(ud-)?([it]?q\d|b?fp?(16|32)|mxfp4)", re.IGNORECASE)
_QUANTIZED = re.compile(r"i?q\d_.*imatrix\.gguf$", re.IGNORECASE)  # a model that was made with such a matrix


def gguf_models(names: Iterable[str]) -> list[str]:
    """The names of the models' files, with the first part standing for a split one."""
    files = [name for name in names if name.lower().endswith(".gguf")]
    models = {split_names(name)[0] for name in files if not _NOT_A_MODEL.search(_QUANTIZED.sub("", name))}
    return sorted({name for name in models if not _MAYBE_A_HEAD.search(name)} or models)


def gguf_heads(names: Iterable[str]) -> list[str]:
    """The names of the draft heads' files, in the order in which they are preferred."""
    heads = [name for name in names if _HEAD.search(name) and not re.search(r"(^|/)\.", name)]
    return sorted(heads, key=lambda name: ("q8_0" not in name.lower(), len(name), name))


def choose_head(names: Iterable[str], tag: str) -> str | None:
    """The draft head that a tag names: `mtp`, `mtp-` and a type, or the file's own name."""
    wanted = tag.lower().removesuffix(".gguf")
    heads = gguf_heads(names)
    named = [name for name in heads if name.lower().rpartition("/")[2] == f"{wanted}.gguf"]
    if tag == HEAD_TAG:
        named = heads
    elif tag.startswith(f"{HEAD_TAG}-"):  # in capitals, it is part of a whole model's name
        named += _stems_before(wanted.removeprefix(f"{HEAD_TAG}-"), heads)
    return named[0] if named else None


def choose_gguf(names: Iterable[str], tag: str | None, origin: object) -> str:
    """The first part of the model that `tag` names. With no tag: the only model, or else the Q4_K_M one."""
    names = list(names)
    if tag and (head := choose_head(names, tag)):
        return head
    models = gguf_models(names)
    if not models and gguf_heads(names):
        raise ModelError(f"{origin} has only draft heads; choose one of: {', '.join(gguf_heads(names))}")
    if not models:
        raise ModelError(f"{origin} has no GGUF file" + ("" if tag else " and no safetensors checkpoint"))
    if not tag and len(models) == 1:
        return models[0]
    tag = tag or DEFAULT_TAG
    stems = _stems_before(tag, models)
    if not stems:
        raise ModelError(f"{origin} has no {tag} file; choose one of: {', '.join(models)}")
    plain = min(stems, key=len)
    same_model = (stems[plain], f"{stems[plain]}-ud")  # UD: the same, mixed otherwise
    if any(stem not in same_model for stem in stems.values()):
        raise ModelError(f"{origin} has several {tag} files; choose one of: {', '.join(stems)}")
    return plain


def tags_for(name: str) -> list[str]:
    """The tags that may name a file, from the shortest: "Q8_0", "1B-Q8_0" and "Smol-1B-Q8_0" for Smol-1B-Q8_0.gguf."""
    stem = SPLIT_SUFFIX.sub(".gguf", name).rpartition("/")[2][: -len(".gguf")]
    starts = [0, *(separator.end() for separator in re.finditer("[-.]", stem))]
    types = list(_TYPE.finditer(stem))
    if not types:
        return [stem]
    last_type = types[-1].start()
    return [stem[start:] for start in sorted({*starts, last_type}, reverse=True) if start <= last_type]


def _stems_before(tag: str, models: list[str]) -> dict[str, str]:
    """For each file that ends in the tag, what comes before it: "smol" for Q8_0/Smol-Q8_0.gguf."""
    wanted = re.escape(tag.lower().removesuffix(".gguf"))
    ending = re.compile(rf"(?:(.*)[-._/])?{wanted}\.gguf")
    stems = {}
    for name in models:
        unsplit = SPLIT_SUFFIX.sub(".gguf", name)
        if match := ending.fullmatch(unsplit.lower()):
            stems[name] = (match[1] or "").rpartition("/")[2]
    return stems
