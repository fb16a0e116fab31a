use std::assert_matches;

use chrono::TimeDelta;
use chunkline_api_client::Trouble;
use chunkline_api_client::classifier::{Verdict, classify};
use chunkline_connector::fixture::{Fixture, build_response};
use chunkline_core::item::Value;
use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::*;

const PORTAL_FIXTURE: Fixture = Fixture {
    base_url: "http://127.0.0.1:1/1360000/VilageFcstInfoService_2.0",
    limits: "",
    input: &["city", "NX", "ny"],
    key: "a+b/c==",
};

fn format_settings(issue: &str) -> String {
    format!("key = \"${{secrets.key}}\"\nissue = \"{issue}\"\n")
}

fn create_forecast(settings: &str) -> Forecast {
    let kma = PORTAL_FIXTURE.build_processor(settings, KmaForecast::new).unwrap();
    kma.create_forecast(
        kma.location_fields.get_cell(&vec!["Busan".into(), 98.into(), "76".into()]).unwrap(),
    )
}

/// Returns a forecast that accepts a response with any row count.
fn create_lenient_forecast(issue: &str) -> Forecast {
    create_forecast(&(format_settings(issue) + "min_rows = 1"))
}

fn build_entry(issue: &str, time: &str, category: &str, value: &str) -> Json {
    json!({
        "baseDate": issue[..8], "baseTime": issue[8..], "category": category,
        "fcstDate": time[..8], "fcstTime": time[8..], "fcstValue": value, "nx": 98, "ny": 76,
    })
}

fn build_success_body(items: Json, total_count: usize) -> String {
    let header = json!({ "resultCode": "00", "resultMsg": "NORMAL_SERVICE" });
    let body = json!({ "items": items, "numOfRows": 2000, "totalCount": total_count });
    json!({ "response": { "header": header, "body": body } }).to_string()
}

fn read_page(
    forecast: &Forecast,
    entries: &[Json],
    total_count: usize,
) -> Result<Forecast, Trouble> {
    forecast.with_page(&build_response(
        200,
        build_success_body(json!({ "item": entries }), total_count),
    ))
}

/// Formats the non-null columns that follow the key columns.
fn format_row(row: &Row) -> String {
    let columns = forecast::build_columns();
    let non_null_values = columns.iter().zip(row).skip(4).filter(|(_, value)| !value.is_null());
    non_null_values
        .inspect(|(column, value)| assert_eq!(column.kind, value.kind()))
        .map(|(column, value)| format!("{}={value}", column.name))
        .join(" ")
}

fn parse_entry(issue: &str, time: &str, category: &str, value: &str) -> Result<String, Trouble> {
    let forecast = read_page(
        &create_lenient_forecast(issue),
        &[build_entry(issue, time, category, value)],
        1,
    )?;
    Ok(forecast.into_rows().iter().map(format_row).join("\n"))
}

const ISSUE_TIME: &str = "202603250500";

/// Returns `count` entries, with three categories per hour, so that page boundaries fall within an hour.
fn build_entries(count: usize) -> Vec<Json> {
    let first_time = issue::parse_date_time("20260325", "0600").unwrap();
    let times =
        (0..).map(|hour| (first_time + TimeDelta::hours(hour)).format("%Y%m%d%H%M").to_string());
    times
        .flat_map(|time| {
            ["TMP", "REH", "SKY"].map(|category| build_entry(ISSUE_TIME, &time, category, "1"))
        })
        .take(count)
        .collect()
}

fn get_first_url(fixture: &Fixture) -> String {
    let kma = fixture.build_processor(&format_settings(ISSUE_TIME), KmaForecast::new).unwrap();
    let forecast = create_forecast(&format_settings(ISSUE_TIME));
    kma.build_request(1, forecast.cell, forecast.next_page().unwrap()).url.into()
}

#[test]
fn a_raw_or_encoded_key_is_sent_encoded_once() {
    for key in ["a+b/c==", "a%2Bb%2Fc%3D%3D"] {
        assert_eq!(
            get_first_url(&Fixture { key, ..PORTAL_FIXTURE }),
            "http://127.0.0.1:1/1360000/VilageFcstInfoService_2.0/getVilageFcst\
             ?serviceKey=a%2Bb%2Fc%3D%3D&pageNo=1&numOfRows=2000&dataType=JSON\
             &base_date=20260325&base_time=0500&nx=98&ny=76"
        );
    }
}

#[test]
fn apihub_is_detected_by_host_or_path() {
    for base_url in ["https://apihub.kma.go.kr/v2", "http://127.0.0.1:1/api/typ02/openApi/v2/"] {
        let url = get_first_url(&Fixture { base_url, ..PORTAL_FIXTURE });
        assert!(url.contains("/v2/getVilageFcst?authKey=a%2Bb"), "{url}");
    }
}

#[test]
fn invalid_settings_are_rejected_with_a_hint() {
    for issue in ["202603250300", "202603250510", "202602300500", "2026032505", "2026032가0500"] {
        let message = PORTAL_FIXTURE.get_build_error(&format_settings(issue), build_processor);
        assert!(message.contains("line 13") && message.contains("0200, 0500"), "{message}");
    }
    let literal_key_error = PORTAL_FIXTURE.get_build_error(
        &format_settings(ISSUE_TIME).replace("${secrets.key}", "hunter2"),
        build_processor,
    );
    assert!(
        literal_key_error.contains("${secrets.NAME}") && !literal_key_error.contains("hunter2"),
        "{literal_key_error}"
    );
    let unset_secret_error = PORTAL_FIXTURE.get_build_error(
        &format_settings(ISSUE_TIME).replace("secrets.key", "secrets.other"),
        build_processor,
    );
    assert!(unset_secret_error.contains("CHUNKLINE_SECRET_OTHER"), "{unset_secret_error}");
    let missing_fields_error = Fixture { input: &["x", "y"], ..PORTAL_FIXTURE }
        .get_build_error(&format_settings(ISSUE_TIME), build_processor);
    assert!(
        missing_fields_error.contains("or `latitude` and `longitude`"),
        "{missing_fields_error}"
    );
}

#[test]
fn a_cell_off_the_grid_is_rejected_without_a_call() {
    let kma =
        PORTAL_FIXTURE.build_processor(&format_settings(ISSUE_TIME), KmaForecast::new).unwrap();
    let get_cell =
        |nx: Value, ny: i64| kma.location_fields.get_cell(&vec![Value::Null, nx, ny.into()]);
    assert_eq!(get_cell(149.0.into(), 253).unwrap(), Cell { nx: 149, ny: 253 });
    for nx in [0.into(), 150.into(), 37.57.into(), "east".into(), Value::Null] {
        assert!(get_cell(nx, 1).unwrap_err().to_string().contains("1 to 149"));
    }
    assert!(get_cell(1.into(), 254).unwrap_err().to_string().contains("ny is 254"));
}

#[test]
fn a_point_is_projected_to_its_cell_or_rejected() {
    let point_fixture = Fixture { input: &["Lon", "Lat"], ..PORTAL_FIXTURE };
    let kma =
        point_fixture.build_processor(&format_settings(ISSUE_TIME), KmaForecast::new).unwrap();
    let get_cell = |latitude: Value, longitude: f64| {
        kma.location_fields.get_cell(&vec![longitude.into(), latitude])
    };
    for (latitude, longitude, nx, ny) in [
        (38.0, 126.0, 43, 136),
        (37.5665, 126.978, 60, 127),
        (35.1796, 129.0756, 98, 76),
        (33.4996, 126.5312, 53, 38),
    ] {
        assert_eq!(get_cell(latitude.into(), longitude), Ok(Cell { nx, ny }));
    }
    for (latitude, longitude) in
        [(35.68, 139.69), (0.0, 0.0), (90.0, 126.0), (-90.0, 126.0), (37.5, -127.0)]
    {
        let error_message = get_cell(latitude.into(), longitude).unwrap_err().to_string();
        assert!(error_message.contains("outside KMA's grid"), "{error_message}");
    }
    for latitude in [126.978.into(), 398.0.into(), f64::NAN.into(), "north".into(), Value::Null] {
        assert!(get_cell(latitude, 37.5).unwrap_err().to_string().contains("from -90 to 90"));
    }
}

#[test]
fn times_are_read_in_kst() {
    let rows =
        read_page(&create_lenient_forecast(ISSUE_TIME), &build_entries(4), 4).unwrap().into_rows();
    let rows = rows.iter().map(|row| format!("{} {}", row[..4].iter().join(" "), format_row(row)));
    assert_eq!(
        rows.collect_vec(),
        [
            "98 76 2026-03-24 21:00:00+00 2026-03-24 20:00:00+00 temperature_c=1 humidity_pct=1 sky=1",
            "98 76 2026-03-24 22:00:00+00 2026-03-24 20:00:00+00 temperature_c=1",
        ]
    );
}

#[test]
fn every_value_format_is_parsed() {
    for (category, value, expected) in [
        ("TMP", "-3.5", "temperature_c=-3.5"),
        ("TMP", "-999", ""),
        ("REH", "900", ""),
        ("WSD", "-998.9", ""),
        ("TMP", "", ""),
        ("NEW", "anything", ""),
        ("PCP", "강수없음", "precipitation_mm=0"),
        ("PCP", "-", "precipitation_mm=0"),
        ("PCP", "0.4", "precipitation_mm=0.4"),
        ("PCP", "6.5mm", "precipitation_mm=6.5"),
        ("PCP", "-999.0mm", ""),
        ("PCP", "1mm 미만", "precipitation_mm=0.1 precipitation_text=1mm 미만"),
        ("PCP", "1.0mm미만 ", "precipitation_mm=0.1 precipitation_text=1.0mm미만"),
        ("PCP", "30.0~50.0mm", "precipitation_mm=30 precipitation_text=30.0~50.0mm"),
        ("PCP", "50.0mm 이상", "precipitation_mm=50 precipitation_text=50.0mm 이상"),
        ("SNO", "적설없음", "snow_cm=0"),
        ("SNO", "5.0cm 이상", "snow_cm=5 snow_text=5.0cm 이상"),
    ] {
        assert_eq!(parse_entry(ISSUE_TIME, "202603250600", category, value).unwrap(), expected);
    }
}

#[test]
fn an_unrecognized_value_fails_its_cell() {
    for (time, category, value) in [
        ("202603250600", "TMP", "NaN"),
        ("202603250600", "PCP", "lots"),
        ("202603250600", "SNO", "3mm"),
        ("202603280300", "WSD", "5.5"),
        ("202603259900", "TMP", "1"),
    ] {
        let result = parse_entry(ISSUE_TIME, time, category, value);
        assert_matches!(&result, Err(Trouble::Item(error_message)) if error_message.contains(value));
    }
}

#[test]
fn the_forecast_time_distinguishes_a_class_from_an_amount() {
    for (issue, time, is_class) in [
        ("202603251400", "202603280000", false),
        ("202603251400", "202603280300", true),
        ("202603251700", "202603280300", false),
        ("202603251700", "202603290000", false),
        ("202603251700", "202603290300", true),
        ("202411281100", "202412010300", false),
        ("202411281400", "202412010300", true),
    ] {
        let result = ["PCP", "SNO", "WSD"].map(|code| parse_entry(issue, time, code, "2").unwrap());
        let expected = match is_class {
            true => ["precipitation_class=2", "snow_class=2", "wind_class=2"],
            false => ["precipitation_mm=2", "snow_cm=2", "wind_speed_ms=2"],
        };
        assert_eq!(result, expected, "{issue} at {time}");
    }
}

#[test]
fn an_incomplete_issue_is_classified_as_not_ready() {
    let forecast = create_forecast(&format_settings(ISSUE_TIME));
    assert_matches!(read_page(&forecast, &build_entries(906), 906), Err(Trouble::NotYet(_)));
    for total_count in [907, 982] {
        assert_eq!(
            read_page(&forecast, &build_entries(total_count), total_count).unwrap().next_page(),
            None
        );
    }
    assert_eq!(Issue::try_from("202211120500".to_owned()).unwrap().expected_row_count(), 809);
}

#[test]
fn every_format_of_an_empty_response_is_rejected() {
    for items in [json!(""), json!(null), json!({}), json!({ "item": [] })] {
        let read_with_total = |total_count| {
            create_lenient_forecast(ISSUE_TIME)
                .with_page(&build_response(200, build_success_body(items.clone(), total_count)))
        };
        assert_matches!(read_with_total(0), Err(Trouble::NotYet(_)), "{items}");
        assert_matches!(read_with_total(907), Err(Trouble::Passing(_)), "{items}");
    }
}

#[test]
fn size_limited_pages_produce_the_same_forecast() {
    let entries = build_entries(201);
    let mut forecast =
        read_page(&create_lenient_forecast(ISSUE_TIME), &entries[..100], 201).unwrap();
    assert_eq!(forecast.next_page(), Some(Page { number: 2, size: 100 }));
    forecast = read_page(&forecast, &entries[100..200], 201).unwrap();
    assert_eq!(forecast.next_page(), Some(Page { number: 3, size: 100 }));
    forecast = forecast
        .with_page(&build_response(200, build_success_body(json!({ "item": entries[200] }), 201)))
        .unwrap();
    assert_eq!(forecast.next_page(), None);
    assert_eq!(
        forecast.into_rows(),
        read_page(&create_lenient_forecast(ISSUE_TIME), &entries, 201).unwrap().into_rows()
    );
}

#[test]
fn a_page_with_a_missing_row_never_completes_a_forecast() {
    let entries = build_entries(200);
    let incomplete_forecast = read_page(
        &create_lenient_forecast(ISSUE_TIME),
        &[&entries[..70], &entries[71..]].concat(),
        200,
    )
    .unwrap();
    assert_eq!(incomplete_forecast.next_page(), Some(Page { number: 2, size: 199 }));
    assert_matches!(
        read_page(&incomplete_forecast, &entries[199..], 200),
        Err(Trouble::Passing(_))
    );
}

#[test]
fn an_inconsistent_page_is_retried() {
    let (empty_forecast, entries) = (create_lenient_forecast(ISSUE_TIME), build_entries(200));
    let partial_forecast = read_page(&empty_forecast, &entries[..100], 200).unwrap();
    let mut other_cell_entry = entries[0].clone();
    other_cell_entry["ny"] = json!(77);
    for (result, expected) in [
        (read_page(&empty_forecast, &entries[..12], 200), "12 rows where 200"),
        (read_page(&empty_forecast, &entries, 150), "200 rows where 150"),
        (read_page(&partial_forecast, &entries[100..150], 200), "50 rows where 100"),
        (read_page(&partial_forecast, &entries[100..], 201), "from 200 to 201"),
        (read_page(&partial_forecast, &entries[..100], 200), "already"),
        (read_page(&empty_forecast, &[other_cell_entry], 1), "(98, 77)"),
        (read_page(&create_lenient_forecast("202603250200"), &entries, 200), "of 202603250500"),
    ] {
        let error = result.unwrap_err();
        assert_matches!(&error, Trouble::Passing(message) if message.contains(expected));
    }
}

#[test]
fn an_xml_forecast_is_parsed() {
    let format_item = |category, value| {
        format!(
            "<item><baseDate>20260325</baseDate><baseTime>0500</baseTime>\
             <category>{category}</category><fcstDate>20260325</fcstDate><fcstTime>0600</fcstTime>\
             <fcstValue>{value}</fcstValue><nx>98</nx><ny>76</ny></item>"
        )
    };
    let xml = format!(
        "<response><header><resultCode>0</resultCode></header>\
         <body><items>{}{}</items><totalCount>2</totalCount></body></response>",
        format_item("TMP", "7"),
        format_item("PCP", "강수없음")
    );
    let rows = create_lenient_forecast(ISSUE_TIME)
        .with_page(&build_response(200, xml))
        .unwrap()
        .into_rows();
    assert_eq!(rows.iter().map(format_row).collect_vec(), ["temperature_c=7 precipitation_mm=0"]);
}

/// Returns the `Debug` text of the response's error. Also asserts that the API client uses that error, and not its own
/// less specific classification.
fn classify_response(status: u16, body: &str) -> String {
    let api =
        PORTAL_FIXTURE.build_processor(&format_settings(ISSUE_TIME), KmaForecast::new).unwrap().api;
    let (forecast, response) = (create_lenient_forecast(ISSUE_TIME), build_response(status, body));
    let processor_error = format!("{:?}", forecast.with_page(&response).unwrap_err());
    let client_error = match classify(&api, &response, &|response| forecast.with_page(response)) {
        Verdict::Accepted(result) => {
            assert!(status == 200 && processor_error.contains("not a complete forecast"), "{body}");
            format!("{:?}", result.unwrap_err())
        }
        Verdict::Rejected(error) | Verdict::EndRun(error) => error.to_string(),
        Verdict::Retry { cause: client_error, .. } => client_error,
    };
    assert_eq!(
        client_error.contains("KMA returned"),
        processor_error.contains("KMA returned"),
        "{client_error}"
    );
    processor_error
}

#[test]
fn a_result_code_is_classified_regardless_of_envelope_and_http_status() {
    let envelopes = [
        r#"{"response":{"header":{"resultCode":"CODE","resultMsg":"MESSAGE"}}}"#,
        "<response><header><resultCode>CODE</resultCode><resultMsg>MESSAGE</resultMsg></header></response>",
        r#"{"OpenAPI_ServiceResponse":{"cmmMsgHeader":{"errMsg":"MESSAGE","returnReasonCode":"CODE"}}}"#,
        "<OpenAPI_ServiceResponse><cmmMsgHeader><returnAuthMsg>MESSAGE</returnAuthMsg>\
         <returnReasonCode>CODE</returnReasonCode></cmmMsgHeader></OpenAPI_ServiceResponse>",
    ];
    for (codes, message, expected) in [
        ("01 02 04 05 99", "ERROR", "Passing"),
        ("03", "NO_DATA", "NotYet"),
        ("10", "최근 2일", "Fatal"),
        ("10", "파라미터", "Item"),
        ("11 12 20 29 30 31 32 33", "DENIED", "Fatal"),
        ("21 22", "LIMITED", "Quota"),
        ("23", "LIMITED", "Rate"),
    ] {
        for (code, envelope, status) in
            itertools::iproduct!(codes.split(' '), envelopes, [200, 429])
        {
            let error = classify_response(
                status,
                &envelope.replace("CODE", code).replace("MESSAGE", message),
            );
            assert!(error.starts_with(expected) && error.contains(message), "{code}: {error}");
        }
    }
}

#[test]
fn a_response_without_a_code_is_classified_by_text_then_status() {
    let html = "<html><body><p>Back soon</p></body></html>";
    for (status, body, expected) in [
        (200, "Unauthorized\n", "Fatal"),
        (500, "API not found", "Fatal"),
        (429, "API token quota exceeded", "Quota"),
        (200, "API rate limit exceeded", "Rate"),
        (404, "Error forwarding request to backend server", "Passing"),
        (200, r#"{"result":{"status":401,"message":"no such key"}}"#, "Fatal"),
        (200, r#"{"response":{"header":{"resultCode":"00"},"body":{"items":{"it"#, "Passing"),
        (200, "", "Passing"),
        (200, html, "Passing"),
        (503, html, "Passing"),
        (404, html, "Fatal"),
        (429, html, "Rate"),
    ] {
        let error = classify_response(status, body);
        assert!(error.starts_with(expected), "{status} {body}: {error}");
    }
}
