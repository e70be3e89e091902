//! Receives a body within limits on its size and time, and parses it within limits on its shape.

use std::sync::Arc;

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Refusal, Result, Server};

pub const MAX_BYTES: usize = 16 << 20;

/// For the bodies of all requests together.
pub const ALL_BYTES: usize = 16 * MAX_BYTES;

/// The same two for audio.
const MAX_UPLOAD: usize = 128 << 20;
pub const ALL_UPLOADS: usize = 4 * MAX_UPLOAD;

/// A value takes far more memory than the two bytes that can spell it.
const MAX_VALUES: usize = 1 << 20;

/// A body, and its share of the room for all of them.
pub struct Received {
    bytes: Vec<u8>,
    room: Option<OwnedSemaphorePermit>,
}

pub async fn receive(body: Body, server: &Server) -> Result<Received> {
    receive_within(body, MAX_BYTES, &server.body_room, server).await
}

pub async fn receive_upload(body: Body, server: &Server) -> Result<Received> {
    receive_within(body, MAX_UPLOAD, &server.upload_room, server).await
}

/// A larger limit gets as much more time.
async fn receive_within(body: Body, limit: usize, all_room: &Arc<Semaphore>, server: &Server) -> Result<Received> {
    let patience = server.patience * (limit / MAX_BYTES) as u32;
    let too_large = || {
        Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is over the limit of {} MiB; send less", limit >> 20),
        )
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let read = async {
        let (mut chunks, mut received) = (body.into_data_stream(), Received { bytes: Vec::new(), room: None });
        while let Some(chunk) = chunks.next().await {
            let chunk =
                chunk.map_err(|_| Refusal::new(StatusCode::BAD_REQUEST, "the body broke off; send it again"))?;
            if received.bytes.len() + chunk.len() > limit {
                return Err(too_large());
            }
            let room = all_room.clone().try_acquire_many_owned(chunk.len() as u32);
            let mut room = room.map_err(|_| {
                Refusal::new(StatusCode::TOO_MANY_REQUESTS, "too many large requests are arriving; try again")
            })?;
            received.room.take().into_iter().for_each(|earlier| room.merge(earlier));
            received.room = Some(room);
            received.bytes.extend_from_slice(&chunk);
        }
        Ok(received)
    };
    tokio::time::timeout(patience, read).await.map_err(|_| {
        Refusal::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive within {patience:?}; send it faster"),
        )
    })?
}

impl Received {
    pub fn into_parts(self) -> (Vec<u8>, Option<OwnedSemaphorePermit>) {
        (self.bytes, self.room)
    }

    /// The content type is not looked at, since people who use curl seldom give one.
    pub fn parse(self) -> Result<Value> {
        parse_json(&self.bytes, "the body")
    }
}

/// `subject` is what a refusal calls the text.
pub fn parse_json(bytes: &[u8], subject: &str) -> Result<Value> {
    let text = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    if !tokenmill_models::json_fits(text, MAX_VALUES) {
        return Err(Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("{subject} has over {MAX_VALUES} values; send less"),
        ));
    }
    let mut json = serde_json::from_slice(text).map_err(|cause| {
        let message = match cause.to_string() {
            cause if cause.starts_with("recursion limit") => {
                format!("{subject} is nested more than 127 deep; flatten it")
            }
            cause => format!("{subject} is not valid JSON in UTF-8 ({cause})"),
        };
        Refusal::new(StatusCode::BAD_REQUEST, message)
    })?;
    tokenmill_models::keep_digits_of_calls(&mut json, &String::from_utf8_lossy(text));
    Ok(json)
}
