"""The gated DeltaNet layer of Qwen3.5, with its recurrence unrolled over the tokens of a call."""

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from . import idioms
from .checkpoint import Checkpoint
from .idioms import cut, half, project, split_heads
from .program import Shape


def delta_states(model: Checkpoint, number: int) -> dict[str, Shape]:
    """The convolution and matrix states of a chunk's layer. Each chunk numbers from 0, so names recur between chunks."""
    key_heads = model.config["linear_num_key_heads"]
    heads = model.config["linear_num_value_heads"]
    key_dim = model.config["linear_key_head_dim"]
    value_dim = model.config["linear_value_head_dim"]
    return {
        f"conv_state_{number}": (1, 2 * key_heads * key_dim + heads * value_dim, model.config["linear_conv_kernel_dim"] - 1),
        f"delta_state_{number}": (1, heads, key_dim, value_dim),
    }


def delta_net(model: Checkpoint, layer: int, x: Var, conv_state: Var, matrix_state: Var) -> Var:
    """Mix the normed [1, T, H] input of a layer, and advance both states."""
    name = f"layers.{layer}.linear_attn"
    key_heads = model.config["linear_num_key_heads"]
    _, heads, key_dim, value_dim = matrix_state.shape
    channels = mb.transpose(x=x, perm=[0, 2, 1])
    mixed = _causal_conv(model, f"{name}.conv1d", project(model, f"{name}.in_proj_qkv", channels), conv_state)
    query, key, value = mb.split(x=mixed, split_sizes=[key_heads * key_dim, key_heads * key_dim, heads * value_dim], axis=1)
    query, key = (idioms.repeat_heads(_l2_norm(split_heads(part, key_heads)), heads) for part in (query, key))
    gate, step, beta = (split_heads(project(model, f"{name}.in_proj_{part}", channels), heads) for part in "zab")
    step = mb.softplus(x=mb.add(x=step, y=half(model.weights[f"{name}.dt_bias"][:, None, None])))
    decay = mb.exp(x=mb.mul(x=step, y=half(-np.exp(model.weights[f"{name}.A_log"])[:, None, None])))
    query = mb.mul(x=query, y=half(key_dim**-0.5))
    read = _delta_rule(matrix_state, query, key, split_heads(value, heads), decay, mb.sigmoid(x=beta))
    gated = mb.mul(x=idioms.rms_norm(read, model.epsilon, model.weights[f"{name}.norm"]), y=mb.silu(x=gate))
    return mb.linear(x=idioms.join_heads(gated), weight=idioms.weight(model, f"{name}.out_proj"))


def _causal_conv(model: Checkpoint, name: str, x: Var, state: Var) -> Var:
    extended = mb.concat(values=[mb.read_state(input=state), x], axis=-1)
    mb.coreml_update_state(state=state, value=cut(extended, -1, x.shape[-1], extended.shape[-1]))
    return mb.silu(x=mb.conv(x=extended, weight=half(model.weights[name]), groups=x.shape[1]))


def _l2_norm(x: Var) -> Var:
    return mb.mul(x=x, y=mb.rsqrt(x=mb.reduce_sum_square(x=x, axes=[-1], keep_dims=True), epsilon=half(1e-6)))


def _delta_rule(state: Var, *sequences: Var) -> Var:
    """The delta rule over queries, keys, values, decays and betas, each [1, heads, T, width]."""
    matrix = mb.read_state(input=state)
    outputs = []
    for token in range(sequences[0].shape[2]):
        query, key, value, decay, beta = (cut(sequence, 2, token, token + 1) for sequence in sequences)
        matrix = mb.mul(x=matrix, y=decay)
        correction = mb.mul(x=mb.sub(x=value, y=mb.matmul(x=key, y=matrix)), y=beta)
        matrix = mb.add(x=matrix, y=mb.matmul(x=key, y=correction, transpose_x=True))
        outputs.append(mb.matmul(x=query, y=matrix))
    mb.coreml_update_state(state=state, value=matrix)
    return mb.concat(values=outputs, axis=2)
