"""Tests of a running server, through the official clients. They download three small models."""

import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tools"))

from served import serving

PROGRAM = os.environ.get("TOKENMILL_PROGRAM", ROOT / "target/debug/tokenmill")
TINY = ROOT / "tests/fixtures/tiny"


@pytest.fixture(scope="session")
def server():
    models = {
        "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "minilm": "sentence-transformers/all-MiniLM-L6-v2",
        # It has random weights, and tokens for thinking and for calls.
        "thinker": TINY / "qwen3",
    }
    options = [word for name, model in models.items() for word in ("-m", model, "--name", name)]
    with serving(PROGRAM, "serve", "--quant", "q8", *options) as served:
        yield served


@pytest.fixture(scope="session")
def speech_server():
    models = ["-m", TINY / "llama", "-m", "openai/whisper-tiny", "-m", TINY / "qwen3_asr"]
    with serving(PROGRAM, "serve", *models) as served:
        yield served


@pytest.fixture
def locked_server():
    with serving(PROGRAM, "serve", "-m", TINY / "llama", "-m", TINY / "qwen3", "--api-key", "sésame€") as served:
        yield served
