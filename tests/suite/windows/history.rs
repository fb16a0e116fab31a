//! Rows that move between windows, or that arrive long after their window was read.

use chunkline_database::arguments;

use super::*;
use crate::fixtures::{Account, DATABASE_URL};

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_row_that_moves_to_a_later_window_is_not_inserted_twice,
    a_row_that_moves_to_a_later_window_is_upserted_again,
    only_the_pages_that_overlap_a_window_are_read,
    a_backdated_row_with_any_key_is_reported,
    look_back_limits_the_windows_that_are_checked,
    a_late_row_is_reported_after_the_key_has_changed,
    a_late_commit_is_reported_if_transactions_are_invisible,
    a_late_version_is_read_if_transactions_are_invisible,
);

async fn move_event(env: &TestEnvironment, id: i64, minutes_ago: i64) {
    env.execute_sql(&format!("DELETE FROM events WHERE id = {id}")).await;
    add_event(env, id, "moved", minutes_ago).await;
}

async fn a_row_that_moves_to_a_later_window_is_not_inserted_twice(env: TestEnvironment) {
    create_tables(&env).await;
    env.write_job(JOB);
    for id in [1, 20, 300] {
        add_event(&env, id, "a", 100).await;
    }
    run_with_lag(&env, 60, &[]).await.assert_exit_code(0);
    add_event(&env, 21, "b", 55).await;
    run_with_lag(&env, 50, &[]).await.assert_exit_code(0);
    env.run_command(&["prune", "--older-than", "0s"]).await.assert_exit_code(0);

    move_event(&env, 20, 45).await;
    move_event(&env, 21, 45).await;
    add_event(&env, 22, "c", 45).await;
    for _ in 0..2 {
        let output = run_with_lag(&env, 40, &[]).await.assert_exit_code(1);
        output
            .assert_output_contains("2 items (id 20; 21)")
            .assert_output_contains(r#"by = "version""#);
    }
    assert_eq!(list_sink_ids(&env).await, ["1", "20", "21", "300"]);

    env.execute_sql("DELETE FROM seen WHERE id IN (20, 21)").await;
    run_with_lag(&env, 40, &["--accept-late-items"]).await.assert_exit_code(0);
    run_with_lag(&env, 30, &[]).await.assert_exit_code(0);
    assert_eq!(list_sink_ids(&env).await, ["1", "20", "21", "22", "300"]);
}

async fn a_row_that_moves_to_a_later_window_is_upserted_again(env: TestEnvironment) {
    create_tables(&env).await;
    env.write_job(&JOB.replace(r#""seen""#, r#""latest", mode = "upsert", key = "id""#));
    add_event(&env, 1, "a", 100).await;
    run_with_lag(&env, 60, &[]).await.assert_exit_code(0);
    move_event(&env, 1, 50).await;
    run_with_lag(&env, 40, &[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT name FROM latest").await, ["moved"]);
}

async fn only_the_pages_that_overlap_a_window_are_read(env: TestEnvironment) {
    create_tables(&env).await;
    env.write_job(JOB);
    add_event(&env, 9, "a", 100).await;
    run_with_lag(&env, 60, &[]).await.assert_exit_code(0);
    let corrupting_update = "UPDATE chunkline_window_keys SET content = $1";
    env.database.execute(corrupting_update, &arguments![vec![0u8]]).await.unwrap();

    add_event(&env, 10, "b", 50).await;
    run_with_lag(&env, 40, &[]).await.assert_exit_code(0);
    move_event(&env, 9, 30).await;
    run_with_lag(&env, 20, &[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("the ledger contains invalid data");
}

async fn a_backdated_row_with_any_key_is_reported(env: TestEnvironment) {
    create_tables(&env).await;
    for sink in [r#""seen""#, r#""latest", mode = "upsert", key = "id""#] {
        env.execute_sql("DELETE FROM events").await;
        env.write_job(&JOB.replace(r#""seen""#, sink).replace("copy", &sink[1..5]));
        for (id, lag) in [(10, 9000), (40, 6000), (50, 3000), (60, 1000)] {
            add_event(&env, id, "a", lag as i64 + 5).await;
            run_with_lag(&env, lag, &[]).await.assert_exit_code(0);
        }
        env.run_command(&["prune", "--older-than", "0s"]).await.assert_exit_code(0);

        // The deleted and the backdated rows have the same count and the same sum of keys, so neither total reveals the
        // change.
        env.execute_sql("DELETE FROM events WHERE id IN (10, 40)").await;
        add_event(&env, 20, "backdated", 20_000).await;
        add_event(&env, 30, "backdated", 7000).await;
        add_event(&env, 70, "b", 500).await;
        for _ in 0..2 {
            run_with_lag(&env, 40, &[])
                .await
                .assert_exit_code(1)
                .assert_output_contains("2 items with at")
                .assert_output_contains("(id 20; 30)");
        }
        run_with_lag(&env, 40, &["--accept-late-items"]).await.assert_exit_code(0);
        run_with_lag(&env, 30, &[]).await.assert_exit_code(0);
    }
    for table in ["seen", "latest"] {
        assert_eq!(
            env.fetch_texts(&format!("SELECT id || '' FROM {table}")).await,
            ["10", "40", "50", "60", "70"]
        );
    }
}

async fn look_back_limits_the_windows_that_are_checked(env: TestEnvironment) {
    create_tables(&env).await;
    env.write_job(&JOB.replace(r#"field = "at""#, r#"field = "at", look_back = "1h""#));
    for lag in [500, 300] {
        run_with_lag(&env, lag, &[]).await.assert_exit_code(0);
    }
    add_event(&env, 1, "backdated", 600).await;
    run_with_lag(&env, 290, &[]).await.assert_exit_code(0);
    add_event(&env, 2, "backdated", 400).await;
    run_with_lag(&env, 280, &[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("1 item with at")
        .assert_output_contains("(id 2)");
    env.write_job(JOB);
    run_with_lag(&env, 280, &[]).await.assert_exit_code(1).assert_output_contains("(id 1)");
}

async fn a_late_row_is_reported_after_the_key_has_changed(env: TestEnvironment) {
    create_tables(&env).await;
    env.write_job(JOB);
    add_event(&env, 5, "a", 100).await;
    run_with_lag(&env, 60, &[]).await.assert_exit_code(0);
    env.write_job(&JOB.replace(r#""events""#, r#""events", key = ["at", "id"]"#));
    run_with_lag(&env, 50, &[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("from `id` to `at, id`");
    run_with_lag(&env, 50, &["--accept-late-items"]).await.assert_exit_code(0);
    run_with_lag(&env, 45, &[]).await.assert_exit_code(0);
    add_event(&env, 1, "backdated", 200).await;
    run_with_lag(&env, 40, &[]).await.assert_exit_code(1).assert_output_contains("1 item with at");
}

/// Creates the view `feed` over `events` in `source_env`, and sets the secret `source` to that database's URL.
/// Chunkline cannot see the open transactions on `events`: PostgreSQL uses a materialized view, MySQL an account
/// without the PROCESS privilege, and SQLite a separate file.
async fn create_feed<'a>(
    env: &mut TestEnvironment,
    source_env: &'a TestEnvironment,
) -> Option<Account<'a>> {
    create_tables(source_env).await;
    let view_modifier =
        if source_env.database_kind == DatabaseKind::Postgres { "MATERIALIZED" } else { "" };
    source_env
        .execute_sql(&format!("CREATE {view_modifier} VIEW feed AS SELECT * FROM events"))
        .await;
    let account = match source_env.database_kind {
        DatabaseKind::Mysql => Some(Account::create(source_env, None).await),
        _ => None,
    };
    let url =
        account.as_ref().map_or(source_env.get_variable(DATABASE_URL), |account| &account.url);
    env.set_variable("CHUNKLINE_SECRET_SOURCE", url);
    account
}

async fn add_feed_event(source_env: &TestEnvironment, id: i64, minutes_ago: i64) {
    add_event(source_env, id, "a", minutes_ago).await;
    if source_env.database_kind == DatabaseKind::Postgres {
        source_env.execute_sql("REFRESH MATERIALIZED VIEW feed").await;
    }
}

const FEED_SOURCE_SETTINGS: &str = r#""feed", key = "id", url = "${secrets.source}""#;

async fn a_late_commit_is_reported_if_transactions_are_invisible(mut env: TestEnvironment) {
    let source_env = TestEnvironment::new(env.database_kind, TransportKind::Memory).await;
    let _account = create_feed(&mut env, &source_env).await;
    create_tables(&env).await;
    env.write_job(&JOB.replace(r#""events""#, FEED_SOURCE_SETTINGS));
    for (id, lag) in [(2, 80), (3, 70), (4, 60), (5, 50)] {
        add_feed_event(&source_env, id, lag as i64 + 5).await;
        run_with_lag(&env, lag, &[]).await.assert_exit_code(0);
    }
    assert_eq!(env.count_rows("chunkline_window_keys").await, 2, "the old windows are merged");

    add_feed_event(&source_env, 1, 100).await;
    run_with_lag(&env, 40, &[]).await.assert_exit_code(1).assert_output_contains("(id 1)");
    run_with_lag(&env, 40, &["--accept-late-items"]).await.assert_exit_code(0);
    run_with_lag(&env, 30, &[]).await.assert_exit_code(0);
    assert_eq!(list_sink_ids(&env).await, ["2", "3", "4", "5"]);
}

async fn a_late_version_is_read_if_transactions_are_invisible(mut env: TestEnvironment) {
    let source_env = TestEnvironment::new(env.database_kind, TransportKind::Memory).await;
    let _account = create_feed(&mut env, &source_env).await;
    env.write_job(&build_version_job("id").replace(r#""events""#, FEED_SOURCE_SETTINGS));
    for id in 2..=4 {
        add_feed_event(&source_env, id, 0).await;
        env.run_job(&[]).await.assert_exit_code(0);
    }
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([1, 0, 0]);
    add_feed_event(&source_env, 1, 0).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("copy_by_id").await, 4);
}
