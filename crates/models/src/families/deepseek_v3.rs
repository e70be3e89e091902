//! DeepSeek-V3, and GLM-4.7-Flash, which differs only in its defaults: latent attention (MLA), and after the first few
//! layers, experts with sigmoid routing. GGUF calls both `deepseek2`. Kimi K2 has the same layers.

use tokenmill_core::{Result, ensure};

use super::{Definition, Family};
use crate::{
    checkpoint::{
        Checkpoint,
        config::{Format, name},
    },
    layers::{
        decoder_config::{DecoderConfig, Mixer, require_silu},
        experts::{router_name, score_bias_name},
        latent_attention::MlaConfig,
        loader::in_layer,
        moe_config::MoeConfig,
        rope::{self, Rotary},
    },
};

pub(super) const DEEPSEEK_V3: Family = Family {
    names: &["deepseek_v3", "deepseek2", "kimi_k2"],
    defaults: r#"{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
        "routed_scaling_factor": 2.5, "norm_topk_prob": true}"#,
    renames: &[],
    definition: Definition::Decoder(read_config),
    stop_tokens: &["<｜end▁of▁sentence｜>", "<|endoftext|>", "<|user|>", "<|observation|>", "<|im_end|>", "[EOS]"],
};

pub(super) const GLM4_MOE_LITE: Family = Family {
    names: &["glm4_moe_lite"],
    defaults: r#"{"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
        "v_head_dim": 256, "n_shared_experts": 1, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8,
        "norm_topk_prob": true, "rms_norm_eps": 1e-5}"#,
    ..DEEPSEEK_V3
};

// The shape by which DeepSeek-V3 and R1 are known, and their groups of experts.
const V3_LAYERS_AND_EXPERTS: (usize, usize) = (61, 256);
const V3_N_GROUP: usize = 8;
const V3_TOPK_GROUP: usize = 4;

fn read_config(checkpoint: &Checkpoint) -> Result<DecoderConfig> {
    let config = &checkpoint.config;
    require_silu(config, "hidden_act")?;
    let mla = MlaConfig::read(config)?;
    let decoder = DecoderConfig::read_without_rope(checkpoint)?;
    let rope = rope::global(checkpoint, mla.qk_rope_head_dim, decoder.context, Rotary::Full)?;
    let mut decoder = decoder.with_rope(&rope);
    decoder.attention_scale = Some((rope.score_scale / (mla.qk_head_dim() as f64).sqrt()) as f32);
    for layer in &mut decoder.layers {
        layer.mixer = Mixer::LatentAttention(mla);
        layer.num_key_value_heads = 1;
        layer.head_dim = mla.cached_dim();
    }

    // A folder has its multi-token prediction (MTP) head as further layers.
    let layers = decoder.layers.len();
    for index in (layers..).take_while(|&index| checkpoint.has(&in_layer(index, "enorm.weight", "nextn.enorm.weight")))
    {
        checkpoint.skip(&in_layer(index, "", ""));
    }

    // The families name their dense layers in different ways, so those are known by their tensors.
    let is_moe = |index: usize| checkpoint.has(&router_name(index).join("weight", "weight"));
    let Some(first_moe_layer) = (0..layers).find(|&index| is_moe(index)) else { return Ok(decoder) };
    ensure!(
        config.format == Format::HuggingFace || checkpoint.has(&score_bias_name(first_moe_layer)),
        Model,
        "it has the softmax routing of DeepSeek-V2, which is not supported; use a model of DeepSeek-V3's kind"
    );
    Ok(decoder.with_moe(read_moe_config(checkpoint, layers)?, is_moe))
}

fn read_moe_config(checkpoint: &Checkpoint, layers: usize) -> Result<MoeConfig> {
    let config = &checkpoint.config;
    let mut moe = MoeConfig::read_sigmoid(config, config.flag(&name("norm_topk_prob", "expert_weights_norm"), false)?)?;
    // Older GGUF files lack the groups.
    let has_lost_groups = config.get(&name("n_group", "expert_group_count")).is_none()
        && (layers, moe.num_experts) == V3_LAYERS_AND_EXPERTS
        && moe.top_k <= moe.num_experts / V3_N_GROUP * V3_TOPK_GROUP;
    if let Some(routing) = moe.sigmoid_routing.as_mut().filter(|_| has_lost_groups) {
        routing.n_group = V3_N_GROUP;
        routing.topk_group = V3_TOPK_GROUP;
    }
    let shared_experts = config.optional_count(&name("n_shared_experts", "expert_shared_count"))?;
    Ok(moe.with_shared_expert("mlp.shared_experts", shared_experts.map(|count| count * moe.intermediate_size)))
}
