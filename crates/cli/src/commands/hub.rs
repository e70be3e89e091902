//! `tokenmill pull` and `tokenmill list`: the Hugging Face cache.

use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::{
    failure::Outcome,
    options::ModelArgs,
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
    let path = tokenmill::pull(&name, &args.model_args.options())?;
    output::print_line(path.display())
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Accepted as everywhere else; listing never uses the network
    #[arg(long)]
    offline: bool,
}

pub fn list(args: &ListArgs) -> Outcome {
    let models = tokenmill::cached_models()?.into_iter();
    if args.json {
        let entry = |model: tokenmill::CachedModel| {
            let path = model.path.to_string_lossy();
            json!({"name": model.name, "family": model.family, "bytes": model.bytes, "path": path})
        };
        return output::print_line(models.map(entry).collect::<Value>());
    }
    if models.len() == 0 {
        note!("No models are downloaded yet. `tokenmill pull` gets the default one.");
    }
    let rows: Vec<_> =
        models.map(|model| [model.name, model.family.to_owned(), HumanBytes(model.bytes).to_string()]).collect();
    output::print_table(&rows)
}
