#!/usr/bin/env python3
"""Check tokenmill against llama.cpp on files that llama.cpp writes.

The model is converted to GGUF, quantized to each type and split, and both programs measure the perplexity of
each file on the same text. Then llama.cpp measures the files of `tokenmill quantize`.
Needs numpy and gguf; TOOLS holds llama-quantize, llama-gguf-split and llama-perplexity.
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import numpy.typing as npt
from make_bench_model import add_tokenizer
from measuring import run

TINY = Path(__file__).parent.parent / "tests" / "fixtures" / "tiny"


def bf16_tensors(path: Path) -> Iterator[tuple[str, npt.NDArray[np.float32]]]:
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, info in json.loads(data[8:start]).items():
        if name != "__metadata__":
            begin, end = info["data_offsets"]
            halves = np.frombuffer(data[start + begin : start + end], np.uint16)
            yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(info["shape"])


def convert(folder: Path, output: Path) -> None:
    """Write a SmolLM2 folder as an F16 GGUF. llama.cpp's own converter would need PyTorch."""
    config = json.loads((folder / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, folder / "tokenizer.json", config["vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in bf16_tensors(folder / "model.safetensors"):
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        new_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(str(new_name), tensor.astype(np.float16) if tensor.ndim > 1 else tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def perplexity(args: argparse.Namespace, model: Path, text: Path, context: int, device: str) -> float:
    report = run(args.tokenmill, "perplexity", text, "-m", model, "--context", context, "--device", device, "--json")
    return float(json.loads(report.stdout)["perplexity"])


def their_perplexity(args: argparse.Namespace, model: Path, text: Path, context: int) -> float:
    report = run(args.tools / "llama-perplexity", "-m", model, "-f", text, "-c", context, "-b", context)
    return float(re.findall(r"PPL = ([\d.]+)", report.stdout + report.stderr)[-1])


def compare(what: str, ours: float, theirs: float, tolerance: float) -> bool:
    passed = abs(ours / theirs - 1) <= tolerance
    print(f"{'PASS' if passed else 'FAIL'} {what}: tokenmill {ours:.4f}, llama.cpp {theirs:.4f}", flush=True)
    return passed


def check_saved_families(args: argparse.Namespace, saved: Path) -> list[bool]:
    """llama.cpp must score each tiny model that we saved as it scores its own conversion and quantization of that model."""
    text = saved.with_name("families.txt")
    text.write_text(" ".join(args.text.read_text().split()[100:330]))
    their_file = saved.with_name("theirs.gguf")
    converted = {path.parent.name: path for root in [TINY, *args.tiny] for path in root.glob("*/model.gguf") if path.parent.name != "bert"}
    results = []
    for name, path in sorted(converted.items()):
        run(args.tokenmill, "quantize", path.parent, saved, "q8", "--force")
        # We never quantize these projections of Qwen3.5. By its name, llama.cpp would expect Phi-3's own vocabulary.
        options = ["--tensor-type", "ssm_alpha|ssm_beta=f16", "--override-kv", "general.name=str:tiny"]
        run(args.tools / "llama-quantize", *options, path, their_file, "Q8_0")
        ours, theirs = (their_perplexity(args, model, text, 64) for model in (saved, their_file))
        results.append(compare(f"saved {name}", ours, theirs, 0.01))
    return results


def check_gpu(args: argparse.Namespace, model: Path) -> bool:
    """It must answer a question, and score a short text as the CPU does."""
    question = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    answer = run(args.tokenmill, "run", "--raw", question, "-m", model, "--device", "gpu", "--temperature", 0, "--max-tokens", 12).stdout
    text = model.with_name("short.txt")
    text.write_text(" ".join(args.text.read_text().split()[100:330]))
    gpu, cpu = (perplexity(args, model, text, 128, device) for device in ("gpu", "cpu"))
    passed = "Paris" in answer and abs(gpu / cpu - 1) <= 0.03
    print(f"{'PASS' if passed else 'FAIL'} GPU: {answer.strip()!r}; perplexity {gpu:.4f}, on the CPU {cpu:.4f}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenmill", type=Path)
    parser.add_argument("tools", type=Path, metavar="TOOLS")
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any size of SmolLM2")
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_0", "Q4_K_M"])
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tiny", type=Path, action="append", default=[], help="a folder of more tiny models with their GGUF files")
    parser.add_argument("--gpu", action="store_true", help="also run the last type on a GPU")
    args = parser.parse_args()

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "f16.gguf")
        quantized = Path(scratch, "quantized.gguf")
        saved = Path(scratch, "saved.gguf")
        folder = run(args.tokenmill, "pull", args.model).stdout.strip()
        convert(Path(folder), source)
        for kind in args.types:
            run(args.tools / "llama-quantize", source, quantized, kind)
            run(args.tools / "llama-gguf-split", "--split-max-tensors", 100, quantized, Path(scratch, kind))
            part = next(Path(scratch).glob(f"{kind}-00002-of-*.gguf"))
            ours = perplexity(args, part, args.text, args.context, "cpu")
            theirs = their_perplexity(args, quantized, args.text, args.context)
            results.append(compare(kind, ours, theirs, 0.01))
            if kind in {"Q4_K_M", "Q5_K_M", "Q6_K"}:
                run(args.tokenmill, "quantize", folder, saved, kind, "--force")
                results.append(compare(f"saved {kind}", their_perplexity(args, saved, args.text, args.context), theirs, 0.02))
        results += check_saved_families(args, saved)
        if args.gpu:
            results.append(check_gpu(args, quantized))
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
