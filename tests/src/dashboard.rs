//! Test fixtures for the dashboard: a `chunkline ui` process, and a synthetic run with many chunks.

use chunkline_ledger::Ledger;

use crate::{Process, TestEnvironment, build_http_client};

pub struct Dashboard {
    pub url: String,
    pub process: Process,
    pub client: reqwest::Client,
}

impl Dashboard {
    pub async fn start(env: &TestEnvironment) -> Self {
        let process =
            env.start_command(&["ui", "--listen", "127.0.0.1:0", "--allow-host", "ui.example"]);
        process.wait_for_log("/\n").await;
        let url = process.read_log().split_whitespace().last().unwrap().to_owned();
        Self { url, process, client: build_http_client() }
    }

    /// Returns the page at `path`, which may be only a query string. Asserts that the response has `status`.
    pub async fn get_page(&self, path: &str, status: u16) -> String {
        let response = self.client.get(format!("{}{path}", self.url)).send().await.unwrap();
        let (actual_status, page) = (response.status(), response.text().await.unwrap());
        assert_eq!(actual_status, status, "{page}");
        page
    }
}

/// In a run from [`create_large_run`], a chunk has a failed item if its number is a multiple of this.
pub const CHUNKS_PER_FAILURE: u64 = 97;

/// Inserts a run of `chunk_count` chunks by SQL, and returns its id. The first `completed_count` chunks are completed,
/// and that range ends with chunks that successfully retry the first half of the failed items. If
/// `completed_count < chunk_count`, chunk 1234 is also left incomplete.
pub async fn create_large_run(
    env: &TestEnvironment,
    chunk_count: u64,
    completed_count: u64,
) -> String {
    env.write_file("one.csv", "name\na\n");
    env.write_job("[[steps]]\nname = 'load'\nsource = { type = 'file', path = 'one.csv', header = true }\nsink = { type = 'sql', table = 'one' }");
    let run = env
        .run_job(&["--run-key", &format!("{completed_count}/{chunk_count}")])
        .await
        .assert_exit_code(0)
        .run_id();

    let original_chunk_count = completed_count - completed_count / CHUNKS_PER_FAILURE / 2;
    let (status, incomplete_chunk) =
        if completed_count < chunk_count { ("paused", 1234) } else { ("completed", 0) };
    let select_chunks = |last_chunk: u64, row: &str, condition: &str| {
        format!(
            "WITH RECURSIVE numbers (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < {last_chunk})
             SELECT '{run}', 1, n, {row} FROM numbers WHERE n <> {incomplete_chunk} OR {condition}"
        )
    };
    let key_sql = format!("(SELECT planned_through FROM chunkline_steps WHERE run = '{run}')");
    let retried_chunk_sql = format!(
        "CASE WHEN n > {original_chunk_count} AND n <= {completed_count} THEN (n - {original_chunk_count}) * {CHUNKS_PER_FAILURE} END"
    );
    let planned_chunks =
        select_chunks(chunk_count, &format!("{key_sql}, 10, {retried_chunk_sql}"), "true");
    let failed_count_sql = format!("CASE WHEN n % {CHUNKS_PER_FAILURE} = 0 THEN 1 ELSE 0 END");
    let counts =
        format!("10, 0, 9 - {failed_count_sql}, 1, {failed_count_sql}, 9 - {failed_count_sql}, 0");
    let completions = select_chunks(original_chunk_count, &counts, "false");
    let script = format!(
        "INSERT INTO chunkline_chunks {planned_chunks};
         INSERT INTO chunkline_completions {completions};
         INSERT INTO chunkline_completions SELECT run, step, chunk, 0, 1, 1, 0, 0, 1, 0
             FROM chunkline_chunks WHERE run = '{run}' AND step = 1 AND retries IS NOT NULL;
         INSERT INTO chunkline_failures SELECT run, step, chunk, 1, {key_sql}, chunk || '0', 'failed in ' || chunk || '.'
             FROM chunkline_completions WHERE run = '{run}' AND items_failed > 0;
         UPDATE chunkline_steps SET chunks = {chunk_count} WHERE run = '{run}';
         UPDATE chunkline_runs SET status = '{status}' WHERE run = '{run}'"
    );
    env.execute_sql(&script).await;
    run
}

/// Writes the rollups that the producer of `run` would have written.
pub async fn write_run_rollups(env: &TestEnvironment, run: &str) {
    let ledger = Ledger::open(&env.database).await.unwrap();
    ledger.write_rollups(&ledger.get_run(run).await.unwrap().execution_id()).await.unwrap();
}
