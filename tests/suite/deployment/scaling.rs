//! The SQL query that KEDA uses to compute the desired number of consumer replicas.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, wait_until};

use crate::fixtures::{
    block_inserts_above, build_copy_job, create_copy_tables, get_only_run_id,
    prepare_hanging_api_job, release_barrier,
};
use crate::manual::read_repository_file;

pub async fn get_desired_replicas(database: &chunkline_database::Database) -> i64 {
    let manifest = read_repository_file("infra/kubernetes/autoscaling.yaml");
    let query = manifest.split_once("query: |").unwrap().1.split_once("\n---").unwrap().0;
    database.fetch::<(i64,)>(query, &[]).await.unwrap()[0].0
}

async fn wait_for_desired_replicas(env: &TestEnvironment, replica_count: i64) {
    let has_desired_replicas = async || get_desired_replicas(&env.database).await == replica_count;
    wait_until(&format!("the autoscaler requests {replica_count} replicas"), has_desired_replicas)
        .await;
}

#[tokio::test]
async fn a_bulk_step_requests_replicas_for_its_unfinished_chunks() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 200).await;
    block_inserts_above(&env, 0).await;
    env.write_job(&build_copy_job("chunk_size = 10"));

    let producer = env.start_run(&[]);
    env.wait_for_row_count(20, "chunkline_chunks").await;
    wait_for_desired_replicas(&env, 1).await;
    let _consumers = env.start_consumers(1).await;
    wait_for_desired_replicas(&env, 10).await;

    release_barrier(&env).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_eq!(get_desired_replicas(&env.database).await, 0);
}

#[tokio::test]
async fn a_step_that_calls_an_api_requests_one_replica_whatever_its_backlog() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 200).await;
    let _api = prepare_hanging_api_job(&mut env, "chunk_size = 10").await;
    let _consumers = env.start_consumers(1).await;

    let producer = env.start_run(&[]);
    env.wait_for_row_count(20, "chunkline_chunks").await;
    env.wait_for_row_count(1, "chunkline_consumers").await;
    env.wait_for_row_count(1, "chunkline_leases").await;
    wait_for_desired_replicas(&env, 1).await;
    assert_eq!(env.count_rows("chunkline_completions").await, 0);

    env.run_command(&["pause", &get_only_run_id(&env).await]).await.assert_exit_code(0);
    assert_eq!(get_desired_replicas(&env.database).await, 0);
    producer.kill();
    env.execute_sql("UPDATE chunkline_runs SET status = 'running', heartbeat_at = 0").await;
    assert_eq!(
        get_desired_replicas(&env.database).await,
        0,
        "a run whose heartbeat has expired must request no replicas"
    );
}

#[tokio::test]
async fn a_step_with_a_command_requests_replicas_for_its_unfinished_chunks() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 200).await;
    env.allow_command("SLOW", "import time\ntime.sleep(600)");
    let map_processor = r#""map", set = { name_upper = "upper(name)" }"#;
    env.write_job(
        &build_copy_job("chunk_size = 10").replace(map_processor, r#""command", name = "slow""#),
    );
    let _consumers = env.start_consumers(1).await;

    let _producer = env.start_run(&[]);
    env.wait_for_row_count(1, "chunkline_leases").await;
    wait_for_desired_replicas(&env, 10).await;
}
