//! The guarantees of a single sink also apply to each sink of a sink group.

use chunkline_tests::{TestEnvironment, on_each};

use super::{get_generated_key_type, insert_rows, write_job};

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    an_item_is_written_to_all_sinks_or_none,
    a_retried_item_keeps_its_position_in_each_sink,
    an_emptied_later_sink_is_detected,
);

on_each!([postgres = Postgres + Memory, sqlite = Sqlite + Memory]:
    a_repeated_input_is_rejected_while_any_sink_would_duplicate_it,
    the_sequence_of_a_later_sink_is_advanced,
);

async fn an_item_is_written_to_all_sinks_or_none(env: TestEnvironment) {
    // Item 2 fails in the last sink, so item 3 is not a duplicate of it. Item 4 duplicates item 1. Item 5 matches no
    // sink's `when`,
    // and item 6 cannot be converted for the last sink.
    env.execute_sql(
        "CREATE TABLE src (id BIGINT PRIMARY KEY, code BIGINT, amount VARCHAR(8));
         INSERT INTO src VALUES (1, 1, '1'), (2, 2, '-1'), (3, 2, '3'), (4, 1, '4'), (5, NULL, NULL), (6, 6, 'six');
         CREATE TABLE codes (id BIGINT, code BIGINT UNIQUE); CREATE TABLE amounts (id BIGINT, amount BIGINT CHECK (amount > 0))",
    )
    .await;
    write_job(
        &env,
        "skip_limit = 3\nsinks = [{ type = 'sql', table = 'codes', fields = ['id', 'code'], when = 'code > 0' },
         { type = 'sql', table = 'amounts', fields = ['id', 'amount'], when = 'amount IS NOT NULL' }]",
    );
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2, 1, 3]);
    for table in ["codes", "amounts"] {
        assert_eq!(env.fetch_texts(&format!("SELECT id || '' FROM {table}")).await, ["1", "3"]);
    }
}

async fn a_retried_item_keeps_its_position_in_each_sink(env: TestEnvironment) {
    // A text key has no position of its own, so the position of a failed item must be stored.
    env.execute_sql(
        "CREATE TABLE src (id VARCHAR(8) PRIMARY KEY, account BIGINT, amount BIGINT);
         INSERT INTO src VALUES ('a', 1, 1), ('b', 1, -2), ('c', 1, 3), ('d', 2, 4), ('e', 2, -5);
         CREATE TABLE history (id VARCHAR(8), amount BIGINT CHECK (amount > 0))",
    )
    .await;
    let format_upsert = |table| {
        format!(
            "{{ type = 'sql', table = '{table}', mode = 'upsert', key = 'account', fields = ['account', 'id'] }}"
        )
    };
    let [first, last] = ["first_sink", "last_sink"].map(format_upsert);
    let history = "{ type = 'sql', table = 'history', fields = ['id', 'amount'] }";
    write_job(&env, &format!("skip_limit = 2\nsinks = [{first}, {history}, {last}]"));
    let run_id = env.run_job(&[]).await.assert_exit_code(3).run_id();
    env.execute_sql("UPDATE src SET amount = abs(amount)").await;
    env.run_command(&["resume", &run_id]).await.assert_exit_code(0);
    for table in ["first_sink", "last_sink"] {
        assert_eq!(
            env.fetch_texts(&format!("SELECT account || id FROM {table}")).await,
            ["1c", "2e"]
        );
    }
    assert_eq!(env.count_rows("history").await, 5);
}

async fn an_emptied_later_sink_is_detected(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE src (id BIGINT PRIMARY KEY, divisor BIGINT)").await;
    insert_rows(&env, "src", 30, "n, n - 30").await;
    let sinks = "sinks = [{ type = 'sql', table = 'all_rows' }, { type = 'sql', table = 'no_rows', when = 'false' },
                 { type = 'sql', table = 'some_rows', when = 'id % 5 = 0' }]";
    let settings = "skip_limit = 1\nchunk_size = 10\nprocessors = [{ type = 'map', set.quotient = '1 / divisor' }]";
    write_job(&env, &format!("{settings}\n{sinks}"));
    env.run_job(&[]).await.assert_exit_code(3);
    // A sink whose `when` matches few rows or none must not be reported as having lost rows.
    env.run_job(&[]).await.assert_exit_code(3);

    write_job(&env, &format!("{settings}\n{}", sinks.replace("some_rows", "other_rows")));
    env.run_job(&[]).await.assert_error_code("sink_changed");
    write_job(&env, &format!("{settings}\n{sinks}"));
    env.execute_sql("DELETE FROM some_rows").await;
    env.run_job(&[]).await.assert_error_code("sink_rows_missing");
}

async fn a_repeated_input_is_rejected_while_any_sink_would_duplicate_it(env: TestEnvironment) {
    env.write_job(
        "[[steps]]\nname = 'load'\nsource = { type = 'file', path = 'input.csv', types.id = 'integer' }
         sinks = [{ type = 'sql', table = 'names', mode = 'upsert', key = 'name', fields = ['name'] },
                  { type = 'sql', table = 'events' }]",
    );
    env.write_file("input.csv", "id,name\n1,a\n2,b\n");
    env.run_job(&[]).await.assert_exit_code(0);
    env.run_job(&[]).await.assert_exit_code(5);
    env.write_file("input.csv", "id,name\n0,c\n1,a\n2,b\n");
    env.run_job(&[]).await.assert_error_code("input_overlaps_earlier_run");
    assert_eq!(env.count_rows("events").await, 2);
    env.execute_sql("DELETE FROM events").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!([env.count_rows("names").await, env.count_rows("events").await], [3, 3]);
}

async fn the_sequence_of_a_later_sink_is_advanced(env: TestEnvironment) {
    let key_type = get_generated_key_type(&env);
    env.execute_sql(&format!(
        "CREATE TABLE src (id BIGINT PRIMARY KEY); CREATE TABLE dst (id {key_type})"
    ))
    .await;
    insert_rows(&env, "src", 5, "n").await;
    write_job(&env, "sinks = [{ type = 'sql', table = 'other' }, { type = 'sql', table = 'dst' }]");
    env.run_job(&[]).await.assert_exit_code(0);
    env.execute_sql("INSERT INTO dst DEFAULT VALUES").await;
    assert_eq!(env.count_rows("dst WHERE id = 6").await, 1);
}
