//! One cell's forecast, assembled from its pages and checked for completeness.

use std::collections::BTreeMap;

use chrono::NaiveDateTime;
use chunkline_api_client::classifier::format_excerpt;
use chunkline_api_client::{Answer, Trouble};
use chunkline_core::item::{Column, Columns, Row, Type, Value};

use crate::category::{CATEGORIES, ParsedValue};
use crate::envelope::{self, Body, Entry};
use crate::grid::Cell;
use crate::issue::{Issue, convert_kst_to_utc, parse_date_time};

/// The requested page size: nearly twice the row count of the largest forecast, so that a cell needs one call.
const ROWS_PER_PAGE: usize = 2000;

/// If the first page has fewer rows than requested, its row count is treated as the server's page size limit, and used
/// for the remaining pages. Below this minimum, the page is retried instead, unless its `numOfRows` confirms the limit,
/// because one cell could otherwise need hundreds of calls.
const MIN_PAGE_SIZE: usize = 50;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Page {
    pub number: usize,
    pub size: usize,
}

#[derive(Debug, Clone)]
pub struct Forecast {
    pub cell: Cell,
    issue: Issue,
    min_rows: usize,
    /// The first page's `totalCount`, once that page is read.
    total_count: Option<usize>,
    received_count: usize,
    page_size: usize,
    values_by_time: BTreeMap<NaiveDateTime, [Option<ParsedValue>; CATEGORIES.len()]>,
}

pub fn build_columns() -> Columns {
    let key_columns = [
        ("nx", Type::Integer),
        ("ny", Type::Integer),
        ("forecast_at", Type::Instant),
        ("issued_at", Type::Instant),
    ];
    let value_columns = CATEGORIES
        .iter()
        .flat_map(|category| category.columns.iter().copied().zip(category.format.column_types()));
    key_columns
        .into_iter()
        .chain(value_columns)
        .map(|(name, kind)| Column::new(name, kind))
        .collect()
}

impl Forecast {
    pub fn new(cell: Cell, issue: Issue, min_rows: usize) -> Self {
        let values_by_time = BTreeMap::new();
        Self {
            cell,
            issue,
            min_rows,
            total_count: None,
            received_count: 0,
            page_size: ROWS_PER_PAGE,
            values_by_time,
        }
    }

    pub fn next_page(&self) -> Option<Page> {
        let page = Page { number: self.received_count / self.page_size + 1, size: self.page_size };
        (self.total_count != Some(self.received_count)).then_some(page)
    }

    /// Returns this forecast with its next page added, if `response` contains that complete page.
    pub fn with_page(&self, response: &Answer) -> Result<Self, Trouble> {
        if response.status == reqwest::StatusCode::NO_CONTENT {
            return Ok(Self {
                total_count: Some(0),
                ..Self::new(self.cell, self.issue, self.min_rows)
            });
        }
        let text = String::from_utf8_lossy(&response.body);
        let page = envelope::parse_page(response, &text)?;
        let mut forecast = self.clone();
        forecast.record_page_counts(&page)?;
        let (date, time) = self.issue.format_base_date_time();
        for entry in &page.items {
            let cell = Cell { nx: entry.nx, ny: entry.ny };
            if (cell, entry.base_date, entry.base_time) != (self.cell, &date, &time) {
                let issue = format_excerpt(&format!("{}{}", entry.base_date, entry.base_time));
                return Err(Trouble::Passing(format!(
                    "KMA returned data for another cell or issue: ({}, {}) of {issue}",
                    cell.nx, cell.ny
                )));
            }
            forecast.add_entry(entry)?;
        }
        Ok(forecast)
    }

    fn record_page_counts(&mut self, page: &Body<Vec<Entry<'_>>>) -> Result<(), Trouble> {
        let (row_count, total) = (page.items.len(), page.total_count);
        if total < self.min_rows {
            return Err(Trouble::NotYet(format!(
                "KMA has {total} of the issue's {} rows so far; \
                 if its issues have become shorter, set `min_rows`",
                self.min_rows
            )));
        }
        let is_page_size_limit =
            row_count >= MIN_PAGE_SIZE || (row_count > 0 && page.num_of_rows == Some(row_count));
        if self.total_count.is_none() && is_page_size_limit {
            self.page_size = row_count;
        }
        let first_total = *self.total_count.get_or_insert(total);
        if total != first_total {
            return Err(Trouble::Passing(format!(
                "KMA's totalCount changed from {first_total} to {total} between pages"
            )));
        }
        let expected_row_count = self.page_size.min(total - self.received_count);
        if row_count != expected_row_count {
            return Err(Trouble::Passing(format!(
                "KMA sent {row_count} rows where {expected_row_count} were expected"
            )));
        }
        self.received_count += row_count;
        Ok(())
    }

    fn add_entry(&mut self, entry: &Entry<'_>) -> Result<(), Trouble> {
        let Some(index) = CATEGORIES.iter().position(|candidate| candidate.code == entry.category)
        else {
            return Ok(());
        };
        let format_error = |reason: &str| {
            let Entry { category, fcst_date, fcst_time, .. } = entry;
            let description = format!("{category} `{}` for {fcst_date} {fcst_time}", entry.value());
            format!("KMA sent {}, {reason}", format_excerpt(&description))
        };
        let time = parse_date_time(entry.fcst_date, entry.fcst_time)
            .ok_or_else(|| Trouble::Item(format_error("which is not a time")))?;
        let is_class_code = self.issue.has_class_codes_at(time);
        let parsed_value = CATEGORIES[index].format.parse_value(entry.value(), is_class_code);
        let parsed_value = parsed_value
            .ok_or_else(|| Trouble::Item(format_error("which has an unrecognized format")))?;
        // The row count is correct, so a duplicate row means that another row is missing.
        match self.values_by_time.entry(time).or_default()[index].replace(parsed_value) {
            Some(_) => Err(Trouble::Passing(format_error("which it had sent already"))),
            None => Ok(()),
        }
    }

    pub fn into_rows(self) -> Vec<Row> {
        let (Cell { nx, ny }, issued_at) = (self.cell, convert_kst_to_utc(self.issue.issued_at));
        let column_count = build_columns().len();
        let rows = self.values_by_time.into_iter().map(|(time, parsed_values)| {
            let mut row = Vec::with_capacity(column_count);
            row.extend([
                Value::from(nx),
                ny.into(),
                convert_kst_to_utc(time).into(),
                issued_at.into(),
            ]);
            for (category, parsed_value) in CATEGORIES.iter().zip(parsed_values) {
                row.extend(
                    parsed_value.unwrap_or_default().into_iter().take(category.columns.len()),
                );
            }
            row
        });
        rows.collect()
    }
}
