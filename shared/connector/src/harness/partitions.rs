//! The conformance check of a partitioned source.

use std::sync::Arc;

use chunkline_core::bounds::{Bounds, ModuloPartition};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::Item;
use itertools::Itertools;

use crate::source::{Boundary, Partition, Source, SourceStream};

/// Fails unless the ranges that a producer would plan for `source` contain each of `items` exactly once.
pub(super) async fn check_coverage(source: &Arc<dyn Source>, items: &[Item]) -> Result<()> {
    let Some(partitioned_source) = source.as_partitioned() else { return Ok(()) };
    let modulo_partitions = match partitioned_source.partition() {
        Some(Partition::Modulo(modulo)) => (0..modulo.0)
            .map(|remainder| Some(ModuloPartition { modulo: modulo.0, remainder }))
            .collect(),
        _ => vec![None],
    };
    // Compares the `Debug` output, so that NaN equals itself.
    let format_sorted =
        |items: &[Item]| items.iter().map(|item| format!("{item:?}")).sorted().collect_vec();
    let build_error =
        |message: String| Error::fatal(message).with_code("source_partitions_invalid");

    let total_count = items.len() as u64;
    for items_per_range in [total_count / 7 + 1, total_count.max(1), total_count + 1] {
        let (mut after, mut covered_items, mut boundaries) = (None, Vec::new(), Vec::new());
        while let Some(Boundary { through, is_last }) =
            partitioned_source.get_next_boundary(after.as_ref(), items_per_range).await?
        {
            if boundaries.contains(&through) {
                return Err(build_error(format!(
                    "`get_next_boundary` returned the key {through} twice"
                )));
            }
            for modulo_partition in &modulo_partitions {
                let bounds = Bounds::Range {
                    after: after.clone(),
                    through: Some(through.clone()),
                    residue: *modulo_partition,
                };
                covered_items.extend(SourceStream::start(source, bounds).collect_items().await?);
            }
            if is_last {
                break;
            }
            boundaries.push(through.clone());
            after = Some(through);
        }
        if format_sorted(&covered_items) != format_sorted(items) {
            return Err(build_error(format!(
                "the ranges for item_count {items_per_range} contain {} items; expected each of the {total_count} items once",
                covered_items.len()
            )));
        }
    }
    Ok(())
}
