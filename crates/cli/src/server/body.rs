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

/// When that is used up, bodies of up to this size have a reserve, so that large ones cannot crowd them out.
const SMALL_BYTES: usize = 256 << 10;
pub const RESERVE_BYTES: usize = 64 << 20;

/// The limits for one upload of audio, and for all.
const MAX_UPLOAD: usize = 128 << 20;
pub const ALL_UPLOADS: usize = 4 * MAX_UPLOAD;

/// A value takes far more memory than the two bytes that can spell it.
const MAX_VALUES: usize = 1 << 20;

/// A body, and its share of the room for all of them.
pub struct Received {
    bytes: Vec<u8>,
    room: Room,
}

/// A share of the common room, and one of the reserve.
pub type Room = [Option<OwnedSemaphorePermit>; 2];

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
    let declared = body.size_hint().exact().map_or(limit, |len| len as usize);
    let read = async {
        let (mut chunks, mut received) =
            (body.into_data_stream(), Received { bytes: Vec::new(), room: Room::default() });
        while let Some(chunk) = chunks.next().await {
            let chunk =
                chunk.map_err(|_| Refusal::new(StatusCode::BAD_REQUEST, "the body broke off; send it again"))?;
            let len = received.bytes.len() + chunk.len();
            if len > limit {
                return Err(too_large());
            }
            let rooms = [Some(all_room), (len <= SMALL_BYTES).then_some(&server.reserve_room)];
            let taken = rooms.into_iter().zip(&mut received.room).find_map(|(room, share)| {
                Some((room?.clone().try_acquire_many_owned(chunk.len() as u32).ok()?, share))
            });
            let (mut more, share) = taken.ok_or_else(|| {
                Refusal::new(StatusCode::TOO_MANY_REQUESTS, "too many large requests are arriving; try again")
            })?;
            share.take().into_iter().for_each(|earlier| more.merge(earlier));
            *share = Some(more);
            // It doubles, but not past the length that the client has declared.
            if len > received.bytes.capacity() {
                received.bytes.reserve_exact((2 * len).min(declared).max(len) - received.bytes.len());
            }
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
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn into_parts(self) -> (Vec<u8>, Room) {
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
