//! Why a request is not answered, and the shape in which each protocol says so.

use axum::{
    extract::Request,
    http::{HeaderValue, StatusCode, header},
    response::Response,
};
use serde_json::{Value, json};
use tokenmill::{Error, ErrorKind, internal};

use super::json_response;

pub type Result<T, E = Refusal> = std::result::Result<T, E>;

/// The code of a refusal while the models load.
pub const LOADING: &str = "model_loading";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    OpenAi,
    /// OpenAI's newer route, which streams in its own way.
    Responses,
    Anthropic,
    Ollama,
}

impl Protocol {
    pub fn of(request: &Request) -> Self {
        match request.uri().path() {
            path if path.starts_with("/api/") => Self::Ollama,
            path if path.starts_with("/v1/messages") => Self::Anthropic,
            path if path.starts_with("/v1/responses") => Self::Responses,
            path if path.starts_with("/v1/models") && request.headers().contains_key("anthropic-version") => {
                Self::Anthropic
            }
            _ => Self::OpenAi,
        }
    }
}

#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
    /// OpenAI's name for the cause, where clients act on it.
    pub code: Option<&'static str>,
    /// What went wrong in the server, if the message does not say. It is for the log, and may name files.
    pub hidden_cause: Option<Box<str>>,
}

/// What the log says of a refusal. The message is left out, since it may quote the request.
#[derive(Clone)]
pub struct Cause {
    pub status: StatusCode,
    /// The refusal's code, or else its type.
    pub code: &'static str,
    pub param: Option<String>,
    /// What went wrong, if that was in the server.
    pub error: Option<String>,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None, hidden_cause: None }
    }

    /// For work that panicked.
    pub fn fault() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the request met a fault in the server")
    }

    pub fn of_field(param: &str, message: String) -> Self {
        Self { param: Some(param.to_owned()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    /// For an error from before any work, where `field` held the prompt. A template that fails then fails on this input.
    pub fn of_request(error: &Error, field: &str) -> Self {
        let (message, hidden_cause) = disclose(error);
        let refusal = match error.kind() {
            ErrorKind::Runtime => Self::new(StatusCode::SERVICE_UNAVAILABLE, message),
            kind => {
                let code = (kind == ErrorKind::ContextOverflow).then_some("context_length_exceeded");
                Self { code, ..Self::of_field(field, format!("`{field}`: {message}")) }
            }
        };
        Self { hidden_cause, ..refusal }
    }

    /// For an error from the middle of the work.
    pub fn of_work(error: &Error) -> Self {
        let is_ours = error.kind() != ErrorKind::InvalidInput;
        let status = if is_ours { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::BAD_REQUEST };
        let (message, hidden_cause) = disclose(error);
        Self { hidden_cause, ..Self::new(status, message) }
    }

    pub fn cause(&self) -> Cause {
        // Anthropic's types tell more statuses apart.
        let code = self.code.unwrap_or(self.kind(Protocol::Anthropic));
        // The message of a 500 is about the server, and so may be logged.
        let message = (self.status == StatusCode::INTERNAL_SERVER_ERROR).then_some(&*self.message);
        let error = self.hidden_cause.as_deref().or(message).map(str::to_owned);
        Cause { status: self.status, code, param: self.param.clone(), error }
    }

    fn kind(&self, protocol: Protocol) -> &'static str {
        match (self.status.as_u16(), protocol == Protocol::Anthropic) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (404, true) => "not_found_error",
            (413, true) => "request_too_large",
            (429, _) => "rate_limit_error",
            (500.., true) => "api_error",
            (500.., false) => "server_error",
            _ => "invalid_request_error",
        }
    }

    pub fn json(&self, protocol: Protocol) -> Value {
        let Self { message, param, code, .. } = self;
        let kind = self.kind(protocol);
        match protocol {
            Protocol::OpenAi | Protocol::Responses => {
                json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
            }
            Protocol::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
            Protocol::Ollama => json!({"error": message}),
        }
    }

    pub fn response(&self, protocol: Protocol) -> Response {
        let mut response = json_response(&self.json(protocol));
        *response.status_mut() = self.status;
        response.extensions_mut().insert(self.cause());
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}

/// What a client is told of an error, and the whole of it if that keeps back something about the server.
fn disclose(error: &Error) -> (String, Option<Box<str>>) {
    let whole = error.to_string();
    // The audio reader takes the client's upload for a file, and for it `--track` is a field.
    if error.kind() == ErrorKind::Io && whole.starts_with("the upload ") {
        return (whole.replace("--track", "`track`"), None);
    }
    let public = internal::public_message(error);
    let is_about_request = matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::ContextOverflow);
    let hidden = (!is_about_request && !whole.starts_with(&public)).then(|| whole.into());
    (public, hidden)
}
