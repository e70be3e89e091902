//! Receives request bodies, within limits on their size, their time, and the memory of all of them together.

use std::{sync::Arc, time::Duration};

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    error::{ApiError, Result},
    inference::try_reserve,
    json::{MAX_BODY_BYTES, parse_json},
};

/// The limit for all JSON bodies together.
const ALL_BODIES: usize = 16 * MAX_BODY_BYTES;

/// When that is used up, bodies of up to this size have a reserve, so that large ones cannot crowd them out.
const SMALL_BYTES: usize = 256 << 10;
const RESERVE_BYTES: usize = 64 << 20;

/// The limits for one upload of audio, and for all.
const MAX_UPLOAD: usize = 128 << 20;
const ALL_UPLOADS: usize = 4 * MAX_UPLOAD;

/// The memory budgets for bodies that are being received or parsed, with one permit per byte.
pub struct BodyLimits {
    timeout: Duration,
    json: Arc<Semaphore>,
    /// Audio is held until it is transcribed, so it has a budget of its own, and cannot crowd out other requests.
    uploads: Arc<Semaphore>,
    reserve: Arc<Semaphore>,
}

/// A body, and the memory that is reserved for it.
pub struct ReceivedBody {
    bytes: Vec<u8>,
    permits: BodyPermits,
}

/// A body's share of its main budget, and of the reserve for small bodies.
#[derive(Default)]
pub struct BodyPermits {
    main: Option<OwnedSemaphorePermit>,
    reserve: Option<OwnedSemaphorePermit>,
}

impl BodyLimits {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            json: Arc::new(Semaphore::new(ALL_BODIES)),
            uploads: Arc::new(Semaphore::new(ALL_UPLOADS)),
            reserve: Arc::new(Semaphore::new(RESERVE_BYTES)),
        }
    }

    pub async fn receive_json(&self, body: Body) -> Result<ReceivedBody> {
        self.receive(body, MAX_BODY_BYTES, &self.json).await
    }

    pub async fn receive_upload(&self, body: Body) -> Result<ReceivedBody> {
        self.receive(body, MAX_UPLOAD, &self.uploads).await
    }

    /// The timeout grows in proportion to `limit`.
    async fn receive(&self, body: Body, limit: usize, budget: &Arc<Semaphore>) -> Result<ReceivedBody> {
        let client_timeout = self.timeout * (limit / MAX_BODY_BYTES) as u32;
        let too_large = || {
            ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over the limit of {} MiB; send less", limit >> 20),
            )
        };
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let declared = body.size_hint().exact().map_or(limit, |len| len as usize);
        let read = async {
            let mut chunks = body.into_data_stream();
            let mut received = ReceivedBody { bytes: Vec::new(), permits: BodyPermits::default() };
            while let Some(chunk) = chunks.next().await {
                let chunk =
                    chunk.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "the body broke off; send it again"))?;
                let len = received.bytes.len() + chunk.len();
                if len > limit {
                    return Err(too_large());
                }
                let permits = &mut received.permits;
                let is_reserved = try_reserve(budget, chunk.len(), &mut permits.main)
                    || (len <= SMALL_BYTES && try_reserve(&self.reserve, chunk.len(), &mut permits.reserve));
                if !is_reserved {
                    return Err(ApiError::new(
                        StatusCode::TOO_MANY_REQUESTS,
                        "too many large requests are arriving; try again",
                    ));
                }
                // The buffer doubles, but not past the length that the client has declared.
                if len > received.bytes.capacity() {
                    received.bytes.reserve_exact((2 * len).min(declared).max(len) - received.bytes.len());
                }
                received.bytes.extend_from_slice(&chunk);
            }
            Ok(received)
        };
        tokio::time::timeout(client_timeout, read).await.map_err(|_| {
            ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                format!("the body did not arrive within {client_timeout:?}; send it faster"),
            )
        })?
    }
}

impl ReceivedBody {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn into_parts(self) -> (Vec<u8>, BodyPermits) {
        (self.bytes, self.permits)
    }

    /// The content type is not looked at, since people who use curl seldom give one.
    pub fn parse(&self) -> Result<Value> {
        parse_json(&self.bytes, "the body")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_bodies_leave_room_for_small_ones() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let limits = BodyLimits::new(Duration::from_secs(600));
        let receive = |len: usize| runtime.block_on(limits.receive_json(Body::from(vec![b' '; len])));
        let mut crowd = Vec::from_iter((0..16).map(|_| receive(16 << 20).unwrap()));
        assert_eq!(receive((256 << 10) + 1).err().unwrap().status, StatusCode::TOO_MANY_REQUESTS);
        assert!(receive(256 << 10).is_ok());
        crowd.pop();
        assert!(receive(16 << 20).is_ok());
    }
}
