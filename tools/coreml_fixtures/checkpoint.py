"""Read a tiny Hugging Face model: its weights, and the facts of its architecture that a graph needs."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from .palette import Palettized, palettize
from .program import Array

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
EMBEDDINGS = "embed_tokens"
HEAD = "lm_head"
# coremltools leaves weights of up to this many elements dense.
PALETTE_THRESHOLD = 2048


class Checkpoint:
    """Weights are fp32 and named without the model prefix or `.weight`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        whole = json.loads((folder / "config.json").read_text())
        self.config: dict[str, Any] = whole.get("text_config", whole)
        self.family: str = self.config["model_type"].removesuffix("_text")
        self.hidden: int = self.config["hidden_size"]
        self.heads: int = self.config["num_attention_heads"]
        self.kv_heads: int = self.config["num_key_value_heads"]
        self.epsilon: float = self.config["rms_norm_eps"]
        self.window: int = self.config.get("sliding_window", 0)
        self.is_gemma = self.family.startswith("gemma")
        period = self.config.get("sliding_window_pattern", 1)
        patterned = [SLIDING if (layer + 1) % period else FULL for layer in range(self.config["num_hidden_layers"])]
        self.kinds: list[str] = self.config.get("layer_types", patterned)
        self.first_shared: int = len(self.kinds) - self.config.get("num_kv_shared_layers", 0)
        self.weights = _read_weights(folder / "model.safetensors")
        self.weights.setdefault(HEAD, self.weights[EMBEDDINGS])
        self.palettized: dict[str, Palettized] = {}

    def palettize(self, embeddings: int, layers: int, head: int) -> None:
        """Give the large matrices palettes of these bit widths, and replace their weights by what the palettes hold."""
        for name, weight in self.weights.items():
            if weight.ndim == 2 and weight.size > PALETTE_THRESHOLD:
                self.palettized[name] = palettize(weight, {EMBEDDINGS: embeddings, HEAD: head}.get(name, layers))
                self.weights[name] = self.palettized[name].dense().astype(np.float32)

    def gain(self, name: str) -> Array:
        """The factor of an RMS norm, which some families store less one."""
        return self.weights[name] + (self.family in ("gemma3", "qwen3_5"))

    def head_dim(self, kind: str) -> int:
        """The width of one attention head."""
        usual = self.config.get("head_dim", self.hidden // self.heads)
        return self.config.get("global_head_dim", usual) if kind == FULL else usual

    def attention_scale(self, kind: str) -> float:
        """The factor on query-key products."""
        return 1.0 if self.family == "gemma4" else self.config.get("query_pre_attn_scalar", self.head_dim(kind)) ** -0.5

    def cache_owners(self, kind: str) -> list[int]:
        """The layers of a kind that compute their own keys and values."""
        return [layer for layer in range(self.first_shared) if self.kinds[layer] == kind]

    def rope_angles(self, kind: str, positions: int) -> Array:
        """[positions, rotated width] angles, the two halves of a row being equal."""
        rope = self._rope_parameters(kind)
        width = self.head_dim(kind)
        rotated = int(width * rope.get("partial_rotary_factor", 1))
        style = rope.get("rope_type", "default")
        span = width if style == "proportional" else rotated
        frequencies = rope["rope_theta"] ** (-np.arange(0, span, 2) / span)
        frequencies[rotated // 2 :] = 0
        if style == "linear":
            frequencies /= rope["factor"]
        elif style == "llama3":
            rotations = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            kept = np.clip((rotations - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
            frequencies *= kept + (1 - kept) / rope["factor"]
        return np.tile(np.outer(np.arange(positions), frequencies), 2)

    def _rope_parameters(self, kind: str) -> dict[str, Any]:
        if parameters := self.config.get("rope_parameters"):
            return parameters.get(kind, parameters)
        if kind == SLIDING:
            return {"rope_theta": self.config["rope_local_base_freq"]}
        return {"rope_theta": self.config["rope_theta"], **self.config.get("rope_scaling", {})}


def _read_weights(path: Path) -> dict[str, Array]:
    weights = {}
    for name, stored in safetensors.deserialize(path.read_bytes()):
        if stored["dtype"] != "BF16":
            raise ValueError(f"{path}: {name} is {stored['dtype']}, not BF16")
        widened = np.frombuffer(stored["data"], "<u2").astype(np.uint32) << 16
        short = name.removeprefix("model.").removeprefix("language_model.").removesuffix(".weight")
        weights[short] = widened.view(np.float32).reshape(stored["shape"])
    return weights
