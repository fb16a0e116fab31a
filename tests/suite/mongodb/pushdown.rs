//! Aggregate pushdown gives the same groups as aggregating the items.

use bson::{DateTime, bson, doc};
use chunkline_connector::source::PushdownResult;
use chunkline_core::item::{Aggregation, Group, Value};
use chunkline_job::AggregateSettings;
use mongodb::options::{Collation, CollationStrength};
use rand::prelude::*;

use super::*;

const AGGREGATE_PROCESSOR: &str =
    "[[steps.processors]]\ntype = 'aggregate'\ngroup_by = 'group'\ncount = 'rows'
sum = { total = 'sum' }\nmin = { least = 'min' }\nmax = { greatest = 'max' }";

struct PushdownFixture {
    source: Arc<dyn Source>,
    aggregation: Aggregation,
}

impl PushdownFixture {
    async fn new(mongo: &MongoFixture, source_settings: &str) -> Self {
        let fields = "['group', 'sum', 'min', 'max']";
        let source_settings = format!(
            "fields = {fields}\noptional = {fields}\n{source_settings}\n{AGGREGATE_PROCESSOR}"
        );
        let job = mongo.build_job(&source_settings, "").unwrap();
        let source = mongo.open_job_source(&job).await.unwrap();
        let settings = job.steps[0].as_chunk_step().unwrap().processors[0]
            .select_by_type(&[("aggregate", ())])
            .unwrap()
            .1;
        Self {
            aggregation: AggregateSettings::build_aggregation(&settings, source.columns()).unwrap(),
            source,
        }
    }

    /// Returns whether the aggregate is pushed down for `bounds`. If so, asserts that its groups equal those computed
    /// in process from the items.
    async fn is_pushed_down(&self, bounds: Bounds) -> bool {
        let result = self
            .source
            .as_pushdown()
            .unwrap()
            .push_down_aggregate(&bounds, &self.aggregation)
            .await;
        let Some(PushdownResult { groups }) = result.unwrap() else { return false };
        let items = read_items(&self.source, bounds).await;
        let rows: Vec<_> = items.iter().map(|item| item.row.clone().unwrap()).collect();
        rows.iter().for_each(|row| self.aggregation.validate_row(row).unwrap());
        assert_eq!(
            format_groups(&groups),
            format_groups(&self.aggregation.group_rows(&rows).0),
            "{rows:?}"
        );
        true
    }
}

/// Formats `groups` with their types and decimal scales, which `==` ignores.
fn format_groups(groups: &[Group]) -> Vec<String> {
    let format_group = |Group { key, measures, row_count }: &Group| {
        let format_value = |value: &Value| format!("{} {value}", value.kind());
        format!(
            "{row_count} {:?}",
            key.iter().chain(measures).map(format_value).collect::<Vec<_>>()
        )
    };
    sort_texts(groups.iter().map(format_group))
}

fn sort_texts(texts: impl Iterator<Item = String>) -> Vec<String> {
    let mut texts: Vec<_> = texts.collect();
    texts.sort();
    texts
}

#[tokio::test]
async fn pushdown_matches_in_process_aggregation_on_random_chunks() {
    let mongo = MongoFixture::new().await;
    let mut rng = StdRng::seed_from_u64(5);
    let build_date = |millis| Bson::from(DateTime::from_millis(millis));
    // No two values are equal, since either representation could then be the minimum. The doubles sum exactly.
    let value_pools = [
        bson!([true, false]),
        bson!([1, -7, i32::MAX, 1_i64 << 53, -(1_i64 << 60) - 1]),
        bson!([
            parse_decimal("0.10"),
            parse_decimal("-2.505"),
            parse_decimal("0.00"),
            parse_decimal("1E+3")
        ]),
        bson!([0.5, -1.25, 1e10]),
        bson!([build_date(0), build_date(-5), build_date(1 << 40)]),
        bson!([
            i64::MAX,
            parse_decimal("1E+40"),
            parse_decimal("-1E+40"),
            parse_decimal("1E-30"),
            parse_decimal("NaN")
        ]),
        bson!([f64::NAN, f64::INFINITY, "3", [1], { "a": 1 }, DateTime::MAX]),
        bson!(["a", "A", "a ", 1, true, build_date(0), bson::oid::ObjectId::from_bytes([7; 12])]),
    ];
    let (chunk_size, mut documents) = (12, Vec::new());
    for _ in 0..300 {
        let mut choose_pools = |default_indexes: &[usize]| {
            let mut pool_indexes = vec![*default_indexes.choose(&mut rng).unwrap(); 3];
            pool_indexes
                .extend(rng.random_bool(0.5).then(|| *default_indexes.choose(&mut rng).unwrap()));
            pool_indexes.extend(rng.random_bool(0.15).then(|| rng.random_range(0..7)));
            pool_indexes
        };
        let pools_by_field = [
            ("group", vec![7]),
            ("sum", choose_pools(&[0, 1, 2, 3])),
            ("min", choose_pools(&[1, 2, 3, 4])),
            ("max", choose_pools(&[1, 2, 3, 4])),
        ];
        for _ in 0..chunk_size {
            let mut document = doc! { "_id": documents.len() as i64 };
            for (field, pool_indexes) in &pools_by_field {
                let pool = value_pools[*pool_indexes.choose(&mut rng).unwrap()].as_array().unwrap();
                match rng.random_range(0..8) {
                    0 => None,
                    1 => document.insert(*field, Bson::Null),
                    _ => document.insert(*field, pool.choose(&mut rng).unwrap()),
                };
            }
            documents.push(document);
        }
    }
    mongo.insert_documents(documents).await;

    for (types, min_count) in [("", 180), ("types = { sum = 'decimal', max = 'timestamptz' }", 10)]
    {
        let (fixture, mut pushdown_count) = (PushdownFixture::new(&mongo, types).await, 0);
        for range in plan_ranges(&fixture.source, chunk_size).await {
            pushdown_count += u32::from(fixture.is_pushed_down(range).await);
        }
        assert!(
            (min_count..300).contains(&pushdown_count),
            "{pushdown_count} chunks were pushed down"
        );
    }
}

#[tokio::test]
async fn a_sum_that_the_server_cannot_compute_exactly_is_not_pushed_down() {
    let mongo = MongoFixture::new().await;
    for (terms, is_pushed_down) in [
        (bson!([true, false, null, 2, parse_decimal("0.50")]), true),
        (bson!([null]), true),
        (bson!([i64::MAX, 5]), true),
        (bson!([i64::MAX, 5_i64]), false),
        (bson!([parse_decimal("1E+40"), parse_decimal("1"), parse_decimal("-1E+40")]), false),
        (bson!([parse_decimal("1E+20"), parse_decimal("1E-20")]), false),
        (bson!([parse_decimal("NaN")]), false),
        (bson!([1.0, f64::NAN]), false),
        (bson!([1, 0.1]), false),
        (bson!([1, "1"]), false),
        (bson!([1, [1]]), false),
    ] {
        mongo.source_collection.delete_many(doc! {}).await.unwrap();
        mongo
            .insert_documents(terms.as_array().unwrap().iter().map(|term| doc! { "sum": term }))
            .await;
        let fixture = PushdownFixture::new(&mongo, "").await;
        assert_eq!(fixture.is_pushed_down(build_full_range()).await, is_pushed_down, "{terms}");
    }
}

#[tokio::test]
async fn a_result_that_is_too_large_is_not_pushed_down() {
    let mongo = MongoFixture::new().await;
    mongo.insert_documents((0..10_001).map(|n| doc! { "_id": n, "group": n })).await;
    let fixture = PushdownFixture::new(&mongo, "").await;
    let last_key = Some(Key::from(10_000));
    assert!(fixture.is_pushed_down(Bounds::range(Some(0.into()), last_key.clone())).await);
    assert!(!fixture.is_pushed_down(Bounds::range(None, last_key)).await);
}

#[tokio::test]
async fn a_collation_neither_merges_groups_nor_breaks_paging() {
    let mongo = MongoFixture::new().await;
    mongo.source_collection.drop().await.unwrap();
    let case_insensitive =
        Collation::builder().locale("en").strength(CollationStrength::Primary).build();
    mongo.database.create_collection("test_result").collation(case_insensitive).await.unwrap();
    let ids = ["a", "B", "c", "D", "é"];
    mongo.insert_documents(ids.map(|id| doc! { "_id": id })).await;

    let PushdownFixture { source, aggregation } = PushdownFixture::new(&mongo, "").await;
    assert_contains(
        &source.as_pushdown().unwrap().check_pushdown(&aggregation).unwrap(),
        "collation",
    );
    let mut actual_ids = Vec::new();
    for range in plan_ranges(&source, 2).await {
        actual_ids
            .extend(collect_keys(&read_items(&source, range).await).iter().map(Key::to_string));
    }
    assert_eq!(actual_ids, ids);
}
