//! Aggregates that are pushed down to the database equal those that are computed in process from the same rows.

use std::collections::BTreeMap;

use chunkline_core::item::{Aggregation, Group, Value};
use chunkline_job::AggregateSettings;
use chunkline_tests::{DatabaseKind, TransportKind};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_pushdown_result_equals_the_grouping_of_its_items,
    unsupported_aggregations_are_not_pushed_down,
);

fn build_aggregation(
    env: &TestEnvironment,
    source: &Arc<dyn Source>,
    settings: &str,
) -> Aggregation {
    let job = build_job(env, "table = 't'", &format!("processors = [{{ {settings} }}]"));
    AggregateSettings::build_aggregation(
        &job.steps[0].as_chunk_step().unwrap().processors[0],
        source.columns(),
    )
    .unwrap()
}

async fn push_down_aggregate(
    source: &Arc<dyn Source>,
    bounds: &Bounds,
    aggregation: &Aggregation,
) -> Option<Vec<Group>> {
    Some(
        source
            .as_pushdown()
            .unwrap()
            .push_down_aggregate(bounds, aggregation)
            .await
            .unwrap()?
            .groups,
    )
}

/// Merges `groups` as a sink would, and formats the measures as text, so that decimal scales are compared.
fn merge_groups(
    aggregation: &Aggregation,
    groups: Vec<Group>,
) -> BTreeMap<String, (Vec<String>, u64)> {
    let mut totals = BTreeMap::new();
    for group in groups {
        let (measures, row_count) = totals
            .entry(format!("{:?}", group.key))
            .or_insert((vec![Value::Null; group.measures.len()], 0));
        *row_count += group.row_count;
        for ((total, value), measure) in
            measures.iter_mut().zip(&group.measures).zip(&aggregation.measures)
        {
            measure.merge.apply(total, value);
        }
    }
    let format_measures = |measures: Vec<Value>| measures.iter().map(Value::to_string).collect();
    totals
        .into_iter()
        .map(|(key, (measures, row_count))| (key, (format_measures(measures), row_count)))
        .collect()
}

async fn a_pushdown_result_equals_the_grouping_of_its_items(env: TestEnvironment) {
    let (case_insensitive_type, large_integer, decimal_sum_setting) = match env.database_kind {
        DatabaseKind::Sqlite => ("TEXT COLLATE NOCASE", "4000000000000", ""),
        DatabaseKind::Mysql => {
            ("VARCHAR(9) COLLATE utf8mb4_general_ci", "9223372036854775807", ", amount = 'amount'")
        }
        DatabaseKind::Postgres => {
            env.execute_sql("CREATE EXTENSION citext").await;
            ("citext", "9223372036854775807", ", amount = 'amount'")
        }
    };
    let columns: [(&str, &str, &[&str]); 8] = [
        ("word", case_insensitive_type, &["'a'", "'A'", "'a '", "''", "'날'"]),
        ("doc", "JSON", &["'{\"a\": 1}'", "'{\"a\":1}'", "'[]'"]),
        ("day", "DATE", &["'2026-03-25'", "'1999-12-31'"]),
        ("hit", "BOOLEAN", &["true", "false"]),
        ("small", "SMALLINT", &["32767", "-3", "0"]),
        ("big", "BIGINT", &[large_integer, "-1", "7"]),
        ("ratio", "REAL", &["0.5", "-0.25", "1024"]),
        (
            "amount",
            if env.database_kind == DatabaseKind::Mysql { "DECIMAL(40,3)" } else { "NUMERIC" },
            &["0.10", "-0.005", "12345678901234567890123.45", "0"],
        ),
    ];
    let mut rng = StdRng::seed_from_u64(5);
    let rows = Vec::from_iter((-150..150).map(|id| {
        let values = columns.map(|(.., values)| match rng.random_ratio(1, 4) {
            true => "NULL",
            false => values.choose(&mut rng).unwrap(),
        });
        format!("({id}, {})", values.join(", "))
    }));
    let column_definitions = columns.map(|(name, kind, _)| format!("{name} {kind}")).join(", ");
    env.execute_sql(&format!("CREATE TABLE t (id BIGINT PRIMARY KEY, {column_definitions})")).await;
    env.execute_sql(&format!("INSERT INTO t VALUES {}", rows.join(", "))).await;

    let source = open_source(&env, "table = 't'").await;
    let extra_max_settings =
        if decimal_sum_setting.is_empty() { "" } else { ", latest = 'day', most = 'amount'" };
    for keys in ["'word'", "'doc'", "['day', 'hit']", "['ratio', 'small', 'word']", "'id'"] {
        let settings = format!(
            "group_by = {keys}, count = 'n', min = {{ least = 'small', low = 'ratio' }}, max = {{ top = 'big'{extra_max_settings} }}, \
             sum = {{ hits = 'hit', smalls = 'small', bigs = 'big', ratios = 'ratio'{decimal_sum_setting} }}"
        );
        let aggregation = build_aggregation(&env, &source, &settings);
        for remainder in 0..4 {
            let bounds = Bounds::Range {
                after: Some(rng.random_range(-160..0).into()),
                through: Some(rng.random_range(10..160).into()),
                residue: (remainder < 3).then_some(ModuloPartition { modulo: 3, remainder }),
            };
            let items = read_items(&source, bounds.clone()).await;
            let rows = Vec::from_iter(items.into_iter().map(|item| item.row.unwrap()));
            rows.iter().for_each(|row| aggregation.validate_row(row).unwrap());
            assert_eq!(
                merge_groups(
                    &aggregation,
                    push_down_aggregate(&source, &bounds, &aggregation).await.unwrap()
                ),
                merge_groups(&aggregation, aggregation.group_rows(&rows).0),
                "by {keys} in {bounds:?}"
            );
        }
    }
}

async fn unsupported_aggregations_are_not_pushed_down(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE t (id BIGINT PRIMARY KEY, k TEXT, n BIGINT, f DOUBLE PRECISION, d NUMERIC, day DATE)").await;
    let source = open_source(&env, "table = 't'").await;
    let cases: &[_] = match env.database_kind {
        DatabaseKind::Postgres => &[
            ("min", "f", "'NaN'"),
            ("max", "f", "'-Infinity'"),
            ("sum", "f", "1e308"),
            ("min", "d", "'NaN'"),
            ("min", "day", "'infinity'"),
        ],
        DatabaseKind::Mysql => &[("sum", "f", "1e308"), ("max", "day", "'0000-00-00'")],
        DatabaseKind::Sqlite => &[
            ("min", "n", "'many'"),
            ("sum", "n", "2.5"),
            ("sum", "n", "9223372036854775807"),
            ("sum", "f", "x'00'"),
            ("min", "f", "9e999"),
        ],
    };
    for (function, column, invalid_value) in cases {
        let valid_value = if *column == "day" { "'2026-03-25'" } else { "1" };
        let insert_prefix = format!("INSERT INTO t (id, {column}) VALUES");
        let settings = format!("group_by = 'k', {function} = {{ x = '{column}' }}");
        let aggregation = build_aggregation(&env, &source, &settings);
        env.execute_sql(&format!("DELETE FROM t; {insert_prefix} (1, {valid_value})")).await;
        assert_eq!(
            push_down_aggregate(&source, &build_full_range(), &aggregation).await.unwrap().len(),
            1
        );
        env.execute_sql(&format!("{insert_prefix} (2, {invalid_value}), (3, {invalid_value})"))
            .await;
        assert_eq!(
            push_down_aggregate(&source, &build_full_range(), &aggregation).await,
            None,
            "{function} of {invalid_value}"
        );
    }

    create_copy_tables(&env, 10_001).await;
    let source = open_source(&env, "table = 'src'").await;
    let count_by_name = build_aggregation(&env, &source, "group_by = 'name', count = 'n'");
    assert_eq!(push_down_aggregate(&source, &build_full_range(), &count_by_name).await, None);
    let all_but_first_row = Bounds::range(Some(10.into()), None);
    assert_eq!(
        push_down_aggregate(&source, &all_but_first_row, &count_by_name).await.unwrap().len(),
        10_000
    );

    let deleting_source = open_source(&env, "table = 'src', incremental = { by = 'delete' }").await;
    assert!(
        deleting_source
            .as_pushdown()
            .unwrap()
            .check_pushdown(&count_by_name)
            .unwrap()
            .contains("deleted")
    );
    assert_eq!(
        push_down_aggregate(&deleting_source, &all_but_first_row, &count_by_name).await,
        None
    );
}

#[tokio::test]
async fn decimal_sums_are_not_pushed_down_to_sqlite() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.execute_sql("CREATE TABLE t (id INTEGER PRIMARY KEY, k TEXT, amount DECIMAL TEXT)").await;
    let source = open_source(&env, "table = 't'").await;
    let sum = build_aggregation(&env, &source, "group_by = 'k', sum = { total = 'amount' }");
    let reason = source.as_pushdown().unwrap().check_pushdown(&sum).unwrap();
    assert_eq!(reason, "SQLite has no decimal type to compute `amount` in");
}
