//! One line in the log for each request, when it has ended. A line holds no text of a prompt or a reply.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use axum::{
    extract::{MatchedPath, Request},
    http::{HeaderName, HeaderValue, Method},
    middleware::Next,
    response::Response,
};
use serde_json::Value;

use super::{
    Protocol, Server, Shared,
    refusal::{Cause, LOADING},
    work::new_id,
};
use crate::log::{self, Level};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Where Anthropic's clients look for it.
const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");

/// The most characters of a client's own request id, and of a path that is no route.
const MAX_QUOTED: usize = 128;

/// The usual status of a request whose client left.
const CLIENT_LEFT: u16 = 499;

#[derive(Default)]
pub struct Facts {
    /// There is none if the client left first.
    status: Option<u16>,
    /// The name of its API key.
    pub key: Option<Arc<str>>,
    pub model: Option<String>,
    /// The tokens of the prompt, those of them that were cached, and those of the reply.
    pub tokens: Option<[usize; 3]>,
    pub first_token: Option<Duration>,
    pub cause: Option<Cause>,
    pub ending: Option<String>,
}

/// What is known of one request. Whatever works on the request holds this, and the last to let go writes the line.
pub struct Record {
    pub server: Arc<Server>,
    pub arrived: Instant,
    id: String,
    method: &'static str,
    /// Its route, or else its path without the query.
    route: String,
    is_known_route: bool,
    facts: Mutex<Facts>,
}

impl Record {
    fn new(server: Arc<Server>, request: &Request) -> Self {
        let known = [
            (Method::GET, "GET"),
            (Method::POST, "POST"),
            (Method::HEAD, "HEAD"),
            (Method::OPTIONS, "OPTIONS"),
            (Method::PUT, "PUT"),
            (Method::PATCH, "PATCH"),
            (Method::DELETE, "DELETE"),
        ];
        let method = known.into_iter().find(|(method, _)| method == request.method()).map_or("OTHER", |(_, name)| name);
        let matched = request.extensions().get::<MatchedPath>().map(|path| path.as_str().to_owned());
        let is_known_route = matched.is_some();
        let route = matched.unwrap_or_else(|| match request.uri().path() {
            "" => "-".into(),
            path => path.escape_default().take(MAX_QUOTED).collect(),
        });
        let is_plain = |id: &&str| {
            (1..=MAX_QUOTED).contains(&id.len())
                && id.chars().all(|it| it.is_ascii_alphanumeric() || "._:-".contains(it))
        };
        let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
        let id = given.map_or_else(|| new_id("req_"), str::to_owned);
        Self { server, arrived: Instant::now(), id, method, route, is_known_route, facts: Mutex::default() }
    }

    pub fn note<T>(&self, change: impl FnOnce(&mut Facts) -> T) -> T {
        change(&mut self.facts.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// `outcome` follows the route in text, where it has no names.
    fn write(&self, level: Level, message: &str, outcome: &str, named: Vec<(&'static str, Value)>, details: Details) {
        let Self { id, method, route, .. } = self;
        let text = format!("{:.3} {method} {route} {outcome} request_id={id}{}", jiff::Timestamp::now(), details.text);
        let head = [("request_id", id.as_str().into()), ("method", (*method).into()), ("route", route.as_str().into())];
        log::event(level, text, message, head.into_iter().chain(named).chain(details.fields).collect());
    }
}

/// The fields that only some lines have, in both formats.
#[derive(Default)]
struct Details {
    text: String,
    fields: Vec<(&'static str, Value)>,
}

impl Details {
    fn add(&mut self, name: &'static str, text: &str, value: Value) {
        self.text += &format!(" {name}={text}");
        self.fields.push((name, value));
    }

    fn word(&mut self, name: &'static str, word: Option<&str>) {
        word.into_iter().for_each(|word| self.add(name, word, word.into()));
    }

    fn quoted(&mut self, name: &'static str, text: Option<&str>) {
        text.into_iter().for_each(|text| self.add(name, &format!("{text:?}"), text.into()));
    }

    fn of(facts: &Facts) -> Self {
        let mut details = Self::default();
        details.quoted("key", facts.key.as_deref());
        details.quoted("model", facts.model.as_deref());
        for (name, count) in
            ["prompt_tokens", "cached_tokens", "output_tokens"].into_iter().zip(facts.tokens.into_iter().flatten())
        {
            details.add(name, &count.to_string(), count.into());
        }
        if let Some(time) = facts.first_token.map(seconds) {
            details.add("first_token", &format!("{time:.3}s"), time.into());
        }
        details.word("code", facts.cause.as_ref().map(|cause| cause.code));
        details.quoted("param", facts.cause.as_ref().and_then(|cause| cause.param.as_deref()));
        details.quoted("error", facts.cause.as_ref().and_then(|cause| cause.error.as_deref()));
        details.word("ended", facts.ending.as_deref());
        details
    }
}

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}

impl Drop for Record {
    fn drop(&mut self) {
        let facts = self.note(std::mem::take);
        let status = facts.status.unwrap_or(CLIENT_LEFT);
        // A client could make up paths without end, and each would be a series.
        let route = if self.is_known_route { &self.route } else { "(unknown)" };
        self.server.metrics.count_request(route, status, facts.key.as_deref());
        // A stream that fails has sent its status already.
        let level = match &facts.cause {
            Some(cause) if cause.status.is_server_error() && cause.code != LOADING => Level::Error,
            Some(_) => Level::Warn,
            None => Level::Info,
        };
        if log::is_enabled(level) {
            let time = seconds(self.arrived.elapsed());
            let named = vec![("status", status.into()), ("duration", time.into())];
            self.write(level, "request", &format!("{status} {time:.3}s"), named, Details::of(&facts));
        }
    }
}

pub async fn observe(server: Shared, mut request: Request, next: Next) -> Response {
    let (record, protocol) = (Arc::new(Record::new(server.0, &request)), Protocol::of(&request));
    if log::is_enabled(Level::Debug) {
        record.write(Level::Debug, "arrived", "arrived", Vec::new(), Details::default());
    }
    request.extensions_mut().insert(record.clone());
    let mut response = next.run(request).await;
    record.note(|facts| {
        facts.status = Some(response.status().as_u16());
        facts.cause = response.extensions_mut().remove().or(facts.cause.take());
    });
    if let Ok(id) = HeaderValue::from_str(&record.id) {
        if protocol == Protocol::Anthropic {
            response.headers_mut().insert(ANTHROPIC_REQUEST_ID, id.clone());
        }
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}
