//! Limits the memory of responses, from their first token until the client has received them.

use std::convert::Infallible;

use axum::{
    body::Body,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::stream;
use tokenmill::{Reply, Token};

use super::{
    reservation::{MemoryPool, Reservation},
    writer::ProtocolWriter,
};
use crate::{
    error::{ApiError, Result},
    json::JsonText,
};

/// The limit for one response.
pub const MAX_BYTES: usize = 128 << 20;

/// The memory for all the responses of one model together.
pub fn memory_pool() -> MemoryPool {
    MemoryPool::new(4 * MAX_BYTES, "too many large answers are being written or sent; try again soon")
}

pub fn too_large() -> ApiError {
    let message = format!(
        "the answer would be over the limit of {} MiB; ask for fewer replies, tokens or logprobs, or stream a chat",
        MAX_BYTES >> 20
    );
    ApiError::new(StatusCode::BAD_REQUEST, message).with_code("answer_too_large")
}

/// The memory that one response has reserved so far.
#[derive(Default)]
pub struct ResponseBudget {
    reservation: Reservation,
    /// The bytes of text that the replies have gathered.
    text_bytes: usize,
}

impl ResponseBudget {
    pub fn new(reservation: Reservation) -> Self {
        Self { reservation, text_bytes: 0 }
    }

    /// Adds a token to a response that is not streamed.
    pub fn keep(&mut self, writer: &mut dyn ProtocolWriter, choice: usize, token: &Token, reply: &Reply) -> Result<()> {
        if let Some(logprobs) = &token.logprobs {
            writer.keep_logprobs(choice, logprobs, reply);
        }
        let arguments: usize = token.tool_calls.iter().map(|(_, call)| call.arguments.len()).sum();
        self.text_bytes += token.text.len() + token.reasoning.len() + arguments;
        self.grow_for(writer)
    }

    /// Reserves memory for the text so far and for all that the writer holds.
    pub fn grow_for(&mut self, writer: &dyn ProtocolWriter) -> Result<()> {
        let bytes = self.text_bytes + writer.kept_bytes();
        if bytes > MAX_BYTES { Err(too_large()) } else { self.grow_to(bytes) }
    }

    pub fn bytes(&self) -> usize {
        self.reservation.bytes()
    }

    pub fn grow_to(&mut self, bytes: usize) -> Result<()> {
        self.reservation.grow_to(bytes)
    }

    /// Makes the HTTP response. The reservation is released when its last chunk has been sent.
    pub fn send(self, response: JsonText) -> Response {
        let headers =
            [(header::CONTENT_TYPE, "application/json".into()), (header::CONTENT_LENGTH, response.len().to_string())];
        let chunks = response.into_chunks().into_iter().map(move |chunk| {
            let _held = &self;
            Ok::<_, Infallible>(chunk)
        });
        (headers, Body::from_stream(stream::iter(chunks))).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inference::reservation::{FREE_BYTES, MemoryPool};

    #[test]
    fn large_responses_share_a_budget_until_they_are_sent() {
        let pool = MemoryPool::new(1 << 20, "");
        let [mut first, mut second] = [(); 2].map(|()| ResponseBudget::new(pool.reservation()));
        for bytes in [300_000, 200, (1 << 20) + FREE_BYTES] {
            first.grow_to(bytes).unwrap();
        }
        let response = first.send("{}".into());
        second.grow_to(FREE_BYTES).unwrap();
        assert_eq!(second.grow_to(FREE_BYTES + 1).unwrap_err().status, StatusCode::TOO_MANY_REQUESTS);
        drop(response);
        second.grow_to(1 << 20).unwrap();
    }
}
