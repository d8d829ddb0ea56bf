"""Read GGUF files, trusting no count, length or offset in them.

magic | version | tensor count | key count | keys and values | tensor descriptions | padding | tensor data
"""

from __future__ import annotations

import math
import re
import struct
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pyggml.errors import ModelError
from pyggml.formats.mapped import MappedFile
from pyggml.formats.stored import ModelFiles, StoredTensor
from pyggml.graph.types import Type, row_size

MAX_KEYS = 16_384
MAX_TENSORS = 65_536
MAX_ARRAY_ITEMS = 2_000_000  # in all arrays together; a 262,000-token vocabulary with its merges has 1,300,000
MAX_HEADER_BYTES = 128 << 20

SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9


def read_gguf(path: Path) -> ModelFiles:
    """The model in a GGUF file, or in the split files of which `path` is any one."""
    paths = [path.with_name(name) for name in split_names(path.name)]
    first = Header(paths[0])
    metadata, tensors = first.metadata, first.read_tensors()
    if (count := metadata.get("split.count") or 1) == 1:
        paths = paths[:1]
    elif count != len(paths):
        raise ModelError(
            f"{path} is one of {count!r:.20} parts, which must lie together with names like model-00001-of-00002.gguf"
        )
    for number, part in enumerate(paths[1:], 1):
        header = Header(part)
        more = header.read_tensors()
        if header.metadata.get("split.no") != number or more.keys() & tensors.keys():
            raise ModelError(f"{part} is not part {number + 1} of the same model as {paths[0].name}")
        tensors |= more
    if (expected := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelError(f"the parts of {path} hold {len(tensors)} tensors and should hold {expected!r:.20}")
    tokens, embeddings = metadata.get("tokenizer.ggml.tokens"), tensors.get("token_embd.weight")
    if embeddings and isinstance(tokens, list) and len(tokens) > embeddings.ne[-1]:
        raise ModelError(f"{path} is damaged: it has {len(tokens):,} tokens, but {embeddings.ne[-1]:,} embeddings")
    name = SPLIT_SUFFIX.sub("", path.name).removesuffix(".gguf")
    return ModelFiles(name, {k: v for k, v in metadata.items() if not k.startswith("split.")}, tensors, tuple(paths))


def read_metadata(path: Path) -> dict[str, Any]:
    """The metadata alone, whatever the state of the tensors."""
    return Header(path.with_name(split_names(path.name)[0])).metadata


def split_names(name: str) -> list[str]:
    """The names of all parts of a split file, given any one. A whole file is its only part."""
    if not (match := SPLIT_SUFFIX.search(name)) or not int(match[2]):
        return [name]
    return [f"{name[: match.start()]}-{n:05}-of-{match[2]}.gguf" for n in range(1, int(match[2]) + 1)]


class Header:
    """One file's metadata. Its tensor descriptions follow, and are read only by `read_tensors`."""

    def __init__(self, path: Path) -> None:
        self._file = MappedFile(path)
        self._position = 0
        self._end = min(len(self._file.data), MAX_HEADER_BYTES)
        self._items_left = MAX_ARRAY_ITEMS
        self._check_format()
        self._n_tensors = self._count("tensors", MAX_TENSORS)
        self.metadata: dict[str, Any] = {}
        for _ in range(self._count("metadata keys", MAX_KEYS)):
            key = self._string()
            if key in self.metadata:
                raise self._damaged(f"the key {key!r:.80} appears twice")
            self.metadata[key] = self._value(self._number("I"))

    def read_tensors(self) -> dict[str, StoredTensor]:
        """The tensors, each checked to lie inside the file and after the one before it."""
        described = [self._describe_tensor() for _ in range(self._n_tensors)]
        alignment = self.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 8 or alignment & (alignment - 1):
            raise self._damaged(f"its alignment of {alignment!r:.20} is not a power of two from 8 up")
        data_start = -(-self._position // alignment) * alignment

        tensors: dict[str, StoredTensor] = {}
        free = 0  # overlapping tensors would let a small file ask for any amount of memory
        for offset, name, element_type, ne in sorted(described, key=lambda description: description[0]):
            size = row_size(element_type, math.prod(ne))
            if data_start + offset + size > len(self._file.data):
                raise self._file.cut_off(f"tensor {name!r}")
            if offset < free or offset % alignment or name in tensors:
                raise self._damaged(f"tensor {name!r} is misaligned, overlaps another or appears twice")
            tensors[name] = StoredTensor(element_type, ne, partial(self._file.read, data_start + offset, size))
            free = offset + size
        return tensors

    def _check_format(self) -> None:
        path, magic = self._file.path, self._file.data[:4]
        if magic in (b"lmgg", b"fmgg", b"tjgg"):
            raise ModelError(f"{path} is in the GGML format that came before GGUF; get a GGUF file of this model")
        if not b"GGUF".startswith(magic):
            raise ModelError(f"{path} is not a GGUF file: it starts with {self._file.data[:16]!r}")
        self._take(4)
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise ModelError(f"{path} is a big-endian GGUF file; only little-endian files are supported")
        if version not in (2, 3):
            raise ModelError(f"{path} has GGUF version {version}; versions 2 and 3 are supported")

    def _describe_tensor(self) -> tuple[int, str, Type, tuple[int, ...]]:
        name, n_dims = self._string(), self._number("I")
        if len(name) > 256 or not 1 <= n_dims <= 4:
            raise self._damaged(f"tensor {name!r:.80} has {n_dims} dimensions, or a name of over 256 characters")
        ne = tuple(self._number("Q") for _ in range(n_dims))
        number, offset = self._number("I"), self._number("Q")
        try:
            element_type = Type(number)  # type: ignore[call-arg, unused-ignore]
        except ValueError:
            raise ModelError(
                f"{self._file.path}: tensor {name!r} has type {_type_name(number)}, which is not supported; "
                f"get a file that uses only {', '.join(map(str, Type))}"
            ) from None
        if 0 in ne or ne[0] % element_type.block_size:
            raise self._damaged(f"tensor {name!r} has sizes {list(ne)}, which {element_type} cannot store")
        return offset, name, element_type, ne

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            raise self._damaged(f"a metadata value has the unknown type {kind}")
        kind, count = self._number("I"), self._number("Q")
        self._items_left -= count
        if self._items_left < 0:
            raise self._damaged(f"an array of {count:,} items takes it past the limit of {MAX_ARRAY_ITEMS:,} in all")
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise self._damaged("it has nested arrays" if kind == _ARRAY else f"an array has the unknown type {kind}")
        dtype = np.dtype("<" + _NUMBERS[kind])
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has half a million strings, so this loop calls no method of ours."""
        data, end, limit, length_at = self._file.data, self._position, self._end, struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = end + 8
            if start > limit or (end := start + length_at(data, end)[0]) > limit:
                raise self._past_end(max(start, end))
            strings.append(data[start:end].decode(errors="replace"))
        self._position = end
        return strings

    def _count(self, what: str, limit: int) -> int:
        if (count := int(self._number("Q"))) > limit:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._end:
            raise self._past_end(self._position)
        return self._file.data[start : self._position]

    def _past_end(self, position: int) -> ModelError:
        if position > len(self._file.data):
            return self._file.cut_off("the header")
        return self._damaged(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")

    def _damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self._file.path} is damaged: {reason}")


def _type_name(number: int) -> str:
    from gguf import GGMLQuantizationType

    return {known.value: known.name for known in GGMLQuantizationType}.get(number, f"number {number}")
