//! The number of calls that are made with an invalid API key before the run fails.

use chunkline_simulator::Behaviour;

use crate::Figure;
use crate::api::{self, CALLS_PER_SECOND, CONSUMER_COUNT};

pub async fn run() -> Vec<Figure> {
    let behaviour = Behaviour { key: "another key".to_owned(), ..Behaviour::default() };
    let (env, simulator) = api::create_scoring_environment(1000, CALLS_PER_SECOND, behaviour).await;
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    env.run_job(&[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("check the key")
        .assert_item_counts([0, 0, 0]);
    assert_eq!(env.count_rows("scores").await, 0);
    let call_count = simulator.counts().calls as f64;
    vec![Figure::new("calls before the run fails with a key error", call_count).at_most(5.0)]
}
