//! Advice for what a training run leaves behind in place of a model that we can load.

use std::path::Path;

use tokenmill_core::{Result, ensure, error};

use crate::files::read::read_optional_json;

/// The files that show that a model's weights are PyTorch pickles.
pub const PYTORCH_FILES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The most checkpoints that a message lists.
const MAX_LISTED: usize = 10;

/// A line of Python that saves a model as safetensors. `class` is the first of its config's `architectures`.
pub fn conversion_command(class: Option<&str>, model: &str, folder: &str) -> String {
    let is_identifier =
        |class: &&str| !class.is_empty() && class.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let class = class.filter(is_identifier).unwrap_or("AutoModelForCausalLM");
    let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    // A model from the hub needs its tokenizer too. One that is saved in place keeps what it has.
    let classes = if model == folder { class.to_owned() } else { format!("{class}, t.AutoTokenizer") };
    let script = format!(
        "import sys, transformers as t; [c.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2]) for c in [t.{classes}]]"
    );
    format!("python -c \"{script}\" {} {}", quoted(model), quoted(folder))
}

/// Refuses a folder whose weights are a PyTorch pickle.
pub(super) fn refuse_pytorch_folder(folder: &Path) -> Result<()> {
    let Some(file) = PYTORCH_FILES.into_iter().find(|file| folder.join(file).exists()) else { return Ok(()) };
    let config = read_optional_json(&folder.join("config.json")).unwrap_or_default();
    let folder = folder.display().to_string();
    Err(error!(
        Model,
        "{folder} has {file} and no safetensors. PyTorch's files can hold code, so they are not read; save the weights \
         as safetensors with: {}",
        conversion_command(config["architectures"][0].as_str(), &folder, &folder)
    ))
}

/// The same for one of those files, in `folder`.
pub(crate) fn refuse_pytorch_file(path: &Path, folder: &Path) -> Result<()> {
    let is_pytorch = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"pytorch_model"));
    if !is_pytorch {
        return Ok(());
    }
    let has_safetensors = super::files_with_extension(folder, "safetensors").is_ok_and(|files| !files.is_empty());
    ensure!(
        !has_safetensors,
        Model,
        "{} is a PyTorch checkpoint; give its folder, which has safetensors",
        path.display()
    );
    refuse_pytorch_folder(folder)
}

/// Refuses the output folder of a Trainer that holds checkpoints and no final model, and names them.
pub(crate) fn refuse_run_folder(folder: &Path) -> Result<()> {
    let step_of = |name: &str| name.strip_prefix("checkpoint-")?.parse::<u64>().ok();
    let entries = folder.read_dir().into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut checkpoints = Vec::from_iter(names.filter_map(|name| Some((step_of(&name)?, name))));
    checkpoints.sort();
    let Some((_, latest)) = checkpoints.last() else { return Ok(()) };
    let omitted = checkpoints.len().saturating_sub(MAX_LISTED);
    let names = Vec::from_iter(checkpoints[omitted..].iter().map(|(_, name)| name.as_str())).join(", ");
    let earlier = if omitted > 0 { format!(" and {omitted} earlier ones") } else { String::new() };
    Err(error!(
        Model,
        "{} holds no model, but the checkpoints of a training run: {names}{earlier}; give one, such as {}",
        folder.display(),
        folder.join(latest).display()
    ))
}
