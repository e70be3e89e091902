"""Cases for ops that move, select or create elements."""

from collections.abc import Callable
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb

from .cases import Operand, Results, Suite, distinct, ints, reals
from .program import Array

SUITE = Suite()
case = SUITE.case
T = True
F = False
COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "update": lambda _, new: new,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def replaced(data: Array, where: Any, update: Any) -> Array:
    """A copy of `data` with one assignment applied."""
    result = data.copy()
    result[where] = update
    return result


def scattered(data: Array, places: list[Any], updates: Any, mode: str) -> Array:
    """Combine the updates into their places one after another."""
    for place, update in zip(places, updates, strict=True):
        data = replaced(data, place, COMBINE[mode](data[place], update))
    return data


@case(x=distinct(2, 3, 4), u=distinct(1, 3, 1, 2))
def reshapes(x: Operand, u: Operand) -> Results:
    yield mb.reshape(x=x.v, shape=[4, -1]), x.n.reshape(4, 6)
    yield mb.reshape(x=x.v, shape=[0, -1, 2]), x.n.reshape(2, 6, 2)
    yield mb.transpose(x=x.v, perm=[2, 0, 1]), x.n.transpose(2, 0, 1)
    yield mb.transpose(x=x.v, perm=[0, -1, -2]), x.n.transpose(0, 2, 1)
    yield mb.expand_dims(x=x.v, axes=[0, -1]), x.n[None, ..., None]
    yield mb.expand_dims(x=x.v, axes=[3, 1]), x.n[:, None, :, None]
    yield mb.squeeze(x=u.v), u.n.squeeze()
    yield mb.squeeze(x=u.v, axes=[-2]), u.n[:, :, 0]


@case(x=distinct(3, 4, 5))
def slices(x: Operand) -> Results:
    cut = mb.slice_by_index
    yield cut(x=x.v, begin=[1, 0, 2], end=[3, 2, 5]), x.n[1:3, :2, 2:]
    yield cut(x=x.v, begin=[-2, -3, 0], end=[-1, 100, -2]), x.n[-2:-1, -3:, :-2]
    yield cut(x=x.v, begin=[2, 1, 3], end=[0, 3, 0], begin_mask=[T, F, F], end_mask=[T, F, T]), x.n[:, 1:3, 3:]
    yield cut(x=x.v, begin=[0, 1, 0], end=[3, 4, 5], stride=[2, 2, 3]), x.n[::2, 1::2, ::3]
    yield cut(x=x.v, begin=[2, 3, -1], end=[0, 0, 1], stride=[-1, -2, -1]), x.n[2:0:-1, 3:0:-2, -1:1:-1]
    yield cut(x=x.v, begin=[0, 2, 0], end=[1, 0, 0], stride=[1, -1, -2], begin_mask=[F, F, T], end_mask=[F, T, T]), x.n[:1, 2::-1, ::-2]
    yield cut(x=x.v, begin=[1, 0, -1], end=[0, 4, 0], squeeze_mask=[T, F, T]), x.n[1, :, -1]
    yield mb.slice_by_size(x=x.v, begin=[1, 2, 0], size=[2, -1, 3]), x.n[1:3, 2:, :3]
    yield mb.slice_by_size(x=x.v, begin=[-2, 0, -3], size=[1, 2, 2]), x.n[1:2, :2, 2:4]


@case(x=distinct(4, 5), begin=ints([1, 2]), end=ints([3, 5]), u=reals(2, 3))
def slices_with_computed_bounds(x: Operand, begin: Operand, end: Operand, u: Operand) -> Results:
    yield mb.slice_by_index(x=x.v, begin=begin.v, end=end.v), x.n[1:3, 2:5]
    yield mb.slice_by_size(x=x.v, begin=begin.v, size=[3, 2]), x.n[1:4, 2:4]
    yield mb.slice_update(x=x.v, update=u.v, begin=begin.v, end=end.v), replaced(x.n, np.s_[1:3, 2:5], u.n)


@case(x=distinct(4, 5), u=reals(2, 3), row=reals(5))
def slice_updates(x: Operand, u: Operand, row: Operand) -> Results:
    put = mb.slice_update
    yield put(x=x.v, update=u.v, begin=[-2, 1], end=[4, -1]), replaced(x.n, np.s_[-2:, 1:-1], u.n)
    yield put(x=x.v, update=u.v, begin=[3, 2], end=[2, 0], begin_mask=[T, F], end_mask=[F, T]), replaced(x.n, np.s_[:2, 2:], u.n)
    yield put(x=x.v, update=u.v, begin=[1, 0], end=[4, 5], stride=[2, 2]), replaced(x.n, np.s_[1::2, ::2], u.n)
    yield put(x=x.v, update=u.v, begin=[3, 4], end=[1, 1], stride=[-1, -1]), replaced(x.n, np.s_[3:1:-1, 4:1:-1], u.n)
    yield put(x=x.v, update=row.v, begin=[2, 0], end=[0, 5], squeeze_mask=[T, F]), replaced(x.n, 2, row.n)


@case(x=distinct(3, 4), u=reals(1, 4))
def slice_update_keeps_live_values(x: Operand, u: Operand) -> Results:
    doubled = mb.mul(x=x.v, y=2.0)
    view = mb.slice_by_index(x=doubled, begin=[0, 0], end=[2, 4])
    shifted = mb.slice_update(x=doubled, update=view, begin=[1, 0], end=[3, 4])
    yield mb.slice_update(x=shifted, update=u.v, begin=[0, 0], end=[1, 4]), np.concatenate([u.n, 2 * x.n[:2]])
    yield mb.add(x=view, y=1.0), 2 * x.n[:2] + 1


@case(x=distinct(2, 3), y=reals(2, 3), z=reals(2, 1), i=ints([4, 5]))
def joins(x: Operand, y: Operand, z: Operand, i: Operand) -> Results:
    yield mb.concat(values=[x.v, y.v], axis=0), np.concatenate([x.n, y.n])
    yield mb.concat(values=[x.v, z.v, y.v], axis=-1), np.concatenate([x.n, z.n, y.n], -1)
    yield mb.concat(values=[x.v, y.v], axis=1, interleave=True), np.stack([x.n, y.n], 2).reshape(2, 6)
    yield mb.concat(values=[x.v, y.v], axis=0, interleave=True), np.stack([x.n, y.n], 1).reshape(4, 3)
    yield mb.concat(values=[ints([1]), i.v], axis=0), [1, *i.n]
    yield mb.concat(values=[3, mb.reduce_sum(x=i.v), 2], axis=0), [3, i.n.sum(), 2]
    yield mb.stack(values=[x.v, y.v], axis=0), np.stack([x.n, y.n])
    yield mb.stack(values=[x.v, y.v, x.v], axis=-1), np.stack([x.n, y.n, x.n], -1)


@case(x=distinct(2, 6))
def splits(x: Operand) -> Results:
    yield from zip(mb.split(x=x.v, num_splits=3, axis=-1), np.split(x.n, 3, -1), strict=True)
    yield from zip(mb.split(x=x.v, split_sizes=[1, 3, 2], axis=1), np.split(x.n, [1, 4], 1), strict=True)
    yield from zip(mb.split(x=x.v, num_splits=2, axis=0), np.split(x.n, 2), strict=True)


@case(x=distinct(2, 1, 3), y=distinct(1, 3, 4))
def repeats_and_pads(x: Operand, y: Operand) -> Results:
    yield mb.tile(x=x.v, reps=[1, 3, 1]), np.tile(x.n, (1, 3, 1))
    yield mb.tile(x=x.v, reps=[2, 2, 2]), np.tile(x.n, (2, 2, 2))
    yield mb.pad(x=y.v, pad=[1, 2], mode="constant", constant_val=-9.0), np.pad(y.n, [(0, 0), (0, 0), (1, 2)], constant_values=-9)
    yield mb.pad(x=x.v, pad=[1, 0, 0, 1, 0, 0]), np.pad(x.n, [(1, 0), (0, 1), (0, 0)])
    yield mb.pad(x=y.v, pad=[1, 0, 2, 3], mode="reflect"), np.pad(y.n, [(0, 0), (1, 0), (2, 3)], "reflect")
    yield mb.pad(x=y.v, pad=[0, 2, 2, 1], mode="replicate"), np.pad(y.n, [(0, 0), (0, 2), (2, 1)], "edge")
    yield mb.reverse(x=x.v), np.flip(x.n)
    yield mb.reverse(x=y.v, axes=[-1]), y.n[..., ::-1]
    yield mb.reverse(x=x.v, axes=[0, 1]), x.n[::-1]


@case(x=distinct(4, 5), size=ints([2, 3]), i=ints([[0, 3], [2, 1]]))
def constructors(x: Operand, size: Operand, i: Operand) -> Results:
    count = mb.reduce_sum(x=size.v)
    hot = np.eye(4)[i.n]
    yield mb.shape(x=x.v), x.n.shape
    yield mb.range_1d(start=0, end=count, step=2), [0, 2, 4]
    yield mb.range_1d(start=count, end=-2, step=-3), [5, 2, -1]
    yield mb.range_1d(start=3.5, end=mb.cast(x=count, dtype="fp32"), step=0.5), [3.5, 4, 4.5]
    yield mb.fill(shape=size.v, value=1.5), np.full(size.n, 1.5)
    yield mb.fill(shape=[3], value=7), [7, 7, 7]
    yield mb.fill_like(ref_tensor=i.v, value=-2.0), np.full(i.n.shape, -2)
    yield mb.one_hot(indices=i.v, one_hot_vector_size=4), hot
    yield mb.one_hot(indices=i.v, one_hot_vector_size=4, axis=1, on_value=2.0, off_value=-1.0), hot.swapaxes(1, 2) * 3 - 1
    yield mb.band_part(x=x.v, lower=-1, upper=0), np.tril(x.n)
    yield mb.band_part(x=x.v, lower=0, upper=-1), np.triu(x.n)
    yield mb.band_part(x=x.v, lower=1, upper=2), np.triu(np.tril(x.n, 2), -1)


@case(
    x=distinct(2, 3, 4),
    i=ints([[2, 0], [1, 1]]),
    along=ints([[[3, 0], [1, 1], [2, 0]], [[0, 1], [3, 2], [2, 2]]]),
    nd=ints([[1, 2], [0, 1]]),
)
def gathers(x: Operand, i: Operand, along: Operand, nd: Operand) -> Results:
    yield mb.gather(x=x.v, indices=i.v, axis=1), x.n[:, i.n]
    yield mb.gather(x=x.v, indices=i.v, axis=-1), x.n[..., i.n]
    yield mb.gather(x=x.v, indices=1, axis=0), x.n[1]
    yield mb.gather(x=x.v, indices=i.v, axis=1, batch_dims=1), [x.n[b, i.n[b]] for b in range(2)]
    yield mb.gather(x=x.v, indices=i.v, axis=2, batch_dims=1), [x.n[b][:, i.n[b]] for b in range(2)]
    yield mb.gather(x=i.v, indices=[1, 0, 1], axis=0), i.n[[1, 0, 1]]
    yield mb.gather_along_axis(x=x.v, indices=along.v, axis=-1), np.take_along_axis(x.n, along.n, -1)
    yield mb.gather_along_axis(x=nd.v, indices=[[1, 0]], axis=0), np.take_along_axis(nd.n, ints([[1, 0]]), 0)
    yield mb.gather_nd(x=x.v, indices=nd.v), x.n[nd.n[:, 0], nd.n[:, 1]]
    yield mb.gather_nd(x=x.v, indices=nd.v, batch_dims=1), x.n[[0, 1], nd.n[:, 0], nd.n[:, 1]]


@case(x=distinct(3, 4), unique=ints([2, 0]), repeated=ints([1, 3, 1]), rows=reals(2, 4), columns=reals(3, 3))
def scatters(x: Operand, unique: Operand, repeated: Operand, rows: Operand, columns: Operand) -> Results:
    yield mb.scatter(data=x.v, indices=unique.v, updates=rows.v, axis=0, mode="update"), replaced(x.n, unique.n, rows.n)
    for mode in ("add", "sub", "mul", "max", "min"):
        expected = scattered(x.n, [np.s_[:, column] for column in repeated.n], columns.n.T, mode)
        yield mb.scatter(data=x.v, indices=repeated.v, updates=columns.v, axis=-1, mode=mode), expected


@case(x=distinct(3, 4), i=ints([[3, 0], [1, 2], [0, 1]]), u=reals(3, 2), down=ints([[0, 2, 1, 1], [0, 1, 1, 2]]), rows=reals(2, 4))
def scatters_along_axis(x: Operand, i: Operand, u: Operand, down: Operand, rows: Operand) -> Results:
    places = [(row, column) for (row, _), column in np.ndenumerate(i.n)]
    for mode in ("update", "mul"):
        yield mb.scatter_along_axis(data=x.v, indices=i.v, updates=u.v, axis=-1, mode=mode), scattered(x.n, places, u.n.ravel(), mode)
    places = [(row, column) for (_, column), row in np.ndenumerate(down.n)]
    yield mb.scatter_along_axis(data=x.v, indices=down.v, updates=rows.v, axis=0, mode="add"), scattered(x.n, places, rows.n.ravel(), "add")


@case(
    x=distinct(2, 3, 2), unique=ints([[1, 2], [0, 0]]), repeated=ints([[1, 0, 1], [0, 2, 0], [1, 0, 1]]), rows=reals(2, 2), items=reals(3)
)
def scatters_nd(x: Operand, unique: Operand, repeated: Operand, rows: Operand, items: Operand) -> Results:
    yield mb.scatter_nd(data=x.v, indices=unique.v, updates=rows.v, mode="update"), replaced(x.n, tuple(unique.n.T), rows.n)
    for mode in ("add", "max"):
        expected = scattered(x.n, [tuple(place) for place in repeated.n], items.n, mode)
        yield mb.scatter_nd(data=x.v, indices=repeated.v, updates=items.v, mode=mode), expected


@case(x=distinct(2, 3, 4), y=reals(4, 1, 3), w=reals(2, 3, 5))
def view_chains(x: Operand, y: Operand, w: Operand) -> Results:
    transposed = mb.transpose(x=x.v, perm=[2, 0, 1])
    t = x.n.transpose(2, 0, 1)
    backwards = mb.slice_by_index(x=transposed, begin=[3, 0, 0], end=[0, 2, 3], stride=[-2, 1, 1])
    tiled = mb.tile(x=y.v, reps=[1, 2, 1])
    yield mb.mul(x=transposed, y=tiled), t * y.n
    yield mb.tanh(x=backwards), np.tanh(t[3:0:-2])
    yield mb.add(x=mb.reshape(x=backwards, shape=[3, 4]), y=1.0), t[3:0:-2].reshape(3, 4) + 1
    yield mb.reshape(x=tiled, shape=[8, 3]), np.tile(y.n, (1, 2, 1)).reshape(8, 3)
    yield mb.reshape(x=transposed, shape=[2, 2, 6]), t.reshape(2, 2, 6)
    yield mb.slice_by_index(x=mb.tile(x=backwards, reps=[1, 1, 2]), begin=[0, 1, 2], end=[2, 2, 5]), np.tile(t[3:0:-2], 2)[:, 1:, 2:5]
    yield mb.matmul(x=backwards, y=w.v), t[3:0:-2] @ w.n
    yield mb.matmul(x=transposed, y=tiled, transpose_y=True), t @ np.tile(y.n, (1, 2, 1)).swapaxes(1, 2)
    yield mb.reduce_sum(x=tiled, axes=[1]), 2 * y.n[:, 0]
    yield mb.concat(values=[backwards, tiled], axis=0), np.concatenate([t[3:0:-2], np.tile(y.n, (1, 2, 1))])


@case(cache=reals(2, 2, 5, 4), q=reals(1, 6, 2, 4))
def grouped_heads(cache: Operand, q: Operand) -> Results:
    layer = mb.squeeze(x=mb.slice_by_index(x=cache.v, begin=[1, 0, 0, 0], end=[2, 2, 5, 4]), axes=[0])
    keys = mb.reshape(x=mb.tile(x=mb.expand_dims(x=layer, axes=[1]), reps=[1, 3, 1, 1]), shape=[1, -1, 5, 4])
    scores = mb.matmul(x=q.v, y=keys, transpose_y=True)
    k = np.repeat(cache.n[1:], 3, 1)
    yield scores, q.n @ k.swapaxes(2, 3)
    yield mb.matmul(x=scores, y=keys), q.n @ k.swapaxes(2, 3) @ k
    cycled = mb.tile(x=mb.expand_dims(x=layer, axes=[0]), reps=[1, 3, 1, 1])
    yield mb.matmul(x=q.v, y=cycled, transpose_y=True), q.n @ np.tile(cache.n[1:], (1, 3, 1, 1)).swapaxes(2, 3)
