//! The names that MLX gives to some tensors, whether or not it quantized them.

use crate::checkpoint::tensors::Tensors;

/// MLX stacks experts in a module of its own. These are its names, and those of Transformers for the same stacks.
const STACKED_EXPERTS: [(&str, &str); 2] = [(".switch_mlp.", ".experts."), (".experts.switch_glu.", ".experts.")];

/// Renames those tensors, unless one of the new name exists too.
pub(super) fn with_usual_names(mut tensors: Tensors) -> Tensors {
    let renamed = |name: &String| {
        let (theirs, ours) = STACKED_EXPERTS.into_iter().find(|(theirs, _)| name.contains(theirs))?;
        Some((name.clone(), name.strip_suffix(".weight")?.replace(theirs, ours)))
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
