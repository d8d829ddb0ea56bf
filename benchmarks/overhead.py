"""Python's share of a decoding step: all the time outside the native call, with default sampling and streaming.

    python benchmarks/overhead.py [MODEL] [--quantize q4_0] [--tokens 512]

The median is an ordinary step. In a context's first answer, the mean also holds the steps that build and plan a graph
for a larger `n_kv`; the second answer reuses those plans.
"""

import argparse
import itertools
import statistics
import time

import pyggml as gg
from pyggml.cpu import threads


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", default="q4_0")
    parser.add_argument("--tokens", type=int, default=512)
    args = parser.parse_args()

    model = gg.load(args.model, quantize=args.quantize)
    prompt = "Once upon a time" if model.tokenizer.available else [10, 11, 12, 13]
    gg.LLM(model).generate(prompt, max_tokens=4)  # compiles the kernels, packs the weights and starts the threads

    native_call, spans = threads.run, []

    def timed(*arguments):
        start = time.perf_counter()
        native_call(*arguments)
        spans.append((start, time.perf_counter()))

    threads.run = timed
    llm = gg.LLM(model)
    for answer in ("first", "second"):
        llm.forget()
        spans.clear()
        for _ in llm.stream(prompt, max_tokens=args.tokens + 2, ignore_eos=True, seed=1):
            pass
        steps = list(itertools.pairwise(spans[1:]))  # the first call is the prompt's
        python = [start - previous_end for (_, previous_end), (start, _) in steps]
        native = [end - start for _, (start, end) in steps]
        for average in (statistics.median, statistics.mean):
            outside, inside = average(python) * 1e6, average(native) * 1e6
            times = f"Python {outside:4.0f} us, native {inside:5.0f} us"
            print(f"{answer:6} answer, {average.__name__:6}  {times}: {outside / (outside + inside):.1%}")


if __name__ == "__main__":
    main()
