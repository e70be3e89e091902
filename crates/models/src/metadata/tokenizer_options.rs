//! The keys of `tokenizer_config.json` with which Transformers' tokenizer classes override `tokenizer.json`.

use serde_json::Value;

/// Each is `None` if the file does not set it, or if the tokenizer's class would not read it.
#[derive(Clone, Copy, Default)]
pub struct TokenizerOptions {
    /// Whether BERT's normalizer makes text lowercase.
    pub do_lower_case: Option<bool>,
    /// Whether it removes accents. An inner `None` makes that follow the case.
    pub strip_accents: Option<Option<bool>>,
    /// Whether it puts spaces around each ideograph.
    pub tokenize_chinese_chars: Option<bool>,
    /// Whether the pre-tokenizer of GPT-2 or RoBERTa puts a space before the text.
    pub add_prefix_space: Option<bool>,
}

impl TokenizerOptions {
    pub(crate) fn read(tokenizer_config: &Value) -> Self {
        let class = tokenizer_config["tokenizer_class"].as_str().unwrap_or_default().trim_end_matches("Fast");
        let flag = |key: &str| tokenizer_config[key].as_bool();
        // Without a class, that of the model's type is used, and the steps in `tokenizer.json` tell which that is.
        let is_like_bert = ["BertTokenizer", "MPNetTokenizer", ""].contains(&class);
        let is_like_gpt2 = ["GPT2Tokenizer", "RobertaTokenizer", ""].contains(&class);
        Self {
            do_lower_case: flag("do_lower_case").filter(|_| is_like_bert),
            strip_accents: tokenizer_config.get("strip_accents").map(Value::as_bool).filter(|_| is_like_bert),
            tokenize_chinese_chars: flag("tokenize_chinese_chars").filter(|_| is_like_bert),
            add_prefix_space: flag("add_prefix_space").filter(|_| is_like_gpt2),
        }
    }
}
