"""FP8 as Transformers writes it, and ModelOpt's NVFP4."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from .common import Tensors, edit_config, pack_projections


def fp8_blocks(model: Any, folder: Path, side: int) -> list[float]:
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [side, side]}
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(side, side))))

    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        parts = {name.removeprefix("m."): part for name, part in quantizer._quantize_one("m.weight", weight).items()}
        return parts, parts["weight"].float() * parts["weight_scale_inv"].repeat_interleave(side, 0).repeat_interleave(side, 1)

    logits = pack_projections(model, folder, pack)
    edit_config(folder, {"quantization_config": settings})
    return logits


def modelopt_nvfp4(model: Any, folder: Path) -> list[float]:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        packed, scale, scale_2 = NVFP4QTensor.quantize(weight, 16)
        parts = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": scale_2, "input_scale": torch.tensor(0.01)}
        return parts, packed.dequantize(torch.float32, scale=scale, double_scale=scale_2, block_sizes={-1: 16})

    logits = pack_projections(model, folder, pack)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings) + "\n")
    return logits
