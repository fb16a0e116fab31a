//! The `sql` source's capabilities beyond a plain read: range boundaries, aggregate pushdown and incremental reads.

mod incremental;
mod keyless;
mod markers;
mod pushdown;
mod replicas;

use std::sync::Arc;

use chunkline_connector::source::{self, PinnedSchema, Source};
use chunkline_core::bounds::{Bounds, ModuloPartition};
use chunkline_core::error::Result;
use chunkline_core::item::Key;
use chunkline_core::secret::{Secret, Secrets};
use chunkline_core::window::TimeWindow;
use chunkline_job::{Job, JobFile};
use chunkline_tests::{DatabaseKind, TestEnvironment, on_each};

use crate::fixtures::source::{build_full_range, read_items};
use crate::fixtures::{build_copy_job, create_copy_tables};

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    ranges_are_balanced_for_any_key_distribution,
    modulo_partitions_cover_negative_keys_too,
    a_step_may_not_insert_into_the_table_that_it_reads,
);

/// Builds a job with one step. `source` holds the settings of its `sql` source, and `step_settings` any other lines of
/// the step.
fn build_job(env: &TestEnvironment, source: &str, step_settings: &str) -> Job {
    let text = format!(
        "name = 'test'\ntime_zone = 'UTC'\n[[steps]]\nname = 'read'\nsource = {{ type = 'sql', {source} }}\nsink = {{}}\n{step_settings}"
    );
    Job::new(JobFile { path: env.directory().join("job.toml"), text }, &[]).unwrap()
}

/// Opens the source with the settings `source`. The secret `other` is set to `url`.
async fn open_source_at(
    env: &TestEnvironment,
    url: &str,
    source: &str,
    window: Option<TimeWindow>,
) -> Result<Arc<dyn Source>> {
    let secrets = Secrets::Static([("other".to_owned(), Secret::new(url))].into());
    let (job, schema) = (
        build_job(env, source, ""),
        PinnedSchema { window: window.map(source::Window::Time), columns: None },
    );
    let chunk_step = job.steps[0].as_chunk_step().unwrap();
    let source = source::open(
        chunkline_sql::register(chunkline_connector::Connectors::default()).sources(),
        &job,
        chunk_step,
        &env.database,
        &secrets,
        schema,
    )
    .await?;
    source.check().await.map(|()| source)
}

async fn open_source(env: &TestEnvironment, source: &str) -> Arc<dyn Source> {
    open_source_at(env, "", source, None).await.unwrap()
}

async fn assert_rejected(env: &TestEnvironment, source: &str, reason: &str) {
    let error = open_source_at(env, "", source, None).await.err().expect(source).to_string();
    assert!(error.contains(reason), "{error}");
}

async fn read_keys(source: &Arc<dyn Source>, bounds: Bounds) -> Vec<Key> {
    read_items(source, bounds).await.into_iter().map(|item| item.key).collect()
}

async fn ranges_are_balanced_for_any_key_distribution(env: TestEnvironment) {
    create_copy_tables(&env, 250).await;
    env
        .execute_sql(
            "CREATE TABLE keyed AS
             SELECT CASE WHEN id < 2000 THEN id - 1000 ELSE id * id * id END AS skewed,
                    CASE WHEN id % 20 = 0 THEN 'É''' ELSE 'e' END || id AS word, id % 3 AS part FROM src",
        )
        .await;
    for key in ["'skewed'", "'word'", "['part', 'word']"] {
        let source =
            open_source(&env, &format!("table = 'keyed', key = {key}, partition = 'range'")).await;
        let (mut after, mut ranges, mut all_keys) = (None, Vec::new(), Vec::new());
        while let Some(boundary) =
            source.as_partitioned().unwrap().get_next_boundary(after.as_ref(), 100).await.unwrap()
        {
            let range_keys =
                read_keys(&source, Bounds::range(after.replace(boundary.through), after.clone()))
                    .await;
            ranges.push((range_keys.len(), boundary.is_last));
            all_keys.extend(range_keys);
        }
        assert_eq!(ranges, [(100, false), (100, false), (50, true)], "by {key}");
        assert_eq!(all_keys, read_keys(&source, build_full_range()).await);
    }
}

async fn modulo_partitions_cover_negative_keys_too(env: TestEnvironment) {
    let numbers = [i64::MIN + 1, -7, -6, -5, -1, 0, 1, 2, 3, i64::MAX];
    env.execute_sql("CREATE TABLE t (id BIGINT PRIMARY KEY, name TEXT)").await;
    for number in numbers {
        env.execute_sql(&format!("INSERT INTO t VALUES ({number}, 'n{number}')")).await;
    }
    let source = open_source(&env, "table = 't', partition = { modulo = 3 }").await;
    for remainder in 0..3 {
        let residue = Some(ModuloPartition { modulo: 3, remainder });
        let expected =
            numbers.into_iter().filter(|number| number.rem_euclid(3) == i64::from(remainder));
        assert_eq!(
            read_keys(&source, Bounds::Range { after: None, through: None, residue }).await,
            Vec::from_iter(expected.map(Key::from))
        );
    }
    for key in ["'name'", "['id', 'name']"] {
        let source = format!("table = 't', key = {key}, partition = {{ modulo = 3 }}");
        assert_rejected(&env, &source, "one integer").await;
    }
}

async fn a_step_may_not_insert_into_the_table_that_it_reads(env: TestEnvironment) {
    create_copy_tables(&env, 3).await;
    let source_table_alias = if env.database_kind == DatabaseKind::Mysql {
        format!("{}.src", env.name)
    } else {
        "SRC".to_owned()
    };
    let step = "[[steps]]\nname = 'loop'\nsource = { type = 'sql', table = 'src' }
                processors = [{ type = 'map', set = { name = 'upper(name)' } }]";
    env.write_job(&format!("{step}\nsink = {{ type = 'sql', table = '{source_table_alias}' }}"));
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("sink_is_source");

    env.execute_sql(
        "CREATE VIEW near AS SELECT * FROM dst; CREATE VIEW far AS SELECT id, name FROM near",
    )
    .await;
    for (source, exit_code) in [
        ("table = 'far'", 2),
        ("query = 'SELECT id, name FROM dst WHERE id > :n'", 2),
        ("query = 'WITH a AS (SELECT far.* FROM src JOIN far USING (id)) SELECT * FROM a'", 2),
        ("query = 'SELECT * FROM src UNION SELECT * FROM (SELECT * FROM far) AS a'", 2),
        ("query = 'SELECT * FROM src WHERE id NOT IN (SELECT id FROM dst)'", 0),
        ("query = 'SELECT src.* FROM src LEFT JOIN far USING (id) WHERE far.id IS NULL'", 0),
        ("query = 'WITH dst AS (SELECT * FROM src) SELECT * FROM dst'", 0),
    ] {
        let copy_job =
            build_copy_job("").replace("table = \"src\"", &format!("{source}, key = 'id'"));
        env.write_job(&format!("params = {{ n = {{ default = 1 }} }}\n{copy_job}"));
        let output = env.run_command(&["check", "job.toml"]).await.assert_exit_code(exit_code);
        assert_eq!(output.stderr.contains("[sink_is_source]"), exit_code == 2, "{source}");
    }
    env.write_job(&format!(
        "{step}\nsink = {{ type = 'sql', table = 'src', mode = 'update', key = 'id' }}"
    ));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT name FROM src").await, ["NAME 1", "NAME 2", "NAME 3"]);
}
