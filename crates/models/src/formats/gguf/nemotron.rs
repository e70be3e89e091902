//! Repairs the metadata of a dense Nemotron-H that was converted with Transformers 5.
//!
//! Transformers gives every Nemotron-H config the default settings of experts, so llama.cpp's converter takes it for an
//! MoE. The file then has a count of experts and no size for its MLPs, but its tensors are right.

use serde_json::Value;

use crate::checkpoint::tensors::Tensors;

pub(super) fn repair(architecture: &str, tensors: &Tensors, values: &mut Value) {
    let has_experts = || tensors.keys().any(|name| name.ends_with(".ffn_gate_inp.weight"));
    if architecture != "nemotron_h_moe" || has_experts() {
        return;
    }
    values["nemotron_h_moe.expert_count"] = Value::Null;
    let sizes = values["nemotron_h_moe.feed_forward_length"].as_array_mut();
    for (layer, size) in sizes.into_iter().flatten().enumerate() {
        if let Some(&rows) = tensors.get(&format!("blk.{layer}.ffn_up.weight")).and_then(|up| up.shape.first()) {
            *size = rows.into();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::checkpoint::tensors::Tensor;

    fn repaired(tensor_name: &str, mut values: Value) -> Value {
        let tensor = Tensor { shape: vec![96, 64], data: Err(String::new()), transcode: None, scales: None };
        repair("nemotron_h_moe", &Tensors::from([(tensor_name.to_owned(), tensor)]), &mut values);
        values
    }

    #[test]
    fn only_a_file_without_experts_is_made_dense() {
        let written = json!({"nemotron_h_moe.expert_count": 8, "nemotron_h_moe.feed_forward_length": [0, 0]});
        let dense = json!({"nemotron_h_moe.expert_count": null, "nemotron_h_moe.feed_forward_length": [0, 96]});
        assert_eq!(repaired("blk.1.ffn_up.weight", written.clone()), dense);
        assert_eq!(repaired("blk.1.ffn_gate_inp.weight", written.clone()), written);
    }
}
