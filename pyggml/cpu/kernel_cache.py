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
                code = _stored(symbol) or _compiled(cast(Callable[..., Body], define)(*variant), symbol)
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
def _folder() -> Path:
    """A folder for this target and this version of everything that the code depends on."""
    key = hashlib.sha256(repr((TRIPLE, TARGET, llvmlite.__version__, importlib.metadata.version("numba"))).encode())
    package = Path(__file__).parent
    for source in [*sorted(package.rglob("*.py")), package.parent / "graph/types.py"]:
        key.update(source.read_bytes())
    root = os.environ.get("PYGGML_CACHE") or platformdirs.user_cache_dir("pyggml")
    return Path(root, f"{TARGET.name}-{key.hexdigest()[:16]}")


def _checksum(symbol: str, code: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + code).digest()


def _stored(symbol: str) -> bytes | None:
    """The cached code, unless it is missing or damaged: LLVM would crash on a file that was cut off."""
    try:
        content = (_folder() / symbol).read_bytes()
    except OSError:
        return None
    code = content[_DIGEST_SIZE:]
    return code if content[:_DIGEST_SIZE] == _checksum(symbol, code) else None


@functools.cache
def _announce() -> None:
    logging.getLogger("pyggml").info("Compiling kernels for this CPU. They are kept for later runs.")


def _compiled(body: Body, symbol: str) -> bytes:
    _announce()
    from pyggml.cpu.simd.compiler import compile_kernel

    code: bytes = target_machine().emit_object(compile_kernel(body, symbol))
    with contextlib.suppress(OSError):  # without a cache that we can write to, the next process compiles again
        _folder().mkdir(parents=True, exist_ok=True)
        draft = _folder() / f"{uuid.uuid4()}.tmp"
        draft.write_bytes(_checksum(symbol, code) + code)
        draft.replace(_folder() / symbol)
    return code
