"""Saved state: the used cells of a cache, in a safetensors file.

For each table `t` (its window, or 0) the file has `t.positions` and `t.tokens` for each cell, and the sequences' cells
end to end in `t.cells`, cut by `t.lengths`. For each layer `i` it has the rows `i.k` and `i.v`. The header holds the
version, the model's fingerprint, the cache's types, the sequences' numbers, a note, and a checksum of all the rest.
Version 2 adds recurrent layers: `i.state0` and so on have a row for each of the cells in `states.cells`.
Version 3 lists in the header which sequences are `long`: computed with the model's network for long sequences.
Its tokens have 64 bits, to hold a picture's hash. It has `0.lags` if a picture has put rope behind the positions.
A draft head's layers follow the model's, and may be missing.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pyggml.errors import ContextFullError, ModelError
from pyggml.kv import reuse
from pyggml.kv.cells import NO_TOKEN, CellTable, Integers
from pyggml.kv.layouts import NO_LIMIT
from pyggml.kv.store import FIRST_OWN_SEQUENCE, Store
from pyggml.system.atomic import replacing

FORMAT = "pyggml-state"
VERSIONS = ("1", "2", "3")
MAX_SAVED_SNAPSHOTS = 4  # the latest, which are what a chat's next turn starts from

Arrays = dict[str, NDArray[Any]]


def save(
    store: Store, path: Path, model: str, note: str, *, hooked: bool, prefix_of: Integers | None, replace: bool
) -> None:
    """Writes the file whole or not at all, for its owner alone, since the tokens give the text away.

    `model` is the fingerprint. `hooked` cells will serve as nobody's prefix.
    """
    with _chosen_sequences(store, prefix_of) as sequences:
        arrays = _arrays(store, sequences, hooked=hooked)
        long = [seq for seq in sequences if seq in store.long]
    header = {"format": FORMAT, "version": VERSIONS[-1], "model": model, "types": _types(store)}
    header |= {"sequences": json.dumps(sequences), "long": json.dumps(long), "note": json.dumps(note)}

    with replacing(path, replace=replace, private=True) as draft:
        try:
            save_file(arrays, draft, header | {"checksum": _checksum(header, arrays)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


@contextlib.contextmanager
def _chosen_sequences(store: Store, prefix_of: Integers | None) -> Iterator[list[int]]:
    """All sequences, or else one that has just the cells that a request with these tokens would reuse."""
    if prefix_of is None:
        stored = store.prefixes.stored
        yield [*(seq for seq in store.full.sequences if seq not in stored), *stored]
        return
    seq = store.new_sequence()
    try:
        keys = reuse.keys_for(store, prefix_of, len(prefix_of))
        yield [seq] if reuse.reuse(store, keys, seq).reused else []
    finally:
        store.remove(seq)


def _arrays(store: Store, sequences: list[int], *, hooked: bool) -> Arrays:
    """Copies of what these sequences own. Nothing comes from any other cell or state."""
    arrays: Arrays = {}
    used = {window: table.owned_by(sequences) for window, table in store.tables.items()}
    for window, table in store.tables.items():
        cells = [np.searchsorted(used[window], table.cells(seq)) for seq in sequences]
        arrays |= {
            f"{window or 0}.positions": table.positions[used[window]].astype(np.int32),
            f"{window or 0}.tokens": np.where(hooked, NO_TOKEN, table.tokens[used[window]]),
            f"{window or 0}.cells": np.concatenate([[], *cells]).astype(np.int32),
            f"{window or 0}.lengths": np.array([len(own) for own in cells], np.int32),
        }
    if (lags := store.full.lags[used[None]]).any():
        arrays["0.lags"] = lags
    for i, layer in store.layers.items():
        for name, rows in layer.rows().items():
            arrays[f"{i}.{name}"] = np.ascontiguousarray(rows[used[layer.layout.window]])
    if states := store.states:
        snapshots = [cell for cell in states.snapshots if cell in used[None]][-MAX_SAVED_SNAPSHOTS:]
        ends = [store.full.sequences[seq][-1] for seq in sequences]
        kept = [cell for cell in dict.fromkeys(ends + snapshots) if cell in states.slots]
        arrays["states.cells"] = np.searchsorted(used[None], kept).astype(np.int32)
        arrays |= {name: rows[[states.slots[cell] for cell in kept]] for name, rows in states.rows().items()}
    return arrays


def restore(store: Store, path: Path, is_this_model: Callable[[str], bool]) -> str:
    """Replaces all that the store holds, once the whole file is known to be good. Gives the note."""
    header, arrays = _read(path)
    if not is_this_model(header.get("model", "")):
        raise ModelError(f"{path} was saved with another model, or with other weights; load that model to restore it")
    if header.get("types") != _types(store):
        raise ModelError(f"{path} needs a context with {header.get('types')!s:.60}, but this one has {_types(store)}")
    try:
        sequences = [int(seq) for seq in json.loads(header["sequences"])]
        note = str(json.loads(header["note"]))
        long = {int(seq) for seq in json.loads(header["long"])}
        saved = {window: _table(arrays, window, sequences) for window in store.tables}
        for i, layer in store.layers.items():
            for name, buffer in layer.rows().items():
                n_cells = saved[layer.layout.window].size
                if i >= store.n_layer and f"{i}.{name}" not in arrays:  # without a head's rows, it only guesses worse
                    arrays[f"{i}.{name}"] = np.zeros((n_cells, buffer.shape[1]), buffer.dtype)
                _check_rows(arrays[f"{i}.{name}"], n_cells, buffer)
        with_state = arrays["states.cells"].tolist() if store.states else []
        for name, buffer in store.states.rows().items() if store.states else ():
            _check_rows(arrays[name], len(with_state), buffer)
        ends_of_callers = {saved[None].sequences[seq][-1] for seq in sequences if seq < FIRST_OWN_SEQUENCE}
        if store.states and not (ends_of_callers <= set(with_state) and saved[None].owners[with_state].all()):
            raise ValueError("its recurrent states are not those of its sequences")
    except (LookupError, ValueError, TypeError) as error:
        raise ModelError(f"{path} is damaged: {error}") from error

    has_short = not long.issuperset(sequences)
    if (long and store.size.short_length == NO_LIMIT) or (has_short and not store.size.short_length):
        raise ModelError(f"{path} was saved with other rope factors than this n_ctx has; leave n_ctx out to restore it")

    ends = {seq: saved[None].next_position(seq) for seq in sequences}
    used: dict[int | None, Integers] = {}
    for window, table in store.tables.items():
        saved[window].recycle(saved[window].size - table.size, ends)  # it may come from a larger window cache
        used[window] = np.flatnonzero(saved[window].owners)
        if len(used[window]) > table.size:
            raise ContextFullError(
                f"{path} holds {len(used[window]):,} cells, but this context has {table.size:,}; "
                f"use a larger {'n_seq_max' if window else 'n_ctx'}"
            )

    if store.states:
        store.states.widen(len(with_state))

    store.clear()
    store.recycling += [
        table for w, table in store.tables.items() if table not in store.recycling and len(used[w]) < len(used[None])
    ]
    for i, layer in store.layers.items():
        cells = used[layer.layout.window]
        for name, buffer in layer.rows().items():
            buffer[: len(cells)] = arrays[f"{i}.{name}"][cells]
    if store.states:
        store.states.fill(np.searchsorted(used[None], with_state).tolist(), arrays)
    numbers = {seq: seq if seq < FIRST_OWN_SEQUENCE else store.new_sequence() for seq in sequences}
    try:
        store.long.update(numbers[seq] for seq in sequences if seq in long)
        for window, table in store.tables.items():
            cells = used[window]
            source = saved[window]
            table.positions[: len(cells)] = source.positions[cells]
            table.tokens[: len(cells)] = source.tokens[cells]
            table.lags[: len(cells)] = source.lags[cells]
            table.fill({numbers[seq]: np.searchsorted(cells, source.cells(seq)) for seq in sequences})
    except BaseException:
        store.clear()
        raise
    reuse.release_all(store)  # the requests are gone, but their cells can serve the next ones
    return note


def _check_rows(rows: NDArray[Any], n: int, buffer: NDArray[Any]) -> None:
    if (rows.shape, rows.dtype) != ((n, buffer.shape[1]), buffer.dtype):
        raise ValueError("its rows have the wrong size")


def _types(store: Store) -> str:
    has_v = any(layer.v is not None for layer in store.layers.values())
    return f"type_k={store.size.type_k}" + (f", type_v={store.size.type_v}" if has_v else "")


def _checksum(header: dict[str, str], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()


def _read(path: Path) -> tuple[dict[str, str], Arrays]:
    if not path.is_file():
        raise ModelError(f"there is no saved state at {path}")
    try:
        with safe_open(path, "numpy") as file:
            header = dict(file.metadata() or {})
            if header.get("format") != FORMAT:
                raise ModelError(f"{path} is not a state that pyggml saved")
            if header.get("version") not in VERSIONS:
                raise ModelError(
                    f"{path} is a state of version {header.get('version')!r:.20}; "
                    f"this pyggml reads up to {VERSIONS[-1]}, so upgrade it"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (it is no dict)
    except (SafetensorError, OSError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is cut off, damaged, or not a state that pyggml saved: {error}") from error
    if header.pop("checksum", None) != _checksum(header, arrays):
        raise ModelError(f"{path} is damaged: its checksum does not match")
    return _upgraded(header), arrays


def _upgraded(header: dict[str, str]) -> dict[str, str]:
    """Up to version 2, either all sequences were long or none, and the fingerprint's ending said which."""
    if header["version"] not in ("1", "2"):
        return header
    model = header.get("model", "")
    long = header.get("sequences", "[]") if model.endswith("longrope") else "[]"
    return header | {"model": model.removesuffix("longrope"), "long": long}


def _table(arrays: Arrays, window: int | None, sequences: list[int]) -> CellTable:
    positions, tokens, cells, lengths = (
        arrays[f"{window or 0}.{name}"].astype(np.int64) for name in ("positions", "tokens", "cells", "lengths")
    )
    table = CellTable(len(positions), window)
    table.positions[:] = positions
    table.tokens[:] = tokens
    table.lags[:] = arrays.get(f"{window or 0}.lags", 0)
    table.fill(dict(zip(sequences, np.split(cells, np.cumsum(lengths))[:-1], strict=True)))
    return table
