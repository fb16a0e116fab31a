//! Parses the response envelopes of the service and its gateways, which may be JSON or XML regardless of the requested
//! format.

use std::borrow::Cow;

use chunkline_api_client::{Answer, Trouble};
use reqwest::StatusCode;
use serde::Deserialize;

use crate::errors;

/// One page of a successful response.
#[derive(Deserialize, Default)]
#[serde(rename_all = "camelCase")]
pub struct Body<I> {
    #[serde(default)]
    pub items: I,
    pub num_of_rows: Option<usize>,
    #[serde(default)]
    pub total_count: usize,
}

/// One category at one forecast time.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry<'a> {
    pub base_date: &'a str,
    pub base_time: &'a str,
    pub category: &'a str,
    pub fcst_date: &'a str,
    pub fcst_time: &'a str,
    #[serde(borrow)]
    fcst_value: Option<Text<'a>>,
    pub nx: i64,
    pub ny: i64,
}

/// A wrapper that enables borrowing: serde borrows a `Cow` that is a field's whole type, but not one in an `Option`.
#[derive(Deserialize)]
#[serde(transparent)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Entry<'_> {
    pub fn value(&self) -> &str {
        self.fcst_value.as_ref().map_or("", |text| &text.0)
    }
}

#[derive(Deserialize)]
struct Items<T> {
    item: Option<T>,
}

impl<T> Items<T> {
    fn into_content(items: Option<Self>) -> Option<T> {
        items?.item
    }
}

/// The XML root element corresponds to the only key of the JSON object.
#[derive(Deserialize)]
struct Root<I: Default> {
    #[serde(alias = "OpenAPI_ServiceResponse", alias = "result")]
    response: Envelope<I>,
}

/// The fields of three formats: the forecast service sends `header` and `body`, the data.go.kr gateway sends
/// `cmmMsgHeader`, and apihub.kma.go.kr sends `status` and `message`.
#[derive(Deserialize)]
struct Envelope<I: Default> {
    #[serde(alias = "cmmMsgHeader")]
    header: Option<Header>,
    body: Option<Body<I>>,
    status: Option<u16>,
    message: Option<String>,
}

#[derive(Deserialize)]
struct Header {
    #[serde(rename = "resultCode", alias = "returnReasonCode")]
    code: String,
    #[serde(rename = "resultMsg", alias = "returnAuthMsg", default)]
    message: String,
    #[serde(rename = "errMsg", default)]
    name: String,
}

type PageResult<'a> = Result<Body<Vec<Entry<'a>>>, Trouble>;

/// Parses the page in `text`, the body of `response`. The body takes precedence over the status, because errors are
/// also returned with HTTP 200.
pub fn parse_page<'a>(response: &Answer, text: &'a str) -> PageResult<'a> {
    let text = text.trim();
    let extract_list = |items| Items::into_content(items).unwrap_or_default();
    let page_result = if text.starts_with('<') {
        quick_xml::de::from_str(text)
            .ok()
            .and_then(|envelope| Envelope::parse_page(envelope, response, extract_list))
    } else {
        // The portal encodes a one-element list as an object, and an empty list as "".
        parse_json_page(response, text, extract_list)
            .or_else(|| {
                parse_json_page(response, text, |single_item| {
                    Vec::from_iter(Items::<Entry>::into_content(single_item))
                })
            })
            .or_else(|| parse_json_page(response, text, |_: String| Vec::new()))
    };
    page_result.unwrap_or_else(|| Err(errors::classify_by_text(response, response.status, text)))
}

fn parse_json_page<'a, I: Default + Deserialize<'a>>(
    response: &Answer,
    text: &'a str,
    extract_entries: impl Fn(I) -> Vec<Entry<'a>>,
) -> Option<PageResult<'a>> {
    serde_json::from_str::<Root<I>>(text).ok()?.response.parse_page(response, extract_entries)
}

impl<I: Default> Envelope<I> {
    /// Returns `None` if the document is not an envelope, such as an HTML page.
    fn parse_page<'a>(
        self,
        response: &Answer,
        extract_entries: impl Fn(I) -> Vec<Entry<'a>>,
    ) -> Option<PageResult<'a>> {
        let Some(Header { code, message, name }) = self.header else {
            let status = StatusCode::from_u16(self.status?).ok()?;
            return Some(Err(errors::classify_by_text(response, status, &self.message?)));
        };
        Some(match code.trim().parse().ok()? {
            0 => {
                let Body { items, num_of_rows, total_count } = self.body.unwrap_or_default();
                Ok(Body { items: extract_entries(items), num_of_rows, total_count })
            }
            code => Err(errors::classify_by_code(code, &format!("{name} {message}"))),
        })
    }
}
