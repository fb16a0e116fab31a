//! End-to-end runs with a MongoDB source and a SQL sink.

use bson::oid::ObjectId;
use bson::{DateTime, doc};
use chunkline_tests::{on_each, wait_until};
use rand::prelude::*;

use super::*;

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]:
    a_partitioned_copy_is_exact_across_a_crash,
);

#[tokio::test]
async fn a_document_of_the_wrong_type_is_reported_by_its_id() {
    let mongo = MongoFixture::with_environment(
        TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await,
    )
    .await;
    let ids: Vec<_> = (0..20).map(|_| ObjectId::new()).collect();
    let build_age = |n| if n == 15 { Bson::from("unknown") } else { Bson::Int32(n) };
    mongo
        .insert_documents((1..).zip(&ids).map(|(n, id)| doc! { "_id": id, "age": build_age(n) }))
        .await;
    let (env, types) = (&mongo.env, "types = { _id = 'text', age = 'integer' }");
    env.write_job(&build_step("skip_limit = 1\nsink = { type = 'sql', table = 'out' }", types));

    let run_id = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([19, 0, 1]).run_id();
    let failures = env.run_command(&["failures", &run_id, "--json"]).await.json();
    assert_eq!(failures[0]["item"], ids[14].to_hex());
    assert_eq!(env.count_rows("out").await, 19);

    mongo
        .source_collection
        .update_one(doc! { "_id": ids[14] }, doc! { "$set": { "age": 15 } })
        .await
        .unwrap();
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([20, 0, 0]);
    assert_eq!(env.fetch_texts("SELECT sum(age) || '' FROM out").await, ["210"]);
}

async fn a_partitioned_copy_is_exact_across_a_crash(env: TestEnvironment) {
    let mongo = MongoFixture::with_environment(env).await;
    let env = &mongo.env;
    mongo
        .insert_documents((-500..500).map(|n| doc! { "_id": n * 7, "name": format!("name {n}") }))
        .await;
    let mut expected: Vec<_> = (-500..500).map(|n| format!("{}name {n}", n * 7)).collect();
    expected.sort();
    let _consumers = env.start_consumers(2).await;
    for (table, partition) in [("ranges", "'range'"), ("residues", "{ modulo = 4 }")] {
        env.execute_sql(&format!("CREATE TABLE {table} (_id bigint, name text)")).await;
        let sink = format!("chunk_size = 40\nsink = {{ type = 'sql', table = '{table}' }}");
        let job = build_step(&sink, &format!("partition = {partition}"));
        env.write_job(&format!("params = {{ to = {{ default = '{table}' }} }}\n{job}"));
        crash_run_at(env, "after-confirm:3").await;
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([1000, 0, 0]);
        assert_eq!(env.fetch_texts(&format!("SELECT _id || name FROM {table}")).await, expected);
    }
}

#[tokio::test]
async fn totals_are_equal_with_and_without_pushdown() {
    let mongo = MongoFixture::with_environment(
        TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await,
    )
    .await;
    let (env, mut rng) = (&mongo.env, StdRng::seed_from_u64(11));
    let build_payment = |n: i32| {
        let amount = match rng.random_range(0..100) {
            0 => "free".into(),
            1 => i64::MAX.into(),
            2..20 => Bson::Null,
            20..50 => rng.random_range(-500..500).into(),
            _ => parse_decimal(&format!("{}.{:02}", rng.random_range(-99..99), n % 100)),
        };
        let amount = if n % 7 == 0 { Bson::Null } else { amount };
        doc! { "_id": n, "shop": format!("shop {}", n % 7), "amount": amount }
    };
    mongo.insert_documents((0..2000).map(build_payment).collect::<Vec<_>>()).await;
    let failure_count = mongo.count_documents(doc! { "amount": "free" }).await;

    let no_op_filter = "[[steps.processors]]\ntype = 'filter'\nkeep = 'true'";
    for (table, leading_processor) in [("in_server", ""), ("by_chunk", no_op_filter)] {
        let columns = "shop text PRIMARY KEY, n bigint, total numeric, low numeric, high numeric";
        env.execute_sql(&format!("CREATE TABLE {table} ({columns})")).await;
        let step_tables = format!(
            "{leading_processor}\n[[steps.processors]]\ntype = 'aggregate'\ngroup_by = 'shop'\ncount = 'n'
             sum = {{ total = 'amount' }}\nmin = {{ low = 'amount' }}\nmax = {{ high = 'amount' }}
             [steps.sink]\ntype = 'sql'\ntable = '{table}'\nmode = 'accumulate'\nkey = 'shop'
             add = ['n', 'total']\nmin = 'low'\nmax = 'high'"
        );
        let job = build_step("chunk_size = 40\nskip_limit = 100", &step_tables);
        env.write_job(&format!("params = {{ to = {{ default = '{table}' }} }}\n{job}"));
        env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([
            2000 - failure_count,
            0,
            failure_count,
        ]);
    }
    let build_query = |table| format!("SELECT {table}::text FROM {table}");
    env.assert_same_rows(&build_query("in_server"), &build_query("by_chunk")).await;
    assert_eq!(env.count_rows("in_server WHERE total IS NULL").await, 1);
}

#[tokio::test]
async fn time_windows_are_contiguous_and_detect_late_documents() {
    let mongo = MongoFixture::new().await;
    let env = &mongo.env;
    let source = "fields = ['_id']\nincremental = { by = 'time', field = 'at', lag = '1ms' }";
    env.write_job(&build_step("sink = { type = 'sql', table = 'out' }", source));
    env.execute_sql("CREATE TABLE out (_id bigint)").await;
    let clock_source = mongo.open_source("").await;
    let get_now_millis =
        async || clock_source.as_windowed().unwrap().now().await.unwrap().timestamp_millis();
    let build_document = |id: i32, millis| doc! { "_id": id, "at": DateTime::from_millis(millis) };

    mongo
        .insert_documents([
            build_document(1, 0),
            build_document(2, get_now_millis().await + 3_600_000),
        ])
        .await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([1, 0, 0]);
    let window_start_millis = get_now_millis().await;
    mongo.insert_documents([build_document(3, window_start_millis)]).await;
    wait_until("the lag has passed", async || get_now_millis().await > window_start_millis + 1)
        .await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([1, 0, 0]);
    assert_eq!(env.fetch_texts("SELECT _id || '' FROM out").await, ["1", "3"]);

    mongo.insert_documents([build_document(4, window_start_millis)]).await;
    env.run_job(&[]).await.assert_exit_code(1).assert_error_code("late_items");
}
