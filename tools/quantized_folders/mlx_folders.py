"""MLX, written by mlx-lm."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import utils

from .common import PROMPT, edit_config


def mlx(model: Any, folder: Path, bits: int, group: int, mode: str = "affine", overrides: dict[str, int] | None = None) -> list[float]:
    """`overrides` gives the bits of the modules whose names have these ends. MLX itself computes the logits, in f32."""
    model.bfloat16().save_pretrained(folder)
    settings = {"rope_theta": 10000.0, "num_experts": 2} if "moe" in model.config.model_type else {"rope_theta": 10000.0}
    edit_config(folder, settings | {"model_type": model.config.model_type.removesuffix("_text")})
    loaded, config = utils.load_model(folder)

    def choose(path: str, _module: Any) -> bool | dict[str, int]:
        return next(({"bits": own, "group_size": group} for end, own in (overrides or {}).items() if path.endswith(end)), True)

    quantized, config = utils.quantize_model(loaded, config, group, bits, mode, quant_predicate=choose)
    mx.eval(quantized.parameters())
    (folder / "model.safetensors").unlink()
    utils.save_model(folder, quantized)
    utils.save_config(config, folder / "config.json")
    (folder / "model.safetensors.index.json").unlink()
    quantized.set_dtype(mx.float32)
    if mode != "affine":
        quantized = utils.dequantize_model(quantized)
        quantized.set_dtype(mx.float32)
    return [round(logit, 5) for logit in quantized(mx.array([PROMPT]))[0, -1].tolist()]
