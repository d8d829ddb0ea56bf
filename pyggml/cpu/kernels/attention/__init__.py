"""Flash attention: K and V are read in place, a tile of cells at a time, under a running softmax.

A first step lists the cells that the mask leaves visible, once for all layers, and only those are read. A band of
tokens that see mostly the same cells, as in a prompt or a draft, is taken together. Any other token, as in decoding one
or many sequences, is taken alone. The mask decides, at run time.

backward.py has the gradients.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from pyggml.cpu.kernels.attention import backward, few_queries, many_queries, summaries, weighted_sums
from pyggml.cpu.kernels.attention.many_queries import NARROW, WIDE
from pyggml.cpu.kernels.attention.parts import Attention, merge
from pyggml.cpu.kernels.attention.visible import Banding, visible
from pyggml.cpu.kernels.attention.windows import window_lists
from pyggml.cpu.kernels.copies import alias, dense
from pyggml.cpu.kernels.rows import bias_of
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import HAS_FAST_PAIRS
from pyggml.graph.ops.attention import Scoring
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32

CACHED_QUERIES = 384 << 10  # bytes of a crew's queries and results, which stay in the L2 cache
LONG_PART = 512  # cells: merging parts of that length costs next to nothing
SHORT_PART = 32
WORTH_ROUNDING = 512  # cells: with fewer, the gain is not worth compiling a larger kernel


class Method(NamedTuple):
    """A way to attend for a band of tokens."""

    cost: float  # for each token and head, where a query that wastes nothing costs 1
    band: int
    crew: int
    block: int  # 0 for the kernel of few queries


def _together(band: int, group: int, width: int) -> Method:
    divisors = [n for n in range(1, min(group, 256) + 1) if group % n == 0]
    crew = max((n for n in divisors if 4 * width * band * n <= CACHED_QUERIES), default=1)
    n_queries = band * crew
    conversion = 4  # of a tile, which costs as much as so many queries
    methods = []
    for block, slowness in ((WIDE, 1.0), (NARROW, 1.15)):
        n_lanes = -(-n_queries // block) * block
        methods.append(Method((n_lanes * slowness + conversion) / n_queries, band, crew, block))
    return min(methods)


def _methods(q: Tensor, k: Tensor, v: Tensor, heads_differ: bool) -> list[Method]:
    """The method for bands, unless it could never pay, and then that for single tokens."""
    group = 1 if heads_differ else q.ne[2] // k.ne[2]
    width = k.ne[0] + v.ne[0]
    longest_band = WIDE if group >= 4 else 2 * WIDE
    bands = _together(min(q.ne[1], longest_band), group, width)
    if heads_differ:  # in what they see, so that they cannot share a pass over K and V
        return [bands]
    singles = Method(1.4 + 5 / group, 1, few_queries.crew_size(group), 0)  # the 5 is for reading the cache again
    if q.ne[1] <= 2 * WIDE:  # for more, a block's biases for each token and cell would take too much room
        singles = min(singles, _together(1, group, width))
    return [bands, singles] if bands.cost < singles.cost else [singles]


def _split(plan: Plan, method: Method, q: Tensor, k: Tensor, nanoseconds: float) -> tuple[int, int]:
    """Into how many parts to cut the heads, and the cells, to keep all threads busy.

    Each part of the cells must be merged, but a part of the heads reads short runs of memory, which is slower.
    """
    n_tasks = -(-q.ne[1] // method.band) * q.ne[3]
    n_units = q.ne[2] // method.crew if method.block else k.ne[2]
    n_threads = min(plan.n_threads, plan.n_tasks(plan.n_threads, nanoseconds))
    if method.band * method.crew > WIDE:  # bound by arithmetic
        n_head_parts = n_units
    else:
        n_long_parts = n_tasks * max(1, k.ne[1] // LONG_PART)
        n_head_parts = math.gcd(n_units, -(-n_threads // n_long_parts))
    n_tasks *= n_head_parts
    for_equal_shares = n_threads // math.gcd(n_threads, n_tasks)
    for_four_each = -(-4 * n_threads // n_tasks)
    n_parts = min(for_equal_shares, for_four_each, k.ne[1] // SHORT_PART)
    return n_head_parts, max(n_parts, 1)


def _attend_in_window(plan: Plan, node: Tensor, scoring: Scoring) -> Tensor:
    """As `_attend`, always in one part. The threads decide only the size of a crew, which changes no bit."""
    q = dense(plan, node.src[0])
    k, v = (dense(plan, x, x.type) for x in node.src[1:3])
    _, n_tokens, n_head, n_batches = q.ne
    _, slopes, sinks = bias_of(plan, scoring, node.src[3:], n_tokens, q)
    group = n_head // k.ne[2]
    width = k.ne[0] + v.ne[0]
    n_blocks = -(-n_tokens // WIDE) * n_head * n_batches
    largest = min(_together(WIDE, group, width).crew, n_blocks // (4 * plan.n_threads))
    crew = max((n for n in range(1, largest + 1) if group % n == 0), default=1)

    lists = plan.shared(window_lists, n_tokens, scoring.window, Banding(WIDE, 2 * WIDE))
    ne = n_head, n_tokens * n_batches, 1
    weights = raw_tensor(F32, (2, *ne), "weights")
    operands = q, k, v, slopes, sinks, alias(node, (v.ne[0], *ne)), weights
    settings = scoring.scale, scoring.softcap, scoring.window
    step = Attention(*operands, *settings, lists.cells, lists.biases, WIDE, 2 * WIDE, crew, n_head // crew)
    n_scores = n_tokens * n_head * n_batches * scoring.window
    many_queries.attend(plan, step, WIDE, n_scores * width / 60, rounds=False)
    return weights


def _attend(plan: Plan, node: Tensor, *, in_one_part: bool) -> Tensor:
    """Adds the steps, and gives their `Attention.weights`. With one part, the threads change no bit of the result."""
    scoring = Scoring(*node.params)
    if scoring.window:
        return _attend_in_window(plan, node, scoring)
    q = dense(plan, node.src[0])
    k, v = (dense(plan, x, x.type) for x in node.src[1:3])
    mask, slopes, sinks = bias_of(plan, scoring, node.src[3:], k.ne[1], q)
    heads_differ = mask.ne[2] > 1
    methods = _methods(q, k, v, heads_differ)
    n_scores = q.nelements // q.ne[0] * k.ne[1]
    nanoseconds = n_scores * (k.ne[0] + v.ne[0]) / 60 * methods[0].cost
    splits = [_split(plan, method, q, k, nanoseconds) for method in methods]

    n_parts = 1 if in_one_part else splits[0][1]
    ne = q.ne[2], q.ne[1] * q.ne[3], n_parts
    parts = alias(node, (v.ne[0], *ne)) if n_parts == 1 else raw_tensor(F32, (v.ne[0], *ne), "parts")
    weights = raw_tensor(F32, (2, *ne), "weights")
    lists = None
    operands = q, k, v, slopes, sinks, parts, weights, scoring.scale, scoring.softcap, scoring.window
    for (cost, band, crew, block), (n_head_parts, _) in zip(methods, splits, strict=True):
        min_density = cost / methods[-1].cost if cost < methods[-1].cost else 0.0
        lists = plan.shared(visible, mask, q.ne[1], Banding(band, band + block, min_density), lists)
        if heads_differ:
            n_head_parts = q.ne[2]
        step = Attention(*operands, lists.cells, lists.biases, band, band + block, crew, n_head_parts)
        if block:
            pays = HAS_FAST_PAIRS and block == WIDE and band >= WIDE and k.ne[1] >= WORTH_ROUNDING
            many_queries.attend(plan, step, block, nanoseconds, rounds=scoring.rounded and pays)
        else:
            few_queries.attend(plan, step, nanoseconds)
    if n_parts > 1:
        merge(plan, parts, weights, node)
    return weights


def _exact_weights(plan: Plan, node: Tensor, *sources: Tensor) -> list[Tensor]:
    """Where a node leaves its weights for the backward pass, if they are exact. A write to any of these empties it."""
    return []


def _lower(plan: Plan, node: Tensor) -> None:
    weights = _attend(plan, node, in_one_part=False)
    if weights.ne[3] == 1 and not Scoring(*node.params).rounded:
        plan.shared(_exact_weights, node, *node.src).append(weights)


def _summarize(plan: Plan, node: Tensor) -> None:
    g, result, *sources = node.src
    scoring = Scoring(*node.params)
    left_over = plan.shared(_exact_weights, result, *sources)
    if left_over:
        weights = left_over[0]
    else:
        result = raw_tensor(F32, result.ne, "flash_attn_ext", tuple(sources), scoring._replace(rounded=False))
        weights = _attend(plan, result, in_one_part=True)
    q, k, _, *extras = sources
    sinks = bias_of(plan, scoring, tuple(extras), k.ne[1], q).sinks
    summaries.add_step(plan, summaries.Summarize(dense(plan, g), result, weights, sinks, node))


OPS = {
    "flash_attn_ext": _lower,
    "flash_attn_ext_summaries": _summarize,
    "flash_attn_ext_back": backward.lower,
    "flash_attn_ext_mask_back": backward.lower,
    "weighted_sums": weighted_sums.lower,
}
