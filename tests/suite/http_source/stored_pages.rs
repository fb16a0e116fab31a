//! When stored pages are read, and when they are deleted.

use chunkline_tests::{on_each, wait_until};

use super::*;

on_each!([rabbit = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    failed_items_are_retried_from_their_stored_page,
    written_records_are_deleted_while_the_step_runs,
);

/// Runs a job in which the tickets 17 and 42 violate a constraint.
async fn run_with_two_failed_items(env: &mut TestEnvironment) -> (Simulator, String) {
    let api = start_ticket_api(env, 55).await;
    env.execute_sql("CREATE TABLE tickets (id BIGINT UNIQUE, subject TEXT, updated_at TEXT)").await;
    env.execute_sql("INSERT INTO tickets (id) VALUES (17), (42)").await;
    let job = build_ticket_job(&api, "", CURSOR_PAGINATION);
    env.write_job(&job.replace("name = 'pull'", "name = 'pull'\nskip_limit = 2"));
    let _consumers = env.start_consumers(1).await;
    let run = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([53, 0, 2]).run_id();
    assert_eq!(env.count_rows("chunkline_pages").await, 2);
    (api, run)
}

async fn failed_items_are_retried_from_their_stored_page(mut env: TestEnvironment) {
    let (api, run) = run_with_two_failed_items(&mut env).await;
    env.execute_sql("DELETE FROM tickets WHERE subject IS NULL").await;
    let _consumers = env.start_consumers(1).await;
    env.run_command(&["resume", &run]).await.assert_exit_code(0);
    assert_ticket_ids(&env, 1..=55).await;
    assert_eq!((count_page_fetches(&api), env.count_rows("chunkline_pages").await), (6, 0));
}

#[tokio::test]
async fn prune_deletes_the_pages_of_failed_items() {
    let mut env = create_sqlite_environment().await;
    run_with_two_failed_items(&mut env).await;
    env.run_command(&["prune", "--older-than", "0s", "--with-failed-items"])
        .await
        .assert_exit_code(0);
    assert_eq!(env.count_rows("chunkline_pages").await, 0);
}

#[tokio::test]
async fn cancel_deletes_the_pages_of_a_run() {
    let mut env = create_sqlite_environment().await;
    let api = start_ticket_api(&mut env, 55).await;
    env.write_job(&build_ticket_job(&api, "", CURSOR_PAGINATION));
    let run = env.run_job(&["--limit", "15"]).await.assert_exit_code(4).run_id();
    assert_eq!(env.count_rows("chunkline_pages").await, 2);
    env.run_command(&["cancel", &run]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("chunkline_pages").await, 0);
}

async fn written_records_are_deleted_while_the_step_runs(mut env: TestEnvironment) {
    let api = start_ticket_api(&mut env, 255).await;
    // A permit that expires unused still counts against the rate, so the number of fetched pages varies.
    env.write_job(&build_ticket_job(&api, "rate = ['100/s', '20/h']", CURSOR_PAGINATION));
    let _consumers = env.start_consumers(1).await;
    let producer = env.start_run(&[]);
    producer.wait_for_log("is at its rate limit").await;
    wait_until("each fetched page is stored with no records", async || {
        env.count_rows("chunkline_pages WHERE records IS NULL").await == api.counts().calls as i64
    })
    .await;
    let page_count = api.counts().calls as i64;
    assert!((1..=20).contains(&page_count));
    assert_ticket_ids(&env, 1..=10 * page_count).await;
}

#[tokio::test]
async fn a_budget_pauses_the_listing_and_no_page_is_fetched_twice() {
    for pagination in [CURSOR_PAGINATION, UNVERIFIED_PAGE] {
        let mut env = create_sqlite_environment().await;
        let api = start_ticket_api(&mut env, 95).await;
        env.write_job(&build_ticket_job(&api, "budget = { calls = 4 }", pagination));
        env.run_job(&[]).await.assert_exit_code(4).assert_error_code("api_budget_exhausted");
        assert_ticket_ids(&env, 1..=40).await;

        env.write_job(&build_ticket_job(&api, "budget = { calls = 10 }", pagination));
        let output = env.run_job(&[]).await.assert_exit_code(0);
        assert_ticket_ids(&env, 1..=95).await;
        assert_eq!(
            (output.json()["steps"][0]["api_calls"].as_u64(), api.counts().calls),
            (Some(10), 10)
        );
    }
}

#[tokio::test]
async fn a_credential_in_the_next_url_is_not_stored() {
    let mut env = create_sqlite_environment().await;
    let api = start_ticket_api(&mut env, 35).await;
    let job = build_ticket_job(&api, "", "pagination = { type = 'link', path = '$.next_url' }");
    env.write_job(
        &job.replace("limit = 10", "limit = 10, api_key = '${secrets.crm_key}'")
            .replace("Authorization = 'Bearer ${secrets.crm_key}'", ""),
    );
    env.run_job(&["--limit", "15"]).await.assert_exit_code(4);
    let states = env.fetch_rows::<(Vec<u8>,)>("SELECT state FROM chunkline_pages").await.unwrap();
    assert_eq!(states.len(), 2);
    for (state,) in states {
        let state = String::from_utf8_lossy_owned(state);
        assert!(state.contains("[secret]") && !state.contains("Zm9v"), "{state}");
    }
    env.run_job(&[]).await.assert_exit_code(0);
    assert_ticket_ids(&env, 1..=35).await;
    assert_eq!(api.counts().calls, 4);
}
