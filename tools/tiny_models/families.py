"""The config.json of each tiny model, spelled as its family's published checkpoints spell it."""

from .common import VOCAB, Json
from .tokenizer_styles import GEMMA3, GEMMA4, LLAMA, MISTRAL, PHI, QWEN35, SPLIT, TokenizerStyle, qwen

BASE: Json = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
QWEN3: Json = BASE | {"head_dim": 32, "rope_theta": 1e6}
EXPERTS: Json = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID: Json = BASE | {
    "head_dim": 64,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
GEMMA: Json = BASE | {"head_dim": 32, "num_hidden_layers": 6, "sliding_window": 16, "tie_word_embeddings": True}
GEMMA4_TEXT: Json = GEMMA | {
    "model_type": "gemma4_text",
    "global_head_dim": 64,
    "final_logit_softcapping": 30.0,
    "num_kv_shared_layers": 0,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
ENCODER: Json = {
    "num_mel_bins": 128,
    "d_model": 64,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 96,
    "downsample_hidden_size": 16,
    "output_dim": 64,
    "n_window": 50,
    "n_window_infer": 800,
}

# family -> (transformers class, tokenizer style, config.json)
FAMILIES: dict[str, tuple[str, TokenizerStyle, Json]] = {
    "llama": (
        "LlamaForCausalLM",
        LLAMA,
        BASE
        | {
            "model_type": "llama",
            "rope_theta": 5e5,
            "rms_norm_eps": 1e-5,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "mistral": ("MistralForCausalLM", MISTRAL, BASE | {"model_type": "mistral", "head_dim": 32, "rope_theta": 1e4, "sliding_window": 16}),
    # 256 wide, so that K-quants apply; padded vocabulary; a window that must be ignored.
    "qwen2": (
        "Qwen2ForCausalLM",
        qwen(),
        BASE
        | {
            "model_type": "qwen2",
            "vocab_size": VOCAB + 32,
            "hidden_size": 256,
            "intermediate_size": 256,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
            "sliding_window": 16,
            "use_sliding_window": False,
        },
    ),
    "qwen3": ("Qwen3ForCausalLM", qwen(), QWEN3 | {"model_type": "qwen3", "tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen(), QWEN3 | EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True}),
    "qwen3_5": ("Qwen3_5ForCausalLM", QWEN35, HYBRID | {"model_type": "qwen3_5_text"}),
    "qwen3_5_moe": (
        "Qwen3_5MoeForCausalLM",
        QWEN35,
        HYBRID
        | EXPERTS
        | {
            "model_type": "qwen3_5_moe_text",
            "shared_expert_intermediate_size": 32,
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "full_attention_interval": 2,
        },
    ),
    "gemma3": (
        "Gemma3ForCausalLM",
        GEMMA3,
        GEMMA
        | {
            "model_type": "gemma3_text",
            "query_pre_attn_scalar": 32,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        GEMMA4,
        {
            "model_type": "gemma4",
            "text_config": GEMMA4_TEXT
            | {
                "hidden_size_per_layer_input": 32,
                "vocab_size_per_layer_input": VOCAB,
                "num_kv_shared_layers": 3,
                "use_double_wide_mlp": True,
            },
        },
    ),
    "gemma4_moe": (
        "Gemma4ForCausalLM",
        GEMMA4,
        GEMMA4_TEXT
        | {
            "num_hidden_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"],
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
    ),
    # The reply crosses the original context, where LongRoPE changes its factors.
    "phi3": (
        "Phi3ForCausalLM",
        PHI,
        BASE
        | {
            "model_type": "phi3",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "sliding_window": 24,
            "pad_token_id": None,
            "original_max_position_embeddings": 48,
            "rope_scaling": {"type": "longrope", "short_factor": [1, 1.1, 1.2, 1.4, 1.7, 2], "long_factor": [1.3, 2, 3, 5, 7, 8]},
        },
    ),
    "smollm3": (
        "SmolLM3ForCausalLM",
        qwen(SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
        BASE
        | {
            "model_type": "smollm3",
            "num_hidden_layers": 4,
            "no_rope_layers": [1, 1, 1, 0],
            "rope_theta": 5e4,
            "pad_token_id": None,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3_asr": (
        "Qwen3ASRForConditionalGeneration",
        qwen(),
        {
            "model_type": "qwen3_asr",
            "audio_config": ENCODER | {"model_type": "qwen3_asr_encoder"},
            "text_config": QWEN3 | {"model_type": "qwen3", "tie_word_embeddings": True},
        },
    ),
}
DRAFTER: Json = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 64,
    "text_config": GEMMA4_TEXT
    | {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "final_logit_softcapping": None,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
