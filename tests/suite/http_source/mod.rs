//! The `http` source and the processor's `pagination`, verified against the pages that the simulator served.

mod changes;
mod children;
mod crashes;
mod jobs;
mod responses;
mod stored_pages;

use chunkline_simulator::{Behaviour, KEY, Simulator};
use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

const CURSOR_PAGINATION: &str =
    "pagination = { type = 'cursor', path = '$.next_cursor', param = 'cursor' }";
const LINK_PAGINATION: &str = "pagination = { type = 'link' }";
const PAGE_NUMBER_PAGINATION: &str = "pagination = { type = 'page', total_path = '$.totalCount' }";
const PAGE_WITHOUT_TOTAL: &str = "pagination = { type = 'page', start = 1 }";
const UNVERIFIED_PAGE: &str =
    "pagination = { type = 'page', total_path = '$.totalCount', verify = false }";
const OFFSET_WITH_TOTAL: &str = "pagination = { type = 'offset', total_path = '$.totalCount' }";
const OFFSET_PAGINATION: &str = "pagination = { type = 'offset' }";
const INCREMENTAL_SETTING: &str =
    "incremental = { by = 'version', field = 'updated_at', param = 'updated_since' }";

async fn create_sqlite_environment() -> TestEnvironment {
    TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await
}

async fn start_ticket_api(env: &mut TestEnvironment, ticket_count: u64) -> Simulator {
    env.set_variable("CHUNKLINE_SECRET_CRM_KEY", KEY);
    let mut behaviour = Behaviour::default();
    behaviour.tickets.count = ticket_count;
    Simulator::start(behaviour).await.unwrap()
}

/// Returns a job that lists the tickets in pages of 10. Unless it is incremental, it inserts them into a table with no
/// key, so that duplicate rows are detectable.
fn build_ticket_job(api: &Simulator, api_settings: &str, source_settings: &str) -> String {
    let mode =
        if source_settings.contains("incremental") { ", mode = 'upsert', key = 'id'" } else { "" };
    format!(
        "[apis.crm]
         base_url = '{}'
         {api_settings}
         [[steps]]
         name = 'pull'
         sink = {{ type = 'sql', table = 'tickets'{mode} }}
         [steps.source]
         type = 'http'
         api = 'crm'
         path = '/tickets'
         query = {{ limit = 10 }}
         headers = {{ Authorization = 'Bearer ${{secrets.crm_key}}' }}
         each = '$.data[*]'
         set = {{ id = '$.id', subject = '$.subject', updated_at = '$.updated_at' }}
         key = 'id'
         {source_settings}",
        api.url()
    )
}

/// Asserts that `tickets` has exactly one row for each of `ids`.
async fn assert_ticket_ids(env: &TestEnvironment, ids: impl IntoIterator<Item = i64>) {
    let rows = env.fetch_rows::<(i64,)>("SELECT id FROM tickets ORDER BY id").await.unwrap();
    assert_eq!(Vec::from_iter(rows.into_iter().map(|(id,)| id)), Vec::from_iter(ids));
}

fn count_page_fetches(api: &Simulator) -> u64 {
    api.get_page_fetch_counts().values().sum()
}
