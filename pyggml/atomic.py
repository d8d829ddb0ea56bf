"""Write a file so that nobody ever sees a part of it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` when the block ends. An exception leaves `path` as it was."""
    # Beside the file, since a rename cannot cross file systems; a folder, since some writers add files of their own.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".pyggml-") as folder:
        draft = Path(folder, "draft")
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
