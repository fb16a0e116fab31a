//! The dashboard: one page, which the server renders from the ledger and a script refreshes.

mod api;
mod chart;
mod hosts;
mod map;
mod page;
mod routes;
mod run;

pub use hosts::HostAllowlist;
pub use routes::build_router;
