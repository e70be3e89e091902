//! Gathers what a model says about text: vocabulary, chat template, special tokens and sampling defaults.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenmill_core::{OptionName, Result, error};

use super::{
    added_tokens::{AddedToken, added_tokens},
    generation::GenerationConfig,
    merges::vocabulary_with_merges,
    tokenizer_options::TokenizerOptions,
    vocabulary::GgufVocabulary,
};
use crate::files::read::{read_member, read_optional_json};

/// Where the vocabulary comes from.
pub enum Vocabulary {
    /// A `tokenizer.json`.
    Json(PathBuf),
    /// GGUF metadata.
    Gguf(GgufVocabulary),
}

/// How an Ollama manifest builds prompts, where that is not by a Jinja template.
pub enum OllamaTemplate {
    /// The source of a template for Go's `text/template`.
    Go(String),
    /// The name of a renderer in Ollama's own code, for which there is no template here.
    UnknownRenderer(String),
}

/// A model's tokenizer, chat templates and generation settings.
pub struct TextConfig {
    /// The vocabulary.
    pub vocabulary: Vocabulary,
    /// More tokens for a `tokenizer.json`, from the files beside it.
    pub added_tokens: Vec<AddedToken>,
    /// What those files override in it.
    pub tokenizer_options: TokenizerOptions,
    /// Jinja chat templates by name. The usual one is `default`.
    pub templates: Vec<(String, String)>,
    /// It takes the place of `templates`.
    pub ollama_template: Option<OllamaTemplate>,
    /// The system prompt of a chat that does not start with one.
    pub system_prompt: Option<String>,
    /// Messages that come before those of every chat, each with a `role` and a `content`.
    pub first_messages: Vec<Value>,
    /// The text of special tokens, under the names that templates use, such as `bos_token`.
    pub special_tokens: Vec<(String, String)>,
    /// Whether prompts start with BOS, if the model says so outside its tokenizer.
    pub add_bos: Option<bool>,
    /// Whether a text to embed ends with EOS, if the model says so outside its tokenizer.
    pub add_eos: bool,
    /// The tokens that end a reply, given by id, each with the place that gives it.
    pub stop_ids: Vec<(u64, String)>,
    /// The tokens that end a reply, given by their text. The vocabulary may lack them.
    pub stop_names: Vec<String>,
    /// The ids of the prefix, suffix and middle tokens for fill in the middle (FIM), if the model names them.
    pub fim_ids: Option<[u32; 3]>,
    /// The model's default generation settings.
    pub generation: GenerationConfig,
    /// Tokens that the vocabulary must have at these ids, if it comes from a file that may be another model's.
    pub samples: Vec<(u32, String)>,
    /// One sentence for each thing that was assumed.
    pub warnings: Vec<String>,
    /// A warning that the template was assumed. It does not apply if the user replaces the template.
    pub template_warning: Option<String>,
}

pub(crate) const SPECIAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"];

impl TextConfig {
    pub(crate) fn new(vocabulary: Vocabulary) -> Self {
        Self {
            vocabulary,
            added_tokens: Vec::new(),
            tokenizer_options: TokenizerOptions::default(),
            templates: Vec::new(),
            ollama_template: None,
            system_prompt: None,
            first_messages: Vec::new(),
            special_tokens: Vec::new(),
            add_bos: None,
            add_eos: false,
            stop_ids: Vec::new(),
            stop_names: Vec::new(),
            fim_ids: None,
            generation: GenerationConfig::default(),
            samples: Vec::new(),
            warnings: Vec::new(),
            template_warning: None,
        }
    }

    /// Reads a folder that has a `tokenizer.json`, or `vocab.json` and `merges.txt`.
    pub fn from_folder(folder: &Path) -> Result<Self> {
        let tokenizer = folder.join("tokenizer.json");
        let vocabulary = if tokenizer.exists() {
            Vocabulary::Json(tokenizer)
        } else if let Some(vocabulary) = vocabulary_with_merges(folder)? {
            Vocabulary::Gguf(vocabulary)
        } else {
            let error = error!(Model, "{} has no tokenizer.json", folder.display());
            if ["tekken.json", "tiktoken.model"].iter().any(|file| folder.join(file).exists()) {
                return Err(error.remedy(
                    "its own tokenizer format is not supported, so give {} a GGUF file of the same model",
                    &[OptionName::Tokenizer],
                ));
            }
            return Err(error.remedy(
                "copy that file from the model's repository, or give {} the folder or hub name of the model that it was \
                 trained from",
                &[OptionName::Tokenizer],
            ));
        };
        let mut text = Self::new(vocabulary);
        text.read_configs(folder)?;
        Ok(text)
    }

    /// Reads a file in the format of `tokenizer.json`, and the config files beside it.
    pub(crate) fn from_json(path: &Path) -> Result<Self> {
        let mut text = Self::new(Vocabulary::Json(path.to_owned()));
        text.read_configs(path.parent().unwrap_or(path))?;
        Ok(text)
    }

    /// Reads only the config files and templates of a folder.
    pub(crate) fn without_vocabulary(folder: &Path) -> Result<Self> {
        let mut text = Self::new(Vocabulary::Json(PathBuf::new()));
        text.read_configs(folder)?;
        Ok(text)
    }

    /// Adds the stop tokens that the config files of a second folder give.
    pub fn add_stops_of(&mut self, folder: &Path) -> Result<()> {
        let other = Self::without_vocabulary(folder)?;
        self.stop_ids.extend(other.stop_ids);
        self.stop_names.extend(other.stop_names);
        Ok(())
    }

    /// Reads whichever of a model's config files and templates a folder has.
    pub(crate) fn read_configs(&mut self, folder: &Path) -> Result<()> {
        let read = |name: &str| read_optional_json(&folder.join(name));
        let config = read("config.json")?;
        let generation = read("generation_config.json")?;
        let tokenizer_config = read("tokenizer_config.json")?;
        let special_map = read("special_tokens_map.json")?;

        for (file, values) in
            [("config.json", &config), ("config.json", &config["text_config"]), ("generation_config.json", &generation)]
        {
            let place = format!("`eos_token_id` in {}", folder.join(file).display());
            for id in one_or_many(&values["eos_token_id"]) {
                let id = id.as_u64().ok_or_else(|| error!(Model, "{place} holds {id}, which is not a token id"))?;
                self.stop_ids.push((id, place.clone()));
            }
        }
        let content = |value: &Value| value.as_str().or(value["content"].as_str()).map(str::to_owned);
        let special = |name: &str| content(&tokenizer_config[name]).or_else(|| content(&special_map[name]));
        let stops = [&tokenizer_config, &special_map].into_iter().flat_map(|values| one_or_many(&values["eos_token"]));
        // As in Transformers, an older model may keep these settings in its config.
        let (file, values) =
            if generation.is_null() { ("config.json", &config) } else { ("generation_config.json", &generation) };
        self.generation =
            GenerationConfig::from_json(values, file).map_err(|error| error.in_file(&folder.join(file)))?;
        self.added_tokens = added_tokens(folder, &tokenizer_config, &special_map)?;
        self.tokenizer_options = TokenizerOptions::read(&tokenizer_config);
        self.templates = folder_templates(folder, &tokenizer_config)?;
        self.special_tokens =
            SPECIAL_NAMES.iter().filter_map(|&name| Some((name.to_owned(), special(name)?))).collect();
        self.add_bos = tokenizer_config["add_bos_token"].as_bool();
        self.stop_names = stops.filter_map(content).collect();
        Ok(())
    }
}

fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        single => std::slice::from_ref(single),
    }
}

/// As in Transformers, a template in its own file comes before one in `tokenizer_config.json`.
fn folder_templates(folder: &Path, tokenizer_config: &Value) -> Result<Vec<(String, String)>> {
    let mut templates = Vec::new();
    for (name, file) in [("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja")] {
        if folder.join(file).exists() {
            templates.push((name.to_owned(), read_member(&folder.join(file))?));
        }
    }
    for values in [tokenizer_config, &read_optional_json(&folder.join("chat_template.json"))?] {
        templates.extend(one_or_many(&values["chat_template"]).iter().filter_map(|entry| {
            let source = entry.as_str().or(entry["template"].as_str())?;
            Some((entry["name"].as_str().unwrap_or("default").to_owned(), source.to_owned()))
        }));
    }
    Ok(templates)
}
