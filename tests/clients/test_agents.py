"""Runs each agent through `tokenmill launch`: a first request, a tool round trip, and a second turn after a restart."""

import re
import subprocess
from pathlib import Path

import pytest
from scripted import ANSWER, SECRET, call, write_model
from served import free_port, serving

COMMAND = "cat word.txt"


def run(*words):
    done = subprocess.run(list(map(str, words)), stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=90, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def launch(agent, model, *arguments):
    """The agent's output, and for each of its long prompts the share that came from the cache."""
    output = run("tokenmill", "launch", agent, "-m", model, "--port", free_port(), "--", *arguments)
    log = (Path.home() / ".cache/tokenmill/launch.log").read_text()
    assert not re.search(r"POST \S+ [45]\d\d", log), log
    counts = [(int(prompt), int(cached)) for prompt, cached in re.findall(r"prompt_tokens=(\d+) cached_tokens=(\d+)", log)]
    assert counts, log
    longest = max(prompt for prompt, _ in counts)
    return output, [cached / prompt for prompt, cached in counts if prompt > longest / 2]


@pytest.mark.parametrize(
    ("agent", "tool", "start", "resume"),
    [
        ("claude", call("Bash", {"command": COMMAND}), ["-p"], ["--continue", "-p"]),
        ("codex", call("exec_command", {"cmd": COMMAND}), ["exec"], ["exec", "resume", "--last"]),
        ("opencode", call("bash", {"command": COMMAND}), ["run"], ["run", "--continue"]),
    ],
)
def test_an_agent_calls_a_tool_and_finds_its_prompt_cached(agent, tool, start, resume, project):
    run("git", "init")
    (project / "word.txt").write_text(SECRET)
    model = write_model(project.parent / "mill", tool)
    output, shares = launch(agent, model, *start, "Find the word.")
    assert ANSWER in output
    assert len(shares) == 2 and shares[0] < 0.1 and shares[1] > 0.95, shares
    # In a new conversation, Claude Code puts a fifth of its prompt after the user's first words.
    for arguments, least in [(resume, 0.95), (start, 0.75 if agent == "claude" else 0.95)]:
        output, shares = launch(agent, model, *arguments, "Find it again.")
        assert ANSWER in output
        assert min(shares) > least, shares


def test_aider_edits_a_file_and_finds_its_prompt_cached(project):
    (project / "word.txt").write_text("old\n")
    model = write_model(project.parent / "mill", ["word.txt\n```\nnew\n```\n"])
    options = ["--yes-always", "--no-git", "--no-show-release-notes", "word.txt", "--message"]
    launch("aider", model, *options, "Change the word.")
    assert (project / "word.txt").read_text() == "new\n"
    _, shares = launch("aider", model, "--restore-chat-history", *options, "Change it again.")
    assert shares[0] > 0.5, shares


def test_codex_and_the_ollama_command_take_the_server_for_ollama(project, monkeypatch):
    (project / "word.txt").write_text(SECRET)
    with serving("tokenmill", "serve", write_model(project.parent / "mill", call("exec_command", {"cmd": COMMAND}))) as server:
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        monkeypatch.setenv("CODEX_OSS_BASE_URL", f"{server.url}/v1")
        assert "mill:latest" in run("ollama", "list")
        assert re.search(r"mill:latest .* 262144 +Forever", run("ollama", "ps"))
        assert re.search(r"context length +262144", run("ollama", "show", "mill"))
        assert "<|im_start|>" in run("ollama", "show", "mill", "--template")
        assert ANSWER in run("ollama", "run", "mill", SECRET)
        assert ANSWER in run("codex", "exec", "--oss", "--local-provider", "ollama", "-m", "mill", "--skip-git-repo-check", "Find the word.")


def test_the_ollama_command_manages_the_models_of_a_server_that_loads_on_request(project, monkeypatch):
    write_model(project / "mill", [ANSWER])
    cached = project.parent / "cache/models--org--tiny-GGUF/snapshots/c0ffee/tiny-Q8_0.gguf"
    cached.parent.mkdir(parents=True)
    cached.write_bytes((Path(__file__).parents[1] / "fixtures/tiny/llama/model.gguf").read_bytes())
    monkeypatch.setenv("HF_HUB_CACHE", str(project.parent / "cache"))
    with serving("tokenmill", "serve", "--models-dir", project) as server:
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        assert "mill:latest" in run("ollama", "list") and "mill" not in run("ollama", "ps")
        assert ANSWER in run("ollama", "run", "mill", "Hello")
        assert re.search(r"mill:latest .* 4 minutes from now", run("ollama", "ps"))
        run("ollama", "stop", "mill")
        assert "mill" not in run("ollama", "ps")
        run("ollama", "pull", "mill")
        run("ollama", "rm", "hf.co/org/tiny-GGUF:Q8_0")
        assert not cached.exists()
