//! `Runner` with a broker. The tests that need no server are in the `chunkline` crate.

use chunkline::{Registry, RunOutcome, Runner, Status};
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

use crate::fixtures::*;

#[tokio::test]
async fn a_runner_with_a_broker_publishes_its_chunks_to_consumers() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 30).await;
    env.write_job(&build_copy_job("chunk_size = 10"));
    let job_path = env.directory().join("job.toml");
    let runner = Runner::new(Registry::default(), env.get_variable(DATABASE_URL));

    let (_socket, address) = reserve_closed_port();
    let result = runner.clone().with_broker(format!("amqp://{address}")).run(&job_path, &[]).await;
    assert!(result.is_err());
    assert_eq!(env.count_rows("chunkline_runs").await, 0);

    // The crash shows that a chunk has reached another process. A second consumer then completes the run.
    let replace_consumer = async {
        let consumer = env.start_consumer_with_crash_point("before-commit");
        consumer.wait_for_exit().await.assert_crashed_at("before-commit");
        assert_eq!(env.count_rows("dst").await, 0);
        env.start_consumers(1).await
    };
    let runner = runner.with_broker(env.get_variable(BROKER_URL));
    let (outcomes, _consumers) =
        tokio::join!(Box::pin(runner.run(&job_path, &[])), replace_consumer);
    let outcomes = outcomes.unwrap();
    let [RunOutcome::Finished(report)] = &outcomes[..] else { panic!("expected one finished run") };
    assert_eq!((report.status, report.steps[0].rows_written), (Status::Completed, 30));
    assert_copied_exactly_once(&env).await;
}
