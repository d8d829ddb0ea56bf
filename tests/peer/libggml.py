"""The real ggml behind pyggml's interface. Every declaration is read from the header that came with the library."""

import functools
import importlib.metadata
import re

import cffi
import numpy as np

import pyggml as gg


def installed(pattern):
    """The path of one of llama-cpp-python's files."""
    return next(file.locate() for file in importlib.metadata.files("llama-cpp-python") if file.match(pattern))


class Library:
    """`prototypes` maps each function's name, without `ggml_`, to its parameters as (C type, name)."""

    def __init__(self):
        header = re.sub(r"//.*|/\*(?s:.*?)\*/", "", installed("include/ggml.h").read_text())
        self.defines = {name: int(n) for name, n in re.findall(r"#\s*define\s+GGML_(\w+)\s+\(?(-?\d+)\)?\s", header)}
        self.prototypes, declarations = {}, ["struct ggml_context; struct ggml_cgraph;"]
        header = re.sub(r"\(1 << (\d+)\)", lambda match: str(1 << int(match[1])), header)
        header = header.replace("int                   sections[GGML_MROPE_SECTIONS]", "int * sections")
        declarations += re.findall(r"enum ggml_(?:type|op|sort_order|op_pool|scale_mode|scale_flag) \{[^}]*\};", header)
        for struct in re.findall(r"struct ggml_(?:init_params|tensor) \{[^}]*\};", header):
            struct = struct.replace("sizeof(int32_t)", "4")
            declarations.append(re.sub(r"GGML_(\w+)", lambda match: str(self.defines[match[1]]), struct))
        declarations += re.findall(r"typedef void \(\*ggml_custom\w+\)[^;]*;", header)
        helpers = {"init", "free", "new_graph", "build_forward_expand", "nbytes", "is_contiguous"}
        for result, name, parameters in re.findall(r"GGML_API ([\w *]+?)\bggml_(\w+)\s*\(([^()]*)\);", header):
            if name in gg.__all__ or name in helpers or name in ("blck_size", "type_size"):
                self.prototypes[name] = [
                    re.fullmatch(r"\s*(.*?)\s*(\w+)\s*", p).groups() for p in parameters.split(",")
                ]
                declarations.append(f"{result} ggml_{name}({parameters});")
        declarations.append("int ggml_graph_compute_with_ctx(struct ggml_context *, struct ggml_cgraph *, int);")
        self.ffi = cffi.FFI()
        self.ffi.cdef("\n".join(declarations))
        self.base, self.cpu = (self.ffi.dlopen(str(installed(f"llama_cpp/lib/*ggml-{p}.*"))) for p in ("base", "cpu"))


library = functools.cache(Library)


class Tensor:
    def __init__(self, pointer):
        self.pointer, self.type = pointer, gg.Type(pointer.type)
        self.ne, self.nb = tuple(pointer.ne), tuple(pointer.nb)
        self.nbytes = library().base.ggml_nbytes(pointer)
        self.is_contiguous = library().base.ggml_is_contiguous(pointer)

    @property
    def memory(self):
        return np.frombuffer(library().ffi.buffer(self.pointer.data, self.nbytes), np.uint8)


class Context:
    """`context.mul_mat(a, b)` calls `ggml_mul_mat(ctx, a, b)`."""

    def __init__(self):
        self.library = library()
        self.pointer = self.library.base.ggml_init(
            {"mem_size": 64 << 20, "mem_buffer": self.library.ffi.NULL, "no_alloc": False}
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.library.base.ggml_free(self.pointer)

    def __getattr__(self, name):
        def call(*arguments):
            context = [self.pointer] * (self.library.prototypes[name][0][1] == "ctx")
            result = getattr(self.library.base, f"ggml_{name}")(*context, *map(self.to_c, arguments))
            return Tensor(result) if isinstance(result, self.library.ffi.CData) else result

        return call

    def to_c(self, argument):
        if isinstance(argument, list):
            return list(map(self.to_c, argument))
        if isinstance(argument, Tensor):
            return argument.pointer
        return self.library.ffi.NULL if argument is None else getattr(argument, "value", argument)

    def evaluate(self, tensor):
        """As `Tensor.numpy()`, in four dimensions."""
        is_stored_as_read = tensor.type in (gg.F32, gg.F16, gg.I32, gg.I64)
        result = tensor if is_stored_as_read else self.cast(tensor, gg.F32)
        graph = self.library.base.ggml_new_graph(self.pointer)
        self.library.base.ggml_build_forward_expand(graph, result.pointer)
        assert self.library.cpu.ggml_graph_compute_with_ctx(self.pointer, graph, 1) == 0
        return np.ndarray(result.ne[::-1], result.type.dtype, result.memory, 0, result.nb[::-1]).copy()
