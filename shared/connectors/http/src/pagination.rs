//! `pagination`: finds the cursor of the next page in a response, and puts a cursor into a request.
//!
//! A cursor is text: JSON for `cursor`, a URL for `link`, and `NUMBER:COUNT` for `page` and `offset`, where `COUNT` is
//! the number of records before the page. `NUMBER:COUNT:overlap` is the offset of the previous page's last record.

use std::sync::LazyLock;

use chunkline_api_client::classifier::format_excerpt;
use chunkline_api_client::{Answer, Request};
use chunkline_connector::source::{MAX_CONCURRENT_PAGES, Page};
use chunkline_core::error::{Error, Result};
use chunkline_core::secret::redact;
use chunkline_job::ConfigTable;
use itertools::{Itertools, chain};
use regex::Regex;
use reqwest::Url;
use reqwest::header::LINK;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::json::Path;
use crate::options::Options;
use crate::parameter::{Location, Parameter, get_pair_name, split_pairs};
use crate::raw_json::RawNode;

/// What the API client and `redact` replace a secret with.
const SECRET_MASK: &str = "[secret]";

const START_MISSING_CODE: &str = "pagination_start_missing";

const OVERLAP_SUFFIX: &str = ":overlap";

const INVALID_RESPONSE_CODE: &str = "pagination_response_invalid";

/// Captures the target of a link whose relations include `next`.
static NEXT_LINK: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?i)<([^>]*)>[^<]*;\s*rel\s*=\s*(?:next\b|"(?:[^"]*\s)?next["\s])"#)
        .expect("valid")
});

/// Matches the names of JSON members that indicate a next page.
static NEXT_MEMBER_NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)^(?:(?:@odata\.)?next_?(?:page)?_?(?:cursor|token|url|link)?|has_?(?:more|next_?(?:page)?))$")
        .expect("valid")
});

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { type = \"page\", param = \"page\" }")]
pub struct Pagination {
    #[serde(rename = "type")]
    pub kind: PaginationKind,
    /// A JSONPath to the next cursor, or to the next URL. Without it, `link` reads the `Link` header.
    path: Option<Path>,
    /// The parameter for the cursor, the page number or the offset. The default for the last two is their `type`.
    pub param: Option<String>,
    /// Where `param` is sent. The default is the query.
    #[serde(default)]
    location: Location,
    /// The number of the first page, which is required without `total_path` and otherwise 1 by default, or the first
    /// offset, by default 0.
    pub start: Option<u32>,
    /// A JSONPath to the number of records in all pages.
    total_path: Option<Path>,
    /// A JSONPath to a boolean that is false on the last page.
    has_more: Option<Path>,
    /// Whether `page` and `offset` pagination verify that no record was skipped. The default is true. Set it to false
    /// only for a listing that does not change while it is read.
    verify: Option<bool>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PaginationKind {
    Cursor,
    Link,
    Page,
    Offset,
}

impl Pagination {
    pub fn list_paths(&self) -> impl Iterator<Item = &Path> {
        chain!(&self.path, &self.total_path, &self.has_more)
    }
}

pub struct Paginator {
    settings: Pagination,
    /// `None` for `link`.
    parameter: Option<Parameter>,
}

impl Paginator {
    pub fn from_options(options: &Options, table: &ConfigTable) -> Result<Option<Self>> {
        use PaginationKind::*;
        let Some(setting) = &options.pagination else { return Ok(None) };
        let (settings, to_error) = (setting.get_ref(), |message| table.error(setting, message));
        let name = match (settings.kind, &settings.path, settings.param.as_deref(), settings.start)
        {
            _ if options.batch.is_some() || options.idempotent == Some(false) => {
                Err("`pagination` cannot be combined with `batch` or idempotent = false")
            }
            _ if options.each.is_none() => {
                Err("`pagination` needs `each`, the JSONPath of a page's records")
            }
            (Cursor | Link, ..) if settings.verify.is_some() => {
                Err("`verify` applies only to `page` and `offset` pagination")
            }
            // A zero-based API accepts page 1 too, and only a total reveals that its page 0 is missing.
            (Page, None, _, None) if settings.total_path.is_none() => {
                let message = "`page` pagination without `total_path` needs `start`, the number of the first page: 0 or 1";
                return Err(to_error(message).with_code(START_MISSING_CODE));
            }
            (Cursor, Some(_), Some(name), None) => Ok(Some(name)),
            (Cursor, ..) => Err("`cursor` pagination needs `path` and `param`, and has no `start`"),
            (Link, _, None, None) => Ok(None),
            (Link, ..) => Err("`link` pagination has no `param` or `start`"),
            (Page, None, name, _) => Ok(name.or(Some("page"))),
            (Offset, None, name, _) => Ok(name.or(Some("offset"))),
            (Page | Offset, ..) => Err("numbered pages have no `path`; did you mean `total_path`?"),
        };
        let parameter =
            name.map_err(to_error)?.map(|name| Parameter::new(name, settings.location, options));
        Ok(Some(Self {
            settings: settings.clone(),
            parameter: parameter.transpose().map_err(to_error)?,
        }))
    }

    pub fn is_numbered(&self) -> bool {
        matches!(self.settings.kind, PaginationKind::Page | PaginationKind::Offset)
    }

    fn is_verified(&self) -> bool {
        self.settings.verify != Some(false)
    }

    /// Returns the page at `cursor`, with no records yet.
    pub fn create_page(&self, cursor: Option<&str>) -> Page {
        Page {
            is_numbered: self.is_numbered(),
            overlaps_previous: self.is_numbered()
                && cursor.is_some_and(|cursor| cursor.ends_with(OVERLAP_SUFFIX)),
            skips_verification: !self.is_verified(),
            ..Page::default()
        }
    }

    /// Returns the page at `cursor` for a response with no body, which has no total to confirm the default `start`.
    pub fn create_empty_page(&self, cursor: Option<&str>) -> Result<Page> {
        let Pagination { kind, start, .. } = self.settings;
        if kind == PaginationKind::Page && start.is_none() && cursor.is_none() {
            let message = "page 1 is empty and has no total; set `start` in `pagination` to the number of the first page";
            return Err(Error::fatal(message).with_code(START_MISSING_CODE));
        }
        Ok(self.create_page(cursor))
    }

    /// Modifies the configured `request` so that it fetches the page at `cursor`.
    pub fn apply_cursor(&self, request: &mut Request, cursor: Option<&str>) -> Result<()> {
        match (&self.parameter, cursor) {
            (Some(parameter), _) if self.is_numbered() => {
                parameter.set_value(request, self.parse_numbered_cursor(cursor).0.into())
            }
            // An integer may be too wide for a JSON number in memory, so a query gets its digits.
            (Some(parameter @ Parameter::Query(_)), Some(json)) if !json.starts_with('"') => {
                parameter.set_value(request, json.into())
            }
            (Some(parameter), Some(json)) => {
                parameter.set_value(request, serde_json::from_str(json).map_err(Error::fatal)?)
            }
            (None, Some(url)) => {
                restore_credentials(url, &request.url).map(|url| request.url = url)
            }
            (_, None) => Ok(()),
        }
    }

    /// Returns the total that the response `root` reports. Only the first page must have it.
    pub fn read_total_count(
        &self,
        root: &RawNode<'_>,
        cursor: Option<&str>,
    ) -> Result<Option<u64>> {
        let Some(path) = &self.settings.total_path else { return Ok(None) };
        // The quotes are trimmed because a number that was converted from XML is a JSON string.
        match root.select_json(path).and_then(|json| json.trim_matches('"').trim().parse().ok()) {
            None if cursor.is_none() => Err(build_response_error(path, "a count", root)),
            total => Ok(total),
        }
    }

    /// Sets the next cursors of `page`, which is the response to `url` at `cursor`.
    pub fn set_next_cursors(
        &self,
        page: &mut Page,
        root: &RawNode<'_>,
        response: &Answer,
        url: &Url,
        cursor: Option<&str>,
    ) -> Result<()> {
        let has_more = self.read_has_more(root)?;
        if has_more == Some(false) {
            return Ok(());
        }
        if self.is_numbered() {
            let mut cursors = self.list_numbered_cursors(page, cursor, has_more);
            (page.next_cursor, page.predicted_cursors) = (cursors.next(), cursors.collect());
        } else {
            page.next_cursor = self.read_cursor(root, response, url)?;
        }
        if page.next_cursor.is_none() && has_more == Some(true) && page.total_count.is_none() {
            let message = format!(
                "`has_more` is true, but no next page is given in {}",
                format_excerpt(root.text)
            );
            return Err(Error::fatal(message).with_code(INVALID_RESPONSE_CODE));
        }
        Ok(())
    }

    fn read_has_more(&self, root: &RawNode<'_>) -> Result<Option<bool>> {
        let Some(path) = &self.settings.has_more else { return Ok(None) };
        let has_more = root.select_json(path).and_then(|json| json.trim_matches('"').parse().ok());
        has_more.map(Some).ok_or_else(|| build_response_error(path, "true or false", root))
    }

    /// Returns the page number or offset at `cursor`, and the number of records before it.
    fn parse_numbered_cursor(&self, cursor: Option<&str>) -> (u64, u64) {
        let parse = |(number, count): (&str, &str)| number.parse().ok().zip(count.parse().ok());
        let start =
            self.settings.start.unwrap_or((self.settings.kind == PaginationKind::Page).into());
        cursor
            .and_then(|cursor| parse(cursor.split(':').next_tuple()?))
            .unwrap_or((start.into(), 0))
    }

    /// Returns the cursors after `page`, assuming that the next pages have its size. With no total count, returns one
    /// cursor, or none if `page` has no new record: a short page does not end the listing, since a server may limit or
    /// filter its pages.
    fn list_numbered_cursors(
        &self,
        page: &Page,
        cursor: Option<&str>,
        has_more: Option<bool>,
    ) -> impl Iterator<Item = String> + use<> {
        let (number, count) = self.parse_numbered_cursor(cursor);
        let (size, total) = (page.records.len() as u64, page.total_count);
        let is_offset = self.settings.kind == PaginationKind::Offset;
        let has_overlap = is_offset && self.is_verified() && size > 1;
        let (count_stride, suffix) =
            if has_overlap { (size - 1, OVERLAP_SUFFIX) } else { (size, "") };
        let number_stride = if is_offset { count_stride } else { 1 };
        let cursor_count = match total {
            _ if size == 0 => 0,
            None if size == 1 && page.overlaps_previous && has_more.is_none() => 0,
            // Verification by a second pass relies on the pages being read in order.
            Some(_) if has_overlap || !self.is_verified() => MAX_CONCURRENT_PAGES as u64,
            _ => 1,
        };
        (1..=cursor_count)
            .take_while(move |index| {
                total.is_none_or(|total| count + size + (index - 1) * count_stride < total)
            })
            .map(move |index| {
                format!(
                    "{}:{}{suffix}",
                    number + index * number_stride,
                    count + index * count_stride
                )
            })
    }

    fn read_cursor(
        &self,
        root: &RawNode<'_>,
        response: &Answer,
        url: &Url,
    ) -> Result<Option<String>> {
        let json = match self.settings.path.as_ref().map(|path| root.select_json(path)) {
            Some(Some(json)) => json,
            None if let Some(link) = find_next_link(response) => {
                return resolve_link(&link, url).map(Some);
            }
            _ => return check_no_next_page(root).map(|()| None),
        };
        match self.settings.kind {
            _ if json == "false" || RawNode::new(&json).is_blank() => Ok(None),
            PaginationKind::Link => {
                let link: String = serde_json::from_str(&json).map_err(|_| {
                    Error::fatal(format!("the next link {} is not a URL", format_excerpt(&json)))
                        .with_code(INVALID_RESPONSE_CODE)
                })?;
                resolve_link(&link, url).map(Some)
            }
            _ => Ok(Some(json.into_owned())),
        }
    }
}

fn build_response_error(path: &Path, expected: &str, root: &RawNode<'_>) -> Error {
    Error::fatal(format!("expected {expected} at `{path}` in {}", format_excerpt(root.text)))
        .with_code(INVALID_RESPONSE_CODE)
}

/// A missing cursor ends a listing, so a misspelled path would end it silently. Fails if `root` indicates a next page.
fn check_no_next_page(root: &RawNode<'_>) -> Result<()> {
    let announces_page = |(name, value): &(&str, &RawNode<'_>)| {
        NEXT_MEMBER_NAME.is_match(name)
            && !value.is_blank()
            && !matches!(value.text.trim_matches('"'), "false" | "0")
    };
    match root.list_members(3).into_iter().find(announces_page) {
        None => Ok(()),
        Some((name, _)) => Err(Error::fatal(format!(
            "`pagination` finds no next page, but the response has `{name}`; check its `path`"
        ))
        .with_code(INVALID_RESPONSE_CODE)),
    }
}

fn find_next_link(response: &Answer) -> Option<String> {
    let links = response
        .headers
        .get_all(LINK)
        .iter()
        .map(|value| String::from_utf8_lossy(value.as_bytes()))
        .join(",");
    Some(NEXT_LINK.captures(&links)?[1].to_owned())
}

/// Returns `link` as an absolute URL in which every secret is masked.
fn resolve_link(link: &str, base: &Url) -> Result<String> {
    let mut url = base.join(link).map_err(|error| {
        Error::fatal(format!("the next link is not a URL: {error}"))
            .with_code(INVALID_RESPONSE_CODE)
    })?;
    if url.origin() != base.origin() {
        return Err(Error::fatal(format!(
            "the next page is at {}, which is not the origin of base_url and was not called",
            url.origin().ascii_serialization()
        ))
        .with_code("pagination_origin_changed"));
    }
    _ = (url.set_username(""), url.set_password(None));
    let (path, query) = (redact(url.path()), url.query().map(redact));
    url.set_path(&path);
    url.set_query(query.as_deref());
    Ok(url.into())
}

/// Returns `link` with the credentials of `original`, in place of those that are masked or omitted.
fn restore_credentials(link: &str, original: &Url) -> Result<Url> {
    let mut url = Url::parse(link).map_err(Error::fatal)?;
    let original_segments = original.path().split('/').map(Some).chain(std::iter::repeat(None));
    let segments = url.path().split('/').zip(original_segments);
    let path = segments
        .map(|(segment, original)| {
            original.filter(|_| segment.contains(SECRET_MASK)).unwrap_or(segment)
        })
        .join("/");
    let pairs = split_pairs(url.query().unwrap_or_default())
        .filter(|pair| !pair.contains(SECRET_MASK))
        .collect_vec();
    let credentials = split_pairs(original.query().unwrap_or_default()).filter(|pair| {
        redact(&format!("?{pair}")).contains(SECRET_MASK)
            && pairs.iter().all(|other| get_pair_name(other) != get_pair_name(pair))
    });
    let query = pairs.iter().copied().chain(credentials).join("&");
    url.set_path(&path);
    url.set_query(Some(&*query).filter(|query| !query.is_empty()));
    Ok(url)
}

#[cfg(test)]
mod tests {
    use chunkline_connector::fixture::build_response;
    use chunkline_core::secret::Secret;

    use super::*;

    #[test]
    fn the_next_link_is_found_among_other_relations() {
        for (header, expected) in [
            (r#"</a?p=1>; rel="prev", </a?p=3,4>; rel="next", </z>; rel="last""#, Some("/a?p=3,4")),
            (r#"</a>; title="x"; REL=next"#, Some("/a")),
            (r#"</a>; rel="last next""#, Some("/a")),
            (r#"</next>; rel="next-archive", </b>; rel="prev""#, None),
        ] {
            let mut response = build_response(200, "");
            response.headers.insert(LINK, header.parse().unwrap());
            assert_eq!(find_next_link(&response).as_deref(), expected, "{header}");
        }
    }

    #[test]
    fn a_stored_link_has_no_secret_and_a_request_has_it_again() {
        Secret::new("link+key/42");
        let base = Url::parse("http://host/link%2Bkey%2F42/a?key=link%2Bkey%2F42&n=1").unwrap();
        for link in
            ["?p=2&key=link%2Bkey%2F42", "?key=[secret]&p=2", "//user:word@host/[secret]/a?p=2"]
        {
            let stored = resolve_link(link, &base).unwrap();
            assert!(!stored.contains("42") && !stored.contains("word"), "{stored}");
            let restored = restore_credentials(&stored, &base).unwrap();
            assert_eq!(restored.as_str(), "http://host/link%2Bkey%2F42/a?p=2&key=link%2Bkey%2F42");
        }
        let error = resolve_link("https://host/a", &base).unwrap_err();
        assert_eq!(error.code(), Some("pagination_origin_changed"));
    }
}
