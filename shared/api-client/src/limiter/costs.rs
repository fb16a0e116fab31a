//! The part of the limiter state that `budget.cost` needs: the reservations of a run's calls in flight, and whether its
//! responses have stayed within their reservations.

use std::ops::AddAssign;

use chunkline_core::execution::StepExecutionId;
use chunkline_job::Cost;
use serde::{Deserialize, Serialize};

use super::{LimiterState, Report};

/// The amount that one call consumes from its API's limits.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Charge {
    /// In the unit of `budget.cost`.
    pub cost: Cost,
    /// In the unit of `cost_rate`.
    pub rate_cost: u64,
}

/// A call that cost more than its declared maximum.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Overrun {
    pub max_cost: Cost,
    pub actual_cost: Cost,
}

/// Cost statistics of one step execution's responses, or a delta to add to those statistics.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CostEvidence {
    /// The number of responses with a nonzero cost.
    pub paid_count: u32,
    pub free_count: u32,
    /// The first overrun, if the run has a `budget.cost`.
    pub overrun: Option<Overrun>,
}

impl AddAssign for CostEvidence {
    fn add_assign(&mut self, other: Self) {
        self.paid_count = self.paid_count.saturating_add(other.paid_count);
        self.free_count = self.free_count.saturating_add(other.free_count);
        self.overrun = self.overrun.or(other.overrun);
    }
}

/// The count and total reserved cost of the calls that hold a permit.
#[derive(Debug, Clone, Copy, Default)]
pub struct InFlight {
    pub call_count: u32,
    pub reserved_cost: Cost,
}

impl LimiterState {
    pub fn get_cost_evidence(&self, execution: &StepExecutionId) -> CostEvidence {
        let run = self.runs.get(&execution.run);
        run.filter(|run| run.evidence_execution == (execution.epoch, execution.step))
            .map_or_default(|run| run.cost_evidence)
    }

    /// Sums the permits and reservations of all members of `report.run`. `reserved_cost` is the reporting member's
    /// current value.
    pub fn sum_in_flight(&self, report: &Report, reserved_cost: Cost) -> InFlight {
        let mut sum = InFlight { call_count: report.permit_count, reserved_cost };
        for (id, member) in &self.members {
            if *id != report.member && member.run == report.run {
                sum.call_count += member.permit_count;
                sum.reserved_cost = sum.reserved_cost + member.reserved_cost;
            }
        }
        sum
    }

    /// Stores the member's `reserved_cost`, which includes the newly granted permits. Also stores `evidence`, unless a
    /// later execution has superseded `execution`. Must be called after `grant_permits` for `report`.
    pub fn store_costs(
        &mut self,
        report: &Report,
        execution: &StepExecutionId,
        evidence: CostEvidence,
        reserved_cost: Cost,
    ) {
        let run = self.runs.entry(report.run.clone()).or_default();
        let epoch_and_step = (execution.epoch, execution.step);
        if epoch_and_step >= run.evidence_execution {
            (run.evidence_execution, run.cost_evidence) = (epoch_and_step, evidence);
        }
        self.members.entry(report.member).or_default().reserved_cost = reserved_cost;
    }
}
