//! A replica of the source passes marker verification only when it has every commit that precedes the marker.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use chunkline_core::error::Class;
use chunkline_database::{Database, InstanceMatch};
use chunkline_tests::{Process, Server, TransportKind, wait_until};
use nix::sys::signal::Signal;
use tempfile::TempDir;
use url::Url;

use super::*;
use crate::fixtures::reserve_closed_port;

/// Starts a streaming replica of the PostgreSQL server at `primary_url`, and returns its process and URL.
async fn start_standby(primary_url: &str, directory: &TempDir) -> (Process, String) {
    let script = r#"source ../infra/services && bin=$(install_package $POSTGRESQL)/bin && cd / &&
        "${as_database_owner[@]}" "$bin/pg_basebackup" -d "$0" -D "$1/data" -R --checkpoint=fast --no-sync &&
        exec "${as_database_owner[@]}" "$bin/postgres" -D "$1/data" -p "$2" -c max_connections=300 \
            -c listen_addresses=127.0.0.1 -c unix_socket_directories="#;
    std::fs::set_permissions(directory, PermissionsExt::from_mode(0o777)).unwrap();
    let port = reserve_closed_port().1.port();
    let mut command = Command::new("bash");
    command.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-c", script, primary_url]);
    let process = Process::start(command.arg(directory.path()).arg(port.to_string()));
    process.wait_for_log("ready to accept read-only connections").await;
    let mut url = Url::parse(primary_url).unwrap();
    url.set_port(Some(port)).unwrap();
    (process, url.into())
}

#[tokio::test]
async fn a_postgres_standby_is_accepted_unless_it_lacks_a_commit() {
    let (primary, directory) = (Server::start_postgres().await, TempDir::new().unwrap());
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.switch_database(DatabaseKind::Postgres, &primary.url()).await;
    create_copy_tables(&env, 100).await;
    let (mut standby, standby_url) = start_standby(&primary.url(), &directory).await;
    let replica = Database::open(&standby_url).await.unwrap();
    let open_source_on_server = async |url: &str| {
        open_source_at(&env, url, "url = '${secrets.other}', table = 'src'", None).await.unwrap()
    };
    let create_primary_marker = async || {
        open_source_on_server(&primary.url()).await.create_marker().await.unwrap().unwrap()
    };
    let verify_standby =
        async |marker| open_source_on_server(&standby_url).await.verify_marker(marker).await;

    replica.execute("SELECT pg_wal_replay_pause()", &[]).await.unwrap();
    let is_paused_query = "SELECT pg_get_wal_replay_pause_state() = 'paused'";
    wait_until("replay has paused", async || {
        replica.fetch(is_paused_query, &[]).await == Ok(vec![(true,)])
    })
    .await;
    env.execute_sql("UPDATE src SET name = 'changed' WHERE id = 10").await;
    let marker = create_primary_marker().await;
    assert_eq!(verify_standby(&marker).await.unwrap_err().class(), Class::Transient);

    replica.execute("SELECT pg_wal_replay_resume()", &[]).await.unwrap();
    wait_until("the standby passes marker verification", async || {
        verify_standby(&marker).await.is_ok()
    })
    .await;
    replica.execute("SELECT pg_promote()", &[]).await.unwrap();
    assert_eq!(verify_standby(&marker).await, Ok(()), "after a failover");

    // The promoted server is now a physical copy that no longer replicates from the primary.
    env.execute_sql("UPDATE src SET name = 'changed' WHERE id = 20").await;
    let later_marker = create_primary_marker().await;
    let error = verify_standby(&later_marker).await.unwrap_err();
    assert!(error.to_string().contains("another database"), "{error}");
    standby.send_signal(Signal::SIGQUIT);
    standby.wait_for_exit().await;
}

#[tokio::test]
async fn another_mysql_server_is_accepted_only_as_part_of_the_cluster() {
    const SOURCE_UUID: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";
    let server = Server::start_mysql().await;
    let database = Database::open(&server.url()).await.unwrap();
    let server_instance = database.get_instance(None).await.unwrap();
    assert_eq!(database.match_instance(None, &server_instance).await, Ok(InstanceMatch::Same));

    let mut recorded_instance = server_instance.clone();
    (recorded_instance.server, recorded_instance.cluster) =
        ("primary".to_owned(), Some(SOURCE_UUID.to_owned()));
    let same_address_match = database.match_instance(None, &recorded_instance).await;
    assert_eq!(same_address_match, Ok(InstanceMatch::SameCluster), "a failover behind one address");
    recorded_instance.address = "primary:3306/shop".to_owned();
    for setting in ["read_only = 0", "read_only = 1"] {
        database.execute(&format!("SET GLOBAL {setting}"), &[]).await.unwrap();
        assert_eq!(
            database.match_instance(None, &recorded_instance).await,
            Ok(InstanceMatch::Other)
        );
    }

    recorded_instance.position = format!("{SOURCE_UUID}:1-9");
    for (setting, expected) in [
        ("read_only = 1".to_owned(), InstanceMatch::Other),
        (format!("gtid_purged = '{SOURCE_UUID}:1-8'"), InstanceMatch::LaggingReplica),
        ("read_only = 0".to_owned(), InstanceMatch::Other),
        (format!("gtid_purged = '+{SOURCE_UUID}:9-12'"), InstanceMatch::SameCluster),
    ] {
        database.execute(&format!("SET GLOBAL {setting}"), &[]).await.unwrap();
        assert_eq!(
            database.match_instance(None, &recorded_instance).await,
            Ok(expected),
            "{setting}"
        );
    }
}
