//! A model's text side as a whole: turns prompts into tokens.

use std::{borrow::Cow, fmt, path::Path, sync::Arc};

use serde_json::{Map, Value};
use tokenmill_core::{Result, ensure, error};
use tokenmill_models::{SamplingDefaults, Source, TextConfig, read_text};

use super::{Opening, THINK_END, THINK_START, template::Template, vocabulary::Vocabulary};
use crate::{Chat, LoadOptions, Prompt, hub};

/// The longest prompt, after its template.
const MAX_PROMPT_BYTES: usize = 16 << 20;

/// A model's vocabulary and chat template. Clones are cheap.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    vocabulary: Vocabulary,
    templates: Vec<(String, Template)>,
    special_tokens: Vec<(String, String)>,
    bos: Option<u32>,
    stop_ids: Vec<(u64, String)>,
    stop_names: Vec<String>,
    sampling: SamplingDefaults,
}

impl Tokenizer {
    /// Loads the text side of a model without its weights. For a hub name, weights are not downloaded unless they are
    /// in the same file.
    pub fn load(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        options.choose_device()?;
        Self::from_source(&Source::open(&hub::locate(model.as_ref(), hub::Need::Text, options)?)?, options)
    }

    pub(crate) fn from_source(source: &Source, options: &LoadOptions) -> Result<Self> {
        let TextConfig { vocabulary, templates, special_tokens, add_bos, stop_ids, stop_names, sampling } =
            source.text()?;
        let vocabulary = Vocabulary::new(vocabulary, source.path())?;
        let templates = match &options.chat_template {
            Some(path) => vec![("default".to_owned(), Template::new(&read_text(path)?, path.display().to_string()))],
            None => {
                let origin = format!("the chat template of {}", source.path().display());
                templates.into_iter().map(|(name, text)| (name, Template::new(&text, origin.clone()))).collect()
            }
        };
        let named_bos =
            special_tokens.iter().find(|(name, _)| name == "bos_token").and_then(|(_, bos)| vocabulary.id(bos));
        let bos = vocabulary.bos(named_bos, add_bos);
        Ok(Self(Arc::new(Parts { vocabulary, templates, special_tokens, bos, stop_ids, stop_names, sampling })))
    }

    /// The ids of plain text, with no BOS. Nothing in it becomes a control token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.0.vocabulary.encode(&self.0.vocabulary.shield(text))
    }

    /// The ids of text in which control tokens are honoured, with no BOS added.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.0.vocabulary.encode(&Vocabulary::escape(text))
    }

    /// The ids that the model is given for a prompt.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        Ok(self.prepare(prompt)?.0)
    }

    /// The id that the model expects at the start of every text, if it expects one.
    pub fn bos(&self) -> Option<u32> {
        self.0.bos
    }

    /// A token's text, even if it is a control token. Bytes that are not whole characters become U+FFFD.
    pub fn spelling(&self, id: u32) -> Option<String> {
        Some(String::from_utf8_lossy(&self.0.vocabulary.bytes(id)?).into_owned())
    }

    /// The text that the model is given for a prompt. Unlike its tokens, it does not show which markers are real.
    pub fn render(&self, prompt: &Prompt) -> Result<String> {
        prompt.validate()?;
        match prompt {
            Prompt::Chat(chat) => Ok(Vocabulary::unshield(&self.render_chat(chat)?)),
            Prompt::Raw(text) => Ok(text.clone()),
            Prompt::Ids(ids) => {
                let unknown = |id| error!(InvalidInput, "token id {id} is not in the vocabulary");
                let pieces = ids.iter().map(|&id| self.0.vocabulary.bytes(id).ok_or_else(|| unknown(id)));
                Ok(String::from_utf8_lossy(&pieces.collect::<Result<Vec<_>>>()?.concat()).into_owned())
            }
        }
    }

    /// The tokens of a prompt, and the state in which its reply opens.
    pub(crate) fn prepare(&self, prompt: &Prompt) -> Result<(Vec<u32>, Opening)> {
        prompt.validate()?;
        let (text, opening) = match prompt {
            Prompt::Ids(ids) => return Ok((ids.clone(), Opening::Plain)),
            Prompt::Raw(text) => (Vocabulary::escape(text), Opening::Plain),
            Prompt::Chat(chat) => {
                ensure!(
                    chat.tools.is_empty() || self.template(chat)?.reads("tools"),
                    InvalidInput,
                    "this chat template has no place for tools; leave them out, or use a model that was trained with them"
                );
                let text = self.render_chat(chat)?;
                let opening = if text.trim_end().ends_with(THINK_START) { Opening::Thought } else { Opening::Reply };
                (Cow::Owned(text), opening)
            }
        };
        ensure!(text.len() <= MAX_PROMPT_BYTES, ContextOverflow, "the prompt is over the limit of 16 MiB; shorten it");
        let mut tokens = self.0.vocabulary.encode(&text)?;
        ensure!(!tokens.is_empty(), InvalidInput, "the prompt has no tokens; check it and the chat template");
        if let Some(bos) = self.0.bos.filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        Ok((tokens, opening))
    }

    fn template(&self, chat: &Chat) -> Result<&Template> {
        let named =
            |wanted: &str| self.0.templates.iter().find(|(name, _)| name == wanted).map(|(_, template)| template);
        named("tool_use").filter(|_| !chat.tools.is_empty()).or_else(|| named("default")).ok_or_else(|| {
            error!(Model, "this model has no chat template; use a raw prompt (--raw) or give one (--chat-template)")
        })
    }

    /// The result is shielded: only what the template itself wrote can become a control token.
    fn render_chat(&self, chat: &Chat) -> Result<String> {
        let template = self.template(chat)?;
        let mut variables: Map<_, _> =
            self.0.special_tokens.iter().map(|(name, spelling)| (name.clone(), spelling.as_str().into())).collect();
        variables.insert("messages".into(), chat.messages.iter().map(|message| self.shield(&message.0)).collect());
        let tools: Vec<_> = chat.tools.iter().map(|tool| self.shield(tool)).collect();
        variables.insert("tools".into(), if tools.is_empty() { Value::Null } else { tools.into() });
        variables.insert("documents".into(), Value::Null);
        variables.insert("add_generation_prompt".into(), true.into());
        variables.extend(chat.think.map(|think| ("enable_thinking".into(), think.into())));
        let mut text = template.render(&variables)?;
        ensure!(
            !text.trim().is_empty(),
            Model,
            "the chat template gave an empty prompt; give another (--chat-template)"
        );

        // A template without the switch is steered by writing the start of the reply for it.
        if let Some(think) = chat.think.filter(|_| !template.reads("enable_thinking")) {
            let can_think = self.0.vocabulary.id(THINK_START).is_some();
            match (think, text.trim_end().ends_with(THINK_START)) {
                (true, true) => {}
                (true, false) => {
                    ensure!(can_think, InvalidInput, "this model has no thinking mode; drop the request to think");
                    text += &format!("{THINK_START}\n");
                }
                (false, true) => text += &format!("\n{THINK_END}\n\n"),
                (false, false) if can_think && !text.trim_end().ends_with(THINK_END) => {
                    text += &format!("{THINK_START}\n\n{THINK_END}\n\n");
                }
                (false, false) => {}
            }
        }
        Ok(text)
    }

    fn shield(&self, value: &Value) -> Value {
        let text = |text: &str| self.0.vocabulary.shield(text).into_owned();
        match value {
            Value::String(string) => text(string).into(),
            Value::Array(items) => items.iter().map(|item| self.shield(item)).collect(),
            Value::Object(fields) => fields.iter().map(|(key, value)| (text(key), self.shield(value))).collect(),
            other => other.clone(),
        }
    }

    /// The ids that end a reply of a model with this many, ascending.
    pub(crate) fn stop_ids(&self, vocabulary: usize) -> Result<Vec<u32>> {
        let mut ids: Vec<u32> = self.0.stop_names.iter().filter_map(|name| self.0.vocabulary.id(name)).collect();
        for (id, place) in &self.0.stop_ids {
            ensure!(
                *id < vocabulary as u64,
                Model,
                "{place} is {id}, but the model has {vocabulary} tokens; repair that file"
            );
            ids.push(*id as u32);
        }
        ids.sort_unstable();
        ids.dedup();
        Ok(ids)
    }

    pub(crate) fn control_id(&self, spelling: &str) -> Option<u32> {
        self.0.vocabulary.id(spelling).filter(|&id| self.0.vocabulary.is_control(id))
    }

    pub(crate) fn has_chat_template(&self) -> bool {
        self.template(&Chat::default()).is_ok()
    }

    pub(crate) fn sampling_defaults(&self) -> &SamplingDefaults {
        &self.0.sampling
    }

    pub(super) fn vocabulary(&self) -> &Vocabulary {
        &self.0.vocabulary
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}
