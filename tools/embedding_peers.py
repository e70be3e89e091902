#!/usr/bin/env python3
"""Time ONNX Runtime or OpenVINO on the texts of a JSON Lines file, for compare_embeddings.py. It prints JSON.

The model is exported to WORK on first use. Texts are tokenized, sorted by length, padded in batches, and pooled by their mean.
Needs torch, transformers, tokenizers, onnx, onnxruntime, openvino and nncf.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import numpy.typing as npt
from tokenizers import Tokenizer

Floats = npt.NDArray[np.float32]
Inputs = dict[str, npt.NDArray[np.int64]]
Encoder = Callable[[Inputs], Floats]

ENGINES = ("ort-f32", "ort-int8", "openvino-f32", "openvino-bf16", "openvino-int8")
NAMES = ("input_ids", "attention_mask", "token_type_ids")
BATCH_SIZES = (1, 4, 16, 64)
# The batch size is chosen on every fifth text.
SAMPLE_STEP = 5


def export(folder: Path, path: Path) -> None:
    import torch
    from transformers import AutoModel

    class HiddenStates(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained(folder, attn_implementation="eager").eval()

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(NAMES, inputs, strict=True))).last_hidden_state

    example = tuple(torch.tensor([[1, 1, 1, 0]] * 2) for _ in NAMES)
    axes = {name: {0: "batch", 1: "length"} for name in NAMES}
    torch.onnx.export(HiddenStates().eval(), example, path, input_names=[*NAMES], dynamic_axes=axes, opset_version=17, dynamo=False)


def pad(texts: list[list[int]]) -> Inputs:
    inputs = {name: np.zeros((len(texts), max(map(len, texts))), np.int64) for name in NAMES}
    for row, ids in enumerate(texts):
        inputs["input_ids"][row, : len(ids)] = ids
        inputs["attention_mask"][row, : len(ids)] = 1
    return inputs


def onnx_runtime(path: Path, config: dict[str, int], precision: str, threads: int) -> Encoder:
    """With its fusions for transformers, and for int8 with dynamic quantization."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    fused, quantized = path.with_suffix(".f32.onnx"), path.with_suffix(".int8.onnx")
    if not quantized.exists():
        optimize_model(str(path), "bert", config["num_attention_heads"], config["hidden_size"]).save_model_to_file(str(fused))
        quantize_dynamic(fused, quantized, per_channel=True, extra_options={"DefaultTensorType": 1})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(quantized if precision == "int8" else fused, options)
    return lambda inputs: session.run(None, inputs)[0]


def openvino(path: Path, precision: str, threads: int, samples: list[Inputs]) -> Encoder:
    """For int8, with NNCF's static quantization for transformers."""
    import openvino as ov

    quantized = path.with_suffix(".int8.xml")
    if precision == "int8" and not quantized.exists():
        import nncf

        model = nncf.quantize(ov.convert_model(path), nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(samples))
        ov.save_model(model, quantized)
    config = {"INFERENCE_NUM_THREADS": threads} | ({} if precision == "int8" else {"INFERENCE_PRECISION_HINT": precision})
    request = ov.compile_model(quantized if precision == "int8" else path, "CPU", config).create_infer_request()
    return lambda inputs: request.infer(inputs, share_outputs=True)[0]


def embed(encoder: Encoder, tokenizer: Tokenizer, texts: list[str], batch_size: int) -> Floats:
    ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = np.argsort([len(text) for text in ids])
    vectors = []
    for start in range(0, len(ids), batch_size):
        inputs = pad([ids[index] for index in order[start : start + batch_size]])
        vectors.append((inputs["attention_mask"][:, None].astype(np.float32) @ encoder(inputs))[:, 0])
    sums = np.concatenate(vectors)[np.argsort(order)]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", type=Path)
    parser.add_argument("query")
    parser.add_argument("work", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    texts = [json.loads(line) for line in args.texts.read_text().splitlines()]
    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    path = args.work / "model.onnx"
    if not path.exists():
        export(args.folder, path)
    runtime, precision = args.engine.split("-")
    samples = [pad([tokenizer.encode(text).ids]) for text in texts[:32]]
    config = json.loads((args.folder / "config.json").read_text())
    encoder = onnx_runtime(path, config, precision, args.threads) if runtime == "ort" else openvino(path, precision, args.threads, samples)

    def timed(some: list[str], batch_size: int) -> tuple[float, Floats]:
        started = time.perf_counter()
        vectors = embed(encoder, tokenizer, some, batch_size)
        return time.perf_counter() - started, vectors

    timed(texts[:16], 4)
    # The search takes as long as the measurement, so its result is kept.
    kept = args.work / f"{args.engine}.batch"
    if not kept.exists():
        kept.write_text(str(min(BATCH_SIZES, key=lambda size: timed(texts[::SAMPLE_STEP], size)[0])))
    batch_size = int(kept.read_text())
    seconds, vectors = timed(texts, batch_size)
    np.save(args.work / f"{args.engine}.npy", vectors)
    query_seconds = float(np.median([timed([args.query], 1)[0] for _ in range(100)]))
    print(json.dumps({"seconds": seconds, "query_seconds": query_seconds, "setting": f"batches of {batch_size}"}))


if __name__ == "__main__":
    main()
