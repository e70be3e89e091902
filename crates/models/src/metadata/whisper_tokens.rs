//! Whisper's special tokens, for a model whose files have only those of text. Their order is the same in every release.

use super::languages::Language;

pub(crate) const END_OF_TEXT: &str = "<|endoftext|>";
pub(crate) const START_OF_TRANSCRIPT: &str = "<|startoftranscript|>";

/// The tokens between those of the languages and the timestamps.
pub(crate) const TASK_TOKENS: [&str; 6] =
    ["<|translate|>", "<|transcribe|>", "<|startoflm|>", "<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"];

/// There is one for every 20 ms, from 0 to 30 seconds.
const TIMESTAMPS: usize = 1501;

/// Large-v3 has the most languages.
const MAX_LANGUAGES: usize = 100;

/// All that follow the `text_tokens` in a vocabulary of this size, or `None` if they cannot fill it.
pub(crate) fn special_tokens(text_tokens: usize, vocab_size: usize) -> Option<Vec<String>> {
    let languages = vocab_size.checked_sub(text_tokens + 2 + TASK_TOKENS.len() + TIMESTAMPS)?;
    if languages > MAX_LANGUAGES {
        return None;
    }
    let mut tokens = vec![END_OF_TEXT.to_owned(), START_OF_TRANSCRIPT.to_owned()];
    tokens.extend(Language::all().take(languages).map(|language| format!("<|{}|>", language.code)));
    tokens.extend(TASK_TOKENS.map(str::to_owned));
    tokens.extend((0..TIMESTAMPS).map(|step| format!("<|{}.{:02}|>", step / 50, step % 50 * 2)));
    Some(tokens)
}
