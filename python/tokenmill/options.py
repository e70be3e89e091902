"""The keyword arguments of the methods. Unless it says otherwise here, each means what its namesake does in the Rust library."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

StrPath: TypeAlias = str | os.PathLike[str]

# An object with `role` and `content`, as in OpenAI's chat API.
Message: TypeAlias = Mapping[str, Any]

# A question for the chat template, a whole chat, or token ids to feed as they are.
Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]


class PillowImage(Protocol):
    def save(self, fp: Any, format: str | None = None) -> None: ...


# A path, the bytes of a file, or an image of Pillow's.
Image: TypeAlias = StrPath | bytes | PillowImage


@dataclass(frozen=True)
class Lora:
    """A LoRA adapter: a PEFT folder, a GGUF adapter or a hub name. Its default name is that of the folder or file."""

    path: StrPath
    scale: float = 1.0
    name: str | None = None


class LoadOptions(TypedDict, total=False):
    """How a model is loaded. Sizes are in bytes."""

    quant: Literal["q8", "q4", "q4_k", "q5_k", "q6_k"] | None
    lora: StrPath | Lora | Sequence[StrPath | Lora] | None
    device: Literal["auto", "cpu", "gpu"]
    kv: Literal["f16", "q8"]
    draft: Literal["auto", "none", "ngram", "mtp"] | StrPath
    context: int | None
    parallel: int | None
    threads: int | None
    memory: int | None
    cache_memory: int | None
    cache_dir_size: int | None
    draft_tokens: int | None
    image_tokens: int | None
    gpu_layers: int | None
    gpu_adapter: int | None
    cache_dir: StrPath | None
    tokenizer: StrPath | None
    chat_template: StrPath | None
    mmproj: StrPath | None
    models_dirs: Sequence[StrPath]
    kernels: str | None
    gpu_kernels: str | None
    coreml_units: Literal["ane", "all", "gpu", "cpu"] | None
    coreml_prefill: Literal["auto", "batch", "pad", "single"]
    offline: bool
    batch_invariant: bool
    private_prompts: bool
    throughput_mode: bool


class PromptOptions(TypedDict, total=False):
    """How a prompt is built.

    `raw` continues a text without the chat template, and `suffix` fills the gap between the prompt and itself. `images` go
    into the last message. `tool_choice` is "auto", "none", "required" or the name of a tool.
    """

    system: str | None
    suffix: str | None
    tool_choice: str | None
    images: Sequence[Image]
    tools: Sequence[Mapping[str, Any]] | None
    think: bool | None
    raw: bool
    continues: bool
    single_tool_call: bool
    variables: Mapping[str, Any]


class Settings(PromptOptions, total=False):
    """How a reply is sampled, and when it ends.

    `schema` is a JSON Schema or a pydantic class, and `grammar` is in GBNF or Lark. `logprobs` is the number of alternatives
    to give for each token. `time_limit` is in seconds.
    """

    max_tokens: int | None
    min_tokens: int | None
    max_thinking_tokens: int | None
    seed: int | None
    top_k: int | None
    repeat_window: int | None
    dry_allowed_length: int | None
    dry_window: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    temperature: float | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    top_n_sigma: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    dry_multiplier: float | None
    dry_base: float | None
    time_limit: float | None
    schema: Mapping[str, Any] | type[Any] | None
    grammar: str | None
    regex: str | None
    cache_salt: str | None
    choices: Sequence[str] | None
    samplers: Sequence[str] | None
    dry_sequence_breakers: Sequence[str] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    allowed_token_ids: Sequence[int] | None
    logit_bias: Mapping[int, float] | None
    min_indent: int
    lenient_schema: bool
    keep_stop_string: bool
    keep_special_tokens: bool
    ignore_eos: bool
    forget: bool


class EmbedSettings(TypedDict, total=False):
    """How texts are embedded."""

    prompt_name: str | None
    input_type: str | None
    dimensions: int | None
    truncate: bool


class RerankSettings(TypedDict, total=False):
    """How documents are scored."""

    instruction: str | None
    max_document_tokens: int | None
    truncate: bool


class SpeechSettings(TypedDict, total=False):
    """How a recording is transcribed."""

    language: str | None
    prompt: str | None
    temperature: float
    max_tokens: int | None
    track: int | None
    translate: bool
    no_fallback: bool
    word_timestamps: bool
