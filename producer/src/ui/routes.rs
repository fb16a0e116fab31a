//! The dashboard's HTTP routes.

use std::sync::Arc;
use std::time::Duration;

use askama::Template;
use axum::Router;
use axum::extract::{Query, Request, State};
use axum::http::{HeaderName, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use chunkline_core::error::Error;
use chunkline_database::DatabaseUrl;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::HostAllowlist;
use super::page::Page;

/// Limits concurrent database reads, regardless of the number of clients.
const MAX_CONCURRENT_PAGE_LOADS: usize = 2;

/// After this timeout, the page reports that the database did not respond. It exceeds the connection timeout, so that a
/// connection failure is reported with its own, more specific error.
const PAGE_LOAD_TIMEOUT: Duration = Duration::from_secs(10);

/// The path, content type and content of each asset.
const ASSETS: [(&str, &str, &str); 3] = [
    ("/style.css", "text/css; charset=utf-8", include_str!("assets/style.css")),
    ("/refresh.js", "text/javascript; charset=utf-8", include_str!("assets/refresh.js")),
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
];

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const RESPONSE_HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

struct Dashboard {
    database_url: DatabaseUrl,
    page_load_semaphore: Semaphore,
}

#[derive(Deserialize)]
struct PageQuery {
    run: Option<String>,
}

pub fn build_router(url: DatabaseUrl, host_allowlist: HostAllowlist) -> Router {
    let dashboard = Arc::new(Dashboard {
        database_url: url,
        page_load_semaphore: Semaphore::new(MAX_CONCURRENT_PAGE_LOADS),
    });
    let mut routes = Router::new().route("/", get(handle_page)).with_state(dashboard);
    for (path, content_type, content) in ASSETS {
        routes = routes.route(path, get(([(header::CONTENT_TYPE, content_type)], content)));
    }
    routes
        .layer(from_fn_with_state(Arc::new(host_allowlist), reject_unknown_hosts))
        .layer(map_response(async |response: Response| (RESPONSE_HEADERS, response)))
}

async fn handle_page(
    State(dashboard): State<Arc<Dashboard>>,
    Query(query): Query<PageQuery>,
) -> Response {
    let Dashboard { database_url: url, page_load_semaphore: semaphore } = &*dashboard;
    let page_future = async {
        let _permit = semaphore.acquire().await;
        Page::load(url, query.run.as_deref()).await
    };
    let build_timeout_error = |_| {
        Err(Error::transient(format!(
            "the database {url} did not respond within {:?}",
            PAGE_LOAD_TIMEOUT
        )))
    };
    let (status, page) = match tokio::time::timeout(PAGE_LOAD_TIMEOUT, page_future)
        .await
        .unwrap_or_else(build_timeout_error)
    {
        Ok(page) if query.run.is_some() && page.run.is_none() => (StatusCode::NOT_FOUND, page),
        Ok(page) => (StatusCode::OK, page),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, Page::from_error(url, &error)),
    };
    (status, Html(page.render().expect("writing to memory cannot fail"))).into_response()
}

async fn reject_unknown_hosts(
    State(host_allowlist): State<Arc<HostAllowlist>>,
    request: Request,
    next: Next,
) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    if host.is_some_and(|host| host_allowlist.is_allowed(host)) {
        return next.run(request).await;
    }
    let hint = "Open the dashboard as localhost, or start it with --allow-host and this name.\n";
    (StatusCode::FORBIDDEN, hint).into_response()
}
