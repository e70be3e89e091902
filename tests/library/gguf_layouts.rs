//! Tensors that newer converters join or add. `tools/check_converter.py` checks the same with the converter itself.

use tokenmill_models::{GgufExport, Quant, Source};

use crate::{
    gguf::{File, Tensor},
    *,
};

fn logits(file: &File) -> Vec<f32> {
    file.load().unwrap().logits("What turns the mill?").unwrap()
}

/// The logits after `tokenmill quantize`.
fn logits_once_saved(file: &File) -> Vec<f32> {
    let folder = TempDir::new().unwrap();
    let [source, saved] = ["source.gguf", "saved.gguf"].map(|name| folder.path().join(name));
    fs::write(&source, file.bytes()).unwrap();
    let export = GgufExport::new(&Source::open(&source).unwrap(), Quant::Q8).unwrap();
    export.write(&mut fs::File::create(&saved).unwrap(), 1).unwrap();
    Model::load(saved).unwrap().logits("What turns the mill?").unwrap()
}

/// In each layer that has all the parts, stacks them into one tensor.
fn join(file: &mut File, parts: &[&str], joined: &str) {
    let before = file.tensors.len();
    for (layer, kind) in (0..8).flat_map(|layer| [(layer, "weight"), (layer, "bias")]) {
        let names = Vec::from_iter(parts.iter().map(|part| format!("blk.{layer}.{part}.{kind}")));
        if names.iter().all(|name| file.tensors.iter().any(|tensor| tensor.name == *name)) {
            let mut whole = Tensor { name: format!("blk.{layer}.{joined}.{kind}"), ..file.tensor(&names[0]).clone() };
            for name in &names[1..] {
                whole.data.extend(&file.tensor(name).data);
                *whole.shape.last_mut().unwrap() += file.tensor(name).shape.last().unwrap();
            }
            file.tensors.retain(|tensor| !names.contains(&tensor.name));
            file.tensors.push(whole);
        }
    }
    assert!(file.tensors.len() < before);
}

#[test]
fn joined_projections_give_the_same_logits() {
    for name in ["llama", "qwen3", "qwen3_5_moe", "smollm3"] {
        let mut file = File::read(&tiny(name).join("model.gguf"));
        let expected = logits(&file);
        if name == "qwen3_5_moe" {
            join(&mut file, &["attn_qkv", "attn_gate"], "attn_qkv_gate");
            join(&mut file, &["ssm_beta", "ssm_alpha"], "ssm_beta_alpha");
            assert_eq!(logits(&file), expected);
        }
        join(&mut file, &["attn_q", "attn_k", "attn_v"], "attn_qkv");
        assert_eq!(logits(&file), expected, "{name}");
    }
}

#[test]
fn a_scale_tensor_multiplies_its_matrix_or_each_expert() {
    for (name, module, factors) in [
        ("llama", "blk.0.ffn_up", &[4.0][..]),
        ("llama", "blk.1.attn_k", &[2.0]),
        ("llama", "output", &[2.0]),
        ("qwen3_5_moe", "blk.0.ffn_down_exps", &[2.0, 4.0, 1.0, 8.0, 2.0, 1.0, 4.0, 8.0]),
    ] {
        let mut scaled = File::read(&tiny(name).join("model.gguf"));
        let mut multiplied = scaled.clone();
        let data = Vec::from_iter(factors.iter().flat_map(|factor: &f32| factor.to_le_bytes()));
        scaled
            .tensors
            .insert(0, Tensor { name: format!("{module}.scale"), shape: vec![factors.len() as u64], kind: 0, data });

        let halves = multiplied.tensor(&format!("{module}.weight")).data.as_chunks_mut().0;
        for (matrix, factor) in halves.chunks_mut(halves.len() / factors.len()).zip(factors) {
            for half in matrix {
                *half = half::f16::from_f32(half::f16::from_le_bytes(*half).to_f32() * factor).to_le_bytes();
            }
        }
        assert_eq!(logits(&scaled), logits(&multiplied), "{module}");
        assert_eq!(logits_once_saved(&scaled), logits_once_saved(&multiplied), "{module}");
    }
}
