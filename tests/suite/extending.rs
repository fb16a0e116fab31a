//! User-defined logic: the unmodified examples, and the `command` processor on several consumers.

use chunkline_simulator::{Behaviour, KEY, Simulator};
use chunkline_tests::{
    DatabaseKind, Process, TestEnvironment, TransportKind, on_each, scoring, wait_until,
};

use crate::fixtures::get_only_run_id;
use crate::manual::read_repository_file;

on_each!([fleet = Postgres + Rabbit, standalone = Sqlite + Memory]:
    the_python_example_splits_amounts_exactly,
    a_command_that_cannot_start_fails_the_run_and_no_item,
    a_command_gets_no_secret_and_no_url,
);

/// Writes a job whose single item is processed by the command `it`.
fn write_one_item_job(env: &TestEnvironment) {
    env.write_file("in.csv", "name\na\n");
    env.write_job(
        "[[steps]]\nname = 'step'\nsource = { type = 'file', path = 'in.csv', header = true }
         processors = [{ type = 'command', name = 'it', set = { said = 'text' } }]
         sink = { type = 'sql', table = 'said' }",
    );
}

#[tokio::test]
async fn the_rust_example_runs_on_the_consumers_that_have_its_processor() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    env.set_variable(scoring::SECRET_VARIABLE, KEY);
    let simulator =
        Simulator::start(Behaviour { missing_ids: [20, 290].into(), ..Behaviour::default() });
    let simulator = simulator.await.unwrap();
    env.write_job(&read_repository_file("examples/rust/scores.toml"));
    let api_parameter = format!("api={}", simulator.url());
    env.run_job(&["--param", &api_parameter])
        .await
        .assert_exit_code(2)
        .assert_output_contains("unknown type");

    let start_process =
        |arguments: &[&str]| Process::start(env.build_command("my-batch").args(arguments));
    let start_run = || start_process(&["run", "job.toml", "--json", "--param", &api_parameter]);
    let (default_consumers, producer) = (env.start_consumers(1).await, start_run());
    default_consumers[0].wait_for_log("unknown type `score`").await;
    assert_eq!(simulator.counts().calls, 0);

    let _custom_consumers = [start_process(&["consumer"]), start_process(&["consumer"])];
    let unfiltered_count = (1..=300).filter(|id| id * 37 % 1000 >= 500).count() as u64;
    producer.wait_for_exit().await.assert_exit_code(3).assert_item_counts([
        unfiltered_count - 2,
        300 - unfiltered_count,
        2,
    ]);
    simulator.update_behaviour(|behaviour| behaviour.missing_ids.clear());
    start_run().wait_for_exit().await.assert_exit_code(0).assert_item_counts([
        unfiltered_count,
        300 - unfiltered_count,
        0,
    ]);
    let expected = "SELECT n || ' ' || n * 37 % 1000 FROM generate_series(1, 300) n WHERE n * 37 % 1000 >= 500";
    env.assert_same_rows("SELECT id || ' ' || score FROM scores", expected).await;
    assert_eq!(simulator.requests().len(), 300);
}

#[tokio::test]
async fn a_custom_sink_writes_each_row_of_a_partitioned_source_once_despite_a_crash() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let job = read_repository_file("examples/rust/squares.toml");
    env.write_job(&job);
    let start_process = |arguments: &[&str], crash_point: &str| {
        let mut command = env.build_command("my-archive");
        Process::start(command.args(arguments).env("CHUNKLINE_CRASH_AT", crash_point))
    };
    let read_rows = || {
        let files = env.directory().join("squares").read_dir().unwrap();
        let mut rows: Vec<_> =
            files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect();
        rows.sort();
        rows
    };
    start_process(&["check", "job.toml"], "")
        .wait_for_exit()
        .await
        .assert_exit_code(0)
        .assert_output_contains("an unknown number of items, in chunks that consumers read");

    // The producer's in-process consumer crashes after it has written files, and before their chunk is completed.
    start_process(&["run", "job.toml", "--broker", ""], "before-commit")
        .wait_for_exit()
        .await
        .assert_crashed_at("before-commit");
    assert!(!read_rows().is_empty());
    assert_eq!(env.count_rows("chunkline_completions").await, 0);

    env.write_job(&job.replace("path = \"squares\"", "path = \"other\""));
    start_process(&["run", "job.toml"], "")
        .wait_for_exit()
        .await
        .assert_exit_code(2)
        .assert_output_contains("its sink was the directory");

    env.write_job(&job);
    let (default_consumers, producer) =
        (env.start_consumers(1).await, start_process(&["run", "job.toml", "--json"], ""));
    default_consumers[0].wait_for_log("unknown type").await;
    let _custom_consumers = [start_process(&["consumer"], ""), start_process(&["consumer"], "")];
    producer.wait_for_exit().await.assert_exit_code(0).assert_item_counts([50, 0, 0]);
    let mut expected: Vec<_> =
        (1..=50).map(|number| format!("{number} {}", number * number)).collect();
    expected.sort();
    assert_eq!(read_rows(), expected);
}

async fn the_python_example_splits_amounts_exactly(mut env: TestEnvironment) {
    env.allow_command("INSTALMENTS", &read_repository_file("examples/python/instalments.py"));
    env.write_file("orders.csv", read_repository_file("examples/python/orders.csv"));
    env.write_job(&read_repository_file("examples/python/instalments.toml"));
    let _consumers = env.start_consumers(2).await;
    let run_id = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2, 1, 1]).run_id();
    assert_eq!(
        env.fetch_texts("SELECT customer || ' ' || due_on || ' ' || amount FROM instalments").await,
        [
            "Zoë 2026-12-24 33.33",
            "Zoë 2026-12-31 33.33",
            "Zoë 2027-01-07 33.34",
            "김민준 2026-03-25 12345678901234567.89"
        ]
    );
    env.run_command(&["failures", &run_id])
        .await
        .assert_output_contains("an order cannot be paid in 0 weeks");
}

async fn a_command_that_cannot_start_fails_the_run_and_no_item(mut env: TestEnvironment) {
    env.allow_command("IT", "import not_installed");
    write_one_item_job(&env);
    let _consumers = env.start_consumers(1).await;
    let run = env.run_job(&[]).await.assert_exit_code(1).assert_item_counts([0, 0, 0]);
    run.assert_output_contains("the command `it` cannot start")
        .assert_output_contains("No module named 'not_installed'");
}

async fn a_command_gets_no_secret_and_no_url(mut env: TestEnvironment) {
    let script = "import json, os\nid = json.loads(input())['id']\n\
                  print('my key is', os.environ['OWN_KEY'], file=os.sys.stderr)\n\
                  print(json.dumps({'id': id, 'rows': [{'said': name} for name in os.environ]}))";
    env.allow_command("IT", script);
    for variable in ["CHUNKLINE_SECRET_KEY", "PGPASSWORD", "OWN_KEY"] {
        env.set_variable(variable, "hunter22");
    }
    env.set_variable("CHUNKLINE_PASS_ENV", "OWN_KEY");
    write_one_item_job(&env);
    let consumers = env.start_consumers(1).await;
    assert!(!env.run_job(&[]).await.assert_exit_code(0).stderr.contains("hunter22"));
    for consumer in consumers {
        consumer.wait_for_log("the command `it` wrote to stderr: my key is [secret]").await;
    }
    // Python sets its own locale.
    let names = env.fetch_texts("SELECT said FROM said WHERE said <> 'LC_CTYPE'").await;
    assert_eq!(names, ["OWN_KEY", "PYTHONIOENCODING", "PYTHONUNBUFFERED"]);
}

#[tokio::test]
async fn only_a_command_that_the_operator_allows_is_run() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    write_one_item_job(&env);
    env.run_job(&["--broker", ""])
        .await
        .assert_exit_code(2)
        .assert_output_contains("add --command 'it=PROGRAM ARGS'");

    let (_default_consumer, producer) = (env.start_consumers(1).await, env.start_run(&[]));
    producer.wait_for_log("the command `it` is not allowed here").await;
    let script = "import json\nopen('ran', 'w')\nprint(json.dumps({'id': json.loads(input())['id'], 'rows': [{}]}))";
    env.allow_command("IT", script);
    env.run_command(&["check", "job.toml", "--broker", ""])
        .await
        .assert_exit_code(0)
        .assert_output_contains("before any call");
    assert!(!env.directory().join("ran").exists());

    let flag = format!("it={}", env.get_variable("CHUNKLINE_COMMAND_IT"));
    let mut command = env.build_command("chunkline-consumer");
    let _allowing_consumer =
        Process::start(command.env_remove("CHUNKLINE_COMMAND_IT").args(["--command", &flag]));
    producer.wait_for_exit().await.assert_exit_code(0).assert_item_counts([1, 0, 0]);
}

/// The command's program and its child process hang while sharing a file lock, which is released only when both have
/// exited. The program responds to its item once the file `proceed` exists, since a pause waits for that response.
#[tokio::test]
async fn no_process_outlives_a_pause_or_a_killed_consumer() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let script = "import fcntl, json, os, sys, time\nlock = open('lock')\nfcntl.flock(lock, fcntl.LOCK_EX)\n\
                  if not os.fork(): time.sleep(600)\nprint('hanging', file=sys.stderr)\n\
                  while not os.path.exists('proceed'): time.sleep(0.02)\nos.remove('proceed')\n\
                  print(json.dumps({'id': json.loads(input())['id'], 'error': 'no'}))\ntime.sleep(600)";
    env.allow_command("IT", script);
    let lock_path = env.write_file("lock", "");
    let is_lock_released = async || std::fs::File::open(&lock_path).unwrap().try_lock().is_ok();
    write_one_item_job(&env);

    for is_killed in [false, true] {
        let (consumer, producer) = (env.start_consumers(1).await.remove(0), env.start_run(&[]));
        consumer.wait_for_log("hanging").await;
        assert!(!is_lock_released().await);
        if is_killed {
            consumer.kill();
        } else {
            env.run_command(&["pause", &get_only_run_id(&env).await]).await.assert_exit_code(0);
            producer.wait_for_exit().await.assert_exit_code(4);
            env.write_file("proceed", "");
        }
        wait_until("the program and its child have exited", is_lock_released).await;
    }
}

#[tokio::test]
async fn the_committed_schema_is_current_and_a_custom_schema_has_its_settings() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    let printed_schema = env.run_command(&["schema"]).await.assert_exit_code(0).stdout;
    assert!(
        printed_schema == read_repository_file("docs/job.schema.json"),
        "the job file's settings have changed; run `cargo run -- schema > docs/job.schema.json`"
    );
    let custom_schema =
        Process::start(env.build_command("my-batch").arg("schema")).wait_for_exit().await.json();
    let score_settings =
        custom_schema["definitions"]["processor"]["oneOf"].as_array().unwrap().iter();
    let score_settings = score_settings
        .map(|entry| &entry["properties"])
        .find(|entry| entry["type"]["const"] == "score");
    assert_eq!(
        score_settings.unwrap()["least"]["description"],
        "Items with a lower score are filtered out."
    );
}
