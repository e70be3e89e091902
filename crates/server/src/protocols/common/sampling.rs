//! Parses sampling parameters: those of every protocol, and the extensions of llama.cpp and vLLM.

use std::{collections::HashSet, time::Duration};

use tokenmill::Settings;

use super::token_ids;
use crate::{error::Result, inference::ServedModel, json::JsonField};

/// The bias that llama.cpp's `false` stands for. No token recovers from it.
const BAN: f32 = -100.0;

/// How the protocols spell the limit on a reply.
const LIMITS: [&str; 5] = ["max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict", "num_predict"];

/// The two places of a request's sampling fields: the top of its body, and Ollama's `options`. Clients that speak several
/// protocols mix them up, so every route reads both. The first is the route's own.
pub struct SamplingFields<'a>([JsonField<'a>; 2]);

impl<'a> SamplingFields<'a> {
    pub fn at_top(body: &JsonField<'a>) -> Self {
        Self([body.clone(), body.peek("options")])
    }

    pub fn in_options(body: &JsonField<'a>) -> Result<Self> {
        Ok(Self([body.object("options")?, body.clone()]))
    }

    fn get(&self, key: &str) -> JsonField<'a> {
        self.any(&[key])
    }

    fn any(&self, keys: &[&str]) -> JsonField<'a> {
        let [own, other] = &self.0;
        own.any(keys).or(other.any(keys))
    }

    /// The limit on the reply, which the route calls `own`.
    pub fn limit(&self, own: &str) -> JsonField<'a> {
        self.any(&Vec::from_iter([own].into_iter().chain(LIMITS.into_iter().filter(|&key| key != own))))
    }
}

/// Reads the sampling fields, which all the protocols spell alike where they have them.
pub fn sampling(source: &SamplingFields, served: &ServedModel) -> Result<Settings> {
    let mut settings = Settings::default();
    read_stops(source, served, &mut settings)?;
    read_samplers(source, &mut settings)?;
    read_penalties(source, &mut settings)?;
    settings.logit_bias = logit_bias(&source.get("logit_bias"), served)?;
    let allowed = source.get("allowed_token_ids");
    settings.allowed_token_ids = allowed.is_set().then(|| token_ids(&allowed, served)).transpose()?;
    validate(&settings, &allowed)?;
    let seed =
        source.get("seed").read("a whole number", |seed| seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)))?;
    // In llama.cpp, Ollama and vLLM, -1 asks for a random seed.
    settings.seed = seed.or(served.defaults.settings.seed).filter(|&seed| seed != u64::MAX);
    served.defaults.fill_sampling(&mut settings);
    Ok(settings)
}

/// Blames `field`, which was read last, for any fault in the settings.
fn validate(settings: &Settings, field: &JsonField) -> Result<()> {
    settings.validate().map_err(|error| field.wrap_error(error))
}

fn read_stops(source: &SamplingFields, served: &ServedModel, settings: &mut Settings) -> Result<()> {
    let stop = &source.any(&["stop", "stop_sequences"]);
    for stop in stop.one_or_many()? {
        settings.stop.extend(Some(stop.required_text()?).filter(|text| !text.is_empty()).map(str::to_owned));
    }
    validate(settings, stop)?;
    let ids = source.get("stop_token_ids");
    settings.stop_token_ids = token_ids(&ids, served)?;
    validate(settings, &ids)?;
    settings.keep_stop_string = source.get("include_stop_str_in_output").is_on()?;
    settings.ignore_eos = source.get("ignore_eos").is_on()?;
    settings.min_tokens = source.get("min_tokens").count(0..=i64::MAX)?;
    settings.min_indent = source.get("n_indent").count(0..=i64::MAX)?.unwrap_or(0);
    let milliseconds = source.get("t_max_predict_ms").count(-1..=i64::MAX)?.filter(|&milliseconds| milliseconds > 0);
    settings.time_limit = milliseconds.map(|milliseconds| Duration::from_millis(milliseconds as u64));
    Ok(())
}

fn read_samplers(source: &SamplingFields, settings: &mut Settings) -> Result<()> {
    settings.temperature = source.get("temperature").number(0.0..=2.0)?;
    settings.top_k = source.get("top_k").count(-1..=i64::MAX)?;
    settings.top_p = source.get("top_p").number(0.0..=1.0)?;
    settings.min_p = source.get("min_p").number(0.0..=1.0)?;
    settings.typical_p = source.get("typical_p").number(0.0..=1.0)?;
    settings.top_n_sigma = source.get("top_n_sigma").number(-1.0..=1000.0)?.map(|sigmas| sigmas.max(0.0));
    settings.xtc_probability = source.get("xtc_probability").number(0.0..=1.0)?;
    settings.xtc_threshold = source.get("xtc_threshold").number(0.0..=1.0)?;

    let order = source.get("samplers");
    settings.samplers = order.texts()?;
    if let Some(names) = &mut settings.samplers {
        // `infill` only tunes when a completion ends. The other two do nothing without settings that are refused.
        if names.iter().any(|name| name == "infill") {
            order.at(order.value, format!("{}.infill", order.path)).ignore();
        }
        names.retain(|name| !matches!(name.as_str(), "infill" | "adaptive_p" | "tfs_z"));
    }
    validate(settings, &order)
}

fn read_penalties(source: &SamplingFields, settings: &mut Settings) -> Result<()> {
    settings.repeat_penalty = source.any(&["repeat_penalty", "repetition_penalty"]).number(0.01..=100.0)?;
    settings.repeat_window = source.get("repeat_last_n").window()?;
    settings.presence_penalty = source.get("presence_penalty").number(-2.0..=2.0)?;
    settings.frequency_penalty = source.get("frequency_penalty").number(-2.0..=2.0)?;
    settings.dry_multiplier = source.get("dry_multiplier").number(0.0..=1000.0)?;
    // As in llama.cpp, a base below 1 means the default.
    settings.dry_base = source.get("dry_base").number(0.0..=1000.0)?.filter(|&base| base >= 1.0);
    settings.dry_allowed_length = source.get("dry_allowed_length").count(0..=i64::MAX)?;
    settings.dry_window = source.get("dry_penalty_last_n").window()?;
    let breakers = source.get("dry_sequence_breakers");
    settings.dry_sequence_breakers = breakers.texts()?;
    validate(settings, &breakers)
}

/// Reads OpenAI's object from token ids to biases, or llama.cpp's list of pairs.
fn logit_bias(field: &JsonField, served: &ServedModel) -> Result<Vec<(u32, f32)>> {
    let pairs: Vec<(Option<u64>, _)> = match field.value.as_array() {
        Some(pairs) => pairs.iter().map(|pair| (pair[0].as_u64(), &pair[1])).collect(),
        None => field.map()?.into_iter().flatten().map(|(key, bias)| (key.parse().ok(), bias)).collect(),
    };
    let vocabulary = served.model.info().vocabulary;
    let mut biased = HashSet::new();
    let mut biases = Vec::new();
    for (id, bias) in pairs {
        let id = id.filter(|&id| id < vocabulary as u64);
        let id =
            id.ok_or_else(|| field.invalid(&format!("must have token ids below {vocabulary} as its keys")))? as u32;
        if !biased.insert(id) {
            return Err(field.invalid(&format!("has two keys for the token id {id}; keep one")));
        }
        // A key may have any number of leading zeros, so an error shows the parsed id and not the key.
        let amount = field.at(bias, format!("{}.{id}", field.path));
        let amount = if *bias == false { Some(BAN) } else { amount.number(-100.0..=100.0)? };
        biases.extend(amount.map(|amount| (id, amount)));
    }
    Ok(biases)
}

/// Reads a limit on the reply. As in llama.cpp and Ollama, -1 and -2 mean that there is none.
pub fn max_tokens(field: &JsonField) -> Result<Option<usize>> {
    Ok(field.integer(-2..=i64::MAX)?.map(|count| count.try_into().unwrap_or(usize::MAX)))
}

/// Reads the extensions of vLLM and llama.cpp that every route accepts at the top of its body.
pub fn read_extensions(body: &JsonField, settings: &mut Settings) -> Result<()> {
    settings.keep_special_tokens = body.get("skip_special_tokens").flag()? == Some(false);
    let salt = body
        .get("cache_salt")
        .read("a string that is not empty", |salt| salt.as_str().filter(|salt| !salt.is_empty()))?;
    settings.cache_salt = salt.map(str::to_owned);
    settings.forget = body.get("cache_prompt").flag()? == Some(false);
    let budget = body.any(&["thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens"]).window()?;
    settings.max_thinking_tokens = settings.max_thinking_tokens.or(budget.filter(|&tokens| tokens < usize::MAX));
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
