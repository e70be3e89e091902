//! `tokenmill tokenize`: text to ids.

use tokenmill::Tokenizer;
use tokenmill_core::error;

use crate::{
    failure::Outcome,
    input,
    options::{ModelArgs, TokenizerArgs},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The text [default: all that is piped in]
    text: Option<String>,
    /// Read the spellings of control tokens, such as <|im_end|>, as those tokens and not as text
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    model_args: ModelArgs,
    #[command(flatten)]
    tokenizer: TokenizerArgs,
}

pub fn run(args: &Args) -> Outcome {
    let text = match &args.text {
        Some(text) => text.clone(),
        None => input::piped()?
            .ok_or_else(|| error!(InvalidInput, "there is no text; give it as an argument, or pipe it in"))?,
    };
    let tokenizer = Tokenizer::load(args.model_args.path(), &args.tokenizer.apply(args.model_args.options()))?;
    output::warn(tokenizer.warnings());
    let ids = if args.raw { tokenizer.encode_raw(&text) } else { tokenizer.encode(&text) }?;
    // As a JSON value, the list would take 72 bytes for each id.
    output::print_line(format!("{ids:?}").replace(' ', ""))
}
