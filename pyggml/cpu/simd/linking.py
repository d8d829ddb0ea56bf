"""Numba as a front end only. It would optimize every function and make machine code of it; we do that once a kernel."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import CodeLibrary
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target

from pyggml.cpu.simd.target import target_machine

CONTEXT = cpu_target.target_context


def _remembering(typing: Any) -> Any:
    """Numba's typing context, but it types each call once. For every `+` it would try NumPy's loops and overloads."""
    resolve = functools.cache(lambda function, arguments: typing.resolve_function_type(function, arguments, {}))
    twin = copy.copy(typing)
    twin.resolve_function_type = lambda function, arguments, keywords: (
        typing.resolve_function_type(function, arguments, keywords) if keywords else resolve(function, tuple(arguments))
    )
    return twin


_TYPING = _remembering(cpu_target.typing_context)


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
            untyped_passes.IRProcessing,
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
    builder = llvm.create_pass_builder(target_machine(), llvm.create_pipeline_tuning_options(speed_level=3))
    inliner = llvm.create_new_module_pass_manager()
    inliner.add_global_dead_code_eliminate_pass()
    inliner.add_sroa_pass()
    inliner.add_simplify_cfg_pass()
    inliner.add_always_inliner_pass()
    inliner.run(module, builder)
    builder = llvm.create_pass_builder(target_machine(), llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(module, builder)
    return module
