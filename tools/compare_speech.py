#!/usr/bin/env python3
"""Transcribe one recording with tokenmill and its peers, and print wall times, word error rates and ratios.

    compare_speech.py AUDIO.wav TEXT.txt --tokenmill target/release/tokenmill \\
        --whisper-cpp DIR/whisper-cli ggml-base-f16.bin ggml-base-q8_0.bin \\
        --faster-whisper VENV/bin/python FLOAT32_MODEL_DIR INT8_MODEL_DIR

Every engine detects the language and decodes greedily with timestamps, without retrying at higher temperatures.
Each run is a new process, so times include loading. Engines take turns within a round and keep their best round.
The ratio is the fastest peer's time over tokenmill's at the same precision: above 1, tokenmill is faster.
Run it on an idle machine.
"""

import argparse
import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from measuring import run

FLOAT = "float"
EIGHT_BIT = "8-bit"
OURS = "tokenmill"
RUNNER = Path(__file__).with_name("speech_peers.py")
SEGMENT_TIMES = re.compile(r"^\[[\d:.]+ --> [\d:.]+\]", re.MULTILINE)


@dataclass(frozen=True)
class Engine:
    """Variants share a name, and the fastest of them stands for it."""

    name: str
    precision: str
    variant: str
    command: tuple[object, ...]


@dataclass(frozen=True, order=True)
class Result:
    seconds: float
    text: str


def words(text: str) -> list[str]:
    """Lower-cased, without punctuation; a hyphen or a dash separates words."""
    return re.sub(r"[^\w\s]", "", re.sub(r"[-\u2013\u2014]", " ", text.lower())).split()


def word_error_rate(reference: str, transcript: str) -> float:
    expected = words(reference)
    heard = words(transcript)
    distances = list(range(len(heard) + 1))
    for word in expected:
        row = [distances[0] + 1]
        for column, other in enumerate(heard):
            row.append(min(distances[column] + (word != other), distances[column + 1] + 1, row[-1] + 1))
        distances = row
    return distances[-1] / len(expected)


def transcribe(command: tuple[object, ...], threads: int) -> Result:
    start = time.perf_counter()
    done = run(*command, environment={"OMP_NUM_THREADS": str(threads)})
    seconds = time.perf_counter() - start
    if not done.stdout.strip():
        sys.exit(f"{command[0]} gave no transcript: {done.stderr[-600:]}")
    return Result(seconds, SEGMENT_TIMES.sub("", done.stdout))


def engines(args: argparse.Namespace) -> list[Engine]:
    chosen = []
    for index, precision in enumerate((FLOAT, EIGHT_BIT)):
        command: tuple[object, ...]
        if args.tokenmill:
            quant = ("--quant", "q8") if precision == EIGHT_BIT else ()
            command = (args.tokenmill, "transcribe", "-m", args.model, "--device", "cpu", "--threads", args.threads, *quant, args.audio)
            chosen.append(Engine(OURS, precision, "q8" if quant else "float", (*command, "--no-fallback")))
        if args.whisper_cpp:
            program, *models = args.whisper_cpp
            command = (program, "-m", models[index], "-t", args.threads, "-l", "auto", "-bs", 1, "-bo", 1, "-nf", "-np", "-f", args.audio)
            kind = ("f16", "q8_0")[index]
            chosen.append(Engine("whisper.cpp", precision, f"{kind}, flash attention", (*command, "-fa")))
            chosen.append(Engine("whisper.cpp", precision, f"{kind}, plain attention", (*command, "-nfa")))
        if args.faster_whisper:
            python, *models = args.faster_whisper
            kind = ("float32", "int8")[index]
            command = (python, RUNNER, "faster-whisper", models[index], args.audio, "--threads", args.threads, "--compute-type", kind)
            chosen.append(Engine("faster-whisper", precision, f"{kind}, sequential", command))
            chosen.append(Engine("faster-whisper", precision, f"{kind}, batched", (*command, "--batch-size", args.batch_size)))
    return chosen


def best_results(args: argparse.Namespace) -> dict[Engine, Result]:
    """The first round tries every variant, and later rounds only each engine's fastest."""
    best: dict[Engine, Result] = {}
    running = engines(args)
    for _ in range(args.rounds):
        for engine in running:
            result = transcribe(engine.command, args.threads)
            print(f"{engine.name} ({engine.variant}): {result.seconds:.2f} s", file=sys.stderr)
            best[engine] = min(result, best.get(engine, result))
        slowest_first = sorted(best, key=best.__getitem__, reverse=True)
        fastest = {(engine.name, engine.precision): engine for engine in slowest_first}
        running = [engine for engine in best if engine in fastest.values()]
    return {engine: best[engine] for engine in running}


def report(results: dict[Engine, Result], reference: str) -> None:
    print("| Engine | Settings | Seconds | Word error rate | Ratio |\n|---|---|---|---|---|")
    for engine, result in results.items():
        peers = [theirs.seconds for peer, theirs in results.items() if peer.name != OURS and peer.precision == engine.precision]
        ratio = f"{min(peers) / result.seconds:.2f}" if peers and engine.name == OURS else ""
        print(f"| {engine.name} | {engine.variant} | {result.seconds:.2f} | {word_error_rate(reference, result.text):.2%} | {ratio} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("audio", type=Path, help="16 kHz mono WAV with 16 bits")
    parser.add_argument("text", type=Path, help="what is said in it")
    parser.add_argument("--tokenmill", help="the program; without it only the peers are measured")
    parser.add_argument("--model", default="openai/whisper-base", help="for tokenmill and Transformers")
    parser.add_argument("--whisper-cpp", nargs=3, metavar=("PROGRAM", "F16_MODEL", "Q8_0_MODEL"))
    parser.add_argument("--faster-whisper", nargs=3, metavar=("PYTHON", "FLOAT32_MODEL", "INT8_MODEL"))
    parser.add_argument("--transformers", metavar="PYTHON", help="also score Transformers' long-form transcript, once and untimed")
    parser.add_argument("--save-transformers", type=Path, metavar="FILE", help="write that transcript here instead of printing it")
    parser.add_argument("--batch-size", type=int, default=8, help="of faster-whisper's batched pipeline")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    reference = args.text.read_text(encoding="utf-8")
    if not words(reference):
        parser.error(f"{args.text} has no words")
    if args.rounds < 1 or not (engines(args) or args.transformers):
        parser.error("name at least one engine, and run at least one round")
    if results := best_results(args):
        report(results, reference)
    if args.transformers:
        text = transcribe((args.transformers, RUNNER, "transformers", args.model, args.audio, "--threads", args.threads), args.threads).text
        print(f"\nTransformers with {args.model}: word error rate {word_error_rate(reference, text):.2%}")
        if args.save_transformers:
            args.save_transformers.write_text(text, encoding="utf-8")
        else:
            print(text, end="")


if __name__ == "__main__":
    main()
