//! The `embedding` processor.

use async_trait::async_trait;
use chunkline_api_client::{Answer, Call, Request, ResponseParser, Trouble};
use chunkline_connector::processor::{
    BatchProcessor, Context, Outcome, Processor, Setup, compute_batch_id, process_batches,
};
use chunkline_core::error::Result;
use chunkline_core::item::{Column, Columns, Row, Type, Value};
use chunkline_job::{Api, Cost, Number};
use reqwest::Url;
use serde::Deserialize;

use crate::endpoint::{Endpoint, EndpointSettings, add_column};
use crate::options::{EmbeddingOptions, Price};
use crate::prompt::Prompt;
use crate::provider::Provider;
use crate::usage::{TokenCounts, read_embedding_tokens};

/// A response with this many vectors of 4,096 dimensions is less than half of the 16 MiB response size limit.
const DEFAULT_BATCH_SIZE: usize = 64;

struct Embedder {
    endpoint: Endpoint,
    input: Prompt,
    dimensions: usize,
    batch_size: usize,
    columns: Columns,
    output_index: usize,
    request_field_indexes: Vec<usize>,
}

#[derive(Deserialize)]
struct EmbeddingList {
    data: Vec<Embedding>,
}

#[derive(Deserialize)]
struct Embedding {
    /// Some servers omit an index of 0.
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

pub fn build_processor(setup: &Setup<'_>) -> Result<Box<dyn Processor>> {
    let options: EmbeddingOptions = setup.settings.parse()?;
    let settings = EndpointSettings {
        api: &options.api,
        provider: Provider::Openai,
        path: "embeddings",
        model: &options.model,
        headers: &options.headers,
        extra_body: &options.extra_body,
        price: options.price.map(|price| Price { input: price.input, output: Number(0.0) }),
        read_tokens: read_embedding_tokens,
    };
    let dimensions = options.dimensions.0 as usize;
    let declared = Some(format!("vector({dimensions})"));
    let column = Column { declared, ..Column::new("embedding", Type::Json) };
    let (columns, output_index) = add_column(options.field.as_ref(), column, setup)?;
    Ok(Box::new(Embedder {
        endpoint: Endpoint::new(settings, setup)?,
        input: Prompt::new(&options.input, setup)?,
        dimensions,
        batch_size: options.batch_size.map_or(DEFAULT_BATCH_SIZE, |size| size.0 as usize),
        columns,
        output_index,
        request_field_indexes: setup.settings.list_item_field_indexes(setup.input)?,
    }))
}

/// Returns the byte length of `body` as an upper bound on its input tokens. A token is at least one byte, and the JSON
/// punctuation around each text accounts for the special tokens that the model adds.
fn get_max_tokens(body: &str) -> TokenCounts {
    TokenCounts { input: body.len() as u64, output: 0 }
}

impl Embedder {
    /// Returns the vectors of `response` in the order of the request.
    fn read_vectors(&self, response: &Answer, batch_size: usize) -> Result<Vec<Vec<f32>>, Trouble> {
        let EmbeddingList { mut data } = response.json()?;
        data.sort_by_key(|entry| entry.index);
        if !data.iter().map(|entry| entry.index).eq(0..batch_size) {
            let cause = format!("expected one embedding for each index below {batch_size}");
            return Err(Trouble::Item(cause));
        }
        let check_vector = |Embedding { embedding, .. }| match embedding.len() {
            length
                if length == self.dimensions
                    && embedding.iter().all(|component| component.is_finite()) =>
            {
                Ok(embedding)
            }
            length if length == self.dimensions || length == 0 => {
                Err(Trouble::Item("an embedding is empty or has a number out of range".to_owned()))
            }
            length => Err(Trouble::Fatal(format!(
                "the model returned {length} dimensions, and `dimensions` is {0}; correct it, or request \
                 shorter vectors with extra_body = {{ dimensions = {0} }}",
                self.dimensions
            ))),
        };
        data.into_iter().map(check_vector).collect()
    }
}

impl BatchProcessor for Embedder {
    fn build_request(&self, batch: &[(&Row, u128)]) -> Result<Request> {
        let texts = batch.iter().map(|(row, _)| self.input.render_non_empty(row));
        let mut body = self.endpoint.create_body();
        body["input"] = texts.collect::<Result<Vec<_>>>()?.into();
        let body = body.to_string();
        let max_tokens = get_max_tokens(&body);
        Ok(self.endpoint.build_request(compute_batch_id(batch), body, max_tokens))
    }

    fn restore_request(
        &self,
        id: u128,
        url: Url,
        body: Option<String>,
        cost: Cost,
        _: &Row,
    ) -> Result<Request> {
        let request =
            self.endpoint.build_request(id, body.unwrap_or_default(), TokenCounts::default());
        Ok(Request { url, cost, ..request })
    }

    /// Fails for the whole batch if any vector is invalid, so that the response is not cached.
    fn read_batch(
        &self,
        response: &Answer,
        batch_size: usize,
        rows: &[(usize, &Row)],
    ) -> Result<Vec<Outcome>, Trouble> {
        let vectors = self.read_vectors(response, batch_size)?;
        let build_outcome = |&(index, row): &(usize, &Row)| {
            let mut row = row.clone();
            row.resize(self.columns.len(), Value::Null);
            let json = serde_json::to_string(&vectors[index]).expect("numbers are valid JSON");
            row[self.output_index] = Value::Json(json);
            Outcome::Keep(row)
        };
        Ok(rows.iter().map(build_outcome).collect())
    }

    fn build_call<'a>(
        &'a self,
        request: Request,
        row_ids: Vec<u128>,
        read: &'a ResponseParser<'a, Vec<Outcome>>,
    ) -> Call<'a, Vec<Outcome>> {
        let max_tokens = get_max_tokens(request.body.as_deref().unwrap_or_default());
        self.endpoint.build_call(request, max_tokens, row_ids, read)
    }
}

#[async_trait]
impl Processor for Embedder {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn api(&self) -> Option<&Api> {
        Some(&self.endpoint.api)
    }

    fn is_idempotent(&self) -> bool {
        true
    }

    fn items_per_call(&self) -> usize {
        self.batch_size
    }

    fn list_set_fields(&self) -> Option<Vec<usize>> {
        Some(vec![self.output_index])
    }

    fn list_request_fields(&self) -> Option<Vec<usize>> {
        Some(self.request_field_indexes.clone())
    }

    fn preview_request(&self, row: &Row) -> Option<Result<Request>> {
        Some(self.build_request(&[(row, 0)]))
    }

    /// A batch with an invalid response is bisected recursively, so a text is sent once at each recursion depth.
    fn max_paid_attempts(&self) -> Option<u32> {
        self.endpoint.price.map(|_| 1 + self.batch_size.next_power_of_two().ilog2())
    }

    async fn process(&self, rows: Vec<Row>, context: Context<'_>) -> Result<Vec<Outcome>> {
        process_batches(self, &rows, context).await
    }
}
