#!/usr/bin/env python3
"""Write a tiny random Whisper model, and in golden.json what Transformers makes of a clip with it in f32.

    make_tiny_whisper.py [--out tests/fixtures/tiny/whisper] [--audio tests/fixtures/tiny/qwen3_asr/audio.wav]

Needs torch and transformers. Weights are redrawn until every greedy choice is clear of rounding, and the replies are
varied, mix text with timestamps and change with the audio.
"""

import argparse
import json
import math
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationConfig, WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration
from transformers.generation import logits_process

Json = dict[str, Any]

TINY = Path(__file__).parents[1] / "tests/fixtures/tiny"
RATE = 16000
WIDTH = 32
TEXT_TOKENS = 320
STEPS = 24
MARGIN = 0.05
MEL_STRIDE = 37
DRAWS = 5000
LANGUAGES = ("en", "de", "es", "fr")
TASKS = ("translate", "transcribe")
SPECIALS = ("endoftext", "startoftranscript", *LANGUAGES, *TASKS, "startoflm", "startofprev", "nocaptions", "notimestamps")
IDS = {name: TEXT_TOKENS + index for index, name in enumerate(SPECIALS)}
TIMESTAMPS = [f"<|{index * 0.02:.2f}|>" for index in range(1501)]
FIRST_TIMESTAMP = IDS["notimestamps"] + 1
PROMPT = " the miller and the river"
CORPUS = (
    "The miller stood at the river and listened to the water that turned the wheel. In the morning the farmers brought "
    "their grain, and in the evening they went home with flour. Nothing in the valley was older than the stones of that mill."
)


def make_tokenizer() -> Tokenizer:
    """As in the published tokenizers, timestamps are added tokens but not special ones."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=TEXT_TOKENS, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIALS])
    tokenizer.add_tokens([AddedToken(text, special=False) for text in TIMESTAMPS])
    assert tokenizer.token_to_id(TIMESTAMPS[0]) == FIRST_TIMESTAMP
    return tokenizer


def make_configs(tokenizer: Tokenizer) -> tuple[Json, Json]:
    """config.json and generation_config.json."""
    end = IDS["endoftext"]
    symbols = [tokenizer.token_to_id(symbol) for symbol in '"#()*+/:;<=>@[\\]^_`{|}~']
    controls = [IDS[name] for name in ("startoftranscript", *TASKS, "startoflm", "startofprev", "nocaptions")]
    shared = {
        "begin_suppress_tokens": [*tokenizer.encode(" ").ids, end],
        "suppress_tokens": sorted(symbols + controls),
        "bos_token_id": end,
        "eos_token_id": end,
        "pad_token_id": end,
        "decoder_start_token_id": IDS["startoftranscript"],
    }
    stack = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
    config = {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "activation_function": "gelu",
        "d_model": WIDTH,
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in stack.items()},
        "is_encoder_decoder": True,
        "max_source_positions": 1500,
        "max_target_positions": 64,
        "num_mel_bins": 80,
        "scale_embedding": False,
        "torch_dtype": "float16",
        "vocab_size": tokenizer.get_vocab_size(),
    }
    generation = {
        "alignment_heads": [[1, 0], [1, 1]],
        "forced_decoder_ids": [[1, None], [2, IDS["transcribe"]]],
        "is_multilingual": True,
        "lang_to_id": {f"<|{name}|>": IDS[name] for name in sorted(LANGUAGES)},
        "max_initial_timestamp_index": 50,
        "max_length": 64,
        "no_timestamps_token_id": IDS["notimestamps"],
        "prev_sot_token_id": IDS["startofprev"],
        "return_timestamps": False,
        "task_to_id": {name: IDS[name] for name in TASKS},
        "transformers_version": transformers.__version__,
    }
    return config | shared, generation | shared


def draw_weights(model: Any, seed: int) -> None:
    """Values that f16 holds exactly. The encoder's position table keeps its sinusoids."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "encoder.embed_positions" in name:
            value = parameter
        elif name.endswith("bias"):
            value = 0.1 * noise
        elif "layer_norm" in name:
            value = 1 + 0.2 * noise
        elif "embed_tokens" in name:
            # Timestamps compete by their summed probability, and would always win at the scale of the text rows.
            value = 0.8 * noise
            value[FIRST_TIMESTAMP:] *= 0.72
        elif "embed_positions" in name:
            # Large, or the steps of a reply would be too much alike.
            value = 5 * noise
        else:
            # Strong layers drown the tied embedding, which would otherwise predict its own token again.
            # The audio's path is stronger still.
            gain = 3.0 if "conv" in name or "encoder_attn.out_proj" in name else 1.7
            value = gain * noise / math.sqrt(parameter[0].numel())
        parameter.copy_(value.half())


def top_two_margin(scores: Any) -> float:
    best, second = scores.topk(2).values.tolist()
    return round(best - second, 6)


def next_logits(model: Any, encoded: Any, ids: list[int]) -> Any:
    return model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1]


def decode(model: Any, encoded: Any, language: str, task: str, prompt_ids: list[int]) -> Json:
    """Greedy steps under Whisper's logits processors."""
    settings = model.generation_config
    preamble = [*([IDS["startofprev"], *prompt_ids] if prompt_ids else []), IDS["startoftranscript"], IDS[language], IDS[task]]
    suppress = logits_process.SuppressTokensLogitsProcessor(settings.suppress_tokens)
    suppress_first = logits_process.SuppressTokensAtBeginLogitsProcessor(settings.begin_suppress_tokens, len(preamble))
    grammar, timestamps = (logits_process.WhisperTimeStampLogitsProcessor(settings, len(preamble), weigh) for weigh in (False, True))
    ids: list[int] = []
    margins = []
    rule_margins = []
    for _ in range(STEPS):
        so_far = torch.tensor([preamble + ids])
        scores = suppress(so_far, suppress_first(so_far, next_logits(model, encoded, preamble + ids)[None]))
        allowed = grammar(so_far, scores)[0]
        final = timestamps(so_far, scores)[0]
        rule_margins.append(abs(float(allowed[FIRST_TIMESTAMP:].logsumexp(0) - allowed[:FIRST_TIMESTAMP].max())))
        margins.append(top_two_margin(final))
        ids.append(int(final.argmax()))
    return {
        "language": language,
        "task": task,
        "prompt": PROMPT if prompt_ids else None,
        "preamble_ids": preamble,
        "greedy_ids": ids,
        "greedy_margins": margins,
        "least_timestamp_rule_margin": round(min(rule_margins), 6),
    }


def is_good(case: Json) -> bool:
    ids = case["greedy_ids"]
    clear = all(MARGIN < margin < math.inf for margin in [*case["greedy_margins"], case["least_timestamp_rule_margin"]])
    only_text_and_times = not any(TEXT_TOKENS <= token < FIRST_TIMESTAMP for token in ids)
    return clear and only_text_and_times and len(set(ids)) >= 14 and 3 <= sum(token >= FIRST_TIMESTAMP for token in ids) <= 9


def differences(first: Json, second: Json) -> int:
    return sum(a != b for a, b in zip(first["greedy_ids"], second["greedy_ids"], strict=True))


def try_golden(model: Any, mel: Any, other_mel: Any, prompt_ids: list[int]) -> Json | None:
    """The results of the model's current weights, unless they would make a weak test."""
    encoded = model.model.encoder(mel)
    language_logits = next_logits(model, encoded, [IDS["startoftranscript"]])[[IDS[name] for name in LANGUAGES]]
    language = LANGUAGES[int(language_logits.argmax())]
    # English is what an engine that skipped detection would assume.
    if language == "en" or top_two_margin(language_logits) <= MARGIN:
        return None
    cases = []
    for request in ((language, "transcribe", []), ("de", "translate", []), ("en", "transcribe", prompt_ids)):
        cases.append(decode(model, encoded, *request))
        if not is_good(cases[-1]):
            return None
    other = decode(model, model.model.encoder(other_mel), language, "transcribe", [])
    if differences(cases[0], other) < STEPS // 3 or differences(cases[0], cases[1]) < 3:
        return None
    return {"language": language, "language_id": IDS[language], "language_margin": top_two_margin(language_logits), "cases": cases}


def check_against_generate(folder: Path, mel: Any, golden: Json) -> None:
    """The saved files must give the same ids through Transformers' own generation loop."""
    model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    assert model.detect_language(mel).item() == golden["language_id"]
    for case in golden["cases"]:
        options = {"language": case["language"], "task": case["task"], "max_new_tokens": STEPS}
        if case["prompt"]:
            options["prompt_ids"] = torch.tensor(case["preamble_ids"][:-3])
        ids = model.generate(mel, return_timestamps=True, force_unique_generate_call=True, **options)[0].tolist()
        assert ids == case["preamble_ids"] + case["greedy_ids"], (ids, case)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=TINY / "whisper")
    parser.add_argument("--audio", type=Path, default=TINY / "qwen3_asr/audio.wav", help="16 kHz mono, 16 bits")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    with wave.open(str(args.audio)) as wav:
        if (wav.getframerate(), wav.getnchannels(), wav.getsampwidth()) != (RATE, 1, 2):
            parser.error(f"{args.audio} is not 16 kHz mono with 16 bits")
        samples = np.frombuffer(wav.readframes(wav.getnframes()), "<i2").astype(np.float32) / 32768
    extractor = WhisperFeatureExtractor()
    mel, reversed_mel = (extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features for clip in (samples, samples[::-1]))
    tokenizer = make_tokenizer()
    config, generation = make_configs(tokenizer)
    model = WhisperForConditionalGeneration(WhisperConfig(**config)).float().eval()
    model.generation_config = GenerationConfig(**generation)
    for seed in range(DRAWS):
        draw_weights(model, seed)
        if golden := try_golden(model, mel, reversed_mel, tokenizer.encode(PROMPT).ids):
            break
    else:
        raise SystemExit(f"none of {DRAWS} draws made a good test")
    for case in golden["cases"]:
        case["greedy_text"] = tokenizer.decode(case["greedy_ids"])
    mel_sample = [round(value, 6) for value in mel.flatten()[::MEL_STRIDE].tolist()]
    golden = {"transformers": transformers.__version__, "seed": seed, **golden, "mel_stride": MEL_STRIDE, "mel_sample": mel_sample}

    args.out.mkdir(parents=True, exist_ok=True)
    weights = {name: parameter.half() for name, parameter in model.named_parameters()}
    save_file(weights, args.out / "model.safetensors", {"format": "pt"})
    tokenizer.save(str(args.out / "tokenizer.json"), pretty=False)
    extractor.save_pretrained(args.out)
    tokenizer_config = {"tokenizer_class": "WhisperTokenizer", "bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"}
    for stem, content in (("config", config), ("generation_config", generation), ("tokenizer_config", tokenizer_config)):
        (args.out / f"{stem}.json").write_text(json.dumps(content, indent=2) + "\n")
    (args.out / "golden.json").write_text(json.dumps(golden) + "\n")
    check_against_generate(args.out, mel, golden)
    print(f"wrote {args.out} from seed {seed}")


if __name__ == "__main__":
    main()
