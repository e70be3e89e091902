import io
import os
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

SAID = "ask what you can do for your country"


@pytest.fixture
def client(speech_server):
    return openai.OpenAI(base_url=f"{speech_server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


def recording(name="piped.webm"):
    """Its name says nothing of its format."""
    return "blob", (Path(os.environ["TOKENMILL_FIXTURES"]) / "jfk" / name).read_bytes()


def test_every_format_has_the_same_text(client):
    def create(**options):
        return client.audio.transcriptions.create(model="whisper-1", file=recording(), **options)

    plain = create(language="en", temperature=0)
    assert SAID in plain.text
    assert create(response_format="text") == plain.text + "\n"
    verbose = create(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.language, round(verbose.duration)) == ("english", 11)
    assert "".join(segment.text for segment in verbose.segments).strip() == plain.text
    assert create(response_format="srt").startswith("1\n00:00:00,000 --> ")
    assert create(response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")
    *deltas, done = create(stream=True)
    assert "".join(event.delta for event in deltas) == done.text == plain.text


def test_words_have_their_times(client):
    options = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    verbose = client.audio.transcriptions.create(model="whisper-1", file=recording(), **options)
    assert [word.word for word in verbose.words] == verbose.text.split()
    times = [time for word in verbose.words for time in (word.start, word.end)]
    assert times == sorted(times) and 10 < times[-1] == verbose.segments[-1].end <= 11


def test_translations(client):
    assert SAID in client.audio.translations.create(model="openai/whisper-tiny", file=recording("aac.m4a")).text
    verbose = client.audio.translations.create(model="whisper-1", file=recording(), response_format="verbose_json")
    assert verbose.language == "english" and verbose.segments
    with pytest.raises(openai.BadRequestError, match="cannot translate"):
        client.audio.translations.create(model="qwen3_asr", file=recording())


@pytest.mark.parametrize(
    ("options", "field", "words"),
    [
        ({"file": ("a.wav", b"")}, "file", "empty"),
        ({"file": ("a.wav", b"hello")}, "file", "not audio"),
        ({"model": "llama"}, "model", "speech model"),
        ({"language": "Elvish"}, "language", "unknown"),
        ({"prompt": "mill " * 500}, "prompt", "shorten"),
        ({"temperature": 2}, "temperature", "from 0 to 1"),
        ({"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities", "verbose_json"),
        ({"timestamp_granularities": ["letter"]}, "timestamp_granularities", "segment"),
        ({"model": "qwen3_asr", "timestamp_granularities": ["word"], "response_format": "verbose_json"}, "timestamp_granularities", "Whisper"),
        ({"include": ["logprobs"]}, "include", "leave it out"),
        ({"extra_body": {"track": 1}}, "track", "no sound track 1"),
        ({"response_format": "diarized_json"}, "response_format", "verbose_json"),
    ],
)
def test_refusals(client, options, field, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        client.audio.transcriptions.create(**{"model": "whisper-1", "file": recording()} | options)
    assert refusal.value.param == field


def test_a_truncated_upload_streams_its_text_before_the_error(client):
    file, deltas = ("cut.wav", recording("plain.wav")[1][:260_000]), []
    with pytest.raises(openai.APIError, match="truncated"):
        deltas.extend(event.delta for event in client.audio.transcriptions.create(model="whisper-1", file=file, stream=True))
    assert "fellow Americans" in "".join(deltas)


def test_every_format_tells_of_damage(client: openai.OpenAI) -> None:
    damaged = bytearray(recording("cover.mp3")[1])
    middle = len(damaged) // 2
    damaged[middle : middle + 2000] = bytes(2000)
    request = {"model": "whisper-1", "file": ("damaged.mp3", bytes(damaged))}
    for response_format in ("json", "verbose_json", "text", "srt", "vtt"):
        response = client.audio.transcriptions.with_raw_response.create(**request, response_format=response_format)
        assert "damaged" in response.headers["x-tokenmill-warning"]
        assert ("damaged" in response.text) == (response_format not in ("text", "srt"))
    *_, done = client.audio.transcriptions.create(**request, stream=True)
    assert "damaged" in done.warnings[0]


def test_chat_streams_while_the_server_transcribes(client):
    long = io.BytesIO()
    with wave.open(io.BytesIO(recording("plain.wav")[1])) as source, wave.open(long, "wb") as target:
        target.setparams(source.getparams())
        target.writeframes(source.readframes(source.getnframes()) * 20)
    events = client.audio.transcriptions.create(model="whisper-1", file=("long.wav", long.getvalue()), stream=True)
    next(events)
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, events)
        request = {"model": "llama", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "extra_body": {"ignore_eos": True}}
        chunks = list(client.chat.completions.create(**request, stream=True))
        assert chunks[-1].choices[0].finish_reason == "length" and not rest.done()
        assert rest.result()[-1].text.count("fellow") >= 18
