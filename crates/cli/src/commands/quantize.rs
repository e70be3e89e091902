//! `tokenmill quantize`: saves a float model as a quantized GGUF file.

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::ValueEnum;
use indicatif::HumanBytes;
use tokenmill::{Draft, Error, LoadOptions, ModelPaths, Quant};
use tokenmill_core::{ensure, error};
use tokenmill_cpu::CpuDevice;
use tokenmill_hub::ModelFiles;
use tokenmill_models::{GgufExport, Source};
use tokenmill_text::TextProcessor;

use crate::{
    failure::Outcome,
    options::{ModelArgs, QuantName, TokenizerArgs},
    output::{self, note},
    overwrite::ReadFiles,
    permissions::Readers,
    signals,
};

#[derive(clap::Args)]
#[command(
    override_usage = "tokenmill quantize [OPTIONS] <MODEL> <OUTPUT> [TYPE]",
    mut_arg("model", |arg| arg.help("The same as MODEL")),
    after_help = "Example:\n  tokenmill quantize Qwen/Qwen3-0.6B qwen3.gguf q4_k"
)]
pub struct Args {
    /// A float model (a Hugging Face folder, a GGUF file or a hub name), the file to write, and the type
    #[arg(value_name = "MODEL OUTPUT TYPE", num_args = 0..=3)]
    words: Vec<PathBuf>,
    /// The same as OUTPUT
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The same as TYPE: q8 loses least [default: q4_k]
    #[arg(long, ignore_case = true)]
    quant: Option<QuantName>,
    /// Replace the output if it exists
    #[arg(long)]
    force: bool,
    /// CPU threads [default: one per physical core]
    #[arg(short, long, value_name = "N")]
    threads: Option<usize>,
    #[command(flatten)]
    model_args: ModelArgs,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
}

/// The words stand for whichever of the model, the output and the type were not given as options, in that order.
fn read_words(args: &Args) -> Outcome<(PathBuf, PathBuf, Quant)> {
    let mut words = args.words.iter().cloned();
    let model = args.model_args.model.clone().or_else(|| words.next());
    let output = args.output.clone().or_else(|| words.next());
    let (Some(model), Some(output)) = (model, output) else {
        return Err(error!(
            InvalidInput,
            "give a model and the file to write, as in `tokenmill quantize MODEL out.gguf`"
        )
        .into());
    };
    // `llama-quantize` may be given a type and no output.
    let shown = output.to_string_lossy();
    ensure!(
        QuantName::from_str(&shown, true).is_err(),
        InvalidInput,
        "{shown} is a type; give the file to write before it"
    );
    let parse = |word: PathBuf| {
        let word = word.to_string_lossy();
        QuantName::from_str(&word, true)
            .map_err(|_| error!(InvalidInput, "there is no type {word}; give q8, q6_k, q5_k, q4_k or q4"))
    };
    let quant = args.quant.map(Ok).or_else(|| words.next().map(parse)).transpose()?.unwrap_or(QuantName::Q4K);
    if let Some(extra) = words.next() {
        return Err(error!(InvalidInput, "{} was not expected; give each thing once", extra.display()).into());
    }
    Ok((model, output, quant.into()))
}

pub fn run(args: Args) -> Outcome {
    let (model, output, quant) = read_words(&args)?;
    let threads = CpuDevice::new(None, args.threads)?.threads();
    let shown = output.display();
    let exists = output.symlink_metadata().is_ok();
    ensure!(!exists || output.is_file(), InvalidInput, "{shown} is not a regular file; give another output");
    ensure!(!exists || args.force, InvalidInput, "{shown} exists; give another output, or --force to replace it");

    let mut options: LoadOptions = args.tokenizer.apply(args.model_args.options());
    options.draft = Draft::None;
    let paths = ModelPaths::find(&model, &options)?;
    let files = ModelFiles::new(&paths.model, None, paths.tokenizer.as_deref())?;
    let mut read_files = ReadFiles::default();
    read_files.add_model(&files);
    read_files.check(&output, "output")?;

    let export = plan(&model, &paths, quant)?;
    output::warn(&export.warnings);
    let readers = files.weights.iter().filter_map(|path| path.metadata().ok()).map(|metadata| Readers::of(&metadata));
    save(&export, &output, readers.fold(Readers::Anyone, Readers::and), threads, args.force)?;
    note!("Saved {shown} ({})", HumanBytes(export.file_bytes()));
    Ok(())
}

fn plan(model: &Path, paths: &ModelPaths, quant: Quant) -> Outcome<GgufExport> {
    let source = Source::open(&paths.model)?;
    let mut export = GgufExport::new(&source, quant)?;
    let text = match &paths.tokenizer {
        Some(tokenizer) => source.text_with_tokenizer(tokenizer)?,
        None if source.format() == "gguf" => return Ok(export),
        None => source.text()?,
    };
    let whole = std::path::absolute(model).unwrap_or_default();
    let name = whole.file_name().unwrap_or_default().to_string_lossy().into_owned();
    export.set_text(&TextProcessor::to_gguf(text, source.path(), name, export.family, export.vocab_size)?);
    Ok(export)
}

/// Writes the file under another name, and gives it its own only once it is whole.
fn save(export: &GgufExport, output: &Path, readers: Readers, threads: usize, replaces: bool) -> Outcome {
    let failed = |cause: std::io::Error| Error::io("write", output, &cause);
    let folder = output.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let partial = readers.temporary_file(tempfile::Builder::new().prefix(".tokenmill-"), folder).map_err(failed)?;

    let partial_path = partial.path().to_owned();
    let bar = output::bar(export.file_bytes(), "Quantizing [{wide_bar}] {bytes}/{total_bytes}, {eta} left");
    let written = signals::reporting(
        move || drop(fs::remove_file(partial_path)),
        || export.write(&mut bar.wrap_write(partial.as_file()), threads),
    );
    bar.finish_and_clear();
    written?;
    partial.as_file().sync_all().map_err(failed)?;
    let persisted = if replaces { partial.persist(output) } else { partial.persist_noclobber(output) };
    persisted.map_err(|cause| failed(cause.error))?;
    Ok(())
}
