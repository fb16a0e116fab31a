//! The job that Chunkline and dlt both run: appending the simulator's paginated tickets to a table with no key.

use chunkline_simulator::{Behaviour, KEY, Simulator};
use chunkline_tests::{DatabaseKind, Process, TestEnvironment, TransportKind};

use super::peer::{SOURCE_DIRECTORY, build_environment_command, install_peer};

pub const RECORD_COUNT: u64 = 1_000_000;
pub const PAGE_SIZE: u64 = 1000;

/// The sink's rows, without the differences between the column types that the two systems create.
pub const ACTUAL_ROWS_QUERY: &str =
    "SELECT id, subject, status, priority, amount::numeric(10, 2), updated_at FROM tickets";

/// A new database and a new simulator, for one run of the job.
pub struct Listing {
    pub env: TestEnvironment,
    pub simulator: Simulator,
    record_count: u64,
}

impl Listing {
    pub async fn new(record_count: u64) -> Self {
        let mut behaviour = Behaviour::default();
        behaviour.tickets.count = record_count;
        let simulator = Simulator::start(behaviour).await.unwrap();
        let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
        env.set_variable("CHUNKLINE_SECRET_CRM_KEY", KEY);
        env.write_job(&build_job(&simulator.url()));
        Self { env, simulator, record_count }
    }

    pub fn start_chunkline(&self) -> Process {
        self.env.start_run(&[])
    }

    /// Installs dlt if necessary, before the process and its timer start.
    pub fn start_dlt(&self) -> Process {
        let python_path = install_peer("dlt").join("bin/python");
        let mut command = build_environment_command(&self.env, &python_path);
        command.env("DLT_DATA_DIR", self.env.directory());
        command.arg("-B").arg(format!("{SOURCE_DIRECTORY}/dlt/pull.py"));
        Process::start(command.arg(self.simulator.url()).arg(PAGE_SIZE.to_string()))
    }

    pub fn count_pages(&self) -> u64 {
        self.record_count.div_ceil(PAGE_SIZE)
    }

    /// Returns the number of pages that the simulator has served, including repeats.
    pub fn count_page_fetches(&self) -> u64 {
        self.simulator.get_page_fetch_counts().values().sum()
    }

    /// Returns a query that computes the simulator's records from their ids.
    pub fn build_expected_rows_query(&self) -> String {
        format!(
            "SELECT id, 'Ticket ' || id AS subject, (ARRAY['open', 'closed'])[id % 2 + 1] AS status,
                 id % 5 AS priority, (id * 37 % 10000 / 100.0)::numeric(10, 2) AS amount,
                 timestamptz '2000-01-01 00:00Z' + id * interval '1 minute' AS updated_at
             FROM generate_series(1, {}::bigint) AS id",
            self.record_count
        )
    }
}

fn build_job(api_url: &str) -> String {
    format!(
        "[apis.crm]
         base_url = '{api_url}'
         [[steps]]
         name = 'pull'
         sink = {{ type = 'sql', table = 'tickets' }}
         [steps.source]
         type = 'http'
         api = 'crm'
         path = '/tickets'
         query = {{ limit = {PAGE_SIZE} }}
         headers = {{ Authorization = 'Bearer ${{secrets.crm_key}}' }}
         each = '$.data[*]'
         types = {{ amount = 'decimal' }}
         key = 'id'
         pagination = {{ type = 'cursor', path = '$.next_cursor', param = 'cursor' }}
         [steps.source.set]
         id = '$.id'
         subject = '$.subject'
         status = '$.status'
         priority = '$.priority'
         amount = '$.amount'
         updated_at = '$.updated_at'"
    )
}
