//! `fields`, `when` and `distinct`: the rows that one sink of a group receives.

use std::ops::Range;

use chunkline_connector::sink::{Setup, Sink, SinkChunk};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Column, Columns, Row, Value, encode_hash_key};
use chunkline_expression::Expression;
use foldhash::{HashMap, HashMapExt};
use itertools::Itertools;

use crate::sink::settings::FieldSelection;
use crate::sink::{SinkSettings, SqlSink};

/// For one chunk, the values of each field that an earlier sink returned, by row index.
pub(super) type ReturnedValues = Vec<Vec<Value>>;

/// A field index refers to the processors' fields, followed by those that earlier sinks return.
pub(super) struct Projection {
    pub field_indexes: Vec<usize>,
    /// The selected fields, under the names of their columns.
    pub columns: Columns,
    condition: Option<Expression>,
    /// Whether `condition` reads a field that an earlier sink returns.
    needs_returned_values: bool,
    is_distinct: bool,
}

#[derive(Default)]
pub(super) struct ProjectedChunk {
    pub rows: Vec<Row>,
    /// For each of `rows`, its item's index in the chunk.
    pub item_indexes: Vec<usize>,
    /// The index of each selected row in the chunk, and in `rows`.
    pub row_index_pairs: Vec<(usize, usize)>,
    /// The items that failed, which have no `rows`.
    pub errors: Vec<(usize, Error)>,
}

impl Projection {
    /// The first `processed_field_count` fields of `setup.input` come from the processors.
    pub fn new(
        options: &SinkSettings,
        setup: &Setup<'_>,
        processed_field_count: usize,
    ) -> Result<Self> {
        let Setup { job, settings, input, .. } = *setup;
        let (mut field_indexes, mut columns) = (Vec::from_iter(0..input.len()), input.clone());
        if let Some(fields) = &options.fields {
            let names = match fields.get_ref() {
                FieldSelection::Fields(names) => names.iter().zip(names).collect_vec(),
                FieldSelection::FieldsByColumn(names) => names.iter().collect_vec(),
            };
            if let Some((name, _)) =
                names.iter().duplicates_by(|(name, _)| name.to_lowercase()).next()
            {
                return Err(settings.error(fields, format!("`fields` names `{name}` twice")));
            }
            let indexes: Result<_> = names.iter().map(|(_, field)| input.position(field)).collect();
            field_indexes = indexes.map_err(|error| settings.error(fields, error))?;
            columns = (names.iter().zip(&field_indexes))
                .map(|((name, _), index)| Column { name: (*name).clone(), ..input[*index].clone() })
                .collect();
        }
        let condition = match &options.when {
            Some(when) => Some(
                job.get_environment()
                    .compile_condition(settings.validate_sql(when)?, input)
                    .map_err(|error| settings.error(when, error))?,
            ),
            None => None,
        };
        let needs_returned_values = (condition.iter().flat_map(Expression::list_fields))
            .any(|field| field >= processed_field_count);
        Ok(Self {
            field_indexes,
            columns,
            condition,
            needs_returned_values,
            is_distinct: options.distinct,
        })
    }

    /// Returns the rows of `chunk` for `sink`, coerced to its types, omitting items for which `is_excluded` returns
    /// true.
    pub fn project_chunk(
        &self,
        chunk: &SinkChunk<'_>,
        returned_values: &ReturnedValues,
        sink: &SqlSink,
        is_excluded: impl Fn(usize) -> bool,
    ) -> ProjectedChunk {
        let (mut output, mut range) = (ProjectedChunk::default(), 0..0);
        for (item, row_count) in chunk.count_rows_by_item() {
            range = range.end..range.end + row_count;
            if is_excluded(item) {
                continue;
            }
            let pair_count = output.row_index_pairs.len();
            let result =
                self.project_item(chunk.rows, range.clone(), returned_values, sink, &mut output);
            if let Err(error) = result {
                output.rows.truncate(output.item_indexes.len());
                output.row_index_pairs.truncate(pair_count);
                output.errors.push((item, error));
            }
            output.item_indexes.resize(output.rows.len(), item);
        }
        output
    }

    /// Appends the rows of one item, which are the `range` of `rows`, to `output`.
    fn project_item(
        &self,
        rows: &[Row],
        range: Range<usize>,
        returned_values: &ReturnedValues,
        sink: &SqlSink,
        output: &mut ProjectedChunk,
    ) -> Result<()> {
        let mut distinct_indexes = (self.is_distinct && range.len() > 1).then(HashMap::new);
        for index in range {
            let row = &rows[index];
            let get_value = |field: usize| {
                row.get(field).unwrap_or_else(|| &returned_values[field - row.len()][index]).clone()
            };
            let is_selected = match &self.condition {
                None => Ok(true),
                Some(condition) if self.needs_returned_values => {
                    let field_count = row.len() + returned_values.len();
                    condition.is_true_for(&(0..field_count).map(get_value).collect_vec())
                }
                Some(condition) => condition.is_true_for(row),
            };
            if !is_selected.map_err(|error| error.at("`when`"))? {
                continue;
            }
            let mut projected_row: Row =
                self.field_indexes.iter().copied().map(get_value).collect();
            sink.coerce_row(&mut projected_row)?;
            let next_index = output.rows.len();
            let projected_index = match &mut distinct_indexes {
                Some(indexes) => {
                    *indexes.entry(encode_hash_key(&projected_row)).or_insert(next_index)
                }
                None => next_index,
            };
            if projected_index == next_index {
                output.rows.push(projected_row);
            }
            output.row_index_pairs.push((index, projected_index));
        }
        Ok(())
    }
}
