"""What reaches a replica through nginx and vllm-router. The replica is a mock that sends back what it got."""

import http.client
import json
import threading
from contextlib import closing
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from routing import routing

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": 'Say "hi",\n\\ é 😀 {"strict": true}'}
SCHEMA = {"type": "object", "properties": {"z": {"const": 123456789012345}, "a": {"maximum": -0.1234567890123}}, "required": []}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"z": 123456789012345678901234567890}'}}
PARTS = [{"type": "text", "text": "a"}, {"text": "b", "type": "text"}]
LONG = 123456789012345678901234567890

# The router adds these where they are absent. The server has the same defaults, or does not read them.
ADDED = {
    **dict.fromkeys(["stream", "logprobs", "echo", "ignore_eos", "continue_final_message", "no_stop_trim", "return_hidden_states"], False),
    **dict.fromkeys(["skip_special_tokens", "separate_reasoning", "stream_reasoning", "include_reasoning"], True),
}

SAMPLING = {
    "model": "mill",
    "stream": True,
    "stream_options": {"include_usage": True},
    "max_tokens": 9,
    "stop": ["a", "b"],
    "ignore_eos": True,
    "n": 2,
    "seed": -7,
    "temperature": 0.7,
    "top_k": -1,
    "top_p": 0.95,
    "min_p": 0.05,
    "presence_penalty": -1.5,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "repeat_penalty": 1.2,
    "logit_bias": {"9": -100},
    "cache_salt": "salt",
    "user": "u",
    "store": True,
    "metadata": {"a": "b"},
    "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA, "strict": True}},
}


def chat(*messages, **fields):
    return CHAT, {"messages": [USER, *messages], **fields}


def tool(**function):
    return {"type": "function", "function": function}


THROUGH_THE_ROUTER = [
    chat(),
    chat(**SAMPLING, max_completion_tokens=5, logprobs=True, top_logprobs=3, chat_template_kwargs={"x": SCHEMA}),
    chat(stop="a", response_format={"type": "json_object"}, temperature=None),
    *(chat(reasoning_effort=level) for level in ["none", "minimal", "low", "medium", "high", "xhigh", "max"]),
    *(chat(tools=[tool(**FUNCTION)], tool_choice=choice, parallel_tool_calls=False) for choice in ["auto", "none", "required", tool(name="f")]),
    chat(tools=[tool(name="f", parameters=json.loads('{"items":' * 120 + "{}" + "}" * 120))]),
    *(chat({"content": PARTS, "role": role, "name": "n"}) for role in ["system", "developer", "user", "assistant"]),
    chat({"content": None, "refusal": None, "role": "assistant", "tool_calls": [CALL], "reasoning_content": "r"}),
    chat({"role": "tool", "tool_call_id": "1", "content": PARTS}),
    chat(*[USER, {"role": "assistant", "content": "a"}] * 2000),
    (COMPLETIONS, {"prompt": "a", "logprobs": 2, **SAMPLING}),
    *((COMPLETIONS, {"prompt": prompt}) for prompt in [["a", "b"], [1, 2], [[1], [2]]]),
]

PAST_THE_ROUTER = [
    # It would drop or change these.
    chat(tools=[tool(**FUNCTION, strict=True)]),
    chat(tools=[tool(parameters=SCHEMA, name="f")]),
    chat(tools=[tool(name="f", parameters={"const": LONG})]),
    chat(response_format={"type": "json_object", "schema": SCHEMA}),
    chat({"role": "tool", "tool_call_id": "1", "content": "a", "name": "f"}),
    chat({"role": "tool", "content": "a"}),
    chat({"role": "user"}),
    chat({"role": "user", "content": 7}),
    chat({"role": "assistant", "refusal": "no"}),
    chat({"role": "assistant", "content": "a", "audio": {"id": "1"}}),
    chat({"role": "assistant", "reasoning": "a", "reasoning_content": "b"}),
    chat({"role": "assistant", "tool_calls": [{"function": CALL["function"]}]}),
    chat({"role": "assistant", "tool_calls": [CALL | {"function": {"name": "f", "arguments": {"z": LONG}}}]}),
    ("/v1/embeddings", {"input": "a", "truncate": True}),
    # It would refuse these.
    chat(max_tokens=5.0),
    chat(max_tokens=-1),
    chat({"role": "user", "content": "cut here \ud83d"}),
    chat(seed=2**64 - 1),
    chat(reasoning_effort=False),
    chat(tools=[tool(name="f")]),
    chat(tools=[FUNCTION]),
    chat(tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}),
    chat(response_format={"type": "json_schema", "json_schema": {"schema": SCHEMA}}),
    # It is not known to carry these.
    chat({"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}),
    chat(min_tokens=3),
    chat(a_later_field=1),
    chat({"role": "user", "content": "a" * 2**21}),
    *((path, {"input": LONG}) for path in ["/v1/responses", "/v1/messages", "/api/chat", "/v1/audio/transcriptions", f"{CHAT}/render"]),
]


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = json.dumps({"path": self.path, "headers": headers, "body": body, "token_ids": [1]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.send_header("X-Request-ID", headers.get("x-request-id", ""))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def send(tmp_path_factory):
    """Gives what the replica got, and the request id that the client got."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as replica:
        threading.Thread(target=replica.serve_forever, daemon=True).start()
        with routing([replica.server_port], tmp_path_factory.mktemp("nginx")) as front:

            def send(path, text, headers=None):
                with closing(http.client.HTTPConnection("127.0.0.1", front.port, timeout=120)) as link:
                    link.request("POST", path, text.encode(), {"Content-Type": "application/json", "Host": "mill.test"} | (headers or {}))
                    response = link.getresponse()
                    assert response.status == 200, response.read()
                    return json.load(response) | {"id": response.headers["X-Request-ID"]}

            yield send
        replica.shutdown()


def passed_the_router(got):
    return got["headers"]["host"] != "mill.test"


def meaning(text):
    """A body as the server reads it: null is absent, numbers are exact, and the order of keys counts in tools and schemas."""

    def without_nulls(fields):
        return {key: value for key, value in fields.items() if value is not None}

    body = ADDED | without_nulls(json.loads(text, parse_float=Decimal))
    body["messages"] = [without_nulls(message) for message in body.get("messages", [])]
    for message in body["messages"]:
        if "reasoning_content" in message:
            message["reasoning"] = message.pop("reasoning_content")
    return body, repr([body.get(key) for key in ["tools", "response_format", "chat_template_kwargs"]])


@pytest.mark.parametrize(("path", "body"), THROUGH_THE_ROUTER)
def test_the_router_gets_common_requests_and_loses_nothing_of_them(send, path, body):
    for text in [json.dumps(body, indent=1), json.dumps(body, separators=(",", ":"), ensure_ascii=False)]:
        got = send(path, text)
        assert passed_the_router(got) and got["path"] == path
        assert meaning(got["body"]) == meaning(text)


@pytest.mark.parametrize(("path", "body"), PAST_THE_ROUTER)
def test_other_requests_arrive_byte_for_byte(send, path, body):
    got = send(path, json.dumps(body))
    assert (got["path"], got["body"]) == (path, json.dumps(body))


def test_odd_spellings_arrive_byte_for_byte(send):
    strict = json.dumps(chat(tools=[tool(**FUNCTION, strict=True)])[1])
    for text in [strict.replace("strict", "\\u0073trict"), "\ufeff" + json.dumps(chat()[1]), '{"stop":' + "[" * 400_000]:
        assert send(CHAT, text)["body"] == text
    # This is the type that curl sends unless it is told another.
    text = json.dumps(chat()[1])
    assert send(CHAT, text, {"Content-Type": "application/x-www-form-urlencoded"})["body"] == text


@pytest.mark.parametrize(("path", "body"), [chat(), chat(max_tokens=5.0), chat(min_tokens=3), ("/v1/responses", {})])
def test_keys_and_request_ids_arrive(send, path, body):
    headers = {"authorization": "Bearer one", "x-api-key": "two", "x-request-id": "three"}
    got = send(path, json.dumps(body), headers)
    assert headers.items() <= got["headers"].items() and got["id"] == "three"
    got = send(path, json.dumps(body))
    assert got["id"] == got["headers"]["x-request-id"] != ""
    got = send(path, json.dumps(body), {"Origin": "http://mill.test"})
    assert (got["headers"]["origin"], got["headers"]["host"]) == ("http://mill.test", "mill.test")
