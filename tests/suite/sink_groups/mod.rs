//! Steps with several sinks or with none, reject tables, and the constraints of created tables.

mod created_tables;
mod guarantees;
mod invoices;
mod jobs;
mod no_sink;
mod rejects;
mod returning;
mod settings;

use chunkline_tests::{DatabaseKind, TestEnvironment};

/// Returns the declaration of a primary key column that the database generates.
fn get_generated_key_type(env: &TestEnvironment) -> &'static str {
    match env.database_kind {
        DatabaseKind::Postgres => "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        DatabaseKind::Mysql => "BIGINT AUTO_INCREMENT PRIMARY KEY",
        DatabaseKind::Sqlite => "INTEGER PRIMARY KEY",
    }
}

/// Inserts into `table` the values of `select_list` for each `n` from 1 to `row_count`.
async fn insert_rows(env: &TestEnvironment, table: &str, row_count: u32, select_list: &str) {
    env.execute_sql(&format!(
        "INSERT INTO {table}
         WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {row_count})
         SELECT {select_list} FROM numbers"
    ))
    .await;
}

/// Writes a job with one step that reads the table `src`. `settings` is appended to the step.
fn write_job(env: &TestEnvironment, settings: &str) {
    env.write_job(&format!(
        "[[steps]]\nname = 'load'\nsource = {{ type = 'sql', table = 'src' }}\n{settings}"
    ));
}
