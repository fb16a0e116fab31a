//! Resolves the `table` or `query` setting of a source or an export to a relation.

use chunkline_core::error::Result;
use chunkline_core::params::Params;
use chunkline_database::{Access, Database, Relation, Table, TableName};
use chunkline_job::{ConfigTable, Spanned};
use itertools::Itertools;

pub struct TableOrQuery {
    pub relation: Relation,
    pub table: Option<Table>,
    /// The table or query as written in the job file. It is part of the source's stored identity.
    pub description: String,
}

impl TableOrQuery {
    pub async fn find(
        table: Option<&Spanned<TableName>>,
        query: Option<&Spanned<String>>,
        settings: &ConfigTable,
        params: &Params,
        database: &Database,
    ) -> Result<Self> {
        let mut connection = database.acquire_connection(Access::Read).await?;
        match (table, query) {
            (Some(name), None) => {
                let build_missing_table_error = || {
                    settings.error(name, format!("there is no table `{name}` in {database}; create it, or correct the name or the database URL"))
                };
                let table = connection
                    .describe_table(name.get_ref())
                    .await?
                    .ok_or_else(build_missing_table_error)?;
                Ok(Self {
                    relation: Relation::from_table(&table),
                    table: Some(table),
                    description: format!("the table {name}"),
                })
            }
            (None, Some(query)) => {
                let relation =
                    Relation::from_query(&mut connection, settings.validate_sql(query)?, params)
                        .await;
                let relation = relation
                    .map_err(|error| settings.attach_span_unless_transient(query, error))?;
                if let Some(name) = relation.columns.names().duplicates().next() {
                    let message = format!("two columns are called `{name}`; rename one with AS");
                    return Err(settings.error(query, message));
                }
                let query = query.get_ref().split_whitespace().join(" ");
                Ok(Self { relation, table: None, description: format!("the query `{query}`") })
            }
            _ => Err(settings
                .table_error("give either `table` or `query`")
                .with_code("table_or_query_required")),
        }
    }
}
