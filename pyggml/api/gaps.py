"""Fill in the middle, for every route that takes a suffix."""

from __future__ import annotations

import functools

from pyggml.api.encoding import one_at_a_time
from pyggml.api.truncation import room_for_answer
from pyggml.runtime import LLM
from pyggml.runtime.engine.prompts import Encoded
from pyggml.text.gaps import Gap, gap_prompt
from pyggml.text.tokens.lengths import CHUNK


def encode_gap(llm: LLM, gap: Gap, *, truncate: bool = False, max_tokens: int | None = None) -> tuple[Encoded, bool]:
    """The prompt, and whether it was cut. Only with `truncate` is one cut, to leave room for the answer."""
    room = llm.max_length - room_for_answer(llm, max_tokens) if truncate else None
    work = functools.partial(gap_prompt, llm.tokenizer, gap, room)
    n_characters = len(gap.prefix) + len(gap.suffix) + sum(len(other.name) + len(other.text) for other in gap.others)
    prompt, is_cut = work() if n_characters <= 4 * CHUNK else one_at_a_time(work)
    return llm.encode(Encoded(prompt.ids, prompt)), is_cut
