"""The time from starting Python to the first token, and the peak of resident memory after 32 more.

    python benchmarks/first_token.py MODEL.gguf [--prompt 16] [--no-repack] [--cold]

Each run is a new process. The first one is not counted: it fills the kernel cache and the system's file cache.
With --cold, each has an empty kernel cache, as after installing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

CHILD = """
import resource, sys, time, pyggml as gg
context = gg.load(sys.argv[1], repack=sys.argv[2] == "True").context()
token = context.decode(range(10, 10 + int(sys.argv[3]))).argmax()
first = time.time()
for _ in range(32):
    token = context.decode([token]).argmax()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(first, 32 / (time.time() - first), peak, context.cache.k_bytes + context.cache.v_bytes)
"""


def run(cold, *arguments):
    with tempfile.TemporaryDirectory() as empty:
        environment, start = os.environ | ({"PYGGML_CACHE": empty} if cold else {}), time.time()
        printed = subprocess.check_output([sys.executable, "-c", CHILD, *map(str, arguments)], env=environment)
    first, *rest = map(float, printed.split())
    return first - start, *rest


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--repack", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--prompt", type=int, default=16)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    runs = [run(args.cold, args.model, args.repack, args.prompt) for _ in range(args.runs + 1)][1:]
    seconds, speed, peak, cache = map(statistics.median, zip(*runs, strict=True))
    print(f"first token of a {args.prompt}-token prompt after {seconds:.2f} s, then {speed:.1f} tokens a second")
    print(
        f"peak {peak / 1e6:.0f} MB; the file has {os.path.getsize(args.model) / 1e6:.0f}, the cache {cache / 1e6:.0f}"
    )


if __name__ == "__main__":
    main()
