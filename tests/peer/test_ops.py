"""The op table, and pyggml's names, in the real ggml."""

import inspect

import numpy as np
import pytest

import pyggml as gg
from pyggml.graph import ops
from tests.cpu.op_table import CASES
from tests.cpu.test_ops import assert_close
from tests.peer.libggml import library

pytestmark = [pytest.mark.peer, pytest.mark.slow]

BEYOND_GGML = (
    "diag_mask_inf",  # which it has dropped
    "causal_conv",
    "delta_rule",
    "selective_scan",
    "mix_rows",
    "token_losses",
    "l2_norm-F16",  # it takes only F32
    "rope_ext-untruncated",
    "conv_1d_dw-F32[2,1,3]",  # it takes no batch
    "conv_transpose_1d-F32[6,5,3]",  # nor padding or dilation
    "cast-I32[77,5,3,2]-I64",  # these three abort
    "cast-I64[77,5,3,2]-I32",
    "cast-Q8_0[96,25,3]-F16",
    "cpy-F32[48,6]-Q8_0[32,9]",  # it writes wrong values when the source's rows are not whole blocks
)
# The NMSE that ggml's test-backend-ops allows, by the start of a case's name.
LIMITS = {("mul_mat", "flash_attn_ext", "v_in_k", "conv"): 5e-4, ("soft_max", "cast", "cpy"): 1e-6, ("",): 1e-7}
F16_TABLE = 2.0**-22  # its GELU rounds both x and the result to F16, which 1e-7 only just covers on average


def leaf(g, type, stored):
    ne0 = stored.shape[3] * stored.itemsize // type.type_size * type.block_size
    tensor = g.new_tensor_4d(type, ne0, *stored.shape[2::-1])
    tensor.memory[:] = stored.reshape(-1).view(np.uint8)
    return tensor


def in_both(ggml, build, *arrays):
    """What pyggml and ggml make of float32 arrays."""
    arrays = [np.array(array, np.float32, ndmin=4) for array in arrays]
    ours, theirs = (build(g, *(leaf(g, gg.F32, array) for array in arrays)) for g in (gg, ggml))
    assert (ours.type, ours.ne, ours.nb) == (theirs.type, theirs.ne, theirs.nb)
    return ours.numpy(), ggml.evaluate(theirs).reshape(ours.shape)


@pytest.mark.parametrize("case", [c for c in CASES if not c.name.startswith(BEYOND_GGML)], ids=lambda case: case.name)
def test_op_equals_ggml(ggml, case):
    rng = np.random.default_rng(0)
    stored = [(input.type, input.make(rng)[0]) for input in case.inputs]
    ours, theirs = (case.build(g, *(leaf(g, *input) for input in stored)) for g in (gg, ggml))
    assert (ours.type, ours.ne, ours.nb) == (theirs.type, theirs.ne, theirs.nb)
    got, want = ours.numpy(), ggml.evaluate(theirs)
    if case.name.startswith("top_k"):  # ggml promises no order
        got, want = np.sort(got), np.sort(want)
    limit = next(limit for starts, limit in LIMITS.items() if case.name.startswith(starts))
    assert_close(got, want, max(limit, F16_TABLE) if case.name.startswith("geglu-") else limit)


def test_every_op_is_in_the_table_or_has_a_test_of_its_own():
    tested = {case.name.split("-")[0] for case in CASES}
    elsewhere = ("view_", "reshape", "permute", "transpose", "map_custom", "custom_4d", "opt_step_adamw")
    assert [
        name for name in ops.__all__ if name.islower() and name not in tested and not name.startswith(elsewhere)
    ] == []


def test_functions_have_ggmls_names_and_parameters():
    ours_alone = {"causal_conv", "constant", "delta_rule", "diag_mask_inf", "load", "quantize", "read_gguf", "tensor"}
    ours_alone |= {"finetune", "grad", "selective_scan"}
    renamed = {"mul_mat_id": {"as": "experts"}, "reshape": {"b": "ne"}}
    for name in {name for name in gg.__all__ if name.islower()} - ours_alone:
        theirs = [
            p for _, p in library().prototypes[name] if p not in ("ctx", "n_dims" * (name == "new_tensor"), "n_args")
        ]
        ours = [p.name for p in inspect.signature(getattr(gg, name)).parameters.values() if p.kind != p.KEYWORD_ONLY]
        assert ours == [renamed.get(name, {}).get(p, p) for p in theirs], name


def test_types_and_constants_have_ggmls_numbers(ggml):
    for type in gg.Type:
        assert type.value == getattr(library().base, f"GGML_TYPE_{type.name}")
        assert (type.block_size, type.type_size) == (ggml.blck_size(type), ggml.type_size(type))
        assert gg.row_size(type, 512) == ggml.row_size(type, 512)
        assert gg.element_size(gg.new_tensor_1d(type, 256)) == ggml.element_size(ggml.new_tensor_1d(type, 256))
    for name in filter(str.isupper, ops.__all__):
        defines = library().defines
        assert getattr(gg, name) == (defines[name] if name in defines else getattr(library().base, f"GGML_{name}"))


@pytest.mark.parametrize("arguments", [(0, 0.3, 0.1), (0, 2.1, 0.3), (1, 1.3, 0.1), (0, 0.6, 0.1), (0.1, 0.7, 0.2)])
def test_arange_ends_where_ggmls_does(ggml, arguments):
    np.testing.assert_allclose(*in_both(ggml, lambda g: g.arange(*arguments)), rtol=1e-6)


def test_adamw_changes_the_parameter_and_its_moments_as_ggmls_does(ggml):
    def build(g, a, grad, m, v, settings):
        if g is ggml:
            a.pointer.flags |= 4  # GGML_TENSOR_FLAG_PARAM, on which it insists
        return g.concat(g.concat(g.opt_step_adamw(a, grad, m, v, settings), m, 1), v, 1)

    a, grad, m, v = np.random.default_rng(0).standard_normal((4, 5, 77))
    ours, theirs = in_both(ggml, build, a, grad, m, v * v, [0.1, 0.9, 0.95, 0.01, 0.3, 1.7, 2.5])
    assert_close(ours, theirs, 1e-12)


def test_reads_and_writes_happen_in_ggmls_order(ggml):
    def build(g, x, y):
        before = g.scale(x, 10.0)
        return g.concat(g.concat(before, g.cpy(y, x), 0), g.scale(x, 100.0), 0)

    ours, theirs = in_both(ggml, build, [1], [2])
    assert ours.tolist() == theirs.tolist() == [10, 2, 200]


@pytest.mark.parametrize("op", ["map_custom1", "map_custom2", "map_custom3", "custom_4d"])
def test_one_c_function_serves_both_libraries(ggml, op):
    """It sees ggml's own declaration of the struct, and follows strides."""
    ffi, n_sources = library().ffi, 4 if op == "custom_4d" else int(op[-1])

    def element(tensor, i0, i1):
        assert tensor.type == gg.F32.value
        return ffi.cast("float *", ffi.cast("char *", tensor.data) + i0 * tensor.nb[0] + i1 * tensor.nb[1])

    @ffi.callback("ggml_custom_op_t" if op == "custom_4d" else f"ggml_custom{n_sources}_op_t")
    def weighted_sum(dst, *rest):
        *sources, ith, nth, userdata = rest
        sources = sources or [source for source in dst.src if source]
        for i1 in range(ith, dst.ne[1], nth):
            for i0 in range(dst.ne[0]):
                weights = ffi.cast("float *", userdata)
                element(dst, i0, i1)[0] = sum(weights[k] * element(s, i0, i1)[0] for k, s in enumerate(sources))

    def build(g, *tensors):
        sources = [g.transpose(tensor) for tensor in tensors]
        before = (gg.F32, 3, 2, 1, 1, sources, *[n_sources] * (g is ggml)) if op == "custom_4d" else sources
        return getattr(g, op)(*before, weighted_sum, gg.N_TASKS_MAX, weights)

    weights, arrays = ffi.new("float[]", [1, 2, 3, 4]), np.arange(n_sources * 6).reshape(n_sources, 3, 2)
    ours, theirs = in_both(ggml, build, *arrays)
    assert ours.tolist() == theirs.tolist() == sum((k + 1) * array.T for k, array in enumerate(arrays)).tolist()


def test_deliberate_differences_are_as_documented(ggml):
    ours, theirs = in_both(ggml, lambda g, x, mask: g.soft_max_ext(x, mask, 1.0, 0.0), [1, 2], [-np.inf, -np.inf])
    assert ours.tolist() == [0, 0]
    assert np.isnan(theirs).all()
    assert [result.item() for result in in_both(ggml, lambda g, x: g.argmax(x), [7, 7, 7])] == [0, 2]
    ours, theirs = in_both(ggml, lambda g, x: g.top_k(x, 3), [1, 4, 3, 2])
    assert ours.tolist() == [1, 2, 3] != theirs.tolist()
