//! `tokenmill perplexity`: llama-perplexity's method, so that the figures can be compared.

use std::path::PathBuf;

use serde_json::json;
use tokenmill_core::ensure;
use tokenmill_models::read_text;

use crate::{failure::Outcome, input, options::LoadArgs, output};

const DEFAULT_WINDOW: usize = 512;

#[derive(clap::Args)]
#[command(mut_arg("context", |arg| arg.help("The tokens in a window; the second half of each is scored [default: 512]")))]
pub struct Args {
    /// A text file of at least one window
    file: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    loading: LoadArgs,
}

pub fn run(args: &Args) -> Outcome {
    let options = args.loading.without_drafts("scoring generates no tokens")?;
    ensure!(
        options.context.is_none_or(|window| window >= 4),
        InvalidInput,
        "--context must be at least 4 to score anything"
    );
    let text = input::unix_lines(&read_text(&args.file)?);
    let (model, _) = args.loading.load(&options)?;
    let window = options.context.unwrap_or(DEFAULT_WINDOW.min(model.info().context));

    let bos = model.tokenizer().bos();
    let mut tokens = model.tokenizer().encode(text.strip_suffix('\n').unwrap_or(&text))?;
    tokens.splice(..0, bos);
    let len = tokens.len();
    let windows = len / window;
    ensure!(
        windows > 0,
        Io,
        "{} has {len} tokens, and a window takes {window}; use a longer text or a smaller --context",
        args.file.display()
    );

    let bar = output::bar(windows as u64, "[{wide_bar}] {pos}/{len} windows, {eta} left");
    let mut sum = 0.0;
    let mut scored = 0;
    for ids in bar.wrap_iter(tokens.chunks_exact_mut(window)) {
        ids[0] = bos.unwrap_or(ids[0]);
        let scores = model.log_probabilities(ids, window / 2 + 1)?;
        sum += scores.iter().copied().map(f64::from).sum::<f64>();
        scored += scores.len();
    }
    bar.finish_and_clear();

    let perplexity = (-sum / scored as f64).exp();
    if args.json {
        return output::print_line(
            json!({"perplexity": perplexity, "scored_tokens": scored, "windows": windows, "context": window}),
        );
    }
    output::print_line(format_args!(
        "perplexity {perplexity:.4} ({scored} tokens scored in {windows} windows of {window})"
    ))
}
