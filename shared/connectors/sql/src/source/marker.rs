//! The relations that a source marker samples: the source's table or query, and the base tables of a query or a view.

use async_trait::async_trait;
use chunkline_core::error::{Class, Result};
use chunkline_core::item::{ItemVersion, Key, compute_digest};
use chunkline_database::{Access, Database, Instance, InstanceMatch, Relation, Select, Table};
use chunkline_ledger::source_marker::{Sampled, Side, SourceIds};
use itertools::Itertools;

use super::SqlSource;
use super::consume::compute_version;

pub(super) struct Sampler {
    name: String,
    origin: String,
    database: Database,
    relation: Relation,
    key: Vec<usize>,
    /// `table`, if it is a base table whose rows the step does not delete or mark. Otherwise `None`.
    unconsumed_table: Option<Table>,
    /// The table or view, or `None` if the relation is a query.
    table: Option<Table>,
    /// Whether the source has its own `url`, which may resolve to different databases for a consumer and the producer.
    has_url: bool,
    consumes_items: bool,
}

impl SqlSource {
    pub(super) async fn create_samplers(&self, has_url: bool) -> Result<Vec<Sampler>> {
        let mut connection = self.database.acquire_connection(Access::Read).await?;
        let consumes_items = self.consumes_items();
        let is_base_table = match &self.table {
            Some(table) => !connection.is_view(table).await?,
            None => false,
        };
        let base_tables = match is_base_table || consumes_items {
            true => Vec::new(),
            false => connection.list_lineage(&self.unfiltered_relation).await?,
        };
        drop(connection);

        let mut samplers = vec![Sampler {
            name: String::new(),
            origin: self.origin.clone(),
            database: self.database.clone(),
            relation: self.unfiltered_relation.clone(),
            key: self.key_column_indexes.clone(),
            unconsumed_table: self.table.clone().filter(|_| is_base_table && !consumes_items),
            table: self.table.clone(),
            has_url,
            consumes_items,
        }];
        for table in base_tables.into_iter().filter(|table| !table.primary_key.is_empty()) {
            let sampler = Sampler {
                name: table.get_sql_name().to_owned(),
                origin: format!("the table {}", table.get_sql_name()),
                database: self.database.clone(),
                relation: Relation::from_table(&table),
                key: table.primary_key.clone(),
                unconsumed_table: Some(table.clone()),
                table: Some(table),
                has_url: false,
                consumes_items,
            };
            match sampler.sample_items(1).await {
                Ok(_) => samplers.push(sampler),
                Err(error) if error.class() == Class::Transient => return Err(error),
                // The account may have privileges only on a view, or on some of the columns.
                Err(_) => {}
            }
        }
        Ok(samplers)
    }
}

impl Sampler {
    fn select_rows(&self) -> Select<'_> {
        self.relation.select(0..self.relation.columns.len())
    }

    async fn fetch_versions(&self, select: &Select<'_>) -> Result<Vec<ItemVersion>> {
        let rows = self.database.fetch_rows(select).await;
        let rows = rows.map_err(|error| error.at(format!("cannot read {}", self.origin)))?;
        Ok(rows.iter().map(|row| compute_version(row, &self.key)).collect())
    }
}

#[async_trait]
impl Sampled for Sampler {
    fn get_name(&self) -> &str {
        &self.name
    }

    fn get_origin(&self) -> &str {
        &self.origin
    }

    fn retains_items(&self) -> bool {
        self.unconsumed_table.is_some()
    }

    async fn get_instance(&self) -> Result<Option<Instance>> {
        if !self.has_url {
            return Ok(None);
        }
        self.database.get_instance(self.table.as_ref()).await.map(Some)
    }

    async fn match_instance(&self, recorded_instance: &Instance) -> Result<InstanceMatch> {
        Ok(match self.database.match_instance(self.table.as_ref(), recorded_instance).await? {
            // `SameCluster` requires the sampled rows to confirm the match, but this step deletes or marks them.
            InstanceMatch::SameCluster if self.consumes_items => InstanceMatch::Same,
            instance_match => instance_match,
        })
    }

    async fn get_ids(&self) -> Result<SourceIds> {
        let storage = match &self.unconsumed_table {
            Some(table) => self.database.get_storage_id(table).await?,
            None => None,
        };
        let columns = self.relation.columns.iter();
        let schema = columns.map(|column| format!("{} {}", column.name, column.kind)).join(",");
        Ok(SourceIds { storage, schema: compute_digest(schema.as_bytes()) })
    }

    async fn sample_items(&self, count: usize) -> Result<Vec<ItemVersion>> {
        let iter_key_columns = || self.key.iter().map(|index| self.relation.column(*index));
        let mut select = self.select_rows();
        select.push_clause(&format!(
            "WHERE {} IS NOT NULL ORDER BY {} DESC LIMIT {count}",
            iter_key_columns().join(" IS NOT NULL AND "),
            iter_key_columns().join(" DESC, ")
        ));
        self.fetch_versions(&select).await
    }

    async fn find_versions(&self, keys: &[Key]) -> Result<Vec<ItemVersion>> {
        let mut select = self.select_rows();
        let condition = select.match_keys(&self.key, keys);
        select.push_clause(&format!("WHERE {condition}"));
        self.fetch_versions(&select).await
    }

    async fn has_items(&self, side: Side, key: &Key) -> Result<bool> {
        let operator = match side {
            Side::Below => "<",
            Side::Above => ">",
        };
        let mut select = self.select_rows();
        let condition = select.compare_key(&self.key, operator, key);
        select.push_clause(&format!("WHERE {condition} LIMIT 1"));
        Ok(!self.fetch_versions(&select).await?.is_empty())
    }
}
