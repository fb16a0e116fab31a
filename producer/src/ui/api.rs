//! The dashboard view that shows one API's usage.

use std::time::Duration;

use askama::Template;
use chunkline_api_client::{AllowanceKind, Usage};
use indicatif::HumanCount;
use itertools::Itertools;

use super::chart::Chart;
use crate::format;

#[derive(Template)]
#[template(path = "api.html")]
pub struct ApiView {
    usage: Usage,
}

impl ApiView {
    pub fn new(usage: Usage) -> Self {
        Self { usage }
    }

    fn build_chart(&self) -> Chart {
        let call_counts = self.usage.history.iter().copied().map(f64::from).collect_vec();
        Chart::new(&call_counts, self.usage.rate_limit)
    }

    /// Returns the concurrency limit, and a caption that says whether it is adaptive or configured.
    fn format_concurrency(&self) -> (String, &'static str) {
        let configured_limit = self.usage.max_concurrency.map(f64::from);
        match (self.usage.adaptive_concurrency, configured_limit) {
            (Some(adaptive_limit), _)
                if configured_limit
                    .is_none_or(|configured_limit| adaptive_limit < configured_limit) =>
            {
                (format::format_rate(adaptive_limit), "adaptive limit")
            }
            (_, Some(configured_limit)) => {
                (format::format_rate(configured_limit), "configured limit")
            }
            _ => ("–".to_owned(), "no limit reached"),
        }
    }
}

fn format_allowance_name(kind: &AllowanceKind) -> String {
    let format_period = |period: &Duration| match period.as_millis() {
        1000 => "a second".to_owned(),
        60_000 => "a minute".to_owned(),
        3_600_000 => "an hour".to_owned(),
        _ => format!("in {}", humantime::format_duration(*period)),
    };
    match kind {
        AllowanceKind::Calls(period) => format!("Calls {}", format_period(period)),
        AllowanceKind::Cost(period) => format!("Cost {}", format_period(period)),
        AllowanceKind::Quota => "Calls today".to_owned(),
    }
}
