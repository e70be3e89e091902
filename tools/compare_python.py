#!/usr/bin/env python3
"""Time the Python module beside the Rust library, in turns. Run it with a Python that has the wheel.

The library's time is the one that `tokenmill run --json` reports for its engine. Python's is that of the whole loop over the tokens.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import tokenmill
from measuring import run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    model = tokenmill.Model(args.model, quant="q8", draft="none")
    options = ["--quant", "q8", "--draft", "none", "--temperature", "0", "--ignore-eos", "--max-tokens", args.tokens, "--json"]
    ratios, shares = [], []
    for number in range(args.rounds):
        prompt = f"{number}: tell a long story."
        timings = json.loads(run(args.program, "run", "-m", args.model, *options, prompt).stdout)["timings"]
        started, cpu_started = time.perf_counter(), time.thread_time()
        for _ in model.stream(prompt, max_tokens=args.tokens, temperature=0, ignore_eos=True, cache_salt=prompt):
            pass
        seconds = time.perf_counter() - started
        shares.append((time.thread_time() - cpu_started) / seconds)
        ratios.append(seconds / (timings["prefill_seconds"] + timings["decode_seconds"]))
    print(f"Python takes {statistics.median(ratios):.3f} times as long by the median, and {min(ratios):.2f} to {max(ratios):.2f} by round.")
    print(f"Its own thread computes for {statistics.median(shares):.2%} of that time.")


if __name__ == "__main__":
    main()
