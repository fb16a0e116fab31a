//! Open-Meteo's forecast for one location. Times are in GMT, regardless of the requested zone.

use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use chrono::{NaiveDateTime, NaiveTime, TimeDelta, Timelike, Utc};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::gateway::{Call, Gateway, Reply};
use crate::json_api::{build_success, describe_rejection};
use crate::weather::{Location, Weather, round_to_tenths};

pub fn build_routes() -> Router<Gateway> {
    Router::new().route("/v1/forecast", get(get_forecast))
}

#[derive(Deserialize)]
struct Request {
    latitude: f64,
    longitude: f64,
    current: Option<String>,
    hourly: Option<String>,
    forecast_days: Option<i64>,
}

async fn get_forecast(State(gateway): State<Gateway>, uri: Uri, headers: HeaderMap) -> Response {
    let call = Call { request: uri.to_string(), key: None, headers: &headers };
    let build_reply = || match build_forecast(&uri) {
        Ok(body) => build_success(body),
        Err(reason) => Reply::Unsuccessful(build_error((StatusCode::BAD_REQUEST, &reason))),
    };
    gateway
        .serve_call(call, |rejection| build_error(describe_rejection(rejection)), build_reply)
        .await
}

fn build_forecast(uri: &Uri) -> Result<Value, String> {
    let Query(Request { latitude, longitude, current, hourly, forecast_days }) =
        Query::try_from_uri(uri).map_err(|rejection| rejection.body_text())?;
    let day_count = forecast_days.unwrap_or(7);
    if !(-90.0..=90.0).contains(&latitude) || !(-180.0..=180.0).contains(&longitude) {
        return Err("Latitude must be within 90° and longitude within 180° of zero".to_owned());
    }
    if !(0..=16).contains(&day_count) {
        return Err("Forecast days must be from 0 to 16".to_owned());
    }

    let location = Location { latitude, seed: (longitude * 100.0) as i64 };
    // Convert GMT to local solar time, which is 4 minutes ahead per degree of longitude east.
    let get_weather =
        |time| location.generate_weather(time + TimeDelta::minutes((longitude * 4.0) as i64));
    let format_time = |time: NaiveDateTime| time.format("%Y-%m-%dT%H:%M").to_string();
    let now = Utc::now();
    let get_time_at_hour =
        |hour| now.date_naive().and_time(NaiveTime::MIN) + TimeDelta::hours(hour);

    let mut body = json!({
        "latitude": latitude,
        "longitude": longitude,
        "utc_offset_seconds": 0,
        "timezone": "GMT",
        "timezone_abbreviation": "GMT",
        "elevation": 0.0,
    });
    if let Some(names) = current {
        let time = get_time_at_hour(now.hour().into());
        body["current_units"] = json!({ "time": "iso8601", "interval": "seconds" });
        body["current"] = json!({ "time": format_time(time), "interval": 3600 });
        for name in names.split(',') {
            let (unit, accessor) = find_variable(name)?;
            body["current_units"][name] = unit.into();
            body["current"][name] = accessor(&get_weather(time));
        }
    }
    if let Some(names) = hourly {
        let iter_times = || (0..24 * day_count).map(get_time_at_hour);
        body["hourly_units"] = json!({ "time": "iso8601" });
        body["hourly"] = json!({ "time": Value::from_iter(iter_times().map(format_time)) });
        for name in names.split(',') {
            let (unit, accessor) = find_variable(name)?;
            body["hourly_units"][name] = unit.into();
            body["hourly"][name] = iter_times().map(|time| accessor(&get_weather(time))).collect();
        }
    }
    Ok(body)
}

type Accessor = fn(&Weather) -> Value;

/// Returns the unit and the accessor of the variable `name`.
fn find_variable(name: &str) -> Result<(&'static str, Accessor), String> {
    Ok(match name {
        "temperature_2m" => ("°C", |weather| round_to_tenths(weather.temperature_c).into()),
        "relative_humidity_2m" => ("%", |weather| (weather.humidity_pct as u8).into()),
        "cloud_cover" => ("%", |weather| (weather.cloud_pct as u8).into()),
        "precipitation" => ("mm", |weather| weather.precipitation_mm.into()),
        "precipitation_probability" => ("%", |weather| (weather.precipitation_pct as u8).into()),
        "wind_speed_10m" => ("km/h", |weather| round_to_tenths(weather.wind_ms * 3.6).into()),
        "wind_direction_10m" => ("°", |weather| (weather.wind_degrees as u16).into()),
        _ => return Err(format!("The simulator has no variable `{name}`")),
    })
}

fn build_error((status, reason): (StatusCode, &str)) -> Response {
    (status, Json(json!({ "error": true, "reason": reason }))).into_response()
}
