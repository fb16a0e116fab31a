//! Each database's own bulk load of a CSV file.

use std::path::Path;
use std::process::Command;

use chunkline_tests::{DatabaseKind, TestEnvironment};

use crate::timing::{time_command, time_future};

/// Loads `file` into `table`, and returns the elapsed seconds.
pub async fn bulk_load(env: &TestEnvironment, file: &Path, table: &str) -> f64 {
    let (url, path) = (env.get_variable("CHUNKLINE_DATABASE_URL"), file.display());
    match env.database_kind {
        DatabaseKind::Postgres => {
            time_psql(env, &format!("\\copy {table} FROM '{path}' CSV HEADER"))
        }
        DatabaseKind::Sqlite => {
            let import = format!(".import --csv --skip 1 '{path}' {table}");
            time_command(Command::new("sqlite3").args([&url["sqlite://".len()..], &import]))
        }
        DatabaseKind::Mysql => {
            let directory = env.fetch_texts("SELECT @@secure_file_priv").await.remove(0);
            let server_path = Path::new(&directory).join(&env.name);
            std::fs::copy(file, &server_path)
                .expect("MySQL's secure_file_priv must be a local directory");
            let load_sql = format!(
                "LOAD DATA INFILE '{}' INTO TABLE {table} FIELDS TERMINATED BY ',' IGNORE 1 LINES",
                server_path.display()
            );
            let elapsed_seconds = time_future(env.execute_sql(&load_sql)).await;
            std::fs::remove_file(server_path).unwrap();
            elapsed_seconds
        }
    }
}

pub fn time_psql(env: &TestEnvironment, command: &str) -> f64 {
    let url = env.get_variable("CHUNKLINE_DATABASE_URL");
    time_command(Command::new("psql").args(["--no-psqlrc", "--command", command, url]))
}
