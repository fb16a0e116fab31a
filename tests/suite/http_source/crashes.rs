//! After a crash, at most the in-flight pages are fetched again, and no row is duplicated.

use chunkline_connector::source::MAX_CONCURRENT_PAGES;
use chunkline_core::error::Class;
use chunkline_core::execution::StepExecutionId;
use chunkline_database::Database;
use chunkline_ledger::{Ledger, StoredPage};
use chunkline_tests::{Server, on_each, wait_until};

use super::*;
use crate::fixtures::expire_heartbeats;

on_each!([rabbit = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    cursor_pages_survive_any_crash_point,
    link_pages_survive_any_crash_point,
    numbered_pages_survive_any_crash_point,
    offset_pages_survive_any_crash_point,
);

on_each!([postgres = Postgres + Memory]: a_crash_repeats_only_the_concurrent_pages);

/// (crash point, maximum number of in-flight pages at that point) pairs.
const PRODUCER_CRASH_POINTS: [(&str, u64); 9] = [
    ("after-page-fetch:3", 1),
    ("before-page-write:3", 1),
    ("after-page-write:3", 0),
    ("before-plan-write:1", 1),
    ("after-plan-write:1", 1),
    ("after-confirm:2", 1),
    ("before-plan-close:1", 0),
    ("after-plan-close:1", 0),
    ("before-step-end:1", 0),
];
const CONSUMER_CRASH_POINTS: [(&str, u64); 2] = [("before-commit:1", 1), ("after-commit:1", 1)];

async fn crash_at_each_point(mut env: TestEnvironment, pagination: &str) {
    let api = start_ticket_api(&mut env, 55).await;
    // With a latency, the first chunks are planned before the listing ends.
    api.update_behaviour(|behaviour| behaviour.latency = std::time::Duration::from_millis(15));
    let job = build_ticket_job(&api, "max_concurrency = 1", pagination);
    env.write_job(&job.replace("name = 'pull'", "name = 'pull'\nchunk_size = 15"));
    let consumers = env.start_consumers(1).await;
    let page_count = match pagination {
        OFFSET_PAGINATION => 7,
        // A second pass verifies the first.
        PAGE_NUMBER_PAGINATION => 12,
        _ => 6,
    };
    let consumer_points = CONSUMER_CRASH_POINTS.iter().filter(|_| consumers.is_empty());
    for (setting, max_repeat_count) in PRODUCER_CRASH_POINTS.iter().chain(consumer_points) {
        let (arguments, initial_fetch_count) = (["--run-key", setting], count_page_fetches(&api));
        let crash_output =
            env.start_run_with_crash_point(setting, &arguments).wait_for_exit().await;
        crash_output.assert_crashed_at(setting.split_once(':').unwrap().0);
        expire_heartbeats(&env).await;
        // The crashed producer's permit would otherwise count against `max_concurrency` until it expires.
        env.execute_sql("DELETE FROM chunkline_limits").await;
        env.run_job(&arguments).await.assert_exit_code(0).assert_item_counts([55, 0, 0]);

        let repeat_count = count_page_fetches(&api) - initial_fetch_count - page_count;
        assert!(repeat_count <= *max_repeat_count, "{setting} repeats {repeat_count} pages");
        assert_ticket_ids(&env, 1..=55).await;
        assert_eq!(env.count_rows("chunkline_pages").await, 0);
        env.execute_sql("DELETE FROM tickets").await;
    }
}

async fn cursor_pages_survive_any_crash_point(env: TestEnvironment) {
    crash_at_each_point(env, CURSOR_PAGINATION).await;
}

async fn link_pages_survive_any_crash_point(env: TestEnvironment) {
    crash_at_each_point(env, LINK_PAGINATION).await;
}

async fn numbered_pages_survive_any_crash_point(env: TestEnvironment) {
    crash_at_each_point(env, PAGE_NUMBER_PAGINATION).await;
}

async fn offset_pages_survive_any_crash_point(env: TestEnvironment) {
    crash_at_each_point(env, OFFSET_PAGINATION).await;
}

async fn a_crash_repeats_only_the_concurrent_pages(mut env: TestEnvironment) {
    let api = start_ticket_api(&mut env, 300).await;
    api.update_behaviour(|behaviour| behaviour.latency = std::time::Duration::from_millis(100));
    env.write_job(&build_ticket_job(&api, "", UNVERIFIED_PAGE));
    let crash_output =
        env.start_run_with_crash_point("before-page-write:12", &[]).wait_for_exit().await;
    crash_output.assert_crashed_at("before-page-write");
    expire_heartbeats(&env).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_ticket_ids(&env, 1..=300).await;
    assert!(api.counts().peak_in_flight > 1);
    assert!(api.counts().calls <= 30 + MAX_CONCURRENT_PAGES as u64);
}

#[tokio::test]
async fn a_consumer_crash_fetches_no_page_again() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let api = start_ticket_api(&mut env, 55).await;
    env.write_job(&build_ticket_job(&api, "", CURSOR_PAGINATION));
    let (consumer, producer) =
        (env.start_consumer_with_crash_point("before-commit"), env.start_run(&[]));
    consumer.wait_for_exit().await.assert_crashed_at("before-commit");
    let _consumers = env.start_consumers(1).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_ticket_ids(&env, 1..=55).await;
    assert_eq!(count_page_fetches(&api), 6);
}

#[tokio::test]
async fn a_postgres_crash_neither_loses_nor_duplicates_rows() {
    let postgres = Server::start_postgres().await;
    let mut env = create_sqlite_environment().await;
    env.switch_database(DatabaseKind::Postgres, &postgres.url()).await;
    let api = start_ticket_api(&mut env, 3000).await;
    env.write_job(&build_ticket_job(&api, "rate = '100/s'", CURSOR_PAGINATION));
    let producer = env.start_run(&[]);
    wait_until("50 pages are fetched", async || count_page_fetches(&api) >= 50).await;
    postgres.crash(0).await;
    postgres.restart(0).await;
    env.database = Database::open(&postgres.url()).await.unwrap();
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_ticket_ids(&env, 1..=3000).await;
}

#[tokio::test]
async fn nothing_is_stored_or_planned_after_a_lost_page() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    let api = start_ticket_api(&mut env, 55).await;
    env.write_job(&build_ticket_job(&api, "", CURSOR_PAGINATION));
    let run = env.run_job(&["--limit", "15"]).await.assert_exit_code(4).run_id();
    let (ledger, execution) =
        (Ledger::open(&env.database).await.unwrap(), StepExecutionId { run, step: 1, epoch: 1 });
    let build_page = |page: i64| StoredPage {
        page,
        start_position: (page - 1) * 10,
        end_position: page * 10,
        state: Vec::new(),
        hashes: Vec::new(),
        records: None,
    };
    let error = ledger.store_page(&execution, build_page(4), None, false).await.unwrap_err();
    assert_eq!(error.class(), Class::Transient);
    assert_eq!(ledger.flush_pages(&execution, 21).await.unwrap_err().class(), Class::Transient);
    ledger.store_page(&execution, build_page(3), None, false).await.unwrap();
    ledger.flush_pages(&execution, 21).await.unwrap();
}

#[tokio::test]
async fn only_the_permits_of_a_listing_without_limits_commit_asynchronously() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    let api = start_ticket_api(&mut env, 15).await;
    Ledger::open(&env.database).await.unwrap();
    // A deferred trigger runs during the commit, so it sees the transaction's `SET LOCAL`. The ledger's
    // transactions make constraints immediate, which `defer_constraints` reverts.
    env.execute_sql(
        "CREATE TABLE tickets (id BIGINT, subject TEXT, updated_at TEXT, first_id BIGINT);
         CREATE TABLE async_commits (api TEXT);
         CREATE FUNCTION record_async_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO async_commits SELECT NEW.api FROM pg_settings
             WHERE name = 'synchronous_commit' AND setting = 'off' AND source = 'session';
             RETURN NULL;
         END $$;
         CREATE CONSTRAINT TRIGGER record_async_commit AFTER INSERT OR UPDATE ON chunkline_limits
         INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION record_async_commit();
         CREATE FUNCTION defer_constraints() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             SET CONSTRAINTS ALL DEFERRED;
             RETURN NULL;
         END $$;
         CREATE TRIGGER defer_constraints BEFORE INSERT ON chunkline_limits
         EXECUTE FUNCTION defer_constraints()",
    )
    .await;
    let processor = format!(
        "[[steps.processors]]
         type = 'http'
         api = 'details'
         path = '/tickets'
         query = {{ limit = 1 }}
         headers = {{ Authorization = 'Bearer ${{secrets.crm_key}}' }}
         set = {{ first_id = '$.data[0].id' }}
         [apis.details]
         base_url = '{}'",
        api.url()
    );
    for (api_settings, expected) in [("", vec!["crm"]), ("max_concurrency = 2", vec![])] {
        env.execute_sql("DELETE FROM async_commits").await;
        env.write_job(&build_ticket_job(
            &api,
            api_settings,
            &format!("{CURSOR_PAGINATION}\n{processor}"),
        ));
        env.run_job(&["--again"]).await.assert_exit_code(0).assert_item_counts([15, 0, 0]);
        assert_eq!(env.fetch_texts("SELECT DISTINCT api FROM async_commits").await, expected);
    }
}
