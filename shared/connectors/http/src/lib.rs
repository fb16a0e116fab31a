//! `http`: a processor that calls a JSON or XML API for each item or batch, and a source that lists its records.

#[cfg(test)]
mod batch_tests;
mod body;
mod headers;
mod json;
mod options;
mod page;
mod paged_rows;
mod pagination;
mod parameter;
mod raw_json;
mod reader;
mod request;
mod source;
mod target;
#[cfg(test)]
mod tests;
mod text;
mod usage;

use async_trait::async_trait;
use chunkline_api_client::{Answer, Call, Calls, Request, ResponseParser, Trouble};
use chunkline_connector::Connectors;
use chunkline_connector::processor::ProcessorType;
use chunkline_connector::processor::{
    BatchProcessor, Context, Outcome, Processor, Setup, process_batches,
};
use chunkline_connector::source::SourceType;
use chunkline_core::error::Result;
use chunkline_core::item::{Columns, Row};
use chunkline_core::secret::EchoMask;
use chunkline_job::{Api, Cost};
use reqwest::Url;

use options::Options;

use pagination::Paginator;
use reader::ResponseReader;
use request::RequestBuilder;
use usage::UsageReader;

/// Adds the `http` source and processor.
pub fn register(connectors: Connectors) -> Connectors {
    connectors
        .with_source("http", SourceType::from_constructor(source::open_source))
        .with_processor("http", ProcessorType::from_sync_builder::<Options>(build_processor))
}

struct Http {
    api: Api,
    batch_size: Option<usize>,
    is_idempotent: bool,
    request_builder: RequestBuilder,
    request_field_indexes: Vec<usize>,
    reader: ResponseReader,
    paginator: Option<Paginator>,
    read_usage: Box<UsageReader>,
    echo_mask: EchoMask,
}

fn build_processor(setup: &Setup<'_>) -> Result<Box<dyn Processor>> {
    Ok(Box::new(Http::new(setup)?))
}

/// A row and its id.
type RowWithId<'a> = (&'a Row, u128);

/// The parsed result of a call.
trait CallValue {
    fn has_failure(&self) -> bool;
}

impl CallValue for Vec<Outcome> {
    fn has_failure(&self) -> bool {
        self.iter().any(|outcome| matches!(outcome, Outcome::Reject(_)))
    }
}

impl Http {
    fn new(setup: &Setup<'_>) -> Result<Self> {
        Self::from_options(setup.settings.parse()?, setup)
    }

    fn from_options(options: Options, setup: &Setup<'_>) -> Result<Self> {
        let api = setup.job.api(&options.api)?.clone();
        let request_builder = RequestBuilder::new(&options, &api, setup)?;
        Ok(Self {
            batch_size: options.batch.as_ref().map(|batch| batch.get_ref().size.0 as usize),
            is_idempotent: options.idempotent.unwrap_or(request_builder.is_idempotent())
                || api.cache_ttl.is_some()
                || options.pagination.is_some(),
            request_builder,
            request_field_indexes: setup.settings.list_item_field_indexes(setup.input)?,
            reader: ResponseReader::new(&options, setup)?,
            paginator: Paginator::from_options(&options, setup.settings)?,
            read_usage: usage::build_usage_reader(options.usage),
            echo_mask: setup.settings.build_echo_mask(setup.secrets)?,
            api,
        })
    }

    fn build_call<'a, T: CallValue>(
        &'a self,
        request: Request,
        row_ids: Vec<u128>,
        read: &'a ResponseParser<'a, T>,
    ) -> Call<'a, T> {
        Call {
            api: &self.api,
            key: request.compute_key(),
            request,
            row_ids,
            sharing_rows: Vec::new(),
            is_idempotent: self.is_idempotent,
            echo_mask: &self.echo_mask,
            read,
            has_failure: T::has_failure,
            read_usage: &self.read_usage,
            tokens: None,
            max_parse_attempts: 1,
            write_ahead_records: Vec::new(),
            is_repeat: false,
            bypasses_cache: false,
        }
    }

    async fn process_row(&self, row: &Row, row_id: u128, calls: &Calls) -> Result<Outcome> {
        if self.paginator.is_some() {
            return Box::pin(self.expand_pages(row, row_id, calls)).await;
        }
        let read_response = |response: &_| self.reader.read_batch(response, 1, &[(0, row)]);
        let call = self.build_call(
            self.request_builder.build_request(&self.api, &[(row, row_id)])?,
            vec![row_id],
            &read_response,
        );
        Ok(calls.execute(&call).await.value?.remove(0))
    }
}

impl BatchProcessor for Http {
    fn build_request(&self, batch: &[RowWithId<'_>]) -> Result<Request> {
        self.request_builder.build_request(&self.api, batch)
    }

    fn restore_request(
        &self,
        id: u128,
        url: Url,
        body: Option<String>,
        cost: Cost,
        row: &Row,
    ) -> Result<Request> {
        self.request_builder.assemble_request(id, url, body, cost, row)
    }

    fn read_batch(
        &self,
        response: &Answer,
        batch_size: usize,
        rows: &[(usize, &Row)],
    ) -> Result<Vec<Outcome>, Trouble> {
        self.reader.read_batch(response, batch_size, rows)
    }

    fn build_call<'a>(
        &'a self,
        request: Request,
        row_ids: Vec<u128>,
        read: &'a ResponseParser<'a, Vec<Outcome>>,
    ) -> Call<'a, Vec<Outcome>> {
        Http::build_call(self, request, row_ids, read)
    }
}

#[async_trait]
impl Processor for Http {
    fn columns(&self) -> &Columns {
        &self.reader.columns
    }

    fn api(&self) -> Option<&Api> {
        Some(&self.api)
    }

    fn is_idempotent(&self) -> bool {
        self.is_idempotent
    }

    fn items_per_call(&self) -> usize {
        self.batch_size.unwrap_or(1)
    }

    fn list_set_fields(&self) -> Option<Vec<usize>> {
        Some(self.reader.list_set_fields())
    }

    fn list_request_fields(&self) -> Option<Vec<usize>> {
        Some(self.request_field_indexes.clone())
    }

    fn preview_request(&self, row: &Row) -> Option<Result<Request>> {
        Some(
            self.request_builder
                .build_request(&self.api, &[(row, 0)])
                .map(|request| request.with_idempotency_key(request.compute_key())),
        )
    }

    async fn process(&self, rows: Vec<Row>, context: Context<'_>) -> Result<Vec<Outcome>> {
        let calls = context.calls()?;
        match self.batch_size {
            Some(_) => process_batches(self, &rows, context).await,
            None => {
                context
                    .each(
                        rows,
                        |row, row_id| async move { self.process_row(&row, row_id, calls).await },
                    )
                    .await
            }
        }
    }
}
