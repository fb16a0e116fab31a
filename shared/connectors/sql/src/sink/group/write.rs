//! Writes the sinks of a group in order, so that all rows of an item are written or none is.

use chunkline_connector::sink::{
    Commit, ItemIndex, ItemOutcome, SinkChunk, TableSink, UnwrittenItems,
};
use chunkline_core::error::Result;
use itertools::Itertools;

use super::member::{Member, MemberWrite};

/// Writes `chunks` to each of `members`. If one does not accept an item that an earlier one has written, all writes
/// are rolled back and repeated without that item.
pub(super) async fn write_members(
    members: &[Member],
    chunks: &[SinkChunk<'_>],
    commit: &mut Commit<'_>,
) -> Result<UnwrittenItems> {
    let Some(first_chunk) = chunks.first() else { return Ok(UnwrittenItems::new()) };
    commit.transaction.execute_script("SAVEPOINT sink_group").await?;
    let mut excluded_items = UnwrittenItems::new();
    let (writes, mut unwritten_items) = loop {
        let (mut writes, mut unwritten_items) = (Vec::new(), excluded_items.clone());
        let mut returned_values = vec![Vec::new(); chunks.len()];
        for member in members {
            let write =
                member.write(chunks, &unwritten_items, &mut returned_values, commit).await?;
            unwritten_items.extend(write.unwritten_items.clone());
            writes.push(write);
        }
        // Only the outcomes of the last sink with unwritten items are final. An earlier sink may have rejected an item
        // as a duplicate of one that is now excluded.
        match writes.iter().rposition(|write| !write.unwritten_items.is_empty()) {
            Some(index) if index > 0 || writes[0].needs_rollback => {
                excluded_items.append(&mut writes[index].unwritten_items);
                commit.transaction.execute_script("ROLLBACK TO sink_group").await?;
            }
            _ => break (writes, unwritten_items),
        }
    };

    for (member, write) in members.iter().zip(&writes) {
        let chunk_rows = chunks
            .iter()
            .enumerate()
            .map(|(index, chunk)| (chunk.number, write.get_chunk_rows(index)));
        member.sink.record_sample(commit, &chunk_rows.collect_vec()).await?;
    }
    let row_counts = writes.iter().map(|write| write.written_rows.len() as u64).collect_vec();
    commit.add_sink_row_counts(first_chunk.number, &row_counts).await?;
    for item in list_items_without_rows(chunks, &writes) {
        unwritten_items.entry(item).or_insert(ItemOutcome::Discarded);
    }
    Ok(unwritten_items)
}

/// Returns the items that have rows in `chunks`, but in none of `writes`.
fn list_items_without_rows(chunks: &[SinkChunk<'_>], writes: &[MemberWrite]) -> Vec<ItemIndex> {
    let mut is_written = chunks.iter().map(|chunk| vec![false; chunk.items.len()]).collect_vec();
    for ItemIndex { chunk, item } in writes.iter().flat_map(|write| &write.written_items) {
        is_written[*chunk][*item] = true;
    }
    let items = chunks.iter().enumerate().flat_map(|(chunk, input)| {
        input.count_rows_by_item().map(move |(item, _)| ItemIndex { chunk, item })
    });
    items.filter(|index| !is_written[index.chunk][index.item]).collect()
}
