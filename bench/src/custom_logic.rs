//! A user's Python script and Rust source, each compared with the same work without Chunkline.

use std::fs::File;
use std::process::{Command, Stdio};

use chunkline_tests::{DatabaseKind, Process, TestEnvironment, TransportKind};

use crate::checksum::compute_checksum;
use crate::orders::{assert_copied, create_orders_environment, create_orders_table, time_psql};
use crate::timing::{REDUCED_ROUND_COUNT, compute_medians, time_command, time_future, time_run};
use crate::{Figure, Scale};

const COMMAND_ITEM_COUNT: u64 = 500_000;
const SOURCE_ROW_COUNT: u64 = 2_000_000;

/// Does minimal work, so that Chunkline's overhead is measurable.
const SCRIPT: &str = r#"import json, sys
for line in sys.stdin:
    request = json.loads(line)
    rows = [{"shout": request["item"]["customer"].upper()}]
    sys.stdout.write(json.dumps({"id": request["id"], "rows": rows}) + "\n")
"#;

pub async fn run(scale: Scale) -> Vec<Figure> {
    vec![
        measure_command(scale.apply_to(COMMAND_ITEM_COUNT)).await,
        measure_source(scale.apply_to(SOURCE_ROW_COUNT)).await,
    ]
}

async fn measure_command(item_count: u64) -> Figure {
    let mut env = create_orders_environment(item_count).await;
    env.allow_command("SHOUT", SCRIPT);
    env.write_job(
        "[[steps]]\nname = 'shout'\nsource = { type = 'sql', table = 'src' }
         processors = [{ type = 'command', name = 'shout', set = { shout = 'text' } }]
         sink = { type = 'sql', table = 'dst' }",
    );
    let requests_path = env.directory().join("requests.jsonl");
    let query = "SELECT json_build_object('id', id, 'item', src) FROM src";
    time_psql(&env, &format!("\\copy ({query}) TO '{}'", requests_path.display()));
    let _consumers = env.start_consumers(2).await;

    let mut rounds = Vec::new();
    for _ in 0..REDUCED_ROUND_COUNT {
        let mut python = Command::new("python3");
        python.arg(env.directory().join("script.py"));
        let baseline_seconds =
            time_command(python.stdin(File::open(&requests_path).unwrap()).stdout(Stdio::null()));
        create_orders_table(&env, "dst").await;
        env.execute_sql("ALTER TABLE dst ADD shout text").await;
        rounds.push([time_run(&env), baseline_seconds]);
        assert_copied(&env, item_count).await;
        assert_eq!(
            env.count_rows("dst WHERE shout = upper(customer)").await,
            item_count.cast_signed()
        );
    }
    let [chunkline_seconds, baseline_seconds] = compute_medians(&rounds);
    Figure::new(
        format!(
            "command: {chunkline_seconds:.2} s, ratio to the script's {baseline_seconds:.2} s on a file"
        ),
        chunkline_seconds / baseline_seconds,
    )
}

async fn measure_source(row_count: u64) -> Figure {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    env.write_job(&format!(
        "[[steps]]\nname = 'count'\nsource = {{ type = 'numbers', up_to = {row_count} }}
         sink = {{ type = 'sql', table = 'dst' }}"
    ));
    let start_process =
        |arguments: &[&str]| Process::start(env.build_command("my-batch").args(arguments));
    let consumers = [start_process(&["consumer"]), start_process(&["consumer"])];
    for consumer in &consumers {
        consumer.wait_for_log("is ready").await;
    }

    let reset_sql =
        "DROP TABLE IF EXISTS dst; CREATE TABLE dst (id bigint PRIMARY KEY); CHECKPOINT";
    let mut rounds = Vec::new();
    for _ in 0..REDUCED_ROUND_COUNT {
        env.execute_sql(reset_sql).await;
        let baseline_seconds = time_future(
            env.execute_sql(&format!("INSERT INTO dst SELECT generate_series(1, {row_count})")),
        )
        .await;
        let expected = compute_checksum(&env, "dst").await;
        env.execute_sql(reset_sql).await;
        let (output, usage) = start_process(&["run", "job.toml", "--again"]).wait_and_measure();
        output.assert_exit_code(0);
        assert_eq!(compute_checksum(&env, "dst").await, expected);
        rounds.push([usage.seconds, baseline_seconds]);
    }
    let [chunkline_seconds, baseline_seconds] = compute_medians(&rounds);
    Figure::new(
        format!(
            "Rust source: {chunkline_seconds:.2} s, ratio to the statement's {baseline_seconds:.2} s"
        ),
        chunkline_seconds / baseline_seconds,
    )
}
