"""Cases for casts, arithmetic, comparisons and activations.

Negative operands of `mod` and halves under `round` are left out: the op reference does not settle them.
"""

import math

import numpy as np
from coremltools.converters.mil import Builder as mb

from .cases import Operand, Results, Suite, ints, reals

SUITE = Suite()
case = SUITE.case
erf = np.vectorize(math.erf)


@case(x=np.array([-2.75, -0.5, 0, 0.1, 1.9, 2049], np.float32), i=ints([-300, -1, 0, 1, 7, 2047]), u=ints([0, 255, 40000]))
def casts(x: Operand, i: Operand, u: Operand) -> Results:
    yield mb.cast(x=x.v, dtype="int32"), np.trunc(x.n)
    yield mb.cast(x=x.v, dtype="bool"), x.n != 0
    yield mb.cast(x=i.v, dtype="fp32"), i.n
    yield mb.cast(x=i.v, dtype="fp16"), i.n
    yield mb.cast(x=mb.cast(x=i.v, dtype="bool"), dtype="fp32"), i.n != 0
    yield mb.cast(x=mb.cast(x=i.v, dtype="int16"), dtype="int32"), i.n
    yield mb.cast(x=mb.cast(x=u.v, dtype="uint16"), dtype="int32"), u.n


@case(x=np.array([0.1, -1.0003, 2049, 2051, 1e-6], np.float32))
def cast_rounds_to_fp16(x: Operand) -> Results:
    yield mb.cast(x=x.v, dtype="fp16"), x.n.astype(np.float16)


@case(x=reals(2, 1, 5), y=reals(3, 1, low=0.25))
def arithmetic(x: Operand, y: Operand) -> Results:
    yield mb.add(x=x.v, y=y.v), x.n + y.n
    yield mb.sub(x=x.v, y=y.v), x.n - y.n
    yield mb.mul(x=x.v, y=y.v), x.n * y.n
    yield mb.real_div(x=x.v, y=y.v), x.n / y.n
    yield mb.floor_div(x=x.v, y=y.v), x.n // y.n
    yield mb.mod(x=mb.abs(x=x.v), y=y.v), abs(x.n) % y.n
    yield mb.pow(x=y.v, y=x.v), y.n**x.n
    yield mb.maximum(x=x.v, y=y.v), np.maximum(x.n, y.n)
    yield mb.minimum(x=x.v, y=y.v), np.minimum(x.n, y.n)


@case(x=reals(37, low=0.25))
def arithmetic_with_scalars(x: Operand) -> Results:
    yield mb.sub(x=1.5, y=x.v), 1.5 - x.n
    yield mb.real_div(x=3.0, y=x.v), 3 / x.n
    yield mb.pow(x=mb.sub(x=x.v, y=1.0), y=2.0), (x.n - 1) ** 2
    yield mb.pow(x=x.v, y=-0.5), x.n**-0.5


@case(x=ints([[-7, -4, 0], [5, 9, 100001]]), y=ints([2, 3, 4]))
def integer_arithmetic(x: Operand, y: Operand) -> Results:
    yield mb.add(x=x.v, y=y.v), x.n + y.n
    yield mb.sub(x=y.v, y=x.v), y.n - x.n
    yield mb.mul(x=x.v, y=y.v), x.n * y.n
    yield mb.floor_div(x=x.v, y=y.v), x.n // y.n
    yield mb.mod(x=mb.abs(x=x.v), y=y.v), abs(x.n) % y.n
    yield mb.maximum(x=x.v, y=y.v), np.maximum(x.n, y.n)
    yield mb.minimum(x=x.v, y=1), np.minimum(x.n, 1)


@case(x=reals(3, 4, low=-1, high=1, step=1), y=reals(4, low=-1, high=1, step=1), i=ints([[1], [2], [3]]))
def comparisons(x: Operand, y: Operand, i: Operand) -> Results:
    for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
        yield getattr(mb, name)(x=x.v, y=y.v), getattr(np, name)(x.n, y.n)
        yield getattr(mb, name)(x=i.v, y=2), getattr(np, name)(i.n, 2)


@case(p=ints([[0], [1]]), q=ints([0, 1, 1]), a=reals(2, 3), b=reals(3))
def logic(p: Operand, q: Operand, a: Operand, b: Operand) -> Results:
    left = mb.cast(x=p.v, dtype="bool")
    right = mb.cast(x=q.v, dtype="bool")
    for name in ("logical_and", "logical_or", "logical_xor"):
        yield getattr(mb, name)(x=left, y=right), getattr(np, name)(p.n, q.n)
    yield mb.logical_not(x=right), q.n == 0
    yield mb.select(cond=left, a=a.v, b=b.v), np.where(p.n, a.n, b.n)
    yield mb.select(cond=right, a=-1.0, b=a.v), np.where(q.n, -1, a.n)
    yield mb.select(cond=right, a=7, b=q.v), np.where(q.n, 7, q.n)


@case(x=np.array([-6.25, -2.75, -1, -0.25, 0, 0.125, 0.75, 1.25, 3, 5.625], np.float32), p=reals(9, low=0.125, high=9))
def unary(x: Operand, p: Operand) -> Results:
    for name in ("exp", "exp2", "abs", "sign", "square", "floor", "ceil", "round", "sin", "cos", "tanh"):
        yield getattr(mb, name)(x=x.v), getattr(np, name)(x.n)
    yield mb.erf(x=x.v), erf(x.n)
    yield mb.identity(x=x.v), x.n
    yield mb.clip(x=x.v, alpha=-1.5, beta=0.5), np.clip(x.n, -1.5, 0.5)
    yield mb.sqrt(x=p.v), np.sqrt(p.n)
    yield mb.log(x=p.v), np.log(p.n)
    yield mb.rsqrt(x=p.v), p.n**-0.5
    yield mb.inverse(x=p.v, epsilon=0.0), 1 / p.n


@case(x=reals(9, low=0.125, high=9))
def unary_with_epsilon(x: Operand) -> Results:
    yield mb.log(x=x.v, epsilon=0.5), np.log(x.n + 0.5)
    yield mb.rsqrt(x=x.v, epsilon=0.5), (x.n + 0.5) ** -0.5
    yield mb.inverse(x=x.v, epsilon=0.5), 1 / (x.n + 0.5)


@case(x=np.array([-30, -6, -2.5, -1, -0.25, 0, 0.5, 1.5, 2.75, 7, 30], np.float32))
def activations(x: Operand) -> Results:
    n = x.n
    yield mb.sigmoid(x=x.v), 1 / (1 + np.exp(-n))
    yield mb.silu(x=x.v), n / (1 + np.exp(-n))
    yield mb.relu(x=x.v), np.maximum(n, 0)
    yield mb.leaky_relu(x=x.v, alpha=0.125), np.where(n < 0, n / 8, n)
    yield mb.softplus(x=x.v), np.logaddexp(n, 0)
    yield mb.gelu(x=x.v, mode="EXACT"), n / 2 * (1 + erf(n / math.sqrt(2)))
    yield mb.gelu(x=x.v, mode="TANH_APPROXIMATION"), n / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (n + 0.044715 * n**3)))
    yield mb.gelu(x=x.v, mode="SIGMOID_APPROXIMATION"), n / (1 + np.exp(-1.702 * n))
