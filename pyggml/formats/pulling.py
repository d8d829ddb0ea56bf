"""Download now all that loading a model would fetch bit by bit, so that every use of it works offline."""

from __future__ import annotations

import contextlib
from pathlib import Path

from pyggml.errors import ModelError
from pyggml.formats import families
from pyggml.formats.sources import open_model
from pyggml.formats.stored import ModelFiles
from pyggml.formats.stores import hub
from pyggml.formats.stores.downloads import resumably
from pyggml.formats.stores.locate import hub_model
from pyggml.formats.stores.snapshots import OutOfReachError, Snapshot
from pyggml.formats.towers import NoTowerError, TowerSource
from pyggml.system.log import LOG


def pull(source: str) -> Path:
    """Completes a hub's model in the cache, with its vision tower, and gives its GGUF file or folder."""
    repo, tag = hub_model(source, "pull")
    with resumably():
        path = hub.fetch(repo, tag, "model", embeds=True)
        try:
            files = open_model(path)
            families.architecture_of(files)
        except ModelError as error:
            raise ModelError(f"{error}. It is in the cache, from which `pyggml rm {source}` removes it") from error
        _pull_tower(files, path)
    return path


def _pull_tower(files: ModelFiles, path: Path) -> None:
    if snapshot := Snapshot.holding(path):
        with contextlib.suppress(OutOfReachError):  # what is known to be needed fails below
            snapshot.files()  # which another program's download leaves unknown
    try:
        TowerSource(files).open()
    except NoTowerError:
        pass
    except OutOfReachError as error:
        cause = hub.reason(error.__cause__ or error)
        raise ModelError(f"{files.name} runs, but what it needs for pictures did not come: {cause}") from error
    except ModelError as error:  # such as a tower of an unknown kind
        LOG.warning("It will run without pictures: %r", str(error))
