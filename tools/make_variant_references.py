#!/usr/bin/env python3
"""Write Transformers' logits for the tiny models with other settings and long prompts, and for APR files.

Needs: torch, transformers 5.27, numpy, gguf.

The APR files are decoded here, with NumPy and the gguf package, and their weights put in the model that they came from.
"""

import argparse
import json
import shutil
import struct
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt
import torch
import transformers as hf

Json = dict[str, Any]
YARN: Json = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

# (model, changes to its config, prompt length)
VARIANTS: list[tuple[str, Json, int]] = [
    ("qwen3", {"rope_scaling": YARN}, 300),
    ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.4, "beta_fast": 8, "beta_slow": 2, "truncate": False}}, 300),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}, 300),
    ("phi3", {}, 48),
    ("phi3", {}, 49),
    ("smollm3", {"no_rope_layers": [0, 1, 0, 1]}, 90),
    ("mistral", {"sliding_window": 200}, 500),
    ("mistral", {"sliding_window": None}, 90),
    ("qwen3_moe", {"norm_topk_prob": False}, 30),
    ("qwen3_5", {}, 400),
    ("gemma3", {"query_pre_attn_scalar": 56, "sliding_window_pattern": 2, "final_logit_softcapping": 5.0}, 330),
    ("gemma4", {}, 330),
    ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.0}}, 300),
]


def load(folder: Path, changes: Json) -> hf.PreTrainedModel:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(folder / "model.safetensors", scratch)
        config = json.loads((folder / "config.json").read_text()) | changes
        (Path(scratch) / "config.json").write_text(json.dumps(config))
        name = config["architectures"][0].replace("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM")
        return getattr(hf, name).from_pretrained(scratch, dtype=torch.float32, attn_implementation="eager")


def last_logits(model: hf.PreTrainedModel, ids: list[int]) -> list[float]:
    return [round(x, 3) for x in model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].tolist()]


def decode(kind: int, shape: tuple[int, ...], data: bytes) -> npt.NDArray[np.float32]:
    raw = np.frombuffer(data, np.uint8)
    if kind == 128:
        blocks = raw.reshape(-1, 18)
        codes = np.stack([blocks[:, 2:] & 15, blocks[:, 2:] >> 4], -1).reshape(-1, 32)
        return ((codes.astype(np.float32) - 8) * blocks[:, :2].copy().view(np.float16)).reshape(shape)
    if kind == 129:
        return (raw[4:].view(np.int8).astype(np.float32) * raw[:4].view(np.float32)).reshape(shape)
    values = gguf.quants.dequantize(raw.reshape(*shape[:-1], -1), gguf.GGMLQuantizationType(kind))
    return values[..., : shape[-1]]


def read_apr(path: Path) -> dict[str, npt.NDArray[np.float32]]:
    data = path.read_bytes()
    tensors = {}
    count, _, _, at, start = struct.unpack_from("<IQIQQ", data, 8)
    for _ in range(count):
        end = at + 2 + int.from_bytes(data[at : at + 2], "little")
        name = data[at + 2 : end].decode()
        kind = data[end]
        rank = data[end + 1]
        *shape, offset, size = struct.unpack_from(f"<{rank + 2}Q", data, end + 2)
        at = end + 2 + 8 * (rank + 2)
        if size:
            tensors[name] = decode(kind, tuple(shape), data[start + offset :][:size])
    return tensors


def apr_logits(path: Path, tiny: Path) -> list[float]:
    """The logits of the file's weights under the config of the model that they came from."""
    family = path.name.split(".")[0]
    tensors = read_apr(path)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    model = load(tiny / family, {})
    for name, parameter in model.named_parameters():
        values = tensors.get(str(names.get_name(name, try_suffixes=[".weight"])), tensors.get(name))
        assert values is not None, name
        if family == "llama" and "gguf" in path.name and ("q_proj" in name or "k_proj" in name):
            values = values.reshape(-1, model.config.head_dim // 2, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        parameter.copy_(torch.tensor(values))
    return last_logits(model, json.loads((tiny / family / "golden.json").read_text())["prompt_ids"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for folder in ("tiny_dir", "apr_dir", "out_dir"):
        parser.add_argument(folder, type=Path)
    args = parser.parse_args()
    tiny = args.tiny_dir
    apr = args.apr_dir
    out = args.out_dir
    torch.set_grad_enabled(False)
    variants = []
    for name, changes, length in VARIANTS:
        ids = [(at * at + 3 * at) % 480 + 10 for at in range(length)]
        variants.append({"model": name, "config": changes, "prompt_ids": ids, "last_logits": last_logits(load(tiny / name, changes), ids)})
    files = {path.name: apr_logits(path, tiny) for path in sorted(apr.glob("*.apr"))}
    for name, value in [("variants.json", variants), ("apr.json", files)]:
        (out / name).write_text(json.dumps(value, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
