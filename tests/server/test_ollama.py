import json

import ollama
import pytest
from common import CITIES, CITY, FOX, MINILM, SAID, WEATHER, assert_embeddings


@pytest.fixture
def client(server):
    """It always checks answers against the published types."""
    return ollama.Client(host=server.url)


def test_listing(client, server):
    assert [model.model for model in client.list().models] == ["smol:latest", "minilm:latest", "thinker:latest"]
    shown = client.show("smol:latest")
    assert (shown.details.family, shown.modelinfo["llama.context_length"], shown.capabilities) == ("llama", 8192, ["completion", "tools"])
    assert client.show("minilm").capabilities == ["embedding"] and "thinking" in client.show("thinker").capabilities
    assert server.call("/api/version")["version"].count(".") == 2


def test_chat_and_generate(client):
    plain = client.chat("smol", FOX, logprobs=True, top_logprobs=2)
    assert (plain.message.content, plain.done_reason, len(plain.logprobs[0].top_logprobs)) == (SAID, "stop", 2)
    *parts, last = client.chat("smol", FOX, stream=True)
    assert "".join(part.message.content for part in parts) == SAID and not any(part.done for part in parts)
    assert (last.done, last.eval_count, last.prompt_eval_count) == (True, plain.eval_count, plain.prompt_eval_count)
    assert "".join(part.response for part in client.generate("smol", FOX[0]["content"], stream=True, options={"stop": ["own"]})) == "The quick br"
    raw = client.generate("smol", "A, B, C,", raw=True, options={"num_predict": 2, "seed": -1, "num_ctx": 2048})
    assert (raw.response, raw.done_reason) == (" D,", "length")
    assert client.generate("smol", "A, B, C,", raw=True, options={"num_ctx": 7}).response == " D"
    assert client.generate("smol").done_reason == "load"


def test_formats_and_thinking(client):
    assert json.loads(client.chat("smol", WEATHER, format=CITY).message.content) in CITIES
    assert json.loads(client.generate("smol", "Give the age of Ada, 36, as JSON.", format="json").response)
    assert client.chat("thinker", FOX, think=True, options={"num_predict": 9}).message.thinking


def test_tools(client):
    def weather(city: str) -> str:
        """Tell the weather.

        Args:
            city: Where.
        """

    # This protocol cannot require a call, so the small model is shown some first.
    history = []
    for city in ("Oslo", "Lima", "Bern"):
        call = {"function": {"name": "weather", "arguments": {"city": city}}}
        history += [{"role": "user", "content": f"Weather in {city}?"}, {"role": "assistant", "tool_calls": [call]}]
    request = {"model": "smol", "messages": [*history, *WEATHER], "tools": [weather], "options": {"num_predict": 99}}
    reply = client.chat(**request).message
    assert [(call.function.name, call.function.arguments) for call in reply.tool_calls] == [("weather", {"city": "Paris"})]
    assert [call for part in client.chat(**request, stream=True) for call in part.message.tool_calls or []] == reply.tool_calls
    request["messages"] += [reply, {"role": "tool", "tool_name": "weather", "content": "Hail"}]
    assert client.chat(**request).done


def test_a_function_may_take_either_of_two_types(client):
    def look_up(key: int | str):
        """Finds an entry."""

    assert client.chat("smol", FOX, tools=[look_up], options={"num_predict": 1}).done


def test_embeddings(client):
    assert_embeddings(client.embed("minilm", MINILM["texts"]).embeddings)
    assert client.embeddings("minilm", "a").embedding == client.embed("minilm", "a").embeddings[0]
    assert client.embed("minilm", "a " * 300, truncate=True).embeddings == client.embed("minilm", "a " * 254).embeddings
    with pytest.raises(ollama.ResponseError, match="truncate"):
        client.embed("minilm", "a " * 300)


def test_refusals(client):
    with pytest.raises(ollama.ResponseError, match="images") as refusal:
        client.generate("smol", "Look", images=[b"png"])
    assert refusal.value.status_code == 400
    with pytest.raises(ollama.ResponseError, match="not served here"):
        client.chat("llama3", FOX)
