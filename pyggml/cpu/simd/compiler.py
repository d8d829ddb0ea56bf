"""Teaches Numba about `Vec` and `inline` functions, and turns a kernel into object code. Only this imports Numba."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import lower_constant
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model, typeof_impl

from pyggml.cpu.simd import staging
from pyggml.cpu.simd.floats import LIBM
from pyggml.cpu.simd.target import FEATURES, target_machine
from pyggml.cpu.simd.vector import ELEMENTS, Element, Vec, as_vec
from pyggml.errors import Error
from pyggml.graph.types import Type


class VecType(types.Type):  # type: ignore[misc]
    """Numba's type for a `Vec` of several lanes. One lane is Numba's own scalar."""

    def __init__(self, element: Element, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element.name}x{lanes}")


class Static(types.Dummy):  # type: ignore[misc]
    """Numba's type for an `Element` or `Type` that a kernel passes on. It exists only while compiling."""

    def __init__(self, value: Element | Type) -> None:
        self.value = value
        super().__init__(f"static_{value.name}")


register_model(VecType)(lambda manager, type: models.PrimitiveModel(manager, type, type.element.llvm(type.lanes)))
register_model(Static)(models.OpaqueModel)
lower_constant(Static)(lambda context, builder, type, value: context.get_dummy_value())
for _class in (Element, Type):
    typeof_impl.register(_class)(lambda value, context: Static(value))


def _to_python(type: Any, value: ir.Value) -> Any:
    """What an inline function sees of one of Numba's values."""
    if isinstance(type, types.BaseTuple):
        items = [_to_python(item, staging.builder().extract_value(value, i)) for i, item in enumerate(type)]
        return type.instance_class(*items) if isinstance(type, types.BaseNamedTuple) else tuple(items)
    if isinstance(type, types.NamedTupleClass):
        return type.instance_class
    if isinstance(type, Static):
        return type.value
    return Vec(value, type.element if isinstance(type, VecType) else ELEMENTS[types.unliteral(type).name])


def _type_of(result: Any) -> Any:
    """Numba's type for what an inline function returned."""
    if result is None:
        return types.none
    if isinstance(result, tuple | list):
        named = type(result) if hasattr(result, "_fields") else None
        return types.BaseTuple.from_types([_type_of(item) for item in result], named)
    vec = as_vec(result)
    return VecType(vec.element, vec.lanes) if vec.lanes > 1 else getattr(types, vec.element.name)


def _to_numba(context: Any, result: Any) -> ir.Value:
    if isinstance(result, tuple | list):
        return context.make_tuple(staging.builder(), _type_of(result), [_to_numba(context, item) for item in result])
    return context.get_dummy_value() if result is None else as_vec(result).value


def _result_type(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Found by running the function once, into a module that is thrown away."""
    context = numba.core.registry.cpu_target.target_context
    signature = ir.FunctionType(ir.VoidType(), [context.get_value_type(type) for type in arguments])
    trial = ir.Function(ir.Module(), signature, "trial")
    with staging.emitting_to(ir.IRBuilder(trial.append_basic_block())):
        return _type_of(function(*map(_to_python, arguments, trial.args)))


def _register(function: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    """Lets kernels call `function` on any arguments, or on those whose types match one of the `patterns`."""
    results: dict[tuple[Any, ...], Any] = {}

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            if keywords or (patterns and not any(isinstance(type, VecType) for type in arguments)):
                return None
            if arguments not in results:
                results[arguments] = _result_type(function, arguments)
            return results[arguments](*arguments)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        attributes = builder.function.attributes
        attributes.alignstack = 64  # or every vector that is spilled straddles two cache lines
        if FEATURES:  # Numba generates code too, and would abort on an instruction that it has not detected itself
            set.add(attributes, f'"target-features"="{FEATURES}"')
        with staging.emitting_to(builder):
            return _to_numba(context, function(*map(_to_python, signature.args, values)))

    infer_global(function, types.Function(Template))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *pattern)(emit)


for _name in ("add", "iadd", "sub", "mul", "imul", "truediv", "gt"):
    _register(getattr(operator, _name), (VecType, VecType), (VecType, types.Number), (types.Number, VecType))


def compile_kernel(function: Callable[..., None], symbol: str) -> llvm.ModuleRef:
    """The optimized LLVM module of a kernel: one C function of 64-bit integers, named `symbol`."""
    with global_compiler_lock:
        while staging.new_inlines:
            _register(staging.new_inlines.pop())
        while staging.new_helpers:
            register_jitable(error_model="numpy", forceinline=True)(staging.new_helpers.pop())
        signature = types.void(*[types.int64] * len(inspect.signature(function).parameters))
        compiled = numba.cfunc(signature, error_model="numpy")(function)
        module = llvm.parse_assembly(compiled.inspect_llvm())
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration:
                value.linkage = "internal"
        # Numba compiles `min` and its like for the host's features, so LLVM would leave calls to them in our loops.
        for builtin in module.functions:
            if builtin.name.startswith("_ZN5numba") and not builtin.is_declaration:
                builtin.add_function_attribute("alwaysinline")
        entry = module.get_function(compiled.native_name)
        entry.name, entry.linkage = symbol, "external"
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()  # their results came back through memory
        passes.add_ipsccp_pass()  # finds that the body always succeeds, so that the code to report an error goes
        passes.add_simplify_cfg_pass()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(module, llvm.create_pass_builder(target_machine(), llvm.create_pipeline_tuning_options()))
    # Numba's runtime is absent from a process that only loads cached kernels, and a call into it would crash.
    outside = {value.name for value in (*module.functions, *module.global_variables) if value.is_declaration}
    if forbidden := sorted(name for name in outside - LIBM if not name.startswith("llvm.")):
        raise Error(f"the kernel {symbol} needs {forbidden}; it must not allocate, raise or use a variable range step")
    return module
