//! The token usage that a response reports, and its cost.

use chunkline_api_client::Answer;
use chunkline_job::Cost;
use serde::Deserialize;

use crate::options::Price;

const TOKENS_PER_PRICING_UNIT: f64 = 1e6;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct TokenCounts {
    pub input: u64,
    pub output: u64,
}

impl TokenCounts {
    pub fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }

    /// Returns the cost at `price`. Without a price, each token costs 1.
    pub fn to_cost(self, price: Option<Price>) -> Cost {
        Cost::ONE.scale(price.map_or(self.total() as f64, |price| {
            (self.input as f64 * price.input.0 + self.output as f64 * price.output.0)
                / TOKENS_PER_PRICING_UNIT
        }))
    }
}

/// The `usage` object of an OpenAI or Anthropic response.
#[derive(Deserialize)]
struct Usage {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    total_tokens: Option<u64>,
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
}

/// Returns the tokens that a chat call is charged for, or `None` if they are unknown.
pub fn read_chat_tokens(response: &Answer) -> Option<TokenCounts> {
    read_tokens(response, |usage| match usage.prompt_tokens {
        Some(input) => {
            // Some servers include reasoning tokens only in the total.
            let non_input_tokens = usage.total_tokens.map(|total| total.saturating_sub(input));
            Some(TokenCounts { input, output: usage.completion_tokens.max(non_input_tokens)? })
        }
        None => {
            let cached_counts = [usage.cache_creation_input_tokens, usage.cache_read_input_tokens];
            let input =
                cached_counts.into_iter().flatten().fold(usage.input_tokens?, u64::saturating_add);
            Some(TokenCounts { input, output: usage.output_tokens? })
        }
    })
}

/// Like [`read_chat_tokens`], for an embedding call.
pub fn read_embedding_tokens(response: &Answer) -> Option<TokenCounts> {
    read_tokens(response, |usage| {
        Some(TokenCounts { input: usage.total_tokens.max(usage.prompt_tokens)?, output: 0 })
    })
}

/// If the usage is missing or totals 0, returns zero tokens for an error response, which is not billed, and `None` for
/// a successful response. Every request has input tokens, so a reported total of 0 is a placeholder.
fn read_tokens(
    response: &Answer,
    convert_usage: fn(Usage) -> Option<TokenCounts>,
) -> Option<TokenCounts> {
    #[derive(Deserialize)]
    struct Body {
        usage: Usage,
    }
    let body = serde_json::from_slice::<Body>(&response.body).ok();
    let tokens = body.and_then(|body| convert_usage(body.usage));
    tokens
        .filter(|tokens| tokens.total() > 0)
        .or((!response.status.is_success()).then(TokenCounts::default))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_read_in_each_format_and_is_never_assumed_to_be_zero() {
        for (status, usage, expected) in [
            (
                200u16,
                r#""prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9"#,
                Some((7, 2)),
            ),
            (
                200,
                r#""prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 90"#,
                Some((7, 83)),
            ),
            (
                200,
                r#""input_tokens": 7, "output_tokens": 2, "cache_read_input_tokens": 30"#,
                Some((37, 2)),
            ),
            (200, r#""prompt_tokens": 0, "completion_tokens": 0"#, None),
            (200, r#""prompt_tokens": 7"#, None),
            (200, "", None),
            (429, "", Some((0, 0))),
        ] {
            let response = Answer {
                status: status.try_into().unwrap(),
                headers: Default::default(),
                body: format!(r#"{{"usage": {{{usage}}}}}"#).into(),
            };
            let expected = expected.map(|(input, output)| TokenCounts { input, output });
            assert_eq!(read_chat_tokens(&response), expected, "{usage}");
        }
    }
}
