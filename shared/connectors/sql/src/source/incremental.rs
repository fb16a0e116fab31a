//! Incremental reads: excluding the rows that earlier runs have read, and deleting or marking the rows of this run.

use chunkline_connector::source::{Incremental, Setup};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Value};
use chunkline_database::{Cleanup, Database, Mark};
use tokio::sync::OnceCell;

use super::SqlSource;

pub struct IncrementalState {
    pub setting: Incremental,
    strategy: IncrementalStrategy,
}

enum IncrementalStrategy {
    Window,
    Consume {
        cleanup: Box<Cleanup>,
        /// Opened lazily, because opening a SQLite file for writing modifies it.
        writable: OnceCell<Database>,
    },
}

impl SqlSource {
    pub(super) async fn configure_incremental_reads(
        &mut self,
        setting: &Incremental,
        setup: &Setup<'_>,
    ) -> Result<()> {
        let strategy = match setting {
            Incremental::Delete { .. } => self.build_consume_strategy(None).await?,
            Incremental::Mark { field, from, to, .. } => {
                self.build_consume_strategy(Some(self.build_mark(field, from.as_ref(), to)?))
                    .await?
            }
            Incremental::Time { field, .. } | Incremental::Version { field, .. } => {
                self.apply_window(field, setting, setup)?;
                IncrementalStrategy::Window
            }
        };
        self.incremental_state = Some(IncrementalState { setting: setting.clone(), strategy });
        Ok(())
    }

    async fn build_consume_strategy(&mut self, mark: Option<Mark>) -> Result<IncrementalStrategy> {
        let Some(table) = self.table.clone() else {
            return Err(Error::fatal(
                "rows can be deleted or marked in a `table`, not in a `query`",
            )
            .with_code("cleanup_requires_table"));
        };
        let cleanup =
            Cleanup::new(&self.database, table, self.key_column_indexes.clone(), mark).await?;
        self.relation.add_filter(&cleanup.format_pending_condition());
        Ok(IncrementalStrategy::Consume { cleanup: cleanup.into(), writable: OnceCell::new() })
    }

    fn build_mark(
        &self,
        field: &str,
        from: Option<&toml::Value>,
        to: &toml::Value,
    ) -> Result<Mark> {
        let column_index = self.relation.columns.position(field)?;
        if self.key_column_indexes.contains(&column_index) {
            return Err(Error::fatal(format!("`{field}` is part of the key; mark another column"))
                .with_code("mark_field_in_key"));
        }
        let column = &self.relation.columns[column_index];
        let from =
            from.map(|from| convert_mark_value(from, column)).transpose()?.unwrap_or_default();
        Ok(Mark { column_index, from, to: convert_mark_value(to, column)? })
    }

    pub(super) fn get_cleanup(&self) -> Result<(&Cleanup, &OnceCell<Database>)> {
        match &self.incremental_state {
            Some(IncrementalState {
                strategy: IncrementalStrategy::Consume { cleanup, writable },
                ..
            }) => Ok((cleanup, writable)),
            _ => Err(Error::fatal("the source neither deletes nor marks its items")),
        }
    }

    pub(super) fn consumes_items(&self) -> bool {
        matches!(
            self.incremental_state,
            Some(IncrementalState { strategy: IncrementalStrategy::Consume { .. }, .. })
        )
    }
}

fn convert_mark_value(literal: &toml::Value, column: &Column) -> Result<Value> {
    let value = match literal {
        toml::Value::String(text) if !text.contains('\0') => Value::from(text.as_str()),
        toml::Value::Integer(number) => Value::from(*number),
        toml::Value::Float(number) if number.is_finite() => Value::from(*number),
        toml::Value::Boolean(boolean) => Value::from(*boolean),
        toml::Value::Datetime(time) => Value::from(time.to_string()),
        _ => {
            return Err(
                Error::fatal(format!("{literal} cannot be a mark")).with_code("mark_value_invalid")
            );
        }
    };
    value
        .convert_exactly(column.kind)
        .map_err(|error| error.at(format!("column `{}`", column.name)))
}
