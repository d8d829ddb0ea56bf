"""What decides a run's result. A checkpoint and a finished run record it, so that no other run takes them up."""

from __future__ import annotations

import dataclasses
import hashlib
import json

import numpy as np

from pyggml.runtime.loaded import LoadedModel, files_of
from pyggml.train.plan import Options

Identity = dict[str, str]  # by the words that a message uses for each part; an option's part has its value

_DIGEST_LENGTH = 16


def identity_of(model: LoadedModel, rows: str, held_out: str, options: Options) -> Identity:
    """Contents count, and the names of files do not. `rows` and `held_out` are digests, or a count."""
    files = files_of(model)
    tokenizer = model.tokenizer
    prefix = f"{files.metadata['general.architecture']}."
    settings = {key: np.asarray(value).tolist() for key, value in files.metadata.items() if key.startswith(prefix)}
    weights = []
    for path in files.paths:
        with path.open("rb") as file:
            weights.append(hashlib.file_digest(file, "sha256").hexdigest())
    identity = {
        "the model": _digest([weights, settings, tokenizer.vocabulary.tokens]),
        "the weights' types (-q)": _digest({name: str(stored.type) for name, stored in files.tensors.items()}),
        "the chat template": _digest([tokenizer.template_for(None), tokenizer.template_for("some tools")]),
        "the input": rows[:_DIGEST_LENGTH],
        "the held-out rows": held_out[:_DIGEST_LENGTH],
    }
    for name, value in dataclasses.asdict(options).items():
        identity["--" + name.replace("_", "-")] = repr(value)
    return identity


def differences(recorded: Identity, present: Identity) -> str:
    """The parts that are not the same, such as "the input, --rank (8 then, 16 now)"."""
    parts = [part for part in present if recorded.get(part) != present[part]]
    if "the model" in parts:  # whose other traits go without saying
        parts = [part for part in parts if part not in ("the weights' types (-q)", "the chat template")]
    return ", ".join(
        f"{part} ({recorded.get(part)!s:.30} then, {present[part]} now)" if part.startswith("--") else part
        for part in parts
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:_DIGEST_LENGTH]
