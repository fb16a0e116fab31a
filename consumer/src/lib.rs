//! The consumer: runs each chunk through its processors and commits it.

mod chunk;
#[cfg(test)]
mod conformance_tests;
mod consumer;
mod delivery;
mod discovery;
mod pipeline;
mod registry;
mod replica;
mod serve;
mod subscription_options;
mod subscriptions;

pub use consumer::Consumer;
pub use pipeline::{BuildContext, Pipeline, Preview, RejectScope};
pub use registry::Registry;
pub use replica::ReplicaOptions;
pub use subscription_options::SubscriptionOptions;
