//! Bind arguments for SQL statements on the ledger and the system catalog.

use chunkline_core::item::Value;

/// A bound argument. A null is typed too, because sqlx caches a prepared statement with the argument types of its first
/// execution.
#[derive(Debug, Clone)]
pub enum Argument {
    Integer(Option<i64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

/// Builds an array of [`Argument`]s from integers, text and bytes.
#[macro_export]
macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { [$($crate::Argument::from($argument)),*] };
}

macro_rules! argument_from {
    ($($variant:ident($from:ty) = $convert:expr),*) => {$(
        impl From<Option<$from>> for Argument {
            fn from(value: Option<$from>) -> Self {
                Self::$variant(value.map($convert))
            }
        }

        impl From<$from> for Argument {
            fn from(value: $from) -> Self {
                Some(value).into()
            }
        }
    )*};
}

argument_from! {
    Integer(i64) = i64::from,
    Integer(u64) = u64::cast_signed,
    Text(&str) = str::to_owned,
    Text(&String) = String::clone,
    Text(String) = String::from,
    Bytes(Vec<u8>) = Vec::from
}

impl From<&Argument> for Value {
    fn from(argument: &Argument) -> Self {
        match argument.clone() {
            Argument::Integer(value) => value.into(),
            Argument::Text(value) => value.into(),
            Argument::Bytes(value) => value.into(),
        }
    }
}
