//! `filter`: keeps the rows for which a condition is true.

use async_trait::async_trait;
use chunkline_connector::processor::{Context, FieldOrigin, Outcome, Processor, Setup};
use chunkline_core::error::Result;
use chunkline_core::item::{Columns, Row};
use chunkline_expression::Expression;
use chunkline_job::Spanned;
use schemars::JsonSchema;
use serde::Deserialize;

/// Keeps the rows for which a condition is true.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Options {
    /// An SQL condition.
    keep: Spanned<String>,
}

struct Filter {
    keep_condition: Expression,
    columns: Columns,
}

pub(crate) fn build_filter(setup: &Setup<'_>) -> Result<Box<dyn Processor>> {
    Ok(Box::new(Filter::new(setup)?))
}

impl Filter {
    fn new(setup: &Setup<'_>) -> Result<Self> {
        let Setup { job, settings, input, .. } = *setup;
        let Options { keep } = settings.parse()?;
        let (environment, sql) = (job.get_environment(), settings.validate_sql(&keep)?);
        let keep = environment
            .compile_condition(sql, input)
            .map_err(|error| settings.error(&keep, error))?;
        Ok(Self { keep_condition: keep, columns: input.clone() })
    }

    fn filter_row(&self, row: Row) -> Outcome {
        match self.keep_condition.is_true_for(&row) {
            Ok(true) => Outcome::Keep(row),
            Ok(false) => Outcome::Skip,
            Err(error) => Outcome::Reject(error.at("`keep`").to_string()),
        }
    }
}

#[async_trait]
impl Processor for Filter {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn get_field_origin(&self, field: usize) -> Option<FieldOrigin> {
        Some(FieldOrigin::Input(field))
    }

    fn list_condition_fields(&self) -> Option<Vec<usize>> {
        Some(self.keep_condition.list_fields())
    }

    async fn process(&self, rows: Vec<Row>, _: Context<'_>) -> Result<Vec<Outcome>> {
        Ok(rows.into_iter().map(|row| self.filter_row(row)).collect())
    }
}

#[cfg(test)]
mod tests {
    use chunkline_core::item::Value;

    use super::*;
    use crate::map::tests::build_processor;

    #[test]
    fn only_a_true_condition_keeps_a_row() {
        let filter = build_processor("keep = '10 / a > :rate'", Filter::new).unwrap();
        let filter_row = |a: Value| filter.filter_row(vec![a, Value::Null]);
        assert_eq!(filter_row(5.into()), Outcome::Keep(vec![5.into(), Value::Null]));
        assert_eq!(filter_row(10.into()), Outcome::Skip);
        assert_eq!(filter_row(Value::Null), Outcome::Skip);
        assert_eq!(filter_row(0.into()), Outcome::Reject("`keep`: division by zero".into()));
    }

    #[test]
    fn a_filter_lists_the_fields_of_its_condition() {
        for (condition, expected) in [
            ("a > 1 AND a < 9", &[0][..]),
            ("CASE WHEN b IS NULL THEN 1 ELSE abs(a) END IN (1, 2)", &[0, 1]),
            ("true", &[]),
        ] {
            let filter = build_processor(&format!("keep = '{condition}'"), Filter::new).unwrap();
            assert_eq!(filter.list_condition_fields().unwrap(), expected, "{condition}");
        }
    }

    #[test]
    fn a_condition_must_be_boolean() {
        let error = build_processor("keep = 'a + 1'", Filter::new).err().unwrap().to_string();
        assert!(error.contains("line 8: expected boolean, found integer"), "{error}");
    }
}
