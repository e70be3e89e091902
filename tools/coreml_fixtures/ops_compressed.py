"""Cases for compressed weights. The fp16 ones use values whose products and sums are exact in fp16."""

from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb

from .cases import Operand, Results, Suite, ints, reals
from .palette import Palettized, narrow
from .program import Array, Shape

SUITE = Suite()
IOS16 = Suite()
case = SUITE.case
WIDTHS = (1, 2, 3, 4, 6, 8)


def integers(shape: Shape, low: int, high: int) -> Array:
    """Reproducible integers from `low` up to but excluding `high`."""
    return np.random.default_rng([high, *shape]).integers(low, high, shape)


def random_palettes(shape: Shape, groups: Shape, bits: int, dtype: Any = np.float16) -> Palettized:
    """Random indices into palettes that hold multiples of 1/16 between -1 and 1, as few of them equal as can be."""
    generator = np.random.default_rng([bits, *groups])
    palettes = [np.resize(generator.permutation(33) - 16, 1 << bits) / 16 for _ in np.ndindex(groups)]
    return Palettized(integers(shape, 0, 1 << bits), np.reshape(palettes, (*groups, -1)).astype(dtype))


def linear_at_each_width(x: Operand, rows: int, row_groups: int) -> Results:
    """One fp16 `linear` for each index width."""
    half = mb.cast(x=x.v, dtype="fp16")
    for bits in WIDTHS:
        weight = random_palettes((rows, x.n.shape[-1]), (row_groups, 1), bits)
        yield mb.linear(x=half, weight=weight.variable()), x.n @ weight.dense().T


@case(x=reals(3, 51, low=-1, high=1, step=0.5))
def lut_linear_unaligned(x: Operand) -> Results:
    yield from linear_at_each_width(x, 6, 2)


@case(x=reals(1, 64, low=-1, high=1, step=0.5))
def lut_linear_aligned(x: Operand) -> Results:
    yield from linear_at_each_width(x, 16, 2)


@case(i=ints([[5, 0, 3]]))
def lut_gather(i: Operand) -> Results:
    for bits in WIDTHS:
        table = random_palettes((6, 7), (3, 1), bits)
        yield mb.gather(x=table.variable(), indices=i.v, axis=0), table.dense()[i.n]
    table = random_palettes((4, 6), (2, 1), 4)
    yield mb.gather(x=table.variable(), indices=i.v, axis=1), table.dense()[:, i.n]


@case(x=reals(2, 12))
def lut_layouts(x: Operand) -> Results:
    for groups in ((1, 1), (1, 3), (2, 2), (4, 1)):
        weight = random_palettes((4, 12), groups, 4, np.float32)
        yield mb.linear(x=x.v, weight=weight.variable()), x.n @ weight.dense().T
    weight = random_palettes((4, 12), (2, 1), 6, np.float32)
    yield mb.conv(x=mb.reshape(x=x.v, shape=[2, 12, 1, 1]), weight=weight.variable(2)), (x.n @ weight.dense().T)[..., None, None]
    yield mb.matmul(x=x.v, y=weight.variable(), transpose_y=True), x.n @ weight.dense().T
    weight = random_palettes((12, 5), (3, 1), 3, np.float32)
    yield mb.matmul(x=x.v, y=weight.variable()), x.n @ weight.dense()
    weight = random_palettes((2, 12), (1, 2), 2, np.float32)
    yield mb.add(x=x.v, y=weight.variable()), x.n + weight.dense()


@case(x=reals(2, 12))
def lut_vectors(x: Operand) -> Results:
    lut = reals(1, 1, 8, 2)
    for axis, shape in ((0, (2, 12)), (1, (4, 6))):
        indices = integers(shape, 0, 8)
        dense = np.moveaxis(lut[0, 0][indices], 2, axis + 1).reshape(4, 12)
        weight = mb.constexpr_lut_to_dense(indices=narrow(indices, "uint3"), lut=lut, vector_axis=axis)
        yield mb.linear(x=x.v, weight=weight), x.n @ dense.T


@case(x=reals(2, 24), i=ints([3, 0]))
def blockwise(x: Operand, i: Operand) -> Results:
    expand = mb.constexpr_blockwise_shift_scale
    signed = integers((4, 24), -8, 8)
    scale = reals(4, 3, low=0.0625, high=1)
    dense = signed * np.repeat(scale, 8, 1)
    weight = expand(data=narrow(signed, "int4"), scale=scale)
    yield mb.linear(x=x.v, weight=weight), x.n @ dense.T
    yield mb.gather(x=weight, indices=i.v, axis=0), dense[i.n]
    unsigned = integers((4, 24), 0, 256)
    scale = reals(2, 2, low=0.0625, high=0.25)
    offset = integers((2, 2), 100, 156)
    dense = (unsigned - np.kron(offset, np.ones((2, 12)))) * np.kron(scale, np.ones((2, 12)))
    yield mb.linear(x=x.v, weight=expand(data=narrow(unsigned, "uint8"), scale=scale, offset=narrow(offset, "uint8"))), x.n @ dense.T
    signed = integers((4, 24), -128, 128)
    scale = reals(4, 1, low=0.0625, high=0.25)
    yield mb.linear(x=x.v, weight=expand(data=narrow(signed, "int8"), scale=scale)), x.n @ (signed * scale).T


@IOS16.case(x=reals(2, 25))
def main(x: Operand) -> Results:
    shape = (5, 25)
    for bits in (1, 2, 4, 6, 8):
        source = random_palettes(shape, (1, 1), bits, np.float32)
        stream = (source.indices.reshape(-1, 1) >> np.arange(bits) & 1).astype(np.uint8)
        packed = np.packbits(stream, bitorder="little")
        weight = mb.constexpr_lut_to_dense(indices=packed, lut=source.palettes[0, 0], shape=np.array(shape, np.uint32))
        yield mb.linear(x=x.v, weight=weight), x.n @ source.dense().T
    expand = mb.constexpr_affine_dequantize
    signed = integers(shape, -128, 128)
    unsigned = integers(shape, 0, 256)
    scale = reals(5, low=0.0625, high=0.25)
    zero = integers((5,), -9, 9)
    weight = expand(quantized_data=narrow(signed, "int8"), zero_point=narrow(zero, "int8"), scale=scale, axis=0)
    yield mb.linear(x=x.v, weight=weight), x.n @ ((signed - zero[:, None]) * scale[:, None]).T
    scale = reals(25, low=0.0625, high=0.25)
    weight = expand(quantized_data=narrow(unsigned, "uint8"), zero_point=np.uint8(128), scale=scale, axis=1)
    yield mb.linear(x=x.v, weight=weight), x.n @ ((unsigned - 128) * scale).T
    weight = expand(quantized_data=narrow(signed, "int8"), zero_point=np.int8(0), scale=np.float32(0.125), axis=0)
    yield mb.linear(x=x.v, weight=weight), x.n @ signed.T / 8
