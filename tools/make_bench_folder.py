#!/usr/bin/env python3
"""Write a quantized Hugging Face folder that has a published Llama's shape and random weights.

    make_bench_folder.py llama-3.2-1b TOKENIZER_JSON out --format awq

As in published folders, only MLX quantizes the embedding. See make_bench_model.py, which writes the same shapes as GGUF.
"""

import argparse
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from bench_shapes import SHAPES, Shape

Tensors = dict[str, npt.NDArray[Any]]

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
SETTINGS: dict[str, dict[str, object]] = {
    "mlx": {"bits": 4, "group_size": 64},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
    "gptq": GPTQ,
    "gptq-desc_act": GPTQ | {"desc_act": True},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
TYPE_NAMES = {"uint8": "F8_E4M3", "uint32": "U32", "int32": "I32", "float16": "F16", "float32": "F32"}
RANDOM = np.random.default_rng(0)


def words(*shape: int) -> npt.NDArray[np.uint32]:
    return RANDOM.integers(0, 1 << 32, shape, np.uint32)


def module(kind: str, rows: int, columns: int) -> Tensors:
    if kind == "mlx":
        scales = np.full((rows, columns // 64), 4e-3, np.float16)
        return {"weight": words(rows, columns // 8), "scales": scales, "biases": (-7.5 * scales).astype(np.float16)}
    if kind == "fp8":
        codes = words(rows, columns // 4).view(np.uint8) & 0xBF
        return {"weight": codes, "weight_scale_inv": np.full((rows // 128, columns // 128), 0.04, np.float32)}
    tensors: Tensors = {"scales": np.full((columns // 128, rows), 4e-3, np.float16), "qzeros": np.full((columns // 128, rows // 8), 0x77777777, np.int32)}
    if kind == "awq":
        return tensors | {"qweight": words(columns, rows // 8).view(np.int32)}
    order = RANDOM.permutation(columns) if kind == "gptq-desc_act" else np.arange(columns)
    return tensors | {"qweight": words(columns // 8, rows).view(np.int32), "g_idx": (order // 128).astype(np.int32)}


def model(kind: str, s: Shape) -> Tensors:
    query = s.heads * s.head_size
    key_value = s.kv_heads * s.head_size
    shapes = {"self_attn.q": (query, s.hidden), "self_attn.k": (key_value, s.hidden), "self_attn.v": (key_value, s.hidden)}
    shapes |= {"self_attn.o": (s.hidden, query), "mlp.down": (s.hidden, s.feed_forward)}
    shapes |= {"mlp.gate": (s.feed_forward, s.hidden), "mlp.up": (s.feed_forward, s.hidden)}
    norm: Tensors = {"weight": np.ones(s.hidden, np.float16)}
    embedding: Tensors = {"weight": (RANDOM.standard_normal((s.vocabulary, s.hidden), np.float32) * 0.02).astype(np.float16)}
    modules = {"embed_tokens": module(kind, s.vocabulary, s.hidden) if kind == "mlx" else embedding, "norm": norm}
    for layer in range(s.layers):
        modules |= {f"layers.{layer}.{name}_layernorm": norm for name in ("input", "post_attention")}
        modules |= {f"layers.{layer}.{name}_proj": module(kind, *shape) for name, shape in shapes.items()}
    return {f"model.{name}.{part}": tensor for name, parts in modules.items() for part, tensor in parts.items()}


def save(tensors: Tensors, path: Path) -> None:
    header = {}
    offset = 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": TYPE_NAMES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.writelines(tensor.tobytes() for tensor in tensors.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=[name for name, shape in SHAPES.items() if shape.architecture == "llama"])
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--format", choices=SETTINGS, required=True)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--vocabulary", type=int)
    args = parser.parse_args()
    s = SHAPES[args.shape]
    s = replace(s, layers=args.layers or s.layers, vocabulary=args.vocabulary or s.vocabulary)

    config = {"model_type": "llama", "num_hidden_layers": s.layers, "hidden_size": s.hidden, "intermediate_size": s.feed_forward}
    config |= {"num_attention_heads": s.heads, "num_key_value_heads": s.kv_heads, "max_position_embeddings": 32768, "tie_word_embeddings": True}
    args.output.mkdir(exist_ok=True)
    (args.output / "config.json").write_text(json.dumps(config | {"quantization_config": SETTINGS[args.format]}))
    shutil.copyfile(args.tokenizer, args.output / "tokenizer.json")
    save(model(args.format, s), args.output / "model.safetensors")


if __name__ == "__main__":
    main()
