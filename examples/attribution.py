"""Attribution patching: the map of patching.py, estimated from two passes. Draws attribution.png (the plot extra).

Copying a state from one run into another changes the answer by about the states' difference times the gradient there.
One pass gives the clean states, and one with gradients all the rest. The exact map takes a run for each of its cells.
"""

import matplotlib.pyplot as plt
import numpy as np

import pyggml as gg

model = gg.load("openai-community/gpt2")
context = model.context(n_ctx=256)
clean = model.tokenizer.encode("When John and Mary went to the store, John gave a drink to")
corrupt = model.tokenizer.encode("When John and Mary went to the store, Mary gave a drink to")
(mary,) = model.tokenizer.encode(" Mary")
(john,) = model.tokenizer.encode(" John")
layers = [f"l_out-{layer}" for layer in range(model.n_layer)]


def preference(logits):
    """By how much the model prefers Mary to John. It serves for arrays and for lazy tensors."""
    return logits[-1, mary] - logits[-1, john]


states = context.trace(clean, "l_out-*", "result_output", seq=0)  # each (n_tokens, n_embd)
others = context.trace(corrupt, "l_out-*", "result_output", seq=1)
slopes = context.gradients(corrupt, "l_out-*", of=preference)
worst = preference(others["result_output"])
gap = preference(states["result_output"]) - worst
estimated = np.array([np.sum((states[name] - others[name]) * slopes[name], axis=1) for name in layers]) / gap


def patch(values, rows):
    """Sequence i gets the clean state at position i."""
    chosen = rows.positions == rows.sequences
    values[chosen] = states[rows.name][rows.positions[chosen]]
    return values


exact = np.empty_like(estimated)
for layer, name in enumerate(layers):
    context.cache.clear()
    with context.intervene({name: patch}):
        patched = context.decode_batch(dict.fromkeys(range(len(clean)), corrupt))
    exact[layer] = [(preference(logits) - worst) / gap for logits in patched.values()]

words = [model.tokenizer.decode([token]).strip() for token in clean]
figure, panels = plt.subplots(1, 2, figsize=(12, 4.5), layout="constrained", sharey=True)
for panel, title, shares in zip(panels, ("Exact patching", "Attribution patching"), (exact, estimated), strict=True):
    image = panel.imshow(shares, vmin=-1, vmax=1, cmap="RdBu", origin="lower", aspect="auto")
    panel.set_xticks(range(len(words)), words, rotation=60)
    panel.set(title=title, xlabel="at token")
panels[0].set(ylabel="after layer")
figure.colorbar(image, label="share of the answer that comes back")
figure.savefig("attribution.png")

for layer, token in enumerate(exact.argmax(axis=1)):
    both = f"{exact[layer, token]:.2f} exactly, {estimated[layer, token]:.2f} estimated"
    print(f"after layer {layer}: {both}, at {words[token]!r}")
print("wrote attribution.png")
