#!/usr/bin/env python3
"""Time two builds of tokenmill in turns on a fixed set of shapes, and fail if the new one is slower.

    compare_builds.py OLD_PROGRAM target/release/tokenmill

Run it on an idle machine before a change to a kernel lands. The models are a few layers of published shapes, with
random weights. A case that looks slower gets more rounds before it counts. Needs numpy and gguf.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from make_bench_model import SHAPES, write_model
from measuring import PHASES, Rates, best_of, run

# SmolLM2's. A published vocabulary would outweigh so few layers.
VOCABULARY = 49152


@dataclass(frozen=True)
class Case:
    shape: str
    layers: int
    file_type: str
    options: str = ""

    def __str__(self) -> str:
        return f"{self.shape} {self.file_type} {self.options}".strip()


CASES = [
    Case("qwen3-4b", 3, "Q4_K_M"),
    Case("llama-3.2-1b", 4, "Q8_0"),
    Case("qwen3-0.6b", 12, "Q4_0"),
    Case("qwen3-0.6b", 6, "BF16"),
    Case("qwen3-0.6b", 6, "F16"),
    Case("qwen3-30b-a3b", 2, "Q4_K_M"),
    Case("qwen3.5-0.8b", 8, "Q8_0"),
    Case("qwen3-0.6b", 4, "Q4_K_M", "--depth 4096"),
    Case("llama-3.2-1b", 4, "Q4_K_M", "--parallel 8 --prompt-tokens 32"),
]


def one_round(case: Case, model: Path, args: argparse.Namespace) -> dict[str, Rates]:
    options = ["--device", "cpu", "--threads", args.threads, "--new-tokens", 32, *case.options.split()]
    if "--prompt-tokens" not in options:
        options += ["--prompt-tokens", 256]
    if args.kernels:
        options += ["--kernels", args.kernels]
    rates = {}
    for build in ("old", "new"):
        report = json.loads(run(getattr(args, build), "bench", "-m", model, *options, "--json").stdout)
        rates[build] = {phase: report[f"{phase}_tokens_per_second"] for phase in PHASES}
    return rates


def compare(case: Case, model: Path, args: argparse.Namespace) -> bool:
    """Prints the rates of a case, and returns whether the new build keeps up."""
    rounds = []
    while True:
        rounds.append(one_round(case, model, args))
        best = best_of(rounds)
        ratios = {phase: best["new"][phase] / best["old"][phase] for phase in PHASES}
        keeps_up = bool(min(ratios.values()) >= 1 - args.tolerance)
        if len(rounds) >= (args.rounds if keeps_up else 3 * args.rounds):
            break
    cells = [f"{phase} {best['old'][phase]:6.1f} -> {best['new'][phase]:6.1f} ({ratios[phase]:.2f})" for phase in PHASES]
    print(f"{'ok    ' if keeps_up else 'SLOWER'} {case!s:52} {'  '.join(cells)}", flush=True)
    return keeps_up


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names hold this")
    parser.add_argument("--kernels", help="the kernels that both builds must use")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--tolerance", type=float, default=0.05, help="the share by which a rate may fall, for noise")
    args = parser.parse_args()
    cases = [case for case in CASES if args.only in str(case)]
    if not cases:
        sys.exit(f"no case has {args.only!r} in its name; they are: {', '.join(map(str, CASES))}")

    tokenizer = Path(run(args.new, "pull", "HuggingFaceTB/SmolLM2-135M-Instruct").stdout.strip(), "tokenizer.json")
    slower = 0
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            model = Path(scratch, "model.gguf")
            write_model(replace(SHAPES[case.shape], layers=case.layers, vocabulary=VOCABULARY), case.file_type, tokenizer, model)
            slower += not compare(case, model, args)
    return 1 if slower else 0


if __name__ == "__main__":
    sys.exit(main())
