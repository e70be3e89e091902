//! Reads keyword arguments, which come as a JSON object, into the library's settings. They have the names of its fields.

use std::{collections::HashMap, path::PathBuf, time::Duration};

use serde_json::{Map, Value};
use tokenmill::{
    CoreMlPrefill, CoreMlUnits, Device, Draft, EmbedSettings, Grammar, Kv, LoadOptions, Lora, Quant, RerankSettings,
    Result, Settings, SpeechSettings,
};

use crate::error::invalid;

/// The arguments that have yet to be read. One that is `None` counts as absent.
pub struct Arguments {
    given: Map<String, Value>,
    known: Vec<&'static str>,
}

/// The argument of this name, as the type that the context asks for.
macro_rules! take {
    ($arguments:expr, $name:expr) => {
        $arguments.take($name, serde_json::from_value)?
    };
}
pub(crate) use take;

/// Sets each of these fields for which there is an argument.
macro_rules! set {
    ($target:expr, $arguments:expr, $($field:ident),+) => {$(
        if let Some(value) = take!($arguments, stringify!($field)) {
            $target.$field = value;
        }
    )+};
}
pub(crate) use set;

impl Arguments {
    pub fn parse(json: &str) -> Result<Self> {
        let given =
            serde_json::from_str(json).map_err(|cause| invalid(format!("the arguments are not valid: {cause}")))?;
        Ok(Self { given, known: Vec::new() })
    }

    pub fn take<T>(&mut self, name: &'static str, read: fn(Value) -> serde_json::Result<T>) -> Result<Option<T>> {
        self.known.push(name);
        let value = self.given.remove(name).filter(|value| !value.is_null());
        value.map(read).transpose().map_err(|cause| invalid(format!("`{name}` has an {cause}")))
    }

    /// An argument that is one of a few words.
    fn word<T: Copy>(&mut self, name: &'static str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(given): Option<String> = take!(self, name) else { return Ok(None) };
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(&given));
        found.map(|&(_, choice)| Some(choice)).ok_or_else(|| {
            let words = Vec::from_iter(choices.iter().map(|&(word, _)| word)).join(", ");
            invalid(format!("`{name}` is {given:?}; use one of: {words}"))
        })
    }

    /// Fails if any argument was not read.
    pub fn finish<T>(mut self, result: T) -> Result<T> {
        self.known.sort_unstable();
        match self.given.keys().next() {
            Some(name) => {
                Err(invalid(format!("there is no argument `{name}`; these exist: {}", self.known.join(", "))))
            }
            None => Ok(result),
        }
    }
}

pub fn load_options(json: &str) -> Result<LoadOptions> {
    let mut arguments = Arguments::parse(json)?;
    let mut options = LoadOptions::default();
    set!(
        options,
        arguments,
        gpu_layers,
        gpu_adapter,
        gpu_kernels,
        batch_invariant,
        threads,
        kernels,
        context,
        parallel
    );
    set!(options, arguments, cache_memory, cache_dir, cache_dir_size, draft_tokens, memory, tokenizer, chat_template);
    set!(options, arguments, mmproj, image_tokens, models_dirs, offline, private_prompts, throughput_mode);

    let devices = [("auto", Device::Auto), ("cpu", Device::Cpu), ("gpu", Device::Gpu)];
    options.device = arguments.word("device", &devices)?.unwrap_or_default();
    let quants =
        [("q8", Quant::Q8), ("q4", Quant::Q4), ("q4_k", Quant::Q4K), ("q5_k", Quant::Q5K), ("q6_k", Quant::Q6K)];
    options.quant = arguments.word("quant", &quants)?;
    options.kv = arguments.word("kv", &[("f16", Kv::F16), ("q8", Kv::Q8)])?.unwrap_or_default();
    let units = [
        ("ane", CoreMlUnits::NeuralEngine),
        ("all", CoreMlUnits::All),
        ("gpu", CoreMlUnits::Gpu),
        ("cpu", CoreMlUnits::Cpu),
    ];
    options.coreml_units = arguments.word("coreml_units", &units)?;
    let prefills = [
        ("auto", CoreMlPrefill::Auto),
        ("batch", CoreMlPrefill::Batch),
        ("pad", CoreMlPrefill::Pad),
        ("single", CoreMlPrefill::Single),
    ];
    options.coreml_prefill = arguments.word("coreml_prefill", &prefills)?.unwrap_or_default();

    let draft: Option<String> = take!(arguments, "draft");
    options.draft = match draft.as_deref() {
        None | Some("auto") => Draft::Auto,
        Some("none") => Draft::None,
        Some("ngram") => Draft::Ngram,
        Some("mtp") => Draft::Mtp,
        Some(model) => Draft::Model(model.into()),
    };
    let adapters: Option<Vec<(PathBuf, f32, Option<String>)>> = take!(arguments, "lora");
    for (path, scale, name) in adapters.unwrap_or_default() {
        options.lora.push(name.into_iter().fold(Lora::new(path).with_scale(scale), Lora::with_name));
    }
    arguments.finish(options)
}

/// Reads the arguments that are about the reply, and leaves those about the prompt.
pub fn settings(arguments: &mut Arguments) -> Result<Settings> {
    let mut settings = Settings::default();
    set!(settings, arguments, temperature, top_k, top_p, min_p, typical_p, top_n_sigma, xtc_probability, xtc_threshold);
    set!(settings, arguments, samplers, repeat_penalty, repeat_window, presence_penalty, frequency_penalty, seed);
    set!(settings, arguments, dry_multiplier, dry_base, dry_allowed_length, dry_window, dry_sequence_breakers);
    set!(settings, arguments, allowed_token_ids, max_tokens, min_tokens, max_thinking_tokens, lenient_schema);
    set!(settings, arguments, prompt_logprobs, stop, stop_token_ids, keep_stop_string, min_indent, ignore_eos);
    set!(settings, arguments, keep_special_tokens, forget, cache_salt);
    settings.json_schema = take!(arguments, "schema");
    settings.log_probabilities = take!(arguments, "logprobs");

    let biases: Option<HashMap<u32, f32>> = take!(arguments, "logit_bias");
    settings.logit_bias = biases.into_iter().flatten().collect();
    let seconds: Option<f64> = take!(arguments, "time_limit");
    let limit = seconds.map(Duration::try_from_secs_f64).transpose();
    settings.time_limit = limit.map_err(|_| invalid("`time_limit` must be a number of seconds, from 0 up"))?;

    let grammar: Option<String> = take!(arguments, "grammar");
    let regex: Option<String> = take!(arguments, "regex");
    let choices: Option<Vec<String>> = take!(arguments, "choices");
    settings.grammar = match (grammar, regex, choices) {
        (None, None, None) => None,
        (Some(grammar), None, None) => Some(Grammar::new(&grammar)?),
        (None, Some(regex), None) => Some(Grammar::regex(&regex)?),
        (None, None, Some(choices)) => Some(Grammar::choice(&choices)?),
        _ => return Err(invalid("give only one of `grammar`, `regex` and `choices`")),
    };
    Ok(settings)
}

pub fn embed_settings(json: &str) -> Result<EmbedSettings> {
    let mut arguments = Arguments::parse(json)?;
    let mut settings = EmbedSettings::default();
    set!(settings, arguments, prompt_name, input_type, dimensions, truncate);
    arguments.finish(settings)
}

pub fn rerank_settings(json: &str) -> Result<RerankSettings> {
    let mut arguments = Arguments::parse(json)?;
    let mut settings = RerankSettings::default();
    set!(settings, arguments, instruction, truncate, max_document_tokens);
    arguments.finish(settings)
}

pub fn speech_settings(json: &str) -> Result<SpeechSettings> {
    let mut arguments = Arguments::parse(json)?;
    let mut settings = SpeechSettings::default();
    set!(
        settings,
        arguments,
        language,
        prompt,
        translate,
        temperature,
        no_fallback,
        word_timestamps,
        max_tokens,
        track
    );
    arguments.finish(settings)
}
