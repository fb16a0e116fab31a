//! The ledger's inserts, for a database that has ON CONFLICT and RETURNING.

use chunkline_core::error::Result;
use itertools::Itertools;

use crate::backend::ArgumentRows;
use crate::{Argument, Connection};

/// Keeps a statement's argument count under every database's limit, and its text short enough to parse quickly.
const ROWS_PER_STATEMENT: usize = 256;

/// Returns the placeholder for the given argument number, counted from 1.
type FormatPlaceholder = fn(usize) -> String;

pub async fn insert_unless_duplicate(
    connection: &mut Connection,
    sql: &str,
    arguments: &[Argument],
) -> Result<bool> {
    Ok(connection.execute(&format!("{sql} ON CONFLICT DO NOTHING"), arguments).await? == 1)
}

/// Runs `sql` for each batch of `rows`, with `{rows}` replaced by the batch's placeholders. Returns the values of its
/// RETURNING clause, if it has one.
pub async fn insert_rows(
    connection: &mut Connection,
    sql: &str,
    rows: ArgumentRows<'_>,
    format_placeholder: FormatPlaceholder,
) -> Result<Vec<i64>> {
    let mut returned_values = Vec::new();
    let column_count = rows.width;
    for arguments in rows.arguments.chunks(ROWS_PER_STATEMENT * column_count) {
        let placeholders = (0..arguments.len() / column_count)
            .map(|row_index| {
                format!(
                    "({})",
                    (row_index * column_count + 1..=(row_index + 1) * column_count)
                        .map(format_placeholder)
                        .join(",")
                )
            })
            .join(",");
        let records =
            connection.fetch::<(i64,)>(&sql.replace("{rows}", &placeholders), arguments).await?;
        returned_values.extend(records.into_iter().map(|(value,)| value));
    }
    Ok(returned_values)
}

pub async fn insert_absent_rows(
    connection: &mut Connection,
    table: &str,
    rows: ArgumentRows<'_>,
    returned: Option<(&str, usize)>,
    format_placeholder: FormatPlaceholder,
) -> Result<Vec<i64>> {
    let returning = returned.map_or_default(|(name, _)| format!(" RETURNING {name}"));
    let sql = format!("INSERT INTO {table} VALUES {{rows}} ON CONFLICT DO NOTHING{returning}");
    insert_rows(connection, &sql, rows, format_placeholder).await
}
