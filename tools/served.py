"""Starts a server on the loopback interface, for checks and load tests."""

import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any


@dataclass
class Served:
    port: int
    pid: int
    key: str | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def send(self, path: str, body: dict[str, Any] | None = None) -> http.client.HTTPConnection:
        """Send a request, and leave its answer unread."""
        link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=900)
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        link.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
        return link

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with closing(self.send(path, body)) as link:
            response = link.getresponse()
            if response.status != 200:
                raise OSError(f"{path} gave {response.status}: {response.read()!r}")
            return json.load(response)


def free_port() -> int:
    with closing(socket.create_server(("127.0.0.1", 0))) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def serving(*command: object) -> Iterator[Served]:
    """Run `command --port N` until the block ends. It must have a /health route."""
    port = free_port()
    with tempfile.TemporaryFile() as log, subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log) as child:
        try:
            served = Served(port, child.pid)
            while True:
                if child.poll() is not None:
                    log.seek(0)
                    raise OSError(f"{command[0]} ended with {child.returncode}: {log.read().decode()[-2000:]}")
                with suppress(OSError), closing(served.send("/health")) as link:
                    if link.getresponse().status == 200:
                        break
                time.sleep(0.05)
            yield served
        finally:
            child.terminate()
