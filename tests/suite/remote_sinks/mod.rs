//! A `sql` sink with a `url`: a table in a database other than the ledger's.

mod checks;
mod crashes;
mod servers;

use chunkline::prelude::{Harness, ItemOutcome, Registry, Type};
use chunkline_tests::DatabaseKind::{self, Mysql, Postgres, Sqlite};
use chunkline_tests::{ProcessOutput, TestEnvironment, TransportKind};

use crate::fixtures::*;

const SINK_SECRET: &str = "CHUNKLINE_SECRET_SINK";
const PROTOCOL_TABLES: [&str; 3] =
    ["chunkline_fences", "chunkline_receipts", "chunkline_remote_order_records"];

/// The copy job, from `src` in the database of `env` to `dst` in the database of `sink`.
struct RemoteSinkFixture {
    env: TestEnvironment,
    sink: TestEnvironment,
}

impl RemoteSinkFixture {
    /// Creates 100 source rows, and a job with no broker.
    async fn new(ledger_kind: DatabaseKind, sink_kind: DatabaseKind, settings: &str) -> Self {
        let env = TestEnvironment::new(ledger_kind, TransportKind::Memory).await;
        Self::with_environments(
            env,
            TestEnvironment::new(sink_kind, TransportKind::Memory).await,
            settings,
        )
        .await
    }

    async fn with_environments(
        mut env: TestEnvironment,
        sink: TestEnvironment,
        settings: &str,
    ) -> Self {
        create_copy_tables(&env, 100).await;
        env.execute_sql("DROP TABLE dst").await;
        sink.execute_sql("CREATE TABLE dst (id BIGINT, name TEXT, name_upper TEXT)").await;
        env.set_variable(SINK_SECRET, sink.get_variable(DATABASE_URL));
        env.write_job(&build_remote_job(settings));
        Self { env, sink }
    }

    async fn crash_at(&self, point: &str) {
        let output = self.env.start_run_with_crash_point(point, &[]).wait_for_exit().await;
        output.assert_crashed_at(point.split(':').next().unwrap());
        expire_heartbeats(&self.env).await;
    }

    /// Asserts that `dst` has one copy of each row of `src` that meets `condition`, and that the receipts are deleted.
    async fn assert_copied(&self, condition: &str) {
        let expected_rows_sql =
            format!("SELECT id || name || upper(name) FROM src WHERE {condition}");
        let actual = self.sink.fetch_texts("SELECT id || name || name_upper FROM dst").await;
        assert_eq!(actual, self.env.fetch_texts(&expected_rows_sql).await);
        self.assert_receipts_deleted().await;
    }

    async fn assert_receipts_deleted(&self) {
        for table in PROTOCOL_TABLES {
            assert_eq!(self.sink.count_rows(table).await, 0, "{table}");
        }
        assert_eq!(self.env.count_rows("chunkline_remote_sinks").await, 0);
    }

    async fn cancel_run(&self) -> ProcessOutput {
        self.env.run_command(&["cancel", &get_only_run_id(&self.env).await]).await
    }

    async fn get_rows_written(&self) -> i64 {
        let status =
            self.env.run_command(&["status", &get_only_run_id(&self.env).await, "--json"]).await;
        status.json()["steps"][0]["rows_written"].as_i64().unwrap()
    }
}

fn build_remote_job(settings: &str) -> String {
    build_copy_job(settings)
        .replace(r#"table = "dst""#, r#"table = "dst", url = "${secrets.sink}""#)
}

#[tokio::test]
async fn the_sink_conforms_on_each_database() {
    for kind in [Postgres, Mysql, Sqlite] {
        let sink = TestEnvironment::new(kind, TransportKind::Memory).await;
        sink.execute_sql("CREATE TABLE dst (id BIGINT CHECK (id > 0))").await;
        let harness =
            Harness::new(Registry::default()).secret("sink", sink.get_variable(DATABASE_URL));
        let rows = [2, -1, 5].map(|id| vec![id.into()]).into();
        let settings = "{ type = 'sql', url = '${secrets.sink}', table = 'dst' }";
        let outcomes = harness.write(settings, &[("id", Type::Integer)], rows).await.unwrap();
        std::assert_matches!(Vec::from_iter(outcomes)[..], [(1, ItemOutcome::Failed(_))]);
        assert_eq!(sink.fetch_texts("SELECT id || '' FROM dst").await, ["2", "5"]);
    }
}

#[tokio::test]
async fn one_consumer_and_ledger_serve_a_database_for_each_tenant() {
    let mut env = TestEnvironment::new(Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 100).await;
    let mut tenants = Vec::new();
    for (name, kind) in [("A", Postgres), ("B", Mysql)] {
        let tenant = TestEnvironment::new(kind, TransportKind::Memory).await;
        env.set_variable(&format!("CHUNKLINE_SECRET_{name}"), tenant.get_variable(DATABASE_URL));
        tenants.push(tenant);
    }
    let job = build_remote_job("chunk_size = 10");
    let _consumers = env.start_consumers(1).await;
    for (name, tenant) in ["a", "b"].into_iter().zip(&tenants) {
        env.write_job(&job.replace("secrets.sink", &format!("secrets.{name}")));
        env.run_command(&["check", "job.toml"]).await.assert_exit_code(0);
        assert_eq!(tenant.count_rows("dst").await, 0);
        env.run_job(&["--run-key", name]).await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
        assert_eq!(tenant.count_rows("dst").await, 100);
    }
    assert_eq!(env.count_rows("dst").await, 0);
}

#[tokio::test]
async fn the_ledger_can_have_a_schema_of_its_own() {
    let mut fixture = RemoteSinkFixture::new(Postgres, Postgres, "").await;
    for env in [&fixture.env, &fixture.sink] {
        env.execute_sql("CREATE SCHEMA chunkline").await;
    }
    for variable in [DATABASE_URL, SINK_SECRET] {
        let mut url = url::Url::parse(fixture.env.get_variable(variable)).unwrap();
        url.query_pairs_mut().append_pair("options", "-csearch_path=chunkline,public");
        fixture.env.set_variable(variable, url.as_str());
    }
    fixture.env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(fixture.sink.count_rows("public.dst").await, 100);
    for env in [&fixture.env, &fixture.sink] {
        let schemas_sql =
            "SELECT DISTINCT schemaname::text FROM pg_tables WHERE tablename LIKE 'chunkline%'";
        assert_eq!(env.fetch_texts(schemas_sql).await, ["chunkline"]);
    }
}
