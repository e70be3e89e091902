"""nginx and vllm-router before two servers, all on loopback, with the options of deploy/ apart from service discovery."""

import http.client
import itertools
import json
import os
import random
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.request import urlopen

import pytest
from common import metric
from conftest import PROGRAM, TINY
from manifests import arguments, container
from routing import routing, wait_until
from served import Served, serving

CHAT = "/v1/chat/completions"
CLIENTS = 6
KEY = "sesame"


@dataclass
class Cluster:
    router: Served
    replicas: list[Served]


@pytest.fixture
def cluster(tmp_path):
    # With this context, a reply without a limit goes on until it is stopped.
    model = Path(shutil.copytree(TINY / "llama", tmp_path / "mill"))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1_000_000}))
    replica = arguments("Deployment", "tokenmill", without=("--host", "--port", "--model", "--threads"))
    with ExitStack() as stack:
        replicas = [stack.enter_context(serving(PROGRAM, *replica, "-m", model, "--threads", 1, "--api-key", KEY)) for _ in range(2)]
        front = replace(stack.enter_context(routing([each.port for each in replicas], tmp_path)), key=KEY)
        yield Cluster(front, [replace(each, key=KEY) for each in replicas])


def text(seed):
    """No two have a prefix in common."""
    return f"{seed} " + " ".join(random.Random(seed).choices(["mill", "river", "stone", "grain"], k=80))


def chat(seed, tokens, streams):
    return {"messages": [{"role": "user", "content": text(seed)}], "max_tokens": tokens, "ignore_eos": True, "stream": streams}


@contextmanager
def held_stream(cluster, seed, tokens=None):
    """Gives a response that has begun, and the replica that is writing it."""
    before = [metric(each, "vllm:prompt_tokens_total") for each in cluster.replicas]

    def grown():
        return [each for each, count in zip(cluster.replicas, before) if metric(each, "vllm:prompt_tokens_total") > count]

    with closing(cluster.router.send(CHAT, chat(seed, tokens, streams=True))) as link, link.getresponse() as response:
        assert response.status == 200
        wait_until(grown)
        yield response, grown()[0]


def outcome(router, seed):
    """What became of one request. Every other one is streamed, and every third has a field that takes it past vllm-router."""
    streams, more = seed % 2 == 0, {"skip_special_tokens": False} if seed % 3 == 0 else {}
    with closing(router.send(CHAT, chat(seed, 20, streams) | more)) as link:
        response = link.getresponse()
        if response.status != 200:
            return f"{response.status} {response.read()}"
        if not streams:
            return "whole" if json.load(response)["usage"]["completion_tokens"] == 20 else "short"
        return "whole" if ends_well(response) else "broken stream"


def ends_well(stream):
    try:
        events = stream.read()
    except (http.client.IncompleteRead, ConnectionError):
        return False
    return b'"finish_reason":"length"' in events and events.endswith(b"data: [DONE]\n\n")


@contextmanager
def load(router):
    """Keeps clients busy from before the block until well after it. Gives the outcomes, as they come."""
    outcomes, seeds, done = [], itertools.count(1000), threading.Event()

    def client():
        while not done.is_set():
            outcomes.append(outcome(router, next(seeds)))

    def more(count):
        goal = len(outcomes) + count
        wait_until(lambda: len(outcomes) >= goal or any(each.done() for each in clients))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(CLIENTS)]
        try:
            more(2 * CLIENTS)
            yield outcomes
            more(5 * CLIENTS)
        finally:
            done.set()
    for each in clients:
        each.result()


def test_later_turns_go_to_the_replica_that_holds_their_prefix(cluster):
    def turn(messages):
        answer = cluster.router.call(CHAT, {"model": "mill", "messages": messages, "max_tokens": 8})
        messages += [answer["choices"][0]["message"], {"role": "user", "content": "Go on."}]
        return answer["usage"]

    def begin(seed):
        messages = [{"role": "user", "content": text(seed)}]
        return messages, turn(messages)

    # An idle router always picks the same replica, so half of the conversations begin while that one is busy.
    conversations = [begin(seed) for seed in range(3)]
    with held_stream(cluster, 99):
        conversations += [begin(seed) for seed in range(3, 6)]
    wait_until(lambda: all(metric(each, "vllm:num_requests_running") == 0 for each in cluster.replicas))
    before = [metric(each, "vllm:prefix_cache_hits_total") for each in cluster.replicas]
    for messages, usage in conversations:
        for _ in range(3):
            known, usage = usage["prompt_tokens"], turn(messages)
            assert usage["prompt_tokens_details"]["cached_tokens"] >= known - 1
    assert all(metric(each, "vllm:prefix_cache_hits_total") > hits for each, hits in zip(cluster.replicas, before))


def test_the_admin_routes_are_out_of_reach_and_keys_and_salts_get_through(cluster):
    def status(served, path, body=None):
        with closing(served.send(path, body)) as link:
            return link.getresponse().status

    worker = cluster.replicas[0].url
    for path in ["/list_workers", "/workers", "/get_loads", "/v1/models/../../list_workers", "/v1/models/%2e%2e/%2e%2e/workers"]:
        assert status(cluster.router, path) == 404
    for path in [f"/remove_worker?url={worker}", f"/add_worker?url={worker}", "/flush_cache"]:
        assert status(cluster.router, path, {"url": worker}) == 404
    assert status(replace(cluster.router, key=None), CHAT, chat(0, 1, streams=False)) == 401
    assert cluster.router.call("/v1/models")["data"][0]["id"] == "mill"

    def cached(salt):
        usage = cluster.router.call(CHAT, chat(0, 1, streams=False) | {"cache_salt": salt})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached(salt) for salt in "aab"] == [False, True, False]


def test_draining_a_replica_fails_no_request(cluster):
    with held_stream(cluster, 0, tokens=3000) as (stream, replica), load(cluster.router) as outcomes:
        os.kill(replica.pid, signal.SIGTERM)
        assert ends_well(stream)
        assert os.waitpid(replica.pid, 0) == (replica.pid, 0)
    assert set(outcomes) == {"whole"}


def test_killing_a_replica_fails_only_streams_that_it_had_begun(cluster):
    with held_stream(cluster, 0) as (doomed, replica), held_stream(cluster, 1, tokens=1500) as (spared, other):
        assert replica != other
        with load(cluster.router) as outcomes:
            os.kill(replica.pid, signal.SIGKILL)
            assert not ends_well(doomed)
        assert ends_well(spared)
    # Each client can have had one stream there.
    assert set(outcomes) <= {"whole", "broken stream"} and outcomes.count("broken stream") <= CLIENTS
    assert outcomes[-CLIENTS:] == ["whole"] * CLIENTS
    for probe in ["readinessProbe", "livenessProbe"]:
        with urlopen(cluster.router.url + container("Deployment", "tokenmill-router")[probe]["httpGet"]["path"]) as response:
            assert response.status == 200


def test_a_lone_request_finds_the_replica_that_is_left(cluster):
    # Nothing else fails meanwhile, so its own retries must show the router that the replica with its prefix is gone.
    with held_stream(cluster, 1) as (_, replica):
        os.kill(replica.pid, signal.SIGKILL)
    assert outcome(cluster.router, 1) == "whole"


def test_rendered_ids_are_those_that_the_model_is_given():
    messages = [{"role": "user", "content": text(0)}]
    with serving(PROGRAM, "serve", "-m", TINY / "llama") as server:
        ids = server.call(f"{CHAT}/render", {"messages": messages, "stream": True})["token_ids"]
        assert metric(server, "vllm:prompt_tokens_total") == 0
        assert server.call("/v1/responses/render", {"input": messages})["token_ids"] == ids
        assert server.call(CHAT, {"messages": messages, "max_tokens": 1})["usage"]["prompt_tokens"] == len(ids)
        again = server.call("/v1/completions", {"prompt": ids, "max_tokens": 1})
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == len(ids) - 1
        first, second = server.call("/v1/completions/render", {"prompt": ["mill", ids]})
        assert second["token_ids"] == ids != first["token_ids"]
