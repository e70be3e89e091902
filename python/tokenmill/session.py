"""A sequence whose tokens the caller picks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import _encoding, _native
from .errors import InvalidInputError

if TYPE_CHECKING:
    import numpy.typing as npt

    from ._encoding import Floats


class Session:
    """Feed it tokens or embeddings, read the logits, and pick the next token.

    Sessions share the model's batch and KV cache. A feed returns at once, so those that are fed before any is read run together.
    """

    def __init__(self, native: _native.Session, width: int) -> None:
        self._native = native
        self._width = width

    @property
    def position(self) -> int:
        """The number of positions that have been fed."""
        return self._native.position()

    def feed(self, ids: Iterable[int]) -> None:
        """Appends token ids, exactly as given."""
        self._native.feed(_encoding.token_ids(ids))

    def feed_embeddings(self, rows: npt.ArrayLike) -> None:
        """Appends embeddings in place of tokens, as Transformers' `inputs_embeds`. Each row has the model's width."""
        values, shape = _encoding.float_bytes(rows)
        if shape[-1:] != (self._width,) or any(size != 1 for size in shape[:-2]):
            raise InvalidInputError(f"the embeddings have the shape {shape}; give (positions, {self._width})")
        self._native.feed_embeddings(values)

    def logits(self) -> Floats:
        """Waits for the logit of every token that could come next."""
        return _encoding.floats(self._native.logits())

    def rewind(self, position: int) -> None:
        """Forgets all but the first `position` positions."""
        if position < 0:
            raise InvalidInputError(f"cannot rewind to {position}; give the number of positions to keep")
        self._native.rewind(position)

    def reset(self) -> None:
        """Forgets everything that was fed."""
        self.rewind(0)

    def fork(self) -> Session:
        """A second session that goes on from the same point, and shares the KV cache so far."""
        return Session(self._native.fork(), self._width)
