//! Classifying errors by their SQLSTATE.

use chunkline_core::error::{Class, Error};
use sqlx::postgres::PgDatabaseError;

use crate::backends::support::{TlsOptions, convert_connection_error};

/// The SQLSTATE for a write to a standby, or to a primary during a failover.
pub const READ_ONLY: &str = "25006";
pub const TOO_MANY_CONNECTIONS: &str = "53300";
pub const INSUFFICIENT_PRIVILEGE: &str = "42501";

/// The SQLSTATE for an INSERT whose ON CONFLICT columns match no unique index.
pub const INVALID_COLUMN_REFERENCE: &str = "42P10";

pub const TLS_OPTIONS: TlsOptions = TlsOptions {
    ca_option: "sslrootcert=FILE",
    skip_verification_option: "sslmode=require",
    disable_tls_option: "sslmode=disable",
    convert_error,
};

pub fn has_code(error: &sqlx::Error, code: &str) -> bool {
    error.as_database_error().is_some_and(|error| error.code().as_deref() == Some(code))
}

pub fn convert_error(error: sqlx::Error) -> Error {
    match error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>()) {
        Some(cause) => {
            classify_code(cause.code(), cause.message(), cause.detail()).with_source(error)
        }
        None => convert_connection_error(error),
    }
}

pub fn classify_code(code: &str, message: &str, detail: Option<&str>) -> Error {
    let hint = match code {
        // A statement timeout. The same code with "user request" means that an administrator cancelled the statement,
        // which is transient.
        "57014" if !message.contains("user request") => Some("raise statement_timeout"),
        // A prepared statement exists already, or does not exist.
        "42P05" | "26000" => Some(
            "a connection pooler in transaction mode does not keep prepared statements; use PgBouncer 1.21 or \
             later with max_prepared_statements above 0, or pool_mode = session",
        ),
        _ => None,
    };
    if let Some(hint) = hint {
        return Error::fatal(format!("{message}; {hint}"));
    }
    let class = match (code.get(..2).unwrap_or_default(), code) {
        // An invalid value or a constraint violation; a row affected twice; an index entry too large; JSON too deep; a
        // trigger's RAISE.
        ("22" | "23" | "44", _) | (_, "21000" | "54000" | "54001" | "P0001" | "P0004") => {
            Class::Item
        }
        (_, "08P01" | "57P04") => Class::Fatal,
        // A connection error; a deadlock; insufficient resources; a shutdown or cancel; a lock timeout; an idle or
        // transaction timeout.
        ("08" | "40" | "53" | "57", _) | (_, "55P03" | "25P03" | "25P04") => Class::Transient,
        (_, READ_ONLY) => Class::Transient,
        _ => Class::Fatal,
    };
    match detail {
        Some(detail) => Error::new(class, format!("{message}. {detail}")),
        None => Error::new(class, message),
    }
}
