//! A small chart of a rate over time.

use askama::Template;
use itertools::Itertools;

/// Drawn in a 100 × 100 view box, which the page scales.
#[derive(Template)]
#[template(path = "chart.html")]
pub struct Chart {
    points: String,
    limit: Option<String>,
}

/// The top of the y axis, as a multiple of the maximum value.
const Y_AXIS_MAX_FACTOR: f64 = 1.15;

impl Chart {
    pub fn new(values: &[f64], limit: Option<f64>) -> Self {
        let max_value = values.iter().copied().chain(limit).fold(f64::MIN_POSITIVE, f64::max);
        let format_y =
            |value: f64| format!("{:.1}", 100.0 - value / max_value / Y_AXIS_MAX_FACTOR * 100.0);
        let x_step = 100.0 / (values.len().max(2) - 1) as f64;
        let format_point = |(index, value): (usize, &f64)| {
            format!("{:.1},{}", index as f64 * x_step, format_y(*value))
        };
        // A line needs at least two points.
        let plotted_values = values.iter().filter(|_| values.len() > 1);
        Self {
            points: plotted_values.enumerate().map(format_point).join(" "),
            limit: limit.map(format_y),
        }
    }
}
