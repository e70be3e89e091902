"""A loaded model, and all that it can be asked."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, Self, Unpack

from . import _encoding, _native
from .errors import Error, InvalidInputError, warn
from .options import EmbedSettings, LoadOptions, Prompt, PromptOptions, RerankSettings, Settings, SpeechSettings, StrPath
from .results import ModelInfo, RankedDocument, Reply, Transcript, read_reply, read_transcript
from .session import Session
from .stream import Stream
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy.typing as npt

    from ._encoding import Floats

# Ctrl-C cannot stop the tokenizing of one call, so no call gets more texts than this.
TEXTS_PER_CALL = 4096


def _progress_bar(**options: Any) -> Any:
    # It is slow to import, and most calls show none.
    from tqdm.auto import tqdm

    return tqdm(**options)


@contextmanager
def _download_bars(is_shown: bool) -> Iterator[Callable[[str, int, int], None]]:
    bars: dict[str, Any] = {}

    def show(file: str, done: int, total: int) -> None:
        if file not in bars:
            bars[file] = _progress_bar(desc=file, total=total, unit="B", unit_scale=True, leave=False, disable=not is_shown)
        bars[file].update(done - bars[file].n)

    try:
        yield show
    finally:
        for bar in bars.values():
            bar.close()


class Model:
    """A model that is ready to run. Threads and asyncio tasks may share it, and their requests then share one batch."""

    def __init__(self, model: StrPath = _native.DEFAULT_MODEL, *, progress: bool = True, **options: Unpack[LoadOptions]) -> None:
        """Loads a file, a folder, a name from `tokenmill list`, or a hub name, which is downloaded with a `progress` bar."""
        with _download_bars(progress) as show:
            self._native = _native.Model(model, _encoding.load_options(options), show)
        self.tokenizer = Tokenizer(self._native.tokenizer())
        warn([*self.info.warnings, *self._native.take_warnings()])

    def __repr__(self) -> str:
        return f"Model({self.info.path!r})"

    @property
    def info(self) -> ModelInfo:
        """What the model is, and where it runs."""
        return ModelInfo(**json.loads(self._native.info()))

    def with_adapters(self, *names: str) -> Self:
        """The same model with only these of its LoRA adapters, or with none. It shares the weights and the batch."""
        other = copy.copy(self)
        other._native = self._native.with_adapters(names)
        return other

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Stream:
        """Starts a reply, to read token by token."""
        warn(self._native.take_warnings())
        native = self._native.stream(_encoding.prompt(prompt, settings), _encoding.settings(settings))
        return Stream(native, settings.get("schema"))

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Reply:
        """Waits for a whole reply."""
        return self.stream(prompt, **settings).finish()

    async def generate_async(self, prompt: Prompt, **settings: Unpack[Settings]) -> Reply:
        """As `generate`, without blocking the event loop."""
        stream = self.stream(prompt, **settings)
        async for _ in stream:
            pass
        return stream.finish()

    def generate_batch(self, prompts: Iterable[Prompt], *, progress: bool = True, **settings: Unpack[Settings]) -> list[Reply]:
        """Answers many prompts with continuous batching, in their order. All are checked before any is started."""
        if isinstance(prompts, str):
            raise InvalidInputError("`prompts` must be a list of prompts; for one, use generate")
        batch = self._native.batch(_encoding.settings(settings))
        for index, prompt in enumerate(listed := list(prompts)):
            try:
                batch.add(index, _encoding.prompt(prompt, settings))
            except Error as error:
                raise type(error)(f"prompt {index}: {error}") from None
        replies = {}
        with closing(batch), _progress_bar(total=len(listed), unit="reply", disable=not progress) as bar:
            for index, reply in iter(batch.next, None):
                replies[index] = read_reply(reply, settings.get("schema"))
                bar.update()
        warn(self._native.take_warnings())
        return [replies[index] for index in range(len(listed))]

    def session(self) -> Session:
        """Starts an empty sequence whose tokens you pick."""
        return Session(self._native.session(), self.info.width)

    def logits(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> Floats:
        """The logit of every token that could follow the prompt."""
        return _encoding.floats(self._native.logits(_encoding.prompt(prompt, options), _encoding.settings(options)))

    def score(self, text: str | Iterable[int], *, first: int = 1) -> Floats:
        """The logprob of each token from the index `first` on, given those before it. A text is taken as with `raw`."""
        ids = self.tokenizer.encode_prompt(text, raw=True) if isinstance(text, str) else _encoding.token_ids(text)
        return _encoding.floats(self._native.score(ids, max(first, 0)))

    def embed(self, texts: str | Iterable[str], **settings: Unpack[EmbedSettings]) -> Floats:
        """An array with a row for each text, or for a single string its one vector."""
        if isinstance(texts, str):
            return _encoding.floats(self._native.embed([texts], _encoding.to_json(settings)))
        listed = _encoding.texts(texts, "texts")
        values = bytearray()
        for first in range(0, max(len(listed), 1), TEXTS_PER_CALL):
            try:
                values += self._native.embed(listed[first : first + TEXTS_PER_CALL], _encoding.to_json(settings))
            except Error as error:
                raise type(error)(f"counting from text {first}, {error}" if first else str(error)) from None
        return _encoding.floats(values).reshape(-1, settings.get("dimensions") or self.info.dimensions)

    def rerank(self, query: str, documents: Iterable[str], **settings: Unpack[RerankSettings]) -> list[RankedDocument]:
        """Scores each document's relevance to the query, and returns them with the best first."""
        ranking = self._native.rerank(query, _encoding.texts(documents, "documents"), _encoding.to_json(settings))
        return [RankedDocument(**document) for document in json.loads(ranking)]

    def transcribe(self, audio: StrPath | bytes | npt.ArrayLike, *, rate: int | None = None, **settings: Unpack[SpeechSettings]) -> Transcript:
        """Writes down what is said in a file, the bytes of one, or one channel of samples from -1 to 1 with their `rate`."""
        recording: StrPath | bytes | tuple[bytes, int]
        if isinstance(audio, str | os.PathLike | bytes):
            if rate is not None:
                raise InvalidInputError("`rate` is for samples, and a file has its own; drop it")
            recording = audio
        else:
            samples, shape = _encoding.float_bytes(audio)
            if rate is None or not 0 < rate < 1 << 32 or len(shape) != 1:
                raise InvalidInputError("samples must be an array of one channel, with their `rate`, such as 16000")
            recording = (samples, rate)
        return read_transcript(self._native.transcribe(recording, _encoding.to_json(settings)))
