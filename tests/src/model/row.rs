//! The rows of the source and of the sink.

use chrono::{DateTime, Utc};

/// The values of the job's `day` parameter. Each selects a disjoint set of rows.
pub const DAYS: [&str; 2] = ["2026-12-01", "2026-12-02"];

/// The number of distinct accounts per day. It is small so that most accounts have several rows.
pub const ACCOUNTS_PER_DAY: i64 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Row {
    /// The primary key, which also determines the source order.
    pub id: i64,
    /// An index into [`DAYS`].
    pub day_index: usize,
    pub account: i64,
    /// In thousandths.
    pub amount: i64,
    pub coupon: Option<i64>,
    pub priority: i64,
    /// Unique to this version of this row, and greater than that of any earlier version.
    pub revision: i64,
    /// The job divides `revision` by this value: 0 fails in the `map`, and -1 violates the sink's CHECK constraint.
    pub divisor: i64,
    /// Whether the job's filter drops the row.
    pub is_excluded: bool,
    /// Whether `amount` had more decimal places than the sink's column when the row was written.
    pub exceeds_sink_scale: bool,
    /// Whether the row committed after rows with a greater time and version.
    pub is_late: bool,
    /// Whether `changed_at` was advanced. A time source may already have read the row with its earlier timestamp.
    pub has_updated_timestamp: bool,
    pub changed_at: DateTime<Utc>,
}

impl Row {
    /// An invalid row can never be written.
    pub fn is_invalid(&self) -> bool {
        self.divisor != 1
    }

    pub fn can_fail(&self) -> bool {
        !self.is_excluded && (self.is_invalid() || self.exceeds_sink_scale)
    }

    pub fn format_amount(&self) -> String {
        let text = format!("{}.{:03}", self.amount / 1000, self.amount % 1000);
        text.strip_suffix('0').unwrap_or(&text).to_owned()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SinkRow {
    pub id: Option<i64>,
    pub account: i64,
    /// In thousandths.
    pub amount: Option<i64>,
    pub coupon: Option<i64>,
    pub priority: Option<i64>,
    pub revision: Option<i64>,
}

impl From<&Row> for SinkRow {
    fn from(row: &Row) -> Self {
        Self {
            id: Some(row.id),
            account: row.account,
            amount: Some(row.amount),
            coupon: row.coupon,
            priority: Some(row.priority),
            revision: Some(row.revision),
        }
    }
}
