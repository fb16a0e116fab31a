//! Database sessions: snapshots, time zones, timeouts and connection limits.

mod connections;
mod snapshots;
mod time_zones;
mod timeouts;

use chunkline_tests::{DatabaseKind, TestEnvironment};
use url::Url;

use crate::fixtures::DATABASE_URL;

fn format_copy_step(name: &str, source: &str, sink: &str) -> String {
    format!(
        "[[steps]]\nname = '{name}'\nsource = {{ type = 'sql', {source} }}\nsink = {{ type = 'sql', {sink} }}\n"
    )
}

/// Creates an unprivileged user named `env.name` with all privileges in its database, and returns its URL.
async fn create_user(env: &TestEnvironment, connection_limit: u32) -> String {
    let (name, password) = (&env.name, format!("{:032x}", rand::random::<u128>()));
    let script = match env.database_kind {
        DatabaseKind::Mysql => format!(
            "CREATE USER {name} IDENTIFIED BY '{password}' WITH MAX_USER_CONNECTIONS {connection_limit};
             GRANT ALL ON {name}.* TO {name}"
        ),
        _ => format!(
            "CREATE ROLE {name} LOGIN PASSWORD '{password}' CONNECTION LIMIT {connection_limit};
             GRANT ALL ON SCHEMA public TO {name}; GRANT ALL ON ALL TABLES IN SCHEMA public TO {name}"
        ),
    };
    env.execute_sql(&script).await;
    let mut url = Url::parse(env.get_variable(DATABASE_URL)).unwrap();
    url.set_username(name).unwrap();
    url.set_password(Some(&password)).unwrap();
    url.into()
}

/// Drops the user that [`create_user`] created, and keeps its tables.
async fn drop_user(env: &TestEnvironment) {
    let name = &env.name;
    let script = match env.database_kind {
        DatabaseKind::Mysql => format!("DROP USER {name}"),
        _ => format!(
            "REASSIGN OWNED BY {name} TO CURRENT_USER; DROP OWNED BY {name}; DROP ROLE {name}"
        ),
    };
    env.execute_sql(&script).await;
}

/// Waits until `session_count` sessions of `env`'s database wait for a lock.
async fn wait_for_blocked_sessions(env: &TestEnvironment, session_count: i64) {
    let blocked_sessions = match env.database_kind {
        DatabaseKind::Mysql => {
            "information_schema.processlist WHERE db = database() AND state LIKE 'Waiting for table%'"
        }
        _ => "pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'",
    };
    env.wait_for_row_count(session_count, blocked_sessions).await;
}
