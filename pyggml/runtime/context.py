"""A context: a model's KV cache, and the calls that decode tokens into it."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from pyggml.errors import ShapeError
from pyggml.kv.cache import Cache, own_sequence_number
from pyggml.kv.cells import NO_TOKEN
from pyggml.nn.step import Hook
from pyggml.runtime.arguments import count, token_ids
from pyggml.runtime.decoder import Decoder, Floats, Outputs, Plan, Run
from pyggml.runtime.tracing import Trace, matching

if TYPE_CHECKING:
    from pyggml.runtime.model import Model

_LOGITS = Outputs()


class Context:
    """Sequences of tokens in a `cache` of `n_ctx` cells. Make one with `Model.context`.

    Decoding appends after a sequence's highest position, and happens wholly or not at all. Calls from several threads
    take turns.
    """

    def __init__(self, model: Model, decoder: Decoder) -> None:
        self.model, self.n_ctx = model, decoder.store.size.n_ctx
        self.cache = Cache(decoder.store)
        self._store, self._decoder = decoder.store, decoder

    def decode(
        self,
        tokens: Iterable[int] | None = None,
        *,
        seq: int = 0,
        n_logits: int | None = 1,
        embeddings: ArrayLike | None = None,
    ) -> Floats:
        """Appends tokens, or `embeddings` `(n, n_embd)` in their place, and gives the logits that follow the last ones.

        The result is `(n_logits, n_vocab)`. It has a row for every token if `n_logits` is None or above their number.
        """
        run = self._run(seq, tokens, embeddings, n_logits)
        return self._logits([run])[run.seq]

    def decode_batch(self, batch: Mapping[int, Iterable[int]], *, n_logits: int | None = 1) -> dict[int, Floats]:
        """As `decode` for `{seq: tokens}`, with all sequences in one pass over the weights. Gives `{seq: logits}`."""
        if not isinstance(batch, Mapping):
            raise TypeError(f"a batch is a dict such as {{0: [5, 6], 1: [7]}}, not a {type(batch).__name__}")
        if not batch:
            raise ShapeError("the batch is empty; give at least one sequence")
        return self._logits([self._run(seq, tokens, None, n_logits) for seq, tokens in batch.items()])

    def trace(
        self, tokens: Iterable[int] | None = None, *names: str, seq: int = 0, embeddings: ArrayLike | None = None
    ) -> dict[str, Floats]:
        """Decodes, and gives the tensors that fit these names or shell patterns, with the tokens as their first axis.

        Attention weights, `kq_soft_max-N`, are `(n_head, n_tokens, n_positions)` in position order.
        """
        run = self._run(seq, tokens, embeddings, None)
        with self._store.lock:
            self._store.check_open()
            samples = self._decoder.sample_graph({})
            wanted = {name: samples[name] for pattern in names or ("",) for name in matching(pattern, samples)}
            trace = Trace(self._store, wanted, run)
            self._decoder.decode([run], Outputs(logits=False, traced=tuple(wanted)), trace.collect)
        return trace.arrays

    def set_hooks(self, hooks: Mapping[str, Hook] | None) -> None:
        """Replaces the hooks, `{name or pattern: function}`, and drops the prefixes that an `LLM` has stored.

        A hook takes a tensor and returns one of the same shape, made with ops. It is called when a graph is built,
        not at each step. Tokens that are already in the cache stay as they were computed.
        """
        with self._store.lock:
            self._store.check_open()
            names = self._decoder.sample_graph({})
            by_name: dict[str, list[Hook]] = {}
            for pattern, hook in dict(hooks or {}).items():
                for name in matching(pattern, names):
                    by_name.setdefault(name, []).append(hook)
            self._decoder.set_hooks(by_name)

    def save(self, path: str | os.PathLike[str], *, note: str = "") -> None:
        """Writes the used cells of all sequences, and a note of the caller's, to a file: whole or not at all."""
        from pyggml.kv import state

        target = Path(path).expanduser().resolve()
        if target.is_dir() or not target.parent.is_dir():
            raise (IsADirectoryError if target.is_dir() else FileNotFoundError)(
                f"cannot save to {target}; name a file in a folder that exists"
            )
        if target.exists() and (
            not target.is_file() or any(map(target.samefile, filter(Path.exists, self.model._paths)))
        ):
            raise FileExistsError(f"{target} holds the model's weights or is not a regular file; choose another name")
        with self._store.lock:
            self._store.check_open()
            state.save(self._store, target, self.model._fingerprint, str(note), hooked=bool(self._decoder.hooks))

    def restore(self, path: str | os.PathLike[str]) -> str:
        """Replaces all sequences by those that were saved, and gives the note. A refused file changes nothing."""
        from pyggml.kv import state

        with self._store.lock:
            self._store.check_open()
            note = state.restore(self._store, Path(path).expanduser(), self.model._fingerprint)
            if self._decoder.hooks:  # the saved prefixes were computed without them
                self._store.forget()
            return note

    def close(self) -> None:
        """Frees the cache and the planned graphs. Further calls raise."""
        with self._store.lock:
            if not self._store.closed:
                self._store.close()
                del self._decoder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Context of {self.model.name!r}: {self.cache.n_used:,} of {self.n_ctx:,} cells used>"

    def _run(self, seq: int, tokens: Iterable[int] | None, embeddings: ArrayLike | None, n_logits: int | None) -> Run:
        rows = None
        if tokens is not None and embeddings is None:
            ids = token_ids(tokens, self.model.n_vocab)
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
        return Run(own_sequence_number(seq), ids, n_logits, rows)

    def _logits(self, runs: list[Run]) -> dict[int, Floats]:
        """Runs keep their order through the micro-batches, so their rows of logits simply follow each other."""
        pieces: list[Floats] = []

        def collect(plan: Plan, batch: Sequence[Run]) -> None:
            if any(run.n_logits for run in batch):
                pieces.append(plan.logits().copy())

        with self._store.lock:
            self._store.check_open()
            self._decoder.decode(runs, _LOGITS, collect)
        rows = (
            pieces[0] if len(pieces) == 1 else np.concatenate([np.empty((0, self.model.n_vocab), np.float32), *pieces])
        )
        logits, start = {}, 0
        for run in runs:
            logits[run.seq] = rows[start : start + run.n_logits]
            start += run.n_logits
        return logits
