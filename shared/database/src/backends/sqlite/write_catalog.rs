//! Reading SQLite's catalog metadata for a write.

use chunkline_core::error::Result;

use super::catalog::keeps_text;
use super::dialect::Sqlite;
use crate::generated_keys::{GeneratedKey, KeyStrategy};
use crate::write_catalog::{Comparison, Normalization, WriteCatalog, find_self_references};
use crate::{Connection, Dialect, Table, TableColumn, WritePlan, arguments};

pub async fn read_write_catalog(
    connection: &mut Connection,
    write: &WritePlan,
) -> Result<WriteCatalog> {
    let name = &write.table.name;
    let schema = name.schema.as_deref().unwrap_or("main");
    // Only a view's trigger, or RAISE(IGNORE), can discard a row.
    let sql = format!(
        "SELECT type = 'view' FROM {}.sqlite_schema
         WHERE tbl_name = $1 COLLATE NOCASE AND (type = 'view' OR type = 'trigger' AND sql LIKE '%RAISE%IGNORE%')",
        Sqlite.quote(schema)
    );
    let objects: Vec<(bool,)> = connection.fetch(&sql, &arguments![&name.name]).await?;
    // `to` is null if the foreign key refers to the primary key without naming its columns.
    let sql = "SELECT CAST(id AS TEXT), \"from\",
                      coalesce(\"to\", (SELECT name FROM pragma_table_info($1, $2) WHERE pk = seq + 1), '')
               FROM pragma_foreign_key_list($1, $2) WHERE \"table\" = $1 COLLATE NOCASE ORDER BY id, seq";
    let records = connection.fetch(sql, &arguments![&name.name, schema]).await?;
    Ok(WriteCatalog {
        can_discard: !objects.is_empty(),
        is_view: objects.contains(&(true,)),
        self_references: find_self_references(write, &records, true),
        ..WriteCatalog::default()
    })
}

pub async fn get_comparison(
    connection: &mut Connection,
    table: &Table,
    target: &TableColumn,
) -> Result<Comparison> {
    // No pragma reports a column's collation, but a compound query takes it from its first SELECT.
    let format_equality_probe = |other: &str| {
        let column = Sqlite.quote(&target.column.name);
        format!(
            "(SELECT count(*) = 1 FROM (SELECT {column} FROM {} WHERE false UNION SELECT 'a' UNION SELECT '{other}'))",
            table.sql
        )
    };
    // A unique index may have a collation of its own.
    let format_index_probe = |collation: &str| {
        format!(
            "EXISTS (SELECT 1 FROM pragma_index_list($1, $2) AS list, pragma_index_xinfo(list.name, $2) AS part
                     WHERE list.\"unique\" AND part.key AND part.name = $3 AND upper(part.coll) = '{collation}')"
        )
    };
    let sql = format!(
        "SELECT {} OR {}, {} OR {}",
        format_equality_probe("A"),
        format_index_probe("NOCASE"),
        format_equality_probe("a "),
        format_index_probe("RTRIM")
    );
    let schema = table.name.schema.as_deref().unwrap_or("main");
    let arguments = arguments![&table.name.name, schema, &target.column.name];
    let normalization = match connection.fetch(&sql, &arguments).await?.pop() {
        Some((true, _)) => Normalization::AsciiLowercase,
        Some((_, true)) => Normalization::TrimTrailingSpaces,
        _ if keeps_text(&target.storage) => Normalization::Identity,
        _ => Normalization::Numeric,
    };
    Ok(Comparison { normalization, ..Comparison::default() })
}

pub async fn find_generated_key(
    connection: &mut Connection,
    write: &WritePlan,
) -> Result<Option<GeneratedKey>> {
    // A discarded row leaves `last_insert_rowid()` unchanged.
    if write.catalog.can_discard {
        return Ok(None);
    }
    // A primary key is the rowid if and only if it has no separate index.
    let sql = "SELECT name FROM pragma_table_info($1, $2)
               WHERE pk = 1 AND NOT EXISTS (SELECT 1 FROM pragma_index_list($1, $2) WHERE origin = 'pk')";
    let name = &write.table.name;
    let arguments = arguments![&name.name, name.schema.as_deref().unwrap_or("main")];
    let record = connection.fetch(sql, &arguments).await?.pop();
    let strategy = KeyStrategy::Counter {
        reset_statement: None,
        last_key_query: "SELECT last_insert_rowid()",
    };
    Ok(record.and_then(|(name,): (String,)| GeneratedKey::for_column(write, &name, strategy)))
}
