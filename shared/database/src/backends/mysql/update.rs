//! Updating rows by a join with a temporary table, whose columns have the types and collations of the target table's.

use chunkline_core::error::Result;
use itertools::Itertools;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection};

use super::error::convert_error;
use super::write::{MAX_VALUES_LIST_BYTES, execute_batches};
use crate::WritePlan;

const STAGING_TABLE: &str = "chunkline_stage";

/// Updates the table from `rows`, which are SQL tuples. If any of them matches no stored row, it writes nothing and
/// returns their indexes.
pub(super) async fn update_rows(
    session: &mut MySqlConnection,
    write: &WritePlan,
    rows: &[String],
) -> Result<Vec<usize>> {
    let (table, column_names) = (&write.table.sql, write.format_all_columns());
    session
        .execute(AssertSqlSafe(build_staging_table_script(write)))
        .await
        .map_err(convert_error)?;
    let numbered_rows =
        rows.iter().enumerate().map(|(index, row)| format!("({index},{})", &row[1..row.len() - 1]));
    let build_insert = |rows: &str| {
        format!("INSERT INTO {STAGING_TABLE} (chunkline_position, {column_names}) VALUES {rows}")
    };
    execute_batches(session, &numbered_rows.collect_vec(), MAX_VALUES_LIST_BYTES, build_insert)
        .await?;

    let (old, new) = (write.qualify_key("old"), write.qualify_key("new"));
    let lock_sql = format!(
        "SELECT chunkline_position FROM {STAGING_TABLE} AS new JOIN {table} AS old ON ({old}) = ({new}) FOR UPDATE"
    );
    let mut is_matched = vec![false; rows.len()];
    let matched_indexes: Vec<i64> = sqlx::query_scalar(AssertSqlSafe(lock_sql))
        .fetch_all(&mut *session)
        .await
        .map_err(convert_error)?;
    matched_indexes.into_iter().for_each(|index| is_matched[index as usize] = true);
    let unmatched_indexes =
        is_matched.into_iter().positions(|is_matched| !is_matched).collect_vec();
    if unmatched_indexes.is_empty() {
        session
            .execute(AssertSqlSafe(build_update_statement(write)))
            .await
            .map_err(convert_error)?;
    }
    Ok(unmatched_indexes)
}

/// Returns the script that recreates the staging table. DDL on a temporary table causes no implicit commit.
pub(super) fn build_staging_table_script(write: &WritePlan) -> String {
    format!(
        "DROP TEMPORARY TABLE IF EXISTS {STAGING_TABLE};
         CREATE TEMPORARY TABLE {STAGING_TABLE} (chunkline_position BIGINT NOT NULL DEFAULT 0 PRIMARY KEY) ENGINE = InnoDB
         SELECT {} FROM {} LIMIT 0",
        write.format_all_columns(),
        write.table.sql
    )
}

/// Returns the UPDATE that joins the target table with the staging table. Staged rows with equal keys are ranked and
/// only the first is joined, because the server would otherwise pick an arbitrary one.
pub(super) fn build_update_statement(write: &WritePlan) -> String {
    let may_replace = write.build_replace_condition("new", |_, sql| sql);
    let assign_field = |field| {
        format!(
            "{} = {}",
            write.qualify_column("old", field),
            write.build_new_value("new", field, &may_replace)
        )
    };
    let assignments = write.get_assigned_fields().map(assign_field).join(", ");
    let values = write.build_last_values(
        STAGING_TABLE,
        &write.qualify_key(STAGING_TABLE),
        "chunkline_position",
    );
    let version_order = write
        .policy
        .newer
        .map_or_default(|newer| write.qualify_column(STAGING_TABLE, newer) + " DESC,");
    format!(
        "UPDATE {} AS old JOIN (
             SELECT {values}, row_number() OVER (PARTITION BY {} ORDER BY {version_order} chunkline_position DESC) AS chunkline_rank
             FROM {STAGING_TABLE}) AS new ON ({}) = ({})
         SET {assignments} WHERE chunkline_rank = 1 AND {}",
        write.table.sql,
        write.qualify_key(STAGING_TABLE),
        write.qualify_key("old"),
        write.qualify_key("new"),
        write.build_update_condition("new", &may_replace),
    )
}
