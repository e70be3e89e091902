"""Makes LoRA adapters with PEFT, with random weights that change the logits clearly."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf


def load(folder: Path) -> hf.PreTrainedModel:
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(hf, architecture).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").float().eval()


def adapt(base: Path, folder: Path, seed: int, strength: float = 0.1, **config: Any) -> peft.PeftModel:
    """Saves an adapter for the model in `base` to `folder`, and returns the adapted model. `config` is that of `LoraConfig`."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(load(base), peft.LoraConfig(**config)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".lora_B." in name:
                parameter.normal_(std=strength)
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    return model


def last_logits(model: torch.nn.Module, prompt: list[int]) -> torch.Tensor:
    with torch.no_grad():
        return model(input_ids=torch.tensor([prompt]), use_cache=False).logits[0, -1]


def convert(llama_cpp: Path, base: Path, adapter: Path, file: Path) -> subprocess.CompletedProcess[str]:
    """Runs llama.cpp's converter of adapters, which fails for some families."""
    command = [sys.executable, llama_cpp / "convert_lora_to_gguf.py", "--base", base, "--outtype", "f16", "--outfile", file, adapter]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
