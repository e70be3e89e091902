//! A vocabulary in GGUF's terms, which is also how APR files and `vocab.json` are read.

/// What a GGUF vocabulary says a token is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// A piece of text that merges can build, or a single byte.
    Text,
    /// A special token, which only a template may write.
    Control,
    /// A word that is matched whole in any text, such as `<think>`.
    Added,
    /// Padding.
    Unused,
}

impl TokenKind {
    pub(crate) fn from_gguf_type(number: f64) -> Self {
        match number as u8 {
            2 | 3 => Self::Control,
            4 => Self::Added,
            5 => Self::Unused,
            _ => Self::Text,
        }
    }
}

/// The vocabulary of a GGUF file, or that of an APR file in the same terms.
#[derive(Clone, Default)]
pub struct GgufVocabulary {
    /// The algorithm: `gpt2` for byte-level BPE, `llama` for SentencePiece, `gemma4` for that with merges, `bert` for
    /// WordPiece, `t5` for Unigram.
    pub model: String,
    /// The name of the pattern that splits text into words.
    pub pre_tokenizer: Option<String>,
    /// The text of each token.
    pub tokens: Vec<String>,
    /// The kind of each token.
    pub kinds: Vec<TokenKind>,
    /// For SentencePiece and Unigram, the score of each token; higher is preferred.
    pub scores: Vec<f64>,
    /// For BPE, the merges in order, as two tokens with a space between them.
    pub merges: Vec<String>,
    /// For SentencePiece, whether a space is put before text.
    pub add_space_prefix: bool,
    /// Whether most control tokens strip the white space that follows them (`rstrip`).
    pub strips_after_controls: bool,
    /// The unknown token (`<unk>`).
    pub unknown: Option<u32>,
    /// For WordPiece, whether text is put in lower case.
    pub lowercase: bool,
    /// For WordPiece, whether accents are dropped. The default follows `lowercase`.
    pub strip_accents: Option<bool>,
    /// For Unigram, SentencePiece's table for normalizing text. It may be empty.
    pub precompiled_charsmap: Vec<u8>,
    /// Whether it is an encoder's, whose texts go between two special tokens.
    pub is_encoder: bool,
    /// Whether its file names a pooling, as that of an embedding model or a reranker does.
    pub is_pooled: bool,
}
