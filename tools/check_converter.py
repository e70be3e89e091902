#!/usr/bin/env python3
"""Convert every tiny language model with a llama.cpp's own converter, and check each file's logits against Transformers'.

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

TOOLS = Path(__file__).parent
TINY = TOOLS.parent / "tests" / "fixtures" / "tiny"
TOLERANCE = 0.01


def check(tokenmill: Path, folder: Path) -> str:
    """Returns what is wrong with a folder's GGUF file, or nothing."""
    golden = json.loads((folder / "golden.json").read_text())
    # The converter drops Mistral's sliding window.
    expected = load_file(TINY.parent / "steps.safetensors")["mistral_no_window" if folder.name == "mistral" else folder.name][0]
    dump = folder / "logits"
    command = [tokenmill, "run", "-m", folder / "model.gguf", "--prompt-ids", ",".join(map(str, golden["prompt_ids"])), "--dump-logits", dump]
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        return done.stderr.strip()
    gap = np.abs(np.fromfile(dump, np.float32) - expected).max()
    return "" if gap < TOLERANCE else f"a logit is off by {gap:.3f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenmill", type=Path)
    parser.add_argument("llama_cpp_source_dir", type=Path)
    args = parser.parse_args()

    families = sorted({path.name for path in TINY.iterdir()} - {"bert", "whisper", "qwen3_asr"})
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(shutil.copytree(TINY, Path(scratch, "tiny"), ignore=shutil.ignore_patterns("*.gguf")))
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
