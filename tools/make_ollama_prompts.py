#!/usr/bin/env python3
"""Writes tests/fixtures/ollama.json: the prompts that Ollama builds from some Modelfiles and chats.

Usage: make_ollama_prompts.py PATH_OF_OLLAMA

It starts its own Ollama, on a loopback port and with an empty store.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

Json = dict[str, Any]

FIXTURES = Path(__file__).resolve().parent.parent / "tests/fixtures"

PORT = {"type": "string", "description": "A port, such as <Brest> & others", "enum": ["Brest", "Cork"]}
DAYS = {"type": "array", "description": "Days from now", "items": {"type": "integer"}}
PARAMETERS = {"type": "object", "required": ["port"], "properties": {"days": DAYS, "port": PORT}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Gives the tide", "parameters": PARAMETERS}}]


def say(role: str, content: str, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def call(id: str, **arguments: Any) -> Json:
    return {"id": id, "function": {"name": "tide", "arguments": arguments}}


QUESTION = say("user", "When is high tide?")
ROUND = [
    QUESTION,
    say("assistant", "", tool_calls=[call("call00001", days=[1], port="Brest"), call("call00002", port="Cork")]),
    say("tool", "At six", tool_call_id="call00001", tool_name="tide"),
    say("tool", "At seven", tool_call_id="call00002", tool_name="tide"),
]
CHATS: dict[str, Json] = {
    "question": {"messages": [QUESTION]},
    "turns": {
        "messages": [say("system", "Be brief."), say("user", "Hello"), say("assistant", "Hi", thinking="Hm"), QUESTION]
    },
    "repeated": {"messages": [say("user", "Hello"), QUESTION]},
    "think": {"messages": [QUESTION], "think": True},
    "no_think": {"messages": [QUESTION], "think": False},
    "tools": {"messages": [QUESTION], "tools": TOOLS},
    "results": {"messages": ROUND, "tools": TOOLS, "think": False},
    "old_thought": {"messages": [QUESTION, say("assistant", "<think>Hm</think>\nAt six"), QUESTION]},
}
PLAIN = ["question", "turns", "repeated"]

# It has system prompts, tools and thinking.
FULL = """{{- /* The index of the last question. */ -}}
{{- $asked := -1 }}
{{- range $i, $m := .Messages }}{{ if eq $m.Role "user" }}{{ $asked = $i }}{{ end }}{{ end }}
{{- with .System }}[rules] {{ . }}
{{ end }}
{{- range .Tools }}[tool] {{ json .Function }}
{{ range $name, $it := .Function.Parameters.Properties }}
  {{- printf "%s: %s (%v)\\n" $name (toTypeScriptType $it) $it.Type }}
{{- end }}
{{- end }}
{{- range $i, $_ := .Messages }}
  {{- $last := eq (len (slice $.Messages $i)) 1 }}
  {{- if eq .Role "system" }}{{ continue }}
  {{- else if eq .Role "user" "tool" }}[{{ .Role }}{{ with .ToolName }} {{ . }}{{ end }}] {{ .Content }}
    {{- if and $.IsThinkSet (eq $i $asked) }} /{{ if $.Think }}{{ $.ThinkLevel }}{{ else }}none{{ end }}{{ end }}
  {{- else }}[model] {{ if and .Thinking (gt $i $asked) }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
    {{- range .ToolCalls }}<call>{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}</call>{{ end }}
    {{- if $last }}{{ break }}{{ end }}
  {{- end }}
{{ if $last }}[model] {{ end }}
{{- end }}"""

EXCHANGE = "{{ if .System }}S: {{ .System }}\n{{ end }}Q: {{ .Prompt }}\nA: {{ .Response }}.\n"
OWN_MESSAGES = [say("user", "Who are you?"), say("assistant", "The miller.")]

# The fields of /api/create, and the chats to try.
MODELS: dict[str, tuple[Json, list[str]]] = {
    "full": ({"template": FULL}, list(CHATS)),
    "exchange": ({"template": EXCHANGE}, PLAIN),
    "no_response": ({"template": "{{ .System }}|{{ .Prompt }}|"}, PLAIN),
    "optional_response": ({"template": "{{ .System }}<{{ .Prompt }}>{{ if .Response }}{{ .Response }}{{ end }};"}, PLAIN),
    "own_system": ({"template": EXCHANGE, "system": "Speak like a miller."}, PLAIN),
    "own_messages": ({"template": FULL, "system": "Speak like a miller.", "messages": OWN_MESSAGES}, PLAIN),
}
SWITCHED = [*PLAIN, "think", "no_think", "tools", "results"]
RENDERERS = {
    "gemma4-small": SWITCHED,
    "gemma4-large": SWITCHED,
    "glm-4.7": SWITCHED,
    "lfm2": PLAIN,
    "nemotron-3-nano": SWITCHED,
    "qwen3-coder": [*PLAIN, "tools", "results"],
    "qwen3-vl-instruct": [*PLAIN, "tools", "results"],
    "qwen3-vl-thinking": [*PLAIN, "tools"],
    "qwen3.5": SWITCHED,
}
for name, chats in RENDERERS.items():
    MODELS[name] = ({"renderer": name, "parser": "gemma4" if name.startswith("gemma4") else name}, chats)


def request(host: str, route: str, body: Json | None = None) -> Any:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    data = json.dumps({**body, "stream": False}).encode() if body else None
    return json.load(opener.open(f"http://{host}/api/{route}", data))


def wait_for(host: str) -> Any:
    for _ in range(100):
        try:
            return request(host, "version")["version"]
        except OSError:
            time.sleep(0.2)
    sys.exit("Ollama did not start")


def prompts_of(host: str, name: str, fields: Json, chats: list[str]) -> Json:
    request(host, "create", {"model": name, "from": "base", **fields})
    debug = {"model": name, "_debug_render_only": True, "truncate": False}
    return {chat: request(host, "chat", {**debug, **CHATS[chat]})["_debug_info"]["rendered_template"] for chat in chats}


def main(ollama: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": os.environ["PATH"], "HOME": home, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
        quiet: Json = {"env": env, "cwd": home, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = subprocess.Popen([ollama, "serve"], **quiet)
        try:
            version = wait_for(host)
            Path(home, "Modelfile").write_text(f"FROM {FIXTURES / 'tiny/qwen3/model.gguf'}\n")
            subprocess.run([ollama, "create", "base"], check=True, **quiet)
            models = {name: {**it[0], "prompts": prompts_of(host, name, *it)} for name, it in MODELS.items()}
        finally:
            server.terminate()
            server.wait()
    fixture = {"ollama": version, "chats": CHATS, "models": models}
    (FIXTURES / "ollama.json").write_text(json.dumps(fixture, indent=1) + "\n")


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
