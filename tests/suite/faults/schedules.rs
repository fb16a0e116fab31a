//! Seeded schedules of kills and crash points, on the in-memory transport.
//!
//! The seed determines the faults, but not the thread interleaving. `CHUNKLINE_TEST_SEED` overrides it.

use std::assert_matches;

use chunkline_tests::{Oracle, TestEnvironment, on_each, wait_until};
use rand::prelude::*;

use super::crash_points::{CONSUMER_TRANSITIONS, PRODUCER_TRANSITIONS};
use crate::fixtures::*;

on_each!([postgres = Postgres + Memory, sqlite = Sqlite + Memory]: any_schedule_of_crashes_writes_each_item_once);

const ROUND_COUNT: u64 = 3;
const MAX_FAULTS_PER_ROUND: u32 = 8;
const ROW_COUNT: u32 = 6000;

async fn any_schedule_of_crashes_writes_each_item_once(env: TestEnvironment) {
    create_copy_tables(&env, ROW_COUNT).await;
    // One item in 1,500 fails, and one in seven is filtered.
    let processor_settings = "\"CASE WHEN 1 / (id % 15000) >= 0 THEN upper(name) END\" } }, \
               { type = \"filter\", keep = \"id % 70 <> 0\" }";
    let build_job = |chunk_size: u32| {
        build_copy_job(&format!("chunk_size = {chunk_size}\nskip_limit = 4"))
            .replace("\"upper(name)\" } }", processor_settings)
    };
    let oracle = Oracle::new(
        "SELECT id || name_upper AS line FROM dst",
        "SELECT id || '' AS item, CASE WHEN id % 70 <> 0 THEN id || upper(name) END AS line FROM src",
    )
    .with_failed_items([15_000, 30_000, 45_000, 60_000]);

    let first_seed = std::env::var("CHUNKLINE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    for seed in first_seed..first_seed + ROUND_COUNT {
        // Shown only if the test fails.
        println!("CHUNKLINE_TEST_SEED={seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let run_key_arguments = ["--run-key", &seed.to_string()];
        let mut fault_count = 0;
        while fault_count < MAX_FAULTS_PER_ROUND {
            env.write_job(&build_job(*[40, 300, 2500].choose(rng).unwrap()));
            if !run_with_random_fault(&env, &run_key_arguments, rng).await {
                break;
            }
            fault_count += 1;
            expire_heartbeats(&env).await;
        }
        oracle
            .check_run(&env, &env.run_job(&run_key_arguments).await.assert_exit_code(3).run_id())
            .await;
        assert!(fault_count > 0);
        env.execute_sql("DELETE FROM dst").await;
    }
}

/// Runs the job with a random crash point or kill, and returns whether the fault occurred before the run finished.
async fn run_with_random_fault(
    env: &TestEnvironment,
    run_key_arguments: &[&str],
    rng: &mut StdRng,
) -> bool {
    let choose_crash_point = |rng: &mut StdRng| {
        let (transition, _) =
            PRODUCER_TRANSITIONS.iter().chain(&CONSUMER_TRANSITIONS).choose(rng).unwrap();
        let side = ["before", "after"].choose(rng).unwrap();
        format!("{side}-{transition}:{}", rng.random_range(1..=3))
    };
    // `before-step-end` is the fallback, in case neither random crash point is reached.
    let crash_points =
        format!("{},{},before-step-end", choose_crash_point(rng), choose_crash_point(rng));
    let kill_at_row_count = env.count_rows("dst").await + rng.random_range(1..i64::from(ROW_COUNT));
    println!("crash at {crash_points}, or kill at {kill_at_row_count} rows");

    let mut producer = env.start_run_with_crash_point(&crash_points, run_key_arguments);
    wait_until("the producer exits or `dst` has `kill_at_row_count` rows", async || {
        !producer.is_running() || env.count_rows("dst").await >= kill_at_row_count
    })
    .await;
    if producer.is_running() {
        return true;
    }
    let output = producer.wait_for_exit().await;
    assert_matches!(output.code, None | Some(3), "{output:?}");
    output.code.is_none()
}
