//! Runs the bundled forecast job against the simulator. An "issue" is a forecast release, identified by its time.

use chrono::{NaiveDateTime, TimeDelta, Utc};
use chunkline_simulator::{Behaviour, KEY, KmaGateway, Simulator};
use chunkline_tests::forecast::{JOB, KMA_KEY_VARIABLE, assert_forecast_rows, start_simulator};
use chunkline_tests::{
    DatabaseKind, Process, ProcessOutput, TestEnvironment, TransportKind, on_each,
};

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    each_cell_takes_one_call_and_gets_the_latest_issue_in_any_time_zone,
    an_older_issue_does_not_replace_a_newer_one,
    points_in_one_cell_share_a_call_and_a_point_outside_the_grid_makes_no_call,
);

on_each!([rabbit = Postgres + Rabbit]:
    both_encodings_of_the_key_work_on_both_hosts,
    capped_pages_are_concatenated,
    an_issue_is_waited_for_until_it_is_complete,
    an_issue_that_stays_unpublished_pauses_the_run,
    the_portals_quota_pauses_the_run_and_a_wrong_key_fails_it,
    only_consumers_need_the_api_key_and_a_consumer_without_it_skips_the_run,
);

const ISSUE_TIME: &str = "202610010500";

fn start_run(env: &TestEnvironment, url: &str, issue: &str) -> Process {
    env.start_run(&["--param", &format!("api={url}"), "--param", &format!("issue={issue}")])
}

async fn run_forecast(env: &TestEnvironment, simulator: &Simulator, issue: &str) -> ProcessOutput {
    start_run(env, &simulator.kma_url(), issue).wait_for_exit().await
}

#[tokio::test]
async fn the_demo_needs_no_setting_and_states_that_it_is_simulated() {
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.variables.clear();
    let demo_output = env.run_command(&["demo"]).await.assert_exit_code(0);
    demo_output
        .assert_output_contains("All data is simulated")
        .assert_output_contains("(1,628 done, 0 filtered, 0 failed)")
        .assert_output_contains("Seoul");
}

async fn each_cell_takes_one_call_and_gets_the_latest_issue_in_any_time_zone(
    mut env: TestEnvironment,
) {
    let simulator = start_simulator(&mut env, 70, Behaviour::default()).await;
    env.set_variable("TZ", "<+14>-14");
    let _consumers = env.start_consumers(3).await;
    env.set_variable("TZ", "<-11>11");
    let api_parameter = format!("api={}", simulator.kma_url());
    let run_status = env
        .run_job(&["--param", &api_parameter])
        .await
        .assert_exit_code(0)
        .assert_item_counts([70, 0, 0])
        .json();

    let issue = run_status["params"]["issue"].as_str().unwrap();
    let korean_time = Utc::now().naive_utc() + TimeDelta::hours(9);
    let age = korean_time - NaiveDateTime::parse_from_str(issue, "%Y%m%d%H%M").unwrap();
    assert!((0..4 * 60).contains(&age.num_minutes()), "{issue}");
    assert_forecast_rows(&env, 70, issue).await;
    assert_eq!(run_status["steps"][0]["rows_written"], env.count_rows("forecast").await);
    assert_eq!((simulator.counts().calls, env.count_rows("chunkline_answers").await), (70, 0));
}

async fn points_in_one_cell_share_a_call_and_a_point_outside_the_grid_makes_no_call(
    mut env: TestEnvironment,
) {
    let simulator = start_simulator(&mut env, 0, Behaviour::default()).await;
    let job = JOB.replace(r#"{ nx = "nx", ny = "ny" }"#, r#"{ latitude = "N", longitude = "E" }"#);
    env.write_job(&job.replace("types =", "# types =").replace("\"1%\"", "1"));
    env.write_file(
        "cities.csv",
        "N,E\n37.5665,126.978\n35.68,139.69\n35.18,129.076\n37.57,126.98\n",
    );
    let _consumers = env.start_consumers(1).await;
    let run_id = run_forecast(&env, &simulator, ISSUE_TIME)
        .await
        .assert_exit_code(3)
        .assert_item_counts([3, 0, 1])
        .run_id();
    env.run_command(&["failures", &run_id])
        .await
        .assert_output_contains("line 3: ")
        .assert_output_contains("outside KMA's grid");
    let cells = env.fetch_texts("SELECT DISTINCT nx || ' ' || ny FROM forecast").await;
    assert_eq!((cells.join(", ").as_str(), simulator.counts().calls), ("60 127, 98 76", 2));
    assert_forecast_rows(&env, 2, ISSUE_TIME).await;
}

async fn an_older_issue_does_not_replace_a_newer_one(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 5, Behaviour::default()).await;
    let _consumers = env.start_consumers(3).await;
    for issue in ["202610010200", "202610010800", "202610010500"] {
        run_forecast(&env, &simulator, issue).await.assert_exit_code(0);
    }
    // The rows of the older issues remain for 03:00 to 08:00, which the newest issue does not cover.
    let older_rows = "forecast WHERE issued_at < (SELECT max(issued_at) FROM forecast)";
    assert_eq!(env.count_rows(older_rows).await, 5 * 6);
    env.execute_sql(&format!("DELETE FROM {older_rows}")).await;
    assert_forecast_rows(&env, 5, "202610010800").await;
}

async fn both_encodings_of_the_key_work_on_both_hosts(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 3, Behaviour::default()).await;
    let encoded_key: String = url::form_urlencoded::byte_serialize(KEY.as_bytes()).collect();
    for (key, issue) in [(KEY, "202610010200"), (&encoded_key, ISSUE_TIME)] {
        env.set_variable(KMA_KEY_VARIABLE, key);
        let _consumers = env.start_consumers(1).await;
        for url in [simulator.kma_url(), simulator.hub_url()] {
            start_run(&env, &url, issue).wait_for_exit().await.assert_exit_code(0);
            assert_forecast_rows(&env, 3, issue).await;
            env.execute_sql("DELETE FROM forecast").await;
        }
    }
    assert_eq!(simulator.counts().calls, 4 * 3);
}

async fn capped_pages_are_concatenated(mut env: TestEnvironment) {
    let behaviour = Behaviour { kma_page_cap: Some(400), ..Behaviour::default() };
    let simulator = start_simulator(&mut env, 10, behaviour).await;
    let _consumers = env.start_consumers(3).await;
    run_forecast(&env, &simulator, ISSUE_TIME).await.assert_exit_code(0);
    assert_forecast_rows(&env, 10, ISSUE_TIME).await;
    assert_eq!(simulator.counts().calls, 10 * 907_u64.div_ceil(400));
}

async fn an_issue_is_waited_for_until_it_is_complete(mut env: TestEnvironment) {
    let behaviour =
        Behaviour { kma_unpublished: u64::MAX, kma_incomplete: 2, ..Behaviour::default() };
    let simulator = start_simulator(&mut env, 40, behaviour).await;
    let _consumers = env.start_consumers(3).await;
    let producer = start_run(&env, &simulator.kma_url(), ISSUE_TIME);
    producer.wait_for_log("the API kma has no data yet").await;
    assert!(simulator.counts().calls < 30, "{:?}", simulator.counts());
    simulator.update_behaviour(|api| api.kma_unpublished = 0);
    producer.wait_for_exit().await.assert_exit_code(0).assert_item_counts([40, 0, 0]);
    assert_forecast_rows(&env, 40, ISSUE_TIME).await;
    assert_eq!(simulator.counts().succeeded, 40);
}

async fn an_issue_that_stays_unpublished_pauses_the_run(mut env: TestEnvironment) {
    let behaviour = Behaviour { kma_incomplete: u64::MAX, ..Behaviour::default() };
    let simulator = start_simulator(&mut env, 10, behaviour).await;
    env.write_job(&JOB.replace("[apis.kma]", "[apis.kma]\nmax_wait = '2s'"));
    let _consumers = env.start_consumers(3).await;
    run_forecast(&env, &simulator, ISSUE_TIME)
        .await
        .assert_exit_code(4)
        .assert_error_code("api_data_unpublished")
        .assert_item_counts([0, 0, 0]);
    simulator.update_behaviour(|api| api.kma_incomplete = 0);
    env.write_job(JOB);
    run_forecast(&env, &simulator, ISSUE_TIME)
        .await
        .assert_exit_code(0)
        .assert_output_contains("resuming run");
    assert_forecast_rows(&env, 10, ISSUE_TIME).await;
}

async fn the_portals_quota_pauses_the_run_and_a_wrong_key_fails_it(mut env: TestEnvironment) {
    let behaviour =
        Behaviour { quota: Some(20), kma_gateway: KmaGateway::Old, ..Behaviour::default() };
    let simulator = start_simulator(&mut env, 40, behaviour).await;
    let _consumers = env.start_consumers(3).await;
    run_forecast(&env, &simulator, ISSUE_TIME)
        .await
        .assert_exit_code(4)
        .assert_output_contains("until midnight KST");
    simulator.update_behaviour(|api| (api.quota, api.key) = (None, "another".to_owned()));
    run_forecast(&env, &simulator, ISSUE_TIME)
        .await
        .assert_exit_code(1)
        .assert_output_contains("check the key");
    simulator.update_behaviour(|api| api.key = KEY.to_owned());
    run_forecast(&env, &simulator, ISSUE_TIME)
        .await
        .assert_exit_code(0)
        .assert_item_counts([40, 0, 0]);
    assert_forecast_rows(&env, 40, ISSUE_TIME).await;
    assert_eq!(simulator.counts().succeeded, 40);
}

async fn only_consumers_need_the_api_key_and_a_consumer_without_it_skips_the_run(
    mut env: TestEnvironment,
) {
    let simulator = start_simulator(&mut env, 40, Behaviour::default()).await;
    env.set_variable(KMA_KEY_VARIABLE, "");
    let mut keyless_consumers = env.start_consumers(1).await;
    let producer = start_run(&env, &simulator.kma_url(), ISSUE_TIME);
    producer.wait_for_log("no consumer can serve this run").await;
    producer.wait_for_log(KMA_KEY_VARIABLE).await;
    assert_eq!(simulator.counts().calls, 0);

    env.set_variable(KMA_KEY_VARIABLE, KEY);
    let _consumers = env.start_consumers(2).await;
    producer.wait_for_exit().await.assert_exit_code(0);
    assert_forecast_rows(&env, 40, ISSUE_TIME).await;
    assert!(keyless_consumers[0].is_running() && simulator.counts().calls == 40);
}
