//! Gives the texts of a request to an embedding model, in turn with those of other requests.

use futures_util::future::try_join_all;
use tokenmill::{Model, internal};

use super::{Result, account::Account, metrics::Time};

/// A request gives the engine up to this many texts, or about this many tokens, and then waits for another turn.
pub const TEXTS_PER_TURN: usize = 64;
const TOKENS_PER_TURN: usize = 512;

/// The memory for one number of a vector: itself, and its text in the answer.
pub const BYTES_PER_NUMBER: usize = 4 + 12;

/// The vectors of texts that go to the engine together.
pub async fn together(model: &Model, texts: Vec<Vec<u32>>) -> tokenmill::Result<Vec<Vec<f32>>> {
    let started = texts.into_iter().map(|ids| internal::start_embedding(model, ids));
    try_join_all(started.collect::<tokenmill::Result<Vec<_>>>()?).await
}

/// Returns the vectors, and the number of tokens.
pub async fn in_turns(account: &Account, texts: Vec<Vec<u32>>) -> Result<(Vec<Vec<f32>>, usize)> {
    let mut texts = texts.into_iter().peekable();
    let mut vectors = Vec::new();
    let mut total = 0;
    while texts.peek().is_some() {
        let mut some = Vec::new();
        let mut tokens = 0;
        while let Some(ids) = texts.next_if(|_| tokens < TOKENS_PER_TURN && some.len() < TEXTS_PER_TURN) {
            tokens += ids.len();
            some.push(ids);
        }
        let _turn = account.served.turn().await;
        vectors.extend(together(&account.served.model, some).await.map_err(|error| account.refusal(&error))?);
        account.count_tokens([tokens, 0, 0]);
        total += tokens;
    }
    account.time(Time::Whole, account.record.arrived);
    Ok((vectors, total))
}
