//! Times a copy for each combination of source and sink database, relative to that database's native bulk load.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};
use mongodb::Client;

use crate::orders::formats::{COLUMNS, generate_orders, to_document, write_csv, write_json_lines};
use crate::orders::{TYPES_SETTING, assert_copied, bulk_load, create_orders_table};
use crate::timing::{REDUCED_ROUND_COUNT, compute_median, time_run};
use crate::{Figure, Scale};

const ROW_COUNT: u64 = 1_000_000;

pub async fn run(scale: Scale) -> Vec<Figure> {
    let row_count = scale.apply_to(ROW_COUNT);
    let mut environments = [
        TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await,
        TestEnvironment::new(DatabaseKind::Mysql, TransportKind::Rabbit).await,
        TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await,
    ];
    let [csv, json_lines] =
        ["orders.csv", "orders.jsonl"].map(|name| environments[0].directory().join(name));
    write_csv(&csv, row_count);
    write_json_lines(&json_lines, row_count);
    let mongo_url = environments[0].mongodb_url();
    let mongo = Client::with_uri_str(&mongo_url).await.unwrap().database(&environments[0].name);
    mongo.collection("src").insert_many(generate_orders(row_count).map(to_document)).await.unwrap();

    let format_file_source = |path: &std::path::Path| {
        format!("type = 'file', path = '{}', {TYPES_SETTING}", path.display())
    };
    let fields =
        COLUMNS.map(|name| format!("{name} = '{}'", if name == "id" { "_id" } else { name }));
    let mongodb_source = format!(
        "type = 'mongodb', url = '${{secrets.url}}', collection = 'src', fields = {{ {} }}",
        fields.join(", ")
    );
    // Each entry is a name, the source's settings, and the value of the secret `url`.
    let mut sources = vec![
        ("CSV".to_owned(), format_file_source(&csv), String::new()),
        ("JSON Lines".to_owned(), format_file_source(&json_lines), String::new()),
        ("MongoDB".to_owned(), mongodb_source, mongo_url),
    ];
    for env in &environments {
        create_orders_table(env, "src").await;
        bulk_load(env, &csv, "src").await;
        if env.database_kind == DatabaseKind::Postgres {
            env.execute_sql("VACUUM ANALYZE src").await;
        }
        let table_source = "type = 'sql', url = '${secrets.url}', table = 'src'".to_owned();
        let url = env.get_variable("CHUNKLINE_DATABASE_URL").to_owned();
        sources.push((format!("{:?}", env.database_kind), table_source, url));
    }

    let mut figures = Vec::new();
    for env in &mut environments {
        let (sink, _consumers) = (format!("{:?}", env.database_kind), env.start_consumers(2).await);
        let mut sources = sources.iter().collect::<Vec<_>>();
        sources.retain(|(source, ..)| crate::is_case_selected(&format!("{source} to {sink}")));
        let (mut load_times, mut run_times) = (Vec::new(), vec![Vec::new(); sources.len()]);
        for _ in (0..REDUCED_ROUND_COUNT).filter(|_| !sources.is_empty()) {
            create_orders_table(env, "dst").await;
            load_times.push(bulk_load(env, &csv, "dst").await);
            for ((_, settings, url), run_times) in sources.iter().zip(&mut run_times) {
                create_orders_table(env, "dst").await;
                env.set_variable("CHUNKLINE_SECRET_URL", url);
                env.write_job(&format!(
                    "[[steps]]\nname = 'copy'\nsource = {{ {settings} }}\nsink = {{ type = 'sql', table = 'dst' }}"
                ));
                run_times.push(time_run(env));
                assert_copied(env, row_count).await;
            }
        }
        for ((source, ..), run_times) in sources.into_iter().zip(run_times) {
            let (chunkline_seconds, load_seconds) =
                (compute_median(run_times), compute_median(load_times.clone()));
            let label = format!(
                "{source} to {sink}: {chunkline_seconds:.2} s, ratio to the bulk load's {load_seconds:.2} s"
            );
            let max_ratio = if (&**source, env.database_kind) == ("CSV", DatabaseKind::Postgres) {
                1.5
            } else {
                2.0
            };
            figures.push(Figure::new(label, chunkline_seconds / load_seconds).at_most(max_ratio));
        }
    }
    mongo.drop().await.unwrap();
    figures
}
