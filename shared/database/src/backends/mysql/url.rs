//! Parsing a URL, and choosing its TLS mode.

use chunkline_core::error::{Error, Result};
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};

use crate::backends::support::is_loopback;
use crate::url::{get_option, invalid_url_error};

/// Parses `url`. If it sets no TLS mode, a host that is not loopback must pass full verification. A certificate
/// authority also changes the modes `preferred` and `required` to `verify_identity`, because sqlx would otherwise
/// ignore it.
pub fn parse_url(url: &str) -> Result<MySqlConnectOptions> {
    let mode = get_option(url, &["ssl-mode", "sslmode"]);
    if mode.as_ref().is_some_and(|mode| mode.parse::<MySqlSslMode>().is_err()) {
        return Err(Error::fatal(
            "`ssl-mode` is not valid; expected verify_identity, verify_ca, required, preferred or disabled",
        ));
    }
    let options: MySqlConnectOptions = url.parse().map_err(invalid_url_error)?;
    options.get_database().ok_or_else(|| invalid_url_error("it names no database"))?;
    // sqlx's default would replace the server's time zone with UTC.
    let options = options.timezone(get_option(url, &["timezone", "time-zone"]));
    let is_local = options.get_socket().is_some() || is_loopback(options.get_host());
    Ok(match (get_option(url, &["ssl-ca", "sslca"]), options.get_ssl_mode()) {
        _ if mode.is_none() && !is_local => options.ssl_mode(MySqlSslMode::VerifyIdentity),
        (Some(_), MySqlSslMode::Preferred | MySqlSslMode::Required) => {
            options.ssl_mode(MySqlSslMode::VerifyIdentity)
        }
        _ => options,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_is_not_loopback_is_verified_unless_the_url_names_a_mode() {
        for (location, expected) in [
            ("db.example/db", "VerifyIdentity"),
            ("192.0.2.1/db", "VerifyIdentity"),
            ("db.example/db?ssl-mode=preferred", "Preferred"),
            ("db.example/db?sslmode=disabled", "Disabled"),
            ("localhost/db", "Preferred"),
            ("[::1]/db", "Preferred"),
            ("db.example/db?socket=/run/mysql.sock", "Preferred"),
        ] {
            let options = parse_url(&format!("mysql://{location}")).unwrap();
            assert_eq!(format!("{:?}", options.get_ssl_mode()), expected, "{location}");
        }
    }

    #[test]
    fn a_certificate_authority_turns_on_verification_unless_the_mode_overrides_it() {
        for (query, expected) in [
            ("ssl-mode=required", "Required"),
            ("ssl-ca=ca.pem", "VerifyIdentity"),
            ("ssl-mode=REQUIRED&sslca=ca.pem", "VerifyIdentity"),
            ("ssl-mode=verify_ca&ssl-ca=ca.pem", "VerifyCa"),
        ] {
            let options = parse_url(&format!("mysql://host/db?{query}")).unwrap();
            assert_eq!(format!("{:?}", options.get_ssl_mode()), expected, "{query}");
        }
    }
}
