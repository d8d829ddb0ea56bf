"""The engines that pyggml is timed against."""

import collections
import ctypes
import json
import subprocess

import llama_cpp
import numpy as np

llama_log = collections.deque(maxlen=100_000)  # what llama.cpp would have printed
_keep = llama_cpp.llama_log_callback(lambda level, text, data: llama_log.append(text.decode(errors="replace")))
llama_cpp.llama_log_set(_keep, ctypes.c_void_p())
llama_cpp.llama_backend_init()


class LlamaCpp:
    """The part of a pyggml context that is timed, with flash attention and a small window cache as in llama-bench."""

    def __init__(self, path, n_ctx, n_threads, n_seq_max):
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self.model:
            raise SystemExit(f"llama.cpp could not load {path}")
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_seq_max = n_ctx, n_ctx, n_seq_max
        params.n_threads, params.n_threads_batch = n_threads, n_threads
        params.flash_attn_type, params.swa_full = 1, False
        self.context = llama_cpp.llama_init_from_model(self.model, params)
        self.memory, self.batch = llama_cpp.llama_get_memory(self.context), llama_cpp.llama_batch_init(n_ctx, 0, 1)
        self.n_vocab, self.cache = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model)), self

    def seq_rm(self, seq, p0):
        llama_cpp.llama_memory_seq_rm(self.memory, seq, p0, -1)

    def decode_batch(self, tokens_by_seq):
        batch, last_rows = self.batch, {}
        batch.n_tokens = 0
        for seq, tokens in tokens_by_seq.items():
            for position, token in enumerate(tokens, llama_cpp.llama_memory_seq_pos_max(self.memory, seq) + 1):
                row = last_rows[seq] = batch.n_tokens
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                batch.n_seq_id[row], batch.seq_id[row][0], batch.n_tokens = 1, seq, row + 1
            batch.logits[row] = True
        if llama_cpp.llama_decode(self.context, batch):
            raise SystemExit("llama.cpp could not decode")
        rows = {seq: llama_cpp.llama_get_logits_ith(self.context, row) for seq, row in last_rows.items()}
        return {seq: np.ctypeslib.as_array(row, (1, self.n_vocab)).copy() for seq, row in rows.items()}

    def close(self):
        llama_cpp.llama_batch_free(self.batch)
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)


def ik_speeds(program, path, n_prompt, n_steps, n_threads, repack):
    """Tokens a second for a prompt and for decoding after it, from ik_llama.cpp's llama-bench. NaN if that fails."""
    tests = {"-p": n_prompt, "-n": 0, "-gp": f"{n_prompt},{n_steps}"}
    flags = {"-m": path, **tests, "-t": n_threads, "-rtr": int(repack), "-fa": 1, "-r": 1}
    command = [program, "-o", "json", *(str(word) for pair in flags.items() for word in pair)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        return [np.nan, np.nan]
    return [row["avg_ts"] for row in json.loads(done.stdout)]
