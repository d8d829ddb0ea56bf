"""Fetch more files of the commit that a model came from, when they are first needed."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from pyggml.errors import ModelError
from pyggml.formats.stores import hub
from pyggml.formats.stores.downloads import download
from pyggml.formats.stores.hub_cache import keep_listing, listed_files, repo_in

_SNAPSHOT = re.compile(r"models--[\w.-]+--[\w.-]+/snapshots/[0-9a-f]{40}", re.ASCII)
_PATIENCE = 30.0  # seconds to wait for the list of files


class OutOfReachError(ModelError):
    """A file that pictures need could not be downloaded. The cause says why."""


_may_download = ContextVar("may_download", default=True)


@contextlib.contextmanager
def no_downloads() -> Iterator[None]:
    """Inside the block, this thread gets an error for what a snapshot lacks. A server's requests run so."""
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


@dataclass(frozen=True)
class Snapshot:
    """One commit's folder in the hub's cache: CACHE/models--OWNER--NAME/snapshots/COMMIT."""

    folder: Path

    @classmethod
    def holding(cls, path: Path) -> Snapshot | None:
        """The one that a file or folder lies in, if any."""
        for folder in (path, *path.parents):
            if _SNAPSHOT.fullmatch("/".join(folder.parts[-3:])):
                return cls(folder)
        return None

    @property
    def repo(self) -> str:
        """Its id on the hub."""
        return repo_in(self.folder.parents[1])

    def known_files(self) -> list[str] | None:
        """The commit's files, or None if only the hub knows them."""
        return listed_files(self.folder)

    def files(self) -> list[str]:
        """The commit's files, for which the hub is asked at most once."""
        names = self.known_files()
        if names is None:
            self._check_may_download("its vision tower")
            try:
                names = hub.list_files(self.repo, self.folder.name, _PATIENCE)
            except Exception as error:  # which differ between versions of huggingface_hub
                raise self._out_of_reach("its vision tower", error) from error
            keep_listing(self.folder, names)
        return names

    def complete(self, names: tuple[str, ...]) -> None:
        """Downloads those of these files that the commit has and the cache lacks."""
        marks = self.folder.parents[1] / ".no_exist" / self.folder.name
        for name in names:
            if not (self.folder / name).exists() and not (marks / name).exists() and name in self.files():
                self.fetch(name)

    def fetch(self, name: str) -> Path:
        """The cached file, downloaded first if it is missing."""
        if (self.folder / name).exists():
            return self.folder / name
        self._check_may_download(name)
        try:
            return download(self.repo, name, self.folder.name, self.folder.parents[2])
        except ModelError:
            raise
        except Exception as error:
            raise self._out_of_reach(name, error) from error

    def _check_may_download(self, what: str) -> None:
        if not _may_download.get():
            raise ModelError(
                f"to see pictures, {self.repo} needs {what}, which the cache lacks, and a request downloads nothing. "
                "Start `pyggml serve` with this model's name while the hub is in reach"
            )

    def _out_of_reach(self, what: str, error: Exception) -> ModelError:
        return OutOfReachError(
            f"to see pictures, {self.repo} needs {what}, which the cache lacks. Send a picture once with the hub in "
            f"reach, or give a tower as mmproj= or --mmproj. The hub could not be asked: {hub.reason(error)}"
        )
