//! The kinds of job in a soak test. To add one, write a function here and list it in [`JOB_BUILDERS`].

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::cluster::SoakCluster;
use crate::{Oracle, scoring};

pub struct Job {
    pub description: String,
    pub item_count: u64,
    /// SQL that recreates the job's tables.
    pub setup_sql: String,
    pub text: String,
    pub oracle: Oracle,
}

/// Builds a job with at most the given number of items.
type JobBuilderFn = fn(&SoakCluster, u64, &mut StdRng) -> Job;

/// Each job builder, with its weight.
pub const JOB_BUILDERS: &[(u32, JobBuilderFn)] = &[
    (5, build_random_copy_job),
    (2, build_partitioned_job),
    (2, build_remote_sink_job),
    (2, build_aggregate_job),
    (2, build_replace_job),
    (1, build_api_job),
];

/// The ids for which the simulator responds with 404.
pub const MISSING_IDS: [i64; 2] = [20, 70];

fn build_random_copy_job(_: &SoakCluster, max_items: u64, random: &mut StdRng) -> Job {
    let (chunk_size, divisor) =
        *[(10, 40), (100, 4), (1000, 1), (3000, 1), (10_000, 1)].choose(random).unwrap();
    build_copy_job(max_items / divisor, chunk_size)
}

fn build_partitioned_job(cluster: &SoakCluster, max_items: u64, random: &mut StdRng) -> Job {
    let partition = ["\"range\"", "{ modulo = 4 }"].choose(random).unwrap();
    let job = build_random_copy_job(cluster, max_items, random);
    let text = job.text.replace("\"src\"", &format!("\"src\", partition = {partition}"));
    Job { description: format!("{}, with partition = {partition}", job.description), text, ..job }
}

/// The sink table has preexisting rows. Its constraint rejects a few items, but only when the staged rows are
/// published.
fn build_replace_job(cluster: &SoakCluster, max_items: u64, random: &mut StdRng) -> Job {
    let job = build_random_copy_job(cluster, max_items, random);
    Job {
        description: format!("{}, with mode = \"replace\"", job.description),
        setup_sql: job.setup_sql + "; INSERT INTO dst VALUES (1, 'old', 'OLD'), (-1, 'old', 'OLD')",
        text: job.text.replace("\"dst\"", "\"dst\", mode = \"replace\""),
        ..job
    }
}

/// The sink's `url` refers to the ledger's database, so that every database fault affects both a chunk's sink commit
/// and its ledger commit.
fn build_remote_sink_job(cluster: &SoakCluster, max_items: u64, random: &mut StdRng) -> Job {
    let job = build_random_copy_job(cluster, max_items, random);
    let text = job.text.replace("\"dst\"", "\"dst\", url = \"${secrets.sink}\"");
    Job { description: format!("{}, through receipts", job.description), text, ..job }
}

/// Each item is aggregated twice: by consumers, which then delete it, and by pushdown. A task increments each
/// count, and the last step copies the totals to be checked.
fn build_aggregate_job(_: &SoakCluster, max_items: u64, _: &mut StdRng) -> Job {
    let item_count = max_items / 4;
    let format_aggregate_step = |name: &str, source: &str| {
        format!(
            r#"[[steps]]
               name = "{name}"
               chunk_size = 500
               source = {{ type = "sql", {source} }}
               processors = [{{ type = "aggregate", group_by = "shop", count = "n", sum = {{ total = "id" }} }}]
               sink = {{ type = "sql", table = "totals", mode = "accumulate", key = "shop", add = ["n", "total"] }}
            "#
        )
    };
    Job {
        description: "totals, in four steps".to_owned(),
        item_count,
        setup_sql: format!(
            "DROP TABLE IF EXISTS src, dst, inbox, totals;
             CREATE TABLE src AS SELECT id::bigint, id % 50 AS shop FROM generate_series(1, {item_count}) AS id;
             CREATE TABLE inbox AS TABLE src;
             ALTER TABLE src ADD PRIMARY KEY (id);
             ALTER TABLE inbox ADD PRIMARY KEY (id);
             CREATE TABLE dst (shop bigint, n bigint, total numeric)"
        ),
        text: format_aggregate_step("consume", r#"table = "inbox", incremental = { by = "delete" }"#)
            + &format_aggregate_step("push-down", r#"table = "src""#)
            + r#"[[steps]]
                 name = "bump"
                 sql = "UPDATE totals SET n = n + 1 + (SELECT count(*) FROM inbox)"
                 [[steps]]
                 name = "copy"
                 source = { type = "sql", table = "totals" }
                 sink = { type = "sql", table = "dst" }"#,
        oracle: Oracle::new(
            "SELECT shop || ' ' || n || ' ' || total AS line FROM dst",
            "SELECT shop || '' AS item, shop || ' ' || 2 * count(*) + 1 || ' ' || 2 * sum(id) AS line FROM src GROUP BY shop",
        ),
    }
}

/// Builds a job with more chunks than the producer keeps in flight or the consumers process concurrently, so that a
/// fault interrupts chunks at every stage.
pub fn build_long_job() -> Job {
    build_copy_job(300_000, 100)
}

/// A tenth of the items are filtered, and the sink rejects a few.
fn build_copy_job(item_count: u64, chunk_size: u64) -> Job {
    let invalid_id_step = item_count.div_ceil(50) * 10;
    Job {
        description: format!("a copy in chunks of {chunk_size}"),
        item_count,
        setup_sql: format!(
            "DROP TABLE IF EXISTS src, dst;
             CREATE TABLE src AS SELECT id::bigint, 'name ' || id AS name FROM generate_series(1, {item_count}) AS id;
             ALTER TABLE src ADD PRIMARY KEY (id);
             CREATE TABLE dst (id bigint, name text, shout text, CHECK (id % {invalid_id_step} <> 0))"
        ),
        text: format!(
            r#"[[steps]]
               name = "copy"
               chunk_size = {chunk_size}
               skip_limit = 100
               source = {{ type = "sql", table = "src" }}
               processors = [{{ type = "filter", keep = "id % 10 <> 7" }}, {{ type = "map", set = {{ shout = "upper(name)" }} }}]
               sink = {{ type = "sql", table = "dst" }}"#
        ),
        oracle: Oracle::new(
            "SELECT id || name || shout AS line FROM dst",
            "SELECT id || '' AS item, CASE WHEN id % 10 <> 7 THEN id || name || upper(name) END AS line FROM src",
        )
        .with_failed_items((invalid_id_step..=item_count).step_by(invalid_id_step as usize)),
    }
}

fn build_api_job(cluster: &SoakCluster, max_items: u64, _: &mut StdRng) -> Job {
    let item_count = (max_items / 200).max(200);
    let settings = "chunk_size = 20\nskip_limit = 100";
    Job {
        description: "a call for each item".to_owned(),
        item_count,
        setup_sql: format!(
            "DROP TABLE IF EXISTS customers, scores; {}",
            scoring::build_tables_sql(item_count)
        ),
        text: scoring::build_scoring_job(&cluster.simulator.url(), r#"rate = "1000/s""#, settings),
        oracle: scoring::build_scoring_oracle().with_failed_items(MISSING_IDS),
    }
}
