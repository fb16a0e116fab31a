//! The orders that several benchmarks copy, and their tables.

pub mod formats;
mod load;

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

use formats::{COLUMNS, write_csv};
pub use load::{bulk_load, time_psql};

/// The `types` setting of a `file` source that reads the orders.
pub const TYPES_SETTING: &str =
    "types = { id = 'integer', amount = 'decimal', ordered_on = 'date' }";

/// Creates an environment with `row_count` orders, both in `orders.csv` and in the table `src`.
pub async fn create_orders_environment(row_count: u64) -> TestEnvironment {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let file = env.directory().join("orders.csv");
    write_csv(&file, row_count);
    create_orders_table(&env, "src").await;
    bulk_load(&env, &file, "src").await;
    env.execute_sql("VACUUM ANALYZE src").await;
    env
}

/// Recreates the table `name`, empty and with a primary key.
pub async fn create_orders_table(env: &TestEnvironment, name: &str) {
    let (id_type, decimal_type, checkpoint) = match env.database_kind {
        DatabaseKind::Postgres => ("bigint", "numeric(12,2)", "; CHECKPOINT"),
        DatabaseKind::Mysql => ("BIGINT", "DECIMAL(12,2)", ""),
        DatabaseKind::Sqlite => ("INTEGER", "DECIMAL TEXT", ""),
    };
    env
        .execute_sql(&format!(
            "DROP TABLE IF EXISTS {name};
             CREATE TABLE {name} (id {id_type} PRIMARY KEY, customer VARCHAR(80), zip VARCHAR(10), amount {decimal_type}, ordered_on DATE){checkpoint}"
        ))
        .await;
}

pub async fn assert_copied(env: &TestEnvironment, row_count: u64) {
    let join_condition = COLUMNS.map(|name| format!("src.{name} = dst.{name}")).join(" AND ");
    assert_eq!(
        env.count_rows(&format!("src JOIN dst ON {join_condition}")).await,
        row_count.cast_signed()
    );
    assert_eq!(env.count_rows("dst").await, row_count.cast_signed());
}
