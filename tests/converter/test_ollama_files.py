"""Models that see, from the single file that `ollama create` writes, against Transformers' logits. `.ci/slow converter` runs this."""

import json
import subprocess
import time

import numpy as np
import pytest
from seeded_models import vision
from served import free_port


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"HOME": home, "OLLAMA_MODELS": home / "models", "OLLAMA_HOST": f"127.0.0.1:{free_port()}"}.items():
            patch.setenv(name, str(value))
        with subprocess.Popen(["ollama", "serve"], stderr=subprocess.DEVNULL) as server:
            while subprocess.run(["ollama", "list"], capture_output=True, check=False).returncode:
                assert server.poll() is None
                time.sleep(0.1)
            yield
            server.terminate()


@pytest.mark.parametrize("name", ["gemma3", "gemma4_small", "gemma4_large", "qwen3_vl", "qwen3_5", "qwen3_5_moe"])
def test_logits_after_two_images(ollama, name, tmp_path):
    recipe = json.loads((vision.RECIPES / f"{name}.json").read_text())
    folder = tmp_path / name
    vision.write_vision_folder(recipe, folder)
    # Ollama looks for these settings in other places, and otherwise assumes those of the published models.
    config = json.loads(recipe["config"])
    text = config["text_config"]
    if name == "gemma3":
        config |= {key: text[key] for key in ("num_attention_heads", "num_key_value_heads")}
    if name == "qwen3_vl":
        text |= {"rope_theta": text["rope_parameters"]["rope_theta"], "rope_scaling": text["rope_parameters"] | {"type": "mrope"}}
        config["rope_scaling"] = text["rope_scaling"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "Modelfile").write_text("FROM .\n")
    subprocess.run(["ollama", "create", name], cwd=folder, capture_output=True, check=True)

    options = ["--tokenizer", folder, "--messages", vision.IMAGES / "chat.json", "--dump-logits", tmp_path / "logits"]
    subprocess.run(["tokenmill", "run", "-m", name, *options], stdin=subprocess.DEVNULL, check=True)
    expected = recipe["logits"]
    assert np.abs(np.fromfile(tmp_path / "logits", np.float32)[: len(expected)] - expected).max() < 0.02
