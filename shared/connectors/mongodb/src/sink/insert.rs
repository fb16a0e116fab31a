//! Idempotent inserts. Each document has an ObjectId that is derived from its row ID: as its `_id` or, if the row has an
//! `_id`, in the marker field. A duplicate key error on a document with that ObjectId means that it is already written.

use std::collections::BTreeMap;

use bson::oid::ObjectId;
use bson::raw::{CStr, cstr};
use bson::{Bson, RawBson, RawBsonRef, RawDocumentBuf, doc, rawdoc};
use chunkline_connector::sink::{ItemIndex, ItemOutcome, SinkBatch, UnwrittenItems};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::Row;
use itertools::Itertools;

use super::MongoSink;
use super::statements::{Operation, Rejection, StatementRunner};
use crate::value::get_field;

/// Keeps a query under 16 MiB, unless the `_id`s are unusually long.
const IDS_PER_QUERY: usize = 1000;

struct PendingDocument {
    item: ItemIndex,
    row_id: ObjectId,
    content: RawDocumentBuf,
}

impl PendingDocument {
    fn get_id(&self) -> Result<RawBsonRef<'_>> {
        get_field(&self.content, "_id")
    }
}

impl MongoSink {
    pub(super) async fn insert_items(
        &self,
        batch: &SinkBatch<'_>,
        mut runner: StatementRunner<'_, '_>,
    ) -> Result<UnwrittenItems> {
        let row_id_name = self.get_row_id_name()?;
        let (mut documents, mut unwritten_items) = (Vec::new(), UnwrittenItems::new());
        for item in batch.list_items() {
            let first_index = documents.len();
            let encode_result =
                item.rows.iter().zip(&item.row_ids).try_for_each(|(row, row_id)| {
                    let row_id = ObjectId::from_bytes(std::array::from_fn(|index| {
                        row_id.to_le_bytes()[index]
                    }));
                    let content = self.encode_document(row, row_id_name, row_id)?;
                    documents.push(PendingDocument { item: item.index, row_id, content });
                    Ok(())
                });
            if let Err(error) = encode_result {
                documents.truncate(first_index);
                unwritten_items.insert(item.index, ItemOutcome::Failed(error));
            }
        }

        let contents = documents.iter().map(|document| &document.content).collect_vec();
        let mut rejections = runner.run_statements(Operation::Insert, &contents).await?.rejections;
        let duplicates = rejections.iter().filter(|(_, rejection)| rejection.is_duplicate_key);
        for indexes in duplicates.map(|(index, _)| *index).collect_vec().chunks(IDS_PER_QUERY) {
            resolve_duplicates(&mut runner, row_id_name, &documents, indexes, &mut rejections)
                .await?;
        }
        for (index, Rejection { error, .. }) in &rejections {
            unwritten_items
                .entry(documents[*index].item)
                .or_insert_with(|| ItemOutcome::Failed(error.clone()));
        }

        // The rows of an item are written or fail together.
        let mut deletes = Vec::new();
        for (index, document) in documents.iter().enumerate() {
            if unwritten_items.contains_key(&document.item) && !rejections.contains_key(&index) {
                deletes.push(rawdoc! { "q": { "_id": { "$eq": RawBson::from(document.get_id()?) } }, "limit": 1 });
            }
        }
        let delete_result =
            runner.run_statements(Operation::Delete, &deletes.iter().collect_vec()).await?;
        match delete_result.rejections.into_values().next() {
            Some(rejection) => Err(rejection
                .error
                .at("cannot delete the documents of a failed item")
                .escalate_to_fatal()),
            None => Ok(unwritten_items),
        }
    }

    /// Returns the name of the field that holds a document's row ID.
    fn get_row_id_name(&self) -> Result<&CStr> {
        match self.key_fields.is_empty() {
            true => Ok(cstr!("_id")),
            false => self.marker_name.as_str().try_into().map_err(Error::fatal),
        }
    }

    /// Puts `_id` first, as the server does, so that the stored document has the same bytes.
    fn encode_document(
        &self,
        row: &Row,
        row_id_name: &CStr,
        row_id: ObjectId,
    ) -> Result<RawDocumentBuf> {
        let mut document = RawDocumentBuf::new();
        for field in &self.key_fields {
            document.append(&field.name, field.encode_key(row)?);
        }
        document.append(row_id_name, row_id);
        self.other_fields.iter().try_for_each(|field| field.append_field(row, &mut document))?;
        Ok(document)
    }
}

/// Removes from `rejections` each of `indexes` whose document an earlier attempt has inserted. If the input has changed
/// since that attempt, the document is replaced.
async fn resolve_duplicates(
    runner: &mut StatementRunner<'_, '_>,
    row_id_name: &CStr,
    documents: &[PendingDocument],
    indexes: &[usize],
    rejections: &mut BTreeMap<usize, Rejection>,
) -> Result<()> {
    let to_bson = |index: &usize| Bson::try_from(documents[*index].get_id()?).map_err(Error::fatal);
    let ids: Vec<Bson> = indexes.iter().map(to_bson).try_collect()?;
    let query = runner.collection.aggregate(vec![doc! { "$match": { "_id": { "$in": ids } } }]);
    let stored_documents = runner.run_while_claimed(query).await?;
    let stored_documents = stored_documents
        .ok_or_else(|| Error::fatal("the `_id`s of a chunk exceed MongoDB's limits"))?;
    let indexes_by_row_id: BTreeMap<_, _> =
        indexes.iter().map(|index| (documents[*index].row_id, *index)).collect();

    let (mut replaced_indexes, mut replacements) = (Vec::new(), Vec::new());
    for stored in stored_documents {
        let row_id = stored.get_object_id(row_id_name.as_str()).ok();
        let Some(index) = row_id.and_then(|row_id| indexes_by_row_id.get(&row_id).copied()) else {
            continue;
        };
        let document = &documents[index];
        if get_field(&stored, "_id")? != document.get_id()? {
            continue;
        }
        rejections.remove(&index);
        if stored != document.content {
            // Compare-and-set. The claim is verified after `stored` was read, so no later attempt has written `stored`.
            let filter = rawdoc! {
                "_id": { "$eq": RawBson::from(document.get_id()?) },
                "$expr": { "$eq": ["$$ROOT", { "$literal": stored }] },
            };
            replacements.push(rawdoc! { "q": filter, "u": document.content.clone() });
            replaced_indexes.push(index);
        }
    }
    let result =
        runner.run_statements(Operation::Update, &replacements.iter().collect_vec()).await?;
    rejections.extend(
        result
            .rejections
            .into_iter()
            .map(|(index, rejection)| (replaced_indexes[index], rejection)),
    );
    Ok(())
}
