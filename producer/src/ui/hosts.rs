//! The allowlist of `Host` headers, which prevents DNS rebinding.
//!
//! Any web site can resolve its own name to this server's address, and a browser would then let that site read the
//! dashboard. The attack works against any address that the browser can reach, including a container port published on
//! loopback.

use std::net::IpAddr;

use axum::http::uri::Authority;

pub struct HostAllowlist {
    pub listen_address: IpAddr,
    /// The allowed names, in addition to `localhost`.
    pub allowed_names: Vec<String>,
}

impl HostAllowlist {
    pub fn is_on_loopback(&self) -> bool {
        is_loopback(self.listen_address)
    }

    /// Whether to serve a request whose `Host` header is `host`.
    pub(super) fn is_allowed(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let host = authority.host().trim_matches(['[', ']']);
        let mut names = self.allowed_names.iter().map(String::as_str).chain(["localhost"]);
        names.any(|name| name.eq_ignore_ascii_case(host))
            || host.parse().is_ok_and(|address| is_loopback(address) || !self.is_on_loopback())
    }
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn host_names_outside_the_allowlist_are_rejected() {
        let [loopback_allowlist, wildcard_allowlist] =
            [[127, 0, 0, 1], [0; 4]].map(|address| HostAllowlist {
                listen_address: address.into(),
                allowed_names: vec!["ui.example".into()],
            });
        let check_host =
            |host| [loopback_allowlist.is_allowed(host), wildcard_allowlist.is_allowed(host)];
        for host in ["localhost", "LocalHost:80", "127.9.9.9:80", "[::1]:8080", "UI.example:443"] {
            assert_eq!(check_host(host), [true, true], "{host}");
        }
        for host in ["", "a.example", "localhost.a.example", "127.0.0.1.a.example:80"] {
            assert_eq!(check_host(host), [false, false], "{host}");
        }
        assert_eq!(check_host("192.0.2.1:8080"), [false, true]);
    }
}
