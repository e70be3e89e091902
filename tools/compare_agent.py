#!/usr/bin/env python3
"""Replay an agent's conversation to tokenmill and llama-server, and add up the waits for the first token.

    compare_agent.py MODEL.gguf --tokenmill target/release/tokenmill --peer DIR/llama-server

The conversation has ten turns, and each server is restarted after the fifth. Every turn adds a tool call and its result.
tokenmill has its disk cache on, as under `tokenmill launch`, and starts with it empty. It then gets a second conversation
with the same system prompt and tools, as on another day. llama-server keeps nothing by itself, so that would change
nothing for it. Run this on an idle machine.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from served import serving

TURNS = 10
TOOLS = 10
# Each is one token in the usual vocabularies.
WORDS = ("the", "file", "test", "read", "write", "line", "code", "run", "name", "path", "error", "value", "list", "change")

Request = dict[str, Any]


def text(seed: str, words: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def conversation(name: str, args: argparse.Namespace) -> list[Request]:
    """The request of each turn. As in opencode, the tools are two thirds of the first prompt."""
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    # The rest of a declaration takes about 50 tokens.
    words = args.first_tokens * 2 // 3 // TOOLS - 50
    functions = [{"name": f"tool{n}", "description": text(f"tool {n}", words), "parameters": parameters} for n in range(TOOLS)]
    tools = [{"type": "function", "function": function} for function in functions]
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": text("system", args.first_tokens // 3 - 100)},
        {"role": "user", "content": text(name, 30)},
    ]
    requests = []
    for turn in range(TURNS):
        requests.append({"messages": list(messages), "tools": tools, "max_tokens": 1, "temperature": 0})
        call = {"id": f"call{turn}", "type": "function", "function": {"name": "tool0", "arguments": f'{{"path": "{turn}.txt"}}'}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text(f"{name} {turn}", args.result_tokens)})
    return requests


def replay(label: str, command: list[object], requests: list[Request]) -> float:
    """Print each turn's wait and prompt length, and return the sum of the waits."""
    waits, lengths = [], []
    for half in (requests[: TURNS // 2], requests[TURNS // 2 :]):
        with serving(*command) as server:
            for request in half:
                started = time.perf_counter()
                lengths.append(server.call("/v1/chat/completions", request)["usage"]["prompt_tokens"])
                waits.append(time.perf_counter() - started)
    each = " ".join(f"{wait:.1f}" for wait in waits)
    print(f"{label}: {sum(waits):.1f} s ({each}), for prompts of {lengths[0]} to {lengths[-1]} tokens", flush=True)
    return sum(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokenmill", required=True)
    parser.add_argument("--peer", required=True, help="llama.cpp's llama-server")
    parser.add_argument("--chat-template", type=Path, help="a Jinja file, for a model that has no template")
    parser.add_argument("--first-tokens", type=int, default=7400, help="the rough length of the first prompt")
    parser.add_argument("--result-tokens", type=int, default=250, help="the length of each tool result")
    parser.add_argument("--context", type=int, default=16384)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    shared: list[object] = ["-m", args.model, "-c", args.context, "-t", args.threads]
    our_template = ["--chat-template", args.chat_template] if args.chat_template else []
    their_template = ["--chat-template-file", args.chat_template] if args.chat_template else []
    first = conversation("first", args)
    with tempfile.TemporaryDirectory() as cache:
        ours = [args.tokenmill, "serve", *shared, *our_template, "--device", "cpu", "--cache-dir", cache]
        empty = replay("tokenmill, first ever", ours, first)
        later = replay("tokenmill, another day", ours, conversation("later", args))
    theirs = replay("llama-server", [args.peer, *shared, *their_template, "--jinja"], first)
    print(f"llama-server waits {theirs / empty:.1f} times as long as the first, and {theirs / later:.1f} times as long as the second")


if __name__ == "__main__":
    main()
