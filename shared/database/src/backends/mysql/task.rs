//! Executes the SQL statements of a task step, and checks that they are transactional.

use std::collections::HashSet;

use chunkline_core::error::Result;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};

use super::error::convert_error;
use super::rollback::check_rollback;
use crate::{Connection, Task};

/// Whether a statement with these words is guaranteed not to commit. DDL commits implicitly, and a procedure may
/// commit.
pub fn stays_in_transaction(words: &[&str]) -> bool {
    match words {
        ["INSERT" | "UPDATE" | "DELETE" | "REPLACE" | "SELECT" | "WITH" | "DO", ..]
        | ["SAVEPOINT" | "RELEASE" | "ROLLBACK", ..]
        | ["CREATE" | "DROP", "TEMPORARY", ..] => true,
        ["SET", variable, ..] => variable.starts_with('@') && !variable.starts_with("@@"),
        _ => false,
    }
}

/// The kind of temporary tables that a task has created. The server's warning of an incomplete rollback does not
/// distinguish them from permanent tables.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TemporaryTables {
    None,
    Transactional,
    AnyEngine,
}

impl TemporaryTables {
    /// Classifies the table, if any, that a statement with these `words` creates.
    fn from_words(words: &HashSet<String>) -> Self {
        if !words.contains("TEMPORARY") {
            Self::None
        } else if words.contains("LIKE") || words.contains("ENGINE") && !words.contains("INNODB") {
            Self::AnyEngine
        } else {
            Self::Transactional
        }
    }
}

pub async fn run_statement(connection: &mut Connection, task: &Task, index: usize) -> Result<u64> {
    let query = &task.0[index].query;
    let temporary_tables = task.0[..=index]
        .iter()
        .map(|statement| TemporaryTables::from_words(&statement.all_words))
        .fold(TemporaryTables::None, Ord::max);
    // `check_rollback` would overwrite the results of `ROW_COUNT()` and `FOUND_ROWS()`, so it is skipped if the next
    // statement reads them. The server's incomplete-rollback warning covers the whole transaction, so the check after
    // the next statement still detects a non-transactional write.
    let next_statement_reads_row_count = task.0.get(index + 1).is_some_and(|next| {
        ["ROW_COUNT", "FOUND_ROWS"].iter().any(|name| next.all_words.contains(*name))
    });
    let sql = AssertSqlSafe(query.substitute_parameters(|_| "?".to_owned()));
    let execute_statement = async |session: &mut MySqlConnection| {
        // Not every statement can be prepared.
        let outcome = if query.values.is_empty() {
            session.execute(sql).await
        } else {
            let bound_query = sqlx::query(sql).persistent(false);
            session
                .execute(
                    query
                        .values
                        .iter()
                        .fold(bound_query, |bound_query, value| bound_query.bind(value)),
                )
                .await
        };
        let outcome = outcome.map(|result| result.rows_affected()).map_err(convert_error);
        match temporary_tables {
            _ if next_statement_reads_row_count && outcome.is_ok() => outcome,
            TemporaryTables::None => check_rollback(session, outcome, false).await,
            TemporaryTables::Transactional => check_rollback(session, outcome, true).await,
            TemporaryTables::AnyEngine => outcome,
        }
    };
    connection.run_watched(execute_statement).await
}
