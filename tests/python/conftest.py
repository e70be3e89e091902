"""The Python module, as the wheel installs it. The checkout's own `python` folder has no native module, so it cannot stand in."""

import json
from pathlib import Path

import pytest
import tokenmill

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="session")
def fixtures():
    assert FIXTURES.parents[1] / "python" not in Path(tokenmill.__file__).parents
    return FIXTURES


@pytest.fixture(scope="session")
def model(fixtures):
    return tokenmill.Model(fixtures / "tiny/llama")


@pytest.fixture(scope="session")
def golden(fixtures):
    return json.loads((fixtures / "tiny/llama/golden.json").read_text())


@pytest.fixture(scope="session")
def endless(fixtures, tmp_path_factory):
    """The folder of a model whose context is so long that a reply never ends by itself."""
    folder = tmp_path_factory.mktemp("endless")
    for file in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]:
        (folder / file).write_bytes((fixtures / "tiny/llama" / file).read_bytes())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1_000_000}))
    return folder
