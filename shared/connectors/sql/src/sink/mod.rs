//! The `sql` sink: the validation and creation of its table, and its writes.

mod bisect;
mod claims;
mod coerce;
mod constraints;
mod delete_missing;
pub mod group;
mod ignore;
mod key_set;
mod loss;
mod merge;
mod order;
mod parents;
mod publish;
mod replace;
mod scope_check;
mod settings;
mod source_key;
mod staged_parts;
mod table;
mod write_set;
mod writer;

use std::sync::OnceLock;

use async_trait::async_trait;
use chunkline_connector::processor::FieldOrigin;
use chunkline_connector::sink::{
    Commit, ItemOutcome, OpenContext, PositionScheme, Publisher, Setup, Sink, SinkBatch, SinkChunk,
    SourceKind, TableSink, UnwrittenItems,
};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Columns, Merge, Row, Type};
use chunkline_database::{
    Access, ConflictPolicy, Connection, Constraints, Database, Lock, Relation, TableName, WriteMode,
};
use chunkline_job::{ConfigTable, SkipLimit, Spanned, Template};
use itertools::Itertools;

use loss::SinkLossDetector;
use order::WriteOrder;
use publish::PublishSettings;
use settings::{FieldNames, SinkSettings, find_policy_error};
use table::SinkTable;
use write_set::WriteSet;
use writer::TableWriter;

pub struct SqlSink {
    /// The index among the step's sinks.
    index: usize,
    /// The generated primary key that the table gets if it is created.
    generated_key: Option<String>,
    settings: ConfigTable,
    table_name: Spanned<TableName>,
    url: Option<Template>,
    /// The fields of the input rows.
    fields: Columns,
    /// `fields`, with the column types to use if the table is created.
    columns: Columns,
    policy: ConflictPolicy,
    /// The origin of each field. The index in `FieldOrigin::Input` refers to a field of the source.
    origins: Vec<FieldOrigin>,
    source_kind: SourceKind,
    job_name: String,
    skip_limit: SkipLimit,
    publish_settings: Option<PublishSettings>,
    /// Set by `open` or `load_table`.
    table: OnceLock<SinkTable>,
    /// Set by `open`.
    writer: OnceLock<TableWriter>,
}

pub async fn build_sink(options: SinkSettings, setup: &Setup<'_>) -> Result<SqlSink> {
    SqlSink::new(options, setup)
}

impl SqlSink {
    fn new(options: SinkSettings, setup: &Setup<'_>) -> Result<Self> {
        let Setup { job, step, settings, input: fields, origins, .. } = *setup;
        let mode = options.get_write_mode(settings)?;
        let publish_settings = PublishSettings::new(&options, setup)?;
        let SinkSettings {
            table,
            url,
            key,
            newer,
            keep_existing,
            add,
            min,
            max,
            columns: types,
            ..
        } = options;
        let find_field_index = |name: &str, span| {
            fields
                .position(name)
                .map_err(|error| settings.error(&toml::Spanned::new(span, ()), error))
        };
        let find_field_indexes = |names: &FieldNames| -> Result<Vec<usize>> {
            names.get_ref().0.iter().map(|name| find_field_index(name, names.span())).collect()
        };
        if fields.is_empty() {
            return Err(settings.table_error("the items have no fields left to write"));
        }

        let key = key.as_ref().map(find_field_indexes).transpose()?.unwrap_or_default();
        let newer = newer.map(|name| find_field_index(name.get_ref(), name.span())).transpose()?;
        let keep_existing =
            keep_existing.as_ref().map(find_field_indexes).transpose()?.unwrap_or_default();
        let mut policy =
            ConflictPolicy { mode, key, newer, merges: vec![None; fields.len()], keep_existing };
        let mut columns = fields.clone();
        for (merge, names) in [(Merge::Add, add), (Merge::Min, min), (Merge::Max, max)] {
            let Some(names) = names else { continue };
            for field in find_field_indexes(&names)? {
                let Column { name, kind, .. } = &fields[field];
                if policy.merges[field].replace(merge).is_some() || policy.key.contains(&field) {
                    let message =
                        format!("name `{name}` in only one of `key`, `add`, `min` and `max`");
                    return Err(settings
                        .error(&names, message)
                        .with_code("sink_field_role_conflict"));
                }
                // A sum can exceed the declared precision of its terms.
                if merge == Merge::Add {
                    let kind = if *kind == Type::Bool { Type::Integer } else { *kind };
                    columns.0[field] = Column::new(name, kind);
                }
            }
        }
        if let Some((code, message)) = find_policy_error(&policy) {
            return Err(settings.table_error(message).with_code(code));
        }

        for (name, kind) in &types.0 {
            let column = &mut columns.0[find_field_index(name.get_ref(), name.span())?];
            *column = Column::new(&column.name, *kind);
        }
        Ok(Self {
            index: 0,
            generated_key: None,
            settings: settings.clone(),
            table_name: table,
            url,
            fields: fields.clone(),
            columns,
            policy,
            origins: origins.to_vec(),
            source_kind: SourceKind::from_settings(&step.source),
            job_name: job.name.clone(),
            skip_limit: step.skip_limit.clone(),
            publish_settings,
            table: OnceLock::new(),
            writer: OnceLock::new(),
        })
    }

    /// Describes the settings that must not change once a run has started to write. Ledgers store this text, so it must
    /// not be reworded.
    fn format_identity(&self) -> String {
        let operation = match self.policy.mode {
            _ if self.is_replace() => {
                return format!("the table {}, replacing its rows", self.table_name);
            }
            WriteMode::Insert if self.policy.ignores_conflicts() => "ignoring conflicts",
            WriteMode::Insert => return format!("the table {}", self.table_name),
            WriteMode::Update => "updating",
            WriteMode::Upsert => "upserting",
            WriteMode::Accumulate => "accumulating",
        };
        let key =
            self.policy.key.iter().map(|field_index| &self.fields[*field_index].name).join(", ");
        let merge_descriptions =
            self.fields.names().zip(&self.policy.merges).filter_map(|(name, merge)| {
                Some(format!(", {} {name}", coerce::get_setting_name(*merge.as_ref()?)))
            });
        format!(
            "the table {}, {operation} by {key}{}",
            self.table_name,
            merge_descriptions.sorted().format("")
        )
    }

    async fn open_table(&self, database: &Database) -> Result<SinkTable> {
        let table = self.find_table(&mut database.acquire_connection(Access::Read).await?).await?;
        table.ok_or_else(|| {
            self.table_error(format!(
                "the table `{}` no longer exists in {database}",
                self.table_name
            ))
            .with_code("sink_table_missing")
        })
    }

    async fn find_table(&self, connection: &mut Connection) -> Result<Option<SinkTable>> {
        let Some(table) = connection.describe_table(self.table_name()).await? else {
            return Ok(None);
        };
        SinkTable::new(self, table, connection).await.map(Some)
    }

    /// Returns whether the table exists. Fails if it cannot be written, or published by the producer.
    async fn check_table(&self, connection: &mut Connection) -> Result<bool> {
        let Some(table) = self.find_table(connection).await? else { return Ok(false) };
        if self.publish_settings.is_some() {
            self.validate_publication(connection, &table).await?;
        } else if self.policy.ignores_conflicts()
            && let Some(update_plan) = merge::plan_update(&table.write_plan)
        {
            let result = connection.validate_write(&update_plan).await;
            result.map_err(|error| {
                self.settings.attach_span_unless_transient(&self.table_name, error)
            })?;
        }
        Ok(true)
    }

    fn is_replace(&self) -> bool {
        self.publish_settings.as_ref().is_some_and(|settings| settings.is_replace)
    }

    fn get_writer(&self) -> Result<(&TableWriter, &SinkTable)> {
        self.writer
            .get()
            .zip(self.table.get())
            .ok_or_else(|| Error::fatal("`Sink::open` was not called before a write"))
    }

    fn table_error(&self, message: impl std::fmt::Display) -> Error {
        self.settings.error(&self.table_name, message)
    }
}

#[async_trait]
impl Sink for SqlSink {
    async fn write(
        &self,
        batch: &SinkBatch<'_>,
        commit: &mut Commit<'_>,
    ) -> Result<UnwrittenItems> {
        if self.publish_settings.is_some() {
            return self.write_and_stage(batch, commit).await;
        }
        let (writer, table) = self.get_writer()?;
        writer.write_items(table, commit, &mut WriteSet::new(&batch.chunks, &self.skip_limit)).await
    }

    fn identity(&self) -> Option<String> {
        let url_suffix = self.url.as_ref().map_or_default(|url| format!(", at {url}"));
        Some(self.format_identity() + &url_suffix)
    }

    async fn open(&self, context: &OpenContext<'_>) -> Result<()> {
        let table = self.open_table(context.database).await?;
        let order = self.plan_order(context, &table.write_plan).await?;
        let loss_detector =
            SinkLossDetector::new(context.definition, self.index, self.format_identity());
        _ = self.writer.set(TableWriter::new(&self.job_name, context, order, loss_detector));
        _ = self.table.set(table);
        Ok(())
    }

    fn coerce_row(&self, row: &mut Row) -> Result<()> {
        self.table.get().map_or(Ok(()), |table| table.coerce_row(row))
    }

    fn as_table(&self) -> Option<&dyn TableSink> {
        Some(self)
    }

    fn as_publisher(&self) -> Option<&dyn Publisher> {
        self.publish_settings.as_ref().map(|_| self as &dyn Publisher)
    }

    fn database_url(&self) -> Option<&Template> {
        self.url.as_ref()
    }
}

#[async_trait]
impl TableSink for SqlSink {
    fn table_name(&self) -> &TableName {
        self.table_name.get_ref()
    }

    fn input_columns(&self) -> &Columns {
        &self.columns
    }

    fn policy(&self) -> &ConflictPolicy {
        &self.policy
    }

    async fn validate_table(&self, database: &Database) -> Result<bool> {
        if self.check_table(&mut database.acquire_connection(Access::Read).await?).await? {
            return Ok(true);
        }
        if self.policy.mode == WriteMode::Update {
            return Err(self
                .table_error(format!("there is no table `{}` to update", self.table_name))
                .with_code("sink_update_table_missing"));
        }
        if let Some(Column { name, .. }) =
            self.columns.iter().find(|column| column.kind == Type::Any)
        {
            return Err(self.table_error(format!(
                "there is no table `{}`, and the type of `{name}` is not known; create the table, \
                 or add columns = {{ {name} = \"TYPE\" }} to the sink",
                self.table_name
            )).with_code("sink_column_type_unknown"));
        }
        coerce::check_merges(self.columns.iter(), &self.policy)
            .map_err(|error| self.table_error(error))?;
        Ok(false)
    }

    async fn reject_insert_into_source(
        &self,
        database: &Database,
        source: (&Database, &Relation),
    ) -> Result<()> {
        if self.policy.mode != WriteMode::Insert || !database.url().is_same_database(source.0.url())
        {
            return Ok(());
        }
        let table = database
            .acquire_connection(Access::Read)
            .await?
            .describe_table(self.table_name())
            .await?;
        let Some(table) = table else { return Ok(()) };
        if !source
            .0
            .acquire_connection(Access::Read)
            .await?
            .reads_from_table(source.1, &table)
            .await?
        {
            return Ok(());
        }
        Err(self
            .table_error(
                "the step inserts into the table that it reads, so it might never end; \
                 write to another table, use mode = \"update\", or INSERT … SELECT in an `sql` step",
            )
            .with_code("sink_is_source"))
    }

    async fn create_if_missing(&self, database: &Database, source: &Constraints) -> Result<()> {
        let mut transaction = database.begin(Lock::Exclusive("create a table")).await?;
        if transaction.describe_table(self.table_name()).await?.is_none() {
            let constraints = self.build_constraints(source);
            let create_result =
                transaction.create_table(self.table_name(), &self.columns, &constraints).await;
            create_result.map_err(|error| {
                self.settings.attach_span_unless_transient(
                    &self.table_name,
                    error.at("cannot create the table"),
                )
            })?;
            if let Err(validation_error) = self.check_table(&mut transaction).await {
                return transaction
                    .undo_creation(self.table_name())
                    .await
                    .and(Err(validation_error));
            }
        }
        transaction.commit().await
    }

    async fn load_table(&self, database: &Database) -> Result<()> {
        _ = self.table.set(self.open_table(database).await?);
        Ok(())
    }

    async fn store_source_positions(
        &self,
        commit: &mut Commit<'_>,
        items: &SinkChunk<'_>,
    ) -> Result<()> {
        let Some(order) = &self.get_writer()?.0.order else { return Ok(()) };
        order.store_source_positions(commit, items).await
    }

    async fn record_sample(&self, commit: &mut Commit<'_>, chunks: &[(i64, &[Row])]) -> Result<()> {
        if self.is_replace() {
            return Ok(());
        }
        let (writer, table) = self.get_writer()?;
        writer.loss_detector.record_samples(commit, &table.write_plan, chunks).await
    }
}
