#!/usr/bin/env python3
"""Write Transformers' logits at every step of the greedy replies in the fixtures, as tests/fixtures/steps.safetensors.

Needs: torch, transformers 5.27.

A tiny model has all its logits, under its name. SmolLM2 has the 20 largest of each step, and their ids.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

FIXTURES = Path(__file__).resolve().parents[1] / "tests/fixtures"
TOP = 20


def load(name: str | Path, architecture: str) -> hf.PreTrainedModel:
    return getattr(hf, architecture).from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


def steps(model: hf.PreTrainedModel, prompt: list[int], reply: list[int]) -> torch.Tensor:
    """Each step is a pass of its own, since with LongRoPE a longer pass changes the earlier positions."""
    passes = (model(input_ids=torch.tensor([prompt + reply[:count]]), use_cache=False) for count in range(len(reply)))
    return torch.stack([output.logits[0, -1] for output in passes])


def tiny_models() -> dict[str, torch.Tensor]:
    tensors = {}
    for folder in sorted((FIXTURES / "tiny").iterdir()):
        if folder.name in ("bert", "qwen3_asr", "whisper"):
            continue
        golden = json.loads((folder / "golden.json").read_text())
        model = load(folder, json.loads((folder / "config.json").read_text())["architectures"][0])
        tensors[folder.name] = steps(model, golden["prompt_ids"], golden["greedy_ids"])
        assert tensors[folder.name].argmax(-1).tolist() == golden["greedy_ids"], folder
        # GGUF does not record Mistral's window. The tokens are still those of the folder's reply.
        if folder.name == "mistral":
            model.config.sliding_window = None
            tensors["mistral_no_window"] = steps(model, golden["prompt_ids"], golden["greedy_ids"])
    return {name: logits.half() for name, logits in tensors.items()}


def smollm2() -> dict[str, torch.Tensor]:
    fixture = json.loads((FIXTURES / "smollm2-135m.json").read_text())
    model = load(fixture["model"], "LlamaForCausalLM")
    tensors = {}
    for index, case in enumerate(fixture["cases"]):
        top = steps(model, case["prompt_ids"], case["greedy_ids"]).topk(TOP)
        assert top.indices[:, 0].tolist() == case["greedy_ids"], case["prompt"]
        tensors[f"smollm2.{index}.logits"] = top.values
        tensors[f"smollm2.{index}.ids"] = top.indices.int()
    return tensors


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    with torch.inference_mode():
        save_file(tiny_models() | smollm2(), FIXTURES / "steps.safetensors", {"transformers": hf.__version__})
