"""Each family's style of tokenizer and chat format, and the training of such a tokenizer."""

import json
from dataclasses import dataclass
from pathlib import Path

import transformers as hf
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from .common import VOCAB, write_json

CORPUS = """The old mill stands where the river bends, and every morning the miller opens the gate so that
water can turn the wheel. Farmers bring wheat, barley and rye from the northern fields; children count
the sacks (12, 345 or 6789 of them) while their parents argue about the weather. What makes the stones
grind so slowly? Nobody knows, but it's said that the system was built by a user who had no assistant
and no model to follow. Travellers write letters in English or another language, describing bright
lanterns, quiet horses, frozen bridges and the smell of fresh bread at the corner café."""
SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class TokenizerStyle:
    """A tokenizer style and its chat format. Without a `split` pattern it is SentencePiece-like."""

    bos: str | None
    stops: tuple[str, ...]
    control: tuple[str, ...]
    template: str
    split: str | None = None
    visible: tuple[str, ...] = ()
    prefix_space: bool = False


def chat_template(opener: str, after_role: str, closer: str, assistant: str = "assistant") -> str:
    """Return a chat template that wraps each message in the given markers."""
    opener, after_role, closer, assistant = map(repr, (opener, after_role, closer, assistant))
    role = f"({assistant} if m['role'] == 'assistant' else m['role'])"
    return (
        f"{{% for m in messages %}}{{{{ {opener} + {role} + {after_role} + m['content'] + {closer} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {opener} + {assistant} + {after_role} }}}}{{% endif %}}"
    )


def qwen(split: str = SPLIT) -> TokenizerStyle:
    """Return the ChatML tokenizer style with the given word-splitting pattern."""
    control = ("<|im_start|>", "<|audio_start|>", "<|audio_end|>", "<|audio_pad|>")
    visible = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<asr_text>")
    template = chat_template("<|im_start|>", "\n", "<|im_end|>\n")
    return TokenizerStyle(None, ("<|im_end|>", "<|endoftext|>"), control, template, split, visible)


BOS = "{{ bos_token }}"
LLAMA = TokenizerStyle(
    "<|begin_of_text|>",
    ("<|eot_id|>", "<|end_of_text|>"),
    ("<|start_header_id|>", "<|end_header_id|>"),
    BOS + chat_template("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"),
    SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
)
MISTRAL = TokenizerStyle(
    "<s>",
    ("</s>",),
    ("[INST]", "[/INST]", "[TOOL_CALLS]"),
    BOS + "{% for m in messages %}{{ ' ' + m['content'] + eos_token if m['role'] == 'assistant'"
    " else '[INST] ' + m['content'] + '[/INST]' }}{% endfor %}",
    prefix_space=True,
)
QWEN35 = qwen(SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"))
GEMMA3 = TokenizerStyle(
    "<bos>", ("<eos>", "<end_of_turn>"), ("<start_of_turn>",), BOS + chat_template("<start_of_turn>", "\n", "<end_of_turn>\n", "model")
)
GEMMA4 = TokenizerStyle(
    "<bos>",
    ("<eos>", "<turn|>"),
    ("<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    BOS + chat_template("<|turn>", "\n", "<turn|>\n", "model"),
)
# Phi-4-mini's, whose words also end where their case changes.
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PHI = TokenizerStyle(
    None,
    ("<|end|>", "<|endoftext|>"),
    ("<|system|>", "<|user|>", "<|assistant|>"),
    chat_template("<|", "|>", "<|end|>"),
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*)(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)


def write_tokenizer(out: Path, style: TokenizerStyle) -> hf.PreTrainedTokenizerFast:
    """Train a BPE tokenizer of exactly VOCAB entries, write it and load it back."""
    control = [*filter(None, [style.bos]), *style.stops, *style.control]
    tok = Tokenizer(models.BPE())
    if style.split:
        tok.normalizer = None if style is LLAMA else normalizers.NFC()
        tok.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(style.split), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
        tok.decoder = decoders.ByteLevel()
        size = VOCAB - len(control) - len(style.visible)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tok.train_from_iterator([CORPUS], trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False))
        tok.model.ignore_merges = style is LLAMA
    else:
        tok.pre_tokenizer = pre_tokenizers.Metaspace()
        reserved = ["<unk>", *control, *(f"<0x{byte:02X}>" for byte in range(256))]
        trainer = trainers.BpeTrainer(vocab_size=VOCAB, special_tokens=reserved, initial_alphabet=["\n"], show_progress=False)
        tok.train_from_iterator(CORPUS.replace("é", "e").splitlines(), trainer)  # leaves é to the byte fallback
        trained = json.loads(tok.to_str())["model"]
        tok = Tokenizer(models.BPE(trained["vocab"], [tuple(m) for m in trained["merges"]], unk_token="<unk>", byte_fallback=True))
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if style.prefix_space:
            tok.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
            steps.append(decoders.Strip(" ", left=1))
        else:
            tok.normalizer = normalizers.Replace(" ", "▁")
        tok.decoder = decoders.Sequence(steps)
        control.append("<unk>")
    tok.add_special_tokens(control)
    tok.add_tokens(list(style.visible))
    if style.bos:
        bos = (style.bos, tok.token_to_id(style.bos))
        tok.post_processor = processors.TemplateProcessing(f"{style.bos} $A", special_tokens=[bos])
    assert tok.get_vocab_size() == VOCAB, "the corpus is too small for the vocabulary"
    tok.save(str(out / "tokenizer.json"), pretty=False)
    write_json(
        out / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": style.bos,
            "eos_token": style.stops[0],
            "additional_special_tokens": control,
            "add_bos_token": bool(style.bos),
            "chat_template": style.template,
        },
    )
    return hf.PreTrainedTokenizerFast.from_pretrained(out)
