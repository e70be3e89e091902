//! Describes a tokenizer in GGUF's terms, so that a model can be saved in that format.
//!
//! GGUF has only a name for the way in which text is split. It is found by trying each on sample texts.

use std::{cmp::Reverse, collections::HashMap, path::Path};

use serde_json::Value;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};
use tokenmill_core::{Error, Result, ensure, error};
use tokenmill_models::{self as models, GgufVocabulary, TokenKind};

use super::{Vocabulary, pre_tokenizers::PRE_TOKENIZERS};

/// A saved tokenizer must give the same ids for each of these.
const SAMPLES: [&str; 6] = [
    "The miller's wheel hadn't turned since 1874, and THEY'LL tell you why.",
    "x = parseHTTPResponse(items[1234567], 3.14159) / 42;\n\n\treturn x;\r\n",
    "Two  spaces,   three spaces \n and a path: /usr/local/\n/bin",
    "Le café coûte 3 € à Zürich; он стоит 250 рублей.",
    "水车每天转动一万次。 🌾🌊",
    "<b>bold</b> ... ?! --- ___ ''' \"quoted\"",
];

/// Combining marks tell some patterns apart. Other patterns differ on them from llama.cpp's own, so a match is only
/// preferred.
const MARKS_SAMPLE: &str = "पनचक्की घूमती है";

/// The score of a SentencePiece token that no merge makes.
const UNMERGED_SCORE: f64 = -1e9;

fn inexpressible(problem: &str) -> Error {
    error!(
        InvalidInput,
        "GGUF cannot express this tokenizer, since {problem}; quantize the model while loading instead"
    )
}

impl Vocabulary {
    /// The first `size` tokens, with padding for the ids that have none. Gemma 4 has a kind of tokenizer of its own.
    pub fn to_gguf(&self, size: usize, is_gemma4: bool) -> Result<GgufVocabulary> {
        let model = serde_json::to_value(self.tokenizer.get_model()).unwrap_or_default();
        let merges = model["merges"].as_array().ok_or_else(|| inexpressible("it is not BPE"))?;
        let merges = Vec::from_iter(merges.iter().filter_map(|pair| Some((pair[0].as_str()?, pair[1].as_str()?))));
        let mut ranks = HashMap::new();
        for (rank, (left, right)) in merges.iter().enumerate() {
            ranks.entry(format!("{left}{right}")).or_insert(rank);
        }

        // A release may have a few more added tokens than its embedding table has rows.
        let count = self.tokenizer.get_vocab_size(false);
        ensure!(
            count <= size,
            Model,
            "the tokenizer has {count} tokens and the model {size}; use the model's own tokenizer"
        );
        let mut saved = GgufVocabulary::default();
        for id in 0..size as u32 {
            let token = self.tokenizer.id_to_token(id);
            let rank = token.as_ref().and_then(|token| ranks.get(token));
            saved.kinds.push(match &token {
                None => TokenKind::Unused,
                Some(_) if self.is_control(id) => TokenKind::Control,
                // Gemma lists runs of spaces as added tokens too, but only its merges can make them.
                Some(token) if rank.is_some() && token.contains('▁') => TokenKind::Text,
                Some(_) if self.is_added(id) => TokenKind::Added,
                Some(_) => TokenKind::Text,
            });
            saved.scores.push(rank.map_or(UNMERGED_SCORE, |&rank| -(rank as f64)));
            saved.tokens.push(token.unwrap_or_else(|| format!("[PAD{id}]")));
        }
        saved.unknown = model["unk_token"].as_str().and_then(|token| self.id(token));
        saved.add_space_prefix = self.prefixes_space;
        let added = self.tokenizer.get_added_tokens_decoder();
        // llama.cpp looks these up in a model whose control tokens strip white space, and fails if one is missing.
        let has_phi3_tokens = ["<unk>", "<s>", "</s>", "<|endoftext|>"].iter().all(|token| self.id(token).is_some());
        saved.strips_after_controls = has_phi3_tokens && added.values().any(|token| token.rstrip);

        if self.byte_level {
            saved.model = "gpt2".into();
            saved.pre_tokenizer = Some(self.pre_tokenizer_name(model["ignore_merges"] == Value::Bool(true))?.into());
        } else {
            saved.model = if is_gemma4 { "gemma4" } else { "llama" }.into();
        }
        if saved.model != "llama" {
            saved.merges = merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
        }

        let read_back = Self::new(
            models::Vocabulary::Gguf(saved.clone()),
            &[],
            Default::default(),
            Path::new("the saved tokenizer"),
        )?;
        for sample in SAMPLES {
            if read_back.encode(sample)? != self.encode(sample)? {
                return Err(inexpressible(&format!("it would give other tokens for {sample:?}")));
            }
        }
        Ok(saved)
    }

    /// The value of `tokenizer.ggml.pre` that splits text into the same words.
    fn pre_tokenizer_name(&self, ignore_merges: bool) -> Result<&'static str> {
        let own =
            self.tokenizer.get_pre_tokenizer().ok_or_else(|| inexpressible("it does not split text into words"))?;
        let mut matches = Vec::new();
        for spec in PRE_TOKENIZERS {
            let candidate = spec.build().map_err(|cause| inexpressible(&cause.to_string()))?;
            let agrees = |sample: &str| words(own, sample) == words(&candidate, sample);
            if SAMPLES.into_iter().all(agrees) {
                matches.push((spec.names[0], Reverse((agrees(MARKS_SAMPLE), spec.ignore_merges == ignore_merges))));
            }
        }
        let best = matches.into_iter().min_by_key(|&(_, agreement)| agreement);
        best.map(|(name, _)| name).ok_or_else(|| inexpressible("no known pre-tokenizer splits text as it does"))
    }
}

fn words(pre_tokenizer: &impl PreTokenizer, text: &str) -> Option<Vec<String>> {
    let mut split = PreTokenizedString::from(text);
    pre_tokenizer.pre_tokenize(&mut split).ok()?;
    Some(split.get_splits(OffsetReferential::Original, OffsetType::None).iter().map(|word| word.0.to_owned()).collect())
}
