#!/usr/bin/env python3
"""Time `tokenmill embed` against ONNX Runtime, OpenVINO and llama.cpp, with a BERT model that is pooled by its mean.

    compare_embeddings.py FOLDER WORK --tokenmill target/release/tokenmill --peer DIR/llama-server --gguf F16.gguf Q8_0.gguf

The texts are runs of 3 to 170 words of the GPL and the Apache licence. Tokenizing is timed, and loading is not. The query is
timed inside the process for ONNX Runtime and OpenVINO, and over HTTP for the others. It needs what embedding_peers.py needs.
Run this on an idle machine.
"""

import argparse
import json
import random
import re
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from embedding_peers import ENGINES
from measuring import run
from served import Served, serving

QUERY = "what turns the wheel of a mill?"
LICENCES = [Path("/usr/share/common-licenses", name) for name in ("GPL-3", "Apache-2.0")]

# The seconds for all the texts, and for the query.
Times = tuple[float, float]


def draw_texts(count: int) -> list[str]:
    words = " ".join(path.read_text() for path in LICENCES).split()
    rng = random.Random(0)
    texts = []
    for _ in range(count):
        length = min(170, max(3, int(rng.lognormvariate(3.6, 0.9))))
        start = rng.randrange(len(words) - length)
        texts.append(" ".join(words[start : start + length]))
    return texts


def time_query(server: Served) -> float:
    """The median over one connection."""
    body = json.dumps({"input": QUERY, "encoding_format": "base64"}).encode()
    times = []
    with closing(server.send("/health")) as link:
        link.getresponse().read()
        for _ in range(100):
            started = time.perf_counter()
            link.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
            assert b"embedding" in link.getresponse().read()
            times.append(time.perf_counter() - started)
    return statistics.median(times)


def time_tokenmill(args: argparse.Namespace, name: str, *options: str) -> Times:
    model = ["-m", args.folder, "-t", args.threads, "--device", "cpu", *options]
    log = run(args.tokenmill, "embed", args.work / "texts.jsonl", "-o", args.work / f"{name}.npy", *model).stderr
    with serving(args.tokenmill, "serve", *model) as server:
        return float(re.findall(r"Done in (\S+) s", log)[0]), time_query(server)


def time_runtime(args: argparse.Namespace, engine: str) -> Times:
    tool = Path(__file__).with_name("embedding_peers.py")
    output = run(sys.executable, tool, engine, args.folder, args.work / "texts.jsonl", QUERY, args.work, "--threads", args.threads).stdout
    report = json.loads(output.splitlines()[-1])
    return report["seconds"], report["query_seconds"]


def time_llama_cpp(args: argparse.Namespace, gguf: Path, texts: list[str]) -> Times:
    """With one text in a batch and with several, whichever is faster."""
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    results = []
    for slots in (1, 4):
        sizes = ["-np", slots, "-c", 512 * slots, "-b", 512, "-ub", 512, "-t", args.threads]
        with serving(args.peer, "-m", gguf, "--embeddings", "--pooling", "mean", *sizes) as server:
            started = time.perf_counter()
            data = server.call("/v1/embeddings", {"input": [texts[index] for index in order]})["data"]
            results.append((time.perf_counter() - started, time_query(server)))
    np.save(args.work / f"llama.cpp-{gguf.stem}.npy", np.array([row["embedding"] for row in data])[np.argsort(order)])
    return min(seconds for seconds, _ in results), min(query for _, query in results)


def unit_vectors(path: Path) -> np.ndarray:
    vectors = np.load(path)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=Path, help="a folder for the exported models, which are used again")
    parser.add_argument("--tokenmill", required=True)
    parser.add_argument("--peer", help="llama.cpp's llama-server")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="the same model, for the peer")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    texts = draw_texts(args.texts)
    args.work.mkdir(parents=True, exist_ok=True)
    (args.work / "texts.jsonl").write_text("".join(json.dumps(text) + "\n" for text in texts))
    times = {engine: time_runtime(args, engine) for engine in ENGINES}
    times["tokenmill"] = time_tokenmill(args, "tokenmill")
    times["tokenmill-q8"] = time_tokenmill(args, "tokenmill-q8", "--quant", "q8")
    times |= {f"llama.cpp-{gguf.stem}": time_llama_cpp(args, gguf, texts) for gguf in args.gguf}

    exact = unit_vectors(args.work / "ort-f32.npy")
    for name, (seconds, query) in times.items():
        cosine = (unit_vectors(args.work / f"{name}.npy") * exact).sum(axis=1).min()
        print(f"{name}: {seconds:.2f} s, {1000 * query:.2f} ms for the query, and a least cosine of {cosine:.5f}")


if __name__ == "__main__":
    main()
