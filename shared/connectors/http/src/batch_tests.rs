//! Tests of batching, with the real API client and a local server.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::routing::post;
use chunkline_connector::processor::Outcome;
use chunkline_connector::{Connectors, Harness};
use chunkline_core::error::{Class, Result};
use chunkline_core::item::Type;
use itertools::Itertools;
use serde_json::{Value as Json, json};
use tokio::net::TcpListener;
use tokio::sync::watch;

/// Sends a row for each letter of `names`, four per call. Returns the outcomes and the batch sizes in descending order.
/// The letter `_` stands for a null name. The server delays an HTTP 402 response until it has received every name.
async fn send_batches(
    batch_settings: &str,
    names: &str,
    respond: impl Fn(&[String]) -> (u16, Json) + Clone + Send + Sync + 'static,
) -> (Result<String>, Vec<usize>) {
    let (batch_sizes, name_count) = (Arc::new(watch::Sender::new(Vec::new())), names.len());
    let server_batch_sizes = batch_sizes.clone();
    let handle_request = move |axum::Json(names): axum::Json<Vec<String>>| async move {
        server_batch_sizes.send_modify(|batch_sizes| batch_sizes.push(names.len()));
        let (status, body) = respond(&names);
        server_batch_sizes
            .subscribe()
            .wait_for(|batch_sizes| {
                status != 402 || batch_sizes.iter().sum::<usize>() == name_count
            })
            .await
            .unwrap();
        (StatusCode::from_u16(status).unwrap(), axum::Json(body))
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let api = format!("base_url = 'http://{}'\nattempts = 1", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/", post(handle_request))).into_future(),
    );

    let settings = format!(
        "{{ type = 'http', api = 'echo', idempotent = true, body = ['<${{item.name}}>'], set.echo = '$.echo', batch = {{ size = 4, {batch_settings} }} }}"
    );
    let rows = names
        .chars()
        .map(|letter| vec![(letter != '_').then(|| letter.to_string()).into()])
        .collect();
    let harness = Harness::new(crate::register(Connectors::default())).api("echo", &api);
    let outcomes = harness.process(&settings, &[("name", Type::Text)], rows).await;
    let format_outcome = |outcome: &Outcome| match outcome {
        Outcome::Keep(row) => format!("{}{}", row[0], row[1]),
        _ => "-".to_owned(),
    };
    let batch_sizes = batch_sizes.borrow().iter().copied().sorted().rev().collect();
    (outcomes.map(|outcomes| outcomes.iter().map(format_outcome).join(" ")), batch_sizes)
}

fn build_echo_results<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<Json> {
    names.into_iter().zip(0..).map(|(name, index)| json!({ "echo": name, "at": index })).collect()
}

#[tokio::test]
async fn rows_without_a_valid_request_are_excluded_from_batches() {
    for results in ["results = '$'", "results = '$[*]'"] {
        let result =
            send_batches(results, "a_bcd_e", |names| (200, json!(build_echo_results(names)))).await;
        assert_eq!(result, (Ok("a<a> - b<b> c<c> d<d> - e<e>".into()), vec![4, 1]));
    }
}

#[tokio::test]
async fn a_single_item_batch_accepts_a_response_without_a_list() {
    let result =
        send_batches("results = '$'", "a", |names| (200, build_echo_results(names).remove(0)))
            .await;
    assert_eq!(result.0.unwrap(), "a<a>");
}

#[tokio::test]
async fn a_rejected_batch_is_bisected_to_isolate_the_invalid_item() {
    let result = send_batches("results = '$'", "abXd", |names| {
        (
            if names.contains(&"<X>".to_owned()) { 400 } else { 200 },
            json!(build_echo_results(names)),
        )
    })
    .await;
    assert_eq!(result, (Ok("a<a> b<b> - d<d>".into()), vec![4, 2, 2, 1, 1]));
}

#[tokio::test]
async fn a_wrong_result_count_never_misaligns_rows() {
    let result = send_batches("results = '$'", "Xbcd", |names| {
        (200, json!(build_echo_results(names.iter().filter(|name| *name != "<X>"))))
    })
    .await;
    assert_eq!(result.0.unwrap(), "- b<b> c<c> d<d>");
}

#[tokio::test]
async fn a_batch_is_not_bisected_after_a_server_error_or_empty_results() {
    for status in [500, 200] {
        let result =
            send_batches("results = '$.missing'", "abcd", move |_| (status, json!({}))).await;
        assert_eq!(result, (Ok("- - - -".into()), vec![4]));
    }
}

#[tokio::test]
async fn results_are_ordered_by_index() {
    let batch_settings = "results = '$', index = '$.at'";
    let result = send_batches(batch_settings, "abc", |names| {
        (200, build_echo_results(names).into_iter().rev().collect())
    })
    .await;
    assert_eq!(result, (Ok("a<a> b<b> c<c>".into()), vec![3]));
    let duplicate_index_result = send_batches(batch_settings, "ab", |names| {
        (200, json!(vec![&build_echo_results(names)[0]; names.len()]))
    })
    .await;
    assert_eq!(duplicate_index_result, (Ok("a<a> b<b>".into()), vec![2, 1, 1]));
}

#[tokio::test]
async fn a_run_level_error_lets_in_flight_calls_finish() {
    let respond = |names: &[String]| {
        (if names[0] == "<a>" { 402 } else { 200 }, json!(build_echo_results(names)))
    };
    let (outcomes, batch_sizes) = send_batches("results = '$'", "abcdefghi", respond).await;
    assert_eq!((outcomes.unwrap_err().class(), batch_sizes), (Class::Exhausted, vec![4, 4, 1]));
}
