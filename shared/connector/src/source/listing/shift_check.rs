//! Decides whether a numbered listing can have skipped a record that shifted onto a page that was already read.
//!
//! No record is skipped if either of these holds:
//!
//! - Every page after the first starts with an unchanged record of an earlier page, so there is no gap between them.
//! - The previous pass repeated no key, and this pass has all of its keys. The records before each of its pages then
//!   still existed when that page was read, so no unread record can have shifted before it.

use serde::{Deserialize, Serialize};

/// The state of the check for one pass.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ShiftCheck {
    /// Whether a page after the first started with a record that this pass had not yet read.
    pub may_have_gap: bool,
    /// The truncated hash of the previous page's last key.
    pub last_key_hash: Option<u64>,
    key_count: u64,
    /// The number of keys that the previous pass also had.
    retained_key_count: u64,
    /// The `key_count` of the previous pass, unless it repeated a key.
    expected_key_count: Option<u64>,
}

impl ShiftCheck {
    /// Returns the check for the pass that follows this one.
    pub fn create_next(&self, has_repeated_key: bool) -> Self {
        Self {
            expected_key_count: (!has_repeated_key).then_some(self.key_count),
            ..Self::default()
        }
    }

    /// Counts a key that is new in this pass.
    pub fn count_key(&mut self, is_in_previous_pass: bool) {
        self.key_count += 1;
        self.retained_key_count += u64::from(is_in_previous_pass);
    }

    pub fn is_verified(&self) -> bool {
        !self.may_have_gap || self.expected_key_count == Some(self.retained_key_count)
    }
}
