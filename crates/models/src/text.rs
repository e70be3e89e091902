//! Gathers what a model says about text: vocabulary, chat template, special tokens and sampling defaults.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tokenmill_core::{Result, ensure, error};

use crate::{
    AddedToken, GenerationConfig,
    added_tokens::added_tokens,
    families,
    files::{read_member, read_optional_json},
    gguf::Header,
    merges::qwen_vocabulary,
};

/// What a GGUF vocabulary says a token is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// A piece of text that merges can build, or a single byte.
    Text,
    /// A marker that only a template may write.
    Control,
    /// A word that is matched whole in any text, such as `<think>`.
    Added,
    /// Padding.
    Unused,
}

impl TokenKind {
    pub(crate) fn numbered(number: f64) -> Self {
        match number as u8 {
            2 | 3 => Self::Control,
            4 => Self::Added,
            5 => Self::Unused,
            _ => Self::Text,
        }
    }
}

/// The vocabulary of a GGUF file, or that of an APR file in the same terms.
#[derive(Default)]
pub struct GgufVocabulary {
    /// The algorithm: `gpt2` for byte-level BPE, `llama` for SentencePiece, `gemma4` for that with merges, `bert` for WordPiece.
    pub model: String,
    /// The name of the pattern that splits text into words.
    pub pre_tokenizer: Option<String>,
    /// The spelling of each token.
    pub tokens: Vec<String>,
    /// The kind of each token.
    pub kinds: Vec<TokenKind>,
    /// For SentencePiece, the score of each token; higher merges first.
    pub scores: Vec<f64>,
    /// For BPE, the merges in order, as two tokens with a space between them.
    pub merges: Vec<String>,
    /// For SentencePiece, whether a space is put before text.
    pub add_space_prefix: bool,
    /// Whether most control tokens swallow the white space that follows them.
    pub strips_after_controls: bool,
    /// The token for text that nothing else can spell.
    pub unknown: Option<u32>,
    /// For WordPiece, whether text is put in lower case.
    pub lowercase: bool,
    /// For WordPiece, whether accents are dropped. The default follows `lowercase`.
    pub strip_accents: Option<bool>,
}

/// Where the vocabulary comes from.
pub enum Vocabulary {
    /// A `tokenizer.json`.
    Json(PathBuf),
    /// GGUF metadata.
    Gguf(GgufVocabulary),
}

/// The text side of a model.
pub struct TextConfig {
    /// The vocabulary.
    pub vocabulary: Vocabulary,
    /// More tokens for a `tokenizer.json`, from the files beside it.
    pub added_tokens: Vec<AddedToken>,
    /// Jinja chat templates by name. The usual one is `default`.
    pub templates: Vec<(String, String)>,
    /// The spellings of special tokens, under the names that templates use, such as `bos_token`.
    pub special_tokens: Vec<(String, String)>,
    /// Whether prompts start with BOS, if the model says so outside its tokenizer.
    pub add_bos: Option<bool>,
    /// The tokens that end a reply, given by id, each with the place that gives it.
    pub stop_ids: Vec<(u64, String)>,
    /// The tokens that end a reply, given by spelling. The vocabulary may lack them.
    pub stop_names: Vec<String>,
    /// How the model wants to be decoded.
    pub generation: GenerationConfig,
    /// Tokens that the vocabulary must have at these ids, if it comes from a file that may be another model's.
    pub samples: Vec<(u32, String)>,
    /// What was assumed, a sentence each.
    pub warnings: Vec<String>,
    /// The same for the template, which the user may replace.
    pub template_warning: Option<String>,
}

const SPECIAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"];

impl TextConfig {
    pub(crate) fn new(vocabulary: Vocabulary) -> Self {
        Self {
            vocabulary,
            added_tokens: Vec::new(),
            templates: Vec::new(),
            special_tokens: Vec::new(),
            add_bos: None,
            stop_ids: Vec::new(),
            stop_names: Vec::new(),
            generation: GenerationConfig::default(),
            samples: Vec::new(),
            warnings: Vec::new(),
            template_warning: None,
        }
    }

    /// Reads a folder that has a `tokenizer.json`, or Qwen's `vocab.json` and `merges.txt`.
    pub fn from_folder(folder: &Path) -> Result<Self> {
        let tokenizer = folder.join("tokenizer.json");
        if let Some(vocabulary) = (!tokenizer.exists()).then(|| qwen_vocabulary(folder)).transpose()?.flatten() {
            let mut text = Self::new(Vocabulary::Gguf(vocabulary));
            return text.read_configs(folder).map(|()| text);
        }
        ensure!(
            tokenizer.exists(),
            Model,
            "{} has no tokenizer.json; give the folder of a Hugging Face model, or copy that file from its repository",
            folder.display()
        );
        let mut text = Self::new(Vocabulary::Json(tokenizer));
        text.read_configs(folder).map(|()| text)
    }

    /// Adds the stop tokens that the config files of a second folder give.
    pub fn add_stops_of(&mut self, folder: &Path) -> Result<()> {
        let mut other = Self::new(Vocabulary::Json(PathBuf::new()));
        other.read_configs(folder)?;
        self.stop_ids.extend(other.stop_ids);
        self.stop_names.extend(other.stop_names);
        Ok(())
    }

    /// Reads whichever of a model's config files and templates a folder has.
    pub(crate) fn read_configs(&mut self, folder: &Path) -> Result<()> {
        let read = |name: &str| read_optional_json(&folder.join(name));
        let (config, generation) = (read("config.json")?, read("generation_config.json")?);
        let (settings, special_map) = (read("tokenizer_config.json")?, read("special_tokens_map.json")?);

        for (file, values) in
            [("config.json", &config), ("config.json", &config["text_config"]), ("generation_config.json", &generation)]
        {
            let place = format!("`eos_token_id` in {}", folder.join(file).display());
            for id in one_or_many(&values["eos_token_id"]) {
                let id = id.as_u64().ok_or_else(|| error!(Model, "{place} holds {id}, which is not a token id"))?;
                self.stop_ids.push((id, place.clone()));
            }
        }
        let spelling = |value: &Value| value.as_str().or(value["content"].as_str()).map(str::to_owned);
        let special = |name: &str| spelling(&settings[name]).or_else(|| spelling(&special_map[name]));
        let stops = [&settings, &special_map].into_iter().flat_map(|values| one_or_many(&values["eos_token"]));
        // As in Transformers, an older model may keep these settings in its config.
        let (file, values) =
            if generation.is_null() { ("config.json", &config) } else { ("generation_config.json", &generation) };
        self.generation =
            GenerationConfig::from_json(values, file).map_err(|error| error.in_file(&folder.join(file)))?;
        self.added_tokens = added_tokens(folder, &settings, &special_map)?;
        self.templates = folder_templates(folder, &settings)?;
        self.special_tokens =
            SPECIAL_NAMES.iter().filter_map(|&name| Some((name.to_owned(), special(name)?))).collect();
        (self.add_bos, self.stop_names) = (settings["add_bos_token"].as_bool(), stops.filter_map(spelling).collect());
        Ok(())
    }

    pub(crate) fn from_gguf(header: &Header) -> Result<Self> {
        let values = &header.values;
        let vocabulary = GgufVocabulary::read(header)?;
        let id = |name: &str| {
            let key = format!("tokenizer.ggml.{name}_token_id");
            match (&values[&key], vocabulary.tokens.len() as u64) {
                (Value::Null, _) => Ok(None),
                (value, len) => {
                    value.as_u64().filter(|&id| id < len).map(|id| Some((id, format!("`{key}`")))).ok_or_else(|| {
                        error!(
                            Model,
                            "`{key}` is {value}, but the vocabulary has {len} tokens; download the model again"
                        )
                    })
                }
            }
        };
        let mut special_tokens = Vec::new();
        for (key, name) in ["bos", "eos", "unknown", "padding"].into_iter().zip(SPECIAL_NAMES) {
            // Some converters write -1 for a missing padding or unknown token, which nothing depends on.
            let found = if matches!(key, "bos" | "eos") { id(key)? } else { id(key).unwrap_or(None) };
            special_tokens.extend(found.map(|(id, _)| (name.to_owned(), vocabulary.tokens[id as usize].clone())));
        }
        let templates = values.as_object().into_iter().flatten().filter_map(|(key, value)| {
            let name = key.strip_prefix("tokenizer.chat_template")?.strip_prefix('.').unwrap_or("default");
            Some((name.to_owned(), value.as_str()?.to_owned()))
        });
        let architecture = values["general.architecture"].as_str().unwrap_or_default();
        Ok(Self {
            templates: templates.collect(),
            special_tokens,
            add_bos: values["tokenizer.ggml.add_bos_token"].as_bool(),
            stop_ids: [id("eos")?, id("eot")?, id("eom")?]
                .into_iter()
                .flatten()
                .chain(ollama_stop_ids(header))
                .collect(),
            stop_names: families::stop_tokens(architecture).iter().map(|&name| name.to_owned()).collect(),
            generation: GenerationConfig::from_gguf(header)?,
            ..Self::new(Vocabulary::Gguf(vocabulary))
        })
    }
}

impl GgufVocabulary {
    fn read(header: &Header) -> Result<Self> {
        let value = |name: &str| &header.values[format!("tokenizer.ggml.{name}")];
        let array = |name: &str| header.arrays.get(&format!("tokenizer.ggml.{name}"));
        let bad =
            |name: &str| error!(Model, "`tokenizer.ggml.{name}` is missing or malformed; download the model again");
        let tokens = array("tokens").and_then(|array| array.strings()).ok_or_else(|| bad("tokens"))?;
        let per_token = |name: &str, default: f64| match array(name) {
            Some(array) => array.numbers().filter(|numbers| numbers.len() == tokens.len()).ok_or_else(|| bad(name)),
            None => Ok(vec![default; tokens.len()]),
        };
        Ok(Self {
            model: value("model").as_str().ok_or_else(|| bad("model"))?.to_owned(),
            pre_tokenizer: value("pre").as_str().map(str::to_owned),
            kinds: per_token("token_type", 1.0)?.into_iter().map(TokenKind::numbered).collect(),
            scores: per_token("scores", 0.0)?,
            merges: array("merges").map_or(Some(Vec::new()), |array| array.strings()).ok_or_else(|| bad("merges"))?,
            add_space_prefix: value("add_space_prefix").as_bool().unwrap_or(value("model") != "gemma4"),
            strips_after_controls: header.values["general.name"].as_str().is_some_and(is_phi3),
            unknown: value("unknown_token_id").as_u64().and_then(|id| id.try_into().ok()),
            lowercase: value("normalizer.lowercase").as_bool().unwrap_or(true),
            strip_accents: value("normalizer.strip_accents").as_bool(),
            tokens,
        })
    }
}

/// Ollama's converter keeps the whole list of a model's stop tokens.
fn ollama_stop_ids(header: &Header) -> impl Iterator<Item = (u64, String)> {
    const KEY: &str = "tokenizer.ggml.eos_token_ids";
    let ids = header.arrays.get(KEY).and_then(|array| array.numbers()).unwrap_or_default();
    ids.into_iter().filter(|&id| id >= 0.0).map(|id| (id as u64, format!("an id in `{KEY}`")))
}

/// GGUF has no flag for Phi-3's greedy control tokens, so llama.cpp goes by the model's name, as this does.
fn is_phi3(name: &str) -> bool {
    ["phi-3", "phi3"].iter().any(|word| name.to_lowercase().contains(word))
}

fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        single => std::slice::from_ref(single),
    }
}

/// As in Transformers, a template in its own file comes before one in `tokenizer_config.json`.
fn folder_templates(folder: &Path, settings: &Value) -> Result<Vec<(String, String)>> {
    let mut templates = Vec::new();
    for (name, file) in [("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja")] {
        if folder.join(file).exists() {
            templates.push((name.to_owned(), read_member(&folder.join(file))?));
        }
    }
    for values in [settings, &read_optional_json(&folder.join("chat_template.json"))?] {
        templates.extend(one_or_many(&values["chat_template"]).iter().filter_map(|entry| {
            let source = entry.as_str().or(entry["template"].as_str())?;
            Some((entry["name"].as_str().unwrap_or("default").to_owned(), source.to_owned()))
        }));
    }
    Ok(templates)
}
