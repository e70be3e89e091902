#!/usr/bin/env python3
"""Measure `tokenmill batch`. Its times are of the whole process, load included. Run it on an idle Linux machine.

speed    the same requests as a batch, and from 8 clients of a server that is already loaded, in turns
growth   the time and the peak memory for --lines lines and for ten times as many, in turns
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from served import serving

CLIENTS = 8
URL = "/v1/completions"


def bodies(count: int, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """No two share a prefix, and every vocabulary has these ids."""
    for seed in range(count):
        prompt = random.Random(seed).choices(range(10, 500), k=args.prompt_tokens)
        yield {"prompt": prompt, "max_tokens": args.new_tokens, "ignore_eos": True, "temperature": 0}


def as_batch(count: int, args: argparse.Namespace) -> tuple[float, float]:
    """Seconds, and MiB at the peak."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            for number, body in enumerate(bodies(count, args)):
                print(json.dumps({"custom_id": str(number), "url": URL, "body": body}), file=file)
        started = time.monotonic()
        child = subprocess.Popen([args.tokenmill, "batch", source, "--output", output, "-m", args.model], stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.monotonic() - started
        assert status == 0, "the batch failed"
        with output.open() as file:
            assert sum(json.loads(line)["response"]["body"]["usage"]["completion_tokens"] for line in file) == count * args.new_tokens
    return seconds, usage.ru_maxrss / 1024


def as_clients(count: int, args: argparse.Namespace) -> float:
    requests = list(bodies(count, args))
    with serving(args.tokenmill, "serve", "-m", args.model) as server, ThreadPoolExecutor(CLIENTS) as pool:
        started = time.monotonic()
        tokens = sum(answer["usage"]["completion_tokens"] for answer in pool.map(partial(server.call, URL), requests))
        assert tokens == count * args.new_tokens
        return time.monotonic() - started


def speed(args: argparse.Namespace) -> None:
    ratios = []
    for _ in range(args.rounds):
        (batch, _), server = as_batch(args.lines, args), as_clients(args.lines, args)
        ratios.append(server / batch)
        print(f"batch {batch:.1f} s, server {server:.1f} s", flush=True)
    print(f"the batch is {statistics.median(ratios):.2f} times as fast, by the median")


def growth(args: argparse.Namespace) -> None:
    ratios = []
    for _ in range(args.rounds):
        (short, low), (long, high) = as_batch(args.lines, args), as_batch(10 * args.lines, args)
        ratios.append(long / short)
        print(f"{args.lines} lines: {short:.1f} s, {low:.1f} MiB; ten times as many: {long:.1f} s, {high:.1f} MiB", flush=True)
    print(f"ten times the lines take {statistics.median(ratios):.1f} times as long, by the median")


def main() -> None:
    tests = {test.__name__: test for test in (speed, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("test", choices=tests)
    parser.add_argument("tokenmill")
    parser.add_argument("model", type=Path)
    parser.add_argument("--lines", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tests[args.test](args)


if __name__ == "__main__":
    main()
