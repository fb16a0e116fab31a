//! End-to-end tests. `infra/test` starts the servers that they need.

mod aggregates;
mod apis;
mod export;
mod expressions;
mod faults;
mod fixtures;
mod forecast;
mod identity;
mod incremental;
mod ledger;
mod limits;
mod lookup;
mod mongodb;
mod mysql;
mod operating;
mod pairings;
mod partitions;
mod properties;
mod queryable;
mod refusals;
mod resuming;
mod sinks;
mod sources;
mod steps;
mod tasks;
mod types;
