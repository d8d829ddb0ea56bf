"""Whatever has happened to a cache, a sequence gives the logits that a fresh context gives for its tokens."""

import contextlib

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import pyggml as gg
from tests.formats.files import LFM3, NEMOTRON_H, QWEN3_NEXT
from tests.runtime.reference import EXACT, ONE_OF_EACH_CACHE, model, nmse, random_tokens, uncached

N_CTX, N_SEQ = 160, 3
sequences = st.integers(0, N_SEQ - 1)
token_lists = st.builds(random_tokens, st.sampled_from([1, 2, 7, 20, 41]), st.integers(0, 99))
shares = st.sampled_from([0, 0.3, 0.8, 0.95, 1])


class History(RuleBasedStateMachine):
    def __init__(self, name, path):
        super().__init__()
        self.name, self.path = name, path
        self.tokens, self.saved = {seq: [] for seq in range(N_SEQ)}, None

    @initialize(flash_attn=st.booleans())
    def open(self, flash_attn):
        options = {"n_ctx": N_CTX, "n_ubatch": 7, "n_seq_max": N_SEQ, "n_pad": 64, "flash_attn": flash_attn}
        self.context = model(self.name).context(**options, **EXACT)

    def past_may_be_gone(self):
        forgets = self.name in (LFM3, QWEN3_NEXT, NEMOTRON_H, "gemma3", "qwen3.5")
        return contextlib.suppress(gg.ContextFullError) if forgets else contextlib.nullcontext()

    @rule(batch=st.dictionaries(sequences, token_lists, min_size=1))
    def decode(self, batch):
        if self.context.cache.n_used + sum(map(len, batch.values())) > N_CTX:
            with pytest.raises(gg.ContextFullError):
                self.context.decode_batch(batch)
            return
        for seq, logits in self.context.decode_batch(batch, n_logits=2).items():
            self.tokens[seq] = self.tokens[seq] + batch[seq]
            assert nmse(logits, uncached(self.name, self.tokens[seq], len(logits))).max() < 1e-7

    @rule(src=sequences, step=st.integers(1, N_SEQ - 1), share=shares)
    def copy_prefix(self, src, step, share):
        dst, n = (src + step) % N_SEQ, int(share * len(self.tokens[src]))
        self.remove_suffix(dst, 0)
        with self.past_may_be_gone():
            self.context.cache.seq_cp(src, dst, 0, n)
            self.tokens[dst] = self.tokens[src][:n]

    @rule(seq=sequences, share=shares)
    def remove_suffix(self, seq, share):
        n = int(share * len(self.tokens[seq]))
        with self.past_may_be_gone():
            self.context.cache.seq_rm(seq, n)
            self.tokens[seq] = self.tokens[seq][:n]

    @rule()
    def save(self):
        self.context.save(self.path)
        self.saved = dict(self.tokens)

    @precondition(lambda self: self.saved)
    @rule(elsewhere=st.booleans(), flash_attn=st.booleans())
    def restore(self, elsewhere, flash_attn):
        if elsewhere:
            self.open(flash_attn)
        self.context.restore(self.path)
        self.tokens = dict(self.saved)

    @invariant()
    def each_sequence_continues_as_in_a_fresh_context(self):
        for seq, tokens in self.tokens.items():
            assert self.context.cache.positions(seq) == list(range(len(tokens)))
            if tokens and self.context.cache.n_used < N_CTX:
                assert nmse(self.context.decode([9], seq=seq), uncached(self.name, [*tokens, 9])).max() < 1e-7
                self.context.cache.seq_rm(seq, len(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ONE_OF_EACH_CACHE, LFM3, QWEN3_NEXT, NEMOTRON_H, "qwen3.5"])
def test_any_history_matches_a_fresh_context(name, tmp_path):
    quick = settings(max_examples=12, stateful_step_count=20)
    run_state_machine_as_test(lambda: History(name, tmp_path / "state"), settings=quick)
