//! A listing that changes while it is read. `--limit` pauses a run between two pages.

use chrono::{TimeDelta, Utc};
use chunkline_simulator::{TicketOrder, TicketSettings};
use chunkline_tests::on_each;

use super::*;

on_each!([rabbit = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    an_expired_cursor_restarts_the_listing,
);

async fn pause_after_three_pages(env: &TestEnvironment, api: &Simulator) {
    let initial_fetch_count = count_page_fetches(api);
    env.run_job(&["--limit", "25"]).await.assert_exit_code(4).assert_item_counts([25, 0, 0]);
    assert_eq!(count_page_fetches(api) - initial_fetch_count, 3);
}

async fn an_expired_cursor_restarts_the_listing(mut env: TestEnvironment) {
    let api = start_ticket_api(&mut env, 55).await;
    env.write_job(&build_ticket_job(&api, "", CURSOR_PAGINATION));
    let _consumers = env.start_consumers(1).await;
    pause_after_three_pages(&env, &api).await;
    api.update_behaviour(|behaviour| behaviour.tickets.cursor_generation += 1);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([55, 0, 0]);
    assert_ticket_ids(&env, 1..=55).await;
    assert_eq!(Vec::from_iter(api.get_page_fetch_counts().into_values()), [2, 2, 2, 1, 1, 1]);
}

#[tokio::test]
async fn rows_that_shift_between_numbered_pages_are_neither_duplicated_nor_lost() {
    type Change = fn(&mut TicketSettings);
    let cases: [(_, _, Change); 4] = [
        (PAGE_NUMBER_PAGINATION, TicketOrder::Newest, |tickets| tickets.count += 3),
        (PAGE_NUMBER_PAGINATION, TicketOrder::Id, |tickets| tickets.deleted_ids.push(2)),
        (PAGE_NUMBER_PAGINATION, TicketOrder::Oldest, |tickets| {
            _ = tickets.edit_times.insert(2, Utc::now())
        }),
        (OFFSET_PAGINATION, TicketOrder::Oldest, |tickets| {
            _ = tickets.edit_times.insert(2, Utc::now())
        }),
    ];
    for (pagination, order, change) in cases {
        let mut env = create_sqlite_environment().await;
        let api = start_ticket_api(&mut env, 55).await;
        api.update_behaviour(|behaviour| behaviour.tickets.order = order);
        env.write_job(&build_ticket_job(&api, "", pagination));
        pause_after_three_pages(&env, &api).await;
        api.update_behaviour(|behaviour| change(&mut behaviour.tickets));
        env.run_job(&[]).await.assert_exit_code(0);
        // The verifying pass also reads the three inserted tickets.
        let last_id = if matches!(order, TicketOrder::Newest) { 58 } else { 55 };
        assert_ticket_ids(&env, 1..=last_id).await;
    }
}

#[tokio::test]
async fn a_deletion_skips_no_other_record_even_if_an_insertion_restores_the_total() {
    for pagination in
        [PAGE_NUMBER_PAGINATION, PAGE_WITHOUT_TOTAL, OFFSET_PAGINATION, OFFSET_WITH_TOTAL]
    {
        let mut env = create_sqlite_environment().await;
        let api = start_ticket_api(&mut env, 55).await;
        env.write_job(&build_ticket_job(&api, "", pagination));
        pause_after_three_pages(&env, &api).await;
        api.update_behaviour(|behaviour| {
            (behaviour.tickets.deleted_ids, behaviour.tickets.count) = (vec![2], 56)
        });
        env.run_job(&[]).await.assert_exit_code(0);
        assert_ticket_ids(&env, 1..=56).await;
    }
}

#[tokio::test]
async fn page_pagination_needs_a_start_or_a_total() {
    let mut env = create_sqlite_environment().await;
    let api = start_ticket_api(&mut env, 25).await;
    env.write_job(&build_ticket_job(&api, "", "pagination = { type = 'page' }"));
    env.run_job(&[]).await.assert_error_code("pagination_start_missing");
    assert_eq!(api.counts().calls, 0);
}

#[tokio::test]
async fn a_listing_with_fewer_records_than_its_total_fails_the_run() {
    let mut env = create_sqlite_environment().await;
    let api = start_ticket_api(&mut env, 25).await;
    api.update_behaviour(|behaviour| behaviour.tickets.total_excess = 2);
    env.write_job(&build_ticket_job(&api, "", PAGE_NUMBER_PAGINATION));
    env.run_job(&[]).await.assert_exit_code(1).assert_error_code("listing_incomplete");
    assert_ticket_ids(&env, 1..=25).await;

    api.update_behaviour(|behaviour| {
        (behaviour.tickets.count, behaviour.tickets.total_excess) = (27, 0)
    });
    env.run_job(&[]).await.assert_exit_code(0);
    assert_ticket_ids(&env, 1..=27).await;
}

#[tokio::test]
async fn a_record_that_changes_during_the_listing_is_not_skipped_in_any_order() {
    for order in [TicketOrder::Id, TicketOrder::Oldest, TicketOrder::Newest] {
        let mut env = create_sqlite_environment().await;
        let api = start_ticket_api(&mut env, 55).await;
        api.update_behaviour(|behaviour| behaviour.tickets.order = order);
        env.write_job(&build_ticket_job(
            &api,
            "",
            &format!("{CURSOR_PAGINATION}\n{INCREMENTAL_SETTING}"),
        ));
        pause_after_three_pages(&env, &api).await;
        // The second edit is later than the first by more than the overlap, as in a listing that takes an hour.
        let edits = [(2, Utc::now()), (50, Utc::now() + TimeDelta::hours(1))];
        api.update_behaviour(|behaviour| behaviour.tickets.edit_times.extend(edits));
        // The command completes the paused run, and then starts a new one.
        env.run_job(&[]).await.assert_exit_code(0);
        assert_ticket_ids(&env, 1..=55).await;
        let edited_subjects =
            env.fetch_texts("SELECT subject FROM tickets WHERE subject LIKE '%edited%'").await;
        assert_eq!(edited_subjects, ["Ticket 2 (edited)", "Ticket 50 (edited)"], "{order:?}");
    }
}

#[tokio::test]
async fn a_cancelled_run_does_not_advance_the_cursor() {
    let mut env = create_sqlite_environment().await;
    let api = start_ticket_api(&mut env, 10).await;
    env.write_job(&build_ticket_job(
        &api,
        "",
        &format!("{CURSOR_PAGINATION}\n{INCREMENTAL_SETTING}"),
    ));
    let run = env.run_job(&["--limit", "1"]).await.assert_exit_code(4).run_id();
    env.run_command(&["cancel", &run]).await.assert_exit_code(0);
    env.run_job(&[]).await.assert_exit_code(0);
    assert_ticket_ids(&env, 1..=10).await;
}

#[tokio::test]
async fn an_integer_cursor_does_not_advance_past_a_version_of_a_later_page() {
    let mut env = create_sqlite_environment().await;
    let api = start_ticket_api(&mut env, 25).await;
    let incremental = "incremental = { by = 'version', field = 'id', param = 'min_id' }";
    env.write_job(&build_ticket_job(&api, "", &format!("{CURSOR_PAGINATION}\n{incremental}")));
    for _ in 0..3 {
        env.run_job(&[]).await.assert_exit_code(0);
    }
    let first_pages = api.requests().into_keys().filter(|request| !request.contains("cursor"));
    let expected = ["", "min_id=24&", "min_id=9&"].map(|pair| format!("/tickets?limit=10&{pair}"));
    assert_eq!(Vec::from_iter(first_pages), expected);
}

#[tokio::test]
async fn an_unchanged_record_in_the_overlap_is_not_posted_again() {
    let mut env = create_sqlite_environment().await;
    let api = start_ticket_api(&mut env, 25).await;
    let processor = "[[steps.processors]]
        type = 'http'
        api = 'crm'
        path = '/v1/objects'
        headers = { Authorization = 'Bearer ${secrets.crm_key}' }
        body = { name = '${item.subject}' }";
    env.write_job(&build_ticket_job(
        &api,
        "",
        &format!("{CURSOR_PAGINATION}\n{INCREMENTAL_SETTING}\n{processor}"),
    ));
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([25, 0, 0]);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([6, 0, 0]);
    assert_eq!(api.list_objects().len(), 25);
}
