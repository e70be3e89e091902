#!/usr/bin/env python3
"""Time replies with and without speculative decoding, and print tokens a second with each gain.

    compare_drafts.py target/release/tokenmill smollm2-1.7b-q4_k_m.gguf --draft auto ngram --temperature 0.7

Each server gets every prompt of draft_prompts.py once, with the kinds in rotation, and the servers take turns on each. Only
decoding is timed. A reply that loops is left out, since it would flatter any drafter. Run it on an idle machine.
"""

import argparse
import json
import shlex
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass

import draft_prompts
from prometheus_client.parser import text_string_to_metric_families
from served import Served, serving

# A reply loops if it has the same run of this many characters three times.
LOOP_LENGTH = 80


@dataclass
class Decoding:
    tokens: float = 0
    seconds: float = 0
    drafted: float = 0
    accepted: float = 0

    def add(self, other: "Decoding", sign: int = 1) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + sign * value)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def decoded_so_far(server: Served) -> Decoding:
    """From Tokenmill's metrics. The first token of a reply comes with its prefill, and is not counted."""
    with closing(server.send("/metrics")) as link:
        families = text_string_to_metric_families(link.getresponse().read().decode())
    values = defaultdict(float, {sample.name.removeprefix("vllm:"): sample.value for family in families for sample in family.samples})
    return Decoding(
        tokens=values["generation_tokens_total"] - values["time_to_first_token_seconds_count"],
        seconds=values["e2e_request_latency_seconds_sum"] - values["time_to_first_token_seconds_sum"],
        drafted=values["spec_decode_num_draft_tokens_total"],
        accepted=values["spec_decode_num_accepted_tokens_total"],
    )


def reply(server: Served, request: draft_prompts.Request) -> tuple[str, Decoding]:
    before = decoded_so_far(server)
    message = server.call("/v1/chat/completions", request)["choices"][0]["message"]
    decoding = decoded_so_far(server)
    decoding.add(before, -1)
    calls = [json.dumps(call["function"]) for call in message.get("tool_calls", [])]
    return "".join([message["content"] or "", *calls]), decoding


def loops(text: str) -> bool:
    runs = Counter(text[start : start + LOOP_LENGTH] for start in range(len(text) - LOOP_LENGTH))
    return max(runs.values(), default=0) >= 3


def cell(own: Decoding, plain: Decoding) -> str:
    """The rate, the gain, and the tokens and rows of an average step."""
    steps = own.tokens - own.accepted
    details = f" ({own.rate / plain.rate:.2f}×, {own.tokens / steps:.2f} of {1 + own.drafted / steps:.1f})"
    return f"{own.rate:.1f}" + ("" if own is plain else details)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenmill")
    parser.add_argument("model")
    parser.add_argument("--draft", nargs="*", default=["auto"], help="what to compare with none")
    parser.add_argument("--other", action="append", default=[], metavar="NAME=COMMAND", help="another build to run with its default drafts")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--tokens", type=int, default=200, help="the most in a reply")
    parser.add_argument("--prompts", type=int, help="use only so many of each kind")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cold", action="store_true", help="give each request its own cache_salt, so that none learns from another")
    args = parser.parse_args()

    serve = ["serve", "-m", args.model, "--device", "cpu", "--threads", args.threads]
    serve += [] if args.kernels == "auto" else ["--kernels", args.kernels]
    commands = {draft: [args.tokenmill, *serve, "--draft", draft] for draft in ["none", *args.draft]}
    commands |= {name: [*shlex.split(command), *serve] for name, command in (other.split("=", 1) for other in args.other)}
    kinds = draft_prompts.requests()
    rounds = list(zip(*kinds.values()))[: args.prompts]
    totals: dict[tuple[str, str], Decoding] = defaultdict(Decoding)
    counts: Counter[str] = Counter()
    with ExitStack() as stack:
        servers = [(name, stack.enter_context(serving(*command))) for name, command in commands.items()]
        for seed, requests in enumerate(rounds):
            for kind, request in zip(kinds, requests):
                settings = {"temperature": args.temperature, "seed": seed, "max_tokens": args.tokens}
                settings |= {"cache_salt": f"{kind} {seed}"} if args.cold else {}
                replies = {name: reply(server, request | settings) for name, server in servers[:: (-1) ** seed]}
                texts = {text for text, _ in replies.values()}
                if len(texts) > 1:
                    sys.exit(f"drafts changed the reply to {request}")
                if not loops(texts.pop()):
                    counts[kind] += 1
                    for name, (_, decoding) in replies.items():
                        totals[name, kind].add(decoding)

    print(f"| Drafts | {' | '.join(f'{kind}, {count} replies' for kind, count in counts.items())} |\n|{' --- |' * (len(counts) + 1)}")
    for name in commands:
        print(f"| {name} | {' | '.join(cell(totals[name, kind], totals['none', kind]) for kind in counts)} |")


if __name__ == "__main__":
    main()
