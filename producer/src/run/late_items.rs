//! Detects items that arrived in a time window after a run had begun to read it.

use std::collections::HashSet;
use std::time::Duration;

use chunkline_core::bisection::Bisection;
use chunkline_core::error::{Error, Result};
use chunkline_core::execution::StepId;
use chunkline_core::window::{KeyChecksum, TimeWindow, Window};
use chunkline_ledger::{KeyPage, StepRecord, WindowSummary};

use super::cursor::Cursor;
use super::time_window::get_window;
use super::window_keys::{KEYS_PER_PAGE, ReportedKeys, record_keys};
use crate::format::format_count;

/// The ID of a step that recorded its window's keys in key pages, and the summary of those pages.
type RecordedWindow = (StepId, WindowSummary);

/// Returns descriptions of the late items in the step's earlier windows. `last_step` has the latest window. A window is
/// not checked if it ended more than `look_back` before the end of the latest window.
pub(super) async fn find_late_items(
    cursor: &Cursor<'_>,
    field: &str,
    last_step: &StepRecord,
    look_back: Option<Duration>,
) -> Result<Vec<String>> {
    let Cursor { ledger, job, step_index: index, chunk_step, .. } = *cursor;
    let Some(last_window) = get_window(last_step) else { return Ok(Vec::new()) };
    let mut windows = ledger.list_window_summaries(&job.definition, index).await?;
    let expired_count = windows.partition_point(|(_, summary)| {
        let age = (last_window.through - summary.window.through).to_std().unwrap_or_default();
        look_back.is_some_and(|look_back| age > look_back)
    });
    // Expired key pages are deleted only for an idempotent step. Any other step needs them to detect items that have
    // moved into a later window.
    for (step, _) in windows.drain(..expired_count).filter(|_| chunk_step.is_idempotent()) {
        ledger.delete_key_pages(&step, 0).await?;
    }

    let mut descriptions = Vec::new();
    for (index, checksum) in find_changed_windows(cursor, &windows).await? {
        descriptions.extend(compare_window(cursor, field, &mut windows[index], checksum).await?);
    }
    // Ledger version 1 recorded no keys, so the keys of all its windows are recorded under `last_step`.
    if last_step.cursor_state.is_none() {
        if windows.is_empty() {
            ledger.delete_key_pages(&last_step.step_id(), 0).await?;
            record_keys(cursor, &last_step.step_id(), TimeWindow { after: None, ..last_window })
                .await?;
        }
        if last_step.completed {
            let read_count = ledger.get_counts(&last_step.step_id(), &[]).await?.items_read;
            let late_count =
                compute_checksum(cursor, last_window).await?.key_count.saturating_sub(read_count);
            descriptions.extend(describe_late_items(
                late_count,
                &format!("{field} {last_window}"),
                &last_step.run,
            ));
        }
    }
    if descriptions.is_empty() {
        merge_windows(cursor, windows).await?;
    }
    Ok(descriptions)
}

async fn compute_checksum(cursor: &Cursor<'_>, window: TimeWindow) -> Result<KeyChecksum> {
    let source =
        cursor.job.open_source(&cursor.chunk_step.settings, Some(Window::Time(window))).await?;
    source.require_windowed()?.compute_key_checksum().await
}

/// Returns the index and the current checksum of each of `windows` whose keys have changed. The search bisects
/// `windows`, so it takes one query if none has changed.
async fn find_changed_windows(
    cursor: &Cursor<'_>,
    windows: &[RecordedWindow],
) -> Result<Vec<(usize, KeyChecksum)>> {
    let (mut changed_windows, mut bisection) = (Vec::new(), Bisection::new(windows, usize::MAX));
    while let Some(group) = bisection.pop_batch() {
        let ((_, first), (_, last)) = (&group[0], &group[group.len() - 1]);
        let checksum =
            compute_checksum(cursor, TimeWindow { after: first.window.after, ..last.window })
                .await?;
        let recorded_checksum =
            group.iter().fold(KeyChecksum::default(), |sum, (_, summary)| sum + summary.checksum);
        let has_same_key_name = group
            .iter()
            .all(|(_, summary)| summary.key_name == cursor.chunk_step.definition.key_name);
        let has_changed = checksum != recorded_checksum || !has_same_key_name;
        if has_changed && !bisection.split_batch(group) {
            let index = windows.element_offset(&group[0]).expect("`group` is part of `windows`");
            changed_windows.push((index, checksum));
        }
    }
    Ok(changed_windows)
}

/// Describes the late items of a window whose keys now have `checksum`. If there are none, or `--accept-late-items` is
/// set, stores `checksum` in the window's summary.
async fn compare_window(
    cursor: &Cursor<'_>,
    field: &str,
    (step, summary): &mut RecordedWindow,
    checksum: KeyChecksum,
) -> Result<Option<String>> {
    let is_accepted = cursor.producer.overrides.accept_late_items;
    let window = summary.window;
    // If the source's `key` setting has changed, the recorded hashes are not comparable. The key counts are compared
    // instead, but deletions can cancel out late items in the count, so the key change is always reported.
    if summary.key_name != cursor.chunk_step.definition.key_name {
        let late_count = checksum.key_count.saturating_sub(summary.checksum.key_count);
        if is_accepted {
            // Page 0 is not deleted, since it holds the old summary until the new one is stored. If the process crashes
            // before then, the next run finds the old summary and records the keys again.
            cursor.ledger.delete_key_pages(step, 1).await?;
            record_keys(cursor, step, window).await?;
        }
        let late_items = describe_late_items(late_count, &format!("{field} {window}"), &step.run);
        return Ok(late_items.or_else(|| Some(Error::fatal(format!(
            "the source's key has changed from `{}` to `{}`, so the window {field} {window} cannot be checked for late items",
            summary.key_name, cursor.chunk_step.definition.key_name
        )).with_code("window_key_changed").to_string())));
    }
    let late_keys = find_unrecorded_keys(cursor, step, window).await?;
    if late_keys.count == 0 || is_accepted {
        summary.checksum = checksum;
        summary.hash_count += late_keys.count as usize;
        cursor.ledger.put_window_summary(cursor.execution, step, summary).await?;
    }
    let description = format!("{field} {window} {}", late_keys.format_keys(cursor));
    Ok(describe_late_items(late_keys.count, &description, &step.run))
}

/// Returns the keys in `window` that are not in the key pages of `step`. With `--accept-late-items`, also adds them to
/// the pages.
async fn find_unrecorded_keys(
    cursor: &Cursor<'_>,
    step: &StepId,
    window: TimeWindow,
) -> Result<ReportedKeys> {
    let Cursor { producer, ledger, job, chunk_step, execution, .. } = *cursor;
    let source = job.open_source(&chunk_step.settings, Some(Window::Time(window))).await?;
    let (mut late_keys, mut after_key) = (ReportedKeys::default(), None);
    for page_number in 0.. {
        let Some(mut page) = ledger.get_key_page(step, page_number).await? else { break };
        let recorded_hashes: HashSet<[u8; 8]> = page.get_hashes().iter().copied().collect();
        let previous_count = late_keys.count;
        loop {
            let keys = source
                .require_windowed()?
                .list_keys(after_key.as_ref(), page.last_key.as_ref(), KEYS_PER_PAGE + 1)
                .await?;
            for key in keys.iter().filter(|key| !recorded_hashes.contains(&KeyPage::hash_key(key)))
            {
                late_keys.add_key(key);
                page.add_key(key);
            }
            let Some(last_key) = keys.get(KEYS_PER_PAGE) else { break };
            after_key = Some(last_key.clone());
        }
        if producer.overrides.accept_late_items && late_keys.count > previous_count {
            ledger.put_key_page(execution, &job.definition, (step, page_number), &page).await?;
        }
        after_key = page.last_key;
    }
    Ok(late_keys)
}

/// Merges each of `windows` into the next if their hashes fit in one page, so that the window count does not grow with
/// the run count.
async fn merge_windows(cursor: &Cursor<'_>, mut windows: Vec<RecordedWindow>) -> Result<()> {
    let Cursor { ledger, job, execution, .. } = *cursor;
    for index in 1..windows.len() {
        let [(earlier_step, earlier_summary), (step, summary)] = &mut windows[index - 1..=index]
        else {
            unreachable!("the range has two elements")
        };
        if summary.window.after == Some(earlier_summary.window.through)
            && summary.hash_count + earlier_summary.hash_count < KEYS_PER_PAGE
            && let Some(earlier_page) = ledger.get_key_page(earlier_step, 0).await?
            && let Some(mut page) = ledger.get_key_page(step, 0).await?
        {
            page.merge_page(&earlier_page);
            summary.window.after = earlier_summary.window.after;
            summary.hash_count += earlier_summary.hash_count;
            summary.checksum = summary.checksum + earlier_summary.checksum;
            ledger
                .replace_key_pages(execution, &job.definition, [earlier_step, step], &page, summary)
                .await?;
        }
    }
    Ok(())
}

fn describe_late_items(late_count: u64, description: &str, run_id: &str) -> Option<String> {
    let items = format_count(late_count, "item");
    (late_count > 0).then(|| {
        let message = format!(
            "{items} with {description} arrived after run {run_id} had begun to read that window; a longer `lag` prevents this"
        );
        Error::fatal(message).with_code("late_items").to_string()
    })
}
