use std::assert_matches;

use chunkline_api_client::Trouble;
use chunkline_connector::fixture::{Fixture, build_response};
use chunkline_core::error::Class;
use chunkline_core::item::{Type, Value};
use itertools::Itertools;

use super::*;

const API_FIXTURE: Fixture = Fixture {
    base_url: "http://127.0.0.1:1/v1/",
    limits: "",
    input: &["id", "name"],
    key: "s3/cr+et",
};

fn build_http(settings: &str) -> Http {
    API_FIXTURE.build_processor(settings, Http::new).unwrap()
}

fn build_row(id: i64, name: impl Into<Value>) -> Row {
    vec![id.into(), name.into()]
}

fn assign_row_ids(rows: &[Row]) -> Vec<RowWithId<'_>> {
    rows.iter().zip(0xa0..).collect()
}

fn build_request(settings: &str, rows: &[Row]) -> Result<Request> {
    let http = build_http(settings);
    http.request_builder.build_request(&http.api, &assign_row_ids(rows))
}

fn get_rejection_message(settings: &str, name: impl Into<Value>) -> String {
    let error = build_request(settings, &[build_row(1, name)]).err().expect("the item is rejected");
    assert_eq!(error.class(), Class::Item);
    error.to_string()
}

fn format_outcome(outcome: &Outcome) -> String {
    let format_row = |row: &Row| row.iter().join(" ");
    match outcome {
        Outcome::Keep(row) => format_row(row),
        Outcome::Expand(rows) => rows.iter().map(format_row).join(" | "),
        Outcome::Skip => "skip".to_owned(),
        Outcome::Reject(message) => format!("reject: {message}"),
    }
}

/// Returns the outcome of an HTTP 200 response with `body`, for a row with `id` 1 and `name` "a".
fn read_outcome(settings: &str, body: &str) -> Outcome {
    build_http(settings)
        .reader
        .read_batch(&build_response(200, body), 1, &[(0, &build_row(1, "a"))])
        .unwrap()
        .remove(0)
}

#[test]
fn item_values_are_percent_encoded_in_the_path_and_the_query() {
    let settings = r#"path = "/score/${item.name}/${secrets.key}"
        query = { "a b" = "${item.name}", n = 2, tag = ["x", "${item.id}"] }"#;
    let request = build_request(settings, &[build_row(7, "../@x\\?q=%2e&é #")]).unwrap();
    let name = "..%2F%40x%5C%3Fq%3D%252e%26%C3%A9%20%23";
    assert_eq!(
        request.url.as_str(),
        format!("http://127.0.0.1:1/v1/score/{name}/s3%2Fcr%2Bet?a%20b={name}&n=2&tag=x&tag=7")
    );
    assert_eq!((request.method.as_str(), request.body, request.id), ("GET", None, 0xa0));
}

#[test]
fn a_value_that_would_change_the_path_rejects_its_item() {
    let path = r#"path = "/users/${item.name}/posts""#;
    assert!(get_rejection_message(path, ".").contains("segment"));
    assert!(get_rejection_message(path, "..").contains("segment"));
    assert!(get_rejection_message(path, "").contains("${item.name} is empty"));
    assert!(get_rejection_message(path, Value::Null).contains("${item.name} is null"));
    assert!(get_rejection_message(r#"path = "/users/%2e${item.name}""#, ".").contains("segment"));
}

#[test]
fn null_is_never_sent_as_text() {
    for settings in [
        r#"query = { q = "${item.name}" }"#,
        r#"headers = { X-Name = "${item.name}" }"#,
        r#"body = { greeting = "Dear ${item.name}" }"#,
    ] {
        assert!(get_rejection_message(settings, Value::Null).contains("is null"));
    }
}

#[test]
fn times_are_sent_in_iso_8601() {
    let instant = Value::parse("2026-03-25 09:00+09", Type::Instant).unwrap();
    let request =
        build_request(r#"query = { at = "${item.name}" }"#, &[build_row(1, instant)]).unwrap();
    assert_eq!(request.url.query(), Some("at=2026-03-25T00%3A00%3A00%2B00%3A00"));
}

#[test]
fn headers_redact_secrets_and_reject_line_breaks() {
    let settings =
        r#"headers = { Authorization = "Bearer ${secrets.key}", X-Name = "${item.name}" }"#;
    let headers = build_request(settings, &[build_row(1, "Kim")]).unwrap().headers;
    assert_eq!(headers["authorization"], "Bearer s3/cr+et");
    assert_eq!(headers["x-name"], "Kim");
    assert!(!format!("{headers:?}").contains("s3/cr+et"));
    assert!(get_rejection_message(settings, "Kim\r\nX-Admin: 1").contains("`x-name`"));
}

#[test]
fn non_idempotent_requests_have_the_row_id_as_idempotency_key() {
    let id = "000000000000000000000000000000a0";
    for (settings, name, expected) in [
        ("body = {}", "idempotency-key", Some(id)),
        ("method = 'patch'", "idempotency-key", Some(id)),
        ("", "idempotency-key", None),
        ("idempotency_header = 'X-Request-Id'", "x-request-id", Some(id)),
        ("body = {}\nheaders.Idempotency-Key = '${item.name}'", "idempotency-key", Some("own")),
    ] {
        let headers = build_request(settings, &[build_row(1, "own")]).unwrap().headers;
        assert_eq!(headers.get(name).map(|value| value.to_str().unwrap()), expected, "{settings}");
    }
}

#[test]
fn a_json_body_preserves_value_types_and_precision() {
    let settings =
        r#"body = { a = "${item.name}", "b\"" = ["${item.id}", "no. ${item.id}", 0.5, true] }"#;
    for (value, json) in [
        (
            Value::parse("12345678901234567890.10", Type::Decimal).unwrap(),
            "12345678901234567890.10",
        ),
        (Value::Null, "null"),
        (Value::Json("{\"k\": 1}".into()), "{\"k\": 1}"),
        ("\",\"admin\":\"${secrets.key}".into(), r#""\",\"admin\":\"${secrets.key}""#),
    ] {
        let request = build_request(settings, &[build_row(7, value)]).unwrap();
        assert_eq!(request.body.unwrap(), format!(r#"{{"a":{json},"b\"":[7,"no. 7",0.5,true]}}"#));
        assert_eq!(request.headers["content-type"], "application/json");
        assert_eq!(request.method, "POST");
    }
}

#[test]
fn invalid_settings_are_rejected_with_their_line_number() {
    for (settings, line, expected) in [
        ("path = '/${item.nmae}'", 12, "did you mean `name`?"),
        ("[steps.processors.body]\na = 1\nb.c = ['${item.nmae}']", 14, "did you mean `name`?"),
        ("path = '/a?b=${item.id}'", 12, "`query`"),
        ("path = 'https://example.org/a'", 12, "base_url"),
        ("path = '../a'", 12, "base_url"),
        ("method = 'FETCH'", 12, "GET, POST"),
        ("query = { a = { b = 1 } }", 12, "single value"),
        ("headers = { Host = '${item.name}' }", 12, "remove it"),
        ("headers = { 'a b' = 'c' }", 12, "header name"),
        ("headers = { a = \"b\\nc\" }", 12, "line break"),
        ("body = '{\"a\": ${item.id}}'", 12, "a table or a list"),
        ("body = {}\nform = {}", 12, "not both"),
        ("form = { a = { b = 1 } }", 12, "metadata[order]"),
        ("body = [nan]", 12, "JSON cannot represent"),
        ("set = { a = 'score' }", 12, "not a JSONPath"),
        ("set = { a = '$.a', A = '$.b' }", 12, "only in case"),
        ("set = { score = '$.a' }\noptional = ['scoer']", 13, "did you mean `score`?"),
        ("each = '$[*]'", 12, "add `set`"),
        ("batch = { size = 2 }", 12, "${item.FIELD}"),
        ("batch = { size = 2 }\npath = '/${item.id}'", 13, "share one path"),
        ("batch = { size = 2 }\nbody = { a = '${item.id}' }", 13, "list of one element"),
        (
            "batch.size = 2\nbody = ['${item.id}']\nheaders.a = '${item.id}'",
            14,
            "share its headers",
        ),
        ("batch = { size = 2 }\nbody = ['${item.id}']\nset.a = '$'", 12, "add `results`"),
    ] {
        let message = API_FIXTURE.get_build_error(settings, build_processor);
        assert!(
            message.contains(&format!("line {line}:")) && message.contains(expected),
            "{message}"
        );
    }
}

#[test]
fn only_post_and_patch_are_not_idempotent() {
    for method in ["GET", "HEAD", "OPTIONS", "PUT", "DELETE", "POST", "PATCH"] {
        let expected = !matches!(method, "POST" | "PATCH");
        assert_eq!(
            build_http(&format!("method = '{method}'")).is_idempotent(),
            expected,
            "{method}"
        );
    }
    assert!(!build_http("body = { id = 1 }").is_idempotent());
}

#[test]
fn a_secret_must_be_set() {
    let message =
        API_FIXTURE.get_build_error("body = { key = '${secrets.other}' }", build_processor);
    assert!(message.contains("CHUNKLINE_SECRET_OTHER"), "{message}");
}

#[test]
fn numbers_in_a_response_keep_full_precision() {
    let body =
        r#" {"a b": [0, {"n": 12345678901234567890.12}], "i": 9007199254740993, "s": "\u00e9"} "#;
    let settings = r#"set = { name = "$.s", n = "$['a b'][-1].n", i = "$.i", all = "$..n" }"#;
    let exact_decimal = Value::parse("12345678901234567890.12", Type::Decimal).unwrap();
    let all_matches = Value::Json("[12345678901234567890.12]".into());
    let expected =
        vec![1.into(), "é".into(), exact_decimal, 9_007_199_254_740_993.into(), all_matches];
    assert_eq!(read_outcome(settings, body), Outcome::Keep(expected));
    assert_eq!(build_http(settings).columns().names().join(" "), "id name n i all");
}

#[test]
fn a_missing_path_rejects_its_item_unless_it_is_optional() {
    let body = r#"{"none": null, "list": [], "tags": [{"k": 1}, {"k": 2}]}"#;
    for (path, expected) in [
        ("$.none", "1 a null"),
        ("$.list[*]", "1 a []"),
        ("$.tags[?@.k > 1].k", "1 a [2]"),
        ("$.tags[0,1].k", "1 a [1,2]"),
        ("$.tags[0]", r#"1 a {"k": 1}"#),
    ] {
        assert_eq!(format_outcome(&read_outcome(&format!("set.x = '{path}'"), body)), expected);
    }
    for path in ["$.nnoe", "$.list[0]", "$.tgas[*].k"] {
        let outcome = format_outcome(&read_outcome(&format!("set.x = '{path}'"), body));
        assert!(outcome.starts_with(&format!("reject: `{path}` is not in")), "{outcome}");
        assert_eq!(
            format_outcome(&read_outcome(&format!("set.x = '{path}'\noptional = ['x']"), body)),
            "1 a null"
        );
    }
}

#[test]
fn each_gives_a_row_for_every_match() {
    let each = "each = '$.orders[*]'\nset = { total = '$.total' }\n";
    let orders = r#"{"orders": [{"total": 1.50}, {"total": 2}]}"#;
    assert_eq!(format_outcome(&read_outcome(each, orders)), "1 a 1.50 | 1 a 2");
    assert_eq!(read_outcome(each, r#"{"orders": []}"#), Outcome::Skip);
    assert_matches!(read_outcome(each, r#"{"orders": [{"total": 1}, {}]}"#), Outcome::Reject(_));
    assert_matches!(read_outcome(each, "{}"), Outcome::Reject(_));
    assert_eq!(read_outcome(&format!("{each}optional = ['each']"), "{}"), Outcome::Skip);
}

#[test]
fn a_response_must_be_json_only_if_it_is_parsed() {
    assert_eq!(format_outcome(&read_outcome("", "thanks")), "1 a");
    let read_result = build_http("set.x = '$'").reader.read_batch(
        &build_response(200, "no s3/cr+et"),
        1,
        &[(0, &build_row(1, "a"))],
    );
    assert_matches!(&read_result, Err(Trouble::Item(message)) if message.ends_with("no [secret]"));
}

#[test]
fn an_xml_element_that_a_path_indexes_is_a_list_even_if_it_occurs_once() {
    let each = "each = '$.orders.order[*]'\nset = { total = '$.total', code = \"$['@code']\" }";
    let order = "<order code='x'><total>1.50</total></order>";
    assert_eq!(
        format_outcome(&read_outcome(each, &format!("<orders>{order}</orders>"))),
        "1 a 1.50 x"
    );
    assert_eq!(
        format_outcome(&read_outcome(each, &format!("<orders>{order}{order}</orders>"))),
        "1 a 1.50 x | 1 a 1.50 x"
    );
    assert_eq!(
        format_outcome(&read_outcome("set.x = \"$.a['b-c'][0]\"", "<a><b-c>7</b-c></a>")),
        "1 a 7"
    );
}

#[test]
fn a_secret_that_xml_escapes_is_masked() {
    let settings = "query.key = '${secrets.key}'\nset.x = '$.echo'";
    assert_eq!(
        format_outcome(&read_outcome(settings, "<echo>s3&#x2F;cr&#43;et</echo>")),
        "1 a [secret]"
    );
}

#[test]
fn a_subset_of_a_batch_is_matched_to_its_own_results() {
    let batch = "body = ['${item.id}']\nbatch = { size = 4, results = '$', index = '$.index' }";
    let http = build_http(&format!("{batch}\nset.x = '$.x'\noptional = ['x']"));
    let body = r#"[{"index": 3, "x": 30}, {"index": 2, "error": "invalid"}, {"index": 0, "x": 0}]"#;
    let row = build_row(1, "a");
    let outcomes =
        http.reader.read_batch(&build_response(207, body), 4, &[(3, &row), (1, &row), (2, &row)]);
    let outcomes = outcomes.unwrap().iter().map(format_outcome).collect_vec();
    assert_eq!(outcomes[0], "1 a 30");
    assert!(outcomes[1].starts_with("reject: no result has the index 1"), "{outcomes:?}");
    assert!(outcomes[2].starts_with("reject: the item's result is an error"), "{outcomes:?}");
}

#[test]
fn a_207_without_results_rejects_the_batch() {
    let (http, row) = (build_http("body = ['${item.id}']\nbatch.size = 2"), build_row(1, "a"));
    let read_status =
        |status| http.reader.read_batch(&build_response(status, "{}"), 2, &[(0, &row)]).unwrap();
    assert_matches!(read_status(207)[..], [Outcome::Reject(_)]);
    assert_matches!(read_status(201)[..], [Outcome::Keep(_)]);
}

#[test]
fn a_batch_repeats_its_items_in_the_body_and_the_query() {
    let settings = r#"batch = { size = 9 }
        query = { ids = "${item.id}", unit = "c" }
        body = { fixed = ["x"], input = [{ parts = [{ text = "${item.name}" }] }] }"#;
    let rows = [build_row(1, "a,b"), build_row(2, "c"), build_row(3, "d")];
    let two_row_request = build_request(settings, &rows[..2]).unwrap();
    assert_eq!(two_row_request.url.query(), Some("ids=1,2&unit=c"));
    assert_eq!(
        two_row_request.body.unwrap(),
        r#"{"fixed":["x"],"input":[{"parts":[{"text":"a,b"}]},{"parts":[{"text":"c"}]}]}"#
    );
    let ids = [1, 2, 2, 3].map(|count| build_request(settings, &rows[..count]).unwrap().id);
    assert_eq!(ids.iter().unique().count(), 3);
    assert!(
        get_rejection_message("batch.size = 9\nquery.q = '${item.name}'", "a,b").contains("comma")
    );
}

#[test]
fn a_batch_costs_the_sum_of_its_items() {
    let settings = "batch.size = 9\nbody = ['${item.name}']\ncost = 'CAST(name AS numeric) / 4'";
    assert_eq!(
        build_request(settings, &[build_row(1, 5), build_row(2, 4)]).unwrap().cost.to_f64(),
        2.25
    );
    assert!(get_rejection_message(settings, Value::Null).contains("`cost` evaluated to null"));
    assert!(get_rejection_message(settings, -4).contains("non-negative"));
}

#[test]
fn a_cost_rate_requires_a_numeric_cost() {
    let cost_rate_fixture = Fixture { limits: "cost_rate = '9/s'", ..API_FIXTURE };
    assert!(cost_rate_fixture.get_build_error("", build_processor).contains("[http_cost_missing]"));
    assert!(
        cost_rate_fixture
            .get_build_error("cost = 'true'", build_processor)
            .contains("must be a number")
    );
}
