//! Property tests with seeded random values and keys.

use std::collections::BTreeSet;

use chrono::DateTime;
use chunkline_core::execution::StepExecutionId;
use chunkline_core::item::{Item, Key, Type, Value};
use chunkline_core::message::{Chunk, Header, Payload};
use chunkline_tests::{DatabaseKind, Oracle, TestEnvironment, TransportKind, on_each};
use rand::prelude::*;

use crate::fixtures::expire_heartbeats;

on_each!([postgres = Postgres + Memory, sqlite = Sqlite + Memory]:
    any_value_round_trips_through_the_database,
    bounds_cover_any_keys_once,
);

const TYPES: [Type; 12] = {
    use Type::*;
    [Bool, Integer, Float, Decimal, Text, Bytes, Date, Time, Timestamp, Instant, Uuid, Json]
};

fn generate_string(rng: &mut StdRng, alphabet: &str, lengths: std::ops::Range<usize>) -> String {
    (0..rng.random_range(lengths)).map(|_| alphabet.chars().choose(rng).unwrap()).collect()
}

fn generate_integer(rng: &mut StdRng) -> i64 {
    rng.random::<i64>() >> rng.random_range(0..64)
}

fn generate_text(rng: &mut StdRng, lengths: std::ops::Range<usize>) -> String {
    generate_string(rng, "aAb1 _%'\",\\\t\n\réß날🌧", lengths)
}

fn generate_value(rng: &mut StdRng, kind: Type) -> Value {
    // The years 1 to 9999.
    let micros = rng.random_range(-62_135_596_800_000_000..253_402_300_800_000_000);
    let timestamp = DateTime::from_timestamp_micros(micros).unwrap();
    let parse_value = |text: String| Value::parse(&text, kind).unwrap();
    match kind {
        _ if rng.random_ratio(1, 10) => Value::Null,
        Type::Bool => rng.random::<bool>().into(),
        Type::Integer => generate_integer(rng).into(),
        Type::Float => {
            Some(f64::from_bits(rng.random())).filter(|number| number.is_finite()).into()
        }
        Type::Decimal => parse_value(format!(
            "{}.{}",
            generate_integer(rng),
            generate_string(rng, "00123456789", 1..30)
        )),
        Type::Bytes => {
            (0..rng.random_range(0..40)).map(|_| rng.random()).collect::<Vec<u8>>().into()
        }
        Type::Date => timestamp.date_naive().into(),
        Type::Time => timestamp.time().into(),
        Type::Timestamp => timestamp.naive_utc().into(),
        Type::Instant => timestamp.into(),
        Type::Uuid => parse_value(format!("{:032x}", rng.random::<u128>())),
        Type::Json => parse_value(
            serde_json::json!({ generate_text(rng, 0..5): [generate_integer(rng)] }).to_string(),
        ),
        _ => generate_text(rng, 1..40).into(),
    }
}

fn generate_row(rng: &mut StdRng) -> Vec<Value> {
    TYPES.iter().map(|kind| generate_value(rng, *kind)).collect()
}

fn generate_message(rng: &mut StdRng) -> (Chunk, Vec<u8>) {
    let generate_item = |rng: &mut StdRng| Item {
        key: Key(generate_row(rng).into_iter().sample(rng, 2).into()),
        row: if rng.random_ratio(1, 10) {
            Err(generate_text(rng, 0..40))
        } else {
            Ok(generate_row(rng))
        },
        digest: rng.random(),
    };
    let items: Vec<_> = (0..rng.random_range(0..20)).map(|_| generate_item(rng)).collect();
    let execution = StepExecutionId {
        run: generate_text(rng, 0..9),
        step: generate_integer(rng),
        epoch: generate_integer(rng),
    };
    let (ledger, chunk) = ("ours".to_owned(), generate_integer(rng));
    let header = Header {
        ledger,
        execution,
        chunk,
        retried: None,
        bounds: None,
        deferral: Default::default(),
    };

    let mut payload = Payload::default();
    items.iter().for_each(|item| payload.push(item));
    assert!(payload.size() <= items.iter().map(Item::size).sum());
    let message = payload.into_message(&header);
    (Chunk { header, items }, message)
}

#[test]
fn any_chunk_round_trips_through_a_message() {
    for seed in 0..200 {
        let (sent_chunk, message) = generate_message(&mut StdRng::seed_from_u64(seed));
        // Debug shows a decimal's scale, which == ignores.
        let decoded_chunk = Chunk::decode(message, "ours").unwrap();
        assert_eq!(format!("{decoded_chunk:?}"), format!("{sent_chunk:?}"), "seed {seed}");
    }
}

#[test]
fn a_corrupt_message_is_rejected_or_holds_values_that_can_be_printed() {
    let rng = &mut StdRng::seed_from_u64(1);
    let mut rejected_count = 0;
    for _ in 0..100 {
        let (_, message) = generate_message(rng);
        for _ in 0..20 {
            let mut corrupted_message = message.clone();
            *corrupted_message.choose_mut(rng).unwrap() = rng.random();
            let Ok(chunk) = Chunk::decode(corrupted_message, "ours") else {
                rejected_count += 1;
                continue;
            };
            let mut values = chunk.items.iter().flat_map(|item| &item.row).flatten();
            assert!(values.all(|value| value.to_string().len() < 200_000));
        }
    }
    assert!((100..1900).contains(&rejected_count), "{rejected_count}");
}

fn format_literal(value: &Value) -> String {
    match value {
        Value::Null => "NULL".to_owned(),
        value => format!("'{}'", value.to_string().replace('\'', "''")),
    }
}

/// A reference PostgreSQL database parses the values, and compares them after a round trip through `env`'s database.
async fn any_value_round_trips_through_the_database(mut env: TestEnvironment) {
    let mut reference_env =
        TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    let rng = &mut StdRng::seed_from_u64(1);
    let rows: Vec<_> = (0..500)
        .map(|id| {
            format!(
                "({id}, {})",
                generate_row(rng).iter().map(format_literal).collect::<Vec<_>>().join(",")
            )
        })
        .collect();
    reference_env
        .execute_sql(&format!(
            "CREATE TABLE src (id int PRIMARY KEY, a boolean, b bigint, c float8, d numeric, e text, f bytea,
                               g date, h time, i timestamp, j timestamptz, k uuid, l json);
             CREATE TABLE back (LIKE src);
             INSERT INTO src VALUES {}",
            rows.join(",")
        ))
        .await;
    env.set_variable(
        "CHUNKLINE_SECRET_OTHER",
        reference_env.get_variable("CHUNKLINE_DATABASE_URL"),
    );
    reference_env
        .set_variable("CHUNKLINE_SECRET_OTHER", env.get_variable("CHUNKLINE_DATABASE_URL"));
    for (env, source_table, sink_table) in
        [(&env, "src", "there"), (&reference_env, "there", "back")]
    {
        env.write_job(&format!(
            "[[steps]]\nname = 'copy'\nsink = {{ type = 'sql', table = '{sink_table}' }}
             source = {{ type = 'sql', table = '{source_table}', key = 'id', url = '${{secrets.other}}' }}"
        ));
        env.run_job(&[]).await.assert_exit_code(0);
    }
    reference_env
        .assert_same_rows("SELECT back::text FROM back", "SELECT src::text FROM src")
        .await;
}

/// The crash leaves chunks that are planned but not published, so the resumed run must reread their items using only
/// the stored key bounds.
async fn bounds_cover_any_keys_once(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE src (word TEXT, n BIGINT); CREATE TABLE dst (word TEXT, n BIGINT)",
    )
    .await;
    let [actual_query, expected_query] = ["dst", "src"].map(|table| {
        format!("SELECT n || ':' || word AS item, n || ':' || word AS line FROM {table}")
    });
    for seed in 0..6 {
        println!("seed {seed}");
        let rng = &mut StdRng::seed_from_u64(seed);
        let generate_key = |rng: &mut StdRng| {
            let number = *[i64::MIN, i64::MAX, 0, generate_integer(rng)].choose(rng).unwrap();
            format!("({}, {number})", format_literal(&generate_text(rng, 0..3).into()))
        };
        let keys: BTreeSet<_> = (0..rng.random_range(1..300)).map(|_| generate_key(rng)).collect();
        let keys = Vec::from_iter(keys).join(",");
        env.execute_sql(&format!(
            "DELETE FROM src; DELETE FROM dst; INSERT INTO src VALUES {keys}"
        ))
        .await;
        env.write_job(&format!(
            "[[steps]]\nname = 'copy'\nchunk_size = {}\nsink = {{ type = 'sql', table = 'dst' }}
             source = {{ type = 'sql', table = 'src', key = {} }}",
            rng.random_range(1..20),
            ["['word', 'n']", "['n', 'word']"].choose(rng).unwrap(),
        ));
        let producer =
            env.start_run_with_crash_point("after-plan-write,after-plan-close", &["--again"]);
        producer.wait_for_exit().await.assert_crashed_at("after-plan");
        expire_heartbeats(&env).await;
        let run_id = env.run_job(&[]).await.assert_exit_code(0).run_id();
        Oracle::new(&actual_query, &expected_query).check_run(&env, &run_id).await;
    }
}
