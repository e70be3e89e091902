import json

import openai
import pydantic
import pytest
from common import CALL_START, CITIES, CITY, FOX, MINILM, SAID, THOUGHT_END, WEATHER, assert_embeddings
from openai.types import Completion

FUNCTIONS = [{"name": "clock", "description": "The time"}, {"name": "weather", "description": "The sky", "parameters": CITY}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]


@pytest.fixture
def client(server):
    """It checks every answer and event against the published types."""
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


def test_models(client):
    assert [model.id for model in client.models.list()] == ["smol", "minilm", "thinker"]
    assert client.models.retrieve("HuggingFaceTB/SmolLM2-135M-Instruct").id == "smol"
    with pytest.raises(openai.NotFoundError, match="smol, minilm, thinker"):
        client.chat.completions.create(model="gpt-4o", messages=FOX)


def test_a_stream_of_two_choices_adds_up_to_the_plain_answer(client):
    request = {"model": "smol", "messages": WEATHER, "n": 2, "seed": 3, "temperature": 1, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    request |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "extra_body": {"top_k": 30, "min_p": 0.01, "ignore_eos": True}}
    plain = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    for choice in plain.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [entry for part in parts if part.logprobs for entry in part.logprobs.content] == choice.logprobs.content
    assert (chunks[-1].usage.completion_tokens, chunks[-1].usage.prompt_tokens) == (24, plain.usage.prompt_tokens)
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == plain.usage.prompt_tokens - 1


def test_a_named_call_and_its_result(client):
    choice = {"type": "function", "function": {"name": "weather"}}
    first = client.chat.completions.create(model="smol", messages=WEATHER, tools=TOOLS, tool_choice=choice).choices[0]
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments) in CITIES
    history = [*WEATHER, first.message, {"role": "tool", "tool_call_id": call.id, "content": "Hail"}]
    second = client.chat.completions.create(model="smol", messages=history, tools=TOOLS, tool_choice="none", max_tokens=9).choices[0]
    assert second.message.content and not second.message.tool_calls


def test_parallel_calls_stream_with_their_own_indexes_and_ids(client):
    request = {"model": "thinker", "messages": WEATHER, "tools": TOOLS[:1], "tool_choice": "required", "max_tokens": 150, "logit_bias": {CALL_START: 100, "501": -100}}
    parts = [part for chunk in client.chat.completions.create(**request, stream=True) for part in chunk.choices[0].delta.tool_calls or []]
    starts = [part for part in parts if part.id]
    assert [part.index for part in starts] == list(range(len(starts))) and len({part.id for part in starts}) == len(starts) > 1
    assert [json.loads("".join(part.function.arguments for part in parts if part.index == index)) for index in (0, 1)] == [{}, {}]
    single = client.chat.completions.create(**request, parallel_tool_calls=False).choices[0]
    assert (len(single.message.tool_calls), single.finish_reason) == (1, "tool_calls")


def test_json_mode_and_parsed_output(client):
    class Person(pydantic.BaseModel):
        name: str
        age: int

    messages = [{"role": "user", "content": "Ada is 36. Give her name and age as JSON."}]
    parsed = client.chat.completions.parse(model="smol", messages=messages, response_format=Person).choices[0].message.parsed
    assert parsed == Person(name="Ada", age=36)
    assert client.responses.parse(model="smol", input=messages, text_format=Person).output_parsed == parsed
    loose = client.chat.completions.create(model="smol", messages=messages, response_format={"type": "json_object"}, max_tokens=99)
    assert json.loads(loose.choices[0].message.content)["name"] == "Ada"
    # These are a space and a line feed, which the model then writes wherever it may.
    schema, blanks = {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}, {"216": 100, "198": 100}
    spaced = client.chat.completions.create(model="smol", messages=WEATHER, response_format=schema, logit_bias=blanks, max_tokens=200)
    assert json.loads(spaced.choices[0].message.content) in CITIES


def test_thinking_comes_back_apart(client):
    request = {"model": "thinker", "messages": FOX, "max_tokens": 9, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    unending = {THOUGHT_END: -100}
    plain = client.chat.completions.create(**request, logit_bias=unending)
    thought = plain.choices[0].message.reasoning_content
    assert thought and plain.choices[0].message.content == "" and plain.usage.completion_tokens_details.reasoning_tokens == 9
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**request, logit_bias=unending, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == thought
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    assert client.chat.completions.create(**request, response_format=schema, logit_bias={THOUGHT_END: 100}).choices[0].message.content == "7"
    [item] = client.responses.create(model="thinker", input=FOX, max_output_tokens=9, reasoning={"effort": "low"}, extra_body={"logit_bias": unending}).output
    assert (item.type, item.content[0].text) == ("reasoning", thought)


def test_completions(client):
    request = {"model": "smol", "prompt": ["1, 2, 3,", "A, B, C,"], "max_tokens": 4, "temperature": 0}
    plain = client.completions.create(**request, logprobs=2, n=2)
    assert [choice.text for choice in plain.choices] == [" 4, "] * 2 + [" D, E,"] * 2
    logprobs = plain.choices[2].logprobs
    assert (logprobs.tokens, logprobs.text_offset, logprobs.top_logprobs[0][" D"]) == ([" D", ",", " E", ","], [0, 2, 3, 5], logprobs.token_logprobs[0])
    # The published type has no room for the null that a chunk has until the last.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    chunks = list(lenient.completions.create(**request, echo=True, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == 1) == "A, B, C, D, E,"
    assert Completion.model_validate(chunks[-1].to_dict()).choices[0].finish_reason == "length"


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_a_call_is_forced(client):
    parameters = {"type": "object", "properties": {"name": {"type": "string", "pattern": "(?<!x)y"}}}
    tools = [{"type": "function", "function": {"name": "greet", "parameters": parameters}}]
    request = {"model": "smol", "messages": FOX, "tools": tools, "max_tokens": 1}
    assert client.chat.completions.create(**request).usage.completion_tokens == 1
    with pytest.raises(openai.BadRequestError, match="`pattern`") as refusal:
        client.chat.completions.create(**request, tool_choice="required")
    assert refusal.value.param == "tools"


def test_responses(client):
    request = {"model": "smol", "input": FOX[0]["content"], "instructions": "Obey.", "include": ["message.output_text.logprobs"], "store": False}
    plain = client.responses.create(**request)
    assert (plain.status, plain.output_text) == ("completed", SAID)
    assert "".join(entry.token for entry in plain.output[0].content[0].logprobs) == SAID
    with client.responses.stream(**request) as stream:
        events = list(stream)
        assert stream.get_final_response().output[0].content[0].text == SAID
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == SAID
    assert client.responses.create(**request, max_output_tokens=2).incomplete_details.reason == "max_output_tokens"


def test_responses_with_tools(client):
    request = {"model": "smol", "input": WEATHER, "tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "weather"}}
    events = list(client.responses.create(**request, stream=True))
    [call] = events[-1].response.output
    assert json.loads(call.arguments) in CITIES
    assert "".join(event.delta for event in events if event.type == "response.function_call_arguments.delta") == call.arguments
    history = [*WEATHER, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Hail"}]
    second = client.responses.create(model="smol", input=history, tools=FLAT_TOOLS, max_output_tokens=9)
    assert second.usage.input_tokens_details.cached_tokens >= events[-1].response.usage.input_tokens
    stored = client.responses.create(
        model="smol", previous_response_id=events[-1].response.id, input=history[-1:], tools=FLAT_TOOLS, max_output_tokens=9
    )
    assert (stored.usage.input_tokens, stored.output_text) == (second.usage.input_tokens, second.output_text)
    assert client.responses.retrieve(stored.id) == stored
    client.responses.delete(stored.id)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(**request, previous_response_id=stored.id)


def test_embeddings(client):
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    packed = lenient.embeddings.create(model="minilm", input=MINILM["texts"])
    assert_embeddings([item.embedding for item in packed.data])
    plain = client.embeddings.create(model="minilm", input="a", encoding_format="float")
    assert plain.usage.prompt_tokens == 3 and plain.data[0].embedding == pytest.approx(packed.data[0].embedding)
    with pytest.raises(openai.BadRequestError, match=r"input\[1\].*302 tokens.*256"):
        client.embeddings.create(model="minilm", input=["a", "a " * 300])
