//! Validates the manual's TOML examples with `chunkline check`.
//!
//! Most are fragments, and `check` stops at the first table or file that is missing. So each source, processor,
//! sink and task is checked in a separate job, against a table that has one column for each word in the example.

use std::collections::BTreeSet;

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};
use regex::Regex;
use toml::{Table, Value, toml};

use super::{Page, list_pages};

/// Errors that occur after the settings are parsed, and concern resources that an example assumes to exist.
const IGNORED_ERRORS: [&str; 12] = [
    "there is no table",
    "no such table",
    "No such file",
    "CHUNKLINE_SECRET_",
    "CHUNKLINE_COMMAND_",
    // Types of the example program, whose job the `extending` tests run.
    "unknown type `numbers`",
    "unknown type `score`",
    "unknown type `squares`",
    "unknown type `directory`",
    // Caused by the placeholders for a parameter's value and for the sink after an aggregate.
    "\"1\" is not a",
    "[aggregate_needs_accumulate]",
    // The placeholder source has a field for each word, including the names in `returning`.
    "[returning_field_duplicate]",
];

const STEP_PARTS: [&str; 6] = ["source", "processors", "sink", "sinks", "sql", "export"];

/// Converts an array of tables, a single table or `None` to a list of tables.
fn to_tables(value: Option<Value>) -> Vec<Table> {
    match value {
        Some(Value::Table(table)) => vec![table],
        Some(list) => list.try_into().unwrap(),
        None => Vec::new(),
    }
}

/// Converts `example` to a job. If it has no job or step keys, its settings are merged into the last entry (such as the
/// sink) of the first step of `first_job`, the page's first example.
fn to_job(mut example: Table, first_job: Option<&Table>) -> Table {
    if ["steps", "apis", "params", "not_secret"].iter().any(|key| example.contains_key(*key)) {
        let steps = to_tables(example.remove("steps"));
        example.insert("steps".into(), steps.into());
        return example;
    }
    if STEP_PARTS.iter().any(|part| example.contains_key(*part)) {
        return to_job(toml! { steps = example }, None);
    }
    let mut job = first_job.expect("a page starts with more than a few settings").clone();
    let step = job["steps"][0].as_table_mut().unwrap();
    let mut part = step.iter_mut().last().unwrap().1;
    if part.is_array() {
        part = &mut part[0];
    }
    part.as_table_mut().unwrap().extend(example);
    job
}

/// Returns a complete step for each source, processor and sink of `step`, each with the step's other settings.
fn split_step(mut step: Table) -> Vec<Table> {
    step.entry("name").or_insert("example".into());
    if !["source", "processors", "sink", "sinks"].iter().any(|part| step.contains_key(*part)) {
        return vec![step];
    }
    let sources = to_tables(step.remove("source")).into_iter().map(|mut source| {
        // Replaces the URL, so that no server that an example names is contacted.
        if let Some(url) = source.get_mut("url") {
            *url = "${secrets.url}".into();
        }
        toml! { source = source }
    });
    let processors = to_tables(step.remove("processors"));
    let processors = processors.into_iter().map(|processor| toml! { processors = [processor] });
    let sinks = to_tables(step.remove("sink")).into_iter().map(|sink| toml! { sink = sink });
    // The sinks of a list depend on each other, so they are checked together.
    let sink_list = step.remove("sinks").map(|sinks| toml! { sinks = sinks });
    step.extend(toml! {
        source = { type = "sql", table = "words", key = "example_key" }
        sink = { type = "sql", table = "results" }
    });
    let parts = sources.chain(processors).chain(sinks).chain(sink_list);
    let build_step = |part: Table| {
        let mut step = step.clone();
        if part.contains_key("sinks") {
            step.remove("sink");
        }
        step.into_iter().chain(part).collect()
    };
    parts.map(build_step).collect()
}

fn find_captures(pattern: &str, text: &str) -> BTreeSet<String> {
    let pattern = Regex::new(pattern).unwrap();
    pattern.captures_iter(text).map(|captures| captures[1].to_owned()).collect()
}

/// Adds a name to `job`, and declares the parameters and APIs that it uses without a value.
fn add_missing_declarations(job: &mut Table) {
    let text = job.to_string();
    job.entry("name").or_insert("example".into());
    let mut declare_names = |section: &str, names: BTreeSet<String>, value: Table| {
        let section = job.entry(section).or_insert(Table::new().into()).as_table_mut().unwrap();
        for name in names {
            if section.get(&name).is_none_or(|declaration| *declaration == Table::new().into()) {
                section.insert(name, value.clone().into());
            }
        }
    };
    declare_names(
        "params",
        find_captures(r"(?:\$\{params\.|[ (]:)(\w+)", &text),
        toml! { default = "1" },
    );
    declare_names(
        "apis",
        find_captures(r#"api = "(\w+)""#, &text),
        toml! { base_url = "http://127.0.0.1" },
    );
}

/// Returns the errors that `chunkline check` reports for `job`, except `IGNORED_ERRORS`.
async fn collect_check_errors(mut job: Table) -> Vec<String> {
    add_missing_declarations(&mut job);
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    // `kma_forecast` reads two fields without naming them.
    let words = find_captures(r"\b([a-z]\w*)", &format!("nx ny {job}").to_lowercase());
    let columns: String = words.iter().map(|word| format!(", \"{word}\"")).collect();
    env.execute_sql(&format!("CREATE TABLE words (example_key INTEGER PRIMARY KEY{columns})"))
        .await;

    let mut steps = to_tables(job.remove("steps"));
    if steps.is_empty() {
        steps.push(toml! { sql = "SELECT 1" });
    }
    let mut errors = Vec::new();
    for step in steps.into_iter().flat_map(split_step) {
        job.insert("steps".into(), vec![step].into());
        env.write_file("job.toml", job.to_string());
        let output = env.run_command(&["check", "job.toml"]).await;
        let is_ignored =
            IGNORED_ERRORS.iter().any(|ignored_error| output.stderr.contains(ignored_error));
        if output.code != Some(0) && !is_ignored {
            errors.push(output.stderr);
        }
    }
    errors
}

#[tokio::test]
async fn every_example_is_valid() {
    let (mut errors, mut checked_count) = (String::new(), 0);
    for page in list_pages() {
        let mut first_job = None;
        for example in
            Page::load(&page).examples.iter().filter(|example| example.language == "toml")
        {
            let location = format!("{}, {}", page.display(), example.heading);
            let table: Table = example.text.parse().expect(&location);
            let is_cargo_manifest = table.contains_key("dependencies");
            if !is_cargo_manifest {
                let job = to_job(table, first_job.as_ref());
                first_job.get_or_insert(job.clone());
                errors.extend(
                    collect_check_errors(job)
                        .await
                        .iter()
                        .map(|error| format!("{location}: {error}\n")),
                );
                checked_count += 1;
            }
        }
    }
    assert!(errors.is_empty(), "{errors}");
    assert!(checked_count > 0);
}

#[tokio::test]
async fn an_error_in_any_part_is_detected() {
    let example = toml! {
        source = { type = "file", path = "missing.csv", typs = {} }
        processors = [{ type = "filter", keep = "amount >" }, { type = "mop" }]
        sink = { type = "sql", table = "missing", mode = "upsert" }
    };
    assert_eq!(collect_check_errors(to_job(example, None)).await.len(), 4);
}
