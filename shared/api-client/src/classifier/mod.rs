//! Classifies a response, first by the job's `rules` and then by the built-in conventions. The verdict determines the
//! outcome for the item and the run.
//!
//! `envelope` decides whether a 2xx is a success, and `failure` determines the failure kind of every other response.

mod body;
mod envelope;
mod failure;
pub mod portal;
mod rules;
#[cfg(test)]
mod tests;
mod xml;

use std::mem::discriminant;

use chunkline_core::error::{Error, Result};
use chunkline_job::Api;
use reqwest::StatusCode;

pub use body::{format_excerpt, parse_body};
pub use envelope::is_error_envelope;
pub use failure::classify_failure;

use crate::limiter::{FailureKind, Seconds};
use crate::{Answer, Trouble};
use failure::ErrorDetails;

pub enum Verdict<T> {
    /// The API reported success. Holds the result of the processor's response parser.
    Accepted(Result<T, Trouble>),
    /// The API rejected the request, so its item fails.
    Rejected(Error),
    /// The API did not process the request, which may succeed later.
    Retry { kind: FailureKind, cause: String, retry_after: Option<Seconds> },
    /// The run pauses or fails.
    EndRun(Error),
}

/// How a response denies a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Denial {
    /// A 401, or an error code that reports an invalid key or token.
    Unauthenticated,
    /// Any other denial, which may concern the item alone. It does not invalidate an access token.
    Forbidden,
}

enum Classification {
    Success,
    /// A success with no data.
    Empty,
    /// The request was only partly applied. Its item fails, but the request does not count as rejected.
    PartialFailure(String),
    Failure(Trouble),
}

/// Classifies `response`, and passes it to `read` if the API reported success. `read` then sees the status 204 for an
/// empty result, and 200 if a rule classified the response as a success.
///
/// `read` is also called for a failure that no rule matches. It may return a more specific `Trouble`, but an `Ok`
/// result is ignored.
pub fn classify<T>(
    api: &Api,
    response: &Answer,
    read: &impl Fn(&Answer) -> Result<T, Trouble>,
) -> Verdict<T> {
    let accept_with_status = |status| {
        let (headers, body) = (response.headers.clone(), response.body.clone());
        Verdict::Accepted(read(&Answer { status, headers, body }))
    };
    let classification = match rules::apply_rules(&api.rules, response) {
        Ok(Some(Classification::Success)) => return accept_with_status(StatusCode::OK),
        Ok(Some(Classification::Failure(classified_failure))) => {
            return to_verdict(api, response, classified_failure);
        }
        Ok(Some(empty)) => empty,
        Ok(None) => apply_conventions(response),
        // A rule written for the API's response format can fail to evaluate on a gateway's error page.
        Err(error) => match apply_conventions(response) {
            failure @ Classification::Failure(_) => failure,
            // The request has taken effect, so it must not count as rejected.
            _ => return Verdict::Accepted(Err(Trouble::Item(error.to_string()))),
        },
    };
    match classification {
        Classification::Success => Verdict::Accepted(read(response)),
        Classification::Empty => accept_with_status(StatusCode::NO_CONTENT),
        Classification::PartialFailure(cause) => Verdict::Accepted(Err(Trouble::Item(cause))),
        Classification::Failure(classified_failure) => {
            let specific_failure = read(response).err().filter(|processor_failure| {
                takes_precedence(processor_failure, &classified_failure, response)
            });
            to_verdict(api, response, specific_failure.unwrap_or(classified_failure))
        }
    }
}

fn apply_conventions(response: &Answer) -> Classification {
    match response.status {
        StatusCode::NO_CONTENT => Classification::Empty,
        status if status.is_success() => envelope::classify_envelope(response),
        _ => Classification::Failure(classify_failure(response)),
    }
}

/// Returns whether `processor_failure` replaces `built_in`. For a 2xx, a processor's `Item` or `Passing` does not
/// replace a different variant, since the processor may simply have failed to parse the error envelope as data.
fn takes_precedence(processor_failure: &Trouble, built_in: &Trouble, response: &Answer) -> bool {
    !response.status.is_success()
        || !matches!(processor_failure, Trouble::Item(_) | Trouble::Passing(_))
        || discriminant(processor_failure) == discriminant(built_in)
}

/// Whether `response` is a 409 reporting that an earlier attempt at the request is still in progress.
pub fn is_idempotency_conflict(response: &Answer) -> bool {
    response.status == StatusCode::CONFLICT && ErrorDetails::parse(response).is_in_progress()
}

/// Returns how `response`, which was classified as `verdict`, denies its request. A 401 or 403 is a denial regardless
/// of the job's `rules`, so that outdated credentials never decide an item's result.
pub(crate) fn find_denial<T>(response: &Answer, verdict: &Verdict<T>) -> Option<Denial> {
    match (response.status, verdict) {
        (StatusCode::UNAUTHORIZED, _) => Some(Denial::Unauthenticated),
        (_, Verdict::EndRun(_)) if ErrorDetails::parse(response).has_invalid_key_code() => {
            Some(Denial::Unauthenticated)
        }
        (StatusCode::FORBIDDEN, _) | (_, Verdict::Retry { kind: FailureKind::Denied, .. }) => {
            Some(Denial::Forbidden)
        }
        _ => None,
    }
}

/// Returns the verdict for `failure`, assuming that the request may be repeated.
pub fn to_verdict<T>(api: &Api, response: &Answer, failure: Trouble) -> Verdict<T> {
    let is_unavailable = matches!(response.status.as_u16(), 502..=504 | 529);
    let build_retry = |kind, cause| Verdict::Retry {
        kind,
        cause,
        retry_after: ErrorDetails::parse(response).retry_after,
    };
    match failure {
        Trouble::Item(cause) => Verdict::Rejected(Error::item(cause)),
        Trouble::Passing(cause) if is_unavailable => build_retry(FailureKind::Unavailable, cause),
        Trouble::Passing(cause) => build_retry(FailureKind::ServerError, cause),
        Trouble::Rate(cause) => build_retry(FailureKind::RateLimited, cause),
        Trouble::NotYet(cause) => build_retry(FailureKind::NotReady, cause),
        Trouble::Denied(cause) => build_retry(FailureKind::Denied, cause),
        Trouble::Quota(cause) => Verdict::EndRun(
            Error::exhausted(format!("the API {} reports an exhausted quota: {cause}", api.name))
                .with_code("api_quota_response"),
        ),
        Trouble::Fatal(cause) => Verdict::EndRun(
            Error::fatal(format!("the API {}: {cause}", api.name)).with_code("api_fatal_response"),
        ),
    }
}
