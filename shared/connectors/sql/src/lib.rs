//! The connectors for PostgreSQL, MySQL and SQLite.

mod lookup;
mod sink;
pub mod source;

use chunkline_connector::Connectors;
use chunkline_connector::processor::ProcessorType;
use chunkline_connector::sink::SinkType;
use chunkline_connector::source::SourceType;

pub use sink::group::is_sink_group;

/// Adds the `sql` source and sink, and the `lookup` processor.
pub fn register(connectors: Connectors) -> Connectors {
    let source_type =
        SourceType::new::<source::SqlSettings>(|setup| Box::pin(source::open_source(setup)));
    let lookup_type = ProcessorType::new::<lookup::Options>(|setup, database| {
        Box::pin(lookup::build_processor(setup, database))
    });
    connectors.with_source("sql", source_type).with_processor("lookup", lookup_type).with_sink(
        "sql",
        sink::group::add_group_support(SinkType::from_constructor(sink::build_sink)),
    )
}
