#!/usr/bin/env python3
"""Measure `tokenmill serve` under load. Run it on an idle machine.

throughput  8 clients at once, with 128-token prompts and 64 new tokens, in turns with llama-server if that is given
gaps        the longest silence in other streams while a 4,000-token prompt is read
restart     the time to the first token of a 4,000-token prompt, cold and after a restart with --cache-dir
memory      resident memory over 2,000 mixed requests, a third of them abandoned (Linux only)
"""

import argparse
import itertools
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from measuring import CLIENTS, COMPLETIONS, completion, status_kib
from served import Served, serving


def request(seed: int, prompt_tokens: int, new_tokens: int) -> dict[str, Any]:
    return completion(seed, range(1000, 30000), prompt_tokens, new_tokens)


def arrivals(server: Served, body: dict[str, Any]) -> Iterator[float]:
    """The time at which each chunk of a stream arrives."""
    with closing(server.send(COMPLETIONS, body | {"stream": True})) as link:
        yield from (time.monotonic() for line in link.getresponse() if line.startswith(b"data: {"))


def tokens_per_second(server: Served, each: int) -> float:
    def client(number: int) -> int:
        usages = [server.call(COMPLETIONS, request(number * each + turn, 128, 64))["usage"] for turn in range(each)]
        assert all((usage["prompt_tokens"], usage["completion_tokens"]) == (128, 64) for usage in usages), usages
        return 64 * each

    server.call(COMPLETIONS, request(-9999, 128, 8))
    started = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS))) / (time.monotonic() - started)


def throughput(ours: list[object], args: argparse.Namespace) -> None:
    commands = {"tokenmill": [*ours, "--parallel", CLIENTS, "--context", 512]}
    for flash, unified in itertools.product(["on", "off"], ["--kv-unified", "--no-kv-unified"]) if args.llama_server else []:
        theirs = [args.llama_server, "-m", args.model, "-t", args.threads, "-np", CLIENTS, "-c", 512 * CLIENTS]
        commands[f"llama-server -fa {flash} {unified}"] = [*theirs, "-fa", flash, unified]
    rates: dict[str, list[float]] = {name: [] for name in commands}
    for _, (name, command) in itertools.product(range(args.rounds), commands.items()):
        with serving(*command) as server:
            rates[name].append(tokens_per_second(server, each=3))
    for name, found in rates.items():
        ratio = max(rates["tokenmill"]) / max(found)
        print(f"{name}: {', '.join(f'{rate:.1f}' for rate in found)} new tokens/s; best against best, tokenmill is {ratio:.2f}x")


def gaps(ours: list[object], _: argparse.Namespace) -> None:
    with serving(*ours) as server, ThreadPoolExecutor(3) as pool:
        done = threading.Event()

        def follow(seed: int) -> list[float]:
            # Log-probabilities give every token a chunk, even one that is part of a character.
            return list(itertools.takewhile(lambda _: not done.is_set(), arrivals(server, request(seed, 32, 4000) | {"logprobs": 0})))

        streams = [pool.submit(follow, seed) for seed in range(3)]
        time.sleep(1)
        started = time.monotonic()
        server.call(COMPLETIONS, request(9, 4000, 1))
        took = time.monotonic() - started
        time.sleep(1)
        done.set()
        assert all(stream.result()[0] < started and stream.result()[-1] > started + took for stream in streams)
        longest = max(later - earlier for stream in streams for earlier, later in itertools.pairwise(stream.result()))
        print(f"the prompt took {took:.1f} s, and the longest gap in 3 other streams was {longest:.2f} s")


def restart(ours: list[object], _: argparse.Namespace) -> None:
    times = []
    answers = []
    with tempfile.TemporaryDirectory() as folder:
        for _start in range(2):
            with serving(*ours, "--cache-dir", folder) as server:
                started = time.monotonic()
                answers.append(server.call(COMPLETIONS, request(9, 4000, 1) | {"logprobs": 5}))
                times.append(time.monotonic() - started)
    assert answers[0]["choices"] == answers[1]["choices"], answers
    cached = answers[1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    print(f"first token: {times[0]:.2f} s cold, {times[1]:.2f} s after a restart ({cached} tokens read): {times[0] / times[1]:.1f}x")


def mixed_request(server: Served, number: int) -> None:
    rng = random.Random(number)
    messages = [{"role": "user", "content": f"{number}: " + " ".join(rng.choices(["mill", "river", "stone", "grain"], k=rng.randrange(1, 90)))}]
    schema = {"type": "object", "properties": {f"key{number}": {"type": "string"}}, "required": [f"key{number}"]}
    chat = {"messages": messages, "max_tokens": 8, "stream": rng.random() < 0.5}
    path, body = rng.choice(
        [
            ("/v1/chat/completions", chat | {"n": 2, "temperature": 1, "logprobs": True, "top_logprobs": 5}),
            ("/v1/chat/completions", chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
            ("/v1/chat/completions", chat | {"temperature": "hot"}),
            ("/v1/messages", chat | {"tools": [{"name": "note", "input_schema": schema}]}),
            ("/v1/responses", {"input": messages, "max_output_tokens": 8, "stream": chat["stream"]}),
            ("/api/chat", chat | {"options": {"num_predict": 8}}),
        ]
    )
    is_abandoned = number % 3 == 0
    endless = {"max_tokens": 500, "max_output_tokens": 500, "ignore_eos": True, "options": {"ignore_eos": True}}
    with closing(server.send(path, body | endless if is_abandoned else body)) as link:
        if is_abandoned:
            time.sleep(rng.random())
        else:
            response = link.getresponse()
            assert response.status == (400 if body.get("temperature") == "hot" else 200), response.read()
            response.read()


def memory(ours: list[object], _: argparse.Namespace) -> None:
    with serving(*ours) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(0, 2000, 200):
            list(pool.map(lambda number: mixed_request(server, number), range(first, first + 200)))
            resident = status_kib(server.pid, "VmRSS")
            print(f"after {first + 200} requests: {resident / 1024:.0f} MiB", flush=True)


def main() -> None:
    tests = {test.__name__: test for test in (throughput, gaps, restart, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenmill", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", nargs="+", choices=tests, default=list(tests))
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2, help="of the throughput test")
    args = parser.parse_args()
    for name in args.only:
        tests[name]([args.tokenmill, "serve", "-m", args.model, "--device", "cpu", "--threads", args.threads, "--draft", "none"], args)


if __name__ == "__main__":
    main()
