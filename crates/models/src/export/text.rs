//! Writes a model's vocabulary, special tokens, chat templates and sampling defaults as GGUF metadata.

use super::metadata::Metadata;
use crate::{GenerationConfig, GgufVocabulary, TokenKind, TokenRules, formats::gguf::text::is_phi3};

/// What a GGUF file says about text.
pub struct GgufText {
    /// The model's name.
    pub name: String,
    /// The vocabulary, padded to the rows of the embedding table.
    pub vocabulary: GgufVocabulary,
    /// The ids of special tokens, under the names that templates use, such as `bos_token`.
    pub special_ids: Vec<(String, u32)>,
    /// The token that starts every prompt, if one does.
    pub bos: Option<u32>,
    /// The tokens that end a reply.
    pub stop_ids: Vec<u32>,
    /// Jinja chat templates by name.
    pub templates: Vec<(String, String)>,
    /// The default generation settings.
    pub generation: GenerationConfig,
}

impl GgufText {
    /// Returns a warning if something had to be left out.
    pub(super) fn write(&self, metadata: &mut Metadata) -> Option<String> {
        metadata.remove_prefix("tokenizer.");
        // The name is the only place where GGUF can say that control tokens strip white space.
        match (self.vocabulary.strips_after_controls, is_phi3(&self.name)) {
            (true, false) => metadata.set("general.name", &*format!("{} (Phi-3)", self.name)),
            (false, true) => metadata.remove_prefix("general.name"),
            _ => metadata.set("general.name", &*self.name),
        }
        self.write_vocabulary(metadata);
        self.write_special_ids(metadata);
        self.write_templates(metadata);
        self.write_generation(metadata)
    }

    fn write_vocabulary(&self, metadata: &mut Metadata) {
        let GgufVocabulary { model, pre_tokenizer, tokens, kinds, scores, merges, unknown, .. } = &self.vocabulary;
        let is_byte_level = model == "gpt2";
        let token_type = |(id, (token, kind)): (u32, (&String, &TokenKind))| match kind {
            TokenKind::Text
                if !is_byte_level && token.len() == 6 && token.starts_with("<0x") && token.ends_with('>') =>
            {
                6
            }
            TokenKind::Text => 1,
            TokenKind::Control if Some(id) == *unknown => 2,
            TokenKind::Control => 3,
            TokenKind::Added => 4,
            TokenKind::Unused => 5,
        };
        metadata.set("tokenizer.ggml.model", &**model);
        if let Some(name) = pre_tokenizer {
            metadata.set("tokenizer.ggml.pre", &**name);
        }
        metadata.set("tokenizer.ggml.tokens", Vec::from_iter(tokens.iter().map(String::as_str)));
        let types: Vec<i32> = (0..).zip(tokens.iter().zip(kinds)).map(token_type).collect();
        metadata.set("tokenizer.ggml.token_type", types);
        if !merges.is_empty() {
            metadata.set("tokenizer.ggml.merges", Vec::from_iter(merges.iter().map(String::as_str)));
        }
        if !is_byte_level {
            metadata.set("tokenizer.ggml.scores", Vec::from_iter(scores.iter().map(|&score| score as f32)));
            metadata.set("tokenizer.ggml.add_space_prefix", self.vocabulary.add_space_prefix);
        }
    }

    fn write_special_ids(&self, metadata: &mut Metadata) {
        let named = |name: &str| self.special_ids.iter().find(|(other, _)| other == name).map(|&(_, id)| id);
        let eos = named("eos_token").or(self.stop_ids.first().copied());
        let mut other_stops = self.stop_ids.iter().copied().filter(|&id| Some(id) != eos);
        let ids = [
            ("bos", self.bos.or(named("bos_token"))),
            ("eos", eos),
            ("eot", other_stops.next()),
            ("eom", other_stops.next()),
            ("unknown", self.vocabulary.unknown.or(named("unk_token"))),
            ("padding", named("pad_token")),
        ];
        for (name, id) in ids {
            if let Some(id) = id {
                metadata.set(&format!("tokenizer.ggml.{name}_token_id"), id as usize);
            }
        }
        metadata.set("tokenizer.ggml.add_bos_token", self.bos.is_some());
        // This is Ollama's key, and the only one with room for all of them.
        metadata.set("tokenizer.ggml.eos_token_ids", Vec::from_iter(self.stop_ids.iter().map(|&id| id as i32)));
    }

    fn write_templates(&self, metadata: &mut Metadata) {
        // Of two templates with one name, the first is the one in use.
        for (name, source) in self.templates.iter().rev() {
            let suffix = if name == "default" { String::new() } else { format!(".{name}") };
            metadata.set(&format!("tokenizer.chat_template{suffix}"), &**source);
        }
        let mut others =
            Vec::from_iter(self.templates.iter().map(|(name, _)| &**name).filter(|&name| name != "default"));
        others.dedup();
        if !others.is_empty() {
            metadata.set("tokenizer.chat_templates", others);
        }
    }

    fn write_generation(&self, metadata: &mut Metadata) -> Option<String> {
        let GenerationConfig { sampling, rules, max_new_tokens, stop_strings, .. } = &self.generation;
        // GGUF has no `do_sample`. A temperature says the same, and keeps the family's defaults from applying.
        let numbers = [
            ("temp", Some(sampling.default_temperature())),
            ("top_p", sampling.top_p),
            ("min_p", sampling.min_p),
            ("penalty_repeat", sampling.repeat_penalty),
        ];
        for (key, number) in numbers {
            if let Some(number) = number {
                metadata.set(&format!("general.sampling.{key}"), number);
            }
        }
        if let Some(top_k) = sampling.top_k {
            metadata.set("general.sampling.top_k", i32::try_from(top_k).unwrap_or(0));
        }
        let vocab_size = self.vocabulary.tokens.len();
        let suppressed = rules.suppress_tokens.iter().filter(|&&id| (id as usize) < vocab_size);
        let suppressed = Vec::from_iter(suppressed.map(|&id| id as i32));
        if !suppressed.is_empty() {
            metadata.set("tokenizer.ggml.suppress_tokens", suppressed);
        }

        let has_other_rules =
            *rules != TokenRules { suppress_tokens: rules.suppress_tokens.clone(), ..TokenRules::default() };
        let is_set = |penalty: Option<f32>| penalty.is_some_and(|penalty| penalty != 0.0);
        let unsaved = [
            ("`max_new_tokens`", max_new_tokens.is_some()),
            ("`stop_strings`", !stop_strings.is_empty()),
            ("`presence_penalty`", is_set(sampling.presence_penalty)),
            ("`frequency_penalty`", is_set(sampling.frequency_penalty)),
            ("the rules that ban or bias tokens", has_other_rules),
        ];
        let mut unsaved = Vec::from_iter(unsaved.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)));
        unsaved.extend(
            [&self.generation.unsupported, &self.generation.unsupported_sampler]
                .into_iter()
                .flatten()
                .map(String::as_str),
        );
        (!unsaved.is_empty()).then(|| {
            format!("GGUF has no place for these generation settings, which are left out: {}", unsaved.join(", "))
        })
    }
}
