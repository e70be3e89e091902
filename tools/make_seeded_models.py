#!/usr/bin/env python3
"""Write tests/fixtures/seeded: the recipes of tiny models whose weights come from a seed, with Transformers' logits.

Needs: torch, transformers 5.27, accelerate, safetensors, numpy.

The tensors have the names and shapes with which Transformers saves each family. The seed is the first that leaves
no router and no indexer near a tie, so that rounding cannot change their choices.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file
from seeded_models.families import FAMILIES, Json
from seeded_models.recipe import RECIPES, TOKENS, write_folder

# The logits that are kept for each position.
KEPT_LOGITS = 6
ZERO_CENTERED_NORMS = ("gemma2", "gemma3_text", "qwen3_next", "qwen4_text")


def value_range(name: str, shape: list[int], model_type: str) -> tuple[float, float]:
    """Limits that make each term matter, and keep activations near unit size."""
    mean, deviation = 0.0, 0.2
    if "embed" in name.split(".")[-2] and len(shape) == 2:
        deviation = 0.3
    elif name.endswith("lm_head.weight"):
        deviation = 0.25
    elif name.endswith("sinks"):
        deviation = 2.0
    elif name.endswith("A_log"):
        mean, deviation = -2.0, 0.7  # Slow decay, so that the recurrent state matters.
    elif name.endswith("bias"):
        pass
    elif len(shape) > 1:
        is_transposed = model_type == "gpt_oss" and len(shape) == 3
        deviation = shape[1 if is_transposed else -1] ** -0.5
        if any(part in name for part in ("q_proj", "q_b_proj", "self.query", "attn.q.", "Wqkv", "relative_attention_bias", "block_inject", "input_mix")):
            deviation *= 2  # Sharper attention and gates.
        if is_transposed:
            deviation *= 4 if "gate_up" in name else 0.1  # Some gates must reach their clamp.
    elif name.endswith("kv_a_layernorm.weight"):
        mean, deviation = 0.5, 0.1
    else:
        mean = 0.0 if model_type in ZERO_CENTERED_NORMS and not name.endswith("linear_attn.norm.weight") else 1.0
    return round(mean - deviation * 3**0.5, 3), round(mean + deviation * 3**0.5, 3)


def list_tensors(class_name: str, config: Json, folder: Path) -> Json:
    """Each tensor's shape and limits."""
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if key != "quantization_config"}))
    getattr(hf, class_name)(hf.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    tensors: Json = {}
    for name, tensor in sorted(load_file(folder / "model.safetensors").items()):
        shape = list(tensor.shape)
        if "quantization_config" in config and name.endswith("_proj"):
            experts, inputs, outputs = shape
            exponent = 124 if "gate_up" in name else 119
            tensors[f"{name}_blocks"] = [[experts, outputs, inputs // 32, 16], 0, 255]
            tensors[f"{name}_scales"] = [[experts, outputs, inputs // 32], exponent - 1, exponent + 1]
        else:
            tensors[name] = [shape, *value_range(name, shape, config["model_type"])]
    return tensors


def load(class_name: str, folder: Path) -> hf.PreTrainedModel:
    model, info = getattr(hf, class_name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True)
    assert not any(info.values()), info
    return model.float()


def has_near_tie(model: hf.PreTrainedModel) -> bool:
    """Whether the logits jump when the embeddings move a little. Without a jump, opposite moves cancel."""
    embeds = model.get_input_embeddings()(torch.tensor([TOKENS]))
    logits = model(inputs_embeds=embeds, use_cache=False).logits
    for _ in range(3):
        move = 5e-4 * embeds.std() * torch.randn(embeds.shape)
        both = sum(model(inputs_embeds=embeds + sign * move, use_cache=False).logits for sign in (1, -1))
        if (both - 2 * logits).abs().max() > 2e-3:
            return True
    return False


def make(name: str, folder: Path) -> None:
    class_name, config = FAMILIES[name]
    config = {"architectures": [class_name], **config, "bos_token_id": None, "eos_token_id": 501, "torch_dtype": "bfloat16"}
    # The config is kept as text, since Python's Infinity is not JSON.
    recipe: Json = {"config": json.dumps(config), "tensors": list_tensors(class_name, config, folder)}
    for seed in range(300):
        torch.manual_seed(seed)
        recipe["seed"] = seed
        write_folder(recipe, folder)
        model = load(class_name, folder)
        if not has_near_tie(model):
            break
    else:
        raise SystemExit(f"{name}: every seed has a near tie")
    logits = model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0, :, :KEPT_LOGITS]
    recipe["logits"] = [[round(logit, 4) for logit in row] for row in logits.tolist()]
    (RECIPES / f"{name}.json").write_text(json.dumps(recipe, separators=(",", ":")) + "\n")
    print(f"{name}: seed {seed}, logits of {logits.std():.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--family", choices=FAMILIES, action="append", help="may be repeated; default: all")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    RECIPES.mkdir(exist_ok=True)
    for name in args.family or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            make(name, Path(folder))


if __name__ == "__main__":
    main()
