#!/usr/bin/env python3
"""Write tests/fixtures/pre_tokenizers.json: llama.cpp's ids for some texts under each `tokenizer.ggml.pre`.

Llama 3's vocabulary stands in for each model's own.
"""

import argparse
import json
import struct
import subprocess
import tempfile
from pathlib import Path

OUTPUT = Path(__file__).parent.parent / "tests" / "fixtures" / "pre_tokenizers.json"
# There is one name for each pattern and set of flags.
NAMES = [
    "gpt-2",
    "refact",
    "lfm2",
    "glm4",
    "dbrx",
    "qwen2",
    "qwen35",
    "tekken",
    "tekken-num3",
    "gpt-4o",
    "deepseek-v3",
    "kimi-k2",
]
TEXTS = [
    "It's 1234567 o'clock, and WE'LL pay $1,000.50 for McDonald's parseHTTPResponse.",
    "def f(x):\n\n    return x//2  # half\r\n\tpath = 'a/b//c.txt'\n  \n   end   ",
    "Cửa Việt, naïve cafe\u0301, Ελληνικά и Русский, मराठी भाषा, ภาษาไทย",
    "A中文abc测试 中国 的 def。，好\n\n x/y/\n",
    "汉字和English混排，2027年。ひらがなとカタカナ、한국어 🙂🚀",
    "...!!!\n\n(see [1]) ---> .Net 3rd ²³ ½ __init__ 12 345 6789 0",
]


def gguf_string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def with_pre_tokenizer(vocabulary: bytes, name: str) -> bytes:
    key = gguf_string("tokenizer.ggml.pre") + struct.pack("<I", 8)
    return vocabulary.replace(key + gguf_string("llama-bpe"), key + gguf_string(name))


def tokenize(program: Path, model: Path, text: str, *options: str) -> list[int]:
    command = [str(program), "--model", str(model), "--stdin", "--ids", "--no-escape", "--log-disable", *options]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="llama-tokenize")
    parser.add_argument("vocabulary", type=Path, help="llama.cpp's models/ggml-vocab-llama-bpe.gguf")
    args = parser.parse_args()

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "vocabulary.gguf"
        for name in NAMES:
            model.write_bytes(with_pre_tokenizer(args.vocabulary.read_bytes(), name))
            results[name] = {
                "adds_bos": len(tokenize(args.program, model, "a")) == 2,
                "ids": [tokenize(args.program, model, text, "--no-bos") for text in TEXTS],
            }
    OUTPUT.write_text(json.dumps({"texts": TEXTS, "pre_tokenizers": results}, separators=(",", ":")) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
