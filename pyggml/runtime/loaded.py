"""A model's weights, architecture and tokenizer. All that changes while it runs is in a `Context`."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from pyggml.errors import Error, ModelError, ShapeError
from pyggml.formats import ModelFiles, StoredTensor, families
from pyggml.formats.towers import TowerSource
from pyggml.graph.leaves import floats, tensor
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import Type
from pyggml.kv.store import MAX_POSITION
from pyggml.nn.bidirectional import Bidirectional
from pyggml.nn.draft_head import DraftHead, NextBlock
from pyggml.nn.tower import Tower
from pyggml.nn.tower_weights import TowerWeights
from pyggml.nn.transformer import Transformer
from pyggml.nn.weights import Weights, refuse_leftovers
from pyggml.runtime.arguments import token_ids
from pyggml.runtime.fingerprints import earlier_fingerprint, fingerprint
from pyggml.runtime.forward.run import Floats
from pyggml.system.cores import available_memory
from pyggml.system.forking import forkable_lock
from pyggml.text import Tokenizer

_WORKING_MEMORY = 1 << 29  # beside the packed weights, for a model of at least that size


class LoadedModel:
    """All of a `Model` but its making of contexts, which need this much of it."""

    def __init__(self, files: ModelFiles, *, repack: bool | None = None, tower: TowerSource | None = None) -> None:
        if not isinstance(files, ModelFiles):
            raise TypeError("get a model with pyggml.load(source)")
        architecture = families.architecture_of(files)
        if issubclass(architecture, Bidirectional):
            raise ModelError(f"{files.name} is an encoder, which cannot generate; use pyggml.Encoder or `pyggml embed`")
        if is_draft_head(files):
            raise ModelError(f"{files.name} is a draft head, which cannot run alone; give it as draft= or -md")
        weight_bytes = sum(stored.nbytes for stored in files.tensors.values())
        free_bytes = available_memory()
        if repack is None:
            repack = _has_room_to_repack(weight_bytes, free_bytes)
        weights = Weights(files, repack=repack)
        network: Transformer = architecture(weights)
        refuse_leftovers(weights)
        if files.headless:
            raise weights.error("the weights lack lm_head, so it cannot generate; pyggml.Encoder embeds with it")

        self.name = files.name
        self.paths = files.paths
        self.metadata = files.metadata
        self.tokenizer = Tokenizer(files)
        self.n_vocab = network.n_vocab
        self.n_embd = network.n_embd
        self.n_layer = len(network.blocks)
        self.draft_head = _own_head(weights, network)
        self.bytes_per_token = _bytes_per_token(files, weights)
        self.weights_per_token = _weights_per_token(files, weights)
        self._n_trained = _n_trained(weights)
        self._is_quantized = any(stored.type.is_quantized for stored in files.tensors.values())
        self._bytes_left_by_weights = free_bytes - weight_bytes
        self._fingerprint = ""
        self._loaded: tuple[ModelFiles, Transformer, Weights] | None = files, network, weights
        self._repack = repack
        self._tower_source = tower or TowerSource(files)
        self._tower: tuple[Tower, str, ModelFiles] | None = None  # with its fingerprint
        self._tower_lock = forkable_lock()

    def _open(self) -> tuple[ModelFiles, Transformer, Weights]:
        if (loaded := self._loaded) is None:
            raise Error(f"the model {self.name!r} is closed; load it again")
        return loaded

    @property
    def network(self) -> Transformer:
        """The architecture's object, with its `blocks`, `output_norm` and `output`, which build ops."""
        return self._open()[1]

    @property
    def sees(self) -> bool:
        """Whether it has a vision tower, and so takes pictures. Nothing is downloaded to find out."""
        return self._tower is not None or self._tower_source.exists()

    @property
    def tower(self) -> Tower:
        """The vision tower, which is found, downloaded and built on first use. Without one, `ModelError` says why."""
        return self._opened_tower()[0]

    @property
    def tower_fingerprint(self) -> str:
        """As `fingerprint`, for the tower."""
        return self._opened_tower()[1]

    def _opened_tower(self) -> tuple[Tower, str, ModelFiles]:
        if opened := self._tower:
            return opened
        with self._tower_lock:
            self._open()
            if self._tower is None:
                files = self._tower_source.open()
                self._tower = self._built_tower(files), fingerprint(files), files
            return self._tower

    def _built_tower(self, files: ModelFiles) -> Tower:
        weights = TowerWeights(files, repack=self._repack)
        tower: Tower = families.tower_of(files)(weights)
        weights.refuse_leftovers()
        if not self.tokenizer.available or self._has_token(tower.token):
            return tower
        if tower.stand_in and self._has_token(tower.stand_in) and self._has_token(tower.placeholder):
            tower.token = tower.stand_in
            return tower
        raise ModelError(
            f"the tower {files.name} does not belong to {self.name}, which has no token {tower.token}; "
            "give its own as mmproj= or --mmproj"
        )

    def _has_token(self, token: str) -> bool:
        ids = self.tokenizer.encode(token, add_special=False, parse_special=True)
        return len(ids) == 1 and ids[0] < self.n_vocab

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """Every weight as a read-only tensor, under GGUF's name and in GGUF's order. `.numpy()` reads one."""
        return _ReadOnlyWeights({name: stored.leaf(name) for name, stored in self._open()[0].tensors.items()})

    def final_norm(self, states: ArrayLike) -> Floats:
        """The norm that follows the last layer, applied to `(..., n_embd)`."""
        return self._applied(self.network.output_norm, states, self.n_embd)

    def unembed(self, states: ArrayLike) -> Floats:
        """The output layer and any softcap: logits `(..., n_vocab)` for `(..., n_embd)` from `final_norm`."""
        return self._applied(self.network.logits, states, self.n_vocab)

    def _applied(self, layer: Callable[[Tensor], Tensor], states: ArrayLike, n_out: int) -> Floats:
        array = floats(states)
        if array.shape[-1:] != (self.n_embd,):
            raise ShapeError(f"the states must have the shape (..., {self.n_embd}), not {array.shape}")
        return layer(tensor(array.reshape(-1, self.n_embd))).numpy().reshape(*array.shape[:-1], n_out)

    def embed(self, ids: Iterable[int]) -> Floats:
        """The tokens' embeddings as the first layer receives them, `(n, n_embd)`."""
        tokens = np.array(token_ids(ids, self.n_vocab), np.int32)
        return self.network.embed(tensor(tokens)).numpy().reshape(len(tokens), self.n_embd)

    @property
    def fingerprint(self) -> str:
        """Tells models apart for saved states, by their settings, which name any adapter, and samples of weights."""
        if not self._fingerprint:
            self._fingerprint = fingerprint(self._open()[0])
        return self._fingerprint

    def has_fingerprint(self, saved: str) -> bool:
        """Whether a state that names this fingerprint is this model's, even if an earlier release saved it."""
        if saved == self.fingerprint:
            return True
        loaded = self._loaded
        return loaded is not None and saved == earlier_fingerprint(loaded[0])

    def close(self) -> None:
        """Lets the weights go. Contexts that exist keep them, and can still decode."""
        self._loaded = None
        self._tower = None
        self.draft_head = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {self.metadata['general.architecture']}, {self.n_layer} layers of {self.n_embd}>"


def is_draft_head(files: ModelFiles) -> bool:
    """Whether the file holds only a head, which drafts for another model."""
    return issubclass(families.architecture_of(files), DraftHead)


def files_of(model: LoadedModel) -> ModelFiles:
    """What the model was made from, for the rest of the runtime."""
    return model._open()[0]


def weights_of(model: LoadedModel) -> Weights:
    """What its network took its leaves from. Another network that is made from this shares them."""
    return model._open()[2]


def tower_files_of(model: LoadedModel) -> ModelFiles:
    """What its tower was made from."""
    return model._opened_tower()[2]


def _own_head(weights: Weights, network: Transformer) -> DraftHead | None:
    """Fine-tunes and converters drop all or part of a head that the settings still declare. The model needs none."""
    if not network.has_next_block or weights.size("block_count") == len(network.blocks):
        return None
    try:
        return NextBlock(weights, network)
    except ModelError as error:
        logging.getLogger("pyggml").info("The draft head is left out: %s", error)
        return None


def _read_by_a_token(files: ModelFiles, weights: Weights) -> Iterator[tuple[str, StoredTensor, float]]:
    """Each weight, with the share of it that one token meets."""
    output = "output.weight" if "output.weight" in files.tensors else "token_embd.weight"
    n_used = weights.setting("expert_used_count", int, 0)
    n_expert = weights.setting("expert_count", int, 0)
    n_blocks = weights.size("block_count")
    in_head = [f"blk.{index}." for index in range(n_blocks - weights.setting("nextn_predict_layers", int, 0), n_blocks)]
    for name, stored in files.tensors.items():
        if name.startswith((*in_head, "mtp.")):
            continue
        if "_exps." in name:
            yield name, stored, n_used / max(n_expert, 1)
        elif "token_embd" not in name or name == output:  # of an embedding, it meets only a row
            yield name, stored, 1.0


def _bytes_per_token(files: ModelFiles, weights: Weights) -> tuple[int, int]:
    """The weights that a step reads once for all its tokens, and the experts' that each token reads for itself."""
    sizes = {name: int(stored.nbytes * share) for name, stored, share in _read_by_a_token(files, weights)}
    experts = sum(size for name, size in sizes.items() if "_exps." in name)
    return sum(sizes.values()) - experts, experts


def _weights_per_token(files: ModelFiles, weights: Weights) -> dict[Type, int]:
    """How many of each type a token is multiplied by."""
    counts = Counter[Type]()
    for _, stored, share in _read_by_a_token(files, weights):
        counts[stored.type] += int(math.prod(stored.ne) * share)
    return counts


def _n_trained(weights: Weights) -> int | None:
    """The longest sequence that the model was trained on, or that its rope was stretched to."""
    original = weights.setting("rope.scaling.original_context_length", int, 0)
    stretched = int(original * weights.setting("rope.scaling.factor", float, 1.0))
    stated = weights.setting("context_length", int, 0)
    return min(max(stated, stretched), MAX_POSITION - 1) if stated > 0 else None


def _has_room_to_repack(weight_bytes: int, free_bytes: int) -> bool:
    """Whether there is room for a packed copy of the weights, which the system cannot page out."""
    if 1.1 * weight_bytes + min(weight_bytes, _WORKING_MEMORY) < free_bytes:
        return True
    message = "The weights (%.1f GB) do not fit the free memory (%.1f GB), so they run from the mapped file."
    logging.getLogger("pyggml").info(message, weight_bytes / 1e9, free_bytes / 1e9)
    return False


class _ReadOnlyWeights(dict[str, Tensor]):
    """The network holds its own tensors, so a change here would have no effect."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            "a model's weights cannot be changed; change the tensors of a pass with intervene or set_hooks, "
            "or load an adapter with lora="
        )

    __setitem__ = __delitem__ = __ior__ = update = setdefault = pop = popitem = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy is the caller's to change
