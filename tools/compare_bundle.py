#!/usr/bin/env python3
"""Time one reply, load included, from an ANEMLL bundle and from the same model in another format.

The runs alternate, and the best of five counts. Peak memory is the largest resident size of any run.
"""

import argparse
from pathlib import Path

from measuring import measure

PROMPT = "Write a long story about a lighthouse keeper."
PLAIN = ["--device", "cpu", "--draft", "none", "--temperature", "0", "--ignore-eos"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenmill")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("other_model", type=Path)
    parser.add_argument("new_tokens", type=int, nargs="?", default=200)
    args = parser.parse_args()

    models = (args.bundle, args.other_model)
    seconds = []
    reply = [args.tokenmill, "run", *PLAIN, "--max-tokens", args.new_tokens, PROMPT]
    rounds = [[measure(*reply, "-m", model) for model in models] for _ in range(5)]
    for model, runs in zip(models, zip(*rounds, strict=True), strict=True):
        seconds.append(min(run.seconds for run in runs))
        size = sum(path.stat().st_size for path in [model, *model.rglob("*")] if path.is_file()) / (1 << 20)
        print(f"{model}: {seconds[-1]:.2f} s, a peak of {max(run.peak_mib for run in runs):.0f} MiB, {size:.0f} MiB on disk")
    print(f"the bundle takes {seconds[0] / seconds[1]:.2f} times as long")


if __name__ == "__main__":
    main()
