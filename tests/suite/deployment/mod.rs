//! Deployment configuration: accounts, TLS and the autoscaler.

mod accounts;
mod scaling;
mod tls;
