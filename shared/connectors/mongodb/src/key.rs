//! The pagination key field, and the conversion between its BSON values and [`Key`].

use bson::oid::ObjectId;
use bson::spec::ElementType;
use bson::{Bson, Document, RawBsonRef, RawDocument, doc};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Key, Value, estimate_size};
use itertools::Itertools;
use mongodb::options::FindOptions;

use crate::server::Collection;
use crate::value::{Path, decode_value, get_field, to_json};

/// The maximum total size of the keys in one command. It allows the 100,000 ObjectIds of a large chunk to be found in
/// one index scan, and is well below the server's limit of 16 MiB.
const MAX_KEY_LIST_BYTES: usize = 3_500_000;

/// A double represents every integer up to this magnitude exactly.
const MAX_EXACT_DOUBLE: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

pub(crate) const ASCENDING: i32 = 1;
pub(crate) const DESCENDING: i32 = -1;

/// The pagination key field. `_id` may have mixed types. Any other field must have one type in all
/// documents, which rules out missing values and arrays.
pub(crate) struct KeyField {
    pub path: Path,
    /// Whether documents are partitioned by the key modulo the partition count.
    is_modulo_partitioned: bool,
}

/// The keys from `low` to `high` inclusive; `low` is excluded unless `includes_low` is set.
#[derive(Clone)]
pub(crate) struct KeyRange {
    low: Bson,
    includes_low: bool,
    high: Bson,
}

impl KeyField {
    pub fn from_id(is_modulo_partitioned: bool) -> Self {
        Self { path: Path::top_level("_id"), is_modulo_partitioned }
    }

    /// Requires a unique index on `path`, which keeps future keys unique and makes a page query cheap.
    pub async fn from_path(
        path: &Path,
        is_modulo_partitioned: bool,
        collection: &Collection,
    ) -> Result<Self> {
        let (key, name) = (Self { path: path.clone(), is_modulo_partitioned }, path.to_string());
        let enforces_uniqueness = |index: &Document| {
            index.get_document("key").is_ok_and(|fields| fields.keys().eq([&name]))
                && index.get_bool("unique").unwrap_or(false)
                && !index.get_bool("sparse").unwrap_or(false)
                && !index.contains_key("partialFilterExpression")
                && index.get_document("collation").ok() == collection.collation.as_ref()
        };
        if key.is_id() || collection.list_indexes().await?.iter().any(enforces_uniqueness) {
            return Ok(key);
        }
        Err(Error::fatal(format!(
            "the key `{name}` has no unique index over all documents; \
             create one with createIndex({{\"{name}\": 1}}, {{unique: true}}), or omit `key`"
        ))
        .with_code("mongodb_key_not_indexed"))
    }

    pub fn is_id(&self) -> bool {
        self.path == Path::top_level("_id")
    }

    pub async fn check_key_type(&self, collection: &Collection) -> Result<()> {
        self.resolve_range(collection, None, None).await?;
        if !self.is_id() {
            let array_query =
                collection.find_one(doc! { self.path.to_string(): { "$type": "array" } });
            array_query.await?.map(|document| self.extract_key(&document)).transpose()?;
        }
        Ok(())
    }

    /// Fails if two documents that pass `filter` have the same key. A sharded collection enforces a unique index,
    /// even that of `_id`, only within each shard.
    pub async fn check_unique(&self, collection: &Collection, filter: Document) -> Result<()> {
        if !collection.may_be_sharded {
            return Ok(());
        }
        let stages = vec![
            doc! { "$match": filter },
            doc! { "$group": { "_id": self.path.to_expression(), "count": { "$sum": 1 } } },
            doc! { "$match": { "count": { "$gt": 1 } } },
            doc! { "$limit": 1 },
        ];
        let Some(group) = collection.aggregate(stages).await?.into_iter().flatten().next() else {
            return Ok(());
        };
        Err(Error::fatal(format!(
            "the key `{}` is {} in several shards; name a unique field in `key`, or read one value of the shard key \
             at a time with `filter`",
            self.path,
            get_field(&group, "_id").and_then(to_json)?
        )).with_code("mongodb_duplicate_key"))
    }

    pub fn extract_key(&self, document: &RawDocument) -> Result<Key> {
        let raw_value =
            self.path.find_value(document).map_err(|error| self.build_invalid_key_error(error))?;
        if !self.is_id()
            && !Bson::try_from(raw_value).is_ok_and(|value| get_comparison_type(&value).is_some())
        {
            let id = get_field(document, "_id").and_then(to_json)?;
            return Err(self.build_invalid_key_error(format!(
                "it is {} where `_id` is {id}",
                to_json(raw_value)?
            )));
        }
        to_key(raw_value).map_err(|error| self.build_invalid_key_error(error))
    }

    fn build_invalid_key_error(&self, reason: impl std::fmt::Display) -> Error {
        let requirement =
            if self.is_modulo_partitioned { "an integer" } else { "one value of the same type" };
        Error::fatal(format!(
            "the key `{}` cannot be used: {reason}; name a field in `key` that is {requirement} in every document",
            self.path
        )).with_code("mongodb_invalid_key")
    }

    /// Sorts by key in `direction`, skips `skip` documents, and returns the key of the next one. With an empty
    /// `filter`, only the index is read.
    pub async fn find_first_key(
        &self,
        collection: &Collection,
        filter: Document,
        direction: i32,
        skip: u64,
    ) -> Result<Option<Key>> {
        let mut projection = doc! { self.path.to_string(): 1 };
        // Omit `_id` when skipping, so that the key's index covers the query. `_id` is needed only to identify a
        // document whose key is invalid.
        if self.path.root != "_id" && skip > 0 {
            projection.insert("_id", 0);
        }
        let options =
            FindOptions::builder().sort(self.build_sort(direction)).projection(projection);
        let documents = collection.find(filter, options.skip(skip).build(), 1).await?;
        documents.first().map(|document| self.extract_key(document)).transpose()
    }

    pub fn build_sort(&self, direction: i32) -> Document {
        doc! { self.path.to_string(): direction }
    }

    /// Replaces a missing `after` or `through` with the collection's minimum and maximum key. Returns `None` if the
    /// collection is empty.
    pub async fn resolve_range(
        &self,
        collection: &Collection,
        after: Option<&Key>,
        through: Option<&Key>,
    ) -> Result<Option<KeyRange>> {
        let resolve_bound = async |bound: Option<&Key>, direction| {
            if let Some(bound) = bound {
                return to_bson(bound).map(Some);
            }
            match self.find_first_key(collection, Document::new(), direction, 0).await? {
                // Every key between two integers is a number, so checking the bounds is sufficient.
                Some(bound)
                    if self.is_modulo_partitioned
                        && !matches!(bound.0[..], [Value::Integer(_)]) =>
                {
                    Err(self
                        .build_invalid_key_error(format!("{bound} has no remainder for `modulo`")))
                }
                bound => bound.as_ref().map(to_bson).transpose(),
            }
        };
        let bounds =
            resolve_bound(after, ASCENDING).await?.zip(resolve_bound(through, DESCENDING).await?);
        match bounds.map(|(low, high)| KeyRange { low, includes_low: after.is_none(), high }) {
            Some(range) if !self.is_id() && !range.has_single_type() => Err(self
                .build_invalid_key_error(format!("it is {} and also {}", range.low, range.high))),
            range => Ok(range),
        }
    }

    /// Returns the filter for `range`. Query operators such as `$gt` match only values of the operand's type, so a
    /// range with mixed types uses `$expr`, which compares across types but is slower.
    pub fn build_range_filter(&self, range: &KeyRange) -> Document {
        let (low_operator, KeyRange { low, high, .. }) =
            (if range.includes_low { "$gte" } else { "$gt" }, range);
        if range.has_single_type() {
            return doc! { self.path.to_string(): { low_operator: low, "$lte": high } };
        }
        let key = self.path.to_expression();
        doc! { "$expr": { "$and": [
            { low_operator: [&key, { "$literal": low }] },
            { "$lte": [&key, { "$literal": high }] },
        ] } }
    }

    /// Returns filters whose union matches exactly `keys`.
    pub fn build_key_filters(&self, keys: &[Key]) -> impl Iterator<Item = Result<Document>> {
        keys.iter().batching(|keys| {
            let mut byte_count = 0;
            let is_within_limit = |key: &&Key| {
                byte_count += estimate_size(&key.0);
                byte_count < MAX_KEY_LIST_BYTES
            };
            let key_list =
                keys.take_while_inclusive(is_within_limit).map(to_bson).collect::<Result<Vec<_>>>();
            let key_list =
                key_list.map(|key_list| (!key_list.is_empty()).then_some(key_list)).transpose()?;
            Some(key_list.map(|key_list| doc! { self.path.to_string(): { "$in": key_list } }))
        })
    }
}

impl KeyRange {
    /// Returns the subrange up to and including `key`.
    pub fn truncate_after(self, key: &Key) -> Result<Self> {
        Ok(Self { high: to_bson(key)?, ..self })
    }

    /// Returns the subrange above `key`, or `None` if the range ends at `key`.
    pub fn start_after(self, key: &Key) -> Result<Option<Self>> {
        let low = to_bson(key)?;
        Ok((low != self.high).then_some(Self { low, includes_low: false, ..self }))
    }

    /// Whether both bounds, and therefore all the keys between them, have the same comparison type.
    fn has_single_type(&self) -> bool {
        get_comparison_type(&self.low).is_some()
            && get_comparison_type(&self.low) == get_comparison_type(&self.high)
    }
}

/// Returns the type of the values that `$gt` compares `value` with.
fn get_comparison_type(value: &Bson) -> Option<ElementType> {
    match value {
        Bson::Double(number) if number.is_nan() => None,
        Bson::Decimal128(number) if number.to_string() == "NaN" => None,
        Bson::Int32(_) | Bson::Int64(_) | Bson::Double(_) | Bson::Decimal128(_) => {
            Some(ElementType::Double)
        }
        Bson::String(_)
        | Bson::ObjectId(_)
        | Bson::DateTime(_)
        | Bson::Timestamp(_)
        | Bson::Binary(_)
        | Bson::Document(_) => Some(value.element_type()),
        _ => None,
    }
}

/// Converts `raw_value` to a key that [`to_bson`] converts back to a value that the server considers equal.
fn to_key(raw_value: RawBsonRef<'_>) -> Result<Key> {
    let value = match (raw_value, decode_value(raw_value)) {
        (RawBsonRef::ObjectId(_), Ok(Value::Text(hex))) => Value::Other(hex),
        (RawBsonRef::Double(number), _)
            if number.fract() == 0.0 && number.abs() < MAX_EXACT_DOUBLE =>
        {
            Value::Integer(number as i64)
        }
        (
            _,
            Ok(
                decoded_value @ (Value::Integer(_)
                | Value::Text(_)
                | Value::Uuid(_)
                | Value::Instant(_)),
            ),
        ) => decoded_value,
        _ => {
            let canonical_json =
                Bson::try_from(raw_value).map_err(Error::fatal)?.into_canonical_extjson();
            let is_lossless = |json: &String| {
                from_json(json).is_some_and(|parsed_value| {
                    parsed_value.into_canonical_extjson() == canonical_json
                })
            };
            let json =
                [to_json(raw_value)?, canonical_json.to_string()].into_iter().find(is_lossless);
            Value::Json(json.ok_or_else(|| {
                Error::fatal(format!("{canonical_json} has no lossless JSON encoding"))
            })?)
        }
    };
    Ok(Key([value].into()))
}

fn to_bson(key: &Key) -> Result<Bson> {
    let value = match &key.0[..] {
        [Value::Other(hex)] => ObjectId::parse_str(hex).ok().map(Bson::from),
        [Value::Integer(number)] => Some(number.into()),
        [Value::Text(text)] => Some(text.into()),
        [Value::Uuid(id)] => Some(bson::Uuid::from_bytes(id.into_bytes()).into()),
        [Value::Instant(instant)] => {
            Some(bson::DateTime::from_millis(instant.timestamp_millis()).into())
        }
        [Value::Json(json)] => from_json(json),
        _ => None,
    };
    value.ok_or_else(|| Error::fatal(format!("{key} is not the key of a document")))
}

fn from_json(json: &str) -> Option<Bson> {
    serde_json::from_str::<serde_json::Value>(json).ok()?.try_into().ok()
}
