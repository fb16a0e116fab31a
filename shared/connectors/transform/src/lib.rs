//! The `map`, `filter` and `validate` processors, which evaluate SQL expressions for each row.

mod filter;
mod map;
mod validate;

use chunkline_connector::Connectors;
use chunkline_connector::processor::ProcessorType;

/// Adds the `map`, `filter` and `validate` processors.
pub fn register(connectors: Connectors) -> Connectors {
    connectors
        .with_processor("map", ProcessorType::from_sync_builder::<map::Options>(map::build_map))
        .with_processor(
            "filter",
            ProcessorType::from_sync_builder::<filter::Options>(filter::build_filter),
        )
        .with_processor(
            "validate",
            ProcessorType::from_sync_builder::<validate::Options>(validate::build_validator),
        )
}
