"""Printing, pictures, the profile and the NaN check."""

import re
import shutil
import time
from xml.etree import ElementTree

import numpy as np
import pytest

import pyggml as gg


def test_a_tensor_prints_its_layout():
    x = gg.new_tensor(gg.Q8_0, 64, 3, name="w")
    assert repr(x) == "<Tensor 'w' Q8_0 ne=[64, 3, 1, 1] nb=[34, 68, 204, 204] op=leaf>"
    assert str(x.view_2d(32, 2, 68, 34)) == (
        "<Tensor Q8_0 ne=[32, 2, 1, 1] nb=[34, 68, 136, 136] op=view, "
        "bytes 34:136 of the 204 in 'w' Q8_0 [64, 3], no overlap, with gaps>"
    )


@pytest.mark.parametrize(
    ("view", "verdict"),
    [
        (lambda x: x.view_2d(4, 3, 16).transpose(), "no overlap"),
        (lambda x: x.view_2d(4, 3, 12), "overlaps itself"),
        (lambda x: x.view_2d(1, 2, 2), "overlaps itself"),  # by half an element
        (lambda x: x.view_3d(1, 3, 2, 8, 12), "no overlap, with gaps"),  # interleaved: 0, 8, 16 and 12, 20, 28
        (lambda x: x.view_2d(4, 2**40, 0), "overlaps itself"),  # too large to list
        (lambda x: x.view_2d(0, 3, 0), "no overlap"),
    ],
)
def test_a_view_says_whether_it_overlaps_itself(view, verdict):
    assert repr(view(gg.new_tensor(gg.F32, 12))).endswith(f"[12], {verdict}>")


def test_byte_offsets_say_which_elements_a_view_covers():
    view = gg.arange(0, 60).view_1d(50, 8).view_3d(2, 3, 2, 12, 80, 4).permute(1, 2, 0)
    np.testing.assert_array_equal(view.byte_offsets(), 4 * view.numpy().astype(np.int64), strict=True)
    assert gg.new_tensor(gg.Q8_0, 64, 2).byte_offsets().tolist() == [[0, 34], [68, 102]]


def test_a_graph_prints_its_nodes_and_its_arena():
    x, cache = gg.new_tensor(gg.F32, 1024, 3, name="x"), gg.new_tensor(gg.F16, 4096, name="two\nlines\x1b[31m")
    graph = gg.Graph(gg.cpy(gg.relu(x), cache.view_1d(3072, 2048)))
    *table, arena = str(graph).splitlines()
    assert [re.split(r"  +", line.strip()) for line in table] == [
        ["node", "op", "name", "result", "sources", "memory"],
        ["#0", "leaf", "x", "F32 [1024, 3]", "12,288 bytes of its own"],
        ["#1", "relu", "F32 [1024, 3]", "#0", "12,288 bytes"],
        ["#2", "leaf", r"'two\nlines\x1b[31m'", "F16 [4096]", "8,192 bytes of its own"],
        ["#3", "view", "F16 [3072]", "#2", "bytes 2048:8192 of #2"],
        ["#4", "cpy", "F16 [3072]", "#1 #3", "bytes 2048:8192 of #2", "output"],
    ]
    assert 12288 <= int(re.fullmatch(r"arena: ([\d,]+) bytes", arena)[1].replace(",", "")) < 2 * 12288


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_the_picture_shows_names_as_they_were_typed():
    names = ['"]; 9 [label="x', "back\\slash \\N \\", "<b>&amp;{a|b}</b>", "größe 層"]
    leaves = [gg.new_tensor(gg.F32, 2, name=name) for name in names]
    svg = ElementTree.fromstring(gg.Graph(leaves[0] + leaves[1], leaves[2] * leaves[3]).to_dot()._repr_svg_())
    groups = {kind: svg.findall(f".//{{*}}g[@class='{kind}']") for kind in ("node", "edge")}
    labels = sorted([text.text for text in node.findall("{*}text")] for node in groups["node"])
    assert [label[1] for label in labels] == [*names[:2], "F32 [2]", *names[2:], "F32 [2]"]
    assert sorted(edge.findtext("{*}title") for edge in groups["edge"]) == ["0->2", "1->2", "3->5", "4->5"]


def test_the_profile_counts_work_by_node_and_by_op():
    table, weights = gg.quantize(np.ones((100, 64)), gg.F16), gg.quantize(np.ones((10, 64)), gg.Q8_0)
    rows = gg.get_rows(table, gg.tensor([1, 2, 3]))
    biased, plain = gg.mul_mat(weights, rows) + np.ones(10), gg.set_name(gg.mul_mat(weights, rows), "plain")
    graph = gg.Graph(biased, plain)
    profile = graph.profile(n_threads=2)

    assert [(t.op, t.nodes, t.bytes, t.operations) for t in profile.by_node] == [
        ("get_rows", (rows,), 3 * 64 * 2 + 3 * 4 + 3 * 64 * 4, 3 * 64),
        ("mul_mat Q8_0", (biased,), 680 + 768 + 40 + 120, 2 * 64 * 30),
        ("mul_mat Q8_0", (plain,), 680 + 768 + 120, 2 * 64 * 30),
    ]
    (products,) = (timing for timing in profile.by_op if timing.op == "mul_mat Q8_0")
    assert (products.nodes, products.bytes, products.operations) == ((biased, plain), 3176, 7680)
    assert products.seconds == pytest.approx(profile.seconds - profile.by_node[0].seconds)
    assert products.gb_per_second == pytest.approx(3176e-9 / products.seconds)
    assert products.operations_per_second == pytest.approx(7680 / products.seconds)
    assert re.search(r"mul_mat Q8_0 +plain +F32 \[10, 3\]( +[\d.]+){4}\n", str(profile))
    np.testing.assert_allclose(graph[biased], 65, rtol=1e-3)


def test_the_profile_charges_time_to_the_node_that_took_it():
    calls = []
    slow = gg.map_custom1(gg.neg(gg.tensor([1.0])), lambda a: calls.append(time.sleep(0.02)) or a)
    profile = gg.Graph(gg.neg(slow)).profile(n_runs=3)
    assert (profile.by_node[1].nodes, len(calls)) == ((slow,), 3)
    assert profile.by_node[1].seconds >= 0.019


def test_a_graph_without_work_has_an_empty_profile():
    assert "0.000 ms in 0 nodes" in str(gg.Graph(gg.tensor([1.0])).profile())


def test_the_nan_check_names_the_first_node_even_of_a_fused_pair():
    x = gg.tensor([[1.0, 2.0], [0.0, 0.0]], name="x")
    normed = gg.set_name(gg.rms_norm(gg.neg(x), 0.0), "normed")
    y = gg.sqrt(normed * np.array([-1, -1]))
    graph = gg.Graph(y)
    assert np.isnan(graph.compute()[y]).any()
    with pytest.raises(gg.Error) as caught:
        graph.compute(check_nan=True)
    assert str(caught.value).splitlines() == [
        "the first NaN is at [0, 1, 0, 0] of node #2, the rms_norm that gives 'normed' F32 [2, 2]",
        "  from #1 (neg) F32 [2, 2], whose values are from -2 to -0",
    ]
    x.set(3)
    np.testing.assert_allclose(graph.compute(check_nan=True)[y], 1, rtol=1e-6)


@pytest.mark.parametrize("type", [gg.F32, gg.F16, gg.BF16])
def test_the_nan_check_points_to_a_leaf_that_came_with_nan(type):
    cache = gg.new_tensor(type, 4, name="cache")
    cache.set([0, -np.inf, np.nan, 0])
    gg.Graph(gg.neg(cache.view_1d(2))).compute(check_nan=True)
    with pytest.raises(gg.Error, match=r"already holds 1 NaN \(it is a view of 'cache'"):
        gg.Graph(gg.neg(cache.view_1d(3))).compute(check_nan=True)
