"""The release build on lavapipe, which `fake_card.c` passes off as a graphics card that can be lost.

`VK_ICD_FILENAMES` must name lavapipe's manifest, with the full path of its library.
"""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tools"))

from served import serving

PROGRAM = ROOT / "target/release/tokenmill"
TINY = ROOT / "tests/fixtures/tiny/llama"
# `auto` leaves a smaller model on the CPU.
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "temperature": 0}


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Gives the folder of the verdicts and of the file that loses the device."""
    library = tmp_path / "fake_card.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library, Path(__file__).with_name("fake_card.c")], check=True)
    manifest = json.loads(Path(os.environ["VK_ICD_FILENAMES"]).read_text())
    monkeypatch.setenv("REAL_DRIVER", manifest["ICD"]["library_path"])
    manifest["ICD"]["library_path"] = str(library)
    (tmp_path / "card.json").write_text(json.dumps(manifest))
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "card.json"))
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("LOSE_DEVICE", str(tmp_path / "lose"))
    # The models and the compiled shaders stay where they are.
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
    monkeypatch.setenv("MESA_SHADER_CACHE_DIR", str(cache))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def run(*arguments):
    done = subprocess.run([PROGRAM, *arguments, "--json"], input="", capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def status(server, path, body=None):
    with closing(server.send(path, body)) as link:
        response = link.getresponse()
        return response.status, json.load(response).get("error", {}).get("code")


def assert_survives_a_loss(server, card, question, device_after):
    answer = lambda: server.call("/v1/chat/completions", question)["choices"][0]["message"]["content"]
    has_gpu = lambda: server.call("/api/ps")["models"][0]["size_vram"] > 0
    before = answer()
    assert has_gpu()
    (card / "lose").touch()
    assert status(server, "/v1/chat/completions", question) == (503, "model_loading")
    assert status(server, "/health") == (503, "model_loading")
    # This one waits for the load.
    assert answer() == before
    assert status(server, "/health") == (200, None)
    assert has_gpu() == (device_after == "gpu")


def test_auto_tries_the_card_once_and_leaves_it_when_it_is_slower_or_lost(card):
    command = ["run", "-m", SMOL, "-n", "2", "Hi"]
    first, notes = run(*command)
    assert first["device"] == "cpu"
    assert "is being tried" in notes
    assert "had only 0.0" in notes
    assert "is being tried" not in run(*command)[1]
    assert "had only" in run("inspect", SMOL)[0]["device_reason"]

    (path,) = (card / "tokenmill/gpu-trials").iterdir()
    remembered = json.loads(path.read_text())
    assert not remembered["verdict"]["has_wrong_kernels"]
    assert remembered["verdict"]["right_kernels"][0]["is_batch_invariant"]
    remembered["verdict"]["cpu_layer_seconds"] = {"prefill": 1000, "decode": 1000}
    path.write_text(json.dumps(remembered))
    report, _ = run("inspect", SMOL)
    assert (report["device"], report["draft"]) == ("gpu", "auto")
    with serving(PROGRAM, "serve", "-m", SMOL) as server:
        assert_survives_a_loss(server, card, QUESTION, "cpu")


@pytest.mark.parametrize("source", [["-m", TINY], ["--models-dir", TINY.parent]])
def test_a_card_that_was_asked_for_is_taken_again_after_a_loss(card, source):
    with serving(PROGRAM, "serve", *source, "--device", "gpu", "--gpu-kernels", "plain") as server:
        assert_survives_a_loss(server, card, QUESTION | {"model": "llama"}, "gpu")


def test_the_doctor_fails_on_a_card_that_fails(card):
    (card / "lose").mkdir()
    done = subprocess.run([PROGRAM, "doctor"], capture_output=True, text=True, check=False)
    rows = done.stdout.splitlines()
    assert done.returncode == 1
    assert any("| gpu " in row and "| failed " in row and "was lost" in row for row in rows)
    assert any("| cpu " in row and "| ok " in row for row in rows)


def test_the_doctor_passes_lavapipe():
    report, _ = run("doctor")
    checked = [finding for finding in report["findings"] if finding["area"] == "gpu" and finding["status"] == "ok"]
    assert report["ok"]
    assert checked[0]["checks"] >= 2
    assert checked[0]["batch_invariant"]
