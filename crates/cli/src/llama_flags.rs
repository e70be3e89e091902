//! Meets the habits of llama.cpp's users. Its flags that clap can take as aliases are beside our own.

use std::ffi::OsString;

use clap::error::{ContextKind, Error, ErrorKind};

/// Its short flags, each with ours, or else with its own long form, for which there is a [`hint`].
const SHORT_FLAGS: [(&str, &str); 20] = [
    ("-mm", "--mmproj"),
    ("-ngl", "--gpu-layers"),
    ("-np", "--parallel"),
    ("-sys", "--system"),
    ("-hf", "--model"),
    ("-hfr", "--model"),
    ("-md", "--draft"),
    ("-s", "--seed"),
    ("-r", "--stop"),
    ("-jf", "--json-schema"),
    ("-no-cnv", "--raw"),
    ("-cnv", "--conversation"),
    ("-fa", "--flash-attn"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-cb", "--cont-batching"),
    ("-b", "--batch-size"),
    ("-ub", "--ubatch-size"),
    ("-f", "--file"),
    ("-j", "--format"),
];

/// The values with which its flags ask for what is our default.
const DEFAULTS: [[&str; 2]; 4] = [["-t", "-1"], ["-s", "-1"], ["-ngl", "-1"], ["-ngl", "auto"]];

/// The options whose value may start with a dash, and is never translated.
const TAKE_TEXT: [&str; 8] = ["-p", "--prompt", "-sys", "--system", "--system-prompt", "-r", "--stop", "--prompt-ids"];

pub fn translate(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut words = words.peekable();
    let mut translated = Vec::new();
    while let Some(word) = words.next_if(|word| word != "--") {
        if words.next_if(|next| DEFAULTS.iter().any(|[flag, value]| word == *flag && next == value)).is_some() {
            continue;
        }
        if words.next_if(|next| word == "-ngl" && next == "all").is_some() {
            translated.push("--device=gpu".into());
            continue;
        }
        let text = words.next_if(|_| TAKE_TEXT.iter().any(|option| word == *option));
        translated.push(SHORT_FLAGS.iter().find(|(theirs, _)| word == *theirs).map_or(word, |(_, ours)| ours.into()));
        translated.extend(text);
    }
    translated.extend(words);
    translated
}

/// What to do instead, if a usage error is about a flag of llama.cpp's or Ollama's that this command lacks.
pub fn hint(error: &Error) -> Option<String> {
    let flag = error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument)?.to_string();
    let hint = match flag.as_str() {
        "-n" | "--n-predict" => "`run` and `chat` have --max-tokens, and a request to a server sets `max_tokens`",
        "--temp" => "`run` and `chat` have --temperature, and a request to a server sets `temperature`",
        "--jinja" => "the model's own Jinja template is always used, so leave that out",
        "--flash-attn" => "flash attention is always on, so leave that out",
        "--cache-type-k" | "--cache-type-v" => "use --kv",
        "--cont-batching" => "continuous batching is always on, so leave that out",
        "--batch-size" | "--ubatch-size" => "the scheduler sizes each step, so leave that out",
        "--conversation" => "use `tokenmill chat`",
        "--file" => "pipe the file in, with < FILE",
        "--format" => "give --json-schema a file with the schema",
        "--verbose" => "timings are always shown, and --profile shows more",
        "--alias" => "use --name",
        "--models-preset" => "use --config",
        "--models-max" => "idle models are unloaded when memory is short, so leave that out, or set --memory",
        _ => return None,
    };
    Some(hint.into())
}
