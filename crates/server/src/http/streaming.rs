//! Streams a response: as server-sent events (SSE), or for Ollama as newline-delimited JSON.

use std::{convert::Infallible, time::Duration};

use axum::{
    body::{Body, Bytes},
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use serde_json::Value;

use super::generation::Generation;
use crate::{
    error::Result,
    inference::{ProtocolWriter, ResponseBudget},
    json::JsonText,
    protocol::Protocol,
};

/// How long a stream of events may be silent before it gets a comment, which keeps proxies from closing it.
pub const HEARTBEAT: Duration = Duration::from_secs(15);

/// Serializes events, with the framing of the protocol's stream.
pub fn frame_events(events: Vec<Value>, writer: &dyn ProtocolWriter, protocol: Protocol) -> JsonText {
    let mut text = JsonText::default();
    for event in events {
        match (protocol, event["type"].as_str()) {
            (Protocol::Ollama, _) => {}
            (_, Some(name)) => text.push_str(&format!("event: {name}\ndata: ")),
            (_, None) => text.push_str("data: "),
        }
        text.append(&writer.serialize(&event));
        text.push_str(if protocol == Protocol::Ollama { "\n" } else { "\n\n" });
    }
    text
}

/// A request that is being streamed.
pub struct EventStream {
    pub generation: Generation,
    pub writer: Box<dyn ProtocolWriter>,
    pub budget: ResponseBudget,
    pub protocol: Protocol,
}

impl EventStream {
    pub fn into_response(self, first_events: JsonText) -> Response {
        let content_type = if self.protocol == Protocol::Ollama { "application/x-ndjson" } else { "text/event-stream" };
        let rest = stream::unfold(Some(self), async |events| {
            let mut events = events?;
            let (text, has_more) = events.next_text().await;
            Some((text, has_more.then_some(events)))
        });
        let chunks = stream::iter([first_events]).chain(rest).flat_map(|text| stream::iter(text.into_chunks()));
        streaming_response(chunks, content_type)
    }

    /// The events of the next token, or of the end of a reply. There are none once all replies have ended.
    async fn next(&mut self) -> Result<Option<Vec<Value>>> {
        Ok(match self.generation.next().await? {
            Some((choice, Some(token))) => {
                self.budget.grow_for(&*self.writer).inspect_err(|error| self.generation.fail(error))?;
                Some(self.writer.token(choice, &token, self.generation.reply(choice)))
            }
            Some((choice, None)) => Some(self.writer.finish(choice, self.generation.reply(choice))),
            None => None,
        })
    }

    /// The next text to send, and whether more follows.
    async fn next_text(&mut self) -> (JsonText, bool) {
        let protocol = self.protocol;
        let Ok(next) = tokio::time::timeout(HEARTBEAT, self.next()).await else {
            // Newline-delimited JSON has no comments.
            let heartbeat = if protocol == Protocol::Ollama { "" } else { ":\n\n" };
            return (heartbeat.into(), true);
        };
        match next {
            Ok(Some(events)) => (frame_events(events, &*self.writer, protocol), true),
            Ok(None) => {
                let mut text = frame_events(self.writer.end(&self.generation.replies()), &*self.writer, protocol);
                if protocol == Protocol::OpenAi {
                    text.push_str("data: [DONE]\n\n");
                }
                (text, false)
            }
            Err(error) => {
                let event = self.writer.failure(&error).unwrap_or_else(|| error.json(protocol));
                (frame_events(vec![event], &*self.writer, protocol), false)
            }
        }
    }
}

pub fn streaming_response(
    chunks: impl futures_util::Stream<Item = Bytes> + Send + 'static,
    content_type: &'static str,
) -> Response {
    let body = Body::from_stream(chunks.map(Ok::<_, Infallible>));
    // The last header asks nginx not to buffer the stream.
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, body).into_response()
}
