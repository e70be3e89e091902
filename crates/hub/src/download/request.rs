//! Makes one HTTP request: through the right proxy, with the token where it may go, and along redirects.

use std::{
    io::{self, Read},
    time::Duration,
};

use tokenmill_core::error;
use ureq::{
    Agent, Body, RequestBuilder,
    http::{HeaderValue, Response},
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use super::{
    BUFFER_BYTES, Client,
    failure::{Credentials, Failure},
    proxy,
    redirect::{self, MAX_REDIRECTS},
};

/// How long a server may stay silent. A mirror can take minutes to begin a file that it has yet to fetch itself.
const READ_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) fn agent() -> Agent {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(None)
        .http_status_as_error(false)
        .max_redirects(0)
        .user_agent(concat!("tokenmill/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(Duration::from_secs(15)))
        .timeout_per_read(Some(READ_TIMEOUT));
    config.build().into()
}

impl Client<'_> {
    /// Asks for the bytes from `start` up to `end`, or to the end of the file.
    pub(super) fn get(&self, url: &str, start: u64, end: Option<u64>, what: &str) -> Result<Response<Body>, Failure> {
        let request = |url: &str| match (start, end) {
            (0, None) => self.agent.get(url),
            (_, None) => self.agent.get(url).header("Range", format!("bytes={start}-")),
            (_, Some(end)) => self.agent.get(url).header("Range", format!("bytes={start}-{}", end.saturating_sub(1))),
        };
        self.follow(url, what, request, |_| false)
    }

    /// Follows redirects, up to one for which `is_enough` holds.
    pub(super) fn follow(
        &self,
        url: &str,
        what: &str,
        request: impl Fn(&str) -> RequestBuilder<WithoutBody>,
        mut is_enough: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Failure> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(&request, &url, what)?;
            if !response.status().is_redirection() || is_enough(&response) {
                return Ok(response);
            }
            url = redirect::target(&url, &response).ok_or_else(|| self.malformed("redirect"))?;
            // A connection is used again only if its response was read to the end.
            let _ = io::copy(&mut response.into_body().into_reader().take(BUFFER_BYTES as u64), &mut io::sink());
        }
        Err(error!(Download, "{what} is redirected over {MAX_REDIRECTS} times; check HF_ENDPOINT and any proxy").into())
    }

    /// Makes one request, and follows no redirect. Only the endpoint gets the token.
    fn send(
        &self,
        request: &dyn Fn(&str) -> RequestBuilder<WithoutBody>,
        url: &str,
        what: &str,
    ) -> Result<Response<Body>, Failure> {
        let endpoint = &self.environment.endpoint;
        let (variable, proxy) = proxy::for_url(url, self.variable)?.unzip();
        let call = |request: RequestBuilder<WithoutBody>| {
            let response = request.config().proxy(proxy.clone()).build().call();
            response.map_err(|cause| Failure::from_transport(&cause, endpoint, variable))
        };
        let response = match self.authorization().filter(|_| redirect::is_on_endpoint(url, endpoint)) {
            None => call(request(url))?,
            Some(authorization) => match call(request(url).header("Authorization", authorization))? {
                // The hub rejects a bad token even for a public model. A good one that lacks access gets 403 or 404.
                rejected if rejected.status() == 401 => {
                    self.is_token_stale.set(true);
                    call(request(url))?
                }
                response => response,
            },
        };
        match response.status().as_u16() {
            // 416 means that the server refuses the range. The caller that asked for one then starts from byte 0.
            ..=399 | 416 => Ok(response),
            _ => Err(Failure::from_status(&response, what, self.environment, self.name, self.credentials())),
        }
    }

    /// The header for the token, unless that is stale. One that no header can hold is stale too.
    fn authorization(&self) -> Option<HeaderValue> {
        let token = self.token.as_ref().filter(|_| !self.is_token_stale.get())?;
        let header = HeaderValue::from_str(&format!("Bearer {}", token.value)).ok();
        self.is_token_stale.set(header.is_none());
        header
    }

    /// The variable or file that holds the token, if the hub has rejected it.
    pub(super) fn stale_token(&self) -> Option<&str> {
        self.token.as_ref().filter(|_| self.is_token_stale.get()).map(|token| token.origin.as_str())
    }

    fn credentials(&self) -> Credentials<'_> {
        match self.stale_token() {
            Some(origin) => Credentials::Stale(origin),
            None if self.token.is_some() => Credentials::Token,
            None => Credentials::None,
        }
    }
}
