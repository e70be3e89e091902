#!/usr/bin/env python3
"""Convert every tiny and seeded language model with a llama.cpp's own converter, and check each file's logits against Transformers'.

Each model is converted twice: as it is, and with --fuse-qkv. Needs what the converter needs: torch,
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
from seeded_models import recipe

TOOLS = Path(__file__).parent
TINY = TOOLS.parent / "tests" / "fixtures" / "tiny"
TOLERANCE = 0.01
# The kernels round the inputs of quantized weights to 8 bits.
QUANTIZED_TOLERANCE = 0.15


def cases(name: str) -> list[tuple[list[int], np.ndarray]]:
    """Prompts, each with the first of the logits that follow it."""
    if (TINY / name).exists():
        # The converter drops Mistral's sliding window.
        steps = load_file(TINY.parent / "steps.safetensors")["mistral_no_window" if name == "mistral" else name]
        return [(json.loads((TINY / name / "golden.json").read_text())["prompt_ids"], steps[0])]
    logits = np.array(recipe.read(name)["logits"])
    return [(recipe.TOKENS[:length], logits[length - 1]) for length in (1, 20, 47, 71, len(recipe.TOKENS))]


def check(tokenmill: Path, folder: Path) -> str:
    """Returns what is wrong with a folder's GGUF file, or nothing."""
    dump = folder / "logits"
    for prompt, expected in cases(folder.name):
        command = [tokenmill, "run", "-m", folder / "model.gguf", "--prompt-ids", ",".join(map(str, prompt)), "--dump-logits", dump]
        done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
        if done.returncode:
            return done.stderr.strip()
        gap = np.abs(np.fromfile(dump, np.float32)[: len(expected)] - expected).max()
        if not gap < (QUANTIZED_TOLERANCE if folder.name.endswith("mxfp4") else TOLERANCE):
            return f"a logit is off by {gap:.3f} after {len(prompt)} tokens"
    return ""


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
    print(f"{2 * len(families) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
