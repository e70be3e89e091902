#!/usr/bin/env python3
"""Write the first inputs of each fuzz target, from the test fixtures.

Usage: make_fuzz_seeds.py fuzz/corpus
"""

import json
import random
import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from gguf import GGUFReader

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures"
OPS = FIXTURES / "coreml/ops"

# The bytes that each of APR's tensor types takes for so many rows and columns.
APR_SIZES = {
    30: lambda rows, columns: 2 * rows * columns,
    12: lambda rows, columns: rows * -(-columns // 256) * 144,
    128: lambda rows, columns: -(-rows * columns // 32) * 18,
    129: lambda rows, columns: rows * columns + 4,
}


def gguf() -> Iterator[bytes]:
    for path in sorted(FIXTURES.glob("tiny/*/model.gguf")):
        yield path.read_bytes()[: GGUFReader(path).data_offset]
    # Rows of 64 values can be NVFP4, Q2_0 or FP8.
    header = (FIXTURES / "tiny/llama/model.gguf").read_bytes()[: GGUFReader(FIXTURES / "tiny/llama/model.gguf").data_offset]
    for kind in [40, 42, 43]:
        yield header.replace(struct.pack("<IQQI", 2, 64, 96, 1), struct.pack("<IQQI", 2, 64, 96, kind))


def folder() -> Iterator[bytes]:
    for path in sorted(FIXTURES.glob("quantized/*/model.safetensors")):
        config = json.loads(path.with_name("config.json").read_text())
        if (modelopt := path.with_name("hf_quant_config.json")).exists():
            config["quantization_config"] = json.loads(modelopt.read_text())
        yield json.dumps(config).encode() + b"\0" + path.read_bytes()


def apr() -> Iterator[bytes]:
    """The target supplies the weights and the checksums."""
    for family in ["llama", "qwen3", "mistral", "phi3"]:
        model = FIXTURES / "tiny" / family
        config, tokenizer = (json.loads((model / name).read_text()) for name in ["config.json", "tokenizer.json"])
        # A few tokens are enough, and leave the settings a larger share of the mutations.
        tokens = [*"abc", "ab", "<0x00>" if family == "mistral" else "abc", *(token["content"] for token in tokenizer["added_tokens"])]
        settings = {
            key: config.get(key) for key in ["hidden_size", "intermediate_size", "max_position_embeddings", "rope_theta", "rms_norm_eps"]
        }
        settings |= {"architecture": family, "num_layers": config["num_hidden_layers"], "num_heads": config["num_attention_heads"]}
        settings |= {"num_kv_heads": config["num_key_value_heads"], "tokenizer.model_type": "BPE", "tokenizer.eos_token_id": 5}
        metadata = json.dumps(settings | {"tokenizer.vocabulary": tokens, "tokenizer.merges": ["a b"]}).encode()
        weights = (model / "model.safetensors").read_bytes()
        tensors = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
        shapes = {name: tensor["shape"] for name, tensor in tensors.items() if name != "__metadata__"}
        for kind, size_of in APR_SIZES.items():
            index = b""
            offset = 0
            for name, shape in shapes.items():
                size = size_of(*[1, *shape][-2:])
                index += struct.pack(f"<H{len(name)}sBB{len(shape) + 2}Q", len(name), name.encode(), kind, len(shape), *shape, offset, size)
                offset += size
            places = (64, len(metadata), 64 + len(metadata), 64 + len(metadata) + len(index))
            yield struct.pack("<4sHHIQIQQ24x", b"APR\0", 2, 0x400, len(shapes), *places) + metadata + index


def mil_text() -> Iterator[bytes]:
    yield (FIXTURES / "coreml/ios16.mlmodelc/model.mil").read_bytes()
    for function in re.findall(rb"    func .*?-> \(.*?\);", (OPS.with_suffix(".mlmodelc") / "model.mil").read_bytes(), re.DOTALL):
        yield b'program(1.3)\n[buildInfo = dict<string, string>({{"a", "b"}})]\n{\n' + function + b"\n}\n"


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def fields(message: bytes, tag: int) -> Iterator[bytes]:
    """The values with this tag in a protobuf message that has only numbers and messages."""
    at = 0

    def number() -> int:
        nonlocal at
        start = at
        at = 1 + next(end for end in range(start, len(message)) if message[end] < 128)
        return sum((byte & 127) << 7 * place for place, byte in enumerate(message[start:at]))

    while at < len(message):
        key = number()
        length = number()
        if key & 7 == 2:
            at += length
            if key >> 3 == tag:
                yield message[at - length : at]


def mil_proto() -> Iterator[bytes]:
    def field(tag: int, value: bytes) -> bytes:
        return varint(tag << 3 | 2) + varint(len(value)) + value

    for package in [OPS.with_suffix(".mlpackage"), FIXTURES / "coreml/ios16.mlpackage"]:
        [program] = fields((package / "Data/com.apple.CoreML/model.mlmodel").read_bytes(), 502)
        yield from (field(502, field(2, function)) for function in fields(program, 2))


def blob() -> Iterator[bytes]:
    for name in ["ops", "ios16"]:
        yield (FIXTURES / f"coreml/{name}.mlmodelc/weights/weight.bin").read_bytes()[:2048]


def disk_cache() -> Iterator[bytes]:
    yield from (random.Random(seed).randbytes(100) for seed in range(20))


def tool_calls() -> Iterator[bytes]:
    """One reply for each template, in the order of crates/text/src/fuzzing.rs."""
    arguments = '{"port": "a\\"é}", "ports": null, "unit": "m", "days": [1, -2.5e3], "notes": {"a": [{}]}, "on": true}'
    keyed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in [("port", "a"), ("ports", "null"), ("days", "[1]")])
    replies = [
        f'<tool_call>\n{{"name": "tide", "arguments": {arguments}}}\n</tool_call>\n' * 2,
        f"<tool_call>\n<function=tide>\n{keyed}</function>\n</tool_call>\n<tool_call>\n<function=tides>\n</function>\n</tool_call>",
        f"<|audio_start|>tide<|audio_end|>{arguments}<|audio_start|>tides<|audio_end|>{{}}",
        f'[TOOL_CALLS][{{"name": "tides", "arguments": {{}}, "id": "abc123XYZ"}}, {{"name": "tide", "arguments": {arguments}, "id": "987654321"}}]',
        f'{{"name": "tide", "parameters": {arguments}}}',
        "<|tool_call>call:tide{days:[1.5],notes:{a:[true,{},'<|']},on:false,port:'B:,}'}<tool_call|>".replace("'", '<|"|>'),
    ]
    for index, reply in enumerate(replies):
        yield bytes([2 * index, 0]) + f"<think>Hm</think>Well. {reply.strip()}".encode()
        yield bytes([2 * index + 1, 40]) + reply.strip().encode()


def audio() -> Iterator[bytes]:
    yield from (path.read_bytes() for path in sorted((ROOT / "crates/audio/tests/fixtures").iterdir()))


def image() -> Iterator[bytes]:
    yield from (path.read_bytes() for path in sorted((ROOT / "tests/fixtures/images/formats").iterdir()))


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    for seeds in [gguf, folder, apr, mil_text, mil_proto, blob, disk_cache, tool_calls, audio, image]:
        corpus = Path(sys.argv[1]) / seeds.__name__
        corpus.mkdir(parents=True, exist_ok=True)
        for count, seed in enumerate(seeds()):
            (corpus / f"seed-{count}").write_bytes(seed)
