import numpy as np

import pyggml as gg


def test_a_profile_gives_each_layer_its_nodes_and_its_late_writes():
    x, layers, writes = gg.set_name(gg.exp(gg.tensor(np.ones(8, np.float32))), "inp_embd"), [], []
    for index in range(3):
        inner = gg.exp(x)
        writes.append(gg.cpy(inner, gg.new_tensor(gg.F32, 8)))
        x = gg.set_name(inner * 0.0, f"l_out-{index}")
        layers.append((inner, x, writes[-1]))
    logits = gg.exp(x)
    profile = gg.Graph(logits, *writes).profile(n_runs=1)
    assert [(layer.op, layer.nodes) for layer in profile.by_layer] == [(n[1].name, n) for n in layers]
    assert profile.by_layer[1].bytes == 3 * 2 * 32
    first, rest = profile.parts("l_out-2")
    assert (len(first.nodes), rest.op, rest.nodes) == (10, "the rest", (logits,))
    assert "l_out-1" in repr(profile).split("\n\n")[1]
