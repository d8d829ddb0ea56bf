"""A model's weights and settings, checked as an architecture asks for them."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from pyggml.errors import ModelError
from pyggml.formats import ModelFiles
from pyggml.formats.lora.adapters import merged
from pyggml.formats.settings import Settings
from pyggml.formats.stored import Selection, StoredTensor, keeps_precision
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32, Q8_0, REALS

T = TypeVar("T", int, float, bool, str)
Factors = tuple[StoredTensor, StoredTensor]

_OTHER_MODELS = ("v.", "a.", "mm.", "mtp.")  # vision and audio towers, their projectors, and a model for drafts

# Settings that change a model's arithmetic, and the values with which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0,),
    "attention.scale": (0,),
    "attention.temperature_scale": (0,),
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0, 1),
    "router_logit_softcapping": (0,),
    "swiglu_clamp": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
}


class Weights:
    """Weights under GGUF's names, and settings under GGUF's keys without the architecture's prefix.

    Whatever is missing, has another shape or is of the wrong kind raises `ModelError`. No weight is read here.
    In the weights of a block, `index` is its number, and a setting that lists a value for each block gives its own.
    """

    def __init__(self, files: ModelFiles, *, repack: bool = True) -> None:
        self.index: int | None = None
        self._tensors = dict(files.tensors)
        self._repack = repack
        self._settings = Settings(files.metadata, files.name)
        self._architecture = self._settings.get("general.architecture", str)
        self._prefix = ""
        self._leaves: dict[tuple[StoredTensor, Factors | None], Tensor] = {}
        self._rounded: dict[StoredTensor, StoredTensor] = {}
        self._given_factors: Mapping[str, tuple[Tensor, Tensor]] = {}
        self._used: set[str] = set()
        self._keys_read: set[str] = set()

    def block(self, index: int) -> Weights:
        """The weights of one block, so that `attn_q.weight` means `blk.<index>.attn_q.weight`."""
        block = copy.copy(self)
        block.index = index
        block._prefix = f"blk.{index}."
        return block

    def __contains__(self, name: str) -> bool:
        return self._find(name) in self._tensors

    def _find(self, name: str) -> str:
        """The full name: of this block's own weight, or else of one that all blocks share."""
        own = self._prefix + name
        is_shared = own not in self._tensors and name in self._tensors
        return name if is_shared else own

    def ne(self, name: str) -> tuple[int, ...]:
        """The four sizes of a weight."""
        if name not in self:
            raise self.error(f"the weight {self._find(name)} is missing")
        return (*self._tensors[self._find(name)].ne, 1, 1, 1)[:4]

    def tensor(self, name: str, *ne: int, adapted: bool = True) -> Tensor:
        """The weight, which must have these sizes, as a read-only leaf. Vectors, biases and routers come as F32.

        An adapter's change is merged into it. A layer that can apply `factors` instead turns `adapted` off.
        """
        found = self.ne(name)
        name = self._find(name)
        stored = self._tensors[name]
        if found != (*ne, 1, 1, 1)[:4] or not all(ne):
            raise self.error(f"{name} has sizes {list(stored.ne)}, but the metadata implies {list(ne)}")
        if stored.type not in REALS:
            raise self.error(f"{name} is of type {stored.type}, which cannot be a weight")
        self._used.add(name)
        factors = self._factors(name, ne) if adapted or self._merges(name) else None
        return self._leaf(name, stored.reshaped(*ne), factors)

    def factors(self, name: str, *ne: int) -> tuple[Tensor, Tensor] | None:
        """An adapter's A `[n_in, r]` and B `[r, n_out]` for a weight of these sizes, whose output gains `B(A(x))`.

        None if there is no adapter, or `tensor` merges it anyway.
        """
        name = self._find(name)
        if name in self._given_factors:
            return self._given_factors[name]
        factors = self._factors(name, ne)
        if factors is None or self._merges(name):
            return None
        a, b = factors
        if name in self._tensors and self._tensors[name].type.is_quantized:  # such a layer rounds its input anyway
            a = self._rounded.setdefault(a, a.converted(Q8_0))
        return self._leaf(f"{name}.lora_a", a), self._leaf(f"{name}.lora_b", b)

    def _merges(self, name: str) -> bool:
        """Floats that are copied anyway take an adapter at no cost. Quantized weights would grow, or lose it."""
        return self._repack and name in self._tensors and not self._tensors[name].type.is_quantized

    def _factors(self, name: str, ne: tuple[int, ...]) -> Factors | None:
        a = self._tensors.get(f"{name}.lora_a")
        b = self._tensors.get(f"{name}.lora_b")
        if a is None or b is None:
            return None
        sizes = (a.ne[0], *b.ne[1:])
        if sizes != ne or a.ne[1:] != (b.ne[0], *ne[2:]):
            raise self.error(f"the adapter does not fit: it changes {list(sizes)} of {name}, which is {list(ne)}")
        self._used.update((f"{name}.lora_a", f"{name}.lora_b"))
        return a, b

    def _leaf(self, name: str, stored: StoredTensor, factors: Factors | None = None) -> Tensor:
        """One for all who ask, so that a weight is packed once."""
        key = (stored, factors)
        if key not in self._leaves:
            if factors:
                stored = merged(stored, *factors)
            if keeps_precision(name, stored) and stored.type is not F32:
                stored = stored.mapped(lambda values: values)
            self._leaves[key] = stored.leaf(name, repack=self._repack)
        return self._leaves[key]

    def tie(self, name: str, to: str) -> None:
        """If the model lacks the weight `name`, lets `to` serve as it. An adapter still changes each by itself."""
        if name not in self and to in self:
            self._tensors[self._prefix + name] = self._tensors[self._find(to)]

    def optional(self, name: str, *ne: int) -> Tensor | None:
        """As `tensor`, or None if the model has no such weight."""
        return self.tensor(name, *ne) if name in self else None

    def split(self, name: str, *, groups: int = 1, **parts: int) -> None:
        """If the model has the fused layer `name`, presents it as `parts`, each with so many of its rows.

        With `groups`, the parts take turns that many times, as when each head has a query and then a gate.
        """
        is_split = any(part != name and f"{part}.weight" in self for part in parts)
        if f"{name}.weight" not in self or is_split:
            return
        n_rows = groups * sum(parts.values())
        # The dimension that holds the rows. An adapter's A has none, so every part gets all of it.
        for suffix, dim in (("weight", 1), ("bias", 0), ("weight.lora_b", 1), ("weight.lora_a", None)):
            fused = self._tensors.pop(f"{self._prefix}{name}.{suffix}", None)
            if fused is None:
                continue
            cuts_blocks = dim == 0 and fused.type.is_quantized
            if dim is not None and (fused.ne[dim:] != (n_rows,) or cuts_blocks):
                found = f"{self._prefix}{name}.{suffix} is {fused.type} {list(fused.ne)}"
                cause = "the adapter does not fit: " if "lora" in suffix else ""
                raise self.error(f"{cause}{found}, but the metadata implies {n_rows} rows")
            for part, rows in rows_of_parts(parts, groups).items():
                key = f"{self._prefix}{part}.{suffix}"
                if key in self._tensors:
                    raise self.error(f"{key} is there twice: by itself, and as a part of {name}")
                self._tensors[key] = fused if dim is None else fused.take(rows, dim)

    def ignore(self, *names: str) -> None:
        """Lets the model have these weights or settings, which the architecture is right not to use."""
        for name in names:
            self._keys_read.add(name)
            self._used.update(self._prefix + name + factor for factor in ("", ".lora_a", ".lora_b"))

    def setting(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A setting of that kind; numbers are finite and not negative. Without a default it must be present."""
        return self._holding(key).get(f"{self._architecture}.{key}", kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        """A setting that is a whole number above zero."""
        return self._holding(key).size(f"{self._architecture}.{key}", default)

    def flag(self, key: str, default: bool) -> bool:
        """A setting that is true or false, which files also write as 1 or 0."""
        value = self._holding(key).values.get(f"{self._architecture}.{key}")
        if type(value) is int and value in (0, 1):
            return bool(value)
        return self.setting(key, bool, default)

    def unchecked(self, key: str) -> Any:
        """A setting as the file has it, or None."""
        return self._holding(key).values.get(f"{self._architecture}.{key}")

    def _holding(self, key: str) -> Settings:
        """Settings in which the key has one value: of a list, this block's."""
        self._keys_read.add(key)
        name = f"{self._architecture}.{key}"
        value = self._settings.values.get(name)
        if self.index is None or not isinstance(value, list | np.ndarray):
            return self._settings
        n_blocks = self._settings.size(f"{self._architecture}.block_count")
        if len(value) != n_blocks:
            raise self.error(f"{key} has {len(value)} entries for {n_blocks} blocks")
        return Settings({name: np.asarray(value[self.index]).tolist()}, self._settings.origin)

    def window(self, index: int, *, period: int = 0, default: int = 0, full_first: bool = False) -> int | None:
        """The window of a block, or None if it sees everything.

        Unless the file has a pattern of its own, the last block of each `period` sees everything, or with
        `full_first` the first.
        """
        key = "attention.sliding_window_pattern"
        if isinstance(self._settings.values.get(f"{self._architecture}.{key}"), list | np.ndarray):
            windowed = self.block(index).flag(key, True)
        else:
            period = self.setting(key, int, period)
            full_at = 0 if full_first else period - 1
            windowed = not period or index % period != full_at
        if not windowed:
            return None
        return self.setting("attention.sliding_window", int, default) or None

    def error(self, reason: str) -> ModelError:
        """An error that names the model."""
        return self._settings.error(reason)


def with_factors(weights: Weights, factors: Mapping[str, tuple[Tensor, Tensor]]) -> Weights:
    """The same leaves, for a second network whose layers take these `factors`, by their weights' full names."""
    adapted = copy.copy(weights)
    adapted._given_factors = factors
    return adapted


def rows_of_parts(parts: dict[str, int], groups: int) -> dict[str, Selection]:
    """Which rows of a fused matrix each part has, when parts of these sizes take turns `groups` times."""
    selections: dict[str, Selection] = {}
    start = 0
    for part, n in parts.items():
        in_group = slice(start, start + n)
        if groups == 1:
            selections[part] = in_group  # which needs no copy
        else:
            rows = np.arange(groups * sum(parts.values())).reshape(groups, -1)
            selections[part] = rows[:, in_group].reshape(-1)
        start += n
    return selections


def refuse_leftovers(weights: Weights) -> None:
    """A weight or setting that the architecture did not ask for would be ignored, and the results would be wrong."""
    _refuse_unused_weights(weights)
    _refuse_unread_settings(weights)


def _refuse_unused_weights(weights: Weights) -> None:
    architecture = weights._architecture
    n_blocks = weights.size("block_count")
    n_draft = weights.setting("nextn_predict_layers", int, 0)

    def is_spare(name: str) -> bool:
        block = re.match(r"blk\.(\d{1,10})\.", name)
        is_draft = block and n_blocks - n_draft <= int(block[1]) < n_blocks  # it only guesses tokens further ahead
        return bool(is_draft) or name.startswith(_OTHER_MODELS) or not weights._tensors[name].nbytes

    unused = [name for name in weights._tensors if name not in weights._used and not is_spare(name)]
    if unused and all(".lora_" in name for name in unused):
        changed = unused[0].rpartition(".")[0]
        raise weights.error(f"the adapter does not fit: it changes {changed!r:.80}, which the model lacks")
    if unused:
        raise weights.error(
            f"{architecture} with {n_blocks} blocks has no use for {len(unused)} of the weights, such as "
            f"{unused[0]!r:.80}; the metadata is wrong, or this variant is not supported"
        )


def _refuse_unread_settings(weights: Weights) -> None:
    architecture = weights._architecture
    for key in _NEUTRAL.keys() - weights._keys_read:
        value = weights._settings.values.get(f"{architecture}.{key}")
        each_block = value if isinstance(value, list) else [value]
        if value is not None and not all(isinstance(one, int | float) and one in _NEUTRAL[key] for one in each_block):
            raise weights.error(f"{architecture}.{key} = {value!r:.40} is not supported")
