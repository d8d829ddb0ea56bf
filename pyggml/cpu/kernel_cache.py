"""Kernels compile on first use, and are kept on disk as object code. Loading one does not import Numba."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import re
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, cast

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from pyggml.cpu.kernel_sources import version_of
from pyggml.cpu.simd.target import TARGET, TRIPLE, target_machine

Variant = ParamSpec("Variant")
Body = Callable[..., None]

_DIGEST_SIZE = hashlib.sha256().digest_size
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compilation that is half done
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def kernel(define: Callable[Variant, Body]) -> Callable[Variant, int]:
    """Decorates a function that defines a kernel for some types or options. Calling it then gives the code's address.

    The arguments' `repr` names the file in the cache.
    """

    @functools.cache
    @functools.wraps(define)
    def address(*variant: object) -> int:
        symbol = "_".join(re.findall(r"\w+", f"pyggml {define.__name__} {variant}"))
        with _lock:
            if not _engine().get_function_address(symbol):
                file = cache_folder() / f"{symbol}-{version_of(define.__module__, variant)}"
                code = _stored(file) or _compiled(cast(Callable[..., Body], define)(*variant), symbol, file)
                _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
                _engine().finalize_object()
            return int(_engine().get_function_address(symbol))

    return cast(Callable[Variant, int], address)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.close = lambda: None  # a thread may still be in a kernel while Python shuts down
    return engine


@functools.cache
def cache_folder() -> Path:
    """A folder for this target and these compilers."""
    key = hashlib.sha256(repr((TRIPLE, TARGET, llvmlite.__version__, importlib.metadata.version("numba"))).encode())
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
    from pyggml.cpu.simd.compiler import compile_kernel

    code: bytes = target_machine().emit_object(compile_kernel(body, symbol))
    with contextlib.suppress(OSError):  # without a cache that we can write to, the next process compiles again
        cache_folder().mkdir(parents=True, exist_ok=True)
        draft = cache_folder() / f"{uuid.uuid4()}.tmp"
        draft.write_bytes(_checksum(file, code) + code)
        draft.replace(file)
    return code
