//! Classifying errors by their SQLSTATE and number.

use chunkline_core::error::{Class, Error};
use sqlx::mysql::MySqlDatabaseError;

use crate::backends::support::{TlsOptions, convert_connection_error};

pub const TLS_OPTIONS: TlsOptions = TlsOptions {
    ca_option: "ssl-ca=FILE",
    skip_verification_option: "ssl-mode=required",
    disable_tls_option: "ssl-mode=disabled",
    convert_error,
};

pub fn convert_error(error: sqlx::Error) -> Error {
    match error.as_database_error().and_then(|error| error.try_downcast_ref()) {
        Some(cause) => classify_error(cause).with_source(error),
        None => convert_connection_error(error),
    }
}

pub fn has_error_number(error: &sqlx::Error, numbers: &[u16]) -> bool {
    let error = error.as_database_error().and_then(|error| error.try_downcast_ref());
    error.is_some_and(|error: &MySqlDatabaseError| numbers.contains(&error.number()))
}

/// After a transient error the transaction must be dropped: a deadlock has rolled all of it back, including savepoints,
/// while a lock timeout has rolled back only its last statement.
fn classify_error(error: &MySqlDatabaseError) -> Error {
    let sqlstate_class = error.code().and_then(|code| code.get(..2)).unwrap_or_default();
    let class = match (sqlstate_class, error.number()) {
        // A statement timeout that the user's SQL has set: 3024 in MySQL, 1969 in MariaDB.
        (_, number @ (3024 | 1969)) => {
            let setting = if number == 3024 { "max_execution_time" } else { "max_statement_time" };
            return Error::fatal(format!("{}; raise {setting}", error.message()));
        }
        // An ambiguous name; a statement over max_allowed_packet.
        (_, 1052 | 1153) => Class::Fatal,
        // An invalid value or a constraint violation; a trigger's SIGNAL.
        ("22" | "23" | "44" | "45", _) => Class::Item,
        // Item errors with no specific SQLSTATE: a row too large; a value truncated, or invalid for its type or
        // character set; no matching partition; JSON nested too deeply, or a stack overrun; a wrong SRID; a CHECK.
        (_, 1118 | 1265 | 1366 | 3854 | 3988 | 1526 | 3157 | 1436 | 3643 | 3819) => Class::Item,
        // A connection error; a deadlock; a killed statement or session.
        ("08" | "40" | "70", _) => Class::Transient,
        // A full disk; a read-only server, as in a failover; a lock timeout or deadlock; a concurrently altered table;
        // the session's idle timeout.
        (_, 1021 | 1114 | 1290 | 1836 | 1205 | 3058 | 1412 | 1615 | 4031) => Class::Transient,
        _ => Class::Fatal,
    };
    Error::new(class, error.message())
}
