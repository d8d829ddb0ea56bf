"""Losses, and the optimizer's step."""

from __future__ import annotations

import itertools
import math

from pyggml.graph.ops import rows
from pyggml.graph.ops.copies import cast
from pyggml.graph.ops.elementwise import scale, weigh
from pyggml.graph.tensor import Tensor, check_types, check_writable, mismatch, overlaps_itself, raw_tensor
from pyggml.graph.types import F32, FLOATS, INTEGERS

_ADAMW_PARAMS = ("alpha", "beta1", "beta2", "eps", "wd", "beta1h", "beta2h")


def cross_entropy_loss(a: Tensor, b: Tensor) -> Tensor:
    """The mean over rows of `-sum(b * log(soft_max(a)))`, for logits `a` and probabilities `b` of one shape: `[1]`.

    Where `b` is 0, a logit may be -inf.
    """
    check_types("cross_entropy_loss", FLOATS, a, b)
    if a.ne != b.ne:
        raise mismatch("cross_entropy_loss", "the logits and the probabilities must have one shape", a, b)
    n_rows = math.prod(a.ne[1:])
    log_probabilities = raw_tensor(F32, a.ne, "log_soft_max", (a,))
    loss = scale(rows.sum(weigh(log_probabilities, b)), -1 / n_rows if n_rows else math.nan)
    return loss if a.type is F32 else cast(loss, a.type)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """`-log(soft_max(row)[target])` for each row of `logits` `[n_vocab, n]` and the integers `targets` `[n]`: `[n]`."""
    check_types("token_losses", FLOATS, logits)
    check_types("token_losses", INTEGERS, targets)
    if logits.ne[2:] != (1, 1) or targets.ne != (logits.ne[1], 1, 1, 1):
        raise mismatch("token_losses", "logits [n_vocab, n] need targets [n]", logits, targets)
    return raw_tensor(F32, targets.ne, "token_losses", (logits, targets))


def opt_step_adamw(a: Tensor, grad: Tensor, m: Tensor, v: Tensor, adamw_params: Tensor) -> Tensor:
    """One step of AdamW, written into `a` and its moments `m` and `v`, which start as zeros. Gives `a` after the write.

    All four are F32 and of one shape. `adamw_params` `[7]` holds the learning rate, beta1, beta2, eps, the weight
    decay, and for step t (from 1) `1 / (1 - beta1 ** t)` and `1 / (1 - beta2 ** t)`.

    In `Graph(*steps)`, all the gradients that `grad` gives for one loss are computed before the first step. A gradient
    built by hand must be listed first, as in `Graph(*gradients, *steps)`, or it may read an updated parameter.
    """
    op = "opt_step_adamw"
    check_types(op, (F32,), a, grad, m, v, adamw_params)
    if not a.ne == grad.ne == m.ne == v.ne:
        raise mismatch(op, "a parameter, its gradient and its moments must have one shape", a, grad, m, v)
    if adamw_params.nelements != len(_ADAMW_PARAMS):
        raise mismatch(op, f"adamw_params must hold {', '.join(_ADAMW_PARAMS)}", adamw_params)
    for written in (a, m, v):
        check_writable(op, written)
        if overlaps_itself(written):
            raise mismatch(op, "each element needs memory of its own, unlike those of a view that repeats", written)
    for one, other in itertools.combinations((a, m, v), 2):
        if (one.base or one) is (other.base or other) and one.offset == other.offset and one.nelements:
            raise mismatch(op, "the parameter and its two moments must be three different tensors", one, other)
    return raw_tensor(F32, a.ne, op, (a, grad, m, v, adamw_params), (), a.nb, a.base or a, a.offset)
