"""The manifests, against the Kubernetes schemas and against the program. test_router.py runs the router's options."""

import copy
import json
import os
import re
import shlex
import subprocess
from dataclasses import replace

import pytest
from common import metric
from conftest import PROGRAM, ROOT, TINY, serving
from kubernetes_validate import ValidationError, validate
from manifests import RESOURCES, arguments, container, resource

MODEL = TINY / "llama"
WORKLOADS = [each for each in RESOURCES if "template" in each.get("spec", {})]


@pytest.mark.parametrize("version", ["1.33", "1.37"])
def test_the_manifests_follow_the_schemas(version):
    for each in RESOURCES:
        validate(each, version, strict=True)
    misspelled = copy.deepcopy(resource("Deployment", "tokenmill"))
    misspelled["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(ValidationError):
        validate(misspelled, version, strict=True)


def test_selectors_and_images_agree_with_what_they_name():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    (version,) = re.findall(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)
    assert re.findall(r"vllm-router==\S+", dockerfile) == re.findall(r"vllm-router==\S+", (ROOT / "tools/requirements.txt").read_text())
    for workload in WORKLOADS:
        pod = workload["spec"]["template"]["spec"]
        assert pod["securityContext"]["runAsNonRoot"] and dockerfile.count(f"\nUSER {pod['securityContext']['runAsUser']}:") == 2
        assert pod["enableServiceLinks"] is False
        containers = pod["containers"] + pod.get("initContainers", [])
        assert all(each["image"].endswith(f":{version}") and f"--tag {each['image']} " in dockerfile for each in containers)
    for name in ["tokenmill", "tokenmill-router"]:
        deployment = resource("Deployment", name)["spec"]
        labels = deployment["template"]["metadata"]["labels"]
        assert labels == deployment["selector"]["matchLabels"] == resource("PodDisruptionBudget", name)["spec"]["selector"]["matchLabels"]
        assert labels == resource("Service", name)["spec"]["selector"]
    ((key, value),) = resource("Service", "tokenmill")["spec"]["selector"].items()
    port = container("Deployment", "tokenmill")["ports"][0]["containerPort"]
    assert f"--port={port}" in container("Deployment", "tokenmill")["args"]
    assert {f"--selector={key}={value}", f"--service-discovery-port={port}"} <= set(container("Deployment", "tokenmill-router")["args"])


def test_replicas_need_a_key_and_only_nginx_faces_the_network_in_a_router():
    (key,) = (each for each in container("Deployment", "tokenmill")["env"] if each["name"] == "TOKENMILL_API_KEY")
    assert not key["valueFrom"]["secretKeyRef"].get("optional")
    assert not any("--no-key" in path.read_text() for path in (ROOT / "deploy").iterdir())
    router = container("Deployment", "tokenmill-router")
    config = resource("ConfigMap", "tokenmill-router")["data"]["nginx.conf"]
    (upstream,) = re.findall(r"server 127.0.0.1:(\d+)", config)
    assert f"server tokenmill:{resource('Service', 'tokenmill')['spec']['ports'][0]['port']} " in config
    assert {"--host=127.0.0.1", f"--port={upstream}"} <= set(router["args"])
    ports = {router[probe]["httpGet"]["port"] for probe in ["readinessProbe", "livenessProbe"]}
    (port,) = ports | {resource("Service", "tokenmill-router")["spec"]["ports"][0]["targetPort"]}
    assert f"listen {port};" in config


def test_a_replica_answers_its_probes_and_has_the_metrics_that_scale_it():
    with serving(PROGRAM, *arguments("Deployment", "tokenmill", without=("--host", "--port", "--model")), "-m", MODEL) as server:
        for probe in ["startupProbe", "readinessProbe", "livenessProbe"]:
            assert server.call(container("Deployment", "tokenmill")[probe]["httpGet"]["path"]) == {"status": "ok"}
        for wanted in resource("HorizontalPodAutoscaler", "tokenmill")["spec"]["metrics"]:
            assert metric(server, wanted["pods"]["metric"]["name"]) == 0


def test_systemd_accepts_the_unit_and_the_server_starts_with_its_settings(tmp_path):
    unit = (ROOT / "deploy/tokenmill.service").read_text().replace("/usr/local/bin/tokenmill", os.path.abspath(PROGRAM))
    (tmp_path / "tokenmill.service").write_text(unit)
    # A setting that systemd does not know is only a warning, so there must be no output.
    verified = subprocess.run(["systemd-analyze", "verify", tmp_path / "tokenmill.service"], capture_output=True, text=True, check=False)
    assert (verified.returncode, verified.stdout + verified.stderr) == (0, "")

    (tmp_path / "keys").write_text("alice sesame\n")
    unit = unit.replace("/etc/tokenmill", str(tmp_path)).replace("%C", str(tmp_path))
    variables = re.findall(r"^Environment=(.*)", unit, re.MULTILINE)
    (command,) = re.findall(r"^ExecStart=(.*)", unit, re.MULTILINE)
    with serving("env", *variables, f"TOKENMILL_MODEL={MODEL}", *shlex.split(command)) as server:
        with pytest.raises(OSError, match="401"):
            server.call("/v1/models")
        assert replace(server, key="sesame").call("/v1/models")["data"][0]["id"] == "llama"


def test_the_pods_of_the_job_answer_each_line_once(tmp_path):
    ids = [f"line-{number:02}" for number in range(30)]
    lines = ({"custom_id": each, "url": "/v1/completions", "body": {"prompt": each, "max_tokens": 2}} for each in ids)
    (tmp_path / "input.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for index in range(resource("Job", "tokenmill-batch")["spec"]["completions"]):
        words = [word.replace("$(JOB_COMPLETION_INDEX)", str(index)) for word in arguments("Job", "tokenmill-batch", without="--model")]
        subprocess.run([PROGRAM, *words, "-m", MODEL], cwd=tmp_path, check=True)
    records = [json.loads(line) for path in tmp_path.glob("output-*.jsonl") for line in path.read_bytes().splitlines()]
    assert sorted(record["custom_id"] for record in records if record["error"] is None) == ids
