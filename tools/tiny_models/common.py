"""The sizes and margins of all the tiny models, and how their JSON is written."""

import json
from pathlib import Path
from typing import Any

import torch

Json = dict[str, Any]
VOCAB = 512
STEPS = 24
MIN_MARGIN = 0.05
MIN_ROUTER_GAP = 0.006


def write_json(path: Path, value: Json, indent: int | None = 2) -> None:
    """Write `value` as UTF-8 JSON."""
    path.write_text(json.dumps(value, indent=indent, ensure_ascii=False) + "\n", encoding="utf-8")


def floats(values: torch.Tensor) -> list[float]:
    """Return the values rounded to six decimals."""
    return [round(x, 6) for x in values.tolist()]
