"""What Qwen3-ASR needs beyond a text model: a recording, and a copy in the layout of its original release."""

import wave
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from .common import Json, write_json
from .families import ENCODER
from .tokenizer_styles import qwen, write_tokenizer


def write_audio(out: Path) -> Json:
    """Write 9.37 s of chirps (two attention windows, a partial last chunk) and return its features."""
    t = np.arange(150_000) / 16_000
    signal = 0.4 * np.sin(2 * np.pi * (120 + 350 * t) * t) * np.sin(5 * t) + 0.2 * np.sin(900 * np.sin(3 * t)) * (t % 2 < 1.2)
    pcm = ((signal + 0.002 * torch.randn(len(t)).numpy() * (t < 7)) * 32767).astype("<i2")
    with wave.open(str(out / "audio.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(pcm.tobytes())
    extractor = hf.Qwen3ASRFeatureExtractor()
    extractor.save_pretrained(out)
    features = extractor(pcm / np.float32(32768), sampling_rate=16_000, padding=True, return_attention_mask=True)
    return {"input_features": features["input_features"], "input_features_mask": features["attention_mask"]}


def write_thinker_layout(out: Path, config: Json, tok: hf.PreTrainedTokenizerFast) -> None:
    """Copy the speech model into `out/thinker`, named and nested as the original release is."""
    renames = {
        "model.multi_modal_projector.linear_": "thinker.audio_tower.proj",
        "model.audio_tower": "thinker.audio_tower",
        "model.language_model": "thinker.model",
    }
    weights = {
        name.replace(old, new): tensor
        for name, tensor in load_file(out / "model.safetensors").items()
        for old, new in renames.items()
        if name.startswith(old)
    }
    weights["thinker.lm_head.weight"] = weights["thinker.model.embed_tokens.weight"].clone()
    out = out / "thinker"
    out.mkdir(exist_ok=True)
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    rope = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    start, end, pad = tok.convert_tokens_to_ids(["<|audio_start|>", "<|audio_end|>", "<|audio_pad|>"])
    write_json(
        out / "config.json",
        {
            "architectures": config["architectures"],
            "model_type": "qwen3_asr",
            "thinker_config": {
                "audio_config": ENCODER,
                "text_config": config["text_config"] | {"rope_scaling": rope},
                "audio_start_token_id": start,
                "audio_end_token_id": end,
                "audio_token_id": pad,
            },
        },
    )
    write_tokenizer(out, qwen())
