//! Valid and invalid settings of the `mongodb` source.

use bson::{DateTime, doc};
use chunkline_core::error::Class;
use tokio::net::TcpListener;
use url::Url;

use super::*;

#[tokio::test]
async fn a_parameter_cannot_inject_filter_syntax() {
    let mongo = MongoFixture::new().await;
    let injection = r#"a", "name": {"$ne": ""}, "$comment": ""#;
    let day = DateTime::parse_rfc3339_str("2026-03-25T00:00:00Z").unwrap();
    mongo
        .insert_documents([
            doc! { "_id": 1, "name": "abc", "at": day },
            doc! { "_id": 2, "name": injection, "at": day.saturating_add_millis(-1) },
            doc! { "_id": 3, "name": "a.c" },
        ])
        .await;
    for (filter, parameter, id) in [
        (r#"'{"name": "${params.x}"}'"#, injection, 2),
        ("{ name = '${params.x}' }", injection, 2),
        ("{ name = { '$regex' = '^${params.x}' } }", "a.c", 3),
        (r#"'{"_id": {"$gt": {"$numberLong": "${params.x}"}}}'"#, "2", 3),
        ("{ at = { '$gte' = { '$date' = '${params.x}' } } }", "2026-03-25", 1),
        ("{ at = { '$lt' = { '$date' = '${params.x}' } } }", "2026-03-25 09:00:00+09", 2),
        ("{ at = 2026-03-25T00:00:00Z }", "", 1),
        ("{ '$expr' = { '$eq' = ['$name', '${params.x}'] } }", "abc", 1),
    ] {
        let job = mongo.build_job(&format!("filter = {filter}"), parameter).unwrap();
        let items =
            read_items(&mongo.open_job_source(&job).await.unwrap(), build_full_range()).await;
        assert_eq!(collect_keys(&items), [Key::from(id)], "{filter}");
    }
    for (filter, parameter, expected_error) in [
        (r#"'{"_id": ${params.x}}'"#, r#"{"$ne": 0}"#, "inside quotes"),
        (r#"'{"_id": {"${params.x}": 0}}'"#, "$ne", "[mongodb_parameter_in_name]"),
        ("{ '$expr' = { '$eq' = ['$name', '${params.x}'] } }", "$name", "a field's name"),
        ("{ '$expr' = { '$function' = { body = 'n => n == ${params.x}' } } }", "n", "a script"),
        ("{ '$where' = 'true' }", "", "[mongodb_where_unsupported]"),
        ("{ _id = { '$numberLong' = '${params.x}' } }", "two", "[mongodb_invalid_extended_json]"),
        ("{ at = 2026-03-25T00:00:00 }", "", "with its zone"),
    ] {
        assert_contains(
            &mongo.get_validation_error(&format!("filter = {filter}"), parameter).await,
            expected_error,
        );
    }
}

#[tokio::test]
async fn a_field_that_no_document_has_is_rejected() {
    let mongo = MongoFixture::new().await;
    assert_eq!(
        read_items(&mongo.open_source("fields = ['amont']").await, build_full_range()).await,
        []
    );
    mongo
        .insert_documents([doc! { "amount": 1, "address": { "city": "Busan" }, "at": "today" }])
        .await;
    for (source_settings, expected_error) in [
        ("fields = ['amont']", "did you mean `amount`?"),
        ("fields = ['Amount']", "did you mean `amount`?"),
        ("fields = { city = 'address.cty' }", "did you mean `address.city`?"),
        ("fields = ['$amount']", "[mongodb_invalid_field_path]"),
        ("types = { amont = 'integer' }", "did you mean `amount`?"),
        ("incremental = { by = 'mark', field = 'state', from = 0, to = 1 }", "`state`"),
        ("incremental = { by = 'mark', field = 'amount', from = 1, to = 1 }", "differs"),
        ("incremental = { by = 'time', field = 'at', lag = '1s' }", "`at` is not a date"),
    ] {
        assert_contains(&mongo.get_validation_error(source_settings, "").await, expected_error);
    }
    let source = mongo.open_source("fields = ['coupon']\noptional = ['coupon']").await;
    assert_eq!(read_items(&source, build_full_range()).await.len(), 1);
}

#[tokio::test]
async fn only_a_plain_collection_is_read() {
    let mongo = MongoFixture::new().await;
    mongo.source_collection.drop().await.unwrap();
    mongo.database.create_collection("test_results").await.unwrap();
    assert_contains(&mongo.get_validation_error("", "").await, "did you mean `test_results`?");
    let view = mongo.database.create_collection("test_result").view_on("test_results".to_owned());
    view.await.unwrap();
    assert_contains(&mongo.get_validation_error("", "").await, "[mongodb_not_a_collection]");
}

#[tokio::test]
async fn a_password_is_rejected_in_the_job_file_and_never_shown() {
    let mut mongo = MongoFixture::new().await;
    let host = Url::parse(&mongo.url).unwrap().authority().to_owned();
    let job = build_step("sink = { type = 'sql', table = 'out' }", "");
    let literal_url = format!("mongodb://app:hunter22@{host},{host}/db");
    mongo.env.write_job(&job.replace("${secrets.mongo_url}", &literal_url));
    let rejected_run =
        mongo.env.run_job(&[]).await.assert_exit_code(2).assert_error_code("literal_credential");
    assert!(!rejected_run.stderr.contains("hunter22"), "{}", rejected_run.stderr);

    for (url, expected_error) in [
        (format!("mongodb://app:hunter22@{host}/db"), "[mongodb_authentication_failed]"),
        (format!("mongodb://app:hunter22/@{host}/db"), "not valid"),
        (format!("mongodb://app:hunter22@{host}"), "[mongodb_url_without_database]"),
        (format!("mongodb://app:hunter22@{host}/db?sslMode=hunter22"), "is not supported"),
    ] {
        mongo.url = url;
        let error = mongo.get_validation_error("", "").await;
        assert_contains(&error, expected_error);
        assert!(!error.contains("hunter22"), "{error}");
    }
}

#[tokio::test]
async fn an_unresponsive_server_is_a_transient_error() {
    let mut mongo = MongoFixture::new().await;
    let unresponsive_server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    mongo.url = format!(
        "mongodb://{}/db?serverSelectionTimeoutMS=200",
        unresponsive_server.local_addr().unwrap()
    );
    let error = mongo.open_job_source(&mongo.build_job("", "").unwrap()).await.err().unwrap();
    assert_eq!(error.class(), Class::Transient, "{error}");
}
