//! Converts a response to an outcome for each row of its batch.

use std::borrow::Cow;

use chunkline_api_client::classifier::{
    classify_failure, format_excerpt, is_error_envelope, parse_body,
};
use chunkline_api_client::{Answer, Trouble};
use chunkline_connector::processor::{Outcome, Setup};
use chunkline_core::error::{Error, Result, format_name_suggestion};
use chunkline_core::item::{Column, Columns, Row, Type, Value};
use chunkline_core::secret::EchoMask;
use itertools::{Itertools, chain};
use reqwest::StatusCode;
use serde::de::DeserializeOwned;

use crate::json::{Node, Path};
use crate::options::{Batch, Options};
use crate::raw_json::RawNode;

pub struct ResponseReader {
    pub columns: Columns,
    /// Each selector, paired with the index of its output column.
    set_selectors: Vec<(usize, FieldSelector)>,
    each_selector: Option<FieldSelector>,
    results_path: Option<Path>,
    index_path: Option<Path>,
    /// The XML elements that the paths treat as arrays.
    array_names: Vec<String>,
    echo_mask: EchoMask,
}

/// The JSONPath of one entry of the `set` setting, or of the `each` setting.
struct FieldSelector {
    name: String,
    path: Path,
    is_optional: bool,
}

impl ResponseReader {
    pub fn new(options: &Options, setup: &Setup<'_>) -> Result<Self> {
        validate_options(options, setup)?;
        let build_selector = |name: &str, path: &Path| FieldSelector {
            name: name.to_owned(),
            path: path.clone(),
            is_optional: options.optional.iter().any(|optional| optional.get_ref() == name),
        };
        let fields =
            options.set.0.iter().map(|(name, _)| (name, Column::new(name.get_ref(), Type::Any)));
        let (columns, column_indexes) = setup.extend_columns(fields)?;
        let selectors =
            options.set.0.iter().map(|(name, path)| build_selector(name.get_ref(), path));
        let set: Vec<_> = column_indexes.into_iter().zip(selectors).collect();
        let each = options.each.as_ref().map(|each| build_selector("each", each.get_ref()));
        let batch = options.batch.as_ref().map(|batch| batch.get_ref().clone());
        let (results, index) = batch.map_or_default(|batch| (batch.results, batch.index));
        let selectors = set.iter().map(|(_, selector)| selector).chain(&each);
        let page_paths =
            options.pagination.iter().flat_map(|pagination| pagination.get_ref().list_paths());
        let paths = chain!(selectors.map(|selector| &selector.path), &results, &index, page_paths);
        let array_names = paths.flat_map(Path::list_array_names).collect();
        let echo_mask = setup.settings.build_echo_mask(setup.secrets)?;
        Ok(Self {
            columns,
            set_selectors: set,
            each_selector: each,
            results_path: results,
            index_path: index,
            array_names,
            echo_mask,
        })
    }

    /// Returns an outcome for each of `rows`: (index in the batch, row) pairs for a subset of the `batch_size` items of
    /// the request. For a 2xx, `Trouble::Item` means that the response cannot be matched to the items.
    pub fn read_batch(
        &self,
        response: &Answer,
        batch_size: usize,
        rows: &[(usize, &Row)],
    ) -> Result<Vec<Outcome>, Trouble> {
        if !response.status.is_success() {
            return Err(classify_failure(response));
        }
        let reject_all =
            |message: String| rows.iter().map(|_| Outcome::Reject(message.clone())).collect();
        if response.status == StatusCode::MULTI_STATUS
            && batch_size > 1
            && self.results_path.is_none()
        {
            return Ok(reject_all(format!(
                "HTTP 207, so some items of the batch may have failed; add `results` and `index` to `batch`: {}",
                format_excerpt(&String::from_utf8_lossy(&response.body))
            )));
        }
        if response.status == StatusCode::NO_CONTENT
            || (self.set_selectors.is_empty() && self.results_path.is_none())
        {
            return Ok(rows.iter().map(|(_, row)| self.build_empty_outcome(row)).collect());
        }
        let (tree, text) = self.parse_masked_body(response)?;
        let root = Node::new(&tree, &text);
        let Some(path) = &self.results_path else {
            return Ok(rows.iter().map(|(_, row)| self.build_outcome(row, &root)).collect());
        };

        let results = select_results(&root, path);
        let result_count = results.len();
        let describe_count = || {
            format!(
                "`{path}` has {result_count} results for {batch_size} items in {}",
                format_excerpt(&text)
            )
        };
        let results = match &self.index_path {
            // With no results, bisecting the batch would only add billed calls with the same outcome.
            _ if results.is_empty() => return Ok(reject_all(describe_count())),
            Some(index) => arrange_by_index(results, index, batch_size)?,
            None if result_count == batch_size => results.into_iter().map(Some).collect(),
            None => return Err(Trouble::Item(describe_count())),
        };
        let read_result = |&(index, row): &(usize, &Row)| match results[index] {
            None => {
                Outcome::Reject(format!("no result has the index {index}: {}", describe_count()))
            }
            Some(result) if self.is_error_without_values(result) => Outcome::Reject(format!(
                "the item's result is an error: {}",
                format_excerpt(result.text)
            )),
            Some(result) => self.build_outcome(row, result),
        };
        Ok(rows.iter().map(read_result).collect())
    }

    /// Parses the body, and masks secrets again if it was converted from XML: the conversion resolves character
    /// references, which can reveal a secret that the API client did not mask.
    pub fn parse_masked_body<'a, T: DeserializeOwned>(
        &self,
        response: &'a Answer,
    ) -> Result<(T, Cow<'a, str>), Trouble> {
        let (tree, text) = parse_body(response, &self.array_names)?;
        if let Cow::Owned(converted_json) = &text
            && let Cow::Owned(masked_json) = self.echo_mask.apply(converted_json.as_bytes())
        {
            let tree = serde_json::from_slice(&masked_json).expect("masking keeps JSON valid");
            return Ok((tree, String::from_utf8_lossy_owned(masked_json).into()));
        }
        Ok((tree, text))
    }

    /// Whether `result` is an error envelope in which no path of the `set` setting matches a non-null value.
    fn is_error_without_values(&self, result: &Node<'_>) -> bool {
        let has_value = |(_, selector): &(usize, FieldSelector)| {
            result.select(&selector.path).into_iter().flatten().any(|node| !node.tree.is_null())
        };
        is_error_envelope(result.tree) && !self.set_selectors.iter().any(has_value)
    }

    pub fn list_set_fields(&self) -> Vec<usize> {
        self.set_selectors.iter().map(|(index, _)| *index).collect()
    }

    /// Returns the outcome for an empty result: `row` with the fields of `set` null, or `Outcome::Skip` if `each` is
    /// set, since it then has no match.
    fn build_empty_outcome(&self, row: &Row) -> Outcome {
        if self.each_selector.is_some() {
            return Outcome::Skip;
        }
        let mut row = row.clone();
        row.resize(self.columns.len(), Value::Null);
        self.set_selectors.iter().for_each(|(column_index, _)| row[*column_index] = Value::Null);
        Outcome::Keep(row)
    }

    fn build_outcome(&self, row: &Row, result: &Node<'_>) -> Outcome {
        let outcome = match &self.each_selector {
            None => self.build_output_row(row, result.text).map(Outcome::Keep),
            Some(each) => {
                each.require_match(result.select(&each.path), result.text).and_then(|matches| {
                    let rows = matches
                        .into_iter()
                        .flatten()
                        .map(|matched_node| self.build_output_row(row, matched_node.text));
                    let rows: Vec<Row> = rows.try_collect()?;
                    Ok(if rows.is_empty() { Outcome::Skip } else { Outcome::Expand(rows) })
                })
            }
        };
        outcome.unwrap_or_else(|error| Outcome::Reject(error.to_string()))
    }

    /// Returns a copy of `row` in which the fields of `set` have their values from the JSON text `record`.
    pub fn build_output_row(&self, row: &Row, record: &str) -> Result<Row> {
        let (mut row, node) = (row.clone(), RawNode::new(record));
        row.resize(self.columns.len(), Value::Null);
        for (column_index, selector) in &self.set_selectors {
            row[*column_index] = selector.extract_value(&node)?;
        }
        Ok(row)
    }

    /// Returns the value of each field of `set` in the JSON text `record`.
    pub fn extract_values(&self, record: &str) -> Vec<Result<Value>> {
        let node = RawNode::new(record);
        self.set_selectors.iter().map(|(_, selector)| selector.extract_value(&node)).collect()
    }

    /// Returns the JSON text of each record of a page: the matches of `each`, or else the elements of `root`.
    pub fn select_records(&self, root: &RawNode<'_>) -> Result<Vec<String>> {
        let Some(each) = &self.each_selector else { return Ok(root.list_records(false)) };
        Ok(each.require_match(root.select_records(&each.path), root.text)?.unwrap_or_default())
    }
}

impl FieldSelector {
    /// Returns `matches`, which is `None` if the path is missing in `text`. A missing required path is an error, because
    /// a misspelled path would otherwise fill a table with nulls.
    fn require_match<T>(&self, matches: Option<T>, text: &str) -> Result<Option<T>> {
        let Self { name, path, is_optional } = self;
        match matches {
            None if !is_optional => Err(Error::item(format!(
                "`{path}` is not in {}; fix the path, or add `{name}` to `optional`",
                format_excerpt(text)
            ))),
            matches => Ok(matches),
        }
    }

    fn extract_value(&self, node: &RawNode<'_>) -> Result<Value> {
        match self.require_match(node.select_json(&self.path), node.text)? {
            None => Ok(Value::Null),
            Some(json) => Value::from_json(&json).map_err(|error| error.at(&self.path)),
        }
    }
}

/// Returns a batch's results: the matches of `path`, or the elements if it is a singular path to an array.
fn select_results<'n, 'a>(root: &'n Node<'a>, path: &Path) -> Vec<&'n Node<'a>> {
    let matches = root.select(path).unwrap_or_default();
    match matches[..] {
        [list] if path.is_singular() && list.tree.is_array() => list.elements().iter().collect(),
        _ => matches,
    }
}

/// Orders `results` by the index at `path` in each of them. An item with no result gets `None`.
fn arrange_by_index<'n, 'a>(
    results: Vec<&'n Node<'a>>,
    path: &Path,
    batch_size: usize,
) -> Result<Vec<Option<&'n Node<'a>>>, Trouble> {
    // The quotes are trimmed because a number that was converted from XML is a JSON string.
    let get_index = |result: &Node<'_>| {
        result.select(path)?.first()?.text.trim_matches('"').parse::<usize>().ok()
    };
    let mut ordered_results = vec![None; batch_size];
    for result in results {
        match get_index(result).and_then(|index| ordered_results.get_mut(index)) {
            Some(slot @ None) => *slot = Some(result),
            _ => {
                return Err(Trouble::Item(format!(
                    "`{path}` must give each result a unique zero-based index below {batch_size}"
                )));
            }
        }
    }
    Ok(ordered_results)
}

/// Fails if `each`, `batch` or `optional` depends on a setting that is missing.
fn validate_options(options: &Options, setup: &Setup<'_>) -> Result<()> {
    let has_set_fields = !options.set.0.is_empty();
    if let Some(each) = options.each.as_ref().filter(|_| !has_set_fields) {
        return Err(setup
            .settings
            .error(each, "`each` requires `set`; add `set` with the fields of each match's row"));
    }
    if let Some(batch) = &options.batch
        && let Batch { results: None, index, .. } = batch.get_ref()
        && (has_set_fields || index.is_some())
    {
        let message = "add `results`, the JSONPath of the list with a result for each item";
        return Err(setup.settings.error(batch, message));
    }
    let names = options.set.0.iter().map(|(name, _)| name.get_ref().as_str());
    let names = names.chain(options.each.as_ref().map(|_| "each")).collect_vec();
    match options.optional.iter().find(|name| !names.contains(&name.get_ref().as_str())) {
        Some(name) => {
            let hint = format_name_suggestion(name.get_ref(), names);
            Err(setup.settings.error(name, format!("`{name}` is not in `set`; {hint}")))
        }
        None => Ok(()),
    }
}
