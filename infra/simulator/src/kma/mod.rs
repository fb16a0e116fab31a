//! KMA's short-term forecast, `getVilageFcst`, as served by data.go.kr (`Portal`) and apihub (`Hub`).

mod envelope;
mod issue;
mod values;

use std::collections::BTreeMap;

use axum::Router;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::get;

use self::envelope::{Format, Page, ServiceError};
use self::issue::Issue;
use self::values::Cell;
use crate::Behaviour;
use crate::gateway::{Call, Gateway, Rejection, Reply};

pub const PORTAL_PATH: &str = "/1360000/VilageFcstInfoService_2.0";
pub const HUB_PATH: &str = "/api/typ02/openApi/VilageFcstInfoService_2.0";

/// The row count observed in a real issue while it was still being published.
const INCOMPLETE_ROW_COUNT: usize = 408;

type Parameters = BTreeMap<String, String>;

#[derive(Clone, Copy)]
enum Host {
    Portal,
    Hub,
}

pub fn build_routes() -> Router<Gateway> {
    let build_handler =
        |host| get(move |gateway, query, headers| get_forecast(host, gateway, query, headers));
    Router::new()
        .route(&format!("{PORTAL_PATH}/getVilageFcst"), build_handler(Host::Portal))
        .route(&format!("{HUB_PATH}/getVilageFcst"), build_handler(Host::Hub))
}

async fn get_forecast(
    host: Host,
    State(gateway): State<Gateway>,
    Query(mut parameters): Query<Parameters>,
    headers: HeaderMap,
) -> Response {
    let keys = (parameters.remove("serviceKey"), parameters.remove("authKey"));
    let ((Host::Portal, (key, _)) | (Host::Hub, (_, key))) = (host, keys);
    let pairs: Vec<_> = parameters.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let call = Call {
        request: format!("/getVilageFcst?{}", pairs.join("&")),
        key: Some(key.as_deref().unwrap_or_default()),
        headers: &headers,
    };

    let is_json = parameters.get("dataType").is_some_and(|name| name == "JSON");
    let format = if is_json { Format::Json } else { Format::Xml };
    let build_rejection = |rejection| match (host, rejection) {
        (Host::Hub, Rejection::Key) => envelope::render_hub_key_error(),
        _ => format.render_rejection(rejection, gateway.lock().behaviour.kma_gateway),
    };
    let build_reply = || {
        let page = find_page(&parameters, &mut gateway.lock().behaviour);
        match page {
            Ok(page) if page.total_row_count == INCOMPLETE_ROW_COUNT => {
                Reply::Unsuccessful(format.render_page(&page))
            }
            Ok(page) => Reply::Successful(format.render_page(&page)),
            Err(error) => Reply::Unsuccessful(format.render_error(error)),
        }
    };
    gateway.serve_call(call, build_rejection, build_reply).await
}

fn find_page(parameters: &Parameters, behaviour: &mut Behaviour) -> Result<Page, ServiceError> {
    // The service reports a missing parameter as missing data.
    let get_required = |name| parameters.get(name).map(String::as_str).ok_or(ServiceError::NoData);
    let get_optional = |name, default| parameters.get(name).map_or(default, String::as_str);
    let parse_bounded = |limit: u16, text: &str| {
        text.parse()
            .ok()
            .filter(|number| (1..=limit).contains(number))
            .ok_or(ServiceError::BadParameter)
    };
    let cell = Cell {
        nx: parse_bounded(149, get_required("nx")?)?,
        ny: parse_bounded(253, get_required("ny")?)?,
    };
    let page_number = usize::from(parse_bounded(9999, get_optional("pageNo", "1"))?);
    let requested_row_count = usize::from(parse_bounded(9999, get_optional("numOfRows", "10"))?);
    let issue = Issue::parse(get_required("base_date")?, get_required("base_time")?)
        .ok_or(ServiceError::NoData)?;

    if decrement_if_positive(&mut behaviour.kma_unpublished) {
        return Err(ServiceError::NoData);
    }
    let is_incomplete = decrement_if_positive(&mut behaviour.kma_incomplete);
    let total_row_count = if is_incomplete { INCOMPLETE_ROW_COUNT } else { issue.row_count() };
    let page_size =
        behaviour.kma_page_cap.map_or(requested_row_count, |cap| cap.min(requested_row_count));
    let rows = (page_number - 1) * page_size..total_row_count.min(page_number * page_size);
    if rows.is_empty() {
        return Err(ServiceError::NoData);
    }
    Ok(Page { cell, issue, rows, number: page_number, requested_row_count, total_row_count })
}

fn decrement_if_positive(remaining: &mut u64) -> bool {
    remaining.checked_sub(1).map(|decremented| *remaining = decremented).is_some()
}
