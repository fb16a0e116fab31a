//! The maximum cost of a step's calls, which `check` prints.

use chunkline_connector::source::SourceStream;
use chunkline_core::bounds::Bounds;
use chunkline_core::error::Result;
use chunkline_job::Cost;

use crate::run::PreparedChunkStep;

/// Formats the cost estimate of the processor at `index`, or returns `None` if it has no price.
/// Computing the estimate reads the whole source.
pub async fn format_cost_estimate(
    chunk_step: &PreparedChunkStep,
    index: usize,
) -> Result<Option<String>> {
    let processors = chunk_step.pipeline.processors();
    let processor = &processors[index];
    let Some((api, max_attempts)) = processor.api().zip(processor.max_paid_attempts()) else {
        return Ok(None);
    };
    let estimate = if processors[..index].iter().any(|earlier| earlier.calls_out()) {
        "the cost depends on the responses to earlier calls".to_owned()
    } else if !chunk_step.source.is_countable() {
        "the cost is unknown until the source is read".to_owned()
    } else {
        let mut stream = SourceStream::start(&chunk_step.source, Bounds::range(None, None));
        let mut cost = Cost::default();
        while let Some(items) = stream.next().await? {
            cost = cost + stream.poll_during(chunk_step.pipeline.sum_request_costs(items)).await?;
        }
        let retried_cost = cost.scale(max_attempts.into());
        format!("costs at most {cost}, or {retried_cost} if every response is invalid")
    };
    Ok(Some(match api.budget.cost {
        Some(max_cost) => format!("{estimate}; the budget limits the run to {max_cost}"),
        None => format!("{estimate}; the API has no `budget.cost`"),
    }))
}
