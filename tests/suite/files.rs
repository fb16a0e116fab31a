//! End-to-end tests of file sources: resuming and retrying work the same in every format.

use std::io::Write;

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};
use flate2::write::GzEncoder;
use rust_xlsxwriter::Workbook;

use crate::fixtures::expire_heartbeats;

/// Saves a column of ids as the file `file_name`, in the format that its extension indicates.
fn write_id_file(env: &TestEnvironment, file_name: &str, ids: &[String]) {
    let mut content = if file_name.contains(".xlsx") {
        let mut workbook = Workbook::new();
        workbook.add_worksheet().write(0, 0, "id").unwrap().write_column(1, 0, ids).unwrap();
        workbook.save_to_buffer().unwrap()
    } else if file_name.contains(".jsonl") {
        let lines: String = ids.iter().map(|id| format!("\n{{\"id\":{id:?}}}")).collect();
        lines.into_bytes()
    } else {
        format!("id\n{}", ids.join("\n")).into_bytes()
    };
    if file_name.ends_with(".gz") {
        let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&content).unwrap();
        content = encoder.finish().unwrap();
    }
    env.write_file(file_name, content);
}

async fn assert_resumes_and_retries(file_name: &str) {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.execute_sql("CREATE TABLE dst (id BIGINT)").await;
    env.write_job(&format!(
        "[[steps]]\nname = 'import'\nchunk_size = 50\nskip_limit = 1
         source = {{ type = 'file', path = '{file_name}', types = {{ id = 'integer' }} }}
         sink = {{ type = 'sql', table = 'dst' }}"
    ));
    let valid_ids: Vec<String> = (2..=1000).map(|line_number| line_number.to_string()).collect();
    let replace_id = |line_number: usize, id: &str| {
        let mut ids = valid_ids.clone();
        ids[line_number - 2] = id.to_owned();
        ids
    };

    write_id_file(&env, file_name, &replace_id(10, "ten"));
    env.start_run_with_crash_point("after-ack:5", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("after-ack");
    expire_heartbeats(&env).await;
    let run_id = env.run_job(&[]).await.assert_exit_code(3).run_id();
    env.run_command(&["failures", &run_id]).await.assert_output_contains("\"ten\" is not");

    write_id_file(&env, file_name, &replace_id(500, "-500"));
    env.run_job(&[]).await.assert_exit_code(2).assert_error_code("input_overlaps_earlier_run");

    write_id_file(&env, file_name, &valid_ids);
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("dst").await, 999);
    assert_eq!(
        env.count_rows("(SELECT DISTINCT id FROM dst WHERE id BETWEEN 2 AND 1000)").await,
        999
    );
    env.run_job(&[]).await.assert_exit_code(5);
}

#[tokio::test]
async fn a_gzipped_csv_file_is_resumed_and_retried() {
    assert_resumes_and_retries("in.csv.gz").await;
}

#[tokio::test]
async fn json_lines_are_resumed_and_retried() {
    assert_resumes_and_retries("in.jsonl").await;
}

#[tokio::test]
async fn a_sheet_is_resumed_and_retried() {
    assert_resumes_and_retries("in.xlsx").await;
}

#[tokio::test]
async fn the_error_for_a_zoneless_time_in_a_timestamptz_column_suggests_settings() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env.execute_sql("CREATE TABLE dst (at TIMESTAMPTZ)").await;
    env.write_file("in.csv", "at\n2026-03-25 09:30\n");
    let run_import = |settings: &str| {
        env.write_job(&format!(
            "[[steps]]\nname = 'import'\nsource = {{ type = 'file', path = 'in.csv'{settings} }}
             sink = {{ type = 'sql', table = 'dst' }}"
        ));
        env.run_job(&[])
    };
    run_import("")
        .await
        .assert_exit_code(1)
        .assert_output_contains("line 2: column `at`")
        .assert_output_contains("`types` and `time_zone`");
    run_import(", types.at = 'timestamptz', time_zone = 'Asia/Seoul'").await.assert_exit_code(0);
    assert_eq!(env.count_rows("dst WHERE at = '2026-03-25 00:30+00'").await, 1);
}

#[tokio::test]
async fn a_file_without_a_header_is_rejected_until_the_job_names_its_columns() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.write_file("in.tsv", "Graz\t\"Mur\" valley\nLinz\tNULL\nWels\t\"Traun\"\n");
    let run_import = |settings: &str| {
        env.write_job(&format!(
            "[[steps]]\nname = 'import'\nsource = {{ type = 'file', path = 'in.tsv'{settings} }}
             sink = {{ type = 'sql', table = 'dst' }}"
        ));
        env.run_job(&[])
    };
    run_import("")
        .await
        .assert_exit_code(2)
        .assert_output_contains("in.tsv, line 1")
        .assert_output_contains("header = false");
    run_import(", header = ['town', 'river'], null_values = ['NULL']").await.assert_exit_code(0);
    let rows =
        env.fetch_texts("SELECT town || '|' || coalesce(river, 'none') FROM dst ORDER BY 1").await;
    assert_eq!(rows, ["Graz|\"Mur\" valley", "Linz|none", "Wels|\"Traun\""]);
}

#[tokio::test]
async fn an_all_text_first_row_is_a_header_only_if_the_job_or_the_sink_uses_its_names() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.execute_sql(
        "CREATE TABLE countries (country TEXT, code TEXT); CREATE TABLE genres (genre TEXT)",
    )
    .await;
    env.write_file("in.csv", "Country\nPeru\nChile\n");
    let write_job = |processor: &str, sink: &str| {
        env.write_job(&format!(
            "[[steps]]\nname = 'import'\nsource = {{ type = 'file', path = 'in.csv' }}
             processors = [{processor}]\nsink = {{ type = 'sql', {sink} }}"
        ));
    };
    for (processor, sink) in [
        ("", "table = 'dst'"),
        ("", "table = 'genres'"),
        (r#"{ type = 'map', set = { label = "'Country'" } }"#, "table = 'dst'"),
        (
            "{ type = 'map', set = { country = '1' } }",
            "table = 'countries', mode = 'upsert', key = 'country'",
        ),
    ] {
        write_job(processor, sink);
        env.run_job(&[])
            .await
            .assert_exit_code(2)
            .assert_output_contains("header = true")
            .assert_output_contains("header = false");
    }
    for (processor, sink) in [
        ("{ type = 'map', set = { country = 'upper(country)' } }", "table = 'dst'"),
        (r#"{ type = 'filter', keep = "country <> 'Cuba'" }"#, "table = 'dst'"),
        (
            "{ type = 'aggregate', group_by = 'country', count = 'n' }",
            "table = 'dst', mode = 'accumulate', key = 'country', add = 'n'",
        ),
        ("", "table = 'dst', mode = 'upsert', key = 'country'"),
    ] {
        write_job(processor, sink);
        env.run_command(&["check", "job.toml"]).await.assert_exit_code(0);
    }
    write_job("", "table = 'countries'");
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(
        env.fetch_texts("SELECT country FROM countries ORDER BY 1").await,
        ["Chile", "Peru"]
    );
}
