//! Aggregate pushdown, as one `$group` stage.
//!
//! The server also groups by the BSON type of each aggregated value. This is cheap, and reveals any type that the
//! server would aggregate differently from [`Aggregation`]. The resulting single-type partial groups are merged here.

use std::sync::atomic::Ordering::Relaxed;

use bigdecimal::BigDecimal;
use bson::{Document, RawBsonRef, RawDocument, RawDocumentBuf, doc};
use chunkline_connector::source::PushdownResult;
use chunkline_core::bounds::Bounds;
use chunkline_core::error::Result;
use chunkline_core::item::{Aggregation, Group, Merge, Row, Type, Value};

use crate::value::{decode_value, get_field};
use crate::{MongoSource, build_conjunction};

/// With more groups than this, pushdown is no faster than reading the items.
const MAX_GROUPS: i32 = 10_000;

/// The precision of a Decimal128, in digits.
const DECIMAL128_PRECISION: i64 = 34;

/// One group in the server's result.
struct PartialGroup {
    /// A row that [`Aggregation::group_rows`] assigns to the same group as every document of this partial group.
    representative: Row,
    measures: Row,
    row_count: u64,
}

struct GroupQuery<'a> {
    source: &'a MongoSource,
    aggregation: &'a Aggregation,
    /// Whether the query also computes the minimum and maximum of each summed column, which slows the server by 10%.
    computes_min_max_for_sums: bool,
}

impl MongoSource {
    pub(crate) async fn aggregate_on_server(
        &self,
        bounds: &Bounds,
        aggregation: &Aggregation,
    ) -> Result<Option<PushdownResult>> {
        let Some((range, mut conditions)) = self.resolve_bounds(bounds).await? else {
            return Ok(Some(PushdownResult::default()));
        };
        let (Some(condition), None) = (conditions.pop(), conditions.pop()) else { return Ok(None) };
        let filter = self
            .build_item_filter(build_conjunction([self.key.build_range_filter(&range), condition]));
        loop {
            let has_sum_extremes = self.sums_decimals.load(Relaxed);
            let query = GroupQuery {
                source: self,
                aggregation,
                computes_min_max_for_sums: has_sum_extremes,
            };
            let stages = vec![
                doc! { "$match": &filter },
                doc! { "$group": query.build_stage() },
                doc! { "$limit": MAX_GROUPS + 1 },
            ];
            let server_groups = self.collection.aggregate(stages).await?;
            let Some(server_groups) =
                server_groups.filter(|server_groups| server_groups.len() <= MAX_GROUPS as usize)
            else {
                return Ok(None);
            };
            if has_sum_extremes || !server_groups.iter().any(|group| has_decimal_sum(group)) {
                return Ok(query.merge_groups(&server_groups));
            }
            self.sums_decimals.store(true, Relaxed);
        }
    }
}

impl GroupQuery<'_> {
    fn has_measure(&self, column: usize, merges: &[Merge]) -> bool {
        let mut measures = self.aggregation.measures.iter();
        measures.any(|measure| measure.field == Some(column) && merges.contains(&measure.merge))
    }

    fn is_summed(&self, column: usize) -> bool {
        self.has_measure(column, &[Merge::Add])
    }

    /// Whether the query computes the minimum and maximum of `column`. It computes both or neither, since a NaN or an
    /// infinity may appear in only one of them.
    fn computes_min_max(&self, column: usize) -> bool {
        self.has_measure(column, &[Merge::Min, Merge::Max])
            || (self.computes_min_max_for_sums && self.is_summed(column))
    }

    /// Whether the type of the column's values affects the result and is not evident from the group key.
    fn needs_type_check(&self, column: usize) -> bool {
        let has_declared_type = self.aggregation.input[column].kind != Type::Any;
        self.is_summed(column)
            || self.computes_min_max(column)
            || (has_declared_type && !self.aggregation.group_by.contains(&column))
    }

    fn build_stage(&self) -> Document {
        let (mut group_key, mut stage) = (Document::new(), doc! { "rows": { "$sum": 1 } });
        for (column, path) in self.source.fields.paths.iter().enumerate() {
            let value = &path.to_expression();
            if self.aggregation.group_by.contains(&column) {
                group_key.insert(format!("value{column}"), value);
            }
            if self.needs_type_check(column) {
                group_key.insert(format!("type{column}"), doc! { "$type": value });
            }
            if self.is_summed(column) {
                let term = doc! { "$cond": [{ "$eq": [value, true] }, 1, value] };
                stage.insert(format!("sum{column}"), doc! { "$sum": term });
            }
            if self.computes_min_max(column) {
                stage.insert(format!("min{column}"), doc! { "$min": value });
                stage.insert(format!("max{column}"), doc! { "$max": value });
            }
        }
        if !self.source.key.is_id() {
            group_key
                .insert("keyIsArray", doc! { "$isArray": self.source.key.path.to_expression() });
        }
        stage.insert("_id", group_key);
        stage
    }

    fn merge_groups(&self, server_groups: &[RawDocumentBuf]) -> Option<PushdownResult> {
        let partial_groups = server_groups
            .iter()
            .map(|group| self.parse_group(group))
            .collect::<Option<Vec<_>>>()?;
        let representatives: Vec<_> = partial_groups
            .iter()
            .map(|partial_group| partial_group.representative.clone())
            .collect();
        let (mut groups, group_indexes) = self.aggregation.group_rows(&representatives);
        for Group { measures, row_count, .. } in &mut groups {
            measures.fill(Value::Null);
            *row_count = 0;
        }
        for (partial_group, group_index) in partial_groups.iter().zip(group_indexes) {
            let group = &mut groups[group_index];
            group.row_count += partial_group.row_count;
            for (index, measure) in self.aggregation.measures.iter().enumerate() {
                let (accumulator, term) =
                    (&mut group.measures[index], &partial_group.measures[index]);
                if measure.merge == Merge::Add && mixes_float_and_non_float(accumulator, term) {
                    return None;
                }
                measure.merge.apply(accumulator, term);
            }
        }
        Some(PushdownResult { groups })
    }

    /// Returns `None` if reading the group's documents as items would cause an item error or give a different result.
    fn parse_group(&self, group: &RawDocument) -> Option<PartialGroup> {
        let group_key = group.get_document("_id").ok()?;
        let decode_field =
            |document: &RawDocument, name: &str| decode_value(get_field(document, name).ok()?).ok();
        let Some(Value::Integer(row_count)) = decode_field(group, "rows") else { return None };
        if group_key.get_bool("keyIsArray").is_ok_and(|is_array| is_array) {
            return None;
        }

        let [mut minimums, mut maximums, mut sums] =
            [(); 3].map(|()| vec![Value::Null; self.aggregation.input.len()]);
        for (column, declared_type) in
            self.aggregation.input.iter().map(|input_column| input_column.kind).enumerate()
        {
            let decode_column_field =
                |document, name: &str| decode_field(document, &format!("{name}{column}"));
            let key = decode_column_field(group_key, "value")?;
            let kind = group_key
                .get_str(format!("type{column}"))
                .map_or(Some(key.kind()), parse_type_name)?;
            if kind == Type::Any {
                continue;
            }
            // The server treats differently encoded documents as equal, and resolves paths through arrays.
            if kind == Type::Json || !is_value_preserving(kind, declared_type) {
                return None;
            }
            let min_and_max =
                [decode_column_field(group, "min")?, decode_column_field(group, "max")?];
            if self.is_summed(column) {
                let sum = decode_column_field(group, "sum")
                    .filter(|sum| is_exact_sum(sum, kind, &min_and_max, row_count))?;
                sums[column] =
                    sum.convert(if kind == Type::Bool { Type::Any } else { declared_type }).ok()?;
            }
            let [min, max] =
                if self.computes_min_max(column) { min_and_max } else { [key.clone(), key] };
            (minimums[column], maximums[column]) =
                (min.convert(declared_type).ok()?, max.convert(declared_type).ok()?);
        }
        self.aggregation
            .validate_row(&minimums)
            .and(self.aggregation.validate_row(&maximums))
            .ok()?;

        let measures =
            self.aggregation.measures.iter().map(|measure| match (measure.field, measure.merge) {
                (None, _) => Value::Integer(row_count),
                (Some(column), Merge::Add) => sums[column].clone(),
                (Some(column), Merge::Min) => minimums[column].clone(),
                (Some(column), Merge::Max) => maximums[column].clone(),
            });
        Some(PartialGroup {
            measures: measures.collect(),
            representative: minimums,
            row_count: row_count.cast_unsigned(),
        })
    }
}

fn has_decimal_sum(group: &RawDocument) -> bool {
    group.iter().flatten().any(|(name, value)| {
        name.as_str().starts_with("sum") && matches!(value, RawBsonRef::Decimal128(_))
    })
}

/// Maps a result of `$type` to a [`Type`]. Returns `None` unless all values of that BSON type decode to the same one.
fn parse_type_name(name: &str) -> Option<Type> {
    Some(match name {
        "missing" | "null" | "undefined" => Type::Any,
        "bool" => Type::Bool,
        "int" | "long" => Type::Integer,
        "double" => Type::Float,
        "decimal" => Type::Decimal,
        "date" => Type::Instant,
        "string" | "objectId" => Type::Text,
        _ => return None,
    })
}

/// Whether converting values of `kind` to `declared_type` gives the same result before and after aggregation.
fn is_value_preserving(kind: Type, declared_type: Type) -> bool {
    declared_type == Type::Any
        || declared_type == kind
        || (kind, declared_type) == (Type::Integer, Type::Decimal)
}

/// Whether the server summed `row_count` terms of `term_type` without overflowing, rounding a decimal or skipping any.
fn is_exact_sum(sum: &Value, term_type: Type, min_and_max: &[Value; 2], row_count: i64) -> bool {
    match (term_type, sum, min_and_max) {
        (Type::Bool | Type::Integer, Value::Integer(_), _) => true,
        (Type::Float, Value::Float(sum), _) => sum.is_finite(),
        // Rounding occurs only if a running sum needs `DECIMAL128_PRECISION` digits. Its scale is at most the final
        // scale.
        (Type::Decimal, Value::Decimal(sum), [Value::Decimal(min), Value::Decimal(max)]) => {
            let precision_limit =
                BigDecimal::new(1.into(), sum.fractional_digit_count() + 1 - DECIMAL128_PRECISION);
            min.abs().max(max.abs()) * BigDecimal::from(row_count) < precision_limit
        }
        _ => false,
    }
}

/// Whether both operands are non-null and exactly one is a float. Such a sum switches to exact arithmetic at its first
/// non-float term, so its result would depend on the order of the documents.
fn mixes_float_and_non_float(sum: &Value, term: &Value) -> bool {
    !sum.is_null() && !term.is_null() && (sum.kind() == Type::Float) != (term.kind() == Type::Float)
}
