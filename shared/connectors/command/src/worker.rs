//! Obtains an outcome for every row from a subprocess that may fail on some rows.
//!
//! Slow start: the number of rows in flight to a subprocess is limited to the number of responses that it has sent so
//! far, or to 1 for a new subprocess. Rows that were in flight during a failure are resent, and a row is rejected only
//! if it was the only row that a new subprocess had received.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use chunkline_api_client::classifier::format_excerpt;
use chunkline_connector::commands::Program;
use chunkline_connector::processor::{MAX_CHUNK_OUTPUT_MIB, Outcome};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::Row;

use crate::child::{Child, SubprocessError, build_startup_error, format_message};
use crate::protocol::{
    CommandResponse, DUPLICATE_RESPONSE_MESSAGE, INITIAL_ID_RANGE, Protocol, UNKNOWN_ID_REASON,
    describe_invalid_response,
};
use crate::window::SendWindow;

/// After this many consecutive rows have each caused a new subprocess to fail, the program is assumed to be broken, and
/// the rest of the chunk is not attempted. Each failure costs a restart, or a full timeout.
const MAX_CONSECUTIVE_FAILURES: usize = 50;
const MAX_CONSECUTIVE_TIMEOUTS: usize = 3;

pub struct Worker {
    name: String,
    program: Program,
    timeout: Duration,
    /// The subprocess while no request is in flight. Dropping the future of `process_rows` drops the subprocess, along
    /// with any unread responses.
    idle_subprocess: Option<Subprocess>,
    next_id: u64,
    is_known_to_start: bool,
}

struct Subprocess {
    child: Child,
    /// The first request id of the first chunk that this subprocess received.
    first_id: u64,
    response_count: usize,
    window: SendWindow,
}

/// A chunk's rows. The request id of each is `first_id` plus its index.
struct PendingRequests<'a> {
    protocol: &'a Protocol,
    first_id: u64,
    rows: Vec<Row>,
    outcomes: Vec<Option<Outcome>>,
    remaining_bytes: usize,
    on_outcome: &'a OnOutcome<'a>,
}

/// Called with the index of each row that has an outcome, and with its response line unless the row has failed.
type OnOutcome<'a> = dyn Fn(usize, Option<&[u8]>) + Sync + 'a;

impl Worker {
    pub fn new(name: String, program: Program, timeout: Duration) -> Self {
        let next_id = rand::random_range(INITIAL_ID_RANGE);
        Self { name, program, timeout, idle_subprocess: None, next_id, is_known_to_start: false }
    }

    /// Returns the outcome of each of `rows`. Once `is_cancelled` returns true, the subprocess finishes the rows in
    /// flight, and the outcome of the other rows is `None`.
    pub async fn process_rows(
        &mut self,
        protocol: &Protocol,
        rows: Vec<Row>,
        on_outcome: &OnOutcome<'_>,
        is_cancelled: impl Fn() -> bool,
    ) -> Result<Vec<Option<Outcome>>> {
        let mut queued_indexes: VecDeque<usize> = (0..rows.len()).collect();
        let outcomes = rows.iter().map(|_| None).collect();
        let mut requests = PendingRequests {
            protocol,
            first_id: self.next_id,
            rows,
            outcomes,
            remaining_bytes: MAX_CHUNK_OUTPUT_MIB << 20,
            on_outcome,
        };
        self.next_id += queued_indexes.len() as u64;

        let (mut failure_count, mut timeout_count, mut last_error_message) = (0, 0, String::new());
        while !queued_indexes.is_empty()
            && failure_count < MAX_CONSECUTIVE_FAILURES
            && timeout_count < MAX_CONSECUTIVE_TIMEOUTS
        {
            if is_cancelled() {
                return Ok(requests.outcomes);
            }
            let started_at = Instant::now();
            let mut subprocess = match self.idle_subprocess.take() {
                Some(subprocess) => subprocess,
                None => Subprocess {
                    child: self.spawn_child()?,
                    first_id: requests.first_id,
                    response_count: 0,
                    window: SendWindow::new(),
                },
            };
            let row_indexes: Vec<usize> = queued_indexes
                .drain(
                    ..subprocess
                        .response_count
                        .min(subprocess.window.size)
                        .clamp(1, queued_indexes.len()),
                )
                .collect();
            let Some(failure) =
                self.send_requests(&mut subprocess, &mut requests, &row_indexes).await?
            else {
                (self.idle_subprocess, self.is_known_to_start) = (Some(subprocess), true);
                (failure_count, timeout_count) = (0, 0);
                continue;
            };

            let (was_new, elapsed) = (subprocess.response_count == 0, started_at.elapsed());
            last_error_message = self.format_message(&subprocess.child.terminate(&failure).await);
            tracing::warn!("{last_error_message}");
            if was_new {
                failure_count += 1;
                if matches!(failure, SubprocessError::TimedOut(_)) {
                    timeout_count += 1;
                } else if !self.is_known_to_start || failure_count == MAX_CONSECUTIVE_FAILURES {
                    self.check_startup(elapsed).await?;
                }
                on_outcome(row_indexes[0], None);
                requests.outcomes[row_indexes[0]] =
                    Some(Outcome::Reject(last_error_message.clone()));
            }
            let unresolved_indexes = row_indexes
                .into_iter()
                .rev()
                .filter(|row_index| requests.outcomes[*row_index].is_none());
            unresolved_indexes.for_each(|row_index| queued_indexes.push_front(row_index));
        }
        let reject_unattempted = || {
            Outcome::Reject(format!(
                "not attempted after {failure_count} consecutive items on which {last_error_message}"
            ))
        };
        Ok(requests
            .outcomes
            .into_iter()
            .map(|outcome| Some(outcome.unwrap_or_else(reject_unattempted)))
            .collect())
    }

    /// Sends the rows at `row_indexes`, which must be ascending, and accepts their responses in any order.
    async fn send_requests(
        &self,
        subprocess: &mut Subprocess,
        requests: &mut PendingRequests<'_>,
        row_indexes: &[usize],
    ) -> Result<Option<SubprocessError>> {
        let PendingRequests { protocol, first_id, rows, outcomes, remaining_bytes, on_outcome } =
            requests;
        let mut lines = Vec::new();
        row_indexes.iter().for_each(|row_index| {
            protocol.write_request(*first_id + *row_index as u64, &rows[*row_index], &mut lines)
        });

        let (mut pending_count, mut is_from_previous_chunk) = (row_indexes.len(), false);
        // The duration for a new subprocess includes its startup, so it is not used to resize the window.
        let (is_new, sent_at, mut latency) = (subprocess.response_count == 0, Instant::now(), None);
        let on_line = |line: &[u8]| {
            latency.get_or_insert_with(|| sent_at.elapsed());
            let masked_line = self.program.echo_mask.apply(line);
            let response = CommandResponse::parse(&masked_line)?;
            is_from_previous_chunk = (subprocess.first_id..*first_id).contains(&response.id);
            let row_index = response.id.checked_sub(*first_id).map(|row_index| row_index as usize);
            match row_index.and_then(|row_index| Some((row_index, outcomes.get_mut(row_index)?))) {
                Some((row_index, Some(outcome))) => {
                    on_outcome(row_index, None);
                    *outcome = Outcome::Reject(self.format_message(DUPLICATE_RESPONSE_MESSAGE));
                }
                Some((row_index, outcome_entry))
                    if row_indexes.binary_search(&row_index).is_ok() =>
                {
                    let outcome = protocol.build_outcome(
                        std::mem::take(&mut rows[row_index]),
                        &response,
                        remaining_bytes,
                    );
                    on_outcome(
                        row_index,
                        matches!(outcome, Ok(Outcome::Expand(_))).then_some(&*masked_line),
                    );
                    let reject_invalid = |error| {
                        Outcome::Reject(self.format_message(&describe_invalid_response(&error)))
                    };
                    *outcome_entry = Some(outcome.unwrap_or_else(reject_invalid));
                    (pending_count, subprocess.response_count) =
                        (pending_count - 1, subprocess.response_count + 1);
                    return Ok(pending_count == 0);
                }
                _ => {}
            }
            Err(SubprocessError::from_line(UNKNOWN_ID_REASON, line))
        };
        let failure = subprocess.child.exchange_lines(&lines, self.timeout, on_line).await.err();
        if let Some(latency) = latency.filter(|_| !is_new) {
            subprocess.window.resize(row_indexes.len(), latency, sent_at.elapsed());
        }
        match is_from_previous_chunk {
            // The first response may already be committed, so the item can no longer be failed.
            true => Err(Error::fatal(self.format_message(DUPLICATE_RESPONSE_MESSAGE))),
            false => Ok(failure),
        }
    }

    /// Returns an error if the program cannot start. Called after a new subprocess failed `elapsed` after it was
    /// spawned. Spawns another and sends it no input: if that one fails too, the row was not the cause.
    async fn check_startup(&mut self, elapsed: Duration) -> Result<()> {
        let mut child = self.spawn_child()?;
        let on_unexpected_line = |line: &[u8]| {
            let line = format_excerpt(&String::from_utf8_lossy(line));
            Err(SubprocessError::InvalidResponse(format!(
                "wrote to standard output before any request: {line}"
            )))
        };
        match child
            .exchange_lines(&[], 2 * elapsed + Duration::from_secs(1), on_unexpected_line)
            .await
        {
            Ok(()) | Err(SubprocessError::TimedOut(_)) => {
                self.is_known_to_start = true;
                Ok(())
            }
            Err(failure) => Err(build_startup_error(
                &self.name,
                format!("it {}", child.terminate(&failure).await),
            )),
        }
    }

    fn spawn_child(&self) -> Result<Child> {
        Child::spawn(&self.name, &self.program)
            .map_err(|error| build_startup_error(&self.name, error))
    }

    fn format_message(&self, message: &str) -> String {
        format_message(&self.name, message)
    }
}
