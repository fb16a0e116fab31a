//! A crash before or after any protocol transition neither loses nor duplicates items.

use chunkline_tests::{TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([rabbit = Postgres + Rabbit, memory = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_producer_may_crash_at_any_crash_point,
    a_consumer_may_crash_at_any_crash_point,
);

on_each!([postgres = Postgres + Memory, sqlite = Sqlite + Memory]: time_windows_and_updates_survive_any_crash_point);

/// (transition, n) pairs: the process crashes at the transition's nth occurrence, which every run reaches. Where
/// possible n > 1, so that the run has made partial progress.
pub const PRODUCER_TRANSITIONS: [(&str, u32); 4] =
    [("plan-write", 2), ("confirm", 3), ("plan-close", 1), ("step-end", 1)];
pub const CONSUMER_TRANSITIONS: [(&str, u32); 3] = [("commit", 1), ("reply", 1), ("ack", 3)];

/// Returns the name and the `CHUNKLINE_CRASH_AT` value of the crash points before and after each of `transitions`.
pub fn list_crash_points(transitions: &[(&str, u32)]) -> Vec<(String, String)> {
    let list_points = |(transition, occurrence): &(&str, u32)| {
        ["before", "after"].map(|side| {
            (format!("{side}-{transition}"), format!("{side}-{transition}:{occurrence}"))
        })
    };
    transitions.iter().flat_map(list_points).collect()
}

async fn prepare_copy_job(env: &TestEnvironment) {
    // The source yields batches of 500 rows, and a plan write covers at most three batches.
    create_copy_tables(env, 4100).await;
    env.write_job(&build_copy_job("chunk_size = 500"));
}

async fn check_run_and_clear_sink(env: &TestEnvironment, run: &str) {
    build_copy_oracle().check_run(env, run).await;
    env.execute_sql("DELETE FROM dst").await;
}

async fn crash_producers(env: &TestEnvironment, transitions: &[(&str, u32)]) {
    let _consumers = env.start_consumers(1).await;
    for (point, setting) in list_crash_points(transitions) {
        let key_arguments = ["--run-key", &point];
        env.start_run_with_crash_point(&setting, &key_arguments)
            .wait_for_exit()
            .await
            .assert_crashed_at(&point);
        expire_heartbeats(env).await;
        check_run_and_clear_sink(
            env,
            &env.run_job(&key_arguments).await.assert_exit_code(0).run_id(),
        )
        .await;
    }
}

async fn a_producer_may_crash_at_any_crash_point(env: TestEnvironment) {
    prepare_copy_job(&env).await;
    crash_producers(&env, &PRODUCER_TRANSITIONS).await;
}

async fn a_consumer_may_crash_at_any_crash_point(env: TestEnvironment) {
    prepare_copy_job(&env).await;
    if env.transport_kind == TransportKind::Memory {
        return crash_producers(&env, &CONSUMER_TRANSITIONS).await;
    }
    for (point, setting) in list_crash_points(&CONSUMER_TRANSITIONS) {
        let producer = env.start_run(&["--again"]);
        env.start_consumer_with_crash_point(&setting)
            .wait_for_exit()
            .await
            .assert_crashed_at(&point);
        let _consumers = env.start_consumers(1).await;
        check_run_and_clear_sink(
            &env,
            &producer.wait_for_exit().await.assert_exit_code(0).run_id(),
        )
        .await;
        // Otherwise the next consumer could crash on a message of this run.
        env.delete_queue().await;
    }
}

/// Each run has a shorter `lag`, so its window has 30 new events, which a second step marks as `ticked`.
async fn time_windows_and_updates_survive_any_crash_point(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE events (id BIGINT PRIMARY KEY, at TIMESTAMPTZ, ticked BOOLEAN)")
        .await;
    let points = list_crash_points(&[&PRODUCER_TRANSITIONS[..], &CONSUMER_TRANSITIONS].concat());
    for ((point, setting), hours) in points.into_iter().zip((1..100).rev()) {
        let event_time = chrono::Utc::now() - chrono::TimeDelta::minutes(60 * hours + 30);
        let format_event =
            |n| format!("({}, '{}')", hours * 100 + n, event_time.format("%F %T+00:00"));
        let events: Vec<_> = (0..30).map(format_event).collect();
        env.execute_sql(&format!("INSERT INTO events (id, at) VALUES {}", events.join(", "))).await;
        env.write_job(&format!(
            r#"[[steps]]
               name = "copy"
               chunk_size = 5
               source = {{ type = "sql", table = "events", partition = "range", incremental = {{ by = "time", field = "at", lag = "{hours}h" }} }}
               sink = {{ type = "sql", table = "seen" }}
               [[steps]]
               name = "tick"
               source = {{ type = "sql", query = "SELECT id, true AS ticked FROM seen", key = "id" }}
               sink = {{ type = "sql", table = "events", mode = "update", key = "id" }}"#
        ));
        env.start_run_with_crash_point(&setting, &[])
            .wait_for_exit()
            .await
            .assert_crashed_at(&point);
        expire_heartbeats(&env).await;
        // The command finishes the crashed run, and then starts one that finds nothing new.
        let output = env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 0, 0]);
        assert_eq!(output.json()["earlier_runs"][0]["steps"][0]["items_done"], 30);
    }
    env.assert_same_rows("SELECT id || '' FROM seen", "SELECT id || '' FROM events").await;
    assert_eq!(env.count_rows("events WHERE ticked").await, 14 * 30);
}
