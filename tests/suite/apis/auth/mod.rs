//! An API's `auth` and `tls`, verified against the credentials that its server received.

mod grants;
mod keys;
mod tls;
mod tokens;

use std::process::Command;

use axum::Router;
use chunkline_tests::TestEnvironment;
use chunkline_tests::scoring::build_scoring_job;
use tokio::net::TcpListener;

/// Returns the scoring job without its `Authorization` header. `api_settings` is added to the API's table.
fn build_job(url: &str, api_settings: &str) -> String {
    let job = build_scoring_job(url, api_settings, "");
    let lines: Vec<_> = job.lines().filter(|line| !line.contains("Authorization")).collect();
    lines.join("\n")
}

/// Returns the `auth` setting for the simulator at `url`, with `extra_settings` appended to its table.
fn format_oauth2(url: &str, extra_settings: &str) -> String {
    format!(
        "auth = {{ type = 'oauth2', token_url = '{url}/oauth/token', client_id = 'chunkline', \
         client_secret = '${{secrets.scoring_key}}', {extra_settings} }}"
    )
}

/// Serves `router` on a loopback port, and returns its URL.
async fn start_server(router: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

/// Runs `openssl` in the directory of `env`.
fn run_openssl(env: &TestEnvironment, arguments: &str) {
    let mut command = Command::new("openssl");
    let output = command.args(arguments.split_whitespace()).current_dir(env.directory()).output();
    let output = output.expect("the tests need openssl");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn read_file(env: &TestEnvironment, name: &str) -> String {
    std::fs::read_to_string(env.directory().join(name)).unwrap()
}
