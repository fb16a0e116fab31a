//! With `--log-format json`, all of standard error is JSON.

use serde_json::{Value, json};

use super::*;

pub fn parse_lines(log: &str) -> Vec<Value> {
    let parse_line =
        |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error} in {line}"));
    log.lines().map(parse_line).collect()
}

fn find_line(log: &str, text: &str) -> Value {
    let matching_line =
        parse_lines(log).into_iter().find(|line| line["message"].as_str().unwrap().contains(text));
    matching_line.unwrap_or_else(|| panic!("{text:?} is not in:\n{log}"))
}

#[tokio::test]
async fn a_line_has_its_run_step_and_chunk_as_fields() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    prepare_chunked_copy(&env, 1).await;
    // A sequence is not rolled back, so only the first commit fails.
    env
        .execute_sql(
            "CREATE SEQUENCE tries;
             CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql AS
                 $$ BEGIN IF nextval('tries') = 1 THEN RAISE deadlock_detected; END IF; RETURN NEW; END $$;
             CREATE TRIGGER fail_once BEFORE INSERT ON dst FOR EACH ROW EXECUTE FUNCTION fail_once()",
        )
        .await;
    env.set_variable("CHUNKLINE_LOG_FORMAT", "json");
    let producer = env.start_run(&[]);
    producer.wait_for_log("no consumer is on the queue").await;
    let consumer = env.start_consumers(1).await.remove(0);
    let output = producer.wait_for_exit().await.assert_exit_code(0);

    let (job_name, run_id) = (&env.name, output.run_id());
    let get_fields =
        |line: Value| json!(["level", "job", "run", "step", "chunk"].map(|name| &line[name]));
    for (log, text, expected) in [
        (&output.stderr, "starting run", json!(["info", job_name, run_id, null, null])),
        (&output.stderr, "no consumer", json!(["info", job_name, run_id, "copy", null])),
        (&consumer.read_log(), "serving run", json!(["info", job_name, run_id, "copy", null])),
        (&consumer.read_log(), "cannot commit yet", json!(["warn", job_name, run_id, "copy", 1])),
    ] {
        assert_eq!(get_fields(find_line(log, text)), expected, "{text}");
    }
}

#[tokio::test]
async fn a_usage_error_is_one_line_of_json_at_any_level() {
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.write_job("not \"toml\" http://host:80");
    env.set_variable("CHUNKLINE_LOG", "off");
    let producer = env.run_job(&["--log-format", "json"]).await;
    let consumer = env.start_consumer(&["--log-format", "json"]).wait_for_exit().await;
    for output in [producer, consumer] {
        let [line] = parse_lines(&output.assert_exit_code(2).stderr).try_into().unwrap();
        assert_eq!(line["level"], "error");
    }
}
