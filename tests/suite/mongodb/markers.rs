//! Source markers detect a collection that was replaced or emptied, or that belongs to another database.

use bson::doc;

use super::*;
use crate::fixtures::source::try_read_items;

async fn reload_collection(mongo: &MongoFixture, document_count: i32, word: &str) {
    mongo.source_collection.drop().await.unwrap();
    mongo.insert_documents((0..document_count).map(|id| doc! { "_id": id, "word": word })).await;
}

#[tokio::test]
async fn a_restored_collection_is_accepted_and_a_different_one_is_rejected() {
    let mongo = MongoFixture::new().await;
    reload_collection(&mongo, 50, "a").await;
    let source = mongo.open_source("").await;
    let marker = source.create_marker().await.unwrap().unwrap();
    let verify_marker = async || mongo.open_source("").await.verify_marker(&marker).await;

    mongo.source_collection.update_many(doc! {}, doc! { "$set": { "word": "b" } }).await.unwrap();
    mongo.source_collection.delete_one(doc! { "_id": 49 }).await.unwrap();
    assert_eq!(verify_marker().await, Ok(()));
    mongo.source_collection.delete_many(doc! {}).await.unwrap();
    assert_contains(
        &try_read_items(&source, build_full_range()).await.unwrap_err().to_string(),
        "truncated",
    );

    reload_collection(&mongo, 50, "a").await;
    assert_eq!(verify_marker().await, Ok(()));
    reload_collection(&mongo, 49, "a").await;
    assert_contains(&verify_marker().await.unwrap_err().to_string(), "another database");
    reload_collection(&mongo, 50, "b").await;
    assert_contains(&source.verify_marker(&marker).await.unwrap_err().to_string(), "truncated");
}

#[tokio::test]
async fn a_stale_copy_that_holds_the_greatest_keys_is_rejected() {
    let (live_fixture, stale_fixture) = (MongoFixture::new().await, MongoFixture::new().await);
    reload_collection(&live_fixture, 50, "a").await;
    reload_collection(&stale_fixture, 50, "a").await;
    live_fixture.source_collection.delete_one(doc! { "_id": 0 }).await.unwrap();
    let marker = live_fixture.open_source("").await.create_marker().await.unwrap().unwrap();
    let error = stale_fixture.open_source("").await.verify_marker(&marker).await.unwrap_err();
    assert_contains(&error.to_string(), "another database");
}
