//! Reads the file of `serve --config`, which has a table `[models.NAME]` for each model.
//!
//! A table's keys are the flags of the command line, so they are parsed as those are.

use std::path::{Path, PathBuf};

use clap::{Arg, Args, Command, FromArgMatches};
use tokenmill::{Result, Settings};
use tokenmill_core::{ensure, error};
use tokenmill_models::read_text;
use tokenmill_server::{KeepAlive, ModelSpec, RequestDefaults, name_matches};
use toml::{Table, Value};

use super::models::ModelListArgs;
use crate::options::{self, RuntimeArgs};

/// The keys that may hold a path, which is then relative to the file.
const PATH_KEYS: [&str; 4] = ["model", "draft", "tokenizer", "chat-template"];

const FILE_EXTENSIONS: [&str; 4] = ["gguf", "apr", "safetensors", "json"];

/// The keys that are true or false.
const SWITCH_KEYS: [&str; 1] = ["batch-invariant"];

/// These are for the whole process.
const SHARED_KEYS: [&str; 2] = ["memory", "threads"];

pub struct ServeConfig {
    pub models: Vec<ModelSpec>,
    /// Whether the other models on the machine are served too.
    pub discovers: bool,
}

/// The keys of a model's table, beside those of [`RuntimeArgs`].
#[derive(Args)]
struct ModelKeys {
    #[arg(long)]
    model: Option<PathBuf>,
    #[arg(long)]
    chat_template: Option<PathBuf>,
    #[arg(long)]
    parallel: Option<usize>,
    #[arg(long, value_parser = options::size)]
    cache_memory: Option<u64>,
    #[arg(long)]
    keep_alive: Option<KeepAlive>,
    #[arg(long)]
    system: Option<String>,
    #[arg(long)]
    temperature: Option<f32>,
    #[arg(long)]
    top_k: Option<usize>,
    #[arg(long)]
    top_p: Option<f32>,
    #[arg(long)]
    min_p: Option<f32>,
    #[arg(long)]
    repeat_penalty: Option<f32>,
    #[arg(long)]
    presence_penalty: Option<f32>,
    #[arg(long)]
    frequency_penalty: Option<f32>,
    #[arg(long)]
    seed: Option<u64>,
    #[arg(long)]
    stop: Vec<String>,
    #[arg(long, value_parser = options::token_limit)]
    max_tokens: Option<usize>,
}

impl ModelKeys {
    fn defaults(self) -> Result<RequestDefaults> {
        let mut settings = Settings::default();
        settings.temperature = self.temperature;
        settings.top_k = self.top_k;
        settings.top_p = self.top_p;
        settings.min_p = self.min_p;
        settings.repeat_penalty = self.repeat_penalty;
        settings.presence_penalty = self.presence_penalty;
        settings.frequency_penalty = self.frequency_penalty;
        settings.seed = self.seed;
        settings.stop = self.stop;
        settings.max_tokens = self.max_tokens;
        settings.validate()?;
        Ok(RequestDefaults { system: self.system, settings })
    }
}

/// What a model gets from the command line unless its table says otherwise.
struct Inherited<'a> {
    args: &'a ModelListArgs,
    parallel: usize,
    keep_alive: KeepAlive,
    /// The folder of the file.
    folder: &'a Path,
}

impl ServeConfig {
    pub fn read(path: &Path, args: &ModelListArgs, parallel: usize, keep_alive: KeepAlive) -> Result<Self> {
        let text = read_text(path)?;
        let inherited = Inherited { args, parallel, keep_alive, folder: path.parent().unwrap_or(path) };
        Self::parse(&text, &inherited).map_err(|error| error.in_file(path))
    }

    fn parse(text: &str, inherited: &Inherited) -> Result<Self> {
        let file: Table = text.parse().map_err(|cause: toml::de::Error| {
            let before = cause.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count() + 1;
            error!(InvalidInput, "line {line} is not TOML ({}); correct it", cause.message().trim_end())
        })?;
        let mut config = Self { models: Vec::new(), discovers: true };
        for (key, value) in &file {
            match (key.as_str(), value) {
                ("discover", Value::Boolean(discovers)) => config.discovers = *discovers,
                ("models", Value::Table(models)) => {
                    for (name, table) in models {
                        let spec = read_model(name, table, inherited);
                        config.add(spec.map_err(|error| error.prepend(&format!("model `{name}`: ")))?)?;
                    }
                }
                _ => {
                    let expected = "write `discover = true` or `false`, and a table `[models.NAME]` for each model";
                    return Err(error!(InvalidInput, "`{key}` is not understood; {expected}"));
                }
            }
        }
        Ok(config)
    }

    fn add(&mut self, spec: ModelSpec) -> Result<()> {
        let is_same =
            |other: &ModelSpec| name_matches(&other.name, &spec.name) || name_matches(&spec.name, &other.name);
        ensure!(!self.models.iter().any(is_same), InvalidInput, "two models are called `{}`; rename one", spec.name);
        self.models.push(spec);
        Ok(())
    }
}

fn read_model(name: &str, table: &Value, inherited: &Inherited) -> Result<ModelSpec> {
    ensure!(
        !name.trim().is_empty() && !name.contains(char::is_control),
        InvalidInput,
        "that cannot be a name; use letters, digits and punctuation"
    );
    let table = table.as_table().ok_or_else(|| error!(InvalidInput, "it is no table; write `[models.{name}]`"))?;
    let command = ModelKeys::augment_args(RuntimeArgs::augment_args(Command::new("").no_binary_name(true)));
    let flags = as_flags(table, &command, inherited.folder)?;
    let invalid = |cause: clap::Error| {
        // The message starts with one paragraph about the flag, and goes on to the usage of a command.
        let text = cause.to_string();
        let problem = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        error!(InvalidInput, "{}", Vec::from_iter(problem.split_whitespace()).join(" "))
    };
    let matches = command.try_get_matches_from(flags).map_err(invalid)?;
    let mut running = inherited.args.running.clone();
    running.update_from_arg_matches(&matches).map_err(invalid)?;
    let keys = ModelKeys::from_arg_matches(&matches).map_err(invalid)?;

    let mut options = inherited.args.server_options_with(&running, keys.parallel.unwrap_or(inherited.parallel));
    options.chat_template.clone_from(&keys.chat_template);
    options.cache_memory = keys.cache_memory.or(options.cache_memory);
    let model = keys.model.clone().unwrap_or_else(|| expand_path("model", name, inherited.folder).into());
    let keep_alive = keys.keep_alive.unwrap_or(inherited.keep_alive);
    Ok(ModelSpec::new(name.to_owned(), model, options, keys.defaults()?, keep_alive))
}

fn as_flags(table: &Table, command: &Command, folder: &Path) -> Result<Vec<String>> {
    let known =
        Vec::from_iter(command.get_arguments().filter_map(Arg::get_long).filter(|it| !SHARED_KEYS.contains(it)));
    let mut flags = Vec::new();
    for (key, value) in table {
        let flag = key.replace('_', "-");
        ensure!(!value.is_table(), InvalidInput, "`{key}` is a table; put quotes around a name that has a dot");
        ensure!(!SHARED_KEYS.contains(&&*flag), InvalidInput, "all models share `{key}`; give --{flag} instead");
        ensure!(
            known.contains(&&*flag),
            InvalidInput,
            "`{key}` is unknown; use one of: {}",
            known.join(", ").replace('-', "_")
        );
        for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            let text = match value {
                Value::String(path) if PATH_KEYS.contains(&&*flag) => expand_path(&flag, path, folder),
                Value::String(text) if flag == "lora" => expand_lora(text, folder),
                Value::String(text) => text.clone(),
                Value::Integer(number) => number.to_string(),
                Value::Float(number) => number.to_string(),
                Value::Boolean(is_on) if SWITCH_KEYS.contains(&&*flag) => is_on.to_string(),
                _ => return Err(error!(InvalidInput, "`{key}` is a {}; write a string or a number", value.type_str())),
            };
            flags.push(format!("--{flag}={text}"));
        }
    }
    Ok(flags)
}

/// Makes the path in a value of `--lora` absolute.
fn expand_lora(text: &str, folder: &Path) -> String {
    let (name, path, scale) = options::split_lora(text, folder);
    let name = name.map(|name| format!("{name}=")).unwrap_or_default();
    format!("{name}{}:{}", expand_path("lora", path, folder), scale.unwrap_or(1.0))
}

/// Makes a path absolute, so that it never depends on the working directory. Anything else may be a model's name, and is
/// left as it is.
fn expand_path(flag: &str, text: &str, folder: &Path) -> String {
    let under_home = text.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    let extension = Path::new(text).extension().unwrap_or_default();
    let is_path = flag == "chat-template"
        || text.starts_with('.')
        || (!text.contains(':') && FILE_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)))
        || [Path::new(text), &folder.join(text)].iter().any(|path| path.exists());
    let path = under_home.or_else(|| std::path::absolute(folder.join(text)).ok().filter(|_| is_path));
    path.map_or(text.to_owned(), |path| path.to_string_lossy().into_owned())
}
