//! The mapping from a document's fields to an item's columns.

use bson::{Document, RawBsonRef, RawDocument, RawDocumentBuf, doc};
use chunkline_connector::source::Setup;
use chunkline_core::error::{Error, Result, format_name_suggestion};
use chunkline_core::item::{Column, Columns, Row, Type, Value, find_name, new_row};
use foldhash::HashMap;
use itertools::Itertools;
use mongodb::options::FindOptions;

use crate::Options;
use crate::incremental::IncrementalState;
use crate::key::{ASCENDING, DESCENDING};
use crate::server::Collection;
use crate::value::{Path, decode_value};

/// The number of documents sampled at each end of the collection, since the newest often have additional fields.
const SAMPLE_SIZE: u32 = 500;

pub(crate) struct Fields {
    pub columns: Columns,
    /// The document path of each of `columns`.
    pub paths: Vec<Path>,
    /// Whether the fields were inferred from a sample. If so, `decode_row` rejects a document with any other non-null
    /// field, which would otherwise be dropped silently.
    pub is_sampled: bool,
    /// Maps each top-level field to the indexes of the columns that are read from it.
    column_indexes_by_root: HashMap<String, Vec<usize>>,
}

impl Fields {
    pub async fn resolve(
        setup: &Setup<'_>,
        options: &Options,
        collection: &Collection,
        filter: &Document,
        state: Option<&IncrementalState>,
    ) -> Result<Self> {
        let settings = &setup.settings;
        let recorded_names =
            setup.columns.map(|columns| columns.names().map(str::to_owned).collect_vec());
        let has_recorded_columns = recorded_names.is_some();
        let is_sampled = options.fields.is_none() && setup.needed_fields.is_none();
        let resolve_path = async |path: &Path| {
            if has_recorded_columns || options.optional.contains(&path.to_string()) {
                return Ok(path.clone());
            }
            let resolved_path = resolve_field_name(collection, path).await;
            resolved_path.map_err(|error| settings.attach_span(&options.collection, error))
        };

        let mut named_paths = Vec::new();
        if let Some(fields) = &options.fields {
            named_paths = parse_fields_setting(fields.get_ref())
                .map_err(|error| settings.error(fields, error))?;
        } else if let Some(needed_names) = &setup.needed_fields {
            for name in recorded_names.as_ref().unwrap_or(needed_names) {
                let path = resolve_path(&name.clone().try_into()?).await?;
                named_paths.push((path.to_string(), path));
            }
        } else {
            let names = match recorded_names {
                Some(names) => names,
                None => infer_field_names(&fetch_sample(collection, filter).await?, options, state),
            };
            named_paths.extend(names.iter().map(|name| (name.clone(), Path::top_level(name))));
        }

        // A field in the `fields` or `incremental` setting must match the documents' field name exactly.
        let configured_paths =
            named_paths.iter().map(|(_, path)| path).filter(|_| options.fields.is_some());
        let incremental_field = state
            .filter(|incremental_state| !incremental_state.adds_field())
            .and_then(|state| state.field.as_ref());
        for configured_path in configured_paths.chain(incremental_field).collect_vec() {
            let resolved_path = resolve_path(configured_path).await?;
            if resolved_path != *configured_path {
                let hint = format!(
                    "no document has the field `{configured_path}`; did you mean `{resolved_path}`?"
                );
                return Err(settings.error(&options.collection, hint));
            }
        }

        let named_paths = named_paths.into_iter().unique_by(|(name, _)| name.clone());
        let (columns, paths): (_, Vec<_>) =
            named_paths.map(|(name, path)| (Column::new(name, Type::Any), path)).unzip();
        let mut columns = Columns(columns);
        for (name, kind) in &options.types.0 {
            let index = columns.position(name.get_ref());
            columns.0[index.map_err(|error| settings.error(name, error))?].kind = *kind;
        }
        let indexes_by_root = paths.iter().map(|path| path.root.clone()).zip(0..).into_group_map();
        Ok(Self {
            columns,
            paths,
            is_sampled,
            column_indexes_by_root: indexes_by_root.into_iter().collect(),
        })
    }

    /// Returns the query's projection, or `None` if whole documents are needed.
    pub fn build_projection(&self, key: &Path) -> Option<Document> {
        let roots = self.column_indexes_by_root.keys().chain([&key.root]);
        (!self.is_sampled).then(|| roots.map(|root| (root.clone(), 1.into())).collect())
    }

    pub fn decode_row(&self, document: &RawDocument) -> Result<Row> {
        let mut row = new_row(self.columns.len());
        row.resize_with(self.columns.len(), Value::default);
        for element in document.iter_elements() {
            let element = element.map_err(Error::item)?;
            let name = element.key().as_str();
            let get_root_value = || element.value().map_err(Error::item);
            let column_indexes =
                self.column_indexes_by_root.get(name).map_or(&[][..], Vec::as_slice);
            if column_indexes.is_empty()
                && self.is_sampled
                && get_root_value() != Ok(RawBsonRef::Null)
            {
                return Err(Error::item(format!(
                    "the field `{name}` was in none of the sampled documents; name the fields to read in `fields`"
                )));
            }
            for &index in column_indexes {
                let (path, kind) = (&self.paths[index], self.columns[index].kind);
                let value = get_root_value()
                    .and_then(|root| decode_value(path.find_in_root(root)?)?.convert(kind));
                row[index] = value.map_err(|error| error.at(format_args!("`{path}`")))?;
            }
        }
        Ok(row)
    }
}

/// Parses the `fields` setting into pairs of column name and path.
fn parse_fields_setting(setting: &toml::Value) -> Result<Vec<(String, Path)>> {
    let entries = match setting {
        toml::Value::Array(paths) => paths.iter().map(|path| (None, path)).collect(),
        toml::Value::Table(table) => table.iter().map(|(name, path)| (Some(name), path)).collect(),
        _ => Vec::new(),
    };
    let build_invalid_fields_error =
        || Error::fatal("`fields` is a list of fields, or a table of name = \"field\"");
    if entries.is_empty() {
        return Err(build_invalid_fields_error());
    }
    let parse_entry = |(name, path): (Option<&String>, &toml::Value)| {
        let path = path.as_str().ok_or_else(build_invalid_fields_error)?.to_owned();
        Ok((name.unwrap_or(&path).clone(), path.try_into()?))
    };
    entries.into_iter().map(parse_entry).collect()
}

/// Resolves `path` to the field name that the documents use, and fails if there is none. Otherwise a misspelt field
/// would be null in every item, and an incremental run could delete documents whose values it never read.
async fn resolve_field_name(collection: &Collection, path: &Path) -> Result<Path> {
    let name = path.to_string();
    if collection.find_one(doc! { &name: { "$exists": true } }).await?.is_some() {
        return Ok(path.clone());
    }
    let sample = fetch_sample(collection, &Document::new()).await?;
    let known_paths =
        sample.iter().flat_map(|document| list_paths(document)).unique().collect_vec();
    match find_name(&name, known_paths.iter().map(String::as_str))? {
        Some(index) => known_paths[index].clone().try_into(),
        None if sample.is_empty() => Ok(path.clone()),
        None => Err(Error::fatal(format!(
            "no document has the field `{name}` (if that can be right, list it in `optional`); {}",
            format_name_suggestion(&name, known_paths.iter().map(String::as_str))
        ))),
    }
}

async fn fetch_sample(collection: &Collection, filter: &Document) -> Result<Vec<RawDocumentBuf>> {
    let fetch_sorted = |direction: i32| {
        let options = FindOptions::builder().sort(doc! { "_id": direction }).build();
        collection.find(filter.clone(), options, SAMPLE_SIZE)
    };
    let (oldest_documents, newest_documents) =
        tokio::try_join!(fetch_sorted(ASCENDING), fetch_sorted(DESCENDING))?;
    Ok([oldest_documents, newest_documents].concat())
}

/// Returns the top-level fields of `sample`, except the `mark` field that earlier runs have added. If `sample` is
/// empty, the names in `types` are used, so that the rest of the step can be validated.
fn infer_field_names(
    sample: &[RawDocumentBuf],
    options: &Options,
    state: Option<&IncrementalState>,
) -> Vec<String> {
    let mark_field =
        state.filter(|state| state.adds_field()).and_then(|state| state.field.as_ref());
    let elements = sample.iter().flat_map(|document| document.iter_elements().flatten());
    let sampled_names = elements.map(|element| element.key().as_str()).unique();
    let sampled_names = sampled_names.filter(|name| mark_field != Some(&Path::top_level(name)));
    let typed_names =
        options.types.0.iter().map(|(name, _)| name.get_ref()).filter(|_| sample.is_empty());
    let configured_names = typed_names.chain(&options.optional).map(String::as_str);
    ["_id"].into_iter().chain(sampled_names).chain(configured_names).map(str::to_owned).collect()
}

fn list_paths(document: &RawDocument) -> Vec<String> {
    let mut paths = Vec::new();
    for (name, value) in document.iter().flatten() {
        paths.push(name.to_string());
        let nested_paths = value.as_document().map_or_default(list_paths);
        paths.extend(nested_paths.iter().map(|nested_path| format!("{name}.{nested_path}")));
    }
    paths
}
