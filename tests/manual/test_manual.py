"""Runs the code that the README and the manual show, with the real default models and the release build."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "tools"))

from served import serving

RELEASE = ROOT / "target/release"
DOCUMENTED_URL = "http://127.0.0.1:8080"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def commands(page, program):
    """The commands on a page that start with this program. Indented lines continue a command."""
    found = re.findall(rf"^{program} .*(?:\n +.*)*", "".join(blocks(page, "sh")), re.MULTILINE)
    assert found, f"{page} has no {program} command"
    return found


def run(words, folder):
    environment = os.environ | {"PATH": f"{RELEASE}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(words, cwd=folder, env=environment, input="", capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, f"{words}: {done.stderr}"
    return done.stdout


def shell(command, folder):
    return run(["bash", "-euo", "pipefail", "-c", command], folder)


@pytest.fixture
def folder(tmp_path):
    """Holds the files that the examples name."""
    (tmp_path / "meeting.m4a").symlink_to(next(Path(os.environ["TOKENMILL_FIXTURES"], "jfk").glob("*aac*.m4a")))
    (tmp_path / "model.gguf").symlink_to(ROOT / "tests/fixtures/tiny/llama/model.gguf")
    (tmp_path / "notes.txt").write_text("The mill is by the river.")
    return tmp_path


@pytest.fixture(scope="module")
def server():
    arguments = commands("docs/clients.md", "tokenmill")[0].split()[1:]
    with serving(RELEASE / "tokenmill", *arguments) as served:
        yield served


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_rust_programs_print_a_reply(page, folder):
    programs = blocks(page, "rust,no_run")
    assert programs
    for program in programs:
        (folder / "main.rs").write_text(program)
        library = ["--extern", f"tokenmill={RELEASE / 'libtokenmill.rlib'}", "-L", f"dependency={RELEASE / 'deps'}"]
        run(["rustc", "--edition=2024", *library, "main.rs"], folder)
        assert len(run(["./main"], folder).split()) > 2


def test_the_commands_of_the_readme(folder):
    for command in commands("README.md", "tokenmill"):
        # The server has tests of its own below, and a GPU is not always there.
        if "serve" not in command and "--gpu-layers" not in command:
            output = shell(command, folder)
            assert ("your country" in output) if "transcribe" in command else ("chat" in command or output), command


def test_the_grammar_and_the_tool_call(folder):
    grammar, tools = blocks("docs/tools.md", "sh")
    assert shell(grammar, folder) in ("Yes\n", "No\n")
    call = json.loads(shell(tools, folder))["function"]
    assert call["name"] == "weather"
    assert "city" in json.loads(call["arguments"])


def test_embedding_and_reranking(folder):
    saved, printed, ranked = (shell(command, folder) for command in commands("docs/embeddings.md", "tokenmill"))
    assert not saved and (folder / "notes.npy").stat().st_size == 128 + 4 * 384
    assert len(json.loads(printed)["embedding"]) == 128
    assert json.loads(ranked)["relevance_score"] > 0.5
    with serving(RELEASE / "tokenmill", "serve", "-m", "cross-encoder/ms-marco-MiniLM-L6-v2") as served:
        answer = shell(commands("docs/embeddings.md", "curl")[0].replace(DOCUMENTED_URL, served.url), folder)
    assert [result["index"] for result in json.loads(answer)["results"]] == [1]


def test_the_table(folder):
    (folder / "tickets.csv").write_text(blocks("docs/tables.md", "csv")[0])
    (folder / "ticket.json").write_text(blocks("docs/tables.md", "json")[0])
    shell(blocks("docs/tables.md", "sh")[0], folder)
    with (folder / "answers.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [list(row) for row in rows] == [["id", "body", "team", "urgent", "error"]] * 2
    assert all(row["team"] in ("billing", "shipping") and not row["error"] for row in rows)


def test_subtitles_for_a_folder(folder):
    (folder / "recordings").mkdir()
    (folder / "meeting.m4a").rename(folder / "recordings/meeting.m4a")
    shell(next(command for command in commands("docs/speech.md", "tokenmill") if "--output-dir" in command), folder)
    lines = (folder / "subs/meeting.srt").read_text().splitlines()
    assert "your country" in " ".join(lines) and max(map(len, lines)) <= 42


def test_the_draft_model(folder):
    assert shell(blocks("docs/drafts.md", "sh")[0], folder).strip()


@pytest.mark.parametrize("page", ["README.md", "docs/clients.md"])
def test_curl_commands_are_answered(page, server, folder):
    for command in commands(page, "curl"):
        if DOCUMENTED_URL in command:
            answer = shell(command.replace(DOCUMENTED_URL, server.url).replace("curl ", "curl --fail-with-body ", 1), folder)
            assert answer.rstrip().endswith("data: [DONE]") or "error" not in json.loads(answer), command


def test_python_clients_print_a_reply(server, folder):
    programs = blocks("docs/clients.md", "python")
    assert programs
    for program in programs:
        assert run([sys.executable, "-c", program.replace(DOCUMENTED_URL, server.url)], folder).strip()
