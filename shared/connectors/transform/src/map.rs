//! `map`: sets fields from expressions, then drops fields.

use async_trait::async_trait;
use chunkline_connector::processor::{Context, FieldOrigin, Outcome, Processor, Setup};
use chunkline_core::error::Result;
use chunkline_core::item::{Columns, Row, Value};
use chunkline_expression::Expression;
use chunkline_job::{Ordered, Spanned};
use schemars::JsonSchema;
use serde::Deserialize;

/// Sets fields from expressions, then drops fields.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Options {
    /// `field = "SQL expression"`. Each expression reads the input values of the fields.
    #[serde(default)]
    set: Ordered<Spanned<String>>,
    /// Fields to remove.
    #[serde(default)]
    drop: Vec<Spanned<String>>,
}

struct Map {
    assignments: Vec<Assignment>,
    /// Indexes in descending order, so that removing one does not shift the others.
    dropped_indexes: Vec<usize>,
    columns: Columns,
    origins: Vec<FieldOrigin>,
}

struct Assignment {
    name: String,
    field_index: usize,
    expression: Expression,
}

pub(crate) fn build_map(setup: &Setup<'_>) -> Result<Box<dyn Processor>> {
    Ok(Box::new(Map::new(setup)?))
}

impl Map {
    fn new(setup: &Setup<'_>) -> Result<Self> {
        let Setup { job, settings, input, .. } = *setup;
        let options: Options = settings.parse()?;

        let mut named_expressions = Vec::new();
        for (name, text) in &options.set.0 {
            let expression = job.get_environment().compile(settings.validate_sql(text)?, input);
            named_expressions
                .push((name, expression.map_err(|error| settings.error(text, error))?));
        }
        let fields = named_expressions
            .iter()
            .map(|(name, expression)| (*name, expression.column(name.get_ref())));
        let (mut columns, field_indexes) = setup.extend_columns(fields)?;
        let mut origins: Vec<_> = (0..columns.len()).map(FieldOrigin::Input).collect();
        for ((_, text), field_index) in options.set.0.iter().zip(&field_indexes) {
            origins[*field_index] = find_copied_field(text.get_ref(), input)
                .map_or(FieldOrigin::Computed, FieldOrigin::Input);
        }
        let assignments = (named_expressions.into_iter().zip(field_indexes))
            .map(|((name, expression), field_index)| Assignment {
                name: name.to_string(),
                field_index,
                expression,
            })
            .collect();

        let find_field = |name: &Spanned<String>| {
            columns.position(name.get_ref()).map_err(|error| settings.error(name, error))
        };
        let mut dropped_indexes =
            options.drop.iter().map(find_field).collect::<Result<Vec<_>>>()?;
        dropped_indexes.sort_by(|left, right| right.cmp(left));
        dropped_indexes.dedup();
        for &field_index in &dropped_indexes {
            columns.0.remove(field_index);
            origins.remove(field_index);
        }
        if columns.is_empty() {
            return Err(settings.table_error("`drop` leaves no field"));
        }
        Ok(Self { assignments, dropped_indexes, columns, origins })
    }

    /// `results` buffers the new values until every expression has been evaluated on the input values.
    fn apply_to_row(&self, mut row: Row, results: &mut Vec<Value>) -> Result<Row> {
        results.clear();
        for Assignment { name, expression, .. } in &self.assignments {
            let result = expression.evaluate(&row);
            results.push(result.map_err(|error| error.at(format_args!("setting `{name}`")))?);
        }
        row.reserve_exact(
            (self.columns.len() + self.dropped_indexes.len()).saturating_sub(row.len()),
        );
        for (assignment, result) in self.assignments.iter().zip(results.drain(..)) {
            match row.get_mut(assignment.field_index) {
                Some(field) => *field = result,
                None => row.push(result),
            }
        }
        for &field_index in &self.dropped_indexes {
            row.remove(field_index);
        }
        Ok(row)
    }
}

/// If `expression` is only a field name, returns that field's index in `input`. `expression` must be valid SQL.
fn find_copied_field(expression: &str, input: &Columns) -> Option<usize> {
    let expression = expression.trim();
    let is_identifier = !expression.starts_with(char::is_numeric)
        && expression.chars().all(|character| character.is_alphanumeric() || character == '_');
    let strip_quotes = || expression.strip_prefix('"')?.strip_suffix('"');
    input.position(if is_identifier { expression } else { strip_quotes()? }).ok()
}

#[async_trait]
impl Processor for Map {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn get_field_origin(&self, field: usize) -> Option<FieldOrigin> {
        Some(self.origins[field])
    }

    fn list_field_inputs(&self, field: usize) -> Option<Vec<usize>> {
        let name = &self.columns[field].name;
        let assignment = self.assignments.iter().find(|assignment| assignment.name == *name)?;
        Some(assignment.expression.list_fields())
    }

    async fn process(&self, rows: Vec<Row>, _: Context<'_>) -> Result<Vec<Outcome>> {
        let mut results = Vec::new();
        let map_row = |row| match self.apply_to_row(row, &mut results) {
            Ok(row) => Outcome::Keep(row),
            Err(error) => Outcome::Reject(error.to_string()),
        };
        Ok(Outcome::within_limit(rows.into_iter().map(map_row)))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use chunkline_core::item::{Column, Type};
    use chunkline_core::secret::Secrets;
    use chunkline_job::{Job, JobFile};

    use super::*;

    fn build_declared_column(name: &str) -> Column {
        Column { declared: Some("smallint".into()), ..Column::new(name, Type::Integer) }
    }

    /// Builds a processor with the integer input columns `a` and `b`. `settings` starts on line 8 of the job file.
    pub fn build_processor<T>(settings: &str, new: fn(&Setup<'_>) -> Result<T>) -> Result<T> {
        let text = format!(
            "name = 'job'\nparams.rate.default = 1.5\n\
             [[steps]]\nname = 'step'\nsource = {{}}\nsink = {{}}\n\
             [[steps.processors]]\n{settings}"
        );
        let job = Job::new(JobFile { path: "job.toml".into(), text }, &[])?;
        let input = &Columns(vec![build_declared_column("a"), build_declared_column("b")]);
        new(&Setup {
            job: &job,
            settings: &job.steps[0].as_chunk_step().unwrap().processors[0],
            input,
            secrets: &Secrets::default(),
            commands: &Default::default(),
        })
    }

    fn apply_map(map: &Map, a: i64, b: i64) -> Result<Row> {
        map.apply_to_row(vec![a.into(), b.into()], &mut Vec::new())
    }

    #[test]
    fn every_expression_reads_the_input_values() {
        let map =
            build_processor("set = { sum = 'a + b', a = 'b', b = 'a + 0' }", Map::new).unwrap();
        assert_eq!(apply_map(&map, 1, 2), Ok(vec![2.into(), 1.into(), 3.into()]));
        let build_computed_column = |name| Column::new(name, Type::Integer);
        assert_eq!(
            map.columns.0,
            [build_declared_column("a"), build_computed_column("b"), build_computed_column("sum")]
        );
    }

    #[test]
    fn fields_are_dropped_after_they_are_read() {
        let map = build_processor("drop = ['a', 'B', 'a']\nset = { c = 'b' }", Map::new).unwrap();
        assert_eq!(apply_map(&map, 1, 2), Ok(vec![2.into()]));
        assert_eq!(map.columns.0, [build_declared_column("c")]);
    }

    #[test]
    fn only_a_bare_field_is_a_copy() {
        let map = build_processor(
            "drop = ['a']\nset = { c = ' \"a\" ', d = 'B', e = 'a + 0', f = '1' }",
            Map::new,
        )
        .unwrap();
        let (input, computed) = (FieldOrigin::Input, FieldOrigin::Computed);
        assert_eq!(map.origins, [input(1), input(0), input(1), computed, computed]);
    }

    #[test]
    fn a_failure_names_the_field_being_set() {
        let map = build_processor("set = { ratio = 'a / b' }", Map::new).unwrap();
        assert_eq!(
            apply_map(&map, 1, 0).unwrap_err().to_string(),
            "setting `ratio`: division by zero"
        );
    }

    #[test]
    fn a_validation_error_reports_its_line() {
        for (settings, expected) in [
            ("set.c = 'a'\nset.d = 'c'", "line 9: unknown field `c`"),
            ("set = { c = 'a', C = 'b' }", "line 8: `C` and `c` are the same field"),
            (
                "set.c = 'a * ${params.rate}'",
                "line 8: placeholders are not substituted in SQL; write a parameter as :name [sql_placeholder_not_allowed]",
            ),
            ("drop = ['c']", "line 8: unknown field `c`"),
            ("drop = ['a', 'b']", "line 7: `drop` leaves no field"),
        ] {
            let error = build_processor(settings, Map::new).err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
