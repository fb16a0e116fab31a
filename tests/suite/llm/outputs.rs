//! Mapping a model's output to fields and columns, and handling unusable output.

use chunkline_simulator::Behaviour;
use chunkline_tests::tickets::{
    LABEL_OUTPUT, assert_labelled, build_labelling_job, start_llm_simulator,
};
use chunkline_tests::{DatabaseKind, TestEnvironment, on_each};

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    output_types_become_the_columns_of_a_created_table,
);

on_each!([sqlite = Sqlite + Memory]:
    unusable_openai_output_is_retried_and_then_fails_its_item,
    unusable_anthropic_output_is_retried_and_then_fails_its_item,
    plain_text_output_is_stored_in_one_field,
    invalid_settings_are_rejected_before_any_call,
    the_classify_job_writes_a_topic_for_each_ticket,
);

async fn output_types_become_the_columns_of_a_created_table(mut env: TestEnvironment) {
    let simulator = start_llm_simulator(&mut env, 2, Behaviour::default()).await;
    env.execute_sql("UPDATE tickets SET body = CASE id WHEN 1 THEN 'odd' ELSE 'even' END").await;
    let output = "[steps.processors.output]
        n = { type = 'integer', nullable = true, description = 'A count' }
        f = 'float'
        b = 'boolean'
        d = 'date'
        tags = { type = 'array', items = 'text' }
        o = { type = 'object', fields = { n = 'decimal' } }";
    env.write_job(&build_labelling_job(&simulator, "openai", "", output));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);

    for condition in ["id = 1 AND n = 3 AND f = 0.75 AND NOT b", "id = 2 AND n IS NULL AND b"] {
        assert_eq!(
            env.count_rows(&format!("labels WHERE {condition} AND d = '2027-01-02'")).await,
            1
        );
    }
    let condition = match env.database_kind {
        DatabaseKind::Postgres => r#"tags[2] = 'a "b", \c' AND o ->> 'n' = '0.75'"#,
        _ => r#"tags = '["a \"b\", \\c","a \"b\", \\c"]' AND o = '{"n":0.75}'"#,
    };
    assert_eq!(env.count_rows(&format!("labels WHERE {condition}")).await, 1);
}

async fn assert_unusable_output_fails(mut env: TestEnvironment, provider: &str) {
    let simulator = start_llm_simulator(&mut env, 10, Behaviour::default()).await;
    env.execute_sql(
        "UPDATE tickets SET body = CASE id WHEN 1 THEN '[refuse]' WHEN 2 THEN '[truncate]' WHEN 3 THEN '[invalid]'
         WHEN 4 THEN NULL WHEN 5 THEN '[invalid once]' ELSE body END",
    )
    .await;
    env.write_job(&build_labelling_job(&simulator, provider, "cache_ttl = '1h'", LABEL_OUTPUT));
    let run_output = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([6, 0, 4]);
    assert_labelled(&env, "id >= 5").await;
    let counts = simulator.counts();
    assert_eq!(counts.calls, 3 * 3 + 2 + 5);
    // Without a price, the cost is the number of tokens.
    let token_count = (counts.tokens.input + counts.tokens.output) as f64;
    assert_eq!(run_output.json()["steps"][0]["api_cost"], token_count);

    let failures = env.run_command(&["failures", &run_output.run_id(), "--json"]).await.json();
    for (index, cause) in ["refused", "truncated", "invalid", "null"].into_iter().enumerate() {
        assert!(failures[index].to_string().contains(cause), "{failures}");
    }
    // Only valid outputs are cached, so a new run repeats only the calls whose output was unusable.
    env.run_job(&["--again"]).await.assert_exit_code(3).assert_item_counts([6, 0, 4]);
    assert_eq!(simulator.counts().calls - counts.calls, 3 * 3);
}

async fn unusable_openai_output_is_retried_and_then_fails_its_item(env: TestEnvironment) {
    assert_unusable_output_fails(env, "openai").await;
}

async fn unusable_anthropic_output_is_retried_and_then_fails_its_item(env: TestEnvironment) {
    assert_unusable_output_fails(env, "anthropic").await;
}

async fn plain_text_output_is_stored_in_one_field(mut env: TestEnvironment) {
    let simulator = start_llm_simulator(&mut env, 5, Behaviour::default()).await;
    env.execute_sql("UPDATE tickets SET body = '[truncate]' WHERE id = 1").await;
    let settings = "field = 'reply'
        output_attempts = 1
        temperature = 0
        max_tokens_field = 'max_tokens'
        overhead_tokens = 20
        extra_body = { seed = 7 }";
    env.write_job(&build_labelling_job(&simulator, "openai", "", settings));
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([4, 0, 1]);
    env.assert_same_rows(
        "SELECT reply FROM labels",
        "SELECT upper(body) FROM tickets WHERE id > 1",
    )
    .await;
    assert_eq!(simulator.counts().calls, 5);
    let request: serde_json::Value = simulator.requests().pop_first().unwrap().0.parse().unwrap();
    assert_eq!(
        [&request["max_tokens"], &request["seed"], &request["temperature"]]
            .map(|value| value.as_f64()),
        [Some(50.0), Some(7.0), Some(0.0)]
    );
}

async fn invalid_settings_are_rejected_before_any_call(mut env: TestEnvironment) {
    let simulator = start_llm_simulator(&mut env, 1, Behaviour::default()).await;
    for settings in [
        "output = {}",
        "output = { n = 'number' }",
        "output = { n = 'array' }",
        "output = { n = 'text' }\nfield = 'reply'",
        "extra_body = { n = 2 }",
        "extra_body = { user = '${item.id}' }",
        "price = { input = -1, output = 1 }",
    ] {
        env.write_job(&build_labelling_job(&simulator, "openai", "", settings));
        env.run_job(&[]).await.assert_exit_code(2);
    }
    assert_eq!(simulator.counts().calls, 0);
}

async fn the_classify_job_writes_a_topic_for_each_ticket(mut env: TestEnvironment) {
    let simulator = start_llm_simulator(&mut env, 40, Behaviour::default()).await;
    env.write_job(include_str!("../../jobs/classify.toml"));
    let api_parameter = format!("api={}", simulator.url());
    env.run_job(&["--param", &api_parameter])
        .await
        .assert_exit_code(0)
        .assert_item_counts([40, 0, 0]);
    let topic_expression = "CASE length(body) % 4 WHEN 0 THEN 'account' WHEN 1 THEN 'billing' WHEN 2 THEN 'defect' ELSE 'question' END";
    env.assert_same_rows(
        "SELECT id || topic || priority FROM ticket_topics",
        &format!("SELECT id || {topic_expression} || (length(body) % 3 + 1) FROM tickets"),
    )
    .await;
}
