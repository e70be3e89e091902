"""The functions of a bundle's parts: embeddings, chunks of layers, the head, or all three in one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var, get_new_symbol

from . import idioms
from .attention import Attention, cache_name, cache_shape
from .checkpoint import EMBEDDINGS, FULL, HEAD, LINEAR, SLIDING, Checkpoint
from .delta_net import delta_net, delta_states
from .idioms import cut, half, named_norm, project
from .palette import ROWS_PER_PALETTE, Palettized
from .program import Graph, state, tensor
from .recipes import CONTEXT, Recipe


def embeddings_graph(model: Checkpoint, recipe: Recipe) -> Graph:
    """Takes one token or one batch."""
    inputs = {"input_ids": tensor((1, get_new_symbol()), "int32")}
    return Graph(inputs, lambda given: _embed(model, given["input_ids"]), {"input_ids": [(1, 1), (1, recipe.batch)]})


def head_graph(model: Checkpoint, recipe: Recipe) -> Graph:
    """Takes one normed hidden state."""
    return Graph({"hidden_states": tensor((1, 1, model.hidden))}, lambda given: _head(model, recipe, given["hidden_states"]))


def chunk_graph(model: Checkpoint, recipe: Recipe, layers: range, function: str) -> Graph:
    """`infer` or `prefill`, with or without `_rotate`. In a monolithic bundle it embeds too, and `infer` ends in the head."""
    prefill = function.startswith("prefill")
    monolithic = recipe.chunks == 0
    tokens = recipe.batch if prefill else 1

    def body(given: Mapping[str, Var]) -> dict[str, Var]:
        inputs = {**given, **_embed(model, given["input_ids"])} if monolithic else given
        hidden = _layers(model, recipe, layers, inputs, function.endswith("_rotate"))
        if layers.stop < len(model.kinds):
            return {"output_hidden_states": hidden}
        if not prefill:
            normed = named_norm(model, "norm", hidden)
            return _head(model, recipe, normed) if monolithic else {"output_hidden_states": normed}
        if recipe.has("prefill_last_token_output"):
            return {"output_hidden_states": named_norm(model, "norm", cut(hidden, 1, tokens - 1, tokens))}
        return {"output_hidden_states": cut(hidden, 1, 0, 1)}

    inputs = {"input_ids": tensor((1, tokens), "int32")} if monolithic else {"hidden_states": tensor((1, tokens, model.hidden))}
    inputs["position_ids"] = tensor((tokens,), "int32")
    inputs["causal_mask"] = tensor((1, 1, tokens, CONTEXT))
    inputs["current_pos"] = tensor((1,), "int32")
    if function == "prefill" and recipe.has("update_mask_prefill"):
        inputs["update_mask"] = tensor((1, 1, recipe.cache_length, tokens))
    if recipe.has("per_layer_inputs"):
        inputs["per_layer_inputs"] = tensor((1, tokens, model.weights["embed_tokens_per_layer"].shape[1]))
    return Graph(inputs | _states(model, recipe, layers), body)


def _states(model: Checkpoint, recipe: Recipe, layers: range) -> dict[str, Any]:
    """A chunk of a recurrent bundle declares only its own states; any other declares every cache."""
    kinds = model.kinds[layers.start : layers.stop] if recipe.has("recurrent_state") else model.kinds
    shapes = {cache_name(model, kind): cache_shape(model, recipe, kind) for kind in (SLIDING, FULL) if kind in kinds}
    for number, kind in enumerate(kinds):
        if kind == LINEAR:
            shapes |= delta_states(model, number)
    return {name: state(shape) for name, shape in shapes.items()}


def _embed(model: Checkpoint, ids: Var) -> dict[str, Var]:
    hidden = idioms.lookup(idioms.weight(model, EMBEDDINGS), ids, 0)
    if model.is_gemma:
        hidden = mb.mul(x=hidden, y=half(model.hidden**0.5))
    width = model.config.get("hidden_size_per_layer_input")
    if not width:
        return {"hidden_states": hidden}
    layers = len(model.kinds)
    own = mb.mul(x=idioms.lookup(idioms.weight(model, "embed_tokens_per_layer"), ids, 0), y=half(width**0.5))
    projected = mb.mul(x=mb.linear(x=hidden, weight=idioms.weight(model, "per_layer_model_projection")), y=half(model.hidden**-0.5))
    projected = named_norm(model, "per_layer_projection_norm", mb.reshape(x=projected, shape=[1, -1, layers, width]))
    summed = mb.add(x=mb.reshape(x=projected, shape=[1, -1, layers * width]), y=own)
    return {"hidden_states": hidden, "per_layer_inputs": mb.mul(x=summed, y=half(0.5**0.5))}


def _layers(model: Checkpoint, recipe: Recipe, layers: range, inputs: Mapping[str, Var], rotating: bool) -> Var:
    kinds = model.kinds[layers.start : layers.stop]
    attention = {kind: Attention(model, recipe, kind, inputs, rotating) for kind in (SLIDING, FULL) if kind in kinds}
    hidden = inputs["hidden_states"]
    for layer, kind in zip(layers, kinds, strict=True):
        name = f"layers.{layer}"
        x = named_norm(model, f"{name}.input_layernorm", hidden)
        if kind == LINEAR:
            mixed = delta_net(model, layer, x, *(inputs[key] for key in delta_states(model, layer - layers.start)))
        else:
            mixed = attention[kind](layer, x)
        if model.is_gemma:
            hidden = mb.add(x=hidden, y=named_norm(model, f"{name}.post_attention_layernorm", mixed))
            fed = _feed_forward(model, name, named_norm(model, f"{name}.pre_feedforward_layernorm", hidden))
            hidden = mb.add(x=hidden, y=named_norm(model, f"{name}.post_feedforward_layernorm", fed))
        else:
            hidden = mb.add(x=hidden, y=mixed)
            hidden = mb.add(x=hidden, y=_feed_forward(model, name, named_norm(model, f"{name}.post_attention_layernorm", hidden)))
        if "per_layer_inputs" in inputs:
            hidden = _add_layer_input(model, layer, hidden, inputs["per_layer_inputs"])
    return hidden


def _activation(model: Checkpoint, x: Var) -> Var:
    return mb.gelu(x=x, mode="TANH_APPROXIMATION") if model.is_gemma else mb.silu(x=x)


def _feed_forward(model: Checkpoint, name: str, x: Var) -> Var:
    channels = idioms.to_channels(x)
    gate, up = (project(model, f"{name}.mlp.{part}_proj", channels) for part in ("gate", "up"))
    return idioms.from_channels(project(model, f"{name}.mlp.down_proj", mb.mul(x=_activation(model, gate), y=up)))


def _add_layer_input(model: Checkpoint, layer: int, hidden: Var, per_layer_inputs: Var) -> Var:
    name = f"layers.{layer}"
    width = model.config["hidden_size_per_layer_input"]
    gate = _activation(model, mb.linear(x=hidden, weight=idioms.weight(model, f"{name}.per_layer_input_gate")))
    gated = mb.mul(x=gate, y=cut(per_layer_inputs, -1, layer * width, (layer + 1) * width))
    extra = mb.linear(x=gated, weight=idioms.weight(model, f"{name}.per_layer_projection"))
    hidden = mb.add(x=hidden, y=named_norm(model, f"{name}.post_per_layer_input_norm", extra))
    return mb.mul(x=hidden, y=half(model.weights[f"{name}.layer_scalar"]))


def _head(model: Checkpoint, recipe: Recipe, hidden: Var) -> dict[str, Var]:
    channels = idioms.to_channels(hidden)
    slices = []
    for stop, width in zip(np.cumsum(recipe.head_widths), recipe.head_widths, strict=True):
        logits = idioms.from_channels(mb.conv(x=channels, weight=_head_rows(model, stop - width, stop)))
        if cap := model.config.get("final_logit_softcapping"):
            logits = mb.mul(x=mb.tanh(x=mb.real_div(x=logits, y=half(cap))), y=half(cap))
        slices.append(logits)
    if recipe.has("argmax_in_model"):
        return _winners(slices)
    return {"logits": slices[0]} if len(slices) == 1 else {f"logits{number}": logits for number, logits in enumerate(slices, 1)}


def _head_rows(model: Checkpoint, start: int, stop: int) -> Any:
    if whole := model.palettized.get(HEAD):
        return Palettized(whole.indices[start:stop], whole.palettes[start // ROWS_PER_PALETTE : stop // ROWS_PER_PALETTE]).variable(2)
    return half(model.weights[HEAD][start:stop, :, None, None])


def _winners(slices: list[Var]) -> dict[str, Var]:
    widest = max(logits.shape[-1] for logits in slices)
    padded = [mb.pad(x=logits, pad=[0, widest - logits.shape[-1]], constant_val=half(-np.inf)) for logits in slices]
    rows = mb.squeeze(x=mb.concat(values=padded, axis=1), axes=[0])
    best = mb.reduce_argmax(x=rows, axis=-1, keep_dims=True)
    values = mb.gather_along_axis(x=rows, indices=best, axis=-1)
    return {"argmax_idx": mb.squeeze(x=best, axes=[1]), "argmax_val": mb.squeeze(x=values, axes=[1])}
