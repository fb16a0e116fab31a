//! Tests with real Python subprocesses, both correct and faulty.

use chunkline_connector::commands::Commands;
use chunkline_connector::{Connectors, Harness};
use chunkline_core::error::Class;
use chunkline_core::item::Value;

use super::*;

/// Builds a script that runs `body` for each request, with the variables `line`, `id`, `item` and `n` (a field of
/// `item`). `body` calls `respond` to write a response.
fn build_script(body: &str) -> String {
    let body = body.lines().map(|line| format!("    {}\n", line.trim_start())).collect::<String>();
    format!(
        "import json, os, sys, time\n\
         def respond(**fields): print(json.dumps(dict(id=id) | fields))\n\
         for line in sys.stdin:\n    \
             id, item, *_ = json.loads(line).values()\n    \
             n = item.get('n')\n{body}"
    )
}

async fn run_program(
    command_line: &str,
    settings: &str,
    columns: &[(&str, Type)],
    rows: Vec<Row>,
) -> Result<Vec<Outcome>> {
    let mut commands = Commands::default();
    commands.allow_command("it", command_line, &[])?;
    let harness = Harness::new(crate::register(Connectors::default()).with_commands(commands))
        .api("fast", "attempts = 2\nrules = [{ when = 'status = 200', action = 'fail_run' }]")
        .api("priced", "budget.cost = 5");
    harness
        .process(&format!("{{ type = 'command', name = 'it', {settings} }}"), columns, rows)
        .await
}

async fn run_script(
    script: &str,
    settings: &str,
    columns: &[(&str, Type)],
    rows: Vec<Row>,
) -> Result<Vec<Outcome>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script).unwrap();
    run_program(&format!("python3 -S '{}'", file.path().display()), settings, columns, rows).await
}

const DOUBLING_SETTINGS: &str = "set = { twice = 'integer' }";
const RESPOND_STATEMENT: &str = "respond(rows=[{'twice': 2 * n}])";

async fn run_on_numbers(script: &str, settings: &str, row_count: i64) -> Result<Vec<Outcome>> {
    run_script(
        script,
        settings,
        &[("n", Type::Integer)],
        (0..row_count).map(|n| vec![n.into()]).collect(),
    )
    .await
}

/// Asserts that `failing_numbers` were rejected with `expected_message`, and that every other number was doubled.
#[track_caller]
fn assert_only_rejected(outcomes: &[Outcome], failing_numbers: &[i64], expected_message: &str) {
    for (outcome, n) in outcomes.iter().zip(0..) {
        match outcome {
            Outcome::Reject(message) if failing_numbers.contains(&n) => {
                assert!(message.contains(expected_message), "{message}")
            }
            _ if failing_numbers.contains(&n) => {
                panic!("expected a rejection for {n}, got {outcome:?}")
            }
            _ => assert_eq!(*outcome, Outcome::Expand(vec![vec![n.into(), (2 * n).into()]])),
        }
    }
}

#[tokio::test]
async fn an_item_is_kept_filtered_expanded_or_rejected() {
    let script = build_script(
        "respond(error='too many') if n == 3 else respond(rows=[{'twice': k} for k in range(n)])",
    );
    let build_outcome =
        |n: i64| Outcome::Expand((0..n).map(|k| vec![n.into(), k.into()]).collect());
    let expected = vec![
        build_outcome(0),
        build_outcome(1),
        build_outcome(2),
        Outcome::Reject("too many".into()),
    ];
    assert_eq!(run_on_numbers(&script, DOUBLING_SETTINGS, 4).await, Ok(expected));
}

#[tokio::test]
async fn echoed_and_unmodified_values_keep_their_type() {
    for (kind, text) in [
        (Type::Bool, "true"),
        (Type::Integer, "-9223372036854775808"),
        (Type::Float, "0.30000000000000004"),
        (Type::Float, "-Infinity"),
        (Type::Decimal, "12345678901234567890.1000"),
        (Type::Text, "날 \"1\"\n\r\\ \u{2028}😀"),
        (Type::Bytes, "\\x00ff"),
        (Type::Date, "2026-03-25"),
        (Type::Time, "14:30:00.000001"),
        (Type::Timestamp, "2026-03-25 14:30:00.25"),
        (Type::Instant, "2026-03-25 14:30:00.25+09"),
        (Type::Uuid, "123e4567-e89b-12d3-a456-426614174000"),
        (Type::Json, "{\"a\": [1, \"x\"]}"),
        (Type::Json, "\"text\""),
    ] {
        let value = Value::parse(text, kind).unwrap();
        let document = Value::Json("[1.00000000000000000001,\n2]".into());
        let rows = [value, Value::Null].map(|value| vec![value, document.clone()]);
        let script = build_script("respond(rows=[{'echo': item['it']}])");
        let columns = [("it", kind), ("document", Type::Json)];
        let outcomes =
            run_script(&script, &format!("set.echo = '{kind}'"), &columns, rows.to_vec()).await;
        let expected = rows.map(|row| Outcome::Expand(vec![[&row[..], &row[..1]].concat()]));
        assert_eq!(format!("{:?}", outcomes.unwrap()), format!("{expected:?}"));
    }
}

#[tokio::test]
async fn only_the_chosen_fields_are_sent() {
    let script = build_script("respond(rows=[{'b': ' '.join(item)}])");
    let columns = [("a", Type::Text), ("b", Type::Text)];
    let outcomes = run_script(
        &script,
        "fields = ['A'], set.b = 'text'",
        &columns,
        vec![vec!["x".into(), "y".into()]],
    );
    assert_eq!(outcomes.await, Ok(vec![Outcome::Expand(vec![vec!["x".into(), "A".into()]])]));
}

#[tokio::test]
async fn data_larger_than_the_pipe_buffer_is_exchanged_in_any_order() {
    let script = "import json, sys\n\
        rest = b''\n\
        while data := sys.stdin.buffer.read1():\n    \
            *lines, rest = (rest + data).split(b'\\n')\n    \
            for q in map(json.loads, reversed(lines)):\n        \
                print(json.dumps({'id': q['id'], 'rows': [{'twice': 2 * q['item']['n']}]}))";
    assert_only_rejected(
        &run_on_numbers(script, DOUBLING_SETTINGS, 20_000).await.unwrap(),
        &[],
        "",
    );
}

#[tokio::test]
async fn a_fault_fails_only_the_items_that_cause_it() {
    for (fault, error_message) in [
        ("1 / 0", "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("sys.exit()", "exit status: 0"),
        (
            "print('debugging')",
            "not a JSON object with an `id` (logs go to standard error): debugging",
        ),
        ("id = n", "does not have the `id` of a pending request"),
        ("sys.stdout.write('x' * 20_000_000)", "a line of over 16 MiB"),
        (RESPOND_STATEMENT, "responded twice to one item"),
        ("respond(); continue", "either `rows` or `error`"),
        ("respond(retry='busy'); continue", "only if the processor has an `api`"),
        ("respond(rows=7); continue", "not a list of objects"),
        ("respond(rows=[{'twise': 1}]); continue", "did you mean `twice`"),
        ("respond(rows=[{'twice': 1.5}]); continue", "would be rounded"),
        ("respond(rows=[{}] * 4_000_000); continue", "limit of 256 MiB"),
    ] {
        let script = build_script(&format!("if n in (0, 41): {fault}\n{RESPOND_STATEMENT}"));
        assert_only_rejected(
            &run_on_numbers(&script, DOUBLING_SETTINGS, 60).await.unwrap(),
            &[0, 41],
            error_message,
        );
    }
}

#[tokio::test]
async fn a_timeout_fails_only_its_item() {
    let script = build_script(&format!("if n == 5: time.sleep(600)\n{RESPOND_STATEMENT}"));
    let outcomes =
        run_on_numbers(&script, &format!("{DOUBLING_SETTINGS}, timeout = '5s'"), 9).await.unwrap();
    assert_only_rejected(&outcomes, &[5], "timed out after 5s");
}

#[tokio::test]
async fn a_program_that_exits_periodically_fails_no_item() {
    let script = format!(
        "seen = 0\n{}",
        build_script(&format!("seen += 1\nif seen == 20: os._exit(1)\n{RESPOND_STATEMENT}"))
    );
    assert_only_rejected(&run_on_numbers(&script, DOUBLING_SETTINGS, 50).await.unwrap(), &[], "");
}

#[tokio::test]
async fn consecutive_failures_reject_the_rest_of_the_chunk() {
    for (program, settings, attempted_count) in
        [("sh -c 'read line'", "", 50), ("sleep 600", "timeout = '50ms'", 3)]
    {
        let outcomes = run_program(program, settings, &[], vec![Row::new(); 1000]).await.unwrap();
        let is_unattempted = |outcome: &&Outcome| matches!(outcome, Outcome::Reject(error_message) if error_message.starts_with("not attempted"));
        assert_eq!(outcomes.iter().filter(is_unattempted).count(), 1000 - attempted_count);
    }
}

#[tokio::test]
async fn a_program_that_cannot_start_fails_the_run() {
    for (program, error_message) in [
        ("/no/such/program", "/no/such/program: No such file"),
        (
            "sh -c 'echo no such module >&2; exit 3'",
            "(exit status: 3); last lines of stderr: no such module",
        ),
        ("sh -c 'echo Welcome; cat'", "wrote to standard output before any request: Welcome"),
    ] {
        let error = run_program(program, "", &[], vec![Row::new()]).await.unwrap_err();
        let message = error.to_string();
        assert!(
            message.starts_with("the command `it` cannot start") && message.contains(error_message),
            "{error}"
        );
        assert_eq!(error.class(), Class::Fatal);
    }
}

const API_SETTINGS: &str = "api = 'fast', processes = 1, set = { twice = 'integer' }";

#[tokio::test]
async fn with_an_api_a_fault_fails_only_its_item() {
    for (fault, expected_message) in [
        ("1 / 0", "ZeroDivisionError"),
        ("print('debugging')", "not a JSON object with an `id`"),
        ("id = n", "does not have the `id` of a pending request"),
        ("respond(error='invalid key'); continue", "invalid key"),
        ("respond(retry='busy'); continue", "busy (attempt 2 of 2 at the API fast)"),
        ("respond(); continue", "either `rows` or `error`"),
        ("respond(rows=[{'twise': 1}]); continue", "did you mean `twice`"),
    ] {
        let script = build_script(&format!("if n == 2: {fault}\n{RESPOND_STATEMENT}"));
        assert_only_rejected(
            &run_on_numbers(&script, API_SETTINGS, 5).await.unwrap(),
            &[2],
            expected_message,
        );
    }
}

#[tokio::test]
async fn with_an_api_a_program_that_exits_between_items_fails_no_item() {
    let script = build_script(&format!("{RESPOND_STATEMENT}\nbreak"));
    assert_only_rejected(&run_on_numbers(&script, API_SETTINGS, 3).await.unwrap(), &[], "");
}

#[tokio::test]
async fn with_an_api_a_second_response_fails_the_run() {
    let script = build_script(&format!("{RESPOND_STATEMENT}\n{RESPOND_STATEMENT}"));
    assert_eq!(run_on_numbers(&script, API_SETTINGS, 3).await.unwrap_err().class(), Class::Fatal);
}

#[tokio::test]
async fn with_an_api_a_program_must_start_and_read_its_input() {
    for (program, timeout) in [
        ("/no/such/program", "60s"),
        ("false", "60s"),
        ("echo Welcome", "60s"),
        ("sleep 600", "50ms"),
    ] {
        let settings = format!("api = 'fast', timeout = '{timeout}'");
        let error = run_program(program, &settings, &[], vec![Row::new()]).await.unwrap_err();
        assert_eq!(error.code(), Some("command_start_failed"), "{program}: {error}");
    }
}

#[tokio::test]
async fn an_api_that_limits_costs_is_rejected() {
    let error = run_program("cat", "api = 'priced'", &[], Vec::new()).await.unwrap_err();
    assert_eq!(error.code(), Some("command_cost_unsupported"));
}
