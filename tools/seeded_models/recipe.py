"""Writes a model's folder from its recipe. tests/library/seeded.rs does the same, and must get the same weights.

A recipe has a config, a seed, and each tensor's shape with the least and the most of its values.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from .families import Json

FIXTURES = Path(__file__).parents[2] / "tests" / "fixtures"
RECIPES = FIXTURES / "seeded"
TOKENS = [20 + (7 * i * i + 3 * i) % 467 for i in range(90)]


def random_bytes(seed: int, tensor: int, count: int) -> np.ndarray:
    """The top byte of SplitMix64's output, for a counter that is made of the three numbers."""
    z = (np.arange(count, dtype=np.uint64) + np.uint64(seed << 48 | tensor << 32)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z >> np.uint64(56)


def write_folder(recipe: Json, folder: Path) -> None:
    tensors = {}
    for index, (name, (shape, least, most)) in enumerate(sorted(recipe["tensors"].items())):
        values = least + (most - least) * random_bytes(recipe["seed"], index, int(np.prod(shape))) / 255
        is_bytes = name.endswith(("_blocks", "_scales"))
        tensor = torch.from_numpy(np.rint(values).astype(np.uint8)) if is_bytes else torch.from_numpy(values.astype(np.float32)).bfloat16()
        tensors[name] = tensor.reshape(shape)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(recipe["config"])
    for file in (FIXTURES / "tiny" / "qwen3").iterdir():
        if file.name.startswith(("tokenizer", "chat_template")):
            shutil.copy(file, folder)


def read(name: str) -> Json:
    recipe: Json = json.loads((RECIPES / f"{name}.json").read_text())
    return recipe
