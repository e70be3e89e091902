"""Runs the program on a real terminal, with models that try to send it escape sequences."""

import json
import os
import pty
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = os.environ.get("TOKENMILL_PROGRAM", ROOT / "target/debug/tokenmill")

# It would set the title, clear the screen in two ways, and go back over the line.
HOSTILE = "\x1b]0;x\x07\x1b[2J\x9b2J\b\r"
SPELLED = r"\u{1b}]0;x\u{7}\u{1b}[2J\u{9b}2J\u{8}"


def shown(*args, stdin=b""):
    """What the program sends to a terminal that is both its stdout and its stderr. It has no control character."""
    ours, theirs = pty.openpty()
    environment = {"NO_COLOR": "1", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen([PROGRAM, *args], stdin=subprocess.PIPE, stdout=theirs, stderr=theirs, env=environment) as child:
        os.close(theirs)
        child.stdin.write(stdin)
        child.stdin.close()
        output = b""
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    text = output.decode().replace("\r\n", "\n")
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", text), repr(text)
    return text


def edit(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/tiny/qwen3", tmp_path / "model", ignore=shutil.ignore_patterns("*.gguf"))


@pytest.fixture
def talker(model):
    """Every plain token of it ends in the hostile text, but for those of single bytes."""

    def respell(tokenizer):
        tokenizer["model"]["merges"] = []
        tokenizer["model"]["vocab"] = {token if len(token) == 1 else f"{id}{HOSTILE}": id for token, id in tokenizer["model"]["vocab"].items()}

    edit(model / "tokenizer.json", respell)
    return ["-m", model, "--max-tokens", "40", "--temperature", "1", "--seed", "1"]


@pytest.mark.parametrize("more", [[], ["--raw"], ["--think"], ["--show-tokens"]])
def test_a_reply_is_spelled_out(talker, more):
    assert SPELLED in shown("run", *talker, *more, "mill")


def test_a_chat_and_its_json_are_too(talker):
    assert SPELLED in shown("chat", *talker, stdin=b"mill\n")
    assert r"\u001b[2J" in shown("chat", *talker, "--json", stdin=b"mill\n")


def test_a_pipe_gets_the_text_itself(talker):
    assert HOSTILE.encode() in subprocess.check_output([PROGRAM, "run", *talker, "--raw", "mill"], stdin=subprocess.DEVNULL)


@pytest.mark.parametrize("template", [HOSTILE + "x", "{{ raise_exception('" + HOSTILE + "') }}"])
def test_a_template_is_spelled_out(model, template):
    (model / "chat_template.jinja").write_text(template)
    assert SPELLED in shown("run", "-m", model, "--print-prompt", "mill")


def test_names_and_settings_are_spelled_out(model):
    model = model.rename(model.with_name(HOSTILE))
    assert SPELLED in shown("inspect", model)
    edit(model / "config.json", lambda config: config.update(model_type="x" + HOSTILE))
    assert "`x" + SPELLED in shown("inspect", model)
