"""Runs language and speech models on your own hardware, from the files in which they were published.

>>> import tokenmill
>>> model = tokenmill.Model("HuggingFaceTB/SmolLM2-360M-Instruct")
>>> for token in model.stream("Why is the sky blue?", max_tokens=64):
...     print(token.text, end="")
"""

from ._native import DEFAULT_MODEL
from ._native import VERSION as __version__
from .errors import (
    ContextOverflowError,
    DownloadError,
    EngineError,
    Error,
    FileError,
    ForkError,
    InvalidInputError,
    ModelError,
    TokenmillWarning,
)
from .model import Model
from .options import Lora
from .results import Logprobs, ModelInfo, RankedDocument, Reply, Segment, Timings, Token, TokenLogprob, ToolCall, Transcript, Word
from .session import Session
from .stream import Stream
from .tokenizer import Tokenizer

__all__ = [
    "DEFAULT_MODEL",
    "ContextOverflowError",
    "DownloadError",
    "EngineError",
    "Error",
    "FileError",
    "ForkError",
    "InvalidInputError",
    "Logprobs",
    "Lora",
    "Model",
    "ModelError",
    "ModelInfo",
    "RankedDocument",
    "Reply",
    "Segment",
    "Session",
    "Stream",
    "Timings",
    "Token",
    "TokenLogprob",
    "Tokenizer",
    "TokenmillWarning",
    "ToolCall",
    "Transcript",
    "Word",
    "__version__",
]
