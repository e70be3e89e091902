//! Parses sampling parameters.

use tokenmill::Settings;

use crate::{error::Result, json::JsonField};

/// Reads the sampling fields, which all the protocols spell alike where they have them.
pub fn sampling(source: &JsonField, stop: &JsonField) -> Result<Settings> {
    let mut settings = Settings::default();
    for stop in stop.one_or_many()? {
        settings.stop.extend(Some(stop.required_text()?).filter(|text| !text.is_empty()).map(str::to_owned));
    }
    settings.validate().map_err(|error| stop.wrap_error(error))?;
    settings.temperature = source.get("temperature").number(0.0..=2.0)?;
    settings.top_k = source.get("top_k").count(-1..=i64::MAX)?;
    settings.top_p = source.get("top_p").number(0.0..=1.0)?;
    settings.min_p = source.get("min_p").number(0.0..=1.0)?;
    settings.repeat_penalty = source.any(&["repeat_penalty", "repetition_penalty"]).number(0.01..=100.0)?;
    settings.presence_penalty = source.get("presence_penalty").number(-2.0..=2.0)?;
    settings.frequency_penalty = source.get("frequency_penalty").number(-2.0..=2.0)?;
    settings.seed =
        source.get("seed").read("a whole number", |seed| seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)))?;
    settings.ignore_eos = source.get("ignore_eos").is_on()?;
    Ok(settings)
}

/// Reads vLLM's extensions, which every route accepts at the top of its body.
pub fn read_extensions(body: &JsonField, settings: &mut Settings) -> Result<()> {
    settings.keep_special_tokens = body.get("skip_special_tokens").flag()? == Some(false);
    let salt = body
        .get("cache_salt")
        .read("a string that is not empty", |salt| salt.as_str().filter(|salt| !salt.is_empty()))?;
    settings.cache_salt = salt.map(str::to_owned);
    Ok(())
}

/// Reads `logprobs` and `top_logprobs`, as chat routes have them.
pub fn top_logprobs_wanted(body: &JsonField) -> Result<Option<usize>> {
    let is_on = body.get("logprobs").is_on()?;
    let top = body.get("top_logprobs");
    match top.count(0..=20)? {
        Some(1..) if !is_on => Err(top.invalid("needs `logprobs` to be true")),
        count => Ok(is_on.then(|| count.unwrap_or(0))),
    }
}
