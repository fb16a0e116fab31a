//! Classifies each parameter by the settings that use it, which determine whether it identifies a run or a cursor.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex::Regex;
use toml::{Table, Value};

/// `${params.name}`, or `:name` where it is not a cast.
static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\$\{params\.([^}]+)\}|(?:^|[^:]):(\w+)").expect("a valid pattern")
});

#[derive(Debug, Default)]
pub(crate) struct ParameterUsage {
    /// The parameters that are referenced at least once, and only in settings that change a run's speed or limits.
    pub tuning_params: BTreeSet<String>,
    /// For each step, the parameters that select its items or its sink, and so identify its incremental cursor.
    pub selecting_params: Vec<BTreeSet<String>>,
}

/// One reference to a parameter, and the key path of the setting that contains it, without array indexes.
struct Reference<'a> {
    name: &'a str,
    path: Vec<&'a str>,
}

impl ParameterUsage {
    pub fn analyze(document: &Table) -> Self {
        let mut references = Vec::new();
        for (key, value) in document {
            collect_references(value, &mut vec![key], &mut references);
        }
        let mut tuning_names: BTreeSet<_> =
            references.iter().map(|reference| reference.name).collect();
        // An input of a computed parameter is a tuning parameter only if the computed one is.
        loop {
            let is_identifying = |reference: &&Reference<'_>| match reference.path[..] {
                ["params", computed_name, ..] => !tuning_names.contains(computed_name),
                ref path => !is_tuning_setting(path),
            };
            let mut identifying_names =
                references.iter().filter(is_identifying).map(|reference| reference.name);
            let Some(name) = identifying_names.find(|name| tuning_names.contains(name)) else {
                break;
            };
            tuning_names.remove(name);
        }
        let steps = document.get("steps").and_then(Value::as_array).into_iter().flatten();
        Self {
            tuning_params: tuning_names.into_iter().map(str::to_owned).collect(),
            selecting_params: steps.map(|step| find_selecting_params(step, document)).collect(),
        }
    }
}

fn is_tuning_setting(path: &[&str]) -> bool {
    matches!(
        path,
        [
            "apis",
            _,
            "rate"
                | "cost_rate"
                | "quota"
                | "budget"
                | "cache_ttl"
                | "max_concurrency"
                | "timeout"
                | "attempts"
                | "max_wait",
            ..
        ] | ["steps", "chunk_size" | "skip_limit"]
            | ["steps", "processors", "timeout" | "processes"]
            | ["steps", "processors", "batch", "size"]
            | ["steps", "source", "partition", ..]
            | ["steps", "source", "incremental", "lag" | "look_back" | "overlap"]
    )
}

/// Returns the parameters that `step` references in its source, the source's API, its filters, and each sink's
/// destination and `when` condition. Tuning settings are excluded. Runs that differ in these parameters would lose
/// items if they shared a cursor.
fn find_selecting_params(step: &Value, document: &Table) -> BTreeSet<String> {
    let processors = step.get("processors").and_then(Value::as_array).into_iter().flatten();
    let filters = processors
        .filter(|processor| processor.get("type").and_then(Value::as_str) == Some("filter"));
    let sinks = step.get("sinks").and_then(Value::as_array).into_iter().flatten();
    let sink_settings = sinks
        .chain(step.get("sink"))
        .flat_map(|sink| ["table", "url", "collection", "when"].map(|name| sink.get(name)))
        .flatten();
    let mut references = Vec::new();
    for value in step.get("source").into_iter().chain(filters).chain(sink_settings) {
        collect_references(value, &mut vec!["steps", "source"], &mut references);
    }
    if let Some(name) = step.get("source").and_then(|source| source.get("api")?.as_str())
        && let Some(api) = document.get("apis").and_then(|apis| apis.get(name))
    {
        collect_references(api, &mut vec!["apis", name], &mut references);
    }
    let selecting_references =
        references.iter().filter(|reference| !is_tuning_setting(&reference.path));
    selecting_references.map(|reference| reference.name.to_owned()).collect()
}

fn collect_references<'a>(
    value: &'a Value,
    path: &mut Vec<&'a str>,
    references: &mut Vec<Reference<'a>>,
) {
    match value {
        Value::String(text) => {
            references.extend(REFERENCE.captures_iter(text).filter_map(|captures| {
                Some(Reference {
                    name: captures.get(1).or(captures.get(2))?.as_str(),
                    path: path.clone(),
                })
            }))
        }
        Value::Array(values) => {
            values.iter().for_each(|value| collect_references(value, path, references))
        }
        Value::Table(table) => {
            for (key, value) in table {
                path.push(key);
                collect_references(value, path, references);
                path.pop();
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parameter_is_classified_by_all_of_its_uses() {
        let text = r#"
            params = { base = {}, size = { compute = ":base * 2" }, seed = {}, day = { compute = ":seed" } }
            apis.a = { base_url = "${params.url}", rate = ["${params.rate}/s"], quota = { per_day = "${params.both}" } }
            [[steps]]
            chunk_size = "${params.size}"
            source = { query = "SELECT x::rate FROM t WHERE d = :day", incremental = { lag = "${params.lag}" } }
            processors = [{ type = "filter", keep = "r = :region" }, { type = "map", set = { b = ":both" } }]"#;
        let usage = ParameterUsage::analyze(&text.parse().unwrap());
        assert_eq!(Vec::from_iter(&usage.tuning_params), ["base", "lag", "rate", "size"]);
        assert_eq!(Vec::from_iter(&usage.selecting_params[0]), ["day", "region"]);
    }
}
