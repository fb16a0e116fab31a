//! A command's response to one row. Commands are often fast, so the output is saved as a record in the ledger only if
//! its item is not written to the sink, or may be read from the source again.

use chunkline_core::secret::RedactedBytes;

use crate::{compress, decompress};

pub struct CommandOutput {
    /// The key of the output's record in the ledger.
    pub key: u128,
    pub line: Vec<u8>,
}

/// An output that is in memory until its chunk ends.
pub struct PendingOutput {
    /// The index of its item in the chunk.
    pub item_index: usize,
    /// The [`CallingProcessor::index`](crate::CallingProcessor::index) of its command.
    pub processor_index: usize,
    pub output: CommandOutput,
}

impl CommandOutput {
    pub fn from_record(key: u128, content: &[u8]) -> Option<Self> {
        Some(Self { key, line: decompress::<RedactedBytes>(content)?.restore()? })
    }

    /// Returns the key and the content to save.
    pub fn to_record(&self) -> (u128, Vec<u8>) {
        (self.key, compress(&RedactedBytes::new(&self.line)))
    }
}
