//! Each row shape and write mode, from PostgreSQL to PostgreSQL, compared with the equivalent single statement.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind};

use crate::checksum::compute_checksum;
use crate::latency_proxy::add_database_latency;
use crate::timing::{REDUCED_ROUND_COUNT, compute_medians, time_future, time_run};
use crate::{Figure, Scale};

struct Shape {
    name: &'static str,
    row_count: u64,
    /// The select list that generates the row of `src` for each `n`.
    select: String,
    key: &'static str,
    /// SQL that creates `dst` before each round.
    setup_sql: &'static str,
    source: &'static str,
    /// The step's TOML after its source.
    trailing_settings: &'static str,
    baseline_sql: &'static str,
    route: Route,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Broker,
    Embedded,
    /// Through the broker, with a round-trip time of 2 ms to the database.
    HighLatency,
}

const DEFAULT_COLUMNS: &str =
    "'customer ' || n AS name, (n % 1000000 / 100.0)::numeric(12,2) AS amount,
    '2026-01-01'::timestamptz + n * interval '1.5 s' AS at, repeat(md5(n::text), 2) AS note";

const HALF_FULL_SINK_SQL: &str = "CREATE TABLE dst (LIKE src INCLUDING INDEXES);
    INSERT INTO dst SELECT id, 'old', 0, at, '' FROM src WHERE id % 2 = 0";

const INBOX_SQL: &str = "CREATE TABLE dst (LIKE src INCLUDING INDEXES); DROP TABLE IF EXISTS inbox;
    CREATE TABLE inbox (LIKE src INCLUDING INDEXES); INSERT INTO inbox TABLE src; ANALYZE inbox";

fn list_shapes() -> Vec<Shape> {
    let build_shape = |name, rows, select: &str| Shape {
        name,
        row_count: rows,
        select: select.to_owned(),
        key: "id",
        setup_sql: "CREATE TABLE dst (LIKE src INCLUDING INDEXES)",
        source: "table = 'src'",
        trailing_settings: "sink = { type = 'sql', table = 'dst' }",
        baseline_sql: "INSERT INTO dst TABLE src",
        route: Route::Broker,
    };
    let build_default_shape =
        |name, rows| build_shape(name, rows, &format!("n AS id, {DEFAULT_COLUMNS}"));
    let column_templates =
        ["n + #", "'text ' || n % #", "(n / #.0)::numeric(12,2)", "n / #.0::float"];
    let wide_columns = (1..100).map(|index| {
        format!(", {} AS c{index}", column_templates[index % 4].replace('#', &index.to_string()))
    });
    // The value is not repetitive, since compression would make its size negligible.
    let large_value_columns = "n AS id, (SELECT string_agg(md5((n * m)::text), '') FROM generate_series(1, 3125) AS m) AS body";
    vec![
        build_default_shape("1,000 rows", 1000),
        build_default_shape("50,000 rows", 50_000),
        build_shape("two integers", 2_000_000, "n AS id, n % 977 AS value"),
        build_shape("100 columns", 100_000, &format!("n AS id{}", String::from_iter(wide_columns))),
        build_shape("100 kB values", 2000, large_value_columns),
        build_shape("UUID key", 500_000, &format!("md5(n::text)::uuid AS id, {DEFAULT_COLUMNS}")),
        Shape {
            key: "region, id",
            ..build_shape("composite key", 500_000, &format!("'r' || n % 97 AS region, n AS id, {DEFAULT_COLUMNS}"))
        },
        Shape {
            setup_sql: HALF_FULL_SINK_SQL,
            trailing_settings: "sink = { type = 'sql', table = 'dst', mode = 'upsert', key = 'id' }",
            baseline_sql: "INSERT INTO dst TABLE src ON CONFLICT (id) DO UPDATE
                SET (name, amount, at, note) = (excluded.name, excluded.amount, excluded.at, excluded.note)",
            ..build_default_shape("upsert, half of the rows new", 500_000)
        },
        Shape {
            setup_sql: "CREATE TABLE dst (LIKE src, PRIMARY KEY (code)); INSERT INTO dst SELECT id, code FROM src WHERE id % 2 = 0",
            trailing_settings: "sink = { type = 'sql', table = 'dst', mode = 'upsert', key = 'code' }",
            baseline_sql: "INSERT INTO dst TABLE src ON CONFLICT (code) DO UPDATE
                SET (id, name, amount, at, note) = (excluded.id, excluded.name, excluded.amount, excluded.at, excluded.note)",
            ..build_shape("upsert by another key", 500_000, &format!("n AS id, left(md5(n::text), 16) AS code, {DEFAULT_COLUMNS}"))
        },
        Shape {
            setup_sql: "CREATE TABLE dst (LIKE src INCLUDING INDEXES); INSERT INTO dst SELECT id FROM src",
            trailing_settings: "sink = { type = 'sql', table = 'dst', mode = 'update', key = 'id' }",
            baseline_sql: "UPDATE dst SET (name, amount, at, note) = (src.name, src.amount, src.at, src.note)
                FROM src WHERE src.id = dst.id",
            ..build_default_shape("update", 500_000)
        },
        Shape {
            setup_sql: "CREATE TABLE dst (shop bigint PRIMARY KEY, sales bigint, amount numeric)",
            trailing_settings: "processors = [{ type = 'aggregate', group_by = 'shop', count = 'sales', sum = { amount = 'amount' } }]
                sink = { type = 'sql', table = 'dst', mode = 'accumulate', key = 'shop', add = ['sales', 'amount'] }",
            baseline_sql: "INSERT INTO dst SELECT shop, count(*), sum(amount) FROM src GROUP BY shop",
            ..build_shape("accumulate, 1,000 groups", 2_000_000, &format!("n AS id, n % 1000 AS shop, {DEFAULT_COLUMNS}"))
        },
        Shape {
            setup_sql: "CREATE TABLE dst (LIKE src INCLUDING INDEXES, city text)",
            trailing_settings: "processors = [{ type = 'lookup', table = 'shops', on = { code = 'shop' }, take = { city = 'city' } }]
                sink = { type = 'sql', table = 'dst' }",
            baseline_sql: "INSERT INTO dst SELECT src.*, city FROM src JOIN shops ON code = shop",
            ..build_shape("lookup table of 5,000 rows", 500_000, &format!("n AS id, n * 7 % 5000 AS shop, {DEFAULT_COLUMNS}"))
        },
        Shape {
            setup_sql: "CREATE TABLE dst (LIKE src INCLUDING INDEXES, other text)",
            trailing_settings: "processors = [{ type = 'lookup', table = 'src', on = { id = 'id' }, take = { other = 'name' } }]
                sink = { type = 'sql', table = 'dst' }",
            baseline_sql: "INSERT INTO dst SELECT src.*, other.name FROM src JOIN src AS other USING (id)",
            ..build_default_shape("lookup table as large as the source", 1_000_000)
        },
        Shape {
            setup_sql: INBOX_SQL,
            source: "table = 'inbox', incremental = { by = 'delete' }",
            baseline_sql: "WITH taken AS (DELETE FROM inbox RETURNING *) INSERT INTO dst TABLE taken",
            ..build_default_shape("incremental by delete", 1_000_000)
        },
        // The generated keys differ between the baseline and the job, so `dst` is a view that joins on them and
        // omits them.
        Shape {
            setup_sql: "CREATE TABLE invoices (invoice_id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id bigint, name text, at timestamptz);
                CREATE TABLE lines (invoice_id bigint REFERENCES invoices, amount numeric(12,2), note text);
                CREATE VIEW dst AS SELECT id, name, amount, at, note FROM invoices JOIN lines USING (invoice_id)",
            trailing_settings: "sinks = [
                { type = 'sql', table = 'invoices', fields = ['id', 'name', 'at'], returning = { invoice_id = 'invoice_id' } },
                { type = 'sql', table = 'lines', fields = ['invoice_id', 'amount', 'note'] }]",
            baseline_sql: "WITH created AS (INSERT INTO invoices (id, name, at) SELECT id, name, at FROM src RETURNING invoice_id, id)
                INSERT INTO lines SELECT invoice_id, amount, note FROM created JOIN src USING (id)",
            ..build_default_shape("two sinks with generated keys", 500_000)
        },
        Shape { route: Route::Embedded, ..build_default_shape("no broker", 1_000_000) },
        Shape { route: Route::HighLatency, ..build_default_shape("2 ms database round-trip time", 1_000_000) },
    ]
}

pub async fn run(scale: Scale) -> Vec<Figure> {
    let mut figures = Vec::new();
    for shape in list_shapes().into_iter().filter(|shape| crate::is_case_selected(shape.name)) {
        let [baseline_seconds, chunkline_seconds] =
            shape.measure_seconds(scale.apply_to(shape.row_count)).await;
        let label = format!(
            "{}: {chunkline_seconds:.3} s, ratio to the statement's {baseline_seconds:.3} s",
            shape.name
        );
        figures.push(Figure::new(label, chunkline_seconds / baseline_seconds));
    }
    figures
}

impl Shape {
    async fn measure_seconds(&self, row_count: u64) -> [f64; 2] {
        let Self { select, key, setup_sql, source, trailing_settings, baseline_sql, route, .. } =
            self;
        let transport_kind =
            if *route == Route::Embedded { TransportKind::Memory } else { TransportKind::Rabbit };
        let mut env = TestEnvironment::new(DatabaseKind::Postgres, transport_kind).await;
        env.execute_sql(&format!(
            "CREATE TABLE src AS SELECT {select} FROM generate_series(1::bigint, {row_count}) AS n;
                 ALTER TABLE src ADD PRIMARY KEY ({key});
                 CREATE TABLE shops (code bigint PRIMARY KEY, city text);
                 INSERT INTO shops SELECT n, 'city ' || n FROM generate_series(0, 4999) AS n"
        ))
        .await;
        env.execute_sql("VACUUM ANALYZE").await;
        env.write_job(&format!(
            "[[steps]]\nname = 'copy'\nsource = {{ type = 'sql', {source} }}\n{trailing_settings}"
        ));
        if *route == Route::HighLatency {
            add_database_latency(&mut env);
        }
        let _consumers = env.start_consumers(2).await;

        let reset_sql = format!(
            "DROP TABLE IF EXISTS lines, invoices CASCADE; DROP TABLE IF EXISTS dst; {setup_sql}; ANALYZE dst; CHECKPOINT"
        );
        let mut rounds = Vec::new();
        for _ in 0..REDUCED_ROUND_COUNT {
            env.execute_sql(&reset_sql).await;
            let baseline_seconds = time_future(env.execute_sql(baseline_sql)).await;
            let expected = compute_checksum(&env, "dst").await;
            env.execute_sql(&reset_sql).await;
            rounds.push([baseline_seconds, time_run(&env)]);
            assert_eq!(compute_checksum(&env, "dst").await, expected, "{}", self.name);
        }
        compute_medians(&rounds)
    }
}
