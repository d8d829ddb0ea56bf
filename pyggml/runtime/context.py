"""A context: a model's KV cache, and the calls that decode tokens into it."""

from __future__ import annotations

import contextlib
import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pyggml.errors import ShapeError
from pyggml.graph.leaves import tensor
from pyggml.graph.profile import Profile
from pyggml.graph.tensor import Tensor
from pyggml.kv import reuse
from pyggml.kv.cache import Cache, own_sequence_number
from pyggml.kv.cells import NO_TOKEN
from pyggml.nn.attention import WEIGHTS
from pyggml.nn.step import Hook
from pyggml.runtime.arguments import count, token_ids
from pyggml.runtime.forward.decoder import Decoder
from pyggml.runtime.forward.graphs import Outputs, PassGraph
from pyggml.runtime.forward.run import Floats, PictureRows, Run
from pyggml.runtime.forward.sight import WithPictures, finished
from pyggml.runtime.forward.tower_runner import TOWER_PREFIX
from pyggml.runtime.inspect.interventions import Intervention, Interventions
from pyggml.runtime.inspect.tracing import Trace, matching
from pyggml.runtime.lengths import Lengths
from pyggml.runtime.loaded import LoadedModel
from pyggml.vision.tiles import Span

_LOGITS = Outputs()

Tokens = Iterable[int] | WithPictures
Names = str | list[str] | tuple[str, ...]
Function = TypeVar("Function", bound=Callable[..., object])


class Context:
    """Sequences of tokens in a `cache` of `n_ctx` cells. Make one with `Model.context`.

    Decoding appends after a sequence's highest position, and happens wholly or not at all. Calls from several threads
    take turns. An `LLM` lets one sequence have `max_length` tokens.
    """

    def __init__(self, model: LoadedModel, decoder: Decoder, interventions: Interventions, lengths: Lengths) -> None:
        self.model = model
        self.n_ctx = lengths.n_ctx
        self.max_length = lengths.max_length
        self._lengths = lengths
        self.cache = Cache(decoder.store)
        self._store = decoder.store
        self._decoder = decoder
        self._interventions = interventions

    def describe(self) -> str:
        """How long a sequence may be and why, and the size of the cache, in words."""
        return str(self._lengths)

    def decode(
        self,
        tokens: Tokens | None = None,
        *,
        seq: int = 0,
        n_logits: int | None = 1,
        embeddings: ArrayLike | None = None,
    ) -> Floats:
        """Appends tokens, or `embeddings` `(n, n_embd)` in their place, and gives the logits that follow the last ones.

        The result is `(n_logits, n_vocab)`. It has a row for every token if `n_logits` is None or above their number.
        A prompt from `LLM.encode`, pictures and all, goes wherever tokens go.
        """
        run = self._run(seq, tokens, embeddings, n_logits)
        return self._logits([run])[run.seq]

    def decode_batch(self, batch: Mapping[int, Tokens], *, n_logits: int | None = 1) -> dict[int, Floats]:
        """As `decode` for `{seq: tokens}`, with all sequences in one pass over the weights. Gives `{seq: logits}`."""
        if not isinstance(batch, Mapping):
            raise TypeError(f"a batch is a dict such as {{0: [5, 6], 1: [7]}}, not a {type(batch).__name__}")
        if not batch:
            raise ShapeError("the batch is empty; give at least one sequence")
        return self._logits([self._run(seq, tokens, None, n_logits) for seq, tokens in batch.items()])

    def trace(
        self, tokens: Tokens | None = None, *names: Names, seq: int = 0, embeddings: ArrayLike | None = None
    ) -> dict[str, Floats]:
        """Decodes, and gives the tensors that fit these names or shell patterns, with the tokens as their first axis.

        Attention weights, `kq_soft_max-N`, are `(n_head, n_tokens, n_positions)` in position order.
        """
        with self._store.lock:
            self._store.check_open()
            wanted = self._all_named(names)
            in_tower: dict[str, list[Floats]] = {name: [] for name in wanted if name.startswith(TOWER_PREFIX)}
            if in_tower and not (isinstance(tokens, WithPictures) and tokens.spans):
                raise ValueError(f"{min(in_tower)} is a tensor of the tower; trace a prompt that has a picture")
            run = self._run(seq, tokens, embeddings, None, in_tower)
            in_network = {name: shape for name, shape in wanted.items() if name not in in_tower}
            trace = Trace(self._store, in_network, run)
            self._decoder.decode([run], Outputs(logits=False, traced=tuple(in_network)), trace.collect)
        return {name: np.concatenate(tiles) for name, tiles in in_tower.items()} | trace.arrays

    def gradients(
        self,
        tokens: Tokens | None = None,
        *names: Names,
        of: Callable[[Tensor], Tensor],
        embeddings: ArrayLike | None = None,
    ) -> dict[str, Floats]:
        """The gradient of `of(logits)` at each tensor that fits these names or patterns, shaped as `trace` gives it.

        `of` makes one number of the lazy logits `(n_tokens, n_vocab)`, as in `lambda logits: logits[-1, 7]`.
        The tokens are a text of their own: the cache is neither read nor changed. Hooks apply.
        """
        from pyggml.runtime.inspect.gradients import gradients_at

        if isinstance(tokens, WithPictures) and tokens.spans:
            raise ValueError("gradients are not supported for a prompt with pictures; give text alone")
        if not callable(of):
            raise TypeError(
                f"`of` must be a function of the logits, such as lambda logits: logits[-1, 7], not {of!r:.40}"
            )
        run = self._run(0, tokens, embeddings, None)
        with self._store.lock:
            self._store.check_open()
            decoder = self._decoder
            wanted = self._all_named(names)
            if any(name.startswith(TOWER_PREFIX) for name in wanted):
                raise ValueError("gradients are not supported in the tower; name tensors of the text model")
            if self._interventions.names:
                raise ValueError("gradients cannot pass through interventions, which run in NumPy; use hooks instead")
            network = decoder.network_for(len(run.tokens))
            hooks = decoder.hooks
        given = tensor(np.array(run.tokens, np.int32) if run.embeddings is None else run.embeddings)
        found = gradients_at(network, given, wanted, of, hooks, decoder.n_threads)
        if not found:
            raise ValueError(f"{min(wanted)} holds integers, which have no gradient; name a tensor of floats")
        return found

    def names(self, *, tower: bool = False) -> dict[str, tuple[int | str, ...]]:
        """Every name that `trace`, `intervene` and hooks take, in the order of a pass, with its array's shape.

        With `tower`, those of the model's tower instead. They start with `v_`, and so must a pattern for them.
        """
        with self._store.lock:
            self._store.check_open()
            if tower:
                return {name: ("n_patches", *shape[1:]) for name, shape in self._decoder.sight.shapes.items()}
            return {name: _shape_in_trace(name, shape) for name, shape in self._decoder.shapes.items()}

    def _all_named(self, names: Sequence[Names]) -> dict[str, tuple[int, ...]]:
        patterns = [pattern for given in names for pattern in (given if isinstance(given, list | tuple) else [given])]
        return {name: shape for pattern in patterns or [""] for name, shape in self._named(pattern).items()}

    def _named(self, pattern: str) -> dict[str, tuple[int, ...]]:
        """The tensors that fit the pattern, with their shapes."""
        is_in_tower = isinstance(pattern, str) and pattern.startswith(TOWER_PREFIX)
        shapes = self._decoder.sight.shapes if is_in_tower and self.model.sees else self._decoder.shapes
        return {name: shapes[name] for name in matching(pattern, shapes)}

    @contextlib.contextmanager
    def intervene(self, functions: Mapping[str, Intervention]) -> Iterator[None]:
        """Inside the `with` block, each pass calls `{name or pattern: function(values, rows)}` on those tensors.

        `values` is a new array with a row for every token of the pass, shaped as `trace` gives it. `rows` has their
        `positions`, `sequences` and `tokens`, and the `layer`. The function returns a replacement, or None.
        """
        with self._store.lock:
            group = self._by_name(functions)
        try:
            with self._store.lock:
                self._interventions.switch(group, on=True)
            yield
        finally:
            with self._store.lock:
                self._interventions.switch(group, on=False)

    def profile(self, tokens: Tokens, *, seq: int = 0, n_logits: int | None = 1) -> Profile:
        """Decodes up to `n_ubatch` tokens, and says where the time goes. Print it, or see `by_op` and `by_layer`."""
        run = self._run(seq, tokens, None, n_logits)
        profiles = []
        with self._store.lock:
            self._store.check_open()
            decoder = self._decoder
            if len(run.tokens) > decoder.n_ubatch:
                raise ShapeError(
                    f"a profile is of one pass, and {len(run.tokens):,} tokens are more than n_ubatch = "
                    f"{decoder.n_ubatch:,}; decode the earlier ones first, or use a larger n_ubatch"
                )
            # A pass can be repeated, since it overwrites nothing that it reads.
            outputs = Outputs(every_node=True)
            decoder.decode([run], outputs, lambda g, _: profiles.append(g.graph.profile(n_threads=decoder.n_threads)))
        return profiles[-1]

    def set_hooks(self, hooks: Mapping[str, Hook] | None) -> None:
        """Replaces the hooks, `{name or pattern: function}`, and drops the prefixes that an `LLM` has stored.

        A hook takes a tensor and returns one of the same shape, made with ops. It is called when a graph is built,
        not at each step. Tokens that are already in the cache stay as they were computed.
        """
        with self._store.lock:
            self._store.check_idle()
            self._decoder.set_hooks(self._by_name(hooks or {}))

    def _by_name(self, functions: Mapping[str, Function]) -> dict[str, list[Function]]:
        self._store.check_open()
        by_name: dict[str, list[Function]] = {}
        for pattern, function in dict(functions).items():
            if not callable(function):
                raise TypeError(f"the value for {pattern!r:.40} must be a function, not {function!r:.40}")
            for name in self._named(pattern):
                by_name.setdefault(name, []).append(function)
        return by_name

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        note: str = "",
        prefix_of: Tokens | None = None,
        replace: bool = True,
    ) -> None:
        """Writes the used cells of all sequences, and a note of the caller's, to a file: whole or not at all.

        With `prefix_of`, it writes only the longest start of these tokens that an `LLM` has stored.
        Only its owner can read the file. Without `replace`, one that exists raises `FileExistsError`.
        """
        from pyggml.kv import state

        target = Path(path).expanduser().resolve()
        _check_target(target, self.model.paths)
        with self._store.lock:
            self._store.check_idle()
            tokens = None if prefix_of is None else self._decoder.sight.keys_of(*self._ids_and_spans(prefix_of))
            identity = self.model.fingerprint
            hooked = bool(self._decoder.hooks)
            state.save(self._store, target, identity, str(note), hooked=hooked, prefix_of=tokens, replace=replace)

    def restore(self, path: str | os.PathLike[str]) -> str:
        """Replaces all sequences by those that were saved, and gives the note. A refused file changes nothing."""
        from pyggml.kv import state

        with self._store.lock:
            self._store.check_idle()
            note = state.restore(self._store, Path(path).expanduser(), self.model.has_fingerprint)
            if self._decoder.hooks:  # the saved prefixes were computed without them
                reuse.forget(self._store)
            return note

    def close(self) -> None:
        """Frees the cache and the planned graphs. Further calls raise."""
        with self._store.lock:
            if hasattr(self, "_decoder"):
                if self._store.is_decoding:
                    self._store.check_idle()
                self._store.close()
                del self._decoder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Context of {self.model.name!r}: {self.cache.n_used:,} of {self.n_ctx:,} cells used>"

    def _ids_and_spans(self, tokens: Tokens) -> tuple[array[int], Sequence[Span]]:
        if isinstance(tokens, WithPictures):
            return token_ids(tokens.ids, self.model.n_vocab), tokens.spans
        return token_ids(tokens, self.model.n_vocab), ()

    def _pictures(self, spans: Sequence[Span], traced: Mapping[str, list[Floats]]) -> list[PictureRows]:
        """Runs the tower on each tile, and adds to the lists in `traced`."""
        pictures: list[PictureRows] = []
        for span in spans:
            with self._store.lock:
                self._store.check_idle()
                if pictures and span.first and span.tile is pictures[-1].span.tile:  # it goes on with the same tile
                    pictures.append(pictures[-1]._replace(span=span))
                    continue
                rows, arrays = finished(self._decoder.look_at(span.tile, tuple(traced)))
                pictures.append(self._decoder.sight.rows_for(span, rows))
            for name, tiles in traced.items():
                tiles.append(arrays[name])
        return pictures

    def _run(
        self,
        seq: int,
        tokens: Tokens | None,
        embeddings: ArrayLike | None,
        n_logits: int | None,
        traced_in_tower: Mapping[str, list[Floats]] | None = None,
    ) -> Run:
        rows = None
        spans: Sequence[Span] = ()
        if tokens is not None and embeddings is None:
            ids, spans = self._ids_and_spans(tokens)
        elif tokens is None and embeddings is not None:
            rows = np.asarray(embeddings, np.float32)
            if rows.ndim != 2 or rows.shape[1] != self.model.n_embd or not len(rows):
                raise ShapeError(f"embeddings must be (n, {self.model.n_embd}) with n above 0, not {rows.shape}")
            if not np.isfinite(rows).all():
                raise ValueError("the embeddings hold NaN or infinity")
            ids = array("i", [NO_TOKEN]) * len(rows)
        else:
            raise TypeError("give either tokens or embeddings")
        n_logits = len(ids) if n_logits is None else min(count("n_logits", n_logits, 0), len(ids))
        run = Run(own_sequence_number(seq), ids, n_logits, rows)
        if spans:
            run.pictures = self._pictures(spans, traced_in_tower or {})
        return run

    def _logits(self, runs: list[Run]) -> dict[int, Floats]:
        """Runs keep their order through the micro-batches, so their rows of logits simply follow each other."""
        pieces: list[Floats] = []

        def collect(graph: PassGraph, batch: Sequence[Run]) -> None:
            if any(run.n_logits for run in batch):
                pieces.append(graph.logits().copy())

        with self._store.lock:
            self._store.check_open()
            self._decoder.decode(runs, _LOGITS, collect)
        no_rows = np.empty((0, self.model.n_vocab), np.float32)
        rows = pieces[0] if len(pieces) == 1 else np.concatenate([no_rows, *pieces])
        logits = {}
        start = 0
        for run in runs:
            logits[run.seq] = rows[start : start + run.n_logits]
            start += run.n_logits
        return logits


def _check_target(target: Path, model_files: Iterable[Path]) -> None:
    if target.is_dir() or not target.parent.is_dir():
        error = IsADirectoryError if target.is_dir() else FileNotFoundError
        raise error(f"cannot save to {target}; name a file in a folder that exists")
    if not target.exists():
        return
    if not target.is_file() or any(path.exists() and target.samefile(path) for path in model_files):
        raise FileExistsError(f"{target} holds the model's weights or is not a regular file; choose another name")


def _shape_in_trace(name: str, shape: tuple[int, ...]) -> tuple[int | str, ...]:
    """From a tensor's shape in a graph for two tokens."""
    if not name.startswith(WEIGHTS):
        return ("n_tokens", *shape[1:])
    n_head = shape[-3] if len(shape) > 2 else 1
    return (n_head, "n_tokens", "n_positions")


def decoder_of(context: Context) -> Decoder:
    """The machinery behind a context, for the rest of the runtime."""
    return context._decoder
