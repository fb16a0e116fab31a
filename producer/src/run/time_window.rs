//! Assigns the time window of a step whose source is incremental by time.
//!
//! Rows do not commit in the order of their timestamps. A step therefore first records the hashes of its window's keys.
//! If the checksum of those keys changes, a later run compares the window with the hashes to find late items. The
//! hashes also reveal an item whose timestamp has moved into a later window.

use std::time::Duration;

use chrono::{SubsecRound, TimeDelta};
use chunkline_core::error::{Error, Result};
use chunkline_core::window::{TimeWindow, Window};
use chunkline_ledger::{CursorState, StepRecord};
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};

use super::cursor::Cursor;
use super::{late_items, sink_check, takeover, window_keys};
use crate::format::format_count;

/// Continues the window of a cancelled run, if there is one. Otherwise starts a window from the end of the last window
/// to the source's current time minus `lag`.
pub(super) async fn assign_time_window(
    cursor: &Cursor<'_>,
    field: &str,
    lag: Duration,
    look_back: Option<Duration>,
) -> Result<()> {
    let Cursor { ledger, job, step_index: index, source, execution, .. } = *cursor;
    let now = source.now().await?;
    let last_step = ledger.get_last_window(&job.definition, index).await?;
    // All unread items are reported in one error, since `--accept-late-items` accepts them all.
    let mut loss_descriptions = Vec::new();
    if let Some(last_step) = &last_step {
        loss_descriptions =
            late_items::find_late_items(cursor, field, last_step, look_back).await?;
    }
    let build_state = |is_continuation| CursorState::Time { is_continuation };
    if continue_cancelled_window(cursor, &build_state(true), &mut loss_descriptions).await? {
        return Ok(());
    }
    if let null_count @ 1.. = source.count_null_times().await? {
        emit_notice(
            NoticeLevel::Warning,
            &format!(
                "{field} is null in {}, which no run reads until it is set",
                format_count(null_count, "item")
            ),
        );
    }

    let after = last_step.as_ref().and_then(get_window).map(|window| window.through);
    let end = TimeDelta::from_std(lag).ok().and_then(|lag| now.checked_sub_signed(lag));
    let end = end.ok_or_else(|| {
        Error::fatal(format!("`lag` is too long: {lag:?} before {now} is out of range"))
    })?;
    let window = TimeWindow { after, through: end.trunc_subsecs(3).max(after.unwrap_or_default()) };

    cursor.ledger.delete_key_pages(&execution.into(), 0).await?;
    let repeated_keys = window_keys::record_keys(cursor, &execution.into(), window).await?;
    let repeat_description = (repeated_keys.count > 0).then(|| {
        let (items, keys) =
            (format_count(repeated_keys.count, "item"), repeated_keys.format_keys(cursor));
        format!("{field} has moved from an earlier window into this one in {items} {keys}")
    });
    if let Err(error) = report_lost_or_repeated_items(cursor, loss_descriptions, repeat_description)
    {
        ledger.delete_key_pages(&execution.into(), 0).await?;
        return Err(error);
    }
    emit_notice(NoticeLevel::Info, &format!("reading the items with {field} {window}"));
    cursor.start_window(Window::Time(window), &build_state(false)).await
}

pub(super) fn get_window(record: &StepRecord) -> Option<TimeWindow> {
    match record.as_chunk_step()?.window? {
        Window::Time(window) => Some(window),
        Window::Version { .. } => None,
    }
}

/// Takes over the window of a cancelled run, and returns whether there was one to continue. `loss_descriptions` is
/// reported before a window is continued or abandoned. Before a window is abandoned, a description of it is appended to
/// `loss_descriptions`.
async fn continue_cancelled_window(
    cursor: &Cursor<'_>,
    state: &CursorState,
    loss_descriptions: &mut Vec<String>,
) -> Result<bool> {
    let Cursor { producer, ledger, job, step_index: index, chunk_step, execution, .. } = *cursor;
    while let Some(cancelled_step) = ledger.find_cancelled_window(&job.definition, index).await? {
        let run = &cancelled_step.run;
        // If a later step has started, the cancelled step had ended, and the later step may have removed its rows from
        // the sink.
        let has_later_step = (ledger.list_steps(run).await?.iter())
            .any(|step| step.number > cancelled_step.number && step.definition.is_some());
        if has_later_step {
            ledger.reset_sink_baseline(&cancelled_step.step_id()).await?;
        }
        let resume_error = match ledger.get_run(run).await?.pruned {
            true => Some(Error::fatal("it was pruned")),
            false => {
                takeover::find_breaking_change(
                    producer,
                    job,
                    chunk_step,
                    std::slice::from_ref(&cancelled_step),
                )
                .await?
            }
        };
        if let Some(resume_error) = &resume_error
            && !chunk_step.has_idempotent_sink()
            && ledger.get_counts(&cancelled_step.step_id(), &[]).await?.rows_written > 0
            && (has_later_step || !sink_check::is_sink_empty(chunk_step).await?)
        {
            loss_descriptions.push(Error::fatal(format!(
                "the time window of the cancelled run {run} is incomplete and cannot be continued ({resume_error}), and \
                 reading it again would repeat the rows that it has written"
            )).with_code("window_incomplete").to_string());
            report_lost_or_repeated_items(cursor, std::mem::take(loss_descriptions), None)?;
            ledger.abandon_window(&cancelled_step).await?;
            continue;
        }
        report_lost_or_repeated_items(cursor, std::mem::take(loss_descriptions), None)?;
        emit_notice(
            NoticeLevel::Info,
            &format!("continuing the time window of the cancelled run {run}"),
        );
        let new_definition = resume_error
            .map(|_| cursor.build_definition(get_window(&cancelled_step).map(Window::Time)));
        ledger
            .continue_window(
                execution,
                &job.definition,
                &cancelled_step,
                new_definition.as_ref(),
                state,
            )
            .await?;
        return Ok(true);
    }
    Ok(false)
}

/// Fails if there are lost or repeated items, or only warns with `--accept-late-items`. `loss_descriptions` describe
/// items that no run will read, and `repeat_description` those that this run would apply a second time.
fn report_lost_or_repeated_items(
    cursor: &Cursor<'_>,
    loss_descriptions: Vec<String>,
    repeat_description: Option<String>,
) -> Result<()> {
    let loss_descriptions = (!loss_descriptions.is_empty()).then(|| loss_descriptions.join(".\n"));
    if cursor.producer.overrides.accept_late_items {
        loss_descriptions.inspect(|loss_descriptions| {
            emit_notice(
                NoticeLevel::Warning,
                &format!("{loss_descriptions}. Those items are left out"),
            )
        });
        repeat_description.inspect(|items| {
            emit_notice(NoticeLevel::Warning, &format!("{items}. They are applied again"))
        });
        return Ok(());
    }
    let loss_message = loss_descriptions.map(|loss_descriptions| {
        format!(
            "{loss_descriptions}. No later run will read those items. Handle them manually, then continue with `run --accept-late-items`"
        )
    });
    let repetition_message = repeat_description.map(|items| {
        Error::fatal(format!(
            "{items}, which would be applied twice. For rows that are updated, use `by = \"version\"` and an `upsert` \
             sink. If they are new rows that reuse keys, or you have removed their earlier results, apply them with \
             `run --accept-late-items`"
        )).with_code("item_time_moved").to_string()
    });
    let message = itertools::join(loss_message.into_iter().chain(repetition_message), ".\n");
    if message.is_empty() { Ok(()) } else { Err(Error::fatal(message)) }
}
