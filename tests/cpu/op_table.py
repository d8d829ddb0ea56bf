"""The table of cases that every op is tested on. A new op adds a row.

A case builds its result from a library `g` and tensors, and gives what NumPy makes of the same values.
"""

import functools

import numpy as np

import pyggml as gg
from pyggml import BF16, F16, F32, I32, I64, Q4_0, Q8_0
from pyggml.graph.ops.rows import mix_rows
from pyggml.graph.ops.training import token_losses
from pyggml.graph.types import FLOATS, QUANTIZED
from tests.cpu import references as ref
from tests.cpu.op_cases import (
    EIGHT_BIT_ACTIVATIONS,
    EXACT,
    ROUNDED_TO,
    Case,
    Input,
    below,
    distinct_below,
    exact_beside,
    masks,
    normal,
    on_unit,
    op,
    positive,
    stored_as,
    wide,
)

ODD = (77, 5, 3, 2)


def elementwise():
    for name, function in {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}.items():
        for ne in (ODD, (77, 1, 3), (1, 5), (11, 1, 1, 2)):
            yield op(name, [Input(ODD), Input(ne, F32, positive)], lambda a, b, f=function: f(a, ref.tiled(b, a)))
    for type in (F16, BF16):
        yield op("add", [Input(ODD, type), Input((77,))], np.add, limit=ROUNDED_TO[type])
        yield op("silu", [Input(ODD, type)], ref.ACTIVATIONS["silu"], limit=ROUNDED_TO[type])
    unary = {"neg": np.negative, "abs": np.abs, "sqr": np.square, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}
    for name, function in {**unary, "sigmoid": ref.sigmoid, **ref.ACTIVATIONS}.items():
        yield op(name, [Input(ODD, F32, wide)], function)
        yield op(name, [Input((1031,))], function)
    yield op("softplus", [Input(ODD, F32, wide)], lambda x: np.logaddexp(x, 0))
    yield op("softplus", [Input(ODD, F32, lambda rng, shape: rng.uniform(-30, -20, shape))], np.exp)
    yield op(
        "add_id", [Input((77, 3, 4)), Input((77, 5)), Input((3, 4), I32, below(5))], lambda a, b, i: a + b[0, 0][i]
    )
    yield op("leaky_relu", [Input(ODD)], lambda x, slope, _: np.maximum(x, slope * x), 0.1, False)
    yield op("elu", [Input(ODD, F32, wide)], lambda x: np.where(x > 0, x, np.expm1(x.clip(None, 0))))
    yield op("hardsigmoid", [Input(ODD, F32, wide)], lambda x: np.interp(x, [-3, 3], [0, 1]))
    yield op("hardswish", [Input(ODD)], lambda x: x * np.interp(x, [-3, 3], [0, 1]))
    yield op("exp", [Input(ODD)], np.exp)
    yield op("log", [Input(ODD, F32, positive)], np.log)
    yield op("sqrt", [Input(ODD, F32, positive)], np.sqrt)
    yield op("scale", [Input(ODD)], np.multiply, 0.3)
    yield op("scale_bias", [Input(ODD)], lambda x, s, b: x * s + b, 0.3, -2.0)
    yield op("clamp", [Input(ODD)], np.clip, -0.5, 0.25, limit=EXACT)
    for name, f in zip(("reglu", "swiglu", "geglu", "geglu_erf", "geglu_quick"), ref.ACTIVATIONS.values(), strict=True):
        yield op(name, [Input((70, 3, 2))], lambda x, f=f: f(x[..., :35]) * x[..., 35:])
        yield op(f"{name}_swapped", [Input((70, 3, 2))], lambda x, f=f: f(x[..., 35:]) * x[..., :35])
        yield op(f"{name}_split", [Input(ODD), Input(ODD)], lambda a, b, f=f: f(a) * b)
    yield op("swiglu_oai", [Input(ODD), Input(ODD)], ref.swiglu_oai, 1.702, 1.0)


def rows():
    for ne in (ODD, (3, 4), (256, 2)):
        x = [Input(ne)]
        yield op("norm", x, ref.norm, 1e-2)
        yield op("rms_norm", x, ref.rms_norm, 1e-2)
        yield op("l2_norm", x, lambda x, eps: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), eps), 2.0)
        yield op("sum", x, np.sum)
        yield op("sum_rows", x, lambda x: x.sum(-1))
        yield op("mean", x, lambda x: x.mean(-1))
        yield op("soft_max", x, ref.soft_max)
        yield op("argsort", x, lambda x, _: np.argsort(x), gg.SORT_ORDER_ASC, limit=EXACT)
        yield op("argsort", x, lambda x, _: np.argsort(-x), gg.SORT_ORDER_DESC, limit=EXACT)
        yield op("top_k", x, lambda x, k: np.argsort(-x)[..., :k], 3, limit=EXACT)
        yield op("diag_mask_inf", x, lambda x, n: np.where(np.tri(*x.shape[2:], n), x, -np.inf), 1, limit=EXACT)
        yield op("cross_entropy_loss", [*x, Input(ne, F32, on_unit)], ref.cross_entropy_loss)
    yield op("l2_norm", [Input(ODD, F16)], lambda x, _: x / np.linalg.norm(x, axis=-1)[..., None], 1e-12, limit=1e-7)
    for type in (F32, F16):
        inputs = [Input((1031, 7), type), Input((7,), I32, below(1031))]
        yield Case(f"token_losses-{type}", inputs, lambda g, *t: token_losses(*t), ref.token_losses)
        inputs = [Input((77, 3, 5), type), Input((3, 5))]
        yield Case(f"mix_rows-{type}", inputs, lambda g, *t: mix_rows(*t), lambda x, s: s[0, 0][:, None] @ x[0])
    yield op("argmax", [Input((1031, 7))], lambda x: x.argmax(-1), limit=EXACT)


def copies():
    for type in (*FLOATS, I32, I64, Q8_0):
        x = Input((96 if type.is_quantized else 77, 5, 3, 2), type, normal if type in FLOATS else below(2**31))
        yield op("cont", [x], np.copy, limit=EXACT)
        for dim in range(4):
            other = x._replace(ne=(*x.ne[:dim], 32 if dim == 0 else 2, *x.ne[dim + 1 :]))
            yield op("concat", [x, other], lambda a, b, dim: np.concatenate([a, b], 3 - dim), dim, limit=EXACT)
    for old, new in [(F32, F16), (F32, BF16), (F16, F32), (BF16, F32), (F16, BF16), (F32, I32)]:
        yield op("cast", [Input(ODD, old, wide)], stored_as, new, limit=EXACT)
    for old, new in [(I32, F32), (I32, I64), (I64, I32)]:
        yield op("cast", [Input(ODD, old, below(2**31))], stored_as, new, limit=EXACT)
    for old, new in [(F32, Q8_0), (F32, Q4_0), (BF16, Q8_0), (BF16, Q4_0), (Q8_0, F16)]:
        yield op("cast", [Input((96, 25, 3), old)], stored_as, new, limit=EXACT)
    for type in (*FLOATS, *QUANTIZED):
        yield op("cast", [Input((512, 3, 2), type)], stored_as, F32, limit=EXACT)
        yield op("get_rows", [Input((512, 9), type), Input((5,), I32, below(9))], ref.get_rows, limit=EXACT)
    yield op("get_rows", [Input(ODD), Input((4, 3, 2), I32, below(5))], ref.get_rows, limit=EXACT)
    for old, new, ne in [(F32, F32, (32, 9)), (F32, F16, (9, 8, 4)), (F32, Q8_0, (32, 9)), (Q8_0, F32, (9, 32))]:
        inputs = [Input((96, 3) if old.is_quantized else (48, 6), old), Input(ne, new)]
        yield op("cpy", inputs, lambda a, b, new=new: stored_as(a.reshape(b.shape), new), limit=EXACT)
    yield op("cpy", [Input((96, 3)), Input((288,), Q4_0)], lambda a, b: stored_as(a, Q4_0), limit=EXACT)
    for type in (*FLOATS, Q8_0, Q4_0):
        n = 96 if type.is_quantized else 77
        for indices in (Input((7,), I64, distinct_below(9)), Input((7, 3), I32, distinct_below(9))):
            inputs = [Input((n, 9, 3, 2), type), Input((n, 7, 3, 2)), indices]
            yield op("set_rows", inputs, lambda a, b, c, t=type: ref.set_rows(a, stored_as(b, t), c), limit=EXACT)
    yield op("repeat", [Input((7, 1, 3, 1)), Input((21, 5, 6, 2))], ref.tiled, limit=EXACT)
    yield op("repeat", [Input((1, 5), I32, below(9)), Input((3, 5), I32)], ref.tiled, limit=EXACT)
    yield op("pad", [Input(ODD)], lambda x, *p: np.pad(x, [(0, n) for n in p[::-1]]), 3, 0, 2, 1, limit=EXACT)
    padding = 3, 1, 0, 2, 1, 0, 1, 1
    yield op("pad_ext", [Input(ODD)], lambda x, *p: np.pad(x, np.reshape(p, (4, 2))[::-1]), *padding, limit=EXACT)
    yield op("repeat_4d", [Input((7, 1, 3))], lambda x, *_: np.tile(x, (2, 1, 5, 3)), 21, 5, 3, 2, limit=EXACT)
    for ne in [(2310,), (10, 231), (10, 33, 7), (10, 3, 11, 7)]:
        yield op(f"cont_{len(ne)}d", [Input(ODD)], lambda x, *_: x, *ne, limit=EXACT)
    yield op("arange", [], np.arange, -3.0, 40.0, 0.75)


def products():
    for type in (*FLOATS, *QUANTIZED):
        k, draw = (2 * type.block_size, exact_beside(type)) if type.is_quantized else (77, normal)
        for n_tokens in (1, 3, 10, 17, 37):  # every size of tile, and enough tiles to unpack a panel
            yield op("mul_mat", [Input((k, 70), type), Input((k, n_tokens), F32, draw)], ref.mul_mat)
        yield op("mul_mat", [Input((k, 5, 2, 2), type), Input((k, 3, 6, 4), F32, draw)], ref.mul_mat)
        for n_rows, n_tokens in [(1, 1), (1, 19), (3, 19), (1, 61)]:
            x, ids = Input((k, n_rows, n_tokens), F32, draw), Input((3, n_tokens), I32, distinct_below(5))
            yield op("mul_mat_id", [Input((k, 37, 5), type), x, ids], ref.mul_mat_id)
    yield op("mul_mat", [Input((77, 9), F16), Input((77, 4), F16)], ref.mul_mat)
    yield op("mul_mat", [Input((1, 9)), Input((1, 4))], ref.mul_mat)
    for type in (Q4_0, Q8_0, gg.Type.IQ4_NL, gg.Type.IQ4_XS):
        yield op("mul_mat", [Input((2048, 33), type), Input((2048, 130))], ref.mul_mat, limit=EIGHT_BIT_ACTIVATIONS)


def ropes():
    scalings = {
        "plain": (0, 1e4, 1.0, 0.0, 1.0),
        "linear": (0, 5e5, 0.25, 0.0, 1.0),
        "yarn": (512, 1e4, 0.125, 1.0, 0.9),
    }
    for mode in (gg.ROPE_TYPE_NORMAL, gg.ROPE_TYPE_NEOX):
        inputs = [Input((82, 3, 5)), Input((5,), I32, below(300))]
        yield op("rope", inputs, lambda x, p, *rest: ref.rope(x, p, None, *rest, *scalings["plain"], 0, 0), 64, mode)
        for name, scaling in scalings.items():
            for n_dims, has_factors, type in [(82, False, F32), (70, True, F32), (64, False, F16)]:
                rest = (n_dims, mode, *scaling, 32.0, 1.0)
                inputs = [Input((82, 3, 5, 2), type), Input((5,), I32, below(300))]
                yield Case(
                    f"rope_ext-{mode}-{name}-{n_dims}-{type}",
                    inputs + [Input((n_dims // 2,), F32, positive)] * has_factors,
                    lambda g, x, positions, factors=None, rest=rest: g.rope_ext(x, positions, factors, *rest),
                    lambda x, positions, factors=None, rest=rest: ref.rope(x, positions, factors, *rest),
                    ROUNDED_TO[type],
                )
    yarn = (64, gg.ROPE_TYPE_NEOX, *scalings["yarn"], 32.0, 1.0)
    yield Case(
        "rope_ext-untruncated",
        [Input((64, 3, 5)), Input((5,), I32, below(300))],
        lambda g, x, positions: g.rope_ext(x, positions, None, *yarn, truncate=False),
        lambda x, positions: ref.rope(x, positions, None, *yarn, whole=False),
    )
    for mode, n_dims, sections, kinds, powers in [
        (gg.ROPE_TYPE_MROPE, 12, [1, 2, 1, 1], [0, 1, 1, 2, 3, 0], range(6)),
        (gg.ROPE_TYPE_IMROPE, 16, [3, 3, 1, 0], [0, 1, 2, 0, 1, 3, 0, 0], range(8)),
        (gg.ROPE_TYPE_VISION, 8, [4, 4, 4, 4], [0, 0, 0, 0, 1, 1, 1, 1], [0, 1, 2, 3] * 2),
    ]:
        turned = functools.partial(ref.rope_multi, kinds=kinds, powers=powers, n_dims=n_dims)
        rest = (None, n_dims, sections, mode, *scalings["plain"], 32.0, 1.0)
        yield Case(
            f"rope_multi-{mode}",
            [Input((16, 3, 5)), Input((20,), I32, below(300))],
            lambda g, x, positions, rest=rest: g.rope_multi(x, positions, *rest),
            turned,
        )
        yield Case(
            f"rope_multi-{mode}-factors",
            [Input((16, 3, 5)), Input((20,), I32, below(30)), Input((9,), F32, positive)],
            lambda g, x, positions, factors, rest=rest: g.rope_multi(x, positions, factors, *rest[1:]),
            lambda x, positions, factors, turned=turned: turned(x, positions, factors=factors),
        )


def soft_maxes():
    x = Input((77, 5, 6, 2))
    for mask in (Input((77, 5), F32, masks), Input((77, 8), F16, masks), Input((77, 5, 3, 2), F16, masks)):
        for max_bias in (0.0, 8.0):
            yield op("soft_max_ext", [x, mask], ref.soft_max, 0.4, max_bias)

    def with_sinks(g, x, mask, sinks):
        result = g.soft_max_ext(x, mask, 0.4, 0.0)
        g.soft_max_add_sinks(result, sinks)
        return result

    inputs = [x, Input((77, 5), F32, masks), Input((6,))]
    yield Case("soft_max_add_sinks", inputs, with_sinks, lambda x, m, sinks: ref.soft_max(x, m, 0.4, 0.0, sinks))


def attention_inputs(n_tokens, d=64, dv=64, n_head=6, n_head_kv=2, type=F16, planes=(), n_batch=1):
    k, v = (Input((size, 150, n_head_kv, n_batch), type) for size in (d, dv))
    return [Input((d, n_tokens, n_head, n_batch)), k, v, Input((150, n_tokens, *planes), F16, masks)]


def attentions():
    def with_sinks(g, q, k, v, mask, sinks):
        result = g.flash_attn_ext(q, k, v, mask, 0.1, 0.0, 0.0)
        g.flash_attn_ext_add_sinks(result, sinks)
        return result

    def v_in_k(g, q, k, mask):
        return g.flash_attn_ext(q, k, g.view_3d(k, 64, 150, 1, k.nb[1], k.nb[2], 0), mask, 0.1, 0.0, 0.0)

    for n in (1, 3, 70):
        for options in [
            *({"type": type} for type in (*FLOATS, Q8_0, Q4_0)),
            {"d": 40, "dv": 22},
            {"n_head": 7, "n_head_kv": 1},
            {"n_head": 2, "n_head_kv": 2, "n_batch": 2, "planes": (1, 2)},
            {"planes": (6,)},
        ]:
            yield op("flash_attn_ext", attention_inputs(n, **options), ref.attention, 0.1, 0.0, 0.0)
        yield op("flash_attn_ext", attention_inputs(n), ref.attention, 0.1, 8.0, 0.0)
        yield op("flash_attn_ext", attention_inputs(n), ref.attention, 0.3, 0.0, 2.0)
        yield op("flash_attn_ext", attention_inputs(n)[:3], ref.attention, None, 0.1, 0.0, 0.0)
        yield Case(
            f"flash_attn_ext_add_sinks-{n}",
            [*attention_inputs(n), Input((6,), F32, positive)],
            with_sinks,
            lambda q, k, v, mask, sinks: ref.attention(q, k, v, mask, 0.1, sinks=sinks),
        )
        q, k, _, mask = attention_inputs(n, d=96, n_head=4, n_head_kv=1)
        yield Case(f"v_in_k-{n}", [q, k, mask], v_in_k, lambda q, k, mask: ref.attention(q, k, k[..., :64], mask, 0.1))


def recurrent():
    def negative(rng, shape):
        return -rng.random(shape)

    def case(name, inputs, state_size, n_tokens):
        def build(g, *tensors):
            states = g.cont(tensors[-3])  # a copy, so that every run starts from the same
            result = getattr(g, name)(*tensors[:-3], states, *tensors[-2:])
            return g.concat(g.reshape(result, result.nelements), g.reshape(states, states.nelements), 0)

        slots = Input((n_tokens,), I32, lambda rng, shape: rng.integers(-3, 3, shape).clip(-1))
        label = "-".join([name, *(str(list(i.ne)) for i in inputs[:3])]).replace(" ", "")
        return Case(label, [*inputs, Input((state_size, 3)), slots, slots], build, getattr(ref, name))

    for n in (1, 23):
        for taps, channels in [(4, 300), (1, 7), (9, 64)]:
            yield case("causal_conv", [Input((channels, n)), Input((taps, channels))], (taps - 1) * channels, n)
        for d, dv, n_k, n_v in [(64, 64, 2, 2), (21, 45, 2, 6)]:
            k = Input((d, n_k, n), F32, lambda rng, shape: normal(rng, shape) / shape[3] ** 0.5)
            g, beta = (Input((n_v, n), F32, lambda rng, shape, sign=sign: sign * rng.random(shape)) for sign in (-1, 1))
            yield case("delta_rule", [k, k, Input((dv, n_v, n)), g, beta], d * dv * n_v, n)
        for d, dx, n_groups, n_head, n_rates in [(64, 64, 1, 2, 1), (21, 45, 2, 6, 1), (37, 1, 1, 5, 37)]:
            dt = Input((n_head, n), F32, on_unit)
            b = Input((d, n_groups, n))
            inputs = [Input((dx, n_head, n)), dt, Input((n_rates, n_head), F32, negative), b, b]
            yield case("selective_scan", inputs, d * dx * n_head, n)
    ids = Input((3,), I32, lambda rng, shape: rng.integers(0, 4, shape))
    for n_rates, n_kept in [(1, 1), (1, 3), (16, 1)]:
        rates = Input((n_rates, 4), F32, negative)
        b = Input((16, 2, 5, 3))
        inputs = [Input((16, 6, 4, 4)), Input((6, 4, 5, 3)), Input((4, 5, 3)), rates, b, b, ids]
        yield op("ssm_scan", inputs, ref.ssm_scan, n_kept)
    yield op("ssm_conv", [Input((12, 77, 2)), Input((4, 77))], ref.ssm_conv)
    k, gate = Input((16, 2, 5, 3), F32, lambda rng, shape: normal(rng, shape) / 4), Input((1, 4, 5, 3), F32, on_unit)
    for n_kept in (1, 3):
        inputs = [k, k, Input((16, 4, 5, 3)), gate, gate, Input((16, 16, 4, 3))]
        yield op("gated_delta_net", inputs, ref.gated_delta_net, n_kept)


def convolutions():
    sound, picture = Input((45, 3, 2)), Input((37, 9, 3, 2))
    conv_1d, conv_1d_dw, transposed = map(ref.in_1d, (ref.conv_2d, ref.conv_2d_dw, ref.conv_transpose_2d))
    for s, p, d in [(1, 0, 1), (2, 1, 1), (3, 7, 2)]:
        yield op("conv_1d", [Input((3, 3, 5), F16), sound], conv_1d, s, p, d)
        yield op("conv_1d_dw", [Input((4, 1, 3), F16), Input((45, 3))], conv_1d_dw, s, p, d)
        yield op("conv_transpose_1d", [Input((4, 5, 3)), Input((45, 3))], transposed, s, 0, 1)
        steps = s, 2, p, 1, d, 3 - d
        for name, type in [("conv_2d", F16), ("conv_2d_direct", F32)]:
            yield op(name, [Input((3, 2, 3, 5), type), picture], ref.conv_2d, *steps)
        for name, type in [("conv_2d_dw", F16), ("conv_2d_dw_direct", F32)]:
            yield op(name, [Input((3, 2, 1, 3), type), picture], ref.conv_2d_dw, *steps)
        yield op("conv_transpose_2d_p0", [Input((3, 2, 5, 3), F16), Input((7, 9, 3))], square(ref.conv_transpose_2d), s)
        for type in (F32, F16):
            inputs = [Input((3, 2, 3, 5), F16), picture]
            yield op("im2col", inputs, im2col, *steps, True, type, limit=EXACT)
            yield op("im2col", [Input((4, 3, 5), F16), sound], im2col, s, 0, p, 0, d, 0, False, type, limit=EXACT)
    yield op("conv_1d_ph", [Input((3, 3, 5), F16), sound], lambda a, b, s, d: conv_1d(a, b, s, 1, d), 2, 1)
    yield op(
        "conv_1d_dw_ph", [Input((5, 1, 3), F16), Input((45, 3))], lambda a, b, s, d: conv_1d_dw(a, b, s, 2, d), 1, 1
    )
    yield op("conv_2d_sk_p0", [Input((4, 3, 3, 5), F16), picture], lambda a, b: ref.conv_2d(a, b, 4, 3, 0, 0))
    yield op("conv_2d_s1_ph", [Input((5, 3, 3, 5), F16), picture], lambda a, b: ref.conv_2d(a, b, 1, 1, 2, 1))
    yield op("conv_1d_dw", [Input((2, 1, 3)), sound], conv_1d_dw, 2, 1, 1)
    yield op("conv_transpose_1d", [Input((6, 5, 3)), sound], transposed, 3, 4, 2)


def square(conv):
    return lambda a, b, stride: conv(a, b, stride, stride)


def im2col(a, b, s0, s1, p0, p1, d0, d1, is_2d, type):
    if not is_2d:
        a, b, s1, d1 = a[0, :, :, None], b[0, :, :, None], 1, 1
    return stored_as(ref.patches(b, a.shape[2:], s0, s1, p0, p1, d0, d1).transpose(0, 2, 3, 1, 4, 5), type)


def resamplings():
    x = [Input((37, 9, 5, 2))]
    for kind in (gg.OP_POOL_MAX, gg.OP_POOL_AVG):
        for window in [(2, 2, 0), (5, 3, 2), (37, 1, 0)]:
            yield op("pool_1d", x, ref.pool_1d, kind, *window)
        for window in [(2, 2, 2, 2, 0, 0), (3, 4, 2, 1, 1, 2), (2, 2, 1, 1, 0.5, 0.5)]:
            yield op("pool_2d", x, ref.pool_2d, kind, *window)
    linear, cubic, aligned = gg.SCALE_MODE_BILINEAR, gg.SCALE_MODE_BICUBIC, gg.SCALE_FLAG_ALIGN_CORNERS
    for mode in (
        gg.SCALE_MODE_NEAREST,
        linear,
        cubic,
        linear | aligned,
        cubic | aligned,
        linear | gg.SCALE_FLAG_ANTIALIAS,
    ):
        for ne in [(80, 4, 5, 2), (11, 20, 7, 1), (37, 9, 5, 2)]:
            yield op("interpolate", x, ref.interpolate, *ne, mode, limit=1e-10)  # its factors are F32
    yield op("upscale", x, lambda x, *_: x.repeat(3, 2).repeat(3, 3), 3, gg.SCALE_MODE_NEAREST, limit=EXACT)
    yield op("pool_2d", x, ref.pool_2d, gg.OP_POOL_AVG, 2, 1, 5, 3, 0, 0)  # it passes over most values
    yield op("pad_reflect_1d", x, lambda x, *p: np.pad(x, [(0, 0)] * 3 + [p], "reflect"), 36, 4, limit=EXACT)
    yield op("roll", x, lambda x, *shifts: np.roll(x, shifts, (3, 2, 1, 0)), 5, -2, 0, 1, limit=EXACT)
    for n_groups in (1, 2, 4, 5):
        yield op("group_norm", x, ref.group_norm, n_groups, 1e-2)


def fused():
    x, row = Input(ODD), Input((77,))
    for name in ("norm", "rms_norm"):
        yield Case(
            f"{name}-times-weight",
            [x, row],
            lambda g, x, w, name=name: g.mul(getattr(g, name)(x, 1e-3), w),
            lambda x, w, name=name: getattr(ref, name)(x, 1e-3) * w,
        )
    yield Case(
        "rms_norm-scaled", [x], lambda g, x: g.scale(g.rms_norm(x, 1e-3), 0.3), lambda x: ref.rms_norm(x, 1e-3) * 0.3
    )
    for name, f in ref.ACTIVATIONS.items():
        yield Case(
            f"{name}-gate", [x, x], lambda g, a, b, n=name: g.mul(b, getattr(g, n)(a)), lambda a, b, f=f: f(a) * b
        )
    for addend in (Input((45,)), Input((45, 11, 2))):
        yield Case(
            f"mul_mat-plus-{len(addend.ne)}d",
            [Input((77, 45)), Input((77, 11, 2)), addend],
            lambda g, w, x, b: g.add(g.mul_mat(w, x), b),
            lambda w, x, b: ref.mul_mat(w, x) + b,
        )


FAMILIES = (
    elementwise,
    rows,
    copies,
    products,
    ropes,
    soft_maxes,
    attentions,
    recurrent,
    convolutions,
    resamplings,
    fused,
)
CASES = [case for family in FAMILIES for case in family()]
