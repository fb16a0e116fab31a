//! Assigns the version range of a step whose source is incremental by version.
//!
//! Rows do not commit in version order, and an application may set an old version. A step therefore first records a
//! hash of each key with its version. The next run extends its window down to the lowest version whose hash is not
//! recorded. It may then read unchanged rows again, which is safe because the sink upserts.

use std::collections::HashSet;
use std::mem::{discriminant, replace};
use std::time::Duration;

use chunkline_connector::source::{VersionDistance, VersionedKey, Windowed};
use chunkline_core::error::{Error, Result};
use chunkline_core::window::{Version, Window};
use chunkline_ledger::{CursorState, KeyPage, StepRecord};
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};

use super::cursor::Cursor;
use super::window_keys::{KEYS_PER_PAGE, ReportedKeys};
use crate::format::format_count;

/// The default `overlap` for a timestamp version. It covers a row whose version is unchanged because the row was
/// updated twice within the column's timestamp resolution.
const DEFAULT_TIME_OVERLAP: Duration = Duration::from_secs(300);

/// The result of comparing the source's versions with the recorded hashes. A bound of `None` means no lower bound.
struct VersionScan {
    /// The window's lower bound if there are no late items.
    planned_bound: Option<i64>,
    /// The lower bound that includes every late item.
    extended_bound: Option<i64>,
    /// The items below `planned_bound` whose hash is not recorded.
    late_keys: ReportedKeys,
    max_version: Option<Version>,
}

pub(super) async fn assign_version_window(
    cursor: &Cursor<'_>,
    field: &str,
    overlap: Option<VersionDistance>,
    look_back: Option<VersionDistance>,
) -> Result<()> {
    let Cursor { ledger, job, step_index: index, chunk_step, execution, .. } = *cursor;
    let last_step = ledger.get_last_window(&job.definition, index).await?;
    let last_version = match last_step.as_ref().and_then(|step| step.cursor_state.as_ref()) {
        Some(CursorState::Version { max_version }) => *max_version,
        _ => None,
    };
    let planned_bound = match last_step.as_ref().zip(last_version) {
        Some((step, version)) => compute_planned_bound(cursor, step, version, overlap).await?,
        None => None,
    };

    let min_version =
        look_back.zip(last_version).map(|(distance, version)| distance.subtract_from(version));
    let source =
        job.open_source(&chunk_step.settings, Some(Window::Version { min_version })).await?;
    let mut scan = VersionScan {
        planned_bound,
        extended_bound: planned_bound,
        late_keys: ReportedKeys::default(),
        max_version: None,
    };
    record_versions(cursor, source.require_windowed()?, last_step.as_ref(), |item, is_recorded| {
        scan.add_item(field, item, is_recorded)
    })
    .await?;

    let max_version = match scan.max_version.or(last_version) {
        // Clamp to the source's clock, so that a future timestamp cannot move the cursor into the future.
        Some(Version::Time(time)) => Some(Version::Time(time.min(cursor.source.now().await?))),
        version => version,
    };
    let window = Window::Version { min_version: choose_bound(cursor, field, &scan).await? };
    cursor.start_window(window, &CursorState::Version { max_version }).await?;
    ledger.delete_other_key_pages(execution, &job.definition).await
}

/// Returns the bound that is `overlap` below `last_version`. If `last_step` is incomplete or has failed items, the
/// bound is lowered to include that step's window, since the step recorded hashes for items that it did not write.
async fn compute_planned_bound(
    cursor: &Cursor<'_>,
    last_step: &StepRecord,
    last_version: Version,
    overlap: Option<VersionDistance>,
) -> Result<Option<i64>> {
    let overlap = overlap.unwrap_or(match last_version {
        Version::Time(_) => VersionDistance::Duration(DEFAULT_TIME_OVERLAP),
        Version::Integer(_) => VersionDistance::Count(0),
    });
    let bound = Some(overlap.subtract_from(last_version));
    let counts = cursor.ledger.get_counts(&last_step.step_id(), &[]).await?;
    let is_written = last_step.completed && counts.count_unresolved_failures() == 0;
    Ok(match last_step.as_chunk_step().and_then(|definition| definition.window) {
        Some(Window::Version { min_version }) if !is_written => bound.min(min_version),
        _ => bound,
    })
}

/// Stores the hashes of the versions in `source` as the key pages of the cursor's step. Calls `visit_item` with each
/// item that has a version, and with whether its hash is in the pages of `last_step`.
async fn record_versions(
    cursor: &Cursor<'_>,
    source: &dyn Windowed,
    last_step: Option<&StepRecord>,
    mut visit_item: impl FnMut(&VersionedKey, bool) -> Result<()>,
) -> Result<()> {
    let Cursor { ledger, job, chunk_step, execution, .. } = *cursor;
    let step = execution.into();
    ledger.delete_key_pages(&step, 0).await?;
    // Ignore `last_step` if `key_name` has changed, since its page bounds are not comparable with the current keys.
    let last_step = last_step.filter(|step| {
        step.as_chunk_step()
            .is_some_and(|definition| definition.key_name == chunk_step.definition.key_name)
    });
    let create_page = || KeyPage::new(None, &[]);
    let (mut page, mut page_number, mut after_key) = (create_page(), 0, None);
    for recorded_page_number in 0.. {
        let recorded_page = match last_step {
            Some(last_step) => {
                ledger.get_key_page(&last_step.step_id(), recorded_page_number).await?
            }
            None => None,
        };
        let recorded_page = recorded_page.unwrap_or_else(create_page);
        let recorded_hashes: HashSet<_> = recorded_page.get_hashes().iter().collect();
        loop {
            let through_key = recorded_page.last_key.as_ref();
            let mut items =
                source.list_versions(after_key.as_ref(), through_key, KEYS_PER_PAGE + 1).await?;
            // An item with a null version is in every window.
            for item in items.iter().filter(|item| !item.value.is_null()) {
                let hash = KeyPage::hash_values(item.key.0.iter().chain([&item.value]));
                visit_item(item, recorded_hashes.contains(&hash))?;
                page.add_hash(hash);
                if page.get_hashes().len() == KEYS_PER_PAGE {
                    let mut full_page = replace(&mut page, create_page());
                    full_page.last_key = Some(item.key.clone());
                    ledger
                        .put_key_page(execution, &job.definition, (&step, page_number), &full_page)
                        .await?;
                    page_number += 1;
                }
            }
            if items.len() <= KEYS_PER_PAGE {
                break;
            }
            after_key = items.pop().map(|item| item.key);
        }
        after_key = recorded_page.last_key;
        if after_key.is_none() {
            break;
        }
    }
    ledger.put_key_page(execution, &job.definition, (&step, page_number), &page).await
}

impl VersionScan {
    fn add_item(&mut self, field: &str, item: &VersionedKey, is_recorded: bool) -> Result<()> {
        if let Some((version, max_version)) = item.version.zip(self.max_version)
            && discriminant(&version) != discriminant(&max_version)
        {
            return Err(Error::fatal(format!(
                "`{field}` holds both dates and numbers; a version must have one type"
            )));
        }
        self.max_version = self.max_version.max(item.version);
        let bound = item.version.map(Version::to_bound);
        if !is_recorded && bound < self.planned_bound {
            self.extended_bound = self.extended_bound.min(bound);
            self.late_keys.add_key(&item.key);
        }
        Ok(())
    }
}

/// Returns the bound that includes the late items, unless reading unchanged items again could repeat a call that is not
/// idempotent. A call can be repeated once `prune` has deleted the saved responses of those items.
async fn choose_bound(cursor: &Cursor<'_>, field: &str, scan: &VersionScan) -> Result<Option<i64>> {
    let Cursor { producer, ledger, job, step_index: index, chunk_step, execution, .. } = *cursor;
    if scan.late_keys.count == 0
        || chunk_step.has_idempotent_processors()
        || !ledger.has_pruned_window(&job.definition, index).await?
    {
        return Ok(scan.extended_bound);
    }
    let description = format!(
        "`{field}` is below the cursor in {} {}",
        format_count(scan.late_keys.count, "changed item"),
        scan.late_keys.format_keys(cursor)
    );
    if producer.overrides.accept_late_items {
        emit_notice(NoticeLevel::Warning, &format!("{description}. Those items are left out"));
        return Ok(scan.planned_bound);
    }
    ledger.delete_key_pages(&execution.into(), 0).await?;
    Err(Error::fatal(format!(
        "{description}, and reading from that version would repeat calls whose responses are pruned. Set `{field}` to a \
         current version in those items, or leave them out with `run --accept-late-items`"
    ))
    .with_code("late_items"))
}
