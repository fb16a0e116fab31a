//! Fault injection: no fault may lose, duplicate or stall an item.

pub mod crash_points;
mod messages;
mod poison;
mod recovery;
mod schedules;
mod servers;
