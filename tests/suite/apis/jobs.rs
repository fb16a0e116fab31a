//! End-to-end jobs with the `http` processor, including the shipped jobs.

use chunkline_simulator::{Behaviour, KEY, Simulator, compute_embedding};
use chunkline_tests::scoring::{assert_scored_exactly_once, build_scoring_job, start_simulator};
use chunkline_tests::{TestEnvironment, on_each};
use serde_json::Value;

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    each_item_is_requested_exactly_once,
    the_open_meteo_job_writes_each_citys_weather,
    a_rejected_batch_is_split_to_find_its_bad_item,
);

async fn each_item_is_requested_exactly_once(mut env: TestEnvironment) {
    let simulator = start_simulator(&mut env, 300, Behaviour::default()).await;
    env.write_job(&build_scoring_job(&simulator.url(), "rate = '200/s'", "skip_limit = '1%'"));
    let _consumers = env.start_consumers(3).await;
    assert_scored_exactly_once(&env, env.run_job(&[]).await).await;
    assert_eq!(simulator.counts().calls, 300);
}

async fn the_open_meteo_job_writes_each_citys_weather(env: TestEnvironment) {
    let cities = include_str!("../../jobs/world-cities.csv");
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    env.write_job(include_str!("../../jobs/open-meteo.toml"));
    env.write_file("world-cities.csv", cities);
    let _consumers = env.start_consumers(3).await;
    let city_count = cities.lines().skip(1).count() as u64;
    let api_parameter = format!("api={}", simulator.url());
    env.run_job(&["--param", &api_parameter])
        .await
        .assert_exit_code(0)
        .assert_item_counts([city_count, 0, 0]);

    assert_eq!((simulator.counts().calls, simulator.counts().succeeded), (city_count, city_count));
    let valid_rows_clause =
        "current_weather WHERE time_utc IS NOT NULL AND temperature_c BETWEEN -60 AND 60
        AND humidity_pct BETWEEN 1 AND 100 AND precipitation_mm >= 0 AND wind_speed_kmh > 0";
    assert_eq!(env.count_rows(valid_rows_clause).await as u64, city_count);
}

async fn a_rejected_batch_is_split_to_find_its_bad_item(mut env: TestEnvironment) {
    // The API rejects the whole batch if one text is empty.
    let build_text =
        |id: i64| if id == 100 { String::new() } else { format!("a \"text\", № {id}") };
    let rows: Vec<_> = (1..=192).map(|id| format!("({id}, '{}')", build_text(id))).collect();
    env.execute_sql("CREATE TABLE documents (id BIGINT PRIMARY KEY, text TEXT)").await;
    env.execute_sql(&format!("INSERT INTO documents VALUES {}", rows.join(", "))).await;
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    env.set_variable("CHUNKLINE_SECRET_EMBEDDINGS_KEY", KEY);
    env.write_job(
        r#"params.api = {}
           apis.embeddings = { base_url = "${params.api}", cost_rate = "1000000/min" }

           [[steps]]
           name = "embed"
           skip_limit = "1%"
           source = { type = "sql", table = "documents" }
           sink = { type = "sql", table = "embeddings", columns = { embedding = "json" } }

           [[steps.processors]]
           type = "http"
           api = "embeddings"
           idempotent = true
           path = "/v1/embeddings"
           headers = { Authorization = "Bearer ${secrets.embeddings_key}" }
           body = { model = "small", input = ["${item.text}"] }
           batch = { size = 64, results = "$.data", index = "$.index" }
           cost = "length(text) / 4 + 1"
           usage = "$.usage.total_tokens"
           set = { embedding = "$.embedding" }"#,
    );
    let _consumers = env.start_consumers(3).await;
    let api_parameter = format!("api={}", simulator.url());
    let run = env
        .run_job(&["--param", &api_parameter])
        .await
        .assert_exit_code(3)
        .assert_item_counts([191, 0, 1]);

    let failures = env.run_command(&["failures", &run.run_id(), "--json"]).await;
    assert_eq!(failures.assert_output_contains("input cannot be empty").json()[0]["item"], "100");
    assert_eq!(simulator.counts().calls, 3 + 12);
    let sql = "SELECT id, CAST(embedding AS TEXT) FROM embeddings ORDER BY id";
    let actual: Vec<(i64, String)> = env.database.fetch(sql, &[]).await.unwrap();
    let actual = actual.iter().map(|(id, json)| (*id, json.parse::<Value>().unwrap()));
    let expected =
        (1..=192).filter(|id| *id != 100).map(|id| (id, compute_embedding(&build_text(id)).into()));
    assert_eq!(Vec::from_iter(actual), Vec::from_iter(expected));
}
