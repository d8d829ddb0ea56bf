"""Which of our source files a kernel is made from, so that an edit recompiles only the kernels that it can change."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

_IMPORT = re.compile(r"from (pyggml[\w.]*) import (\([^)]*\)|.*)")
_FORMATS = "pyggml.cpu.kernels.formats"
_ALWAYS = ("pyggml.cpu.simd.compiler", "pyggml.graph.types")
_PLANNER = {"pyggml.cpu.plan", "pyggml.cpu.compile", "pyggml.cpu.program", "pyggml.cpu.kernel_cache"}  # never compiled


def _read_sources() -> dict[str, str]:
    root = Path(__file__).parents[2]
    files = [*(root / "pyggml/cpu").rglob("*.py"), root / "pyggml/graph/types.py"]
    names = (".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__") for file in files)
    return {name: file.read_text("utf-8") for name, file in zip(names, files, strict=True) if name not in _PLANNER}


# Read at import, with the kernels: a file that is saved later must not lend its hash to the code of before.
SOURCES = _read_sources()


def _formats_in(text: str) -> list[str]:
    """A block format is found by its type's name, and not by an import."""
    return [f"{_FORMATS}.{word.lower()}" for word in re.findall(r"\w+", text) if word.isupper()]


@functools.cache
def _imports(module: str) -> list[str]:
    found = []
    for package, names in _IMPORT.findall(SOURCES[module]):
        found += [package, *(f"{package}.{name}" for name in re.findall(r"\w+", names)), *_formats_in(names)]
    return [name for name in found if name in SOURCES]


def modules_of(module: str, variant: Iterable[object]) -> list[str]:
    """A kernel's module, the formats of its types, the compiler, and all that those import."""
    modules = [name for name in dict.fromkeys((module, *_ALWAYS, *_formats_in(repr(variant)))) if name in SOURCES]
    for name in modules:
        modules += [imported for imported in dict.fromkeys(_imports(name)) if imported not in modules]
    return modules


@functools.cache
def _digest(module: str) -> bytes:
    return hashlib.sha256(SOURCES[module].encode()).digest()


def version_of(module: str, variant: Iterable[object]) -> str:
    """A hash of those modules."""
    return hashlib.sha256(b"".join(map(_digest, modules_of(module, variant)))).hexdigest()[:16]
