//! The error that a client gets, and its JSON in each protocol.

use axum::{
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use tokenmill::{Error, ErrorKind};
use tokenmill_core::Field;

use crate::{disclosure::public_message, flags::message_with_flags, protocol::Protocol};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// The error code of requests that arrive while the models load.
pub const LOADING: &str = "model_loading";

/// Why a request failed.
#[derive(Clone, Debug)]
pub struct ApiError {
    /// The HTTP status.
    pub status: StatusCode,
    /// What the client is told.
    pub message: String,
    /// The request's field that is at fault.
    pub param: Option<String>,
    /// OpenAI's name for the cause, where clients act on it.
    pub code: Option<&'static str>,
    /// What went wrong in the server, if the message does not say. It is for the log, and may name files.
    pub(crate) hidden_cause: Option<Box<str>>,
    /// The lengths, if the prompt does not fit in the context. Each protocol has its own words for that.
    pub(crate) overflow: Option<Overflow>,
}

/// A prompt that is too long.
#[derive(Clone, Copy, Debug)]
pub struct Overflow {
    pub tokens: usize,
    pub context: usize,
}

const TRUNCATE_REMEDY: &str = "`truncate: true`, or the server's --truncate, drops what does not fit, but never a chat's system prompt or last turn";

/// What the log says of an error. The message is left out, since it may quote the request.
#[derive(Clone)]
pub struct ErrorSummary {
    pub status: StatusCode,
    /// The error's code, or else its type.
    pub code: &'static str,
    pub param: Option<String>,
    /// What went wrong, if that was in the server.
    pub error: Option<String>,
}

impl ApiError {
    /// An error with no `param` and no `code`.
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None, hidden_cause: None, overflow: None }
    }

    /// Sets OpenAI's error `code`.
    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// For a request whose handling panicked.
    pub(crate) fn panicked() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the request met a fault in the server")
    }

    pub(crate) fn out_of_threads() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server cannot start a thread; try again soon")
    }

    pub(crate) fn invalid_param(param: &str, message: String) -> Self {
        Self { param: Some(param.to_owned()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    /// For a library error from before inference began, about the request's field `param`. At that stage even a chat
    /// template's failure is due to the input, so only a runtime error counts as the server's.
    pub(crate) fn with_param(error: &Error, param: &str) -> Self {
        let (message, hidden_cause) = disclose(error);
        let api_error = match error.kind() {
            ErrorKind::Runtime => Self::new(StatusCode::SERVICE_UNAVAILABLE, message),
            kind => {
                let code = (kind == ErrorKind::ContextOverflow).then_some("context_length_exceeded");
                Self { code, ..Self::invalid_param(param, format!("`{param}`: {message}")) }
            }
        };
        let api_error = Self { hidden_cause, ..api_error };
        match error.field() {
            Some(Field::PromptLength { tokens, context }) => api_error.overflowing(Overflow { tokens, context }),
            _ => api_error,
        }
    }

    /// Adds OpenAI's words for a prompt that is too long, which LiteLLM and others look for before they compact a chat.
    pub(crate) fn overflowing(self, overflow: Overflow) -> Self {
        let message = format!(
            "This model's maximum context length is {} tokens. {}; {TRUNCATE_REMEDY}",
            overflow.context, self.message
        );
        Self { message, overflow: Some(overflow), ..self.with_code("context_length_exceeded") }
    }

    /// For a library error from a request that was already running.
    pub(crate) fn during_inference(error: &Error) -> Self {
        let is_ours = error.kind() != ErrorKind::InvalidInput;
        let status = if is_ours { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::BAD_REQUEST };
        let (message, hidden_cause) = disclose(error);
        Self { hidden_cause, ..Self::new(status, message) }
    }

    pub(crate) fn summary(&self) -> ErrorSummary {
        // Anthropic's error types distinguish more statuses than OpenAI's.
        let code = self.code.unwrap_or(self.kind(Protocol::Anthropic));
        // The message of a 500 is about the server, and so may be logged.
        let message = (self.status == StatusCode::INTERNAL_SERVER_ERROR).then_some(&*self.message);
        let error = self.hidden_cause.as_deref().or(message).map(str::to_owned);
        ErrorSummary { status: self.status, code, param: self.param.clone(), error }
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

    /// The body of the error response.
    pub fn json(&self, protocol: Protocol) -> Value {
        let Self { message, param, code, .. } = self;
        let kind = self.kind(protocol);
        let status = self.status.as_u16();
        match (protocol, self.overflow) {
            (Protocol::OpenAi | Protocol::Responses, _) => {
                json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
            }
            (Protocol::Anthropic, None) => json!({"type": "error", "error": {"type": kind, "message": message}}),
            (Protocol::Anthropic, Some(Overflow { tokens, context })) => {
                // A prompt that just fills the context leaves no room for a reply.
                let maximum = context.min(tokens.saturating_sub(1));
                let message = format!(
                    "prompt is too long: {tokens} tokens > {maximum} maximum; shorten `messages`; {TRUNCATE_REMEDY}"
                );
                json!({"type": "error", "error": {"type": kind, "message": message}})
            }
            (Protocol::Ollama, None) => json!({"error": message}),
            (Protocol::Ollama, Some(_)) => {
                json!({"error": format!("the input length exceeds the context length. {message}")})
            }
            (Protocol::LlamaCpp, None) => json!({"error": {"code": status, "message": message, "type": kind}}),
            (Protocol::LlamaCpp, Some(Overflow { tokens, context })) => json!({"error": {
                "code": status,
                "message": format!("the request exceeds the available context size. {message}"),
                "type": "exceed_context_size_error",
                "n_prompt_tokens": tokens,
                "n_ctx": context,
            }}),
        }
    }

    pub(crate) fn response(&self, protocol: Protocol) -> Response {
        let body = self.json(protocol).to_string();
        let mut response = (self.status, [(header::CONTENT_TYPE, "application/json")], body).into_response();
        response.extensions_mut().insert(self.summary());
        let headers = response.headers_mut();
        match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
            }
            StatusCode::UNAUTHORIZED => {
                headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            _ => {}
        }
        response
    }
}

/// Returns the message for the client, and the full message if the client's leaves out details of the server.
fn disclose(error: &Error) -> (String, Option<Box<str>>) {
    let message = public_message(error);
    let is_about_request = matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::ContextOverflow);
    let is_withheld = !is_about_request && error.public_text() != Some(&message);
    (message, is_withheld.then(|| message_with_flags(error).into()))
}
