//! A command with `api`: each row is one call of the API client, which provides the permits, retries, saved responses
//! and cache. The subprocess is that call's transport, and each kind of response line is mapped to an HTTP status.

use std::sync::Arc;

use chunkline_api_client::{
    Answer, Call, Calls, FailureKind, PendingReply, Reply, Request, Transport, Trouble,
};
use chunkline_connector::processor::{MAX_CHUNK_OUTPUT_MIB, Outcome, Setup};
use chunkline_core::error::{Error, Result};
use chunkline_core::hash::compute_stable_hash;
use chunkline_core::item::Row;
use chunkline_job::{Api, Rules};
use futures::FutureExt;
use futures::future::BoxFuture;
use reqwest::StatusCode;
use reqwest::header::{HeaderMap, HeaderValue};

use crate::child::SubprocessError;
use crate::pool::{Pool, PooledChild};
use crate::protocol::{self, CommandResponse, ResponseKind};
use crate::{Command, Options};

/// Returns the API that `options` names, without the settings that concern only Chunkline's own HTTP requests.
pub fn find_api(options: &Options, setup: &Setup<'_>) -> Result<Option<Api>> {
    let Some(name) = &options.api else {
        return match &options.processes {
            Some(processes) => Err(setup.settings.error(processes, "`processes` requires `api`")),
            None => Ok(None),
        };
    };
    let api = setup.job.get_api_limits(name)?;
    if !api.cost_rate.0.is_empty() || api.budget.cost.is_some() {
        let message = "a command reports no cost, so its API cannot have a `cost_rate` or a `budget.cost`; use `rate` and `budget.calls`";
        return Err(setup.settings.error(name, message).with_code("command_cost_unsupported"));
    }
    Ok(Some(Api { rules: Rules::default(), auth: None, tls: None, ..api.clone() }))
}

impl Command {
    pub(crate) async fn call_api(
        &self,
        pool: &Arc<Pool>,
        row: Row,
        row_id: u128,
        calls: &Calls,
    ) -> Result<Outcome> {
        let mut item_json = Vec::new();
        self.protocol.write_item(&row, &mut item_json);
        let item_json = String::from_utf8_lossy_owned(item_json);
        let url = format!("command:{:032x}", self.version).parse().expect("the URL is valid");
        let request = Request { body: Some(item_json.clone()), ..Request::from_url(row_id, url) };
        let read_response = |response: &Answer| {
            let text = String::from_utf8_lossy(&response.body);
            match response.status {
                StatusCode::OK => self
                    .protocol
                    .expand_row(row.clone(), &text, &mut (MAX_CHUNK_OUTPUT_MIB << 20))
                    .map_err(|error| {
                        Trouble::Item(
                            pool.format_message(&protocol::describe_invalid_response(&error)),
                        )
                    }),
                StatusCode::INTERNAL_SERVER_ERROR => Err(Trouble::Passing(text.into_owned())),
                StatusCode::TOO_MANY_REQUESTS => Err(Trouble::Rate(text.into_owned())),
                _ => Err(Trouble::Item(text.into_owned())),
            }
        };
        let call = Call {
            api: &pool.api,
            key: request.compute_key(),
            request,
            row_ids: vec![row_id],
            sharing_rows: Vec::new(),
            is_idempotent: true,
            echo_mask: &pool.program.echo_mask,
            read: &read_response,
            has_failure: |_| false,
            read_usage: &|_| None,
            write_ahead_records: Vec::new(),
            is_repeat: false,
            bypasses_cache: false,
            tokens: None,
            max_parse_attempts: 1,
        };
        // The key omits `self.version`, so that a corrected program does not repeat a write under a new idempotency
        // key.
        let transport = CommandTransport {
            pool,
            idempotency_key: compute_stable_hash(&(row_id, &item_json)),
            item: item_json,
        };
        calls.execute_with_transport(&call, Some(&transport)).await.value
    }
}

struct CommandTransport<'a> {
    pool: &'a Arc<Pool>,
    /// The sent fields, as a JSON object.
    item: String,
    idempotency_key: u128,
}

impl Transport for CommandTransport<'_> {
    fn prepare_attempt(&self) -> BoxFuture<'_, Result<PendingReply>> {
        Box::pin(async {
            let child = self.pool.acquire_child().await?;
            let line =
                protocol::format_call_request(child.request_id, &self.item, self.idempotency_key);
            Ok(send_request(self.pool.clone(), child, line).boxed())
        })
    }
}

/// Only a timeout is retried. Any other failure of the subprocess is most likely a bug in the program that occurs after
/// it has made a billed call.
async fn send_request(pool: Arc<Pool>, child: PooledChild, line: String) -> Reply {
    let (request_id, mut api_response, mut is_duplicate) = (child.request_id, None, false);
    let on_line = |line: &[u8]| {
        let masked_line = pool.program.echo_mask.apply(line);
        let response = CommandResponse::parse(&masked_line)?;
        if response.id != request_id {
            is_duplicate = pool.is_earlier_request(response.id);
            return Err(SubprocessError::from_line(protocol::UNKNOWN_ID_REASON, line));
        }
        api_response = Some(convert_to_answer(&pool, &response));
        Ok(true)
    };
    match child.exchange_line(&line, on_line).await {
        Ok(()) => Reply::Response(api_response.expect("the exchange ends with a response")),
        // The first response may already be committed, so its item can no longer be failed.
        Err(_) if is_duplicate => Reply::NonRetryable(Error::fatal(
            pool.format_message(protocol::DUPLICATE_RESPONSE_MESSAGE),
        )),
        Err((SubprocessError::TimedOut(_), cause)) => Reply::Failed(FailureKind::TimedOut, cause),
        Err((_, cause)) => Reply::NonRetryable(Error::item(cause)),
    }
}

fn convert_to_answer(pool: &Pool, response: &CommandResponse<'_>) -> Answer {
    let (status, body) = match response.get_kind() {
        Ok(ResponseKind::Rows(rows)) => (StatusCode::OK, rows.to_owned()),
        Ok(ResponseKind::Retry(cause)) => (StatusCode::INTERNAL_SERVER_ERROR, cause),
        Ok(ResponseKind::Throttle(cause)) => (StatusCode::TOO_MANY_REQUESTS, cause),
        Ok(ResponseKind::Error(cause)) => (StatusCode::UNPROCESSABLE_ENTITY, cause),
        Err(error) => (
            StatusCode::UNPROCESSABLE_ENTITY,
            pool.format_message(&protocol::describe_invalid_response(&error)),
        ),
    };
    let mut headers = HeaderMap::new();
    if let Some(seconds) = response.get_delay() {
        headers.insert("retry-after-ms", HeaderValue::from((seconds * 1000.0).ceil() as u64));
    }
    Answer { status, headers, body: body.into_bytes() }
}
