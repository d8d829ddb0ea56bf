"""Whatever is done to a model's files, it runs or gives a ModelError. PYGGML_MUTATIONS sets the number of tries,
and PYGGML_MUTATE names further reference models.
"""

import contextlib
import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import pyggml as gg
from pyggml.formats import open_model
from tests.formats.files import REFERENCE, checkpoint_copy

pytestmark = pytest.mark.parametrize(
    "model", ["llama", "qwen3", "gemma3", "deepseek-v3", *os.environ.get("PYGGML_MUTATE", "").split()]
)
tries = settings(max_examples=int(os.environ.get("PYGGML_MUTATIONS", 25)))

NUMBERS = st.sampled_from([0, 1, 2, 3, 8, 9, 31, 32, 64, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1])
SCALARS = NUMBERS | st.sampled_from([-1, 0.0, 0.5, 1e30, 1e-30, float("nan"), float("inf"), True, False, "", "yarn"])
VALUES = SCALARS | SCALARS.map(lambda value: [value] * 2) | st.just([])


def use(load):
    with contextlib.suppress(gg.ModelError), load() as model:
        assert model.context(n_ctx=32, n_threads=1).decode([0, 0]).shape == (1, model.n_vocab)
        tokenizer = model.tokenizer
        assert isinstance(tokenizer.decode([*tokenizer.encode("a <s> é"), *tokenizer.stop_ids]), str)


def test_changed_bytes_in_a_gguf_header(model):
    path = REFERENCE / model / "model.gguf"
    whole, reader = path.read_bytes(), gguf.GGUFReader(path)
    # Most of a header is vocabulary, so aim at the first parts of each key and tensor description.
    places = [
        field.offset + sum(part.nbytes for part in field.parts[:n])
        for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors))
        for n in range(min(len(field.parts), 7))
    ]
    place = st.sampled_from(places) | st.integers(0, int(reader.data_offset))

    @tries
    @given(st.lists(st.tuples(place, NUMBERS, st.sampled_from([1, 4, 8])), min_size=1, max_size=2))
    def check(edits):
        data = bytearray(whole)
        for at, number, size in edits:
            data[at : at + size] = number.to_bytes(8, "little")[:size]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            Path(folder, "m").write_bytes(data)
            use(lambda: gg.load(Path(folder, "m")))

    check()


def test_changed_metadata(model):
    files = open_model(REFERENCE / model / "model.gguf")

    @tries
    @given(st.dictionaries(st.sampled_from(list(files.metadata)), VALUES | st.none(), min_size=1, max_size=2))
    def check(changes):
        metadata = {key: value for key, value in (files.metadata | changes).items() if value is not None}
        use(lambda: gg.Model(replace(files, metadata=metadata)))

    check()


def test_a_missing_or_misshapen_weight_is_refused(model):
    files = open_model(REFERENCE / model / "model.gguf")
    optional = ("output", "rope_freqs", "blk.1.exp_probs_b", "blk.2.exp_probs_b")

    @tries
    @given(
        st.sampled_from([name for name in files.tensors if name.rpartition(".")[0] not in optional]), st.integers(-1, 2)
    )
    def check(name, axis):
        assume((name, axis) != ("token_embd.weight", 1))  # more rows than tokens are padding
        tensors = dict(files.tensors)
        tensor = tensors.pop(name)
        if axis >= 0:
            ne = [*tensor.ne, 1, 1][: max(axis + 1, len(tensor.ne))]
            ne[axis] *= 2
            tensors[name] = replace(tensor, ne=tuple(ne))
        with pytest.raises(gg.ModelError):
            gg.Model(replace(files, tensors=tensors))

    check()


def test_changed_settings_of_a_checkpoint(tmp_path, model):
    original = checkpoint_copy(tmp_path, model)

    @tries
    @given(st.sampled_from(["config"] * 3 + ["generation_config", "tokenizer_config", "tokenizer"]), st.data())
    def check(name, data):
        values = section = json.loads((original / f"{name}.json").read_bytes())
        while isinstance(inner := section[key := data.draw(st.sampled_from(list(section)))], dict) and inner:
            if data.draw(st.booleans()):
                break
            section = inner
        section[key] = data.draw(VALUES | st.none() | st.just({}))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as parent:
            folder = shutil.copytree(original, Path(parent, "m"))
            (folder / f"{name}.json").write_text(json.dumps(values))
            use(lambda: gg.load(folder))

    check()
