"""Steers SmolLM2 towards a topic, with a hook that adds a direction to one layer's output."""

import numpy as np

import pyggml as gg

LAYER = "l_out-14"
SEA = ["We sailed over the ocean waves", "Whales and dolphins swim in the sea", "The tide washed over the beach"]
OTHER = ["We talked over the weekly plans", "Teachers and students sit in the room", "The clerk looked over the list"]

model = gg.load("HuggingFaceTB/SmolLM2-135M-Instruct")


def mean_state(texts):
    """Over all tokens but the first of each text, whose state is far larger than any other."""
    traces = [model.context(n_ctx=256).trace(model.tokenizer.encode(text), LAYER) for text in texts]
    return np.concatenate([trace[LAYER][1:] for trace in traces]).mean(0)


direction = mean_state(SEA) - mean_state(OTHER)

llm = gg.LLM(model, n_ctx=256)
for strength in (0, 1, 2):
    llm.context.set_hooks({LAYER: lambda state, push=strength * direction: state + push})
    done = llm.generate("Yesterday I went to", max_tokens=24, temperature=0)
    print(f"strength {strength}: Yesterday I went to{done.text!r}")
