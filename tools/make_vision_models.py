#!/usr/bin/env python3
"""Write tests/fixtures/vision: the recipes of tiny models that see, with Transformers' ids and logits for a chat with two images.

Needs: torch, torchvision, transformers 5.27, safetensors, numpy, pillow. Run make_image_fixtures.py first.
"""

import argparse
import itertools
import json
import math
import tempfile
from pathlib import Path

import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from seeded_models.families import Json
from seeded_models.vision import IMAGES, MESSAGES, RECIPES, VisionFamily, families, published_qwen, write_processor, write_vision_folder

KEPT_LOGITS = 24
REPLY_TOKENS = 6

# Each token of the reply must lead the next best by this much, so that rounding cannot change it.
LEAST_MARGIN = 0.03

# The widths and heights for which the number of tokens is kept.
SIZES = [(1, 1), (3, 200), (640, 480), (481, 1023), (1000, 37), (1920, 1080), (48, 80), (4032, 3024), (4500, 4400)]


def value_range(name: str, shape: list[int]) -> tuple[float, float]:
    """Limits that make each term matter, and keep activations near unit size."""
    mean, deviation = 0.8, 0.2
    if name.endswith(("_min", "_max")):
        mean = 1.2 if name.endswith("_max") else -1.2
    elif name.endswith("A_log"):
        mean, deviation = -2.0, 0.7
    elif name.endswith("bias"):
        mean = 0.0
    elif any(part in name for part in ("embed_tokens", "pos_embed", "position_embedding", "lm_head")):
        mean, deviation = 0.0, 0.3
    elif len(shape) > 1:
        inputs = math.prod(shape[1:]) if len(shape) > 3 else shape[-1]
        mean, deviation = 0.0, inputs**-0.5 * (2 if "q_proj" in name or "qkv" in name else 1)
    return round(mean - deviation * 3**0.5, 3), round(mean + deviation * 3**0.5, 3)


def load_processor(family: VisionFamily, folder: Path) -> hf.ProcessorMixin:
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=family.named_tokens or None)
    parts = {"image_processor": hf.AutoImageProcessor.from_pretrained(folder), "tokenizer": tokenizer, "chat_template": family.template}
    if family.processor_class == "Qwen3VLProcessor":
        parts["video_processor"] = hf.Qwen3VLVideoProcessor()
    if family.processor_class == "Gemma4Processor":
        parts |= {"video_processor": hf.Gemma4VideoProcessor(), "feature_extractor": hf.Gemma4AudioFeatureExtractor()}
    return getattr(hf, family.processor_class)(**parts, **family.processor)


def process(processor: hf.ProcessorMixin, messages: list[Json], images: list[Image.Image]) -> hf.BatchFeature:
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=text, images=images, add_special_tokens=False, padding=False, return_tensors="pt")


def make(name: str, family: VisionFamily, seed: int, folder: Path) -> float:
    """Returns the reply's margin."""
    config = {"architectures": [family.model_class], **family.config, "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    model_class = getattr(hf, family.model_class)
    model_class(hf.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    if name == "gemma3":
        # The published models have these names, which are the only ones that llama.cpp's converter knows.
        saved = {tensor.replace("vision_tower.", "vision_tower.vision_model."): values for tensor, values in saved.items()}
    shapes = {tensor: list(values.shape) for tensor, values in sorted(saved.items())}
    recipe: Json = {"config": json.dumps(config), "seed": seed, "tensors": {key: [shape, *value_range(key, shape)] for key, shape in shapes.items()}}
    recipe |= family.processor_recipe()
    write_vision_folder(recipe, folder)
    model, info = model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True)
    assert not any(info.values()), info

    processor = load_processor(family, folder)
    images = [Image.open(IMAGES / part["path"]) for message in MESSAGES for part in message["content"] if part["type"] == "image"]
    inputs = process(processor, MESSAGES, images)
    recipe["ids"] = inputs["input_ids"][0].tolist()
    reply = model.generate(
        **inputs, do_sample=False, max_new_tokens=REPLY_TOKENS, eos_token_id=[], pad_token_id=0, output_logits=True, return_dict_in_generate=True
    )
    recipe["logits"] = [round(logit, 4) for logit in reply.logits[0][0, :KEPT_LOGITS].tolist()]
    recipe["reply"] = reply.sequences[0, -REPLY_TOKENS:].tolist()
    recipe["logprobs"] = [round(float(logits[0].log_softmax(0).max()), 4) for logits in reply.logits]
    recipe["lengths"] = [[*size, process(processor, MESSAGES[:1], [Image.new("RGB", size)])["input_ids"].shape[1]] for size in SIZES]
    (RECIPES / f"{name}.json").write_text(json.dumps(recipe, separators=(",", ":")) + "\n")

    effect = (model(**process(processor, MESSAGES, [image.rotate(180) for image in images])).logits[0, -1] - reply.logits[0][0]).abs().max()
    margin = min(float(-logits[0].topk(2).values.diff()) for logits in reply.logits)
    print(f"{name}: {len(recipe['ids'])} tokens; turning the images moves a logit by {effect:.2f}; the reply's margin is {margin:.3f}", flush=True)
    return margin


def make_benchmark_model(folder: Path) -> None:
    family = published_qwen()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(family.config))
    torch.set_default_dtype(torch.bfloat16)
    getattr(hf, family.model_class)(hf.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    write_processor(family.processor_recipe(), folder)


def make_real() -> None:
    """SmolVLM's answer about a word, from its real weights."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    prompt = "Which word is written here?"
    messages: list[Json] = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    inputs = process(hf.AutoProcessor.from_pretrained(name), messages, [Image.open(IMAGES / "word.png").convert("RGB")])
    model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    reply = model.generate(**inputs, do_sample=False, max_new_tokens=20, output_logits=True, return_dict_in_generate=True)
    ids = inputs["input_ids"][0].tolist()
    logprobs = [round(float(logits[0].log_softmax(0).max()), 4) for logits in reply.logits]
    reference = {"prompt": prompt, "prompt_ids": ids, "reply_ids": reply.sequences[0, len(ids) :].tolist(), "logprobs": logprobs}
    (RECIPES.parent / "smolvlm-256m.json").write_text(json.dumps(reference, separators=(",", ":")) + "\n")


def main() -> None:
    known = families()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--family", choices=known, action="append", help="may be repeated; default: all")
    parser.add_argument("--real", action="store_true", help="write SmolVLM's answer instead")
    parser.add_argument("--benchmark", type=Path, metavar="FOLDER", help="write a model of Qwen3.5-0.8B's shape instead, with random weights")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if args.real:
        make_real()
        return
    if args.benchmark:
        make_benchmark_model(args.benchmark)
        return
    RECIPES.mkdir(exist_ok=True)
    (IMAGES / "chat.json").write_text(json.dumps({"messages": MESSAGES}) + "\n")
    for name in args.family or known:
        for seed in itertools.count():
            with tempfile.TemporaryDirectory() as folder:
                if make(name, known[name], seed, Path(folder)) >= LEAST_MARGIN:
                    break


if __name__ == "__main__":
    main()
