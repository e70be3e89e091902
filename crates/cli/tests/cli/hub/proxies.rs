//! Downloads through a proxy. A second mock hub plays the proxy, and answers in place of the first.

use std::io::Read;

use super::*;

/// Answers the handshake of HTTP's CONNECT or of SOCKS5, if the connection starts with one.
pub(super) fn accept_tunnel(stream: &mut TcpStream) {
    let mut first = [0];
    stream.peek(&mut first).unwrap();
    match first {
        [b'C'] => {
            read_head(stream);
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        }
        [5] => {
            // The client offers one method, which is no login, and then asks for an IPv4 address and a port.
            stream.read_exact(&mut [0; 3]).unwrap();
            stream.write_all(&[5, 0]).unwrap();
            stream.read_exact(&mut [0; 10]).unwrap();
            stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
        }
        _ => {}
    }
}

#[test]
fn the_proxy_is_the_one_that_curl_would_use() {
    let [hub, http, socks] = [(); 3].map(|()| Hub::new(&[]));
    let socks_address = socks.address.replace("http:", "socks5:");
    let tokenize = |variables: &[(&str, &str)]| {
        let _ = fs::remove_dir_all(hub.repository());
        let mut command = hub.command(&["tokenize", "!", "-m", "org/tiny"]);
        command.envs(variables.iter().copied());
        feed(command, "")
    };
    let reached = |variables: &[(&str, &str)]| {
        tokenize(variables).text();
        [&hub, &http, &socks].map(|server| !std::mem::take(&mut server.state.lock().unwrap().gets).is_empty())
    };
    let all = ("all_proxy", &*socks_address);
    let own = ("http_proxy", &*http.address);
    assert_eq!(reached(&[all, own]), [false, true, false]);
    assert_eq!(reached(&[all, ("http_proxy", ""), ("https_proxy", &http.address)]), [false, false, true]);
    assert_eq!(reached(&[all, own, ("NO_PROXY", "a.test, 127.0.0.0/8")]), [true, false, false]);
    assert_eq!(reached(&[own, ("no_proxy", "a.test"), ("NO_PROXY", "*")]), [false, true, false]);

    let ran = tokenize(&[("http_proxy", "gopher://me:password@127.0.0.1")]);
    ran.refused(1, "http_proxy is not the address of a proxy");
    assert!(!ran.stderr.contains("password"));
}
