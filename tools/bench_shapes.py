"""The shapes of published models, and the tensors and settings that their GGUF files have."""

from collections.abc import Iterator
from dataclasses import dataclass

import gguf

Tensors = dict[str, tuple[int, ...]]

# Qwen3.5's recurrent layers, which are all but every fourth.
DELTA_HEADS = 16
DELTA_SIZE = 128
TAPS = 4
ATTENTION_INTERVAL = 4

# Granite's Mamba-2 layers, which are twice as wide as the model.
MAMBA_HEAD_SIZE = 64
MAMBA_STATE_SIZE = 128

SHORT_CONV_TAPS = 3

# GLM's latent attention. Its query and value heads have the same size.
Q_LORA_RANK = 768
KV_LORA_RANK = 512
MLA_HEAD_SIZE = 256
MLA_ROPE_SIZE = 64


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    experts: int = 0  # Each is as wide as `feed_forward`.
    experts_per_token: int = 8
    attention_layers: tuple[int, ...] = ()  # For the hybrids whose GGUF files give the other layers no KV heads.

    def has_attention(self, index: int) -> bool:
        if self.architecture == "qwen35":
            return (index + 1) % ATTENTION_INTERVAL == 0
        return not self.attention_layers or index in self.attention_layers


SHAPES = {
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936),
    "llama-3.2-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256),
    "qwen3-4b": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936),
    "gemma3-1b": Shape("gemma3", 26, 1152, 6912, 4, 1, 256, 262144),
    "qwen3.5-0.8b": Shape("qwen35", 24, 1024, 3584, 8, 2, 256, 248320),
    # Not a published model: Qwen3-MoE's layers, with 1.3 billion weights of which a token takes 0.4.
    "moe-1b-a400m": Shape("qwen3moe", 24, 1024, 512, 16, 8, 64, 49152, experts=32),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, experts=128),
    "qwen3-30b-a3b-4-layers": Shape("qwen3moe", 4, 2048, 768, 32, 4, 128, 49152, experts=128),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, experts=32, experts_per_token=4),
    "lfm2-1.2b": Shape("lfm2", 16, 2048, 8192, 32, 8, 64, 65536, attention_layers=(2, 5, 8, 10, 12, 14)),
    "granite-4.0-h-1b": Shape("granitehybrid", 40, 1536, 4096, 12, 4, 128, 100352, attention_layers=(5, 15, 25, 35)),
    # Without its first layer, which is dense.
    "glm-4.7-flash": Shape("deepseek2", 46, 2048, 1536, 20, 1, 576, 154880, experts=64, experts_per_token=4),
}


def weights(**shapes: tuple[int, ...]) -> Tensors:
    return {f"{name}.weight": dims for name, dims in shapes.items()}


def attention_tensors(s: Shape) -> Tensors:
    query = s.heads * s.head_size
    key_value = s.kv_heads * s.head_size
    gated_query = query * (2 if s.architecture == "qwen35" else 1)
    tensors = weights(attn_q=(gated_query, s.hidden), attn_output=(s.hidden, query), attn_k=(key_value, s.hidden), attn_v=(key_value, s.hidden))
    if s.architecture == "gpt-oss":
        return tensors | biases_of(tensors) | weights(attn_sinks=(s.heads,))
    if s.architecture in ("llama", "granitehybrid"):
        return tensors
    return tensors | weights(attn_q_norm=(s.head_size,), attn_k_norm=(s.head_size,))


def latent_attention_tensors(s: Shape) -> Tensors:
    return weights(
        attn_q_a=(Q_LORA_RANK, s.hidden),
        attn_q_a_norm=(Q_LORA_RANK,),
        attn_q_b=(s.heads * MLA_HEAD_SIZE, Q_LORA_RANK),
        attn_kv_a_mqa=(s.head_size, s.hidden),
        attn_kv_a_norm=(KV_LORA_RANK,),
        attn_k_b=(s.heads, KV_LORA_RANK, MLA_HEAD_SIZE - MLA_ROPE_SIZE),
        attn_v_b=(s.heads, MLA_HEAD_SIZE, KV_LORA_RANK),
        attn_output=(s.hidden, s.heads * MLA_HEAD_SIZE),
    )


def recurrent_tensors(s: Shape) -> Tensors:
    if s.architecture == "lfm2":
        shapes = {"in_proj": (3 * s.hidden, s.hidden), "conv": (s.hidden, SHORT_CONV_TAPS), "out_proj": (s.hidden, s.hidden)}
        return {f"shortconv.{name}.weight": dims for name, dims in shapes.items()}
    if s.architecture == "granitehybrid":
        inner = 2 * s.hidden
        heads = inner // MAMBA_HEAD_SIZE
        channels = inner + 2 * MAMBA_STATE_SIZE
        tensors = weights(ssm_in=(inner + channels + heads, s.hidden), ssm_conv1d=(channels, TAPS), ssm_norm=(1, inner), ssm_out=(s.hidden, inner))
        return tensors | {"ssm_conv1d.bias": (channels,), "ssm_dt.bias": (heads,), "ssm_a": (heads, 1), "ssm_d": (heads, 1)}
    inner = DELTA_HEADS * DELTA_SIZE
    tensors = weights(attn_qkv=(3 * inner, s.hidden), attn_gate=(inner, s.hidden), ssm_out=(s.hidden, inner), ssm_norm=(DELTA_SIZE,))
    tensors |= weights(ssm_alpha=(DELTA_HEADS, s.hidden), ssm_beta=(DELTA_HEADS, s.hidden), ssm_conv1d=(3 * inner, TAPS))
    return tensors | {"ssm_a": (DELTA_HEADS,), "ssm_dt.bias": (DELTA_HEADS,)}


def feed_forward_tensors(s: Shape) -> Tensors:
    mlp = {"gate": (s.feed_forward, s.hidden), "up": (s.feed_forward, s.hidden), "down": (s.hidden, s.feed_forward)}
    if not s.experts:
        return {f"ffn_{name}.weight": dims for name, dims in mlp.items()}
    tensors = weights(ffn_gate_inp=(s.experts, s.hidden)) | {f"ffn_{name}_exps.weight": (s.experts, *dims) for name, dims in mlp.items()}
    if s.architecture == "gpt-oss":
        tensors |= biases_of(tensors)
    if s.architecture == "deepseek2":
        tensors |= {f"ffn_{name}_shexp.weight": dims for name, dims in mlp.items()} | {"exp_probs_b.bias": (s.experts,)}
    return tensors


def biases_of(tensors: Tensors) -> Tensors:
    return {name.replace(".weight", ".bias"): dims[:-1] for name, dims in tensors.items()}


def layer_tensors(s: Shape, index: int) -> Tensors:
    norms = ["attn_norm", "post_attention_norm" if s.architecture in ("qwen35", "gpt-oss") else "ffn_norm"]
    if s.architecture == "gemma3":
        norms += ["post_attention_norm", "post_ffw_norm"]
    attention = latent_attention_tensors if s.architecture == "deepseek2" else attention_tensors
    mixer = attention(s) if s.has_attention(index) else recurrent_tensors(s)
    return weights(**dict.fromkeys(norms, (s.hidden,))) | mixer | feed_forward_tensors(s)


def tensor_shapes(s: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield "token_embd.weight", (s.vocabulary, s.hidden)
    yield "token_embd_norm.weight" if s.architecture == "lfm2" else "output_norm.weight", (s.hidden,)
    if s.architecture in ("gpt-oss", "deepseek2"):
        yield "output.weight", (s.vocabulary, s.hidden)
    for index in range(s.layers):
        for name, dims in layer_tensors(s, index).items():
            yield f"blk.{index}.{name}", dims


def add_ssm_settings(writer: gguf.GGUFWriter, state_size: int, groups: int, heads: int, inner_size: int) -> None:
    writer.add_ssm_conv_kernel(TAPS)
    writer.add_ssm_state_size(state_size)
    writer.add_ssm_group_count(groups)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(inner_size)


def add_family_settings(writer: gguf.GGUFWriter, s: Shape) -> None:
    writer.add_rope_dimension_count({"qwen35": s.head_size // 4, "deepseek2": MLA_ROPE_SIZE}.get(s.architecture, s.head_size))
    if s.architecture in ("gemma3", "gpt-oss"):
        writer.add_sliding_window(512 if s.architecture == "gemma3" else 128)
    if s.architecture == "qwen35":
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_full_attention_interval(ATTENTION_INTERVAL)
        add_ssm_settings(writer, DELTA_SIZE, DELTA_HEADS, DELTA_HEADS, DELTA_HEADS * DELTA_SIZE)
    if s.architecture == "granitehybrid":
        writer.add_rope_scaling_finetuned(False)
        add_ssm_settings(writer, MAMBA_STATE_SIZE, 1, 2 * s.hidden // MAMBA_HEAD_SIZE, 2 * s.hidden)
    if s.architecture == "lfm2":
        writer.add_shortconv_l_cache(SHORT_CONV_TAPS)
    if s.architecture == "deepseek2":
        writer.add_q_lora_rank(Q_LORA_RANK)
        writer.add_kv_lora_rank(KV_LORA_RANK)
        writer.add_key_length_mla(MLA_HEAD_SIZE)
        writer.add_value_length_mla(MLA_HEAD_SIZE)
        writer.add_leading_dense_block_count(0)
        writer.add_expert_shared_count(1)
        writer.add_expert_weights_norm(True)
        writer.add_expert_weights_scale(1.8)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    if s.experts:
        writer.add_expert_count(s.experts)
        writer.add_expert_used_count(s.experts_per_token)
        writer.add_expert_feed_forward_length(s.feed_forward)
