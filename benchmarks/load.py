"""How long others wait for a costly request: python benchmarks/load.py MODEL [PART OF A CASE'S NAME]...

For each case, a stream is read and /health is polled while the request is served. MODEL needs a chat template.
"""

import contextlib
import http.client
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}


def schema(value):
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


# Each has its route, its body, and how many are sent at once.
CASES = {
    "nothing": (CHAT, HELLO, 1),
    "1,400 patterns": (
        CHAT,
        schema({"patternProperties": {f"^k{i}_[a-z]+$": {"type": "integer"} for i in range(1400)}}),
        1,
    ),
    "a constant of 900 kB": (CHAT, schema({"const": "a b " * 225_000}), 1),
    "64 long stop strings": (TEXT, {"prompt": "a", "stop": [f"{' a' * 510}{i}" for i in range(64)]}, 1),
    "500,000 bad messages": (CHAT, {"messages": [0] * 500_000}, 1),
    "30,000 messages": (CHAT, {"messages": [{"role": "user", "content": "a"}] * 30_000}, 1),
    "20,000 tools": (CHAT, HELLO | {"tools": [{"name": f"f{i}"} for i in range(20_000)]}, 1),
    "n=16, 20 top_logprobs": (CHAT, HELLO | {"n": 16, "top_logprobs": 20, "max_tokens": 32, "ignore_eos": True}, 1),
    "eight 1 MB prompts": (TEXT, {"prompt": "a b, " * 200_000}, 8),
    "four 1 MB texts to tokenize": ("/tokenize", {"content": "a b, " * 200_000}, 4),
    "100 prompts, scored": (
        TEXT,
        {"prompt": [[9 + i] * 8 for i in range(100)], "echo": True, "logprobs": 20, "max_tokens": 0},
        1,
    ),
}


@contextlib.contextmanager
def asking(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body)
        yield connection.getresponse()


def ask(port, path, body=None):
    with asking(port, path, body) as response:
        response.read()
        return response.status


def longest_gap(act, over):
    longest = 0
    while not over.is_set():
        started = time.perf_counter()
        act()
        longest = max(longest, time.perf_counter() - started)
    return longest


def measure(port, server, path, body, n):
    def poll():
        ask(port, "/health")
        sizes.append(server.memory_info().rss)
        time.sleep(0.01)

    endless = {"prompt": "One,", "max_tokens": -1, "ignore_eos": True, "stream": True, "temperature": 2}
    body, over, sizes = json.dumps(body, separators=(",", ":")), Event(), [server.memory_info().rss]
    with ThreadPoolExecutor(n + 2) as pool, asking(port, TEXT, json.dumps(endless)) as stream:
        stream.readline()
        gaps, started = [pool.submit(longest_gap, act, over) for act in (poll, stream.readline)], time.perf_counter()
        (status,) = set(pool.map(lambda _: ask(port, path, body), range(n)))
        seconds = time.perf_counter() - started
        over.set()
        health, token = (gap.result() for gap in gaps)
    return f"{status} | {seconds:.2f} s | {health:.2f} s | {token:.2f} s | {(max(sizes) - sizes[0]) / 1e6:.0f} MB"


def main():
    command = [sys.executable, "-m", "pyggml", "serve", sys.argv[1], "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("serving")).strip()
            port, server = int(url.removesuffix("/v1").rpartition(":")[2]), psutil.Process(process.pid)
            print(
                "| request | status | its time | longest wait for /health | for a token | more memory |\n"
                + "|---" * 6
                + "|"
            )
            for name, case in CASES.items():
                if any(part in name for part in sys.argv[2:] or [""]):
                    print(f"| {name} | {measure(port, server, *case)} |", flush=True)
        finally:
            process.terminate()


if __name__ == "__main__":
    main()
