#!/usr/bin/env python3
"""Time tokenmill and llama-server from an image to the first token, on the same files.

    compare_images.py MODEL.gguf MMPROJ.gguf --size 1024 768 --tokenmill target/release/tokenmill --peer DIR/llama-server

Each request has a new image of noise, so nothing comes from a cache. A first request with a small image loads the tower, and is
not timed. The peer runs with and without flash attention. Run this on an idle machine.
"""

import argparse
import base64
import random
import struct
import time
from pathlib import Path

from served import Served, serving


def noise(width: int, height: int, seed: int) -> str:
    """A BMP file, as a data: URL."""
    pixels = random.Random(seed).randbytes((3 * width + 3) // 4 * 4 * height)
    header = struct.pack("<2s6I2H6I", b"BM", 54 + len(pixels), 0, 54, 40, width, height, 1, 24, 0, len(pixels), 0, 0, 0, 0)
    return "data:image/bmp;base64," + base64.b64encode(header + pixels).decode()


def ask(server: Served, url: str) -> tuple[float, int]:
    """The seconds to the first token, and the tokens of the prompt."""
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is in this picture?"}]
    started = time.perf_counter()
    answer = server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0})
    return time.perf_counter() - started, answer["usage"]["prompt_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("mmproj", type=Path)
    parser.add_argument("--tokenmill", required=True)
    parser.add_argument("--peer", required=True, help="llama.cpp's llama-server")
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 768], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    shared = ["-m", args.model, "--mmproj", args.mmproj, "-c", 8192, "-t", args.threads]
    commands = {
        "tokenmill": [args.tokenmill, "serve", *shared, "--device", "cpu"],
        "llama-server -fa on": [args.peer, *shared, "-fa", "on"],
        "llama-server -fa off": [args.peer, *shared, "-fa", "off"],
    }
    width, height = args.size
    best = dict.fromkeys(commands, float("inf"))
    for seed in range(args.rounds):
        for name, command in commands.items():
            with serving(*command) as server:
                ask(server, noise(256, 32, seed))
                seconds, tokens = ask(server, noise(width, height, seed))
            print(f"{name}: {seconds:.2f} s for a prompt of {tokens} tokens", flush=True)
            best[name] = min(best[name], seconds)
    ours = best.pop("tokenmill")
    print(f"best: {ours:.2f} s against {min(best.values()):.2f} s, which is {min(best.values()) / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
