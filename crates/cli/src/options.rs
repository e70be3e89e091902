//! The options that several commands share.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use clap::{
    Args, ValueEnum,
    builder::{BoolishValueParser, PathBufValueParser, TypedValueParser},
};
use tokenmill::{
    Chat, CoreMlPrefill, CoreMlUnits, DEFAULT_MODEL, Device, Draft, Grammar, Kv, LoadOptions, Lora, Message, Model,
    ModelInfo, Quant, Settings,
};
use tokenmill_core::{ensure, error};
use tokenmill_models::{parse_object, read_text};

use crate::{
    failure::Outcome,
    output::{self, note},
};

const MODEL_HELP: &str = "A GGUF or APR file, a Hugging Face folder, an ANEMLL bundle, a name from `tokenmill list`, or a \
                          hub name: owner/name, or owner/name:QUANT to pick a GGUF file";

/// Adds the default to the help of `--model`. clap is not given it, since commands ask whether a model was named.
pub fn with_default_model(help: &str) -> String {
    format!("{help} [default: {DEFAULT_MODEL}]")
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    #[arg(short, long, help = with_default_model(MODEL_HELP))]
    pub model: Option<PathBuf>,
    #[command(flatten)]
    source: SourceArgs,
}

/// Where models are looked for.
#[derive(Args, Clone, PartialEq)]
#[command(next_help_heading = "Model")]
pub struct SourceArgs {
    /// A folder of models, which then go by their names; may be repeated
    #[arg(long, value_name = "DIR")]
    pub models_dir: Vec<PathBuf>,
    /// Never use the network; a hub name must already be downloaded
    #[arg(long)]
    offline: bool,
}

impl SourceArgs {
    /// Options that show the progress of any download.
    pub fn options(&self) -> LoadOptions {
        let mut options = LoadOptions::default();
        options.models_dirs.clone_from(&self.models_dir);
        options.offline = self.offline;
        options.on_download(output::download_progress());
        options.on_warning(|warning| output::warn(&[warning.into()]));
        options
    }
}

#[derive(Args, Clone, PartialEq)]
#[command(next_help_heading = "Model")]
pub struct TokenizerArgs {
    /// A tokenizer to use in place of the model's own, or because it has none: a tokenizer.json, or another model
    #[arg(long, value_name = "PATH")]
    tokenizer: Option<PathBuf>,
}

impl TokenizerArgs {
    pub fn apply(&self, mut options: LoadOptions) -> LoadOptions {
        options.tokenizer.clone_from(&self.tokenizer);
        options
    }
}

impl ModelArgs {
    pub fn path(&self) -> &Path {
        self.model.as_deref().unwrap_or(Path::new(DEFAULT_MODEL))
    }

    pub fn options(&self) -> LoadOptions {
        self.source.options()
    }
}

/// Reads a number of bytes such as `500M` or `1.5GiB`. The units are powers of 1,024.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim();
    // The parser needs a digit before a decimal point.
    let zero = if matches!(text.as_bytes(), [b'.', b'0'..=b'9', ..]) { "0" } else { "" };
    let parser = parse_size::Config::new().with_binary();
    parser.parse_size(format!("{zero}{text}")).map_err(|_| "write a size such as 500M or 2G".into())
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum DeviceName {
    Auto,
    Cpu,
    Gpu,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum UnitsName {
    Ane,
    All,
    Gpu,
    Cpu,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum PrefillName {
    Auto,
    Batch,
    Pad,
    Single,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum QuantName {
    #[value(alias = "q8_0")]
    Q8,
    #[value(alias = "q4_0")]
    Q4,
    #[value(name = "q4_k", alias = "q4_k_m")]
    Q4K,
    #[value(name = "q5_k", alias = "q5_k_m")]
    Q5K,
    #[value(name = "q6_k")]
    Q6K,
}

impl From<QuantName> for Quant {
    fn from(name: QuantName) -> Self {
        match name {
            QuantName::Q8 => Self::Q8,
            QuantName::Q4 => Self::Q4,
            QuantName::Q4K => Self::Q4K,
            QuantName::Q5K => Self::Q5K,
            QuantName::Q6K => Self::Q6K,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum KvName {
    F16,
    Q8,
}

/// Parses `--draft`, the proposer for speculative decoding.
/// A draft model that is named like a keyword can be given as `./mtp`.
fn draft(name: PathBuf) -> Draft {
    match name.to_string_lossy().to_ascii_lowercase().as_str() {
        "auto" => Draft::Auto,
        "none" => Draft::None,
        "ngram" => Draft::Ngram,
        "mtp" => Draft::Mtp,
        _ => Draft::Model(name),
    }
}

/// Parses `--lora [NAME=]PATH[:SCALE]`. A path that exists is taken whole, whatever signs it has.
fn lora(given: PathBuf) -> Lora {
    let Some(text) = given.to_str().filter(|_| !given.exists()) else { return Lora::new(given) };
    let (name, path, scale) = split_lora(text, Path::new(""));
    let lora = Lora::new(path).with_scale(scale.unwrap_or(1.0));
    name.into_iter().fold(lora, Lora::with_name)
}

/// The name, the path and the scale in such a value. The path is relative to `folder`.
pub fn split_lora<'a>(text: &'a str, folder: &Path) -> (Option<&'a str>, &'a str, Option<f32>) {
    let is_path = |text: &str| folder.join(text).exists();
    let scaled =
        text.rsplit_once(':').filter(|_| !is_path(text)).and_then(|(rest, scale)| Some((rest, scale.parse().ok()?)));
    let (rest, scale) = scaled.map_or((text, None), |(rest, scale)| (rest, Some(scale)));
    match rest.split_once('=').filter(|(name, _)| !name.is_empty() && !is_path(rest)) {
        Some((name, path)) => (Some(name), path, scale),
        None => (None, rest, scale),
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct LoadArgs {
    #[command(flatten)]
    pub model_args: ModelArgs,
    #[command(flatten)]
    running: RuntimeArgs,
}

#[derive(Args, Clone, PartialEq)]
#[command(next_help_heading = "Model")]
pub struct RuntimeArgs {
    #[command(flatten)]
    tokenizer: TokenizerArgs,
    /// Quantize a float model while loading, for speed: q8 loses least, and q4_k is the usual choice for 4 bits
    #[arg(long, ignore_case = true)]
    quant: Option<QuantName>,
    /// A LoRA adapter: a PEFT folder, a GGUF adapter or a hub name; may be repeated. For requests to `serve` and `batch`,
    /// each is a model that they can name
    #[arg(long, aliases = ["lora-scaled", "lora-modules"], value_name = "[NAME=]PATH[:SCALE]")]
    #[arg(value_parser = PathBufValueParser::new().map(lora))]
    pub lora: Vec<Lora>,
    /// The most tokens in a prompt and its reply [default: what the model was trained for]
    #[arg(short, long, alias = "ctx-size", value_name = "N")]
    context: Option<usize>,
    /// What guesses tokens ahead, which speeds up a reply and never changes it: auto (whatever pays), none, ngram (the prompt
    /// and the reply), mtp (the head of Qwen3.5, or Gemma 4's drafter), or a smaller model with the same vocabulary [default: auto]
    #[arg(long, value_name = "KIND|MODEL", value_parser = PathBufValueParser::new().map(draft))]
    draft: Option<Draft>,
    /// The vision tower of a GGUF model [default: the mmproj file beside it, or in its repository on the hub]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// The most tokens for one image; a larger one is scaled down, and is read sooner [default: the model's own limit]
    #[arg(long, alias = "image-max-tokens", value_name = "N")]
    image_tokens: Option<usize>,
    /// The most resident memory, such as 500M; weights that do not fit are streamed from disk [default: what is available]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,
    /// How keys and values are kept: q8 takes half the memory, and is faster in long contexts [default: f16]
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    kv: Option<KvName>,
    /// Where to run: auto takes a GPU that proves right and faster in a short trial, once [default: auto, or gpu with any --gpu option]
    #[arg(long, ignore_case = true)]
    device: Option<DeviceName>,
    /// Run the last N layers on the GPU, and the others on the CPU [default: all, or with auto as many as fit]
    #[arg(long, alias = "n-gpu-layers", value_name = "N")]
    gpu_layers: Option<usize>,
    /// Which GPU to use, by its number in `tokenmill inspect` [default: 0, the best]
    #[arg(long, value_name = "N")]
    gpu_adapter: Option<usize>,
    /// Force the GPU's kernels: plain, or any of subgroups,dot,f16,matrices [default: the best in a trial]
    #[arg(long, value_name = "LIST")]
    gpu_kernels: Option<String>,
    /// Have a GPU give the same bits in any batch, as the CPU does, even if that slows prefill by more than 10%
    #[arg(long, value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    batch_invariant: Option<bool>,
    /// CPU threads [default: one per physical core]
    #[arg(short, long, value_name = "N")]
    threads: Option<usize>,
    /// Force a set of CPU kernels, such as avx2 or portable [default: the best that this CPU has]
    #[arg(long, value_name = "NAME")]
    kernels: Option<String>,
    /// What runs a Core ML bundle on a Mac [default: ane, the Neural Engine]
    #[arg(long, value_name = "UNITS", ignore_case = true)]
    coreml_units: Option<UnitsName>,
    /// How a Core ML bundle reads a prompt: in whole batches, in padded ones, or token by token [default: auto]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    coreml_prefill: Option<PrefillName>,
}

impl RuntimeArgs {
    /// Adds these arguments to `options`, and sets them up for one request at a time.
    pub fn options(&self, options: LoadOptions) -> LoadOptions {
        let mut options = self.tokenizer.apply(options);
        options.gpu_layers = self.gpu_layers;
        options.gpu_adapter = self.gpu_adapter;
        options.gpu_kernels.clone_from(&self.gpu_kernels);
        options.batch_invariant = self.batch_invariant.unwrap_or_default();
        let names_gpu = self.gpu_layers > Some(0) || self.gpu_adapter.is_some() || self.gpu_kernels.is_some();
        options.device = match self.device.unwrap_or(if names_gpu { DeviceName::Gpu } else { DeviceName::Auto }) {
            DeviceName::Auto => Device::Auto,
            DeviceName::Cpu => Device::Cpu,
            DeviceName::Gpu => Device::Gpu,
        };
        options.quant = self.quant.map(Quant::from);
        options.lora.clone_from(&self.lora);
        // As in llama.cpp, 0 asks for the default.
        options.context = self.context.filter(|&context| context > 0);
        options.threads = self.threads;
        options.parallel = Some(1);
        options.coreml_units = self.coreml_units.map(|units| match units {
            UnitsName::Ane => CoreMlUnits::NeuralEngine,
            UnitsName::All => CoreMlUnits::All,
            UnitsName::Gpu => CoreMlUnits::Gpu,
            UnitsName::Cpu => CoreMlUnits::Cpu,
        });
        options.coreml_prefill = match self.coreml_prefill.unwrap_or(PrefillName::Auto) {
            PrefillName::Auto => CoreMlPrefill::Auto,
            PrefillName::Batch => CoreMlPrefill::Batch,
            PrefillName::Pad => CoreMlPrefill::Pad,
            PrefillName::Single => CoreMlPrefill::Single,
        };
        options.draft = self.draft.clone().unwrap_or_default();
        options.mmproj.clone_from(&self.mmproj);
        options.image_tokens = self.image_tokens;
        options.memory = self.memory;
        options.kv = match self.kv.unwrap_or(KvName::F16) {
            KvName::F16 => Kv::F16,
            KvName::Q8 => Kv::Q8,
        };
        options.kernels.clone_from(&self.kernels);
        options
    }
}

impl LoadArgs {
    pub fn path(&self) -> &Path {
        self.model_args.path()
    }

    pub fn options(&self) -> LoadOptions {
        self.running.options(self.model_args.options())
    }

    /// The options for a command that does no speculative decoding. `reason` explains that if `--draft` was given.
    pub fn without_drafts(&self, reason: &str) -> Outcome<LoadOptions> {
        let mut options = self.options();
        ensure!(matches!(options.draft, Draft::Auto | Draft::None), InvalidInput, "{reason}; drop --draft");
        options.draft = Draft::None;
        Ok(options)
    }

    /// Loads the model, and returns it with the time that loading took.
    pub fn load(&self, options: &LoadOptions) -> Outcome<(Model, Duration)> {
        let started = Instant::now();
        let model = Model::load_with(self.path(), options)?;
        let time = started.elapsed();
        announce(model.info());
        Ok((model, time))
    }
}

/// Prints the warnings of a model that has just loaded and, if a GPU was in question, its device.
pub fn announce(info: &ModelInfo) {
    output::warn(&output::warnings_of(info));
    if info.gpu.is_some() || info.slower_gpu.is_some() {
        note!("Running on {}", hardware_and_reason(info));
    }
}

pub fn hardware_and_reason(info: &ModelInfo) -> String {
    format!("{}, since {}", hardware(info), info.device_reason)
}

/// Describes a model's device, with its kernels and its threads or GPU layers.
pub fn hardware(info: &ModelInfo) -> String {
    let ModelInfo { device, kernels, threads, gpu_layers, layers, .. } = info;
    match &info.gpu {
        None => format!("{device} ({kernels}, {threads} threads)"),
        Some(gpu) => {
            let bits = if gpu.is_batch_invariant { "" } else { "; not batch-invariant" };
            format!("{device} ({gpu_layers} of {layers} layers on {}; {kernels}, {}{bits})", gpu.name, gpu.kernels)
        }
    }
}

#[derive(Args, PartialEq)]
#[command(next_help_heading = "Cache")]
pub struct CacheArgs {
    /// Keep computed prefixes in this folder, so that a long prompt is read only once
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that the folder may hold; what was used longest ago goes first [default: 10G]
    #[arg(long, value_name = "SIZE", value_parser = size, requires = "cache_dir")]
    cache_size: Option<u64>,
}

impl CacheArgs {
    pub fn apply(&self, options: &mut LoadOptions) {
        options.cache_dir.clone_from(&self.cache_dir);
        options.cache_dir_size = self.cache_size;
    }
}

#[derive(Args)]
#[command(next_help_heading = "Prompt")]
pub struct PromptArgs {
    /// Instructions for the model, such as "Answer in one sentence."
    #[arg(long, alias = "system-prompt", value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Have the model think before it answers; its thoughts go to stderr
    #[arg(long, conflicts_with = "no_think")]
    think: bool,
    /// Have the model answer without thinking first
    #[arg(long)]
    no_think: bool,
    /// A Jinja file to use in place of the model's chat template
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
}

impl PromptArgs {
    pub fn apply(&self, mut chat: Chat) -> Chat {
        chat.messages.splice(..0, self.system.iter().map(Message::system));
        chat.think = (self.think || self.no_think).then_some(self.think);
        chat
    }
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Sampling (defaults come from the model; greedy if it gives none)")]
pub struct SamplingArgs {
    /// How adventurous to be: 0 always takes the likeliest token, and 0.7 is typical
    #[arg(long, visible_alias = "temp", value_name = "T")]
    temperature: Option<f32>,
    /// Choose among only the K likeliest tokens; 0 is no limit
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Choose among the likeliest tokens that add up to probability P, from 0 to 1
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Leave out tokens less than P times as likely as the likeliest, from 0 to 1
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, discourage tokens that have already appeared
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// The same seed gives the same reply [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the reply after N tokens; -1 is no limit [default: the model's own limit, or when the context is full]
    #[arg(short = 'n', long, aliases = ["n-predict", "predict"], value_name = "N", value_parser = token_limit, help_heading = "Ending")]
    max_tokens: Option<usize>,
    /// End the reply just before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Ending")]
    stop: Vec<String>,
    /// Carry on when the model wants to stop
    #[arg(long, help_heading = "Ending")]
    ignore_eos: bool,
    /// Show the special tokens in the reply, such as <|im_start|>; the one that ends it is never shown
    #[arg(long, visible_alias = "special", help_heading = "Ending")]
    keep_special_tokens: bool,
    /// Answer with JSON that follows the JSON Schema in this file; {"type": "object"} allows any object
    #[arg(long, value_name = "FILE", help_heading = "Ending")]
    pub json_schema: Option<PathBuf>,
    /// Answer with text that follows a grammar in GBNF or Lark: a file, or the grammar itself
    #[arg(
        long,
        alias = "grammar-file",
        value_name = "FILE|TEXT",
        conflicts_with = "json_schema",
        help_heading = "Ending"
    )]
    pub grammar: Option<PathBuf>,
}

/// Reads a limit on a reply. As in llama.cpp and Ollama, -1 and -2 mean that there is none.
pub fn token_limit(text: &str) -> Result<usize, String> {
    match text {
        "-1" | "-2" => Ok(usize::MAX),
        _ => text
            .parse()
            .ok()
            .filter(|&count| count > 0)
            .ok_or("max-tokens must be at least 1, or -1 for no limit".into()),
    }
}

/// llama.cpp's `--grammar` takes the text itself. It is told from a path by its first rule.
fn grammar(given: &Path) -> tokenmill::Result<(Grammar, String)> {
    let is_text = |text: &&str| !given.exists() && (text.contains("::=") || text.contains("start:"));
    match given.to_str().filter(is_text) {
        Some(text) => Ok((Grammar::new(text)?, text.to_owned())),
        None => {
            let text = read_text(given)?;
            Ok((Grammar::new(&text).map_err(|error| error.in_file(given))?, text))
        }
    }
}

impl SamplingArgs {
    pub fn settings(&self) -> Outcome<Settings> {
        Ok(self.settings_and_grammar_text()?.0)
    }

    pub fn settings_and_grammar_text(&self) -> Outcome<(Settings, Option<String>)> {
        let mut settings = Settings::default();
        settings.temperature = self.temperature;
        settings.top_k = self.top_k;
        settings.top_p = self.top_p;
        settings.min_p = self.min_p;
        settings.repeat_penalty = self.repeat_penalty;
        settings.seed = self.seed;
        settings.max_tokens = self.max_tokens;
        settings.stop.clone_from(&self.stop);
        settings.ignore_eos = self.ignore_eos;
        settings.keep_special_tokens = self.keep_special_tokens;
        if let Some(path) = &self.json_schema {
            let schema = parse_object(&read_text(path)?)
                .map_err(|problem| error!(InvalidInput, "{} {problem}; write a JSON Schema in it", path.display()))?;
            settings.json_schema = Some(schema);
        }
        let (grammar, grammar_text) = self.grammar.as_deref().map(grammar).transpose()?.unzip();
        settings.grammar = grammar;
        settings.validate()?;
        Ok((settings, grammar_text))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_are_read_as_people_write_them() {
        let sizes =
            ["0", "4096", "2k", "500M", "1.5 GiB", "1gb", "-1M", "M", "5X", "inf"].map(|text| super::size(text).ok());
        assert_eq!(sizes[..6], [0, 4096, 2048, 500 << 20, 3 << 29, 1 << 30].map(Some));
        assert_eq!(sizes[6..], [None; 4]);
    }

    #[test]
    fn every_spelling_of_a_unit_is_a_power_of_1024() {
        for (letter, bytes) in [("K", 1 << 10), ("M", 1 << 20), ("G", 1 << 30), ("T", 1 << 40)] {
            for unit in [letter.to_owned(), format!("{letter}B"), format!("{letter}iB")] {
                assert_eq!(super::size(&format!("1{unit}")), Ok(bytes), "{unit}");
                assert_eq!(super::size(&format!(" .5 {} ", unit.to_lowercase())), Ok(bytes / 2), "{unit}");
            }
        }
        for text in ["", ".", ".G", "1.2.3G", "99999999T"] {
            assert!(super::size(text).is_err(), "{text}");
        }
    }
}
