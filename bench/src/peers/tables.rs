//! The copy job's source and sink, the same for every system.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

use crate::checksum::compute_checksum;

pub const ROW_COUNT: u64 = 1_000_000;

/// Selects the expected rows of `dst`.
pub const EXPECTED_ROWS_QUERY: &str = "SELECT *, upper(name) FROM src";

pub struct Tables {
    pub env: TestEnvironment,
    expected_checksum: Vec<String>,
}

impl Tables {
    pub async fn new(row_count: u64) -> Self {
        let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
        env
            .execute_sql(&format!(
                "CREATE TABLE src (id bigint PRIMARY KEY, name text, amount numeric(12,2), created_at timestamptz, note text);
                 CREATE TABLE dst (LIKE src INCLUDING INDEXES, name_upper text);
                 INSERT INTO src SELECT n, 'customer ' || n, n % 1000000 / 100.0, '2026-01-01'::timestamptz + n * interval '1.5 s',
                                        CASE WHEN n % 50 > 0 THEN repeat(md5(n::text), 2) END
                 FROM generate_series(1, {row_count}) AS n"
            ))
            .await;
        env.execute_sql("VACUUM ANALYZE src").await;
        let checksum = compute_checksum(&env, &format!("({EXPECTED_ROWS_QUERY})")).await;
        Self { env, expected_checksum: checksum }
    }

    pub async fn allow_duplicates(&self) {
        self.env.execute_sql("ALTER TABLE dst DROP CONSTRAINT dst_pkey").await;
    }

    pub async fn truncate_sink(&self) {
        self.env.execute_sql("TRUNCATE dst; CHECKPOINT").await;
    }

    /// Truncates the sink, awaits `copy`, and checks the sink's rows.
    pub async fn run_and_check<T>(&self, copy: impl Future<Output = T>) -> T {
        self.truncate_sink().await;
        let outcome = copy.await;
        assert_eq!(compute_checksum(&self.env, "dst").await, self.expected_checksum);
        outcome
    }
}
