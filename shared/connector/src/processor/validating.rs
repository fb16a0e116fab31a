//! Validates a custom processor's output against its declared columns, on which later processors and the sink rely.

use async_trait::async_trait;
use chunkline_api_client::Request;
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::item::{Columns, Row};
use chunkline_job::Api;

use super::{Context, FieldOrigin, Outcome, Processor};

pub(crate) struct ValidatingProcessor<P> {
    pub name: &'static str,
    pub processor: P,
}

#[async_trait]
impl<P: Processor> Processor for ValidatingProcessor<P> {
    fn columns(&self) -> &Columns {
        self.processor.columns()
    }

    fn api(&self) -> Option<&Api> {
        self.processor.api()
    }

    fn calls_out(&self) -> bool {
        self.processor.calls_out() || self.api().is_some()
    }

    fn is_idempotent(&self) -> bool {
        self.processor.is_idempotent()
    }

    fn items_per_call(&self) -> usize {
        self.processor.items_per_call().max(1)
    }

    fn get_field_origin(&self, field_index: usize) -> Option<FieldOrigin> {
        self.processor.get_field_origin(field_index)
    }

    fn list_set_fields(&self) -> Option<Vec<usize>> {
        self.processor.list_set_fields()
    }

    fn list_request_fields(&self) -> Option<Vec<usize>> {
        self.processor.list_request_fields()
    }

    fn list_field_inputs(&self, field_index: usize) -> Option<Vec<usize>> {
        self.processor.list_field_inputs(field_index)
    }

    fn list_condition_fields(&self) -> Option<Vec<usize>> {
        self.processor.list_condition_fields()
    }

    fn preview_request(&self, row: &Row) -> Option<Result<Request>> {
        self.processor.preview_request(row)
    }

    fn max_paid_attempts(&self) -> Option<u32> {
        self.processor.max_paid_attempts()
    }

    async fn process(&self, rows: Vec<Row>, context: Context<'_>) -> Result<Vec<Outcome>> {
        let outcomes = self.processor.process(rows, context).await.inspect_err(|error| {
            if error.class() == Class::Transient {
                tracing::warn!(
                    "requeuing the chunk after a transient error in the processor `{}`: {error}",
                    self.name
                );
            }
        })?;
        for row in outcomes.iter().flat_map(Outcome::rows) {
            self.columns().check(row).map_err(|mismatch| {
                Error::fatal(format!("the processor `{}` returned {mismatch}", self.name))
                    .with_code("processor_row_invalid")
            })?;
        }
        Ok(Outcome::within_limit(outcomes.into_iter()))
    }
}
