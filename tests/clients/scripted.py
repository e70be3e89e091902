"""A tiny model that calls a tool, and answers once the tool's result is in its prompt."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
WIDTH = 64

SECRET = "millstone-42"
ANSWER = "The word has been found."

# The template ends with this token if the secret is anywhere in the chat.
SEEN = "<seen>"
END = "<|im_end|>"


def call(name, arguments):
    return ["<tool_call>", f"\n{json.dumps({'name': name, 'arguments': arguments})}\n", "</tool_call>"]


def write_model(folder, pieces):
    """Its reply is `pieces`, one token each. The layer is all zeros, so the last token alone decides the next."""
    tokenizer, settings, config = (
        json.loads((FIXTURES / "tiny/qwen3" / f"{name}.json").read_text()) for name in ("tokenizer", "tokenizer_config", "config")
    )
    added = tokenizer["added_tokens"]
    # A model that can think would have its prompt end in <think> for some agents.
    for token in added:
        token["content"] = token["content"].replace("think", "unused")
    for piece in [*pieces, SEEN, ANSWER]:
        if all(token["content"] != piece for token in added):
            added.append(added[-1] | {"id": added[-1]["id"] + 1, "content": piece, "special": False, "normalized": False})
    ids = {token["content"]: token["id"] for token in added}
    size = added[-1]["id"] + 1

    # Column 0 stands for every token that is not in a script.
    embedding, head = np.zeros((2, size, WIDTH), np.float32)
    embedding[:, 0] = 1
    head[ids[pieces[0]], 0] = 8
    steps = [*zip(pieces, [*pieces[1:], END], strict=True), (SEEN, ANSWER), (ANSWER, END)]
    for column, (token, following) in enumerate(steps, start=1):
        embedding[ids[token]] = np.eye(WIDTH)[column]
        head[ids[following], column] = 8
    # A request that allows no call gets an empty reply.
    head[ids[END], 0] = 4

    layer = "model.layers.0"
    norms = {"model.norm": WIDTH, f"{layer}.input_layernorm": WIDTH, f"{layer}.post_attention_layernorm": WIDTH}
    norms |= {f"{layer}.self_attn.{name}_norm": WIDTH // 2 for name in "qk"}
    matrices = [*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    tensors = {"model.embed_tokens": embedding, "lm_head": head} | {name: np.ones(width, np.float32) for name, width in norms.items()}
    tensors |= {f"{layer}.{name}_proj": np.zeros((WIDTH, WIDTH), np.float32) for name in matrices}

    ending = "{%- if add_generation_prompt and '" + SECRET + "' in messages | map(attribute='content') | join %}" + SEEN + "{% endif %}"
    settings["chat_template"] = (FIXTURES / "templates/tagged.jinja").read_text().rstrip() + ending
    config |= {"vocab_size": size, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {"max_position_embeddings": 262144, "tie_word_embeddings": False, "torch_dtype": "float32"}
    folder.mkdir()
    save_file({f"{name}.weight": values.copy() for name, values in tensors.items()}, folder / "model.safetensors")
    for name, value in {"tokenizer": tokenizer, "tokenizer_config": settings, "config": config}.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder
