//! A sink's table, opened for writing.

use chunkline_connector::processor::FieldOrigin;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::item::{Row, Type, Value};
use chunkline_database::{Connection, Table, TableName, Transaction, WritePlan, WriteValidation};
use chunkline_expression::Zone;
use itertools::Itertools;

use super::coerce::{CoercionContext, coerce_row, match_columns, needs_zone};
use super::{SourceKind, SqlSink};

pub struct SinkTable {
    pub(super) name: TableName,
    pub(super) write_plan: WritePlan,
    coercion_context: CoercionContext,
}

impl SinkTable {
    pub(super) async fn new(
        sink: &SqlSink,
        table: Table,
        connection: &mut Connection,
    ) -> Result<Self> {
        let target_indexes = match_columns(&sink.fields, &table, &sink.policy)
            .map_err(|error| sink.table_error(error))?;
        let add_error_context = |error: Error| match error.class() {
            Class::Transient => error,
            _ => sink.table_error(format!("cannot write to the table: {error}")),
        };
        let write_plan = connection
            .plan_write(table, target_indexes, sink.policy.clone())
            .await
            .map_err(add_error_context)?;
        // `where` is checked in a temporary table.
        let write_plan = match sink.settings.has_key("where") {
            true => write_plan.with_mode(write_plan.policy.mode),
            false => write_plan,
        };
        if let WriteValidation::MissingUniqueIndex(error) =
            connection.validate_write(&write_plan).await.map_err(add_error_context)?
        {
            return Err(sink
                .table_error(format!(
                    "this mode needs a primary key or unique index on exactly its `key` ({error})"
                ))
                .with_code("sink_unique_index_missing"));
        }
        let is_copied =
            sink.origins.iter().map(|origin| *origin != FieldOrigin::Computed).collect();
        let zone = connection.get_named_time_zone().await?;
        if zone.is_none()
            && let Some((field, target)) = sink
                .fields
                .iter()
                .zip(write_plan.columns())
                .find(|(field, target)| needs_zone(field.kind, target.column.kind))
        {
            return Err(sink.table_error(format!(
                "the field `{}` is of type {} and its column of type {}, and the server's time zone has no known name; \
                 set the job's `time_zone`",
                field.name, field.kind, target.column.kind
            )).with_code("sink_time_zone_unknown"));
        }
        let coercion_context = CoercionContext {
            is_copied,
            is_untyped: sink.fields.iter().map(|field| field.kind == Type::Any).collect(),
            has_file_source: sink.source_kind == SourceKind::File,
            zone: zone.map_or(Zone::UTC, Zone),
        };
        Ok(Self { name: sink.table_name.get_ref().clone(), write_plan, coercion_context })
    }

    pub(super) fn with_plan(&self, write_plan: WritePlan) -> Self {
        Self {
            name: self.name.clone(),
            write_plan,
            coercion_context: self.coercion_context.clone(),
        }
    }

    /// Coerces each value of `row` to its column's type.
    pub fn coerce_row(&self, row: &mut Row) -> Result<()> {
        coerce_row(&self.write_plan, &self.coercion_context, row)
    }

    /// Formats the `values` of `fields` for a message.
    pub(super) fn describe_key<'a>(
        &self,
        fields: &[usize],
        values: impl Iterator<Item = &'a Value>,
    ) -> String {
        let describe_field = |(field, value): (&usize, &Value)| {
            format!("{} = {}", self.write_plan.column(*field).name, value.excerpt())
        };
        fields.iter().zip(values).map(describe_field).join(" and ")
    }

    /// Fails if a target column was altered. Binary COPY would silently reinterpret an integer's bytes as a float.
    pub(crate) async fn check_unaltered(&self, transaction: &mut Transaction) -> Result<()> {
        let current_columns =
            transaction.describe_table(&self.name).await?.map_or_default(|table| table.columns);
        match self.write_plan.columns().find(|target| {
            !current_columns.iter().any(|current_column| current_column.column == target.column)
        }) {
            None => Ok(()),
            Some(altered_column) => Err(Error::fatal(format!(
                "the column `{}` of `{}` was altered during the run; repeat the command to resume",
                altered_column.column.name, self.name
            ))
            .with_code("sink_column_altered")),
        }
    }
}
