"""AWQ and GPTQ, packed and dequantized by the linear layers of AutoAWQ and AutoGPTQ."""

from pathlib import Path
from typing import Any

import torch

from .common import Tensors, edit_config, import_alone, pack_projections


def round_to_grid(weight: torch.Tensor, bits: int, groups: torch.Tensor, symmetric: bool) -> tuple[torch.nn.Linear, torch.Tensor, torch.Tensor]:
    """Returns a layer whose weights lie on a grid, with the grid's scales and zero points. `groups` has each column's group."""
    top = 2**bits - 1
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([reduce(member, 1) for member in members], 1) for reduce in (torch.amin, torch.amax))
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).half().float()
    # AutoGPTQ stores a zero point less one, and cannot store 0.
    zeros = torch.full_like(scales, (top + 1) / 2) if symmetric else torch.round(-low / scales).clamp(1, top)
    codes = (torch.round(weight / scales[:, groups]) + zeros[:, groups]).clamp(0, top)
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


def awq(model: Any, folder: Path, group: int) -> list[float]:
    gemm = import_alone("awq.modules.linear.gemm")

    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        layer, scales, zeros = round_to_grid(weight, 4, torch.arange(weight.shape[1]) // group, symmetric=False)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        return packed.state_dict(), gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T

    logits = pack_projections(model, folder, pack)
    edit_config(folder, {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}})
    return logits


def gptq(model: Any, folder: Path, bits: int, group: int, symmetric: bool, desc_act: bool) -> list[float]:
    quant_linear = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def pack(weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        rows, columns = weight.shape
        order = torch.randperm(columns) if desc_act else torch.arange(columns)
        groups = order // (columns if group == -1 else group)
        layer, scales, zeros = round_to_grid(weight, bits, groups, symmetric)
        packed = quant_linear(bits, group, columns, rows, bias=False)
        packed.pack(layer, scales, zeros, groups.int())
        return packed.state_dict() | {"scales": packed.scales.half()}, packed(torch.eye(columns)).T

    logits = pack_projections(model, folder, pack)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": desc_act}
    edit_config(folder, {"quantization_config": settings})
    return logits
