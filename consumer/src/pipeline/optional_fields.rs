//! Drops the optional fields for which a step's only sink has no column.

use std::collections::BTreeMap;

use async_trait::async_trait;
use chunkline_connector::processor::{Context, FieldOrigin, Outcome, Processor};
use chunkline_core::error::Result;
use chunkline_core::item::{Column, Columns, Row, Type};
use chunkline_database::{Access, Database, TableName};
use chunkline_job::ChunkStep;
use itertools::Itertools;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::ProcessorChain;

#[derive(Deserialize)]
struct SinkSettings {
    table: TableName,
    #[serde(default)]
    columns: BTreeMap<String, IgnoredAny>,
}

impl ProcessorChain {
    /// Returns the optional fields of `processor`, which follows this chain: its own, and those that it passes on.
    pub(super) fn trace_optional_fields(&self, processor: &dyn Processor) -> Vec<usize> {
        let is_passed_on = |(field, column): (usize, &Column)| {
            self.optional_fields.iter().any(|input| {
                self.columns[*input].name == column.name
                    && processor
                        .get_field_origin(field)
                        .is_none_or(|origin| origin == FieldOrigin::Input(*input))
            })
        };
        let passed_fields = processor.columns().iter().enumerate().positions(is_passed_on);
        passed_fields.chain(processor.list_optional_fields()).collect()
    }

    /// Appends a processor that drops each optional field that has no column in the sink's table. If the table does
    /// not exist, it drops the optional fields for which no column can be created.
    pub(super) async fn drop_unstored_fields(
        &mut self,
        step: &ChunkStep,
        database: &Database,
    ) -> Result<()> {
        let [sink] = &step.sinks[..] else { return Ok(()) };
        let is_plain_sink =
            sink.has_type("sql") && !sink.has_key("url") && !chunkline_sql::is_sink_group(step);
        if self.optional_fields.is_empty() || !is_plain_sink {
            return Ok(());
        }
        let SinkSettings { table, columns: declared_types } = sink.parse()?;
        let table = database.acquire_connection(Access::Read).await?.describe_table(&table).await?;
        let is_stored = |Column { name, kind, .. }: &Column| {
            let is_same_name = |other: &String| other.to_lowercase() == name.to_lowercase();
            match &table {
                Some(table) => table.columns.iter().any(|target| is_same_name(&target.column.name)),
                None => *kind != Type::Any || declared_types.keys().any(is_same_name),
            }
        };
        let field_indexes = (0..self.columns.len())
            .filter(|field| {
                !self.optional_fields.contains(field) || is_stored(&self.columns[*field])
            })
            .collect_vec();
        if field_indexes.len() < self.columns.len() {
            let columns = field_indexes.iter().map(|field| self.columns[*field].clone()).collect();
            self.push_processor(Box::new(FieldSelector { field_indexes, columns }));
        }
        Ok(())
    }
}

struct FieldSelector {
    field_indexes: Vec<usize>,
    columns: Columns,
}

#[async_trait]
impl Processor for FieldSelector {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn get_field_origin(&self, field: usize) -> Option<FieldOrigin> {
        Some(FieldOrigin::Input(self.field_indexes[field]))
    }

    async fn process(&self, rows: Vec<Row>, _: Context<'_>) -> Result<Vec<Outcome>> {
        let select_fields = |mut row: Row| {
            Outcome::Keep(
                self.field_indexes.iter().map(|field| std::mem::take(&mut row[*field])).collect(),
            )
        };
        Ok(rows.into_iter().map(select_fields).collect())
    }
}
