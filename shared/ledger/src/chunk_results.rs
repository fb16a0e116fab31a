//! What a commit records in the ledger for each of its chunks.

use chunkline_core::error::Result;
use chunkline_core::item::{ItemVersion, Key};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Commit, Completion};

/// What a commit records for one chunk, besides its rows. A receipt stores it, so its field names must not change.
#[derive(Serialize, Deserialize)]
pub struct ChunkResult {
    pub completion: Completion,
    /// The items to delete or mark after the commit.
    pub consumed: Vec<ItemVersion>,
    pub deferred: Vec<Key>,
    /// Whether the step has side effects, so that the chunk has a lease and saved responses.
    pub has_lease: bool,
    pub obsolete_records: Vec<u128>,
    /// The key and content of each record to insert. They are inserted after `obsolete_records` are deleted.
    pub new_records: Vec<(u128, Vec<u8>)>,
}

impl Commit<'_> {
    /// Records `results`, one for each claimed chunk of a run of `job`, and commits.
    pub async fn finish_with_results(mut self, job: &str, results: Vec<ChunkResult>) -> Result<()> {
        match self.remote.take() {
            None => self.record_results(job, results).await,
            Some(remote) => {
                Box::pin(remote.finish(self.transaction, self.execution, job, results)).await
            }
        }
    }

    /// Like [`Self::finish_with_results`], for a transaction of the ledger's database.
    pub(crate) async fn record_results(
        mut self,
        job: &str,
        results: Vec<ChunkResult>,
    ) -> Result<()> {
        for ChunkResult { completion, consumed, deferred, .. } in &results {
            if !consumed.is_empty() {
                self.record_cleanup(job, completion.chunk, consumed).await?;
            }
            if !deferred.is_empty() {
                self.record_deferral(completion.chunk, deferred).await?;
            }
        }
        if results.iter().any(|result| result.has_lease) {
            let obsolete_records =
                results.iter().flat_map(|result| result.obsolete_records.clone()).collect_vec();
            self.delete_records(&obsolete_records).await?;
            for result in results.iter().filter(|result| !result.new_records.is_empty()) {
                self.insert_records(result.completion.chunk, &result.new_records).await?;
            }
            self.release_leases(results.iter().map(|result| result.completion.chunk).collect_vec())
                .await?;
        }
        self.finish(&results.into_iter().map(|result| result.completion).collect_vec()).await
    }
}
