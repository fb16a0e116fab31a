//! Detecting loopback hosts, which need no TLS by default, and the error message for a failed TLS handshake.

use std::io::ErrorKind;
use std::net::IpAddr;

use chunkline_core::error::Error;

/// The names of one driver's TLS options in a URL, for use in error messages.
pub struct TlsOptions {
    pub ca_option: &'static str,
    pub skip_verification_option: &'static str,
    pub disable_tls_option: &'static str,
    /// The backend's conversion of its driver's errors.
    pub convert_error: fn(sqlx::Error) -> Error,
}

impl TlsOptions {
    /// Converts an error from connecting. A TLS error is fatal, and names the options that resolve it.
    pub fn classify_error(&self, error: sqlx::Error) -> Error {
        let is_tls_error = match &error {
            sqlx::Error::Tls(_) => true,
            // rustls reports a rejected certificate as `InvalidData`.
            sqlx::Error::Io(cause) => cause.kind() == ErrorKind::InvalidData,
            _ => false,
        };
        if !is_tls_error {
            return (self.convert_error)(error);
        }
        let Self {
            ca_option: authority,
            skip_verification_option: unverified,
            disable_tls_option: disabled,
            convert_error,
        } = self;
        Error::fatal(format!(
            "{}; by default a host that is not loopback needs TLS and a trusted certificate for its name. For a \
             private certificate authority, set the URL option `{authority}`. To turn verification off, set \
             `{unverified}` (TLS with any certificate) or `{disabled}` (no TLS) instead",
            convert_error(error)
        ))
    }
}

/// Whether `host`, a host name or an IP address in URL syntax, is on the loopback interface. No name is resolved.
pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
}
