//! Classifies download errors, retries the transient ones with backoff, and words the rest for the user.

use std::{
    io,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use tokenmill_core::{Error, Result, ensure, error, os::remedy_for_open_files};
use ureq::{Body, http::Response};

use crate::{environment::Environment, name::HubName};

/// Attempts in a row that may fail without bringing a byte.
const ATTEMPTS: u32 = 4;

/// Attempts in a row under a rate limit. With the longest waits, they outlast the hub's window of five minutes.
const RATE_LIMITED_ATTEMPTS: u32 = 7;

const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// How often a wait looks for its end, and for a cancellation.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// What a request could show to the hub.
#[derive(Clone, Copy)]
pub(super) enum Credentials<'a> {
    None,
    Token,
    /// Nothing, since the hub rejected the token in this variable or file.
    Stale(&'a str),
}

pub(super) enum Failure {
    Fatal(Error),
    /// Worth another attempt, perhaps after a wait that the server gave.
    Transient(String, Option<Duration>),
    /// HTTP 429, perhaps with the wait that the server gave.
    RateLimited(Option<Duration>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl Failure {
    /// For a request that got no response. `proxy` is the variable that named its proxy.
    pub fn from_transport(cause: &ureq::Error, endpoint: &str, proxy: Option<&str>) -> Self {
        if let ureq::Error::Io(cause) = cause
            && let Some(remedy) = remedy_for_open_files(cause)
        {
            return error!(Io, "cannot connect to {endpoint}: {cause}; {remedy}").into();
        }
        // rustls has no one kind of error for these.
        if cause.to_string().contains("certificate") {
            let remedy = "check the system's CA certificates, or set SSL_CERT_FILE";
            return error!(Download, "cannot connect to {endpoint}: {cause}; {remedy}").into();
        }
        let route = proxy.map(|variable| format!(", through the proxy in {variable}")).unwrap_or_default();
        Self::Transient(format!("{cause}{route}"), None)
    }

    /// For a response with an error's status, to a request for `what`.
    pub fn from_status(
        response: &Response<Body>,
        what: &str,
        environment: &Environment,
        name: &HubName,
        credentials: Credentials,
    ) -> Self {
        let endpoint = &environment.endpoint;
        let status = response.status().as_u16();
        let page = format!("{endpoint}/{}", name.repository);
        let code = header(response, "x-error-code");
        let remedy = match (status, code == Some("GatedRepo"), credentials) {
            (429, ..) => return Self::RateLimited(retry_after(response)),
            (408 | 500.., ..) => return Self::Transient(format!("HTTP {status}"), retry_after(response)),
            (404, ..) if code == Some("RevisionNotFound") => {
                format!("it has no branch, tag or commit `{}`, so choose one at {page}", name.revision())
            }
            (401 | 403 | 404, is_gated, Credentials::Stale(origin)) => {
                let need = if is_gated { "it is gated, so" } else { "check the name, and if it is gated or private," };
                format!("the token in {origin} is stale; {need} replace that with one from {endpoint}/settings/tokens")
            }
            (401 | 403 | 404, ..) if environment.disable_implicit_token => {
                "no token was sent, so check the name, and unset HF_HUB_DISABLE_IMPLICIT_TOKEN if it is gated or private"
                    .into()
            }
            (404, ..) => {
                "there is no such local path either, so check the name, and set HF_TOKEN if it is private".into()
            }
            (_, true, Credentials::Token) => format!("it is gated, so accept its terms at {page} with the account of your HF_TOKEN"),
            (_, true, _) => format!("it is gated, so accept its terms at {page}, and set HF_TOKEN to your token"),
            // The hub answers in the same way for a model that is private and for one that does not exist.
            (401 | 403, _, Credentials::Token) => {
                format!("check the name, that HF_TOKEN is valid, and that you accepted any terms at {page}")
            }
            (401 | 403, ..) => {
                format!(
                    "check the name or path; for a gated or private model, accept its terms at {page} and set HF_TOKEN"
                )
            }
            _ => "check HF_ENDPOINT and any proxy".into(),
        };
        let verdict = if status == 404 { "was not found on" } else { "was refused by" };
        error!(Download, "{what} {verdict} {endpoint} (HTTP {status}); {remedy}").into()
    }
}

pub(super) fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// `Retry-After` has seconds or a date. The hub's own `RateLimit` has the seconds as its `t`.
fn retry_after(response: &Response<Body>) -> Option<Duration> {
    let window = || header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    let text = header(response, "retry-after").or_else(window)?;
    let until = || Some(DateTimeParser::new().parse_timestamp(text).ok()?.as_second() - Timestamp::now().as_second());
    text.parse().ok().or_else(|| until().map(|seconds| seconds.max(0) as u64)).map(Duration::from_secs)
}

/// Retries after transient failures. An attempt that takes `progress` further than before resets the count of failures.
pub(super) fn retry<T>(
    what: &str,
    is_cancelled: &dyn Fn() -> bool,
    progress: impl Fn() -> u64,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let mut failures = 0;
    let mut furthest = progress();
    loop {
        check_cancelled(what, is_cancelled)?;
        let (cause, remedy, wait, attempts) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Fatal(error)) => return Err(error),
            Err(Failure::Transient(cause, wait)) => (cause, "check the connection".into(), wait, ATTEMPTS),
            Err(Failure::RateLimited(wait)) => {
                let pause = wait.map_or("a few minutes".into(), |wait| format!("{} s", wait.as_secs()));
                let remedy = format!("wait {pause} or set HF_TOKEN for a higher limit,");
                ("HTTP 429, too many requests".into(), remedy, wait, RATE_LIMITED_ATTEMPTS)
            }
        };
        failures = if progress() > furthest { 0 } else { failures + 1 };
        furthest = furthest.max(progress());
        let wait = wait.unwrap_or(Duration::from_millis(100 << failures));
        if failures >= attempts || wait > LONGEST_WAIT * (RATE_LIMITED_ATTEMPTS - 1) {
            return Err(error!(Download, "cannot download {what} ({cause}); {remedy} and try again, which resumes"));
        }
        let started = Instant::now();
        while started.elapsed() < wait.min(LONGEST_WAIT) && !is_cancelled() {
            thread::sleep(POLL_INTERVAL);
        }
    }
}

pub(super) fn check_cancelled(what: &str, is_cancelled: &dyn Fn() -> bool) -> Result<()> {
    ensure!(!is_cancelled(), Download, "the download of {what} was cancelled; start it again, which resumes");
    Ok(())
}

/// For a file of the cache that cannot be written.
pub(super) fn write_error(path: &Path, cause: &io::Error) -> Error {
    use io::ErrorKind::{FileTooLarge, PermissionDenied, QuotaExceeded, StorageFull};
    let remedy = match cause.kind() {
        StorageFull | QuotaExceeded | FileTooLarge => {
            "free some disk space and try again, which resumes, or set HF_HOME to another folder"
        }
        PermissionDenied => "check the folder's permissions, or set HF_HOME to another folder",
        _ => remedy_for_open_files(cause).unwrap_or("set HF_HOME to another folder"),
    };
    error!(Io, "cannot write {}: {cause}; {remedy}", path.display())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_cancellation_ends_the_wait_for_a_rate_limit() {
        let is_limited = Cell::new(false);
        let attempt = || {
            is_limited.set(true);
            Err::<(), _>(Failure::RateLimited(Some(LONGEST_WAIT)))
        };
        let started = Instant::now();
        let error = retry("a/b", &|| is_limited.get(), || 0, attempt).unwrap_err();
        assert!(error.to_string().contains("was cancelled") && started.elapsed() < LONGEST_WAIT, "{error}");
    }

    #[test]
    #[cfg(unix)]
    fn a_local_failure_is_not_blamed_on_the_connection() {
        let advice = |cause: io::Error| match Failure::from_transport(&cause.into(), "hub", None) {
            Failure::Fatal(error) => error.to_string(),
            _ => "again".into(),
        };
        assert!(advice(io::Error::from_raw_os_error(24)).contains("ulimit -n"));
        assert!(advice(io::Error::other("invalid peer certificate: UnknownIssuer")).contains("CA certificates"));
        assert_eq!(advice(io::ErrorKind::ConnectionReset.into()), "again");
    }
}
