//! `chunkline ui`, and the status that it shares with `status` and `runs`.

use chunkline_simulator::{Behaviour, KEY};
use chunkline_tests::dashboard::{
    CHUNKS_PER_FAILURE, Dashboard, create_large_run, write_run_rollups,
};
use chunkline_tests::{
    Browser, DatabaseKind, TestEnvironment, TransportKind, on_each, scoring, wait_until,
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::fixtures::{build_copy_job, create_copy_tables, get_only_run_id, reserve_closed_port};

const EMPTY_PAGE_HEADING: &str = "No runs yet";

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    an_empty_database_stays_empty_and_a_first_run_appears,
    user_data_is_escaped,
    a_large_run_is_reported_from_its_rollups,
    a_live_run_shows_its_api_its_consumer_and_its_time_left,
);

const XSS_PAYLOAD: &str = r#"<img src=x onerror="window.harmed=1"></dd>"#;

#[track_caller]
fn assert_page_contains(page: &str, texts: &[&str]) {
    for text in texts {
        assert!(page.contains(text), "{text:?} is not in:\n{page}");
    }
}

/// Returns the number of cells of the chunk map in `page` that have `state`.
fn count_cells(page: &str, state: &str) -> usize {
    page.matches(&format!(r#"<i class="{state}" title"#)).count()
}

/// Creates a failed run with `XSS_PAYLOAD` in a parameter, the run key, an item key and the error messages. Returns its
/// id.
async fn run_with_xss_payload(env: &TestEnvironment) -> String {
    env.execute_sql(&format!(
        "CREATE TABLE src (id VARCHAR(99) PRIMARY KEY); INSERT INTO src VALUES ('1'), ('{XSS_PAYLOAD}');
             CREATE TABLE dst (id TEXT, number BIGINT)"
    ))
    .await;
    let job = build_copy_job("")
        .replace(r#"name_upper = "upper(name)""#, r#"number = "CAST(id AS BIGINT)""#);
    env.write_job(&format!("[params]\nnote = {{}}\nurl = {{}}\n{job}"));
    let (note, url) = (format!("note={XSS_PAYLOAD}"), "url=postgres://me@db.example/a");
    let run_id = env
        .run_job(&["--param", &note, "--param", url, "--run-key", XSS_PAYLOAD])
        .await
        .assert_exit_code(1)
        .run_id();
    // The first release accepted a password in a parameter.
    env.execute_sql("UPDATE chunkline_runs SET params = replace(params, 'me@', 'me:hunter2@')")
        .await;
    run_id
}

async fn an_empty_database_stays_empty_and_a_first_run_appears(env: TestEnvironment) {
    let mut dashboard = Dashboard::start(&env).await;
    assert_page_contains(&dashboard.get_page("", 200).await, &[EMPTY_PAGE_HEADING]);
    assert!(env.fetch_rows::<(String,)>("SELECT id FROM chunkline_ledger").await.is_err());

    create_copy_tables(&env, 30).await;
    env.write_job(&build_copy_job("chunk_size = 10"));
    let run_id = env.run_job(&[]).await.assert_exit_code(0).run_id();
    let page = dashboard.get_page("", 200).await;
    assert_page_contains(&page, &[&run_id, "3 of 3 chunks complete"]);
    assert_eq!(count_cells(&page, "complete"), 3);
    assert_page_contains(&dashboard.get_page("?run=a%00b", 404).await, &["No such run"]);

    dashboard.process.send_signal(Signal::SIGTERM);
    dashboard.process.wait_for_exit().await.assert_exit_code(0);
}

async fn user_data_is_escaped(env: TestEnvironment) {
    let run_id = run_with_xss_payload(&env).await;
    // Job file validation would reject these names.
    let rename_sql = format!(
        "UPDATE chunkline_runs SET job = '{XSS_PAYLOAD}'; UPDATE chunkline_steps SET name = '{XSS_PAYLOAD}'"
    );
    env.execute_sql(&rename_sql).await;

    let dashboard = Dashboard::start(&env).await;
    let page = dashboard.get_page("", 200).await;
    assert_page_contains(
        &page,
        &[&format!("chunkline resume {run_id}"), "postgres://me:[secret]@"],
    );
    assert!(page.matches("&#60;img src=x onerror=&#34;").count() >= 8, "{page}");
    for page in [page, dashboard.get_page(&format!("?run={XSS_PAYLOAD}"), 404).await] {
        assert!(!page.contains("<img src=x") && !page.contains("hunter2"), "{page}");
    }
}

async fn a_large_run_is_reported_from_its_rollups(env: TestEnvironment) {
    let run_id = create_large_run(&env, 31_000, 5500).await;
    let dashboard = Dashboard::start(&env).await;
    let check_status_and_get_page = async || {
        let status = env.run_command(&["status", &run_id, "--json"]).await.assert_exit_code(0);
        // 56 items have failed, and 28 of them succeeded on retry.
        let status = status.assert_item_counts([1 + 5470 * 9 - 28, 5470, 28]).json();
        assert_eq!(status["steps"][0]["chunks_completed"], 5499);
        assert_eq!(env.run_command(&["runs", "--json"]).await.json(), json!([status]));
        dashboard.get_page("", 200).await
    };

    let page = check_status_and_get_page().await;
    let states =
        ["complete", "working", "failed", "waiting"].map(|state| count_cells(&page, state));
    assert_eq!(states, [1, 1, 4, 25]);
    let [resolved_message, first_message, twentieth_message, omitted_message] = [28, 29, 48, 49]
        .map(|failure_number| format!("failed in {}.", failure_number * CHUNKS_PER_FAILURE));
    assert_page_contains(
        &page,
        &[
            "chunks 2,001 to 3,000: 1,000 complete, 2 failed items",
            &first_message,
            &twentieth_message,
        ],
    );
    assert!(!page.contains(&resolved_message) && !page.contains(&omitted_message), "{page}");

    for _ in 0..2 {
        write_run_rollups(&env, &run_id).await;
    }
    assert_eq!(env.count_rows("chunkline_tallies").await, 4);
    // With these completions deleted, the counts stay the same only if they come from the rollups.
    env.execute_sql(
        "DELETE FROM chunkline_completions WHERE chunk <= 1000 OR chunk BETWEEN 2001 AND 5000",
    )
    .await;
    assert_eq!(check_status_and_get_page().await, page);
}

async fn a_live_run_shows_its_api_its_consumer_and_its_time_left(mut env: TestEnvironment) {
    let behaviour = Behaviour { missing_ids: vec![2], ..Behaviour::default() };
    let simulator = scoring::start_simulator(&mut env, 9000, behaviour).await;
    let limits = "rate = '20/s'\nmax_concurrency = 7\nquota = { per_day = 50000 }";
    env.write_job(&scoring::build_scoring_job(
        &simulator.url(),
        limits,
        "chunk_size = 5\nskip_limit = 1",
    ));
    let (_producer, dashboard) = (env.start_run(&[]), Dashboard::start(&env).await);

    let expected_texts =
        ["at this rate", "of 9,000", "HTTP 404", "serving", "of 20 calls a second", "of 50,000"];
    let mut page = String::new();
    wait_until("the page shows the run's progress", async || {
        page = dashboard.get_page("", 200).await;
        expected_texts.iter().all(|text| page.contains(text)) && count_cells(&page, "working") > 0
    })
    .await;
    assert_page_contains(&page, &["API scoring", "<b>7</b>", "a square is 5 chunks"]);
    let url = url::Url::parse(env.get_variable("CHUNKLINE_DATABASE_URL")).unwrap();
    assert!(!page.contains(url.password().unwrap_or(KEY)) && !page.contains(KEY), "{page}");

    let run_id = get_only_run_id(&env).await;
    wait_until("`status` reports the time left", async || {
        env.run_command(&["status", &run_id]).await.assert_exit_code(0).stdout.contains(" left\n")
    })
    .await;
}

#[tokio::test]
async fn a_producer_rolls_up_its_chunks_and_their_retries() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    create_copy_tables(&env, 2999).await;
    env.execute_sql("ALTER TABLE dst ADD CONSTRAINT picky CHECK (id NOT IN (10, 15000))").await;
    env.write_job(&build_copy_job("chunk_size = 1\nskip_limit = 2"));
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2997, 0, 2]);
    assert_eq!(env.count_rows("chunkline_tallies").await, 2);

    env.execute_sql("ALTER TABLE dst DROP CONSTRAINT picky").await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2999, 0, 0]);
    assert_eq!(env.count_rows("chunkline_tallies WHERE retried_block = 1").await, 1);
    assert_eq!(count_cells(&Dashboard::start(&env).await.get_page("", 200).await, "complete"), 301);
}

#[tokio::test]
async fn the_dashboard_is_read_only_and_checks_the_host_header() {
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.set_variable("CHUNKLINE_DATABASE_URL", "sqlite://missing.db");
    let dashboard = Dashboard::start(&env).await;
    assert_page_contains(&dashboard.get_page("", 200).await, &[EMPTY_PAGE_HEADING, "missing.db"]);
    assert!(!env.directory().join("missing.db").exists());

    let (client, url) = (&dashboard.client, &dashboard.url);
    assert_eq!(client.post(url).send().await.unwrap().status(), 405);
    for (host, status) in [("localhost", 200), ("ui.example", 200), ("rebound.example", 403)] {
        let response = client.get(url).header("host", host).send().await.unwrap();
        let policy = response.headers()["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
        assert_eq!(response.status(), status);
    }
    let bound_address = url.trim_start_matches("http://").trim_end_matches('/');
    env.run_command(&["ui", "--listen", bound_address])
        .await
        .assert_exit_code(2)
        .assert_output_contains("choose another address");
}

#[tokio::test]
async fn the_error_for_an_unreachable_database_shows_its_address_but_not_its_password() {
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    let (_socket, address) = reserve_closed_port();
    for kind in ["postgres", "mysql"] {
        env.set_variable(
            "CHUNKLINE_DATABASE_URL",
            &format!("{kind}://me:hunter2@{address}/orders"),
        );
        let page = Dashboard::start(&env).await.get_page("", 503).await;
        assert_page_contains(&page, &[&format!("cannot open the database {address}/orders")]);
        assert!(!page.contains("hunter2") && !page.contains(EMPTY_PAGE_HEADING), "{page}");
    }
}

#[tokio::test]
async fn in_a_browser_the_page_refreshes_and_keeps_scroll_position_and_selection() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    let dashboard = Dashboard::start(&env).await;
    let mut browser = Browser::open(&dashboard.url).await;
    let build_text_condition =
        |text: &str| format!("document.body.innerText.includes({})", json!(text));
    browser.wait_for_condition(&build_text_condition(EMPTY_PAGE_HEADING)).await;

    let run_id = run_with_xss_payload(&env).await;
    browser.wait_for_condition(&build_text_condition(&format!("id {XSS_PAYLOAD}"))).await;
    browser.wait_for_condition("document.querySelector('.badge').innerText == 'failed'").await;
    let scroll_and_select_script = "document.body.style.minHeight = '400vh'; scrollTo(0, 150);
                var cause = document.querySelector('.failures dd'), height = cause.getBoundingClientRect().y;
                getSelection().selectAllChildren(cause)";
    browser.evaluate(scroll_and_select_script).await;
    // Scroll anchoring changes `scrollY` when content above grows, so this checks the text's viewport position.
    let view_state_script =
        "[scrollY > 0 && Math.abs(cause.getBoundingClientRect().y - height) <= 1,
                  String(getSelection()), document.querySelector('h1').innerText, window.harmed]";
    let initial_state = browser.evaluate(view_state_script).await;
    assert!(initial_state[1].as_str().unwrap().contains("onerror"), "{initial_state}");
    assert_eq!(initial_state, json!([true, initial_state[1], run_id, null]));

    env.run_command(&["run", "job.toml", "--param", "note=newer", "--param", "url=a"])
        .await
        .assert_exit_code(1);
    browser.wait_for_condition(&build_text_condition("note=newer")).await;
    assert_eq!(browser.evaluate(view_state_script).await, initial_state);

    env.execute_sql("ALTER TABLE chunkline_runs RENAME TO away").await;
    browser
        .wait_for_condition(&format!(
            "{} && {}",
            build_text_condition("The ledger cannot be read"),
            build_text_condition(&run_id)
        ))
        .await;
    env.execute_sql("ALTER TABLE away RENAME TO chunkline_runs").await;
    browser
        .wait_for_condition(&format!("!{}", build_text_condition("The ledger cannot be read")))
        .await;
    dashboard.process.kill();
    browser.wait_for_condition(&build_text_condition("The dashboard is unreachable")).await;
    assert_eq!(browser.evaluate("String(getSelection())").await, initial_state[1]);
    browser.close().await;
}
