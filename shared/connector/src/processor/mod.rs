//! Processors: the transformations that a step applies to each row between its source and its sink.

mod batch;
mod outcome_collection;
mod validating;

use std::sync::Arc;

use async_trait::async_trait;
use chunkline_api_client::{Calls, Request};
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::item::{Column, Columns, Row, estimate_size};
use chunkline_core::secret::Secrets;
use chunkline_database::Database;
use chunkline_job::{Api, ConfigTable, Job, SchemaFn, Spanned};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all, ready};
use schemars::JsonSchema;

pub use batch::{BatchProcessor, compute_batch_id, process_batches};
pub use outcome_collection::collect_outcomes;
pub(crate) use validating::ValidatingProcessor;

use crate::commands::Commands;

/// Transforms rows. A process builds one instance for each step that it serves, and that step's chunks share it.
#[async_trait]
pub trait Processor: Send + Sync {
    /// Returns the columns of the output rows.
    fn columns(&self) -> &Columns;

    /// Returns the API that the processor calls, if any. A step with an API gets small chunks, leases and cached
    /// responses.
    fn api(&self) -> Option<&Api> {
        None
    }

    /// Whether the processor has side effects outside this process, as every processor that calls an API does. The
    /// `check` command does not run such a processor, and it cannot follow an aggregate. Its chunks are small and
    /// leased, so that two consumers seldom process the same chunk.
    fn calls_out(&self) -> bool {
        self.api().is_some()
    }

    /// Whether processing a row again has no further effect outside this process.
    fn is_idempotent(&self) -> bool {
        !self.calls_out()
    }

    /// Returns the number of rows per API call, so that a chunk can be sized to hold complete batches.
    fn items_per_call(&self) -> usize {
        1
    }

    /// Returns the origin of the values at the index `field` of [`Self::columns`]. With `None`, a field that has the
    /// name and type of an input field is treated as [`FieldOrigin::Copied`] (unless that input is computed), and any
    /// other field as [`FieldOrigin::Computed`].
    fn get_field_origin(&self, _field: usize) -> Option<FieldOrigin> {
        None
    }

    /// Returns the indexes in [`Self::columns`] of the fields that the processor sets from a response. `None` means
    /// that it may set any field.
    fn list_set_fields(&self) -> Option<Vec<usize>> {
        None
    }

    /// For a processor with side effects, returns the indexes of the input fields that it sends. `None` means all fields.
    fn list_request_fields(&self) -> Option<Vec<usize>> {
        None
    }

    /// Returns the indexes of the input fields from which the value at the index `field` of [`Self::columns`] is
    /// computed. `None` means those of [`Self::list_request_fields`].
    fn list_field_inputs(&self, _field: usize) -> Option<Vec<usize>> {
        None
    }

    /// Returns the indexes of the input fields that determine whether a row is filtered out. `None` means those of
    /// [`Self::list_request_fields`].
    fn list_condition_fields(&self) -> Option<Vec<usize>> {
        None
    }

    /// Returns the indexes in [`Self::columns`] of input fields that are dropped, instead of being an error, if the
    /// step's only sink has no column for them.
    fn list_optional_fields(&self) -> Vec<usize> {
        Vec::new()
    }

    /// Builds the request for `row` without sending it, for the `check` command to display.
    fn preview_request(&self, _row: &Row) -> Option<Result<Request>> {
        None
    }

    /// Returns how many responses one row may be charged for, if the cost of [`Self::preview_request`] is an upper
    /// bound on the price of one response. The `check` command then reports the step's maximum cost.
    fn max_paid_attempts(&self) -> Option<u32> {
        None
    }

    /// Returns one outcome for each of `rows`, in order. It is called concurrently, and may be called more than once
    /// for the same chunk. An `Err` applies to the whole run; return [`Outcome::Reject`] for an error in a single row.
    async fn process(&self, rows: Vec<Row>, context: Context<'_>) -> Result<Vec<Outcome>>;
}

/// Where the values of a processor's output field come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FieldOrigin {
    /// The values are those of the input field at this index, unchanged.
    Input(usize),
    /// The values are copied from elsewhere, such as a table. If the sink column would round a number, its item fails.
    Copied,
    /// The values are computed. A number is rounded to the scale of its column.
    Computed,
}

/// The result of processing one row.
#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// Outputs one row, with a value for each of the processor's columns.
    Keep(Row),
    /// Replaces the input row with any number of rows.
    Expand(Vec<Row>),
    /// Filters the row out. This is not a failure: `skip_limit` counts [`Self::Reject`], not `Skip`.
    Skip,
    /// Fails the row's item with this error message. The item counts toward `skip_limit`.
    Reject(String),
}

/// The limit on a chunk's output rows: 16 times the maximum message size, and small enough that a consumer can hold its
/// few concurrent chunks in memory.
pub const MAX_CHUNK_OUTPUT_MIB: usize = 256;

impl Outcome {
    /// Collects `outcomes` until their rows exceed the memory limit of a chunk. The remaining outcomes are not
    /// evaluated, and their items fail.
    pub fn within_limit(outcomes: impl ExactSizeIterator<Item = Self>) -> Vec<Self> {
        let (outcome_count, mut total_bytes) = (outcomes.len(), 0);
        let mut collected_outcomes = Vec::with_capacity(outcome_count);
        for outcome in outcomes {
            total_bytes += estimate_size(outcome.rows().iter().flatten());
            collected_outcomes.push(outcome);
            if total_bytes > MAX_CHUNK_OUTPUT_MIB << 20 {
                break;
            }
        }
        collected_outcomes.resize_with(outcome_count, || {
            Self::Reject(format!(
                "the output rows of the item's chunk exceed the limit of {MAX_CHUNK_OUTPUT_MIB} MiB; lower chunk_size, and resume to retry it"
            ))
        });
        collected_outcomes
    }

    /// Whether `result` fails its item. A run-level error does not.
    pub fn is_failure(result: Result<&Self, &Error>) -> bool {
        result.map_or_else(
            |error| error.class() == Class::Item,
            |outcome| matches!(outcome, Self::Reject(_)),
        )
    }

    pub fn is_filtered(&self) -> bool {
        !matches!(self, Self::Reject(_)) && self.rows().is_empty()
    }

    pub fn rows(&self) -> &[Row] {
        match self {
            Self::Keep(row) => std::slice::from_ref(row),
            Self::Expand(rows) => rows,
            Self::Skip | Self::Reject(_) => &[],
        }
    }
}

/// The inputs for building a processor. Building must make no API call and write nothing.
pub struct Setup<'a> {
    pub job: &'a Job,
    pub settings: &'a ConfigTable,
    /// The columns of the input rows.
    pub input: &'a Columns,
    pub secrets: &'a Secrets,
    pub commands: &'a Commands,
}

impl Setup<'_> {
    /// Returns the input columns with `fields` added or replaced, and the index of each of `fields`. Each column is
    /// paired with the setting that names it, for error locations.
    pub fn extend_columns<'n>(
        &self,
        fields: impl IntoIterator<Item = (&'n Spanned<String>, Column)>,
    ) -> Result<(Columns, Vec<usize>)> {
        let (mut columns, mut field_indexes, mut names) =
            (self.input.clone(), Vec::new(), Vec::new());
        for (name, column) in fields {
            let field_index =
                columns.set(column).map_err(|error| self.settings.error(name, error))?;
            if let Some(earlier_index) =
                field_indexes.iter().position(|other_index| *other_index == field_index)
            {
                let earlier_name = names[earlier_index];
                let message = format!(
                    "`{name}` and `{earlier_name}` are the same field, as they differ only in case"
                );
                return Err(self.settings.error(name, message));
            }
            field_indexes.push(field_index);
            names.push(name);
        }
        Ok((columns, field_indexes))
    }
}

type BuildFuture<'a> = BoxFuture<'a, Result<Box<dyn Processor>>>;

/// Builds a processor. The `Database` argument is the ledger's database.
type BuildFn = dyn for<'a> Fn(&'a Setup<'a>, &'a Database) -> BuildFuture<'a> + Send + Sync;

/// A registered value of a processor's `type` setting.
#[derive(Clone)]
pub struct ProcessorType {
    pub build: Arc<BuildFn>,
    pub schema_fn: SchemaFn,
}

impl ProcessorType {
    /// `Options` is the type into which `build` deserializes the processor's table.
    pub fn new<Options: JsonSchema>(
        build: impl for<'a> Fn(&'a Setup<'a>, &'a Database) -> BuildFuture<'a> + Send + Sync + 'static,
    ) -> Self {
        Self { build: Arc::new(build), schema_fn: Options::json_schema }
    }

    pub fn from_sync_builder<Options: JsonSchema>(
        build: fn(&Setup<'_>) -> Result<Box<dyn Processor>>,
    ) -> Self {
        Self::new::<Options>(move |setup, _| Box::pin(ready(build(setup))))
    }
}

/// The runtime services that are available to a processor for one chunk.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub calls: Option<&'a Calls>,
    /// For a processor with side effects, an id for each row. It is stable across deliveries and retries of the row's
    /// item in this run, and unique across rows, processors and runs.
    pub row_ids: &'a [u128],
}

impl<'a> Context<'a> {
    /// Returns the client for the API that [`Processor::api`] declares.
    pub fn calls(&self) -> Result<&'a Calls> {
        self.calls.ok_or_else(|| {
            Error::fatal("a processor made an API call, but its `Processor::api` returns `None`")
        })
    }

    /// For a processor with side effects: runs `process_row` concurrently on all `rows`, each with its id. The API
    /// client rate-limits the calls. An [`Error::item`] fails only that row's item.
    pub async fn each<F>(
        self,
        rows: Vec<Row>,
        process_row: impl Fn(Row, u128) -> F,
    ) -> Result<Vec<Outcome>>
    where
        F: Future<Output = Result<Outcome>>,
    {
        let calls = self.calls()?;
        let row_futures = rows.into_iter().zip(self.row_ids).map(|(row, id)| {
            process_row(row, *id).inspect(|outcome| {
                calls.items.finish_row(*id, Outcome::is_failure(outcome.as_ref()))
            })
        });
        collect_outcomes(join_all(row_futures).await)
    }
}
