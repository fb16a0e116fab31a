//! Encoding values into a request's URL and headers.

use chunkline_core::error::{Error, Result};
use chunkline_core::secret::URL_COMPONENT_ENCODE_SET;
use chunkline_job::Api;
use percent_encoding::{percent_decode_str, utf8_percent_encode};
use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};

/// Appends `path` and `query` to `api.base_url`. Both must already be percent-encoded.
pub fn build_url(api: &Api, path: &str, query: &str) -> Url {
    let mut url = api.base_url.clone();
    if !path.is_empty() {
        let base = api.base_url.path().trim_end_matches('/');
        url.set_path(&format!("{base}/{}", path.trim_start_matches('/')));
    }
    url.set_query(Some(query).filter(|query| !query.is_empty()));
    url
}

pub fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, URL_COMPONENT_ENCODE_SET).to_string()
}

pub fn parse_header_value(name: &HeaderName, text: &str) -> Result<HeaderValue> {
    HeaderValue::try_from(text).map_err(|_| {
        Error::item(format!(
            "the header `{name}` cannot contain a line break or a control character"
        ))
    })
}

/// Whether `path` has a `.` or `..` segment. URL parsers resolve these even when they are percent-encoded, so they
/// cannot be escaped.
pub fn has_dot_segment(path: &str) -> bool {
    let mut segments = path.split(['/', '\\']).map(percent_decode_str);
    segments.any(|segment| matches!(&*segment.decode_utf8_lossy(), "." | ".."))
}
