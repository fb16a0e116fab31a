//! Code that more than one backend uses.

mod on_conflict;
mod sqlx_driver;
mod tls;

pub use on_conflict::{insert_absent_rows, insert_rows, insert_unless_duplicate};
pub use sqlx_driver::{SqlxRows, convert_connection_error};
pub use tls::{TlsOptions, is_loopback};
