//! Exactly-once writes to a remote sink: a table in a database other than the ledger's.
//!
//! That database has a *fence* row for each step execution that may write to it, and a *receipt* row for each chunk. A
//! commit checks that the fence is open and inserts its receipts in the transaction that writes the rows. The receipts
//! are then copied to the ledger: by that commit, by a redelivery of the chunk, or by the process that closes the fence.
//!
//! A commit holds the run's lock in the remote database in shared mode, and closing a fence holds it exclusively. No
//! transaction of one database waits for a write lock in the other, so the two cannot deadlock.

use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepExecutionId;
use chunkline_core::secret::Secrets;
use chunkline_database::{
    Access, Argument, Connection, Database, DatabaseUrl, Lock, TableName, arguments,
};
use chunkline_job::{JobFile, Template};

use crate::{Ledger, schema};

pub(crate) const REMOTE_ORDER_TABLE: &str = "chunkline_remote_order_records";

/// Selects the rows of one step execution, in the ledger and in the remote database.
pub(crate) const EXECUTION_FILTER: &str = "run = $1 AND step = $2 AND epoch = $3";

/// The database of a remote sink.
#[derive(Clone)]
pub struct RemoteDatabase {
    pub database: Database,
    /// The sink's `url` setting, with placeholders for its secrets.
    pub url: String,
}

impl RemoteDatabase {
    /// Connects to `url`, in which the path of a SQLite file is relative to `job_file`.
    pub async fn connect(url: &Template, job_file: &JobFile, secrets: &Secrets) -> Result<Self> {
        let parsed_url: DatabaseUrl = url.render_url(secrets)?.parse()?;
        let parsed_url = parsed_url.map_path(|path| job_file.resolve(path));
        if parsed_url.is_missing_file() {
            return Err(Error::fatal(format!(
                "the sink's database {parsed_url} does not exist; create it (an empty file is a valid database)"
            ))
            .with_code("sink_database_missing"));
        }
        let database = Database::connect(&parsed_url, Access::Write).await?;
        Ok(Self { database, url: url.to_string() })
    }

    /// Creates the tables of the protocol unless they exist, and checks that this account can write to them.
    pub async fn prepare_tables(&self) -> Result<()> {
        self.database.check_ledger().await?;
        let prepare_future = async {
            let mut transaction = self.database.begin(Lock::Exclusive("create a table")).await?;
            if !has_protocol_tables(&mut transaction).await? {
                transaction.migrate(schema::get_remote_script(&self.database)?).await?;
            }
            for table in ["chunkline_receipts", "chunkline_fences", REMOTE_ORDER_TABLE] {
                let insert = format!("INSERT INTO {table} SELECT * FROM {table} WHERE 1 = 0");
                transaction.execute(&insert, &[]).await?;
                transaction.execute(&format!("DELETE FROM {table} WHERE 1 = 0"), &[]).await?;
            }
            transaction.execute("UPDATE chunkline_fences SET is_open = 0 WHERE 1 = 0", &[]).await?;
            transaction.commit().await
        };
        prepare_future.await.map_err(|error| {
            error
                .at(format!("cannot create or write the receipt tables in {}", self.database))
                .with_code("sink_receipt_tables_unavailable")
        })
    }
}

/// Checks for `chunkline_fences`, which is created last.
pub(crate) async fn has_protocol_tables(connection: &mut Connection) -> Result<bool> {
    let name = TableName::try_from("chunkline_fences".to_owned()).map_err(Error::fatal)?;
    Ok(connection.describe_table(&name).await?.is_some())
}

impl Ledger {
    /// Prefixes the `name` of a run or a job with the ledger's id, since several ledgers may share a remote database.
    pub(crate) fn qualify_name(&self, name: &str) -> String {
        format!("{}/{name}", self.id)
    }

    /// Returns the arguments of [`EXECUTION_FILTER`] for a table of the remote database.
    pub(crate) fn build_remote_key(&self, execution: &StepExecutionId) -> [Argument; 3] {
        arguments![self.qualify_name(&execution.run), execution.step, execution.epoch]
    }
}

/// Returns the arguments of [`EXECUTION_FILTER`] for a table of the ledger.
pub(crate) fn build_ledger_key(execution: &StepExecutionId) -> [Argument; 3] {
    arguments![&execution.run, execution.step, execution.epoch]
}
