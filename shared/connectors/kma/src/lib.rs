//! `kma_forecast`: expands a cell of KMA's grid to one row for each time in its short-term forecast.

mod category;
mod envelope;
mod errors;
mod forecast;
mod grid;
mod issue;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use async_trait::async_trait;
use chunkline_api_client::encoding::{self, percent_encode};
use chunkline_api_client::{Answer, Calls, Request};
use chunkline_connector::Connectors;
use chunkline_connector::processor::ProcessorType;
use chunkline_connector::processor::{
    Context, FieldOrigin, Outcome, Processor, Setup, collect_outcomes,
};
use chunkline_core::error::{Class, Error, Result};
use chunkline_core::item::{Columns, Row};
use chunkline_job::{Api, Count, Spanned, Template, TemplateSegment};
use futures::future::join_all;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;

use forecast::{Forecast, Page};
use grid::{Cell, LocationFields};
use issue::Issue;

/// Adds the `kma_forecast` processor.
pub fn register(connectors: Connectors) -> Connectors {
    connectors.with_processor(
        "kma_forecast",
        ProcessorType::from_sync_builder::<Options>(build_processor),
    )
}

/// Expands a location to one row for each time in the Korea Meteorological Administration's forecast.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Options {
    /// The name of an [apis.NAME] table.
    api: Spanned<String>,
    /// The API's key, as `${secrets.NAME}`.
    key: Template,
    /// The forecast's issue time: YYYYMMDDHHMM in KST.
    #[schemars(with = "String")]
    issue: Issue,
    /// The minimum `totalCount` of a complete response.
    min_rows: Option<Count>,
}

struct KmaForecast {
    api: Api,
    /// The percent-encoded query parameter (`name=value`) that contains the API key.
    credential: String,
    issue: Issue,
    min_rows: usize,
    location_fields: LocationFields,
    /// The forecast's columns, followed by the `kept_fields`.
    columns: Columns,
    /// The indexes of the input fields whose names are not those of forecast columns.
    kept_fields: Vec<usize>,
}

fn build_processor(setup: &Setup<'_>) -> Result<Box<dyn Processor>> {
    Ok(Box::new(KmaForecast::new(setup)?))
}

impl KmaForecast {
    fn new(setup: &Setup<'_>) -> Result<Self> {
        let Options { api, key, issue, min_rows } = setup.settings.parse()?;
        let api = setup.job.api(&api)?.clone();
        let [TemplateSegment::Secret(secret)] = &key.0[..] else {
            return Err(setup.settings.table_error(
                "write `key` as \"${secrets.NAME}\": a job's text and parameters are stored in the ledger",
            ));
        };
        let mut columns = forecast::build_columns();
        let is_kept = |field: &usize| {
            !columns.names().any(|name| name.eq_ignore_ascii_case(&setup.input[*field].name))
        };
        let kept_fields: Vec<usize> = (0..setup.input.len()).filter(is_kept).collect();
        columns.0.extend(kept_fields.iter().map(|field| setup.input[*field].clone()));
        Ok(Self {
            location_fields: LocationFields::from_columns(setup.input)
                .map_err(|error| setup.settings.table_error(error))?,
            credential: format_credential(&api, setup.secrets.get(secret)?.expose()),
            api,
            issue,
            min_rows: min_rows.map_or(issue.expected_row_count(), |count| count.0 as usize),
            columns,
            kept_fields,
        })
    }

    fn count_forecast_columns(&self) -> usize {
        self.columns.len() - self.kept_fields.len()
    }

    /// Returns each of `forecast_rows` with the kept fields of `input`.
    fn append_kept_fields(&self, forecast_rows: &[Row], input: &Row) -> Vec<Row> {
        let kept_values = self.kept_fields.iter().map(|field| &input[*field]);
        forecast_rows
            .iter()
            .map(|row| row.iter().chain(kept_values.clone()).cloned().collect())
            .collect()
    }

    /// Returns an empty forecast for `cell`, with no pages read.
    fn create_forecast(&self, cell: Cell) -> Forecast {
        Forecast::new(cell, self.issue, self.min_rows)
    }

    fn build_request(
        &self,
        id: u128,
        Cell { nx, ny }: Cell,
        Page { number, size }: Page,
    ) -> Request {
        let (date, time) = self.issue.format_base_date_time();
        let query = format!(
            "{}&pageNo={number}&numOfRows={size}&dataType=JSON\
             &base_date={date}&base_time={time}&nx={nx}&ny={ny}",
            self.credential
        );
        Request::from_url(id, encoding::build_url(&self.api, "getVilageFcst", &query))
    }

    async fn fetch_forecast(
        &self,
        cell: Cell,
        row_ids: &[u128],
        calls: &Calls,
    ) -> Result<Vec<Row>> {
        let mut forecast = self.create_forecast(cell);
        while let Some(page) = forecast.next_page() {
            let request = self.build_request(row_ids[0], forecast.cell, page);
            let read_page = |response: &Answer| forecast.with_page(response);
            forecast = calls.call_for_rows(&self.api, request, &row_ids[1..], read_page).await?;
        }
        Ok(forecast.into_rows())
    }
}

#[async_trait]
impl Processor for KmaForecast {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn api(&self) -> Option<&Api> {
        Some(&self.api)
    }

    fn is_idempotent(&self) -> bool {
        true
    }

    fn get_field_origin(&self, field: usize) -> Option<FieldOrigin> {
        let kept_index = field.checked_sub(self.count_forecast_columns())?;
        Some(FieldOrigin::Input(self.kept_fields[kept_index]))
    }

    /// The `kept_fields` are optional, so that a table with only the forecast's columns is a valid sink.
    fn list_optional_fields(&self) -> Vec<usize> {
        (self.count_forecast_columns()..self.columns.len()).collect()
    }

    async fn process(&self, rows: Vec<Row>, context: Context<'_>) -> Result<Vec<Outcome>> {
        let cells = Vec::from_iter(rows.iter().map(|row| self.location_fields.get_cell(row)));
        // Rows of one cell share one call.
        let mut row_ids_by_cell = BTreeMap::<Cell, Vec<u128>>::new();
        for (cell, id) in cells.iter().zip(context.row_ids) {
            if let Ok(cell) = cell {
                row_ids_by_cell.entry(*cell).or_default().push(*id);
            }
        }
        let calls = context.calls()?;
        let fetch_cell = async |(cell, row_ids): (&Cell, &Vec<u128>)| {
            let forecast = self.fetch_forecast(*cell, row_ids, calls).await;
            let has_failed = forecast.as_ref().is_err_and(|error| error.class() == Class::Item);
            row_ids.iter().for_each(|row_id| calls.items.finish_row(*row_id, has_failed));
            forecast
        };
        let forecast_results = join_all(row_ids_by_cell.iter().map(fetch_cell)).await;
        let forecasts = BTreeMap::from_iter(row_ids_by_cell.into_keys().zip(forecast_results));
        collect_outcomes(cells.into_iter().zip(&rows).map(|(cell, row)| {
            let forecast_rows = forecasts[&cell?].as_ref().map_err(Error::clone)?;
            Ok(Outcome::Expand(self.append_kept_fields(forecast_rows, row)))
        }))
    }
}

/// Returns the query parameter for `key`. The portal displays each key both raw and percent-encoded; either form must
/// be sent encoded exactly once.
fn format_credential(api: &Api, key: &str) -> String {
    let is_apihub = api.base_url.host_str() == Some("apihub.kma.go.kr")
        || api.base_url.path().contains("/api/typ02/");
    let name = if is_apihub { "authKey" } else { "serviceKey" };
    format!("{name}={}", percent_encode(&percent_decode_str(key).decode_utf8_lossy()))
}
