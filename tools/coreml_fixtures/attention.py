"""Attention layers and their caches. A cache holds the keys of its layers and then their values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from . import idioms
from .checkpoint import FULL, SLIDING, Checkpoint
from .idioms import cut, half, named_norm, project, split_heads
from .program import Shape
from .recipes import CONTEXT, Recipe


def cache_name(model: Checkpoint, kind: str) -> str:
    """The state that holds the keys and values of a kind of layer."""
    return "model_model_kv_cache_" + ({FULL: "global", SLIDING: "local"}[kind] if model.is_gemma else "0")


def cache_shape(model: Checkpoint, recipe: Recipe, kind: str) -> Shape:
    """A rotating cache is as long as the window."""
    length = model.window if kind == SLIDING and recipe.has("split_rotate") else recipe.cache_length
    return 2 * len(model.cache_owners(kind)), model.kv_heads, length, model.head_dim(kind)


class Attention:
    """The attention layers of one kind within one function, which share rotary tables, a mask and a cache."""

    def __init__(self, model: Checkpoint, recipe: Recipe, kind: str, inputs: Mapping[str, Var], rotating: bool) -> None:
        self.model = model
        self.kind = kind
        self.inputs = inputs
        self.shifts = rotating and kind == SLIDING
        self.tokens: int = inputs["position_ids"].shape[0]
        self.cache = inputs[cache_name(model, kind)]
        self.length: int = self.cache.shape[2]
        self.contents = mb.read_state(input=self.cache)
        positions = inputs["current_pos" if recipe.version == "0.3.4" and self.tokens == 1 else "position_ids"]
        angles = model.rope_angles(kind, CONTEXT)[None]
        cos = idioms.lookup(half(np.cos(angles)), positions, 1)
        sin = mb.gather(x=half(np.sin(angles)), indices=mb.cast(x=positions, dtype="uint16"), axis=1)
        self.tables = [mb.reshape(x=table, shape=[1, 1, self.tokens, -1]) for table in (cos, sin)]
        self.mask = self._mask()

    def __call__(self, layer: int, x: Var) -> Var:
        """Attend from the normed [1, T, H] input of a layer."""
        model = self.model
        name = f"layers.{layer}.self_attn"
        width = self.model.head_dim(self.kind)
        channels = idioms.to_channels(x)
        query = split_heads(project(model, f"{name}.q_proj", channels), model.heads)
        gate = None
        if query.shape[-1] > width:
            query, gate = mb.split(x=query, num_splits=2, axis=-1)
        keys, values = (idioms.repeat_heads(cached, model.heads) for cached in self._keys_and_values(layer, channels))
        scores = mb.matmul(x=self._positioned(f"{name}.q_norm", query), y=keys, transpose_y=True)
        scores = mb.add(x=mb.mul(x=scores, y=half(model.attention_scale(self.kind))), y=self.mask)
        mixed = mb.matmul(x=idioms.spelled_softmax(scores) if model.family == "llama" else mb.softmax(x=scores, axis=-1), y=values)
        joined = idioms.join_heads(mixed if gate is None else mb.mul(x=mixed, y=mb.sigmoid(x=gate)))
        if model.family == "llama":
            return mb.linear(x=joined, weight=idioms.weight(model, f"{name}.o_proj"))
        return mb.transpose(x=project(model, f"{name}.o_proj", mb.transpose(x=joined, perm=[0, 2, 1])), perm=[0, 2, 1])

    def _positioned(self, norm: str, x: Var) -> Var:
        return idioms.rotate(named_norm(self.model, norm, x) if norm in self.model.weights else x, *self.tables)

    def _mask(self) -> Var:
        causal = self.inputs["causal_mask"]
        if self.shifts:
            return self._window_mask(mb.add(x=self.inputs["current_pos"], y=np.arange(-self.length, self.tokens, dtype=np.int32)))
        if self.length < CONTEXT:
            return cut(causal, -1, 0, self.length)
        if self.kind == SLIDING:
            return mb.add(x=causal, y=self._window_mask(np.arange(CONTEXT, dtype=np.int32)))
        return causal

    def _window_mask(self, key_positions: Any) -> Var:
        age = mb.sub(x=mb.expand_dims(x=self.inputs["position_ids"], axes=[1]), y=key_positions)
        visible = mb.logical_and(x=mb.greater_equal(x=age, y=0), y=mb.less(x=age, y=self.model.window))
        return mb.select(cond=visible, a=half(np.zeros(visible.shape)), b=half(-np.inf))

    def _keys_and_values(self, layer: int, channels: Var) -> list[Var]:
        """Store the layer's new keys and values, and return all that it attends to. A sharing layer reads the last owner's."""
        model = self.model
        name = f"layers.{layer}.self_attn"
        owners = self.model.cache_owners(self.kind)
        slot = owners.index(min(layer, owners[-1]))
        rows = (slot, len(owners) + slot)
        if layer in owners:
            key, value = (split_heads(project(model, f"{name}.{part}_proj", channels), model.kv_heads) for part in "kv")
            fresh = (self._positioned(f"{name}.k_norm", key), idioms.rms_norm(value, model.epsilon) if model.family == "gemma4" else value)
            if self.shifts:
                return [self._shift_in(row, new) for row, new in zip(rows, fresh, strict=True)]
            for row, new in zip(rows, fresh, strict=True):
                self._store(row, new)
        cached = [cut(self.contents, 0, row, row + 1) for row in rows]
        return [cut(part, 2, 0, CONTEXT) for part in cached] if self.length > CONTEXT else cached

    def _shift_in(self, row: int, new: Var) -> Var:
        """Append to the window, and return the old window with the new entries: early rows of a batch need all of it."""
        extended = mb.concat(values=[cut(self.contents, 0, row, row + 1), new], axis=2)
        self._write(cut(extended, 2, self.tokens, self.tokens + self.length), [row, 0, 0, 0], [row + 1, 0, self.length, 0])
        return extended

    def _store(self, row: int, new: Var) -> None:
        if "update_mask" in self.inputs:
            update_mask = self.inputs["update_mask"]
            kept = mb.sub(x=half(1), y=mb.reduce_sum(x=update_mask, axes=[-1], keep_dims=True))
            updated = mb.add(x=mb.mul(x=cut(self.contents, 0, row, row + 1), y=kept), y=mb.matmul(x=update_mask, y=new))
            self._write(updated, [row, 0, 0, 0], [row + 1, 0, self.length, 0])
        else:
            start = self.inputs["current_pos"]
            begin = mb.concat(values=[[row], [0], start, [0]], axis=0)
            end = mb.concat(values=[[row + 1], [0], mb.add(x=start, y=self.tokens), [0]], axis=0)
            self._write(new, begin, end)

    def _write(self, update: Var, begin: Any, end: Any) -> None:
        whole = mb.slice_update(x=self.contents, update=update, begin=begin, end=end, end_mask=[False, True, False, True])
        self.contents = mb.coreml_update_state(state=self.cache, value=whole)
