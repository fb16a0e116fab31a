//! Table lineage: the tables that supply the rows of a query or a view.

use chunkline_core::error::Result;
use sqlparser::ast::{
    JoinOperator, ObjectName, Query, SetExpr, SetOperator, Statement, TableFactor, TableWithJoins,
};
use sqlparser::parser::Parser;

use crate::{Connection, Dialect, Relation, Table, TableName};

impl Table {
    /// Returns the table's canonical SQL name, independent of how the job file wrote it.
    pub fn get_sql_name(&self) -> &str {
        &self.sql
    }
}

impl Connection {
    /// Whether a row that is added to `table` may be a new row of `relation`. A table that only filters the rows or
    /// adds columns to them, as in NOT EXISTS or a LEFT JOIN, does not count. Function bodies are not analyzed.
    pub async fn reads_from_table(&mut self, relation: &Relation, table: &Table) -> Result<bool> {
        Ok(self
            .list_lineage(relation)
            .await?
            .iter()
            .any(|source_table| source_table.is_same_table(table)))
    }

    /// Returns every table and view that `relation` reads rows from, directly or through views.
    pub async fn list_lineage(&mut self, relation: &Relation) -> Result<Vec<Table>> {
        let dialect = self.dialect();
        let mut pending =
            find_source_tables(&format!("SELECT * FROM {} AS source", relation.sql), dialect);
        let mut tables: Vec<Table> = Vec::new();
        while let Some(name) = pending.pop() {
            let source_table = self.describe_table(&name).await?;
            let Some(source_table) = source_table.filter(|source_table| {
                !tables.iter().any(|visited_table| visited_table.is_same_table(source_table))
            }) else {
                continue;
            };
            if let Some(definition) = self.get_view_definition(&source_table).await? {
                pending.extend(find_source_tables(&definition, dialect));
            }
            tables.push(source_table);
        }
        Ok(tables)
    }

    /// Returns whether `table` is a view.
    pub async fn is_view(&mut self, table: &Table) -> Result<bool> {
        Ok(table.primary_key.is_empty() && self.get_view_definition(table).await?.is_some())
    }

    /// Returns whether `table` is an ordinary table: not a view, not part of partitioning or inheritance, and with no
    /// triggers, rules or row security. MySQL shows triggers only to an account with the TRIGGER privilege.
    pub async fn is_plain_table(&mut self, table: &Table) -> Result<bool> {
        self.get_url().backend().is_plain_table(self, table).await
    }

    async fn get_view_definition(&mut self, table: &Table) -> Result<Option<String>> {
        self.get_url().backend().get_view_definition(self, table).await
    }
}

/// Returns the tables that supply the rows of `sql`, or an empty list if the parser does not support it.
fn find_source_tables(sql: &str, dialect: &dyn Dialect) -> Vec<TableName> {
    match Parser::parse_sql(dialect.grammar(), sql).as_deref() {
        Ok([Statement::Query(query)]) => list_query_tables(query),
        Ok([Statement::CreateView(view)]) => list_query_tables(&view.query),
        _ => Vec::new(),
    }
}

fn list_query_tables(query: &Query) -> Vec<TableName> {
    let mut names = list_body_tables(&query.body);
    for cte in query.with.iter().flat_map(|with| with.cte_tables.iter().rev()) {
        let (alias, previous_count) = (&cte.alias.name.value, names.len());
        names.retain(|table| table.schema.is_some() || !table.name.eq_ignore_ascii_case(alias));
        if names.len() < previous_count {
            names.extend(list_query_tables(&cte.query));
        }
    }
    names
}

fn list_body_tables(body: &SetExpr) -> Vec<TableName> {
    match body {
        SetExpr::Select(select) => select.from.iter().flat_map(list_joined_tables).collect(),
        SetExpr::Query(query) => list_query_tables(query),
        SetExpr::SetOperation { left, op: SetOperator::Union, right, .. } => {
            [list_body_tables(left), list_body_tables(right)].concat()
        }
        SetExpr::SetOperation { left, .. } => list_body_tables(left),
        _ => Vec::new(),
    }
}

fn list_joined_tables(from: &TableWithJoins) -> Vec<TableName> {
    let row_supplying_joins = from.joins.iter().filter(|join| {
        !matches!(join.join_operator, JoinOperator::Left(_) | JoinOperator::LeftOuter(_))
    });
    let list_factor_tables = |factor: &TableFactor| match factor {
        TableFactor::Table { name, .. } => Vec::from_iter(to_table_name(name)),
        TableFactor::Derived { subquery, .. } => list_query_tables(subquery),
        TableFactor::NestedJoin { table_with_joins, .. } => list_joined_tables(table_with_joins),
        _ => Vec::new(),
    };
    row_supplying_joins
        .map(|join| &join.relation)
        .chain([&from.relation])
        .flat_map(list_factor_tables)
        .collect()
}

fn to_table_name(name: &ObjectName) -> Option<TableName> {
    let mut parts = name.0.iter().rev().filter_map(|part| Some(part.as_ident()?.value.clone()));
    Some(TableName { name: parts.next()?, schema: parts.next() })
}
