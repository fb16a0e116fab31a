//! CPU time per chunk, per idle consumer and per job.

use std::time::Duration;

use chunkline_tests::TestEnvironment;

use crate::orders::{
    TYPES_SETTING, assert_copied, bulk_load, create_orders_environment, create_orders_table,
};
use crate::timing::{REDUCED_ROUND_COUNT, compute_medians, time_future, time_run};
use crate::{Figure, Scale};

const ROW_COUNT: u64 = 1_000_000;
const ONE_ITEM_CHUNK_COUNT: u64 = 5000;
const IDLE_CONSUMER_COUNT: usize = 16;
const IDLE_DURATION: Duration = Duration::from_secs(8);

const TABLE_SOURCE: &str = "source = { type = 'sql', table = 'src' }";
const SINK: &str = "sink = { type = 'sql', table = 'dst' }";

pub async fn run(scale: Scale) -> Vec<Figure> {
    let mut figures = Vec::new();
    let mut add_figures = |label: &str, unit: &str, factor: f64, seconds: [f64; 4]| {
        let parts = ["elapsed", "of PostgreSQL CPU", "of RabbitMQ CPU", "of Chunkline CPU"];
        for (part, seconds) in parts.into_iter().zip(seconds) {
            figures.push(Figure::new(format!("{label}: {unit} {part}"), seconds * factor));
        }
    };

    let (env, row_count) =
        (create_orders_environment(scale.apply_to(ROW_COUNT)).await, scale.apply_to(ROW_COUNT));
    let consumers = env.start_consumers(2).await;
    add_figures(
        "table to table",
        "seconds",
        1.0,
        measure_job(&env, TABLE_SOURCE, true, row_count).await,
    );
    let csv = format!("source = {{ type = 'file', path = 'orders.csv', {TYPES_SETTING} }}");
    add_figures(
        "CSV to a table with no key",
        "seconds",
        1.0,
        measure_job(&env, &csv, false, row_count).await,
    );
    let mut load_times = Vec::new();
    for _ in 0..REDUCED_ROUND_COUNT {
        env.execute_sql("TRUNCATE dst; CHECKPOINT").await;
        load_times.push([bulk_load(&env, &env.directory().join("orders.csv"), "dst").await]);
    }
    drop(consumers);

    // Many consumers, each with a concurrency of 1, so no chunk waits for another's commit: there is no group commit.
    let chunk_count = scale.apply_to(ONE_ITEM_CHUNK_COUNT);
    let mut env = create_orders_environment(chunk_count).await;
    env.set_variable("CHUNKLINE_CONCURRENCY", "1");
    let _consumers = env.start_consumers(IDLE_CONSUMER_COUNT).await;
    let chunk_times =
        measure_job(&env, &format!("chunk_size = 1\n{TABLE_SOURCE}"), true, chunk_count).await;
    add_figures("one-item chunk, no group commit", "ms", 1000.0 / chunk_count as f64, chunk_times);

    let idle_times = measure_times(async || tokio::time::sleep(IDLE_DURATION).await).await;
    let scale_factor = 1000.0 / IDLE_DURATION.as_secs_f64() / IDLE_CONSUMER_COUNT as f64;
    let session_count = env.count_rows("pg_stat_activity WHERE application_name LIKE 'chunkline-consumer%' AND datname = current_database()");
    figures.extend([
        Figure::new("idle consumer: ms of PostgreSQL CPU per second", idle_times[1] * scale_factor),
        Figure::new("idle consumer: ms of RabbitMQ CPU per second", idle_times[2] * scale_factor),
        Figure::new(
            "database sessions per idle consumer",
            session_count.await as f64 / IDLE_CONSUMER_COUNT as f64,
        ),
        Figure::new(
            "seconds for \\copy into the table with no key",
            compute_medians(&load_times)[0],
        ),
    ]);
    figures
}

async fn measure_job(env: &TestEnvironment, step: &str, has_key: bool, row_count: u64) -> [f64; 4] {
    env.write_job(&format!("[[steps]]\nname = 'copy'\n{step}\n{SINK}"));
    let mut rounds = Vec::new();
    for _ in 0..REDUCED_ROUND_COUNT {
        create_orders_table(env, "dst").await;
        if !has_key {
            env.execute_sql("ALTER TABLE dst DROP CONSTRAINT dst_pkey").await;
        }
        rounds.push(measure_times(async || time_run(env)).await);
        assert_copied(env, row_count).await;
    }
    compute_medians(&rounds)
}

/// Returns the wall-clock seconds of `operation`, then the CPU seconds of PostgreSQL, RabbitMQ and Chunkline.
async fn measure_times<T>(operation: impl AsyncFnOnce() -> T) -> [f64; 4] {
    let cpu_before = read_cpu_seconds();
    let wall_seconds = time_future(operation()).await;
    let cpu_after = read_cpu_seconds();
    [
        wall_seconds,
        cpu_after[0] - cpu_before[0],
        cpu_after[1] - cpu_before[1],
        cpu_after[2] - cpu_before[2],
    ]
}

/// Returns the cumulative CPU seconds of all PostgreSQL, RabbitMQ and Chunkline processes on the machine. An exited
/// process is counted in its parent's total.
fn read_cpu_seconds() -> [f64; 3] {
    const TICKS_PER_SECOND: f64 = 100.0;
    let mut seconds = [0.0; 3];
    for process in std::fs::read_dir("/proc").unwrap().flatten() {
        let stat = std::fs::read_to_string(process.path().join("stat")).unwrap_or_default();
        let Some((name, stat_fields)) = stat.split_once(") ") else { continue };
        let ticks: Vec<f64> =
            stat_fields.split(' ').skip(11).take(4).flat_map(str::parse).collect();
        let (program_index, ticks) = match name.split_once('(').unwrap_or_default().1 {
            "postgres" => (0, &ticks[..]),
            "beam.smp" => (1, &ticks[..]),
            "chunkline-consu" => (2, &ticks[..]),
            // Only the CPU time of this process's exited children (`cutime` and `cstime`), which are the producers.
            _ if process.file_name() == "self" => (2, &ticks[2..]),
            _ => continue,
        };
        seconds[program_index] += ticks.iter().sum::<f64>() / TICKS_PER_SECOND;
    }
    seconds
}
