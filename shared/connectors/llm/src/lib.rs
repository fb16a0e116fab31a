//! The `llm` processor sets fields from a language model's response. The `embedding` processor sets a vector field.

mod chat;
mod embedding;
mod endpoint;
mod options;
mod output;
mod prompt;
mod provider;
mod usage;

use chunkline_connector::Connectors;
use chunkline_connector::processor::ProcessorType;

use options::{ChatOptions, EmbeddingOptions};

/// Adds the `llm` and `embedding` processors.
pub fn register(connectors: Connectors) -> Connectors {
    connectors
        .with_processor(
            "llm",
            ProcessorType::from_sync_builder::<ChatOptions>(chat::build_processor),
        )
        .with_processor(
            "embedding",
            ProcessorType::from_sync_builder::<EmbeddingOptions>(embedding::build_processor),
        )
}
