//! `pagination` on the `http` processor.

use chunkline_tests::on_each;

use super::*;

on_each!([rabbit = Postgres + Rabbit, sqlite = Sqlite + Memory]: a_resumed_run_does_not_refetch_the_pages_of_an_item);

fn write_paginated_processor_job(
    env: &TestEnvironment,
    api: &Simulator,
    call_budget: u32,
    pagination: &str,
) {
    env.write_file("owners.csv", "owner\nada\ngrace\n");
    let budget = format!("budget = {{ calls = {call_budget} }}");
    env.write_job(&build_paginated_processor_job(api, &budget, pagination));
}

fn build_paginated_processor_job(api: &Simulator, api_setting: &str, pagination: &str) -> String {
    format!(
        "apis.crm = {{ base_url = '{}', {api_setting} }}
         [[steps]]
         name = 'pull'
         source = {{ type = 'file', path = 'owners.csv', header = true }}
         sink = {{ type = 'sql', table = 'tickets', columns = {{ id = 'integer' }} }}
         [[steps.processors]]
         type = 'http'
         api = 'crm'
         path = '/tickets'
         query = {{ limit = 10, owner = '${{item.owner}}' }}
         headers = {{ Authorization = 'Bearer ${{secrets.crm_key}}' }}
         each = '$.data[*]'
         set = {{ id = '$.id' }}
         {pagination}",
        api.url()
    )
}

async fn a_resumed_run_does_not_refetch_the_pages_of_an_item(mut env: TestEnvironment) {
    let _api = start_ticket_api(&mut env, 0).await;
    let _consumers = env.start_consumers(1).await;
    for (pagination, call_count) in [
        (CURSOR_PAGINATION, 6),
        (LINK_PAGINATION, 6),
        (PAGE_NUMBER_PAGINATION, 12),
        (UNVERIFIED_PAGE, 6),
        (OFFSET_PAGINATION, 8),
    ] {
        let (api, arguments) = (start_ticket_api(&mut env, 25).await, ["--run-key", pagination]);
        write_paginated_processor_job(&env, &api, 3, pagination);
        env.run_job(&arguments).await.assert_exit_code(4);
        write_paginated_processor_job(&env, &api, 100, pagination);
        env.run_job(&arguments).await.assert_exit_code(0).assert_item_counts([2, 0, 0]);
        assert_ticket_ids(&env, (1..=25).flat_map(|id| [id, id])).await;
        assert_eq!(api.counts().calls, call_count);
        env.execute_sql("DELETE FROM tickets").await;
    }
}

#[tokio::test]
async fn an_items_pages_are_read_again_if_they_expire_or_shift() {
    for pagination in [CURSOR_PAGINATION, OFFSET_PAGINATION] {
        let mut env = create_sqlite_environment().await;
        let api = start_ticket_api(&mut env, 25).await;
        api.update_behaviour(|behaviour| {
            behaviour.tickets.order = chunkline_simulator::TicketOrder::Newest
        });
        write_paginated_processor_job(&env, &api, 2, pagination);
        env.run_job(&[]).await.assert_exit_code(4);
        api.update_behaviour(|behaviour| {
            (behaviour.tickets.cursor_generation, behaviour.tickets.count) = (1, 26)
        });
        write_paginated_processor_job(&env, &api, 100, pagination);
        env.run_job(&[]).await.assert_exit_code(0);
        assert_ticket_ids(&env, (1..=26).flat_map(|id| [id, id])).await;
    }
}

#[tokio::test]
async fn a_deletion_skips_no_other_record_of_an_item() {
    for pagination in
        [PAGE_NUMBER_PAGINATION, PAGE_WITHOUT_TOTAL, OFFSET_PAGINATION, OFFSET_WITH_TOTAL]
    {
        let mut env = create_sqlite_environment().await;
        let api = start_ticket_api(&mut env, 25).await;
        write_paginated_processor_job(&env, &api, 2, pagination);
        env.run_job(&[]).await.assert_exit_code(4);
        api.update_behaviour(|behaviour| {
            (behaviour.tickets.deleted_ids, behaviour.tickets.count) = (vec![1], 26)
        });
        write_paginated_processor_job(&env, &api, 100, pagination);
        env.run_job(&[]).await.assert_exit_code(0);
        assert_ticket_ids(&env, (2..=26).flat_map(|id| [id, id])).await;
    }
}

#[tokio::test]
async fn a_verifying_pass_bypasses_the_cache() {
    let mut env = create_sqlite_environment().await;
    let api = start_ticket_api(&mut env, 25).await;
    env.write_file("owners.csv", "owner\nada\ngrace\n");
    env.write_job(&build_paginated_processor_job(&api, "cache_ttl = '1h'", PAGE_NUMBER_PAGINATION));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(api.counts().calls, 12);
}

#[tokio::test]
async fn an_item_with_fewer_records_than_its_total_fails() {
    let mut env = create_sqlite_environment().await;
    let api = start_ticket_api(&mut env, 5).await;
    api.update_behaviour(|behaviour| behaviour.tickets.total_excess = 1);
    write_paginated_processor_job(&env, &api, 100, PAGE_NUMBER_PAGINATION);
    env.run_job(&[]).await.assert_exit_code(1).assert_error_code("listing_incomplete");
    assert_eq!(env.count_rows("tickets").await, 0);
}
