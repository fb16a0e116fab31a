//! The `mongodb` sink.

use std::assert_matches;

use bson::{Binary, DateTime, doc, oid::ObjectId, spec::BinarySubtype};
use chunkline::prelude::{Harness, ItemOutcome, Registry, Type, Value};
use futures::TryStreamExt;
use mongodb::IndexModel;
use mongodb::options::IndexOptions;

use super::*;
use crate::fixtures::{expire_heartbeats, get_only_run_id};

const BETWEEN_COMMITS: &str = "after-sink-commit";

fn format_sink(settings: &str) -> String {
    format!(
        "{{ type = 'mongodb', url = '${{secrets.mongo_url}}', collection = 'out', {settings} }}"
    )
}

impl MongoFixture {
    /// Writes a job that loads `lines` of the columns `id` and `name`. `step_settings` is appended to its step.
    fn write_load_job(&self, lines: &str, sink_settings: &str, step_settings: &str) {
        self.env.write_file("in.csv", format!("id,name\n{lines}"));
        self.env.write_job(&format!(
            "[[steps]]\nname = 'load'\nsink = {}\n{step_settings}
             source = {{ type = 'file', path = 'in.csv', header = true, types = {{ id = 'integer' }} }}",
            format_sink(sink_settings)
        ));
    }

    fn get_sink_collection(&self) -> Collection<Document> {
        self.database.collection("out")
    }

    async fn list_sink_documents(&self) -> Vec<Document> {
        self.get_sink_collection().find(doc! {}).await.unwrap().try_collect().await.unwrap()
    }

    /// Returns the sorted values of `name`.
    async fn list_sink_document_names(&self) -> Vec<String> {
        let mut names: Vec<_> = self
            .list_sink_documents()
            .await
            .iter()
            .map(|document| document.get_str("name").unwrap().to_owned())
            .collect();
        names.sort();
        names
    }

    async fn create_unique_index(&self, keys: Document) {
        let options = IndexOptions::builder().unique(true).build();
        self.get_sink_collection()
            .create_index(IndexModel::builder().keys(keys).options(options).build())
            .await
            .unwrap();
    }

    async fn crash_between_commits(&self) {
        crash_run_at(&self.env, BETWEEN_COMMITS).await;
        expire_heartbeats(&self.env).await;
    }

    fn build_harness(&self) -> Harness {
        Harness::new(Registry::default()).secret("mongo_url", &self.url)
    }
}

#[tokio::test]
async fn each_mode_conforms_and_a_rejected_document_fails_its_item() {
    for (settings, id_name, expected_failures) in [
        ("mode = 'insert'", "id", vec![1]),
        ("mode = 'insert'", "_id", vec![1]),
        ("mode = 'upsert', key = 'id'", "id", vec![1]),
        ("mode = 'update', key = 'id'", "id", vec![1, 3]),
    ] {
        let fixture = MongoFixture::new().await;
        let validator = doc! { "name": { "$ne": "rejected" } };
        fixture.database.create_collection("out").validator(validator).await.unwrap();
        if id_name == "id" {
            fixture.create_unique_index(doc! { "id": 1 }).await;
        }
        if settings.contains("update") {
            fixture
                .get_sink_collection()
                .insert_many((0..3).map(|id| doc! { "id": id, "name": "old" }))
                .await
                .unwrap();
        }
        let rows = (0..)
            .zip(["a", "rejected", "$c", "d"])
            .map(|(id, name): (i64, _)| vec![id.into(), name.into()]);
        let columns = [(id_name, Type::Integer), ("name", Type::Text)];
        let outcomes = fixture
            .build_harness()
            .write(&format_sink(settings), &columns, rows.collect())
            .await
            .unwrap();
        assert_eq!(Vec::from_iter(outcomes.into_keys()), expected_failures, "{settings}");
        let last_name = if settings.contains("update") { "old" } else { "d" };
        assert_eq!(fixture.list_sink_document_names().await, ["$c", "a", last_name], "{settings}");
    }
}

#[tokio::test]
async fn values_are_stored_exactly_or_fail_their_item() {
    let fixture = MongoFixture::new().await;
    let nested = r#"{"z": [1, 0.1, 0.12345678901234567890], "at": {"$date": "2026-03-25T00:00:00Z"}, "a": {"$b": null}}"#;
    let fields = [
        ("money", Type::Decimal, "-123456789012345678901234567890.1200"),
        ("at", Type::Instant, "1969-12-31T23:59:59.999Z"),
        ("day", Type::Date, "2026-03-25"),
        ("token", Type::Uuid, "00000000-0000-0000-0000-000000000000"),
        ("owner", Type::Text, "0123456789abcdef01234567"),
        ("nested", Type::Json, nested),
    ];
    let row = fields.map(|(_, kind, text)| Value::parse(text, kind).unwrap()).to_vec();
    let mut rows = vec![row; 4];
    rows[1][0] = Value::parse(&"1".repeat(35), Type::Decimal).unwrap();
    rows[2][1] = Value::parse("2026-03-25T00:00:00.000001Z", Type::Instant).unwrap();
    rows[3][4] = "not an id".into();
    let (settings, columns) =
        (format_sink("object_ids = 'owner'"), fields.map(|(name, kind, _)| (name, kind)));
    let outcomes = fixture.build_harness().write(&settings, &columns, rows).await.unwrap();
    assert_eq!(Vec::from_iter(outcomes.keys().copied()), [1, 2, 3]);
    assert_matches!(&outcomes[&2], ItemOutcome::Failed(error) if error.code() == Some("mongodb_value_inexact"));

    let [mut document] = fixture.list_sink_documents().await.try_into().unwrap();
    assert_matches!(document.remove("_id"), Some(Bson::ObjectId(_)));
    let day = DateTime::parse_rfc3339_str("2026-03-25T00:00:00Z").unwrap();
    let expected = doc! {
        "money": parse_decimal(fields[0].2),
        "at": DateTime::from_millis(-1),
        "day": day,
        "token": Binary { subtype: BinarySubtype::Uuid, bytes: vec![0; 16] },
        "owner": ObjectId::parse_str(fields[4].2).unwrap(),
        "nested": { "z": [1, 0.1, parse_decimal("0.12345678901234567890")], "at": day, "a": { "$b": null } },
    };
    assert_eq!(document, expected);
}

#[tokio::test]
async fn a_copied_collection_keeps_its_ids_and_an_existing_id_fails() {
    let fixture = MongoFixture::new().await;
    let ids = [ObjectId::new(), ObjectId::new()];
    fixture.insert_documents(ids.map(|id| doc! { "_id": id, "name": "new" })).await;
    fixture
        .get_sink_collection()
        .insert_one(doc! { "_id": ids[0], "name": "existing" })
        .await
        .unwrap();
    fixture.env.write_job(&build_step(
        &format!("skip_limit = 1\nsink = {}", format_sink("mode = 'insert'")),
        "",
    ));
    fixture.crash_between_commits().await;
    fixture.env.run_job(&[]).await.assert_item_counts([1, 0, 1]);
    assert_eq!(fixture.list_sink_document_names().await, ["existing", "new"]);
    assert_eq!(
        fixture.get_sink_collection().count_documents(doc! { "_id": ids[1] }).await.unwrap(),
        1
    );
}

#[tokio::test]
async fn an_insert_that_is_resumed_has_each_current_line_once() {
    let fixture = MongoFixture::new().await;
    fixture.write_load_job("1,a\n1,a\n2,b\n", "mode = 'insert'", "");
    fixture.crash_between_commits().await;
    assert_eq!(fixture.list_sink_document_names().await, ["a", "a", "b"]);
    let processors = r#"processors = [{ type = 'map', set = { name = "case when id = 2 then 'corrected' else name end" } }]"#;
    fixture.write_load_job("1,a\n1,a\n2,b\n", "mode = 'insert'", processors);
    // The second command finds the run completed.
    for exit_code in [0, 5] {
        fixture.env.run_job(&[]).await.assert_exit_code(exit_code).assert_item_counts([3, 0, 0]);
        assert_eq!(fixture.list_sink_document_names().await, ["a", "a", "corrected"]);
    }
}

#[tokio::test]
async fn a_file_that_changes_after_a_crash_prevents_resuming() {
    for settings in ["mode = 'insert'", "mode = 'upsert', key = 'id'"] {
        let fixture = MongoFixture::new().await;
        fixture.write_load_job("2,b\n1,old\n", settings, "");
        fixture.crash_between_commits().await;
        fixture.write_load_job("1,new\n", settings, "");
        fixture.env.run_job(&[]).await.assert_exit_code(2).assert_error_code("input_changed");
        fixture.write_load_job("2,b\n1,old\n", settings, "");
        fixture.env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);
        assert_eq!(fixture.list_sink_document_names().await, ["b", "old"], "{settings}");
    }
}

#[tokio::test]
async fn a_line_that_exceeded_the_skip_limit_can_be_fixed() {
    let fixture = MongoFixture::new().await;
    fixture.write_load_job("invalid,a\n2,b\n3,c\n", "mode = 'insert'", "chunk_size = 1");
    fixture.env.run_job(&[]).await.assert_exit_code(1);
    fixture.write_load_job("1,a\n2,b\n3,c\n", "mode = 'insert'", "chunk_size = 1");
    fixture.env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([3, 0, 0]);
    assert_eq!(fixture.list_sink_document_names().await, ["a", "b", "c"]);
}

#[tokio::test]
async fn a_new_run_overwrites_the_incomplete_chunk_of_a_cancelled_run() {
    let fixture = MongoFixture::new().await;
    fixture.write_load_job("2,b\n1,old\n", "mode = 'upsert', key = 'id'", "");
    fixture.crash_between_commits().await;
    let run_id = get_only_run_id(&fixture.env).await;
    fixture.env.run_command(&["cancel", &run_id]).await.assert_exit_code(0);
    fixture.write_load_job("1,new\n", "mode = 'upsert', key = 'id'", "");
    fixture.env.run_job(&["--again"]).await.assert_exit_code(0).assert_item_counts([1, 0, 0]);
    assert_eq!(fixture.list_sink_document_names().await, ["b", "new"]);
}

#[tokio::test]
async fn the_documents_of_an_item_are_inserted_or_fail_together() {
    let mut fixture = MongoFixture::new().await;
    let script = "import json, sys
for line in sys.stdin:
    print(json.dumps({'id': json.loads(line)['id'], 'rows': [{}, {}]}), flush=True)";
    fixture.env.allow_command("TWICE", script);
    let index_options =
        IndexOptions::builder().unique(true).partial_filter_expression(doc! { "id": 1 }).build();
    fixture
        .get_sink_collection()
        .create_index(IndexModel::builder().keys(doc! { "id": 1 }).options(index_options).build())
        .await
        .unwrap();
    fixture.write_load_job(
        "1,a\n2,b\n",
        "mode = 'insert'",
        "skip_limit = 1\nprocessors = [{ type = 'command', name = 'twice' }]",
    );
    fixture.env.run_job(&[]).await.assert_item_counts([1, 0, 1]);
    assert_eq!(fixture.list_sink_document_names().await, ["b", "b"]);
}

#[tokio::test]
async fn a_retried_item_does_not_overwrite_a_later_item_or_a_newer_run() {
    let fixture = MongoFixture::new().await;
    let write_job = |lines| {
        fixture.write_load_job(
            lines,
            "mode = 'upsert', key = 'id'",
            "chunk_size = 1\nskip_limit = 2",
        )
    };
    write_job("invalid,first\n1,last\ninvalid,older\n");
    let older_run =
        fixture.env.run_job(&["--run-key", "older"]).await.assert_item_counts([1, 0, 2]).run_id();
    fixture
        .get_sink_collection()
        .update_one(doc! {}, doc! { "$set": { "kept": true } })
        .await
        .unwrap();
    write_job("2,newer\n");
    fixture.env.run_job(&["--run-key", "newer"]).await.assert_exit_code(0);
    write_job("1,first\n1,last\n2,older\n");
    fixture.env.run_command(&["resume", &older_run, "--json"]).await.assert_item_counts([3, 0, 0]);
    assert_eq!(fixture.list_sink_document_names().await, ["last", "newer"]);
    assert_eq!(
        fixture
            .get_sink_collection()
            .count_documents(doc! { "id": 1, "kept": true })
            .await
            .unwrap(),
        1
    );
}

#[tokio::test]
async fn a_repeated_step_overwrites_what_it_wrote_from_later_lines() {
    let fixture = MongoFixture::new().await;
    fixture.write_load_job("2,b\n1,old\n", "mode = 'upsert', key = 'id'", "");
    fixture.crash_between_commits().await;
    fixture.env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);
    fixture.write_load_job("1,new\n", "mode = 'upsert', key = 'id'", "");
    let run = get_only_run_id(&fixture.env).await;
    fixture.env.run_command(&["resume", &run, "--from-step", "load"]).await.assert_exit_code(0);
    assert_eq!(fixture.list_sink_document_names().await, ["b", "new"]);
}

/// The crashed process's statement is taken from the profiler, and replayed after the retry.
#[tokio::test]
async fn a_delayed_write_of_a_crashed_consumer_does_not_overwrite_its_retry() {
    let fixture = MongoFixture::new().await;
    fixture.write_load_job("1,stale\n", "mode = 'upsert', key = 'id'", "");
    fixture.database.run_command(doc! { "profile": 2 }).await.unwrap();
    fixture.crash_between_commits().await;
    let profile = fixture.database.collection::<Document>("system.profile");
    let entry = profile.find_one(doc! { "op": "update" }).await.unwrap().unwrap();
    let processors = r#"processors = [{ type = 'map', set = { name = "'current'" } }]"#;
    fixture.write_load_job("1,stale\n", "mode = 'upsert', key = 'id'", processors);
    fixture.env.run_job(&[]).await.assert_exit_code(0);
    let replay = doc! { "update": "out", "updates": [entry.get_document("command").unwrap()] };
    assert_eq!(fixture.database.run_command(replay).await.unwrap().get_i32("n").unwrap(), 1);
    assert_eq!(fixture.list_sink_document_names().await, ["current"]);
}

#[tokio::test]
async fn a_dropped_collection_prevents_resuming() {
    let fixture = MongoFixture::new().await;
    fixture.write_load_job("1,a\n2,b\n", "mode = 'insert'", "");
    fixture.env.run_job(&["--limit", "1"]).await.assert_exit_code(4);
    fixture.get_sink_collection().drop().await.unwrap();
    fixture.env.run_job(&[]).await.assert_exit_code(2).assert_error_code("sink_rows_missing");
}

#[tokio::test]
async fn a_consumer_that_reaches_another_database_writes_nothing() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let (mut fixture, other_fixture) =
        (MongoFixture::with_environment(env).await, MongoFixture::new().await);
    fixture.write_load_job("1,a\n", "mode = 'insert'", "");
    fixture.env.set_variable("CHUNKLINE_SECRET_MONGO_URL", &other_fixture.url);
    let _consumers = fixture.env.start_consumers(1).await;
    fixture.env.set_variable("CHUNKLINE_SECRET_MONGO_URL", &fixture.url);
    fixture.env.run_job(&[]).await.assert_exit_code(1).assert_error_code("sink_database_mismatch");
    assert_eq!(other_fixture.list_sink_documents().await, []);
}

#[tokio::test]
async fn a_sink_that_cannot_be_idempotent_is_rejected_before_the_run() {
    let fixture = MongoFixture::new().await;
    fixture.insert_documents([doc! { "id": 1, "name": "a" }]).await;
    for (settings, collection, source_settings, code) in [
        ("mode = 'upsert'", "out", "", "sink_key_missing"),
        ("mode = 'update', key = 'id'", "out", "", "mongodb_collection_not_found"),
        ("mode = 'upsert', key = 'id'", "test_result", "", "sink_unique_index_missing"),
        ("mode = 'insert'", "test_result", "", "sink_is_source"),
        (
            "mode = 'insert'",
            "out",
            "incremental = { by = 'delete' }",
            "mongodb_insert_not_repeatable",
        ),
    ] {
        let sink = format_sink(settings).replace("'out'", &format!("'{collection}'"));
        fixture.env.write_job(&build_step(&format!("sink = {sink}"), source_settings));
        fixture.env.run_job(&[]).await.assert_exit_code(2).assert_error_code(code);
    }
    assert_eq!(fixture.env.count_rows("chunkline_runs").await, 0);
}
