"""Palettized weights: choose the palettes, expand them, and put them in a graph."""

from dataclasses import dataclass

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var, types

from .program import Array

ROWS_PER_PALETTE = 8
# After this many rounds the palettized tiny Llama has a greedy reply with no special token and no near tie.
K_MEANS_ROUNDS = 4


def narrow(values: Array, dtype: str) -> Array:
    """Tag integers with a MIL type, which may be narrower than a byte."""
    return values.astype(types.nptype_from_builtin(types.string_to_builtin(dtype)))


@dataclass(frozen=True)
class Palettized:
    """A matrix of indices, and scalar palettes of shape [row groups, column groups, entries]."""

    indices: Array
    palettes: Array

    def dense(self) -> Array:
        """The matrix that the indices stand for."""
        rows, columns = np.indices(self.indices.shape)
        height, width = np.array(self.indices.shape) // self.palettes.shape[:2]
        return self.palettes[rows // height, columns // width, self.indices]

    def variable(self, extra_axes: int = 0) -> Var:
        """The iOS 18 op, with trailing axes of size 1 for convolution weights."""
        ones = (1,) * extra_axes
        entries = self.palettes.shape[2]
        indices = narrow(self.indices.reshape(self.indices.shape + ones), f"uint{entries.bit_length() - 1}")
        return mb.constexpr_lut_to_dense(indices=indices, lut=self.palettes.reshape(*self.palettes.shape[:2], *ones, entries, 1))


def palettize(matrix: Array, bits: int) -> Palettized:
    """Fit an fp16 palette to each group of rows by k-means, starting from quantiles."""
    indices = []
    palettes = []
    for group in matrix.astype(np.float64).reshape(len(matrix) // ROWS_PER_PALETTE, -1):
        centres = np.quantile(group, (np.arange(1 << bits) + 0.5) / (1 << bits))
        for _ in range(K_MEANS_ROUNDS):
            nearest = abs(group[:, None] - centres).argmin(1)
            counts = np.bincount(nearest, minlength=1 << bits)
            centres = np.where(counts > 0, np.bincount(nearest, group, 1 << bits) / np.maximum(counts, 1), centres)
        palettes.append(centres.astype(np.float16))
        indices.append(abs(group[:, None] - palettes[-1]).argmin(1))
    return Palettized(np.reshape(indices, matrix.shape), np.array(palettes)[:, None])
