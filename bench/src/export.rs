//! Export and import of a table in each file format, compared with `\copy` of a CSV file.

use crate::orders::{
    TYPES_SETTING, assert_copied, bulk_load, create_orders_environment, create_orders_table,
    time_psql,
};
use crate::timing::{REDUCED_ROUND_COUNT, compute_medians, measure_run, time_run};
use crate::{Figure, Scale};

/// Close to the row limit of an XLSX sheet.
const ROW_COUNT: u64 = 1_000_000;

const FORMATS: [&str; 4] = ["csv", "csv.gz", "jsonl", "xlsx"];

pub async fn run(scale: Scale) -> Vec<Figure> {
    let row_count = scale.apply_to(ROW_COUNT);
    let env = create_orders_environment(row_count).await;
    let _consumers = env.start_consumers(2).await;
    let baseline_csv = env.directory().join("plain.csv");
    let copy_out_command =
        format!("\\copy (TABLE src ORDER BY id) TO '{}' CSV HEADER", baseline_csv.display());

    let mut figures = Vec::new();
    for format in FORMATS.into_iter().filter(|format| crate::is_case_selected(format)) {
        let mut rounds = Vec::new();
        for _ in 0..REDUCED_ROUND_COUNT {
            let copy_out_seconds = time_psql(&env, &copy_out_command);
            env.write_job(&format!(
                "[[steps]]\nname = 'out'\nexport = {{ table = 'src', path = 'out.{format}' }}"
            ));
            let export = measure_run(&env);

            create_orders_table(&env, "dst").await;
            let copy_in_seconds = bulk_load(&env, &baseline_csv, "dst").await;
            create_orders_table(&env, "dst").await;
            env.write_job(&format!(
                "[[steps]]\nname = 'in'\nsource = {{ type = 'file', path = 'out.{format}', {TYPES_SETTING} }}
                 sink = {{ type = 'sql', table = 'dst' }}"
            ));
            let import_seconds = time_run(&env);
            assert_copied(&env, row_count).await;
            rounds.push([
                export.seconds,
                copy_out_seconds,
                export.peak_megabytes,
                import_seconds,
                copy_in_seconds,
            ]);
        }
        let [export_seconds, copy_out_seconds, megabytes, import_seconds, copy_in_seconds] =
            compute_medians(&rounds);
        let build_ratio_figure = |operation: &str, chunkline_seconds: f64, copy_seconds: f64| {
            Figure::new(
                format!(
                    "{operation} {format}: {chunkline_seconds:.2} s, ratio to \\copy's {copy_seconds:.2} s"
                ),
                chunkline_seconds / copy_seconds,
            )
        };
        figures.extend([
            build_ratio_figure("export to", export_seconds, copy_out_seconds),
            Figure::new("  peak MB", megabytes.round()).at_most(100.0),
            build_ratio_figure("import from", import_seconds, copy_in_seconds),
        ]);
    }
    figures
}
