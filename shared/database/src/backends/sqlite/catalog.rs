//! Describing SQLite's tables and declared types.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Type};
use itertools::Itertools;

use super::arguments::parse_parameter;
use super::dialect::Sqlite;
use crate::query::Query;
use crate::{Connection, Dialect, Relation, Table, TableColumn, TableName, arguments, record};

/// Returns the declared type for `kind`. A type name that contains `TEXT` has text affinity, so numeric text is not
/// converted to a float.
pub fn get_type_name(kind: Type) -> &'static str {
    match kind {
        Type::Bool => "BOOLEAN",
        Type::Integer => "INTEGER",
        Type::Float => "REAL",
        Type::Decimal => "DECIMAL TEXT",
        Type::Text | Type::Other => "TEXT",
        Type::Bytes => "BLOB",
        Type::Date => "DATE",
        Type::Time => "TIME",
        Type::Timestamp => "TIMESTAMP",
        Type::Instant => "TIMESTAMPTZ",
        Type::Uuid => "UUID TEXT",
        Type::Json => "JSON TEXT",
        Type::Any => "",
    }
}

/// Maps a `declared` type to a [`Type`]. As in SQLite's affinity rules, the first rule that matches a substring of
/// `declared` applies.
fn parse_type(declared: &str) -> Type {
    const TYPE_RULES: &[(&[&str], Type)] = &[
        (&["BOOL"], Type::Bool),
        (&["INTERVAL", "POINT"], Type::Any),
        (&["INT"], Type::Integer),
        (&["DECIMAL", "NUMERIC"], Type::Decimal),
        (&["UUID"], Type::Uuid),
        (&["JSON"], Type::Json),
        (&["CHAR", "CLOB", "TEXT"], Type::Text),
        (&["REAL", "FLOA", "DOUB"], Type::Float),
        (&["TIMESTAMPTZ", "WITH TIME ZONE"], Type::Instant),
        (&["TIMESTAMP", "DATETIME"], Type::Timestamp),
        (&["DATE"], Type::Date),
        (&["TIME"], Type::Time),
        (&["BLOB"], Type::Bytes),
    ];
    let matching_rule =
        TYPE_RULES.iter().find(|(words, _)| words.iter().any(|word| declared.contains(word)));
    matching_rule.map_or(Type::Any, |(_, kind)| *kind)
}

/// Whether a column of the type `declared` stores numeric text unchanged, instead of converting it to a number.
pub(super) fn keeps_text(declared: &str) -> bool {
    let words = ["CHAR", "CLOB", "TEXT", "BLOB"];
    declared.is_empty()
        || !declared.contains("INT") && words.iter().any(|word| declared.contains(word))
}

pub async fn describe_table(
    connection: &mut Connection,
    name: &TableName,
) -> Result<Option<Table>> {
    let schema = name.schema.as_deref().unwrap_or("main");
    record! {
        struct ColumnRow {
            name: String,
            storage: String,
            required: bool,
            key_ordinal: i64,
            hidden: i64,
            not_null: bool,
        }
    }
    let records: Vec<ColumnRow> = connection
        .fetch(
            "SELECT name, upper(type) AS storage, \"notnull\" AND dflt_value IS NULL AS required, pk AS key_ordinal,
                    hidden, \"notnull\" AS not_null
             FROM pragma_table_xinfo($1, $2) WHERE hidden <> 1",
            &arguments![&name.name, schema],
        )
        .await?;
    let key_order = records.iter().enumerate().filter(|(_, record)| record.key_ordinal > 0);
    let primary_key = key_order
        .sorted_by_key(|(_, record)| record.key_ordinal)
        .map(|(index, _)| index)
        .collect_vec();
    // A single INTEGER primary key is the rowid, which is generated automatically. Any other primary key may hold
    // nulls.
    let is_key_rowid =
        matches!(primary_key[..], [key_index] if records[key_index].storage == "INTEGER");
    let columns = records
        .into_iter()
        .map(|ColumnRow { name, storage, required, key_ordinal, hidden, not_null }| TableColumn {
            column: Column::new(name, parse_type(&storage)),
            required: required && hidden == 0 && !(is_key_rowid && key_ordinal > 0),
            nullable: !not_null,
            scale: None,
            is_single_precision: false,
            is_array: false,
            generated: hidden != 0,
            storage,
        })
        .collect_vec();
    let table = Table {
        dialect: &Sqlite,
        name: name.clone(),
        sql: [schema, &name.name].map(|part| Sqlite.quote(part)).join(".").to_ascii_lowercase(),
        columns,
        primary_key,
        key_is_enforced: is_key_rowid,
        needs_insert: true,
    };
    Ok((!table.columns.is_empty()).then_some(table))
}

/// Describes `query` through a temporary view, because only a view exposes the declared types of a query's columns.
pub async fn describe_query(connection: &mut Connection, query: &Query) -> Result<Relation> {
    let view = TableName { schema: Some("temp".to_owned()), name: "chunkline_query".to_owned() };
    let (name, select) = (view.quoted(&Sqlite), query.format_subquery(|_| "NULL".to_owned()));
    connection
        .execute_script(&format!(
            "DROP VIEW IF EXISTS {name}; CREATE VIEW {name} AS SELECT * FROM {select}"
        ))
        .await?;
    let view_table = describe_table(connection, &view)
        .await?
        .ok_or_else(|| Error::fatal("the query has no columns"))?;
    Ok(Relation {
        sql: query.format_subquery(|number| format!("${number}")),
        arguments: query.values.iter().map(|value| parse_parameter(value)).collect(),
        ..Relation::from_table(&view_table)
    })
}
