//! The settings of the `aggregate` processor.

use chunkline_core::error::Result;
use chunkline_core::item::{Aggregation, Column, Columns, Measure, Merge, Type};
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{ConfigTable, OneOrMany, Ordered, Spanned};

/// Totals for each group of items, which a sink with mode = "accumulate" merges.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AggregateSettings {
    /// The field or fields that make a group.
    group_by: Spanned<OneOrMany<String>>,
    /// The field that gets the number of rows.
    count: Option<Spanned<String>>,
    /// `new_field = "field"`: its sum.
    #[serde(default)]
    sum: Ordered<Spanned<String>>,
    /// `new_field = "field"`: its least value.
    #[serde(default)]
    min: Ordered<Spanned<String>>,
    /// `new_field = "field"`: its greatest value.
    #[serde(default)]
    max: Ordered<Spanned<String>>,
}

impl AggregateSettings {
    /// The value of a processor's `type` key that selects the aggregate processor.
    pub const TYPE: &str = "aggregate";

    /// The fields that an `aggregate` with these settings reads.
    pub fn list_fields(settings: &ConfigTable) -> Result<Vec<String>> {
        let Self { group_by, sum, min, max, .. } = settings.parse()?;
        let measure_entries = [sum, min, max].into_iter().flat_map(|measures| measures.0);
        let fields = group_by
            .into_inner()
            .0
            .into_iter()
            .chain(measure_entries.map(|(_, field)| field.into_inner()));
        Ok(fields.unique().collect())
    }

    pub fn build_aggregation(settings: &ConfigTable, input: &Columns) -> Result<Aggregation> {
        let Self { group_by: keys, count, sum, min, max } = settings.parse()?;
        let group_by =
            keys.get_ref().0.iter().map(|name| input.position(name)).collect::<Result<Vec<_>>>();
        let group_by = group_by.map_err(|error| settings.error(&keys, error))?;

        let count_measure = count.map(|name| Measure {
            column: Column::new(name.into_inner(), Type::Integer),
            merge: Merge::Add,
            field: None,
        });
        let mut measures = Vec::from_iter(count_measure);
        for (merge, Ordered(output_fields)) in
            [(Merge::Add, sum), (Merge::Min, min), (Merge::Max, max)]
        {
            for (name, field) in output_fields {
                let measure = Measure::new(name.into_inner(), merge, field.get_ref(), input);
                measures.push(measure.map_err(|error| settings.error(&field, error))?);
            }
        }
        if group_by.is_empty() || measures.is_empty() {
            return Err(settings.table_error(
                "an aggregate needs a field in `group_by` (a map can set a constant one), and a count, sum, min or max",
            ));
        }
        Ok(Aggregation { input: input.clone(), group_by, measures })
    }
}
