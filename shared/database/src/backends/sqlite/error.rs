//! Classifying errors by their result code.

use chunkline_core::error::{Class, Error};
use rusqlite::ErrorCode;

pub fn convert_error(error: rusqlite::Error) -> Error {
    let (code, message) = match &error {
        rusqlite::Error::SqliteFailure(failure, Some(message)) => (failure.code, message.clone()),
        rusqlite::Error::SqliteFailure(failure, None) => (failure.code, failure.to_string()),
        // rusqlite's message would quote the whole statement.
        rusqlite::Error::SqlInputError { error, msg, .. } => (error.code, msg.clone()),
        _ => return Error::from_source(Class::Fatal, error),
    };
    let class = match code {
        // SQLite does not report which process holds the lock, so a frozen one cannot be terminated.
        ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked => {
            return Error::transient(
                "another process holds the file's lock; if it is frozen, continue or end it",
            );
        }
        ErrorCode::TooBig | ErrorCode::ConstraintViolation | ErrorCode::TypeMismatch => Class::Item,
        // The JSON functions of a CHECK, a generated column or a trigger report these messages, which have no specific
        // result code.
        _ if matches!(&*message, "malformed JSON" | "JSON nested too deep") => Class::Item,
        _ if message == "integer overflow" => Class::Item,
        _ => Class::Fatal,
    };
    Error::new(class, message).with_source(error)
}
