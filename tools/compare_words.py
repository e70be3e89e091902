#!/usr/bin/env python3
"""Compare the times of words with those of Transformers' pipeline, or time them in a live transcription.

The recordings are mono WAV files of 16 bits at 16 kHz. The comparison needs torch and transformers. With --live, each is piped
in as fast as it is spoken, and a word's delay is counted from its end in the transcript of the whole file.
"""

import argparse
import difflib
import json
import re
import subprocess
import threading
import time
import wave
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from measuring import run

RATE = 16_000
TOLERANCE = 0.0401
# The samples that are piped in at a time.
PIECE = 320


class Word(NamedTuple):
    text: str
    start: float
    end: float


def samples(recording: Path) -> bytes:
    with wave.open(str(recording)) as file:
        return file.readframes(file.getnframes())


def our_words(command: list[object], recording: Path) -> list[Word]:
    segments = json.loads(run(*command, "--word-timestamps", recording).stdout)["segments"]
    return [Word(word["word"], word["start"], word["end"]) for segment in segments for word in segment["words"]]


def reference_words(model: str, pcm: bytes) -> list[Word]:
    import torch
    from transformers import pipeline

    recognize = pipeline("automatic-speech-recognition", model, dtype=torch.float32, model_kwargs={"attn_implementation": "eager"})
    audio = np.frombuffer(pcm, np.int16) / np.float32(32768)
    chunks = recognize(audio, return_timestamps="word", generate_kwargs={"num_beams": 1})["chunks"]
    return [Word(chunk["text"], *chunk["timestamp"]) for chunk in chunks]


def live_words(command: list[object], recording: Path) -> list[Word]:
    """Both times of a word are the one at which it was printed."""
    child = subprocess.Popen([*map(str, command), "--live", "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    assert child.stdin and child.stdout
    data = samples(recording)
    started = time.monotonic()

    def speak(pipe: IO[bytes]) -> None:
        pipe.write(recording.read_bytes()[: -len(data)])
        for first in range(0, len(data), 2 * PIECE):
            time.sleep(max(0, started + (first / 2 + PIECE) / RATE - time.monotonic()))
            pipe.write(data[first : first + 2 * PIECE])
        pipe.close()

    threading.Thread(target=speak, args=[child.stdin]).start()
    words = []
    for line in child.stdout:
        now = time.monotonic() - started
        words += [Word(word["word"], now, now) for word in json.loads(line)["words"]]
    return words


def matching(expected: list[Word], found: list[Word]) -> list[tuple[Word, Word]]:
    plain = [[re.sub(r"\W", "", word.text.lower()) for word in words] for words in (expected, found)]
    blocks = difflib.SequenceMatcher(None, plain[0], plain[1], autojunk=False).get_matching_blocks()
    return [(expected[block.a + index], found[block.b + index]) for block in blocks for index in range(block.size)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokenmill", type=Path)
    parser.add_argument("recordings", type=Path, nargs="+")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--options", default="", help="more options for tokenmill, such as '--quant q8'")
    parser.add_argument("--live", action="store_true")
    args = parser.parse_args()

    command = [args.tokenmill, "transcribe", "-m", args.model, "--json", *args.options.split()]
    pairs, expected_count, found_count = [], 0, 0
    for recording in args.recordings:
        ours = our_words(command, recording)
        expected, found = (ours, live_words(command, recording)) if args.live else (reference_words(args.model, samples(recording)), ours)
        pairs += matching(expected, found)
        expected_count, found_count = expected_count + len(expected), found_count + len(found)
    print(f"{expected_count} words were expected and {found_count} found, of which {len(pairs)} are the same.")
    if args.live:
        delays = np.array([printed.end - spoken.end for spoken, printed in pairs])
        median, most, longest = np.percentile(delays, [50, 95, 100])
        print(f"Delay: median {median:.2f} s, 95% within {most:.2f} s, longest {longest:.2f} s; {np.mean(delays <= 2):.1%} within 2 s.")
    else:
        close = [max(abs(theirs.start - ours.start), abs(theirs.end - ours.end)) <= TOLERANCE for theirs, ours in pairs]
        print(f"{np.mean(close):.1%} of those start and end within 40 ms of Transformers'.")


if __name__ == "__main__":
    main()
