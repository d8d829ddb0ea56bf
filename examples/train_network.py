"""Trains a small network to tell three spirals apart. One graph holds the loss, its gradients and AdamW's step."""

import numpy as np

import pyggml as gg

rng = np.random.default_rng(0)
labels = np.arange(300) % 3
radius = rng.uniform(0.1, 1, labels.size)
angle = labels * 2 * np.pi / 3 + 5 * radius + rng.normal(0, 0.1, labels.size)
points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
targets = gg.tensor(np.eye(3, dtype=np.float32)[labels])

shapes = [(2, 64), (64,), (64, 3), (3,)]
parameters = [gg.tensor(rng.normal(0, 0.5, shape).astype(np.float32)) for shape in shapes]
w1, b1, w2, b2 = parameters
logits = gg.gelu(points @ w1 + b1) @ w2 + b2
loss = gg.cross_entropy_loss(logits, targets)

settings = gg.new_tensor(gg.F32, 7)
graph = gg.Graph(loss)
for parameter, gradient in zip(parameters, gg.grad(loss, parameters), strict=True):
    means = gg.new_tensor(gg.F32, *parameter.ne)
    squares = gg.new_tensor(gg.F32, *parameter.ne)
    graph.expand(gg.opt_step_adamw(parameter, gradient, means, squares, settings))

for step in range(1, 501):
    # The rate, two betas, eps, the weight decay, and each beta's correction for the moments' start at zero.
    settings.set([0.05, 0.9, 0.999, 1e-8, 0.0, 1 / (1 - 0.9**step), 1 / (1 - 0.999**step)])
    graph.compute()
    if step % 100 == 0:
        print(f"step {step}: loss {graph[loss].item():.3f}")

accuracy = np.mean(gg.argmax(logits).numpy() == labels)
print(f"final loss {float(loss):.3f}, with {accuracy:.0%} of the points right")
