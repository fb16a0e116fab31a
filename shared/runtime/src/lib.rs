//! The process infrastructure of the producer and the consumer: flags, signal handling and telemetry.

pub mod settings;
pub mod signal;
pub mod telemetry;
