//! The access log: one line for each request, when it has ended. A line holds no text of a prompt or a reply.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use axum::{
    extract::{MatchedPath, Request, State},
    http::{HeaderName, HeaderValue, Method},
    middleware::Next,
    response::Response,
};
use serde_json::Value;

use super::{
    metrics::{Metrics, TokenCounts},
    page,
};
use crate::{
    error::{ErrorSummary, LOADING},
    ids::new_id,
    logger::{LogLevel, Logger},
    protocol::Protocol,
};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Where Anthropic's clients look for it.
const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");

/// The most characters that are logged of a client's own request id, or of a path that matches no route.
const MAX_QUOTED: usize = 128;

/// nginx's status for a request whose client disconnected.
const CLIENT_LEFT: u16 = 499;

/// Where requests are reported.
pub struct Telemetry {
    pub metrics: Metrics,
    pub logger: &'static dyn Logger,
}

/// The parts of a request's log line that become known while it runs.
#[derive(Default)]
pub struct LogFields {
    /// `None` if the client disconnected before the response began.
    status: Option<u16>,
    /// The name of its API key.
    pub key: Option<Arc<str>>,
    pub model: Option<String>,
    pub tokens: Option<TokenCounts>,
    pub first_token: Option<Duration>,
    pub error: Option<ErrorSummary>,
    pub finish_reason: Option<String>,
    /// The text of the warning header.
    pub warning: Option<String>,
}

/// The log line of one request. Everything that works on the request shares it, and the line is written when it is dropped.
pub struct RequestLog {
    telemetry: Arc<Telemetry>,
    pub arrived: Instant,
    id: String,
    method: &'static str,
    /// Its route, or else its path without the query.
    route: String,
    is_known_route: bool,
    /// Whether it is one that the chat page makes again and again, which would drown the requests that matter.
    is_routine: bool,
    fields: Mutex<LogFields>,
}

impl RequestLog {
    fn new(telemetry: Arc<Telemetry>, request: &Request) -> Self {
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
        let is_from_page = request.headers().get("sec-fetch-site").is_some_and(|site| site == "same-origin");
        let is_routine = route == page::MARKDOWN_PATH || (route == "/v1/models" && is_from_page);
        Self {
            telemetry,
            arrived: Instant::now(),
            id,
            method,
            route,
            is_known_route,
            is_routine,
            fields: Mutex::default(),
        }
    }

    pub fn metrics(&self) -> &Metrics {
        &self.telemetry.metrics
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut LogFields) -> T) -> T {
        change(&mut self.fields.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// `outcome` follows the route in a text log. `named` holds the same values for a structured log.
    fn write(
        &self,
        level: LogLevel,
        message: &str,
        outcome: &str,
        named: Vec<(&'static str, Value)>,
        details: Details,
    ) {
        let Self { id, method, route, .. } = self;
        let text = format!("{:.3} {method} {route} {outcome} request_id={id}{}", jiff::Timestamp::now(), details.text);
        let head = [("request_id", id.as_str().into()), ("method", (*method).into()), ("route", route.as_str().into())];
        let fields = head.into_iter().chain(named).chain(details.fields).collect();
        self.telemetry.logger.event(level, text, message, fields);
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
        if let Some(word) = word {
            self.add(name, word, word.into());
        }
    }

    fn quoted(&mut self, name: &'static str, text: Option<&str>) {
        if let Some(text) = text {
            self.add(name, &format!("{text:?}"), text.into());
        }
    }

    fn count(&mut self, name: &'static str, count: usize) {
        self.add(name, &count.to_string(), count.into());
    }

    fn of(fields: &LogFields) -> Self {
        let mut details = Self::default();
        details.quoted("key", fields.key.as_deref());
        details.quoted("model", fields.model.as_deref());
        if let Some(tokens) = fields.tokens {
            details.count("prompt_tokens", tokens.prompt);
            details.count("cached_tokens", tokens.cached);
            details.count("output_tokens", tokens.output);
        }
        if let Some(time) = fields.first_token.map(seconds) {
            details.add("first_token", &format!("{time:.3}s"), time.into());
        }
        if let Some(summary) = &fields.error {
            details.word("code", Some(summary.code));
            details.quoted("param", summary.param.as_deref());
            details.quoted("error", summary.error.as_deref());
        }
        details.quoted("warning", fields.warning.as_deref());
        details.word("ended", fields.finish_reason.as_deref());
        details
    }
}

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}

impl Drop for RequestLog {
    fn drop(&mut self) {
        let fields = self.update(std::mem::take);
        let status = fields.status.unwrap_or(CLIENT_LEFT);
        // Unknown paths share one label, since a client could otherwise create any number of time series.
        let route = if self.is_known_route { &self.route } else { "(unknown)" };
        let is_routine = self.is_routine && fields.error.is_none();
        if !is_routine {
            self.metrics().count_request(route, status, fields.key.as_deref());
        }
        // The level follows the error and not `status`, since a stream that fails has already sent 200.
        let level = match &fields.error {
            Some(error) if error.status.is_server_error() && error.code != LOADING => LogLevel::Error,
            Some(_) => LogLevel::Warn,
            None if is_routine => LogLevel::Debug,
            None => LogLevel::Info,
        };
        if self.telemetry.logger.is_enabled(level) {
            let time = seconds(self.arrived.elapsed());
            let named = vec![("status", status.into()), ("duration", time.into())];
            self.write(level, "request", &format!("{status} {time:.3}s"), named, Details::of(&fields));
        }
    }
}

/// The outermost middleware. It gives each request its [`RequestLog`], and each response its request id.
pub async fn observe(State(telemetry): State<Arc<Telemetry>>, mut request: Request, next: Next) -> Response {
    let log = Arc::new(RequestLog::new(telemetry, &request));
    let protocol = Protocol::of(&request);
    if log.telemetry.logger.is_enabled(LogLevel::Debug) {
        log.write(LogLevel::Debug, "arrived", "arrived", Vec::new(), Details::default());
    }
    request.extensions_mut().insert(log.clone());
    let mut response = next.run(request).await;
    log.update(|fields| {
        fields.status = Some(response.status().as_u16());
        fields.error = response.extensions_mut().remove().or(fields.error.take());
    });
    if let Ok(id) = HeaderValue::from_str(&log.id) {
        if protocol == Protocol::Anthropic {
            response.headers_mut().insert(ANTHROPIC_REQUEST_ID, id.clone());
        }
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}
