"""compressed-tensors, written by its own compressor."""

from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from .common import logits_with


def compressed_tensors(model: Any, folder: Path, **weights: Any) -> list[float]:
    floats = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    if weights["num_bits"] == 8 and weights["strategy"] == "channel":
        # With quantized activations, the codes are not packed into words.
        groups["group_0"]["input_activations"] = {"num_bits": 8, "type": weights["type"], "strategy": "token", "dynamic": True}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            floats[f"{name}.weight"] = calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    return logits_with(model, folder, floats)


def calibrate(module: Any) -> torch.Tensor:
    """Sets a module's scales from the range of its weights, and returns the dequantized weights."""
    args = module.quantization_scheme.weights
    weight = module.weight.data
    down, across = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.reshape(down, weight.shape[0] // down, across, weight.shape[1] // across)
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale)
    module.weight_scale.data = scale.reshape(module.weight_scale.shape)
    module.weight_zero_point.data = zero_point.reshape(module.weight_zero_point.shape)
    return fake_quantize(weight, module.weight_scale, module.weight_zero_point, args, global_scale).detach()
