//! The `llm` processor.

use async_trait::async_trait;
use chunkline_api_client::classifier::format_excerpt;
use chunkline_api_client::{Answer, Call, Calls, Request, Trouble};
use chunkline_connector::processor::{Context, FieldOrigin, Outcome, Processor, Setup};
use chunkline_core::error::Result;
use chunkline_core::item::{Column, Columns, Row, Type, Value};
use chunkline_job::{Api, Ordered};

use crate::endpoint::{Endpoint, EndpointSettings, add_column};
use crate::options::ChatOptions;
use crate::output::{self, Field};
use crate::prompt::Prompt;
use crate::provider::{Provider, RequestParameters};
use crate::usage::{TokenCounts, read_chat_tokens};

const DEFAULT_MAX_OUTPUT_TOKENS: u32 = 1024;

/// Each attempt is billed, and a fourth attempt rarely succeeds after three invalid outputs.
const DEFAULT_OUTPUT_ATTEMPTS: u32 = 3;

struct Chat {
    endpoint: Endpoint,
    provider: Provider,
    system_prompt: Option<Prompt>,
    prompt: Prompt,
    parameters: RequestParameters,
    /// An upper bound on the input tokens other than the prompts: provider overhead, output schema and base body.
    fixed_input_tokens: usize,
    /// `None` for a response in plain text.
    output: Option<Ordered<Field>>,
    output_attempts: u32,
    columns: Columns,
    /// The index in `columns` of each value of a response.
    output_indexes: Vec<usize>,
    request_field_indexes: Vec<usize>,
}

pub fn build_processor(setup: &Setup<'_>) -> Result<Box<dyn Processor>> {
    let options: ChatOptions = setup.settings.parse()?;
    let provider = options.provider;
    if let (Provider::Anthropic, Some(setting)) = (provider, &options.max_tokens_field) {
        return Err(setup.settings.error(setting, "this applies only to the provider `openai`"));
    }
    let settings = EndpointSettings {
        api: &options.api,
        provider,
        path: provider.get_path(),
        model: &options.model,
        headers: &options.headers,
        extra_body: &options.extra_body,
        price: options.price,
        read_tokens: read_chat_tokens,
    };
    let endpoint = Endpoint::new(settings, setup)?;
    let (columns, output_indexes) = build_columns(&options, setup)?;
    let output = options.output.map(|output| output.into_inner());
    let parameters = RequestParameters {
        max_output_tokens: options.max_output_tokens.map_or(DEFAULT_MAX_OUTPUT_TOKENS, |max| max.0),
        max_tokens_field: options.max_tokens_field.map_or_default(|field| field.into_inner()),
        temperature: options.temperature.map(|temperature| temperature.0),
        schema: output.as_ref().map(output::build_object_schema),
    };
    let overhead_tokens =
        options.overhead_tokens.map_or(provider.get_overhead_tokens(), |count| count.0);
    let schema_bytes = parameters.schema.as_ref().map_or(0, |schema| schema.to_string().len());
    Ok(Box::new(Chat {
        fixed_input_tokens: overhead_tokens as usize + schema_bytes + endpoint.count_base_bytes(),
        endpoint,
        provider,
        system_prompt: options.system.map(|system| Prompt::new(&system, setup)).transpose()?,
        prompt: Prompt::new(&options.prompt, setup)?,
        parameters,
        output,
        output_attempts: options.output_attempts.map_or(DEFAULT_OUTPUT_ATTEMPTS, |count| count.0),
        columns,
        output_indexes,
        request_field_indexes: setup.settings.list_item_field_indexes(setup.input)?,
    }))
}

/// Returns the output columns, and the indexes of those that a response sets.
fn build_columns(options: &ChatOptions, setup: &Setup<'_>) -> Result<(Columns, Vec<usize>)> {
    let Some(output) = &options.output else {
        let column = Column::new("response", Type::Text);
        let (columns, index) = add_column(options.field.as_ref(), column, setup)?;
        return Ok((columns, vec![index]));
    };
    if let Some(field) = &options.field {
        return Err(setup.settings.error(field, "`field` applies only without `output`"));
    }
    let fields = output.get_ref();
    if fields.0.is_empty() {
        return Err(setup.settings.error(output, "`output` needs at least one field"));
    }
    output::validate_fields(fields, setup.settings)?;
    setup.extend_columns(
        fields.0.iter().map(|(name, field)| (name, field.to_column(name.get_ref()))),
    )
}

impl Chat {
    /// Returns the request for `row`, and an upper bound on its token counts. The byte count of the prompts bounds
    /// their token count, because a token is at least one byte.
    fn build_request(&self, row: &Row, row_id: u128) -> Result<(Request, TokenCounts)> {
        let system = self.system_prompt.as_ref().map(|system| system.render(row)).transpose()?;
        let prompt = self.prompt.render_non_empty(row)?;
        let prompt_bytes = system.as_ref().map_or(0, String::len) + prompt.len();
        let max_tokens = TokenCounts {
            input: (self.fixed_input_tokens + prompt_bytes) as u64,
            output: self.parameters.max_output_tokens.into(),
        };
        let mut body = self.endpoint.create_body();
        self.provider.fill_body(&mut body, system, prompt, &self.parameters);
        Ok((self.endpoint.build_request(row_id, body.to_string(), max_tokens), max_tokens))
    }

    fn read_values(&self, response: &Answer) -> Result<Vec<Value>, Trouble> {
        let text = self.provider.read_text(response)?;
        let Some(fields) = &self.output else { return Ok(vec![text.into()]) };
        output::parse_object(fields, &text).map_err(|error| {
            Trouble::Item(format!("the output is invalid ({error}): {}", format_excerpt(&text)))
        })
    }

    async fn process_row(&self, mut row: Row, row_id: u128, calls: &Calls) -> Result<Outcome> {
        let (request, max_tokens) = self.build_request(&row, row_id)?;
        let read_values = |response: &_| self.read_values(response);
        let call = Call {
            max_parse_attempts: self.output_attempts,
            ..self.endpoint.build_call(request, max_tokens, vec![row_id], &read_values)
        };
        let values = calls.execute(&call).await.value?;
        row.resize(self.columns.len(), Value::Null);
        self.output_indexes.iter().zip(values).for_each(|(index, value)| row[*index] = value);
        Ok(Outcome::Keep(row))
    }
}

#[async_trait]
impl Processor for Chat {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn api(&self) -> Option<&Api> {
        Some(&self.endpoint.api)
    }

    fn is_idempotent(&self) -> bool {
        true
    }

    fn get_field_origin(&self, field: usize) -> Option<FieldOrigin> {
        self.output_indexes.contains(&field).then_some(FieldOrigin::Computed)
    }

    fn list_set_fields(&self) -> Option<Vec<usize>> {
        Some(self.output_indexes.clone())
    }

    fn list_request_fields(&self) -> Option<Vec<usize>> {
        Some(self.request_field_indexes.clone())
    }

    fn preview_request(&self, row: &Row) -> Option<Result<Request>> {
        Some(self.build_request(row, 0).map(|(request, _)| request))
    }

    fn max_paid_attempts(&self) -> Option<u32> {
        self.endpoint.price.map(|_| self.output_attempts)
    }

    async fn process(&self, rows: Vec<Row>, context: Context<'_>) -> Result<Vec<Outcome>> {
        let calls = context.calls()?;
        context.each(rows, |row, row_id| self.process_row(row, row_id, calls)).await
    }
}
