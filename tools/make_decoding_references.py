"""Write what Transformers does with a tiny model whose generation config or tokenizer config was edited.

    make_decoding_references.py tests/fixtures/tiny tests/fixtures/decoding.json

It needs torch and transformers.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = [11, 42, 7, 42, 13]
NEW_TOKENS = 8
# A step whose two best logits are closer than this could be decided by rounding.
LEAST_MARGIN = 0.02
TEXT = "a<|label|>b <mill> c<stone>d<pad><image><think>e"
Edits = dict[str, dict[str, Any]]


@contextmanager
def edited(model: Path, edits: Edits) -> Iterator[Path]:
    """A copy of a model in which some files have more keys."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(model, Path(folder) / "model"))
        for name, keys in edits.items():
            path = copy / name
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
        yield copy


def greedy(model: Path, config: dict[str, Any]) -> list[int]:
    with edited(model, {"generation_config.json": config}) as copy:
        network: Any = AutoModelForCausalLM.from_pretrained(copy, dtype=torch.float32)
    limit = {} if "max_new_tokens" in config else {"max_new_tokens": NEW_TOKENS}
    output = network.generate(torch.tensor([PROMPT]), output_scores=True, return_dict_in_generate=True, **limit)
    for scores in output.scores:
        best, second = scores[0].topk(2).values
        assert best - second > LEAST_MARGIN, f"{config} has a narrow margin; change the prompt"
    return list(output.sequences[0, len(PROMPT):].tolist())


def generation_cases(model: Path) -> list[dict[str, Any]]:
    plain = greedy(model, {})
    configs: list[dict[str, Any]] = [
        {},
        {"suppress_tokens": [plain[2], 99999]},
        {"begin_suppress_tokens": [plain[0]]},
        {"bad_words_ids": [plain[1:3]]},
        {"sequence_bias": [[[PROMPT[-1], 5], 50.0]]},
        {"sequence_bias": [[[42], 50.0]], "no_repeat_ngram_size": 2},
        {"eos_token_id": plain[1]},
        {"eos_token_id": plain[1], "min_new_tokens": 3},
        {"eos_token_id": plain[1], "min_length": len(PROMPT) + 2},
        {"max_new_tokens": 3},
    ]
    return [{"config": config, "ids": greedy(model, config)} for config in configs]


def tokenizer_cases(model: Path) -> list[dict[str, Any]]:
    def token(content: str, **flags: bool) -> dict[str, Any]:
        return {"content": content, "special": False, "normalized": False} | flags

    listed = {"513": token("<mill>", lstrip=True, rstrip=True), "512": token("<|label|>"), "514": token("<stone>", special=True)}
    variants: list[Edits] = [
        {"tokenizer_config.json": {"added_tokens_decoder": listed}},
        {"tokenizer_config.json": {"added_tokens_decoder": {"600": token("<mill>"), "700": token("<pad>")}, "pad_token": "<pad>"}},
        {"tokenizer_config.json": {"pad_token": "<pad>", "image_token": "<image>", "additional_special_tokens": ["<stone>"]}},
        {"added_tokens.json": {"<stone>": 513, "<mill>": 512}, "special_tokens_map.json": {"pad_token": "<stone>"}},
    ]
    cases = []
    for edits in variants:
        with edited(model, edits) as copy:
            cases.append({"edits": edits, "ids": AutoTokenizer.from_pretrained(copy).encode(TEXT, add_special_tokens=False)})
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tiny", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    references = {
        "prompt": PROMPT,
        "generation": generation_cases(args.tiny / "llama"),
        "text": TEXT,
        "tokenizers": tokenizer_cases(args.tiny / "qwen3"),
    }
    args.out.write_text(json.dumps(references) + "\n")


if __name__ == "__main__":
    main()
