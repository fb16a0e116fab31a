//! Runs a command without `api`: the rows of a chunk that have no saved response are sent to one subprocess.

use std::future::ready;

use chunkline_api_client::{CommandOutput, UNTRIED_CAUSE};
use chunkline_connector::processor::{Context, MAX_CHUNK_OUTPUT_MIB, Outcome};
use chunkline_core::error::Result;
use chunkline_core::item::Row;
use tokio::sync::Mutex;
use xxhash_rust::xxh3::xxh3_128;

use crate::Command;
use crate::checkpoint::Checkpoint;
use crate::worker::Worker;

impl Command {
    /// Returns the cache key of the request for `row`. `buffer` is scratch space.
    fn compute_key(&self, row: &Row, row_id: u128, buffer: &mut Vec<u8>) -> u128 {
        buffer.clear();
        self.protocol.write_request(0, row, buffer);
        xxh3_128(buffer) ^ row_id ^ self.version
    }

    pub(crate) async fn process_chunk(
        &self,
        worker: &Mutex<Worker>,
        rows: Vec<Row>,
        context: Context<'_>,
    ) -> Result<Vec<Outcome>> {
        let (calls, row_ids, mut buffer) = (context.calls()?, context.row_ids, Vec::new());
        let keys: Vec<_> = rows
            .iter()
            .zip(row_ids)
            .map(|(row, id)| self.compute_key(row, *id, &mut buffer))
            .collect();
        let (checkpoint, mut saved_lines) = Checkpoint::load(calls).await?;
        let records = match calls.is_first_attempt {
            true => Vec::new(),
            false => calls.load_records(keys.clone()).await?,
        };

        let (mut outcomes, mut outputs, mut remaining_bytes) =
            (Vec::new(), Vec::new(), MAX_CHUNK_OUTPUT_MIB << 20);
        let (mut new_rows, mut new_indexes) = (Vec::new(), Vec::new());
        for (index, (row, &key)) in rows.into_iter().zip(&keys).enumerate() {
            let saved_output = match records.get(index) {
                Some(Some(content)) => {
                    // The chunk's commit saves the output again if it is still needed.
                    checkpoint.delete_at_commit(key);
                    CommandOutput::from_record(key, content)
                }
                _ => saved_lines.remove(&key).map(|line| CommandOutput { key, line }),
            };
            let outcome = saved_output.as_ref().and_then(|output| {
                let response = serde_json::from_slice(&output.line).ok()?;
                self.protocol.build_outcome(row.clone(), &response, &mut remaining_bytes).ok()
            });
            if outcome.is_some() {
                calls.items.finish_row(row_ids[index], false);
                outputs.extend(saved_output.map(|output| (row_ids[index], output)));
            } else {
                new_rows.push(row);
                new_indexes.push(index);
            }
            outcomes.push(outcome);
        }
        calls.items.add_outputs(outputs.into_iter());

        // For each line that is added to the checkpoint, the index of its row.
        let line_indexes = parking_lot::Mutex::new(Vec::new());
        let on_outcome = |new_index: usize, line: Option<&[u8]>| {
            let index = new_indexes[new_index];
            if let Some(line) = line {
                checkpoint.add_line(keys[index], line);
                line_indexes.lock().push(index);
            }
            calls.items.finish_row(row_ids[index], line.is_none());
        };
        let process_new_rows = async {
            let mut worker = calls.unless_stopped(worker.lock()).await?;
            worker
                .process_rows(&self.protocol, new_rows, &on_outcome, || calls.is_cancelled())
                .await
        };
        let process_result = tokio::select! {
            process_result = process_new_rows => process_result,
            Err(error) = checkpoint.save_periodically() => Err(error),
        };
        // Saved before any later processor makes external calls, since the consumer may crash during them.
        let processor = calls.items.get_processor();
        if process_result.is_ok() && processor.index + 1 < processor.count {
            checkpoint.save_new_lines().await?;
        }
        let process_result = process_result.map(|new_outcomes| {
            new_indexes
                .iter()
                .zip(new_outcomes)
                .for_each(|(index, outcome)| outcomes[*index] = outcome);
        });
        let lines = line_indexes.into_inner().into_iter().zip(checkpoint.into_lines());
        calls.items.add_outputs(
            lines
                .filter(|(index, _)| !matches!(outcomes[*index], Some(Outcome::Reject(_))))
                .map(|(index, (key, line))| (row_ids[index], CommandOutput { key, line })),
        );
        process_result?;
        calls.unless_stopped(ready(())).await?;

        let defer_row = |row_id: &u128| {
            calls.items.mark_untried(&[*row_id]);
            Outcome::Reject(UNTRIED_CAUSE.to_owned())
        };
        let outcomes = outcomes.into_iter().zip(row_ids);
        Ok(outcomes.map(|(outcome, row_id)| outcome.unwrap_or_else(|| defer_row(row_id))).collect())
    }
}
