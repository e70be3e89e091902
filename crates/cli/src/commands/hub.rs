//! `tokenmill pull`, `list` and `rm`: the models on this machine.

use indicatif::HumanBytes;
use serde_json::{Value, json};
use tokenmill::{Device, ModelInfo};
use tokenmill_core::error;
use tokenmill_hub::{LocalModel, Store, canonical_name, find_by_name, local_models, suggest_hub_name};
use tokenmill_server::flags::message_with_flags;

use crate::{
    failure::Outcome,
    options::{ModelArgs, SourceArgs},
    output::{self, note},
};

#[derive(clap::Args)]
#[command(mut_arg("model", |arg| arg.help("The same as NAME")))]
#[command(
    after_help = "Files go to the standard Hugging Face cache, which HF_HOME moves. Set HF_TOKEN for a gated model.\n\
    An interrupted download resumes. The model's path is printed when it is complete."
)]
pub struct PullArgs {
    /// owner/name, or owner/name:QUANT to pick a GGUF file, such as :Q8_0
    #[arg(conflicts_with = "model")]
    name: Option<String>,
    #[command(flatten)]
    model_args: ModelArgs,
}

pub fn pull(args: PullArgs) -> Outcome {
    let name = args.name.unwrap_or_else(|| args.model_args.path().to_string_lossy().into_owned());
    let options = args.model_args.options();
    let models = local_models(&options.models_dirs, &|_| {})?;
    let path = match (find_by_name(&models, &name), canonical_name(&name), suggest_hub_name(&name)) {
        (Ok(Some(model)), None, _) if model.store == Store::HuggingFace => tokenmill::pull(&model.name, &options)?,
        (Ok(Some(model)), ..) if model.store != Store::HuggingFace => {
            note!("{} is on this machine already ({}), so nothing is downloaded.", model.name, model.store);
            model.path.clone()
        }
        (_, None, Some(advice)) => return Err(error!(InvalidInput, "`{name}` is not a hub name; {advice}").into()),
        _ => tokenmill::pull(&name, &options)?,
    };
    output::print_line(path.display())
}

#[derive(clap::Args)]
#[command(
    after_help = "It looks in --models-dir, the Hugging Face cache, and the stores of Ollama, LM Studio and llama.cpp."
)]
pub struct ListArgs {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Print only the names, and quickly: those of models that cannot run too
    #[arg(long, conflicts_with = "json")]
    names: bool,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn list(args: &ListArgs) -> Outcome {
    let mut options = args.source.options();
    options.device = Device::Cpu;
    let models = local_models(&options.models_dirs, &|cause| output::warn(&[message_with_flags(cause)]))?;
    if args.names {
        return models.iter().try_for_each(|model| output::print_line(&model.name));
    }
    if models.is_empty() && !args.json {
        note!("No models are downloaded yet. `tokenmill pull` gets the default one.");
    }
    let mut runnable = Vec::new();
    for model in models {
        match ModelInfo::read_metadata(&model.path, &options) {
            Ok(info) => runnable.push((model, info.family)),
            Err(cause) => explain_unrunnable(&model, &cause),
        }
    }
    if args.json {
        let entry = |(model, family): (LocalModel, &str)| {
            let path = model.path.to_string_lossy();
            let store = model.store.to_string();
            json!({"name": model.name, "family": family, "bytes": model.bytes, "path": path, "store": store})
        };
        return output::print_line(runnable.into_iter().map(entry).collect::<Value>());
    }
    let row = |(model, family): (LocalModel, &str)| {
        [model.name, family.to_owned(), HumanBytes(model.bytes).to_string(), model.store.to_string()]
    };
    output::print_table(&Vec::from_iter(runnable.into_iter().map(row)))
}

/// It gives only the problem. `inspect` gives the remedy too, which may be long.
fn explain_unrunnable(model: &LocalModel, cause: &tokenmill::Error) {
    let message = message_with_flags(cause);
    let message = message.strip_prefix(&format!("{}: ", model.path.display())).unwrap_or(&message);
    let problem = message.split("; ").next().unwrap_or_default();
    let removal = if model.store == Store::HuggingFace { "; `tokenmill rm` deletes it" } else { "" };
    note!("{} ({}, {}) cannot run: {problem}{removal}", model.name, HumanBytes(model.bytes), model.store);
}

#[derive(clap::Args)]
#[command(after_help = "Only the Hugging Face cache is changed. Other programs that use it lose the model too.")]
pub struct RemoveArgs {
    /// The models to delete, as `tokenmill list` names them; an owner/name that is not listed is all of a repository
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn remove(args: &RemoveArgs) -> Outcome {
    for given in &args.models {
        let (name, bytes) = tokenmill_hub::remove_by_name(given, &args.source.models_dir)?;
        note!("Deleted {name}, which frees {}", HumanBytes(bytes));
    }
    Ok(())
}
