//! Decides which waiting calls fit a run's `budget`. A call's maximum cost is charged before it is sent, and the
//! difference from its actual cost is refunded when it ends.

use chunkline_core::error::Error;
use chunkline_job::{Api, Budget, Cost};
use chunkline_ledger::{ApiUsage, UsageByStep};

use crate::limiter::{CostEvidence, InFlight, Overrun};

/// The fraction of `budget.cost` that concurrent calls may reserve. A crash loses their reservations, so this bounds
/// the part of the budget that one crash wastes.
const MAX_IN_FLIGHT_FRACTION: f64 = 0.05;

/// The number of zero-cost responses that raise the concurrency limit by 1. Such a response is only weak evidence that
/// the declared `cost` is an upper bound.
const FREE_RESPONSES_PER_PERMIT: u32 = 8;

/// A run's usage of one API, and its remaining budget.
pub struct Balance<'a> {
    api: &'a Api,
    total_usage: ApiUsage,
    evidence: CostEvidence,
    in_flight: InFlight,
}

impl<'a> Balance<'a> {
    pub fn new(
        api: &'a Api,
        usage: &UsageByStep,
        evidence: CostEvidence,
        in_flight: InFlight,
    ) -> Self {
        let mut total_usage = ApiUsage::default();
        usage.values().for_each(|step_usage| total_usage += *step_usage);
        Self { api, total_usage, evidence, in_flight }
    }

    /// Returns the length of the longest prefix of `max_costs` whose calls may start.
    pub fn count_admitted_calls(&self, max_costs: &[Cost]) -> usize {
        let budget = self.api.budget;
        let (mut used, mut in_flight) = (self.total_usage, self.in_flight);
        let admit_call = |&&cost: &&Cost| {
            used += ApiUsage { calls: 1, cost, cache_hits: 0 };
            in_flight.call_count += 1;
            in_flight.reserved_cost = in_flight.reserved_cost + cost;
            budget.calls.is_none_or(|max| used.calls <= max)
                && budget
                    .cost
                    .is_none_or(|max| used.cost <= max && self.allows_in_flight(in_flight, max))
        };
        max_costs.iter().take_while(admit_call).count()
    }

    /// The concurrency limit starts at 1 and doubles with each round trip, so a `cost` that is too low is detected
    /// while few calls are in flight.
    fn allows_in_flight(&self, in_flight: InFlight, max_cost: Cost) -> bool {
        let CostEvidence { paid_count, free_count, overrun } = self.evidence;
        let other_call_count = in_flight.call_count - 1;
        overrun.is_none()
            && other_call_count <= paid_count.saturating_add(free_count / FREE_RESPONSES_PER_PERMIT)
            && (other_call_count == 0
                || in_flight.reserved_cost <= max_cost.scale(MAX_IN_FLIGHT_FRACTION))
    }

    /// Returns the error that ends a run whose next call was not admitted, or `None` if a call in flight may still
    /// release its permit unused or cost less than it reserved.
    pub fn get_termination_error(&self) -> Option<Error> {
        if let Some(overrun) = self.evidence.overrun {
            return Some(overrun.to_error(self.api));
        }
        let (name, ApiUsage { calls, cost, .. }) = (&self.api.name, self.total_usage);
        let state = match self.api.budget {
            _ if self.in_flight.call_count > 0 => return None,
            Budget { cost: Some(max_cost), calls: max_calls }
                if max_calls.is_none_or(|max| calls < max) =>
            {
                format!(
                    "has cost {cost}, and its next call could exceed `budget.cost` of {max_cost}"
                )
            }
            _ => format!("has made {calls} calls, and `budget.calls` allows no more"),
        };
        let message = format!("the API {name}: this run {state}; raise the budget to continue");
        Some(Error::exhausted(message).with_code("api_budget_exhausted"))
    }
}

impl Overrun {
    pub fn to_error(self, api: &Api) -> Error {
        let Self { max_cost, actual_cost } = self;
        Error::fatal(format!(
            "the API {} reports a cost of {actual_cost} for a call whose declared maximum is {max_cost}, so \
             `budget.cost` cannot be enforced; raise the processor's `cost`, or for `llm` check \
             `overhead_tokens` and `max_tokens_field`, and repeat the command",
            api.name
        ))
        .with_code("api_cost_above_maximum")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to_cost(amount: f64) -> Cost {
        Cost::from_f64(amount).unwrap()
    }

    fn build_api(budget: &str) -> Api {
        toml::from_str(&format!("base_url = 'http://localhost'\nbudget = {{ {budget} }}")).unwrap()
    }

    #[test]
    fn calls_are_admitted_in_order_until_a_limit_is_reached() {
        let api = build_api("calls = 5, cost = 100");
        let evidence = CostEvidence { paid_count: 100, ..CostEvidence::default() };
        for (step_cost, max_costs, expected_count) in [
            (20.0, [0.1; 4], 3),
            (49.7, [0.6, 0.1, 0.0, 0.0], 1),
            (49.7, [0.5, 0.1, 0.1, 0.0], 2),
            (49.7, [0.7, 0.1, 0.0, 0.0], 0),
        ] {
            let usage = ApiUsage { calls: 1, cost: to_cost(step_cost), cache_hits: 0 };
            let usage = [(1, usage), (2, usage)].into();
            let balance = Balance::new(&api, &usage, evidence, InFlight::default());
            assert_eq!(balance.count_admitted_calls(&max_costs.map(to_cost)), expected_count);
        }
    }

    #[test]
    fn concurrency_is_limited_by_the_responses_and_by_a_fraction_of_the_budget() {
        // The budget, the paid and free responses, the calls in flight, and the expected number of admitted calls.
        for (budget, paid_count, free_count, call_count, expected_count) in [
            ("calls = 9000", 0, 0, 0, 500),
            ("cost = 1e9", 0, 0, 0, 1),
            ("cost = 1e9", 0, 7, 1, 0),
            ("cost = 1e9", 0, 80, 1, 10),
            ("cost = 1e9", 15, 0, 0, 16),
            ("cost = 1e9", 999, 0, 0, 500),
            ("cost = 3200", 999, 0, 0, 160),
            ("cost = 3200", 999, 0, 150, 10),
            ("cost = 1", 999, 0, 0, 1),
            ("cost = 0.9", 999, 0, 0, 0),
        ] {
            let api = build_api(budget);
            let evidence = CostEvidence { paid_count, free_count, overrun: None };
            let in_flight = InFlight { call_count, reserved_cost: to_cost(call_count.into()) };
            let balance = Balance::new(&api, &UsageByStep::new(), evidence, in_flight);
            let admitted_count = balance.count_admitted_calls(&[Cost::ONE; 500]);
            assert_eq!(admitted_count, expected_count, "{budget}, {evidence:?}");
        }
    }

    #[test]
    fn an_overrun_ends_the_run_while_calls_are_in_flight() {
        let api = build_api("cost = 1e9");
        let overrun = Some(Overrun { max_cost: Cost::ONE, actual_cost: to_cost(2.0) });
        let evidence = CostEvidence { paid_count: 99, free_count: 0, overrun };
        let in_flight = InFlight { call_count: 3, reserved_cost: to_cost(3.0) };
        let balance = Balance::new(&api, &UsageByStep::new(), evidence, in_flight);
        assert_eq!(balance.count_admitted_calls(&[Cost::ONE]), 0);
        assert_eq!(balance.get_termination_error().unwrap().code(), Some("api_cost_above_maximum"));
    }
}
