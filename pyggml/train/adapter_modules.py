"""Find the checkpoint's projections in a network, even if the model came as a GGUF file.

Nothing here knows a family's order of rows. The rows' numbers take the way that a loaded adapter's B takes, through
`Checkpoint.row_order`, the family's upgrade and `Weights.split`, and arrive at the layers that they belong to.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pyggml.errors import ModelError
from pyggml.formats import ModelFiles, StoredTensor, families
from pyggml.formats.hf.checkpoint import Checkpoint, Order
from pyggml.nn.survey import Survey
from pyggml.runtime.loaded import LoadedModel, files_of

ALL_LINEAR = "all-linear"
Rows = NDArray[np.intp]

_ROUTER = ".ffn_gate_inp"


@dataclass(frozen=True)
class Module:
    """A projection under transformers' name, from `n_in` to `n_out` values.

    `layers` has the network's weights that are made of it, each with the rows that it holds. All have these `columns`.
    """

    name: str
    n_in: int
    n_out: int
    columns: Order
    layers: dict[str, Rows]


def modules_of(model: LoadedModel) -> list[Module]:
    """The projections of the blocks that can be trained, in the order in which the network makes them.

    Routers and experts are not among them, nor is a matrix that no linear layer holds, such as MLA's `kv_b_proj`.
    """
    files = files_of(model)
    translation = families.translation_of(files)
    blocks = _blocks_module(model, translation)
    survey = Survey(files)
    unclaimed = {name for name in survey.layers if _ROUTER not in name}
    modules = []
    for index in range(model.n_layer):
        prefix = f"blk.{index}."
        in_block = [name.removeprefix(prefix).removesuffix(".weight") for name in unclaimed if name.startswith(prefix)]
        for tail in translation.modules(in_block):
            module = _traced(f"{blocks}.{index}.{tail}", files, translation, survey)
            if module is None or not unclaimed.issuperset(module.layers):
                continue
            unclaimed.difference_update(module.layers)
            modules.append(module)
    places = {name: place for place, name in enumerate(survey.layers)}
    return sorted(modules, key=lambda module: min(places[name] for name in module.layers))


def chosen(modules: list[Module], targets: str | Sequence[str] | None, model_name: str) -> list[Module]:
    """As in PEFT, a target is a module's name or a dotted tail of it. Each must name a module."""
    if not modules:
        raise ModelError(f"{model_name} has no projection whose name in a checkpoint is known, so none can be trained")
    if targets is None:
        return modules
    tails = [targets] if isinstance(targets, str) else list(targets)
    if tails == [ALL_LINEAR]:
        return modules

    def is_named(module: Module, tail: str) -> bool:
        return f".{module.name}".endswith(f".{tail}")

    choices = ", ".join(dict.fromkeys(module.name.rpartition(".")[2] for module in modules))
    if not tails:
        raise ValueError(f"targets is empty; choose from {choices}")
    for tail in tails:
        if not any(is_named(module, tail) for module in modules):
            raise ValueError(f"{model_name} has no {tail!r:.80} that can be trained; choose targets from {choices}")
    return [module for module in modules if any(is_named(module, tail) for tail in tails)]


def _blocks_module(model: LoadedModel, translation: Checkpoint) -> str:
    """The name of the blocks' list. Whether a GGUF file's checkpoint had a tower must be inferred."""
    files = files_of(model)
    if files.folder:
        return translation.blocks_beside_tower if "text_config" in translation.config else translation.blocks
    if model.sees or translation.is_published_with_tower():
        return families.translation_of(files, with_tower=True).blocks_beside_tower
    return translation.blocks


def _traced(name: str, files: ModelFiles, translation: Checkpoint, survey: Survey) -> Module | None:
    """The module of that name, or None if the model lacks it."""
    weight = translation.gguf_name(f"{name}.weight")
    block, _, stem = weight.removesuffix(".weight").rpartition(".")
    sizes = _sizes(weight, survey)
    parts = [_sizes(f"{block}.{part}.weight", survey) for part in translation.cut_up.get(stem, ())]
    if sizes:
        n_in, n_out = sizes
    elif parts and all(parts):
        n_in = parts[0][0]
        n_out = sum(part[1] for part in parts)
    else:
        return None

    order = translation.row_order(weight, n_out)
    rows = np.arange(n_out) if order is None else order
    layers = {weight: rows} if sizes else _cut_by_upgrade(files, weight, rows)
    for fused, _, selections in survey.splits:
        if fused in layers:
            whole = layers.pop(fused)
            layers |= {part: whole[selection] for part, selection in selections.items()}
    return Module(name, n_in, n_out, translation.column_order(weight, n_in), layers)


def _sizes(weight: str, survey: Survey) -> tuple[int, ...]:
    """`(n_in, n_out)` before any split, or nothing if no layer is made of such a weight."""
    fused_sizes = (ne for fused, ne, _ in survey.splits if fused == weight)
    return next(fused_sizes, survey.layers.get(weight, ()))


def _cut_by_upgrade(files: ModelFiles, weight: str, rows: Rows) -> dict[str, Rows]:
    """What the family's upgrade makes of a matrix whose one column holds these numbers."""
    numbers = StoredTensor.of(rows[:, None])
    parts = families.upgraded(replace(files, tensors={weight: numbers})).tensors
    return {name: part.floats().reshape(-1).astype(np.intp) for name, part in parts.items()}
