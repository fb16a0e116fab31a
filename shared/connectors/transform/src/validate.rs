//! `validate`: fails the items that break a rule.

use async_trait::async_trait;
use chunkline_connector::processor::{Context, FieldOrigin, Outcome, Processor, Setup};
use chunkline_core::error::Result;
use chunkline_core::item::{Columns, Row};
use chunkline_expression::Expression;
use chunkline_job::{Ordered, Spanned};
use schemars::JsonSchema;
use serde::Deserialize;

/// Fails the items that break a rule.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Options {
    /// `"message" = "condition"`: an item fails with the message of the first SQL condition that is false or null.
    rules: Ordered<Spanned<String>>,
}

struct Validator {
    /// Each rule's message and condition.
    rules: Vec<(String, Expression)>,
    columns: Columns,
}

pub(crate) fn build_validator(setup: &Setup<'_>) -> Result<Box<dyn Processor>> {
    Ok(Box::new(Validator::new(setup)?))
}

impl Validator {
    fn new(setup: &Setup<'_>) -> Result<Self> {
        let Setup { job, settings, input, .. } = *setup;
        let Options { rules: Ordered(entries) } = settings.parse()?;
        let mut rules = Vec::new();
        for (message, sql) in entries {
            let condition =
                job.get_environment().compile_condition(settings.validate_sql(&sql)?, input);
            rules.push((
                message.into_inner(),
                condition.map_err(|error| settings.error(&sql, error))?,
            ));
        }
        Ok(Self { rules, columns: input.clone() })
    }

    fn validate_row(&self, row: Row) -> Outcome {
        let find_violation =
            |(message, condition): &(String, Expression)| match condition.is_true_for(&row) {
                Ok(is_true) => (!is_true).then(|| message.clone()),
                Err(error) => Some(error.at(message).to_string()),
            };
        match self.rules.iter().find_map(find_violation) {
            Some(cause) => Outcome::Reject(cause),
            None => Outcome::Keep(row),
        }
    }
}

#[async_trait]
impl Processor for Validator {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn get_field_origin(&self, field: usize) -> Option<FieldOrigin> {
        Some(FieldOrigin::Input(field))
    }

    fn list_condition_fields(&self) -> Option<Vec<usize>> {
        Some(Vec::new())
    }

    async fn process(&self, rows: Vec<Row>, _: Context<'_>) -> Result<Vec<Outcome>> {
        Ok(rows.into_iter().map(|row| self.validate_row(row)).collect())
    }
}
