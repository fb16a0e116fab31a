//! Validates a server's URL before its driver parses it.
//!
//! The SQL and AMQP drivers ignore unknown options, so a misspelt TLS option would result in an unencrypted connection.
//! No error here quotes text that may be part of a password.

use url::form_urlencoded;

use crate::error::{Error, Result, format_name_suggestion};

/// The URL options of one driver. Names are separated by spaces.
struct UrlOptions {
    server_name: &'static str,
    supported_names: &'static str,
    is_case_sensitive: bool,
    /// The hint for an unsupported option in `TLS_OPTIONS`. `ca_file_hint` is the hint for one in
    /// `CA_FILE_OPTIONS`.
    tls_hint: &'static str,
    ca_file_hint: &'static str,
    /// (normalized option names, hint) pairs for options that only other drivers support.
    hints: &'static [(&'static str, &'static str)],
}

const POSTGRES: UrlOptions = UrlOptions {
    server_name: "PostgreSQL",
    supported_names: "sslmode sslrootcert sslcert sslkey host hostaddr port dbname user password application_name \
                options statement-cache-capacity ssl-mode ssl-root-cert ssl-ca ssl-cert ssl-key",
    is_case_sensitive: true,
    tls_hint: "write sslmode=verify-full",
    ca_file_hint: "write sslrootcert=FILE",
    hints: &[
        ("currentschema schema searchpath", "write options=-csearch_path%3DSCHEMA"),
        ("channelbinding", "remove it, and write sslmode=verify-full to authenticate the server"),
    ],
};

const MYSQL: UrlOptions = UrlOptions {
    server_name: "MySQL",
    supported_names: "ssl-mode ssl-ca ssl-cert ssl-key tls-sni-servername socket charset collation timezone \
                statement-cache-capacity sslmode sslca sslcert sslkey time-zone",
    is_case_sensitive: true,
    tls_hint: "write ssl-mode=verify_identity",
    ca_file_hint: "write ssl-ca=FILE",
    hints: &[("user password", "write USER:PASSWORD@ before the host")],
};

const AMQP: UrlOptions = UrlOptions {
    server_name: "RabbitMQ",
    supported_names: "heartbeat connection_timeout frame_max channel_max auth_mechanism",
    is_case_sensitive: true,
    tls_hint: "write amqps://, which verifies the server's certificate",
    ca_file_hint: "write amqps://, and name the file in the variable SSL_CERT_FILE",
    hints: &[],
};

const MONGODB: UrlOptions = UrlOptions {
    server_name: "MongoDB",
    supported_names: "tls ssl tlsCAFile tlsCertificateKeyFile tlsInsecure tlsAllowInvalidCertificates appName \
                authMechanism authMechanismProperties authSource replicaSet directConnection loadBalanced \
                srvMaxHosts srvServiceName connectTimeoutMS socketTimeoutMS serverSelectionTimeoutMS \
                heartbeatFrequencyMS localThresholdMS serverMonitoringMode maxIdleTimeMS maxPoolSize \
                minPoolSize maxConnecting waitQueueTimeoutMS readConcernLevel readPreference \
                readPreferenceTags maxStalenessSeconds retryReads retryWrites maxAdaptiveRetries w wTimeoutMS \
                journal uuidRepresentation",
    is_case_sensitive: false,
    tls_hint: "write tls=true",
    ca_file_hint: "write tlsCAFile=FILE",
    hints: &[],
};

/// The normalized names of the options that enable TLS in JDBC, Prisma, Go, Erlang and libpq. `CA_FILE_OPTIONS` lists
/// those that name a certificate authority's file.
const TLS_OPTIONS: &str =
    "ssl tls sslmode usessl requiressl sslaccept verify verifyservercertificate encrypt";
const CA_FILE_OPTIONS: &str = "sslca sslrootcert sslcafile tlscafile cacertfile cafile";

/// Rejects an option that the driver for the scheme of `url` does not support, and a `url` whose password the
/// driver would parse as a host or a database name. An unknown scheme is left to the caller.
pub fn check_server_url(url: &str) -> Result<()> {
    let Some((scheme, rest)) = url.split_once("://") else { return Ok(()) };
    let options = match scheme.to_lowercase().as_str() {
        "postgres" | "postgresql" => POSTGRES,
        "mysql" | "mariadb" => MYSQL,
        "amqp" | "amqps" => AMQP,
        "mongodb" | "mongodb+srv" => MONGODB,
        _ => return Ok(()),
    };
    let build_rejection = |reason: &str| {
        Err(Error::fatal(format!("the {} URL is not valid: {reason}", options.server_name)))
    };

    let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, path) = location.split_once('/').unwrap_or((location, ""));
    let has_unencoded_delimiter = path.contains('@')
        || rest.contains('#')
        // As in `user:1234?abcd@host`, where the password continues after the `?`.
        || (query.contains('@') && !location.contains('/') && authority.contains(':'));
    if has_unencoded_delimiter {
        return build_rejection(
            "it has a `#`, or an `@` after the host; write USER:PASSWORD@HOST:PORT/NAME, \
             with any / ? # or @ in the user, the password and the name percent-encoded",
        );
    }
    if path.contains('=') {
        return build_rejection("its options must follow a `?`, with `&` between them");
    }

    let mut follows_password = false;
    for (name, _) in form_urlencoded::parse(query.as_bytes()) {
        if !options.is_supported(&name) {
            let is_identifier =
                name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
            let hint = options.get_hint(&name);
            return build_rejection(&if follows_password {
                format!(
                    "an option after `password` is not supported (an & in a password is %26); {hint}"
                )
            } else if is_identifier {
                format!("the option `{name}` is not supported; {hint}")
            } else {
                format!("an option is not written as NAME=VALUE; {hint}")
            });
        }
        follows_password |= name == "password";
    }
    Ok(())
}

impl UrlOptions {
    fn is_supported(&self, name: &str) -> bool {
        // sqlx's form for a single server setting: `options[search_path]=shop`.
        let name = name.strip_circumfix("options[", "]").map_or(name, |_| "options");
        self.supported_names.split_whitespace().any(|supported_name| {
            supported_name == name
                || (!self.is_case_sensitive && supported_name.eq_ignore_ascii_case(name))
        })
    }

    fn get_hint(&self, name: &str) -> String {
        let normalized_name = name.to_lowercase().replace(['-', '_'], "");
        let common_hints = [(TLS_OPTIONS, self.tls_hint), (CA_FILE_OPTIONS, self.ca_file_hint)];
        let mut hints = common_hints.iter().chain(self.hints);
        match hints.find(|(names, _)| names.split(' ').any(|name| name == normalized_name)) {
            Some((_, hint)) => (*hint).to_owned(),
            None => format_name_suggestion(name, self.supported_names.split_whitespace()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unsupported_option_is_named_with_its_replacement() {
        for (scheme, name, expected) in [
            ("postgres", "ssl", "sslmode=verify-full"),
            ("postgresql", "sslMode", "sslmode=verify-full"),
            ("postgres", "channel_binding", "remove it"),
            ("postgres", "currentSchema", "search_path"),
            ("postgres", "applicationName", "`application_name`"),
            ("mysql", "ssl_mode", "ssl-mode=verify_identity"),
            ("mariadb", "sslaccept", "ssl-mode=verify_identity"),
            ("mysql", "sslrootcert", "ssl-ca=FILE"),
            ("amqp", "ssl", "amqps://"),
            ("amqps", "cacertfile", "SSL_CERT_FILE"),
            ("amqp", "hartbeat", "`heartbeat`"),
            ("mongodb", "sslmode", "tls=true"),
            ("mongodb+srv", "auth_source", "`authSource`"),
        ] {
            let url = format!("{scheme}://app:hunter2@host/db?{name}=true");
            let error = check_server_url(&url).unwrap_err().to_string();
            assert!(error.contains(&format!("`{name}`")) && error.contains(expected), "{error}");
        }
    }

    #[test]
    fn supported_options_are_accepted() {
        for url in [
            "postgres://app:p@ss@host:5432/db?sslmode=require&options[search_path]=shop",
            "postgres:///db?host=/run/postgresql&user=app@example.com&password=a%26b",
            "mysql://app@host/db?ssl-mode=required&socket=/run/mysql.sock",
            "amqps://app:a%2Fb@host/%2f?heartbeat=30",
            "mongodb://one:27017,two:27017/db?replicaset=rs&retryWrites=true&w=majority",
            "sqlite://a@b#c.db",
        ] {
            assert_eq!(check_server_url(url), Ok(()), "{url}");
        }
    }

    #[test]
    fn no_part_of_a_misplaced_password_is_quoted() {
        for rest in [
            "app:12/hunter2@host/db",
            "app:12?hunter2@host/db",
            "app:12?hunter2=x@host/db",
            "app:12#hunter2@host/db",
            "app:a@hunter2/x@host/db",
            "/app:hunter2@host/db",
            "host/db;password=hunter2",
            "host/db?password:hunter2",
            "host/db?password=a&hunter2=b",
        ] {
            let error = check_server_url(&format!("postgres://{rest}")).unwrap_err().to_string();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn the_mongodb_driver_supports_every_listed_option() {
        for name in MONGODB.supported_names.split_whitespace() {
            let url = format!("mongodb://localhost/db?{name}=1");
            let error = mongodb::options::ConnectionString::parse(url).err();
            assert!(!format!("{error:?}").contains("Unsupported option"), "{name}");
        }
    }
}
