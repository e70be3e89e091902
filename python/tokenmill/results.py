"""What the methods return."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from .errors import InvalidInputError, warn


@dataclass(frozen=True)
class TokenLogprob:
    """A token that could have come at some position. Its bytes may be part of a character."""

    id: int
    bytes: bytes
    log_probability: float


@dataclass(frozen=True)
class Logprobs:
    """The model's own probabilities at one position, from before any penalty, schema or temperature."""

    chosen: TokenLogprob
    top_logprobs: list[TokenLogprob]


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made. `arguments` is the text of a JSON object."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Token:
    """One generated token, and the text that it made final. Each part of a tool call comes with the index of its call."""

    id: int
    text: str
    reasoning: str
    tool_calls: list[tuple[int, ToolCall]]
    logprobs: Logprobs | None


@dataclass(frozen=True)
class Timings:
    """Where the time of a reply went."""

    cached_tokens: int
    prefill_tokens: int
    prefill_seconds: float
    decode_tokens: int
    decode_seconds: float
    thinking_tokens: int
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True)
class Reply:
    """A finished reply. If it `ends_inside_call`, its last tool call was cut off, and must not be run."""

    text: str
    reasoning: str | None
    tool_calls: list[ToolCall]
    stop_reason: Literal["stop", "length", "context", "cancelled"]
    stop_string: str | None = field(repr=False)
    ends_inside_call: bool = field(repr=False)
    prompt_ids: list[int] = field(repr=False)
    output_ids: list[int] = field(repr=False)
    logprobs: list[Logprobs] = field(repr=False)
    prompt_logprobs: list[Logprobs] = field(repr=False)
    timings: Timings = field(repr=False)
    warnings: list[str] = field(repr=False)
    _schema: Any = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.text

    @cached_property
    def parsed(self) -> Any:
        """The answer to a request with a `schema`: an instance of the pydantic class, or else what the JSON holds."""
        if self._schema is None or self.tool_calls:
            raise InvalidInputError("only an answer to a request with a `schema` can be parsed")
        if self.stop_reason != "stop" or self.stop_string is not None:
            raise InvalidInputError(f"the answer was cut off ({self.stop_reason}), so it is not whole; raise `max_tokens` or drop `stop`")
        return getattr(self._schema, "model_validate_json", json.loads)(self.text)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to a chat. It keeps the reasoning only if there are calls, after which that goes on."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in self.tool_calls
            ]
            if self.reasoning:
                message["reasoning_content"] = self.reasoning
        return message


@dataclass(frozen=True)
class RankedDocument:
    """A document's index among those that were given, and its relevance from 0 to 1."""

    index: int
    score: float
    tokens: int
    was_truncated: bool


@dataclass(frozen=True)
class Word:
    """A word, after any space that comes before it. Its times are in seconds."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    """A stretch of speech. Its times are in seconds, and it has `words` with `word_timestamps`."""

    start: float
    end: float
    text: str
    language: str | None
    log_probability: float
    no_speech_probability: float
    words: list[Word]


@dataclass(frozen=True)
class Transcript:
    """What was said."""

    text: str
    language: str | None
    seconds: float
    segments: list[Segment]
    warnings: list[str]

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ModelInfo:
    """What a model is, and where it runs. `width` is its hidden size, and `dimensions` the length of its embeddings."""

    path: str
    format: str
    family: str
    parameters: int
    layers: int
    width: int
    vocabulary: int
    context: int
    parallel: int
    dimensions: int
    adapters: list[str]
    stop_token_ids: list[int]
    has_chat_template: bool
    can_think: bool
    can_see: bool
    transcribes: bool
    device: str
    kernels: str
    threads: int
    warnings: list[str]


def _read_logprobs(fields: Any) -> Logprobs:
    chosen, *top = (TokenLogprob(token, bytes(spelled), logprob) for token, spelled, logprob in [fields[0], *fields[1]])
    return Logprobs(chosen, top)


def read_token(text: str) -> Token:
    fields = json.loads(text)
    fields["tool_calls"] = [(index, ToolCall(**call)) for index, call in fields["tool_calls"]]
    fields["logprobs"] = fields["logprobs"] and _read_logprobs(fields["logprobs"])
    return Token(**fields)


def read_reply(text: str, schema: Any) -> Reply:
    fields = json.loads(text)
    fields["tool_calls"] = [ToolCall(**call) for call in fields["tool_calls"]]
    for name in ("logprobs", "prompt_logprobs"):
        fields[name] = [_read_logprobs(position) for position in fields[name]]
    fields["timings"] = Timings(**fields["timings"])
    warn(fields["warnings"])
    return Reply(**fields, _schema=schema)


def read_transcript(text: str) -> Transcript:
    fields = json.loads(text)
    fields["segments"] = [Segment(**segment | {"words": [Word(**word) for word in segment["words"]]}) for segment in fields["segments"]]
    warn(fields["warnings"])
    return Transcript(**fields)
