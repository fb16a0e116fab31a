//! The `sql` source: a table or a query, paged by key.

mod capabilities;
mod consume;
mod incremental;
mod keyless;
mod marker;
mod origin;
mod paging;
mod window;

use async_trait::async_trait;
use chunkline_connector::source::{
    AggregatePushdown, Consumable, Incremental, Partition, Partitioned, Setup, Source, Windowed,
};
use chunkline_core::bounds::{Bounds, ModuloPartition};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Item, Key, Row, Type, Value};
use chunkline_database::{Access, Database, DatabaseUrl, Relation, Select, Table, TableName};
use chunkline_job::{ConfigTable, OneOrMany, Spanned, Template};
use chunkline_ledger::source_marker::{MarkerVerifier, SourceMarker};
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::mpsc;

pub use origin::TableOrQuery;

use incremental::IncrementalState;
use keyless::KeylessSource;

/// The rows of a table or a query.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SqlSettings {
    /// A table or view: `name` or `schema.name`. Give this or `query`.
    table: Option<Spanned<TableName>>,
    /// One SELECT, with `:name` parameters.
    query: Option<Spanned<String>>,
    /// A SQL condition on the rows of `table`, with `:name` parameters.
    #[serde(rename = "where")]
    condition: Option<Spanned<String>>,
    /// The column or columns that uniquely identify a row. The default is the primary key. A table with none is read
    /// whole.
    key: Option<Spanned<OneOrMany<String>>>,
    /// Another database than the ledger's. A password comes from `${secrets.NAME}`.
    url: Option<Spanned<Template>>,
    /// Send only bounds, and have each consumer read its own items.
    partition: Option<Spanned<Partition>>,
    /// How later runs leave out what this one has read.
    incremental: Option<Spanned<Incremental>>,
}

struct SqlSource {
    settings: ConfigTable,
    database: Database,
    is_in_ledger_database: bool,
    table: Option<Table>,
    /// The rows that are left to read: those that meet `where`, are not marked, and are in the window.
    relation: Relation,
    /// The rows that meet `where`.
    filtered_relation: Relation,
    /// All the rows of the table or query.
    unfiltered_relation: Relation,
    /// The indexes of the key columns in `relation`.
    key_column_indexes: Vec<usize>,
    /// Describes the table or query and its URL as written in the job file. It is part of the stored identity.
    origin: String,
    partition: Option<Partition>,
    incremental_state: Option<IncrementalState>,
    cursor_column: Option<window::CursorColumn>,
    verifier: MarkerVerifier,
    samplers: Vec<marker::Sampler>,
}

pub(super) async fn open_source(setup: &Setup<'_>) -> Result<Box<dyn Source>> {
    let Setup { job, settings, .. } = setup;
    let SqlSettings { table, query, condition, key, url, partition, incremental } =
        settings.parse()?;
    let database = match &url {
        Some(url) => connect_database(url.get_ref(), setup)
            .await
            .map_err(|error| settings.attach_span_unless_transient(url, error))?,
        None => setup.database.clone(),
    };
    let database = database.with_time_zone(job.time_zone);

    let TableOrQuery { relation: unfiltered, table, description: mut origin } =
        TableOrQuery::find(table.as_ref(), query.as_ref(), settings, &job.params, &database)
            .await?;
    let relation = match (&condition, &table) {
        (None, _) => unfiltered.clone(),
        (Some(condition), None) => {
            return Err(settings
                .error(condition, "`where` needs a `table`; put the condition in the `query`")
                .with_code("where_requires_table"));
        }
        (Some(condition), Some(table)) => {
            let sql = settings.validate_sql(condition)?;
            origin += &format!(" where `{}`", sql.split_whitespace().join(" "));
            let mut connection = database.acquire_connection(Access::Read).await?;
            let filtered = Relation::filter_table(&mut connection, table, sql, &job.params).await;
            filtered.map_err(|error| settings.attach_span_unless_transient(condition, error))?
        }
    };
    if let Some(url) = &url {
        origin += &format!(" at {}", url.get_ref());
    }

    let key = match &key {
        None => table.as_ref().map_or_default(|table| table.primary_key.clone()),
        Some(names) => {
            let column_indexes =
                names.get_ref().0.iter().map(|name| relation.columns.position(name));
            column_indexes.collect::<Result<_>>().map_err(|error| settings.error(names, error))?
        }
    };
    if key.is_empty() {
        if table.is_some() && partition.is_none() && incremental.is_none() {
            return Ok(Box::new(KeylessSource { database, relation, origin }));
        }
        return Err(settings.table_error(
            "there is no primary key, which a `query`, `partition` and `incremental` need; name unique columns in `key`",
        ).with_code("source_key_missing"));
    }
    if let Some(partition) = &partition
        && matches!(partition.get_ref(), Partition::Modulo(_))
        && !matches!(key[..], [key_column] if relation.columns[key_column].kind == Type::Integer)
    {
        let message = "`modulo` needs a key that is one integer; use partition = \"range\"";
        return Err(settings.error(partition, message));
    }

    // An explicit `url` counts as the ledger's database only for a SQLite file. On a server, the URL may name a
    // different role from the one that runs the commit.
    let is_in_ledger_database = url.is_none()
        || (database.url().is_file() && database.url().is_same_database(setup.database.url()));
    let mut source = SqlSource {
        settings: settings.clone(),
        database,
        is_in_ledger_database,
        table,
        filtered_relation: relation.clone(),
        relation,
        unfiltered_relation: unfiltered,
        key_column_indexes: key,
        origin,
        partition: partition.map(Spanned::into_inner),
        incremental_state: None,
        cursor_column: None,
        verifier: MarkerVerifier::default(),
        samplers: Vec::new(),
    };
    if let Some(incremental) = &incremental {
        let result = source.configure_incremental_reads(incremental.get_ref(), setup).await;
        result.map_err(|error| settings.attach_span_unless_transient(incremental, error))?;
    }
    source.samplers = source.create_samplers(url.is_some()).await?;
    Ok(Box::new(source))
}

#[inline]
fn extract_key(row: &Row, key: &[usize]) -> Key {
    Key(key.iter().map(|index| row[*index].clone()).collect())
}

async fn connect_database(url: &Template, setup: &Setup<'_>) -> Result<Database> {
    let url: DatabaseUrl = url.render_url(setup.secrets)?.parse()?;
    let url = url.map_path(|path| setup.job.file.resolve(path));
    Database::connect(&url, Access::Read).await
}

#[async_trait]
impl Source for SqlSource {
    fn columns(&self) -> &Columns {
        &self.relation.columns
    }

    fn identity(&self) -> String {
        let incremental_suffix = self.incremental().map(|incremental| format!(", {incremental}"));
        format!("{}, by {}{}", self.origin, self.key_name(), incremental_suffix.unwrap_or_default())
    }

    fn key_name(&self) -> String {
        self.key_column_indexes
            .iter()
            .map(|column_index| &self.columns()[*column_index].name)
            .join(", ")
    }

    fn relation(&self) -> Option<(&Database, &Relation)> {
        Some((&self.database, &self.relation))
    }

    fn incremental(&self) -> Option<&Incremental> {
        self.incremental_state.as_ref().map(|state| &state.setting)
    }

    fn as_partitioned(&self) -> Option<&dyn Partitioned> {
        Some(self)
    }

    fn as_pushdown(&self) -> Option<&dyn AggregatePushdown> {
        Some(self)
    }

    fn as_consumable(&self) -> Option<&dyn Consumable> {
        Some(self)
    }

    fn as_windowed(&self) -> Option<&dyn Windowed> {
        Some(self)
    }

    async fn check(&self) -> Result<()> {
        let attach_span = |error| self.settings.attach_table_span(error);
        self.validate_cursor_times().await.map_err(attach_span)?;
        self.check_key().await.map_err(attach_span)
    }

    async fn create_marker(&self) -> Result<Option<SourceMarker>> {
        self.verifier.create_marker(&self.samplers).await
    }

    async fn verify_marker(&self, marker: &SourceMarker) -> Result<()> {
        self.verifier.verify_marker(&self.samplers, marker).await
    }

    async fn count(&self) -> Result<u64> {
        self.database.count_rows(&self.relation).await
    }

    async fn read(&self, bounds: &Bounds, sender: mpsc::Sender<Vec<Item>>) -> Result<()> {
        let result = match bounds {
            Bounds::Range { after, through, residue: modulo_partition } => {
                self.read_range(after.clone(), through.as_ref(), *modulo_partition, &sender).await
            }
            Bounds::Keys(keys) => self.read_keys(keys, &sender).await,
        };
        result.map_err(|error| error.at(format!("cannot read {}", self.origin)))
    }
}

impl SqlSource {
    /// Fails unless the key is sortable, unique and not null. A range boundary cannot fall between duplicate keys, and
    /// no range matches a null key.
    async fn check_key(&self) -> Result<()> {
        if let Some(column_index) =
            self.key_column_indexes.iter().find(|key| self.relation.unordered_columns.contains(key))
        {
            return Err(Error::fatal(format!(
                "the database does not sort `{}` as it compares it, so paging by it would miss rows; \
                 name other columns in `key`, or CAST it to CHAR or DECIMAL in a `query`",
                self.columns()[*column_index].name
            )).with_code("source_key_unordered"));
        }
        let enforced_key = &self.relation.enforced_key;
        if !enforced_key.is_empty()
            && enforced_key
                .iter()
                .all(|column_index| self.key_column_indexes.contains(column_index))
        {
            return Ok(());
        }
        if let Some(oversized_condition) =
            self.relation.format_oversized_key_condition(&self.key_column_indexes)
        {
            let mut select = self.relation.select(self.key_column_indexes.iter().copied());
            select.push_clause(&format!("WHERE {oversized_condition} LIMIT 1"));
            if self.fetch_first_row(&select).await?.is_some() {
                return Err(Error::fatal(format!(
                    "the key `{}` has values too long to sort by; name shorter columns in `key`",
                    self.key_name()
                ))
                .with_code("source_key_too_long_to_sort"));
            }
        }
        let mut select = self.relation.select(self.key_column_indexes.iter().copied());
        let null_condition = self
            .key_column_indexes
            .iter()
            .map(|column_index| format!("{} IS NULL", self.relation.column(*column_index)));
        let null_condition = null_condition.format(" OR ").to_string();
        select.push_clause(&format!(
            "GROUP BY {} HAVING count(*) > 1 OR {null_condition} LIMIT 1",
            self.format_key_columns()
        ));
        self.fetch_first_row(&select)
            .await?
            .map_or(Ok(()), |key| Err(self.build_invalid_key_error(&Key(key.into()))))
    }

    fn build_invalid_key_error(&self, key: &Key) -> Error {
        let description = if key.0.iter().any(Value::is_null) {
            "null".to_owned()
        } else {
            format!("{key} more than once")
        };
        Error::fatal(format!(
            "the key `{}` is {description}; name columns in `key` that are unique and never null",
            self.key_name()
        ))
    }

    async fn fetch_first_row(&self, select: &Select<'_>) -> Result<Option<Row>> {
        Ok(self.database.fetch_rows(select).await?.into_iter().next())
    }

    /// Appends a WHERE clause for the keys in (`after`, `through`] and in `modulo_partition`.
    fn push_range_condition(
        &self,
        select: &mut Select<'_>,
        after: Option<&Key>,
        through: Option<&Key>,
        modulo_partition: Option<ModuloPartition>,
    ) {
        select.push_clause("WHERE true");
        for (operator, bound) in [(">", after), ("<=", through)] {
            if let Some(bound) = bound {
                let condition = select.compare_key(&self.key_column_indexes, operator, bound);
                select.push_clause(&format!("AND {condition}"));
            }
        }
        if let Some(ModuloPartition { modulo, remainder }) = modulo_partition {
            // In SQL, `%` gives a negative remainder for a negative key.
            let negative_remainder = i64::from(remainder) - i64::from(modulo);
            select.push_clause(&format!(
                "AND {} % {modulo} IN ({remainder}, {negative_remainder})",
                self.format_key_columns()
            ));
        }
    }

    fn format_key_columns(&self) -> String {
        self.key_column_indexes
            .iter()
            .map(|column_index| self.relation.column(*column_index))
            .join(", ")
    }
}
