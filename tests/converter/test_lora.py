"""Every family gives PEFT's logits with an adapter on all its linear layers, whichever formats the two are in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft_adapters
import pytest
import torch
from seeded_models import recipe

LLAMA_CPP = Path(os.environ["LLAMA_CPP_SOURCE"])
TINY = recipe.FIXTURES / "tiny"
# PEFT cannot adapt MXFP4 weights.
NAMES = sorted({path.stem for path in [*TINY.iterdir(), *recipe.RECIPES.iterdir()]} - {"bert", "whisper", "qwen3_asr", "gpt_oss_mxfp4"})
# llama.cpp has no converter for Qwen4.
CONVERTED = [name for name in NAMES if name != "qwen4"]
# Its converter of adapters fails for these.
PEFT_ONLY = ["ministral3", "qwen3_5_moe", "qwen3_next", "qwen4"]
# The converter drops Mistral's sliding window, which this does not fill.
PROMPT = recipe.TOKENS[:7]
# These are refused, or are no part of the language model.
LEFT_OUT = ("lm_head", "experts.", "kv_b_proj", "vis", "audio", "multi_modal")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    for name in NAMES:
        if (TINY / name).exists():
            shutil.copytree(TINY / name, root / name, ignore=shutil.ignore_patterns("*.gguf", "drafter"))
        else:
            recipe.write_folder(recipe.read(name), root / name)
    tool = Path(recipe.__file__).parents[1] / "make_tiny_gguf.py"
    for flags, file in [(["--fuse-qkv"], "fused.gguf"), ([], "split.gguf")]:
        subprocess.run([sys.executable, tool, *flags, LLAMA_CPP, root, *CONVERTED], check=True, capture_output=True)
        for name in CONVERTED:
            (root / name / "model.gguf").rename(root / f"{name}-{file}")
    return root


def run(model, adapter, dump):
    command = ["tokenmill", "run", "-m", model, "--lora", adapter, "--prompt-ids", ",".join(map(str, PROMPT)), "--dump-logits", dump]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)


def logits(model, adapter, dump):
    done = run(model, adapter, dump)
    assert done.returncode == 0, done.stderr
    return np.fromfile(dump, np.float32)


def targets(model):
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    kept = [name for name in linears if not any(part in name.replace("shared_experts.", "") for part in LEFT_OUT)]
    # PEFT refuses some layers of Mamba, whose fused kernels would skip the adapter.
    return [name for name in kept if not name.endswith(("mamba.out_proj", "mixer.out_proj"))]


@pytest.mark.parametrize("name", NAMES)
def test_the_logits_are_those_of_peft(root, name, tmp_path):
    base = peft_adapters.load(root / name)
    adapted = peft_adapters.adapt(root / name, tmp_path / "adapter", 0, r=4, lora_alpha=8, target_modules=targets(base))
    expected = peft_adapters.last_logits(adapted, PROMPT).numpy()
    assert np.abs(expected - peft_adapters.last_logits(base, PROMPT).numpy()).max() > 0.3

    models, adapters = [root / name], [tmp_path / "adapter"]
    if name in CONVERTED:
        models += [root / f"{name}-split.gguf", root / f"{name}-fused.gguf"]
    if name not in PEFT_ONLY:
        peft_adapters.convert(LLAMA_CPP, root / name, tmp_path / "adapter", tmp_path / "adapter.gguf").check_returncode()
        if name.startswith("granitemoehybrid"):
            assert "either order" in run(root / name, tmp_path / "adapter.gguf", tmp_path / "logits").stderr
        else:
            adapters.append(tmp_path / "adapter.gguf")
    for model in models:
        for adapter in adapters:
            assert np.abs(logits(model, adapter, tmp_path / "logits") - expected).max() < 0.02, (model.name, adapter.name)
