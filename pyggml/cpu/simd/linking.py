"""Numba as a front end only. It would optimize every function and make machine code of it; we do that once a kernel."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import CodeLibrary
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.typing import npydecl
from numba.cpython import iterators, numbers, tupleobj  # noqa: F401  # all that a kernel needs of its registries
from numba.extending import models, register_model

from pyggml.cpu.simd.built_ins import ours
from pyggml.cpu.simd.target import target_machine

# Kernels are unrolled and vectorized as written, so LLVM's whole pipeline finds nothing more, in four times as long.
_PASSES = """
    global_dead_code_eliminate sroa simplify_cfg instruction_combine always_inliner
    sroa instruction_combine simplify_cfg loop_rotate simplify_cfg global_dead_code_eliminate
"""


class _ScalarFunction(types.Function):  # type: ignore[misc]
    """Numba's type for a function or operator, which types each call once. It would try NumPy's loops at every `+`."""

    def get_call_type(self, context: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if keywords:
            raise TypeError(f"{self.typing_key.__name__}: a kernel passes arguments by position")
        return self._signature(tuple(arguments))

    @functools.cache  # noqa: B019  # these live as long as the functions
    def _signature(self, arguments: tuple[Any, ...]) -> Any:
        return super().get_call_type(_TYPING, arguments, {})


@functools.cache
def _scalar_function(function: Callable[..., Any]) -> Any:
    type = cpu_target.typing_context.resolve_value_type(ours(function))
    if not isinstance(type, types.Function):
        return type
    return _ScalarFunction([template for template in type.templates if template.__module__ != npydecl.__name__])


def _type_of_global(value: Any) -> Any:
    return _scalar_function(value) if callable(value) else cpu_target.typing_context.resolve_value_type(value)


register_model(_ScalarFunction)(models.OpaqueModel)
_TYPING = copy.copy(cpu_target.typing_context)
_TYPING.resolve_value_type = _type_of_global
CONTEXT = cpu_target.target_context.subtarget(typing_context=_TYPING, load_additional_registries=lambda: None)


class Unit(CodeLibrary):  # type: ignore[misc]
    """The unoptimized code of one function, and the libraries that it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(CONTEXT.codegen(), name)
        self.modules: list[llvm.ModuleRef] = []
        self.callees: list[CodeLibrary] = []

    def add_linking_library(self, library: CodeLibrary) -> None:
        self.callees.append(library)

    def add_ir_module(self, module: ir.Module) -> None:
        self.modules.append(llvm.parse_assembly(str(module)))

    def finalize(self) -> None:
        pass

    def get_function(self, name: str = "") -> Any:
        raise NotImplementedError

    get_llvm_str = get_asm_str = get_function


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's passes, without those for arrays, closures, exceptions and reference counts."""

    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("kernel")
        for stage in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.DeadBranchPrune,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            untyped_passes.DeadBranchPrune,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(stage, stage.name())
        passes.finalize()
        return [passes]


def translated(function: Callable[..., Any], arguments: Sequence[Any]) -> compiler.CompileResult:
    """A Numba function for arguments of these types. Its `library` is a `Unit`."""
    flags = compiler.Flags()
    flags.error_model = "numpy"
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    unit = Unit(function.__name__)
    return compiler.compile_extra(_TYPING, CONTEXT, function, arguments, None, flags, {}, unit, _Pipeline)


@functools.cache
def _modules_of(library: CodeLibrary) -> list[llvm.ModuleRef]:
    """Numba compiles a few built-in functions by itself, into libraries of its own kind."""
    return library.modules if isinstance(library, Unit) else [llvm.parse_assembly(library.get_llvm_str())]


def linked(unit: Unit, symbol: str) -> llvm.ModuleRef:
    """An optimized module with one function, `symbol` of the unit, into which all that it calls is inlined."""
    module = llvm.parse_assembly(str(unit.create_ir_module(symbol)))
    libraries = [unit]
    for library in libraries:
        libraries += [callee for callee in dict.fromkeys(getattr(library, "callees", ())) if callee not in libraries]
        for part in _modules_of(library):
            module.link_in(part, preserve=True)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
            if value.is_function:
                value.add_function_attribute("alwaysinline")
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES.split():
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(target_machine(), llvm.create_pipeline_tuning_options()))
    return module
