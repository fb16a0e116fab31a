use std::collections::BTreeMap;
use std::time::Duration;

use chunkline_consumer::Registry;
use chunkline_core::secret::{Secret, Secrets};
use chunkline_database::{Database, arguments};
use chunkline_job::{Job, JobFile};
use chunkline_ledger::Ledger;
use chunkline_runtime::settings::ProcessSettings;
use chunkline_simulator::{Behaviour, KEY, Simulator};
use clap::Args;
use itertools::Itertools;

use super::Exit;
use super::output;
use super::report::print_outcomes;
use super::{build_producer, listen_for_stop_signal};
use crate::format::format_count;
use crate::run::RunSelector;

// The crate has a symlink to `jobs`, since a package cannot include files outside its directory.
const JOB_TOML: &str = include_str!("../../jobs/forecast.toml");
const CITIES_CSV: &str = include_str!("../../jobs/cities.csv");

/// A separate database file, so that simulated rows never mix with real ones.
const DATABASE_PATH: &str = "chunkline-demo.db";

/// The number of grid cells in KMA's table of inhabited locations.
const CELL_COUNT: usize = 1628;

/// The simulated rate limit. At the real API's limit of 30, the demo would take a minute.
const CALLS_PER_SECOND: usize = 200;

const MAX_CITIES_SHOWN: usize = 6;

#[derive(Args)]
pub struct Demo {}

impl Demo {
    pub async fn execute(
        self,
        settings: &ProcessSettings,
        registry: Registry,
    ) -> anyhow::Result<Exit> {
        let behaviour = Behaviour {
            latency: Duration::from_millis(100),
            rate: Some(CALLS_PER_SECOND),
            ..Behaviour::default()
        };
        let simulator = Simulator::start(behaviour).await?;
        output::print_result(&format!(
            "Fetching the forecast for {} from a simulator of Korea's weather API. All data is simulated.",
            format_count(CELL_COUNT as u64, "grid cell")
        ));

        let temp_directory = tempfile::tempdir()?;
        std::fs::write(temp_directory.path().join("cities.csv"), build_grid_csv())?;
        let params = [
            ("api", simulator.kma_url()),
            ("rate", format!("{CALLS_PER_SECOND}/s")),
            ("calls_per_day", u32::MAX.to_string()),
        ];
        let file = JobFile {
            path: temp_directory.path().join("forecast.toml"),
            text: JOB_TOML.to_owned(),
        };
        let job = Job::new(file, &params.map(|(name, value)| (name.to_owned(), value)))?;

        let database = Database::open(&format!("sqlite://{DATABASE_PATH}")).await?;
        let ledger = Ledger::open(&database).await?;
        // An interrupted demo's run cannot be resumed, because its simulator has exited.
        for run in
            ledger.list_unfinished_runs(&job.name).await?.iter().filter(|run| !run.has_producer())
        {
            ledger.cancel_run(&run.id).await?;
        }
        let secrets = Secrets::Static(BTreeMap::from([("kma_key".to_owned(), Secret::new(KEY))]));
        let selector = RunSelector::Latest { again: true };
        let outcomes =
            build_producer(settings, registry, ledger, None, secrets, listen_for_stop_signal()?)
                .run(job, &selector)
                .await?;
        let exit = print_outcomes(&outcomes, &selector, false);

        if exit == Exit::Success {
            let counts = simulator.counts();
            output::print_result(&format!(
                "\nThe simulator counted {}, at most {} in any second; its limit is {CALLS_PER_SECOND}.\n",
                format_count(counts.calls, "call"),
                simulator.get_peak_calls(Duration::from_secs(1))
            ));
            show_forecasts(&database).await?;
            output::print_result(&format!(
                "\nThe rows are in the table `forecast` of {DATABASE_PATH}. For real weather, with a key from data.go.kr:\n  \
                 CHUNKLINE_SECRET_KMA_KEY=… chunkline run jobs/forecast.toml"
            ));
        }
        database.close().await;
        Ok(exit)
    }
}

fn parse_cities() -> impl Iterator<Item = (&'static str, i64, i64)> {
    CITIES_CSV.lines().skip(1).filter_map(|line| {
        let (city, nx, ny) = line.split(',').collect_tuple()?;
        Some((city, nx.parse().ok()?, ny.parse().ok()?))
    })
}

/// Returns a CSV of `CELL_COUNT` grid cells: those of the cities, then mainland cells.
fn build_grid_csv() -> String {
    let cells =
        parse_cities().map(|(_, nx, ny)| (nx, ny)).chain((55..100).cartesian_product(75..130));
    format!(
        "nx,ny\n{}\n",
        cells.unique().take(CELL_COUNT).map(|(nx, ny)| format!("{nx},{ny}")).join("\n")
    )
}

async fn show_forecasts(database: &Database) -> anyhow::Result<()> {
    let sql = "SELECT strftime('%Y-%m-%d %H:%M', forecast_at, '+9 hours'), temperature_c || ' °C', humidity_pct || '%',
                      wind_speed_ms || ' m/s'
               FROM forecast WHERE nx = $1 AND ny = $2 AND unixepoch(forecast_at) > unixepoch()
               ORDER BY forecast_at LIMIT 1";
    let mut rows = Vec::new();
    for (city, nx, ny) in parse_cities().take(MAX_CITIES_SHOWN) {
        for (time, temperature, humidity, wind) in database.fetch(sql, &arguments![nx, ny]).await? {
            let cells: [Option<String>; 5] =
                [Some(city.to_owned()), time, temperature, humidity, wind];
            rows.push(cells.map(|cell| cell.unwrap_or_else(|| "missing".to_owned())));
        }
    }
    output::print_table(["CITY", "TIME (KST)", "TEMPERATURE", "HUMIDITY", "WIND"], rows);
    Ok(())
}
