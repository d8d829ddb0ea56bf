"""The names that are imported on first use."""

import subprocess
import sys

import pytest


def printed_by(script):
    return subprocess.check_output([sys.executable, "-c", f"import gc, sys, pyggml\n{script}"], text=True).split()


def test_a_script_with_only_graphs_imports_nothing_for_models_or_gradients():
    modules = printed_by("pyggml.exp(pyggml.tensor([0.0]))\nprint(*sys.modules)")
    assert "pyggml.graph.tensor" in modules
    assert {"pyggml.formats", "pyggml.text", "pyggml.runtime", "pyggml.graph.gradients.rules"}.isdisjoint(modules)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["LLM", "Tokenizer", "finetune", "grad", "read_gguf", "nn.Block", "text.ToolCall"])
def test_any_name_may_be_the_first_and_leaves_the_collector_running(path):
    assert printed_by(f"print(pyggml.{path}.__name__, gc.isenabled())") == [path.rpartition(".")[2], "True"]
