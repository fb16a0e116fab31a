//! The formats of pages, their types, and responses that must fail a run.

use std::sync::atomic::{AtomicU32, Ordering};

use axum::extract::RawQuery;
use axum::routing::any;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::*;

/// Starts a stub API that returns `respond(query, body)`, and writes a job that reads it. Returns the job's text.
async fn write_stub_api_job(
    env: &TestEnvironment,
    settings: &str,
    respond: fn(&str, &str) -> Value,
) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let handler = move |RawQuery(query): RawQuery, body: String| async move {
        Json(respond(&query.unwrap_or_default(), &body))
    };
    tokio::spawn(axum::serve(listener, Router::new().route("/", any(handler))).into_future());
    let job = format!(
        "apis.it.base_url = 'http://{address}'
         [[steps]]
         name = 'pull'
         sink = {{ type = 'sql', table = 'tickets' }}
         [steps.source]
         type = 'http'
         api = 'it'
         each = '$.data[*]'
         set = {{ id = '$.id', size = '$.size' }}
         key = 'id'
         {settings}"
    );
    env.write_job(&job);
    job
}

#[tokio::test]
async fn an_invalid_or_unstable_listing_fails_the_run() {
    type Respond = fn(&str, &str) -> Value;
    let link_pagination = "pagination = { type = 'link', path = '$.next' }";
    let cases: [(_, Respond, _); 8] = [
        // Each pass finds that the previous pass's record has been replaced.
        (
            PAGE_WITHOUT_TOTAL,
            |query, _| {
                static NEXT_ID: AtomicU32 = AtomicU32::new(1);
                match query {
                    "page=1" => {
                        json!({ "data": [{ "id": NEXT_ID.fetch_add(1, Ordering::Relaxed), "size": 1 }] })
                    }
                    _ => json!({ "data": [] }),
                }
            },
            "listing_unstable",
        ),
        (
            CURSOR_PAGINATION,
            |_, _| json!({ "data": [{ "id": 1, "size": 1 }], "next_cursor": "a" }),
            "listing_cursor_repeated",
        ),
        (
            OFFSET_PAGINATION,
            |_, _| json!({ "data": [{ "id": 1, "size": 1 }] }),
            "listing_page_repeated",
        ),
        (
            CURSOR_PAGINATION,
            |_, _| json!({ "data": [{ "id": 1, "size": 1 }], "meta": { "nextCursor": "a" } }),
            "pagination_response_invalid",
        ),
        // The scheme makes the origin differ from the stub API's.
        (
            link_pagination,
            |_, _| json!({ "data": [], "next": "unknown://127.0.0.1/" }),
            "pagination_origin_changed",
        ),
        (
            CURSOR_PAGINATION,
            |_, _| json!({ "data": [{ "id": 1, "size": 1 }, { "id": 1, "size": 2 }] }),
            "listing_key_duplicate",
        ),
        (CURSOR_PAGINATION, |_, _| json!({ "data": [] }), "listing_types_unknown"),
        (
            CURSOR_PAGINATION,
            |query, _| match query {
                "" => json!({ "data": [{ "id": 1, "size": 1 }], "next_cursor": "a" }),
                _ => json!({ "ok": false, "error": "invalid_cursor" }),
            },
            "listing_cursor_rejected",
        ),
    ];
    for (pagination, respond, code) in cases {
        let env = create_sqlite_environment().await;
        write_stub_api_job(&env, pagination, respond).await;
        env.run_job(&[]).await.assert_exit_code(1).assert_error_code(code);
    }
}

#[tokio::test]
async fn a_value_that_contradicts_its_inferred_type_fails_until_the_type_is_set() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    let job = write_stub_api_job(&env, CURSOR_PAGINATION, |query, _| match query {
        "" => json!({ "data": [{ "id": 1, "size": 1 }], "next_cursor": 7 }),
        _ => json!({ "data": [{ "id": 2, "size": 1.5 }, { "id": 3, "size": "007" }] }),
    })
    .await;
    let run = env.run_job(&[]).await.assert_exit_code(1).assert_error_code("listing_type_conflict");
    run.assert_item_counts([1, 0, 2]);
    // The table exists now, but the run keeps the types that it inferred.
    env.run_job(&[]).await.assert_exit_code(1).assert_item_counts([1, 0, 2]);

    env.execute_sql("ALTER TABLE tickets ALTER size TYPE text").await;
    env.write_job(&format!("{job}\ntypes = {{ size = 'text' }}"));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT size FROM tickets").await, ["007", "1", "1.5"]);
}

#[tokio::test]
async fn a_cursor_can_be_sent_in_the_body() {
    let env = create_sqlite_environment().await;
    let settings = "body = { variables = { first = 1 } }
        pagination = { type = 'cursor', path = '$.data[-1].id', param = 'variables.after', location = 'body', has_more = '$.more' }";
    write_stub_api_job(&env, settings, |_, body| {
        let id = body.parse::<Value>().unwrap()["variables"]["after"].as_i64().unwrap_or(0) + 1;
        json!({ "data": [{ "id": id, "size": null }], "more": id < 3 })
    })
    .await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_ticket_ids(&env, 1..=3).await;
}

#[tokio::test]
async fn xml_pages_may_have_one_record_or_none() {
    for pagination in
        [CURSOR_PAGINATION, LINK_PAGINATION, PAGE_NUMBER_PAGINATION, OFFSET_PAGINATION]
    {
        let mut env = create_sqlite_environment().await;
        let api = start_ticket_api(&mut env, 21).await;
        let settings =
            format!("{}\ntypes = {{ id = 'integer' }}", pagination.replace("$.", "$.response."));
        let job =
            build_ticket_job(&api, "", &settings).replace("$.data[*]", "$.response.data.ticket[*]");
        env.write_job(&job.replace("limit = 10", "limit = 10, format = 'xml'"));
        env.run_job(&[]).await.assert_exit_code(0);
        assert_ticket_ids(&env, 1..=21).await;
    }
}

#[tokio::test]
async fn check_previews_the_first_page_with_its_inferred_types() {
    let mut env = create_sqlite_environment().await;
    let api = start_ticket_api(&mut env, 55).await;
    env.write_job(&build_ticket_job(&api, "", PAGE_NUMBER_PAGINATION));
    let check = env.run_command(&["check", "job.toml"]).await.assert_exit_code(0);
    check.assert_output_contains("id (integer)").assert_output_contains("Ticket 5");
    assert_eq!((api.counts().calls, env.count_rows("chunkline_runs").await), (1, 0));
}
