//! A reply as a `futures::Stream`.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use crate::{Reply, Result, Stream, Token};

/// The tokens of a reply, as a `futures::Stream` for any runtime. Dropping it cancels the request.
///
/// It is a type of its own because `next` would be ambiguous on one that is an [`Iterator`] too.
#[derive(Debug)]
pub struct AsyncStream(Stream);

impl Stream {
    /// The same tokens as a `futures::Stream`. It needs the `futures` feature.
    pub fn into_async(self) -> AsyncStream {
        AsyncStream(self)
    }
}

impl AsyncStream {
    /// The reply as far as it has been read. It is whole once the stream has ended.
    pub fn so_far(&self) -> &Reply {
        self.0.so_far()
    }
}

impl futures_core::Stream for AsyncStream {
    type Item = Result<Token>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().0.poll_next(context)
    }
}
