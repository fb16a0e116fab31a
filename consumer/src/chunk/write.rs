//! Writes the rows of one or more chunks to the sink, inside their commit transaction.

use chunkline_connector::sink::{ItemIndex, ItemOutcome, SinkBatch};
use chunkline_core::error::{Error, Result};
use chunkline_ledger::Commit;

use super::writer::ChunkWriter;
use crate::pipeline::{RowBatch, WriteOutcome};

impl ChunkWriter {
    /// Writes the rows of `batches`, and returns one outcome for each.
    pub(super) async fn write_batches(
        &self,
        commit: &mut Commit<'_>,
        batches: &[&RowBatch],
    ) -> Result<Vec<WriteOutcome>> {
        let sink_batch =
            SinkBatch { chunks: batches.iter().map(|batch| batch.to_sink_chunk()).collect() };
        let mut outcomes = vec![WriteOutcome::default(); batches.len()];
        for (ItemIndex { chunk, item }, item_outcome) in
            self.sink.write(&sink_batch, commit).await?
        {
            let outcome = &mut outcomes[chunk];
            match item_outcome {
                ItemOutcome::Failed(error) => _ = outcome.failed.insert(item, error.to_string()),
                ItemOutcome::Deferred if batches[chunk].header.deferral.is_allowed => {
                    _ = outcome.deferred.insert(item)
                }
                ItemOutcome::Deferred => {
                    return Err(Error::fatal(
                        "the sink deferred an item of a chunk whose `deferral.is_allowed` is false",
                    )
                    .with_code("sink_deferral_not_allowed"));
                }
                ItemOutcome::Discarded => _ = outcome.filtered.insert(item),
            }
        }
        Ok(outcomes)
    }
}
