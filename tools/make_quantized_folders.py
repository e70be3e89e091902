#!/usr/bin/env python3
"""Write tests/fixtures/quantized: a small model in each quantized folder format, and the logits of each.

Each format's own library packs the weights and dequantizes them. Transformers computes the logits from those,
or MLX for its own folders. Needs torch, transformers, compressed-tensors, mlx-lm and nvidia-modelopt, and
autoawq and auto-gptq, which can be installed with --no-deps.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from quantized_folders.common import PROMPT, VOCABULARY, float_model
from quantized_folders.compressed import compressed_tensors
from quantized_folders.floats import fp8_blocks, modelopt_nvfp4
from quantized_folders.integers import awq, gptq
from quantized_folders.mlx_folders import mlx
from tokenizers import Tokenizer, models, pre_tokenizers

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"


def cases(group: int) -> dict[str, tuple[str, Callable[..., list[float]]]]:
    """The family and the packer of each folder."""
    mixed = {"q_proj": 2, "k_proj": 3, "v_proj": 8, "down_proj": 5, "embed_tokens": 6}
    int4 = partial(compressed_tensors, num_bits=4, type="int", strategy="group", group_size=group)
    nvfp4: dict[str, Any] = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
    return {
        "mlx-mixed": ("qwen2", partial(mlx, bits=4, group=group, overrides=mixed)),
        "mlx-tied": ("llama", partial(mlx, bits=4, group=group)),
        "mlx-moe": ("qwen3_moe", partial(mlx, bits=3, group=group)),
        "mlx-qwen3_5": ("qwen3_5_text", partial(mlx, bits=4, group=group)),
        "mlx-mxfp4": ("llama", partial(mlx, bits=4, group=32, mode="mxfp4")),
        "mlx-nvfp4": ("llama", partial(mlx, bits=4, group=16, mode="nvfp4")),
        "awq": ("qwen2", partial(awq, group=group)),
        "awq-moe": ("qwen3_moe", partial(awq, group=group)),
        "gptq": ("llama", partial(gptq, bits=4, group=group, symmetric=True, desc_act=False)),
        "gptq-desc_act": ("phi3", partial(gptq, bits=4, group=group, symmetric=False, desc_act=True)),
        "gptq-desc_act-moe": ("qwen3_moe", partial(gptq, bits=3, group=group, symmetric=True, desc_act=True)),
        "gptq-channel": ("llama", partial(gptq, bits=8, group=-1, symmetric=False, desc_act=False)),
        "compressed-int4": ("llama", partial(int4, symmetric=True)),
        "compressed-int4-zero_points": ("llama", partial(int4, symmetric=False)),
        "compressed-int8": ("llama", partial(compressed_tensors, num_bits=8, type="int", strategy="channel")),
        "compressed-fp8-channel": ("llama", partial(compressed_tensors, num_bits=8, type="float", strategy="channel")),
        "compressed-fp8-tensor": ("llama", partial(compressed_tensors, num_bits=8, type="float", strategy="tensor")),
        "compressed-nvfp4": ("llama", partial(compressed_tensors, **nvfp4)),
        "fp8-blocks-moe": ("qwen3_moe", partial(fp8_blocks, side=group)),
        "modelopt-nvfp4-moe": ("qwen3_moe", modelopt_nvfp4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=FIXTURES / "quantized")
    parser.add_argument("--width", type=int, default=64, help="the hidden size")
    parser.add_argument("--group", type=int, default=32, help="the size of a group of weights")
    args = parser.parse_args()

    logits = {}
    for name, (family, pack) in cases(args.group).items():
        folder = args.output / name
        logits[name] = pack(float_model(family, args.width, tied=name == "mlx-tied"), folder)
        (folder / "generation_config.json").unlink()
    # The folders share one tokenizer.
    tokenizer = Tokenizer(models.WordLevel({f"w{id}": id for id in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(args.output / "tokenizer.json"), pretty=False)
    (args.output / "golden.json").write_text(json.dumps({"prompt_ids": PROMPT, "last_logits": logits}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
