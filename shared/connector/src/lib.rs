//! The contract between the engine and its connectors: the source, processor and sink traits, the connector type
//! registry, and a test harness.

pub mod commands;
mod connectors;
pub mod fixture;
mod harness;
pub mod processor;
pub mod sink;
pub mod source;

pub use connectors::{Connectors, Constructor};
pub use harness::Harness;
