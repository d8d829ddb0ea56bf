"""The backward kernel's arguments, and what a task keeps in its scratch: a block of tokens, and a span of tiles."""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import Written, at, at_most
from pyggml.cpu.kernels.attention.backward_tasks import Work
from pyggml.cpu.kernels.attention.squares import (
    SQUARE,
    load_rows,
    n_squares,
    scale_finite,
    store_rows,
    transpose_each,
)
from pyggml.cpu.kernels.values import WIDTH
from pyggml.cpu.simd import clear_bytes, helper, inline
from pyggml.graph.tensor import Tensor
from pyggml.graph.types import F32, Type

N_TILES = 4  # in a span; a block of tokens is copied once for all of them
SPAN = N_TILES * WIDTH


class Backward(NamedTuple):
    g: Tensor  # [dv, n_head, n_tokens, n_batches]
    summaries: Tensor  # see summaries.py
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor
    slopes: Tensor
    tasks: Tensor
    g_q: Written  # zeros at first
    g_k: Written  # [d, n_kv, n_crews, n_batches]
    g_v: Written
    g_mask: Written  # zeros at first
    crew: int  # heads whose parts of `g_k` and `g_v` are added up here
    scale: float
    softcap: float
    window: int


class Block(NamedTuple):
    """Some tokens of a head, and the addresses of their squares."""

    first: int
    n_tokens: int
    head: int
    batch: int
    q: int
    g: int
    g_q: int
    weights: int
    g_scores: int


class Tile(NamedTuple):
    """Some cells, and the addresses of their squares. In all but `k_rows`, a cell is a column."""

    first: int
    biases: int  # for the present block
    k_rows: int
    k: int
    v: int
    g_k: int
    g_v: int


def scratch_size(d: int, dv: int) -> int:
    block = 2 + 2 * n_squares(d) + n_squares(dv)
    tile = 1 + 3 * n_squares(d) + 2 * n_squares(dv)
    return (block + N_TILES * tile) * SQUARE


@inline
def block_at(a: Backward, scratch: int, first: int, head: int, batch: int) -> Block:
    k_size = n_squares(a.k.ne[0]) * SQUARE
    q = scratch + 2 * SQUARE
    n_tokens = at_most(WIDTH, a.q.ne[1] - first)
    return Block(
        first, n_tokens, head, batch, q, g=q + 2 * k_size, g_q=q + k_size, weights=scratch, g_scores=scratch + SQUARE
    )


@inline
def tile_at(a: Backward, scratch: int, first: int) -> Tile:
    k_size = n_squares(a.k.ne[0]) * SQUARE
    v_size = n_squares(a.v.ne[0]) * SQUARE
    tiles = scratch + 2 * SQUARE + 2 * k_size + v_size
    biases = tiles + first // WIDTH % N_TILES * (SQUARE + 3 * k_size + 2 * v_size)
    k_rows = biases + SQUARE
    k = k_rows + k_size
    v = k + k_size
    g_k = v + v_size
    return Tile(first, biases, k_rows, k, v, g_k, g_v=g_k + k_size)


@helper
def open_tile(k_type: Type, v_type: Type, a: Backward, t: Tile, b: Block) -> None:
    """For the KV head of the block, whose squares it uses on the way."""
    d, n_kv, n_head_kv, n_batches = a.k.ne
    dv = a.v.ne[0]
    head = b.head // (a.q.ne[2] // n_head_kv)
    batch = b.batch // (a.q.ne[3] // n_batches)
    load_rows(k_type, t.k_rows, at(a.k, t.first, head, batch), a.k.nb[1], n_kv - t.first, d)
    transpose_each(t.k, t.k_rows, n_squares(d))
    scale_finite(t.k_rows, n_squares(d), a.scale)
    load_rows(v_type, b.g, at(a.v, t.first, head, batch), a.v.nb[1], n_kv - t.first, dv)
    transpose_each(t.v, b.g, n_squares(dv))
    clear_bytes(t.g_k, (n_squares(d) + n_squares(dv)) * SQUARE)


@helper
def close_tile(a: Backward, t: Tile, b: Block) -> None:
    """Crews, and batches, that share K and V take turns in the gradient, as if it were K and V repeated."""
    d, n_kv, n_head_kv, n_batches = a.k.ne
    dv = a.v.ne[0]
    group = a.q.ne[2] // n_head_kv
    n_sharing = a.q.ne[3] // n_batches
    head = b.head % group // a.crew * n_head_kv + b.head // group
    batch = b.batch % n_sharing * n_batches + b.batch // n_sharing
    count = min(WIDTH, n_kv - t.first)
    transpose_each(b.q, t.g_k, n_squares(d))
    store_rows(at(a.g_k, t.first, head, batch), a.g_k.nb[1], b.q, count, d)
    transpose_each(b.g, t.g_v, n_squares(dv))
    store_rows(at(a.g_v, t.first, head, batch), a.g_v.nb[1], b.g, count, dv)


@helper
def open_block(a: Backward, work: Work, b: Block) -> None:
    d = a.q.ne[0]
    load_rows(F32, b.q, at(a.q, b.first, b.head, b.batch), a.q.nb[1], b.n_tokens, d)
    scale_finite(b.q, n_squares(d), a.scale)  # a NaN that is not hidden is in the summary too
    load_rows(F32, b.g, at(a.g, b.head, b.first, b.batch), a.g.nb[2], b.n_tokens, a.v.ne[0])
    if work.gives_q:
        load_rows(F32, b.g_q, at(a.g_q, b.first, b.head, b.batch), a.g_q.nb[1], b.n_tokens, d)
