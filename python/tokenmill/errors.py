"""The exceptions and the warning that Tokenmill raises. Each message names the cause and the remedy."""

import sys
import warnings
from collections.abc import Iterable
from types import FrameType


class Error(Exception):
    """The base of all the others."""


class InvalidInputError(Error, ValueError):
    """An argument is wrong, or this model cannot honour it."""


class ContextOverflowError(InvalidInputError):
    """The prompt does not fit in the context."""


class ModelError(Error):
    """The model is damaged, or uses something that is not supported."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class DownloadError(Error):
    """A model could not be fetched from the hub."""


class EngineError(Error, RuntimeError):
    """The machine or the engine could not do the work, as when memory runs out."""


class ForkError(EngineError):
    """The process was forked after a model was loaded."""


class TokenmillWarning(UserWarning):
    """Something was assumed or left out, or a part of a request had no effect."""


def warn(messages: Iterable[str]) -> None:
    """Issues warnings at the line that called this package."""
    for message in messages:
        frame: FrameType | None = sys._getframe()
        level = 1
        while frame and frame.f_globals.get("__package__") == __package__:
            frame, level = frame.f_back, level + 1
        warnings.warn(message, TokenmillWarning, stacklevel=level)
