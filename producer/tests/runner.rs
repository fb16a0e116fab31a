//! Starts runs through the library API.

use chunkline::{CancellationToken, Registry, RunOutcome, Runner, Status};
use chunkline_database::Database;

const JOB_TOML: &str = "name = 'load'
[[steps]]
name = 'copy'
source = { type = 'file', path = 'names.csv', header = true }
sink = { type = 'sql', table = 'names' }";

#[tokio::test]
async fn runner_executes_a_job_exactly_once() -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let job_path = directory.path().join("job.toml");
    std::fs::write(&job_path, JOB_TOML)?;
    std::fs::write(directory.path().join("names.csv"), "name\nAda\nGrace\n")?;
    let database_url = format!("sqlite://{}", directory.path().join("results.db").display());

    let runner = Runner::new(Registry::default(), &database_url);
    let outcomes = runner.run(&job_path, &[]).await?;
    let [RunOutcome::Finished(report)] = &outcomes[..] else { panic!("expected one finished run") };
    assert_eq!((report.status, report.steps[0].rows_written), (Status::Completed, 2));

    let outcomes = runner.run(&job_path, &[]).await?;
    assert!(
        matches!(&outcomes[..], [RunOutcome::AlreadyCompleted(repeated_report)] if repeated_report.run == report.run)
    );
    assert!(runner.run(&job_path, &[("undeclared", "1")]).await.is_err());

    let token = CancellationToken::new();
    token.cancel();
    let outcomes =
        runner.with_again(true).with_cancellation_token(token).run(&job_path, &[]).await?;
    assert!(matches!(&outcomes[..], [RunOutcome::Stopped]));

    let database = Database::open(&database_url).await?;
    let rows: Vec<(String,)> = database.fetch("SELECT name FROM names ORDER BY name", &[]).await?;
    assert_eq!(rows, [("Ada".to_owned(),), ("Grace".to_owned(),)]);
    Ok(())
}
