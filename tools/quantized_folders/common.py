"""The float models that are packed, and what the packers share."""

import importlib.util
import json
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 64
PROMPT = [(7 * position * position + 3) % VOCABULARY for position in range(21)]
Tensors = dict[str, torch.Tensor]


def float_model(family: str, width: int, tied: bool = False) -> Any:
    """A random model in which each block of 32 weights has a magnitude of its own, so that a misplaced scale shows."""
    settings: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": width // 2,
        "max_position_embeddings": 64,
        "tie_word_embeddings": tied,
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
        "rope_theta": 10000.0,
    }
    if "moe" in family:
        # Every expert is used, so no near tie in the router can flip.
        settings |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    if family.startswith("qwen3_5"):
        settings |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
        settings |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": width // 2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings)).float().eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and parameter.shape[-1] % 32 == 0:
            magnitudes = 0.3 + 1.2 * torch.rand(*parameter.shape[:-1], parameter.shape[-1] // 32)
            parameter.data = torch.randn_like(parameter) * magnitudes.repeat_interleave(32, -1) / parameter.shape[-1] ** 0.5
        elif "norm" in name or "bias" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
        parameter.data = parameter.data.bfloat16().float()
    return model


def last_logits(model: Any) -> list[float]:
    with torch.no_grad():
        return [round(logit, 5) for logit in model(torch.tensor([PROMPT])).logits[0, -1].tolist()]


def edit_config(folder: Path, settings: dict[str, Any]) -> None:
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings) + "\n")


def logits_with(model: Any, folder: Path, tensors: Tensors) -> list[float]:
    """Transformers' logits for these float tensors, which have the names that it saves."""
    scratch = folder.with_name("dequantized")
    model.config.save_pretrained(scratch)
    save_file({name: tensor.float().contiguous() for name, tensor in tensors.items()}, scratch / "model.safetensors")
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    for file in scratch.iterdir():
        file.unlink()
    scratch.rmdir()
    return last_logits(loaded)


def pack_projections(model: Any, folder: Path, pack: Callable[[torch.Tensor], tuple[Tensors, torch.Tensor]]) -> list[float]:
    """Saves the model with each projection packed. `pack` returns a module's tensors and its dequantized weight."""
    model.save_pretrained(folder)
    floats = load_file(folder / "model.safetensors")
    stored: Tensors = {}
    for name, tensor in floats.items():
        if name.endswith("_proj.weight"):
            parts, floats[name] = pack(tensor)
            stored |= {name.removesuffix("weight") + part: values.contiguous() for part, values in parts.items()}
        else:
            stored[name] = tensor.bfloat16()
    save_file(stored, folder / "model.safetensors")
    return logits_with(model, folder, floats)


def import_alone(name: str) -> Any:
    """Imports a module without running the packages above it, which need CUDA or an older Transformers."""
    parts = name.split(".")
    spec = importlib.util.find_spec(parts[0]) if parts[0] not in sys.modules else None
    root = Path((spec.submodule_search_locations or [])[0] if spec else sys.modules[parts[0]].__path__[0])
    for depth in range(1, len(parts)):
        package = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(root.joinpath(*parts[1:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)
