//! The names that MLX gives to some tensors, whether or not it quantized them.

use crate::checkpoint::tensors::Tensors;

/// MLX stacks experts in modules of its own. These are parts of its names, and those of Transformers for the same
/// stacks.
const STACKED_EXPERTS: [(&str, &str); 7] = [
    (".switch_mlp.fc1.", ".experts.up_proj."),
    (".switch_mlp.fc2.", ".experts.down_proj."),
    (".switch_mlp.", ".experts."),
    (".experts.switch_glu.", ".experts."),
    (".experts.gate_proj.", ".experts.gate_proj."),
    (".experts.up_proj.", ".experts.up_proj."),
    (".experts.down_proj.", ".experts.down_proj."),
];

/// Renames those tensors, unless one of the new name exists too. A stack's weight has the name of its module.
pub(super) fn with_usual_names(mut tensors: Tensors) -> Tensors {
    let renamed = |name: &String| {
        let (theirs, ours) = STACKED_EXPERTS.into_iter().find(|(theirs, _)| name.contains(theirs))?;
        let usual = match name.replace(theirs, ours).rsplit_once('.')? {
            (module, "weight") => module.to_owned(),
            (module, "bias") => format!("{module}_bias"),
            _ => return None,
        };
        Some((name.clone(), usual))
    };
    for (old, new) in Vec::from_iter(tensors.keys().filter_map(renamed)) {
        if !tensors.contains_key(&new)
            && let Some(tensor) = tensors.remove(&old)
        {
            tensors.insert(new, tensor);
        }
    }
    tensors
}
