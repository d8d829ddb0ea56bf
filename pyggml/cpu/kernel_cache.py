"""Kernels compile on first use, and are kept on disk as object code. Loading one does not import Numba."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import hashlib
import importlib.util
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, ParamSpec, cast

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from pyggml.cpu.kernel_sources import version_of
from pyggml.cpu.simd.target import TARGET, TRIPLE, target_machine
from pyggml.system.atomic import replacing
from pyggml.system.forking import no_fork
from pyggml.system.memory import uncollected

Variant = ParamSpec("Variant")
Body = Callable[..., None]

_DIGEST_SIZE = hashlib.sha256().digest_size


class Wanted(NamedTuple):
    """A kernel that is not in the cache."""

    kernel: Callable[..., int]
    variant: tuple[object, ...]


_missing: contextvars.ContextVar[set[Wanted] | None] = contextvars.ContextVar("missing", default=None)


def kernel(define: Callable[Variant, Body]) -> Callable[Variant, int]:
    """Decorates a function that defines a kernel for some types or options. Calling it then gives the code's address.

    The arguments' `repr` names the file in the cache.
    """
    loaded: dict[tuple[object, ...], int] = {}

    @functools.wraps(define)
    def address(*variant: object) -> int:
        if variant in loaded:
            return loaded[variant]
        missing = _missing.get()
        wanted = Wanted(address, variant)
        if missing and wanted in missing:
            return 0
        symbol = "_".join(re.findall(r"\w+", f"pyggml {define.__name__} {variant}"))
        file = cache_folder() / f"{symbol}-{version_of(define.__module__, variant)}"
        with no_fork:
            if not _engine().get_function_address(symbol):
                code = _stored(file)
                if code is None and missing is not None:
                    _announce()
                    missing.add(wanted)
                    return 0
                code = code or _compiled(cast(Callable[..., Body], define)(*variant), symbol, file)
                _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
                _engine().finalize_object()
            return loaded.setdefault(variant, _engine().get_function_address(symbol))

    return cast(Callable[Variant, int], address)


@contextlib.contextmanager
def noting_missing() -> Iterator[set[Wanted]]:
    """Within this, a kernel that would have to compile is only added to the set, and its address is 0."""
    missing: set[Wanted] = set()
    token = _missing.set(missing)
    try:
        yield missing
    finally:
        _missing.reset(token)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.close = lambda: None  # a thread may still be in a kernel while Python shuts down
    return engine


@functools.cache
def cache_folder() -> Path:
    """A folder for this target and these compilers."""
    key = hashlib.sha256(repr((TRIPLE, TARGET, llvmlite.__version__)).encode())
    numba = importlib.util.find_spec("numba")
    if numba and numba.origin:  # its metadata would take far longer to read
        key.update(Path(numba.origin).with_name("_version.py").read_bytes())
    root = os.environ.get("PYGGML_CACHE") or platformdirs.user_cache_dir("pyggml")
    return Path(os.path.expanduser(root), f"{TARGET.name}-{key.hexdigest()[:16]}").absolute()


def _checksum(file: Path, code: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + code).digest()


def _stored(file: Path) -> bytes | None:
    """The cached code, unless it is missing or damaged: LLVM would crash on a file that was cut off."""
    try:
        content = file.read_bytes()
    except OSError:
        return None
    code = content[_DIGEST_SIZE:]
    return code if content[:_DIGEST_SIZE] == _checksum(file, code) else None


@functools.cache
def _announce() -> None:
    logging.getLogger("pyggml").info("Compiling kernels for this CPU. They are kept for later runs.")


def _compiled(body: Body, symbol: str, file: Path) -> bytes:
    _announce()
    with no_fork, uncollected():  # Numba makes millions of objects, and searching them would take a tenth of its time
        from pyggml.cpu.simd.compiler import compile_kernel

        code: bytes = target_machine().emit_object(compile_kernel(body, symbol))
    with contextlib.suppress(OSError):  # without a cache that we can write to, the next process compiles again
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft:
            draft.write_bytes(_checksum(file, code) + code)
    return code
