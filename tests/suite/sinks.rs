//! The `sql` sink: its modes, and rows that the database rejects.

use chunkline_tests::{DatabaseKind, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    an_upsert_keeps_the_newest_of_each_key,
    a_rejected_row_fails_no_other_row,
    filtered_items_are_counted,
    an_update_changes_only_its_fields_and_fails_unmatched_items,
    an_update_keeps_the_newest_of_each_key,
    a_large_table_is_updated_in_place,
    totals_are_exact_at_any_chunk_size,
    accumulating_into_a_not_null_column_ignores_nulls,
    a_sum_is_never_rounded_or_wrapped,
    keys_that_the_table_compares_as_equal_share_a_total,
    invalid_mode_settings_are_rejected,
);

fn build_import_job(types: &str, sink: &str) -> String {
    format!(
        "[[steps]]\nname = 'import'\nskip_limit = 9\nsource = {{ type = 'file', path = 'in.csv', types = {{ {types} }} }}
         sink = {{ type = 'sql', table = 'dst', {sink} }}"
    )
}

async fn an_upsert_keeps_the_newest_of_each_key(env: TestEnvironment) {
    env.write_job(&build_import_job(
        "id = 'integer', version = 'decimal'",
        "mode = 'upsert', key = ['id'], newer = 'version'",
    ));
    env.write_file(
        "in.csv",
        "id,version,name\n1,10,newest\n1,9,older\n2,5,first\n2,5,last\n3,,undated\n,1,keyless\n",
    );
    let run_id = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([5, 0, 1]).run_id();
    env.run_command(&["failures", &run_id])
        .await
        .assert_output_contains("line 7: the key `id` is null");
    assert_eq!(
        env.fetch_texts("SELECT id || name FROM dst").await,
        ["1newest", "2last", "3undated"]
    );

    env.write_file("in.csv", "id,version,name\n1,2,stale\n2,6,fresh\n3,1,dated\n4,1,new\n");
    env.run_job(&["--again"]).await.assert_exit_code(0);
    assert_eq!(
        env.fetch_texts("SELECT id || name FROM dst").await,
        ["1newest", "2fresh", "3dated", "4new"]
    );
}

async fn an_update_changes_only_its_fields_and_fails_unmatched_items(env: TestEnvironment) {
    env
        .execute_sql(
            "CREATE TABLE dst (id BIGINT, name TEXT CHECK (name <> 'bad'), kept TEXT NOT NULL);
             INSERT INTO dst VALUES (1, '', 'a'), (1, '', 'b'), (2, '', 'c'), (3, '', 'd'), (4, '', 'e')",
        )
        .await;
    let unmatched_lines: String = (10..5010).map(|id| format!("{id},stray\n")).collect();
    env.write_file(
        "in.csv",
        format!("id,name\n1,first\n9,stray\n2.5,half\n4,bad\n1,last\n{unmatched_lines}2,two\n"),
    );
    env.write_job(
        &build_import_job("id = 'decimal'", "mode = 'update', key = 'id'").replace("= 9", "= 9999"),
    );
    let run_id =
        env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([3, 0, 5003]).run_id();
    assert_eq!(
        env.fetch_texts("SELECT id || name || kept FROM dst").await,
        ["1lasta", "1lastb", "2twoc", "3d", "4e"]
    );
    let failures = env.run_command(&["failures", &run_id]).await;
    failures
        .assert_output_contains("line 3: `dst` has no row with id = \"9\"")
        .assert_output_contains("line 4: column `id`: 2.5");
}

async fn an_update_keeps_the_newest_of_each_key(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE dst (a VARCHAR(9), b BIGINT, version BIGINT, name TEXT, PRIMARY KEY (a, b));
             INSERT INTO dst VALUES ('x', 1, 5, 'old'), ('x', 2, 5, 'old'), ('y', 1, NULL, 'old')",
    )
    .await;
    env.write_job(&build_import_job("", "mode = 'update', key = ['a', 'b'], newer = 'version'"));
    env.write_file(
        "in.csv",
        "a,b,version,name\nx,1,10,newest\nx,1,9,newer\nx,2,4,stale\ny,1,1,dated\n",
    );
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([4, 0, 0]);
    assert_eq!(
        env.fetch_texts("SELECT a || b || name FROM dst").await,
        ["x1newest", "x2old", "y1dated"]
    );
}

/// A query plan that compared every pair of rows would exceed `WAIT_TIMEOUT`.
async fn a_large_table_is_updated_in_place(env: TestEnvironment) {
    create_copy_tables(&env, 60_000).await;
    env.write_job(
        "[[steps]]\nname = 'rename'\nsource = { type = 'sql', table = 'src' }
         processors = [{ type = 'map', set = { name = 'id + 1' } }]
         sink = { type = 'sql', table = 'src', mode = 'update', key = 'id' }",
    );
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("src WHERE name = (id + 1) || ''").await, 60_000);
}

async fn totals_are_exact_at_any_chunk_size(env: TestEnvironment) {
    env.write_file(
        "in.csv",
        "k,amount,hit,least,day,note\n\
         a,90071992547409.93,true,10,2026-01-02,first\n\
         b,,,,,\n\
         a,0.10,true,9.5,2026-03-01,second\n\
         a,,false,,,third\n\
         b,-0.20,,,,last\n\
         c,,,,,none\n",
    );
    let job = build_import_job(
        "amount = 'decimal', hit = 'boolean', least = 'decimal', day = 'date'",
        "mode = 'accumulate', key = 'k', add = ['amount', 'hit'], min = 'least', max = 'day'",
    );
    let columns_sql = ["amount", "hit", "least", "day"]
        .map(|column| format!("coalesce({column} || '', '-')"))
        .join(" || ' ' || ");
    if env.database_kind == DatabaseKind::Mysql {
        // An automatically created table would have 30 decimal places.
        env.execute_sql("CREATE TABLE dst (k CHAR PRIMARY KEY, amount DECIMAL(20,2), hit INT, least DECIMAL(3,1), day DATE, note TEXT)").await;
    }
    for chunk_size in [1, 2, 100] {
        env.write_job(&format!(
            "params.round.default = {chunk_size}\n{job}\nchunk_size = {chunk_size}"
        ));
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([6, 0, 0]);
        assert_eq!(
            env.fetch_texts(&format!("SELECT k || ' ' || {columns_sql} FROM dst")).await,
            ["a 90071992547410.03 2 9.5 2026-03-01", "b -0.20 - - -", "c - - - -"]
        );
        env.execute_sql("UPDATE dst SET amount = NULL, hit = NULL, least = NULL, day = NULL").await;
    }
    assert_eq!(env.fetch_texts("SELECT note FROM dst").await, ["last", "none", "third"]);
}

async fn accumulating_into_a_not_null_column_ignores_nulls(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE dst (k VARCHAR(9) PRIMARY KEY, n BIGINT NOT NULL, most BIGINT NOT NULL);
             INSERT INTO dst VALUES ('a', 5, 7)",
    )
    .await;
    env.write_job(&build_import_job("", "mode = 'accumulate', key = 'k', add = 'n', max = 'most'"));
    env.write_file("in.csv", "k,n,most\na,,\nb,,1\n");
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT k || n || most FROM dst").await, ["a57", "b01"]);
}

async fn a_sum_is_never_rounded_or_wrapped(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE dst (k VARCHAR(9) PRIMARY KEY, n BIGINT, f DOUBLE PRECISION)")
        .await;
    env.write_job(&build_import_job(
        "n = 'decimal'",
        "mode = 'accumulate', key = 'k', add = ['n', 'f']",
    ));
    env.write_file("in.csv", "k,n,f\na,9223372036854775807,\na,1,\nb,2.5,\nb,2.0,0.5\nb,1,NaN\n");
    let run_id = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2, 0, 3]).run_id();
    assert_eq!(env.fetch_texts("SELECT k || n FROM dst").await, ["a9223372036854775807", "b2"]);
    let failures = env.run_command(&["failures", &run_id]).await;
    failures
        .assert_output_contains("out of range")
        .assert_output_contains("2.5 would be rounded")
        .assert_output_contains("NaN cannot be accumulated");
}

async fn keys_that_the_table_compares_as_equal_share_a_total(env: TestEnvironment) {
    let case_insensitive_type = match env.database_kind {
        DatabaseKind::Sqlite => "TEXT COLLATE NOCASE",
        DatabaseKind::Mysql => "VARCHAR(9) COLLATE utf8mb4_general_ci",
        DatabaseKind::Postgres => {
            env.execute_sql("CREATE EXTENSION citext").await;
            "citext"
        }
    };
    env.execute_sql(&format!("CREATE TABLE dst (k {case_insensitive_type} PRIMARY KEY, n BIGINT)"))
        .await;
    env.execute_sql("INSERT INTO dst VALUES ('Old', 100)").await;
    env.write_job(&build_import_job("", "mode = 'accumulate', key = 'k', add = 'n'"));
    env.write_file("in.csv", "k,n\nold,1\nOLD,2\nnew,4\nNEW,8\nnew,16\n");
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT lower(k) || n FROM dst").await, ["new28", "old103"]);
}

async fn invalid_mode_settings_are_rejected(env: TestEnvironment) {
    env.write_file("in.csv", "k,n\na,1\n");
    let assert_rejected = async |sink: &str, reason: &str| {
        env.write_job(&build_import_job("", sink));
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains(reason);
    };
    assert_rejected("mode = 'update', key = 'k'", "no table `dst` to update").await;
    assert_rejected("mode = 'update', key = ['k', 'n']", "[sink_update_fields_missing]").await;
    assert_rejected("mode = 'accumulate', key = 'k'", "[sink_merge_missing]").await;
    assert_rejected(
        "mode = 'accumulate', key = 'k', add = 'n', max = 'n'",
        "[sink_field_role_conflict]",
    )
    .await;
    assert_rejected("mode = 'accumulate', key = 'k', add = 'n'", "`add` needs a number").await;
    assert_rejected("mode = 'upsert', key = 'k', add = 'n'", "[sink_merge_not_allowed]").await;
    env.execute_sql("CREATE TABLE dst (k TEXT, n BIGINT)").await;
    assert_rejected("mode = 'accumulate', key = 'k', add = 'n'", "unique index").await;
}

#[tokio::test]
async fn a_sum_is_not_rounded_to_the_scale_of_its_column() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env.execute_sql("CREATE DOMAIN cents AS numeric(12,2)").await;
    env.execute_sql("CREATE TABLE dst (k text PRIMARY KEY, a numeric(12,2), b cents)").await;
    env.write_job(&build_import_job("", "mode = 'accumulate', key = 'k', add = ['a', 'b']"));
    env.write_file("in.csv", "k,a,b\nx,1.005,\nx,,1.005\nx,1.0100,2\n");
    let run_id = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([1, 0, 2]).run_id();
    assert_eq!(env.fetch_texts("SELECT dst::text FROM dst").await, ["(x,1.01,2.00)"]);
    env.run_command(&["failures", &run_id])
        .await
        .assert_output_contains("1.005 would be rounded to 2 places");
}

#[tokio::test]
async fn a_created_total_column_fits_the_sum_of_all_consumers() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    env
        .execute_sql(
            "CREATE TABLE src AS SELECT id, id * 7919 % 101 AS k, 30000::smallint AS n, 99.99::numeric(4,2) AS amount
             FROM generate_series(1, 5000) id",
        )
        .await;
    env.write_job(
        "[[steps]]\nname = 'sum'\nchunk_size = 50\nsource = { type = 'sql', table = 'src', key = 'id' }
         sink = { type = 'sql', table = 'dst', mode = 'accumulate', key = 'k', add = ['n', 'amount'], max = 'id' }",
    );
    let _consumers = env.start_consumers(2).await;
    env.run_job(&[]).await.assert_exit_code(0);
    let expected = "SELECT (max(id), k, sum(n), sum(amount))::text FROM src GROUP BY k";
    env.assert_same_rows("SELECT dst::text FROM dst", expected).await;
}

async fn a_rejected_row_fails_no_other_row(env: TestEnvironment) {
    create_copy_tables(&env, 1000).await;
    env.execute_sql(
        "DROP TABLE dst; CREATE TABLE dst (id BIGINT, name TEXT, name_upper TEXT NOT NULL)",
    )
    .await;
    env.execute_sql("UPDATE src SET name = NULL WHERE id IN (10, 5000, 5010, 10000)").await;
    env.write_job(&build_copy_job("chunk_size = 300\nskip_limit = 4"));
    let run_id =
        env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([996, 0, 4]).run_id();
    assert_copied(&env, "name IS NOT NULL").await;
    let failures = env
        .run_command(&["failures", &run_id, "--json"])
        .await
        .assert_output_contains("name_upper")
        .json();
    let items: Vec<_> =
        failures.as_array().unwrap().iter().map(|failure| &failure["item"]).collect();
    assert_eq!(items, ["10", "5000", "5010", "10000"]);

    env.execute_sql(
        "UPDATE src SET name = 'mended' WHERE name IS NULL; DELETE FROM src WHERE id = 10",
    )
    .await;
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([999, 1, 0]);
    assert_copied(&env, "true").await;
}

async fn filtered_items_are_counted(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    env.write_job(
        &build_copy_job("")
            .replace("processors = [", "processors = [{ type = 'filter', keep = 'id % 40 = 0' }, "),
    );
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([25, 75, 0]);
    assert_copied(&env, "id % 40 = 0").await;
}

#[tokio::test]
async fn a_value_is_never_truncated_to_fit() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    env.execute_sql(
        "CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent VALUES (1);
             CREATE TABLE dst (n smallint, code varchar(3), amount numeric(4,2), day date,
                               parent int REFERENCES parent DEFERRABLE INITIALLY DEFERRED)",
    )
    .await;
    env.write_job(&build_import_job("", "mode = 'insert'"));
    env.write_file(
        "in.csv",
        "n,code,amount,day,parent\n1,abc,1.010,2026-03-25,1\n40000,,,,\n,abcd,,,\n,,100,,\n,,,03/04/2026,\n,,,,2\n,a\0,,,\n",
    );
    let run_id = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([1, 0, 6]).run_id();
    assert_eq!(env.fetch_texts("SELECT dst::text FROM dst").await, ["(1,abc,1.01,2026-03-25,1)"]);
    env.run_command(&["failures", &run_id])
        .await
        .assert_output_contains("line 3: column `n`")
        .assert_output_contains("line 4: column `code`")
        .assert_output_contains("line 6: column `day`");
}

#[tokio::test]
async fn a_decimal_that_sqlite_would_round_is_rejected() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.execute_sql("CREATE TABLE dst (amount NUMERIC(20,2))").await;
    env.write_job(&build_import_job("amount = 'decimal'", "mode = 'insert'"));
    env.write_file("in.csv", "amount\n12.34\n123456789012345678.91\n");
    let run_id = env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([1, 0, 1]).run_id();
    env.run_command(&["failures", &run_id]).await.assert_output_contains("DECIMAL TEXT");
}

#[tokio::test]
async fn a_column_that_is_altered_mid_run_is_not_corrupted() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 100).await;
    // The consumer reads the table's columns, and then waits for its first chunk.
    env.execute_sql("ALTER TABLE src RENAME TO real_src; CREATE TABLE gate AS SELECT 'closed';
               CREATE FUNCTION held(id bigint) RETURNS bigint LANGUAGE plpgsql AS
                   'BEGIN WHILE EXISTS (TABLE gate) AND EXISTS (TABLE chunkline_runs) LOOP PERFORM pg_sleep(0.02); END LOOP; RETURN id; END';
               CREATE VIEW src AS SELECT held(id) AS id, name FROM real_src").await;
    env.write_job(&build_copy_job("").replace(r#""src""#, r#""src", key = "id""#));
    let consumers = env.start_consumers(1).await;
    let producer = env.start_run(&[]);
    consumers[0].wait_for_log("serving run").await;
    env.execute_sql("ALTER TABLE dst ALTER id TYPE double precision").await;
    release_barrier(&env).await;
    producer
        .wait_for_exit()
        .await
        .assert_exit_code(1)
        .assert_output_contains("`id` of `dst` was altered");

    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied(&env, "true").await;
}
