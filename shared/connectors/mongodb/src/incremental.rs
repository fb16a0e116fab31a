//! The filter for the unread documents of an incremental source, and the update that marks a document.

use bson::{Bson, Document, doc};
use chunkline_connector::source::Incremental;
use chunkline_core::error::{Error, Result};
use chunkline_core::window::Window;

use crate::server::Collection;
use crate::value::{Path, get_field, to_json};
use crate::{build_conjunction, filter, window};

pub(crate) struct IncrementalState {
    pub incremental: Incremental,
    /// The field that holds the mark, time or version.
    pub field: Option<Path>,
    pub unread_filter: Document,
    /// The update that marks a document.
    pub mark_update: Option<Document>,
}

impl IncrementalState {
    pub fn new(incremental: &Incremental, key: &Path, window: Option<Window>) -> Result<Self> {
        let (field, unread_filter, mark_update) = match incremental {
            Incremental::Delete { .. } => (None, Document::new(), None),
            Incremental::Mark { field, from, to, .. } => {
                let from = from.as_ref().map_or(Ok(Bson::Null), filter::convert_literal)?;
                let to = filter::convert_literal(to)?;
                if from == to || *field == key.to_string() {
                    return Err(Error::fatal(
                        "a mark needs a `field` that is not the key, and a `to` that differs from `from`",
                    ).with_code("mongodb_invalid_mark"));
                }
                (Some(field), doc! { field: { "$eq": from } }, Some(doc! { "$set": { field: to } }))
            }
            Incremental::Time { field, .. } | Incremental::Version { field, .. } => {
                (Some(field), window::build_filter(field, window), None)
            }
        };
        let field = field.cloned().map(Path::try_from).transpose()?;
        Ok(Self { incremental: incremental.clone(), field, unread_filter, mark_update })
    }

    /// Whether marking adds `field`, which is null or missing in unread documents.
    pub fn adds_field(&self) -> bool {
        matches!(self.incremental, Incremental::Mark { from: None, .. })
    }

    /// Fails if a document's time field is neither null nor a BSON date. A string or number would match no window, and
    /// an array could match several.
    pub async fn check_time_field(&self, collection: &Collection, filter: &Document) -> Result<()> {
        let Incremental::Time { field, .. } = &self.incremental else { return Ok(()) };
        let non_date_filter = doc! { "$or": [
            { field: { "$ne": null, "$not": { "$type": "date" } } },
            { field: { "$type": "array" } },
        ] };
        let Some(document) =
            collection.find_one(build_conjunction([filter.clone(), non_date_filter])).await?
        else {
            return Ok(());
        };
        Err(Error::fatal(format!(
            "`{field}` is not a date where `_id` is {}; correct it, or exclude it with `filter`",
            get_field(&document, "_id").and_then(to_json)?
        ))
        .with_code("mongodb_time_not_date"))
    }
}
