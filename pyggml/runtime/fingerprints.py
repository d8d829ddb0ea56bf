"""What tells models apart for saved states: their settings, which name any adapter, and samples of their weights."""

from __future__ import annotations

import hashlib

import numpy as np

from pyggml.formats import ModelFiles
from pyggml.formats.draft_heads import without_head


def fingerprint(files: ModelFiles) -> str:
    """A draft head changes no result, so a model is the same with it and without it."""
    return _digest(without_head(files))


def earlier_fingerprint(files: ModelFiles) -> str:
    """The one in states of versions 1 and 2, which counts a GGUF file's head."""
    return _digest(files.read_as_earlier() if files.read_as_earlier else files)


def whole_digest(files: ModelFiles) -> str:
    """As `fingerprint`, of every byte and of the head too. It takes about a second for a gigabyte."""
    return _digest(files, sampled=False)


def _digest(files: ModelFiles, *, sampled: bool = True) -> str:
    prefix = f"{files.metadata['general.architecture']}."
    settings = [(key, np.asarray(value).tolist()) for key, value in files.metadata.items() if key.startswith(prefix)]
    digest = hashlib.sha256(repr(sorted(settings)).encode())
    for name, stored in sorted(files.tensors.items()):
        data = stored.read()
        digest.update(f"{name} {stored.type} {list(stored.ne)}".encode())
        if not sampled:
            digest.update(data.data)
            continue
        for start in range(0, len(data), max(256, len(data) // 16)):
            digest.update(data[start : start + 256].data)
    return digest.hexdigest()
