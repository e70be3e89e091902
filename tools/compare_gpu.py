#!/usr/bin/env python3
"""Measure tokenmill beside llama.cpp's Vulkan build on a GPU, on Llama-3.2-1B's shape in Q8_0.

    compare_gpu.py target/release/tokenmill llama.cpp/build/bin --bandwidth 1008

The folder holds llama-bench and llama-quantize, built with -DGGML_VULKAN=ON. The model is written on the first run, which
needs numpy and gguf. The exit code is 1 unless both phases are at least as fast as llama.cpp's, with or without its flash
attention, and decoding reads memory at 70% of the card's rated bandwidth.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from measuring import PHASES, add_bench_options, bench, bench_peer, best_of, run

LEAST_BANDWIDTH_SHARE = 0.7


def make_model(args: argparse.Namespace) -> None:
    folder = Path(run(args.tokenmill, "pull", "HuggingFaceTB/SmolLM2-135M-Instruct").stdout.strip())
    with tempfile.TemporaryDirectory(dir=args.model.parent) as scratch:
        floats = Path(scratch, "f16.gguf")
        quantized = Path(scratch, "q8.gguf")
        run(sys.executable, Path(__file__).with_name("make_bench_model.py"), "llama-3.2-1b", folder / "tokenizer.json", floats)
        run(args.llama / "llama-quantize", floats, quantized, "Q8_0")
        quantized.rename(args.model)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenmill", type=Path)
    parser.add_argument("llama", type=Path, metavar="FOLDER")
    parser.add_argument("--bandwidth", type=float, metavar="GB/S", help="the card's rated one; without it that target is not judged")
    parser.add_argument("--model", type=Path, default=Path(tempfile.gettempdir(), "llama-3.2-1b-Q8_0.gguf"))
    parser.add_argument("--gpu-kernels", help="the kernels that tokenmill must use")
    add_bench_options(parser)
    args = parser.parse_args()
    if not args.model.exists():
        make_model(args)

    rounds = []
    kernels = ["--gpu-kernels", args.gpu_kernels] if args.gpu_kernels else []
    for _ in range(args.rounds):
        rates, report = bench(args.model, args, "--device", "gpu", *kernels)
        if report["gpu"]["kind"] == "software":
            # llama.cpp passes over a software adapter unless it is named.
            os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")
        command = f"{args.llama / 'llama-bench'} -dev Vulkan0 -ngl 999 -fa"
        theirs = {f"llama.cpp -fa {flash}": bench_peer(f"{command} {flash}", args.model, args) for flash in (0, 1)}
        rounds.append({"tokenmill": rates} | theirs)
    best = best_of(rounds)

    print(f"{report['gpu']['name']}, with the kernels {report['gpu']['kernels']}")
    ours = best.pop("tokenmill")
    passed = True
    for phase in PHASES:
        ratio = ours[phase] / max(rate[phase] for rate in best.values())
        peers = ", ".join(f"{name} {rate[phase]:.2f}" for name, rate in best.items())
        print(f"{phase} tok/s: tokenmill {ours[phase]:.2f}, {peers}, ratio {ratio:.2f}")
        passed &= ratio >= 1
    step = report["gpu_decode_step"]
    rate = step["bytes_read"] * ours["decode"] / 1e9
    print(f"each token: {step['dispatches']} dispatches, {step['bytes_read']:,} bytes read, {step['bytes_transferred']:,} transferred")
    print(f"decoding reads {rate:.1f} GB/s" + (f", {rate / args.bandwidth:.0%} of the bandwidth" if args.bandwidth else ""))
    return int(not passed or rate < LEAST_BANDWIDTH_SHARE * (args.bandwidth or 0))


if __name__ == "__main__":
    sys.exit(main())
