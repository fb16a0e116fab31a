//! A simplified source interface, based on keyset pagination.

use std::fmt;

use async_trait::async_trait;
use chunkline_core::bounds::{Bounds, ModuloPartition};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Item, Key, Row, Value};
use tokio::sync::mpsc;

use super::{Partitioned, Source};

/// Rows in key order. Every implementation is also a [`Source`], which supports resuming and retries.
#[async_trait]
pub trait PagedSource: Send + Sync {
    /// Either `i64` or `String`. Strings are compared bytewise. A row's key must not change during a run.
    type Key: PageKey;

    fn columns(&self) -> &Columns;

    /// Describes what the keys refer to, such as "the orders of shop 7". A run cannot be resumed if this text has
    /// changed.
    fn identity(&self) -> String;

    /// Returns the first rows whose keys are greater than `after`, in ascending order. `after` need not be an existing
    /// key. A page is held in memory, so about 1,000 rows is a suitable size. Only an empty page ends the source. Calls
    /// may be concurrent or repeated, and one that fails with [`Error::transient`] is retried.
    async fn page(&self, after: Option<Self::Key>) -> Result<Vec<(Self::Key, Row)>>;

    /// Return `Some(self)` from a source that implements [`Partitioned`], so that consumers read their own pages.
    fn as_partitioned(&self) -> Option<&dyn Partitioned> {
        None
    }

    /// Whether [`Self::count`] may be called. Return `false` if counting is impossible or expensive: progress is then
    /// shown without a total, and a percentage `skip_limit` is checked at the end of the step.
    fn is_countable(&self) -> bool {
        true
    }

    /// Returns the row count, for progress and for a percentage `skip_limit`. The default reads every page.
    async fn count(&self) -> Result<u64> {
        let (mut count, mut after) = (0, None);
        loop {
            let mut page = fetch_validated_page(self, after).await?;
            count += page.len() as u64;
            let Some((last_key, _)) = page.pop() else { return Ok(count) };
            after = Some(last_key);
        }
    }
}

pub trait PageKey: Ord + Clone + fmt::Display + Into<Value> + Send + Sync {
    fn from_value(value: &Value) -> Option<Self>;

    /// Returns a key slightly less than `self`, or `None` if `self` is the minimum.
    fn get_lower_key(&self) -> Option<Self>;
}

impl PageKey for i64 {
    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Integer(number) = value { Some(*number) } else { None }
    }

    fn get_lower_key(&self) -> Option<Self> {
        self.checked_sub(1)
    }
}

impl PageKey for String {
    fn from_value(value: &Value) -> Option<Self> {
        if let Value::Text(text) = value { Some(text.clone()) } else { None }
    }

    fn get_lower_key(&self) -> Option<Self> {
        let mut lower_key = self.clone();
        lower_key.pop().map(|_| lower_key)
    }
}

#[async_trait]
impl<S: PagedSource> Source for S {
    fn columns(&self) -> &Columns {
        PagedSource::columns(self)
    }

    fn identity(&self) -> String {
        PagedSource::identity(self)
    }

    fn key_name(&self) -> String {
        "key".to_owned()
    }

    fn as_partitioned(&self) -> Option<&dyn Partitioned> {
        PagedSource::as_partitioned(self)
    }

    fn is_countable(&self) -> bool {
        PagedSource::is_countable(self)
    }

    async fn count(&self) -> Result<u64> {
        PagedSource::count(self).await
    }

    async fn read(&self, bounds: &Bounds, sender: mpsc::Sender<Vec<Item>>) -> Result<()> {
        let (mut after, through, requested_keys) = match bounds {
            Bounds::Range { after, through, .. } => (
                after.as_ref().map(to_page_key).transpose()?,
                through.as_ref().map(to_page_key).transpose()?,
                None,
            ),
            Bounds::Keys(keys) => {
                let mut keys = keys.iter().map(to_page_key).collect::<Result<Vec<S::Key>>>()?;
                keys.sort();
                (None, keys.last().cloned(), Some(keys))
            }
        };
        let is_requested = |key: &S::Key| {
            through.as_ref().is_none_or(|through| key <= through)
                && !matches!(bounds, Bounds::Range { residue: Some(partition), .. } if !is_in_partition(key, *partition))
                && requested_keys
                    .as_ref()
                    .is_none_or(|requested_keys| requested_keys.binary_search(key).is_ok())
        };
        while through.is_none() || after < through {
            if let Some(requested_keys) = &requested_keys {
                let next_key = requested_keys
                    .get(requested_keys.partition_point(|key| Some(key) <= after.as_ref()));
                let Some(next_key) = next_key else { break };
                after = after.max(next_key.get_lower_key());
            }
            let page = fetch_validated_page(self, after).await?;
            let Some((last_key, _)) = page.last() else { break };
            after = Some(last_key.clone());
            let build_item = |(key, row): (S::Key, Row)| Item {
                key: Key([key.into()].into()),
                row: Ok(row),
                digest: 0,
            };
            let items: Vec<Item> =
                page.into_iter().filter(|(key, _)| is_requested(key)).map(build_item).collect();
            if !items.is_empty() && sender.send(items).await.is_err() {
                break;
            }
        }
        Ok(())
    }
}

/// Fetches the page after `after` and validates its rows. Unordered keys would make a resumed run skip or repeat rows.
async fn fetch_validated_page<S: PagedSource + ?Sized>(
    source: &S,
    after: Option<S::Key>,
) -> Result<Vec<(S::Key, Row)>> {
    let page = source.page(after.clone()).await?;
    let build_page_error = |violation: String| {
        Error::fatal(format!(
            "the source of {} returned {violation}",
            PagedSource::identity(source)
        ))
    };
    let mut previous_key = after.as_ref();
    for (key, row) in &page {
        if let Some(previous_key) =
            previous_key.replace(key).filter(|previous_key| key <= *previous_key)
        {
            return Err(build_page_error(format!(
                "the key {key} after {previous_key}; keys must ascend"
            )));
        }
        PagedSource::columns(source).check(row).map_err(build_page_error)?;
    }
    Ok(page)
}

/// A key that is not an integer belongs to the partition with remainder 0.
fn is_in_partition(
    key: &impl PageKey,
    ModuloPartition { modulo, remainder }: ModuloPartition,
) -> bool {
    let number = i64::from_value(&key.clone().into()).unwrap_or(0);
    number.rem_euclid(modulo.into()) == i64::from(remainder)
}

fn to_page_key<K: PageKey>(key: &Key) -> Result<K> {
    let page_key = key.0.first().and_then(K::from_value);
    page_key.ok_or_else(|| Error::fatal(format!("the run's key {key} is not of the source's type")))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rand::prelude::*;

    use super::*;
    use crate::source::SourceStream;

    struct ListSource {
        keys: Vec<String>,
        page_size: usize,
        columns: Columns,
    }

    #[async_trait]
    impl PagedSource for ListSource {
        type Key = String;

        fn columns(&self) -> &Columns {
            &self.columns
        }

        fn identity(&self) -> String {
            "a list".to_owned()
        }

        async fn page(&self, after: Option<String>) -> Result<Vec<(String, Row)>> {
            let remaining_keys = self.keys.iter().filter(|key| Some(*key) > after.as_ref());
            Ok(remaining_keys.take(self.page_size).map(|key| (key.clone(), Row::new())).collect())
        }
    }

    async fn read_keys(keys: &[String], page_size: usize, bounds: Bounds) -> Result<Vec<String>> {
        let source: Arc<dyn Source> =
            Arc::new(ListSource { keys: keys.to_vec(), page_size, columns: Columns::default() });
        assert_eq!(source.count().await?, keys.len() as u64);
        let items = SourceStream::start(&source, bounds).collect_items().await?;
        Ok(items.iter().map(|item| item.key.to_string()).collect())
    }

    #[tokio::test]
    async fn read_returns_exactly_the_items_within_bounds() {
        let words = ["", "a", "aa", "ab", "abc", "b", "ba", "é", "éa", "날"].map(String::from);
        let build_key = |word: &String| Key([word.as_str().into()].into());
        for seed in 0..300 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let mut sample_words =
                || words.iter().filter(|_| rng.random()).cloned().collect::<Vec<_>>();
            let (keys, retried_keys) = (sample_words(), sample_words());
            let (after, through) = (retried_keys.first(), retried_keys.get(3));
            let page_size = rng.random_range(1..5);

            let mut expected = keys.clone();
            expected
                .retain(|word| Some(word) > after && through.is_none_or(|through| word <= through));
            let range = Bounds::range(after.map(build_key), through.map(build_key));
            assert_eq!(read_keys(&keys, page_size, range).await, Ok(expected), "seed {seed}");

            let expected =
                keys.iter().filter(|word| retried_keys.contains(word)).cloned().collect();
            let requested_keys = Bounds::Keys(retried_keys.iter().map(build_key).collect());
            assert_eq!(
                read_keys(&keys, page_size, requested_keys).await,
                Ok(expected),
                "seed {seed}"
            );
        }
    }

    #[tokio::test]
    async fn non_ascending_keys_are_rejected() {
        for keys in [["b", "a"], ["a", "a"]] {
            let error =
                read_keys(&keys.map(String::from), 9, Bounds::range(None, None)).await.unwrap_err();
            assert!(error.to_string().contains("keys must ascend"), "{error}");
        }
    }
}
