//! `tokenmill rerank`: prints the texts of a file with their relevance to a query, best first.

use serde_json::Value;
use tokenmill::{RankedDocument, RerankSettings};

use super::texts::{Text, TextsArgs};
use crate::{failure::Outcome, options::LoadArgs, output};

const DEFAULT_MODEL: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";

#[derive(clap::Args)]
#[command(mut_arg("model", |arg| arg.help(format!("A reranker: a file, a folder or a hub name [default: {DEFAULT_MODEL}]"))))]
#[command(mut_arg("context", |arg| arg.help("The most tokens in the query and a text [default: the model's own limit]")))]
pub struct Args {
    /// What to search for
    query: String,
    #[command(flatten)]
    texts: TextsArgs,
    /// Print only the best N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    top_n: Option<u32>,
    /// What makes a text relevant, for Qwen3-Reranker
    #[arg(long, value_name = "TEXT")]
    instruction: Option<String>,
    /// Cut a text that is too long for the model, where it would be refused
    #[arg(long)]
    truncate: bool,
    #[command(flatten)]
    loading: LoadArgs,
}

pub fn run(mut args: Args) -> Outcome {
    args.loading.model_args.model.get_or_insert(DEFAULT_MODEL.into());
    let (texts, model) = args.texts.open_with_model(None, &args.loading)?;

    let mut settings = RerankSettings::default();
    settings.instruction = args.instruction;
    settings.truncate = args.truncate;
    // A fault in the query or the model is no line's.
    model.prepare_pair(&args.query, "", &settings)?;

    let top_n = args.top_n.map_or(usize::MAX, |count| count as usize);
    let keep_best = |results: &mut Vec<(f32, String)>| {
        results.sort_by(|(one, _), (other, _)| other.total_cmp(one));
        results.truncate(top_n);
    };
    let mut results = Vec::new();
    let mut truncated = 0;
    texts.for_each_chunk(|first, chunk, _| {
        let ranking = model.rerank(&args.query, &Vec::from_iter(chunk.iter().map(|text| &text.text)), &settings);
        let check = |text: &str| model.prepare_pair(&args.query, text, &settings);
        for ranked in ranking.map_err(|cause| texts.blame(cause, chunk, check))? {
            let text = &chunk[ranked.index];
            truncated += usize::from(ranked.was_truncated);
            results.push((ranked.score, json_line(first + ranked.index, text, &ranked)));
        }
        if results.len() / 2 > top_n {
            keep_best(&mut results);
        }
        Ok(())
    })?;

    keep_best(&mut results);
    if truncated > 0 {
        output::warn(&[format!("{truncated} of the texts were truncated to fit {} tokens", model.info().context)]);
    }
    results.iter().try_for_each(|(_, line)| output::print_line(line))
}

fn json_line(index: usize, text: &Text, ranked: &RankedDocument) -> String {
    let id = text.id.as_ref().map(|id| format!(r#","id":{id}"#)).unwrap_or_default();
    let truncated = if ranked.was_truncated { r#","truncated":true"# } else { "" };
    let text = Value::from(text.text.as_str());
    format!(r#"{{"index":{index}{id},"relevance_score":{}{truncated},"text":{text}}}"#, ranked.score)
}
