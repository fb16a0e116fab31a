//! Queries that evaluate a list of values by the types and collations of a table's columns.

use std::borrow::Cow;

use chunkline_core::error::Result;
use chunkline_core::item::{Row, Value};
use itertools::Itertools;

use crate::backend::ValueQuery;
use crate::dialect::LocalTime;
use crate::write_catalog::Normalization;
use crate::{Transaction, WritePlan};

/// Keeps a statement under SQLite's limit on arguments and MySQL's default `max_allowed_packet`.
const VALUES_PER_QUERY: usize = 5000;

impl Transaction {
    /// Returns the values of `field` in `rows`, normalized so that two have the same encoding if and only if the column
    /// treats them as equal. `field` is a key field or `newer`.
    pub async fn normalize_values<'a>(
        &mut self,
        write: &WritePlan,
        field: usize,
        rows: &[&'a Row],
    ) -> Result<Vec<Cow<'a, Value>>> {
        let normalization = &write.catalog.comparisons[&field].normalization;
        let Normalization::Sql(expression) = normalization else {
            let is_single_precision =
                write.table.columns[write.targets[field]].is_single_precision();
            let normalize_row =
                |row: &&'a Row| normalize_value(&row[field], normalization, is_single_precision);
            return Ok(rows.iter().map(normalize_row).collect());
        };
        let values = rows.iter().map(|row| vec![row[field].clone()]).collect_vec();
        let expression = expression.replace("{}", "given.column2");
        let mut normalized = vec![Cow::Owned(Value::Null); rows.len()];
        for (index, text) in self.query_values(write, &[field], &values, &expression, "").await? {
            normalized[index] = Cow::Owned(text.into());
        }
        Ok(normalized)
    }

    /// Returns the indexes of the `keys` that exist in the table. Each key is matched against the columns of `fields`.
    pub async fn find_existing_keys(
        &mut self,
        write: &WritePlan,
        fields: &[usize],
        keys: &[Row],
    ) -> Result<Vec<usize>> {
        let results =
            self.query_values(write, fields, keys, "'1'", &build_join(write, fields)).await?;
        Ok(results.into_iter().map(|(index, _)| index).collect())
    }

    /// For the stored rows that have one of `keys` and are not null in the column of `field`, returns the key's index
    /// and the row's value in the column of `version_field`.
    pub async fn read_stored_versions(
        &mut self,
        write: &WritePlan,
        keys: &[Row],
        field: usize,
        version_field: usize,
    ) -> Result<Vec<(usize, Value)>> {
        let (key, kind) = (&write.policy.key, write.column(version_field).kind);
        let mut version = write.qualify_column("old", version_field);
        if let Some(local_time) = get_local_time(write, version_field) {
            version = local_time.convert_to_utc(&version);
        }
        let (expression, stored_kind) = self.dialect().cast_to_text(&version, kind);
        let join = format!(
            "{} AND {} IS NOT NULL",
            build_join(write, key),
            write.qualify_column("old", field)
        );
        let parse_version = |text: String| {
            let version =
                Value::parse(&text, stored_kind).and_then(|version| version.convert(kind));
            version.unwrap_or(Value::Other(text))
        };
        let results = self.query_values(write, key, keys, &expression, &join).await?;
        Ok(results
            .into_iter()
            .map(|(index, text)| (index, text.map_or_default(parse_version)))
            .collect())
    }

    /// Runs a [`ValueQuery`] in batches, with the conversions for the columns of `fields`.
    async fn query_values(
        &mut self,
        write: &WritePlan,
        fields: &[usize],
        rows: &[Row],
        expression: &str,
        join: &str,
    ) -> Result<Vec<(usize, Option<String>)>> {
        let conversions = fields
            .iter()
            .map(|field| write.catalog.comparisons[field].conversion.clone())
            .collect_vec();
        let (batch_size, mut results) = (VALUES_PER_QUERY / fields.len(), Vec::new());
        for (batch_index, rows) in rows.chunks(batch_size).enumerate() {
            let query = ValueQuery { rows, conversions: &conversions, expression, join };
            let records = self.get_url().writer()?.query_values(self, &query).await?;
            let offset = batch_index * batch_size;
            results
                .extend(records.into_iter().map(|(index, text)| (offset + index as usize, text)));
        }
        Ok(results)
    }
}

fn normalize_value<'a>(
    value: &'a Value,
    normalization: &Normalization,
    is_single_precision: bool,
) -> Cow<'a, Value> {
    Cow::Owned(match (value, normalization) {
        (Value::Text(text), Normalization::AsciiLowercase) => text.to_ascii_lowercase().into(),
        (Value::Text(text), Normalization::TrimTrailingSpaces) => text.trim_end_matches(' ').into(),
        (Value::Decimal(number), Normalization::Numeric) => number.normalized().into(),
        // Adding 0.0 turns -0.0 into 0.0.
        (Value::Float(number), _) if is_single_precision => {
            (f64::from(*number as f32) + 0.0).into()
        }
        (Value::Float(number), _) => (number + 0.0).into(),
        _ => return Cow::Borrowed(value),
    })
}

fn get_local_time(write: &WritePlan, field: usize) -> Option<&'static dyn LocalTime> {
    write.table.dialect.get_local_time(&write.table.columns[write.targets[field]])
}

fn build_join(write: &WritePlan, fields: &[usize]) -> String {
    let equalities = fields.iter().zip(2..).map(|(field, number)| {
        let (stored_column, input_column) =
            (write.qualify_column("old", *field), format!("given.column{number}"));
        match get_local_time(write, *field) {
            Some(local_time) => local_time.compare_with_utc(&stored_column, "=", &input_column),
            None => format!("{stored_column} = {input_column}"),
        }
    });
    format!("JOIN {} AS old ON {}", write.table.sql, equalities.format(" AND "))
}
