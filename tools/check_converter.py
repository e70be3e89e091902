#!/usr/bin/env python3
"""Convert every tiny and seeded language model with a llama.cpp's own converter, and check each file's logits against Transformers'.

Each model is converted twice: as it is, and with --fuse-qkv. Those that see are converted with their mmproj file. Needs what the converter needs: torch,
transformers and sentencepiece.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import run
from safetensors.numpy import load_file
from seeded_models import recipe, vision

TOOLS = Path(__file__).parent
TINY = TOOLS.parent / "tests" / "fixtures" / "tiny"
TOLERANCE = 0.01
# The kernels round the inputs of quantized weights to 8 bits.
QUANTIZED_TOLERANCE = 0.15
# Some pixels are resized to one level more or less.
VISION_TOLERANCE = 0.05


def cases(name: str) -> list[tuple[list[int], np.ndarray]]:
    """Prompts, each with the first of the logits that follow it."""
    if (TINY / name).exists():
        # The converter drops Mistral's sliding window.
        steps = load_file(TINY.parent / "steps.safetensors")["mistral_no_window" if name == "mistral" else name]
        return [(json.loads((TINY / name / "golden.json").read_text())["prompt_ids"], steps[0])]
    logits = np.array(recipe.read(name)["logits"])
    return [(recipe.TOKENS[:length], logits[length - 1]) for length in (1, 20, 47, 71, len(recipe.TOKENS))]


def check_logits(tokenmill: Path, folder: Path, prompt: list[object], expected: np.ndarray, tolerance: float) -> str:
    """Returns what is wrong with the logits that a folder's GGUF file gives for the options in `prompt`, or nothing."""
    dump = folder / "logits"
    command = [tokenmill, "run", "-m", folder / "model.gguf", *prompt, "--dump-logits", dump]
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        return done.stderr.strip()
    gap = np.abs(np.fromfile(dump, np.float32)[: len(expected)] - expected).max()
    return "" if gap < tolerance else f"a logit is off by {gap:.3f}"


def check(tokenmill: Path, folder: Path) -> str:
    """Returns what is wrong with a folder's GGUF file, or nothing."""
    tolerance = QUANTIZED_TOLERANCE if folder.name.endswith("mxfp4") else TOLERANCE
    for prompt, expected in cases(folder.name):
        if problem := check_logits(tokenmill, folder, ["--prompt-ids", ",".join(map(str, prompt))], expected, tolerance):
            return f"{problem} after {len(prompt)} tokens"
    return ""


def check_vision(tokenmill: Path, source: Path, root: Path) -> dict[str, str]:
    """Returns what is wrong with each model that sees, from its GGUF file and the mmproj file beside that."""
    recipes = {path.stem: json.loads(path.read_text()) for path in sorted(vision.RECIPES.iterdir())}
    for name, listed in recipes.items():
        vision.write_vision_folder(listed, root / name)
    run(sys.executable, TOOLS / "make_tiny_gguf.py", "--mmproj", source, root, *recipes)
    prompt: list[object] = ["--messages", vision.IMAGES / "chat.json"]
    return {name: check_logits(tokenmill, root / name, prompt, np.array(listed["logits"]), VISION_TOLERANCE) for name, listed in recipes.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenmill", type=Path)
    parser.add_argument("llama_cpp_source_dir", type=Path)
    args = parser.parse_args()

    families = sorted({path.name for path in TINY.iterdir()} - {"bert", "whisper", "qwen3_asr"})
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(shutil.copytree(TINY, Path(scratch, "tiny"), ignore=shutil.ignore_patterns("*.gguf")))
        # llama.cpp has no converter for Qwen4.
        for name in sorted({path.stem for path in recipe.RECIPES.iterdir()} - {"qwen4"}):
            recipe.write_folder(recipe.read(name), root / name)
            families.append(name)
        for flags in [[], ["--fuse-qkv"]]:
            run(sys.executable, TOOLS / "make_tiny_gguf.py", *flags, args.llama_cpp_source_dir, root, *families)
            for family in families:
                problem = check(args.tokenmill, root / family)
                failed += bool(problem)
                print("FAIL" if problem else "PASS", family, *flags, problem, flush=True)
        problems = check_vision(args.tokenmill, args.llama_cpp_source_dir, Path(scratch, "vision"))
        for family, problem in problems.items():
            failed += bool(problem)
            print("FAIL" if problem else "PASS", family, "with images", problem, flush=True)
    print(f"{2 * len(families) + len(problems) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
