//! Substituting arguments into a statement, and checking its length against `max_allowed_packet`.

use chunkline_core::error::{Error, Result};
use sqlx::MySqlConnection;

use super::error::convert_error;
use super::literal::format_argument;
use crate::Argument;

/// The maximum size of a batch that is sent in one round trip. Larger batches are no faster.
pub const MAX_BATCH_BYTES: usize = 1 << 20;

/// Returns `sql` with each `$n` outside quotes replaced by the literal of the nth of `arguments`.
pub fn bind_arguments(mut sql: &str, arguments: &[Argument]) -> String {
    let mut bound_sql = String::with_capacity(sql.len());
    while let Some(start) = sql.find(['$', '\'', '`']) {
        let (delimiter, rest) = sql[start..].split_at(1);
        let (length, argument) = if delimiter == "$" {
            let length = rest.bytes().take_while(u8::is_ascii_digit).count();
            let index =
                rest[..length].parse::<usize>().ok().and_then(|number| number.checked_sub(1));
            (length, index.and_then(|index| arguments.get(index)))
        } else {
            (rest.find(delimiter).map_or(0, |end| end + 1), None)
        };
        let end = start + 1 + length;
        match argument {
            Some(argument) => bound_sql.extend([&sql[..start], &format_argument(argument)]),
            None => bound_sql += &sql[..end],
        }
        sql = &sql[end..];
    }
    bound_sql + sql
}

/// Fails if the ledger statement `sql` exceeds the server's `max_allowed_packet`.
pub async fn check_length(session: &mut MySqlConnection, sql: &str) -> Result<()> {
    if sql.len() > MAX_BATCH_BYTES && sql.len() > get_max_statement_length(session).await? {
        return Err(Error::fatal(format_length_error("a row of the ledger", sql)));
    }
    Ok(())
}

/// Returns the maximum statement length in bytes. A longer statement makes the server close the session with no error
/// message.
pub(super) async fn get_max_statement_length(session: &mut MySqlConnection) -> Result<usize> {
    /// An upper bound on a packet's overhead, in bytes.
    const MAX_PACKET_OVERHEAD_BYTES: usize = 16;
    let max_packet_bytes: u64 = sqlx::query_scalar("SELECT @@max_allowed_packet")
        .fetch_one(session)
        .await
        .map_err(convert_error)?;
    Ok(max_packet_bytes as usize - MAX_PACKET_OVERHEAD_BYTES)
}

pub(super) fn format_length_error(subject: &str, sql: &str) -> String {
    format!("{subject} takes {} bytes as SQL; raise the server's max_allowed_packet", sql.len())
}

/// Splits `rows` into batches of at most `max_bytes`, including commas. A longer row forms its own batch.
pub(super) fn split_batches(
    mut rows: &[String],
    max_bytes: usize,
) -> impl Iterator<Item = &[String]> {
    std::iter::from_fn(move || {
        let mut total_bytes = 0;
        let batch_rows = rows.iter().take_while(|row| {
            total_bytes += row.len() + 1;
            total_bytes <= max_bytes
        });
        rows.split_off(..batch_rows.count().max(1))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arguments;

    #[test]
    fn placeholders_in_arguments_and_in_quotes_are_not_replaced() {
        let sql = bind_arguments(
            "INSERT INTO `$1` VALUES ($2, $1, '$1') ON DUPLICATE KEY UPDATE b = VALUES(b), c = $3",
            &arguments!["it's $2 {now}", "\\'", None::<i64>],
        );
        assert_eq!(
            sql,
            "INSERT INTO `$1` VALUES (_utf8mb4 x'5c27', 'it''s $2 {now}', '$1') \
             ON DUPLICATE KEY UPDATE b = VALUES(b), c = null"
        );
    }
}
