//! Creating tables: the ledger's, and a sink's.

use chunkline_core::error::{Error, Result};
use chunkline_core::item::Columns;
use itertools::Itertools;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};

use super::error::{convert_error, has_error_number};
use super::types::format_column_type;
use crate::{Connection, Constraints, TableName};

/// Returns table options with a binary collation, so that case, accents and trailing spaces are significant, as in the
/// other databases.
async fn get_table_options(connection: &mut Connection) -> Result<String> {
    let version = connection.fetch::<(String,)>("SELECT version()", &[]).await?;
    let is_mariadb = version.iter().any(|(version,)| version.contains("MariaDB"));
    let collation = if is_mariadb { "utf8mb4_nopad_bin" } else { "utf8mb4_0900_bin" };
    Ok(format!("ENGINE = InnoDB ROW_FORMAT = DYNAMIC COLLATE = {collation}"))
}

pub async fn create_table(
    connection: &mut Connection,
    name: &TableName,
    columns: &Columns,
    constraints: &Constraints,
) -> Result<()> {
    let key = &constraints.key;
    let column_types = columns.iter().enumerate().map(|(index, column)| {
        format_column_type(column, key.contains(&index).then_some(key.len()))
    });
    let statement = connection.dialect().format_create_table(
        name,
        columns,
        column_types.collect(),
        constraints,
        "BIGINT AUTO_INCREMENT",
    );
    let options = get_table_options(connection).await?;
    connection.execute_script(&format!("{statement} {options}")).await
}

/// Runs `migration`, in which each statement ends a line with `;`, and `{table_options}` stands for the options of a
/// table. Each statement commits implicitly, so a crash can leave a migration partially applied. Running it again skips
/// the tables, columns and indexes that exist.
pub async fn migrate(connection: &mut Connection, migration: &str) -> Result<()> {
    const ALREADY_EXISTS: [u16; 3] = [1050, 1060, 1061];
    let migration = migration.replace("{table_options}", &get_table_options(connection).await?);
    for statement in migration.split_terminator(";\n") {
        let sql = AssertSqlSafe(statement.to_owned());
        let execute = async move |session: &mut MySqlConnection| match session.execute(sql).await {
            Err(error) if !has_error_number(&error, &ALREADY_EXISTS) => Err(convert_error(error)),
            _ => Ok(()),
        };
        connection.run_watched(execute).await?;
    }
    Ok(())
}

pub async fn check_ledger(connection: &mut Connection) -> Result<()> {
    let sql = "SELECT CAST(table_name AS CHAR) FROM information_schema.tables
               WHERE table_schema = database() AND table_name LIKE 'chunkline|_%' ESCAPE '|' AND engine IN (
                   SELECT engine FROM information_schema.engines WHERE transactions <> 'YES')";
    let tables = connection.fetch::<(String,)>(sql, &[]).await?;
    match tables.iter().map(|(name,)| name).join("`, `") {
        names if names.is_empty() => Ok(()),
        names => Err(create_engine_error(&format!("`{names}`"))),
    }
}

pub(super) fn create_engine_error(table: &str) -> Error {
    Error::fatal(format!(
        "{table} cannot roll back, so a crash would repeat or lose rows; use ALTER TABLE … ENGINE = InnoDB"
    )).with_code("table_not_transactional")
}
