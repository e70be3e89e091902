#!/usr/bin/env python3
"""Measure `tokenmill batch`. Its times are of the whole process, load included. It needs Linux.

speed    the same requests as a batch, and from the clients of a server that is already loaded, in turns
cost     the CPU time of the same two, at once and on one core, where a machine whose speed varies slows both alike
growth   the time and the peak memory for --lines lines and for ten times as many, in turns

With --table, the requests are the rows of a CSV file, and the server gets the same prompts as chats.
"""

import argparse
import csv
import json
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from measuring import CLIENTS, COMPLETIONS, completion, measure
from served import serving

INSTRUCTION = (
    "You work at the help desk of a shop that sells bicycles. Read the customer's ticket below, decide whether it is about billing, "
    "shipping or a repair, and name the team that should take it. Ticket: "
)
WORDS = ["my", "the", "order", "wheel", "invoice", "is", "was", "late", "broken", "wrong", "again", "please", "help", "chain", "refund"]


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mib: float = 0

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} of CPU)"


def summary(pairs: list[tuple[Cost, Cost]]) -> str:
    clock = statistics.median(second.seconds / first.seconds for first, second in pairs)
    cpu = statistics.median(second.cpu_seconds / first.cpu_seconds for first, second in pairs)
    return f"{clock:.2f} times as long, and {cpu:.2f} times the CPU time, by the medians"


def ticket(seed: int, args: argparse.Namespace) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=args.prompt_tokens))


def body(seed: int, args: argparse.Namespace) -> dict[str, Any]:
    if args.table:
        messages = [{"role": "user", "content": INSTRUCTION + ticket(seed, args)}]
        return {"messages": messages, "max_tokens": args.new_tokens, "temperature": 0, "ignore_eos": True}
    # Every vocabulary has these ids.
    return completion(seed, range(10, 500), args.prompt_tokens, args.new_tokens)


def as_table(count: int, args: argparse.Namespace) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.csv")
        output = Path(folder, "out.csv")
        with source.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "body"])
            writer.writerows([number, ticket(number, args)] for number in range(count))
        settings = ["--prompt", INSTRUCTION + "{{ body }}", "--max-tokens", args.new_tokens, "--temperature", 0, "--ignore-eos"]
        batch = measure(args.tokenmill, "batch", source, "--output", output, "-m", args.model, "--threads", args.threads, *settings)
        with output.open(newline="") as file:
            assert sum(not row["error"] for row in csv.DictReader(file)) == count
    return Cost(batch.seconds, batch.cpu_seconds, batch.peak_mib)


def as_batch(count: int, args: argparse.Namespace) -> Cost:
    if args.table:
        return as_table(count, args)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        output = Path(folder, "out.jsonl")
        with source.open("w") as file:
            for number in range(count):
                print(json.dumps({"custom_id": str(number), "url": COMPLETIONS, "body": body(number, args)}), file=file)
        batch = measure(args.tokenmill, "batch", source, "--output", output, "-m", args.model, "--threads", args.threads)
        with output.open() as file:
            assert sum(json.loads(line)["response"]["body"]["usage"]["completion_tokens"] for line in file) == count * args.new_tokens
    return Cost(batch.seconds, batch.cpu_seconds, batch.peak_mib)


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def as_clients(count: int, args: argparse.Namespace) -> Cost:
    requests = [body(seed, args) for seed in range(count)]
    route = "/v1/chat/completions" if args.table else COMPLETIONS
    options = ["-m", args.model, "--threads", args.threads, "--parallel", args.clients]
    with serving(args.tokenmill, "serve", *options) as server, ThreadPoolExecutor(args.clients) as pool:
        started = time.monotonic()
        loading = cpu_seconds(server.pid)
        tokens = sum(answer["usage"]["completion_tokens"] for answer in pool.map(partial(server.call, route), requests))
        assert tokens == count * args.new_tokens
        return Cost(time.monotonic() - started, cpu_seconds(server.pid) - loading)


def speed(args: argparse.Namespace) -> None:
    pairs = []
    for _ in range(args.rounds):
        batch = as_batch(args.lines, args)
        server = as_clients(args.lines, args)
        pairs.append((batch, server))
        print(f"batch {batch}, server {server}", flush=True)
    print(f"the server takes {summary(pairs)}")


def cost(args: argparse.Namespace) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    args.threads = 1
    ratios = []
    for _ in range(args.rounds):
        with ThreadPoolExecutor() as pool:
            batch, server = (spent.cpu_seconds for spent in pool.map(lambda way: way(args.lines, args), (as_batch, as_clients)))
        ratios.append(server / batch)
        print(f"batch {batch:.1f} s of CPU, server {server:.1f}", flush=True)
    print(f"the server takes {statistics.median(ratios):.2f} times the CPU time, by the median")


def growth(args: argparse.Namespace) -> None:
    pairs = []
    for _ in range(args.rounds):
        few = as_batch(args.lines, args)
        many = as_batch(10 * args.lines, args)
        pairs.append((few, many))
        print(f"{args.lines} lines: {few}, {few.peak_mib:.1f} MiB; ten times as many: {many}, {many.peak_mib:.1f} MiB", flush=True)
    print(f"ten times the lines take {summary(pairs)}")


def main() -> None:
    tests = {test.__name__: test for test in (speed, cost, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("test", choices=tests)
    parser.add_argument("tokenmill")
    parser.add_argument("model", type=Path)
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--clients", type=int, default=CLIENTS)
    parser.add_argument("--lines", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tests[args.test](args)


if __name__ == "__main__":
    main()
