//! Runs the public `Harness` on built-in processors. The `http` and `command` crates run it in their unit tests.

use std::assert_matches;

use chunkline::prelude::{Harness, Outcome, Registry, Type, Value};
use chunkline_simulator::{Behaviour, KEY, Simulator};

/// Processes three rows whose `id` is 2, 5 and 0.
async fn process_ids(harness: Harness, settings: &str) -> Vec<Outcome> {
    let rows = [2, 5, 0].map(|id| vec![Value::Integer(id)]);
    harness.process(settings, &[("id", Type::Integer)], rows.into()).await.unwrap()
}

#[tokio::test]
async fn the_map_processor_conforms() {
    let settings = "{ type = 'map', set = { quotient = '10 / id' } }";
    let outcomes = process_ids(Harness::new(Registry::default()), settings).await;
    let expected = [[2, 5], [5, 2]].map(|row| Outcome::Keep(row.map(Value::Integer).into()));
    assert_eq!(outcomes[..2], expected);
    assert_matches!(outcomes[2], Outcome::Reject(_));
}

#[tokio::test]
async fn the_filter_processor_conforms() {
    let settings = "{ type = 'filter', keep = '10 / id > 2' }";
    let outcomes = process_ids(Harness::new(Registry::default()), settings).await;
    assert_eq!(outcomes[..2], [Outcome::Keep(vec![2.into()]), Outcome::Skip]);
    assert_matches!(outcomes[2], Outcome::Reject(_));
}

#[tokio::test]
async fn the_lookup_processor_conforms() {
    let harness = Harness::new(Registry::default()).with_sql(
        "CREATE TABLE names (id INTEGER, name TEXT); INSERT INTO names VALUES (2, 'a'), (5, 'b'), (5, 'c')",
    );
    let settings =
        "{ type = 'lookup', table = 'names', on = { id = 'id' }, take = { name = 'name' } }";
    let outcomes = process_ids(harness, settings).await;
    assert_eq!(outcomes[0], Outcome::Keep(vec![2.into(), "a".into()]));
    assert_matches!(&outcomes[1..], [Outcome::Reject(_), Outcome::Reject(_)]);
}

#[tokio::test]
async fn a_lookup_with_a_default_conforms() {
    let harness = Harness::new(Registry::default())
        .with_sql("CREATE TABLE names (id INTEGER, name TEXT); INSERT INTO names VALUES (2, 'a'), (5, 'b'), (5, 'c')");
    let settings = "{ type = 'lookup', table = 'names', on.id = 'id', take = { name = 'name', copy = 'id' }, default.name = 'none' }";
    let rows = [2.into(), 5.into(), 0.into(), Value::Null].map(|id| vec![id]);
    let outcomes = harness.process(settings, &[("id", Type::Integer)], rows.into()).await.unwrap();
    assert_eq!(outcomes[0], Outcome::Keep(vec![2.into(), "a".into(), 2.into()]));
    assert_matches!(outcomes[1], Outcome::Reject(_));
    let expected =
        [0.into(), Value::Null].map(|id| Outcome::Keep(vec![id, "none".into(), Value::Null]));
    assert_eq!(outcomes[2..], expected);
}

#[tokio::test]
async fn the_validate_processor_conforms() {
    let settings = "{ type = 'validate', rules = { 'is zero' = 'nullif(id, 0) > 0', 'is large' = '10 / id > 2' } }";
    let outcomes = process_ids(Harness::new(Registry::default()), settings).await;
    let rejections = ["is large", "is zero"].map(|cause| Outcome::Reject(cause.into()));
    assert_eq!((&outcomes[0], &outcomes[1..]), (&Outcome::Keep(vec![2.into()]), &rejections[..]));
}

#[tokio::test]
async fn a_sink_group_conforms() {
    let harness = Harness::new(Registry::default())
        .with_sql("CREATE TABLE children (parent_id INTEGER, amount INTEGER CHECK (amount > 0))");
    let settings = "[{ type = 'sql', table = 'parents', returning.parent_id = 'id' }, { type = 'sql', table = 'children' }]";
    let rows = [2, 0, 5].map(|amount| vec![Value::Integer(amount)]);
    let outcomes =
        harness.write(settings, &[("amount", Type::Integer)], rows.into()).await.unwrap();
    assert_eq!(Vec::from_iter(outcomes.into_keys()), [1]);
}

#[tokio::test]
async fn the_kma_processor_conforms() {
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    let harness = Harness::new(Registry::default())
        .secret("key", KEY)
        .api("kma", &format!("base_url = '{}'", simulator.kma_url()));
    let settings =
        "{ type = 'kma_forecast', api = 'kma', key = '${secrets.key}', issue = '202610010500' }";
    let columns = [("nx", Type::Integer), ("ny", Type::Integer)];
    // The second cell is outside the grid.
    let rows = [[60, 127], [0, 127]].map(|cell| cell.map(Value::Integer).to_vec());
    let outcomes = harness.process(settings, &columns, rows.into()).await.unwrap();
    assert_matches!(&outcomes[..], [Outcome::Expand(rows), Outcome::Reject(_)] if rows.len() > 24);
    assert_eq!(simulator.counts().calls, 1);
}
