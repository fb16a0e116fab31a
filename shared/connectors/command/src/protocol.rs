//! The JSON Lines protocol of a subprocess.
//!
//! The subprocess reads `{"id":7,"item":{…}}`, and writes `{"id":7,"rows":[{…}]}` or `{"id":7,"error":"…"}`. A response
//! contains only the fields that it sets, so the other fields cannot lose precision in the program's numeric types.
//! With `api`, a request also has an `idempotency_key`, and a response may have `retry` or `throttle` instead.

use std::collections::BTreeMap;
use std::io::Write;

use chunkline_api_client::classifier::format_excerpt;
use chunkline_connector::processor::{MAX_CHUNK_OUTPUT_MIB, Outcome, Setup};
use chunkline_core::error::{Error, Result, format_name_suggestion};
use chunkline_core::item::{Column, Columns, Row, Type, Value, estimate_size};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::Options;
use crate::child::SubprocessError;

/// The range of the initial request id. These ids are exact as JavaScript numbers, and unlikely to equal an item's own
/// `id` that a program echoes by mistake.
pub const INITIAL_ID_RANGE: std::ops::Range<u64> = 1 << 40..1 << 41;

pub const DUPLICATE_RESPONSE_MESSAGE: &str =
    "responded twice to one item; put all of an item's rows in the `rows` of one response";

pub const UNKNOWN_ID_REASON: &str = "does not have the `id` of a pending request";

pub struct Protocol {
    /// The column index and the JSON-quoted name of each field that is sent.
    sent_fields: Vec<(usize, String)>,
    /// The column indexes of the fields that the program sets.
    pub set_indexes: Vec<usize>,
    pub columns: Columns,
}

#[derive(Deserialize)]
pub struct CommandResponse<'a> {
    pub id: u64,
    #[serde(borrow)]
    rows: Option<&'a RawValue>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
    #[serde(borrow)]
    retry: Option<&'a RawValue>,
    #[serde(borrow)]
    throttle: Option<&'a RawValue>,
    #[serde(borrow)]
    delay: Option<&'a RawValue>,
}

/// The JSON text of a response's rows, or the cause of its failure.
pub enum ResponseKind<'a> {
    Rows(&'a str),
    Error(String),
    Retry(String),
    Throttle(String),
}

impl<'a> CommandResponse<'a> {
    pub fn parse(line: &'a [u8]) -> Result<Self, SubprocessError> {
        serde_json::from_slice(line).map_err(|_| {
            SubprocessError::from_line(
                "is not a JSON object with an `id` (logs go to standard error)",
                line,
            )
        })
    }

    pub fn get_kind(&self) -> Result<ResponseKind<'a>> {
        let [retry, throttle] =
            [self.retry, self.throttle].map(|member| member.filter(|value| value.get() != "false"));
        let Some(cause) = self.error.or(throttle).or(retry) else {
            let rows = self
                .rows
                .ok_or_else(|| Error::item("the response must have either `rows` or `error`"))?;
            return Ok(ResponseKind::Rows(rows.get()));
        };
        if self.rows.is_some() {
            return Err(Error::item(
                "a response with `rows` cannot have `error`, `retry` or `throttle`",
            ));
        }
        let cause = format_excerpt(&Value::from_json(cause.get())?.to_string());
        Ok(match (throttle, retry) {
            (Some(_), _) => ResponseKind::Throttle(cause),
            (None, Some(_)) => ResponseKind::Retry(cause),
            (None, None) => ResponseKind::Error(cause),
        })
    }

    /// Returns `delay` in seconds. It may be a string, as a `Retry-After` header is.
    pub fn get_delay(&self) -> Option<f64> {
        self.delay?.get().trim_matches('"').parse().ok()
    }
}

/// Returns the request line of a command with `api`. `item` is from [`Protocol::write_item`].
pub fn format_call_request(id: u64, item: &str, idempotency_key: u128) -> String {
    format!("{{\"id\":{id},\"item\":{item},\"idempotency_key\":\"{idempotency_key:032x}\"}}\n")
}

pub fn describe_invalid_response(error: &Error) -> String {
    format!("returned an invalid response: {error}")
}

type Fields<'a> = BTreeMap<String, &'a RawValue>;

impl Protocol {
    pub fn new(options: &Options, setup: &Setup<'_>) -> Result<Self> {
        let Setup { settings, input, .. } = *setup;
        let mut sent_fields = Vec::new();
        match &options.fields {
            None => sent_fields
                .extend(input.names().map(Value::from).map(|name| name.to_json()).enumerate()),
            Some(fields) => {
                for name in fields {
                    let field_index = input.position(name.get_ref());
                    let field_index = field_index.map_err(|error| settings.error(name, error))?;
                    sent_fields.push((field_index, Value::from(name.get_ref().as_str()).to_json()));
                }
            }
        }

        let set_columns = options
            .set
            .0
            .iter()
            .map(|(name, data_type)| (name, Column::new(name.get_ref(), *data_type)));
        let (columns, set_indexes) = setup.extend_columns(set_columns)?;
        Ok(Self { sent_fields, set_indexes, columns })
    }

    pub fn list_sent_fields(&self) -> impl Iterator<Item = usize> {
        self.sent_fields.iter().map(|(index, _)| *index)
    }

    pub fn write_request(&self, id: u64, row: &Row, buffer: &mut Vec<u8>) {
        write!(buffer, r#"{{"id":{id},"item":"#).expect("writing to memory cannot fail");
        self.write_item(row, buffer);
        buffer.extend(b"}\n");
    }

    /// Writes the sent fields of `row` as a JSON object.
    pub fn write_item(&self, row: &Row, buffer: &mut Vec<u8>) {
        let mut write_object = || {
            buffer.push(b'{');
            for (index, (field_index, name)) in self.sent_fields.iter().enumerate() {
                buffer.extend(&b","[..index.min(1)]);
                buffer.extend(name.as_bytes());
                buffer.push(b':');
                match &row[*field_index] {
                    // Most languages would parse an unquoted number as a float.
                    number @ Value::Decimal(_) => write!(buffer, r#""{number}""#)?,
                    value => value.write_json(buffer),
                }
            }
            buffer.write_all(b"}")
        };
        write_object().expect("writing to memory cannot fail");
    }

    /// Returns the outcome of `response` for `row`. Subtracts the size of the output rows from `remaining_bytes`, the
    /// chunk's remaining memory budget.
    pub fn build_outcome(
        &self,
        row: Row,
        response: &CommandResponse<'_>,
        remaining_bytes: &mut usize,
    ) -> Result<Outcome> {
        match response.get_kind()? {
            ResponseKind::Rows(rows) => self.expand_row(row, rows, remaining_bytes),
            ResponseKind::Error(cause) => Ok(Outcome::Reject(cause)),
            ResponseKind::Retry(cause) | ResponseKind::Throttle(cause) => {
                Ok(Outcome::Reject(format!(
                    "{cause}; `retry` and `throttle` take effect only if the processor has an `api`"
                )))
            }
        }
    }

    /// Returns a copy of `row` for each object in the JSON array `rows`, with that object's fields set.
    pub fn expand_row(&self, row: Row, rows: &str, remaining_bytes: &mut usize) -> Result<Outcome> {
        let output_fields: Vec<Fields<'_>> = serde_json::from_str(rows).map_err(|_| {
            Error::item(format!("`rows` is not a list of objects: {}", format_excerpt(rows)))
        })?;

        let bytes_per_row = estimate_size(&row) + self.columns.len() * size_of::<Value>();
        *remaining_bytes = remaining_bytes.checked_sub(output_fields.len() * bytes_per_row + rows.len()).ok_or_else(|| {
            Error::item(format!(
                "the response's rows would make the chunk exceed the limit of {MAX_CHUNK_OUTPUT_MIB} MiB; lower chunk_size"
            ))
        })?;
        let copies = std::iter::repeat_n(row, output_fields.len());
        let rows = copies.zip(output_fields).map(|(row, fields)| self.set_fields(row, fields));
        rows.collect::<Result<_>>().map(Outcome::Expand)
    }

    /// Sets `fields` in `row`. A field that the response omits keeps its value, or is null if it is new.
    fn set_fields(&self, mut row: Row, mut fields: Fields<'_>) -> Result<Row> {
        row.resize(self.columns.len(), Value::Null);
        for &field_index in &self.set_indexes {
            let Column { name, kind, .. } = &self.columns[field_index];
            let value = match fields.remove(name).map(RawValue::get) {
                None => Ok(std::mem::take(&mut row[field_index])),
                Some(json) if *kind == Type::Json && json != "null" => {
                    Ok(Value::Json(json.to_owned()))
                }
                Some(json) => Value::from_json(json),
            };
            row[field_index] = value
                .and_then(|value| value.convert_exactly(*kind))
                .map_err(|error| error.at(format_args!("setting `{name}`")))?;
        }
        let Some(name) = fields.keys().next() else { return Ok(row) };
        let hint = format_name_suggestion(
            name,
            self.set_indexes.iter().map(|field_index| self.columns[*field_index].name.as_str()),
        );
        Err(Error::item(format!(
            "the response sets `{}`, which is not among the fields in `set`; {hint}",
            format_excerpt(name)
        )))
    }
}
