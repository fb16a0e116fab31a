//! How long the dashboard, `status` and `runs` take on a ledger with runs of a million chunks.

use chunkline_tests::dashboard::{Dashboard, create_large_run, write_run_rollups};
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

use crate::timing::{ROUND_COUNT, compute_medians, time_future};
use crate::{Figure, Scale};

const CHUNK_COUNT: u64 = 1_000_000;

pub async fn run(scale: Scale) -> Vec<Figure> {
    let (chunk_count, mut figures) = (scale.apply_to(CHUNK_COUNT), Vec::new());
    for database_kind in [DatabaseKind::Postgres, DatabaseKind::Mysql, DatabaseKind::Sqlite] {
        let env = TestEnvironment::new(database_kind, TransportKind::Memory).await;
        let mut runs = Vec::new();
        for (state, completed_chunk_count) in
            [("finished", chunk_count), ("50% complete", chunk_count / 2)]
        {
            let run = create_large_run(&env, chunk_count, completed_chunk_count).await;
            write_run_rollups(&env, &run).await;
            runs.push((state, run));
        }

        let dashboard = Dashboard::start(&env).await;
        let run_command = async |arguments: &[&str]| {
            let output = env.build_command("chunkline").args(arguments).output().unwrap();
            assert!(output.status.success(), "{output:?}");
        };
        for (state, run) in &runs {
            let mut rounds = Vec::new();
            for _ in 0..ROUND_COUNT {
                rounds.push([
                    time_future(dashboard.get_page(&format!("?run={run}"), 200)).await,
                    time_future(run_command(&["status", run])).await,
                    time_future(run_command(&["runs"])).await,
                ]);
            }
            for (label, seconds) in
                ["the dashboard", "status", "runs"].iter().zip(compute_medians(&rounds))
            {
                let label = format!(
                    "seconds for {label}: {database_kind:?}, {chunk_count} chunks, {state}"
                );
                figures.push(Figure::new(label, seconds).at_most(1.0));
            }
        }
    }
    figures
}
