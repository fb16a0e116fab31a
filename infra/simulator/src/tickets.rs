//! `/tickets`: a paginated listing whose records are computed from their ids.
//!
//! | Query parameter | Meaning |
//! |---|---|
//! | `cursor`, `page` (from 1) or `offset` | The page. Every response has `next_cursor`, `next_url`, `totalCount` and a `Link` header |
//! | `limit` | The page size, by default 100 |
//! | `updated_since` | An RFC 3339 time: lists the tickets that were updated then or later |
//! | `format=xml` | Responds with XML, whose records are `/response/data/ticket` |
//! | `api_key` | The key, in place of a bearer token. The next URL echoes it |

use std::collections::BTreeMap;
use std::fmt::Write;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::header::{CONTENT_TYPE, HOST, LINK};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use chrono::{DateTime, SecondsFormat, Utc};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::gateway::{Gateway, Reply};
use crate::json_api::{build_call, build_error, build_rejection};

/// 2000-01-01 in Unix seconds. An unedited ticket's update time is this plus `id` minutes.
const BASE_UPDATE_TIMESTAMP: i64 = 946_684_800;

const DEFAULT_PAGE_SIZE: usize = 100;

#[derive(Debug, Clone, Default, Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TicketSettings {
    /// The number of tickets, whose ids start at 1
    #[arg(long = "ticket-count", default_value_t = 1000)]
    pub count: u64,
    /// The order in which /tickets lists them
    #[arg(long = "ticket-order", value_enum, default_value_t)]
    pub order: TicketOrder,
    /// A cursor that was issued with another value is rejected with 410
    #[arg(long = "ticket-cursor-generation", default_value_t = 0)]
    pub cursor_generation: u64,
    /// A number that is added to the reported total
    #[arg(long = "ticket-total-excess", default_value_t = 0)]
    pub total_excess: u64,
    /// Ids that are not listed
    #[arg(long = "deleted-ticket-ids", value_delimiter = ',')]
    pub deleted_ids: Vec<u64>,
    /// The time of each edited ticket's update, by id
    #[arg(skip)]
    pub edit_times: BTreeMap<u64, DateTime<Utc>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TicketOrder {
    /// By ascending id
    #[default]
    Id,
    /// By ascending update time, so an edited ticket moves to the end
    Oldest,
    /// By descending update time, so a new or edited ticket comes first
    Newest,
}

#[derive(Deserialize)]
struct PageQuery {
    cursor: Option<String>,
    page: Option<usize>,
    offset: Option<usize>,
    limit: Option<usize>,
    updated_since: Option<DateTime<Utc>>,
    format: Option<String>,
    api_key: Option<String>,
}

pub fn build_routes() -> Router<Gateway> {
    Router::new().route("/tickets", get(list_tickets))
}

async fn list_tickets(
    State(gateway): State<Gateway>,
    Query(query): Query<PageQuery>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let filter_query = |excluded_names: &[&str]| {
        let pairs = uri.query().unwrap_or_default().split_terminator('&');
        let is_kept =
            |pair: &&str| !excluded_names.contains(&pair.split('=').next().unwrap_or_default());
        pairs.filter(is_kept).map(|pair| format!("{pair}&")).collect::<String>()
    };
    let mut call = build_call(format!("/tickets?{}", filter_query(&["api_key"])), &headers);
    call.key = query.api_key.as_deref().or(call.key);
    let build_reply = || {
        let host = headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        let url_prefix =
            format!("http://{host}/tickets?{}", filter_query(&["cursor", "page", "offset"]));
        let settings = gateway.lock().behaviour.tickets.clone();
        let list = TicketList::new(&settings, query.updated_since);
        let Some(start) = list.find_page_start(&query) else {
            return Reply::Unsuccessful(build_error(StatusCode::GONE, "The cursor has expired"));
        };
        let end = list.len().min(start.saturating_add(query.limit.unwrap_or(DEFAULT_PAGE_SIZE)));
        let ids: Vec<u64> = (start..end).map(|index| list.get_id(index)).collect();
        *gateway
            .lock()
            .stats
            .page_fetch_counts
            .entry(ids.first().copied().unwrap_or(0))
            .or_default() += 1;
        let next_cursor = ids.last().filter(|_| end < list.len()).map(|id| list.format_cursor(*id));
        Reply::Successful(list.build_response(
            &ids,
            next_cursor,
            &url_prefix,
            query.format.as_deref() == Some("xml"),
        ))
    };
    gateway.serve_call(call, build_rejection, build_reply).await
}

/// The tickets that a request selects. Only edited and deleted ids are stored; the others are computed.
struct TicketList<'a> {
    settings: &'a TicketSettings,
    /// In ascending order, the list consists of `head`, then `first_id..=settings.count` without `gaps`, then `tail`.
    head: Vec<u64>,
    first_id: u64,
    gaps: Vec<u64>,
    tail: Vec<u64>,
}

impl<'a> TicketList<'a> {
    fn new(settings: &'a TicketSettings, since: Option<DateTime<Utc>>) -> Self {
        let TicketSettings { count, order, deleted_ids, edit_times, .. } = settings;
        let since = since.map_or(0, |time| time.timestamp());
        let first_id = ((since - BASE_UPDATE_TIMESTAMP).max(1) as u64).div_ceil(60).min(count + 1);
        let is_listed = |id: &u64| edit_times[id].timestamp() >= since && !deleted_ids.contains(id);
        let edited_ids = edit_times.keys().copied().filter(is_listed);
        let mut list = Self {
            settings,
            head: Vec::new(),
            first_id,
            gaps: deleted_ids.clone(),
            tail: Vec::new(),
        };
        if *order == TicketOrder::Id {
            list.head = edited_ids.filter(|id| *id < first_id).collect();
        } else {
            list.gaps.extend(edit_times.keys());
            list.tail = edited_ids.collect();
            list.tail.sort_by_key(|id| edit_times[id].timestamp());
        }
        list.gaps.retain(|id| (first_id..=*count).contains(id));
        list.gaps.sort_unstable();
        list.gaps.dedup();
        list
    }

    fn len(&self) -> usize {
        self.head.len() + self.count_range_ids() + self.tail.len()
    }

    fn count_range_ids(&self) -> usize {
        (self.settings.count + 1 - self.first_id) as usize - self.gaps.len()
    }

    fn get_id(&self, index: usize) -> u64 {
        let index =
            if self.settings.order == TicketOrder::Newest { self.len() - 1 - index } else { index };
        match index.checked_sub(self.head.len()) {
            None => self.head[index],
            Some(index) if index >= self.count_range_ids() => {
                self.tail[index - self.count_range_ids()]
            }
            Some(index) => self
                .gaps
                .iter()
                .fold(self.first_id + index as u64, |id, gap| id + u64::from(*gap <= id)),
        }
    }

    fn get_update_time(&self, id: u64) -> i64 {
        self.settings
            .edit_times
            .get(&id)
            .map_or(BASE_UPDATE_TIMESTAMP + id as i64 * 60, DateTime::timestamp)
    }

    /// Returns a key that ascends in the list's order.
    fn get_sort_key(&self, id: u64) -> (i64, i64) {
        match self.settings.order {
            TicketOrder::Id => (0, id as i64),
            TicketOrder::Oldest => (self.get_update_time(id), id as i64),
            TicketOrder::Newest => (-self.get_update_time(id), -(id as i64)),
        }
    }

    fn format_cursor(&self, last_id: u64) -> String {
        let (time, id) = self.get_sort_key(last_id);
        format!("{}_{time}_{id}", self.settings.cursor_generation)
    }

    /// Returns the index of the page's first ticket, or `None` if its cursor is invalid.
    fn find_page_start(&self, query: &PageQuery) -> Option<usize> {
        let Some(cursor) = &query.cursor else {
            let get_page_start = |page: usize| {
                page.saturating_sub(1).saturating_mul(query.limit.unwrap_or(DEFAULT_PAGE_SIZE))
            };
            return query.page.map(get_page_start).or(query.offset).or(Some(0));
        };
        let (time, id) = cursor
            .strip_prefix(&format!("{}_", self.settings.cursor_generation))?
            .split_once('_')?;
        let last_key = (time.parse().ok()?, id.parse().ok()?);
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if self.get_sort_key(self.get_id(middle)) <= last_key {
                (middle + 1, high)
            } else {
                (low, middle)
            };
        }
        Some(low)
    }

    fn build_response(
        &self,
        ids: &[u64],
        next_cursor: Option<String>,
        url_prefix: &str,
        is_xml: bool,
    ) -> Response {
        let mut records = String::with_capacity(ids.len() * 200);
        for id in ids {
            let edit_suffix =
                if self.settings.edit_times.contains_key(id) { " (edited)" } else { "" };
            let (status, priority, cents) =
                (["open", "closed"][*id as usize % 2], id % 5, id * 37 % 10_000);
            let (units, cents) = (cents / 100, cents % 100);
            let time = DateTime::from_timestamp(self.get_update_time(*id), 0).unwrap_or_default();
            let time = time.to_rfc3339_opts(SecondsFormat::Secs, true);
            let write_result = match is_xml {
                true => write!(
                    records,
                    "<ticket><id>{id}</id><subject>Ticket {id}{edit_suffix}</subject><status>{status}</status>\
                     <priority>{priority}</priority><amount>{units}.{cents:02}</amount><updated_at>{time}</updated_at></ticket>"
                ),
                false => write!(
                    records,
                    r#"{{"id":{id},"subject":"Ticket {id}{edit_suffix}","status":"{status}","priority":{priority},"amount":{units}.{cents:02},"updated_at":"{time}"}},"#
                ),
            };
            write_result.expect("writing to a string cannot fail");
        }
        let total = self.len() as u64 + self.settings.total_excess;
        let next_url = next_cursor.as_ref().map(|cursor| format!("{url_prefix}cursor={cursor}"));
        let link = next_url.as_ref().map(|url| [(LINK, format!("<{url}>; rel=\"next\""))]);
        let (content_type, body) = match is_xml {
            true => (
                "application/xml",
                format!(
                    "<?xml version=\"1.0\"?><response><data>{records}</data><next_cursor>{}</next_cursor>\
                 <next_url>{}</next_url><totalCount>{total}</totalCount></response>",
                    next_cursor.unwrap_or_default(),
                    next_url.unwrap_or_default().replace('&', "&amp;")
                ),
            ),
            false => (
                "application/json",
                format!(
                    r#"{{"data":[{}],"next_cursor":{},"next_url":{},"totalCount":{total}}}"#,
                    records.trim_end_matches(','),
                    json!(next_cursor),
                    json!(next_url)
                ),
            ),
        };
        ([(CONTENT_TYPE, content_type)], link, body).into_response()
    }
}
