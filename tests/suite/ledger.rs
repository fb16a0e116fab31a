//! The ledger's contract, on every database.

use std::collections::BTreeSet;
use std::time::Duration;

use chunkline_core::error::Class;
use chunkline_core::execution::StepExecutionId;
use chunkline_database::Database;
use chunkline_job::{Job, JobFile};
use chunkline_ledger::*;
use chunkline_tests::{TestEnvironment, on_each};
use futures::future::join_all;

use crate::fixtures::build_copy_job;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    concurrent_migrations_create_one_ledger,
    a_newer_ledger_is_rejected,
    a_chunk_is_claimed_once,
    a_replaced_producer_can_neither_plan_nor_have_its_chunks_commit,
    a_lease_has_one_holder,
);

async fn concurrent_migrations_create_one_ledger(env: TestEnvironment) {
    let open_ledger = |_| async {
        Ledger::open(&Database::open(env.get_variable("CHUNKLINE_DATABASE_URL")).await.unwrap())
            .await
    };
    let ids: BTreeSet<_> = join_all((0..12).map(open_ledger))
        .await
        .into_iter()
        .map(|ledger| ledger.unwrap().id().to_owned())
        .collect();
    assert_eq!(Vec::from_iter(ids), env.fetch_texts("SELECT id FROM chunkline_ledger").await);
}

async fn a_newer_ledger_is_rejected(env: TestEnvironment) {
    Ledger::open(&env.database).await.unwrap();
    env.execute_sql("UPDATE chunkline_ledger SET version = version + 1").await;
    env.run_command(&["runs"])
        .await
        .assert_exit_code(2)
        .assert_error_code("ledger_version_unsupported");
}

async fn start_first_run(env: &TestEnvironment) -> (Ledger, Job, StepExecutionId) {
    let ledger = Ledger::open(&env.database).await.unwrap();
    env.write_job(&build_copy_job(""));
    let job = Job::new(JobFile::read(&env.directory().join("job.toml")).unwrap(), &[]).unwrap();
    let execution = ledger.start_run_if_first(&job, None, 1, &[]).await.unwrap().unwrap();
    assert_eq!(ledger.start_run_if_first(&job, None, 1, &[]).await, Ok(None));
    (ledger, job, execution.with_step(1))
}

async fn claim_chunks(
    ledger: &Ledger,
    execution: &StepExecutionId,
    chunks: &[i64],
) -> Result<Vec<i64>, Class> {
    let counts =
        ItemCounts { chunk_count: 1, items_read: 1, items_done: 1, ..ItemCounts::default() };
    let completions: Vec<_> = chunks
        .iter()
        .map(|chunk| Completion { chunk: *chunk, counts, digest: 0, failures: Vec::new() })
        .collect();
    let mut commit = ledger.begin_commit(execution).await.map_err(|error| error.class())?;
    let claimed_chunks = commit.claim_chunks(&completions).await.unwrap();
    // Long enough for the concurrent claims to conflict with this one while it is uncommitted.
    tokio::time::sleep(Duration::from_millis(50)).await;
    commit.finish(&[]).await.unwrap();
    Ok(claimed_chunks.into_iter().collect())
}

async fn a_chunk_is_claimed_once(env: TestEnvironment) {
    let (ledger, _, execution) = start_first_run(&env).await;
    let claims = join_all(
        [&[1, 2, 3][..], &[3, 2, 1], &[4, 2]]
            .map(|chunks| claim_chunks(&ledger, &execution, chunks)),
    )
    .await;
    let mut claimed_chunks: Vec<_> = claims.into_iter().flat_map(Result::unwrap).collect();
    claimed_chunks.sort();
    assert_eq!(claimed_chunks, [1, 2, 3, 4]);
    assert_eq!(ledger.get_counts(&execution, &[]).await.unwrap().items_read, 4);
}

async fn a_replaced_producer_can_neither_plan_nor_have_its_chunks_commit(env: TestEnvironment) {
    let (ledger, job, old_execution) = start_first_run(&env).await;
    let snapshot = ledger.get_run(&old_execution.run).await.unwrap();
    let new_execution =
        ledger.take_over_if_unchanged(&snapshot, &job, None).await.unwrap().unwrap().with_step(1);
    assert_eq!(ledger.take_over_if_unchanged(&snapshot, &job, None).await, Ok(None));

    let closed_plan = Plan { is_closed: true, ..Plan::default() };
    assert_eq!(
        ledger.extend_plan(&old_execution, &[], &closed_plan).await.unwrap_err().class(),
        Class::Stopped
    );
    assert_eq!(claim_chunks(&ledger, &old_execution, &[1]).await, Err(Class::Stopped));
    assert_eq!(ledger.end_run_if_current(&old_execution, Status::Completed, None).await, Ok(false));
    assert_eq!(ledger.record_heartbeat_if_current(&old_execution).await, Ok(false));

    assert_eq!(claim_chunks(&ledger, &new_execution, &[1]).await, Ok(vec![1]));
    assert_eq!(ledger.cancel_run(&new_execution.run).await, Ok(true));
    assert_eq!(claim_chunks(&ledger, &new_execution, &[2]).await, Err(Class::Stopped));
}

async fn a_lease_has_one_holder(env: TestEnvironment) {
    let (ledger, _, execution) = start_first_run(&env).await;
    let [first_lease, second_lease] =
        [(); 2].map(|()| Lease::new(&ledger, &execution.chunk_id(1), true));
    assert_eq!(
        (first_lease.try_acquire().await, second_lease.try_acquire().await),
        (Ok(true), Ok(false))
    );
    assert_eq!(ledger.list_leased_chunks(&execution).await, Ok(vec![1]));

    env.execute_sql("UPDATE chunkline_leases SET expires_at = 0").await;
    assert_eq!(
        (second_lease.try_acquire().await, first_lease.renew_if_held().await),
        (Ok(true), Ok(false))
    );
}
