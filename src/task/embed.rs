//! Embeddings: chooses a text's prompt, and puts its tokens between the model's special tokens.

use std::sync::Arc;

use derive_setters::Setters;
use tokenmill_core::{Result, ensure, error};
use tokenmill_models::Pooling;

use super::encode::{Output, PreparedInput, prepare_all, run_all};
use crate::Model;

/// The words that APIs and models have for each kind of input.
const INPUT_TYPES: [&[&str]; 4] = [
    &["query", "search_query"],
    &["document", "passage", "corpus", "search_document"],
    &["classification"],
    &["clustering"],
];

/// How texts are embedded. The default adds only the model's default prompt, and refuses a text that is too long.
#[derive(Clone, Debug, Default, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct EmbedSettings {
    /// Which of the model's [prompts](crate::ModelInfo::prompt_names) is put before each text.
    #[setters(into)]
    pub prompt_name: Option<String>,
    /// What the texts are, such as `query` or `document`. It chooses the model's prompt for those, if it has one.
    #[setters(into)]
    pub input_type: Option<String>,
    /// Keeps only the first so many values of each vector, and normalizes it again (Matryoshka embeddings).
    pub dimensions: Option<usize>,
    /// Whether a text that does not fit the context is cut from the end.
    pub truncate: bool,
}

/// The embedding of one text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Embedding {
    /// The values.
    pub vector: Vec<f32>,
    /// The number of tokens that the model was given.
    pub tokens: usize,
    /// Whether the end of the text was left out.
    pub was_truncated: bool,
}

impl Model {
    /// One vector for each text, pooled and normalized as the model says. It must be an embedding model, and a text
    /// that does not fit its context is refused.
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        let embeddings = self.embed_with(texts, &EmbedSettings::default())?;
        Ok(embeddings.into_iter().map(|embedding| embedding.vector).collect())
    }

    /// As [`Model::embed`], with settings.
    pub fn embed_with(&self, texts: &[impl AsRef<str>], settings: &EmbedSettings) -> Result<Vec<Embedding>> {
        pollster::block_on(self.start_embedding(&Vec::from_iter(texts.iter().map(AsRef::as_ref)), settings)?)
    }

    /// As [`Model::embed_with`], for async code under any runtime. The texts are tokenized before it returns, and computed
    /// while the future is awaited. Dropping that cancels the work.
    pub fn start_embedding(
        &self,
        texts: &[&str],
        settings: &EmbedSettings,
    ) -> Result<impl Future<Output = Result<Vec<Embedding>>> + Send + use<>> {
        self.embedding_prompt(settings)?;
        let inputs = prepare_all(texts, "text", self.info().threads, |text| self.prepare_embedding(text, settings))?;
        let embedding = |(input, vector): (PreparedInput, _)| Embedding {
            vector,
            tokens: input.ids().len(),
            was_truncated: input.was_truncated(),
        };
        Ok(async move { Ok(run_all(inputs).await?.into_iter().map(embedding).collect()) })
    }

    /// Checks the settings, and gives what they put before each text. It is `None` if no prompt applies.
    pub fn embedding_prompt(&self, settings: &EmbedSettings) -> Result<Option<&str>> {
        let pooling = self.embedder()?;
        let most = self.info().dimensions;
        if let Some(dimensions) = settings.dimensions {
            ensure!(
                (1..=most).contains(&dimensions),
                InvalidInput,
                "dimensions must be from 1 to {most} for this model"
            );
        }
        let default = pooling.default_prompt.as_ref().and_then(|name| pooling.prompts.get(name));
        let prompt = match (&settings.prompt_name, &settings.input_type) {
            (Some(_), Some(_)) => {
                return Err(error!(InvalidInput, "give a prompt name or an input type, and not both"));
            }
            (Some(name), None) => Some(named_prompt(pooling, name)?),
            (None, Some(input_type)) => prompt_for(pooling, input_type)?,
            (None, None) => default,
        };
        ensure!(
            pooling.includes_prompt || prompt.is_none_or(String::is_empty),
            InvalidInput,
            "this model leaves a prompt out of its pooling (`include_prompt`), which is not supported; ask for none"
        );
        Ok(prompt.map(String::as_str))
    }

    /// Tokenizes one text to embed, for [`PreparedInput::start`].
    pub fn prepare_embedding(&self, text: &str, settings: &EmbedSettings) -> Result<PreparedInput> {
        let pooling = self.embedder()?;
        let text = format!("{}{text}", self.embedding_prompt(settings)?.unwrap_or_default());
        let text = if pooling.lowercase { text.to_lowercase() } else { text };
        let [start, end] = self.text().embedding_affixes();
        let room =
            if settings.truncate { self.info().context.saturating_sub(start.len() + end.len()) } else { usize::MAX };
        let mut ids = self.text().encode_to_embed(&text, room)?;
        let was_truncated = ids.len() > room;
        ids.truncate(room);
        let output = Output::Embedding(pooling.clone(), settings.dimensions);
        PreparedInput::new(self, [start, ids, end].concat(), output, was_truncated)
    }

    /// As [`Model::prepare_embedding`], for ids that have the model's special tokens around them. They are taken as
    /// they are, so of the settings only `dimensions` applies.
    pub fn prepare_embedding_ids(&self, ids: Vec<u32>, settings: &EmbedSettings) -> Result<PreparedInput> {
        self.embedding_prompt(settings)?;
        let names_prompt = settings.prompt_name.is_some() || settings.input_type.is_some();
        ensure!(!names_prompt, InvalidInput, "a prompt cannot be put before token ids; send the text");
        self.info().check_ids(&ids, true)?;
        let input =
            PreparedInput::new(self, ids, Output::Embedding(self.embedder()?.clone(), settings.dimensions), false)?;
        // Nothing else tells the model's own ids from those of another tokenizer.
        let [start, end] = self.text().embedding_affixes();
        ensure!(
            input.ids().starts_with(&start) && input.ids().ends_with(&end),
            InvalidInput,
            "these are not this model's token ids, which start with {start:?} and end with {end:?}; send the text"
        );
        Ok(input)
    }

    fn embedder(&self) -> Result<&Arc<Pooling>> {
        self.pooling.as_ref().filter(|pooling| !pooling.reranks).ok_or_else(|| {
            let work = match self.info() {
                info if info.reranks => "reranks",
                info if info.transcribes => "transcribes",
                _ => "writes text",
            };
            error!(
                InvalidInput,
                "this model {work} and gives no embeddings; use one such as sentence-transformers/all-MiniLM-L6-v2"
            )
        })
    }
}

fn named_prompt<'a>(pooling: &'a Pooling, name: &str) -> Result<&'a String> {
    pooling.prompts.get(name).ok_or_else(|| {
        let name: String = name.chars().take(100).collect();
        let remedy = match Vec::from_iter(pooling.prompts.keys().map(String::as_str)).join(", ") {
            names if names.is_empty() => "its files name none, so put the prompt before each text yourself".to_owned(),
            names => format!("use one of: {names}"),
        };
        error!(InvalidInput, "this model has no prompt named {name:?}; {remedy}")
    })
}

/// The prompt that has the name of an input type, or another word for it.
fn prompt_for<'a>(pooling: &'a Pooling, input_type: &str) -> Result<Option<&'a String>> {
    let find = |wanted: &&str| pooling.prompts.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
    let words = INPUT_TYPES.into_iter().find(|words| words.iter().any(|word| word.eq_ignore_ascii_case(input_type)));
    // sentence-transformers saves an empty `document` prompt beside one that is named `passage`.
    let found =
        [input_type].iter().chain(words.unwrap_or_default()).filter_map(find).min_by_key(|(_, text)| text.is_empty());
    ensure!(
        found.is_some() || words.is_some(),
        InvalidInput,
        "the input type must be query, document, classification, clustering or the name of one of the model's prompts"
    );
    Ok(found.map(|(_, prompt)| prompt))
}
