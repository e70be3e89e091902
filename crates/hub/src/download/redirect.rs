//! Works out where a redirect leads, and whether the token may go there.
//!
//! ureq can follow redirects itself. But it hides their headers, which hold a file's checksum, and it would send the
//! token to another port of the same host.

use ureq::{
    Body,
    http::{Response, Uri},
};

use super::failure::header;

pub(super) const MAX_REDIRECTS: usize = 10;

/// Where a response to a request for `url` redirects to, if it does.
pub(super) fn target(url: &str, response: &Response<Body>) -> Option<String> {
    join(url, header(response, "location").filter(|_| response.status().is_redirection())?)
}

fn join(base: &str, location: &str) -> Option<String> {
    if location.parse::<Uri>().is_ok_and(|uri| uri.scheme().is_some()) {
        return Some(location.to_owned());
    }
    let base: Uri = base.parse().ok()?;
    let scheme = base.scheme()?;
    let authority = base.authority()?;
    if location.starts_with("//") {
        return Some(format!("{scheme}:{location}"));
    }
    if location.starts_with('/') {
        return Some(format!("{scheme}://{authority}{location}"));
    }
    let (mut folder, _) = base.path().rsplit_once('/')?;
    let mut rest = location;
    while let Some((dots @ ("." | ".."), after)) = rest.split_once('/') {
        if dots == ".." {
            folder = folder.rsplit_once('/').map_or("", |(parent, _)| parent);
        }
        rest = after;
    }
    Some(format!("{scheme}://{authority}{folder}/{rest}"))
}

/// Whether `url` has the scheme, host and port of the endpoint. A move from HTTP to HTTPS on the usual ports counts
/// too.
pub(super) fn is_on_endpoint(url: &str, endpoint: &str) -> bool {
    let (Some(target), Some(endpoint)) = (Origin::of(url), Origin::of(endpoint)) else { return false };
    let is_upgrade = !endpoint.has_tls && endpoint.port == 80 && target.has_tls && target.port == 443;
    target == endpoint || (target.host == endpoint.host && is_upgrade)
}

#[derive(PartialEq)]
struct Origin {
    host: String,
    has_tls: bool,
    port: u16,
}

impl Origin {
    fn of(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let has_tls = uri.scheme_str()? == "https";
        let port = uri.port_u16().unwrap_or(if has_tls { 443 } else { 80 });
        Some(Self { host: uri.host()?.to_ascii_lowercase(), has_tls, port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_read_against_the_address_that_gave_it() {
        for (location, expected) in [
            ("http://store.test/x?a=%22b%22", "http://store.test/x?a=%22b%22"),
            ("//store.test/x", "https://store.test/x"),
            ("/x?next=http://a/b", "https://hub.test:8/x?next=http://a/b"),
            ("x", "https://hub.test:8/a/b/x"),
            ("./../x", "https://hub.test:8/a/x"),
            ("../../../x", "https://hub.test:8/x"),
        ] {
            assert_eq!(join("https://hub.test:8/a/b/c?d=/e", location).unwrap(), expected);
        }
    }

    #[test]
    fn the_token_stays_with_the_endpoint() {
        for url in ["https://hub.test/a", "https://HUB.test:443/a"] {
            assert!(is_on_endpoint(url, "https://hub.test") && is_on_endpoint(url, "http://hub.test/mirror"), "{url}");
        }
        for url in ["http://hub.test/", "https://hub.test:8/", "https://cdn.hub.test/", "https://hub.test@cdn.test/"] {
            assert!(!is_on_endpoint(url, "https://hub.test"), "{url}");
        }
    }
}
