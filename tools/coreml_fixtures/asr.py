"""The tiny Qwen3-ASR as a bundle with the parts, inputs and outputs of the published one.

The published graphs were not available, so the ops inside each part are a plausible spelling and not a copy.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from .checkpoint import EMBEDDINGS, FULL, HEAD, Checkpoint
from .idioms import cut, half, join_heads, repeat_heads, rotate
from .program import COMPILED, Array, Graph, build, save, state, tensor

# SLOTS is also half the head size, so the size of an axis does not tell whether it counts slots.
SLOTS = 16
CONTEXT = 320
FRAMES = 3000
CHUNK_FRAMES = 100
CHUNK_TOKENS = 13
FRAMES_PER_TOKEN = 8
CHUNKS = FRAMES // CHUNK_FRAMES
TOKENS = CHUNKS * CHUNK_TOKENS
MASKED = -1e4
LAYER_NORM_EPSILON = 1e-5


def write_asr_bundle(source: Path, folder: Path) -> None:
    """Replace `folder` with the bundle of the model in `source`."""
    model = Checkpoint(source)
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir()
    layers = len(model.kinds)
    graphs = {
        "encoder": _encoder_graph(model, json.loads((source / "config.json").read_text())["audio_config"]),
        "embedding": _embedding_graph(model),
        "decoder_part1": _decoder_graph(model, range(layers // 2)),
        "decoder_part2": _decoder_graph(model, range(layers // 2, layers)),
    }
    for stem, graph in graphs.items():
        save(build({"main": graph}), folder, stem, COMPILED)
    config = {"max_seq_length": CONTEXT, "vocab_size": model.config["vocab_size"], "hidden_size": model.hidden, "enumerated_t": [SLOTS]}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)


def _linear(model: Checkpoint, name: str, x: Var) -> Var:
    matrix = model.weights[name]
    return mb.linear(x=x, weight=half(matrix), bias=half(model.weights.get(f"{name}.bias", np.zeros(len(matrix)))))


def _heads(x: Var, count: int) -> Var:
    """[1, T, count * D] to [1, count, T, D]."""
    return mb.transpose(x=mb.reshape(x=x, shape=[1, x.shape[1], count, -1]), perm=[0, 2, 1, 3])


def _attend(queries: Var, keys: Var, values: Var, mask: Var) -> Var:
    scores = mb.mul(x=mb.matmul(x=queries, y=keys, transpose_y=True), y=half(queries.shape[-1] ** -0.5))
    return join_heads(mb.matmul(x=mb.softmax(x=mb.add(x=scores, y=mask), axis=-1), y=values))


def _encoder_graph(model: Checkpoint, audio: Mapping[str, Any]) -> Graph:
    def body(given: Mapping[str, Var]) -> dict[str, Var]:
        length = _token_count(given["mel_length"])
        mask = _block_mask(length, audio["n_window_infer"] // CHUNK_FRAMES * CHUNK_TOKENS)
        x = _downsample(model, mb.cast(x=given["mel"], dtype="fp16"))
        for layer in range(audio["encoder_layers"]):
            x = _encoder_layer(model, f"audio_tower.layers.{layer}", x, mask, audio["encoder_attention_heads"])
        x = _linear(model, "multi_modal_projector.linear_1", _layer_norm(model, "audio_tower.ln_post", x))
        return {"audio_embeddings": _linear(model, "multi_modal_projector.linear_2", mb.gelu(x=x)), "output_length": length}

    return Graph({"mel": tensor((1, audio["num_mel_bins"], FRAMES), "fp32"), "mel_length": tensor((1,), "int32")}, body)


def _token_count(frames: Var) -> Var:
    chunks = mb.floor_div(x=frames, y=CHUNK_FRAMES)
    rest = mb.sub(x=frames, y=mb.mul(x=chunks, y=CHUNK_FRAMES))
    return mb.add(x=mb.mul(x=chunks, y=CHUNK_TOKENS), y=mb.floor_div(x=mb.add(x=rest, y=FRAMES_PER_TOKEN - 1), y=FRAMES_PER_TOKEN))


def _block_mask(length: Var, block: int) -> Var:
    """A token sees those tokens of its own block that are not padding."""
    index = np.arange(TOKENS, dtype=np.int32).reshape(1, 1, 1, TOKENS)
    same_block = mb.equal(x=index.swapaxes(2, 3) // block, y=index // block)
    visible = mb.cast(x=mb.logical_and(x=same_block, y=mb.less(x=index, y=length)), dtype="fp16")
    return mb.mul(x=mb.sub(x=half(1), y=visible), y=half(MASKED))


def _downsample(model: Checkpoint, mel: Var) -> Var:
    """[1, bins, FRAMES] to [1, TOKENS, width], each chunk being one image of a batch."""
    x = mb.transpose(x=mb.reshape(x=mel, shape=[1, -1, CHUNKS, CHUNK_FRAMES]), perm=[2, 0, 1, 3])
    for index in (1, 2, 3):
        kernel, bias = (half(model.weights[f"audio_tower.conv2d{index}{suffix}"]) for suffix in ("", ".bias"))
        x = mb.gelu(x=mb.conv(x=x, weight=kernel, bias=bias, strides=[2, 2], pad_type="custom", pad=[1, 1, 1, 1]))
    x = _linear(model, "audio_tower.conv_out", mb.reshape(x=mb.transpose(x=x, perm=[0, 3, 1, 2]), shape=[CHUNKS, CHUNK_TOKENS, -1]))
    return mb.reshape(x=mb.add(x=x, y=half(_sinusoids(x.shape[-1]))), shape=[1, TOKENS, -1])


def _sinusoids(width: int) -> Array:
    angles = np.outer(np.arange(CHUNK_TOKENS), 10000 ** -np.linspace(0, 1, width // 2))
    return np.hstack([np.sin(angles), np.cos(angles)])


def _layer_norm(model: Checkpoint, name: str, x: Var) -> Var:
    gamma = half(model.weights[name])
    beta = half(model.weights[f"{name}.bias"])
    return mb.layer_norm(x=x, axes=[-1], gamma=gamma, beta=beta, epsilon=half(LAYER_NORM_EPSILON))


def _encoder_layer(model: Checkpoint, name: str, x: Var, mask: Var, heads: int) -> Var:
    normed = _layer_norm(model, f"{name}.self_attn_layer_norm", x)
    queries, keys, values = (_heads(_linear(model, f"{name}.self_attn.{role}_proj", normed), heads) for role in "qkv")
    x = mb.add(x=x, y=_linear(model, f"{name}.self_attn.out_proj", _attend(queries, keys, values, mask)))
    wide = mb.gelu(x=_linear(model, f"{name}.fc1", _layer_norm(model, f"{name}.final_layer_norm", x)))
    return mb.add(x=x, y=_linear(model, f"{name}.fc2", wide))


def _embedding_graph(model: Checkpoint) -> Graph:
    table = half(model.weights[EMBEDDINGS])
    return Graph({"token_id": tensor((1, 1), "int32")}, lambda given: {"embedding": mb.gather(x=table, indices=given["token_id"], axis=0)})


def _cache_names(index: int) -> tuple[str, str]:
    return f"k_cache_{index}", f"v_cache_{index}"


def _decoder_graph(model: Checkpoint, layers: range) -> Graph:
    """Each part numbers its caches from zero, so the two parts' states have the same names."""

    def body(given: Mapping[str, Var]) -> dict[str, Var]:
        x, mask = (mb.cast(x=given[name], dtype="fp16") for name in ("input_embeds", "attention_mask"))
        for index, layer in enumerate(layers):
            name = f"layers.{layer}"
            caches = [given[cache] for cache in _cache_names(index)]
            normed = _rms_norm(model, f"{name}.input_layernorm", x)
            x = mb.add(x=x, y=_cached_attention(model, f"{name}.self_attn", normed, given["positions"], mask, caches))
            x = mb.add(x=x, y=_feed_forward(model, f"{name}.mlp", _rms_norm(model, f"{name}.post_attention_layernorm", x)))
        if layers.stop < len(model.kinds):
            return {"hidden_state": x}
        return {"logits": _linear(model, HEAD, cut(_rms_norm(model, "norm", x), 1, SLOTS - 1, SLOTS))}

    inputs = {
        "input_embeds": tensor((1, SLOTS, model.hidden), "fp32"),
        "positions": tensor((SLOTS,), "int32"),
        "attention_mask": tensor((1, 1, SLOTS, CONTEXT), "fp32"),
    }
    shape = (1, model.kv_heads, CONTEXT, model.head_dim(FULL))
    return Graph(inputs | {name: state(shape) for index in range(len(layers)) for name in _cache_names(index)}, body)


def _rms_norm(model: Checkpoint, name: str, x: Var) -> Var:
    mean_square = mb.reduce_mean(x=mb.pow(x=x, y=half(2)), axes=[-1], keep_dims=True)
    scale = mb.rsqrt(x=mb.add(x=mean_square, y=half(model.epsilon)), epsilon=np.float32(1e-12))
    return mb.mul(x=mb.mul(x=x, y=scale), y=half(model.gain(name)))


def _cached_attention(model: Checkpoint, name: str, x: Var, positions: Var, mask: Var, caches: list[Var]) -> Var:
    angles = model.rope_angles(FULL, CONTEXT)
    cos, sin = (mb.expand_dims(x=mb.gather(x=half(wave(angles)), indices=positions, axis=0), axes=[0, 1]) for wave in (np.cos, np.sin))

    def rotated(role: str, heads: int) -> Var:
        return rotate(_rms_norm(model, f"{name}.{role}_norm", _heads(_linear(model, f"{name}.{role}_proj", x), heads)), cos, sin)

    def stored(cache: Var, rows: Var) -> Var:
        whole = mb.scatter(data=mb.read_state(input=cache), indices=positions, updates=rows, axis=2, mode="update")
        return repeat_heads(mb.coreml_update_state(state=cache, value=whole), model.heads)

    keys = stored(caches[0], rotated("k", model.kv_heads))
    values = stored(caches[1], _heads(_linear(model, f"{name}.v_proj", x), model.kv_heads))
    return _linear(model, f"{name}.o_proj", _attend(rotated("q", model.heads), keys, values, mask))


def _feed_forward(model: Checkpoint, name: str, x: Var) -> Var:
    gated = mb.mul(x=mb.silu(x=_linear(model, f"{name}.gate_proj", x)), y=_linear(model, f"{name}.up_proj", x))
    return _linear(model, f"{name}.down_proj", gated)
