//! Validation of remote sinks, and detection of a changed sink database or lost rows.

use super::*;

#[tokio::test]
async fn an_invalid_sink_is_rejected_before_the_run() {
    let fixture = RemoteSinkFixture::new(Sqlite, Sqlite, "").await;
    for (old, new, code) in [
        ("${secrets.sink}", "sqlite://missing.db", "sink_database_missing"),
        (r#""src""#, r#""src", incremental = { by = "delete" }"#, "sink_url_not_supported"),
        (r#""dst""#, r#""dst", mode = "replace""#, "sink_url_not_supported"),
        (r#""dst""#, r#""dst", mode = "upsert", key = "id""#, "sink_unique_index_missing"),
        (r#""src""#, r#""dst", key = "id", url = "${secrets.sink}""#, "sink_is_source"),
    ] {
        fixture.env.write_job(&build_remote_job("").replace(old, new));
        fixture.env.run_job(&[]).await.assert_exit_code(2).assert_error_code(code);
    }
    fixture.env.write_job(
        &build_remote_job("")
            .replace("${secrets.sink}", "postgres://user:literal-password@127.0.0.1:1/sink"),
    );
    let output =
        fixture.env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("${secrets.");
    assert!(!output.stderr.contains("literal-password"));
    assert_eq!(fixture.env.count_rows("chunkline_runs").await, 0);
}

#[tokio::test]
async fn an_account_needs_only_the_documented_privileges() {
    for kind in [Postgres, Mysql] {
        let mut fixture = RemoteSinkFixture::new(Sqlite, kind, "").await;
        fixture.env.run_job(&[]).await.assert_exit_code(0);
        fixture.sink.execute_sql("DELETE FROM dst").await;
        let account = Account::create(&fixture.sink, Some("dst")).await;
        fixture.env.set_variable(SINK_SECRET, &account.url);
        fixture.env.run_job(&["--again"]).await.assert_exit_code(0);
        fixture.assert_copied("true").await;

        fixture
            .sink
            .execute_sql(&format!("REVOKE DELETE ON chunkline_receipts FROM {}", fixture.sink.name))
            .await;
        fixture
            .env
            .run_job(&["--again"])
            .await
            .assert_exit_code(2)
            .assert_error_code("sink_receipt_tables_unavailable");
    }
}

#[tokio::test]
async fn a_consumer_that_reaches_another_database_writes_nothing() {
    let env = TestEnvironment::new(Postgres, TransportKind::Rabbit).await;
    let sink = TestEnvironment::new(Sqlite, TransportKind::Memory).await;
    let mut fixture = RemoteSinkFixture::with_environments(env, sink, "").await;
    let other_env = TestEnvironment::new(Sqlite, TransportKind::Memory).await;
    create_copy_tables(&other_env, 1).await;
    fixture.env.set_variable(SINK_SECRET, other_env.get_variable(DATABASE_URL));
    let _consumers = fixture.env.start_consumers(1).await;
    fixture.env.set_variable(SINK_SECRET, fixture.sink.get_variable(DATABASE_URL));
    fixture.env.run_job(&[]).await.assert_exit_code(1).assert_error_code("sink_database_mismatch");
    assert_eq!(other_env.count_rows("dst").await, 0);
}

#[tokio::test]
async fn a_truncated_table_or_a_changed_url_prevents_resuming() {
    let fixture = RemoteSinkFixture::new(Sqlite, Postgres, "chunk_size = 10").await;
    fixture.env.run_job(&["--limit", "20"]).await.assert_exit_code(4);
    fixture.env.write_job(
        &build_remote_job("").replace("${secrets.sink}", fixture.env.get_variable(DATABASE_URL)),
    );
    fixture.env.run_job(&[]).await.assert_exit_code(2).assert_error_code("sink_changed");
    fixture.env.write_job(&build_remote_job(""));
    fixture.sink.execute_sql("TRUNCATE dst").await;
    fixture.env.run_job(&[]).await.assert_exit_code(2).assert_error_code("sink_rows_missing");
}

/// Deleting rows with their receipt has the effect of a failover to a replica that lacks their commit.
#[tokio::test]
async fn a_commit_that_the_sink_database_lost_fails_the_run() {
    let fixture = RemoteSinkFixture::new(Sqlite, Sqlite, "chunk_size = 10").await;
    for _ in 0..2 {
        fixture.env.run_job(&["--limit", "10"]).await.assert_exit_code(4);
    }
    fixture
        .sink
        .execute_sql("DELETE FROM dst WHERE id > 100; DELETE FROM chunkline_receipts")
        .await;
    fixture.env.run_job(&[]).await.assert_exit_code(1).assert_error_code("sink_commits_lost");
    fixture.env.run_job(&["--accept-missing-rows"]).await.assert_exit_code(0);
    fixture.assert_copied("id NOT BETWEEN 110 AND 200").await;
}
