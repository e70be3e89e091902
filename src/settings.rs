//! How a reply is sampled and when it ends.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use derive_setters::Setters;
use serde_json::Value;
use tokenmill_core::{Field, Result, ensure, error};
use tokenmill_engine::SamplingParams;
use tokenmill_models::{GenerationConfig, SamplingDefaults};
use tokenmill_text::{AnswerFormat, Grammar, Prompt, ToolChoice};

use crate::{sampler_chain, task::LogitsHook};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOP_IDS: usize = 1024;

/// Settings for one reply. Start from [`Settings::default`], and set the fields that you need or call their `with_` methods.
///
/// A sampling field that is `None` takes the model's own value. A model that gives none is decoded greedily, unless
/// a sampler such as `top_k`, `top_p` or `min_p` is set, which implies a temperature of 1.
#[derive(Clone, Debug, Default, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct Settings {
    /// Divides the logits. 0 is greedy.
    pub temperature: Option<f32>,
    /// Samples from this many of the likeliest tokens. 1 is greedy, and 0 is no limit.
    pub top_k: Option<usize>,
    /// Nucleus sampling: samples from the fewest likeliest tokens whose probability adds up to this, from 0 to 1.
    pub top_p: Option<f32>,
    /// Leaves out tokens that are less than this times as likely as the likeliest, from 0 to 1.
    pub min_p: Option<f32>,
    /// Locally typical sampling: samples from the tokens whose surprisal is nearest to the entropy, up to this much
    /// probability, from 0 to 1.
    pub typical_p: Option<f32>,
    /// Leaves out the logits that are more than this many standard deviations below the largest. 0 is off.
    pub top_n_sigma: Option<f32>,
    /// How often XTC (exclude top choices) applies, from 0 to 1. It leaves out all the tokens that reach `xtc_threshold`
    /// but the least likely.
    pub xtc_probability: Option<f32>,
    /// The probability from which XTC counts a token as a top choice. The default is 0.1.
    pub xtc_threshold: Option<f32>,
    /// The samplers to apply, in order and by llama.cpp's names, such as `top_k`. Those that it lacks are off.
    ///
    /// The default is Transformers' order, with the temperature first. With `typical_p`, `top_n_sigma` or XTC it is
    /// llama.cpp's, with the temperature last.
    pub samplers: Option<Vec<String>>,
    /// The repetition penalty. Above 1, it lowers the logits of tokens that are already in the prompt or the reply.
    pub repeat_penalty: Option<f32>,
    /// How many of the latest tokens `repeat_penalty` looks at (`repeat_last_n` in llama.cpp).
    /// The default is the model's own number, or else all.
    pub repeat_window: Option<usize>,
    /// Taken off the logit of each token that is already in the reply, from -2 to 2.
    pub presence_penalty: Option<f32>,
    /// Taken off a token's logit for each time that it is already in the reply, from -2 to 2.
    pub frequency_penalty: Option<f32>,
    /// The strength of the DRY (don't repeat yourself) penalty, on a token that would continue a repeated sequence. 0 is
    /// off, and 0.8 is typical.
    pub dry_multiplier: Option<f32>,
    /// DRY's penalty is multiplied by this for each further token of the repeat. The default is 1.75.
    pub dry_base: Option<f32>,
    /// The longest repeat that DRY allows. The default is 2.
    pub dry_allowed_length: Option<usize>,
    /// How many of the latest tokens DRY looks at (`dry_penalty_last_n` in llama.cpp). The default is 64.
    pub dry_window: Option<usize>,
    /// Texts across which DRY sees no repeat. The default is a line feed, `:`, `"` and `*`.
    pub dry_sequence_breakers: Option<Vec<String>>,
    /// The only token ids that may be sampled. A stop token too must be among them.
    pub allowed_token_ids: Option<Vec<u32>>,
    /// Token ids, each with a number from -100 to 100 to add to its logit.
    pub logit_bias: Vec<(u32, f32)>,
    /// The same seed gives the same tokens. The default is the model's own seed, or else a new one for each reply.
    pub seed: Option<u64>,
    /// The most tokens in the reply. The default is the model's own limit, or else as many as the context has room for.
    /// With 0, only the prompt is computed.
    pub max_tokens: Option<usize>,
    /// No stop token or stop string ends the reply before it has this many tokens.
    pub min_tokens: Option<usize>,
    /// The reasoning budget, in tokens. The reasoning is then closed for the model, and the answer follows.
    pub max_thinking_tokens: Option<usize>,
    /// Structured output: a JSON Schema that constrained decoding holds the answer to. `{"type": "object"}` asks for
    /// any JSON object. Reasoning is not constrained.
    pub json_schema: Option<Value>,
    /// Ignores the keywords of `json_schema` that cannot be enforced, like OpenAI's `strict: false`. The reply's
    /// `warnings` name them.
    pub lenient_schema: bool,
    /// A grammar that constrained decoding holds the answer to, in place of `json_schema`.
    pub grammar: Option<Grammar>,
    /// Fills [`Reply::prompt_logprobs`](crate::Reply::prompt_logprobs), with this many of the likeliest tokens, up to 20.
    /// None of the prompt then comes from the prefix cache, and `log_probabilities` covers every generated token.
    pub prompt_logprobs: Option<usize>,
    /// Gives each token of the answer its [`Logprobs`](crate::Logprobs), with this many of the likeliest tokens, up to 20.
    pub log_probabilities: Option<usize>,
    /// The reply ends just before the first of these in its answer; reasoning or a tool call may hold them.
    /// There may be 64, of up to 1,024 bytes. Without any, the model's own stop strings apply.
    #[setters(skip)]
    pub stop: Vec<String>,
    /// More tokens that end the reply. There may be 1,024.
    pub stop_token_ids: Vec<u32>,
    /// Keeps the stop string, or the token of `stop_token_ids`, that ends the reply in its text.
    pub keep_stop_string: bool,
    /// Ends the reply at a line that is indented by fewer spaces and tabs than this (`n_indent` in llama.cpp). Editors
    /// use it to complete one block of code.
    pub min_indent: usize,
    /// Ends the reply at the first line break after this long, counted from its first token (`t_max_predict_ms` in
    /// llama.cpp). The stop reason is then `Length`.
    pub time_limit: Option<Duration>,
    /// Carries on past the model's stop tokens, such as EOS.
    pub ignore_eos: bool,
    /// Puts special tokens in the reply's text, like Transformers' `skip_special_tokens=False`. A stop token is never shown.
    pub keep_special_tokens: bool,
    /// Leaves nothing of this request in the prefix cache (prompt cache), which saves memory when no later request will
    /// continue it. Nor are later drafts taken from it.
    pub forget: bool,
    /// Shares the prefix cache, in memory and on disk, only with requests that have the same salt. Drafts too come
    /// only from the replies to such requests.
    #[setters(into)]
    pub cache_salt: Option<String>,
    #[setters(skip)]
    pub(crate) logits_hook: Option<LogitsHook>,
}

impl Settings {
    /// Adds a [stop string](Settings::stop).
    pub fn with_stop(mut self, stop: impl Into<String>) -> Self {
        self.stop.push(stop.into());
        self
    }

    /// Sets a function that may change the logits before each token is sampled, like a logits processor in Transformers.
    ///
    /// It gets the ids of the prompt and the reply so far, and the model's own logits. Minus infinity bans a token.
    /// Biases, penalties, any grammar and the samplers come after it, and logprobs are from before it.
    /// It runs on the model's threads, so it must be quick, and must not call the model.
    pub fn with_logits_hook(self, hook: impl Fn(&[u32], &mut [f32]) + Send + Sync + 'static) -> Self {
        Self { logits_hook: Some(LogitsHook(Arc::new(hook))), ..self }
    }

    /// Checks that every field is in range. Generating does this too; call it to fail before a model is loaded.
    pub fn validate(&self) -> Result<()> {
        let check = |name: &str, value: Option<f32>, wanted: &str, allowed: fn(f32) -> bool| match value {
            Some(value) if !(value.is_finite() && allowed(value)) => {
                Err(error!(InvalidInput, "{name} must be {wanted}, not {value}"))
            }
            _ => Ok(()),
        };
        check("temperature", self.temperature, "0 or more", |x| x >= 0.0)?;
        check("top-p", self.top_p, "from 0 to 1", |x| (0.0..=1.0).contains(&x))?;
        check("min-p", self.min_p, "from 0 to 1", |x| (0.0..=1.0).contains(&x))?;
        check("typical-p", self.typical_p, "from 0 to 1", |x| (0.0..=1.0).contains(&x))?;
        check("top-n-sigma", self.top_n_sigma, "0 or more", |x| x >= 0.0)?;
        check("xtc-probability", self.xtc_probability, "from 0 to 1", |x| (0.0..=1.0).contains(&x))?;
        check("xtc-threshold", self.xtc_threshold, "from 0 to 1", |x| (0.0..=1.0).contains(&x))?;
        check("dry-multiplier", self.dry_multiplier, "0 or more", |x| x >= 0.0)?;
        check("dry-base", self.dry_base, "1 or more", |x| x >= 1.0)?;
        sampler_chain::check_names(self.samplers.as_deref().unwrap_or_default())?;
        check("repeat-penalty", self.repeat_penalty, "above 0", |x| x > 0.0)?;
        check("presence-penalty", self.presence_penalty, "from -2 to 2", |x| x.abs() <= 2.0)?;
        check("frequency-penalty", self.frequency_penalty, "from -2 to 2", |x| x.abs() <= 2.0)?;
        for &(_, bias) in &self.logit_bias {
            check("logit-bias", Some(bias), "from -100 to 100", |x| x.abs() <= 100.0)?;
        }
        ensure!(
            self.log_probabilities.max(self.prompt_logprobs).is_none_or(|count| count <= MAX_TOP_LOGPROBS),
            InvalidInput,
            "log-probabilities are given for at most the {MAX_TOP_LOGPROBS} likeliest tokens"
        );
        check_texts(&self.stop, "stop string")?;
        check_texts(self.dry_sequence_breakers.as_deref().unwrap_or_default(), "sequence breaker")?;
        ensure!(
            self.stop_token_ids.len() <= MAX_STOP_IDS,
            InvalidInput,
            "there may be at most {MAX_STOP_IDS} stop token ids"
        );
        ensure!(
            self.allowed_token_ids.as_ref().is_none_or(|ids| !ids.is_empty()),
            InvalidInput,
            "no token id is allowed; allow at least one"
        );
        if self.json_schema.is_some() && self.grammar.is_some() {
            return Err(error!(InvalidInput, "an answer cannot follow both a schema and a grammar; drop one")
                .about(Field::Grammar));
        }
        if self.min_tokens.unwrap_or(0) > self.max_tokens.unwrap_or(usize::MAX) {
            return Err(error!(InvalidInput, "min-tokens is above max-tokens; lower it").about(Field::MinTokens));
        }
        Ok(())
    }

    /// As [`Prompt::validate`], and also checks that the prompt can be answered with these settings.
    pub fn validate_prompt(&self, prompt: &Prompt) -> Result<()> {
        self.answer_format().validate(prompt)?;
        let choice = match prompt {
            Prompt::Chat(chat) if !chat.tools().is_empty() => &chat.tool_choice,
            _ => &ToolChoice::None,
        };
        if self.grammar.is_some() && *choice != ToolChoice::None {
            let error = error!(InvalidInput, "a reply that follows a grammar cannot call tools; drop one of the two");
            return Err(error.about(Field::Grammar));
        }
        let is_structured =
            self.answer_format() != AnswerFormat::Text || !matches!(choice, ToolChoice::None | ToolChoice::Auto);
        if is_structured && self.min_tokens > Some(0) {
            let error = error!(
                InvalidInput,
                "a schema, a grammar or a forced call ends a reply whatever min-tokens is; drop it"
            );
            return Err(error.about(Field::MinTokens));
        }
        Ok(())
    }

    /// All that the settings change about a prompt. Checking, counting, printing and running one all ask here, so they
    /// cannot disagree.
    pub(crate) fn answer_format(&self) -> AnswerFormat {
        if self.json_schema.is_some() || self.grammar.is_some() { AnswerFormat::Json } else { AnswerFormat::Text }
    }

    /// Fills the gaps from the model's defaults.
    pub(crate) fn sampling(&self, defaults: &SamplingDefaults) -> Result<SamplingParams> {
        self.validate()?;
        let truncates =
            self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some() || sampler_chain::has_own_stages(self);
        let default_temperature = if truncates {
            defaults.temperature.filter(|&temperature| temperature != 0.0).unwrap_or(1.0)
        } else {
            defaults.default_temperature()
        };
        let filled = Self {
            temperature: self.temperature.or(Some(default_temperature)),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repeat_penalty: self.repeat_penalty.or(defaults.repeat_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            ..Self::default()
        };
        filled
            .validate()
            .map_err(|cause| error!(Model, "the model's default {cause}; set a value of your own").public())?;
        Ok(SamplingParams {
            temperature: self.temperature.unwrap_or(default_temperature),
            top_k: self.top_k.or(defaults.top_k).unwrap_or(0),
            top_p: filled.top_p.unwrap_or(1.0),
            min_p: filled.min_p.unwrap_or(0.0),
            repeat_penalty: filled.repeat_penalty.unwrap_or(1.0),
            repeat_window: self.repeat_window.or(defaults.repeat_window).unwrap_or(usize::MAX),
            presence_penalty: filled.presence_penalty.unwrap_or(0.0),
            frequency_penalty: filled.frequency_penalty.unwrap_or(0.0),
            seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(())),
        })
    }

    /// The stop strings of a reply.
    pub(crate) fn stop_strings(&self, config: &GenerationConfig) -> Result<Vec<String>> {
        let stop = if self.stop.is_empty() && !self.ignore_eos { &config.stop_strings } else { &self.stop };
        let filled = Self { stop: stop.clone(), ..Self::default() };
        filled
            .validate()
            .map_err(|cause| error!(Model, "in the model's `stop_strings`, {cause}; set your own").public())?;
        Ok(filled.stop)
    }
}

fn check_texts(texts: &[String], kind: &str) -> Result<()> {
    ensure!(texts.len() <= MAX_STOPS, InvalidInput, "there may be at most {MAX_STOPS} {kind}s");
    let fits = |text: &String| (1..=MAX_STOP_BYTES).contains(&text.len());
    ensure!(texts.iter().all(fits), InvalidInput, "a {kind} must have from 1 to {MAX_STOP_BYTES} bytes");
    Ok(())
}

/// Refuses to sample in another way than the model's files ask for. A request that `has_chain` has its own order.
pub(crate) fn check_samplers(sampling: &SamplingParams, has_chain: bool, config: &GenerationConfig) -> Result<()> {
    if sampling.is_greedy() {
        return Ok(());
    }
    let remedy = "set the temperature to 0, or remove that key";
    if let Some(setting) = &config.unsupported_sampler {
        return Err(error!(Model, "the model's sampling is not supported, since {setting}; {remedy}").public());
    }
    let Some(order) = config.sampler_order.as_ref().filter(|_| !has_chain) else { return Ok(()) };
    let ours = [
        ("penalties", sampling.has_penalties()),
        ("temperature", sampling.temperature != 1.0),
        ("top_k", sampling.top_k > 0),
        ("top_p", sampling.top_p < 1.0),
        ("min_p", sampling.min_p > 0.0),
    ];
    let active = Vec::from_iter(ours.into_iter().filter_map(|(name, is_active)| is_active.then_some(name)));
    let place = |name: &str| order.iter().position(|listed| listed == name);
    for (index, &first) in active.iter().enumerate() {
        // The temperature changes no token's rank, so top-k may come on either side of it.
        let is_in_order = |&later: &&str| place(first) < place(later) || (first, later) == ("temperature", "top_k");
        if place(first).is_none() || !active[index + 1..].iter().all(is_in_order) {
            let error = error!(
                Model,
                "the model's sampling order, `general.sampling.sequence` in the GGUF file, differs from the supported order, which is {}; {remedy}",
                active.join(";")
            );
            return Err(error.public());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_filled_from_the_model() {
        let silent = SamplingDefaults::default();
        let qwen = SamplingDefaults { do_sample: Some(true), temperature: Some(0.6), top_k: Some(20), ..silent };
        let resolve = |settings: Settings, defaults| settings.sampling(defaults).map(|s| (s.temperature, s.top_k));
        assert_eq!(resolve(Settings::default(), &silent).unwrap(), (0.0, 0));
        assert_eq!(resolve(Settings::default(), &qwen).unwrap(), (0.6, 20));
        assert_eq!(
            resolve(Settings { temperature: Some(0.0), top_k: Some(0), ..Settings::default() }, &qwen).unwrap(),
            (0.0, 0)
        );
        assert_eq!(resolve(Settings { top_k: Some(5), ..Settings::default() }, &silent).unwrap(), (1.0, 5));
        let greedy = SamplingDefaults { do_sample: Some(false), ..qwen };
        assert_eq!(resolve(Settings::default(), &greedy).unwrap().0, 0.0);
        let broken = SamplingDefaults { top_p: Some(3.0), ..qwen };
        assert!(resolve(Settings::default(), &broken).unwrap_err().to_string().contains("default top-p"));
    }
}
