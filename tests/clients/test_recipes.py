"""Runs the recipes of the manual."""

import re
import subprocess
import sys
from pathlib import Path

from scripted import ANSWER, SECRET, write_model
from served import serving

PAGE = (Path(__file__).parents[2] / "docs/agents.md").read_text()
DOCUMENTED_URL = "http://127.0.0.1:8080"


def run(*words):
    return subprocess.check_output(words, stdin=subprocess.DEVNULL, text=True, timeout=120)


def test_the_python_programs_print_something(project):
    programs = re.findall(r"^```python\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
    assert programs
    with serving(*re.search("^tokenmill serve .*", PAGE, re.MULTILINE)[0].split()) as server:
        for program in programs:
            assert run(sys.executable, "-c", program.replace(DOCUMENTED_URL, server.url)).strip()


def test_agents_can_be_pointed_at_a_server_by_hand(project):
    endings = {"Claude Code": "-p", "Codex CLI": "exec --skip-git-repo-check", "aider": "--yes-always --no-git --message"}
    with serving("tokenmill", "serve", write_model(project.parent / "NAME", ["No word is here."])) as server:
        for agent, ending in endings.items():
            command = re.search(rf"^\| {agent} \|.*\| `(.*)` \|$", PAGE, re.MULTILINE)[1].replace(DOCUMENTED_URL, server.url)
            assert ANSWER in run("sh", "-c", f"{command} {ending} {SECRET}"), command
