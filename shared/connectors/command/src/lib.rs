//! `command`: sends each row to a long-lived subprocess, as JSON Lines.

mod api_call;
mod checkpoint;
mod child;
mod chunk;
mod fingerprint;
mod pool;
mod protocol;
#[cfg(test)]
mod tests;
mod window;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use chunkline_connector::Connectors;
use chunkline_connector::commands::Program;
use chunkline_connector::processor::{Context, Outcome, Processor, ProcessorType, Setup};
use chunkline_core::error::{Error, Result};
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::item::{Columns, Row, Type};
use chunkline_core::secret::Secrets;
use chunkline_job::{Api, Count, Ordered, Spanned, duration};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;

use fingerprint::compute_fingerprint;
use pool::Pool;
use protocol::Protocol;
use worker::Worker;

/// Adds the `command` processor.
pub fn register(connectors: Connectors) -> Connectors {
    connectors
        .with_processor("command", ProcessorType::from_sync_builder::<Options>(build_processor))
}

/// Sends each row to a long-lived program, as JSON Lines.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The name under which the operator allows the program: `--command 'NAME=PROGRAM ARGS'`.
    name: Spanned<String>,
    /// The fields that are sent to the program. The default is all fields.
    fields: Option<Vec<Spanned<String>>>,
    /// The fields that the program sets, each with its type.
    #[serde(default)]
    set: Ordered<Type>,
    /// The maximum time to wait for a response, including the program's startup. With `api`, it covers only the
    /// startup. The default is 60s.
    #[serde(default = "default_timeout", deserialize_with = "duration")]
    #[schemars(with = "String")]
    timeout: Duration,
    /// Any text. Change it to discard the saved responses after a change outside the program's code and arguments.
    version: Option<String>,
    /// The name of an `[apis.NAME]` table. Each item is then one call under that API's limits.
    api: Option<Spanned<String>>,
    /// With `api`, the maximum number of subprocesses per consumer. Each processes one item at a time. The
    /// default is 8.
    processes: Option<Spanned<Count>>,
}

/// Returns a timeout that is long enough for a program to import large libraries or load a model.
fn default_timeout() -> Duration {
    Duration::from_secs(60)
}

struct Command {
    protocol: Protocol,
    /// A hash of `name`, `version` and the program. A saved response is reused only if this is unchanged.
    version: u128,
    api: Option<Api>,
    /// `None` in a producer that delegates processing to consumers.
    executor: Option<Executor>,
}

enum Executor {
    /// One subprocess handles a step's chunks sequentially.
    Worker(Box<Mutex<Worker>>),
    /// Each row is a call to the API.
    Pool(Arc<Pool>),
}

fn build_processor(setup: &Setup<'_>) -> Result<Box<dyn Processor>> {
    let options: Options = setup.settings.parse()?;
    let (protocol, api) = (Protocol::new(&options, setup)?, api_call::find_api(&options, setup)?);
    let Options { name, timeout, version, processes, .. } = options;
    let program = match setup.secrets {
        Secrets::Placeholder => None,
        _ => Some(
            setup
                .commands
                .get(name.get_ref())
                .map_err(|error| setup.settings.error(&name, error))?,
        ),
    };
    let version = compute_stable_hash(&(name.get_ref(), version, program.map(compute_fingerprint)));
    let build_executor = |program: &Program| {
        let (name, program) = (name.into_inner(), program.clone());
        match &api {
            None => Executor::Worker(Box::new(Mutex::new(Worker::new(name, program, timeout)))),
            Some(api) => {
                let pool_size = processes.map(Spanned::into_inner);
                Executor::Pool(Arc::new(Pool::new(name, program, timeout, api.clone(), pool_size)))
            }
        }
    };
    let executor = program.map(build_executor);
    Ok(Box::new(Command { protocol, version, api, executor }))
}

#[async_trait]
impl Processor for Command {
    fn columns(&self) -> &Columns {
        &self.protocol.columns
    }

    fn api(&self) -> Option<&Api> {
        self.api.as_ref()
    }

    fn calls_out(&self) -> bool {
        true
    }

    fn list_set_fields(&self) -> Option<Vec<usize>> {
        Some(self.protocol.set_indexes.clone())
    }

    fn list_request_fields(&self) -> Option<Vec<usize>> {
        Some(self.protocol.list_sent_fields().collect())
    }

    /// A field that a response omits keeps its input value.
    fn list_field_inputs(&self, field_index: usize) -> Option<Vec<usize>> {
        Some(self.protocol.list_sent_fields().chain([field_index]).collect())
    }

    async fn process(&self, rows: Vec<Row>, context: Context<'_>) -> Result<Vec<Outcome>> {
        match &self.executor {
            None => Err(Error::fatal("only consumers run commands")),
            Some(Executor::Worker(worker)) => self.process_chunk(worker, rows, context).await,
            Some(Executor::Pool(pool)) => {
                let calls = context.calls()?;
                context.each(rows, |row, row_id| self.call_api(pool, row, row_id, calls)).await
            }
        }
    }
}
