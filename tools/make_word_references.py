#!/usr/bin/env python3
"""Write tests/fixtures/words.json: Transformers' times for the tiny Whisper's tokens, and for the words that real ones hear.

Needs torch and transformers. The recording is `jfk/plain.wav` of the outside files.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from compare_words import RATE, reference_words, samples

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
STEPS = 24
# The start of the transcript, the language and the task.
PREAMBLE = 3
# So many copies of the recording are longer than a window.
REPEATS = 4


def tiny_tokens() -> dict[str, list[float]]:
    folder = FIXTURES / "tiny" / "whisper"
    model = hf.WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    audio = np.frombuffer(samples(FIXTURES / "tiny" / "qwen3_asr" / "audio.wav"), np.int16) / np.float32(32768)
    inputs = hf.WhisperFeatureExtractor.from_pretrained(folder)(audio, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    output = model.generate(**inputs, return_timestamps=True, return_token_timestamps=True, max_new_tokens=STEPS, force_unique_generate_call=True)
    times = [round(time, 2) for time in output["token_timestamps"][0, PREAMBLE:].tolist()]
    return {"ids": output["sequences"][0, PREAMBLE:].tolist(), "times": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recording", type=Path)
    recording = parser.parse_args().recording
    real = {name: reference_words(f"openai/whisper-{name}", samples(recording)) for name in ("tiny", "tiny.en", "base")}
    long = reference_words("openai/whisper-base", samples(recording) * REPEATS)
    (FIXTURES / "words.json").write_text(json.dumps({"random": tiny_tokens(), "real": real, "long": long}) + "\n")


if __name__ == "__main__":
    main()
