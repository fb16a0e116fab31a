//! An `llm` job under a tokens-per-minute limit, either declared in the job or learned from response headers.

use chunkline_simulator::{Behaviour, LimiterKind, TokenCounts};
use chunkline_tests::scoring::build_latency_behaviour;
use chunkline_tests::tickets::{
    LABEL_OUTPUT, assert_labelled, build_labelling_job, start_llm_simulator,
};
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

use crate::api::{self, CONSUMER_COUNT};
use crate::{Figure, Scale};

const TOKENS_PER_MINUTE: u64 = 60_000;

/// A call uses about 90 tokens.
const CALLS_PER_MINUTE: u64 = TOKENS_PER_MINUTE / 90;

pub async fn run(scale: Scale) -> Vec<Figure> {
    let ticket_count = CALLS_PER_MINUTE * (1 + scale.apply_to(2));
    let (declared, learned) = tokio::join!(
        measure_case("declared", true, ticket_count),
        measure_case("from headers", false, ticket_count)
    );
    declared.into_iter().chain(learned).collect()
}

async fn measure_case(case: &str, is_declared: bool, ticket_count: u64) -> [Figure; 2] {
    let behaviour = Behaviour {
        limiter: LimiterKind::TokenBucket,
        token_limit: Some(TOKENS_PER_MINUTE),
        ..build_latency_behaviour(300)
    };
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    let simulator = start_llm_simulator(&mut env, ticket_count, behaviour).await;
    let api_settings =
        if is_declared { format!("cost_rate = '{TOKENS_PER_MINUTE}/min'") } else { String::new() };
    env.write_job(&build_labelling_job(&simulator, "openai", &api_settings, LABEL_OUTPUT));
    let _consumers = env.start_consumers(CONSUMER_COUNT).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_labelled(&env, "true").await;

    let counts = simulator.counts();
    let TokenCounts { input, output } = counts.tokens;
    // Without a declared limit, the first minute's tokens are used at once, so they are excluded.
    let paced_tokens = input + output - if is_declared { 0 } else { TOKENS_PER_MINUTE };
    let minutes = api::get_call_span_seconds(&simulator) / 60.0;
    let utilization = paced_tokens as f64 / minutes / TOKENS_PER_MINUTE as f64;
    let rejected_fraction = counts.rejected.total() as f64 / counts.calls as f64;
    [
        Figure::new(format!("{case}: % of the token limit"), 100.0 * utilization).at_least(90.0),
        Figure::new(format!("{case}: % of calls rejected"), 100.0 * rejected_fraction).at_most(1.0),
    ]
}
