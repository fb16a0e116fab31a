//! Access to SQL databases.
//!
//! The files of this directory are independent of any one database. They access a database through [`Dialect`], which
//! builds SQL text, and the traits in `backend`, which do I/O. `backends` implements those.

mod abandoned;
mod argument;
mod array;
mod backend;
mod backends;
mod cleanup;
mod cleanup_read;
mod connection;
mod dialect;
mod generated_keys;
mod handle;
mod instance;
mod ledger_statements;
mod lineage;
mod lookup;
mod pool;
mod query;
mod record;
mod registry;
mod relation;
mod replace;
mod select;
mod server_settings;
mod session;
mod summary;
mod table;
mod table_probes;
mod task;
mod time_zone;
mod transaction;
mod url;
mod watchdog;
mod write;
mod write_catalog;
mod write_queries;

pub use argument::Argument;
pub use cleanup::{Cleanup, Mark};
pub use connection::Connection;
pub use dialect::Dialect;
pub use generated_keys::GeneratedKey;
pub use handle::{Access, Database};
pub use instance::{Instance, InstanceMatch};
pub use lookup::{Lookup, LookupResult};
pub use record::{Field, Record, ResultRow};
pub use relation::Relation;
pub use replace::{IncomingReferences, RowScope, TemporaryIndex};
pub use select::Select;
pub use table::{Constraints, Table, TableColumn, TableName};
pub use task::{Task, WRITE_NOT_ROLLED_BACK_CODE};
pub use transaction::{Lock, Transaction};
pub use url::DatabaseUrl;
pub use write::{
    AssignedFields, ConflictPolicy, WriteMode, WritePlan, WriteResult, WriteValidation,
};
pub use write_catalog::SelfReference;
