"""`pyggml inspect`."""

from __future__ import annotations

import json
import math
from collections import Counter
from typing import Annotated, Any

from typer import Option

import pyggml as gg
from pyggml.cli.options import ModelOptions, Source
from pyggml.cli.terminal import show, size
from pyggml.formats import open_model


def inspect(
    source: Source,
    options: ModelOptions,
    as_json: Annotated[bool, Option("--json", help="Write JSON, with every value in full.")] = False,
) -> None:
    """Show a model's metadata and tensors, and the memory that its weights and KV cache take."""
    from pyggml.runtime.embed.encoder import is_encoder
    from pyggml.runtime.loaded import is_draft_head

    files = open_model(source, quantize=options.quantize)
    report: dict[str, Any] = {
        "name": files.name,
        "metadata": files.metadata,
        "tensors": [
            {"name": name, "type": tensor.type.name, "ne": list(tensor.ne), "bytes": tensor.nbytes}
            for name, tensor in files.tensors.items()
        ],
        "n_params": sum(math.prod(tensor.ne) for tensor in files.tensors.values()),
        "weights_bytes": sum(tensor.nbytes for tensor in files.tensors.values()),
        "sees": False,
        "draft_head": False,
    }
    try:
        if is_encoder(files):
            gg.Encoder(source).close()
            report |= {"n_ctx": None, "kv_cache_bytes": 0, "error": None}
        elif is_draft_head(files):
            report |= {"n_ctx": None, "kv_cache_bytes": 0, "error": None, "draft_head": True}
        else:
            model = options.load(source)
            report["draft_head"] = model.draft_head is not None
            report |= _cache(model, options) | {"sees": model.sees, "error": None}
    except gg.ModelError as error:  # a file that we cannot run is still worth looking at
        report |= {"n_ctx": None, "kv_cache_bytes": None, "error": str(error)}
    if as_json:
        show(json.dumps(_finite(report), indent=2) + "\n")
    else:
        show(_as_text(report))


def _cache(model: gg.Model, options: ModelOptions) -> dict[str, int]:
    settings = {key: value for key, value in options.context.items() if key not in ("n_threads", "flash_attn")}
    if "n_ctx" not in settings:  # the size that the other commands would choose
        settings["n_ctx"] = model.context(**settings).n_ctx
    return {"n_ctx": settings["n_ctx"], "kv_cache_bytes": sum(model.cache_bytes(**settings))}


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as strings."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], float):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def _as_text(report: dict[str, Any]) -> str:
    lines = ["Metadata"]
    for key, value in report["metadata"].items():
        lines.append(f"  {key:<48} {_brief(value)}")

    lines += ["", "Tensors"]
    by_type: Counter[str] = Counter()
    for tensor in report["tensors"]:
        lines.append(f"  {tensor['name']:<40} {tensor['type']:<7} {tensor['ne']!s:<22} {size(tensor['bytes']):>11}")
        by_type[tensor["type"]] += tensor["bytes"]

    types = ", ".join(f"{name} {size(n_bytes)}" for name, n_bytes in by_type.most_common())
    lines += ["", report["name"], f"  parameters  {report['n_params']:,}"]
    lines.append(f"  weights     {size(report['weights_bytes'])} ({types})")
    if report["error"]:
        lines.append(f"  pyggml cannot run it: {report['error']}")
    elif report["n_ctx"]:
        lines.append(f"  KV cache    {size(report['kv_cache_bytes'])} for {report['n_ctx']:,} tokens")
        lines.append(f"  together    {size(report['weights_bytes'] + report['kv_cache_bytes'])}")
    if report["draft_head"]:
        use = (
            "yes, and it drafts by default" if report["n_ctx"] else "that is all it is: give it as -md, with its model"
        )
        lines.append(f"  draft head  {use}")
    if report["sees"]:
        lines.append("  pictures    yes, with a vision tower that these figures leave out")
    return "\n".join(lines) + "\n"


def _brief(value: Any) -> str:
    if isinstance(value, list):
        items = ", ".join(map(_brief, value[:5]))
        return f"[{items}]" if len(value) <= 5 else f"[{items}, ...] ({len(value):,} items)"
    if isinstance(value, str) and len(value) > 60:
        return f"{value[:60]!r}... ({len(value):,} characters)"
    return f"{value:.7g}" if isinstance(value, float) else repr(value)
