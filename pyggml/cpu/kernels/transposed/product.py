"""mul_mat_back and mul_mat_id_back: rows times a matrix as it is stored, so that the sums run down its columns.

No transposed matrix is ever kept. A task takes a few strips of columns, and goes down them a span of rows at a time.
It turns a strip's span into panels in its scratch, and all its tokens pass those in the loops of the forward product.
A token's terms are added in one order, however the work is divided.
"""

from __future__ import annotations

from typing import NamedTuple

from pyggml.cpu.arguments import Written, arguments, at, share, unravel
from pyggml.cpu.kernel_cache import Body, kernel
from pyggml.cpu.kernels.activations import STRIP_BYTES, UNIT_BYTES, rounded
from pyggml.cpu.kernels.bands import quantized_loops
from pyggml.cpu.kernels.copies import alias, contiguous, copy, dense, zeros
from pyggml.cpu.kernels.matmul import BAND, clear_sums, load_columns, load_sums
from pyggml.cpu.kernels.panels import PANEL, SUM_BYTES, packed
from pyggml.cpu.kernels.routes import (
    BATCH_END,
    BATCH_I2,
    BATCH_I3,
    BATCH_START,
    ROUTE_OUT,
    ROUTE_X,
    WORD,
    as_rows,
    by_expert,
    fused_addend,
    in_order,
)
from pyggml.cpu.kernels.tiles import TILE, f32_loops
from pyggml.cpu.kernels.transposed.squares import LINE, ROUNDED_BYTES, SIDE, SPARE_BYTES, reader, square_rounder
from pyggml.cpu.plan import Plan
from pyggml.cpu.simd import call_address, clear_bytes, f32, helper, peek, store
from pyggml.graph.tensor import Tensor, raw_tensor
from pyggml.graph.types import F32, Q8_0

# A span's panel stays in the L1 cache, and a task's activations for it in the L2 cache.
SPAN = 256  # rows of weights that are turned at a time
ROUNDED_SPAN = 512
MOST_TOKENS = 11 * BAND  # that pass what has been turned once
MOST_STRIPS = 12  # of a task, which keeps its sums under a megabyte
CACHED_INPUT = 4 << 20  # bytes of activations that are cheap to read again, from the L3 cache

PANELS_A_STRIP = SIDE // PANEL

# Where things lie in a task's scratch: the addresses of a band's tokens, the reader's spare memory, a square that is
# about to be rounded, the panels, and the sums.
SCRATCH_SPARE = WORD * BAND
SCRATCH_SQUARE = SCRATCH_SPARE + SPARE_BYTES
SCRATCH_PANELS = SCRATCH_SQUARE + 4 * SIDE * SIDE
PANEL_BYTES = SPAN * LINE  # which is enough for a rounded span too
SCRATCH_SUMS = SCRATCH_PANELS + PANELS_A_STRIP * PANEL_BYTES


class Transposed(NamedTuple):
    weights: Tensor  # `[k, m, ...]`, or their panels
    x: Tensor  # rows of m floats, or of rounded activations
    addend: Tensor  # used only if `adds`
    out: Written  # [k, n_rows]
    batches: Tensor
    routes: Tensor
    m: int
    rows_at_once: int  # that one step along the second dimension of `weights` passes
    reader: int  # an address
    rounder: int  # an address, or 0
    loops: int  # an address
    adds: int
    span: int
    n_tokens: int  # for which each panel has sums
    n_strip_parts: int
    n_route_parts: int


@helper
def turn_span(p: Transposed, matrix: int, start: int, length: int, column: int, scratch: int) -> None:
    """Fills the panels from `length` rows of a strip."""
    k = p.out.ne[0]
    stride = p.weights.nb[1]
    panels = scratch + SCRATCH_PANELS
    square = scratch + SCRATCH_SQUARE
    spare = scratch + SCRATCH_SPARE
    for row in range(0, length, SIDE):
        source = matrix + (start + row) // p.rows_at_once * stride
        n_rows = min(SIDE, length - row)
        if not p.rounder:
            call_address(p.reader, source, stride, n_rows, column, k, panels + row * LINE, PANEL_BYTES, spare)
            continue
        call_address(p.reader, source, stride, n_rows, column, k, square, SIDE * LINE, spare)
        for panel in range(PANELS_A_STRIP if n_rows < SIDE else 0):
            clear_bytes(square + (panel * SIDE + n_rows) * LINE, (SIDE - n_rows) * LINE)
        call_address(p.rounder, square, panels + row // SIDE * ROUNDED_BYTES, PANEL_BYTES)


@helper
def write_band(p: Transposed, band: int, n_tokens: int, column: int, sums: int) -> None:
    k = p.out.ne[0]
    for token in range(n_tokens):
        result = load_sums(sums, token)
        route = at(p.routes, band + token)
        if p.rounder:
            end_of_x = at(p.x, peek(route + ROUTE_X) + 1)
            result *= peek(end_of_x - UNIT_BYTES, f32)
        if p.adds:
            result += load_columns(at(p.addend, peek(route + ROUTE_OUT)), column, k)
        out = at(p.out, peek(route + ROUTE_OUT))
        store(out + 4 * column, result, k - column)


@helper
def add_span(p: Transposed, panel: int, row: int, column: int, start: int, end: int, sums: int, tokens: int) -> None:
    """Multiplies the span from `row` on by the routes from `start` to `end`. The last span writes their results."""
    length = min(p.span, p.m - row)
    in_x = 4 * row
    if p.rounder:
        length = (length + SIDE - 1) // SIDE * SIDE
        in_x = row // SIDE * STRIP_BYTES
    for band in range(start, end, BAND):
        n_tokens = min(BAND, end - band)
        for token in range(n_tokens):
            x = at(p.x, peek(at(p.routes, band + token) + ROUTE_X))
            store(tokens + WORD * token, x + in_x)
            if row == 0:
                clear_sums(sums, token)
        call_address(p.loops, panel, length, tokens, n_tokens, sums)
        if row + p.span >= p.m:
            write_band(p, band, n_tokens, column, sums)
        if p.span < p.m:  # or else the next band can use the same sums
            sums += BAND * SUM_BYTES


@kernel
def transposed_product() -> Body:
    def run(address: int, task: int, n_tasks: int, scratch: int) -> None:
        p = arguments(address, Transposed)
        strip_part, route_part, index = unravel(task, p.n_strip_parts, p.n_route_parts)
        batch = at(p.batches, index)
        matrix = at(p.weights, 0, peek(batch + BATCH_I2), peek(batch + BATCH_I3))
        base = peek(batch + BATCH_START)
        first_route, last_route = share(peek(batch + BATCH_END) - base, route_part, p.n_route_parts, TILE)
        first, last = share(p.out.ne[0], strip_part, p.n_strip_parts, SIDE)
        for start in range(base + first_route, base + last_route, p.n_tokens):
            end = min(start + p.n_tokens, base + last_route)
            for row in range(0, p.m, p.span):
                sums = scratch + SCRATCH_SUMS
                for column in range(first, last, PANEL):
                    if column % SIDE == 0:
                        turn_span(p, matrix, row, min(p.span, p.m - row), column, scratch)
                    panel = scratch + SCRATCH_PANELS + column % SIDE // PANEL * PANEL_BYTES
                    add_span(p, panel, row, column, start, end, sums, scratch)
                    if p.span < p.m:
                        sums += p.n_tokens * SUM_BYTES

    return run


def _in_whole_strips(plan: Plan, x: Tensor) -> Tensor:
    """With zeros after each row, as far as rounding needs them."""
    m = x.ne[0]
    missing = -m % SIDE
    if not missing:
        return x
    padded = raw_tensor(F32, (m + missing, *x.ne[1:]), "pad")
    copy(plan, x, alias(padded, x.ne, padded.nb))
    tail = alias(padded, (missing, *x.ne[1:]), padded.nb, 4 * m)
    copy(plan, zeros(tail.ne), tail)
    return padded


def _parts(plan: Plan, x: Tensor, n_strips: int, n_batches: int, nanoseconds: float) -> tuple[int, int]:
    """Into how many parts a batch's strips and its routes are cut.

    They are few, since each part of the strips reads all of `x`, and each part of the routes turns all the weights.
    """
    n_routes = -(-x.ne[1] // n_batches)
    tasks_a_thread = 1 if x.nbytes > CACHED_INPUT else 2
    n_tasks = min(plan.n_tasks(1 << 30, nanoseconds), tasks_a_thread * plan.n_threads)
    tasks_a_batch = -(-n_tasks // n_batches)
    to_stay_cached = -(-n_routes // MOST_TOKENS)
    to_keep_busy = min(-(-tasks_a_batch // n_strips), -(-n_routes // BAND))
    n_route_parts = max(to_stay_cached, to_keep_busy)
    n_strip_parts = max(-(-n_strips // MOST_STRIPS), -(-tasks_a_batch // n_route_parts))
    if n_batches == 1 and n_strip_parts > plan.n_threads:
        n_strip_parts += -n_strip_parts % plan.n_threads  # so that no thread is left with a last task alone
    return min(n_strips, n_strip_parts), n_route_parts


def _add_product(plan: Plan, node: Tensor, addend: Tensor | None, batches: Tensor, routes: Tensor) -> None:
    weights, x = node.src[:2]
    (is_rounded,) = node.params
    k, m = weights.ne[:2]
    out = as_rows(node)
    if not m:
        copy(plan, alias(addend, out.ne, addend.nb) if addend else zeros(out.ne), out)
        return
    x = rounded(plan, _in_whole_strips(plan, x), Q8_0) if is_rounded else as_rows(contiguous(plan, x))
    panels = packed(plan, weights)

    n_batches = batches.ne[1]
    n_strips = -(-k // SIDE)
    turning_ns = n_batches * k * m * 0.1
    computing_ns = out.nelements * m / (200 if is_rounded else 80)
    nanoseconds = turning_ns + computing_ns
    n_strip_parts, n_route_parts = _parts(plan, x, n_strips, n_batches, nanoseconds)
    n_tokens = min(MOST_TOKENS, -(-out.ne[1] // BAND) * BAND)

    product = Transposed(
        weights=panels or dense(plan, weights, weights.type),
        x=x,
        addend=addend or x,
        out=out,
        batches=batches,
        routes=routes,
        m=m,
        rows_at_once=PANEL if panels else 1,
        reader=reader(weights.type, is_packed=panels is not None),
        rounder=square_rounder() if is_rounded else 0,
        loops=quantized_loops(Q8_0, several=True) if is_rounded else f32_loops(k),
        adds=addend is not None,
        span=ROUNDED_SPAN if is_rounded else SPAN,
        n_tokens=n_tokens,
        n_strip_parts=n_strip_parts,
        n_route_parts=n_route_parts,
    )
    n_panels = -(-n_strips // n_strip_parts) * PANELS_A_STRIP  # of a task
    scratch = SCRATCH_SUMS + n_panels * n_tokens * SUM_BYTES
    n_tasks = n_batches * n_route_parts * n_strip_parts
    plan.add(transposed_product(), product, n_tasks, nanoseconds, scratch=scratch)


def _mul_mat_back(plan: Plan, node: Tensor) -> None:
    _add_product(plan, node, fused_addend(plan, node), *in_order(plan, node))


def _mul_mat_id_back(plan: Plan, node: Tensor) -> None:
    experts, g, ids = node.src
    _add_product(plan, node, None, *by_expert(plan, ids, experts.ne[2], g.ne[1]))


OPS = {"mul_mat_back": _mul_mat_back, "mul_mat_id_back": _mul_mat_id_back}
