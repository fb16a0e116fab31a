use std::collections::BTreeSet;

use futures::future::join_all;
use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};

use super::*;

/// Longer than any test, so a call with this latency stays in flight.
const LONG_LATENCY: Duration = Duration::from_secs(3600);

struct Fixture {
    simulator: Simulator,
    client: Client,
}

impl Fixture {
    async fn new(behaviour: Behaviour) -> Self {
        let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { simulator: Simulator::start(behaviour).await.unwrap(), client }
    }

    fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(self.simulator.url() + path)
    }

    fn post(&self, path: &str, body: Value) -> RequestBuilder {
        self.client.post(self.simulator.url() + path).bearer_auth(KEY).json(&body)
    }

    fn build_score_request(&self, id: i64) -> RequestBuilder {
        self.get(&format!("/score/{id}")).bearer_auth(KEY)
    }

    /// Builds a request for all rows of one forecast for Seoul, in JSON. `changes` overrides its query parameters.
    fn build_kma_request(&self, changes: &[(&str, &str)]) -> RequestBuilder {
        let mut query = BTreeMap::from([
            ("serviceKey", KEY),
            ("dataType", "JSON"),
            ("numOfRows", "2000"),
            ("base_date", "20260715"),
            ("base_time", "2300"),
            ("nx", "60"),
            ("ny", "127"),
        ]);
        query.extend(changes.iter().copied());
        self.client.get(self.simulator.kma_url() + "/getVilageFcst").query(&query)
    }

    async fn wait_for_counts(&self, condition: impl Fn(Counts) -> bool) {
        let poll = async {
            while !condition(self.simulator.counts()) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), poll).await.unwrap();
    }
}

async fn send_request(request: RequestBuilder) -> (u16, String) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

async fn fetch_json(request: RequestBuilder) -> Value {
    serde_json::from_str(&send_request(request).await.1).unwrap()
}

async fn fetch_rows(request: RequestBuilder) -> Vec<Value> {
    fetch_json(request).await["response"]["body"]["items"]["item"].as_array().unwrap().clone()
}

async fn fetch_result_code(request: RequestBuilder) -> Value {
    fetch_json(request).await["response"]["header"]["resultCode"].take()
}

fn get_category_values<'a>(rows: &'a [Value], category: &str) -> Vec<&'a str> {
    let rows = rows.iter().filter(|row| row["category"] == category);
    rows.map(|row| row["fcstValue"].as_str().unwrap()).collect()
}

#[test]
fn peak_call_count_uses_a_sliding_window() {
    let times = [0, 900, 950, 1000, 1899, 1900, 5000].map(Duration::from_millis);
    assert_eq!(counts::compute_peak(&times, Duration::from_secs(1)), 4);
    assert_eq!(counts::compute_peak(&times, Duration::from_secs(5)), 6);
    assert_eq!(counts::compute_peak(&[], Duration::from_secs(1)), 0);
}

#[tokio::test]
async fn calls_over_the_rate_are_rejected_until_the_window_has_passed() {
    let fixture =
        Fixture::new(Behaviour { rate: Some(3), retry_after: Some(7), ..Default::default() }).await;
    let responses = join_all((0..20).map(|id| fixture.build_score_request(id).send())).await;
    let rejected_responses: Vec<_> =
        responses.iter().flatten().filter(|response| response.status() == 429).collect();
    assert_eq!(rejected_responses[0].headers()["retry-after"], "7");
    let counts = fixture.simulator.counts();
    assert_eq!(counts.rejected.rate, rejected_responses.len() as u64);
    assert_eq!(counts.succeeded + counts.rejected.rate, 20);
    assert!(counts.succeeded >= 3 && counts.peak_per_second > 3);

    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(send_request(fixture.build_score_request(1)).await.0, 200);
    assert_eq!(fixture.simulator.get_peak_calls(LONG_LATENCY), 21);
}

#[tokio::test]
async fn a_client_disconnect_frees_capacity() {
    let fixture =
        Fixture::new(Behaviour { capacity: Some(2), latency: LONG_LATENCY, ..Default::default() })
            .await;
    let callers = [1, 2].map(|id| tokio::spawn(fixture.build_score_request(id).send()));
    fixture.wait_for_counts(|counts| counts.in_flight == 2).await;
    assert_eq!(send_request(fixture.build_score_request(3)).await.0, 429);

    callers.iter().for_each(|caller| caller.abort());
    fixture.wait_for_counts(|counts| counts.in_flight == 0).await;
    fixture.simulator.update_behaviour(|behaviour| behaviour.latency = Duration::ZERO);
    assert_eq!(send_request(fixture.build_score_request(1)).await.0, 200);
    let counts = fixture.simulator.counts();
    assert_eq!((counts.abandoned, counts.peak_in_flight, counts.rejected.capacity), (2, 2, 1));
    assert_eq!((counts.repeats_of_accepted, counts.repeats_of_succeeded), (1, 0));
}

#[tokio::test]
async fn the_seed_determines_which_calls_fail() {
    let mut outcomes = Vec::new();
    for seed in [1, 1, 2] {
        let fixture =
            Fixture::new(Behaviour { error_share: 0.25, seed, ..Default::default() }).await;
        let mut statuses = Vec::new();
        for id in 0..100 {
            statuses.push(send_request(fixture.build_score_request(id)).await.0);
        }
        assert!((10..40).contains(&fixture.simulator.counts().rejected.error));
        outcomes.push(statuses);
    }
    assert_eq!(outcomes[0], outcomes[1]);
    assert_ne!(outcomes[0], outcomes[2]);
}

#[tokio::test]
async fn repeats_and_idempotency_keys_are_counted_by_request() {
    let behaviour = Behaviour { missing_ids: vec![4], broken_ids: vec![5], ..Default::default() };
    let fixture = Fixture::new(behaviour).await;
    for key in ["a", "b"] {
        let request = fixture
            .build_score_request(30)
            .query(&[("name", "A&B")])
            .header("Idempotency-Key", key);
        assert_eq!(fetch_json(request).await, json!({ "id": 30, "name": "A&B", "score": 110 }));
    }
    for (id, status) in [(4, 404), (5, 500), (5, 500)] {
        assert_eq!(send_request(fixture.build_score_request(id)).await.0, status);
    }
    assert_eq!(send_request(fixture.get("/score/1")).await.0, 401);

    let counts = fixture.simulator.counts();
    assert_eq!((counts.succeeded, counts.unsuccessful, counts.rejected.key), (2, 3, 1));
    assert_eq!((counts.repeats_of_succeeded, counts.repeats_of_accepted), (1, 2));
    let history = &fixture.simulator.requests()["/score/30?name=A%26B"];
    assert_eq!(history.idempotency_keys, BTreeSet::from(["a".into(), "b".into()]));
}

#[tokio::test]
async fn the_control_route_updates_only_the_given_fields() {
    let fixture = Fixture::new(Behaviour { quota: Some(1), ..Default::default() }).await;
    let build_update_request = |changes| fixture.post("/control/behaviour", changes);
    let updated_behaviour =
        fetch_json(build_update_request(json!({ "outage": true, "latency": "1ms" }))).await;
    assert_eq!(
        (&updated_behaviour["quota"], &updated_behaviour["latency"]),
        (&json!(1), &json!("1ms"))
    );
    assert_eq!(
        send_request(build_update_request(json!({ "outage": false, "rat": 1 }))).await.0,
        400
    );
    assert_eq!(send_request(build_update_request(json!({ "error_share": 5 }))).await.0, 400);
    assert_eq!(send_request(fixture.build_score_request(1)).await.0, 503);

    send_request(build_update_request(json!({ "outage": false }))).await;
    assert_eq!(
        (
            send_request(fixture.build_score_request(1)).await.0,
            send_request(fixture.build_score_request(2)).await.0
        ),
        (200, 429)
    );
    assert_eq!(fetch_json(fixture.get("/control/counts")).await, json!(fixture.simulator.counts()));
    assert_eq!(fetch_json(fixture.get("/control/arrivals")).await.as_array().unwrap().len(), 3);
}

#[tokio::test]
async fn forecast_row_counts_match_the_real_api_at_each_issue_time() {
    let fixture = Fixture::new(Behaviour::default()).await;
    for (index, expected_row_count) in
        [944, 907, 871, 835, 798, 1052, 1016, 980].into_iter().enumerate()
    {
        let rows = fetch_rows(
            fixture.build_kma_request(&[("base_time", &format!("{:02}00", 2 + 3 * index))]),
        )
        .await;
        assert_eq!(rows.len(), expected_row_count);
        assert_eq!(
            rows[expected_row_count - 1]["fcstDate"],
            if index < 5 { "20260719" } else { "20260720" }
        );

        let is_text = |value: &str| value.parse::<f64>().is_err();
        let numeric_value_count =
            get_category_values(&rows, "PCP").into_iter().rev().position(is_text);
        assert_eq!(numeric_value_count, Some(if index < 5 { 8 } else { 32 }));
        let mut winds = get_category_values(&rows, "WSD").into_iter().rev().take(8);
        assert!(winds.all(|class| ["1", "2", "3"].contains(&class)));
    }
}

#[tokio::test]
async fn temperatures_are_within_the_seasonal_range() {
    let fixture = Fixture::new(Behaviour::default()).await;
    for (date, expected_range) in [("20260115", -10..8), ("20260715", 19..36)] {
        let rows = fetch_rows(fixture.build_kma_request(&[("base_date", date)])).await;
        for degrees in
            get_category_values(&rows, "TMP").into_iter().filter(|value| *value != "-999")
        {
            assert!(
                expected_range.contains(&degrees.parse::<i32>().unwrap()),
                "{degrees} on {date}"
            );
        }
    }
}

#[tokio::test]
async fn size_limited_pages_concatenate_to_the_full_forecast() {
    let fixture = Fixture::new(Behaviour::default()).await;
    let all_rows = fetch_rows(fixture.build_kma_request(&[])).await;
    fixture.simulator.update_behaviour(|behaviour| behaviour.kma_page_cap = Some(400));
    let pages = join_all(
        ["1", "2", "3"].map(|page| fetch_rows(fixture.build_kma_request(&[("pageNo", page)]))),
    )
    .await;
    assert_eq!(pages.concat(), all_rows);
    assert_eq!(fetch_result_code(fixture.build_kma_request(&[("pageNo", "4")])).await, "03");
}

#[tokio::test]
async fn an_issue_is_unpublished_then_incomplete_then_complete() {
    let fixture =
        Fixture::new(Behaviour { kma_unpublished: 1, kma_incomplete: 1, ..Default::default() })
            .await;
    assert_eq!(fetch_result_code(fixture.build_kma_request(&[("base_time", "0300")])).await, "03");
    assert_eq!(fetch_result_code(fixture.build_kma_request(&[("nx", "150")])).await, "10");
    assert_eq!(fetch_result_code(fixture.build_kma_request(&[])).await, "03");
    assert_eq!(fetch_rows(fixture.build_kma_request(&[])).await.len(), 408);
    assert_eq!(fetch_rows(fixture.build_kma_request(&[])).await.len(), 980);
    assert_eq!(fixture.simulator.counts().repeats_of_succeeded, 0);
}

#[tokio::test]
async fn each_host_requires_its_own_key_encoded_once() {
    let fixture = Fixture::new(Behaviour { key: "a+b/c==".into(), ..Default::default() }).await;
    let (portal, hub) = (fixture.simulator.kma_url(), fixture.simulator.hub_url());
    for (host, key, status, expected_row_count) in [
        (&portal, "serviceKey=a%2Bb%2Fc%3D%3D", 200, 10),
        (&portal, "serviceKey=a+b/c==", 403, 0),
        (&portal, "serviceKey=a%252Bb%252Fc%253D%253D", 403, 0),
        (&hub, "authKey=a%2Bb%2Fc%3D%3D", 200, 10),
        (&hub, "serviceKey=a%2Bb%2Fc%3D%3D", 401, 0),
    ] {
        let url = format!("{host}/getVilageFcst?{key}&base_date=20260101&base_time=0200&nx=1&ny=1");
        let (actual_status, text) = send_request(fixture.client.get(url)).await;
        assert_eq!(
            (actual_status, text.matches("<item>").count()),
            (status, expected_row_count),
            "{key}"
        );
    }
}

#[tokio::test]
async fn kma_rejects_in_the_format_of_its_gateway() {
    let default_behaviour = Behaviour::default;
    for (behaviour, status, code) in [
        (Behaviour { rate: Some(0), ..default_behaviour() }, 429, "23"),
        (Behaviour { quota: Some(0), ..default_behaviour() }, 429, "22"),
        (Behaviour { capacity: Some(0), ..default_behaviour() }, 200, "04"),
        (Behaviour { key: "another".into(), ..default_behaviour() }, 403, "30"),
    ] {
        let fixture = Fixture::new(behaviour).await;
        let new_response = send_request(fixture.build_kma_request(&[])).await;
        assert!(
            new_response.0 == status && new_response.1.contains(&format!(r#"Code":"{code}""#)),
            "{new_response:?}"
        );
        fixture.simulator.update_behaviour(|behaviour| behaviour.kma_gateway = KmaGateway::Old);
        let old_response = send_request(fixture.build_kma_request(&[])).await;
        assert!(
            old_response.0 == 200 && old_response.1.contains(&format!("<returnReasonCode>{code}<")),
            "{old_response:?}"
        );
    }
}

#[tokio::test]
async fn one_empty_text_fails_a_batch_of_embeddings() {
    let fixture = Fixture::new(Behaviour::default()).await;
    let build_request =
        |input| fixture.post("/v1/embeddings", json!({ "model": "m", "input": input }));
    let second_result = fetch_json(build_request(["a", "b"])).await["data"][1].take();
    assert_eq!(
        (&second_result["index"], &second_result["embedding"]),
        (&json!(1), &json!(compute_embedding("b")))
    );
    assert_eq!(send_request(build_request(["a", ""])).await.0, 400);
}

#[tokio::test]
async fn open_meteo_returns_the_requested_variables() {
    let fixture = Fixture::new(Behaviour::default()).await;
    let build_request = |query| fixture.get(&format!("/v1/forecast?longitude=13.4&{query}"));
    let response =
        fetch_json(build_request("latitude=52.5&current=temperature_2m&hourly=precipitation"))
            .await;
    assert!(response["current"]["temperature_2m"].is_f64());
    assert_eq!(response["hourly"]["precipitation"].as_array().unwrap().len(), 7 * 24);
    assert_eq!(fetch_json(build_request("latitude=91")).await["error"], true);
    assert_eq!(send_request(build_request("latitude=1&hourly=mood")).await.0, 400);
}

#[tokio::test]
async fn a_dropped_simulator_stops_responding() {
    let fixture = Fixture::new(Behaviour::default()).await;
    let request = fixture.build_score_request(1);
    assert_eq!(send_request(fixture.build_score_request(1)).await.0, 200);
    drop(fixture);
    tokio::task::yield_now().await;
    assert!(request.send().await.is_err());
}
