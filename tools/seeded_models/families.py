"""The config.json of each seeded model, spelled as its family's published checkpoints spell it."""

from typing import Any

Json = dict[str, Any]

BASE: Json = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "pad_token_id": None,
}
LLAMA: Json = BASE | {"hidden_act": "silu", "rms_norm_eps": 1e-5}
YARN: Json = {"factor": 16.0, "original_max_position_embeddings": 32, "beta_fast": 4.0, "beta_slow": 1.0}
GPT_OSS: Json = LLAMA | {
    "model_type": "gpt_oss",
    "head_dim": 16,
    "attention_bias": True,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "swiglu_limit": 7.0,
    "rope_theta": 1500,
    "rope_scaling": YARN | {"rope_type": "yarn", "truncate": False},
}
NEMOTRON: Json = BASE | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "layer_norm_epsilon": 1e-3,
    "mlp_hidden_act": "relu2",
    "mamba_num_heads": 8,
    "mamba_head_dim": 40,
    "ssm_state_size": 16,
    "n_groups": 2,
    "conv_kernel": 4,
    "chunk_size": 32,
    "use_conv_bias": True,
    "time_step_limit": [0.0, float("inf")],
}
SIGMOID_EXPERTS: Json = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
NEMOTRON_MOE: Json = NEMOTRON | SIGMOID_EXPERTS | {"moe_shared_expert_intermediate_size": 64}
GRANITE: Json = LLAMA | {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "logits_scaling": 2,
    "rms_norm_eps": 1e-2,
    "rope_theta": 1e4,
    "tie_word_embeddings": True,
}
GRANITE_HYBRID: Json = GRANITE | {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_n_groups": 1,
    "mamba_d_state": 16,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_chunk_size": 32,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
}
MLA: Json = (
    LLAMA
    | SIGMOID_EXPERTS
    | {
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 24,
        "topk_method": "noaux_tc",
        "rope_theta": 1e4,
    }
)
DEEPSEEK: Json = MLA | {"model_type": "deepseek_v3", "scoring_func": "sigmoid", "rms_norm_eps": 1e-6}
LFM2: Json = BASE | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "conv_L_cache": 3,
    "conv_bias": False,
    "norm_eps": 1e-3,
    "rope_theta": 1e4,
    "tie_word_embeddings": True,
}
DELTA_NET: Json = LLAMA | {
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "full_attention_interval": 2,
}

# name -> (Transformers' class, config.json)
FAMILIES: dict[str, tuple[str, Json]] = {
    "gpt_oss": ("GptOssForCausalLM", GPT_OSS),
    "gpt_oss_mxfp4": ("GptOssForCausalLM", GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}),
    "ministral3": (
        "Mistral3ForConditionalGeneration",
        {
            "model_type": "mistral3",
            "text_config": LLAMA
            | {
                "model_type": "ministral3",
                "head_dim": 32,
                "sliding_window": None,
                "tie_word_embeddings": True,
                "rope_parameters": YARN
                | {"rope_type": "yarn", "type": "yarn", "rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
            },
            "vision_config": {
                "model_type": "pixtral",
                "hidden_size": 16,
                "intermediate_size": 16,
                "head_dim": 16,
                "num_attention_heads": 1,
                "num_hidden_layers": 1,
                "patch_size": 2,
                "image_size": 8,
            },
            "image_token_index": 511,
        },
    ),
    "mixtral": ("MixtralForCausalLM", LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "rope_theta": 1e4}),
    "nemotron_h": ("NemotronHForCausalLM", NEMOTRON | {"hybrid_override_pattern": "M*M-"}),
    "nemotron_h_moe": ("NemotronHForCausalLM", NEMOTRON_MOE | {"hybrid_override_pattern": "ME*E"}),
    "nemotron_h_latent_moe": (
        "NemotronHForCausalLM",
        {key: value for key, value in NEMOTRON_MOE.items() if key != "num_hidden_layers"}
        | {"layers_block_type": ["mamba", "moe", "attention"], "moe_latent_size": 32},
    ),
    "granite": ("GraniteForCausalLM", GRANITE | {"model_type": "granite"}),
    "granitemoe": ("GraniteMoeForCausalLM", GRANITE | {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 2}),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", GRANITE_HYBRID),
    "granitemoehybrid_moe": (
        "GraniteMoeHybridForCausalLM",
        GRANITE_HYBRID | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32, "shared_intermediate_size": 64},
    ),
    "granitemoehybrid_attention": (
        "GraniteMoeHybridForCausalLM",
        GRANITE_HYBRID | {"num_hidden_layers": 2, "layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", MLA | {"model_type": "glm4_moe_lite", "routed_scaling_factor": 1.8, "partial_rotary_factor": 1.0}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        DEEPSEEK | {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    # Moonlight's shape: no low-rank query, and two shared experts.
    "deepseek_v3_full_query": ("DeepseekV3ForCausalLM", DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 2, "num_hidden_layers": 2}),
    "lfm2": (
        "Lfm2ForCausalLM",
        {key: value for key, value in LFM2.items() if key != "intermediate_size"}
        | {"model_type": "lfm2", "block_ff_dim": 130, "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 32},
    ),
    "lfm2_moe": (
        "Lfm2MoeForCausalLM",
        LFM2
        | {
            "model_type": "lfm2_moe",
            "num_dense_layers": 1,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "use_expert_bias": True,
            "norm_topk_prob": True,
            "routed_scaling_factor": 1.0,
        },
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        DELTA_NET
        | {
            "model_type": "qwen3_next",
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 32,
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e4,
        },
    ),
    "qwen4": (
        "Qwen4ForCausalLM",
        DELTA_NET
        | {
            "model_type": "qwen4_text",
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "output_gate_type": "sigmoid",
            "hc_count": 4,
            "hc_lowrank": 32,
            "indexer_n_heads": 12,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 16,
            "indexer_budget": 32,
            "indexer_compress_ratio": 4,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
        },
    ),
    "gemma2": (
        "Gemma2ForCausalLM",
        BASE
        | {
            "model_type": "gemma2",
            "hidden_activation": "gelu_pytorch_tanh",
            "rms_norm_eps": 1e-6,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 16,
            "attn_logit_softcapping": 3.0,
            "final_logit_softcapping": 10.0,
            "tie_word_embeddings": True,
        },
    ),
}
