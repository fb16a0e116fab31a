//! The life cycle of a fence: opened when a step starts, closed when its execution ends, and then deleted.
//!
//! `chunkline_remote_sinks`, in the ledger, has a row for each fence, so that any process can close it.

use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::secret::Secrets;
use chunkline_database::{Access, Connection, Lock, Record, ResultRow, Transaction, arguments};
use chunkline_job::Template;

use crate::Ledger;
use crate::remote::{
    EXECUTION_FILTER, REMOTE_ORDER_TABLE, RemoteDatabase, build_ledger_key, has_protocol_tables,
};

/// Counts the completions of the step `$2` of the run `$1`, except those of split chunks.
const COUNT_WRITTEN_CHUNKS: &str = "SELECT count(*) FROM chunkline_completions WHERE run = $1 AND step = $2 AND digest IS NOT NULL";

/// The ledger's record of a fence.
#[derive(Debug, Clone)]
pub struct Fence {
    pub execution: StepExecutionId,
    pub job: String,
    /// See [`RemoteDatabase::url`].
    pub url: String,
    /// Whether further commits are rejected, and every receipt has been copied.
    pub is_closed: bool,
    /// The number of chunks that the step had written when the fence was opened.
    initial_chunk_count: i64,
}

impl Record for Fence {
    fn decode(row: &ResultRow<'_>) -> Result<Self> {
        Ok(Self {
            execution: StepExecutionId {
                run: row.get("run")?,
                step: row.get("step")?,
                epoch: row.get("epoch")?,
            },
            job: row.get("job")?,
            url: row.get("url")?,
            is_closed: row.get::<i64>("is_closed")? != 0,
            initial_chunk_count: row.get("base_count")?,
        })
    }
}

/// Whether the ledger has a record of the fence of `execution`, and it is not closed.
pub(crate) async fn is_fence_recorded_open(
    connection: &mut Connection,
    execution: &StepExecutionId,
) -> Result<bool> {
    let sql = format!("SELECT is_closed FROM chunkline_remote_sinks WHERE {EXECUTION_FILTER}");
    Ok(connection.fetch::<(i64,)>(&sql, &build_ledger_key(execution)).await? == [(0,)])
}

impl Ledger {
    pub async fn list_fences(&self, job: &str) -> Result<Vec<Fence>> {
        let sql =
            "SELECT run, step, epoch, job, url, base_count, is_closed FROM chunkline_remote_sinks
                   WHERE job = $1 ORDER BY run, step, epoch";
        self.database.fetch(sql, &arguments![job]).await
    }

    pub async fn connect_to_fence(
        &self,
        fence: &Fence,
        secrets: &Secrets,
    ) -> Result<RemoteDatabase> {
        let job_file = self.get_job_file(&self.get_run(&fence.execution.run).await?).await?;
        RemoteDatabase::connect(&Template::try_from(fence.url.clone())?, &job_file, secrets).await
    }

    /// Opens the fence that allows `execution` to commit in `remote`. The fences of the step's earlier epochs must be
    /// closed.
    pub async fn open_fence(
        &self,
        remote: &RemoteDatabase,
        execution: &StepExecutionId,
        job: &str,
    ) -> Result<()> {
        // A repeated call must not insert the fence again, since a newer epoch may delete it concurrently.
        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let is_open = is_fence_recorded_open(&mut transaction, execution).await?;
        transaction.rollback().await?;
        if is_open {
            return Ok(());
        }
        let run_started_at = self.get_run_rank(execution).await?;
        let is_unplanned = self.get_step(execution).await?.plan.chunk_count == 0;

        let lock_name = self.qualify_name(&execution.run);
        let mut transaction = remote.database.begin(Lock::Exclusive(&lock_name)).await?;
        let key = self.build_remote_key(execution);
        let sql = "SELECT epoch FROM chunkline_fences WHERE run = $1 AND step = $2 AND epoch > $3";
        if !transaction.fetch::<(i64,)>(sql, &key).await?.is_empty() {
            transaction.rollback().await?;
            return Err(Error::stopped());
        }
        let sql = "INSERT INTO chunkline_fences VALUES ($1, $2, $3, 1)";
        transaction.insert_unless_duplicate(sql, &key).await?;
        if is_unplanned {
            // The step may have been reset, which cannot delete its order records in this database.
            let sql = format!(
                "DELETE FROM {REMOTE_ORDER_TABLE} WHERE job = $1 AND run_started_at = $2 AND step = $3"
            );
            let arguments = arguments![self.qualify_name(job), run_started_at, execution.step];
            transaction.execute(&sql, &arguments).await?;
        }
        transaction.commit().await?;
        crash_point("after-fence-open");

        let mut transaction = self.begin_fenced_transaction(execution).await?;
        let base_count = count_written_chunks(&mut transaction, execution).await?;
        let sql = "INSERT INTO chunkline_remote_sinks VALUES ($1, $2, $3, $4, $5, $6, 0)";
        let StepExecutionId { run, step, epoch } = execution;
        let row = arguments![run, *step, *epoch, job, &remote.url, base_count];
        transaction.insert_unless_duplicate(sql, &row).await?;
        transaction.commit().await
    }

    /// Begins a transaction in `remote` during which the fence of `execution` stays open. Fails with `Stopped` if it is
    /// closed.
    pub(crate) async fn begin_fenced_remote_transaction(
        &self,
        remote: &RemoteDatabase,
        execution: &StepExecutionId,
    ) -> Result<Transaction> {
        let lock_name = self.qualify_name(&execution.run);
        let mut transaction = remote.database.begin(Lock::Shared(&lock_name)).await?;
        if self.read_fence_state(&mut transaction, execution).await? == Some(true) {
            return Ok(transaction);
        }
        transaction.rollback().await?;
        self.verify_remote_database(remote, execution).await.and(Err(Error::stopped()))
    }

    /// Returns whether the fence of `execution` is open, or `None` if it has no row.
    async fn read_fence_state(
        &self,
        connection: &mut Connection,
        execution: &StepExecutionId,
    ) -> Result<Option<bool>> {
        let sql = format!("SELECT is_open FROM chunkline_fences WHERE {EXECUTION_FILTER}");
        let row = connection.fetch::<(i64,)>(&sql, &self.build_remote_key(execution)).await?.pop();
        Ok(row.map(|(is_open,)| is_open != 0))
    }

    /// Fails unless `remote` is the database in which the producer opened the fence of `execution`, or that fence is
    /// closed. The ledger is read last, because a fence is deleted only after it is recorded as closed.
    pub async fn verify_remote_database(
        &self,
        remote: &RemoteDatabase,
        execution: &StepExecutionId,
    ) -> Result<()> {
        let mut connection = remote.database.acquire_connection(Access::Read).await?;
        let has_fence = has_protocol_tables(&mut connection).await?
            && self.read_fence_state(&mut connection, execution).await?.is_some();
        drop(connection);
        if has_fence
            || !is_fence_recorded_open(
                &mut self.database.acquire_connection(Access::Read).await?,
                execution,
            )
            .await?
        {
            return Ok(());
        }
        Err(Error::fatal(format!(
            "{} is not the database that run {} has written to, or it was restored from a backup; the sink's `url` \
             must reach the same database in every process (if that database is lost, run the job with \
             --accept-missing-rows)",
            remote.database, execution.run
        ))
        .with_code("sink_database_mismatch"))
    }

    /// Waits for the commits in progress, prevents any further commit, and copies the remaining receipts. Fails if the
    /// receipts and the completions then differ in number, which means that one database has lost a commit.
    pub async fn close_fence(&self, remote: &RemoteDatabase, fence: &Fence) -> Result<()> {
        let Fence { execution, job, initial_chunk_count: base_count, .. } = fence;
        self.verify_remote_database(remote, execution).await?;
        let (lock_name, key) =
            (self.qualify_name(&execution.run), self.build_remote_key(execution));
        let mut transaction = remote.database.begin(Lock::Exclusive(&lock_name)).await?;
        let sql = format!("UPDATE chunkline_fences SET is_open = 0 WHERE {EXECUTION_FILTER}");
        transaction.execute(&sql, &key).await?;
        let sql = format!(
            "SELECT count(*) FROM chunkline_receipts WHERE {EXECUTION_FILTER} AND content IS NOT NULL"
        );
        let receipt_count = transaction.fetch::<(i64,)>(&sql, &key).await?[0].0;
        transaction.commit().await?;
        crash_point("after-fence-close");

        self.copy_pending_receipts(remote, execution, job).await?;
        let mut transaction = self.database.begin(Lock::Exclusive(&execution.run)).await?;
        let completion_count =
            count_written_chunks(&mut transaction, execution).await? - base_count;
        if mark_fence_closed(&mut transaction, execution).await?
            && receipt_count != completion_count
        {
            transaction.rollback().await?;
            return Err(Error::fatal(format!(
                "{} has {receipt_count} receipts for the {completion_count} chunks that run {} has completed, so a \
                 database has lost commits, or a consumer wrote to a copy of it (--accept-missing-rows continues anyway)",
                remote.database, execution.run
            ))
            .with_code("sink_commits_lost"));
        }
        transaction.commit().await
    }

    /// Records the fence of `execution` as closed, without access to its database.
    pub async fn abandon_fence(&self, execution: &StepExecutionId) -> Result<()> {
        let mut transaction = self.database.begin(Lock::Exclusive(&execution.run)).await?;
        mark_fence_closed(&mut transaction, execution).await?;
        transaction.commit().await
    }

    /// Deletes a closed `fence`, its receipts, and the order records of its job that no run can need any more.
    pub async fn delete_fence(&self, remote: &RemoteDatabase, fence: &Fence) -> Result<()> {
        let Fence { execution, job, .. } = fence;
        let order_cutoff = self.get_order_cutoff(job).await?;
        let lock_name = self.qualify_name(&execution.run);
        let mut transaction = remote.database.begin(Lock::Exclusive(&lock_name)).await?;
        // An earlier epoch may have a fence that the ledger never recorded.
        for table in ["chunkline_fences", "chunkline_receipts"] {
            let sql = format!("DELETE FROM {table} WHERE run = $1 AND step = $2 AND epoch <= $3");
            transaction.execute(&sql, &self.build_remote_key(execution)).await?;
        }
        let sql =
            format!("DELETE FROM {REMOTE_ORDER_TABLE} WHERE job = $1 AND run_started_at < $2");
        transaction.execute(&sql, &arguments![self.qualify_name(job), order_cutoff]).await?;
        transaction.commit().await?;
        remote.database.checkpoint_file().await?;
        let sql = format!("DELETE FROM chunkline_remote_sinks WHERE {EXECUTION_FILTER}");
        self.database.execute(&sql, &build_ledger_key(execution)).await.map(drop)
    }
}

async fn count_written_chunks(
    connection: &mut Connection,
    execution: &StepExecutionId,
) -> Result<i64> {
    let arguments = arguments![&execution.run, execution.step];
    Ok(connection.fetch::<(i64,)>(COUNT_WRITTEN_CHUNKS, &arguments).await?[0].0)
}

/// Returns `false` if another process has closed the fence first.
async fn mark_fence_closed(
    connection: &mut Connection,
    execution: &StepExecutionId,
) -> Result<bool> {
    let sql = format!(
        "UPDATE chunkline_remote_sinks SET is_closed = 1 WHERE {EXECUTION_FILTER} AND is_closed = 0"
    );
    Ok(connection.execute(&sql, &build_ledger_key(execution)).await? == 1)
}
