"""Starts nginx and vllm-router on loopback, with the options of deploy/ apart from service discovery."""

import itertools
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from manifests import arguments, resource
from served import Served, free_port, serving


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def routing(replica_ports, folder):
    """Gives nginx, which clients talk to."""
    options = arguments("Deployment", "tokenmill-router", without=("--host", "--port", "--prometheus", "--service-discovery", "--selector"))
    options += ["--host=127.0.0.1", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    workers = [f"http://127.0.0.1:{port}" for port in replica_ports]
    with (
        serving(Path(sys.executable).with_name("vllm-router"), *options, "--worker-urls", *workers) as router,
        nginx(router.port, replica_ports, folder) as front,
    ):
        yield front


@contextmanager
def nginx(router_port, replica_ports, folder):
    port, turns = free_port(), itertools.cycle(replica_ports)
    config = resource("ConfigMap", "tokenmill-router")["data"]["nginx.conf"]
    config = config.replace("/tmp/", f"{folder}/").replace("listen 8080", f"listen 127.0.0.1:{port}").replace(":8081", f":{router_port}")
    # The replicas take turns in place of the Service.
    (folder / "nginx.conf").write_text(re.sub("tokenmill:80", lambda _: f"127.0.0.1:{next(turns)}", config))
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", folder / "nginx.conf", "-g", "master_process off; user root;"]) as child:
        front = Served(port, child.pid)

        def answers():
            assert child.poll() is None
            with suppress(OSError), closing(front.send("/liveness")) as link:
                return link.getresponse().status == 200

        try:
            wait_until(answers)
            yield front
        finally:
            child.terminate()
