//! Reading the catalog metadata for a write. In MySQL, a trigger cannot discard a row.

use chunkline_core::error::Result;

use super::catalog::get_collation;
use super::lookup::get_conversion;
use super::types::get_base_type;
use crate::generated_keys::{GeneratedKey, KeyStrategy};
use crate::write_catalog::{Comparison, Normalization, WriteCatalog, find_self_references};
use crate::{Connection, Table, TableColumn, WritePlan, arguments};

pub async fn read_write_catalog(
    connection: &mut Connection,
    write: &WritePlan,
) -> Result<WriteCatalog> {
    let sql = "SELECT CAST(constraint_name AS CHAR), CAST(column_name AS CHAR), CAST(referenced_column_name AS CHAR)
               FROM information_schema.key_column_usage
               WHERE table_schema = $1 AND table_name = $2 AND referenced_table_schema = $1 AND referenced_table_name = $2
               ORDER BY constraint_name, ordinal_position";
    let name = &write.table.name;
    let records = connection.fetch(sql, &arguments![name.schema.as_ref(), &name.name]).await?;
    Ok(WriteCatalog {
        self_references: find_self_references(write, &records, true),
        ..WriteCatalog::default()
    })
}

pub async fn get_comparison(
    connection: &mut Connection,
    table: &Table,
    target: &TableColumn,
) -> Result<Comparison> {
    let collation =
        get_collation(connection, table, &target.column.name).await?.map(|(_, name)| name);
    let base_type = get_base_type(&target.storage);
    let normalization = match (collation.as_deref(), base_type) {
        (Some(name), _) if name.ends_with("_bin") => {
            let is_padded =
                base_type == "char" || !(name.contains("_0900_") || name.contains("_nopad_"));
            if is_padded { Normalization::TrimTrailingSpaces } else { Normalization::Numeric }
        }
        (Some(_), "char") => Normalization::Sql("HEX(WEIGHT_STRING(RTRIM({})))".to_owned()),
        // The comparison is true if the collation ignores trailing spaces.
        (Some(_), _) => {
            Normalization::Sql("HEX(WEIGHT_STRING(IF({} = RTRIM({}), RTRIM({}), {})))".to_owned())
        }
        (None, "datetime" | "timestamp" | "time") if !target.storage.ends_with("(6)") => {
            let rounded_type = target.storage.replace("timestamp", "datetime");
            Normalization::Sql(format!("CAST(CAST({{}} AS {rounded_type}) AS CHAR)"))
        }
        (None, _) => Normalization::Numeric,
    };
    let conversion = get_conversion(connection, table, &target.column).await?;
    Ok(Comparison { conversion, collation: None, normalization })
}

pub async fn find_generated_key(
    connection: &mut Connection,
    write: &WritePlan,
) -> Result<Option<GeneratedKey>> {
    let sql = "SELECT CAST(column_name AS CHAR) FROM information_schema.columns
               WHERE table_schema = $1 AND table_name = $2 AND extra LIKE '%auto_increment%'";
    let name = &write.table.name;
    let record = connection.fetch(sql, &arguments![name.schema.as_ref(), &name.name]).await?.pop();
    // If a trigger sets the column, LAST_INSERT_ID() keeps its value, so it is reset before each use.
    let strategy = KeyStrategy::Counter {
        reset_statement: Some("DO LAST_INSERT_ID(0)"),
        last_key_query: "SELECT CAST(nullif(LAST_INSERT_ID(), 0) AS SIGNED)",
    };
    Ok(record.and_then(|(name,): (String,)| GeneratedKey::for_column(write, &name, strategy)))
}
