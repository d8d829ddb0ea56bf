"""Draws what three of SmolLM2's attention heads look at, into attention_map.png. Needs the plot extra."""

import matplotlib.pyplot as plt
import numpy as np

import pyggml as gg

model = gg.load("HuggingFaceTB/SmolLM2-135M-Instruct")
tokens = model.tokenizer.encode("Say twice: fox moon tea jump blue fox moon tea jump blue")
words = [model.tokenizer.decode([token]) for token in tokens]
traced = model.context(n_ctx=256).trace(tokens, "kq_soft_max-*")
weights = np.stack([traced[f"kq_soft_max-{layer}"] for layer in range(model.n_layer)])  # (layer, head, query, key)

queries = np.arange(len(tokens) - 5, len(tokens))  # the five words again
patterns = {
    "the previous token": queries - 1,
    "the same word, earlier": queries - 5,
    "what followed it then": queries - 4,
}

figure, panels = plt.subplots(1, 3, figsize=(13, 4.6), layout="constrained", sharey=True)
for panel, (pattern, keys) in zip(panels, patterns.items(), strict=True):
    scores = weights[:, :, queries, keys].mean(-1)
    layer, head = np.unravel_index(scores.argmax(), scores.shape)
    print(f"layer {layer}, head {head} gives {scores.max():.0%} of its attention to {pattern}")
    image = panel.imshow(weights[layer, head], vmin=0, vmax=1, cmap="Blues")
    panel.set(title=f"Layer {layer}, head {head}: {pattern}", xlabel="key")
    panel.set_xticks(range(len(words)), words, rotation=90)
panels[0].set_yticks(range(len(words)), words)
panels[0].set_ylabel("query")
figure.colorbar(image, ax=panels, label="attention weight", shrink=0.8)
figure.savefig("attention_map.png")
print("wrote attention_map.png")
