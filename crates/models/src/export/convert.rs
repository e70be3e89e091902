//! The changes that llama.cpp expects in the tensors of a Hugging Face model. The families undo or follow each of them
//! when they load a GGUF file.

use tokenmill_core::{DType, Result, ensure};

use super::tensor::OutputTensor;
use crate::{
    checkpoint::LoadedTensor,
    layers::{
        decoder_config::{DecoderConfig, Mixer},
        delta_net::DeltaNetConfig,
    },
};

pub(super) fn tensors(decoder: &DecoderConfig, loaded: Vec<LoadedTensor>) -> Result<Vec<OutputTensor>> {
    let delta_net = decoder.layers.iter().find_map(|layer| match layer.mixer {
        Mixer::GatedDeltaNet(config) => Some(config),
        _ => None,
    });
    let mut tensors = Vec::new();
    for mut tensor in stack_experts(loaded)? {
        let module = tensor.name.split('.').nth(2).filter(|_| tensor.name.starts_with("blk.")).unwrap_or_default();
        let module = module.to_owned();
        if module == "ffn_gate_up_exps" {
            tensors.extend(split_gate_up(&tensor));
            continue;
        }
        if decoder.gguf_permutes_qk && matches!(&*module, "attn_q" | "attn_k") {
            interleave_heads(&mut tensor, decoder.layers[0].head_dim);
        }
        let is_norm = tensor.name.ends_with("norm.weight") && module != "ssm_norm";
        if decoder.zero_centered_norms && is_norm {
            tensor.change = Some(|weight| weight + 1.0);
        }
        if let Some(config) = &delta_net {
            convert_delta_net(&mut tensor, &module, config);
        }
        tensors.push(tensor);
    }
    Ok(tensors)
}

/// Joins the matrices of single experts, which were loaded one after another. What is not quantized becomes F32.
fn stack_experts(loaded: Vec<LoadedTensor>) -> Result<Vec<OutputTensor>> {
    let mut tensors: Vec<OutputTensor> = Vec::new();
    for LoadedTensor { gguf_name, shape, weight, dtype, stored_name } in loaded {
        match tensors.last_mut().filter(|last| last.name == gguf_name) {
            Some(stack) => {
                let is_alike = weight.dtype() == stack.parts[0].dtype();
                ensure!(
                    is_alike,
                    Model,
                    "tensor `{stored_name}` has another type than the other experts; save them alike"
                );
                stack.parts.push(weight);
                stack.shape = [&[stack.parts.len()], &*shape].concat();
            }
            None => {
                let dtype = if dtype.is_float() { DType::F32 } else { dtype };
                tensors.push(OutputTensor::new(&gguf_name, shape, dtype, weight));
            }
        }
    }
    Ok(tensors)
}

/// llama.cpp takes fused experts only in some architectures, and separate ones in all.
fn split_gate_up(fused: &OutputTensor) -> [OutputTensor; 2] {
    let rows = fused.shape[1] / 2;
    [(0, "gate"), (1, "up")].map(|(half, kind)| {
        let name = fused.name.replace("gate_up", kind);
        let shape = vec![fused.shape[0], rows, fused.columns()];
        let row_order = Some((0..fused.rows()).filter(|row| row / rows % 2 == half).collect());
        OutputTensor { row_order, ..OutputTensor::new(&name, shape, fused.dtype, fused.parts[0].clone()) }
    })
}

/// Puts each element of a head beside the one that RoPE rotates it with.
fn interleave_heads(tensor: &mut OutputTensor, head_dim: usize) {
    reorder_outputs(tensor, |index| index - index % head_dim + index % head_dim / 2 + index % 2 * head_dim / 2);
}

/// Reorders the rows of a matrix, or the values of a vector.
fn reorder_outputs(tensor: &mut OutputTensor, source_of: impl Fn(usize) -> usize) {
    if tensor.shape.len() == 1 {
        tensor.column_order = Some((0..tensor.columns()).map(source_of).collect());
    } else {
        tensor.row_order = Some((0..tensor.rows()).map(source_of).collect());
    }
}

/// Orders the value heads so that their key heads are tiled (0 1 0 1), and turns `A_log` into the decay rate.
fn convert_delta_net(tensor: &mut OutputTensor, module: &str, config: &DeltaNetConfig) {
    let &DeltaNetConfig { num_k_heads, num_v_heads, head_k_dim, head_v_dim, .. } = config;
    let source_head = |head: usize| head % num_k_heads * (num_v_heads / num_k_heads) + head / num_k_heads;
    let source_channel = |channel: usize| source_head(channel / head_v_dim) * head_v_dim + channel % head_v_dim;
    let first_value = 2 * num_k_heads * head_k_dim;
    match module {
        "attn_qkv" | "ssm_conv1d" => reorder_outputs(tensor, |channel| match channel.checked_sub(first_value) {
            Some(value_channel) => first_value + source_channel(value_channel),
            None => channel,
        }),
        "attn_gate" => reorder_outputs(tensor, source_channel),
        "ssm_a" | "ssm_dt" | "ssm_alpha" | "ssm_beta" => reorder_outputs(tensor, source_head),
        "ssm_out" => tensor.column_order = Some((0..tensor.columns()).map(source_channel).collect()),
        _ => {}
    }
    if module == "ssm_a" {
        tensor.change = Some(|a_log| -libm::expf(a_log));
    }
}
