//! The text side of an APR model: the tokenizer's files if they lie beside it, and otherwise what it has kept of them.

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

/// Chat formats, each known by a token. The texts open a turn, follow its role, and close it.
const FORMATS: [(&str, &str, [&str; 3]); 4] = [
    ("Llama 3's", "<|start_header_id|>", ["<|start_header_id|>", "<|end_header_id|>\\n\\n", "<|eot_id|>"]),
    ("ChatML", "<|im_start|>", ["<|im_start|>", "\\n", "<|im_end|>\\n"]),
    ("Gemma's", "<start_of_turn>", ["<start_of_turn>", "\\n", "<end_of_turn>\\n"]),
    ("Phi-3's", "<|assistant|>", ["<|", "|>\\n", "<|end|>\\n"]),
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
        let (json, path) = (self.path.with_file_name("tokenizer.json"), self.path.display());
        let (tokens, uses_json) = (self.strings("tokenizer.vocabulary").unwrap_or_default(), json.exists());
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
            let template = self.text_of(&["chat_template", "tokenizer.chat_template"]).map(str::to_owned).or_else(|| {
                let (format, template) = usual_template(&known, self.architecture())?;
                text.template_warning = Some(format!(
                    "{path} has no chat template, so a plain one in {format} format was assumed; to be exact, put the \
                     model's tokenizer_config.json or chat_template.jinja beside it"
                ));
                Some(template)
            });
            text.templates.extend(template.map(|template| ("default".to_owned(), template)));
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
            if text.add_bos.is_none() {
                text.add_bos = self.value("tokenizer.add_bos_token").as_bool().or_else(|| {
                    let bos = id("bos").map(|id| &*tokens[id as usize]);
                    let bos = bos.filter(|bos| matches!(*bos, "<s>" | "<bos>" | "<|begin_of_text|>"));
                    assumed.push(bos.map_or("no BOS".into(), |bos| format!("{bos} at the start of every text")));
                    Some(bos.is_some())
                });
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
            Some(types) => types.into_iter().map(TokenKind::numbered).collect(),
            None => {
                assumed.push("control tokens by their spelling".into());
                let merged: HashSet<String> = merges.iter().map(|merge| merge.replacen(' ', "", 1)).collect();
                tokens
                    .iter()
                    .map(|token| if merged.contains(token) { TokenKind::Text } else { kind_by_look(token) })
                    .collect()
            }
        };
        // Gaps in the ids are filled with repeats of `<unk>`.
        let mut seen = HashSet::new();
        kinds
            .iter_mut()
            .zip(tokens)
            .filter(|(_, token)| !seen.insert(*token))
            .for_each(|(kind, _)| *kind = TokenKind::Unused);

        let family = families::name_of(self.architecture()).unwrap_or_default();
        let (is_byte_level, add_space_prefix) = (!known.contains("<0x00>"), !family.starts_with("gemma"));
        let mut pre_tokenizer = self.text_of(&["tokenizer.pre_type"]).map(str::to_owned);
        if !is_byte_level {
            assumed.push(format!("{} space before text", if add_space_prefix { "a" } else { "no" }));
        } else if pre_tokenizer.is_none() {
            let usual = match family {
                _ if known.contains("<|begin_of_text|>") => "llama-bpe",
                "qwen2" | "qwen3" | "qwen3_moe" => "qwen2",
                "qwen3_5" | "qwen3_5_moe" => "qwen35",
                "mistral" => "tekken",
                "phi3" => {
                    if tokens.len() > 150_000 {
                        "gpt-4o"
                    } else {
                        "dbrx"
                    }
                }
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
            assumed.extend((model == "llama").then(|| "that pieces merge in the order of their ids".into()));
            (0..tokens.len()).map(|id| -(id as f64)).collect()
        });
        let unknown = tokens.iter().position(|token| token == "<unk>").map(|id| id as u32);
        let (model, tokens) = (model.into(), tokens.to_vec());
        Ok(GgufVocabulary {
            model,
            pre_tokenizer,
            tokens,
            kinds,
            scores,
            merges,
            add_space_prefix,
            unknown,
            ..Default::default()
        })
    }
}

/// For a token that no merge builds.
fn kind_by_look(token: &str) -> TokenKind {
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
fn usual_template(known: &HashSet<&str>, architecture: &str) -> Option<(&'static str, String)> {
    let Some((format, _, [open, after, close])) = FORMATS.into_iter().find(|(_, token, _)| known.contains(token))
    else {
        return (architecture == "mistral" || known.contains("[INST]")).then(|| ("Mistral's", MISTRAL.into()));
    };
    // Gemma has no turn for the system.
    let (assistant, system) = if open == "<start_of_turn>" { ("model", "user") } else { ("assistant", "system") };
    let role = format!("{{'assistant': '{assistant}', 'system': '{system}'}}.get(m.role, m.role)");
    let turns = format!(
        "{{% for m in messages %}}{{{{ '{open}' + {role} + '{after}' + m.content + '{close}' }}}}{{% endfor %}}"
    );
    Some((format, format!("{turns}{{% if add_generation_prompt %}}{{{{ '{open}{assistant}{after}' }}}}{{% endif %}}")))
}
