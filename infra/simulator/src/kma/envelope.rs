//! The bodies of KMA's responses and of its gateways' rejections. They contain no client-supplied text.

use std::fmt::{self, Write};
use std::ops::Range;

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{Html, IntoResponse, Response};
use chrono::{NaiveDateTime, Timelike};
use serde_json::json;

use super::issue::Issue;
use super::values::{Cell, Forecast};
use crate::KmaGateway;
use crate::gateway::Rejection;

/// The buffer capacity for a row in XML, the longer format.
const BUFFER_BYTES_PER_ROW: usize = 200;

#[derive(Clone, Copy)]
pub enum Format {
    Json,
    Xml,
}

/// An error that the forecast service returns, as opposed to a rejection by its gateway.
pub enum ServiceError {
    Application,
    NoData,
    BadParameter,
}

pub struct Page {
    pub cell: Cell,
    pub issue: Issue,
    /// The indexes of the issue's rows that are on this page.
    pub rows: Range<usize>,
    pub number: usize,
    pub requested_row_count: usize,
    pub total_row_count: usize,
}

impl Format {
    pub fn render_page(self, page: &Page) -> Response {
        let Page { number, requested_row_count: requested_rows, total_row_count, .. } = page;
        let items = self.render_items(page).expect("writing to a String cannot fail");
        let body = match self {
            Self::Json => format!(
                r#","body":{{"dataType":"JSON","items":{{"item":[{}]}},"pageNo":{number},"numOfRows":{requested_rows},"totalCount":{total_row_count}}}"#,
                items.trim_end_matches(',')
            ),
            Self::Xml => format!(
                "<body><dataType>XML</dataType><items>{items}</items><numOfRows>{requested_rows}</numOfRows>\
                 <pageNo>{number}</pageNo><totalCount>{total_row_count}</totalCount></body>"
            ),
        };
        self.render_service_envelope("00", "NORMAL_SERVICE", &body)
    }

    fn render_items(
        self,
        &Page { cell, issue, ref rows, .. }: &Page,
    ) -> Result<String, fmt::Error> {
        let mut items = String::with_capacity(rows.len() * BUFFER_BYTES_PER_ROW);
        let Cell { nx, ny } = cell;
        let (base_date, base_time) = format_date_and_time(issue.0);
        let mut row_indexes = 0..;
        for (forecast_time, notation) in issue.iter_forecast_times() {
            let forecast = Forecast::new(cell, issue, forecast_time, notation);
            let (date, time) = format_date_and_time(forecast_time);
            let indexed_categories = issue.iter_categories(forecast_time).zip(&mut row_indexes);
            for ((code, category), _) in
                indexed_categories.filter(|(_, index)| rows.contains(index))
            {
                let value = forecast.get_value(category);
                match self {
                    Self::Json => write!(
                        items,
                        r#"{{"baseDate":"{base_date}","baseTime":"{base_time}","category":"{code}","fcstDate":"{date}","fcstTime":"{time}","fcstValue":"{value}","nx":{nx},"ny":{ny}}},"#
                    ),
                    Self::Xml => write!(
                        items,
                        "<item><baseDate>{base_date}</baseDate><baseTime>{base_time}</baseTime>\
                         <category>{code}</category><fcstDate>{date}</fcstDate><fcstTime>{time}</fcstTime>\
                         <fcstValue>{value}</fcstValue><nx>{nx}</nx><ny>{ny}</ny></item>"
                    ),
                }?;
            }
        }
        Ok(items)
    }

    pub fn render_error(self, error: ServiceError) -> Response {
        match error {
            ServiceError::Application => {
                self.render_service_envelope("01", "APPLICATION_ERROR", "")
            }
            ServiceError::NoData => self.render_service_envelope("03", "NO_DATA", ""),
            // The misspelling is KMA's.
            ServiceError::BadParameter => {
                self.render_service_envelope("10", "파라미터가 잘못되엇습니다.", "")
            }
        }
    }

    fn render_service_envelope(self, code: &str, message: &str, body: &str) -> Response {
        self.build_response(match self {
            Self::Json => format!(
                r#"{{"response":{{"header":{{"resultCode":"{code}","resultMsg":"{message}"}}{body}}}}}"#
            ),
            Self::Xml => format!(
                "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<response><header><resultCode>{code}</resultCode>\
                 <resultMsg>{message}</resultMsg></header>{body}</response>"
            ),
        })
    }

    pub fn render_rejection(self, rejection: Rejection, gateway: KmaGateway) -> Response {
        let (status, code, name, description) = match rejection {
            Rejection::Outage => {
                let page = Html("<html><body>서비스 점검 중입니다.</body></html>");
                return (StatusCode::SERVICE_UNAVAILABLE, page).into_response();
            }
            Rejection::Error => return self.render_error(ServiceError::Application),
            Rejection::Capacity => (StatusCode::OK, "04", "HTTP ROUTING ERROR", "HTTP 에러"),
            Rejection::Quota => (
                StatusCode::TOO_MANY_REQUESTS,
                "22",
                "LIMITED_NUMBER_OF_SERVICE_REQUESTS_EXCEEDS_ERROR",
                "서비스 요청제한 횟수 초과 에러",
            ),
            Rejection::Rate => (
                StatusCode::TOO_MANY_REQUESTS,
                "23",
                "LIMITED_NUMBER_OF_SERVICE_REQUESTS_PER_SECOND_EXCEEDS_ERROR",
                "초당 서비스 요청제한 횟수 초과 에러",
            ),
            Rejection::Key => (
                StatusCode::FORBIDDEN,
                "30",
                "SERVICE_KEY_IS_NOT_REGISTERED_ERROR",
                "등록되지 않은 서비스키",
            ),
        };
        match gateway {
            KmaGateway::Old => Self::Xml.render_gateway_envelope("SERVICE ERROR", name, code),
            KmaGateway::New => {
                (status, self.render_gateway_envelope(name, description, code)).into_response()
            }
        }
    }

    fn render_gateway_envelope(self, error: &str, detail: &str, code: &str) -> Response {
        self.build_response(match self {
            Self::Json => {
                let header =
                    json!({ "errMsg": error, "returnAuthMsg": detail, "returnReasonCode": code });
                json!({ "OpenAPI_ServiceResponse": { "cmmMsgHeader": header } }).to_string()
            }
            Self::Xml => format!(
                "<OpenAPI_ServiceResponse><cmmMsgHeader><errMsg>{error}</errMsg>\
                 <returnAuthMsg>{detail}</returnAuthMsg><returnReasonCode>{code}</returnReasonCode>\
                 </cmmMsgHeader></OpenAPI_ServiceResponse>"
            ),
        })
    }

    fn build_response(self, body: String) -> Response {
        let content_type = match self {
            Self::Json => "application/json;charset=UTF-8",
            Self::Xml => "text/xml;charset=UTF-8",
        };
        ([(CONTENT_TYPE, content_type)], body).into_response()
    }
}

pub fn render_hub_key_error() -> Response {
    let body = json!({ "result": { "status": 401, "message": "유효한 인증키가 아닙니다." } });
    (StatusCode::UNAUTHORIZED, Json(body)).into_response()
}

/// Formats `time` as its `YYYYMMDD` and `HHMM` fields.
fn format_date_and_time(time: NaiveDateTime) -> (String, String) {
    (time.format("%Y%m%d").to_string(), format!("{:02}00", time.hour()))
}
