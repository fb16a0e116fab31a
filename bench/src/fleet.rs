//! Scaling of a sink-bound step with the number of consumers.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

use crate::checksum::compute_checksum;
use crate::timing::time_run;
use crate::{Figure, Scale};

/// A consumer writes this many rows in about 8 s. The input is proportional to the consumer count, so that each run
/// takes equally long.
const ROWS_PER_CONSUMER: u64 = 320_000;

pub async fn run(scale: Scale) -> Vec<Figure> {
    let mut figures = Vec::new();
    let mut single_consumer_rate = None;
    for consumer_count in [1, 2, 4, 8, 16] {
        let rate = measure_rows_per_second(
            consumer_count,
            scale.apply_to(ROWS_PER_CONSUMER) * consumer_count,
        )
        .await;
        let scaling_efficiency =
            rate / consumer_count as f64 / *single_consumer_rate.get_or_insert(rate);
        let label =
            format!("{consumer_count} consumers: {rate:.0} rows per second, scaling efficiency");
        figures.push(Figure::new(label, scaling_efficiency).at_least(0.9));
    }
    figures
}

async fn measure_rows_per_second(consumer_count: u64, row_count: u64) -> f64 {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    env.execute_sql(&format!(
        "CREATE TABLE src (id bigint PRIMARY KEY);
             CREATE TABLE dst (id bigint);
             INSERT INTO src SELECT generate_series(1, {row_count});
             CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS $$
                 BEGIN PERFORM pg_sleep(count(*) / 20000.0) FROM written; RETURN NULL; END $$;
             CREATE TRIGGER slow AFTER INSERT ON dst REFERENCING NEW TABLE AS written
                 FOR EACH STATEMENT EXECUTE FUNCTION wait()"
    ))
    .await;
    env.execute_sql("VACUUM ANALYZE src").await;
    env.write_job(
        "[[steps]]\nname = 'copy'\nsource = { type = 'sql', table = 'src' }\nsink = { type = 'sql', table = 'dst' }",
    );
    let _consumers = env.start_consumers(consumer_count as usize).await;
    let seconds = time_run(&env);
    assert_eq!(compute_checksum(&env, "dst").await, compute_checksum(&env, "src").await);
    row_count as f64 / seconds
}
