//! Sets up the example forecast job, and verifies the rows that it writes.

use std::collections::BTreeMap;

use chrono::NaiveDateTime;
use chunkline_simulator::{Behaviour, KEY, Simulator};
use serde_json::Value;

use crate::{DatabaseKind, TestEnvironment, build_http_client};

pub const JOB: &str = include_str!("../jobs/forecast.toml");
pub const KMA_KEY_VARIABLE: &str = "CHUNKLINE_SECRET_KMA_KEY";

/// The categories whose value is numeric at every forecast time, each with its column name.
const CHECKED_CATEGORIES: [(&str, &str); 4] = [
    ("TMP", "temperature_c"),
    ("TMX", "max_temperature_c"),
    ("REH", "humidity_pct"),
    ("UUU", "wind_east_ms"),
];

/// Starts the simulator, and sets up `env` with its key, the job, and a grid that lists each cell twice.
pub async fn start_simulator(
    env: &mut TestEnvironment,
    cell_count: u64,
    behaviour: Behaviour,
) -> Simulator {
    env.set_variable(KMA_KEY_VARIABLE, KEY);
    env.write_job(JOB);
    let lines: String = (0..cell_count)
        .map(|cell_index| format!("{},{}\n", 50 + cell_index % 50, 60 + cell_index / 50))
        .collect();
    env.write_file("cities.csv", format!("nx,ny\n{lines}{lines}"));
    Simulator::start(behaviour).await.unwrap()
}

/// Asserts that the table `forecast` has exactly the rows of `issue` for `cell_count` grid cells, with the values that
/// a direct request to a simulator returns.
pub async fn assert_forecast_rows(env: &TestEnvironment, cell_count: u64, issue: &str) {
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    let format_epoch_sql = |column| match env.database_kind {
        DatabaseKind::Sqlite => format!("unixepoch({column})"),
        _ => format!("CAST(extract(epoch FROM {column}) AS BIGINT)"),
    };
    let columns =
        CHECKED_CATEGORIES.map(|(_, column)| format!("CAST({column} AS FLOAT)")).join(", ");
    let (forecast_at, issued_at) = (format_epoch_sql("forecast_at"), format_epoch_sql("issued_at"));

    let sql = "SELECT DISTINCT nx, ny FROM forecast";
    let written_cells: Vec<(i64, i64)> = env.database.fetch(sql, &[]).await.unwrap();
    assert_eq!(written_cells.len() as u64, cell_count);
    let client = build_http_client();
    for (nx, ny) in written_cells {
        let (date, time) = issue.split_at(8);
        let url = format!(
            "{}/getVilageFcst?dataType=JSON&numOfRows=9999&base_date={date}&base_time={time}&nx={nx}&ny={ny}",
            simulator.kma_url()
        );
        let response = client.get(url).query(&[("serviceKey", KEY)]).send().await.unwrap();
        let sql = format!(
            "SELECT {forecast_at}, {issued_at}, {columns} FROM forecast
             WHERE nx = {nx} AND ny = {ny} ORDER BY 1"
        );
        let rows: Vec<ForecastRow> = env.database.fetch(&sql, &[]).await.unwrap();
        assert_eq!(
            rows,
            parse_expected_rows(&response.json().await.unwrap(), issue),
            "cell {nx}, {ny}"
        );
    }
}

type ForecastRow = (i64, i64, Option<f64>, Option<f64>, Option<f64>, Option<f64>);

fn parse_expected_rows(response: &Value, issue: &str) -> Vec<ForecastRow> {
    let mut values_by_time: BTreeMap<String, [Option<f64>; 4]> = BTreeMap::new();
    for entry in response["response"]["body"]["items"]["item"].as_array().unwrap() {
        let get_text = |name: &str| entry[name].as_str().unwrap();
        if let Some(index) =
            CHECKED_CATEGORIES.iter().position(|(category, _)| *category == get_text("category"))
        {
            let value = get_text("fcstValue").parse::<f64>().unwrap();
            let time = [get_text("fcstDate"), get_text("fcstTime")].concat();
            values_by_time.entry(time).or_default()[index] = (value.abs() < 900.0).then_some(value);
        }
    }
    let parse_unix_seconds = |kst_time: &str| {
        let time = NaiveDateTime::parse_from_str(kst_time, "%Y%m%d%H%M").unwrap();
        time.and_utc().timestamp() - 9 * 3600
    };
    values_by_time
        .iter()
        .map(|(time, &[temperature, max_temperature, humidity, wind_east])| {
            (
                parse_unix_seconds(time),
                parse_unix_seconds(issue),
                temperature,
                max_temperature,
                humidity,
                wind_east,
            )
        })
        .collect()
}
