//! The ledger's overhead per call to an API with no limit and no latency, with and without the response cache.

use chunkline_simulator::Behaviour;
use chunkline_tests::scoring::build_scoring_job;

use crate::api::{self, CALLS_PER_SECOND, CONSUMER_COUNT};
use crate::{Figure, Scale};

pub async fn run(scale: Scale) -> Vec<Figure> {
    let mut figures = Vec::new();
    for item_count in [100, scale.apply_to(50_000)] {
        let (env, simulator) =
            api::create_scoring_environment(item_count, CALLS_PER_SECOND, Behaviour::default())
                .await;
        let _consumers = env.start_consumers(CONSUMER_COUNT).await;
        let cases = [
            ("no cache", "", item_count),
            ("misses", "cache_ttl = '1h'", item_count),
            ("hits", "cache_ttl = '1h'", 0),
        ];
        for (case, api_settings, expected_call_count) in cases {
            // A distinct parameter value makes each case a new run.
            env.write_job(&format!(
                "params.case.default = '{case}'\n{}",
                build_scoring_job(&simulator.url(), api_settings, "")
            ));
            env.execute_sql("DELETE FROM scores").await;
            let initial_call_count = simulator.counts().calls;
            let seconds = api::time_checked_run(&env).await;
            assert_eq!(simulator.counts().calls - initial_call_count, expected_call_count);
            figures.push(Figure::new(format!("{item_count} items, {case}: seconds"), seconds));
        }
    }
    figures
}
