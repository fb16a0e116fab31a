//! The shipped jobs, and the example of a custom listing.

use std::time::Duration;

use chrono::Utc;
use chunkline_tests::{Process, on_each};

use super::*;

on_each!([rabbit = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    the_ticket_job_fetches_only_what_has_changed,
    the_holiday_job_reads_xml_pages_up_to_their_total,
    a_listing_continues_with_a_new_access_token,
);

async fn the_ticket_job_fetches_only_what_has_changed(mut env: TestEnvironment) {
    let api = start_ticket_api(&mut env, 1050).await;
    env.write_job(include_str!("../../jobs/pull-tickets.toml"));
    let _consumers = env.start_consumers(2).await;
    let api_parameter = format!("api={}", api.url());
    let run = env.run_job(&["--param", &api_parameter]).await.assert_exit_code(0);
    assert_eq!(run.assert_item_counts([1050, 0, 0]).json()["steps"][0]["api_calls"], 11);

    api.update_behaviour(|behaviour| {
        behaviour.tickets.count += 1;
        behaviour.tickets.edit_times.insert(7, Utc::now());
    });
    // Six unchanged tickets are within the overlap.
    env.run_job(&["--param", &api_parameter])
        .await
        .assert_exit_code(0)
        .assert_item_counts([8, 0, 0]);
    assert_eq!(api.counts().calls, 12);
    assert_ticket_ids(&env, 1..=1051).await;
    assert_eq!(
        env.count_rows("tickets WHERE subject = 'Ticket 7 (edited)' AND amount = 2.59").await,
        1
    );

    // A different `api` parameter has a separate incremental cursor.
    let other_api = start_ticket_api(&mut env, 20).await;
    let run = env.run_job(&["--param", &format!("api={}", other_api.url())]).await;
    assert_eq!(run.assert_exit_code(0).json()["steps"][0]["items_read"], 20);
}

async fn the_holiday_job_reads_xml_pages_up_to_their_total(mut env: TestEnvironment) {
    let api = Simulator::start(Behaviour::default()).await.unwrap();
    env.set_variable("CHUNKLINE_SECRET_DATA_GO_KR_KEY", KEY);
    env.write_job(include_str!("../../jobs/holidays.toml"));
    let _consumers = env.start_consumers(1).await;
    let api_parameter = format!("api={}", api.holidays_url());
    let arguments = ["--param", &api_parameter, "--param", "year=2027", "--param", "page_size=7"];
    env.run_job(&arguments).await.assert_exit_code(0).assert_item_counts([8, 0, 0]);
    assert_eq!(api.counts().calls, 2);
    let names =
        env.fetch_texts("SELECT name FROM holidays WHERE day > '2027-10-05' AND is_day_off").await;
    assert_eq!(names, ["기독탄신일", "한글날"]);
}

async fn a_listing_continues_with_a_new_access_token(mut env: TestEnvironment) {
    let api = start_ticket_api(&mut env, 100).await;
    api.update_behaviour(|behaviour| {
        (behaviour.oauth, behaviour.token_lifetime) = (true, Duration::from_secs(2));
    });
    // At this rate, fetching the ten pages takes longer than the token lifetime.
    let settings = format!(
        "rate = '4/s'
         auth = {{ type = 'oauth2', token_url = '{}/oauth/token', client_id = 'chunkline', client_secret = '${{secrets.crm_key}}' }}",
        api.url()
    );
    let types = "types = { id = 'integer', subject = 'text', updated_at = 'timestamptz' }";
    let job = build_ticket_job(
        &api,
        &settings,
        &format!("{CURSOR_PAGINATION}\n{INCREMENTAL_SETTING}\n{types}"),
    );
    env.write_job(&job.replace("Authorization = 'Bearer ${secrets.crm_key}'", ""));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
    assert!(api.counts().tokens_issued > 1);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([6, 0, 0]);
    assert_ticket_ids(&env, 1..=100).await;
    assert_eq!(count_page_fetches(&api), 11);
}

#[tokio::test]
async fn a_custom_incremental_listing_has_one_active_run() {
    let mut env = create_sqlite_environment().await;
    let api = start_ticket_api(&mut env, 250).await;
    env.write_job(&format!(
        "apis.crm.base_url = '{}'
         [[steps]]
         name = 'pull'
         source = {{ type = 'tickets', api = 'crm', incremental = {{ by = 'version', field = 'updated_at' }} }}
         sink = {{ type = 'sql', table = 'tickets', mode = 'upsert', key = 'id' }}",
        api.url()
    ));
    let run_job = |arguments: &[&str]| {
        Process::start(
            env.build_command("my-batch").args(["run", "job.toml", "--json"]).args(arguments),
        )
        .wait_for_exit()
    };
    run_job(&["--run-key", "first", "--limit", "100"]).await.assert_exit_code(4);
    assert_eq!(env.count_rows("chunkline_runs WHERE sole_run_of IS NOT NULL").await, 1);
    // The paused run completes first, so the second lists only the overlap.
    run_job(&["--run-key", "second"]).await.assert_exit_code(0).assert_item_counts([6, 0, 0]);
    assert_ticket_ids(&env, 1..=250).await;
    assert_eq!(api.counts().calls, 4);
}
