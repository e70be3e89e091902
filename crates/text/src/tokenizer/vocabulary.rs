//! Wraps the `tokenizers` crate: encodes text with or without its special tokens, and gives each token's bytes.
//!
//! A rendered prompt mixes the template's control tokens with untrusted text. Before rendering, [`ESCAPE`] is inserted
//! into every control token in that text. It is removed again after the real control tokens have been matched.

use std::{
    borrow::Cow,
    cell::Cell,
    collections::{BTreeSet, HashMap},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::OnceLock,
};

use aho_corasick::AhoCorasick;
use tokenizers::{
    AddedToken, DecoderWrapper, Model, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token,
    Tokenizer, normalizer,
};
use tokenmill_core::{Result, error};
use tokenmill_models::{self as models, read_member};

use super::{
    ESCAPE, fim_markers, gguf, normalizer_limits, options, uncached,
    windows::{TokenSpan, Windows},
};
use crate::reasoning::REASONING_TAGS;

/// Tags that stay in the text of a reply even if a model marks them special. Reasoning tags do too.
const VISIBLE_TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

/// An added token, which is matched whole before the rest of the text is tokenized.
struct Added {
    spelling: String,
    /// Whether the model marks it special, which keeps it out of a reply's text.
    is_special: bool,
    /// Whether only a template may write it. That is so for special tokens, and for others that look like them.
    is_control: bool,
}

/// The special tokens around and between the two texts of a pair.
pub struct PairTemplate {
    /// Those before the first text.
    pub start: Vec<u32>,
    /// Those between the texts.
    pub middle: Vec<u32>,
    /// Those after the second.
    pub end: Vec<u32>,
    /// How many tokens after the first text token type 1 starts, if it is used.
    pub second_type: Option<usize>,
}

pub(crate) struct Vocabulary {
    pub(super) tokenizer: Tokenizer,
    pub(super) windows: Windows,
    /// Whether this is byte-level BPE, which writes each byte as one printable character. Otherwise it is
    /// SentencePiece.
    pub(super) byte_level: bool,
    /// Whether the model's format expects BOS when it does not say.
    adds_bos: Option<bool>,
    /// Whether the tokenizer adds a dummy prefix space, which the first token of a reply then has too.
    pub prefixes_space: bool,
    added: HashMap<u32, Added>,
    /// Finds the text of any control token.
    controls: AhoCorasick,
    /// The punctuation characters that control tokens start with, such as `<`.
    control_starts: BTreeSet<char>,
    /// Whether some control token is matched after normalization, which can turn other text into it.
    normalizes_controls: bool,
    longest_token: OnceLock<usize>,
}

impl Vocabulary {
    pub fn new(
        source: models::Vocabulary,
        more: &[models::AddedToken],
        overrides: models::TokenizerOptions,
        model: &Path,
    ) -> Result<Self> {
        let (tokenizer, adds_bos, path) = match source {
            models::Vocabulary::Json(path) => {
                let mut tokenizer = from_json(&path)?;
                let amend =
                    || options::apply(overrides, &mut tokenizer).and_then(|()| add_tokens(&mut tokenizer, more));
                catch_panic(amend).map_err(|cause| {
                    error!(Model, "the added tokens beside it are faulty ({cause}); download them again").in_file(&path)
                })?;
                (tokenizer, None, path)
            }
            models::Vocabulary::Gguf(vocabulary) => {
                let (tokenizer, adds_bos) = gguf::build(vocabulary).map_err(|error| error.in_file(model))?;
                (tokenizer, Some(adds_bos), model.to_owned())
            }
        };
        let is_byte_level = |decoder: &DecoderWrapper| matches!(decoder, DecoderWrapper::ByteLevel(_));
        let byte_level = tokenizer.get_decoder().is_some_and(|decoder| match decoder {
            DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(is_byte_level),
            single => is_byte_level(single),
        });

        let describe = |token: AddedToken| Added {
            is_special: token.special,
            is_control: token.special
                || looks_like_role_marker(&token.content)
                || fim_markers::is_marker(&token.content),
            spelling: token.content,
        };
        let added: HashMap<_, _> =
            tokenizer.get_added_tokens_decoder().into_iter().map(|(id, token)| (id, describe(token))).collect();
        let controls = added.values().filter(|token| token.is_control && token.spelling.chars().count() > 1);
        let controls = controls.map(|token| &token.spelling);
        let control_starts =
            controls.clone().filter_map(|text| text.chars().next()).filter(char::is_ascii_punctuation).collect();
        let normalizes_controls = tokenizer.get_normalizer().is_some()
            && tokenizer.get_added_tokens_decoder().iter().any(|(id, token)| token.normalized && added[id].is_control);
        let controls = AhoCorasick::new(controls).map_err(|cause| error!(Model, "{cause}").in_file(&path))?;
        let mut vocabulary = Self {
            windows: Windows::of(&tokenizer),
            tokenizer,
            byte_level,
            adds_bos,
            prefixes_space: false,
            added,
            controls,
            control_starts,
            normalizes_controls,
            longest_token: OnceLock::new(),
        };
        let first = vocabulary.encode("a").ok().and_then(|ids| vocabulary.bytes(*ids.first()?));
        vocabulary.prefixes_space = first.is_some_and(|bytes| bytes.starts_with(b" "));
        Ok(vocabulary)
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.tokenizer.token_to_id(spelling)
    }

    pub fn is_control(&self, id: u32) -> bool {
        self.added.get(&id).is_some_and(|token| token.is_control)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.added.get(&id).is_some_and(|token| token.is_special)
    }

    pub fn is_added(&self, id: u32) -> bool {
        self.added.contains_key(&id)
    }

    /// The BOS id to add to every text, given the model's BOS token and its `add_bos_token` setting.
    pub fn bos(&self, named: Option<u32>, add: Option<bool>) -> Option<u32> {
        // A tokenizer.json asks for BOS through its post-processor, which adds it even to an empty text.
        let inserted = catch_panic(|| self.tokenizer.encode_fast("", true))
            .ok()
            .and_then(|encoding| encoding.get_ids().first().copied());
        let inserted = inserted.filter(|&id| named.is_none_or(|named| named == id));
        if add.or(self.adds_bos).unwrap_or(inserted.is_some()) { named.or(inserted) } else { None }
    }

    /// The ids that an encoder's tokenizer puts before and after a text.
    pub fn encoder_affixes(&self) -> [Vec<u32>; 2] {
        let Ok(sample) = catch_panic(|| self.tokenizer.encode_fast("a", true)) else { return Default::default() };
        let ids = sample.get_ids();
        let marks = sample.get_special_tokens_mask();
        let before = marks.iter().take_while(|&&mark| mark == 1);
        let after = marks.iter().rev().take_while(|&&mark| mark == 1);
        [ids[..before.count()].to_vec(), ids[ids.len() - after.count()..].to_vec()]
    }

    /// How a cross-encoder's tokenizer joins two texts, if it does.
    pub fn pair_template(&self) -> Option<PairTemplate> {
        let sample = catch_panic(|| self.tokenizer.encode_fast(("a", "a"), true)).ok()?;
        let marks = sample.get_special_tokens_mask();
        let first = marks.iter().position(|&mark| mark == 0)?;
        let first_end = first + marks[first..].iter().position(|&mark| mark == 1)?;
        let second = first_end + marks[first_end..].iter().position(|&mark| mark == 0)?;
        let second_end = marks.iter().rposition(|&mark| mark == 0)? + 1;
        let ids = sample.get_ids();
        let second_type = sample.get_type_ids()[first_end..=second].iter().position(|&token_type| token_type == 1);
        Some(PairTemplate {
            start: ids[..first].to_vec(),
            middle: ids[first_end..second].to_vec(),
            end: ids[second_end..].to_vec(),
            second_type,
        })
    }

    /// The most bytes that a token stands for.
    pub fn longest_token(&self) -> usize {
        let lengths = || (0..self.tokenizer.get_vocab_size(true) as u32).filter_map(|id| Some(self.bytes(id)?.len()));
        *self.longest_token.get_or_init(|| lengths().fold(1, usize::max))
    }

    /// Prepares text for [`Self::encode`] so that its control tokens are honoured.
    pub fn escape_raw(text: &str) -> Cow<'_, str> {
        if text.contains(ESCAPE) { text.replace(ESCAPE, &String::from_iter([ESCAPE; 2])).into() } else { text.into() }
    }

    /// Prepares text for [`Self::encode`] so that no control token is matched in it, by inserting [`ESCAPE`] into each.
    pub fn escape_special<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let text = Self::escape_raw(text);
        if !self.controls.is_match(&*text) {
            return text;
        }
        let mut escaped = String::with_capacity(text.len());
        for piece in self.cut_controls(&text) {
            escaped.push_str(piece);
            escaped.push(ESCAPE);
        }
        escaped.pop();
        escaped.into()
    }

    /// Also escapes every character that could start a control token, in text that went through
    /// [`Self::escape_special`].
    pub fn escape_special_starts(&self, text: &str) -> String {
        let mut escaped = String::with_capacity(text.len());
        let mut rest = text.chars();
        while let Some(character) = rest.next() {
            escaped.push(character);
            if self.control_starts.contains(&character) && !rest.as_str().starts_with(ESCAPE) {
                escaped.push(ESCAPE);
            }
        }
        escaped
    }

    /// Counts the occurrences of each control token.
    pub fn controls_in<'a>(&self, text: &'a str) -> HashMap<&'a str, usize> {
        let mut counts = HashMap::new();
        for found in self.controls.find_overlapping_iter(text) {
            *counts.entry(&text[found.range()]).or_default() += 1;
        }
        counts
    }

    /// Splits text after the first character of each control token in it.
    fn cut_controls<'a>(&self, text: &'a str) -> impl Iterator<Item = &'a str> {
        // Matches come in the order of their ends, so their starts are collected first. A list of starts could take 8
        // times the memory of the text, so flags are used.
        let mut is_cut = vec![false; text.len() + 1];
        for found in self.controls.find_overlapping_iter(text) {
            is_cut[text.ceil_char_boundary(found.start() + 1)] = true;
        }
        let ends = (1..=text.len()).filter(move |&end| is_cut[end] || end == text.len());
        let mut start = 0;
        ends.map(move |end| &text[std::mem::replace(&mut start, end)..end])
    }

    pub fn unescape(text: &str) -> String {
        let keep = unescape_filter();
        text.chars().filter(|&character| keep(character)).collect()
    }

    /// Encodes text that went through [`Self::escape_raw`] or [`Self::escape_special`].
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_start(text, usize::MAX)
    }

    /// As [`Self::encode`], but it may stop once it has more than `max_tokens` ids.
    pub fn encode_start(&self, text: &str, max_tokens: usize) -> Result<Vec<u32>> {
        self.windows.encode(text, max_tokens, &|bytes| self.spans(text, bytes))
    }

    /// Tokenizes a byte range of a text on its own.
    pub(super) fn spans(&self, text: &str, bytes: Range<usize>) -> Result<Vec<TokenSpan>> {
        let mut spans = Vec::new();
        catch_panic(|| self.encode_piece(&text[bytes.clone()], bytes.start, &mut spans))
            .map_err(|cause| error!(Model, "the model's tokenizer is faulty ({cause}); download it again"))?;
        Ok(spans)
    }

    /// The pipeline of the `tokenizers` crate, with one more step: escapes are removed once control tokens have been
    /// matched.
    fn encode_piece(&self, text: &str, offset: usize, spans: &mut Vec<TokenSpan>) -> tokenizers::Result<()> {
        let tokenizer = &self.tokenizer;
        let mut parts = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
        let cuts = if self.normalizes_controls { self.find_normalized_controls(text, &parts) } else { Vec::new() };
        if !cuts.is_empty() {
            let ends = [&[0], &cuts[..], &[text.len()]].concat();
            return ends
                .windows(2)
                .try_for_each(|ends| self.encode_piece(&text[ends[0]..ends[1]], offset + ends[0], spans));
        }
        if text.contains(ESCAPE) {
            parts.normalize(|part| {
                part.filter(unescape_filter());
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut parts)?;
        }
        parts.tokenize(|word| {
            let mut tokens = self.tokenize(word.get())?;
            // BPE may drop an unknown character, and then it is not known where its tokens came from.
            let are_placed = tokens.last().is_some_and(|last| last.offsets.1 == word.len());
            for token in &mut tokens {
                let bytes = word.convert_offsets(normalizer::Range::Normalized(token.offsets.0..token.offsets.1));
                token.offsets = bytes.filter(|_| are_placed).map_or((0, word.len_original()), |it| (it.start, it.end));
            }
            Ok(tokens)
        })?;
        for (_, (start, end), tokens) in parts.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            let tokens = tokens.as_deref().unwrap_or_default();
            let start = offset + start;
            let end = offset + end;
            spans.extend(tokens.iter().enumerate().map(|(index, token)| TokenSpan {
                id: token.id,
                // The offsets of an added token are those of its normalized text.
                bytes: if tokens.len() == 1 { start..end } else { start + token.offsets.0..start + token.offsets.1 },
                starts_word: index == 0,
            }));
        }
        Ok(())
    }

    /// An offset at which to split each stretch of text that became a control token only through normalization.
    fn find_normalized_controls(&self, text: &str, parts: &PreTokenizedString) -> Vec<usize> {
        let splits = parts.get_splits(OffsetReferential::Original, OffsetType::Byte);
        let inside = splits.into_iter().filter_map(|(_, (start, end), tokens)| {
            let Added { spelling, is_control, .. } = self.added.get(&tokens.as_ref()?.first()?.id)?;
            let written = text.get(start..end).filter(|written| *is_control && !written.contains(spelling))?;
            let first = end - written.trim_start().len();
            Some(text.ceil_char_boundary(first + 1)).filter(|&cut| cut < end)
        });
        inside.collect()
    }

    /// A Unigram model has the control tokens among its own pieces, and would find them again in a word that is text.
    fn tokenize(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.tokenizer.get_model();
        let mut tokens = model.tokenize(word)?;
        if self.controls.is_match(word) && tokens.iter().any(|token| self.is_control(token.id)) {
            tokens.clear();
            let mut start = 0;
            for piece in self.cut_controls(word) {
                let placed =
                    |token: Token| Token { offsets: (start + token.offsets.0, start + token.offsets.1), ..token };
                tokens.extend(model.tokenize(piece)?.into_iter().map(placed));
                start += piece.len();
            }
        }
        Ok(tokens)
    }

    /// The bytes that a token stands for, if the vocabulary has it.
    pub fn bytes(&self, id: u32) -> Option<Vec<u8>> {
        if let Some(Added { spelling, is_control, .. }) = self.added.get(&id) {
            return Some(
                if self.byte_level || *is_control { spelling.clone() } else { spelling.replace('▁', " ") }.into_bytes(),
            );
        }
        let spelling = self.tokenizer.get_model().id_to_token(id)?;
        if self.byte_level {
            return Some(spelling.chars().map(byte_of).collect::<Option<_>>().unwrap_or_else(|| spelling.into_bytes()));
        }
        let hex = spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|hex| hex.len() == 2);
        let byte = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok());
        Some(byte.map_or_else(|| spelling.replace('▁', " ").into_bytes(), |byte| vec![byte]))
    }

    /// The text of some ids, if this is a WordPiece vocabulary and has them all. Its pieces do not hold their spaces.
    pub fn decode_pieces(&self, ids: &[u32]) -> Option<String> {
        let tokenizers::ModelWrapper::WordPiece(model) = self.tokenizer.get_model() else { return None };
        let pieces = ids.iter().map(|&id| String::from_utf8(self.bytes(id)?).ok()).collect::<Option<_>>()?;
        let decoder = tokenizers::decoders::wordpiece::WordPiece::new(model.continuing_subword_prefix.clone(), true);
        tokenizers::Decoder::decode(&decoder, pieces).ok()
    }

    /// The bytes that a token adds to a reply. An id that the vocabulary lacks adds U+FFFD.
    pub fn visible_bytes(&self, id: u32) -> Vec<u8> {
        let bytes = self.bytes(id).unwrap_or_else(|| char::REPLACEMENT_CHARACTER.to_string().into_bytes());
        let mut tags = REASONING_TAGS.iter().flat_map(|tags| [tags.start, tags.end]).chain(VISIBLE_TAGS);
        if self.is_special(id) && !tags.any(|tag| tag.as_bytes() == bytes) { Vec::new() } else { bytes }
    }
}

/// Whether a token has a form such as `<|user|>`. Some models do not flag their role markers as special, and GGUF
/// converters also recognise them by their form.
fn looks_like_role_marker(text: &str) -> bool {
    let inside = text.strip_prefix('<').and_then(|text| text.strip_suffix('>')).unwrap_or_default();
    inside.len() > 2 && (inside.starts_with(['|', '｜']) || inside.ends_with('|'))
}

/// Turns a panic of the `tokenizers` crate into an error. It panics on several kinds of inconsistent file, and keeps no
/// state between calls that a panic could damage.
fn catch_panic<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    CATCHES_PANIC.set(true);
    let result = catch_unwind(AssertUnwindSafe(call));
    CATCHES_PANIC.set(false);
    result.unwrap_or_else(|_| Err("its parts are inconsistent".into()))
}

thread_local! {
    static CATCHES_PANIC: Cell<bool> = const { Cell::new(false) };
}

/// Whether a panic on this thread is about to become an error. It lets the command line's panic hook stay quiet.
pub fn is_reading_tokenizer() -> bool {
    CATCHES_PANIC.get()
}

fn from_json(path: &Path) -> Result<Tokenizer> {
    let text = read_member(path)?;
    models::check_json_size(text.as_bytes())
        .map_err(|problem| error!(Model, "{} {problem}; download it again", path.display()))?;
    let parsed = catch_panic(|| {
        normalizer_limits::check_file(&text)?;
        let tokenizer = uncached::parse(&text)?;
        normalizer_limits::check_tokenizer(&tokenizer).map(|()| tokenizer)
    });
    let mut tokenizer = parsed.map_err(|cause| match models::read_json(path) {
        Err(not_json) => not_json,
        Ok(_) => error!(Model, "{} is not a valid tokenizer ({cause}); download it again", path.display()),
    })?;
    // This is left over from training, and would add tokens.
    tokenizer.with_padding(None);
    Ok(tokenizer)
}

/// Adds the tokens that a model lists outside its `tokenizer.json`. A token that either place marks special is special.
fn add_tokens(tokenizer: &mut Tokenizer, listed: &[models::AddedToken]) -> tokenizers::Result<()> {
    let known = tokenizer.get_added_tokens_decoder().into_values();
    let mut known: HashMap<String, AddedToken> = known.map(|token| (token.content.clone(), token)).collect();
    let mut changed = Vec::new();
    for token in listed {
        let earlier = known.get(&token.content);
        let wanted = AddedToken {
            content: token.content.clone(),
            single_word: token.single_word,
            lstrip: token.lstrip,
            rstrip: token.rstrip,
            normalized: token.normalized,
            special: token.special || earlier.is_some_and(|earlier| earlier.special),
        };
        if earlier.is_none_or(|earlier| token.overrides && *earlier != wanted) {
            known.insert(wanted.content.clone(), wanted.clone());
            changed.push(wanted);
        }
    }
    if !changed.is_empty() {
        tokenizer.add_tokens(changed)?;
    }
    Ok(())
}

/// A character filter that drops each single [`ESCAPE`], and keeps one of each pair.
fn unescape_filter() -> impl Fn(char) -> bool {
    let dropped = Cell::new(false);
    move |character| {
        dropped.set(character == ESCAPE && !dropped.get());
        !dropped.get()
    }
}

/// Byte-level vocabularies spell printable Latin-1 as itself, and the other 68 bytes as U+0100 onwards, in order.
fn byte_of(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (33..=126 | 161..=172 | 174..=255) => Some(code as u8),
        code @ 256..=288 => Some((code - 256) as u8),
        code @ 289..=322 => Some((code - 289 + 127) as u8),
        323 => Some(173),
        _ => None,
    }
}
