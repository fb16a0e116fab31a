//! Previews a step's output for sample items, without calls or writes.

use chunkline_api_client::Request;
use chunkline_core::error::Result;
use chunkline_core::item::{Columns, Item, Row};
use chunkline_core::secret::redact;
use chunkline_database::Database;
use chunkline_job::Cost;
use chunkline_ledger::Failure;

use super::{BatchHeader, Pipeline, RowBatch};

pub struct Preview {
    pub columns: Columns,
    pub rows: Vec<Row>,
    pub failures: Vec<Failure>,
    /// Whether processing stopped before a processor that has side effects.
    pub stopped_before_calls: bool,
    /// If `stopped_before_calls`, the request that the next processor would send for the first row, with secrets
    /// masked.
    pub request: Option<Result<String>>,
}

impl Pipeline {
    /// If `sink_database` is set, values are also coerced to the types of the sink's columns.
    pub async fn preview(
        &self,
        columns: &Columns,
        items: Vec<Item>,
        sink_database: Option<&Database>,
    ) -> Result<Preview> {
        if let Some((table, database)) = self.sink.as_table().zip(sink_database)
            && !self.calls_out()
        {
            table.load_table(database).await?;
        }
        let mut batch = RowBatch::new(BatchHeader::default(), items);
        let applied_processor_count = self.process(&mut batch, None).await?;
        let stopped_before_calls = applied_processor_count < self.processors().len();
        let first_call = self.processors().get(applied_processor_count).zip(batch.rows().first());
        let request = first_call.and_then(|(processor, row)| processor.preview_request(row));
        let mut columns = self.processors()[..applied_processor_count]
            .last()
            .map_or(columns, |last| last.columns());

        let rows = match self.aggregate_stage.as_ref().filter(|_| !stopped_before_calls) {
            Some(aggregate_stage) => {
                columns = aggregate_stage.columns();
                let (groups, membership) = batch.group_rows(&aggregate_stage.aggregation);
                let mut group_batch = aggregate_stage.process(&batch, &groups, &*self.sink).await?;
                batch.propagate_group_failures(&membership, &group_batch);
                group_batch.take_rows()
            }
            None => batch.rows().to_vec(),
        };
        Ok(Preview {
            columns: columns.clone(),
            rows,
            failures: batch.build_completion().failures,
            stopped_before_calls,
            request: request.map(|request| request.map(|request| format_request(&request))),
        })
    }

    /// Returns the total cost of the requests that the first processor with side effects would send for `items`.
    pub async fn sum_request_costs(&self, items: Vec<Item>) -> Result<Cost> {
        let mut batch = RowBatch::new(BatchHeader::default(), items);
        let processor = self.processors().get(self.process(&mut batch, None).await?);
        let requests = batch.rows().iter().filter_map(|row| processor?.preview_request(row)?.ok());
        Ok(requests.fold(Cost::default(), |sum, request| sum + request.cost))
    }
}

fn format_request(Request { method, url, headers, body, .. }: &Request) -> String {
    let mut text = format!("{method} {url}");
    for (name, value) in headers {
        text += &format!("\n{name}: {}", String::from_utf8_lossy(value.as_bytes()));
    }
    text.extend(body.iter().map(|body| format!("\n\n{body}")));
    redact(&text)
}
