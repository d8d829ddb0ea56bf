"""A run's folder. It holds a checkpoint while the run goes on, and then PEFT's two files and a record.

The record, `training.json`, has a `version`, the run's `identity`, its losses, a digest of the adapter's files, and a
`failure` if the run stopped at a loss that was not finite.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pyggml.errors import Error
from pyggml.system import atomic
from pyggml.train.adapter import CONFIG, WEIGHTS, Adapter
from pyggml.train.checkpoints import Checkpoint
from pyggml.train.identity import Identity, differences
from pyggml.train.loop import State

RECORD_VERSION = 1
RECORD = "training.json"
CHECKPOINT = "training.checkpoint"

_OWN_FILES = (CONFIG, WEIGHTS, RECORD, CHECKPOINT)
_STAGE = ".training-draft"


class Record(NamedTuple):
    """How a run ended."""

    identity: Identity
    losses: list[float]
    held_out_losses: dict[int, float]
    failure: str | None


@contextlib.contextmanager
def open_output(folder: Path, inputs: Iterable[Path]) -> Iterator[Output]:
    """The folder, which no other run can use meanwhile. If it was made here and stays empty, it goes again."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise ValueError(f"{folder} is a file, and an adapter is a folder; give another name for the output")
    written = [folder / name for name in _OWN_FILES if (folder / name).exists()]
    if any(path.samefile(own) for path in inputs for own in written):
        raise ValueError(f"cannot write into {folder}: it holds the input; give another name for the output")

    with contextlib.ExitStack() as stack:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        if sys.platform != "win32":
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            if not atomic.claim(descriptor) or not os.path.samestat(os.fstat(descriptor), folder.stat()):
                raise Error(f"another run is writing {folder}; wait for it, or give another name for the output")
        if is_new:
            stack.callback(_remove_if_empty, folder)
        yield Output(folder)


class Output:
    """Only the files named in this module are ever written or removed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoint_path = folder / CHECKPOINT

    def earlier_work(self, identity: Identity, *, force: bool) -> Record | Checkpoint | None:
        """What this very run has left. Without any, it raises unless the run may begin here."""
        record = self._record()
        checkpoint = self._checkpoint(force=force)
        is_own_checkpoint = checkpoint is not None and checkpoint.identity == identity
        if record and record.identity == identity:
            if is_own_checkpoint:  # the run was stopped in its last moment
                self._tidy()
            return record
        if not os.access(self.folder, os.W_OK):
            raise ValueError(f"cannot write into {self.folder}: the folder is not writable")
        if is_own_checkpoint:
            return checkpoint

        names = sorted(path.name for path in self.folder.iterdir() if not path.name.startswith("."))
        if others := [name for name in names if name not in _OWN_FILES]:
            raise ValueError(f"{self.folder} holds other files, such as {others[0]}; give a new folder as the output")
        if force or not names:
            return None
        held = "an adapter"
        if checkpoint:
            held = f"an unfinished run, which differs in {differences(checkpoint.identity, identity)}"
        elif record:
            held = f"the adapter of a run that differs in {differences(record.identity, identity)}"
        raise ValueError(f"{self.folder} holds {held}; give another name for the output, or --force to replace it")

    def publish(self, adapter: Adapter, identity: Identity, state: State, failure: str | None = None) -> None:
        """Ends the run, which must have a checkpoint: that lets it do this again, if it is stopped on the way.

        No reader takes a folder without its config for an adapter. So an older config goes first, and the new one
        comes last.
        """
        stage = self.folder / _STAGE
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir()
        adapter.write(stage)
        record = {
            "version": RECORD_VERSION,
            "identity": identity,
            "adapter": _adapter_digest(stage),
            "failure": failure,
            "held_out_losses": state.held_out_losses,
            "losses": state.losses,
        }
        (stage / RECORD).write_text(json.dumps(record, indent=1) + "\n", "utf-8")
        for name in (WEIGHTS, RECORD, CONFIG):
            with (stage / name).open("r+b") as file:
                os.fsync(file.fileno())
        (self.folder / CONFIG).unlink(missing_ok=True)
        for name in (WEIGHTS, RECORD, CONFIG):
            (stage / name).replace(self.folder / name)
        self._tidy()

    def _tidy(self) -> None:
        shutil.rmtree(self.folder / _STAGE, ignore_errors=True)
        self.checkpoint_path.unlink(missing_ok=True)

    def _checkpoint(self, *, force: bool) -> Checkpoint | None:
        if not self.checkpoint_path.exists():
            return None
        try:
            return Checkpoint.read(self.checkpoint_path)
        except Error:
            if force:
                return None
            raise

    def _record(self) -> Record | None:
        """None unless it describes the adapter that is there now."""
        try:
            saved = json.loads((self.folder / RECORD).read_bytes())
            if saved["version"] > RECORD_VERSION or saved["adapter"] != _adapter_digest(self.folder):
                return None
            held_out_losses = {int(step): loss for step, loss in saved["held_out_losses"].items()}
            return Record(dict(saved["identity"]), saved["losses"], held_out_losses, saved["failure"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None


def _adapter_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in (CONFIG, WEIGHTS):
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
