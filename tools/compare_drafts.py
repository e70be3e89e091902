#!/usr/bin/env python3
"""Time replies with and without drafts, beside llama-server's, and print tokens a second with each gain.

    compare_drafts.py target/release/tokenmill smollm2-360m-q8.gguf --llama-server llama-server --draft ngram small.gguf

The model must take ChatML. Each prompt is read first, so only decoding is timed. The servers take turns on each reply, and
figures are medians over the rounds: of the rates, and of their ratios to plain decoding in the same turn. Each round has
another seed and new servers, since some of llama.cpp's drafters remember earlier replies. Run it on an idle machine.
"""

import argparse
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from measuring import COMPLETIONS
from served import Served, serving

CODE = '''def load_orders(path, minimum=0):
    """Read orders from a file, and return those above the minimum."""
    orders = []
    with open(path, encoding="utf-8") as handle:
        for number, line in enumerate(handle, start=1):
            fields = line.strip().split(",")
            if len(fields) != 3:
                raise ValueError(f"line {number} has {len(fields)} fields")
            customer, grain, weight = fields
            if float(weight) > minimum:
                orders.append({"customer": customer, "grain": grain, "weight": float(weight)})
    return orders


def total_by_grain(orders):
    totals = {}
    for order in orders:
        totals[order["grain"]] = totals.get(order["grain"], 0) + order["weight"]
    return sorted(totals.items(), key=lambda item: -item[1])
'''


@dataclass(frozen=True)
class Task:
    name: str
    request: str
    opening: str
    temperature: float


TASKS = [
    Task("Copy", f"Repeat this code exactly.\n\n```python\n{CODE}```", "```python\n", 0),
    Task("Edit", f"Rename `orders` to `sales` in this code, and show all of it.\n\n```python\n{CODE}```", "```python\ndef load_sales", 0),
    Task("Story", "Write a long story about a miller who loses her way in the marshes.", "", 0.8),
    Task("Essay", "Explain at length why rivers change their course.", "", 0.8),
]

LLAMA_DRAFTERS = ["none", "ngram-simple", "ngram-map-k", "ngram-mod", "ngram-cache"]


def reply(server: Served, task: Task, tokens: int, seed: int) -> tuple[float, str]:
    """The rate and the text."""
    prompt = f"<|im_start|>user\n{task.request}<|im_end|>\n<|im_start|>assistant\n{task.opening}"
    body = {"prompt": prompt, "temperature": task.temperature, "top_k": 40, "top_p": 1, "min_p": 0, "seed": seed}
    server.call(COMPLETIONS, body | {"max_tokens": 1})
    start = time.perf_counter()
    answer = server.call(COMPLETIONS, body | {"max_tokens": tokens})
    return answer["usage"]["completion_tokens"] / (time.perf_counter() - start), answer["choices"][0]["text"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenmill")
    parser.add_argument("model")
    parser.add_argument("--draft", nargs="+", default=["ngram"], help="what to compare with none")
    parser.add_argument("--llama-server")
    parser.add_argument("--kernels", help="for tokenmill")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    ours = [args.tokenmill, "serve", "-m", args.model, "--device", "cpu", "--threads", args.threads]
    ours += ["--kernels", args.kernels] if args.kernels else []
    commands = {("tokenmill", draft): [*ours, "--draft", draft] for draft in ["none", *args.draft]}
    for draft in LLAMA_DRAFTERS if args.llama_server else []:
        commands["llama.cpp", draft] = [args.llama_server, "-m", args.model, "-t", args.threads, "-np", 1, "--spec-type", draft]
    rates: dict[tuple[str, str, Task], list[float]] = defaultdict(list)
    for seed in range(args.rounds):
        with ExitStack() as stack:
            servers = [(key, stack.enter_context(serving(*command))) for key, command in commands.items()]
            for task in TASKS:
                texts = set()
                for (engine, draft), server in servers[:: (-1) ** seed]:
                    rate, text = reply(server, task, args.tokens, seed)
                    rates[engine, draft, task].append(rate)
                    texts |= {text} if engine == "tokenmill" else set()
                if len(texts) > 1:
                    sys.exit(f"drafts changed the reply to {task.name}")

    def cell(engine: str, draft: str, task: Task) -> str:
        own = rates[engine, draft, task]
        gain = median(rate / plain for rate, plain in zip(own, rates[engine, "none", task]))
        return f"{median(own):.0f}" + ("" if draft == "none" else f" ({gain:.2f}×)")

    print(f"| Engine | Drafts | {' | '.join(task.name for task in TASKS)} |\n|{' --- |' * (len(TASKS) + 2)}")
    for engine, draft in commands:
        print(f"| {engine} | {draft} | {' | '.join(cell(engine, draft, task) for task in TASKS)} |")


if __name__ == "__main__":
    main()
