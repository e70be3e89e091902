//! The `.scale` tensors that GGUF files of NVFP4 and FP8 models have beside their matrices.

use tokenmill_core::{DType, Result, error};

use crate::checkpoint::tensors::Tensors;

/// In Gemma 4 the `.scale` of these is a parameter of the router, which that family reads itself.
const GEMMA4_ROUTER_MODULES: [&str; 2] = [".ffn_gate_inp", ".ffn_down_exps"];

/// Moves each scale into the tensor that it multiplies.
pub(super) fn attach(architecture: &str, tensors: &mut Tensors) -> Result<()> {
    let is_matrix = |tensors: &Tensors, module: &str| {
        tensors.get(&format!("{module}.weight")).is_some_and(|weight| weight.shape.len() >= 2)
    };
    let modules = Vec::from_iter(tensors.keys().filter_map(|name| Some(name.strip_suffix(".weight")?.to_owned())));
    for module in modules {
        if !is_matrix(tensors, &module) {
            continue;
        }
        // This is a fixed scale for the activations. The devices choose their own as they run.
        tensors.remove(&format!("{module}.input_scale"));
        if architecture == "gemma4" && GEMMA4_ROUTER_MODULES.iter().any(|router| module.ends_with(router)) {
            continue;
        }
        let Some(scale) = tensors.remove(&format!("{module}.scale")) else { continue };
        let Some(weight) = tensors.get_mut(&format!("{module}.weight")) else { continue };
        let matrices = if weight.shape.len() == 3 { weight.shape[0].max(1) } else { 1 };
        let bytes = match &scale.data {
            Ok((DType::F32, bytes)) if [4, 4 * matrices].contains(&bytes.len()) => bytes,
            _ => {
                let problem = format!("must hold an F32 number for each of its {matrices} matrices");
                return Err(error!(Model, "tensor `{module}.scale` {problem}; download the model again"));
            }
        };
        weight.scales = Some(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect());
    }
    Ok(())
}
