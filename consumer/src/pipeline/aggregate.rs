//! An aggregate and the processors after it. Each chunk yields partial aggregates, which only the sink may combine.

use chunkline_connector::processor::FieldOrigin;
use chunkline_connector::sink::Sink;
use chunkline_core::bounds::Bounds;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Aggregation, Columns, Group, Item, Key, Merge, Value, encode_hash_key};
use chunkline_database::{ConflictPolicy, WriteMode};
use chunkline_job::{AggregateSettings, ConfigTable};
use itertools::Itertools;

use super::{BuildContext, ProcessorChain, RowBatch, Stage};

pub(crate) struct AggregateStage {
    pub aggregation: Aggregation,
    /// The processors after the aggregate. They receive a group's keys, but not its measures.
    processors: ProcessorChain,
    /// The output columns of `processors`, followed by the measures.
    columns: Columns,
    /// The origin of each of `columns`. The index in `FieldOrigin::Input` refers to a field of the source.
    pub(super) origins: Vec<FieldOrigin>,
    /// The field indexes of the sink's key. Set only if two groups can have the same sink key and differ in a field
    /// that the sink overwrites.
    pub(super) shared_sink_key: Option<Vec<usize>>,
}

impl AggregateStage {
    pub(super) async fn new(
        settings: &ConfigTable,
        later_stages: &[Stage],
        input_chain: &ProcessorChain,
        build_context: BuildContext<'_>,
    ) -> Result<Self> {
        let aggregation = AggregateSettings::build_aggregation(settings, &input_chain.columns)?;
        let append_measures = |columns: &Columns| -> Columns {
            columns
                .iter()
                .chain(aggregation.measures.iter().map(|measure| &measure.column))
                .cloned()
                .collect()
        };
        let build_error = |code: &'static str, reason: &str| {
            settings.table_error(format!(
                "a processor after this aggregate {reason}. Each chunk yields only partial totals, so the \
                 result would depend on the chunk size; do that in a later step, which reads the final totals"
            )).with_code(code)
        };

        let keys = aggregation.key_columns();
        let processors = match ProcessorChain::new(later_stages, &keys, build_context).await {
            Ok(processors) if processors.calls_out() => {
                return Err(build_error("aggregate_followed_by_call", "calls an API or a command"));
            }
            Ok(processors) => processors,
            Err(_) => {
                ProcessorChain::new(later_stages, &append_measures(&keys), build_context).await?;
                return Err(build_error("aggregate_measure_read", "uses a count, sum, min or max"));
            }
        };
        let columns = append_measures(&processors.columns);
        let key_origins = processors.origins.iter().map(|origin| match origin {
            FieldOrigin::Input(key) => input_chain.origins[aggregation.group_by[*key]],
            other => *other,
        });
        let measure_origins = aggregation.measures.iter().map(|measure| match measure.field {
            Some(field) if input_chain.origins[field] != FieldOrigin::Computed => {
                FieldOrigin::Copied
            }
            _ => FieldOrigin::Computed,
        });
        let origins = key_origins.chain(measure_origins).collect();
        let duplicate_name = columns.names().duplicates().next().map(str::to_owned);
        match duplicate_name {
            Some(name) if later_stages.is_empty() => {
                Err(settings.table_error(format!("two fields are called `{name}`")))
            }
            Some(name) => {
                Err(build_error("aggregate_measure_overwritten", &format!("sets `{name}`")))
            }
            None => Ok(Self { aggregation, processors, columns, origins, shared_sink_key: None }),
        }
    }

    pub(super) fn columns(&self) -> &Columns {
        &self.columns
    }

    /// Checks that `sink` merges each measure with the matching function, and sums no other field. Returns the sink's
    /// conflict policy.
    pub(super) fn check_sink_merges<'a>(&self, sink: &'a dyn Sink) -> Result<&'a ConflictPolicy> {
        let policy = sink.as_table().map(|table| table.policy());
        let Some(policy) = policy.filter(|policy| policy.mode == WriteMode::Accumulate) else {
            return Err(Error::fatal(
                "each chunk yields partial totals, so the sink needs mode = \"accumulate\"",
            )
            .with_code("aggregate_needs_accumulate"));
        };
        let first_measure_index = self.processors.columns.len();
        for (field, name) in self.columns.names().enumerate() {
            let expected_merge = field
                .checked_sub(first_measure_index)
                .map(|measure| self.aggregation.measures[measure].merge);
            let hint = match (expected_merge, policy.merges[field]) {
                (None, Some(Merge::Add)) => {
                    "is the same for a whole group, and would be added once for each chunk"
                }
                (None, _) => continue,
                (expected_merge, merge) if expected_merge == merge => continue,
                (Some(Merge::Add), _) => "is a part of a count or sum, and belongs in `add`",
                (Some(Merge::Min), _) => "is the minimum of one chunk, and belongs in `min`",
                (Some(Merge::Max), _) => "is the maximum of one chunk, and belongs in `max`",
            };
            return Err(
                Error::fatal(format!("`{name}` {hint}")).with_code("aggregate_merge_mismatch")
            );
        }
        Ok(policy)
    }

    /// Sets `shared_sink_key`, which makes [`Self::process`] track the order of groups. It is set only if `policy`
    /// depends on row order and `policy.key` omits a field of `group_by`.
    pub(super) fn configure_order_tracking(&mut self, policy: &ConflictPolicy) {
        let is_in_sink_key = |key| {
            policy
                .key
                .iter()
                .any(|field| self.processors.origins.get(*field) == Some(&FieldOrigin::Input(key)))
        };
        let has_one_group_per_key = (0..self.aggregation.group_by.len()).all(is_in_sink_key);
        self.shared_sink_key =
            (policy.depends_on_order() && !has_one_group_per_key).then(|| policy.key.clone());
    }

    /// Returns a key for each of the `group_count` groups of `batch`. If `shared_sink_key` is set, the key is the index
    /// of the group's last item, followed by that item's key. Otherwise it is the group's index.
    fn build_group_keys(&self, batch: &RowBatch, group_count: usize) -> Vec<Key> {
        let build_key = |index: usize, key: &Key| {
            Key([Value::Integer(index as i64)].into_iter().chain(key.0.iter().cloned()).collect())
        };
        let mut keys = (0..group_count as i64).map(Key::from).collect_vec();
        if self.shared_sink_key.is_none() {
            return keys;
        }
        // A pushdown result has no items. All items that it covers are at or before the end of its range.
        if let Some(Bounds::Range { through: Some(through), .. }) = &batch.header.bounds {
            keys.fill(build_key(0, through));
        }
        let (_, membership) = self.aggregation.group_rows(batch.rows());
        for (group, item) in membership.into_iter().zip(batch.item_indexes()) {
            keys[group] = build_key(*item, batch.get_key(*item));
        }
        keys
    }

    /// Marks every group of a pushdown result as failed if ordering the groups requires the source items. The caller
    /// then falls back to reading those items.
    fn reject_if_order_is_unknown(&self, pushdown_groups: &mut RowBatch) {
        let Some(key) = &self.shared_sink_key else { return };
        let is_contiguous = matches!(
            pushdown_groups.header.bounds,
            Some(Bounds::Range { through: Some(_), residue: None, .. })
        );
        // Ignore case and trailing whitespace, because the sink's collation may treat such keys as equal.
        let normalize_value =
            |value: &Value| Value::from(value.to_string().trim_end().to_lowercase());
        let mut keys = pushdown_groups.rows().iter().map(|row| {
            encode_hash_key(&key.iter().map(|field| normalize_value(&row[*field])).collect_vec())
        });
        if !(is_contiguous && keys.all_unique()) {
            pushdown_groups
                .update_rows(|_, _| Err(Error::item("the order of the groups is unknown")));
        }
    }

    /// Runs the `groups` of `input` through the processors, and coerces the rows for `sink`. Returns a batch with one
    /// item per group, in the same order.
    pub async fn process(
        &self,
        input: &RowBatch,
        groups: &[Group],
        sink: &dyn Sink,
    ) -> Result<RowBatch> {
        let build_item =
            |(group, key): (&Group, Key)| Item { key, row: Ok(group.key.clone()), digest: 0 };
        let keys = self.build_group_keys(input, groups.len());
        let mut batch =
            RowBatch::new(input.header.clone(), groups.iter().zip(keys).map(build_item).collect());
        self.processors.process(&mut batch, None).await?;
        batch.update_rows(|group, row| {
            row.extend_from_slice(&groups[group].measures);
            Ok(())
        });
        if input.item_count() == 0 {
            self.reject_if_order_is_unknown(&mut batch);
        }
        batch.coerce_rows(sink);
        Ok(batch)
    }
}
