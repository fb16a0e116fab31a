//! The version of an item, for a source that deletes or marks items after they are processed.

use serde::{Deserialize, Serialize};

use super::Key;

/// An item's key and its `Item::digest`, which identifies the content that was read.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ItemVersion {
    pub key: Key,
    /// 0 if the message or the clean-up record was stored without versions. A digest of 0 matches any content.
    pub digest: u64,
}

impl ItemVersion {
    pub fn has_digest(&self) -> bool {
        self.digest != 0
    }

    pub fn matches_digest(&self, current_digest: u64) -> bool {
        !self.has_digest() || self.digest == current_digest
    }
}
