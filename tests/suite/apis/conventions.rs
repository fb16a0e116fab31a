//! The conventions of real APIs: error envelopes, rate limits, encodings and request formats.

use chunkline_simulator::{Behaviour, Simulator};
use chunkline_tests::scoring::{SECRET_VARIABLE, start_simulator};
use chunkline_tests::{ProcessOutput, TestEnvironment, on_each};

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    an_error_envelope_does_not_consume_its_source_row,
    rules_take_precedence_over_the_built_in_conventions,
    a_numeric_parameter_keeps_its_type_in_a_json_body,
    check_shows_a_masked_request_and_sends_nothing,
);

on_each!([sqlite = Sqlite + Memory]:
    a_temporary_failure_is_retried_whatever_its_status,
    an_exhausted_quota_pauses_the_run,
    an_invalid_key_in_a_200_fails_the_run,
    a_permanent_failure_costs_one_call_and_fails_only_its_item,
    an_empty_result_gives_null_fields,
    an_encoded_response_is_read_in_one_call,
    a_form_is_sent_url_encoded,
    a_response_string_is_stored_in_a_json_column,
    a_partial_batch_fails_only_the_items_without_a_result,
);

/// Creates customers 1 to 3, and starts an API that applies the requested convention to customer 2 only.
async fn start_api(env: &mut TestEnvironment) -> Simulator {
    start_simulator(env, 3, Behaviour { broken_ids: vec![2], ..Behaviour::default() }).await
}

fn format_job(simulator: &Simulator, api_settings: &str, processor_settings: &str) -> String {
    format!(
        "[apis.a]
         base_url = '{}/conventions'
         {api_settings}
         [[steps]]
         name = 'call'
         skip_limit = 1
         source = {{ type = 'sql', table = 'customers' }}
         sink = {{ type = 'sql', table = 'scores' }}
         [[steps.processors]]
         type = 'http'
         api = 'a'
         {processor_settings}",
        simulator.url()
    )
}

/// Runs a job against the simulator's endpoint for the convention `name`. Returns its output and the number of calls
/// for customer 2.
async fn run_convention(
    env: &TestEnvironment,
    simulator: &Simulator,
    name: &str,
    settings: &str,
) -> (ProcessOutput, u64) {
    let processor = format!("path = '/{name}/${{item.id}}'\n{settings}");
    let job = "[params]\nconvention = {}\n".to_owned() + &format_job(simulator, "", &processor);
    env.write_job(&job);
    env.execute_sql("DELETE FROM scores").await;
    let run = env.run_job(&["--param", &format!("convention={name}")]).await;
    let path = format!("/conventions/{name}/2");
    let requests =
        simulator.requests().into_iter().filter(|(request, _)| request.starts_with(&path));
    (run, requests.map(|(_, history)| history.calls).sum())
}

async fn list_scores(env: &TestEnvironment) -> Vec<String> {
    env.fetch_texts("SELECT id || ' ' || coalesce(score || '', 'null') FROM scores").await
}

const OPTIONAL_SCORE: &str = "set.score = '$.score'\noptional = ['score']";
const ALL_SCORES: [&str; 3] = ["1 37", "2 74", "3 111"];

async fn a_temporary_failure_is_retried_whatever_its_status(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    for name in [
        "maps-rate-limit",
        "github-rate-limit",
        "google-rate-limit",
        "gemini-rate-limit",
        "amazon-rate-limit",
        "anthropic-overloaded",
        "truncated",
    ] {
        let settings = format!("query.once = true\n{OPTIONAL_SCORE}");
        let (run, call_count) = run_convention(&env, &simulator, name, &settings).await;
        run.assert_exit_code(0);
        assert_eq!(list_scores(&env).await, ALL_SCORES, "{name}");
        assert_eq!(call_count, 2, "{name}");
    }
}

async fn an_exhausted_quota_pauses_the_run(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    for name in ["daily-limit", "openai-no-credit", "anthropic-no-credit"] {
        let (run, call_count) = run_convention(&env, &simulator, name, OPTIONAL_SCORE).await;
        run.assert_exit_code(4).assert_error_code("api_quota_response");
        assert_eq!(call_count, 1, "{name}");
    }
}

async fn an_invalid_key_in_a_200_fails_the_run(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    let settings = "each = '$.results[*]'\nset.score = '$.score'\noptional = ['each']";
    let (run, call_count) = run_convention(&env, &simulator, "maps-invalid-key", settings).await;
    run.assert_exit_code(1)
        .assert_output_contains("REQUEST_DENIED")
        .assert_output_contains("check the key")
        .assert_item_counts([0, 0, 0]);
    assert_eq!(call_count, 1);
}

async fn a_permanent_failure_costs_one_call_and_fails_only_its_item(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    for (name, expected_cause) in [
        ("slack-error", "channel_not_found"),
        ("graphql-error", "No such node"),
        ("openai-too-large", "Request too large"),
        ("html", "is HTML"),
        ("gzip-corrupt", "cannot be decoded"),
        ("gzip-oversized", "larger than 16 MiB"),
    ] {
        let (run, call_count) = run_convention(&env, &simulator, name, OPTIONAL_SCORE).await;
        let run_id = run.assert_exit_code(3).assert_item_counts([2, 0, 1]).run_id();
        env.run_command(&["failures", &run_id]).await.assert_output_contains(expected_cause);
        assert_eq!(list_scores(&env).await, ["1 37", "3 111"], "{name}");
        assert_eq!(call_count, 1, "{name}");
    }
}

async fn an_empty_result_gives_null_fields(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    for name in ["no-content", "maps-zero-results"] {
        let (run, call_count) =
            run_convention(&env, &simulator, name, "set.score = '$.score'").await;
        run.assert_exit_code(0);
        assert_eq!(list_scores(&env).await, ["1 37", "2 null", "3 111"], "{name}");
        assert_eq!(call_count, 1, "{name}");
    }
}

async fn an_encoded_response_is_read_in_one_call(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    let settings = "set = { score = '$.score', name = '$.city' }\noptional = ['name']";
    for name in ["gzip", "deflate", "brotli", "zstd", "bom", "euc-kr"] {
        let (run, call_count) = run_convention(&env, &simulator, name, settings).await;
        run.assert_exit_code(0);
        let expected = if name == "euc-kr" { "서울 74" } else { "Seoul 74" };
        assert_eq!(
            env.fetch_texts("SELECT name || ' ' || score FROM scores WHERE id = 2").await,
            [expected]
        );
        assert_eq!(call_count, 1, "{name}");
    }
    env.execute_sql("DELETE FROM customers WHERE id <> 2").await;
    let (run, call_count) =
        run_convention(&env, &simulator, "xml", "set.score = '$.row.score'").await;
    run.assert_exit_code(0);
    assert_eq!((list_scores(&env).await, call_count), (vec!["2 74".to_owned()], 1));
}

async fn an_error_envelope_does_not_consume_its_source_row(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    let job =
        format_job(&simulator, "", "path = '/slack-error/${item.id}'\nbody.text = '${item.name}'");
    env.write_job(&job.replace("'customers'", "'customers', incremental = { by = 'delete' }"));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2, 0, 1]);
    assert_eq!(env.fetch_texts("SELECT id || '' FROM customers").await, ["2"]);
    assert_eq!(simulator.counts().calls, 3);
}

async fn rules_take_precedence_over_the_built_in_conventions(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    env.execute_sql(
        "UPDATE customers SET name = 'busy'; INSERT INTO customers VALUES (4, 'missing')",
    )
    .await;
    simulator.update_behaviour(|api| api.broken_ids = vec![2, 4]);
    let rules = r#"rules = [
        { when = "status = 404", action = "empty" },
        { when = "body ->> 'outcome' = 'busy'", action = "throttle" },
    ]"#;
    let processor = "path = '/${item.name}/${item.id}'\nquery.once = true\nset.score = '$.score'";
    env.write_job(&format_job(&simulator, rules, processor));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(list_scores(&env).await, ["1 37", "2 74", "3 111", "4 null"]);
    assert_eq!(simulator.counts().calls, 5);
}

async fn a_numeric_parameter_keeps_its_type_in_a_json_body(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    let params = "[params]\ntemperature = { default = 0.2 }\nzip = { default = '10' }\nstream = { type = 'boolean' }\n";
    let processor = "path = '/echo'
        body = { t = '${params.temperature}', zip = '${params.zip}', s = ['${params.stream}'], id = '${item.id}' }
        set.name = '$.body'";
    env.write_job(&(params.to_owned() + &format_job(&simulator, "", processor)));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&["--param", "stream=true", "--param", "temperature=0.75"])
        .await
        .assert_exit_code(0);
    let expected = [1, 2, 3].map(|id| format!(r#"{{"t":0.75,"zip":"10","s":[true],"id":{id}}}"#));
    assert_eq!(env.fetch_texts("SELECT name FROM scores").await, expected);
    assert_eq!(simulator.counts().calls, 3);
}

async fn a_form_is_sent_url_encoded(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    let json_settings = "path = '/echo'\nheaders.Content-Type = 'application/x-www-form-urlencoded'\nbody.To = '${item.id}'";
    env.write_job(&format_job(&simulator, "", json_settings));
    env.run_job(&[])
        .await
        .assert_exit_code(2)
        .assert_error_code("http_form_content_type_with_body");

    let form_settings =
        "path = '/echo'\nform = { To = '+1555${item.id}', Body = 'a&b' }\nset.name = '$[*]'";
    env.write_job(&format_job(&simulator, "", form_settings));
    env.run_job(&[]).await.assert_exit_code(0);
    let expected = [1, 2, 3]
        .map(|id| format!(r#"["application/x-www-form-urlencoded","To=%2B1555{id}&Body=a%26b"]"#));
    assert_eq!(env.fetch_texts("SELECT name FROM scores").await, expected);
    assert_eq!(simulator.counts().calls, 3);
}

async fn a_partial_batch_fails_only_the_items_without_a_result(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    let processor = "path = '/batch'\nbody = ['${item.id}']\nset.score = '$.score'
        batch = { size = 3, results = '$.results', index = '$.index' }";
    env.write_job(&format_job(&simulator, "", processor));
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2, 0, 1]);
    assert_eq!(list_scores(&env).await, ["1 37", "3 111"]);
    assert_eq!(simulator.counts().calls, 1);
}

async fn check_shows_a_masked_request_and_sends_nothing(mut env: TestEnvironment) {
    let simulator = start_api(&mut env).await;
    env.set_variable(SECRET_VARIABLE, "a+b/\"Xq7marker");
    let processor = "path = '/echo/${item.id}'
        query.key = '${secrets.scoring_key}'
        headers.Authorization = 'Bearer ${secrets.scoring_key}'
        body = { id = '${item.id}', token = '${secrets.scoring_key}' }";
    env.write_job(&format_job(&simulator, "", processor));
    let check_output = env.run_command(&["check", "job.toml"]).await.assert_exit_code(0);
    let check_output = check_output
        .assert_output_contains(&format!(
            "POST {}/conventions/echo/1?key=[secret]\n",
            simulator.url()
        ))
        .assert_output_contains("authorization: Bearer [secret]\n")
        .assert_output_contains(r#"{"id":1,"token":"[secret]"}"#);
    assert!(!format!("{check_output:?}").contains("Xq7marker"), "{check_output:?}");
    assert_eq!(simulator.counts().calls, 0);
}

async fn a_response_string_is_stored_in_a_json_column(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 3, Behaviour::default()).await;
    env.execute_sql(r#"UPDATE customers SET name = CASE id WHEN 1 THEN '서울' WHEN 2 THEN '{"a":1}' ELSE '{"a":' END"#).await;
    let job = chunkline_tests::scoring::build_scoring_job(&simulator.url(), "", "skip_limit = 1");
    env.write_job(&job.replace(
        r#""scores" }"#,
        r#""documents", columns = { name = "json", score = "integer" } }"#,
    ));
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2, 0, 1]);
    assert_eq!(env.fetch_texts("SELECT name FROM documents").await, [r#""서울""#, r#"{"a":1}"#]);
}
