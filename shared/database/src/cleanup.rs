//! Deleting or marking rows by key.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Key, Value};
use itertools::Itertools;

use crate::{Access, Connection, Database, Table, Transaction};

pub struct Cleanup {
    pub(crate) table: Table,
    /// The indexes of the key columns in `table.columns`.
    pub(crate) key: Vec<usize>,
    /// How rows are marked, or `None` if they are deleted.
    mark: Option<Mark>,
}

/// Marks a row by changing the column at `column_index` from `from` to `to`. Both values have that column's type.
pub struct Mark {
    pub column_index: usize,
    pub from: Value,
    pub to: Value,
}

/// The operation on the rows that have one of the given keys and are pending, that is, not yet deleted or marked.
#[derive(Clone, Copy)]
pub(crate) enum CleanupStatement {
    Modify,
    Select,
    /// Locks the rows until the transaction ends. A SQLite transaction already holds the only write lock.
    Lock,
}

impl Cleanup {
    /// Validates the mark and the privileges without writing anything.
    pub async fn new(
        database: &Database,
        table: Table,
        key: Vec<usize>,
        mark: Option<Mark>,
    ) -> Result<Self> {
        let cleanup = Self { table, key, mark };
        let mut connection = database.acquire_connection(Access::Read).await?;
        cleanup.check_mark(&mut connection).await?;

        let validation_result =
            database.url().writer()?.validate_cleanup(&mut connection, &cleanup).await;
        validation_result.map_err(|error| cleanup.add_context(error))?;
        Ok(cleanup)
    }

    async fn check_mark(&self, connection: &mut Connection) -> Result<()> {
        let Some(Mark { column_index, from, to }) = &self.mark else { return Ok(()) };
        let (dialect, target) = (self.table.dialect, &self.table.columns[*column_index]);
        let context = format!("column `{}`", target.column.name);
        for value in [from, to].into_iter().filter(|value| !value.is_null()) {
            let can_store =
                connection.get_url().writer()?.can_store(connection, target, value).await;
            if !can_store.map_err(|error| error.at(&context))? {
                return Err(Error::fatal(format!(
                    "{} does not fit the {context}",
                    value.excerpt()
                )));
            }
        }
        // A UNION uses the type and collation of its first SELECT, so `from` and `to` are compared like values of the
        // column.
        let distinct_values_sql = format!(
            "SELECT 1 FROM (SELECT {} FROM {} WHERE false UNION SELECT {} UNION SELECT {}) AS marks",
            self.quote_column(*column_index),
            self.table.sql,
            dialect.format_literal(from),
            dialect.format_literal(to),
        );
        if connection.count_rows(&distinct_values_sql).await? < 2 {
            return Err(Error::fatal(
                "`from` and `to` are equal, so a marked row would be read again",
            )
            .with_code("mark_values_equal"));
        }
        Ok(())
    }

    /// The condition that a row is still to be deleted or marked.
    pub fn format_pending_condition(&self) -> String {
        let Some(Mark { column_index, from, .. }) = &self.mark else {
            return "true".to_owned();
        };
        match (self.quote_column(*column_index), from) {
            (column, Value::Null) => format!("{column} IS NULL"),
            (_, from) => self.table.format_equality(*column_index, from),
        }
    }

    pub(crate) fn format_key_columns(&self) -> String {
        self.key.iter().map(|column_index| self.quote_column(*column_index)).join(", ")
    }

    pub(crate) fn quote_column(&self, column_index: usize) -> String {
        self.table.dialect.quote(&self.table.columns[column_index].column.name)
    }

    /// Returns `statement` for the pending rows that meet `condition`. `update_command` is the dialect's keyword for
    /// marking rows, such as `UPDATE`.
    pub(crate) fn build_sql(
        &self,
        statement: CleanupStatement,
        update_command: &str,
        condition: &str,
    ) -> String {
        let table = &self.table.sql;
        let statement_prefix = match (statement, &self.mark) {
            (CleanupStatement::Select | CleanupStatement::Lock, _) => {
                format!("SELECT {} FROM {table}", self.format_key_columns())
            }
            (CleanupStatement::Modify, None) => format!("DELETE FROM {table}"),
            (CleanupStatement::Modify, Some(Mark { column_index, to, .. })) => {
                let value = self.table.format_literal(*column_index, to);
                format!(
                    "{update_command} {table} SET {} = {value}",
                    self.quote_column(*column_index)
                )
            }
        };
        format!("{statement_prefix} {}", self.build_where_clause(condition))
    }

    /// Returns the WHERE clause for the pending rows that meet `condition`.
    pub(crate) fn build_where_clause(&self, condition: &str) -> String {
        // `coalesce` forces a lookup by key, because the planner's estimate of pending rows is usually wrong.
        format!("WHERE ({condition}) AND coalesce({}, false)", self.format_pending_condition())
    }

    /// The condition that a row's key is among those of a query or a list.
    pub(crate) fn format_key_membership(&self, keys: &str) -> String {
        format!("({}) IN ({keys})", self.format_key_columns())
    }

    /// Adds the table's name to `error`. An item error becomes fatal, because the items are already written.
    pub(crate) fn add_context(&self, error: Error) -> Error {
        let verb = if self.mark.is_some() { "mark" } else { "delete" };
        error.escalate_to_fatal().at(format!("cannot {verb} rows of `{}`", self.table.name))
    }
}

impl Transaction {
    /// Deletes or marks the pending rows that have one of `keys`, and returns their count. Call [`Self::lock_and_read`]
    /// first.
    pub async fn clean_up(&mut self, cleanup: &Cleanup, keys: &[&Key]) -> Result<u64> {
        let changed_count = self.run_cleanup(cleanup, CleanupStatement::Modify, keys).await?;
        let message = match changed_count.cmp(&(keys.len() as u64)) {
            std::cmp::Ordering::Greater => {
                "a key occurs more than once, so a row that was not read would be lost"
            }
            std::cmp::Ordering::Less
                if self.run_cleanup(cleanup, CleanupStatement::Select, keys).await? > 0 =>
            {
                "some rows are unchanged; look for a trigger or a row security policy that keeps them"
            }
            _ => return Ok(changed_count),
        };
        Err(cleanup.add_context(Error::fatal(message)))
    }

    /// Returns how many rows were changed or found.
    pub(crate) async fn run_cleanup(
        &mut self,
        cleanup: &Cleanup,
        statement: CleanupStatement,
        keys: &[&Key],
    ) -> Result<u64> {
        let row_count = self.get_url().writer()?.run_cleanup(self, cleanup, statement, keys).await;
        row_count.map_err(|error| cleanup.add_context(error))
    }
}
