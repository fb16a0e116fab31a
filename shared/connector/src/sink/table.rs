//! The capability of a sink that is one SQL table.

use async_trait::async_trait;
use chunkline_core::error::Result;
use chunkline_core::item::{Columns, Row};
use chunkline_database::{ConflictPolicy, Constraints, Database, Relation, TableName};
use chunkline_ledger::Commit;

use super::SinkChunk;

/// Lets the engine create the table, accumulate into it, and detect that written rows were lost. Each `database`
/// argument is the database of [`super::Sink::database_url`], or else the ledger's.
#[async_trait]
pub trait TableSink: Send + Sync {
    fn table_name(&self) -> &TableName;

    fn input_columns(&self) -> &Columns;

    /// Returns how a row is combined with a stored row that has its key. The indexes refer to the input columns.
    fn policy(&self) -> &ConflictPolicy;

    /// If the table exists, validates it against the input columns and returns true. Otherwise validates that it can be
    /// created, and returns false.
    async fn validate_table(&self, database: &Database) -> Result<bool>;

    /// Rejects an insert into a table that `source` reads, because the step would then read its own output.
    async fn reject_insert_into_source(
        &self,
        database: &Database,
        source: (&Database, &Relation),
    ) -> Result<()>;

    /// Creates the table unless it exists. `source` has the constraints that hold for the source's fields in all of the
    /// step's rows.
    async fn create_if_missing(&self, database: &Database, source: &Constraints) -> Result<()>;

    /// Reads the table's column types, which [`super::Sink::coerce_row`] then applies. Writes nothing.
    async fn load_table(&self, database: &Database) -> Result<()>;

    /// Stores the source positions of the unwritten `items` of an aggregate, after their chunk's groups are written.
    async fn store_source_positions(
        &self,
        commit: &mut Commit<'_>,
        items: &SinkChunk<'_>,
    ) -> Result<()>;

    /// Records samples of `chunks`, which are pairs of a chunk number and its written rows. This is the last call to
    /// the sink before `commit` finishes.
    async fn record_sample(&self, commit: &mut Commit<'_>, chunks: &[(i64, &[Row])]) -> Result<()>;
}
