"""What each type of KV cache does to a model's logits, against an F32 cache.

python benchmarks/cache_types.py TEXT_FILE [MODEL] [--tokens 1024]
"""

import argparse
from pathlib import Path

import numpy as np

import pyggml as gg

TYPES = [("f32", "f32"), ("f16", "f16"), ("bf16", "bf16"), ("q8_0", "q8_0"), ("q8_0", "q4_0"), ("q4_0", "q4_0")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()

    model = gg.load(args.model)
    tokens = model.tokenizer.encode(args.text.read_text("utf-8"))[: args.tokens]
    print("| K | V | bytes a cell | NMSE of logits | KL divergence | same top token | perplexity |")
    print("|---" * 7 + "|")
    exact = None
    for type_k, type_v in TYPES:
        context = model.context(n_ctx=len(tokens), type_k=type_k, type_v=type_v)
        logits = context.decode(tokens, n_logits=None)
        logprobs = logits - logits.max(axis=1, keepdims=True)
        logprobs -= np.log(np.exp(logprobs).sum(axis=1, keepdims=True))
        want, want_logprobs = exact = exact or (logits, logprobs)
        size = (context.cache.k_bytes + context.cache.v_bytes) // len(tokens)
        nmse = np.mean(np.sum((logits - want) ** 2, axis=1) / np.sum(want**2, axis=1))
        divergence = np.mean(np.sum(np.exp(want_logprobs) * (want_logprobs - logprobs), axis=1))
        same = np.mean(logits.argmax(axis=1) == want.argmax(axis=1))
        perplexity = np.exp(-np.mean(logprobs[np.arange(len(tokens) - 1), tokens[1:]]))
        print(f"| {type_k} | {type_v} | {size:,} | {nmse:.1e} | {divergence:.1e} | {same:.1%} | {perplexity:.2f} |")


if __name__ == "__main__":
    main()
