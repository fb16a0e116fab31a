//! Jobs that call an API, verified against the requests that the API received.

mod auth;
mod budgets;
mod command_calls;
mod commands;
mod conventions;
mod denials;
mod failures;
mod header_limits;
mod interruptions;
mod jobs;
mod limits;
mod rereads;
mod saved_responses;
pub mod secrets;
mod timeouts;
mod writes;
