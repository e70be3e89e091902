"""Tests with real agents and libraries. `.ci/slow clients` installs them, and runs these with no network but loopback."""

import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tools"))

# Nothing may report on its use, or look for updates and price lists.
QUIET = [
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "HF_HUB_OFFLINE",
    "OPENCODE_DISABLE_AUTOUPDATE",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS",
    "OPENCODE_DISABLE_LSP_DOWNLOAD",
    "OPENCODE_DISABLE_MODELS_FETCH",
]
os.environ |= dict.fromkeys(QUIET, "1")
# The models stay where they were downloaded when a test gets another home folder.
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "AIDER_ANALYTICS": "false", "AIDER_CHECK_UPDATE": "false"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder, with an empty home folder beside it."""
    for name in ("home", "project"):
        (tmp_path / name).mkdir()
    for name in [name for name in os.environ if name.startswith("XDG_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PWD", str(tmp_path / "project"))
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"
