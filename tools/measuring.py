"""What the benchmarks share: running a program, what that costs, both engines' own benchmarks, and requests to time."""

import argparse
import json
import os
import random
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PHASES = ("prefill", "decode")
# Tokens a second in each phase.
Rates = dict[str, float]

CLIENTS = 8
COMPLETIONS = "/v1/completions"


def run(*words: object, environment: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run a command, with these variables added to ours. If it fails, so does this program."""
    command = [str(word) for word in words]
    variables = os.environ | (environment or {})
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=variables, check=False)
    if done.returncode:
        sys.exit(f"{shlex.join(command)[:600]} failed: {done.stderr[-600:]}")
    return done


@dataclass(frozen=True)
class Measured:
    """One whole process, from its start."""

    stdout: bytes
    first_output_seconds: float
    seconds: float
    cpu_seconds: float
    peak_mib: float


def status_kib(pid: int, name: str) -> int:
    """A size that Linux shows for a running process, such as VmRSS."""
    return int(re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def follow_peak(pid: int) -> int:
    """The last peak in KiB that Linux shows for a process before it ends. Elsewhere it is 0."""
    peak = 0
    with suppress(OSError, IndexError):
        while True:
            peak = status_kib(pid, "VmHWM")
            time.sleep(0.05)
    return peak


def measure(*words: object) -> Measured:
    """As `run`, with what the process took. It needs a Unix."""
    command = [str(word) for word in words]
    with tempfile.TemporaryFile() as log, ThreadPoolExecutor(1) as pool:
        started = time.perf_counter()
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log) as child:
            assert child.stdout
            followed = pool.submit(follow_peak, child.pid)
            first = child.stdout.read(1)
            first_output_seconds = time.perf_counter() - started
            stdout = first + child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(f"{shlex.join(command)[:600]} failed: {log.read()[-600:].decode(errors='replace')}")
    # A child starts with its parent's peak, which hides a smaller one. macOS counts bytes, and Linux KiB.
    is_hidden = sys.platform == "linux" and usage.ru_maxrss <= status_kib(os.getpid(), "VmHWM")
    peak = followed.result() if is_hidden else usage.ru_maxrss
    peak_mib = peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return Measured(stdout, first_output_seconds, seconds, usage.ru_utime + usage.ru_stime, peak_mib)


def add_bench_options(parser: argparse.ArgumentParser) -> None:
    """Those that `bench` and `bench_peer` read, and the number of rounds."""
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--depth", type=int, default=0, help="start both phases after this many tokens")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)


def bench(model: Path, args: argparse.Namespace, *options: object) -> tuple[Rates, Any]:
    """The rates of `tokenmill bench`, and its whole report."""
    sizes = ["--prompt-tokens", args.prompt_tokens, "--new-tokens", args.new_tokens, "--depth", args.depth]
    report = json.loads(run(args.tokenmill, "bench", "-m", model, *sizes, *options, "--json").stdout)
    return {phase: report[f"{phase}_tokens_per_second"] for phase in PHASES}, report


def bench_peer(command: str, model: Path, args: argparse.Namespace) -> Rates:
    """The rates of a llama-bench, or of ik_llama.cpp's llama-sweep-bench."""
    words = [*shlex.split(command), "-m", model, "-n", args.new_tokens, "-t", args.threads]
    if str(words[0]).endswith("sweep-bench"):
        words += ["-c", args.depth + args.prompt_tokens, "-ub", args.prompt_tokens, "--output-format", "jsonl"]
        rows = [json.loads(line) for line in run(*words).stderr.splitlines() if '"n_kv"' in line]
        if not rows or rows[-1]["n_kv"] != args.depth:
            sys.exit(f"{command} did not measure that depth; make it a multiple of --prompt-tokens")
        return {"prefill": rows[-1]["speed_pp"], "decode": rows[-1]["speed_tg"]}
    words += ["-p", args.prompt_tokens, "-r", 2, "-o", "json", *(["-d", args.depth] if args.depth else [])]
    text = run(*words).stdout
    rows = json.loads(text[text.index("[") :])
    return {"prefill" if row["n_prompt"] else "decode": max(row["samples_ts"]) for row in rows}


def best_of(rounds: list[dict[str, Rates]]) -> dict[str, Rates]:
    """Each engine's best rate in each phase."""
    return {name: {phase: max(rates[name][phase] for rates in rounds) for phase in PHASES} for name in rounds[0]}


def completion(seed: int, ids: range, prompt_tokens: int, new_tokens: int) -> dict[str, Any]:
    """A body for COMPLETIONS. Its prompt is random, so nothing timed comes from a cache by accident."""
    prompt = random.Random(seed).choices(ids, k=prompt_tokens)
    return {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
