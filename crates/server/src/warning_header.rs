//! The header that carries a response's warnings, whatever the protocol and the format.

use axum::{
    http::{HeaderValue, header::ACCESS_CONTROL_EXPOSE_HEADERS},
    response::Response,
};

const WARNING_HEADER: &str = "x-tokenmill-warning";

/// The most warnings in it, and its most bytes. Proxies limit the size of headers.
const MAX_WARNINGS: usize = 8;
const MAX_BYTES: usize = 2048;

/// The warnings as one line of printable ASCII, if there are any.
pub fn warning_line(warnings: &[String]) -> Option<String> {
    let mut text = warnings[..warnings.len().min(MAX_WARNINGS)].join("; ");
    if warnings.len() > MAX_WARNINGS {
        text += &format!("; and {} more", warnings.len() - MAX_WARNINGS);
    }
    let printable = text.chars().map(|character| if matches!(character, ' '..='~') { character } else { '?' });
    Some(String::from_iter(printable.take(MAX_BYTES))).filter(|line| !line.is_empty())
}

pub fn with_warnings(mut response: Response, warnings: &[String]) -> Response {
    if let Some(Ok(value)) = warning_line(warnings).map(HeaderValue::try_from) {
        response.headers_mut().insert(WARNING_HEADER, value);
        response.headers_mut().insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(WARNING_HEADER));
    }
    response
}
