"""Small fp16 subgraphs, spelled as they come out of ANEMLL's converter."""

from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from .checkpoint import Checkpoint
from .program import Array


def half(value: Any) -> Any:
    """An fp16 scalar or array."""
    return np.asarray(value, np.float16)[()]


def weight(model: Checkpoint, name: str, extra_axes: int = 0) -> Any:
    """A matrix, palettized if the model says so, with trailing axes of size 1."""
    if name in model.palettized:
        return model.palettized[name].variable(extra_axes)
    return half(model.weights[name].reshape(model.weights[name].shape + (1,) * extra_axes))


def cut(x: Var, axis: int, start: int, stop: int) -> Var:
    """A range of one axis; the other axes have masked ends."""
    chosen = np.arange(x.rank) == axis % x.rank
    return mb.slice_by_index(x=x, begin=(chosen * start).tolist(), end=(chosen * stop).tolist(), end_mask=(~chosen).tolist())


def lookup(table: Any, indices: Var, axis: int) -> Var:
    """A gather with 16-bit indices, negative ones wrapped first."""
    wrapped = mb.select(cond=mb.greater_equal(x=indices, y=0), a=indices, b=mb.add(x=indices, y=table.shape[axis]))
    return mb.gather(x=table, indices=mb.cast(x=wrapped, dtype="int16"), axis=axis)


def rms_norm(x: Var, epsilon: float, gain: Array | None = None) -> Var:
    """Beside its negation x has mean zero, which turns a layer norm into an RMS norm."""
    mirrored = mb.concat(values=[x, mb.mul(x=x, y=half(-1))], axis=-1)
    normed = cut(mb.layer_norm(x=mirrored, axes=[-1], epsilon=half(epsilon)), -1, 0, x.shape[-1])
    return normed if gain is None else mb.mul(x=normed, y=half(gain))


def named_norm(model: Checkpoint, name: str, x: Var) -> Var:
    """The model's RMS norm of this name."""
    return rms_norm(x, model.epsilon, model.gain(name))


def to_channels(x: Var) -> Var:
    """[1, T, C] to the [1, C, 1, T] that 1x1 convolutions take."""
    return mb.expand_dims(x=mb.transpose(x=x, perm=[0, 2, 1]), axes=[2])


def from_channels(x: Var) -> Var:
    """[1, C, 1, T] to [1, T, C]."""
    return mb.transpose(x=mb.squeeze(x=x, axes=[2]), perm=[0, 2, 1])


def project(model: Checkpoint, name: str, channels: Var) -> Var:
    """A linear layer as a 1x1 convolution of rank 3 or 4."""
    return mb.conv(x=channels, weight=weight(model, name, channels.rank - 2))


def split_heads(channels: Var, heads: int) -> Var:
    """[1, heads * D, ..., T] to [1, heads, T, D]."""
    return mb.transpose(x=mb.reshape(x=channels, shape=[1, heads, -1, channels.shape[-1]]), perm=[0, 1, 3, 2])


def join_heads(x: Var) -> Var:
    """[1, heads, T, D] to [1, T, heads * D]."""
    return mb.reshape(x=mb.transpose(x=x, perm=[0, 2, 1, 3]), shape=[1, x.shape[2], -1])


def repeat_heads(x: Var, heads: int) -> Var:
    """Repeat each head of [1, groups, T, D] in place until there are `heads`."""
    tiled = mb.tile(x=mb.expand_dims(x=mb.squeeze(x=x, axes=[0]), axes=[1]), reps=[1, heads // x.shape[1], 1, 1])
    return mb.reshape(x=tiled, shape=[1, -1, *x.shape[2:]])


def rotate(x: Var, cos: Var, sin: Var) -> Var:
    """Rotary embedding of as many leading features as the tables have."""
    width = cos.shape[-1]
    if width < x.shape[-1]:
        return mb.concat(values=[rotate(cut(x, -1, 0, width), cos, sin), cut(x, -1, width, x.shape[-1])], axis=-1)
    rotated = mb.concat(values=[mb.mul(x=cut(x, -1, width // 2, width), y=half(-1)), cut(x, -1, 0, width // 2)], axis=-1)
    return mb.add(x=mb.mul(x=x, y=cos), y=mb.mul(x=rotated, y=sin))


def spelled_softmax(x: Var) -> Var:
    """Softmax over the last axis from its five steps, as the Llama graphs have it."""
    weights = mb.exp(x=mb.sub(x=x, y=mb.reduce_max(x=x, axes=[-1], keep_dims=True)))
    return mb.real_div(x=weights, y=mb.reduce_sum(x=weights, axes=[-1], keep_dims=True))
