//! A measurement and its optional target.

use std::fmt;

pub struct Figure {
    label: String,
    value: f64,
    /// The target's description, and whether `value` meets it.
    target: Option<(String, bool)>,
}

impl Figure {
    pub fn new(label: impl Into<String>, value: f64) -> Self {
        Self { label: label.into(), value, target: None }
    }

    pub fn at_most(self, limit: f64) -> Self {
        Self { target: Some((format!("at most {limit}"), self.value <= limit)), ..self }
    }

    pub fn at_least(self, minimum: f64) -> Self {
        Self { target: Some((format!("at least {minimum}"), self.value >= minimum)), ..self }
    }

    pub fn misses_target(&self) -> bool {
        matches!(self.target, Some((_, false)))
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:<64}{:>10}", self.label, (self.value * 1000.0).round() / 1000.0)?;
        match &self.target {
            Some((target, true)) => write!(out, "   {target}"),
            Some((target, false)) => write!(out, "   {target}: MISSED"),
            None => Ok(()),
        }
    }
}
