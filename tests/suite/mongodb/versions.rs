//! Incremental reads of documents that are updated, backdated or committed late.

use bson::{DateTime, doc};

use super::*;

const UPSERT_SINK: &str = "sink = { type = 'sql', table = 'out', mode = 'upsert', key = '_id' }";

async fn create_sink_and_write_job(env: &TestEnvironment, sink: &str, incremental: &str) {
    env.execute_sql("CREATE TABLE out (_id bigint PRIMARY KEY, name text)").await;
    let source = format!("fields = ['_id', 'name']\nincremental = {{ {incremental} }}");
    env.write_job(&build_step(sink, &source));
}

async fn list_rows(env: &TestEnvironment) -> Vec<String> {
    env.fetch_texts("SELECT _id || name FROM out").await
}

#[tokio::test]
async fn updated_documents_are_read_again_by_their_version() {
    const HOUR_MILLIS: i64 = 3_600_000;
    let version_formatters: [fn(i64) -> Bson; 3] = [
        Bson::Int64,
        |version| Bson::Double(version as f64 + 0.5),
        |version| DateTime::from_millis(version * HOUR_MILLIS).into(),
    ];
    for format_version in version_formatters {
        let mongo = MongoFixture::new().await;
        let env = &mongo.env;
        create_sink_and_write_job(env, UPSERT_SINK, "by = 'version', field = 'version'").await;
        let build_document = |id| doc! { "_id": id, "name": "old", "version": format_version(id) };
        mongo.insert_documents((1..=4).map(build_document)).await;
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([4, 0, 0]);

        let update = doc! { "$set": { "name": "new", "version": format_version(5) } };
        mongo.source_collection.update_one(doc! { "_id": 1 }, update).await.unwrap();
        mongo.insert_documents([doc! { "_id": 5, "name": "unversioned" }]).await;
        // The run reads the changed document, the one with no version, and the one whose version equals the cursor.
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([3, 0, 0]);
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);
        assert_eq!(list_rows(env).await, ["1new", "2old", "3old", "4old", "5unversioned"]);

        mongo
            .insert_documents([
                doc! { "_id": 6, "name": "backdated", "version": format_version(4) },
            ])
            .await;
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([4, 0, 0]);
        assert_eq!(list_rows(env).await[5..], ["6backdated"]);
    }
}

#[tokio::test]
async fn a_version_that_commits_late_in_a_replica_set_is_still_read() {
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    let (_server, member) = sharded::start_replica_set(&env, "shop", "--noscripting").await;
    let url = format!("mongodb://{}/shop", member.split_once('/').unwrap().1);
    env.set_variable("CHUNKLINE_SECRET_MONGO_URL", &url);
    create_sink_and_write_job(&env, UPSERT_SINK, "by = 'version', field = '_id'").await;
    let documents = connect_database(&url).await.collection::<Document>("test_result");
    documents.insert_one(doc! { "_id": 2, "name": "early" }).await.unwrap();

    let mut session = documents.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    documents.insert_one(doc! { "_id": 1, "name": "late" }).session(&mut session).await.unwrap();
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([1, 0, 0]);
    session.commit_transaction().await.unwrap();
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(list_rows(&env).await, ["1late", "2early"]);
}

#[tokio::test]
async fn a_document_that_moves_to_a_later_window_is_not_inserted_twice() {
    let mongo = MongoFixture::new().await;
    let env = &mongo.env;
    let insert_sink = "sink = { type = 'sql', table = 'out' }";
    create_sink_and_write_job(env, insert_sink, "by = 'time', field = 'at', lag = '1h'").await;
    mongo
        .insert_documents([doc! { "_id": 7, "name": "old", "at": DateTime::from_millis(0) }])
        .await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([1, 0, 0]);

    let minute_ago = DateTime::from_millis(DateTime::now().timestamp_millis() - 60_000);
    mongo
        .source_collection
        .update_one(doc! {}, doc! { "$set": { "at": minute_ago } })
        .await
        .unwrap();
    env.write_job(&build_step(
        insert_sink,
        "fields = ['_id', 'name']\nincremental = { by = 'time', field = 'at', lag = '1s' }",
    ));
    env.run_job(&[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("(_id 7)")
        .assert_output_contains(r#"by = "version""#);
}

#[tokio::test]
async fn a_backdated_document_is_reported_despite_a_purge() {
    let mongo = MongoFixture::new().await;
    let env = &mongo.env;
    let insert_sink = "sink = { type = 'sql', table = 'out' }";
    create_sink_and_write_job(env, insert_sink, "by = 'time', field = 'at', lag = '1h'").await;
    let build_document = |id| doc! { "_id": id, "name": "old", "at": DateTime::from_millis(0) };
    mongo.insert_documents([5, 7, 9].map(build_document)).await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([3, 0, 0]);
    mongo.source_collection.delete_one(doc! { "_id": 9 }).await.unwrap();
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([0, 0, 0]);

    mongo.source_collection.delete_one(doc! { "_id": 5 }).await.unwrap();
    mongo.insert_documents([build_document(6)]).await;
    env.run_job(&[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("1 item with at")
        .assert_output_contains("(_id 6)");
}

#[tokio::test]
async fn a_document_read_by_two_runs_is_not_accumulated_twice() {
    let mongo = MongoFixture::new().await;
    let env = &mongo.env;
    env.execute_sql("CREATE TABLE out (shop bigint PRIMARY KEY, n bigint)").await;
    let sink =
        "sink = { type = 'sql', table = 'out', mode = 'accumulate', key = 'shop', add = 'n' }";
    env.write_job(&build_step(sink, "fields = ['shop', 'n']"));
    mongo.insert_documents((1..=2).map(|id| doc! { "_id": id, "shop": 7, "n": id })).await;
    env.run_job(&[]).await.assert_exit_code(0);
    mongo.source_collection.delete_one(doc! { "_id": 1 }).await.unwrap();
    mongo.insert_documents([doc! { "_id": 3, "shop": 7, "n": 3 }]).await;
    env.run_job(&["--again"]).await.assert_exit_code(2).assert_error_code("totals_already_added");
    mongo.source_collection.delete_one(doc! { "_id": 2 }).await.unwrap();
    env.run_job(&["--again"]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT n || '' FROM out").await, ["6"]);
}
