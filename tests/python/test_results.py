"""What each method returns. The expected values are those of Transformers, sentence-transformers and PEFT."""

import json
import re
import subprocess
import sys
import wave
from pathlib import Path
from typing import Literal

import numpy as np
import PIL.Image
import pydantic
import pytest
import tokenmill

WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"], "additionalProperties": False}},
}


def program(*arguments, text=""):
    command = [Path(sys.executable).with_name("tokenmill"), *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def test_a_text_a_chat_and_ids_give_the_same_reply(model, golden):
    settings = {"temperature": 0, "max_tokens": len(golden["greedy_ids"])}
    for prompt in [golden["messages"][0]["content"], golden["messages"], golden["prompt_ids"], np.array(golden["prompt_ids"])]:
        reply = model.generate(prompt, **settings)
        assert (reply.output_ids, reply.text, reply.stop_reason) == (golden["greedy_ids"], golden["greedy_text"], "length")
    stream = model.stream(golden["messages"], **settings)
    assert "".join(token.text for token in stream) == stream.finish().text == golden["greedy_text"]


def test_logits_scores_and_logprobs_agree(model, golden):
    logits = model.logits(golden["messages"])
    assert logits.dtype == np.float32 and np.abs(logits - golden["last_logits"]).max() < 0.01
    expected = logits - np.log(np.exp(logits).sum())
    assert model.score([*golden["prompt_ids"], 7])[-1] == pytest.approx(expected[7], abs=1e-4)
    top = model.generate(golden["messages"], max_tokens=1, logprobs=2).logprobs[0].top_logprobs
    assert [token.id for token in top] == list(np.argsort(-logits)[:2])


def test_a_schema_is_a_dict_or_a_pydantic_class(model):
    class City(pydantic.BaseModel, extra="forbid"):
        name: Literal["Oslo", "Lima"]
        coastal: bool

    assert isinstance(model.generate("Name a city.", schema=City).parsed, City)
    assert model.generate("Name a city.", schema={"enum": ["Oslo"]}).parsed == "Oslo"
    with pytest.raises(tokenmill.InvalidInputError, match="cut off"):
        _ = model.generate("Name a city.", schema=City, max_tokens=2).parsed
    assert model.generate("Is it?", grammar='root ::= "yes" | "no"').text in ("yes", "no")


def test_a_tool_call_goes_back_into_the_chat(model):
    chat = [{"role": "user", "content": "Rain?"}]
    reply = model.generate(chat, tools=[WEATHER], tool_choice="weather", single_tool_call=True)
    [call] = reply.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    chat += [reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Heavy rain"}]
    answer = model.generate(chat, tools=[WEATHER], tool_choice="none", max_tokens=1)
    assert "Heavy rain" in model.tokenizer.decode(answer.prompt_ids)


def test_a_batch_keeps_its_order_and_shows_its_progress(model, capsys):
    prompts = [f"mill {number}" * (number % 7 + 1) for number in range(40)]
    replies = model.generate_batch(prompts, max_tokens=6, temperature=1, seed=3)
    assert "40/40" in capsys.readouterr().err
    assert [reply.output_ids for reply in replies] == [model.generate(text, max_tokens=6, temperature=1, seed=3).output_ids for text in prompts]
    assert model.generate_batch([], progress=False) == []
    with pytest.raises(tokenmill.ContextOverflowError, match="prompt 1"):
        model.generate_batch(["mill", "mill " * 999])


def test_a_session_is_driven_step_by_step(model, golden, fixtures):
    session = model.session()
    session.feed(golden["prompt_ids"])
    fork = session.fork()
    for expected in golden["greedy_ids"]:
        assert session.logits().argmax() == expected
        session.feed([session.logits().argmax()])
    session.rewind(fork.position)
    assert (session.logits() == fork.logits()).all()

    session.reset()
    session.feed([30, 31, 32])
    session.feed_embeddings((np.arange(5 * 64) * 37 % 101 / 101 - 0.5).reshape(5, 64))
    session.feed([33])
    assert np.abs(session.logits()[:16] - json.loads((fixtures / "inputs_embeds.json").read_text())["llama"]).max() < 0.01


def test_adapters_are_chosen_by_name(fixtures, golden):
    adapters = [tokenmill.Lora(fixtures / "lora/plain.gguf", scale=0.5, name="half"), fixtures / "lora/patterns"]
    model = tokenmill.Model(fixtures / "tiny/llama", lora=adapters)
    expected = json.loads((fixtures / "lora/logits.json").read_text())
    for names, logits in [(["half"], expected["half of plain"]), (["patterns"], expected["patterns"]), ([], golden["last_logits"][:32])]:
        assert np.abs(model.with_adapters(*names).logits(golden["messages"])[:32] - logits).max() < 0.01


def test_embeddings_and_scores_are_those_of_the_program(fixtures):
    texts = ["The mill turns.", "A river", ""]
    lines = "\n".join(map(json.dumps, texts[:2]))
    model = tokenmill.Model(fixtures / "tiny/bert")
    expected = [json.loads(line)["embedding"] for line in program("embed", "-m", fixtures / "tiny/bert", text=lines).splitlines()]
    assert np.array_equal(model.embed(texts[:2]), np.float32(expected))
    assert np.array_equal(model.embed(texts[1]), np.float32(expected[1]))
    assert model.embed([]).shape == (0, model.info.dimensions)

    reranker = tokenmill.Model("cross-encoder/ms-marco-MiniLM-L6-v2")
    ranked = reranker.rerank("What turns a mill?", ["Lima is in Peru.", "Water turns the wheel of a mill."])
    assert [document.index for document in ranked] == [1, 0] and ranked[0].score > 0.9


def test_an_image_is_a_path_bytes_or_pillows(fixtures):
    model = tokenmill.Model("HuggingFaceTB/SmolVLM-256M-Instruct", image_tokens=64)
    path = next((fixtures / "images").glob("*.png"))
    logits = [model.logits("What is this?", images=[image]) for image in (path, path.read_bytes(), PIL.Image.open(path))]
    assert np.array_equal(logits[0], logits[1]) and np.array_equal(logits[0], logits[2])
    assert not np.array_equal(logits[0], model.logits("What is this?", images=[PIL.Image.new("RGB", (40, 30))]))


@pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
def test_a_recording_is_a_path_bytes_or_samples(fixtures, tmp_path):
    samples = (np.sin(np.arange(16000) / 9) * 9000).astype("<i2")
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    whisper = fixtures / "tiny/whisper"
    expected = json.loads(program("transcribe", "-m", whisper, "--format", "json", "--language", "en", "--no-fallback", tmp_path / "tone.wav"))["text"]
    model = tokenmill.Model(whisper)
    settings = {"language": "en", "no_fallback": True}
    assert model.transcribe(tmp_path / "tone.wav", **settings).text == expected != ""
    assert model.transcribe((tmp_path / "tone.wav").read_bytes(), **settings).text == expected
    timed = model.transcribe(samples / 32768, rate=16000, word_timestamps=True, **settings)
    assert timed.text == expected and timed.segments[0].words[0].start == timed.segments[0].start


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda model: model.generate("mill", temprature=0), tokenmill.InvalidInputError, "temprature"),
        (lambda model: model.generate("mill", temperature=-1), tokenmill.InvalidInputError, "temperature"),
        (lambda model: model.generate("mill", max_tokens="9"), tokenmill.InvalidInputError, "max_tokens"),
        (lambda model: model.generate("mill", temperature=float("nan")), tokenmill.InvalidInputError, "float"),
        (lambda model: model.generate([{"role": "user"}, 3]), tokenmill.InvalidInputError, "message"),
        (lambda model: model.generate(None), tokenmill.InvalidInputError, "prompt"),
        (lambda model: model.generate("\ud800"), tokenmill.InvalidInputError, "surrogate"),
        (lambda model: model.generate("mill " * 999), tokenmill.ContextOverflowError, "512"),
        (lambda model: model.generate("mill", images=["absent.png"]), tokenmill.FileError, "absent.png"),
        (lambda model: model.embed(["mill"]), tokenmill.InvalidInputError, "embed"),
        (lambda model: model.session().feed([-1]), tokenmill.InvalidInputError, "range"),
        (lambda model: tokenmill.Model("./absent"), tokenmill.FileError, "absent"),
        (lambda model: tokenmill.Model(__file__), tokenmill.ModelError, "test_results.py"),
        (lambda model: tokenmill.Model("org/absent", offline=True), tokenmill.DownloadError, "org/absent"),
        (lambda model: tokenmill.Model(model.info.path, quant="q3"), tokenmill.InvalidInputError, "q8"),
    ],
)
def test_a_mistake_raises_a_typed_error_that_names_it(model, call, kind, words):
    with pytest.raises(kind, match=words):
        call(model)


def test_the_stubs_are_shipped_and_true(tmp_path):
    (tmp_path / "use.py").write_text('import tokenmill\ntokenmill.Model("m").generate("x", temprature=0).txt\n')
    found = subprocess.run([sys.executable, "-m", "mypy", "use.py"], cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    assert '"temprature"' in found and '"txt"' in found and "2 errors" in found, found
    subprocess.run([sys.executable, "-m", "mypy.stubtest", "tokenmill._native"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_programs_in_the_manual_print_something(page, fixtures, tmp_path):
    programs = re.findall(r"^```python\n(.*?)^```$", (fixtures.parents[1] / page).read_text(), re.MULTILINE | re.DOTALL)
    assert programs
    for text in programs:
        assert subprocess.run([sys.executable, "-c", text], cwd=tmp_path, capture_output=True, text=True, check=True).stdout.strip()
