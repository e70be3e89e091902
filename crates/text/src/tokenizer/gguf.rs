//! Builds a tokenizer from the arrays in a GGUF file.

use tokenizers::{
    AddedToken, ModelWrapper, NormalizerWrapper, PostProcessorWrapper, Tokenizer,
    models::{
        bpe::{BPE, BpeBuilder, Merges, Vocab},
        unigram::Unigram,
        wordpiece::WordPiece,
    },
    normalizers::{self, BertNormalizer, NFC, Precompiled, Prepend, Replace},
    pre_tokenizers::{
        bert::BertPreTokenizer,
        byte_level::ByteLevel,
        metaspace::{Metaspace, PrependScheme},
        sequence::Sequence,
        whitespace::WhitespaceSplit,
    },
    processors::{bert::BertProcessing, roberta::RobertaProcessing},
};
use tokenmill_core::{Error, Result, error};
use tokenmill_models::{GgufVocabulary, TokenKind};

use super::{
    normalizer_limits,
    pre_tokenizers::{PRE_TOKENIZERS, PreTokenizerSpec},
};

/// No SentencePiece merges are derived for a longer token, since finding them takes time quadratic in its length.
const MAX_MERGED_BYTES: usize = 1024;

/// Returns the tokenizer, and whether its kind expects BOS when the file does not say.
pub(super) fn build(mut source: GgufVocabulary) -> Result<(Tokenizer, bool)> {
    let mut added = Vec::new();
    let pieces = if source.model == "t5" { unigram_pieces(&source) } else { Vec::new() };
    let is_encoder = source.is_encoder;
    let mut vocabulary = Vocab::with_capacity(source.tokens.len());
    let unknown = source.unknown.and_then(|id| source.tokens.get(id as usize)).cloned();
    for ((id, token), &kind) in (0..).zip(std::mem::take(&mut source.tokens)).zip(&source.kinds) {
        if matches!(kind, TokenKind::Control | TokenKind::Added) {
            let strips = source.strips_after_controls && !matches!(&*token, "<unk>" | "<s>" | "<|endoftext|>");
            added.push(AddedToken::from(&token, kind == TokenKind::Control).normalized(false).rstrip(strips));
        }
        if kind != TokenKind::Unused {
            vocabulary.insert(token, id);
        }
    }
    let (mut tokenizer, adds_bos) = match source.model.as_str() {
        "gpt2" => byte_level(source, vocabulary)?,
        "llama" => (
            sentence_piece(merges_from_scores(&source, vocabulary), unknown, source.add_space_prefix)
                .map_err(malformed)?,
            true,
        ),
        "gemma4" => (
            sentence_piece(with_merges(vocabulary, source.merges)?, unknown, source.add_space_prefix)
                .map_err(malformed)?,
            true,
        ),
        "bert" => (word_piece(&source, vocabulary, unknown).map_err(malformed)?, false),
        "t5" => (unigram(&source, pieces).map_err(malformed)?, false),
        other => return Err(unknown_model(other)),
    };
    tokenizer.add_tokens(added).map_err(malformed)?;
    if is_encoder && tokenizer.get_post_processor().is_none() {
        add_encoder_affixes(&mut tokenizer).map_err(malformed)?;
    }
    Ok((tokenizer, adds_bos))
}

/// Refuses a GGUF file's `tokenizer.ggml.model` and `tokenizer.ggml.pre` if no tokenizer could be built for them.
pub fn check_gguf_tokenizer(model: &str, pre: Option<&str>) -> Result<()> {
    match model {
        "gpt2" => pre_tokenizer(pre).map(drop),
        "llama" | "gemma4" | "bert" | "t5" => Ok(()),
        other => Err(unknown_model(other)),
    }
}

fn unknown_model(name: &str) -> Error {
    error!(Model, "tokenizer `{name}` is not supported; use the model's safetensors release")
}

fn pre_tokenizer(name: Option<&str>) -> Result<&'static PreTokenizerSpec> {
    let name = name.ok_or_else(|| {
        error!(Model, "`tokenizer.ggml.pre` is missing, so text cannot be split rightly; use a newer conversion")
    })?;
    let spec = PRE_TOKENIZERS.iter().find(|spec| spec.names.contains(&name));
    spec.ok_or_else(|| error!(Model, "pre-tokenizer `{name}` is not supported; use the model's safetensors release"))
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(Model, "the vocabulary is malformed ({cause}); download the model again")
}

fn with_merges(vocabulary: Vocab, merges: Vec<String>) -> Result<BpeBuilder> {
    // The crate panics on a merge whose result is longer than every token, so those are refused here.
    let longest = vocabulary.keys().map(String::len).max().unwrap_or(0);
    let merges = merges.into_iter().map(|merge| match merge.split_once(' ') {
        Some((left, right)) if left.len() + right.len() <= longest => Ok((left.to_owned(), right.to_owned())),
        _ => Err(malformed(format!("merge `{merge}` makes no token"))),
    });
    Ok(bpe(vocabulary, merges.collect::<Result<_>>()?))
}

/// A BPE model without the word cache, which would take up to 80 MiB in each thread.
fn bpe(vocabulary: Vocab, merges: Merges) -> BpeBuilder {
    BPE::builder().vocab_and_merges(vocabulary, merges).cache_capacity(0)
}

fn byte_level(source: GgufVocabulary, vocabulary: Vocab) -> Result<(Tokenizer, bool)> {
    let spec = pre_tokenizer(source.pre_tokenizer.as_deref())?;
    // These tokenizers normalize text, which llama.cpp leaves out. An embedding must be the model's own all the same.
    let name = source.pre_tokenizer.as_deref();
    let composes = name == Some("modern-bert") || (name == Some("qwen2") && source.is_pooled);
    let model = with_merges(vocabulary, source.merges)?;
    let mut tokenizer = Tokenizer::new(model.ignore_merges(spec.ignore_merges).build().map_err(malformed)?);
    tokenizer.with_pre_tokenizer(Some(spec.build().map_err(malformed)?)).with_decoder(Some(ByteLevel::default()));
    if composes {
        tokenizer.with_normalizer(Some(NFC)).map_err(malformed)?;
    }
    Ok((tokenizer, spec.adds_bos))
}

/// Has texts and pairs of texts put between special tokens, in BERT's way or else in RoBERTa's.
fn add_encoder_affixes(tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
    let mark = |name: &str| tokenizer.token_to_id(name).map(|id| (name.to_owned(), id));
    let post_processor: PostProcessorWrapper = match [["[SEP]", "[CLS]"], ["</s>", "<s>"]].map(|names| names.map(mark))
    {
        [[Some(sep), Some(cls)], _] => BertProcessing::new(sep, cls).into(),
        [_, [Some(sep), Some(cls)]] => RobertaProcessing::new(sep, cls).into(),
        _ => return Err("it has neither [CLS] nor <s>".into()),
    };
    tokenizer.with_post_processor(Some(post_processor));
    Ok(())
}

/// The text and the score of each token. Padding gets a text that no word can hold.
fn unigram_pieces(source: &GgufVocabulary) -> Vec<(String, f64)> {
    let pieces = source.tokens.iter().zip(&source.scores).zip(&source.kinds);
    let piece = |((token, &score), &kind): ((&String, _), _)| match kind {
        TokenKind::Unused => (" ".to_owned(), 0.0),
        _ => (token.clone(), score),
    };
    pieces.map(piece).collect()
}

/// SentencePiece's Unigram model, with the steps that Transformers gives XLM-RoBERTa.
fn unigram(source: &GgufVocabulary, pieces: Vec<(String, f64)>) -> tokenizers::Result<Tokenizer> {
    let unknown = source.unknown.map(|id| id as usize).or_else(|| pieces.iter().position(|(text, _)| text == "<unk>"));
    let mut model = ModelWrapper::from(Unigram::from(pieces, unknown, false)?);
    model.resize_cache(0);
    let mut tokenizer = Tokenizer::new(model);
    if let Some((&trie_bytes, rest)) = source.precompiled_charsmap.split_first_chunk() {
        // The crate would allocate that much before it reads any.
        if u32::from_le_bytes(trie_bytes) as usize > rest.len() {
            return Err("its table of characters is truncated".into());
        }
        tokenizer.with_normalizer(Some(Precompiled::from(&source.precompiled_charsmap)?))?;
    }
    let prefix = if source.add_space_prefix { PrependScheme::Always } else { PrependScheme::Never };
    let steps = vec![WhitespaceSplit.into(), Metaspace::new('▁', prefix, true).into()];
    tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
    normalizer_limits::check_tokenizer(&tokenizer)?;
    Ok(tokenizer)
}

/// GGUF marks the pieces that start a word, as SentencePiece does, where WordPiece marks those that continue one.
fn word_piece(source: &GgufVocabulary, vocabulary: Vocab, unknown: Option<String>) -> tokenizers::Result<Tokenizer> {
    let respell = |(token, id): (String, u32)| match token.strip_prefix('▁') {
        Some(word) => (word.to_owned(), id),
        // Older converters did not mark the bracketed control tokens as such.
        None if source.kinds[id as usize] == TokenKind::Control || (token.starts_with('[') && token.len() > 1) => {
            (token, id)
        }
        None => (format!("##{token}"), id),
    };
    let vocabulary: Vocab = vocabulary.into_iter().map(respell).collect();
    let mark = |name: &str| vocabulary.get(name).map(|&id| (name.to_owned(), id)).ok_or(format!("{name} is missing"));
    let post_processor = BertProcessing::new(mark("[SEP]")?, mark("[CLS]")?);
    let model = WordPiece::builder().vocab(vocabulary).unk_token(unknown.unwrap_or_else(|| "[UNK]".into()));
    let mut tokenizer = Tokenizer::new(model.build()?);
    tokenizer.with_normalizer(Some(BertNormalizer::new(true, true, source.strip_accents, source.lowercase)))?;
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer)).with_post_processor(Some(post_processor));
    Ok(tokenizer)
}

/// SentencePiece joins the pair whose result scores highest, which is BPE with the merges in that order.
fn merges_from_scores(source: &GgufVocabulary, vocabulary: Vocab) -> BpeBuilder {
    let mut ranked = Vec::new();
    let is_merged =
        |token: &str, id: u32| source.kinds[id as usize] == TokenKind::Text && token.len() <= MAX_MERGED_BYTES;
    for (token, &id) in vocabulary.iter().filter(|&(token, &id)| is_merged(token, id)) {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let halves = halves.filter(|&(left, right)| vocabulary.contains_key(left) && vocabulary.contains_key(right));
        ranked.extend(halves.map(|(left, right)| (source.scores[id as usize], id, left, right)));
    }
    // Among equal scores, SentencePiece takes the leftmost pair, which is the one that grows the longest piece.
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.2.len().cmp(&a.2.len())).then(a.1.cmp(&b.1)));
    let merges: Merges = ranked.into_iter().map(|(_, _, left, right)| (left.to_owned(), right.to_owned())).collect();
    bpe(vocabulary, merges)
}

/// A tokenizer whose pieces spell a space as `▁`, and that falls back on bytes.
fn sentence_piece(model: BpeBuilder, unknown: Option<String>, add_space_prefix: bool) -> tokenizers::Result<Tokenizer> {
    let mut model = model.byte_fallback(true);
    if let Some(unknown) = unknown {
        model = model.unk_token(unknown);
    }
    let mut steps: Vec<NormalizerWrapper> = vec![Replace::new(" ", "▁")?.into()];
    steps.extend(add_space_prefix.then(|| Prepend::new("▁".to_owned()).into()));
    let mut tokenizer = Tokenizer::new(model.build()?);
    tokenizer.with_normalizer(Some(normalizers::Sequence::new(steps)))?;
    Ok(tokenizer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merges_build_a_token_of_1024_bytes_and_no_longer() {
        let mut tokens = Vec::from_iter((0..=10).map(|power| "a".repeat(1 << power)));
        let longer = "a".repeat(1024) + "b";
        tokens.extend(["b".to_owned(), longer.clone()]);
        let kinds = vec![TokenKind::Text; 13];
        let scores = (0..13).map(|id| -f64::from(id)).collect();
        let source = GgufVocabulary { model: "llama".into(), tokens, kinds, scores, ..GgufVocabulary::default() };
        assert_eq!(build(source).unwrap().0.encode_fast(longer, false).unwrap().get_ids(), [10, 11]);
    }
}
