//! The sink writes exact values, and isolates rejected rows with a bounded number of statements.

use chunkline_tests::{DatabaseKind, Server, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_self_referencing_table_loads_in_any_order,
    a_percentage_limit_still_finds_every_rejected_row,
    a_copied_number_is_never_rounded,
    generated_keys_follow_the_written_keys,
);
on_each!([postgres = Postgres + Memory, sqlite = Sqlite + Memory]:
    a_discarded_row_stays_in_a_deleting_source,
    a_row_written_through_a_view_counts_as_written,
);

/// Writes a job that copies `src` to `dst`. `source` and `sink` are extra settings, each with a leading comma.
fn write_job(env: &TestEnvironment, settings: &str, source: &str, sink: &str) {
    env.write_job(&format!(
        "[[steps]]\nname = 'copy'\n{settings}\nsource = {{ type = 'sql', table = 'src'{source} }}
         sink = {{ type = 'sql', table = 'dst'{sink} }}"
    ));
}

const UPSERT_SETTINGS: &str = ", mode = 'upsert', key = 'id'";
const DELETE_SETTINGS: &str = ", incremental = { by = 'delete' }";

async fn a_self_referencing_table_loads_in_any_order(env: TestEnvironment) {
    // The rows include parents before and after their children, a chain in reverse order, a row that is its own parent,
    // and an orphan.
    let get_parent = |id: u32| match id {
        1 => "NULL".to_owned(),
        2 => "2".to_owned(),
        500 => "9999".to_owned(),
        600..900 => (id + 1).to_string(),
        _ if id % 100 == 5 => "999".to_owned(),
        _ => (id / 3).to_string(),
    };
    let rows =
        (1..=1000).map(|id| format!("({id}, {})", get_parent(id))).collect::<Vec<_>>().join(", ");
    env.execute_sql(&format!(
        "CREATE TABLE src (id BIGINT PRIMARY KEY, parent BIGINT); INSERT INTO src VALUES {rows}"
    ))
    .await;
    for sink in ["", UPSERT_SETTINGS] {
        env
            .execute_sql(
                "DROP TABLE IF EXISTS dst;
                 CREATE TABLE dst (id BIGINT PRIMARY KEY, parent BIGINT, FOREIGN KEY (parent) REFERENCES dst (id))",
            )
            .await;
        write_job(&env, "chunk_size = 200\nskip_limit = 1", "", sink);
        let run_id = env
            .run_job(&["--again"])
            .await
            .assert_exit_code(3)
            .assert_item_counts([999, 0, 1])
            .run_id();
        env.run_command(&["failures", &run_id])
            .await
            .assert_output_contains("id 500: it violates a foreign key");
        assert_eq!(
            env.count_rows(
                "dst JOIN src USING (id) WHERE coalesce(dst.parent, 0) = coalesce(src.parent, 0)"
            )
            .await,
            999
        );
    }
}

async fn a_percentage_limit_still_finds_every_rejected_row(env: TestEnvironment) {
    create_copy_tables(&env, 2000).await;
    env.execute_sql("DROP TABLE dst; CREATE TABLE dst (id BIGINT PRIMARY KEY CHECK (id > 2000 OR id % 20 = 0), name TEXT)").await;
    write_job(&env, "chunk_size = 200\nskip_limit = '5%'", "", UPSERT_SETTINGS);
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([1900, 0, 100]);
    assert_eq!(env.count_rows("dst").await, 1900);
    assert!(env.count_rows("chunkline_chunks").await <= 10 + 3);
}

#[tokio::test]
async fn bisection_stops_when_skip_limit_is_exceeded() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    create_copy_tables(&env, 500).await;
    env
        .execute_sql(
            "ALTER TABLE dst ADD CONSTRAINT negative CHECK (id < 0); CREATE SEQUENCE statements;
             CREATE FUNCTION count_statement() RETURNS trigger LANGUAGE plpgsql AS
                 $$ BEGIN PERFORM nextval('statements'); RETURN NULL; END $$;
             CREATE TRIGGER count_statement BEFORE INSERT ON dst EXECUTE FUNCTION count_statement()",
        )
        .await;
    env.write_job(&build_copy_job(""));
    env.run_job(&[]).await.assert_exit_code(1).assert_output_contains("skip_limit is 0");
    assert_eq!(env.count_rows("statements WHERE last_value <= 50").await, 1);

    env.execute_sql("ALTER TABLE dst DROP CONSTRAINT negative").await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([500, 0, 0]);
    assert_copied(&env, "true").await;
}

async fn a_copied_number_is_never_rounded(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE dst (id BIGINT, whole BIGINT, cents DECIMAL(8,2), approximate DOUBLE PRECISION)").await;
    env.write_file(
        "in.csv",
        "id,a,b,c\n1,2.00,1.500,19.99\n2,19.99,,\n3,,1.005,\n4,,,9007199254740993\n",
    );
    let write_job = |set: &str| {
        env.write_job(&format!(
            "[[steps]]\nname = 'load'\nskip_limit = 9
             source = {{ type = 'file', path = 'in.csv', types = {{ a = 'decimal', b = 'decimal', c = 'decimal' }} }}
             processors = [{{ type = 'map', set = {{ {set} }}, drop = ['a', 'b', 'c'] }}]
             sink = {{ type = 'sql', table = 'dst' }}"
        ));
    };
    write_job("whole = 'a', cents = 'b', approximate = 'c'");
    env.run_command(&["check", "job.toml"]).await.assert_output_contains("19.99 would be rounded");
    // SQLite ignores a column's declared scale, so it stores 1.005 unchanged.
    let has_scale = env.database_kind != DatabaseKind::Sqlite;
    let counts = if has_scale { [1, 0, 3] } else { [2, 0, 2] };
    let run_id = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts(counts).run_id();
    env.run_command(&["failures", &run_id])
        .await
        .assert_output_contains("9007199254740993 would be rounded");
    assert_eq!(
        env.count_rows("dst WHERE whole = 2 AND cents = 1.5 AND approximate = 19.99").await,
        1
    );

    env.execute_sql("DELETE FROM dst").await;
    write_job("whole = 'a * 1', cents = 'b * 1', approximate = 'c * 1'");
    env.run_job(&["--again"]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("dst WHERE whole = 20").await, 1);
    assert_eq!(env.count_rows("dst WHERE cents = 1.01").await, i64::from(has_scale));
}

#[tokio::test]
async fn only_a_file_source_gets_the_hint_about_types() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env
        .execute_sql("CREATE TABLE src (id INTEGER PRIMARY KEY, n TEXT); INSERT INTO src VALUES (1, 'x'); CREATE TABLE dst (id INT, n INT)")
        .await;
    write_job(&env, "", "", "");
    let output = env
        .run_job(&[])
        .await
        .assert_exit_code(1)
        .assert_output_contains("is not a 64-bit integer");
    assert!(!output.stderr.contains("`types`"), "{}", output.stderr);
}

async fn generated_keys_follow_the_written_keys(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    let key_types: &[&str] = match env.database_kind {
        DatabaseKind::Postgres => &["serial", "bigint GENERATED ALWAYS AS IDENTITY"],
        DatabaseKind::Mysql => &["BIGINT AUTO_INCREMENT"],
        DatabaseKind::Sqlite => &["INTEGER"],
    };
    for (key_type, sink) in
        key_types.iter().flat_map(|key_type| [(key_type, ""), (key_type, UPSERT_SETTINGS)])
    {
        env.execute_sql(&format!(
            "DROP TABLE dst; CREATE TABLE dst (id {key_type} PRIMARY KEY, name TEXT)"
        ))
        .await;
        write_job(&env, "chunk_size = 7", "", sink);
        env.run_job(&["--again"]).await.assert_exit_code(0);
        env.execute_sql("INSERT INTO dst (name) VALUES ('next')").await;
        assert_eq!(env.count_rows("dst WHERE name = 'next' AND id > 1000").await, 1, "{key_type}");
    }
}

#[tokio::test]
async fn a_sequence_advances_in_a_failed_run_and_never_moves_back() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    create_copy_tables(&env, 10).await;
    env.execute_sql(
        "CREATE SEQUENCE behind; CREATE SEQUENCE ahead; ALTER SEQUENCE ahead RESTART 5000;
             CREATE SEQUENCE descending INCREMENT -1;
             ALTER TABLE dst ALTER id SET DEFAULT nextval('behind'), ADD CHECK (id < 100),
                 ADD high int DEFAULT nextval('ahead'), ADD low int DEFAULT nextval('descending')",
    )
    .await;
    write_job(&env, "processors = [{ type = 'map', set = { high = 'id', low = '-id' } }]", "", "");
    env.run_job(&[]).await.assert_exit_code(1);
    let next_values_query =
        "SELECT concat_ws(' ', nextval('behind'), nextval('ahead') >= 5000, nextval('descending'))";
    assert_eq!(env.fetch_texts(next_values_query).await, ["91 t -91"]);
}

#[tokio::test]
async fn a_sequence_needs_a_privilege_only_to_be_advanced() {
    let (server, mut env) = (
        Server::start_postgres().await,
        TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await,
    );
    env.switch_database(DatabaseKind::Postgres, &server.url()).await;
    env.run_command(&["runs"]).await.assert_exit_code(0);
    create_copy_tables(&env, 10).await;
    env
        .execute_sql(
            "DROP TABLE dst; CREATE TABLE dst (id serial PRIMARY KEY, name text); SELECT setval('dst_id_seq', 100);
             CREATE USER loader PASSWORD 'for-this-test';
             GRANT ALL ON ALL TABLES IN SCHEMA public TO loader; GRANT USAGE ON dst_id_seq TO loader",
        )
        .await;
    let mut url = url::Url::parse(&server.url()).unwrap();
    url.set_username("loader").and(url.set_password(Some("for-this-test"))).unwrap();
    env.set_variable(DATABASE_URL, url.as_str());

    write_job(&env, "", "", "");
    env.run_job(&[])
        .await
        .assert_exit_code(2)
        .assert_output_contains("GRANT UPDATE ON SEQUENCE dst_id_seq");
    write_job(&env, "processors = [{ type = 'map', drop = ['id'] }]", "", "");
    env.run_job(&[]).await.assert_exit_code(0);
    write_job(&env, "", "", UPSERT_SETTINGS);
    env.run_job(&["--again"]).await.assert_exit_code(0);
    env.execute_sql("INSERT INTO src VALUES (5000, 'beyond')").await;
    env.run_job(&["--again"])
        .await
        .assert_exit_code(1)
        .assert_output_contains("cannot advance the sequence dst_id_seq to 5000");
    assert_eq!(env.count_rows("dst WHERE id = 5000").await, 0);
}

#[tokio::test]
async fn an_unlogged_table_or_partition_is_rejected() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    create_copy_tables(&env, 10).await;
    write_job(&env, "", "", "");
    env.execute_sql("ALTER TABLE dst SET UNLOGGED").await;
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("`dst` is UNLOGGED");
    env.execute_sql(
        "DROP TABLE dst; CREATE TABLE dst (id bigint, name text) PARTITION BY RANGE (id);
             CREATE UNLOGGED TABLE part PARTITION OF dst DEFAULT",
    )
    .await;
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("`part` is UNLOGGED");
    env.execute_sql("ALTER TABLE part SET LOGGED").await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([10, 0, 0]);
}

/// Creates a row trigger on `dst` that runs `body` and then skips the row, if `condition` holds.
async fn create_skipping_trigger(env: &TestEnvironment, timing: &str, condition: &str, body: &str) {
    env
        .execute_sql(&match env.database_kind {
            DatabaseKind::Sqlite => format!(
                "CREATE TRIGGER skip {timing} INSERT ON dst WHEN {condition} BEGIN {body} SELECT RAISE(IGNORE); END"
            ),
            _ => format!(
                "CREATE OR REPLACE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS
                     $$ BEGIN IF {condition} THEN {body} RETURN NULL; END IF; RETURN NEW; END $$;
                 CREATE TRIGGER skip {timing} INSERT ON dst FOR EACH ROW EXECUTE FUNCTION skip()"
            ),
        })
        .await;
}

async fn a_discarded_row_stays_in_a_deleting_source(env: TestEnvironment) {
    for sink in ["", UPSERT_SETTINGS] {
        env.execute_sql(
            "DROP TABLE IF EXISTS src; DROP TABLE IF EXISTS dst; DROP TABLE IF EXISTS audit",
        )
        .await;
        create_copy_tables(&env, 100).await;
        env.execute_sql("CREATE UNIQUE INDEX dst_id ON dst (id); CREATE TABLE audit (id BIGINT)")
            .await;
        create_skipping_trigger(
            &env,
            "BEFORE",
            "NEW.id % 250 = 0",
            "INSERT INTO audit VALUES (NEW.id);",
        )
        .await;
        write_job(&env, "", DELETE_SETTINGS, sink);
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([96, 4, 0]);
        assert_eq!(
            env.fetch_texts("SELECT id || '' FROM src").await,
            ["1000", "250", "500", "750"]
        );
        assert_eq!((env.count_rows("dst").await, env.count_rows("audit").await), (96, 4));
    }
}

async fn a_row_written_through_a_view_counts_as_written(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    env.execute_sql(
        "ALTER TABLE dst RENAME TO stored; CREATE VIEW dst AS SELECT id, name FROM stored",
    )
    .await;
    let body = "INSERT INTO stored (id, name_upper) SELECT NEW.id, NEW.name WHERE NEW.id <> 500;";
    create_skipping_trigger(&env, "INSTEAD OF", "true", body).await;
    write_job(&env, "", DELETE_SETTINGS, "");
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([99, 1, 0]);
    assert_eq!(
        (env.count_rows("stored").await, env.count_rows("src WHERE id = 500").await),
        (99, 1)
    );
}

#[tokio::test]
async fn a_routed_or_unchanged_row_counts_as_written() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    create_copy_tables(&env, 100).await;
    env.execute_sql("CREATE TABLE child () INHERITS (dst)").await;
    create_skipping_trigger(&env, "BEFORE", "NEW.id > 100", "INSERT INTO child VALUES (NEW.*);")
        .await;
    write_job(&env, "", "", "");
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
    assert_eq!((env.count_rows("dst").await, env.count_rows("child").await), (100, 90));

    env
        .execute_sql(
            "DROP TABLE dst CASCADE; CREATE TABLE dst (LIKE src INCLUDING ALL); INSERT INTO dst SELECT * FROM src LIMIT 50;
             CREATE TRIGGER skip BEFORE UPDATE ON dst FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
        )
        .await;
    write_job(&env, "", DELETE_SETTINGS, UPSERT_SETTINGS);
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([100, 0, 0]);
    assert_eq!((env.count_rows("dst").await, env.count_rows("src").await), (100, 0));
}
