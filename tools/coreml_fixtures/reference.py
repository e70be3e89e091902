"""A NumPy forward pass of Llama, for the bundle whose weights differ from those that Transformers saw."""

import json
from typing import Any

import numpy as np

from .checkpoint import EMBEDDINGS, FULL, HEAD, Checkpoint
from .ops_numeric import softmax
from .program import Array

TOLERANCE = 1e-4


def last_logits(model: Checkpoint, ids: list[int]) -> Array:
    """The logits after the last token."""
    weights = model.weights
    count = len(ids)
    angles = model.rope_angles(FULL, count)
    mask = np.triu(np.full((count, count), -np.inf), 1)

    def norm(x: Array, name: str) -> Array:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + model.epsilon) * weights[name]

    def heads(x: Array, name: str) -> Array:
        split = (x @ weights[name].T).reshape(count, -1, model.head_dim(FULL)).swapaxes(0, 1)
        return np.repeat(split, model.heads // len(split), 0)

    def rotate(x: Array) -> Array:
        first, second = np.split(x, 2, -1)
        return x * np.cos(angles) + np.concatenate([-second, first], -1) * np.sin(angles)

    hidden = weights[EMBEDDINGS][ids].astype(np.float64)
    for layer in (f"layers.{index}" for index in range(len(model.kinds))):
        x = norm(hidden, f"{layer}.input_layernorm")
        query, key, value = (heads(x, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        mixed = softmax(rotate(query) @ rotate(key).swapaxes(1, 2) * model.attention_scale(FULL) + mask) @ value
        hidden = hidden + mixed.swapaxes(0, 1).reshape(count, -1) @ weights[f"{layer}.self_attn.o_proj"].T
        x = norm(hidden, f"{layer}.post_attention_layernorm")
        gate, up = (x @ weights[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        hidden = hidden + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.mlp.down_proj"].T
    return weights[HEAD] @ norm(hidden[-1], "norm")


def greedy_reply(model: Checkpoint, prompt: list[int], length: int) -> dict[str, Any]:
    """A greedy reply, under the keys of golden.json."""
    reply: list[int] = []
    margins = []
    for _ in range(length):
        logits = last_logits(model, prompt + reply)
        runner_up, best = np.argsort(logits)[-2:]
        reply.append(int(best))
        margins.append(round(float(logits[best] - logits[runner_up]), 6))
    return {
        "prompt_ids": prompt,
        "last_logits": last_logits(model, prompt).round(6).tolist(),
        "greedy_ids": reply,
        "greedy_margins": margins,
    }


def expected_values(model: Checkpoint) -> dict[str, Any]:
    """The model's reply to the golden prompt, once this pass has reproduced golden.json on the weights as stored."""
    golden = json.loads((model.folder / "golden.json").read_text())
    prompt = golden["prompt_ids"]
    length = len(golden["greedy_ids"])
    for key, values in greedy_reply(Checkpoint(model.folder), prompt, length).items():
        if not np.allclose(values, golden[key], rtol=0, atol=TOLERANCE):
            raise ValueError(f"the NumPy pass disagrees with {key} of {model.folder / 'golden.json'}")
    return greedy_reply(model, prompt, length)
