//! Comparing tables that are too large to fetch.

use chunkline_tests::TestEnvironment;

/// Returns the row count and an order-independent hash of `rows`, a PostgreSQL table or a query in parentheses.
pub async fn compute_checksum(env: &TestEnvironment, rows: &str) -> Vec<String> {
    env.fetch_texts(&format!(
        "SELECT count(*) || ' ' || sum(hashtextextended(rows::text, 0)) FROM {rows} AS rows"
    ))
    .await
}
