//! Fetches one page, for the source and for the processor.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use chunkline_api_client::classifier::classify_failure;
use chunkline_api_client::{Answer, Call, Calls, Request, Trouble};
use chunkline_connector::source::{Page, PageResponse};
use chunkline_core::error::{Class, Result};
use reqwest::header::DATE;
use reqwest::{StatusCode, Url};
use serde::de::IgnoredAny;

use crate::raw_json::RawNode;
use crate::{CallValue, Http};

impl CallValue for Result<Page> {
    fn has_failure(&self) -> bool {
        self.is_err()
    }
}

impl Http {
    /// Fetches the page at `cursor`. `request` is the configured request, without pagination parameters.
    pub(crate) async fn fetch_page(
        &self,
        mut request: Request,
        cursor: Option<&str>,
        row_ids: Vec<u128>,
        bypasses_cache: bool,
        calls: &Calls,
    ) -> Result<PageResponse> {
        if let Some(paginator) = &self.paginator {
            paginator.apply_cursor(&mut request, cursor)?;
        }
        let (url, last_status) = (request.url.clone(), AtomicU16::new(0));
        // An invalid page is an inner error, so that it does not override the classification of an error envelope.
        let read = |response: &Answer| -> Result<Result<Page>, Trouble> {
            last_status.store(response.status.as_u16(), Relaxed);
            match response.status {
                StatusCode::NO_CONTENT => Ok(match &self.paginator {
                    Some(paginator) => paginator.create_empty_page(cursor),
                    None => Ok(Page::default()),
                }),
                status if status.is_success() => {
                    let (IgnoredAny, text) = self.reader.parse_masked_body(response)?;
                    Ok(self.read_page(&RawNode::new(&text), response, &url, cursor))
                }
                _ => Err(classify_failure(response)),
            }
        };
        let has_issued_cursor = cursor.is_some()
            && self.paginator.as_ref().is_some_and(|paginator| !paginator.is_numbered());
        match calls
            .execute(&Call { bypasses_cache, ..self.build_call(request, row_ids, &read) })
            .await
            .value
        {
            Ok(page) => page.map(PageResponse::Page),
            Err(error)
                if has_issued_cursor
                    && error.class() == Class::Item
                    && is_cursor_rejection(last_status.load(Relaxed), &error.to_string()) =>
            {
                Ok(PageResponse::CursorExpired(error.to_string()))
            }
            Err(error) => Err(error),
        }
    }

    fn read_page(
        &self,
        root: &RawNode<'_>,
        response: &Answer,
        url: &Url,
        cursor: Option<&str>,
    ) -> Result<Page> {
        let date = response
            .headers
            .get(DATE)
            .and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        let server_time = date.map(Into::into);
        let Some(paginator) = &self.paginator else {
            let records = self.reader.select_records(root)?;
            return Ok(Page { records, server_time, ..Page::default() });
        };
        let total_count = paginator.read_total_count(root, cursor)?;
        let records = match self.reader.select_records(root) {
            Err(_) if total_count == Some(0) => Vec::new(),
            records => records?,
        };
        let mut page = Page { records, total_count, server_time, ..paginator.create_page(cursor) };
        paginator.set_next_cursors(&mut page, root, response, url, cursor)?;
        Ok(page)
    }
}

/// Whether the cursor may have caused a rejection. The rejected request differs from an accepted one only in its
/// cursor.
fn is_cursor_rejection(status: u16, message: &str) -> bool {
    matches!(status, 400 | 404 | 409 | 410 | 422)
        || (status == 200
            && ["cursor", "token"].iter().any(|word| message.to_lowercase().contains(word)))
}
