#!/usr/bin/env python3
"""Try the limits of docs/limits.md, each at its value and just past it, under caps on memory and time.

Usage: try_limits.py PROGRAM [WORDS...]

At its value an input may fail for another reason, but only past it for the limit's. A crash or a hang always fails.
With WORDS, only the limits whose names hold one of them are tried. It needs Linux and 400 MB of temporary space.
"""

import fcntl
import http.client
import json
import resource
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any, NamedTuple

from served import Served, serving

ROOT = Path(__file__).resolve().parent.parent
TINY = ROOT / "tests/fixtures/tiny"
MIB = 1 << 20
SECONDS = 120
CAPPED = ["prlimit", f"--data={2048 * MIB}", "--core=0", "--nofile=8192"]
WORK = Path()


class Limit(NamedTuple):
    name: str
    value: int
    # Words of the refusal.
    cause: str
    # Gives all that the program says to an input of this size.
    attempt: Callable[[int], str]
    step: int = 1


def run(*args: object, stdin: bytes = b"") -> str:
    done = subprocess.run([*CAPPED, sys.argv[1], *map(str, args)], input=stdin, capture_output=True, timeout=SECONDS, check=False)
    said = (done.stderr + done.stdout[:2000]).decode(errors="replace")
    if done.returncode not in (0, 1, 2) or "panicked" in said:
        raise OSError(f"it crashed with {done.returncode}: {said[:200]}")
    return said


def file(content: Any, name: str = "input", size: int = 0) -> Path:
    """Anything but bytes and text is written as JSON. A file that is given a size ends in a hole."""
    path = WORK / name
    with path.open("wb") as output:
        output.write(content if isinstance(content, bytes) else (content if isinstance(content, str) else json.dumps(content)).encode())
        output.truncate(size or None)
    return path


def copy(model: str) -> Path:
    shutil.rmtree(WORK / "model", ignore_errors=True)
    return Path(shutil.copytree(TINY / model, WORK / "model"))


def ask(*args: object, stdin: bytes = b"") -> str:
    return run("run", "-m", TINY / "qwen3", "--max-tokens", 1, *args, stdin=stdin)


def render(template: str) -> str:
    return ask("--chat-template", file(template), "--print-prompt", "x")


def prompts() -> Iterator[Limit]:
    def schema(value: Any) -> str:
        return ask("--json-schema", file(value), "x")

    def tools(names: list[str]) -> str:
        return ask("--tools", file([{"name": name} for name in names]), "--print-prompt", "x")

    def chat(messages: list[Any]) -> str:
        return ask("--messages", file({"messages": messages}))

    def must_call(parameters: Any) -> str:
        return ask("--tools", file([{"name": "f", "parameters": parameters}]), "--tool-choice", "required", "x")

    def calls(n: int) -> str:
        made = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * n}
        return ask("--print-prompt", "--messages", file({"messages": [{"role": "user", "content": "x"}, made, {"role": "tool", "content": "y"}]}))

    def chain(n: int) -> str:
        return schema({"$ref": "#/$defs/0", "$defs": {str(at): {"items": {"$ref": f"#/$defs/{(at + 1) % (n - 1)}"}} for at in range(n - 1)}})

    def deep_chain(n: int) -> str:
        count = n // 64
        lists = [f'"{at}":' + '{"type":"array","items":' * 62 + f'{{"$ref":"#/$defs/{(at + 1) % count}"}}' + "}" * 62 for at in range(count)]
        return schema('{"$ref":"#/$defs/0","$defs":{' + ",".join(lists) + "}}")

    def wide(n: int) -> str:
        return schema({"properties": {str(at): True for at in range(128)}, "anyOf": [{"type": "object"}] * (n // 128)})

    def grown(step: str, n: int) -> str:
        return render(f"{{% set n = namespace(x=1) %}}{{% for i in range({n}) %}}{{% set n.x = {step} %}}{{% endfor %}}x")

    yield Limit("context", 511, "context", lambda n: ask("--json", "--prompt-ids", ",".join("1" * n)).split("{")[0])
    yield Limit("stdin", 16 * MIB, "stdin is over", lambda n: ask("--raw", stdin=b"a" * n))
    yield Limit("prompt", 16 * MIB, "16 MiB", lambda n: ask("--chat-template", file(f"{{{{ 'a' * {n} }}}}"), "x"))
    yield Limit("word", 512 << 10, "512 KiB", lambda n: run("tokenize", "-m", TINY / "qwen3", stdin=b"a" * n))
    yield Limit("white space", 512 << 10, "512 KiB", lambda n: run("tokenize", "-m", TINY / "gemma3", stdin=b" " * n))
    yield Limit("chat messages", 32_768, "limit of 32768", lambda n: chat([{"role": "user", "content": "x"}] * n))
    yield Limit("chat values", 1 << 18, "262144 JSON", lambda n: chat([{"role": "user", "content": "x", "more": [0] * (n - 4)}]))
    yield Limit("chat depths", 20_900, "add up", lambda n: chat([{"role": "user", "content": "x", "more": json.loads("[" * 98 + str([0] * n) + "]" * 98)}]), 100)
    yield Limit("text file", 128 * MIB, "128 MiB", lambda n: ask("--messages", file("{}", size=n)))
    yield Limit("JSON nesting", 127, "recursion", lambda n: ask("--messages", file('{"a":' * n + "1" + "}" * n)))
    yield Limit("stop strings", 64, "64", lambda n: ask("--json", *[f"--stop=s{at}" for at in range(n)], "x").split("{")[0])
    yield Limit("stop length", 1024, "1024", lambda n: ask("--stop", "s" * n, "x"))
    yield Limit("tools", 512, "at most 512", lambda n: tools([f"f{at}" for at in range(n)]))
    yield Limit("tool name", 128, "128 letters", lambda n: tools(["f" * n]))
    yield Limit("calls in a turn", 1024, "1024 calls", calls)
    yield Limit("schema size", MIB, "1 MiB", lambda n: schema({"title": "a" * (n - 12)}))
    yield Limit("schema references", 1024, "of `$ref`", chain)
    yield Limit("schema minItems", 10_000, "`minItems` is over", lambda n: schema({"type": "array", "minItems": n}))
    yield Limit("schema width", 16_384, "at one place", wide, 128)
    yield Limit("schema chain", 9990, "too long a chain", lambda n: schema({"type": "array", "prefixItems": [True] * n}), 11)
    yield Limit("schema reference depths", 8192, "depths of its", deep_chain, 64)
    yield Limit("schema parts", 65_536, "alternatives in all", lambda n: schema({"const": [True] * n}))
    yield Limit("counted arguments", 1024, "`maxProperties` counts", lambda n: must_call({"required": ["a"], "maxProperties": n + 1}))
    yield Limit("pattern repetition", 1024, "several places", lambda n: schema({"type": "string", "pattern": f"a.{{{n}}}$"}))
    yield Limit("multipleOf", 100_000, "`multipleOf` is over", lambda n: schema({"type": "integer", "multipleOf": n}))
    yield Limit("key name", 64, "bad name", lambda n: run("serve", "--port", 0, "-m", WORK / "absent", "--api-key-file", file("a" * n + " key")))
    yield Limit("threads", 1024, "1024", lambda n: run("inspect", TINY / "llama", "--threads", n).split("path")[0])
    yield Limit("template length", 32_768, "32768 words", lambda n: render("{{a}}b" * (n // 4)), 4)
    yield Limit("template tag", 2048, "2048 in a tag", lambda n: render("{{" + "not " * (n - 3) + "a}}"))
    yield Limit("template nesting", 149, "recursion", lambda n: render("{% if 1 %}" * n + "x" + "{% endif %}" * n))
    yield Limit("template macros", 80, "recursion", lambda n: render(f"{{% macro f(n) %}}{{{{ n and f(n - 1) }}}}{{% endmacro %}}{{{{ f({n}) }}}}"), 20)
    yield Limit("template value", 64 * MIB, "64 MiB", lambda n: render(f"{{% set s = 'a' * {n - 32} %}}x"))
    yield Limit("template output", 127, "64 MiB", lambda n: render(f"{{% for i in range({n}) %}}{'a' * MIB}{{% endfor %}}"))
    yield Limit("template levels", 256, "256 levels", lambda n: grown("[n.x]", n))
    yield Limit("template range", 100_000, "too many", lambda n: render(f"{{{{ range({n}) | length }}}}"))
    yield Limit("template padding", 4096, "4096", lambda n: render(f"{{{{ 'a'.center({n}) }}}}"))
    yield Limit("template instructions", 10, "too long", lambda n: grown("'a' * 10000000", n), 9999)
    yield Limit("template time", 1, "too long", lambda n: grown("([1] * 999999)[i]", n), 9999)


def models() -> Iterator[Limit]:
    def text(value: bytes) -> bytes:
        return struct.pack("<Q", len(value)) + value

    def gguf(tensors: int, entries: int, body: bytes, size: int = 0) -> str:
        return run("inspect", file(b"GGUF" + struct.pack("<IQQ", 3, tensors, entries) + body, size=size))

    def apr(tensors: int, metadata: bytes) -> str:
        header = struct.pack("<4sHHIQIQQ", b"APR\0", 2, 0x400, tensors, 64, len(metadata), 64 + len(metadata), 0)
        index = b"".join(struct.pack("<H5sBBQQ", 5, b"%05d" % at, 0, 0, 0, 4) for at in range(tensors))
        return run("inspect", file(header + struct.pack("<I20x", zlib.crc32(header + bytes(20))) + metadata + index + bytes(4)))

    def setting(model: str, key: str) -> Callable[[int], str]:
        def attempt(n: int) -> str:
            config = json.loads((copy(model) / "config.json").read_text())
            inner, _, name = key.rpartition(".")
            config.get(inner, config)[name] = n
            return run("inspect", file(config, "model/config.json").parent)

        return attempt

    def bundle(name: str, change: Callable[[str], str], size: int = 0) -> str:
        path = copy("../coreml/monolithic" if "mil" in name else "../coreml/chunked") / name
        file(change(path.read_text()), f"model/{name}", size)
        return run("inspect", WORK / "model")

    def shaped(lens: list[int]) -> str:
        return bundle(graph, lambda _: f"program(1.3) {{ func main<ios18>(tensor<fp16, {lens}> x) {{ }} -> (x); }}")

    graph = "qwen_monolithic_full.mlmodelc/model.mil"
    yield Limit("GGUF tensors", 65_536, "limit", lambda n: gguf(n, 0, b"".join(text(b"%d" % at) + bytes(16) for at in range(n))))
    yield Limit("GGUF entries", 65_536, "limit", lambda n: gguf(0, n, b"".join(text(b"%d" % at) + bytes(5) for at in range(n))))
    yield Limit("GGUF array", 1 << 22, "limit", lambda n: gguf(0, 1, text(b"a") + struct.pack("<IIQ", 9, 8, n), 33 * MIB))
    yield Limit("GGUF string", 64 * MIB, "limit", lambda n: gguf(0, 1, text(b"a") + struct.pack("<IQ", 8, n), 65 * MIB))
    yield Limit("GGUF axes", 4, "dimensions", lambda n: gguf(1, 0, text(b"a") + struct.pack("<I", n), 999))
    yield Limit("GGUF axis", (1 << 32) - 1, "limit", lambda n: gguf(1, 0, text(b"a") + struct.pack("<IQ", 1, n), 999))
    yield Limit("GGUF alignment", 30, "alignment", lambda n: gguf(0, 1, text(b"general.alignment") + struct.pack("<IQ", 10, 1 << n)))
    yield Limit("APR tensors", 65_536, "limit", lambda n: apr(n, b"{}"))
    yield Limit("APR metadata", 64 * MIB, "limit", lambda n: apr(0, b"{}".ljust(n)))
    yield Limit("APR values", 1 << 22, "limit", lambda n: apr(0, b'{"a":[0' + b",0" * (n - 2) + b"]}"))
    yield Limit("JSON values", 1 << 22, "limit", lambda n: run("inspect", file('{"a":[0' + ",0" * (n - 2) + "]}", copy("llama").name + "/config.json").parent))
    yield Limit("safetensors header", 100_000_000, "too large", lambda n: run("inspect", file(struct.pack("<Qc", n, b"{"), copy("llama").name + "/model.safetensors", n + 8)))
    yield Limit("setting", 1 << 24, "whole number", setting("llama", "max_position_embeddings"))
    yield Limit("layers", 4096, "limit", setting("llama", "num_hidden_layers"))
    yield Limit("head size", 4096, "limit", setting("llama", "head_dim"), 2)
    yield Limit("convolution", 16, "limit", setting("qwen3_5", "text_config.linear_conv_kernel_dim"))
    yield Limit("speech bins", 1024, "suit", setting("qwen3_asr", "audio_config.num_mel_bins"))
    yield Limit("speech window", 65_536, "suit", setting("qwen3_asr", "audio_config.n_window_infer"))
    yield Limit("bundle meta.yaml", MIB, "1 MiB", lambda n: bundle("meta.yaml", lambda meta: meta.ljust(n)))
    yield Limit("bundle chunks", 99, "limit", lambda n: bundle("meta.yaml", lambda meta: meta.replace("num_chunks: 2", f"num_chunks: {n}")))
    yield Limit("bundle YAML nesting", 63, "YAML", lambda n: bundle("meta.yaml", lambda meta: meta + "\na: " + "[" * n + "]" * n))
    yield Limit("bundle graph", 256 * MIB, "256 MiB", lambda n: bundle(graph, str, n))
    yield Limit("bundle axes", 8, "limit", lambda n: shaped([1] * n))
    yield Limit("bundle elements", 1 << 36, "too large", lambda n: shaped([n]))


def audio() -> Iterator[Limit]:
    def transcribe(*args: object, model: str = "whisper") -> str:
        return run("transcribe", "-m", TINY / model, "--max-tokens", 1, "--no-fallback", *args)

    def wav(rate: int) -> Path:
        return file(struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", 3236, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", 3200), size=3244)

    def webm(packets: list[tuple[int, bytes]]) -> str:
        """Opus packets, each at its time in milliseconds."""

        def element(name: int, body: bytes) -> bytes:
            return name.to_bytes((name.bit_length() + 7) // 8) + (1 << 56 | len(body)).to_bytes(8) + body

        head = element(0x63A2, b"OpusHead" + struct.pack("<BBHI3x", 1, 1, 0, 48_000))
        track = element(0xAE, element(0xD7, b"\1") + element(0x83, b"\2") + element(0x86, b"A_OPUS") + head)
        clusters = (element(0x1F43B675, element(0xE7, at.to_bytes(8)) + element(0xA3, b"\x81\0\0\x80" + data)) for at, data in packets)
        return transcribe(file(element(0x1A45DFA3, b"") + element(0x18538067, element(0x1654AE6B, track) + b"".join(clusters))))

    def mp4_packet(n: int) -> str:
        sound = (samples / "faststart.m4a").read_bytes()
        at = sound.index(b"stsz") + 16
        return transcribe(file(sound[:at] + n.to_bytes(4) + sound[at + 4 :]))

    def mp4_index(n: int) -> str:
        """Nearly all of it is a hole, which lists chunks of one sample each. Their size is too large, which ends the reading."""

        def box(name: bytes, body: bytes, hole: int = 0) -> bytes:
            return (8 + len(body) + hole).to_bytes(4) + name + body

        def words(name: bytes, *values: int, hole: int = 0) -> bytes:
            return box(name, struct.pack(f">{len(values)}I", *values), hole)

        def index(hole: int) -> bytes:
            sound = box(b"stsd", (1).to_bytes(8) + words(b"sowt", 0, 0, 0, 0, 1 << 16 | 16, 0, 16_000 << 16))
            sound += words(b"stts", 0, 0) + words(b"stsz", 0, 1 << 30, hole // 4) + words(b"stsc", 0, 1, 1, 1, 1)
            tables = box(b"minf", box(b"stbl", sound + words(b"stco", 0, hole // 4, hole=hole), hole), hole)
            media = words(b"hdlr", 0, 0, int.from_bytes(b"soun")) + words(b"mdhd", 0, 0, 0, 16_000) + tables
            return box(b"trak", words(b"tkhd", 0, 0, 0, 1) + box(b"mdia", media, hole), hole)

        hole = n - len(index(0))
        start = box(b"ftyp", b"M4A \0\0\0\0") + box(b"moov", index(hole), hole)
        return transcribe(file(start, size=len(start) + hole))

    def junk(n: int) -> str:
        sound = (samples / "vorbis.ogg").read_bytes()
        at = sound.rindex(b"OggS")
        return transcribe(file(sound[:at] + b"j" * (n - 1) + sound[at:]))

    samples = ROOT / "crates/audio/tests/fixtures"
    quiet = b"\xf8\xff\xfe"
    yield Limit("audio rate, highest", 768_000, "error", lambda n: transcribe(wav(n)))
    yield Limit("audio rate, lowest", 1000, "error", lambda n: transcribe(wav(n)), -1)
    yield Limit("audio packet", 16 * MIB, "index", mp4_packet)
    yield Limit("audio index", 256 * MIB, "over 256 MiB", mp4_index)
    yield Limit("audio damage", 4 * MIB, "error", junk)
    yield Limit("audio bad packets", 100, "too many", lambda n: webm([(0, quiet)] + [(20 * at + 20, b"\xfb\0") for at in range(n)]))
    yield Limit("audio gap", 600, "[0.0 s", lambda n: webm([(0, quiet), (1000 * n, quiet)]))
    yield Limit("audio silence", 23, "over four hours", lambda n: webm([(600_000 * at, quiet) for at in range(n + 1)]), 999)
    # It is half of the context, which is 448 in a real Whisper.
    yield Limit("audio prompt", 31, "takes 31", lambda n: transcribe(wav(16_000), "--prompt", "~" * (n - 1)))


class OneFileHub(BaseHTTPRequestHandler):
    """Gives every repository one small file, whose ETag is `abc`."""

    def do_GET(self) -> None:
        body = json.dumps({"sha": "c0ffee", "siblings": [{"rfilename": "m.gguf"}]}).encode()
        self.wfile.write(b"HTTP/1.0 200 OK\r\nETag: abc\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body * (self.command == "GET")))

    do_HEAD = do_GET


def locks() -> Iterator[Limit]:
    def hold(path: Path, seconds: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        threading.Timer(seconds, lock.close).start()

    def cache(seconds: int) -> str:
        hold(WORK / "prefixes/tokenmill.lock", seconds)
        return ask("--cache-dir", WORK / "prefixes", "x")

    def pull(seconds: int) -> str:
        hold(WORK / f"hub/.locks/models--org--m{seconds}/abc.lock", seconds)
        with HTTPServer(("127.0.0.1", 0), OneFileHub) as hub:
            threading.Thread(target=hub.serve_forever, daemon=True).start()
            variables = {"HF_HOME": str(WORK), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
            done = subprocess.run([sys.argv[1], "pull", f"org/m{seconds}"], env=variables, capture_output=True, text=True, timeout=SECONDS, check=False)
            hub.shutdown()
        return done.stderr

    yield Limit("cache lock", 1, "has held", cache, 4)
    yield Limit("download lock", 28, "written nothing", pull, 6)


def server(served: Served) -> Iterator[Limit]:
    def post(path: str, body: Any, headers: dict[str, str] | None = None) -> str:
        with closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=SECONDS)) as link:
            with suppress(BrokenPipeError, ConnectionResetError):
                link.request("POST", f"/v1/{path}", body if isinstance(body, bytes) else json.dumps(body), headers or {})
            response = link.getresponse()
            return f"HTTP {response.status} {response.read()[:300]!r}"

    def complete(**fields: Any) -> str:
        return post("completions", {"model": "qwen3", "prompt": "x", "max_tokens": 1} | fields)

    def form(*fields: tuple[str, bytes], size: int = 0) -> str:
        parts = (b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n' % (name.encode(), value) for name, value in fields)
        return post("audio/transcriptions", (b"".join(parts) + b"--b--").ljust(size), {"Content-Type": "multipart/form-data; boundary=b"})

    def first_answer(messages: list[bytes], wait: float, last_only: bool = False) -> str:
        """Sends each on a connection of its own, and holds them all open. A closed one answers with an empty text."""
        with ExitStack() as stack:
            links = [stack.enter_context(socket.create_connection(("127.0.0.1", served.port), SECONDS)) for _ in messages]
            for link, message in zip(links, messages, strict=True):
                with suppress(BrokenPipeError, ConnectionResetError):
                    link.sendall(message)
            time.sleep(wait)
            for link in links[-1:] if last_only else links:
                link.setblocking(False)
                with suppress(BlockingIOError):
                    return f"answered {link.recv(200)!r}"
            return "silent"

    def unfinished(path: str, size: int) -> bytes:
        head = f"POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=b\r\nContent-Length: {size}\r\n\r\n"
        return head.encode() + bytes(size - 1)

    def echoed(n: int) -> str:
        """The size is checked before the prompt is found to be too long."""
        return complete(prompt="a" * (n // 64), n=64, echo=True)

    def unread(n: int) -> str:
        """Each answer repeats 15 MiB of its request, and only its start is read."""
        body = json.dumps({"model": "qwen3", "input": "x", "max_output_tokens": 1, "metadata": {"a": "a" * 15 * MIB}}).encode()
        with ExitStack() as stack:
            for _ in range(n):
                link = stack.enter_context(socket.create_connection(("127.0.0.1", served.port), SECONDS))
                link.sendall(b"POST /v1/responses HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
                status = link.recv(12).decode()
            return status

    # It counts 200 MiB, and its many replies keep it running.
    schema = {"type": "string", "minLength": 9999, "examples": [0] * 200_000}
    body = json.dumps({"model": "qwen3", "prompt": "x", "n": 50, "max_tokens": 500, "response_format": {"type": "json_object", "schema": schema}})
    heavy = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    yield Limit("server body", 16 * MIB, "HTTP 413", lambda n: post("completions", b"{}".ljust(n)))
    yield Limit("server values", MIB, "HTTP 413", lambda n: post("completions", {"a": [0] * (n - 4)}), 4)
    yield Limit("server nesting", 127, "nested", lambda n: post("completions", b"[" * n + b"]" * n))
    yield Limit("server headers", 63 << 10, "HTTP 431", lambda n: post("completions", {}, {"Long": "a" * n}), 65 << 10)
    yield Limit("server form", 128 * MIB, "HTTP 413", lambda n: form(size=n))
    yield Limit("server form fields", 64, "64", lambda n: form(*[("include[]", b"")] * n))
    yield Limit("server form text", MIB, "HTTP 413", lambda n: form(("prompt", b"a" * n)))
    yield Limit("server choices", 128, "1 to 128", lambda n: complete(n=n))
    yield Limit("server alternatives", 20, "HTTP 400", lambda n: complete(logprobs=n))
    yield Limit("server answer", 128 * MIB, "128 MiB", echoed, 64)
    yield Limit("server all requests", 1, "429", lambda n: first_answer([heavy] * n, 5))
    yield Limit("server all answers", 34, "429", unread)
    yield Limit("server queue", 8 + 100, "HTTP 4", lambda n: complete(n=n))
    yield Limit("server texts", 2048, "HTTP 400", lambda n: post("embeddings", {"model": "bert", "input": ["a"] * n}))
    yield Limit("server text", 256 << 10, "256 KiB", lambda n: post("embeddings", {"model": "bert", "input": "a" * n}))
    yield Limit("server rendered ids", 512, "context holds", lambda n: post("completions/render", {"model": "qwen3", "prompt": [1] * n}))
    yield Limit("server all bodies", 16, "429", lambda n: first_answer([unfinished("completions", 16 * MIB)] * n, 1))
    yield Limit("server all audio", 4, "429", lambda n: first_answer([unfinished("audio/transcriptions", 128 * MIB)] * n, 1))
    yield Limit("server connections", 4096, "silent", lambda n: first_answer([b""] * (n - 1) + [health], 2, last_only=True))
    yield Limit("server idle time", 1, "answered b''", lambda n: first_answer([b"GET"], n), 30)
    yield Limit("server body time", 1, "408", lambda n: first_answer([unfinished("completions", 9)], n), 30)


def holds(limit: Limit) -> bool:
    started = time.monotonic()
    try:
        within, past = (limit.attempt(n) for n in [limit.value, limit.value + limit.step])
        fault = f"at it: {within[:200]}" if limit.cause in within else "" if limit.cause in past else f"past it: {past[:200]}"
    except (OSError, subprocess.TimeoutExpired) as error:
        fault = str(error)
    print(f"{'FAIL' if fault else 'PASS'} {limit.name} ({time.monotonic() - started:.1f} s) {fault}".rstrip(), flush=True)
    return not fault


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    resource.setrlimit(resource.RLIMIT_NOFILE, (8192, 8192))
    names = [word for name in ["qwen3", "bert", "whisper"] for word in ("-m", TINY / name, "--name", name)]
    with tempfile.TemporaryDirectory() as work, serving(*CAPPED, sys.argv[1], "serve", *names, "--queue", 100) as served:
        WORK = Path(work)
        words = sys.argv[2:] or [""]
        limits = [limit for limit in [*prompts(), *models(), *audio(), *locks(), *server(served)] if any(word in limit.name for word in words)]
        results = [holds(limit) for limit in limits]
        served.call("/health")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    print(f"{sum(results)} passed, {results.count(False)} failed; no process took over {peak} MiB")
    sys.exit(not all(results))
