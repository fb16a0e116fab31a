//! Computes a call's charge: the maximum before it is sent, and the actual usage after the response arrives.

use reqwest::StatusCode;

use crate::limiter::Charge;
use crate::{Answer, Call};

/// The statuses with which a proxy reports that the API did not respond in time. 524 is Cloudflare's.
const GATEWAY_TIMEOUT_STATUSES: [u16; 2] = [StatusCode::GATEWAY_TIMEOUT.as_u16(), 524];

/// The token counts of a call whose cost is measured in a unit other than tokens, such as money.
#[derive(Clone, Copy)]
pub struct TokenUsage<'a> {
    pub max_count: u64,
    /// Returns the call's actual token count, if the response reports one.
    pub read_count: &'a (dyn Fn(&Answer) -> Option<u64> + Send + Sync),
}

impl<T> Call<'_, T> {
    pub(crate) fn get_max_charge(&self) -> Charge {
        let cost = self.request.cost;
        Charge { cost, rate_cost: self.tokens.map_or(cost.round_up(), |tokens| tokens.max_count) }
    }

    /// Returns the usage that `response` reports, or else the maximum.
    pub(crate) fn read_charge(&self, response: &Answer) -> Charge {
        // The API may still complete the call, and charge for it.
        if GATEWAY_TIMEOUT_STATUSES.contains(&response.status.as_u16()) {
            return self.get_max_charge();
        }
        let cost = (self.read_usage)(response).unwrap_or(self.request.cost);
        let rate_cost = self.tokens.map_or(cost.round_up(), |tokens| {
            (tokens.read_count)(response).unwrap_or(tokens.max_count)
        });
        Charge { cost, rate_cost }
    }
}
