//! API usage per run and API, for the run summary and for enforcing `budget`.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use chunkline_core::error::Result;
use chunkline_database::arguments;
use chunkline_job::Cost;
use serde::{Deserialize, Serialize};

use crate::{Ledger, decode_msgpack};

/// A total or a delta. A refund is a negative delta.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ApiUsage {
    pub calls: i64,
    pub cache_hits: i64,
    pub cost: Cost,
}

impl AddAssign for ApiUsage {
    fn add_assign(&mut self, delta: Self) {
        self.calls += delta.calls;
        self.cache_hits += delta.cache_hits;
        self.cost = self.cost + delta.cost;
    }
}

/// Keyed by step number.
pub type UsageByStep = BTreeMap<i64, ApiUsage>;

impl Ledger {
    /// Returns the usage of each step of `run`, summed over all APIs.
    pub async fn get_api_usage(&self, run: &str) -> Result<UsageByStep> {
        let sql = "SELECT content FROM chunkline_api_usage WHERE run = $1";
        let mut sums = UsageByStep::new();
        for (content,) in self.database.fetch::<(Vec<u8>,)>(sql, &arguments![run]).await? {
            for (step, usage) in decode_msgpack::<UsageByStep>(&content)? {
                *sums.entry(step).or_default() += usage;
            }
        }
        Ok(sums)
    }
}
