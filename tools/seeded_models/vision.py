"""The configs of the tiny models that see. Their weights come from a seed, as those of the other seeded models do."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from .families import Json
from .recipe import FIXTURES, write_folder

RECIPES = FIXTURES / "vision"
IMAGES = FIXTURES / "images"

# The tokenizers have 512 tokens, and the tokens for images are added after those.
FIRST_ADDED_ID = 512

# Two images of odd sizes. The paths are relative to IMAGES.
MESSAGES: list[Json] = [
    {"role": "user", "content": [{"type": "image", "path": "wide.png"}, {"type": "text", "text": "What is in the mill?"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "Grain."}]},
    {"role": "user", "content": [{"type": "text", "text": "And "}, {"type": "image", "path": "tall.png"}, {"type": "text", "text": " here?"}]},
]


@dataclass
class VisionFamily:
    model_class: str
    processor_class: str
    # The tiny model whose tokenizer it has.
    tokenizer: str
    added_tokens: list[str]
    template: str
    config: Json
    image_processor: Json
    processor: Json = field(default_factory=dict)
    # The tokens that the processor finds as attributes of the tokenizer.
    named_tokens: Json = field(default_factory=dict)

    def processor_recipe(self) -> Json:
        return {"tokenizer": self.tokenizer, "added_tokens": self.added_tokens, "template": self.template, "image_processor": self.image_processor}


def template(opening: str, closing: str, image: str) -> str:
    parts = "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    turn = opening + "{{ m.role + '\\n' }}" + content + closing + "{{ '\\n' }}"
    return "{{ bos_token or '' }}{% for m in messages %}" + turn + "{% endfor %}" + opening + "{{ 'assistant\\n' }}"


def text_config(name: str, **changes: object) -> Json:
    """That of a tiny model, with room for the added tokens and for images."""
    config = json.loads((FIXTURES / "tiny" / name / "config.json").read_text())
    config = config.get("text_config", config) | {"vocab_size": 544, "max_position_embeddings": 2048} | changes
    return {key: value for key, value in config.items() if key not in ("architectures", "mtp_num_hidden_layers")}


HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "num_channels": 3, "patch_size": 4}


def qwen(model_class: str, model_type: str, text: Json, **vision: object) -> VisionFamily:
    tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 16, "spatial_merge_size": 2}
    tower |= {"temporal_patch_size": 2, "out_hidden_size": 64, "num_position_embeddings": 49}
    ids = {"vision_start_token_id": 512, "vision_end_token_id": 513, "image_token_id": 514, "video_token_id": 515}
    return VisionFamily(
        model_class,
        "Qwen3VLProcessor",
        "qwen3",
        ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
        template("<|im_start|>", "<|im_end|>", "<|vision_start|><|image_pad|><|vision_end|>"),
        {"model_type": model_type, "text_config": text, "vision_config": tower | vision, "tie_word_embeddings": False} | ids,
        {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}} | HALVES,
    )


def gemma4(text: Json, **vision: object) -> VisionFamily:
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    tower |= {"head_dim": 16, "patch_size": 2, "position_embedding_size": 840}
    tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    tokens |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    ids = {f"{name}_id": FIRST_ADDED_ID + index for index, name in enumerate([*tokens, "video_token"])}
    return VisionFamily(
        "Gemma4ForConditionalGeneration",
        "Gemma4Processor",
        "gemma4",
        [*tokens.values(), "<|video|>"],
        template("<|turn>", "<turn|>", "<|image|>"),
        {"model_type": "gemma4", "text_config": text, "vision_config": tower | vision} | ids,
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "image_mean": [0.0] * 3, "image_std": [1.0] * 3},
        named_tokens=tokens,
    )


def families() -> dict[str, VisionFamily]:
    mrope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4], "mrope_interleaved": True}
    qwen3_vl = text_config("qwen3", model_type="qwen3_vl_text", num_hidden_layers=3, rope_parameters=mrope, tie_word_embeddings=False)
    llama = text_config("llama", rope_scaling=None, bos_token_id=None, eos_token_id=501) | {"architectures": ["VLlama3ForCausalLM"]}
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    gemma3_tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    gemma3_ids = {"boi_token_index": 512, "eoi_token_index": 513, "image_token_index": 514, "mm_tokens_per_image": 25}
    gemma3_tower = SIGLIP | {"model_type": "siglip_vision_model", "image_size": 40, "vision_use_head": False}
    # Every token has all the experts, so that rounding cannot change a router's choice.
    return {
        "idefics3": VisionFamily(
            "Idefics3ForConditionalGeneration",
            "Idefics3Processor",
            "qwen3",
            ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles],
            template("<|im_start|>", "<|im_end|>", "<image>"),
            {"model_type": "idefics3", "text_config": llama, "vision_config": SIGLIP | {"image_size": 24}, "scale_factor": 2, "image_token_id": 512},
            {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}} | HALVES,
            processor={"image_seq_len": 9},
        ),
        "qwen3_vl": qwen("Qwen3VLForConditionalGeneration", "qwen3_vl", qwen3_vl, deepstack_visual_indexes=[0, 2]),
        "qwen3_5": qwen("Qwen3_5ForConditionalGeneration", "qwen3_5", text_config("qwen3_5")),
        "qwen3_5_moe": qwen("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", text_config("qwen3_5_moe", num_experts=2)),
        "gemma3": VisionFamily(
            "Gemma3ForConditionalGeneration",
            "Gemma3Processor",
            "gemma3",
            list(gemma3_tokens.values()),
            template("<start_of_turn>", "<end_of_turn>", "<start_of_image>"),
            {"model_type": "gemma3", "text_config": text_config("gemma3"), "vision_config": gemma3_tower} | gemma3_ids,
            {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 40, "width": 40}, "image_seq_length": 25} | HALVES,
            processor={"image_seq_length": 25},
            named_tokens=gemma3_tokens,
        ),
        "gemma4_small": gemma4(text_config("gemma4", vocab_size=528, vocab_size_per_layer_input=528), use_clipped_linears=True),
        "gemma4_large": gemma4(text_config("gemma4_moe", num_experts=2, use_bidirectional_attention="vision"), standardize=True),
    }


def published_qwen() -> VisionFamily:
    """The shape of Qwen3.5-0.8B, for benchmarks."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
    sizes = {"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "max_position_embeddings": 262144}
    sizes |= {"num_attention_heads": 8, "head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    sizes |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    layer_types = (["linear_attention"] * 3 + ["full_attention"]) * 6
    text = text_config("qwen3_5", **sizes, layer_types=layer_types, rope_parameters=rope, tie_word_embeddings=True)
    tower = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12, "out_hidden_size": 1024, "num_position_embeddings": 2304}
    family = qwen("Qwen3_5ForConditionalGeneration", "qwen3_5", text, **tower)
    family.config["tie_word_embeddings"] = True
    return family


def write_vision_folder(recipe: Json, folder: Path) -> None:
    """tests/library/vision.rs does the same."""
    write_folder(recipe, folder)
    write_processor(recipe, folder)


def write_processor(recipe: Json, folder: Path) -> None:
    """Adds the tokenizer, the template and the image processor."""
    base = FIXTURES / "tiny" / recipe["tokenizer"]
    tokenizer = json.loads((base / "tokenizer.json").read_text())
    special = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer["added_tokens"] += [{"id": number, "content": token} | special for number, token in enumerate(recipe["added_tokens"], FIRST_ADDED_ID)]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((base / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": recipe["template"]}))
    (folder / "preprocessor_config.json").write_text(json.dumps(recipe["image_processor"]))
