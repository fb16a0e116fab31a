//! The types that every other crate uses: errors, secrets, values, keys, identifiers, messages and metrics.

pub mod bisection;
pub mod bounds;
pub mod crash;
pub mod error;
pub mod execution;
pub mod hash;
pub mod item;
pub mod message;
pub mod metrics;
pub mod params;
pub mod process;
pub mod retry;
pub mod secret;
pub mod server_url;
pub mod window;
