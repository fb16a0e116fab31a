//! The statements that replace or delete the rows of a user's table, and the temporary tables that they join.

use chunkline_core::error::{Class, Error, Result};
use chunkline_core::params::Params;
use itertools::Itertools;

use crate::query::Query;
use crate::select::parse_count;
use crate::write_catalog::WriteCatalog;
use crate::{
    AssignedFields, ConflictPolicy, Connection, Relation, Table, Transaction, WriteMode, WritePlan,
};

/// The index on all columns of a temporary table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TemporaryIndex {
    None,
    NonUnique,
    Unique,
}

/// The foreign keys that reference a table.
pub struct IncomingReferences {
    /// The referenced columns of each foreign key.
    pub keys: Vec<Vec<String>>,
    /// Whether the catalog may hide other foreign keys from the account.
    pub may_be_incomplete: bool,
}

/// The rows of a table that meet a condition.
#[derive(Clone)]
pub struct RowScope {
    table: Table,
    /// SQL in parentheses, with literals for its parameters.
    condition: String,
}

impl RowScope {
    /// `condition` is the user's SQL, with `:name` parameters. With `None`, the scope is the whole table.
    pub fn new(
        connection: &Connection,
        table: &Table,
        condition: Option<&str>,
        params: &Params,
    ) -> Result<Self> {
        if condition.is_some() {
            connection.check_time_zone()?;
        }
        let (query, url) = (
            Query::parse(condition.unwrap_or("true"), params, table.dialect)?,
            connection.get_url(),
        );
        let writer = url.writer()?;
        let condition =
            query.format_subquery(|number| writer.format_parameter(&query.values[number - 1]));
        Ok(Self { table: table.clone(), condition })
    }

    /// Returns the table's canonical name and the condition, with its whitespace normalized.
    pub fn get_identity(&self) -> [String; 2] {
        [self.table.sql.clone(), self.condition.split_whitespace().join(" ")]
    }

    /// Returns the fields of `write` whose column names occur in the condition.
    pub fn list_mentioned_fields(&self, write: &WritePlan) -> Vec<usize> {
        let condition = self.condition.to_lowercase();
        let names = write.columns().map(|target| target.column.name.to_lowercase());
        names.positions(|name| condition.contains(&name)).collect()
    }

    /// Returns the rows of this scope whose key is not in the temporary table `kept_keys`, or is in `removed_keys`.
    pub fn select_missing(&self, kept_keys: &WritePlan, removed_keys: Option<&WritePlan>) -> Self {
        let format_exists = |keys: &WritePlan| {
            let fields = 0..keys.targets.len();
            let equalities = fields.map(|field| {
                let stored_column = keys.qualify_column(&self.table.sql, field);
                format!("{} = {stored_column}", keys.qualify_column("chunkline_key", field))
            });
            format!(
                "EXISTS (SELECT 1 FROM {} AS chunkline_key WHERE {})",
                keys.table.sql,
                equalities.format(" AND ")
            )
        };
        let removed_condition =
            removed_keys.map_or_default(|keys| format!(" OR {}", format_exists(keys)));
        let condition = format!(
            "({} AND (NOT {}{removed_condition}))",
            self.condition,
            format_exists(kept_keys)
        );
        Self { table: self.table.clone(), condition }
    }

    fn format_from(&self) -> String {
        format!("FROM {} WHERE {}", self.table.sql, self.condition)
    }

    /// Returns a query for the rows of `relation` that do not meet the condition. `relation` is aliased to the table's
    /// name.
    fn format_outside_query(&self, relation: &str) -> String {
        let alias = self.table.dialect.quote(&self.table.name.name);
        format!("SELECT 1 FROM {relation} AS {alias} WHERE {} IS NOT TRUE", self.condition)
    }
}

impl WritePlan {
    /// Returns this plan in `mode`, for a transaction that also uses temporary tables.
    pub fn with_mode(&self, mode: WriteMode) -> Self {
        let mut write = self.clone();
        (write.policy.mode, write.catalog.has_temporary_table) = (mode, true);
        write
    }
}

impl Connection {
    pub async fn list_incoming_references(&mut self, table: &Table) -> Result<IncomingReferences> {
        self.get_url().writer()?.list_incoming_references(self, table).await
    }

    /// Fails if the account may not delete the rows of `scope`, or its condition reads a column that `write` does not
    /// write. Modifies no rows.
    pub async fn validate_scope(&mut self, scope: &RowScope, write: &WritePlan) -> Result<()> {
        self.execute_script(&format!("EXPLAIN DELETE {}", scope.format_from())).await?;
        let written_columns =
            format!("(SELECT {} FROM {})", write.format_all_columns(), write.table.sql);
        let query = format!("{} LIMIT 0", scope.format_outside_query(&written_columns));
        self.execute_script(&query).await.map_err(|error| match error.class() {
            Class::Transient => error,
            _ => error.at("`where` may read only the columns that the step writes"),
        })
    }
}

impl Transaction {
    /// Creates or recreates the temporary table `name`, with the columns of the `fields` of `write`. Returns the plan
    /// that inserts rows of those fields into it.
    pub async fn create_temporary_table(
        &mut self,
        name: &str,
        write: &WritePlan,
        fields: &[usize],
        index: TemporaryIndex,
    ) -> Result<WritePlan> {
        let url = self.get_url();
        let policy = ConflictPolicy {
            mode: WriteMode::Insert,
            key: Vec::new(),
            newer: None,
            merges: vec![None; fields.len()],
            keep_existing: Vec::new(),
        };
        let mut plan = WritePlan {
            table: write.table.clone(),
            targets: fields.iter().map(|field| write.targets[*field]).collect(),
            policy,
            assigned: AssignedFields::All,
            catalog: WriteCatalog { has_temporary_table: true, ..WriteCatalog::default() },
        };
        plan.table.sql = url.writer()?.create_temporary_table(self, name, &plan, index).await?;
        Ok(plan)
    }

    pub async fn clear_temporary_table(&mut self, plan: &WritePlan) -> Result<()> {
        let statement = self.get_url().writer()?.format_clear_temporary(&plan.table.sql);
        self.execute_script(&statement).await?;
        self.truncate_staging_table(plan).await
    }

    pub async fn drop_temporary_table(&mut self, plan: &WritePlan) -> Result<()> {
        let statement = self.get_url().writer()?.format_drop_temporary(&plan.table.sql);
        self.execute_script(&statement).await
    }

    pub async fn has_rows_in(&mut self, scope: &RowScope) -> Result<bool> {
        Ok(self.count_rows(&format!("SELECT 1 {} LIMIT 1", scope.format_from())).await? > 0)
    }

    /// Whether a row of the temporary table `rows` does not meet the condition of `scope`.
    pub async fn has_rows_outside(&mut self, scope: &RowScope, rows: &WritePlan) -> Result<bool> {
        let query = format!("{} LIMIT 1", scope.format_outside_query(&rows.table.sql));
        Ok(self.count_rows(&query).await? > 0)
    }

    /// Whether a row of the temporary table `rows` matches a stored row outside `scope` on the key columns of `write`.
    pub async fn has_keys_outside(
        &mut self,
        scope: &RowScope,
        write: &WritePlan,
        rows: &WritePlan,
    ) -> Result<bool> {
        let key = write.format_key_columns();
        let query = format!(
            "{} AND ({key}) IN (SELECT {key} FROM {}) LIMIT 1",
            scope.format_outside_query(&scope.table.sql),
            rows.table.sql
        );
        Ok(self.count_rows(&query).await? > 0)
    }

    /// Deletes the rows of `scope`, from a table that no foreign key is known to reference.
    pub async fn delete_unreferenced_rows(&mut self, scope: &RowScope) -> Result<()> {
        let script = self.get_url().writer()?.format_unreferenced_delete(&scope.format_from());
        self.execute_script(&script).await?;
        if self.has_rows_in(scope).await? {
            return Err(Error::fatal(format!(
                "`{}` still has old rows after their deletion; a trigger or rule kept them, or another session inserted them",
                scope.table.name
            )).with_code("sink_delete_failed"));
        }
        Ok(())
    }

    /// Deletes the rows of `scope` from the table of `write`, and returns their number.
    pub async fn delete_rows(&mut self, scope: &RowScope, write: &WritePlan) -> Result<u64> {
        let sql = format!("(SELECT 1 AS one {})", scope.format_from());
        let relation = Relation { sql, ..Relation::from_table(&scope.table) };
        let row_count = parse_count(&self.fetch_rows(&relation.select_count()).await?)?;
        if row_count == 0 {
            return Ok(0);
        }
        let delete = format!("DELETE {}", scope.format_from());
        let child_fields = write.get_self_references().iter().flat_map(|key| &key.child_fields);
        let assignments = child_fields
            .filter(|field| write.table.columns[write.targets[**field]].nullable)
            .map(|field| format!("{} = NULL", write.format_columns([*field])))
            .unique()
            .join(", ");
        self.execute_script("SAVEPOINT undeleted").await?;
        match self.execute_script(&delete).await {
            // A foreign key that is checked row by row rejects a parent that is deleted before its child.
            Err(error) if error.class() == Class::Item && !assignments.is_empty() => {
                let RowScope { table, condition } = scope;
                let update = format!("UPDATE {} SET {assignments} WHERE {condition}", table.sql);
                self.execute_script(&format!("ROLLBACK TO undeleted; {update}; {delete}")).await?;
            }
            result => result?,
        }
        Ok(row_count)
    }
}

/// Groups `records`, each a constraint's name and a referenced column, sorted by constraint.
pub(crate) fn group_referenced_columns(records: &[(String, String)]) -> Vec<Vec<String>> {
    let constraints = records.chunk_by(|first, second| first.0 == second.0);
    constraints.map(|parts| parts.iter().map(|(_, column)| column.clone()).collect()).collect()
}
