#!/usr/bin/env python3
"""Measure the time from process start to the first token, and the peak memory, of tokenmill and llama.cpp.

    compare_start.py MODEL.gguf... --tokenmill target/release/tokenmill --peer DIR/llama-completion

Both programs continue the same raw prompt by one token, with the same context and no warm-up. They take turns,
and each keeps its best round, so the file is in the page cache. Run it on an idle Linux machine.
"""

import argparse
import sys
from pathlib import Path

from measuring import measure


def start(command: list[str]) -> tuple[float, float]:
    """The seconds until the first output, and the peak resident size in MiB."""
    process = measure(*command)
    if not process.stdout:
        sys.exit(f"{command[0]} printed nothing")
    return process.first_output_seconds, process.peak_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--tokenmill", required=True)
    parser.add_argument("--peer", required=True, help="llama.cpp's llama-completion")
    parser.add_argument("--words", type=int, default=8, help="the length of the prompt, in words of one token")
    parser.add_argument("--context", default="512")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    prompt = " the" * args.words
    for model in args.models:
        ours = ["run", "--device", "cpu", "--raw", "--json", "--max-tokens", "1", "--context", args.context, "--threads", args.threads]
        theirs = ["-no-cnv", "--no-warmup", "--no-display-prompt", "-n", "1", "-c", args.context, "-t", args.threads]
        commands = {
            "tokenmill": [args.tokenmill, *ours, "-m", str(model), prompt],
            "llama.cpp": [args.peer, *theirs, "-fa", "1", "-m", str(model), "-p", prompt],
        }
        rounds = [{name: start(command) for name, command in commands.items()} for _ in range(args.rounds)]
        best = {name: [min(figures) for figures in zip(*(row[name] for row in rounds), strict=True)] for name in commands}
        print(f"{model.stem}:", ", ".join(f"{name} {s:.3f} s {mib:.0f} MiB" for name, (s, mib) in best.items()), flush=True)


if __name__ == "__main__":
    main()
