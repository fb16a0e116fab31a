//! Source markers: fingerprints recorded when a step starts, so that a later read can detect a replaced source.
//!
//! The database must be the same instance, or an up-to-date member of the same cluster. A changed storage identifier
//! does not prove that a table was replaced, since `VACUUM FULL` also changes it. So if the server or the storage has
//! changed, a sample is compared: the items with the greatest keys, which a partially reloaded table lacks.

use std::collections::BTreeMap;

use async_trait::async_trait;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{ItemVersion, Key};
use chunkline_database::{Instance, InstanceMatch};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Large enough that ordinary writes rarely change every sampled item, and small enough to read in one short query.
const SAMPLE_SIZE: usize = 16;

/// The error code and message for one way in which a source can differ from its marker.
#[derive(Clone, Copy)]
struct Mismatch {
    code: &'static str,
    message: &'static str,
}

const DATABASE_MISMATCH: Mismatch = Mismatch {
    code: "source_database_mismatch",
    message: "is in another database than the one that the step started on; the producer and every \
                              consumer need a URL for the same database, or for a replica of it",
};
const SOURCE_REPLACED: Mismatch = Mismatch {
    code: "source_replaced",
    message: "has been truncated, reloaded or replaced since the step started",
};

/// Recorded in the ledger when a step starts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SourceMarker {
    /// Keyed by [`Sampled::get_name`].
    samples: BTreeMap<String, Sample>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Sample {
    /// `None` for the ledger's database, which the ledger's own id identifies.
    instance: Option<Instance>,
    ids: SourceIds,
    /// In descending order of keys.
    items: Vec<ItemVersion>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SourceIds {
    /// `None` if the database does not report it.
    pub storage: Option<String>,
    /// A hash of the columns. Digests are comparable only while it stays the same.
    pub schema: u64,
}

impl SourceIds {
    fn has_different_storage(&self, other: &Self) -> bool {
        self.storage
            .as_ref()
            .zip(other.storage.as_ref())
            .is_some_and(|(storage, other)| storage != other)
    }
}

#[derive(Clone, Copy)]
pub enum Side {
    Below,
    Above,
}

/// A whole table or collection, including the rows that its source's filter, mark and window exclude.
#[async_trait]
pub trait Sampled: Sync {
    /// Returns the table name if this is a base table of a query or a view, or an empty string for the source itself.
    fn get_name(&self) -> &str {
        ""
    }

    /// Returns the description used in error messages.
    fn get_origin(&self) -> &str;

    /// Whether items are expected to persist. False for a source that consumes them, and for a query's result.
    fn retains_items(&self) -> bool;

    /// Returns `None` if every process reads the ledger's database.
    async fn get_instance(&self) -> Result<Option<Instance>>;

    /// Compares the current instance with `recorded`. Returns [`InstanceMatch::SameCluster`] only if the match must
    /// still be confirmed by comparing the sample.
    async fn match_instance(&self, recorded: &Instance) -> Result<InstanceMatch>;

    async fn get_ids(&self) -> Result<SourceIds>;

    /// Returns the `count` items with the greatest keys, in descending order.
    async fn sample_items(&self, count: usize) -> Result<Vec<ItemVersion>>;

    async fn find_versions(&self, keys: &[Key]) -> Result<Vec<ItemVersion>>;

    async fn has_items(&self, side: Side, key: &Key) -> Result<bool>;
}

/// Creates and verifies the markers of one open source.
#[derive(Default)]
pub struct MarkerVerifier {
    /// For each source name, the sample that was last created or verified, and the source's ids at that time.
    verified: Mutex<BTreeMap<String, (Sample, SourceIds)>>,
}

impl MarkerVerifier {
    pub async fn create_marker(&self, sources: &[impl Sampled]) -> Result<Option<SourceMarker>> {
        let mut samples = BTreeMap::new();
        for source in sources {
            let (name, ids) = (source.get_name(), source.get_ids().await?);
            let instance = source.get_instance().await?;
            if instance.is_some() || source.retains_items() {
                let items = source.sample_items(SAMPLE_SIZE).await?;
                let sample = Sample { instance, ids: ids.clone(), items };
                self.verified.lock().insert(name.to_owned(), (sample.clone(), ids));
                samples.insert(name.to_owned(), sample);
            }
        }
        Ok((!samples.is_empty()).then_some(SourceMarker { samples }))
    }

    pub async fn verify_marker(
        &self,
        sources: &[impl Sampled],
        marker: &SourceMarker,
    ) -> Result<()> {
        for source in sources {
            if let Some(sample) = marker.samples.get(source.get_name()) {
                self.verify_sample(source, sample).await?;
            }
        }
        Ok(())
    }

    /// Call this after a read that may have ended early because a table was empty or partly reloaded. If its
    /// storage has changed but its content is intact now, the error is transient, so that the read is repeated.
    pub async fn verify_read(&self, sources: &[impl Sampled]) -> Result<()> {
        for source in sources.iter().filter(|source| source.retains_items()) {
            let verified = self.verified.lock().get(source.get_name()).cloned();
            if let Some((sample, previous_ids)) = verified
                && self.verify_sample(source, &sample).await?.has_different_storage(&previous_ids)
            {
                let origin = source.get_origin();
                return Err(Error::transient(format!("{origin} was rewritten while it was read")));
            }
        }
        Ok(())
    }

    /// Fails if `source` no longer matches `sample`. Otherwise returns the source's current ids.
    async fn verify_sample(&self, source: &impl Sampled, sample: &Sample) -> Result<SourceIds> {
        let (name, ids) = (source.get_name(), source.get_ids().await?);
        // The instance is checked only until the source is first verified: a later change is treated as a failover.
        let is_verified = self.verified.lock().contains_key(name);
        let instance_match = match sample.instance.as_ref().filter(|_| !is_verified) {
            Some(recorded) => source.match_instance(recorded).await?,
            None => InstanceMatch::Same,
        };
        let mismatch = match instance_match {
            InstanceMatch::Same => find_mismatch(source, sample, &ids, false).await?,
            InstanceMatch::SameCluster => find_mismatch(source, sample, &ids, true).await?,
            InstanceMatch::LaggingReplica => {
                return Err(Error::transient(format!(
                    "{} is on a replica that has not yet replayed the commits before the step's start",
                    source.get_origin()
                )));
            }
            InstanceMatch::Other => Some(DATABASE_MISMATCH),
        };
        if let Some(Mismatch { code, message }) = mismatch {
            return Err(Error::fatal(format!("{} {message}", source.get_origin())).with_code(code));
        }
        self.verified.lock().insert(name.to_owned(), (sample.clone(), ids.clone()));
        Ok(ids)
    }
}

/// Returns how the source differs from the one that the sample was taken from, if it does.
async fn find_mismatch(
    source: &impl Sampled,
    Sample { ids: recorded_ids, items: sample, .. }: &Sample,
    ids: &SourceIds,
    is_other_instance: bool,
) -> Result<Option<Mismatch>> {
    let retains_items = source.retains_items();
    let is_other_storage = retains_items && ids.has_different_storage(recorded_ids);
    // Some truncations do not change the storage id, so they are detected by the sample. That needs a full sample: in a
    // smaller table a truncation cannot be distinguished from ordinary deletes.
    let may_be_emptied = retains_items && sample.len() == SAMPLE_SIZE;
    let greatest_item =
        sample.first().filter(|_| is_other_instance || is_other_storage || may_be_emptied);
    let Some(ItemVersion { key: greatest_key, .. }) = greatest_item else { return Ok(None) };

    let keys: Vec<_> = sample.iter().map(|item| item.key.clone()).collect();
    let current_items = source.find_versions(&keys).await?;
    let should_compare_digests = retains_items && ids.schema == recorded_ids.schema;
    let has_unchanged_item =
        current_items.iter().any(|item| !should_compare_digests || sample.contains(item));

    if is_other_instance {
        let is_up_to_date = current_items.iter().any(|item| item.key == *greatest_key)
            || source.has_items(Side::Above, greatest_key).await?;
        if !is_up_to_date || (retains_items && !has_unchanged_item) {
            return Ok(Some(DATABASE_MISMATCH));
        }
    }
    let is_emptied = may_be_emptied
        && current_items.is_empty()
        && !(source.has_items(Side::Above, greatest_key).await?
            && source.has_items(Side::Below, greatest_key).await?);
    Ok((is_emptied || (is_other_storage && !has_unchanged_item)).then_some(SOURCE_REPLACED))
}
