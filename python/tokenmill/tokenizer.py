"""A model's vocabulary and chat template."""

from collections.abc import Iterable
from typing import Unpack

from . import _encoding, _native
from .options import Prompt, PromptOptions


class Tokenizer:
    """Get it from `Model.tokenizer`."""

    def __init__(self, native: _native.Tokenizer) -> None:
        self._native = native

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        """The ids of a text, with no BOS. Only with `special_tokens` can anything in it become a control token."""
        return self._native.encode(text, special_tokens)

    def decode(self, ids: Iterable[int], *, special_tokens: bool = True) -> str:
        """The text of some ids. Without `special_tokens`, control tokens are left out."""
        return self._native.decode(_encoding.token_ids(ids), special_tokens)

    def encode_prompt(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> list[int]:
        """The ids that the model is given for a prompt, after the chat template."""
        return self._native.encode_prompt(_encoding.prompt(prompt, options), _encoding.settings(options))

    def render(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> str:
        """The same as text, as from Transformers' `apply_chat_template`."""
        return self._native.render(_encoding.prompt(prompt, options), _encoding.settings(options))
