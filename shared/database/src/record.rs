//! Decoding the rows of the ledger's and the catalog's statements, independently of the driver.

use chunkline_core::error::{Error, Result};

/// The rows of one statement. A getter returns `None` for null, and fails for a value of another type.
pub(crate) trait ResultSet: Send {
    fn row_count(&self) -> usize;

    fn find_column(&self, row_index: usize, name: &str) -> Option<usize>;

    fn get_integer(&self, row_index: usize, column_index: usize) -> Result<Option<i64>>;

    fn get_float(&self, row_index: usize, column_index: usize) -> Result<Option<f64>>;

    fn get_bool(&self, row_index: usize, column_index: usize) -> Result<Option<bool>>;

    fn get_text(&self, row_index: usize, column_index: usize) -> Result<Option<String>>;

    fn get_bytes(&self, row_index: usize, column_index: usize) -> Result<Option<Vec<u8>>>;
}

/// One row of a statement's result.
pub struct ResultRow<'a> {
    result_set: &'a dyn ResultSet,
    index: usize,
}

impl ResultRow<'_> {
    /// Returns the value of the column called `name`.
    pub fn get<T: Field>(&self, name: &str) -> Result<T> {
        let column_index = self.result_set.find_column(self.index, name);
        let column_index = column_index
            .ok_or_else(|| Error::fatal(format!("the result has no column `{name}`")))?;
        T::decode_field(self, column_index).map_err(|error| error.at(format!("column `{name}`")))
    }
}

/// A row type: a struct that is decoded by column name, or a short tuple that is decoded by index.
pub trait Record: Sized + Send + 'static {
    fn decode(row: &ResultRow<'_>) -> Result<Self>;
}

/// A column type.
pub trait Field: Sized + Send + 'static {
    fn decode_field(row: &ResultRow<'_>, column_index: usize) -> Result<Self>;
}

pub(crate) fn decode_records<T: Record>(result_set: &dyn ResultSet) -> Result<Vec<T>> {
    (0..result_set.row_count()).map(|index| T::decode(&ResultRow { result_set, index })).collect()
}

/// Declares a struct that is a [`Record`], each of whose fields is decoded from the column of the same name.
#[macro_export]
macro_rules! record {
    (struct $name:ident { $($field:ident: $kind:ty),* $(,)? }) => {
        struct $name { $($field: $kind),* }

        impl $crate::Record for $name {
            fn decode(row: &$crate::ResultRow<'_>) -> chunkline_core::error::Result<Self> {
                Ok(Self { $($field: row.get(stringify!($field))?),* })
            }
        }
    };
}

macro_rules! impl_field {
    ($($kind:ty = $getter:ident $(.$convert:ident)?),*) => {$(
        impl Field for Option<$kind> {
            fn decode_field(row: &ResultRow<'_>, column_index: usize) -> Result<Self> {
                row.result_set.$getter(row.index, column_index)$(.map(|value| value.map(i64::$convert)))?
            }
        }

        impl Field for $kind {
            fn decode_field(row: &ResultRow<'_>, column_index: usize) -> Result<Self> {
                Option::<Self>::decode_field(row, column_index)?
                    .ok_or_else(|| Error::fatal(format!("unexpected null in the column at index {column_index}")))
            }
        }
    )*};
}

impl_field! {
    i64 = get_integer,
    u64 = get_integer.cast_unsigned,
    f64 = get_float,
    bool = get_bool,
    String = get_text,
    Vec<u8> = get_bytes
}

macro_rules! impl_tuple_record {
    ($(($($kind:ident $column:literal),*))*) => {$(
        impl<$($kind: Field),*> Record for ($($kind,)*) {
            fn decode(row: &ResultRow<'_>) -> Result<Self> {
                Ok(($($kind::decode_field(row, $column)?,)*))
            }
        }
    )*};
}

impl_tuple_record! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
