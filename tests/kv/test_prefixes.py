import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pyggml.kv.prefixes import PrefixTree

words = st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple)


@settings(max_examples=200)
@given(st.lists(words, max_size=30), words)
def test_the_tree_agrees_with_a_plain_search(toggled, query):
    tree, stored = PrefixTree(), {}
    for seq, tokens in enumerate(toggled):
        if tokens in stored:
            tree.discard(stored.pop(tokens))
        else:
            tree.add(stored.setdefault(tokens, seq), np.array(tokens))
        common = {
            seq: sum(tokens[: i + 1] == query[: i + 1] for i in range(len(tokens))) for tokens, seq in stored.items()
        }
        found = list(tree.matches(np.array(query)))
        assert sorted(found) == sorted((seq, n) for seq, n in common.items() if n)
        assert [n for _, n in found] == sorted((n for _, n in found), reverse=True)
        assert tree.prefixes_of(np.array(query)) == [stored[t] for t in sorted(stored) if t == query[: len(t)]]
    for seq in stored.values():
        tree.discard(seq)
    assert not tree._root.children
