//! Verifies exactly-once results at the end of each fault-injection test.

use serde_json::Value;

use crate::TestEnvironment;

/// A step's expected result, computed by the database independently of Chunkline.
#[derive(Debug, Clone)]
pub struct Oracle {
    written_sql: String,
    expected_sql: String,
    failed_items: Vec<String>,
}

impl Oracle {
    /// `written_sql` selects each sink row as the text column `line`. `expected_sql` computes `line` from the input,
    /// and selects the item's key as the text column `item`. `line` is null for a filtered item.
    pub fn new(written_sql: &str, expected_sql: &str) -> Self {
        Self {
            written_sql: written_sql.to_owned(),
            expected_sql: expected_sql.to_owned(),
            failed_items: Vec::new(),
        }
    }

    /// Expects exactly `items` to be recorded as failed, instead of written.
    pub fn with_failed_items(self, items: impl IntoIterator<Item: ToString>) -> Self {
        Self { failed_items: items.into_iter().map(|item| item.to_string()).collect(), ..self }
    }

    /// Asserts that the run is completed, that the sink has each expected row once and no other, and that the
    /// counts and failed items of its last step are correct.
    pub async fn check_run(&self, env: &TestEnvironment, run: &str) {
        self.check_rows(env).await;

        let status = env.run_command(&["status", run, "--json"]).await.json();
        assert_eq!(status["status"], "completed", "{status}");
        let step = status["steps"].as_array().unwrap().last().unwrap();
        assert_eq!(step["chunks_completed"], step["chunks"], "{status}");
        let names = ["items_read", "items_done", "items_filtered", "items_failed", "rows_written"];
        let counts = names.map(|name| step[name].as_i64().unwrap());
        assert_eq!(counts, self.compute_expected_counts(env).await, "{names:?}");

        let failures =
            env.run_command(&["failures", run, "--json"]).await.assert_exit_code(0).json();
        let get_item_key = |failure: &Value| {
            assert_ne!(failure["cause"].as_str().unwrap(), "");
            failure["item"].as_str().unwrap().to_owned()
        };
        let mut recorded_items: Vec<_> =
            failures.as_array().unwrap().iter().map(get_item_key).collect();
        let mut expected_items = self.failed_items.clone();
        recorded_items.sort();
        expected_items.sort();
        assert_eq!(recorded_items, expected_items, "{failures}");
    }

    /// Asserts that the written and expected rows are equal multisets. Compares them in SQL, to scale to millions of
    /// rows.
    pub async fn check_rows(&self, env: &TestEnvironment) {
        let (written_sql, expected_sql) = (&self.written_sql, self.build_unfailed_items_sql());
        let differences: Vec<(Option<String>, i64, i64)> = env.fetch_rows(&format!(
                "SELECT line, count(written), count(expected) FROM (
                     SELECT line, 1 AS written, NULL AS expected FROM ({written_sql}) AS sink
                     UNION ALL SELECT line, NULL, 1 FROM {expected_sql} AND line IS NOT NULL) AS lines_of_both
                 GROUP BY line HAVING count(written) <> count(expected) LIMIT 10"
            )).await.unwrap();
        assert_eq!(differences, [], "mismatches as (row, written count, expected count)");
    }

    async fn compute_expected_counts(&self, env: &TestEnvironment) -> [i64; 5] {
        let sql = format!(
            "SELECT count(DISTINCT item), count(DISTINCT CASE WHEN line IS NOT NULL THEN item END), count(line)
             FROM {}",
            self.build_unfailed_items_sql()
        );
        let (unfailed_count, done_count, row_count) =
            env.fetch_rows::<(i64, i64, i64)>(&sql).await.unwrap()[0];
        let failed_count = self.failed_items.len() as i64;
        assert!(unfailed_count + failed_count > 0, "no rows are expected, so the check is vacuous");
        [
            unfailed_count + failed_count,
            done_count,
            unfailed_count - done_count,
            failed_count,
            row_count,
        ]
    }

    fn build_unfailed_items_sql(&self) -> String {
        let failed_literals: String = self
            .failed_items
            .iter()
            .map(|item| format!(", '{}'", item.replace('\'', "''")))
            .collect();
        format!("({}) AS input WHERE item NOT IN (''{failed_literals})", self.expected_sql)
    }
}
