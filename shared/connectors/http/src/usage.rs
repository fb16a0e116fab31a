//! `usage`: the cost of a call, as reported in its response.

use chunkline_api_client::Answer;
use chunkline_api_client::classifier::parse_body;
use chunkline_job::Cost;

use crate::json::{Node, Path};

pub type UsageReader = dyn Fn(&Answer) -> Option<Cost> + Send + Sync;

pub fn build_usage_reader(path: Option<Path>) -> Box<UsageReader> {
    Box::new(move |response| read_usage(path.as_ref()?, response))
}

/// Returns the sum of the numbers at `path`. If there are none, returns 0 for an error response, and `None` for a 2xx
/// response, so that the call is charged its estimated cost.
fn read_usage(path: &Path, response: &Answer) -> Option<Cost> {
    let read_sum = || {
        let (tree, text) = parse_body(response, &[]).ok()?;
        let root = Node::new(&tree, &text);
        // The quotes are trimmed because a number that was converted from XML is a JSON string.
        let costs = root
            .select(path)?
            .into_iter()
            .map(|node| Cost::from_f64(node.text.trim_matches('"').parse().ok()?));
        costs.reduce(|sum, cost| Some(sum? + cost?))?
    };
    read_sum().or((!response.status.is_success()).then(Cost::default))
}
