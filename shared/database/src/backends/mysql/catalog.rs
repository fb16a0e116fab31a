//! Describing MySQL's tables and queries.

use std::collections::BTreeSet;

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Type};
use itertools::Itertools;
use sqlx::mysql::{MySqlColumn, MySqlTypeInfo};
use sqlx::{
    AssertSqlSafe, Column as _, Executor, MySql, MySqlConnection, SqlSafeStr, Statement, TypeInfo,
};

use super::dialect::Mysql;
use super::error::convert_error;
use super::schema::create_engine_error;
use super::types;
use super::written_tables::check_trigger_engines;
use crate::query::Query;
use crate::{
    Connection, Relation, Table, TableColumn, TableName, WriteMode, WritePlan, arguments, record,
};

/// Filters `information_schema` by a table's schema and name.
const TABLE_CONDITION: &str = "table_schema = coalesce($1, database()) AND table_name = $2";

pub async fn describe_table(
    connection: &mut Connection,
    name: &TableName,
) -> Result<Option<Table>> {
    let sql = format!(
        "SELECT CAST(column_name AS CHAR) AS name, CAST(column_type AS CHAR) AS storage, CAST(column_comment AS CHAR) AS comment,
                is_nullable = 'NO' AND column_default IS NULL AND extra NOT LIKE '%auto_increment%' AND NOT EXISTS (
                    SELECT 1 FROM information_schema.triggers
                    WHERE event_object_schema = coalesce($1, database()) AND event_object_table = $2
                      AND event_manipulation = 'INSERT' AND action_timing = 'BEFORE') AS is_required,
                coalesce(generation_expression, '') <> '' AS is_generated, is_nullable = 'YES' AS nullable,
                CAST(table_schema AS CHAR) AS own_schema, CAST(table_name AS CHAR) AS own_name
         FROM information_schema.columns WHERE {TABLE_CONDITION} ORDER BY ordinal_position"
    );
    record! {
        struct ColumnRow {
            name: String,
            storage: String,
            comment: String,
            is_required: bool,
            is_generated: bool,
            nullable: bool,
            own_schema: String,
            own_name: String,
        }
    }
    let records: Vec<ColumnRow> =
        connection.fetch(&sql, &arguments![name.schema.as_ref(), &name.name]).await?;
    let Some(first) = records.first() else { return Ok(None) };
    let name = TableName { schema: Some(first.own_schema.clone()), name: first.own_name.clone() };
    let columns = records.into_iter().map(|record| TableColumn {
        column: types::build_column(record.name, &record.storage, &record.comment),
        required: record.is_required && !record.is_generated,
        nullable: record.nullable,
        scale: types::parse_precision_and_scale(&record.storage).map(|(_, scale)| scale),
        generated: record.is_generated,
        is_single_precision: types::get_base_type(&record.storage) == "float",
        is_array: false,
        storage: record.storage,
    });
    let mut table = create_keyless_table(name, columns.collect());
    let indexes = list_unique_indexes(connection, &table).await?;
    if let Some(primary) = indexes.into_iter().find(|index| index.name == "PRIMARY") {
        table.key_is_enforced = primary.has_whole_columns;
        table.primary_key = primary.columns;
    }
    Ok(Some(table))
}

fn create_keyless_table(name: TableName, columns: Vec<TableColumn>) -> Table {
    Table {
        dialect: &Mysql,
        sql: name.quoted(&Mysql),
        name,
        columns,
        primary_key: Vec::new(),
        key_is_enforced: false,
        needs_insert: true,
    }
}

struct UniqueIndex {
    name: String,
    /// Indexes among the table's columns.
    columns: Vec<usize>,
    /// Whether the index covers only whole columns, with no prefix or expression.
    has_whole_columns: bool,
}

async fn list_unique_indexes(
    connection: &mut Connection,
    table: &Table,
) -> Result<Vec<UniqueIndex>> {
    let sql = format!(
        "SELECT CAST(index_name AS CHAR), CAST(column_name AS CHAR), sub_part IS NULL
         FROM information_schema.statistics WHERE {TABLE_CONDITION} AND non_unique = 0
         ORDER BY index_name, seq_in_index"
    );
    let TableName { schema, name } = &table.name;
    let parts: Vec<(String, Option<String>, bool)> =
        connection.fetch(&sql, &arguments![schema.as_ref(), name]).await?;
    let find_column =
        |name: &str| table.columns.iter().position(|table_column| table_column.column.name == name);
    let indexes = parts.chunk_by(|a, b| a.0 == b.0).map(|parts| {
        let columns = parts.iter().filter_map(|part| find_column(part.1.as_ref()?)).collect_vec();
        let is_whole = columns.len() == parts.len() && parts.iter().all(|part| part.2);
        UniqueIndex { name: parts[0].0.clone(), columns, has_whole_columns: is_whole }
    });
    Ok(indexes.collect())
}

/// Rejects a table whose changes could not be rolled back.
pub async fn check_engine(connection: &mut Connection, table: &Table) -> Result<()> {
    let arguments = arguments![table.name.schema.as_ref(), &table.name.name];
    let sql = format!(
        "SELECT CAST(engine AS CHAR), engine IN (SELECT engine FROM information_schema.engines WHERE transactions = 'YES')
         FROM information_schema.tables WHERE {TABLE_CONDITION}"
    );
    match connection.fetch::<(Option<String>, Option<bool>)>(&sql, &arguments).await?.pop() {
        Some((_, Some(true))) => check_trigger_engines(connection, &table.name).await,
        Some((Some(engine), _)) => Err(create_engine_error(&format!("its engine, {engine},"))),
        _ => Err(Error::fatal("it is a view; name its base table")),
    }
}

/// Rejects a sink table that the server would accept but write incorrectly.
pub async fn check_sink(connection: &mut Connection, write: &WritePlan) -> Result<()> {
    let arguments = arguments![write.table.name.schema.as_ref(), &write.table.name.name];
    check_engine(connection, &write.table).await?;
    if matches!(write.policy.mode, WriteMode::Insert | WriteMode::Update) {
        return Ok(());
    }
    let key: BTreeSet<usize> =
        write.policy.key.iter().map(|position| write.targets[*position]).collect();
    let indexes = list_unique_indexes(connection, &write.table).await?;
    let covers_key = |index: &UniqueIndex| {
        index.has_whole_columns && key.iter().all(|column| index.columns.contains(column))
    };
    if !indexes.iter().any(|index| covers_key(index) && index.columns.len() == key.len()) {
        return Err(Error::fatal("it needs a primary key or unique index on exactly the `key`"));
    }

    // A unique index on an AUTO_INCREMENT column that is not written is allowed: a generated id never conflicts.
    let sql = format!(
        "SELECT CAST(column_name AS CHAR) FROM information_schema.columns WHERE {TABLE_CONDITION} AND extra LIKE '%auto_increment%'"
    );
    let auto_increment_column =
        connection.fetch::<(String,)>(&sql, &arguments).await?.pop().map(|(name,)| name);
    let is_generated = |column: &usize| {
        !write.targets.contains(column)
            && Some(&write.table.columns[*column].column.name) == auto_increment_column.as_ref()
    };
    match indexes.iter().find(|index| !covers_key(index) && !index.columns.iter().any(is_generated))
    {
        None => Ok(()),
        Some(UniqueIndex { name, .. }) => Err(Error::fatal(format!(
            "MySQL matches rows by any unique index, so `{name}` could have it change a row with \
             another `key`; drop that index, or write to a table without it"
        ))),
    }
}

/// The character set and collation of a column that holds text.
pub(super) async fn get_collation(
    connection: &mut Connection,
    table: &Table,
    column: &str,
) -> Result<Option<(String, String)>> {
    let sql = format!(
        "SELECT CAST(character_set_name AS CHAR), CAST(collation_name AS CHAR) FROM information_schema.columns
         WHERE {TABLE_CONDITION} AND column_name = $3 AND collation_name IS NOT NULL"
    );
    let TableName { schema, name } = &table.name;
    Ok(connection.fetch(&sql, &arguments![schema.as_ref(), name, column]).await?.pop())
}

/// Prepares `query` to get its column metadata.
pub async fn describe_query(connection: &mut Connection, query: &Query) -> Result<Relation> {
    let sql = query.format_subquery(|_| "?".to_owned());
    // The parentheses are removed: as a subquery, the query would not report the source tables of its columns.
    let unwrapped_sql = AssertSqlSafe(&sql[1..sql.len() - 1]).into_sql_str();
    let statement = connection
        .run_watched(async |session: &mut MySqlConnection| {
            session.prepare(unwrapped_sql).await.map_err(convert_error)
        })
        .await?;
    let mut columns = Vec::new();
    for result_column in statement.columns() {
        columns.push(describe_column(connection, result_column).await?);
    }
    if columns.is_empty() {
        return Err(Error::fatal("the query has no columns"));
    }
    let result_table =
        create_keyless_table(TableName { schema: None, name: String::new() }, columns);
    Ok(Relation {
        sql,
        arguments: query.values.iter().map(|value| value.as_str().into()).collect(),
        constraints: crate::Constraints::default(),
        ..Relation::from_table(&result_table)
    })
}

/// A query's column metadata is approximate, so it is refined from the column's source table.
async fn describe_column(
    connection: &mut Connection,
    result_column: &MySqlColumn,
) -> Result<TableColumn> {
    let storage = get_storage_type(result_column.type_info());
    let column = types::build_column(result_column.name().to_owned(), &storage, "");
    let approximate_column = TableColumn {
        column,
        required: false,
        nullable: true,
        scale: None,
        generated: false,
        is_single_precision: types::get_base_type(&storage) == "float",
        is_array: false,
        storage,
    };
    let origin = result_column.origin();
    let Some(origin) = origin.table_column() else { return Ok(approximate_column) };
    let Ok(name) = TableName::try_from(origin.table.to_string()) else {
        return Ok(approximate_column);
    };
    let columns = describe_table(connection, &name).await?.map_or_default(|table| table.columns);
    // A subquery's alias may equal the name of an unrelated table.
    let source_column = columns.into_iter().find(|source_column| {
        let kinds = (types::parse_type(&source_column.storage), approximate_column.column.kind);
        source_column.column.name == *origin.name
            && (kinds.0 == kinds.1 || kinds == (Type::Uuid, Type::Text))
    });
    Ok(match source_column {
        Some(source_column) => TableColumn {
            column: Column { name: approximate_column.column.name, ..source_column.column },
            ..source_column
        },
        None => approximate_column,
    })
}

/// sqlx reports text with a binary collation as BINARY, and exposes a BIT's width only in its debug format.
fn get_storage_type(kind: &MySqlTypeInfo) -> String {
    match kind.name() {
        "ENUM" => "enum".to_owned(),
        "BIT" => {
            let description = format!("{kind:?}");
            let width =
                (1..64).find(|width| description.contains(&format!("max_size: Some({width})")));
            format!("bit({})", width.unwrap_or(64))
        }
        _ if <str as sqlx::Type<MySql>>::compatible(kind) => "text".to_owned(),
        name => name.to_lowercase(),
    }
}
