//! Rounds of deferred items. A round starts when every planned chunk is complete.

use chunkline_core::bounds::Bounds;
use chunkline_core::message::DeferralState;
use chunkline_ledger::PlannedChunk;

/// The state of the deferral rounds. It is not stored, so after a takeover the count restarts at round 0. This does not
/// affect the run's results.
#[derive(Default)]
pub(super) struct DeferralRounds {
    round: u32,
    item_count: Option<usize>,
    is_final: bool,
}

impl DeferralRounds {
    /// Starts a round of `item_count` items. If `item_count` has not decreased since the previous round, this round is
    /// final: its items cannot be deferred again.
    pub fn start_round(&mut self, item_count: usize) {
        self.round += 1;
        self.is_final = self
            .item_count
            .replace(item_count)
            .is_some_and(|previous_count| item_count >= previous_count);
    }

    pub fn get_state(&self, chunk: &PlannedChunk) -> DeferralState {
        let was_deferred =
            matches!(chunk.bounds, Bounds::Keys(_)) && chunk.retry_of_chunk.is_none();
        DeferralState { round: self.round.max(was_deferred.into()), is_allowed: !self.is_final }
    }
}
