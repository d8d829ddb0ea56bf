"""Read a GGUF header for what kind of model it describes, several times as fast as for running it."""

from __future__ import annotations

import struct

from pyggml.errors import ModelError
from pyggml.formats.gguf.reader import MAX_HEADER_BYTES, Header


class UnfinishedHeaderError(ModelError):
    """The file ends inside its header, as it may during a download."""


class SkimmedHeader(Header):
    """A header whose arrays of strings, such as the vocabulary, are passed over and come out empty."""

    def _strings(self, count: int) -> list[str]:
        if count == 1:
            return super()._strings(count)
        data = self._file.data
        end = self._position
        length_at = struct.Struct("<Q").unpack_from
        try:
            for _ in range(count):
                end += 8 + length_at(data, end)[0]
        except (struct.error, OverflowError):
            raise self._past_end(end + 8) from None
        if end > self._end:
            raise self._past_end(end)
        self._position = end
        return []

    def check_types(self) -> None:
        """Refuses tensors of a type that is not supported. Their data need not be there."""
        for _ in range(self._n_tensors):
            self._describe_tensor(any_model=False)

    def _past_end(self, position: int) -> ModelError:
        error = super()._past_end(position)
        return error if position > MAX_HEADER_BYTES else UnfinishedHeaderError(*error.args)
