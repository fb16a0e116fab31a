//! Partitioned steps, whose consumers read their items directly from the source.

use chunkline_tests::{DatabaseKind, Oracle, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([rabbit = Postgres + Rabbit, memory = Postgres + Memory, mysql = Mysql + Rabbit, sqlite = Sqlite + Memory]:
    partitions_are_balanced_and_cover_each_key_once,
    partitions_survive_each_crash_point,
    failed_items_of_a_partition_are_retried,
);

const PARTITION_SETTINGS: [&str; 2] = ["\"range\"", "{ modulo = 4 }"];

fn build_partitioned_job(partition: &str, settings: &str) -> String {
    build_copy_job(settings).replace("\"src\"", &format!("\"src\", partition = {partition}"))
}

async fn partitions_are_balanced_and_cover_each_key_once(env: TestEnvironment) {
    create_copy_tables(&env, 1).await;
    // Cubic ids are skewed and sparse, and half of them are negative.
    env
        .execute_sql(
            "DELETE FROM src;
             INSERT INTO src
             WITH RECURSIVE numbers (n) AS (SELECT -1000 UNION ALL SELECT n + 1 FROM numbers WHERE n < 999)
             SELECT 2 * n * n * n - 2 * n * n * n % 4 + n, 'name ' || n FROM numbers",
        )
        .await;
    let _consumers = env.start_consumers(2).await;
    for partition in PARTITION_SETTINGS {
        env.execute_sql("DELETE FROM dst").await;
        env.write_job(&build_partitioned_job(partition, "chunk_size = 100"));
        let run_id = env.run_job(&["--again"]).await.assert_exit_code(0).run_id();
        build_copy_oracle().check_run(&env, &run_id).await;
        assert_eq!(
            env.count_rows(&format!(
                "chunkline_completions WHERE run = '{run_id}' AND items_read = 100"
            ))
            .await,
            20
        );
    }
}

/// The last step sums the rows of every partition, including those that completed while no producer was running.
async fn partitions_survive_each_crash_point(mut env: TestEnvironment) {
    create_copy_tables(&env, 2000).await;
    env.execute_sql("UPDATE src SET id = id / 10 - 10000; CREATE TABLE sums (total BIGINT)").await;
    let sum_step = "\n[[steps]]\nname = 'sum'\nsql = 'INSERT INTO sums SELECT sum(id) FROM dst'";
    env.write_job(&(build_partitioned_job(PARTITION_SETTINGS[1], "chunk_size = 25") + sum_step));

    env.set_variable("CHUNKLINE_CRASH_AT", "before-commit:2");
    let mut consumers = env.start_consumers(1).await;
    env.set_variable("CHUNKLINE_CRASH_AT", "after-commit:2");
    consumers.extend(env.start_consumers(1).await);
    for crash_point in
        ["after-plan-write:3", "before-plan-write:3", "after-confirm:9,after-commit:2"]
    {
        env.set_variable("CHUNKLINE_CRASH_AT", crash_point);
        env.run_job(&[]).await.assert_output_contains("crashing at");
    }
    env.set_variable("CHUNKLINE_CRASH_AT", "");
    consumers.extend(env.start_consumers(1).await);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2000, 0, 0]);
    assert_copied(&env, "true").await;
    env.assert_same_rows("SELECT total || '' FROM sums", "SELECT sum(id) || '' FROM src").await;
}

async fn failed_items_of_a_partition_are_retried(env: TestEnvironment) {
    create_copy_tables(&env, 300).await;
    env.execute_sql("CREATE UNIQUE INDEX once ON dst (id)").await;
    env.execute_sql("INSERT INTO dst (id) VALUES (20), (2010)").await;
    env.write_job(&build_partitioned_job(PARTITION_SETTINGS[1], "chunk_size = 10\nskip_limit = 2"));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([298, 0, 2]);
    env.execute_sql("DELETE FROM dst WHERE name IS NULL").await;
    build_copy_oracle().check_run(&env, &env.run_job(&[]).await.assert_exit_code(0).run_id()).await;
}

#[tokio::test]
async fn a_partition_too_large_for_a_consumer_is_split() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 500).await;
    env.execute_sql("UPDATE src SET name = repeat('x', CASE id WHEN 3000 THEN 16000000 ELSE 1000000 END) WHERE id BETWEEN 3000 AND 3180").await;
    env.write_job(
        &build_partitioned_job(PARTITION_SETTINGS[0], "skip_limit = 1")
            .replace("upper(name)", "'-'"),
    );
    let _consumers = env.start_consumers(1).await;
    let run_id = env.run_job(&[]).await.assert_exit_code(3).run_id();
    let oracle = Oracle::new(
        "SELECT id || md5(name) AS line FROM dst",
        "SELECT id::text AS item, id || md5(name) AS line FROM src",
    );
    oracle.with_failed_items([3000]).check_run(&env, &run_id).await;
    assert!(env.count_rows("chunkline_chunks").await > 4);
}

#[tokio::test]
async fn a_consumer_without_the_sources_secret_leaves_the_run_to_others() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 10).await;
    env.write_job(&build_partitioned_job("\"range\", url = \"${secrets.source}\"", ""));
    let _consumers_without_secret = env.start_consumers(1).await;
    let url = env.get_variable("CHUNKLINE_DATABASE_URL").to_owned();
    env.set_variable("CHUNKLINE_SECRET_SOURCE", &url);
    let producer = env.start_run(&[]);
    producer.wait_for_log("the secret `source` is not set").await;
    let _consumers_with_secret = env.start_consumers(1).await;
    build_copy_oracle()
        .check_run(&env, &producer.wait_for_exit().await.assert_exit_code(0).run_id())
        .await;
}
