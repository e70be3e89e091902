//! `tokenmill embed`: writes a vector for each text of a file.

mod vector_file;

use std::{path::PathBuf, time::Instant};

use tokenmill::EmbedSettings;

use super::{profile::show_profile, texts::TextsArgs};
use crate::{
    failure::Outcome,
    options::LoadArgs,
    output::{self, note},
};
use vector_file::{Format, VectorFile};

const DEFAULT_MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";

#[derive(clap::Args)]
#[command(mut_arg("model", |arg| arg.help(format!("An embedding model: a file, a folder or a hub name [default: {DEFAULT_MODEL}]"))))]
#[command(mut_arg("context", |arg| arg.help("The most tokens in a text [default: the model's own limit]")))]
pub struct Args {
    #[command(flatten)]
    texts: TextsArgs,
    /// Where the vectors go; it is replaced only once they are all there [default: stdout]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// JSON Lines, or a NumPy array of float32 [default: npy if the output's name ends so, or else jsonl]
    #[arg(long, ignore_case = true)]
    format: Option<Format>,
    /// Put this one of the model's prompts before each text; `tokenmill inspect` lists them
    #[arg(long, value_name = "NAME", conflicts_with = "input_type")]
    prompt_name: Option<String>,
    /// Say that each text is a query or a document, which chooses the model's prompt for that
    #[arg(long, value_name = "TYPE")]
    input_type: Option<String>,
    /// Keep the first N values of each vector, and normalize it again
    #[arg(long, value_name = "N")]
    dimensions: Option<usize>,
    /// Cut a text that is too long for the model, where it would be refused
    #[arg(long)]
    truncate: bool,
    /// Print the time that each kind of op took
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    loading: LoadArgs,
}

pub fn run(mut args: Args) -> Outcome {
    args.loading.model_args.model.get_or_insert(DEFAULT_MODEL.into());
    let path = args.output.as_deref().filter(|path| path.as_os_str() != "-");
    let (texts, model) = args.texts.open_with_model(path, &args.loading)?;

    let mut settings = EmbedSettings::default();
    settings.prompt_name = args.prompt_name;
    settings.input_type = args.input_type;
    settings.dimensions = args.dimensions;
    settings.truncate = args.truncate;
    if model.embedding_prompt(&settings)?.is_none() && settings.input_type.is_some() {
        output::warn(&["the model's files have no prompt for this --input-type, so none is added".into()]);
    }

    let dimensions = args.dimensions.unwrap_or(model.info().dimensions);
    let mut vectors = VectorFile::create(path, args.format, &texts, dimensions)?;
    let started = Instant::now();
    let mut tokens = 0;
    let mut truncated = 0;
    let outcome = texts.for_each_chunk(|_, chunk, bar| {
        let embeddings = model.embed_with(&Vec::from_iter(chunk.iter().map(|text| &text.text)), &settings);
        let embeddings =
            embeddings.map_err(|cause| texts.blame(cause, chunk, |text| model.prepare_embedding(text, &settings)))?;
        tokens += embeddings.iter().map(|embedding| embedding.tokens).sum::<usize>();
        truncated += embeddings.iter().filter(|embedding| embedding.was_truncated).count();
        bar.suspend(|| vectors.append(chunk, &embeddings))
    });
    if let Err(failure) = outcome {
        vectors.abandon();
        return Err(failure);
    }
    vectors.finish()?;

    if truncated > 0 {
        output::warn(&[format!("{truncated} of the texts were truncated to {} tokens", model.info().context)]);
    }
    note!(
        "Done in {:.3} s: {} x {dimensions} values from {tokens} tokens.",
        started.elapsed().as_secs_f64(),
        texts.count
    );
    if args.profile {
        show_profile(&model, Some(tokens), &[]);
    }
    Ok(())
}
