//! The job-file settings of `llm` and `embedding`.

use chunkline_job::{Count, Number, Ordered, Spanned, Template};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::output::Field;
use crate::provider::{MaxTokensField, Provider};

/// The dimension limit of pgvector's `vector` type.
const MAX_DIMENSIONS: u32 = 16_000;

/// One call to a language model for each item.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ChatOptions {
    /// The name of an [apis.NAME] table.
    pub api: Spanned<String>,
    /// The request format. The default is "openai", which also covers compatible servers.
    #[serde(default)]
    pub provider: Provider,
    /// The model's name at the provider.
    pub model: String,
    /// The system prompt.
    pub system: Option<Spanned<Template>>,
    /// The user message. `${item.FIELD}` inserts a field.
    pub prompt: Spanned<Template>,
    /// `field = type`: the fields that the model must return. They also become columns of a created table.
    pub output: Option<Spanned<Ordered<Field>>>,
    /// Without `output`, the field that receives the text of the response. The default is "response".
    pub field: Option<Spanned<String>>,
    /// The limit on a response's tokens, including reasoning. The default is 1024.
    pub max_output_tokens: Option<Count>,
    /// The name under which an OpenAI-compatible server takes `max_output_tokens`.
    pub max_tokens_field: Option<Spanned<MaxTokensField>>,
    /// The most input tokens that the server adds to the prompts. The default is 64, or 512 for Anthropic.
    pub overhead_tokens: Option<Count>,
    /// The sampling temperature. The default is the server's.
    pub temperature: Option<Number>,
    /// How many truncated, refused or invalid responses fail an item. The default is 3.
    pub output_attempts: Option<Count>,
    /// The price of a million tokens, which `budget.cost` requires.
    pub price: Option<Price>,
    /// Additional request headers.
    #[serde(default)]
    pub headers: Ordered<Spanned<Template>>,
    /// Additional members of the request body, such as `reasoning_effort`.
    #[serde(default)]
    pub extra_body: Ordered<serde_json::Value>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { input = 0.4, output = 1.6 }")]
pub struct Price {
    /// The price of a million input tokens.
    pub input: Number,
    /// The price of a million output tokens.
    pub output: Number,
}

/// An embedding for each item, from an OpenAI-compatible server.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EmbeddingOptions {
    /// The name of an [apis.NAME] table.
    pub api: Spanned<String>,
    /// The model's name at the provider.
    pub model: String,
    /// The text to embed. `${item.FIELD}` inserts a field.
    pub input: Spanned<Template>,
    /// The length of the model's vectors.
    #[serde(deserialize_with = "Count::up_to::<MAX_DIMENSIONS, _>")]
    pub dimensions: Count,
    /// The field that receives the vector. The default is "embedding".
    pub field: Option<Spanned<String>>,
    /// The maximum number of items per call. The default is 64.
    pub batch_size: Option<Count>,
    /// The price of a million tokens, which `budget.cost` requires.
    pub price: Option<EmbeddingPrice>,
    /// Additional request headers.
    #[serde(default)]
    pub headers: Ordered<Spanned<Template>>,
    /// Additional members of the request body, such as `dimensions` for a model that can shorten its vectors.
    #[serde(default)]
    pub extra_body: Ordered<serde_json::Value>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { input = 0.02 }")]
pub struct EmbeddingPrice {
    /// The price of a million input tokens.
    pub input: Number,
}
