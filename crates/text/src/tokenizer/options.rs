//! Applies the options of `tokenizer_config.json` to the pipeline that `tokenizer.json` describes, as Transformers does.

use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, Tokenizer};
use tokenmill_models::TokenizerOptions;

pub(super) fn apply(options: TokenizerOptions, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
    if let Some(&NormalizerWrapper::BertNormalizer(mut normalizer)) = tokenizer.get_normalizer() {
        normalizer.lowercase = options.do_lower_case.unwrap_or(normalizer.lowercase);
        normalizer.strip_accents = options.strip_accents.unwrap_or(normalizer.strip_accents);
        normalizer.handle_chinese_chars = options.tokenize_chinese_chars.unwrap_or(normalizer.handle_chinese_chars);
        tokenizer.with_normalizer(Some(normalizer))?;
    }
    if let Some(&PreTokenizerWrapper::ByteLevel(mut byte_level)) = tokenizer.get_pre_tokenizer() {
        byte_level.add_prefix_space = options.add_prefix_space.unwrap_or(byte_level.add_prefix_space);
        tokenizer.with_pre_tokenizer(Some(byte_level));
    }
    Ok(())
}
