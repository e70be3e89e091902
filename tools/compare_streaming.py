#!/usr/bin/env python3
"""Measure a model under a memory budget: its peak, its speed beside the resident one, and beside plain reading.

    compare_streaming.py target/release/tokenmill model.gguf --memory 300M

Streamed decoding is counted in bytes of weights a second. The plain rate is that of one thread that reads as many bytes
of the file, a MiB at a time. To time the disk and not the system's cache, run this in a container whose memory is little
more than the budget, with --no-resident. Linux only.
"""

import argparse
import json
import sys
import time
from typing import Any

from measuring import measure

TOKENS = 8


def run(*command: object) -> tuple[dict[str, Any], float]:
    """The JSON that it prints, and its peak memory in MiB."""
    process = measure(*command, "--json")
    return json.loads(process.stdout), process.peak_mib


def reading_rate(path: str, count: int) -> float:
    """Over as many passes as a timed run of decoding makes."""
    buffer = bytearray(1 << 20)
    done = 0
    start = time.perf_counter()
    with open(path, "rb", buffering=0) as file:
        for _ in range(TOKENS):
            file.seek(0)
            done += sum(file.readinto(buffer) or 0 for _ in range(count // len(buffer)))
    return done / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenmill")
    parser.add_argument("model", help="one file")
    parser.add_argument("--memory", default="300M")
    parser.add_argument("--no-resident", action="store_true", help="never load all of the model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    model = ("-m", args.model, "--device", "cpu", "--threads", args.threads)
    budget = ("--memory", args.memory)
    ids = ",".join(str(100 + 7 * index) for index in range(230))
    reply = (args.tokenmill, "run", *model, "--context", 256, "--prompt-ids", ids, "--max-tokens", 12, "--temperature", 0)
    streamed, peak = run(*reply, *budget)
    print(f"Peak memory with a context of 256: {peak:.0f} MiB")
    if not args.no_resident and run(*reply)[0]["output_ids"] != streamed["output_ids"]:
        sys.exit("streaming changed the reply")

    decode = reading = prefill = resident = 0.0
    for _ in range(args.rounds):
        report, _ = run(args.tokenmill, "bench", *model, *budget, "--prompt-tokens", 0, "--new-tokens", TOKENS)
        decode = max(decode, report["decode_tokens_per_second"])
        count = report["streamed_bytes"]
        reading = max(reading, reading_rate(args.model, count))
        prompt = (args.tokenmill, "bench", *model, "--prompt-tokens", 512, "--new-tokens", 0)
        prefill = max(prefill, run(*prompt, *budget)[0]["prefill_tokens_per_second"])
        resident = resident if args.no_resident else max(resident, run(*prompt)[0]["prefill_tokens_per_second"])
    print(f"Decode: {decode:.1f} tokens/s of {count / 1e9:.2f} GB, which is {decode * count / reading:.0%} of {reading / 1e9:.1f} GB/s")
    print(f"Prefill of 512: {prefill:.0f} tokens/s" + (f", which is {prefill / resident:.0%} of {resident:.0f}" if resident else ""))


if __name__ == "__main__":
    main()
