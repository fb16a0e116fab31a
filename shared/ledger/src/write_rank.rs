//! The last-write-wins rank of a commit's writes. Some sinks store it in each row instead of using order records.

use chunkline_core::error::Result;
use chunkline_database::arguments;

use crate::order::{format_run_rank, missing_run_error};
use crate::positions::insert_positions;
use crate::{Commit, Position, PositionRange, PositionSubject};

/// Times on the ledger's clock, in microseconds.
#[derive(Debug, Clone, Copy)]
pub struct WriteRank {
    /// Orders the runs of a job.
    pub run_started_at: i64,
    /// The time of the step's first commit since it was last reset. It orders the repetitions of a step in one run.
    pub step_started_at: i64,
    /// Orders the attempts to write one item, because a commit reads this timestamp while holding the claim on the
    /// item's chunk.
    pub attempted_at: i64,
}

impl Commit<'_> {
    /// The commit's transaction must be in the ledger's database.
    pub async fn read_write_rank(&mut self) -> Result<WriteRank> {
        let sql = format!(
            "SELECT {}, {{now}} FROM chunkline_runs WHERE run = $1",
            format_run_rank("$1", "$2")
        );
        let arguments = arguments![&self.execution.run, self.execution.step];
        let row = self.transaction.fetch(&sql, &arguments).await?.pop();
        let (run_started_at, attempted_at) =
            row.ok_or_else(|| missing_run_error(self.execution))?;
        loop {
            if let [Some(range)] = self.read_positions(&[PositionSubject::Step]).await?[..] {
                return Ok(WriteRank {
                    run_started_at,
                    step_started_at: range.start.major,
                    attempted_at,
                });
            }
            // If a concurrent commit inserts the row first, the next read returns its value.
            let range =
                PositionRange { start: Position { major: attempted_at, minor: 0 }, width: 1 };
            insert_positions(
                &mut self.transaction,
                self.execution,
                vec![(PositionSubject::Step, range)],
            )
            .await?;
        }
    }
}
