//! Qwen3.5, dense or with experts: gated DeltaNet layers, and a few of gated attention.

use tokenmill_core::{Activation, GatedDeltaNet, MAX_TAPS, Result, Value, ensure};

use super::{Family, Kind, qwen::QWEN2};
use crate::{
    checkpoint::{Checkpoint, config::name},
    layers::{
        decoder::{Decoder, LINEAR},
        decoder_layer::{Loader, part, slice},
        experts::Experts,
        limits::head_size,
        rope::Turns,
    },
};

pub(super) const QWEN3_5: Family = Family {
    names: &["qwen3_5", "qwen3_5_text", "qwen35"],
    defaults: r#"{"partial_rotary_factor": 0.25, "head_dim": 256}"#,
    kind: Kind::Decoder(describe),
    ..QWEN2
};

pub(super) const QWEN3_5_MOE: Family = Family {
    names: &["qwen3_5_moe", "qwen3_5_moe_text", "qwen35moe"],
    kind: Kind::Decoder(|checkpoint| {
        Ok(Decoder { experts: Some(Experts::read(&checkpoint.config, true)?), ..describe(checkpoint)? })
    }),
    ..QWEN3_5
};

fn describe(checkpoint: &Checkpoint) -> Result<Decoder> {
    let config = &checkpoint.config;
    for key in ["hidden_act", "output_gate_type"] {
        config.allow_only(&name(key, ""), &["silu".into(), "swish".into()])?;
    }
    config.allow_only(&name("attn_output_gate", ""), &[true.into()])?;
    // This head is read only if it is to draft.
    checkpoint.skip(&name("mtp.", ""));
    let mut decoder = Decoder::read_any(checkpoint, Turns::Part)?;
    let period = config.count(&name("full_attention_interval", "full_attention_interval"), Some(4))?;
    let pattern = decoder.pattern(config, LINEAR, &name("", "attention.recurrent_layers"), period);
    decoder.layers.iter_mut().zip(pattern).for_each(|(layer, is_recurrent)| layer.is_recurrent = is_recurrent);
    Ok(Decoder { layer, offset_norms: true, head_norms: true, gated_heads: true, ..decoder })
}

fn layer(loader: &mut Loader, index: usize, x: Value) -> Result<Value> {
    let normed = loader.norm(&part(index, "input_layernorm", "attn_norm"), x, None)?;
    let x = loader.wanted(index, x);
    let x = match loader.decoder.layers[index].is_recurrent {
        true => delta_net(loader, index, normed, x)?,
        false => loader.attention(index, normed, Some(x))?,
    };
    let normed = loader.norm(&part(index, "post_attention_layernorm", "post_attention_norm"), x, None)?;
    if loader.decoder.experts.is_none() {
        return loader.feed_forward(index, normed, Some(x));
    }
    let x = shared_expert(loader, index, normed, x)?;
    loader.routed_experts(index, normed, x)
}

fn delta_net(loader: &mut Loader, index: usize, input: Value, residual: Value) -> Result<Value> {
    let (checkpoint, &Decoder { width, epsilon, .. }) = (loader.checkpoint, loader.decoder);
    let (config, part) =
        (&checkpoint.config, |folder: &str, gguf: &str| part(index, &format!("linear_attn.{folder}"), gguf));
    let key_heads = config.count(&name("linear_num_key_heads", "ssm.group_count"), None)?;
    let heads = config.count(&name("linear_num_value_heads", "ssm.time_step_rank"), None)?;
    let key_size = head_size(config, &name("linear_key_head_dim", "ssm.state_size"), None)?;
    let inner = config.optional_count(&name("", "ssm.inner_size"))?.map(|len| len.div_ceil(heads));
    let value_size = head_size(config, &name("linear_value_head_dim", ""), inner)?;
    let tap_count = config.count(&name("linear_conv_kernel_dim", "ssm.conv_kernel"), None)?;
    ensure!(heads.is_multiple_of(key_heads), Model, "{heads} value heads cannot share {key_heads} key heads evenly");
    ensure!(tap_count <= MAX_TAPS, Model, "the convolution has {tap_count} taps, over the limit of {MAX_TAPS}");

    let (keys, values) = (key_heads * key_size, heads * value_size);
    let ranges = [0..keys, keys..2 * keys, 2 * keys..2 * keys + values];
    let all = loader.affine(&part("in_proj_qkv", "attn_qkv"), ranges[2].end, width, false)?;
    let [query, key, value] = ranges.clone().map(|rows| slice(&all, rows));
    let gate = loader.affine(&part("in_proj_z", "attn_gate"), values, width, false)?;
    // These two are tiny, and their errors build up in the state, so they are not quantized.
    let [decay, strength] = [("in_proj_a", "ssm_alpha"), ("in_proj_b", "ssm_beta")]
        .map(|(folder, gguf)| checkpoint.affine(&part(folder, gguf), heads, width, false, None));
    let linear_weights = [query, key, value, gate, decay?, strength?];
    let [query, key, value, gate, decay, strength] = loader.builder.linear("delta inputs", input, linear_weights, None);

    let taps = checkpoint.matrix(&part("conv1d.weight", "ssm_conv1d.weight"), ranges[2].end, tap_count, None)?.to_f32();
    let [query, key, value] = [(query, 0), (key, 1), (value, 2)].map(|(input, number)| {
        let by_tap = (0..tap_count).flat_map(|tap| ranges[number].clone().map(move |column| column * tap_count + tap));
        loader.builder.convolve(input, by_tap.map(|at| taps[at]).collect())
    });
    // Keys get a length of 1, and queries one over the root of their size. An RMS norm leaves the root of the size.
    let size = key_size as f32;
    let [query, key] = [(query, size.recip()), (key, size.sqrt().recip())]
        .map(|(heads, scale)| loader.builder.norm(heads, vec![scale; key_size], 1e-6 / size, None));

    // GGUF converters work out the rates, and order the value heads so that the key heads repeat as a whole.
    let mut rates = checkpoint.vector(&part("A_log", "ssm_a"), heads)?;
    rates.iter_mut().filter(|_| !checkpoint.is_converted).for_each(|rate| *rate = -rate.exp());
    let key_of = |head: usize| if checkpoint.is_converted { head % key_heads } else { head / (heads / key_heads) };
    let (key_heads, biases) =
        ((0..heads).map(key_of).collect(), checkpoint.vector(&part("dt_bias", "ssm_dt.bias"), heads)?);
    let delta_net = GatedDeltaNet { key_size, value_size, key_heads, rates, biases };
    let mixed = loader.builder.delta_rule([query, key, value, decay, strength], delta_net);

    // This is the one norm that multiplies by its weight as it is.
    let scale = checkpoint.vector(&part("norm.weight", "ssm_norm.weight"), value_size)?;
    let mixed = loader.builder.norm(mixed, scale, epsilon, None);
    let mixed = loader.builder.gate(mixed, gate, Activation::Silu);
    let (mixed, output) =
        (loader.wanted(index, mixed), loader.affine(&part("out_proj", "ssm_out"), width, values, false)?);
    Ok(loader.builder.linear("delta output", mixed, [output], Some(residual))[0])
}

/// An expert that every token takes, with a weight of its own.
fn shared_expert(loader: &mut Loader, index: usize, input: Value, residual: Value) -> Result<Value> {
    let setting = name("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
    let (hidden, width) = (loader.checkpoint.config.count(&setting, None)?, loader.decoder.width);
    let [gate, up, down] =
        [("gate", hidden, width), ("up", hidden, width), ("down", width, hidden)].map(|(kind, rows, columns)| {
            let name = part(index, &format!("mlp.shared_expert.{kind}_proj"), &format!("ffn_{kind}_shexp"));
            loader.affine(&name, rows, columns, false)
        });
    let router = loader.checkpoint.affine(
        &part(index, "mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
        1,
        width,
        false,
        None,
    )?;
    let [weight] = loader.builder.linear("router", input, [router], None);
    let hidden = loader.builder.gated_linear(input, gate?, up?, Activation::Silu);
    let hidden = loader.builder.gate(hidden, weight, Activation::Sigmoid);
    Ok(loader.builder.linear("down", hidden, [down?], Some(residual))[0])
}
