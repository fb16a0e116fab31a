//! Sends write statements in bulk, while the commit transaction holds the claim on their chunks.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use bson::raw::{CStr, RawArrayBuf, cstr};
use bson::{RawDocumentBuf, rawdoc};
use chunkline_connector::sink::Commit;
use chunkline_core::crash::crash_point;
use chunkline_core::error::{Error, Result};

use crate::server::Collection;

/// A command is limited to 16 MiB, including the index of each statement.
const MAX_COMMAND_BYTES: usize = 15 << 20;
/// Limits the size of the reply, which can contain an error for every statement.
const MAX_COMMAND_STATEMENTS: usize = 10_000;

/// Must be shorter than the idle transaction timeout.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);

const DUPLICATE_KEY_CODE: i32 = 11000;
/// Error codes for a missing privilege, an exceeded quota and a full disk. These are not specific to a document.
const FATAL_CODES: &[i32] = &[13, 8000, 12501, 14031];

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Insert,
    Update,
    Delete,
}

pub(super) struct Rejection {
    pub error: Error,
    pub is_duplicate_key: bool,
}

#[derive(Default)]
pub(super) struct BulkResult {
    pub matched_count: usize,
    /// Keyed by statement index.
    pub rejections: BTreeMap<usize, Rejection>,
}

pub(super) struct StatementRunner<'a, 'c> {
    pub collection: &'a Collection,
    pub commit: &'a mut Commit<'c>,
}

impl StatementRunner<'_, '_> {
    /// Runs all of `statements`, even after one is rejected.
    pub async fn run_statements(
        &mut self,
        operation: Operation,
        statements: &[&RawDocumentBuf],
    ) -> Result<BulkResult> {
        let (command_name, list_name): (&CStr, &CStr) = match operation {
            Operation::Insert => (cstr!("insert"), cstr!("documents")),
            Operation::Update => (cstr!("update"), cstr!("updates")),
            Operation::Delete => (cstr!("delete"), cstr!("deletes")),
        };
        let (collection, mut result, mut start_index) = (self.collection, BulkResult::default(), 0);
        while start_index < statements.len() {
            let (mut list, mut statement_count, mut byte_count) = (RawArrayBuf::new(), 0, 0);
            for statement in statements[start_index..].iter().take(MAX_COMMAND_STATEMENTS) {
                byte_count += statement.as_bytes().len();
                if byte_count > MAX_COMMAND_BYTES {
                    break;
                }
                list.push(*statement);
                statement_count += 1;
            }
            if statement_count == 0 {
                let error =
                    Error::item(format!("the document exceeds {} MiB", MAX_COMMAND_BYTES >> 20));
                result.rejections.insert(start_index, Rejection { error, is_duplicate_key: false });
                start_index += 1;
                continue;
            }
            let mut command = rawdoc! {};
            command.append(command_name, collection.name());
            command.append(cstr!("ordered"), false);
            command.append(list_name, list);
            let reply = self.run_while_claimed(collection.run_write_command(command)).await?;
            crash_point("after-sink-commit");
            result.matched_count += reply.matched_count;
            for error in reply.errors {
                if FATAL_CODES.contains(&error.code) {
                    return Err(Error::fatal(error.message));
                }
                let is_duplicate_key = error.code == DUPLICATE_KEY_CODE;
                let rejection = Rejection { error: Error::item(error.message), is_duplicate_key };
                result.rejections.insert(start_index + error.index, rejection);
            }
            start_index += statement_count;
        }
        Ok(result)
    }

    /// Starts `future` only if the commit transaction is still open, and keeps the transaction from timing out. A
    /// consumer that has lost its transaction, and with it the run's lock, therefore starts no further command.
    pub async fn run_while_claimed<T>(
        &mut self,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut future = pin!(future);
        loop {
            self.commit.transaction.execute_script("SELECT 1").await?;
            if let Ok(result) = tokio::time::timeout(KEEPALIVE_INTERVAL, &mut future).await {
                return result;
            }
        }
    }
}
