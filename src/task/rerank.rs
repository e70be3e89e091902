//! Reranking: joins a query and a document as a cross-encoder or Qwen3-Reranker takes them.

use derive_setters::Setters;
use tokenmill_core::{Result, ensure, error};
use tokenmill_text::PairTemplate;

use super::encode::{Output, PreparedInput, prepare_all, run_all};
use crate::Model;

/// The prompt that Qwen3-Reranker was trained with, which goes around an instruction, a query and a document.
const QWEN3_START: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and \
                           the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n\
                           <|im_start|>user\n";
const QWEN3_END: &str = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

/// How documents are scored. The default refuses one that does not fit the context beside the query.
#[derive(Clone, Debug, Default, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct RerankSettings {
    /// What makes a document relevant, for Qwen3-Reranker. Its default is to answer a web search.
    #[setters(into)]
    pub instruction: Option<String>,
    /// Whether a pair that does not fit the context is cut. The longer of its two texts loses its end first.
    pub truncate: bool,
    /// Cuts each document to this many tokens.
    pub max_document_tokens: Option<usize>,
}

/// One document's place in a ranking.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RankedDocument {
    /// Its index among the documents that were given.
    pub index: usize,
    /// Its relevance from 0 to 1, which is the sigmoid of the model's logit.
    pub score: f32,
    /// The number of tokens that the model was given, with the query's.
    pub tokens: usize,
    /// Whether some of the document or the query was left out.
    pub was_truncated: bool,
}

impl Model {
    /// Scores each document's relevance to a query, and returns them with the best first. The model must be a
    /// cross-encoder or Qwen3-Reranker.
    pub fn rerank(
        &self,
        query: &str,
        documents: &[impl AsRef<str>],
        settings: &RerankSettings,
    ) -> Result<Vec<RankedDocument>> {
        pollster::block_on(self.start_reranking(
            query,
            &Vec::from_iter(documents.iter().map(AsRef::as_ref)),
            settings,
        )?)
    }

    /// As [`Model::rerank`], for async code under any runtime. The texts are tokenized before it returns, and computed while
    /// the future is awaited. Dropping that cancels the work.
    pub fn start_reranking(
        &self,
        query: &str,
        documents: &[&str],
        settings: &RerankSettings,
    ) -> Result<impl Future<Output = Result<Vec<RankedDocument>>> + Send + use<>> {
        // A fault in the query or the settings is no document's.
        self.prepare_pair(query, "", settings)?;
        let prepare = |document: &str| self.prepare_pair(query, document, settings);
        let inputs = prepare_all(documents, "document", self.info().threads, prepare)?;
        Ok(async move {
            let results = run_all(inputs).await?;
            let mut ranking =
                Vec::from_iter(results.into_iter().enumerate().map(|(index, (input, score))| RankedDocument {
                    index,
                    score: score[0],
                    tokens: input.ids().len(),
                    was_truncated: input.was_truncated(),
                }));
            ranking.sort_by(|one, other| other.score.total_cmp(&one.score));
            Ok(ranking)
        })
    }

    /// Tokenizes a query with one document, for [`PreparedInput::start`].
    pub fn prepare_pair(&self, query: &str, document: &str, settings: &RerankSettings) -> Result<PreparedInput> {
        let output = self.score_output()?;
        let is_decoder = self.pooling.as_ref().is_none_or(|pooling| pooling.is_causal);
        let (template, texts) = if is_decoder {
            self.qwen3_pair(query, document, settings)?
        } else {
            self.encoder_pair(query, document, settings)?
        };
        let PairTemplate { start, middle, end, second_type } = template;

        let room = self.info().context.saturating_sub(start.len() + middle.len() + end.len());
        let wanted = if settings.truncate { room } else { usize::MAX };
        let most = settings.max_document_tokens.unwrap_or(usize::MAX);
        let mut first = self.text().encode_to_embed(&texts[0], wanted)?;
        let mut second = self.text().encode_to_embed(&texts[1], wanted.min(most))?;
        let whole_len = first.len() + second.len();
        second.truncate(most);
        if settings.truncate && is_decoder {
            // The first text ends with a part of the prompt, so only the document can be cut.
            ensure!(first.len() < room, ContextOverflow, "the query leaves no room for a document; shorten it");
            second.truncate(room - first.len());
        } else if settings.truncate {
            truncate_longest_first(&mut first, &mut second, room);
        }

        let was_truncated = first.len() + second.len() < whole_len;
        let second_text = second_type.map(|offset| start.len() + first.len() + offset);
        let mut input = PreparedInput::new(self, [start, first, middle, second, end].concat(), output, was_truncated)?;
        input.second_text = second_text.filter(|_| self.pooling.as_ref().is_some_and(|it| it.takes_token_types));
        Ok(input)
    }

    fn score_output(&self) -> Result<Output> {
        ensure!(
            self.info().can_rerank(),
            InvalidInput,
            "this model is no reranker; use Qwen3-Reranker, or a classifier with one label such as \
             cross-encoder/ms-marco-MiniLM-L6-v2"
        );
        if let Some(pooling) = &self.pooling {
            return Ok(Output::Classified(pooling.clone()));
        }
        let id_of = |word: &str| match self.text().encode(word)?[..] {
            [id] => self.info().check_ids(&[id], false).map(|()| id as usize),
            _ => Err(error!(
                InvalidInput,
                "this model has no token for {word:?}, so it cannot rerank; use Qwen3-Reranker"
            )),
        };
        Ok(Output::YesOrNo([id_of("yes")?, id_of("no")?]))
    }

    fn encoder_pair(
        &self,
        query: &str,
        document: &str,
        settings: &RerankSettings,
    ) -> Result<(PairTemplate, [String; 2])> {
        ensure!(settings.instruction.is_none(), InvalidInput, "a cross-encoder takes no instruction; drop it");
        let template = self.text().pair_template().ok_or_else(|| {
            error!(Model, "the model's tokenizer does not say how to join two texts; download its tokenizer.json again")
        })?;
        let lowercase = self.pooling.as_ref().is_some_and(|pooling| pooling.lowercase);
        Ok((template, [query, document].map(|text| if lowercase { text.to_lowercase() } else { text.to_owned() })))
    }

    /// The space before the document starts a word, so the two texts have the tokens that they would have as one.
    fn qwen3_pair(
        &self,
        query: &str,
        document: &str,
        settings: &RerankSettings,
    ) -> Result<(PairTemplate, [String; 2])> {
        let instruction = settings.instruction.as_ref().or(self.info().rerank_instruction.as_ref());
        let instruction =
            instruction.ok_or_else(|| error!(Model, "this reranker scores in a way of its own; use Qwen3-Reranker"))?;
        let (start, end) = (self.text().encode_raw(QWEN3_START)?, self.text().encode_raw(QWEN3_END)?);
        let texts = [format!("<Instruct>: {instruction}\n<Query>: {query}\n<Document>:"), format!(" {document}")];
        Ok((PairTemplate { start, middle: Vec::new(), end, second_type: None }, texts))
    }
}

/// Cuts two texts to `room` tokens in all, as Transformers does. The shorter keeps up to half of the room.
fn truncate_longest_first(first: &mut Vec<u32>, second: &mut Vec<u32>, room: usize) {
    let (shorter, longer) = if first.len() > second.len() { (second, first) } else { (first, second) };
    shorter.truncate(room / 2);
    longer.truncate(room - shorter.len());
}
