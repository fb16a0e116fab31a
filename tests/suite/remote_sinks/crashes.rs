//! A process is killed between the sink commit (the rows) and the ledger commit (their completion).

use super::*;

const BETWEEN_COMMITS: &str = "after-sink-commit";

#[tokio::test]
async fn every_ledger_and_sink_combination_resumes_with_exact_rows_counts_and_failures() {
    for ledger_kind in [Postgres, Mysql, Sqlite] {
        for sink_kind in [Postgres, Mysql, Sqlite] {
            let fixture =
                RemoteSinkFixture::new(ledger_kind, sink_kind, "chunk_size = 30\nskip_limit = 1")
                    .await;
            let script = "DROP TABLE dst; CREATE TABLE dst (id BIGINT CHECK (id <> 10), name TEXT, name_upper TEXT)";
            fixture.sink.execute_sql(script).await;
            fixture.crash_at(BETWEEN_COMMITS).await;
            assert_ne!(fixture.sink.count_rows("dst").await, 0);
            fixture.env.run_job(&[]).await.assert_item_counts([99, 0, 1]);
            fixture.assert_copied("id <> 10").await;
            assert_eq!(fixture.get_rows_written().await, 99);
        }
    }
}

#[tokio::test]
async fn a_run_recovers_from_a_crash_at_each_protocol_transition() {
    for point in [
        "after-fence-open",
        "before-sink-commit",
        "before-commit",
        "after-fence-close",
        "after-step-end",
    ] {
        let fixture = RemoteSinkFixture::new(Sqlite, Sqlite, "chunk_size = 30").await;
        fixture.crash_at(point).await;
        fixture.env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
        fixture.assert_copied("true").await;
    }
}

#[tokio::test]
async fn a_redelivered_chunk_is_completed_from_its_receipt() {
    let env = TestEnvironment::new(Postgres, TransportKind::Rabbit).await;
    let sink = TestEnvironment::new(Mysql, TransportKind::Memory).await;
    let fixture = RemoteSinkFixture::with_environments(env, sink, "").await;
    let consumer = fixture.env.start_consumer_with_crash_point(BETWEEN_COMMITS);
    let producer = fixture.env.start_run(&[]);
    consumer.wait_for_exit().await.assert_crashed_at(BETWEEN_COMMITS);
    assert_eq!((fixture.sink.count_rows("dst").await, fixture.get_rows_written().await), (100, 0));
    let _consumers = fixture.env.start_consumers(1).await;
    producer.wait_for_exit().await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
    fixture.assert_copied("true").await;
}

/// The chunk has only bounds, and grows past the message limit before its redelivery.
#[tokio::test]
async fn a_chunk_that_has_a_receipt_is_not_split() {
    let env = TestEnvironment::new(Postgres, TransportKind::Rabbit).await;
    let sink = TestEnvironment::new(Sqlite, TransportKind::Memory).await;
    let fixture = RemoteSinkFixture::with_environments(env, sink, "").await;
    fixture
        .env
        .write_job(&build_remote_job("").replace(r#""src""#, r#""src", partition = "range""#));
    let consumer = fixture.env.start_consumer_with_crash_point(BETWEEN_COMMITS);
    let producer = fixture.env.start_run(&[]);
    consumer.wait_for_exit().await.assert_crashed_at(BETWEEN_COMMITS);
    fixture.env.execute_sql("UPDATE src SET name = repeat('x', 200000)").await;
    let _consumers = fixture.env.start_consumers(1).await;
    producer.wait_for_exit().await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
    assert_eq!(fixture.sink.count_rows("dst").await, 100);
}

/// `--limit` splits the first incomplete chunk.
#[tokio::test]
async fn an_interrupted_split_loses_and_repeats_no_item() {
    let fixture = RemoteSinkFixture::new(Sqlite, Postgres, "").await;
    fixture.crash_at("before-sink-commit").await;
    let producer = fixture.env.start_run_with_crash_point("after-tombstone", &["--limit", "7"]);
    producer.wait_for_exit().await.assert_crashed_at("after-tombstone");
    expire_heartbeats(&fixture.env).await;
    fixture.env.run_job(&["--limit", "7"]).await.assert_exit_code(4);
    assert_eq!(fixture.sink.count_rows("dst").await, 7);
    fixture.env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
    fixture.assert_copied("true").await;
}

#[tokio::test]
async fn cancel_counts_the_rows_that_have_only_a_receipt() {
    let fixture = RemoteSinkFixture::new(Sqlite, Mysql, "").await;
    fixture.crash_at(BETWEEN_COMMITS).await;
    assert_eq!(fixture.get_rows_written().await, 0);
    fixture.cancel_run().await.assert_exit_code(0);
    assert_eq!(fixture.get_rows_written().await, 100);
    fixture.assert_copied("true").await;
}

#[tokio::test]
async fn totals_of_a_consumed_source_include_each_item_once() {
    let fixture = RemoteSinkFixture::new(Postgres, Mysql, "").await;
    fixture.env.write_job(
        "[[steps]]\nname = 'total'\nchunk_size = 30
         source = { type = 'sql', table = 'src', incremental = { by = 'delete' } }
         processors = [{ type = 'map', set = { shop = '1' } }, { type = 'aggregate', group_by = 'shop', sum = { total = 'id' } }]
         sink = { type = 'sql', url = '${secrets.sink}', table = 'totals', mode = 'accumulate', key = 'shop', add = 'total' }",
    );
    fixture.crash_at(BETWEEN_COMMITS).await;
    fixture.cancel_run().await.assert_exit_code(0);
    fixture.env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(fixture.sink.count_rows("totals WHERE total = 50500").await, 1);
    assert_eq!(fixture.env.count_rows("src").await, 0);
}

#[tokio::test]
async fn a_retried_item_does_not_overwrite_a_later_one() {
    let fixture = RemoteSinkFixture::new(Sqlite, Postgres, "").await;
    fixture.sink.execute_sql("CREATE TABLE latest (shop BIGINT PRIMARY KEY, name TEXT CONSTRAINT valid CHECK (name <> 'name 50'))").await;
    fixture.env.write_job(
        "[[steps]]\nname = 'latest'\nchunk_size = 30\nskip_limit = 1
         source = { type = 'sql', query = 'SELECT name FROM src', key = 'name' }
         processors = [{ type = 'map', set = { shop = '1' } }]
         sink = { type = 'sql', url = '${secrets.sink}', table = 'latest', mode = 'upsert', key = 'shop' }",
    );
    fixture
        .env
        .execute_sql("DELETE FROM src WHERE name NOT IN ('name 1', 'name 50', 'name 99')")
        .await;
    fixture.crash_at(BETWEEN_COMMITS).await;
    fixture.sink.execute_sql("ALTER TABLE latest DROP CONSTRAINT valid").await;
    fixture.env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([3, 0, 0]);
    assert_eq!(fixture.sink.fetch_texts("SELECT name FROM latest").await, ["name 99"]);
    fixture.assert_receipts_deleted().await;
}

#[tokio::test]
async fn a_step_is_not_repeated_over_rows_that_have_only_a_receipt() {
    let fixture = RemoteSinkFixture::new(Sqlite, Sqlite, "").await;
    fixture.crash_at(BETWEEN_COMMITS).await;
    let arguments = ["resume", &get_only_run_id(&fixture.env).await, "--from-step", "copy"];
    fixture
        .env
        .run_command(&arguments)
        .await
        .assert_exit_code(2)
        .assert_error_code("step_not_repeatable");
    fixture.sink.execute_sql("DELETE FROM dst").await;
    fixture.env.run_command(&arguments).await.assert_exit_code(0);
    fixture.assert_copied("true").await;
}

#[tokio::test]
async fn on_conflict_keeps_the_first_item_of_a_key() {
    for sink_kind in [Postgres, Mysql, Sqlite] {
        let fixture = RemoteSinkFixture::new(Sqlite, sink_kind, "").await;
        fixture.env.write_job(
            "[[steps]]\nname = 'first'\nchunk_size = 10
             source = { type = 'sql', table = 'src' }
             processors = [{ type = 'map', set = { shop = '1' } }]
             sink = { type = 'sql', url = '${secrets.sink}', table = 'first_items', on_conflict = 'ignore', key = 'shop' }",
        );
        fixture.crash_at(BETWEEN_COMMITS).await;
        fixture.env.run_job(&[]).await.assert_exit_code(0);
        assert_eq!(fixture.sink.fetch_texts("SELECT name FROM first_items").await, ["name 1"]);
        fixture.assert_receipts_deleted().await;
    }
}
