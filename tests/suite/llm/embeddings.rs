//! Tests the bundled job that keeps a table's embeddings up to date, with each embedding column type.

use chunkline_simulator::{Behaviour, KEY, Simulator, compute_embedding};
use chunkline_tests::{DatabaseKind, ProcessOutput, Server, TestEnvironment, on_each};

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    each_run_embeds_only_new_and_changed_rows,
);

on_each!([sqlite = Sqlite + Memory]:
    a_wrong_dimension_count_fails_the_run_at_once,
    a_corrected_dimension_count_repeats_no_call,
    a_batch_is_split_to_fit_the_cost_rate,
);

const JOB: &str = include_str!("../../jobs/embeddings.toml");

async fn set_up_embedding_job(env: &mut TestEnvironment, document_count: i64) -> Simulator {
    let time_type = match env.database_kind {
        DatabaseKind::Mysql => "TIMESTAMP(6)",
        _ => "TIMESTAMPTZ",
    };
    let format_row = |id| format!("({id}, 'text № {id}', '2026-01-01 00:00:00+00:00')");
    let rows: Vec<_> = (1..=document_count).map(format_row).collect();
    env.execute_sql(&format!(
        "CREATE TABLE documents (id BIGINT PRIMARY KEY, text TEXT, updated_at {time_type});
         INSERT INTO documents VALUES {}",
        rows.join(", ")
    ))
    .await;
    env.set_variable("CHUNKLINE_SECRET_EMBEDDINGS_KEY", KEY);
    env.write_job(JOB);
    Simulator::start(Behaviour::default()).await.unwrap()
}

async fn run_job(env: &TestEnvironment, simulator: &Simulator, dimensions: u32) -> ProcessOutput {
    let parameters = [format!("api={}", simulator.url()), format!("dimensions={dimensions}")];
    env.run_job(&["--param", &parameters[0], "--param", &parameters[1]]).await
}

async fn assert_embedded(env: &TestEnvironment) {
    let sql =
        "SELECT text, '' || CAST(embedding AS CHAR(200)) FROM documents JOIN embeddings USING (id)";
    let rows: Vec<(String, String)> = env.fetch_rows(sql).await.unwrap();
    assert_eq!(rows.len() as i64, env.count_rows("documents").await);
    for (text, vector) in rows {
        let numbers = vector.trim_matches(['[', ']', '{', '}', ' ']).split(',');
        let actual: Vec<f64> = numbers.map(|number| number.parse().unwrap()).collect();
        assert_eq!(actual, compute_embedding(&text));
    }
}

async fn get_column_type(env: &TestEnvironment) -> Vec<String> {
    env.fetch_texts(
        "SELECT format_type(atttypid, atttypmod) FROM pg_attribute
         WHERE attrelid = 'embeddings'::regclass AND attname = 'embedding'",
    )
    .await
}

async fn each_run_embeds_only_new_and_changed_rows(mut env: TestEnvironment) {
    let simulator = set_up_embedding_job(&mut env, 100).await;
    let _consumers = env.start_consumers(2).await;
    run_job(&env, &simulator, 8).await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
    assert_embedded(&env).await;
    assert_eq!(simulator.counts().calls, 2);
    if env.database_kind == DatabaseKind::Postgres {
        assert_eq!(get_column_type(&env).await, ["real[]"]);
    }

    env.execute_sql(
        "UPDATE documents SET text = 'changed', updated_at = '2026-01-01 00:01:00+00:00' WHERE id = 7;
         INSERT INTO documents VALUES (101, 'added', '2026-01-01 00:01:00+00:00')",
    )
    .await;
    run_job(&env, &simulator, 8).await.assert_exit_code(0);
    assert_embedded(&env).await;
    let sent_text_count: u64 = (simulator.requests().iter())
        .map(|(request, history)| history.calls * request.matches('№').count() as u64)
        .sum();
    assert_eq!(sent_text_count, 100);
}

#[tokio::test]
async fn with_pgvector_the_created_column_is_a_vector() {
    let server = Server::start_postgres().await;
    let mut env = TestEnvironment::with_servers(Some(&server), None).await;
    env.execute_sql("CREATE EXTENSION vector").await;
    let simulator = set_up_embedding_job(&mut env, 20).await;
    let _consumers = env.start_consumers(1).await;
    run_job(&env, &simulator, 8).await.assert_exit_code(0);
    assert_eq!(get_column_type(&env).await, ["vector(8)"]);
    assert_embedded(&env).await;

    env.execute_sql("UPDATE documents SET text = 'changed', updated_at = now() WHERE id = 7").await;
    run_job(&env, &simulator, 8).await.assert_exit_code(0);
    let query = format!("{:?}", compute_embedding("changed"));
    let sql = format!("SELECT id::text FROM embeddings ORDER BY embedding <=> '{query}' LIMIT 1");
    assert_eq!(env.fetch_texts(&sql).await, ["7"]);

    for column_type in ["halfvec(8)", "text"] {
        env.execute_sql(&format!(
            "ALTER TABLE embeddings ALTER embedding TYPE {column_type};
             UPDATE documents SET text = '{column_type}', updated_at = now() WHERE id = 7"
        ))
        .await;
        run_job(&env, &simulator, 8).await.assert_exit_code(0);
        assert_embedded(&env).await;
    }
}

async fn a_wrong_dimension_count_fails_the_run_at_once(mut env: TestEnvironment) {
    let simulator = set_up_embedding_job(&mut env, 200).await;
    let output = run_job(&env, &simulator, 9).await;
    output.assert_exit_code(1).assert_error_code("api_fatal_response");
    assert_eq!(env.count_rows("embeddings").await, 0);
    assert!(simulator.counts().calls <= 2);
}

async fn a_corrected_dimension_count_repeats_no_call(mut env: TestEnvironment) {
    let simulator = set_up_embedding_job(&mut env, 10).await;
    let dimensions = compute_embedding("").len() as u32;
    env.write_job(&JOB.replace("\"${params.dimensions}\"", "\"1${params.dimensions}\""));
    run_job(&env, &simulator, dimensions).await.assert_error_code("api_fatal_response");
    env.write_job(JOB);
    run_job(&env, &simulator, dimensions).await.assert_exit_code(0);
    assert_embedded(&env).await;
    assert_eq!(simulator.counts().calls, 1);
}

async fn a_batch_is_split_to_fit_the_cost_rate(mut env: TestEnvironment) {
    let simulator = set_up_embedding_job(&mut env, 64).await;
    env.write_job(&JOB.replace("[apis.embeddings]", "[apis.embeddings]\ncost_rate = '600/s'"));
    run_job(&env, &simulator, 8).await.assert_exit_code(0);
    assert_embedded(&env).await;
    assert_eq!(simulator.counts().calls, 2);
}
