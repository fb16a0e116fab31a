//! Simulates the public holiday API of the Korea Astronomy and Space Science Institute on data.go.kr. It lists only
//! fixed-date holidays.

use axum::Router;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde::Deserialize;

use crate::gateway::{Gateway, Rejection, Reply};
use crate::json_api::build_call;

pub const SERVICE_PATH: &str = "/B090041/openapi/service/SpcdeInfoService";

const HOLIDAYS: [(&str, &str); 8] = [
    ("0101", "1월1일"),
    ("0301", "삼일절"),
    ("0505", "어린이날"),
    ("0606", "현충일"),
    ("0815", "광복절"),
    ("1003", "개천절"),
    ("1009", "한글날"),
    ("1225", "기독탄신일"),
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HolidayQuery {
    #[serde(default)]
    service_key: String,
    sol_year: u16,
    page_no: Option<usize>,
    num_of_rows: Option<usize>,
}

pub fn build_routes() -> Router<Gateway> {
    Router::new().route(&format!("{SERVICE_PATH}/getRestDeInfo"), get(list_holidays))
}

async fn list_holidays(
    State(gateway): State<Gateway>,
    Query(query): Query<HolidayQuery>,
    headers: HeaderMap,
) -> Response {
    let (year, page, page_size) =
        (query.sol_year, query.page_no.unwrap_or(1), query.num_of_rows.unwrap_or(10));
    let mut call = build_call(format!("getRestDeInfo {year} {page} {page_size}"), &headers);
    call.key = Some(&query.service_key);
    let build_reply = || {
        let format_item = |(day, name): &(&str, &str)| {
            format!(
                "<item><dateKind>01</dateKind><dateName>{name}</dateName><isHoliday>Y</isHoliday>\
                 <locdate>{year}{day}</locdate><seq>1</seq></item>"
            )
        };
        let page_holidays =
            HOLIDAYS.iter().skip(page.saturating_sub(1).saturating_mul(page_size)).take(page_size);
        let items: String = page_holidays.map(format_item).collect();
        Reply::Successful(build_xml(format!(
            "<response><header><resultCode>00</resultCode><resultMsg>NORMAL SERVICE.</resultMsg></header><body>\
             <items>{items}</items><numOfRows>{page_size}</numOfRows><pageNo>{page}</pageNo><totalCount>{}</totalCount></body></response>",
            HOLIDAYS.len()
        )))
    };
    gateway.serve_call(call, build_rejection, build_reply).await
}

fn build_rejection(rejection: Rejection) -> Response {
    let reason_code = match rejection {
        Rejection::Key => "30",
        Rejection::Quota => "22",
        Rejection::Rate | Rejection::Capacity => "23",
        Rejection::Outage | Rejection::Error => "04",
    };
    build_xml(format!(
        "<OpenAPI_ServiceResponse><cmmMsgHeader><errMsg>SERVICE ERROR</errMsg>\
         <returnReasonCode>{reason_code}</returnReasonCode></cmmMsgHeader></OpenAPI_ServiceResponse>"
    ))
}

fn build_xml(root: String) -> Response {
    let document = format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>{root}");
    ([(CONTENT_TYPE, "text/xml;charset=utf-8")], document).into_response()
}
