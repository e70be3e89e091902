//! The tokenizer and chat template of an APR model: from the files beside it, or else from what its metadata has kept.

use std::collections::HashSet;

use serde_json::Value;
use tokenmill_core::{Result, error};

use super::Apr;
use crate::{
    families,
    metadata::{
        text::{TextConfig, Vocabulary},
        vocabulary::{GgufVocabulary, TokenKind},
    },
};

/// Tags that are matched whole in any text, and that a reply shows.
const TAGS: [&str; 3] = ["think>", "tool_call>", "tool_response>"];

/// A chat format, for a model that has lost its template.
struct ChatFormat {
    name: &'static str,
    /// A token that only vocabularies for this format have.
    marker: &'static str,
    before_role: &'static str,
    after_role: &'static str,
    end_of_turn: &'static str,
}

const CHAT_FORMATS: [ChatFormat; 4] = [
    ChatFormat {
        name: "Llama 3's",
        marker: "<|start_header_id|>",
        before_role: "<|start_header_id|>",
        after_role: "<|end_header_id|>\\n\\n",
        end_of_turn: "<|eot_id|>",
    },
    ChatFormat {
        name: "ChatML",
        marker: "<|im_start|>",
        before_role: "<|im_start|>",
        after_role: "\\n",
        end_of_turn: "<|im_end|>\\n",
    },
    ChatFormat {
        name: "Gemma's",
        marker: "<start_of_turn>",
        before_role: "<start_of_turn>",
        after_role: "\\n",
        end_of_turn: "<end_of_turn>\\n",
    },
    ChatFormat {
        name: "Phi-3's",
        marker: "<|assistant|>",
        before_role: "<|",
        after_role: "|>\\n",
        end_of_turn: "<|end|>\\n",
    },
];

/// SmolLM's vocabulary is the one with both ChatML's tokens and StarCoder's.
const SMOLLM_TOKENS: [&str; 2] = ["<|im_start|>", "<jupyter_script>"];

const MISTRAL: &str = "{% for m in messages %}{{ ' ' + m.content + eos_token if m.role == 'assistant' \
    else '[INST] ' + m.content + '[/INST]' }}{% endfor %}";

impl Apr {
    fn strings(&self, key: &str) -> Option<Vec<String>> {
        self.value(key).as_array()?.iter().map(|item| item.as_str().map(str::to_owned)).collect()
    }

    pub fn text(&self) -> Result<TextConfig> {
        let path = self.path.display();
        let json = self.path.with_file_name("tokenizer.json");
        let uses_json = json.exists();
        let tokens = self.strings("tokenizer.vocabulary").unwrap_or_default();
        let mut text = TextConfig::new(Vocabulary::Json(json.clone()));
        text.read_configs(json.parent().unwrap_or(&json))?;
        let id = |name: &str| {
            self.value(&format!("tokenizer.{name}_token_id")).as_u64().filter(|&id| id < tokens.len() as u64)
        };
        for (name, id) in ["bos", "eos"].into_iter().filter_map(|name| Some((format!("{name}_token"), id(name)?))) {
            if !text.special_tokens.iter().any(|(known, _)| *known == name) {
                text.special_tokens.push((name, tokens[id as usize].clone()));
            }
        }
        let known: HashSet<&str> = tokens.iter().map(String::as_str).collect();
        let mut assumed = Vec::new();
        if text.templates.is_empty() {
            self.add_template(&mut text, &known);
        }
        // A config.json often lists only one of the stop tokens.
        if text.stop_ids.is_empty() || !self.path.with_file_name("generation_config.json").exists() {
            let stops = families::stop_tokens(self.architecture()).iter().chain(&["<|im_end|>"]);
            let own = id("eos").map(|id| &*tokens[id as usize]);
            let mut stops: Vec<&str> =
                stops.copied().filter(|&stop| known.contains(stop) && Some(stop) != own).collect();
            stops.sort_unstable();
            stops.dedup();
            assumed.extend(stops.iter().map(|stop| format!("{stop} as another stop token")));
            text.stop_names.extend(stops.into_iter().map(str::to_owned));
        }
        text.stop_ids.extend(id("eos").map(|id| (id, format!("`tokenizer.eos_token_id` in {path}"))));

        if uses_json {
            // Gaps and padding are spelled in angle or square brackets.
            let words = (0..).zip(&tokens).filter(|(_, token)| !token.starts_with(['<', '[']));
            text.samples = words.step_by(tokens.len() / 256 + 1).map(|(id, token)| (id, token.clone())).collect();
        } else if tokens.is_empty() {
            return Err(error!(
                Model,
                "{path} has no `tokenizer.vocabulary`; put the model's tokenizer.json beside it"
            ));
        } else {
            text.add_bos = text.add_bos.or(self.value("tokenizer.add_bos_token").as_bool());
            if text.add_bos.is_none() {
                let bos = id("bos").map(|id| &*tokens[id as usize]);
                let bos = bos.filter(|bos| matches!(*bos, "<s>" | "<bos>" | "<|begin_of_text|>"));
                assumed.push(bos.map_or("no BOS".into(), |bos| format!("{bos} at the start of every text")));
                text.add_bos = Some(bos.is_some());
            }
            text.vocabulary = Vocabulary::Gguf(self.vocabulary(&tokens, &known, &mut assumed)?);
        }
        if !assumed.is_empty() {
            text.warnings.push(format!(
                "{path} has lost part of its tokenizer, so these were assumed: {}; to be exact, put the model's \
                 tokenizer.json and generation_config.json beside it",
                assumed.join(", ")
            ));
        }
        Ok(text)
    }

    /// Adds the template in the metadata, or else a plain one that suits the vocabulary.
    fn add_template(&self, text: &mut TextConfig, known: &HashSet<&str>) {
        if let Some(template) = self.first_string(&["chat_template", "tokenizer.chat_template"]) {
            text.templates.push(("default".to_owned(), template.to_owned()));
        } else if let Some((format, template)) = default_template(known, self.architecture()) {
            let path = self.path.display();
            text.template_warning = Some(format!(
                "{path} has no chat template, so a plain one in {format} format was assumed; to be exact, put the \
                 model's tokenizer_config.json or chat_template.jinja beside it"
            ));
            text.templates.push(("default".to_owned(), template));
        }
    }

    /// Rebuilds the vocabulary from the metadata. Each thing that has to be guessed is added to `assumed`.
    fn vocabulary(
        &self,
        tokens: &[String],
        known: &HashSet<&str>,
        assumed: &mut Vec<String>,
    ) -> Result<GgufVocabulary> {
        let merges = self.strings("tokenizer.merges").unwrap_or_default();
        let numbers = |key: &str| {
            let list = self.value(key).as_array().filter(|list| list.len() == tokens.len())?;
            list.iter().map(Value::as_f64).collect::<Option<Vec<_>>>()
        };
        let mut kinds: Vec<_> = match numbers("tokenizer.token_type") {
            Some(types) => types.into_iter().map(TokenKind::from_gguf_type).collect(),
            None => {
                assumed.push("control tokens by their spelling".into());
                let merged: HashSet<String> = merges.iter().map(|merge| merge.replacen(' ', "", 1)).collect();
                tokens
                    .iter()
                    .map(|token| if merged.contains(token) { TokenKind::Text } else { kind_by_spelling(token) })
                    .collect()
            }
        };
        // Gaps in the ids are filled with repeats of `<unk>`.
        let mut seen = HashSet::new();
        for (kind, token) in kinds.iter_mut().zip(tokens) {
            if !seen.insert(token) {
                *kind = TokenKind::Unused;
            }
        }

        let family = families::name_of(self.architecture()).unwrap_or_default();
        let is_byte_level = !known.contains("<0x00>");
        let add_space_prefix = !family.starts_with("gemma");
        let mut pre_tokenizer = self.first_string(&["tokenizer.pre_type"]).map(str::to_owned);
        if !is_byte_level {
            assumed.push(format!("{} space before text", if add_space_prefix { "a" } else { "no" }));
        } else if pre_tokenizer.is_none() {
            let usual = match family {
                _ if known.contains("<|begin_of_text|>") => "llama-bpe",
                "qwen2" | "qwen3" | "qwen3_moe" => "qwen2",
                "qwen3_5" | "qwen3_5_moe" => "qwen35",
                "mistral" => "tekken",
                "phi3" if tokens.len() > 150_000 => "gpt-4o",
                "phi3" => "dbrx",
                _ if SMOLLM_TOKENS.iter().all(|token| known.contains(token)) => "smollm",
                _ => {
                    return Err(error!(
                        Model,
                        "{} has lost the pattern that splits text into words; put the model's tokenizer.json beside it",
                        self.path.display()
                    ));
                }
            };
            assumed.push(format!("the split pattern `{usual}` with no normalizer"));
            pre_tokenizer = Some(usual.into());
        }
        let model = if is_byte_level {
            "gpt2"
        } else if merges.is_empty() {
            "llama"
        } else {
            "gemma4"
        };
        let scores = numbers("tokenizer.scores").unwrap_or_else(|| {
            if model == "llama" {
                assumed.push("that pieces merge in the order of their ids".into());
            }
            (0..tokens.len()).map(|id| -(id as f64)).collect()
        });
        let unknown = tokens.iter().position(|token| token == "<unk>").map(|id| id as u32);
        Ok(GgufVocabulary {
            model: model.into(),
            pre_tokenizer,
            tokens: tokens.to_vec(),
            kinds,
            scores,
            merges,
            add_space_prefix,
            unknown,
            ..Default::default()
        })
    }
}

/// Guesses the kind of a token that no merge builds.
fn kind_by_spelling(token: &str) -> TokenKind {
    let inside = token.strip_prefix(['<', '[']).and_then(|rest| rest.strip_suffix(['>', ']'])).unwrap_or_default();
    match inside {
        _ if inside.starts_with("0x") || !inside.contains(char::is_alphabetic) => TokenKind::Text,
        _ if TAGS.contains(&token.trim_start_matches(['<', '/'])) => TokenKind::Added,
        "s" | "/s" | "bos" | "eos" | "pad" | "unk" | "mask" => TokenKind::Control,
        _ if inside.contains(['|', '｜', '_']) || token.starts_with('[') => TokenKind::Control,
        _ => TokenKind::Added,
    }
}

/// The name of the chat format that a vocabulary is made for, and a template for it.
fn default_template(known: &HashSet<&str>, architecture: &str) -> Option<(&'static str, String)> {
    let Some(format) = CHAT_FORMATS.iter().find(|format| known.contains(format.marker)) else {
        return (architecture == "mistral" || known.contains("[INST]")).then(|| ("Mistral's", MISTRAL.into()));
    };
    let ChatFormat { before_role: open, after_role: after, end_of_turn: close, .. } = *format;
    // Gemma has no system role.
    let (assistant, system) = if open == "<start_of_turn>" { ("model", "user") } else { ("assistant", "system") };
    let role = format!("{{'assistant': '{assistant}', 'system': '{system}'}}.get(m.role, m.role)");
    let turns = format!(
        "{{% for m in messages %}}{{{{ '{open}' + {role} + '{after}' + m.content + '{close}' }}}}{{% endfor %}}"
    );
    Some((
        format.name,
        format!("{turns}{{% if add_generation_prompt %}}{{{{ '{open}{assistant}{after}' }}}}{{% endif %}}"),
    ))
}
