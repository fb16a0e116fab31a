//! Cached read positions, from which a later read can continue.

use std::collections::VecDeque;

use chunkline_core::error::Result;
use itertools::Itertools;
use parking_lot::Mutex;

use crate::layout::Layout;
use crate::record::{Record, RecordReader};

/// Allows a few interleaved sequential reads. The limit is low because each cursor holds buffers and an open file.
const MAX_CACHED_CURSORS: usize = 8;

/// A read position in the records below the header.
pub(crate) struct Cursor {
    records: Box<dyn RecordReader>,
    record: Record,
    /// The line of the last record returned.
    last_returned_line: i64,
    /// Whether `record` has been read but not yet returned.
    has_pending_record: bool,
}

impl Cursor {
    pub fn new(layout: &Layout) -> Result<Self> {
        let records = layout.open_records()?;
        let mut cursor = Self {
            records,
            record: Record::default(),
            last_returned_line: 0,
            has_pending_record: false,
        };
        while cursor.read_record_through(layout.header.line)?.is_some() {}
        Ok(cursor)
    }

    /// Returns the next record, or `None` at the end of the file or if the record starts after `last_line`.
    pub fn read_record_through(&mut self, last_line: i64) -> Result<Option<&Record>> {
        self.has_pending_record =
            self.has_pending_record || self.records.read_record(&mut self.record)?;
        if !self.has_pending_record || self.record.line > last_line {
            return Ok(None);
        }
        self.has_pending_record = false;
        self.last_returned_line = self.record.line;
        Ok(Some(&self.record))
    }
}

/// The cursors of the most recently finished reads.
#[derive(Default)]
pub(crate) struct CursorCache(Mutex<VecDeque<Cursor>>);

impl CursorCache {
    /// Removes and returns the cursor with the greatest `last_returned_line` that is less than `line`.
    pub fn take_before(&self, line: i64) -> Option<Cursor> {
        let mut cursors = self.0.lock();
        let usable_indexes = cursors.iter().positions(|cursor| cursor.last_returned_line < line);
        let nearest_index =
            usable_indexes.max_by_key(|&index| cursors[index].last_returned_line)?;
        cursors.remove(nearest_index)
    }

    pub fn insert(&self, cursor: Cursor) {
        let mut cursors = self.0.lock();
        cursors.push_front(cursor);
        cursors.truncate(MAX_CACHED_CURSORS);
    }
}
