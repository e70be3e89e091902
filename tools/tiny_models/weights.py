"""Draws a model's weights, stores them, and computes its reference values."""

import random
from pathlib import Path

import torch
import transformers as hf

from .common import MIN_MARGIN, MIN_ROUTER_GAP, STEPS, VOCAB, Json, floats, write_json


def randomise(model: torch.nn.Module) -> None:
    """Redraw every stored tensor, so that each term matters and activations stay near unit size."""
    for name, tensor in model.state_dict().items():
        kind = type(model.get_submodule(name.rpartition(".")[0])).__name__
        noise = torch.randn(tensor.shape)
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            value = 0.3 * noise
            value[VOCAB:] *= 0.01  # padding rows never win
        elif tensor.ndim > 1:
            value = noise / (tensor[0].numel() if "conv" in name else tensor.shape[-1]) ** 0.5
            value *= 2.0 if "q_proj" in name else 1.0  # sharper attention, so that positions matter
        elif name.endswith("A_log"):
            value = 0.5 * noise - 2.5  # slow decay, so that the recurrent state matters
        elif name.endswith("bias"):
            value = 0.2 * noise
        else:
            value = 1 + 0.2 * noise
            if name.endswith("model.norm.weight"):  # mixed signs stop a tied head from echoing its input
                value *= torch.randn(tensor.shape).sign() * 8 / len(tensor) ** 0.5
            if name.endswith("router.scale"):
                value *= len(tensor) ** 0.5
            if "k_norm" in name:
                value *= 0.3 if kind == "Gemma4RMSNorm" else 2.0  # Gemma 4 does not scale its scores
            value -= int(kind in ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"))  # these add 1 back
        tensor.copy_(value.bfloat16())


def draw_weights(model: hf.PreTrainedModel, prompt: list[int], extra: Json, special: set[int], seeds: random.Random) -> list[int]:
    """Redraw until rounding noise cannot flip a greedy token or an expert choice; return the continuation."""
    router_gaps: list[float] = []

    def watch(router: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        scores = inputs[0] @ router.weight.T
        router_gaps.append(float(-scores.topk(3).values.diff()[..., 1].max()))  # second against third

    for name, module in model.named_modules():
        if name.endswith(("mlp.gate", "router.proj")):
            module.register_forward_pre_hook(watch)
    for _ in range(1000):
        torch.manual_seed(seeds.getrandbits(32))
        randomise(model)
        router_gaps[:] = [1.0]
        generated = model.generate(
            input_ids=torch.tensor([prompt]),
            max_new_tokens=STEPS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **extra,
        )
        ids = generated.sequences[0, len(prompt) :].tolist()
        margin = -torch.cat(generated.logits).topk(2).values.diff().max()
        if margin > MIN_MARGIN and min(router_gaps) > MIN_ROUTER_GAP and len(set(ids)) >= STEPS // 2 and not special & set(ids):
            return ids
    raise SystemExit("no usable weights for this seed")


def golden(model: hf.PreTrainedModel, prompt: list[int], extra: Json) -> Json:
    """Decode greedily without a cache, up to the first near tie, and return the reference values."""
    ids = list(prompt)
    passes: list[torch.Tensor] = []  # Each is kept, since with LongRoPE a longer pass changes the earlier positions.
    for _ in range(STEPS):
        passes.append(model(input_ids=torch.tensor([ids]), use_cache=False, **extra).logits[0])
        if -passes[-1][-1].topk(2).values.diff() < MIN_MARGIN / 2:
            break
        ids.append(int(passes[-1][-1].argmax()))
    steps = torch.stack([logits[-1] for logits in passes])[: len(ids) - len(prompt)]
    return {
        "prompt_ids": prompt,
        "argmax": passes[0].argmax(-1).tolist(),
        "argmax_margins": floats(-passes[0].topk(2).values.diff()[:, 0]),
        "last_logits": floats(passes[0][-1]),
        "greedy_ids": ids[len(prompt) :],
        "greedy_margins": floats(-steps.topk(2).values.diff()[:, 0]),
    }


def build(out: Path, config: Json) -> hf.PreTrainedModel:
    """Write config.json and return a model made from that file."""
    write_json(out / "config.json", config | {"torch_dtype": "bfloat16"})
    model_class = getattr(hf, config["architectures"][0])
    return model_class(hf.AutoConfig.from_pretrained(out, dtype=torch.float32)).float().eval()


def store(out: Path, model: hf.PreTrainedModel) -> hf.PreTrainedModel:
    """Save the weights as bf16, keeping our own config.json, and load them back as float32."""
    config = (out / "config.json").read_bytes()
    model.bfloat16().save_pretrained(out)
    (out / "config.json").write_bytes(config)
    loaded, info = type(model).from_pretrained(out, dtype=torch.float32, attn_implementation="eager", output_loading_info=True)
    assert not any(info.values()), info
    return loaded
