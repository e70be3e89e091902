//! Meets the habits of llama.cpp's users. Its flags that clap can take as aliases are beside our own.

use std::ffi::OsString;

use clap::error::{ContextKind, Error, ErrorKind};

/// Its flags that have several letters after one dash, each with ours.
const SINGLE_DASH: [(&str, &str); 5] =
    [("-ngl", "--gpu-layers"), ("-np", "--parallel"), ("-sys", "--system"), ("-hf", "--model"), ("-md", "--draft")];

/// The options whose value may start with a dash, and after which nothing is translated.
const TAKE_TEXT: [&str; 7] = ["-p", "--prompt", "-sys", "--system", "--system-prompt", "--stop", "--prompt-ids"];

pub fn translate(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut is_value = false;
    let mut are_flags_over = false;
    let translate = |word: OsString| {
        let ours = SINGLE_DASH.iter().find(|(theirs, _)| word == *theirs).filter(|_| !is_value && !are_flags_over);
        are_flags_over |= !is_value && word == "--";
        is_value = !is_value && TAKE_TEXT.iter().any(|option| word == *option);
        ours.map_or(word, |(_, ours)| ours.into())
    };
    words.map(translate).collect()
}

/// What to do instead, if a usage error is about a flag of llama.cpp's that this command lacks.
pub fn hint(error: &Error) -> Option<String> {
    let flag = error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument)?.to_string();
    let hint = match flag.as_str() {
        "-n" | "--n-predict" => "`run` and `chat` have --max-tokens, and a request to a server sets `max_tokens`",
        "--temp" => "`run` and `chat` have --temperature, and a request to a server sets `temperature`",
        "--jinja" => "the model's own Jinja template is always used, so leave that out",
        "--flash-attn" => "flash attention is always on, so leave that out",
        "--cache-type-k" | "--cache-type-v" => "use --kv",
        "--alias" => "use --name",
        _ => return None,
    };
    Some(hint.into())
}
