//! Chooses the proxy for a URL as curl does.
//!
//! ureq's own choice puts `ALL_PROXY` first and ignores the URL's scheme.

use std::net::IpAddr;

use tokenmill_core::{Result, error};
use ureq::{Proxy, http::Uri};

const FOR_HTTPS: [&str; 4] = ["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"];

/// `HTTP_PROXY` is not read, since under CGI a request's header can set it.
const FOR_HTTP: [&str; 3] = ["http_proxy", "all_proxy", "ALL_PROXY"];

const EXCEPTIONS: [&str; 2] = ["no_proxy", "NO_PROXY"];

/// The proxy for a URL and the variable that names it, unless the connection is direct.
pub(super) fn for_url(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Option<(&'static str, Proxy)>> {
    let Ok(url) = url.parse::<Uri>() else { return Ok(None) };
    let first_set = |names: &[&'static str]| names.iter().find_map(|&name| Some((name, variable(name)?)));
    if first_set(&EXCEPTIONS).is_some_and(|(_, list)| is_exempt(url.host().unwrap_or_default(), &list)) {
        return Ok(None);
    }
    let names: &[_] = if url.scheme_str() == Some("https") { &FOR_HTTPS } else { &FOR_HTTP };
    let Some((name, address)) = first_set(names) else { return Ok(None) };
    let address = if address.contains("://") { address } else { format!("http://{address}") };
    // The message leaves out the value, which may hold a password.
    let remedy = "write it like http://host:port or socks5h://host:port, or unset it";
    let proxy = Proxy::new(&address).map_err(|_| error!(Download, "{name} is not the address of a proxy; {remedy}"))?;
    Ok(Some((name, proxy)))
}

/// Whether a `no_proxy` list covers a host. It is `*`, or holds domains, addresses and CIDR ranges.
fn is_exempt(host: &str, list: &str) -> bool {
    let mut entries = list.split([',', ' ', '\t']).filter(|entry| !entry.is_empty());
    match host.trim_matches(['[', ']']).parse() {
        _ if list == "*" => true,
        Ok(address) => entries.any(|entry| is_in_range(address, entry) == Some(true)),
        Err(_) => entries.any(|entry| is_in_domain(host, entry)),
    }
}

fn is_in_domain(host: &str, domain: &str) -> bool {
    let with_dot = |name: &str| format!(".{}", name.trim_matches('.').to_ascii_lowercase());
    with_dot(host).ends_with(&with_dot(domain))
}

/// It is `None` if `range` is no address or range of the same IP version.
fn is_in_range(address: IpAddr, range: &str) -> Option<bool> {
    let (network, prefix) = match range.split_once('/') {
        Some((network, prefix)) => (network, Some(prefix.parse::<u32>().ok()?)),
        None => (range, None),
    };
    let (same_bits, width) = match (address, network.parse().ok()?) {
        (IpAddr::V4(a), IpAddr::V4(b)) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 32),
        (IpAddr::V6(a), IpAddr::V6(b)) => ((a.to_bits() ^ b.to_bits()).leading_zeros(), 128),
        _ => return None,
    };
    Some(same_bits >= prefix.unwrap_or(width))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_schemes_own_variable_comes_first_and_lower_case_before_upper() {
        let all = ["https_proxy", "HTTPS_PROXY", "http_proxy", "all_proxy", "ALL_PROXY", "HTTP_PROXY"];
        let chosen = |url: &str, set: &[&str]| {
            let proxy = for_url(url, |name| set.contains(&name).then(|| "proxy.test:8".into()));
            proxy.unwrap().map_or("direct", |(name, _)| name)
        };
        let as_each_is_unset = |url| [0, 1, 2, 3, 4, 5].map(|unset| chosen(url, &all[unset..]));
        assert_eq!(
            as_each_is_unset("https://hub.test"),
            ["https_proxy", "HTTPS_PROXY", "all_proxy", "all_proxy", "ALL_PROXY", "direct"]
        );
        assert_eq!(
            as_each_is_unset("http://hub.test"),
            ["http_proxy", "http_proxy", "http_proxy", "all_proxy", "ALL_PROXY", "direct"]
        );
    }

    #[test]
    fn no_proxy_takes_domains_addresses_and_ranges() {
        for (host, list, expected) in [
            ("hub.test", "*", true),
            ("hub.test", "a.test,*", false),
            ("hub.test", "a.test, HUB.test.", true),
            ("hub.test", ".hub.test", true),
            ("cdn.hub.test.", "hub.test", true),
            ("myhub.test", "hub.test,.", false),
            ("10.1.2.3", "10.1.2.3", true),
            ("10.1.2.3", "2.3,10.1.2.2,10.1.2.3/33,::/0", false),
            ("10.1.2.3", "10.0.0.0/15", true),
            ("10.1.2.3", "10.0.0.0/16", false),
            ("[::1]", "::1", true),
            ("[fd00::1]", "fc00::/7", true),
        ] {
            assert_eq!(is_exempt(host, list), expected, "{host} in {list}");
        }
    }
}
