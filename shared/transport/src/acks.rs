//! Acks and nacks one channel's deliveries. Deliveries that complete together share one cumulative ack, since a quorum
//! queue writes each ack to its log.

use std::collections::{BTreeMap, BTreeSet};

use lapin::Acker;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use parking_lot::Mutex;

use crate::Disposition;

#[derive(Default)]
pub(crate) struct AckBatcher {
    tags: Mutex<DeliveryTags<Acker>>,
    send_lock: tokio::sync::Mutex<()>,
}

impl AckBatcher {
    /// Registers the delivery `tag` as in progress. Must be called for each delivery, in delivery order.
    pub fn register_delivery(&self, tag: u64) {
        self.tags.lock().in_progress.insert(tag);
    }

    /// Acks or nacks the delivery `tag`. A send error is ignored: it means that the channel is closed, so the broker
    /// redelivers the message.
    pub async fn settle(&self, tag: u64, acker: Acker, disposition: Disposition) {
        if disposition != Disposition::Ack {
            let requeue = disposition == Disposition::Requeue;
            let _ = acker.nack(BasicNackOptions { requeue, multiple: false }).await;
            self.tags.lock().in_progress.remove(&tag);
            return;
        }
        self.tags.lock().mark_done(tag, acker);
        // Yield, so that the other chunks of the same transaction can join this ack.
        tokio::task::yield_now().await;
        let _send_guard = self.send_lock.lock().await;
        let pending_acks = self.tags.lock().take_pending_acks();
        for (acker, multiple) in pending_acks {
            let _ = acker.ack(BasicAckOptions { multiple }).await;
        }
    }
}

struct DeliveryTags<T> {
    in_progress: BTreeSet<u64>,
    done: BTreeMap<u64, T>,
}

impl<T> Default for DeliveryTags<T> {
    fn default() -> Self {
        Self { in_progress: BTreeSet::new(), done: BTreeMap::new() }
    }
}

impl<T> DeliveryTags<T> {
    fn mark_done(&mut self, tag: u64, acker: T) {
        self.in_progress.remove(&tag);
        self.done.insert(tag, acker);
    }

    /// Returns the acks to send, each with its `multiple` flag: whether it also covers all earlier deliveries.
    fn take_pending_acks(&mut self) -> Vec<(T, bool)> {
        let acks_after_gap = self.done.split_off(self.in_progress.first().unwrap_or(&u64::MAX));
        let cumulative_acker = std::mem::take(&mut self.done).into_values().next_back();
        let individual_acks = acks_after_gap.into_values().map(|acker| (acker, false));
        cumulative_acker.map(|acker| (acker, true)).into_iter().chain(individual_acks).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_ack_covers_a_delivery_that_is_still_in_progress() {
        let mut tags = DeliveryTags { in_progress: (1..=6).collect(), done: BTreeMap::new() };
        [2, 1, 5, 4].into_iter().for_each(|tag| tags.mark_done(tag, tag));
        assert_eq!(tags.take_pending_acks(), [(2, true), (4, false), (5, false)]);
        [6, 3].into_iter().for_each(|tag| tags.mark_done(tag, tag));
        assert_eq!(tags.take_pending_acks(), [(6, true)]);
        assert_eq!(tags.take_pending_acks(), []);
    }
}
