//! Parsing a URL, and choosing its TLS mode.

use std::env;

use chunkline_core::error::{Error, Result};
use sqlx::postgres::{PgConnectOptions, PgSslMode};

use crate::backends::support::is_loopback;
use crate::url::{get_option, invalid_url_error};

/// Parses `url`. If it sets no TLS mode, a host that is not loopback must pass full verification. sqlx's default would
/// accept an unencrypted connection.
///
/// sqlx ignores a certificate authority unless the mode verifies, so setting one changes `allow`, `prefer` and
/// `require` to `verify-full`. The host name must be checked, because sqlx also trusts the system's authorities.
pub fn parse_url(url: &str) -> Result<PgConnectOptions> {
    let get_env_variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let mode = get_option(url, &["sslmode", "ssl-mode"]).or_else(|| get_env_variable("PGSSLMODE"));
    if mode.as_ref().is_some_and(|mode| mode.parse::<PgSslMode>().is_err()) {
        return Err(Error::fatal(
            "`sslmode` or PGSSLMODE is not valid; expected verify-full, verify-ca, require, prefer, allow or disable",
        ));
    }
    let options: PgConnectOptions = url.parse().map_err(invalid_url_error)?;
    let certificate_authority = get_option(url, &["sslrootcert", "ssl-root-cert", "ssl-ca"])
        .or_else(|| get_env_variable("PGSSLROOTCERT"));
    // PostgreSQL offers no TLS on a Unix socket.
    let is_socket = options.get_socket().is_some() || options.get_host().starts_with('/');
    let address = get_option(url, &["hostaddr"]).or_else(|| get_env_variable("PGHOSTADDR"));
    let is_local = is_loopback(options.get_host()) && address.as_deref().is_none_or(is_loopback);
    Ok(match (certificate_authority.as_deref(), options.get_ssl_mode()) {
        _ if is_socket => options,
        (None, _) if mode.is_none() && !is_local => options.ssl_mode(PgSslMode::VerifyFull),
        (None, _) | (_, PgSslMode::Disable) => options,
        // libpq's name for the system's authorities.
        (Some("system"), _) => {
            options.ssl_root_cert_from_pem(Vec::new()).ssl_mode(PgSslMode::VerifyFull)
        }
        (Some(_), PgSslMode::VerifyCa) => options,
        (Some(_), _) => options.ssl_mode(PgSslMode::VerifyFull),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_is_not_loopback_is_verified_unless_the_url_names_a_mode() {
        for (location, expected) in [
            ("db.example/db", "VerifyFull"),
            ("192.0.2.1/db", "VerifyFull"),
            ("[2001:db8::1]/db", "VerifyFull"),
            ("localhost.example/db", "VerifyFull"),
            ("localhost/db?host=db.example", "VerifyFull"),
            ("localhost/db?hostaddr=192.0.2.1", "VerifyFull"),
            ("db.example/db?sslmode=prefer", "Prefer"),
            ("db.example/db?sslmode=require", "Require"),
            ("db.example/db?ssl-mode=disable", "Disable"),
            ("LOCALHOST/db", "Prefer"),
            ("127.0.0.2:5432/db", "Prefer"),
            ("[::1]/db", "Prefer"),
            ("db.example/db?host=/run/postgresql", "Prefer"),
            ("%2Frun%2Fpostgresql/db", "Prefer"),
        ] {
            let options = parse_url(&format!("postgres://{location}")).unwrap();
            assert_eq!(format!("{:?}", options.get_ssl_mode()), expected, "{location}");
        }
    }

    #[test]
    fn a_certificate_authority_turns_on_verification_unless_the_mode_overrides_it() {
        for (query, expected) in [
            ("sslmode=require", "Require"),
            ("sslrootcert=ca.pem", "VerifyFull"),
            ("sslrootcert=system", "VerifyFull"),
            ("sslmode=allow&ssl-ca=ca.pem", "VerifyFull"),
            ("sslmode=require&sslrootcert=ca.pem", "VerifyFull"),
            ("sslmode=verify-ca&sslrootcert=ca.pem", "VerifyCa"),
            ("sslmode=disable&sslrootcert=ca.pem", "Disable"),
        ] {
            let options = parse_url(&format!("postgres://host/db?{query}")).unwrap();
            assert_eq!(format!("{:?}", options.get_ssl_mode()), expected, "{query}");
        }
    }
}
