//! A sharded collection, in which two shards may each have a document with the same `_id`.

use std::process::Command;

use bson::doc;
use chunkline_tests::Process;

use super::*;
use crate::fixtures::reserve_closed_port;

/// Starts `program` of the MongoDB package on a free port, and returns its process and address.
async fn start_server(
    env: &TestEnvironment,
    program: &str,
    arguments: &[&str],
) -> (Process, String) {
    let address = reserve_closed_port().1;
    let script =
        r#"source ../infra/services && exec "$(install_package $MONGODB)/bin/$0" "$@" >&2"#;
    let mut command = Command::new("bash");
    command.current_dir(env!("CARGO_MANIFEST_DIR")).args(["-c", script, program]).args(arguments);
    command.args(["--bind_ip=127.0.0.1", "--nounixsocket", &format!("--port={}", address.port())]);
    if program == "mongod" {
        let data_directory = env.directory().join(address.port().to_string());
        std::fs::create_dir(&data_directory).unwrap();
        command
            .args(["--oplogSize=50", "--wiredTigerCacheSizeGB=0.25", "--dbpath"])
            .arg(data_directory);
    }
    let process = Process::start(&mut command);
    process.wait_for_log("Waiting for connections").await;
    (process, address.to_string())
}

/// Starts a replica set of one node, and returns its process and its `name/address`.
pub(super) async fn start_replica_set(
    env: &TestEnvironment,
    name: &str,
    role: &str,
) -> (Process, String) {
    let (process, address) = start_server(env, "mongod", &[role, "--replSet", name]).await;
    let admin = connect_database(&format!("mongodb://{address}/admin?directConnection=true")).await;
    let config = doc! { "_id": name, "members": [{ "_id": 0, "host": &address }] };
    admin.run_command(doc! { "replSetInitiate": config }).await.unwrap();
    (process, format!("{name}/{address}"))
}

#[tokio::test]
async fn duplicate_ids_are_rejected_and_other_tenants_documents_are_kept() {
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    let (config, first_shard, second_shard) = tokio::join!(
        start_replica_set(&env, "config", "--configsvr"),
        start_replica_set(&env, "first", "--shardsvr"),
        start_replica_set(&env, "second", "--shardsvr"),
    );
    let (_router, address) = start_server(&env, "mongos", &["--configdb", &config.1]).await;
    let admin = connect_database(&format!("mongodb://{address}/admin")).await;
    for command in [
        doc! { "addShard": &first_shard.1 },
        doc! { "addShard": &second_shard.1 },
        doc! { "enableSharding": "shop", "primaryShard": "first" },
        doc! { "shardCollection": "shop.test_result", "key": { "tenant": 1 } },
        doc! { "split": "shop.test_result", "middle": { "tenant": 2 } },
        doc! { "moveChunk": "shop.test_result", "find": { "tenant": 2 }, "to": "second" },
    ] {
        admin.run_command(command).await.unwrap();
    }
    let documents = admin.client().database("shop").collection("test_result");
    for tenant in [1, 2] {
        documents
            .insert_many((0..50).map(|id| doc! { "_id": id, "tenant": tenant }))
            .await
            .unwrap();
    }
    env.set_variable("CHUNKLINE_SECRET_MONGO_URL", &format!("mongodb://{address}/shop"));
    let write_job = |settings: &str| {
        let source = format!("types = {{ _id = 'integer', tenant = 'integer' }}\n{settings}");
        env.write_job(&build_step("sink = { type = 'sql', table = 'out' }", &source));
    };

    write_job("");
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("mongodb_duplicate_key");
    write_job("filter = { tenant = 1 }\nincremental = { by = 'delete' }");
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([50, 0, 0]);
    assert_eq!(documents.count_documents(doc! { "tenant": 2 }).await.unwrap(), 50);
    write_job("incremental = { by = 'mark', field = 'done', to = true }");
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([50, 0, 0]);
    assert_eq!(documents.count_documents(doc! { "tenant": 2, "done": true }).await.unwrap(), 50);
}
