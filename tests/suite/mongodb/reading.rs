//! Each document is read exactly once with its values unchanged, for every type of key.

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime, RawDocumentBuf, Timestamp, bson, doc, rawdoc};
use chunkline::prelude::{Harness, Registry};
use chunkline_connector::source::SourceStream;
use chunkline_core::bounds::ModuloPartition;
use chunkline_core::item::Value;
use mongodb::IndexModel;
use mongodb::options::IndexOptions;

use super::*;
use crate::fixtures::source::try_read_items;

const OBJECT_ID_HEX: &str = "65f000000000000000000001";
const UUID: &str = "0191e5a2-7c3b-7d4e-8f50-123456789abc";

fn build_binary(subtype: BinarySubtype, bytes: &[u8]) -> Bson {
    Binary { subtype, bytes: bytes.to_vec() }.into()
}

fn format_values(item: &Item) -> Vec<String> {
    item.row.as_ref().unwrap().iter().map(|value| format!("{} {value}", value.kind())).collect()
}

fn collect_integers(items: &[Item]) -> Vec<i64> {
    let get_integer = |item: &Item| match item.row.as_deref() {
        Ok([Value::Integer(number)]) => *number,
        other => panic!("{other:?}"),
    };
    items.iter().map(get_integer).collect()
}

async fn create_unique_index(mongo: &MongoFixture) {
    let unique_options = IndexOptions::builder().unique(true).build();
    let index = IndexModel::builder().keys(doc! { "n": 1 }).options(unique_options).build();
    mongo.source_collection.create_index(index).await.unwrap();
}

#[tokio::test]
async fn values_keep_their_types() {
    let mongo = MongoFixture::new().await;
    let id = ObjectId::parse_str(OBJECT_ID_HEX).unwrap();
    let nested = bson!({ "id": id, "list": [1, 2.0, parse_decimal("0.10")], "far": DateTime::from_millis(1 << 50) });
    let values = [
        (id.into(), format!("text {OBJECT_ID_HEX}")),
        (7.into(), "integer 7".into()),
        (i64::MIN.into(), "integer -9223372036854775808".into()),
        (0.1.into(), "float 0.1".into()),
        (
            parse_decimal("12345678901234567890123456789012.50"),
            "decimal 12345678901234567890123456789012.50".into(),
        ),
        (parse_decimal("-Infinity"), "other -Infinity".into()),
        ("날씨 🌦".into(), "text 날씨 🌦".into()),
        (true.into(), "boolean true".into()),
        (Bson::Null, "any null".into()),
        (DateTime::from_millis(-1).into(), "timestamptz 1969-12-31 23:59:59.999+00".into()),
        (build_binary(BinarySubtype::Generic, &[0, 255]), "bytes \\x00ff".into()),
        (bson::Uuid::parse_str(UUID).unwrap().into(), format!("uuid {UUID}")),
        (
            nested,
            format!(
                r#"json {{"id":{{"$oid":"{OBJECT_ID_HEX}"}},"list":[1,2.0,{{"$numberDecimal":"0.10"}}],"far":{{"$date":{{"$numberLong":"1125899906842624"}}}}}}"#
            ),
        ),
    ];
    mongo
        .insert_documents(
            (0..).zip(&values).map(|(id, (value, _))| doc! { "_id": id, "a": { "b": value } }),
        )
        .await;
    let items =
        read_items(&mongo.open_source("fields = { value = 'a.b' }").await, build_full_range())
            .await;
    assert_eq!(
        items.iter().flat_map(format_values).collect::<Vec<_>>(),
        values.map(|(_, expected)| expected)
    );
}

#[tokio::test]
async fn only_documents_that_cannot_be_converted_fail() {
    let mongo = MongoFixture::new().await;
    mongo
        .insert_documents([
            doc! { "_id": 1, "a": { "b": "12" } },
            doc! { "_id": 2, "a": { "b": "twelve" } },
            doc! { "_id": 3, "a": [{ "b": 1 }] },
            doc! { "_id": 4, "a": { "b": DateTime::MAX } },
            doc! { "_id": 6, "a": 5 },
        ])
        .await;
    let mut invalid_utf8 = rawdoc! { "_id": 5, "a": { "b": "~" } }.into_bytes();
    *invalid_utf8.iter_mut().rfind(|byte| **byte == b'~').unwrap() = 0xff;
    let raw_collection = mongo.source_collection.clone_with_type::<RawDocumentBuf>();
    raw_collection.insert_one(RawDocumentBuf::from_bytes(invalid_utf8).unwrap()).await.unwrap();

    let source = mongo.open_source("fields = ['a.b']\ntypes = { 'a.b' = 'integer' }").await;
    let items = read_items(&source, build_full_range()).await;
    assert_eq!(collect_keys(&items), [1, 2, 3, 4, 5, 6].map(Key::from));
    assert_eq!(
        [format_values(&items[0]), format_values(&items[5])],
        [["integer 12"], ["any null"]]
    );
    for (item, cause) in items[1..].iter().zip(["twelve", "array", "out of range", "UTF-8"]) {
        assert_contains(item.row.as_ref().unwrap_err(), cause);
    }
}

#[tokio::test]
async fn ids_of_every_type_are_read_retried_and_consumed_exactly() {
    let mongo = MongoFixture::new().await;
    let id = ObjectId::parse_str(OBJECT_ID_HEX).unwrap();
    // In the server's sort order.
    let ids = bson!([
        Bson::MinKey, null, f64::NAN, f64::NEG_INFINITY, -3, 0.1 + 0.2, 2.0, parse_decimal("2.50"), i64::MAX,
        "", "$n", OBJECT_ID_HEX, "null", {}, { "a": 1_i64, "b": id }, { "a": 2, "b": 0.1 + 0.7 },
        build_binary(BinarySubtype::Generic, &[1]), build_binary(BinarySubtype::UuidOld, &[1; 16]),
        bson::Uuid::from_bytes([1; 16]), id, false, true, DateTime::from_millis(5), DateTime::MAX,
        Timestamp { time: 1, increment: 2 }, Bson::MaxKey,
    ]);
    let ids = ids.as_array().unwrap();
    let numbers: Vec<i64> = (0..).take(ids.len()).collect();
    mongo
        .insert_documents(numbers.iter().zip(ids).rev().map(|(n, id)| doc! { "_id": id, "n": n }))
        .await;
    let source = mongo.open_source("fields = ['n']\nincremental = { by = 'delete' }").await;

    for chunk_size in [1, 4, 100] {
        let mut actual = Vec::new();
        for range in plan_ranges(&source, chunk_size).await {
            actual.push(collect_integers(&read_items(&source, range).await));
        }
        assert_eq!(actual, numbers.chunks(chunk_size as usize).collect::<Vec<_>>());
    }
    let keys = collect_keys(&read_items(&source, build_full_range()).await);
    assert_eq!([&keys[11], &keys[19]].map(Key::to_string), [OBJECT_ID_HEX, OBJECT_ID_HEX]);
    for (n, item) in (0..).zip(read_versions(&source).await) {
        assert_eq!(
            collect_integers(&read_items(&source, Bounds::Keys(vec![item.key.clone()])).await),
            [n]
        );
        assert_eq!(consume_items(&source, &[item], Attempt::First).await, []);
        assert_eq!(
            collect_integers(&read_items(&source, build_full_range()).await),
            numbers[n as usize + 1..]
        );
    }

    mongo.insert_documents(ids.iter().map(|id| doc! { "_id": id })).await;
    assert_eq!(consume_items(&source, &read_versions(&source).await, Attempt::First).await, []);
    assert_eq!(mongo.count_documents(doc! {}).await, 0);
}

#[tokio::test]
async fn pages_and_batches_are_capped_in_bytes() {
    let mongo = MongoFixture::new().await;
    let build_text = |n| "x".repeat(if n < 40 { 600_000 } else { 0 });
    mongo.insert_documents((0..11_000).map(|n| doc! { "_id": n, "text": build_text(n) })).await;
    let (mut stream, mut actual) =
        (SourceStream::start(&mongo.open_source("").await, build_full_range()), Vec::new());
    while let Some(batch) = stream.next().await.unwrap() {
        assert!(batch.iter().map(Item::size).sum::<usize>() < 2 << 20);
        actual.extend(collect_keys(&batch));
    }
    assert_eq!(actual, (0..11_000).map(Key::from).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_late_page_costs_no_more_than_an_early_one() {
    let mongo = MongoFixture::new().await;
    mongo.insert_documents((0..20_000).map(|n| doc! { "_id": n, "n": n })).await;
    let source = mongo.open_source("fields = ['n']").await;
    let profile = mongo.database.collection::<Document>("system.profile");
    let sum_profile_field = async |field: &str| {
        let group_stage =
            doc! { "$group": { "_id": null, "total": { "$sum": format!("${field}") } } };
        let mut sums =
            profile.aggregate([doc! { "$match": { "op": "query" } }, group_stage]).await.unwrap();
        assert!(sums.advance().await.unwrap());
        sums.current().get_i32("total").unwrap()
    };
    mongo.database.run_command(doc! { "profile": 2 }).await.unwrap();

    assert_eq!(plan_ranges(&source, 2000).await.len(), 10);
    assert_eq!(sum_profile_field("docsExamined").await, 0);
    assert!(sum_profile_field("keysExamined").await < 20_100);
    assert_eq!(read_items(&source, build_full_range()).await.len(), 20_000);
    assert!(sum_profile_field("keysExamined").await < 40_200);
}

#[tokio::test]
async fn modulo_partitions_cover_negative_keys_too() {
    let mongo = MongoFixture::new().await;
    let numbers: Vec<_> = [i64::MIN].into_iter().chain(-20..20).chain([i64::MAX]).collect();
    mongo.insert_documents(numbers.iter().map(|n| doc! { "n": n })).await;
    create_unique_index(&mongo).await;
    let source = mongo.open_source("fields = ['n']\nkey = 'n'\npartition = { modulo = 3 }").await;
    for remainder in 0..3 {
        let residue = Some(ModuloPartition { modulo: 3, remainder });
        let items =
            read_items(&source, Bounds::Range { after: None, through: None, residue }).await;
        let expected = numbers.iter().copied().filter(|n| n.rem_euclid(3) == i64::from(remainder));
        assert_eq!(collect_integers(&items), expected.collect::<Vec<_>>());
    }
    assert_contains(
        &mongo.get_validation_error("partition = { modulo = 3 }", "").await,
        "that is an integer",
    );
}

#[tokio::test]
async fn an_invalid_key_is_rejected_at_validation_and_at_read_time() {
    let mongo = MongoFixture::new().await;
    mongo.insert_documents([doc! { "n": 1 }, doc! { "n": 9 }]).await;
    assert_contains(
        &mongo.get_validation_error("key = 'n'", "").await,
        "[mongodb_key_not_indexed]",
    );
    create_unique_index(&mongo).await;
    let source = mongo.open_source("key = 'n'").await;
    for (invalid_document, expected_error) in [
        (doc! { "_id": "odd" }, "null where `_id` is \"odd\""),
        (doc! { "_id": "odd", "n": [4, 5] }, "[4,5] where"),
        (doc! { "_id": "odd", "n": [] }, "[] where"),
        (doc! { "_id": "odd", "n": "5" }, "it is 1 and also \"5\""),
    ] {
        mongo.insert_documents([invalid_document]).await;
        assert_contains(&mongo.get_validation_error("key = 'n'", "").await, expected_error);
        assert_contains(
            &try_read_items(&source, build_full_range()).await.unwrap_err().to_string(),
            expected_error,
        );
        mongo.source_collection.delete_one(doc! { "_id": "odd" }).await.unwrap();
    }
}

#[tokio::test]
async fn a_field_outside_the_sample_fails_its_item() {
    let mongo = MongoFixture::new().await;
    mongo.insert_documents([doc! { "_id": 1, "a": 1 }, doc! { "_id": 2, "b.c": 2 }]).await;
    let source = mongo.open_source("").await;
    assert_eq!(source.columns().names().collect::<Vec<_>>(), ["_id", "a", "b.c"]);
    mongo.insert_documents([doc! { "_id": 3, "late": 3 }, doc! { "_id": 4, "late": null }]).await;
    let items = read_items(&source, build_full_range()).await;
    assert_eq!(format_values(&items[1]), ["integer 2", "any null", "integer 2"]);
    assert_contains(items[2].row.as_ref().unwrap_err(), "`late`");
    assert!(items[3].row.is_ok());
}

#[tokio::test]
async fn a_mark_is_set_only_if_the_field_is_unchanged() {
    let mongo = MongoFixture::new().await;
    mongo.insert_documents((0..4).map(|n| doc! { "_id": n, "state": "new" })).await;
    let mark = "incremental = { by = 'mark', field = 'state', from = 'new', to = '$done' }";
    let source = mongo.open_source(mark).await;
    let versions = read_versions(&source).await;
    mongo
        .source_collection
        .update_one(doc! { "_id": 1 }, doc! { "$set": { "state": "void" } })
        .await
        .unwrap();
    assert_eq!(consume_items(&source, &versions[..3], Attempt::First).await, [Key::from(1)]);
    assert_eq!(mongo.count_documents(doc! { "state": "$done" }).await, 2);
    assert_eq!(mongo.count_documents(doc! { "state": "void" }).await, 1);
    assert_eq!(collect_keys(&read_items(&source, build_full_range()).await), [Key::from(3)]);
    assert_eq!(source.count().await.unwrap(), 1);

    let mark_from_unset = "incremental = { by = 'mark', field = 'seen', to = true }";
    let source = mongo.open_source(mark_from_unset).await;
    assert_eq!(
        consume_items(&source, &read_versions(&source).await[..2], Attempt::First).await,
        []
    );
    let source = mongo.open_source(mark_from_unset).await;
    assert_eq!(source.columns().names().collect::<Vec<_>>(), ["_id", "state"]);
    assert_eq!(collect_keys(&read_items(&source, build_full_range()).await), [2, 3].map(Key::from));
}

#[tokio::test]
async fn long_keys_are_consumed_in_several_commands() {
    let mongo = MongoFixture::new().await;
    mongo.insert_documents((0..2001).map(|n| doc! { "_id": format!("{n:010000}"), "n": n })).await;
    let source = mongo.open_source("fields = ['n']\nincremental = { by = 'delete' }").await;
    let keys = collect_keys(&read_items(&source, build_full_range()).await).split_off(1);
    assert_eq!(read_items(&source, Bounds::Keys(keys.clone())).await.len(), 2000);
    assert_eq!(
        consume_items(&source, &read_versions(&source).await[1..], Attempt::First).await,
        []
    );
    assert_eq!(collect_integers(&read_items(&source, build_full_range()).await), [0]);
}

#[tokio::test]
async fn the_mongodb_source_passes_the_conformance_checks() {
    let fixture = MongoFixture::new().await;
    fixture
        .insert_documents([-4, 0, 1, 5, 9].map(|id| doc! { "_id": id, "square": id * id }))
        .await;
    let harness = Harness::new(Registry::default()).secret("url", &fixture.url);
    for partition in ["", ", partition = 'range'", ", partition = { modulo = 3 }"] {
        let settings = format!(
            "{{ type = 'mongodb', url = '${{secrets.url}}', collection = 'test_result', fields = ['square']{partition} }}"
        );
        assert_eq!(collect_integers(&harness.read(&settings).await.unwrap()), [16, 0, 1, 25, 81]);
    }
}
