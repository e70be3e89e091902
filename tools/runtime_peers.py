#!/usr/bin/env python3
"""Time OpenVINO GenAI or ONNX Runtime GenAI with llama-bench's options, and print the rates in its JSON.

    compare_speed.py MODEL.gguf --peer 'openvino=tools/runtime_peers.py openvino' \\
        --peer 'onnx=tools/runtime_peers.py onnx --folder FOLDER'

OpenVINO reads the GGUF file. ONNX Runtime reads FOLDER, which `python -m onnxruntime_genai.models.builder` makes
from the same model. A library is imported only when it is chosen.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Timing:
    prefill_seconds: float
    decode_seconds: float


# Takes a prompt and the number of tokens to generate. The first of those comes from the prefill.
Generate = Callable[[NDArray[np.int64], int], Timing]


def load_openvino(args: argparse.Namespace) -> Generate:
    import openvino
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(args.model, "CPU", INFERENCE_NUM_THREADS=args.threads)

    def generate(prompt: NDArray[np.int64], count: int) -> Timing:
        started = time.perf_counter()
        result = pipeline.generate(openvino.Tensor(prompt[None]), max_new_tokens=count, ignore_eos=True, do_sample=False)
        seconds = time.perf_counter() - started
        prefill_seconds = result.perf_metrics.get_ttft().mean / 1000
        return Timing(prefill_seconds, seconds - prefill_seconds)

    return generate


def load_onnx(args: argparse.Namespace) -> Generate:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai

    config = onnxruntime_genai.Config(args.folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": args.threads}}}}))
    model = onnxruntime_genai.Model(config)

    def generate(prompt: NDArray[np.int64], count: int) -> Timing:
        length = len(prompt) + count
        settings = onnxruntime_genai.GeneratorParams(model)
        settings.set_search_options(min_length=length, max_length=length, do_sample=False)
        generator = onnxruntime_genai.Generator(model, settings)
        started = time.perf_counter()
        generator.append_tokens(prompt.astype(np.int32))
        generator.generate_next_token()
        prefilled = time.perf_counter()
        for _ in range(count - 1):
            generator.generate_next_token()
        return Timing(prefilled - started, time.perf_counter() - prefilled)

    return generate


def main() -> None:
    loaders = {"openvino": load_openvino, "onnx": load_onnx}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runtime", choices=loaders)
    parser.add_argument("--folder", help="the ONNX model")
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-p", "--prompt-tokens", type=int, default=512)
    parser.add_argument("-n", "--new-tokens", type=int, default=64)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repetitions", type=int, default=2)
    parser.add_argument("-o", "--output", choices=["json"], default="json")
    args = parser.parse_args()
    if args.runtime == "onnx" and not args.folder:
        parser.error("onnx needs --folder")

    generate = loaders[args.runtime](args)
    random = np.random.default_rng(0)

    def timed_runs(prompt_tokens: int, count: int) -> list[Timing]:
        """The first run is a warm-up. Each has a new prompt, so that no prefix cache can answer."""
        return [generate(random.integers(100, 30000, prompt_tokens), count) for _ in range(args.repetitions + 1)][1:]

    prefill = [args.prompt_tokens / run.prefill_seconds for run in timed_runs(args.prompt_tokens, 1)]
    decode = [args.new_tokens / run.decode_seconds for run in timed_runs(2, args.new_tokens + 1)]
    print(json.dumps([{"n_prompt": args.prompt_tokens, "samples_ts": prefill}, {"n_prompt": 0, "samples_ts": decode}]))


if __name__ == "__main__":
    main()
