//! A document is deleted or marked only if it is unchanged since it was read.

use std::cell::Cell;

use bson::doc;
use mongodb::options::{Collation, CollationStrength};

use super::*;
use crate::consuming::{release_run, start_blocked_run};

const DELETE_SETTINGS: &str = "fields = ['_id']\nincremental = { by = 'delete' }";
const MARK_SETTINGS: &str =
    "fields = ['_id']\nincremental = { by = 'mark', field = 'done', to = true }";

#[tokio::test]
async fn a_change_to_any_field_is_a_conflict() {
    for settings in [DELETE_SETTINGS, MARK_SETTINGS] {
        let mongo = MongoFixture::new().await;
        mongo
            .insert_documents((0..4).map(|id| doc! { "_id": id, "unread": { "price": 2.25 } }))
            .await;
        let source = mongo.open_source(settings).await;
        let versions = read_versions(&source).await;
        let update = doc! { "$set": { "unread.price": 2.5 } };
        mongo.source_collection.update_one(doc! { "_id": 1 }, update).await.unwrap();
        mongo.source_collection.delete_one(doc! { "_id": 2 }).await.unwrap();
        assert_eq!(consume_items(&source, &versions, Attempt::First).await, [1, 2].map(Key::from));

        mongo.source_collection.delete_one(doc! { "_id": 0 }).await.unwrap();
        mongo.insert_documents([doc! { "_id": 0, "reused": true }]).await;
        assert_eq!(
            consume_items(&source, &versions, Attempt::Repeated).await,
            [0, 1].map(Key::from)
        );
        assert_eq!(
            collect_keys(&read_items(&source, build_full_range()).await),
            [0, 1].map(Key::from)
        );
    }
}

/// A document whose concurrent update succeeds must stay in the collection and be reported as a conflict.
#[tokio::test]
async fn concurrent_updates_are_never_lost() {
    const DOCUMENT_COUNT: i64 = 2000;
    let mongo = MongoFixture::new().await;
    let collation =
        Collation::builder().locale("en").strength(CollationStrength::Secondary).build();
    for collation in [None, Some(collation)] {
        mongo.source_collection.drop().await.unwrap();
        let options =
            mongodb::options::CreateCollectionOptions::builder().collation(collation).build();
        mongo.database.create_collection("test_result").with_options(options).await.unwrap();
        mongo.insert_documents((0..DOCUMENT_COUNT).map(|id| doc! { "_id": id, "word": "a" })).await;
        let source = mongo.open_source(DELETE_SETTINGS).await;
        let (versions, is_consumed) = (read_versions(&source).await, Cell::new(false));

        let update_document = async |id| {
            let update = doc! { "$set": { "word": "A" } };
            mongo
                .source_collection
                .update_one(doc! { "_id": id }, update)
                .await
                .unwrap()
                .matched_count
                == 1
        };
        assert!(update_document(0).await);
        let update_future = async {
            let mut updated_keys = vec![Key::from(0)];
            for id in (1..DOCUMENT_COUNT).rev().take_while(|_| !is_consumed.get()) {
                updated_keys.extend(update_document(id).await.then(|| Key::from(id)));
            }
            updated_keys[1..].reverse();
            updated_keys
        };
        let consume_future = async {
            let conflicts = consume_items(&source, &versions, Attempt::First).await;
            is_consumed.set(true);
            conflicts
        };
        let (updated_keys, conflicts) = tokio::join!(update_future, consume_future);
        assert_eq!(collect_keys(&read_items(&source, build_full_range()).await), updated_keys);
        assert_eq!(conflicts.len(), updated_keys.len());
    }
}

#[tokio::test]
async fn a_document_that_no_longer_matches_the_filter_is_kept_and_fails_the_run() {
    let mut mongo = MongoFixture::new().await;
    mongo.insert_documents((0..2).map(|id| doc! { "_id": id, "status": "closed" })).await;
    let settings = "processors = [{ type = 'command', name = 'barrier' }]\nsink = { type = 'sql', table = 'out' }";
    let source = format!(
        "filter = {{ status = 'closed' }}\ntypes = {{ _id = 'integer' }}\n{DELETE_SETTINGS}"
    );
    mongo.env.write_job(&build_step(settings, &source));
    let run = start_blocked_run(&mut mongo.env).await;
    mongo
        .source_collection
        .update_one(doc! { "_id": 1 }, doc! { "$set": { "status": "open" } })
        .await
        .unwrap();
    release_run(&mongo.env);
    run.wait_for_exit().await.assert_exit_code(1).assert_output_contains("keys: 1.");
    assert_eq!(
        (
            mongo.count_documents(doc! {}).await,
            mongo.count_documents(doc! { "status": "open" }).await
        ),
        (1, 1)
    );
    mongo.env.run_job(&["--accept-conflicts"]).await.assert_exit_code(0);
}
