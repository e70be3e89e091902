"""The heads that draft: Gemma 4's drafter and Qwen3.5's multi-token head."""

import json
from copy import deepcopy
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from .common import Json, floats, write_json
from .families import DRAFTER
from .tokenizer_styles import GEMMA4, write_tokenizer
from .weights import build, randomise, store


def write_drafter(out: Path, target: hf.PreTrainedModel, prompt: list[int]) -> None:
    """Write a Gemma 4 drafter for `target`, and four draft steps that follow its first greedy token."""
    out.mkdir(exist_ok=True)
    write_tokenizer(out, GEMMA4)
    drafter = build(out, DRAFTER)
    randomise(drafter)
    drafter = store(out, drafter)
    seen = target(input_ids=torch.tensor([prompt]), output_hidden_states=True, return_shared_kv_states=True)
    token = seen.logits[:, -1:].argmax(-1)
    hidden = seen.hidden_states[-1][:, -1:]
    result: Json = {"prompt_ids": prompt, "first_id": int(token), "draft_ids": [], "draft_logits": []}
    for _ in range(4):
        step = drafter(
            inputs_embeds=torch.cat([target.get_input_embeddings()(token), hidden], -1),
            position_ids=torch.tensor([[len(prompt)]]),
            shared_kv_states=seen.shared_kv_states,
        )
        token = step.logits.argmax(-1)
        hidden = step.last_hidden_state
        result["draft_ids"].append(int(token))
        result["draft_logits"].append(floats(step.logits[0, 0]))
    write_json(out / "golden.json", result, indent=None)


def add_mtp_head(out: Path, model: hf.PreTrainedModel, ids: list[int]) -> None:
    """Nest Qwen3.5 as its releases are, and add the MTP head, which transformers itself skips."""
    body = model.model
    width = model.config.hidden_size
    n = len(ids) - 1
    head = torch.nn.ModuleDict({name: deepcopy(body.norm) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")})
    head.update({"fc": torch.nn.Linear(2 * width, width, bias=False), "layers": deepcopy(body.layers[-1:])})
    randomise(head)
    hidden = body(torch.tensor([ids[:-1]])).last_hidden_state
    embeds = body.embed_tokens(torch.tensor([ids[1:]]))
    x = head.fc(torch.cat([head.pre_fc_norm_embedding(embeds), head.pre_fc_norm_hidden(hidden)], -1))
    x = head.layers[0](
        x,
        position_embeddings=body.rotary_emb(x, torch.arange(n).expand(3, 1, n)),
        attention_mask=torch.full((1, 1, n, n), -torch.inf).triu(1),
    )
    logits = model.lm_head(head.norm(x))[0]
    write_json(out / "golden_mtp.json", {"ids": ids, "argmax": logits.argmax(-1).tolist(), "last_logits": floats(logits[-1])}, indent=None)
    weights = {k.replace("model.", "model.language_model.", 1): v.clone() for k, v in load_file(out / "model.safetensors").items()}
    weights |= {f"mtp.{name}": tensor.bfloat16() for name, tensor in head.state_dict().items()}
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    text = json.loads((out / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    del text["architectures"]
    write_json(out / "config.json", {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5", "text_config": text})
