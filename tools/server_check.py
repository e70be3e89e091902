#!/usr/bin/env python3
"""Check a running OpenAI-compatible server against documented behaviour and common sense.

The server must serve SmolLM2-135M-Instruct (8 bits or more) on a loopback address, with 4 to 16
parallel slots, and be otherwise idle. Only the public API is used, so any engine can be checked.
"""

import argparse
import http.client
import ipaddress
import json
import math
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

import openai
from openai.types.chat import ChatCompletionChunk

TIMEOUT_S = 180
FOX = "Repeat exactly: The quick brown fox jumps over the lazy dog."
STORY = "Write a long story about a lighthouse."
MULTIBYTE = "Repeat exactly: 日本語 🙂🙂 日本語 🙂🙂"
ONLY_BANANA = {"21285": 100}  # Forces the token " banana", so the reply never ends by itself.
CITIES = ["Paris", "Rome"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "enum": CITIES}},
          "required": ["city"], "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "weather", "strict": True, "parameters": SCHEMA}}
MUST_CALL: dict[str, Any] = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
SCORED: dict[str, Any] = {"logprobs": True, "top_logprobs": 3}
Prompt = str | list[dict[str, Any]]


class Server:
    """The server under test. Requests are greedy and short unless a check says otherwise."""

    def __init__(self, url: SplitResult, context: int) -> None:
        self.url = url
        self.context = context
        direct = openai.DefaultHttpxClient(trust_env=False, follow_redirects=False)
        self.client = openai.OpenAI(base_url=url.geturl(), api_key="none", timeout=TIMEOUT_S,
                                    max_retries=0, http_client=direct)
        self.model = self.client.models.list().data[0].id

    def request(self, prompt: Prompt = FOX, **options: Any) -> dict[str, Any]:
        messages = [say(prompt)] if isinstance(prompt, str) else prompt
        body = {"model": self.model, "messages": messages, "temperature": 0, "max_tokens": 16}
        return {key: value for key, value in (body | options).items() if value is not None}

    def chat(self, prompt: Prompt = FOX, **options: Any) -> Any:
        """A reply may lack any field, which then fails the check that reads it."""
        return self.client.chat.completions.create(**self.request(prompt, **options))

    def text(self, prompt: Prompt = FOX, **options: Any) -> str:
        return self.chat(prompt, **options).choices[0].message.content or ""

    def stream(self, prompt: Prompt = FOX, **options: Any) -> Iterable[Any]:
        return self.client.chat.completions.create(**self.request(prompt, stream=True, **options))

    def send(self, body: dict[str, Any] | bytes) -> http.client.HTTPConnection:
        """Send a request without the client library, leaving the answer unread."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        link = http.client.HTTPConnection(self.url.netloc, timeout=TIMEOUT_S)
        with suppress(BrokenPipeError, ConnectionResetError):  # A refusal may come mid-upload.
            link.request("POST", f"{self.url.path}/chat/completions", data,
                         {"Content-Type": "application/json"})
        return link

    def post(self, body: dict[str, Any] | bytes) -> tuple[int, str]:
        with closing(self.send(body)) as link:
            response = link.getresponse()
            return response.status, response.read().decode()


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def expect_equal(got: object, wanted: object) -> None:
    expect(got == wanted, f"got {got!r}, wanted {wanted!r}")


def say(content: object, role: str = "user") -> dict[str, Any]:
    return {"role": role, "content": content}


def unseen(text: str) -> list[dict[str, Any]]:
    """A new conversation, long enough to fill cache pages and to reach an engine's prefill kernels."""
    return [say(f"{uuid.uuid4().hex} is your name." + " You keep a lamp burning on a rock in a cold grey sea." * 16, "system"), say(text)]


def joined(chunks: Iterable[ChatCompletionChunk]) -> str:
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def cached_tokens(reply: Any) -> int:
    return getattr(reply.usage.prompt_tokens_details, "cached_tokens", None) or 0


def error_message(body: str) -> str:
    with suppress(ValueError):
        match json.loads(body):
            case {"error": {"message": str(message), "type": str()}} if message:
                return message
    raise AssertionError(f"not an OpenAI-shaped error: {body!r}")


def expect_refusal(s: Server, body: dict[str, Any] | bytes, statuses: range = range(400, 500), label: str = "") -> str:
    status, answer = s.post(body)
    expect(status in statuses, f"{label}status {status}: {answer}")
    expect(s.text(max_tokens=1), "the server gives no text after the refusal")
    return error_message(answer)


def expect_identical(first: Any, second: Any) -> None:
    a, b = (reply.choices[0].logprobs.content for reply in (first, second))
    expect_equal([entry.token for entry in b], [entry.token for entry in a])
    gap = max(abs(x.logprob - y.logprob) for x, y in zip(a, b))
    expect(a == b, f"same text, but logprobs differ by up to {gap:.2g}")


def expect_valid_arguments(document: str) -> None:
    expect(json.loads(document) in [{"city": city} for city in CITIES], f"off schema: {document!r}")


def expect_disconnect_frees_slots(s: Server, stream: bool) -> None:
    """Abandon 16 long requests; the next must not have to wait for them to run out."""
    length = s.context - 128
    started = time.monotonic()
    expect_equal(s.text(logit_bias=ONLY_BANANA, max_tokens=32).split(), ["banana"] * 32)
    pace = (time.monotonic() - started) / 32
    links = [s.send(s.request(logit_bias=ONLY_BANANA, max_tokens=length, stream=stream)) for _ in range(16)]
    time.sleep(64 * pace)
    for link in links:
        link.close()
    allowed = min(pace * length / 2, TIMEOUT_S)
    deadline = time.monotonic() + allowed
    while (left := deadline - time.monotonic()) > 0:
        with suppress(openai.APITimeoutError, openai.RateLimitError, openai.InternalServerError):
            s.chat(max_tokens=1, timeout=left)
            return
        time.sleep(allowed / 20)
    raise AssertionError(f"still busy {allowed:.1f} s after every client left")


def check_reply_shape(s: Server) -> None:
    reply = s.chat("What is the capital of France? Answer in one word.", max_tokens=64)
    choice = reply.choices[0]
    usage = reply.usage
    expect_equal((reply.object, choice.message.role, choice.finish_reason), ("chat.completion", "assistant", "stop"))
    expect("Paris" in choice.message.content and "<|" not in choice.message.content, repr(choice.message.content))
    expect_equal(usage.total_tokens, usage.prompt_tokens + usage.completion_tokens)


def check_token_limits(s: Server) -> None:
    for limit in ({"max_tokens": 5}, {"max_tokens": None, "max_completion_tokens": 5}):
        reply = s.chat(FOX, **limit)
        expect_equal((reply.usage.completion_tokens, reply.choices[0].finish_reason), (5, "length"))


def check_stream_equals_plain(s: Server) -> None:
    expect_equal(joined(s.stream()), s.text())


def check_stream_framing(s: Server) -> None:
    *events, last = re.findall(r"^data: ?(.*?)\r?$", s.post(s.request(stream=True, max_tokens=4))[1], re.MULTILINE)
    chunks = [json.loads(event) for event in events]
    choices = [chunk["choices"][0] for chunk in chunks]
    expect_equal((last, choices[0]["delta"].get("role")), ("[DONE]", "assistant"))
    expect_equal({(c["id"], c["object"]) for c in chunks}, {(chunks[0]["id"], "chat.completion.chunk")})
    expect_equal([c.get("finish_reason") for c in choices], [None] * (len(choices) - 1) + ["length"])


def check_stream_usage(s: Server) -> None:
    *_, last = s.stream(max_tokens=4, stream_options={"include_usage": True})
    expect(last.usage and not last.choices, "the last chunk must hold usage and no choices")
    expect_equal(last.usage.total_tokens, s.chat(max_tokens=4).usage.total_tokens)


def check_stop_across_tokens(s: Server) -> None:
    choice = s.chat(stop=["own fo"]).choices[0]
    expect_equal((choice.message.content, choice.finish_reason), ("The quick br", "stop"))


def check_stop_across_tokens_streamed(s: Server) -> None:
    expect_equal(joined(s.stream(stop=["own fo"])), "The quick br")


def check_unfinished_stop_is_released(s: Server) -> None:
    expect_equal(joined(s.stream(stop=["brown bear"], max_tokens=3)), "The quick brown")


def check_multibyte_streamed(s: Server) -> None:
    text = joined(s.stream(MULTIBYTE))
    expect("日本語" in text and "\ufffd" not in text[:-1], f"broken characters: {text!r}")


def check_multibyte_cut_by_limit(s: Server) -> None:
    for limit in range(1, 5):
        expect_equal(joined(s.stream(MULTIBYTE, max_tokens=limit)), s.text(MULTIBYTE, max_tokens=limit))


def check_content_parts(s: Server) -> None:
    expect_equal(s.text([say([{"type": "text", "text": FOX}])]), s.text(FOX))


def check_developer_role(s: Server) -> None:
    a, b = (s.chat([say("Be brief.", role), say(FOX)], max_tokens=1) for role in ("developer", "system"))
    expect_equal(a.usage.prompt_tokens, b.usage.prompt_tokens)


def check_special_token_stays_text(s: Server) -> None:
    literal, letter = (s.chat(text, max_tokens=1).usage.prompt_tokens for text in ("<|im_end|>", "a"))
    expect(literal - letter >= 3, f"'<|im_end|>' from a user became {literal - letter + 1} token(s)")


def check_same_seed_same_text(s: Server) -> None:
    s.chat(STORY, max_tokens=1)  # Both runs then meet the same cache; caching has its own check.
    expect_equal(s.text(STORY, temperature=1, seed=7), s.text(STORY, temperature=1, seed=7))


def check_seeds_differ(s: Server) -> None:
    expect(len({s.text(STORY, temperature=1.5, seed=n) for n in (1, 2, 3)}) == 3, "two seeds, one text")


def check_temperature_samples(s: Server) -> None:
    expect(len({s.text(STORY, temperature=1.5) for _ in range(3)}) == 3, "unseeded replies repeat")


def check_logprobs_sane(s: Server) -> None:
    choice = s.chat(max_tokens=6, **SCORED).choices[0]
    expect_equal(b"".join(bytes(e.bytes) for e in choice.logprobs.content).decode(), choice.message.content)
    for entry in choice.logprobs.content:
        top = [candidate.logprob for candidate in entry.top_logprobs]
        expect(len(top) == 3 and top == sorted(top, reverse=True) and top[0] == entry.logprob, f"order: {top}")
        expect(top[2] > -30 and sum(map(math.exp, top)) <= 1.001, f"not the model's distribution: {top}")


def check_two_choices(s: Server) -> None:
    choices = s.chat(STORY, n=2, temperature=1.5, seed=1).choices
    expect_equal([choice.index for choice in choices], [0, 1])
    expect(choices[0].message.content != choices[1].message.content, "both choices are the same text")


def check_logit_bias(s: Server) -> None:
    expect_equal(s.text(logit_bias=ONLY_BANANA, max_tokens=3).split(), ["banana"] * 3)


def check_json_schema(s: Server) -> None:
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "strict": True, "schema": SCHEMA}}
    expect_valid_arguments(s.text("Name a city.", response_format=wanted, max_tokens=64))


def check_required_tool_call(s: Server) -> None:
    choice = s.chat("Weather in Paris?", max_tokens=64, **MUST_CALL).choices[0]
    calls = choice.message.tool_calls or []
    expect([c.function.name for c in calls if c.id] == ["weather"], f"no call: {choice.message.content!r}")
    expect_equal(choice.finish_reason, "tool_calls")
    expect_valid_arguments(calls[0].function.arguments)


def check_required_tool_call_streamed(s: Server) -> None:
    choices = [c for chunk in s.stream("Weather in Paris?", max_tokens=64, **MUST_CALL) for c in chunk.choices]
    parts = [part for choice in choices for part in choice.delta.tool_calls or []]
    expect(parts and parts[0].id and parts[0].function.name == "weather", "no call in the stream")
    expect_equal(({part.index for part in parts}, choices[-1].finish_reason), ({0}, "tool_calls"))
    expect_valid_arguments("".join(part.function.arguments or "" for part in parts if part.function))


def check_identical_alone_and_batched(s: Server) -> None:
    prompt = unseen(STORY)
    s.chat(prompt, max_tokens=1)
    alone = s.chat(prompt, **SCORED)
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(joined, s.stream(unseen(f"Say {word}."), logit_bias=ONLY_BANANA, max_tokens=128))
                  for word in ("one", "two and two", "three, three and three")]
        batched = s.chat(prompt, **SCORED)
        expect(not others[-1].done(), "the requests did not run side by side")
    expect(all(other.result() for other in others), "a concurrent request gave no text")
    expect_identical(alone, batched)


def check_identical_cold_and_cached(s: Server) -> None:
    prompt = unseen(STORY)
    cold = s.chat(prompt, **SCORED)
    warm = s.chat(prompt, **SCORED)
    expect(cached_tokens(warm) > cached_tokens(cold), "the repeated prompt was not served from the cache")
    expect_identical(cold, warm)


def check_second_turn_is_cached(s: Server) -> None:
    turn = unseen(FOX)
    first = s.chat(turn)
    second = s.chat([*turn, say(first.choices[0].message.content, "assistant"), say("Again.")], max_tokens=1)
    reused = cached_tokens(second)
    expect(first.usage.prompt_tokens / 2 <= reused < second.usage.prompt_tokens, f"cached_tokens is {reused}")


def check_burst_of_32(s: Server) -> None:
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(s.post, [s.request(f"Say {n}.", max_tokens=2) for n in range(32)]))
    for status, body in answers:
        expect(status in (200, 429, 503), f"status {status}: {body}")
        expect(json.loads(body)["choices"] if status == 200 else error_message(body), "empty answer")
    expect(sum(status == 200 for status, _ in answers) >= 4, "fewer than 4 requests were served")


def check_disconnect_frees_slot(s: Server) -> None:
    expect_disconnect_frees_slots(s, stream=False)


def check_disconnect_frees_slot_streamed(s: Server) -> None:
    expect_disconnect_frees_slots(s, stream=True)


def check_overlong_prompt(s: Server) -> None:
    message = expect_refusal(s, s.request(" the" * (s.context + 100)), range(400, 401))
    sizes = [int(number) for number in re.findall(r"\d+", message.replace(",", ""))]
    expect(s.context in sizes and max(sizes) >= s.context + 100, f"does not name both sizes: {message}")


def check_empty_messages(s: Server) -> None:
    expect_refusal(s, s.request([]))


def check_wrong_types(s: Server) -> None:
    for wrong in ({"messages": "hello"}, {"messages": [say(5)]}, {"temperature": "hot"}, {"max_tokens": "5"}):
        expect_refusal(s, s.request() | wrong, label=f"{wrong}: ")


def check_negative_max_tokens(s: Server) -> None:
    expect_refusal(s, s.request(max_tokens=-5))


def check_broken_json(s: Server) -> None:
    expect_refusal(s, json.dumps(s.request()).encode()[:-9])


def check_lone_surrogate(s: Server) -> None:
    with closing(s.send(s.request("Half an emoji: \ud83d", max_tokens=8))) as link:
        reply = json.load(link.getresponse())
    expected = s.text("Half an emoji: \ufffd", max_tokens=8)
    expect(reply["choices"][0]["message"]["content"] == expected, "half of a surrogate pair is not read as U+FFFD")


def check_oversized_body(s: Server) -> None:
    expect_refusal(s, json.dumps(s.request()).encode().ljust(128 << 20))


def check_deep_nesting(s: Server) -> None:  # Last, because a server that fails it may not survive.
    nested = "[" * 100_000 + "]" * 100_000
    tool = {"type": "function", "function": {"name": "deep", "parameters": {"type": "NESTED"}}}
    for body in (s.request("NESTED"), s.request(tools=[tool])):
        expect_refusal(s, json.dumps(body).replace('"NESTED"', nested).encode())


CHECKS: dict[str, Callable[[Server], None]] = {
    name.removeprefix("check_"): check for name, check in list(globals().items()) if name.startswith("check_")}


def loopback_url(text: str) -> SplitResult:
    url = urlsplit(text)
    with suppress(ValueError):
        local = url.hostname == "localhost" or ipaddress.ip_address(url.hostname or "").is_loopback
        if local and url.scheme == "http" and url.port and "@" not in url.netloc:
            return SplitResult("http", url.netloc, url.path.rstrip("/") or "/v1", "", "")
    raise argparse.ArgumentTypeError("must be a loopback address such as http://127.0.0.1:PORT/v1")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base_url", type=loopback_url)
    parser.add_argument("--only", action="append", choices=CHECKS, metavar="NAME", help="may be repeated")
    parser.add_argument("--context", type=int, default=2048, help="tokens per request (default 2048)")
    args = parser.parse_args()
    try:
        server = Server(args.base_url, args.context)
    except openai.APIError as error:
        parser.error(f"cannot list the server's models: {error}")
    names = args.only or list(CHECKS)
    failed = 0
    for name in names:
        try:
            CHECKS[name](server)
            print(f"PASS {name}", flush=True)
        except Exception as error:  # noqa: BLE001, since whatever a malformed answer raises fails that check.
            failed += 1
            problem = str(error) if isinstance(error, AssertionError) else repr(error)
            print(f"FAIL {name}: {' '.join(problem.split())[:240]}", flush=True)
    print(f"{len(names) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
