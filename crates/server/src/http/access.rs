//! Access control: checks the `Host` header against DNS rebinding, the `Origin` header for CORS, and the API key.

use std::{net::IpAddr, sync::Arc};

use axum::{
    Extension,
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};

use super::{
    api_keys::{ApiKey, ApiKeys},
    page,
    request_log::{REQUEST_ID, RequestLog},
};
use crate::{
    error::{ApiError, Result},
    protocol::Protocol,
};

/// Who may use the server.
pub struct AccessControl {
    pub(crate) keys: ApiKeys,
    origins: Vec<String>,
    /// The host names that are allowed besides those of the loopback interface. `None` allows all.
    hosts: Option<Vec<String>>,
}

impl AccessControl {
    /// `origins` and `hosts` are the allowed ones. A server on the loopback interface checks the `Host` even if `hosts` is
    /// empty, because a web page can point its own name at 127.0.0.1.
    pub fn new(keys: ApiKeys, origins: &[String], hosts: &[String], is_loopback: bool) -> Self {
        Self {
            keys,
            origins: origins.iter().map(|origin| origin.trim_end_matches('/').to_owned()).collect(),
            hosts: (is_loopback || !hosts.is_empty())
                .then(|| hosts.iter().map(|host| name_of(host).to_owned()).collect()),
        }
    }

    /// Whether the requests that get in may download and delete models. Without a key they must come from this machine,
    /// and neither through a proxy nor from any web page at all.
    pub(super) fn may_manage_models(&self) -> bool {
        let is_local = self.hosts.as_ref().is_some_and(Vec::is_empty);
        self.keys.are_required() || (is_local && !self.origins.iter().any(|origin| origin == "*"))
    }

    fn check_host(&self, request: &Request) -> Result<()> {
        let Some(allowed) = &self.hosts else { return Ok(()) };
        let given = request.headers().get_all(header::HOST).iter().map(|host| host.to_str().unwrap_or_default());
        let is_ours = |name: &str| {
            name.eq_ignore_ascii_case("localhost")
                || name.parse().is_ok_and(|address: IpAddr| address.is_loopback() || address.is_unspecified())
                || allowed.iter().any(|host| host == "*" || host.eq_ignore_ascii_case(name))
        };
        if given.chain(request.uri().host()).map(name_of).all(is_ours) {
            return Ok(());
        }
        let message = "this `Host` is not one of the server's; use localhost, or start it with --allow-host";
        Err(ApiError::new(StatusCode::FORBIDDEN, message))
    }

    /// Returns the origin of an allowed cross-origin request, which the response must name in its CORS headers.
    fn check_origin(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>> {
        let Some(value) = headers.get(header::ORIGIN) else { return Ok(None) };
        let origin = value.to_str().unwrap_or_default();
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
        let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
        if self.origins.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(origin)) {
            Ok(Some(value.clone()))
        } else if authority.zip(host).is_some_and(|(authority, host)| authority.eq_ignore_ascii_case(host)) {
            Ok(None)
        } else {
            Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "web pages from this `Origin` may not use the server; start it with --allow-origin",
            ))
        }
    }

    /// Returns the request's key, if it needs one.
    fn check_key(&self, request: &Request) -> Result<Option<ApiKey>> {
        let path = request.uri().path();
        if !self.keys.are_required() || path == "/health" || page::has(path) {
            return Ok(None);
        }
        let headers = request.headers();
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
        let mut given = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        if let Some(key) = given.find_map(|key| self.keys.find(key)) {
            return Ok(Some(key));
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
    }
}

/// A host without its port, or the brackets of an IPv6 address.
fn name_of(host: &str) -> &str {
    let is_port = |(name, port): &(&str, &str)| {
        port.bytes().all(|digit| digit.is_ascii_digit()) && (name.ends_with(']') || !name.contains(':'))
    };
    let name = host.rsplit_once(':').filter(is_port).map_or(host, |(name, _)| name);
    name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name)
}

/// The middleware that applies [`AccessControl`] to every request.
pub async fn check(
    State(access): State<Arc<AccessControl>>,
    Extension(log): Extension<Arc<RequestLog>>,
    mut request: Request,
    next: Next,
) -> Response {
    let protocol = Protocol::of(&request);
    let origin = match access.check_host(&request).and_then(|()| access.check_origin(request.headers())) {
        Ok(origin) => origin,
        Err(error) => return error.response(protocol),
    };
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        // A CORS preflight request, which carries no API key.
        let wanted = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let wanted = wanted.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names)]);
        let terms =
            [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"), (header::ACCESS_CONTROL_MAX_AGE, "600")];
        (StatusCode::NO_CONTENT, terms, wanted, ()).into_response()
    } else {
        match access.check_key(&request) {
            Ok(key) => {
                log.update(|fields| fields.key = key.as_ref().map(|key| key.name.clone()));
                request.extensions_mut().insert(key);
                next.run(request).await
            }
            Err(error) => error.response(protocol),
        }
    };
    let headers = response.headers_mut();
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.append(header::ACCESS_CONTROL_EXPOSE_HEADERS, REQUEST_ID.into());
    }
    headers.insert(header::VARY, HeaderValue::from_static("origin"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
