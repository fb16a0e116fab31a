//! The request and response formats of OpenAI's chat completions and Anthropic's messages.

use chunkline_api_client::classifier::format_excerpt;
use chunkline_api_client::{Answer, Trouble};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value as Json, json};

/// The finish reasons of a complete response. Only third-party compatible servers send `eos` and `eos_token`.
const COMPLETE_REASONS: [&str; 5] = ["stop", "end_turn", "stop_sequence", "eos", "eos_token"];

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    /// OpenAI's chat completions, or a compatible server.
    #[default]
    Openai,
    /// Anthropic's messages.
    Anthropic,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MaxTokensField {
    /// The default, which OpenAI's reasoning models require.
    #[default]
    MaxCompletionTokens,
    /// The older name, which is the only one that some compatible servers read.
    MaxTokens,
}

/// The members of a request that are the same for every item.
pub struct RequestParameters {
    pub max_output_tokens: u32,
    pub max_tokens_field: MaxTokensField,
    pub temperature: Option<f64>,
    pub schema: Option<Json>,
}

impl Provider {
    pub fn get_path(self) -> &'static str {
        match self {
            Self::Openai => "chat/completions",
            Self::Anthropic => "messages",
        }
    }

    pub fn list_headers(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Openai => &[],
            Self::Anthropic => &[("anthropic-version", "2023-06-01")],
        }
    }

    /// Returns the default of `overhead_tokens`. It covers a chat template with a short default system prompt, and the
    /// instructions that Anthropic adds for structured output.
    pub fn get_overhead_tokens(self) -> u32 {
        match self {
            Self::Openai => 64,
            Self::Anthropic => 512,
        }
    }

    /// Adds the prompts and `parameters` to `body`, a JSON object.
    pub fn fill_body(
        self,
        body: &mut Json,
        system: Option<String>,
        prompt: String,
        parameters: &RequestParameters,
    ) {
        let mut messages = vec![json!({ "role": "user", "content": prompt })];
        match (self, system) {
            (_, None) => {}
            (Self::Openai, Some(text)) => {
                messages.insert(0, json!({ "role": "system", "content": text }));
            }
            (Self::Anthropic, Some(text)) => body["system"] = text.into(),
        }
        body["messages"] = messages.into();
        let max_tokens_key = match (self, parameters.max_tokens_field) {
            (Self::Openai, MaxTokensField::MaxCompletionTokens) => "max_completion_tokens",
            _ => "max_tokens",
        };
        body[max_tokens_key] = parameters.max_output_tokens.into();
        if let Some(temperature) = parameters.temperature {
            body["temperature"] = temperature.into();
        }
        match (self, &parameters.schema) {
            (_, None) => {}
            (Self::Openai, Some(schema)) => {
                let format = json!({ "name": "output", "strict": true, "schema": schema });
                body["response_format"] = json!({ "type": "json_schema", "json_schema": format });
            }
            (Self::Anthropic, Some(schema)) => {
                body["output_config"]["format"] =
                    json!({ "type": "json_schema", "schema": schema });
            }
        }
    }

    /// Returns the text of `response`. Fails with `Trouble::Item` if the output is incomplete, refused or empty.
    pub fn read_text(self, response: &Answer) -> Result<String, Trouble> {
        let body: Json = response.json()?;
        let (text, finish_reason, refusal) = match self {
            Self::Openai => {
                let choice = &body["choices"][0];
                let text = choice["message"]["content"].as_str().unwrap_or_default().to_owned();
                (text, &choice["finish_reason"], choice["message"]["refusal"].as_str())
            }
            Self::Anthropic => {
                let blocks = body["content"].as_array().into_iter().flatten();
                let text_blocks = blocks.filter(|block| block["type"] == "text");
                let text = text_blocks.filter_map(|block| block["text"].as_str()).collect();
                (text, &body["stop_reason"], None)
            }
        };
        let cause = match (finish_reason.as_str(), refusal.filter(|refusal| !refusal.is_empty())) {
            (_, Some(refusal)) => format!("the model refused: {}", format_excerpt(refusal)),
            (Some(reason @ ("refusal" | "content_filter")), _) => {
                format!("the model refused (`{reason}`): {}", format_excerpt(&text))
            }
            (Some("length" | "max_tokens"), _) => {
                format!(
                    "the output was truncated; raise `max_output_tokens`: {}",
                    format_excerpt(&text)
                )
            }
            (Some(reason), _) if !COMPLETE_REASONS.contains(&reason) => {
                format!(
                    "the output is incomplete (`{}`): {}",
                    format_excerpt(reason),
                    format_excerpt(&text)
                )
            }
            _ if text.trim().is_empty() => {
                format!("the response has no output: {}", format_excerpt(&body.to_string()))
            }
            _ => return Ok(text),
        };
        Err(Trouble::Item(cause))
    }
}
