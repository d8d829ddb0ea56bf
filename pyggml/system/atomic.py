"""Write a file so that nobody ever sees a part of it, and so that no draft stays behind."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_OWNER_ONLY = 0o600
_PREFIX = ".pyggml-"  # tempfile adds eight characters
_LOCKED = b"a draft of pyggml\n"  # in a lock file once its writer holds the lock
_DAY = 24 * 60 * 60
_ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]

_writers: dict[Path, int] = {}  # the process that writes in each open folder; a forked child inherits this


@contextlib.contextmanager
def replacing(path: Path, *, replace: bool = True, private: bool = False) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` when the block ends. An exception leaves `path` as it was.

    Without `replace`, a `path` that exists before the block or at its end raises `FileExistsError`.
    With `private`, only its owner can ever read the file. Otherwise it keeps the permissions of the one it replaces.
    """
    if not replace and os.path.lexists(path):
        raise _exists(path)
    _remove_abandoned(path.parent)
    with _cleaning_up_on_signals(), _draft_folder(path.parent) as folder:
        draft = folder / "draft"
        if private:
            draft.touch(_OWNER_ONLY)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # there may be no old file, and FAT has no permissions
            draft.chmod(_OWNER_ONLY if private else path.stat().st_mode & 0o777)
        if replace:
            draft.replace(path)
        else:
            _add(draft, path)


def claim(descriptor: int) -> bool:
    """Locks an open file or folder until it is closed or the process ends. False if another has the lock."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # some network file systems have no locks
            pass
    return True


def _add(draft: Path, path: Path) -> None:
    """Give `draft` the name `path` unless it is taken. The system checks and acts in one step."""
    try:
        os.link(draft, path)
    except FileExistsError:
        raise _exists(path) from None
    except OSError:  # a file system without hard links, such as exFAT: claim the name first
        path.touch(exist_ok=False)
        draft.replace(path)


def _exists(path: Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))


@contextlib.contextmanager
def _draft_folder(parent: Path) -> Iterator[Path]:
    """Beside the file, since a rename cannot cross file systems; a folder, since some writers add files to it.

    Its lock ends with this process, however that ends, and so tells other processes whether the draft is in use.
    """
    with tempfile.TemporaryDirectory(dir=parent, prefix=_PREFIX) as name:
        folder = Path(name)
        _writers[folder] = os.getpid()
        try:
            with (folder / "lock").open("wb", buffering=0) as file:
                if _lock(file):
                    file.write(_LOCKED)
                yield folder
        finally:
            del _writers[folder]


def _lock(file: BinaryIO) -> bool:
    """Whether the file could be locked, which it then is until it is closed."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove_abandoned(parent: Path) -> None:
    """Removes the drafts of processes that were killed."""
    for folder in parent.glob(_PREFIX + "[a-z0-9_]" * 8):
        with contextlib.suppress(OSError):  # it is another user's, or has just gone
            if _is_abandoned(folder):
                shutil.rmtree(folder)


def _is_abandoned(folder: Path) -> bool:
    lock = folder / "lock"
    if lock.is_file() and lock.read_bytes() == _LOCKED:
        with lock.open("r+b") as file:
            return _lock(file)
    # Its writer took no lock, so only its age can tell.
    holds_only_a_draft = {file.name for file in folder.iterdir()} <= {"draft", "lock"}
    return holds_only_a_draft and time.time() - (folder / "draft").stat().st_mtime > _DAY


@contextlib.contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP end a process without running any `finally`. A program's own handlers are left alone."""
    may_handle = threading.current_thread() is threading.main_thread()
    numbers = [number for number in _ENDING_SIGNALS if may_handle and signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in numbers:
            signal.signal(number, _remove_drafts_and_end)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _remove_drafts_and_end(number: int, frame: object) -> None:
    for folder, process in list(_writers.items()):
        if process == os.getpid():
            shutil.rmtree(folder, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # a container's first process is not ended by a signal that it does not handle
