//! Parses a `tokenizer.json` with the word cache of the `tokenizers` crate turned off.
//!
//! That cache keeps 10,000 words for each thread, at up to 8 KiB each, and for Gemma a whole message is one word. A
//! parsed tokenizer gives no mutable access to its model, so the cache is turned off during parsing.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use tokenizers::{
    DecoderWrapper, Model, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Result, Token,
    Tokenizer, TokenizerImpl, models::bpe::BPE,
};

pub(super) fn parse(json: &str) -> Result<Tokenizer> {
    // Saying that the model is BPE, as it nearly always is, spares the crate several copies of the vocabulary.
    parse_as::<BPE>(json).or_else(|_| parse_as::<ModelWrapper>(json))
}

fn parse_as<M: DeserializeOwned + Into<ModelWrapper>>(json: &str) -> Result<Tokenizer> {
    type Parsed<M> = TokenizerImpl<M, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
    Parsed::<Uncached<M>>::from_bytes(json).map(Tokenizer::from)
}

/// A model that was parsed as an `M`.
struct Uncached<M>(ModelWrapper, std::marker::PhantomData<M>);

impl<'de, M: Deserialize<'de> + Into<ModelWrapper>> Deserialize<'de> for Uncached<M> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let mut model = M::deserialize(deserializer)?.into();
        model.resize_cache(0);
        if let ModelWrapper::BPE(model) = &mut model {
            // This is left over from training, and would make tokens random.
            model.dropout = None;
        }
        Ok(Self(model, std::marker::PhantomData))
    }
}

impl<M> From<Uncached<M>> for ModelWrapper {
    fn from(model: Uncached<M>) -> Self {
        model.0
    }
}

impl<M> Model for Uncached<M> {
    type Trainer = <ModelWrapper as Model>::Trainer;

    fn tokenize(&self, word: &str) -> Result<Vec<Token>> {
        self.0.tokenize(word)
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.0.id_to_token(id)
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        self.0.get_vocab()
    }

    fn get_vocab_size(&self) -> usize {
        self.0.get_vocab_size()
    }

    fn save(&self, folder: &Path, prefix: Option<&str>) -> Result<Vec<PathBuf>> {
        self.0.save(folder, prefix)
    }

    fn get_trainer(&self) -> Self::Trainer {
        self.0.get_trainer()
    }
}
