"""Cases for reductions, normalization, products, convolution and attention."""

from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb

from .cases import Operand, Results, Suite, distinct, ints, reals
from .program import Array, Shape

SUITE = Suite()
case = SUITE.case


def softmax(x: Array, axis: int = -1) -> Array:
    """Softmax along one axis."""
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def standardized(x: Array, axes: Shape, epsilon: float = 1e-5) -> Array:
    """Zero mean and unit variance over the axes."""
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def convolved(x: Array, weight: Array, pad: Any = None, strides: Any = None, dilations: Any = None, groups: int = 1) -> Array:
    """Cross-correlation over any number of spatial axes, with one (before, after) pair of `pad` for each."""
    rank = x.ndim - 2
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    padded = np.pad(x, [(0, 0), (0, 0), *(pad or [(0, 0)] * rank)])
    spans = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    windows = windows[tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))]
    places = "hw"[:rank]
    taps = "ij"[:rank]
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    return np.concatenate([np.einsum(f"nc{places}{taps},oc{taps}->no{places}", *pair) for pair in pairs], 1)


@case(x=reals(2, 3, 4), i=ints([[3, -1, 4], [1, -5, 9]]))
def reductions(x: Operand, i: Operand) -> Results:
    for name in ("sum", "mean", "max", "min", "prod"):
        op = getattr(mb, f"reduce_{name}")
        reference = getattr(np, name)
        yield op(x=x.v, axes=[-1], keep_dims=True), reference(x.n, -1, keepdims=True)
        yield op(x=x.v, axes=[0, 2]), reference(x.n, (0, 2))
    yield mb.reduce_sum(x=x.v, keep_dims=True), x.n.sum(keepdims=True)
    yield mb.reduce_sum_square(x=x.v, axes=[1]), (x.n**2).sum(1)
    yield mb.reduce_l2_norm(x=x.v, axes=[-2, -1], keep_dims=True), np.sqrt((x.n**2).sum((1, 2), keepdims=True))
    yield mb.reduce_sum(x=i.v, axes=[0]), i.n.sum(0)
    yield mb.reduce_max(x=i.v, axes=[1]), i.n.max(1)


@case(x=distinct(2, 3, 5))
def rankings(x: Operand) -> Results:
    yield mb.reduce_argmax(x=x.v, axis=-1), x.n.argmax(-1)
    yield mb.reduce_argmax(x=x.v, axis=1, keep_dims=True), x.n.argmax(1, keepdims=True)
    yield mb.reduce_argmin(x=x.v, axis=0), x.n.argmin(0)
    yield from zip(mb.topk(x=x.v, k=3), (-np.sort(-x.n)[..., :3], np.argsort(-x.n)[..., :3]), strict=True)
    yield from zip(mb.topk(x=x.v, k=2, axis=1, ascending=True), (np.sort(x.n, 1)[:, :2], np.argsort(x.n, 1)[:, :2]), strict=True)


@case(x=reals(3, 4))
def running_sums(x: Operand) -> Results:
    backwards = x.n[:, ::-1].cumsum(1)[:, ::-1]
    yield mb.cumsum(x=x.v, axis=0), x.n.cumsum(0)
    yield mb.cumsum(x=x.v, axis=1, reverse=True), backwards
    yield mb.cumsum(x=x.v, axis=-1, exclusive=True), x.n.cumsum(1) - x.n
    yield mb.cumsum(x=x.v, axis=1, exclusive=True, reverse=True), backwards - x.n


@case(x=reals(2, 3, 4), wide=reals(1, 37, low=90, high=100))
def normalization(x: Operand, wide: Operand) -> Results:
    gamma = reals(4, seed=1)
    beta = reals(4, seed=2)
    plane = reals(3, 4)
    inner = reals(3)
    yield mb.softmax(x=x.v), softmax(x.n)
    yield mb.softmax(x=x.v, axis=1), softmax(x.n, 1)
    yield mb.softmax(x=wide.v, axis=-1), softmax(wide.n)
    yield mb.softmax(x=mb.add(x=x.v, y=np.array([0, -np.inf, 0, -np.inf], np.float32))), softmax(x.n + [0, -np.inf, 0, -np.inf])
    yield mb.layer_norm(x=x.v, axes=[-1], epsilon=0.25), standardized(x.n, (2,), 0.25)
    yield mb.layer_norm(x=x.v, axes=[2], gamma=gamma, beta=beta), standardized(x.n, (2,)) * gamma + beta
    yield mb.layer_norm(x=x.v, axes=[1, 2], gamma=plane), standardized(x.n, (1, 2)) * plane
    yield mb.layer_norm(x=x.v, axes=[1], gamma=inner, beta=-inner), (standardized(x.n, (1,)) - 1) * inner[:, None]


@case(x=reals(2, 3, 37), vector=reals(37))
def linears(x: Operand, vector: Operand) -> Results:
    weight = reals(5, 37)
    bias = reals(5)
    yield mb.linear(x=x.v, weight=weight, bias=bias), x.n @ weight.T + bias
    yield mb.linear(x=vector.v, weight=weight), weight @ vector.n
    yield mb.matmul(x=x.v, y=weight, transpose_y=True), x.n @ weight.T
    yield mb.matmul(x=x.v, y=weight.T.copy()), x.n @ weight.T
    yield mb.matmul(x=weight, y=x.v, transpose_y=True), weight @ x.n.swapaxes(1, 2)
    yield mb.matmul(x=vector.v, y=weight.T.copy()), weight @ vector.n


@case(a=reals(2, 1, 3, 4), b=reals(3, 4, 2), c=reals(2, 3), d=reals(3, 37))
def matmuls(a: Operand, b: Operand, c: Operand, d: Operand) -> Results:
    yield mb.matmul(x=a.v, y=b.v), a.n @ b.n
    yield mb.matmul(x=a.v, y=a.v, transpose_x=True), a.n.swapaxes(2, 3) @ a.n
    yield mb.matmul(x=b.v, y=b.v, transpose_y=True), b.n @ b.n.swapaxes(1, 2)
    yield mb.matmul(x=a.v, y=c.v, transpose_x=True, transpose_y=True), a.n.swapaxes(2, 3) @ c.n.T
    yield mb.matmul(x=c.v, y=d.v), c.n @ d.n
    yield mb.matmul(x=d.v, y=d.v, transpose_y=True), d.n @ d.n.T


@case(x=reals(2, 4, 7))
def conv_rank3(x: Operand) -> Results:
    point = reals(3, 4, 1)
    wide = reals(2, 4, 3)
    depthwise = reals(4, 1, 4)
    bias = reals(3)
    yield mb.conv(x=x.v, weight=point, bias=bias), convolved(x.n, point) + bias[:, None]
    yield mb.conv(x=x.v, weight=point, strides=[2]), convolved(x.n, point, strides=[2])
    yield mb.conv(x=x.v, weight=wide, dilations=[2]), convolved(x.n, wide, dilations=[2])
    yield mb.conv(x=x.v, weight=depthwise, groups=4, pad_type="custom", pad=[3, 0]), convolved(x.n, depthwise, [(3, 0)], groups=4)
    yield mb.conv(x=x.v, weight=depthwise, groups=4, pad_type="same"), convolved(x.n, depthwise, [(1, 2)], groups=4)
    yield mb.conv(x=x.v, weight=depthwise, groups=4, pad_type="same_lower"), convolved(x.n, depthwise, [(2, 1)], groups=4)


@case(x=reals(1, 4, 5, 6))
def conv_rank4(x: Operand) -> Results:
    point = reals(2, 4, 1, 1)
    full = reals(3, 4, 3, 3)
    grouped = reals(6, 2, 2, 3)
    depthwise = reals(4, 1, 3, 3)
    bias = reals(3)
    yield mb.conv(x=x.v, weight=point), convolved(x.n, point)
    padded = convolved(x.n, full, [(1, 1), (0, 2)], [2, 2]) + bias[:, None, None]
    yield mb.conv(x=x.v, weight=full, bias=bias, strides=[2, 2], pad_type="custom", pad=[1, 1, 0, 2]), padded
    yield mb.conv(x=x.v, weight=full, strides=[2, 2], pad_type="same"), convolved(x.n, full, [(1, 1), (0, 1)], [2, 2])
    yield mb.conv(x=x.v, weight=full, dilations=[2, 1], pad_type="same"), convolved(x.n, full, [(2, 2), (1, 1)], dilations=[2, 1])
    yield mb.conv(x=x.v, weight=grouped, groups=2, strides=[1, 3]), convolved(x.n, grouped, strides=[1, 3], groups=2)
    yield mb.conv(x=x.v, weight=depthwise, groups=4), convolved(x.n, depthwise, groups=4)


@case(q=reals(1, 2, 3, 4), k=reals(1, 2, 5, 4), v=reals(1, 2, 5, 3), bias=reals(1, 1, 3, 5), keep=ints(np.tri(3, 5, 1)))
def attention(q: Operand, k: Operand, v: Operand, bias: Operand, keep: Operand) -> Results:
    scores = q.n @ k.n.swapaxes(2, 3) / 2
    attend = mb.scaled_dot_product_attention
    yield attend(query=q.v, key=k.v, value=v.v), softmax(scores) @ v.n
    yield attend(query=q.v, key=k.v, value=v.v, attn_mask=bias.v), softmax(scores + bias.n) @ v.n
    yield attend(query=q.v, key=k.v, value=v.v, attn_mask=mb.cast(x=keep.v, dtype="bool")), softmax(np.where(keep.n, scores, -np.inf)) @ v.n
