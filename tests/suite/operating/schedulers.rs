//! A producer that a scheduler starts: before its servers are reachable, or with a `--timeout`.

use std::time::Duration;

use chunkline_simulator::Simulator;
use chunkline_tests::{ProcessOutput, Proxy, on_each, scoring};
use nix::sys::signal::Signal;

use super::*;

/// A log message that has no error code. One test asserts its presence, so rewording it cannot make the test that
/// asserts its absence pass vacuously.
const RETRY_MESSAGE: &str = "trying again";

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    a_run_past_its_timeout_pauses_and_continues_with_no_call_repeated,
);

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory]: pausing_rolls_back_a_running_task);

async fn pausing_rolls_back_a_running_task(env: TestEnvironment) {
    create_copy_tables(&env, 3).await;
    block_inserts_above(&env, 10).await;
    env.write_job(
        "[[steps]]\nname = 'task'\nsql = 'INSERT INTO dst SELECT id, name, upper(name) FROM src'",
    );
    let mut producer = env.start_run(&[]);
    wait_for_blocked_statement(&env).await;
    producer.send_signal(Signal::SIGTERM);
    assert_eq!(producer.wait_for_exit().await.assert_exit_code(4).json()["status"], "paused");

    release_barrier(&env).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied(&env, "true").await;
}

/// Repeats the command with a doubling `--timeout` until it pauses a run that has called the API.
/// The timeout includes the start of the process, so under load it can expire before the run starts.
async fn run_until_timeout(
    env: &TestEnvironment,
    api: &Simulator,
    arguments: &[&str],
) -> ProcessOutput {
    let earlier_call_count = api.counts().calls;
    for timeout in ["1s", "2s", "4s", "8s", "16s", "32s"] {
        let arguments = [arguments, &["--json", "--timeout", timeout]].concat();
        let paused_run = env.run_command(&arguments).await.assert_exit_code(4);
        if api.counts().calls > earlier_call_count && !paused_run.stdout.is_empty() {
            assert_eq!(paused_run.json()["status"], "paused");
            assert_eq!(
                paused_run.json()["cause"],
                format!("its --timeout of {timeout} has passed [run_timeout]")
            );
            return paused_run;
        }
    }
    panic!("{arguments:?} made no API call within a --timeout of 32s");
}

async fn a_run_past_its_timeout_pauses_and_continues_with_no_call_repeated(
    mut env: TestEnvironment,
) {
    let api = scoring::start_simulator(&mut env, 100, scoring::build_latency_behaviour(1000)).await;
    env.write_job(&scoring::build_scoring_job(&api.url(), "max_concurrency = 2", ""));
    let _consumers = env.start_consumers(1).await;
    let run_id = run_until_timeout(&env, &api, &["run", "job.toml"]).await.run_id();
    run_until_timeout(&env, &api, &["resume", &run_id]).await;

    api.update_behaviour(|api| api.latency = Duration::ZERO);
    let resumed_run = env.run_command(&["resume", &run_id, "--json", "--timeout", "1h"]).await;
    scoring::assert_scored_exactly_once(&env, resumed_run).await;
    assert_eq!(api.counts().calls, 100);
}

#[tokio::test]
async fn a_producer_waits_for_each_unreachable_server_at_its_start() {
    const SOURCE_URL: &str = "CHUNKLINE_SECRET_SOURCE";
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 10).await;
    env.write_job(&build_copy_job("").replace(r#""src""#, r#""src", url = "${secrets.source}""#));
    let _consumers = env.start_consumers(1).await;
    let source_url = env.get_variable(DATABASE_URL).to_owned();
    env.set_variable(SOURCE_URL, &source_url);

    let mut proxies = Vec::new();
    for variable in [BROKER_URL, DATABASE_URL, SOURCE_URL] {
        let proxy = proxies.push_mut(Proxy::start_for_variable(&mut env, variable).await);
        proxy.set_unreachable(true);
        let rejected_run = env.run_job(&["--again", "--start-timeout", "100ms"]).await;
        rejected_run
            .assert_exit_code(2)
            .assert_error_code("server_unavailable")
            .assert_output_contains(&format!("{RETRY_MESSAGE} for up to 100ms"));

        let producer = env.start_run(&["--again"]);
        producer.wait_for_log("cannot start yet, trying again for up to 10s").await;
        proxy.set_unreachable(false);
        producer.wait_for_exit().await.assert_exit_code(0).assert_item_counts([10, 0, 0]);
    }
    assert_eq!(env.count_rows("chunkline_runs").await, 3);
}

#[tokio::test]
async fn a_wrong_password_is_not_retried() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_chunked_copy(&env, 1).await;
    for (flag, variable) in [("--database", DATABASE_URL), ("--broker", BROKER_URL)] {
        let mut url = url::Url::parse(env.get_variable(variable)).unwrap();
        url.set_password(Some("mistyped")).unwrap();
        let rejected_run = env.run_job(&[flag, url.as_str()]).await.assert_exit_code(2);
        assert!(!rejected_run.stderr.contains(RETRY_MESSAGE), "{rejected_run:?}");
        assert!(!rejected_run.has_error_code("server_unavailable"), "{rejected_run:?}");
    }
}
