use std::assert_matches;

use chunkline::prelude::*;
use chunkline_simulator::{Behaviour, KEY, Simulator};

use crate::registry;

#[tokio::test]
async fn numbers_count_from_one() {
    let items = Harness::new(registry()).read("{ type = 'numbers', up_to = 2500 }").await.unwrap();
    assert_eq!(items.len(), 2500);
    assert_eq!(items[0].row, Ok(vec![1.into()]));
}

#[tokio::test]
async fn a_score_keeps_filters_or_fails_its_item() {
    let api = Simulator::start(Behaviour::default()).await.unwrap();
    let harness = Harness::new(registry())
        .secret("scoring_key", KEY)
        .api("scoring", &format!("base_url = '{}'", api.url()));
    let settings = "{ type = 'score', api = 'scoring', least = 50 }";
    let rows = vec![vec![2.into()], vec![1.into()], vec![Value::Null]];

    let outcomes = harness.process(settings, &[("id", Type::Integer)], rows).await.unwrap();
    assert_eq!(outcomes[..2], [Outcome::Keep(vec![2.into(), 74.into()]), Outcome::Skip]);
    assert_matches!(&outcomes[2], Outcome::Reject(cause) if cause.contains("HTTP 404"));
}

#[tokio::test]
async fn every_page_of_tickets_is_read() {
    let api = Simulator::start(Behaviour::default()).await.unwrap();
    let harness = Harness::new(registry())
        .secret("crm_key", KEY)
        .api("crm", &format!("base_url = '{}'", api.url()));
    let items = harness.read("{ type = 'tickets', api = 'crm' }").await.unwrap();
    assert_eq!((items.len(), api.counts().calls), (1000, 10));
}
