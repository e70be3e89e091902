//! The sampling parameters that `/set` changes and `/show` lists.

use std::str::FromStr;

use tokenmill::{Result, Settings};
use tokenmill_core::{ensure, error};

use super::entry::split_word;
use crate::options::token_limit;

/// Ollama's names are accepted too.
const NAMES: &str = "temperature, top_k, top_p, min_p, typical_p, repeat_penalty, repeat_last_n, presence_penalty, \
                     frequency_penalty, seed, max_tokens, stop";

/// Takes a name and a value. A bad one changes nothing.
pub fn set(settings: &mut Settings, words: &str) -> Result<()> {
    let (name, value) = split_word(words);
    let mut changed = settings.clone();
    match name.trim_start_matches('-').replace('-', "_").as_str() {
        "temperature" | "temp" => changed.temperature = number(name, value)?,
        "top_k" => changed.top_k = number(name, value)?,
        "top_p" => changed.top_p = number(name, value)?,
        "min_p" => changed.min_p = number(name, value)?,
        "typical_p" => changed.typical_p = number(name, value)?,
        "repeat_penalty" => changed.repeat_penalty = number(name, value)?,
        "repeat_last_n" if value == "-1" => changed.repeat_window = Some(usize::MAX),
        "repeat_last_n" => changed.repeat_window = number(name, value)?,
        "presence_penalty" => changed.presence_penalty = number(name, value)?,
        "frequency_penalty" => changed.frequency_penalty = number(name, value)?,
        "seed" if value == "-1" => changed.seed = None,
        "seed" => changed.seed = number(name, value)?,
        "max_tokens" | "num_predict" => {
            changed.max_tokens = Some(token_limit(value).map_err(|problem| error!(InvalidInput, "{problem}"))?);
        }
        "stop" => changed.stop = stop_strings(value)?,
        "num_ctx" | "context" => {
            return Err(error!(InvalidInput, "the context is fixed at the start; give --context there"));
        }
        _ => {
            return Err(error!(InvalidInput, "/set takes a switch from /help, or one of these and its value: {NAMES}"));
        }
    }
    changed.validate()?;
    *settings = changed;
    Ok(())
}

/// Reads words, or else strings in double quotes, which may have spaces and JSON's escapes.
fn stop_strings(text: &str) -> Result<Vec<String>> {
    if !text.starts_with('"') {
        return Ok(text.split_whitespace().map(str::to_owned).collect());
    }
    let strings: serde_json::Result<_> = serde_json::Deserializer::from_str(text).into_iter::<String>().collect();
    strings.map_err(|_| error!(InvalidInput, r#"put each stop string in quotes, as in: /set stop "User: " "\n\n""#))
}

fn number<T: FromStr>(name: &str, value: &str) -> Result<Option<T>> {
    let number = value.parse().ok();
    ensure!(number.is_some(), InvalidInput, "{name} needs a number, as in: /set {name} 1");
    Ok(number)
}

/// A line for each parameter that has been set.
pub fn describe(settings: &Settings) -> String {
    fn line(name: &str, value: Option<impl ToString>) -> Option<String> {
        value.map(|value| format!("{name} {}", value.to_string()))
    }
    let limit = |count: usize| i64::try_from(count).unwrap_or(-1);
    let lines = [
        line("temperature", settings.temperature),
        line("top_k", settings.top_k),
        line("top_p", settings.top_p),
        line("min_p", settings.min_p),
        line("typical_p", settings.typical_p),
        line("repeat_penalty", settings.repeat_penalty),
        line("repeat_last_n", settings.repeat_window.map(limit)),
        line("presence_penalty", settings.presence_penalty),
        line("frequency_penalty", settings.frequency_penalty),
        line("seed", settings.seed),
        line("max_tokens", settings.max_tokens.map(limit)),
        line("stop", (!settings.stop.is_empty()).then(|| format!("{:?}", settings.stop))),
        Some("All others have the model's own defaults.".into()),
    ];
    Vec::from_iter(lines.into_iter().flatten()).join("\n")
}
