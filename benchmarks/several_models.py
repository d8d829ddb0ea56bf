"""Measure a server with several models: `python benchmarks/several_models.py CASE MODEL...`.

load    the longest gap in a stream of the first model, while the second loads
share   the speed of a stream of each of two models, alone and together
soak    the server's memory over mixed requests, with room for all models but one; the last must be an embedder
"""

import argparse
import contextlib
import itertools
import json
import random
import re
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """`pyggml serve`, whose models are called 0, 1 and so on."""

    def __init__(self, models, *options):
        aliases = [f"--alias={index}" for index in range(len(models))]
        command = [sys.executable, "-m", "pyggml", "serve", *models, *aliases, "--port=0", "--no-draft", *options]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.log = []
        for line in self.process.stderr:
            self.log.append(line)
            if match := re.search(r"http://\S+/v1", line):
                self.url = match[0]
                break
        else:
            sys.exit("".join(self.log))
        threading.Thread(target=self.log.extend, args=(self.process.stderr,), daemon=True).start()

    def post(self, route, model, **fields):
        return OPENER.open(self.url + route, json.dumps({"model": str(model)} | fields).encode())

    def stream(self, model, n_tokens, stop=None):
        """The time at which each token came. Log-probabilities make every token an event."""
        times = []
        fields = {"prompt": "Once", "max_tokens": n_tokens, "ignore_eos": True, "logprobs": 0, "temperature": 1}
        with self.post("/completions", model, stream=True, **fields) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter())
                if stop and stop.is_set():
                    break
        return times

    def megabytes(self):
        return psutil.Process(self.process.pid).memory_info().rss / 1e6

    def close(self):
        self.process.terminate()
        self.process.wait()


def gaps_of(times):
    return sorted(1000 * (later - earlier) for earlier, later in itertools.pairwise(times))


def rates(server, models, seconds=3):
    stop = threading.Event()
    threading.Timer(seconds, stop.set).start()
    with ThreadPoolExecutor() as pool:
        streams = list(pool.map(lambda model: server.stream(model, 4000, stop), models))
    return [((len(times) - 1) / (times[-1] - times[0]), gaps_of(times)[-1]) for times in streams]


def load(models, n_requests):
    with contextlib.closing(Server(models, "-c", "4096")) as server, ThreadPoolExecutor() as pool:
        server.stream(0, 2)
        stop = threading.Event()
        running = pool.submit(server.stream, 0, 4000, stop)
        time.sleep(0.5)
        started = time.perf_counter()
        server.stream(1, 1)
        seconds = time.perf_counter() - started
        stop.set()
        gaps = gaps_of(running.result())
        longest = ", ".join(f"{gap:.0f}" for gap in gaps[:-6:-1])
        print(f"load {seconds:.1f} s; median gap {gaps[len(gaps) // 2]:.1f} ms; longest {longest} ms")


def share(models, n_requests):
    with contextlib.closing(Server(models, "-c", "4096")) as server:
        for model in (0, 1):
            server.stream(model, 2)
        alone = rates(server, [0]) + rates(server, [1])
        for model, (rate, _), (shared, gap) in zip(models, alone, rates(server, [0, 1]), strict=True):
            print(f"{model}: {rate:.1f} tokens/s alone, {shared:.1f} together ({shared / rate:.0%}), gap {gap:.0f} ms")


def soak(models, n_requests):
    embedder = len(models) - 1

    def send(ask):
        kind, model = ask
        if kind == "embed":
            with server.post("/embeddings", embedder, input="A text.") as response:
                return len(json.load(response)["data"]) == 1
        if kind == "whole":
            chat = [{"role": "user", "content": "Hi"}]
            with server.post("/chat/completions", model, messages=chat, max_tokens=2, ignore_eos=True) as response:
                return json.load(response)["usage"]["completion_tokens"] == 2
        at_once = threading.Event()
        if kind == "leave":
            at_once.set()
        return bool(server.stream(model, 100 if kind == "leave" else 2, at_once))

    rng = random.Random(0)
    with contextlib.closing(Server(models, f"--models-max={embedder}", "-c", "4096")) as server:
        print(f"{server.megabytes():.0f} MB with no model")
        n_answered = 0
        for _ in range(5):
            kinds = rng.choices(["whole", "stream", "embed", "leave"], [3, 3, 3, 1], k=n_requests // 5)
            with ThreadPoolExecutor(32) as pool:
                n_answered += sum(pool.map(send, [(kind, rng.randrange(embedder)) for kind in kinds]))
            for model in range(embedder):  # so that the same models are loaded at each reading
                send(("whole", model))
            send(("embed", embedder))
            n_swaps = sum("unloaded" in line for line in server.log)
            print(f"{n_answered} answered, {n_swaps} swaps, {server.megabytes():.0f} MB", flush=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (load, share, soak)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("models", nargs="+")
    parser.add_argument("-n", type=int, default=1000, help="the requests of a soak")
    arguments = parser.parse_args()
    cases[arguments.case](arguments.models, arguments.n)
