//! Repeating a command applies no item twice.

use chunkline_tests::{TestEnvironment, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_tuning_parameter_does_not_change_the_run_identity,
    all_formats_of_a_typed_parameter_identify_the_same_run,
    a_crashed_run_with_a_computed_time_is_resumed,
    an_unfinished_run_of_an_earlier_period_is_resumed_first,
    a_new_run_can_supersede_an_unfinished_one,
    only_appended_lines_are_processed,
    a_shorter_replacement_of_an_unwritten_file_accepts_appended_lines,
    a_file_that_shares_records_is_rejected,
    one_shared_record_of_a_large_file_is_rejected,
    every_earlier_file_is_compared,
    a_load_is_not_repeated_after_its_oldest_rows_are_deleted,
    a_file_whose_unwritten_tail_was_removed_accepts_appended_lines,
    totals_are_not_added_twice,
    one_shared_row_of_a_table_is_not_added_twice,
    a_reordered_step_is_compared_with_its_earlier_runs,
    totals_may_be_reset_by_an_update,
    an_update_must_reset_every_earlier_total,
    two_steps_may_add_to_totals_that_a_task_has_reset,
    a_repeated_task_must_remove_the_rows_of_a_repeated_step,
    a_task_must_remove_the_rows_of_an_unchanged_file,
);

async fn a_tuning_parameter_does_not_change_the_run_identity(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    let _consumers = env.start_consumers(1).await;
    let step =
        build_failing_copy_job("chunk_size = '${params.size}'\nskip_limit = '${params.skips}'");
    env.write_job(&format!(
        "params = {{ size = {{ default = 10 }}, skips = {{ default = 0 }} }}\n{step}"
    ));
    let run_id = env.run_job(&[]).await.assert_exit_code(1).run_id();
    let resume_output =
        env.run_job(&["--param", "size=7", "--param", "skips=1"]).await.assert_exit_code(3);
    assert_eq!(resume_output.run_id(), run_id);
    env.execute_sql("DELETE FROM src WHERE id = 500").await;
    env.run_job(&["--param", "size=3"]).await.assert_exit_code(0);
    env.run_job(&["--param", "size=50"]).await.assert_exit_code(5);
    assert_copied(&env, "true").await;
}

async fn all_formats_of_a_typed_parameter_identify_the_same_run(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE days (day TEXT)").await;
    for declaration in ["type = 'date'", "compute = 'current_date - 1'"] {
        env.write_job(&format!(
            "params.day = {{ {declaration} }}\n[[steps]]\nname = 'add'\nsql = 'INSERT INTO days VALUES (:day)'"
        ));
        env.run_job(&["--param", "day=2026-12-01"]).await;
        for argument in ["day=20261201", "day=2026-12-1", "day=2026/12/01"] {
            env.run_job(&["--param", argument]).await.assert_exit_code(5);
        }
    }
    assert_eq!(env.fetch_texts("SELECT day FROM days").await, ["2026-12-01"]);
    env.write_job("params.day = { type = 'date' }\n[[steps]]\nname = 'add'\nsql = 'SELECT :day'");
    env.run_job(&["--param", "day=01.12.2026"])
        .await
        .assert_exit_code(2)
        .assert_output_contains("the parameter `day`");
}

async fn a_crashed_run_with_a_computed_time_is_resumed(env: TestEnvironment) {
    create_copy_tables(&env, 100).await;
    let _consumers = env.start_consumers(1).await;
    env.write_job(&format!(
        "params.cutoff = {{ compute = 'now()' }}\n{}",
        build_copy_job("chunk_size = 10")
    ));
    env.start_run_with_crash_point("after-plan-close", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("after-plan-close");
    expire_heartbeats(&env).await;
    let stored_params = env.fetch_texts("SELECT params FROM chunkline_runs").await;
    assert_eq!(
        env.run_job(&[]).await.assert_exit_code(0).json()["params"].to_string(),
        stored_params[0]
    );
    assert_copied_exactly_once(&env).await;
}

/// Writes a job whose run for a day fails while the table `blocked` has a row for that day.
async fn write_daily_job(env: &TestEnvironment, settings: &str) {
    env.execute_sql(
        "CREATE TABLE blocked (day VARCHAR(10) PRIMARY KEY); CREATE TABLE days (day VARCHAR(10))",
    )
    .await;
    env.write_job(&format!(
        "{settings}\nparams.day = {{ compute = 'current_date' }}\n[[steps]]\nname = 'add'
         sql = 'INSERT INTO blocked VALUES (:day); INSERT INTO days VALUES (:day)'"
    ));
}

/// Creates a failed run whose `day` parameter is recorded as computed, as if it had started on `day`. Returns its id.
async fn create_failed_run_for_day(env: &TestEnvironment, day: &str) -> String {
    env.execute_sql(&format!("INSERT INTO blocked VALUES ('{day}')")).await;
    let run_id =
        env.run_job(&["--param", &format!("day={day}")]).await.assert_exit_code(1).run_id();
    env.execute_sql(&format!(
        "UPDATE chunkline_runs SET computed_params = '[\"day\"]' WHERE run = '{run_id}'"
    ))
    .await;
    run_id
}

async fn get_status(env: &TestEnvironment, run_id: &str) -> String {
    env.fetch_texts(&format!("SELECT status FROM chunkline_runs WHERE run = '{run_id}'"))
        .await
        .remove(0)
}

async fn an_unfinished_run_of_an_earlier_period_is_resumed_first(env: TestEnvironment) {
    write_daily_job(&env, "").await;
    let earlier_run_id = create_failed_run_for_day(&env, "2020-01-01").await;
    env.execute_sql("INSERT INTO blocked VALUES ('2019-01-01')").await;
    let backfill_run_id =
        env.run_job(&["--param", "day=2019-01-01"]).await.assert_exit_code(1).run_id();

    // The earlier run fails again. That does not block today's run, but determines the exit code.
    let report = env.run_job(&[]).await.assert_exit_code(1).json();
    assert_eq!(report["status"], "completed");
    assert_eq!(report["earlier_runs"][0]["run"], earlier_run_id);

    env.execute_sql("DELETE FROM blocked WHERE day < '2021'").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT day FROM days WHERE day < '2021'").await, ["2020-01-01"]);
    assert_eq!(
        env.count_rows("(SELECT day FROM days GROUP BY day HAVING count(*) > 1) AS repeated").await,
        0
    );
    assert_eq!(get_status(&env, &backfill_run_id).await, "failed");
}

async fn a_new_run_can_supersede_an_unfinished_one(env: TestEnvironment) {
    write_daily_job(&env, "on_unfinished = 'cancel'").await;
    let earlier_run_id = create_failed_run_for_day(&env, "2020-01-01").await;
    env.execute_sql("INSERT INTO blocked VALUES ('2019-01-01')").await;
    let backfill_run_id =
        env.run_job(&["--param", "day=2019-01-01"]).await.assert_exit_code(1).run_id();
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(
        [get_status(&env, &earlier_run_id).await, get_status(&env, &backfill_run_id).await],
        ["cancelled", "failed"]
    );
    assert_eq!(env.count_rows("days").await, 1);
}

const IMPORT_JOB: &str = r#"
    [[steps]]
    name = "import"
    chunk_size = 2
    source = { type = "file", path = "in.csv", types = { id = "integer", amount = "integer" } }
    sink = { type = "sql", table = "sales" }"#;

const SALES_QUERY: &str = "SELECT id || ':' || amount FROM sales";

async fn only_appended_lines_are_processed(env: TestEnvironment) {
    env.write_job(IMPORT_JOB);
    let _consumers = env.start_consumers(1).await;
    env.write_file("in.csv", "id,amount\n1,10\n2,20\n3,30\n");
    let run_id = env.run_job(&[]).await.assert_exit_code(0).run_id();
    env.write_file("in.csv", "id,amount\n1,10\n2,20\n3,30\n4,40\n");
    assert_eq!(
        env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([4, 0, 0]).run_id(),
        run_id
    );
    env.run_job(&[]).await.assert_exit_code(5);
    assert_eq!(env.fetch_texts(SALES_QUERY).await, ["1:10", "2:20", "3:30", "4:40"]);

    // The run's stored record hashes now include the appended line.
    env.write_file("in.csv", "id,amount\n4,40\n5,50\n");
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("--again");
}

async fn a_shorter_replacement_of_an_unwritten_file_accepts_appended_lines(env: TestEnvironment) {
    env.write_job(IMPORT_JOB);
    env.write_file("in.csv", "id,amount\n1,10\n2,20\n3,30\n");
    env.start_run_with_crash_point("after-plan-close", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("after-plan-close");
    expire_heartbeats(&env).await;
    let _consumers = env.start_consumers(1).await;
    env.write_file("in.csv", "id,amount\n1,10\n2,20\n");
    env.run_job(&[]).await.assert_exit_code(0);
    env.write_file("in.csv", "id,amount\n1,10\n2,20\n4,40\n");
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts(SALES_QUERY).await, ["1:10", "2:20", "4:40"]);
}

async fn a_file_that_shares_records_is_rejected(env: TestEnvironment) {
    env.write_job(IMPORT_JOB);
    let _consumers = env.start_consumers(1).await;
    env.write_file("in.csv", "id,amount\n1,10\n2,20\n");
    env.run_job(&[]).await.assert_exit_code(0);
    for edited_content in
        ["id,amount\n1,10\n2,21\n", "amount,id\n20,2\n10,1\n", "id,amount\n2,20\n3,30\n"]
    {
        env.write_file("in.csv", edited_content);
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("--again");
    }
    env.write_file("in.csv", "id,amount\n3,30\n");
    env.run_job(&[]).await.assert_exit_code(0);
    // The file of the second-to-last run is also rejected as already written.
    env.write_file("in.csv", "id,amount\n1,10\n2,20\n");
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("--again");
    assert_eq!(env.fetch_texts(SALES_QUERY).await, ["1:10", "2:20", "3:30"]);

    env.execute_sql("DELETE FROM sales").await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts(SALES_QUERY).await, ["1:10", "2:20"]);

    // An upsert accepts lines that were already written.
    env.write_job(&IMPORT_JOB.replace("\"sales\"", "\"latest\", mode = \"upsert\", key = \"id\""));
    env.write_file("in.csv", "id,amount\n1,10\n2,22\n");
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts(&SALES_QUERY.replace("sales", "latest")).await, ["1:10", "2:22"]);
}

async fn one_shared_record_of_a_large_file_is_rejected(env: TestEnvironment) {
    // The hashes of this many records fill more than one page.
    const RECORD_COUNT: i64 = 70_000;
    env.write_job(&IMPORT_JOB.replace("chunk_size = 2", ""));
    let _consumers = env.start_consumers(1).await;
    let lines: String = (1..=RECORD_COUNT).map(|id| format!("{id},10\n")).collect();
    env.write_file("in.csv", format!("id,amount\n{lines}"));
    env.run_job(&[]).await.assert_exit_code(0);
    env.run_command(&["prune", "--older-than", "0s"]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("chunkline_chunks").await, 0);
    for id in (2..RECORD_COUNT).step_by(3001) {
        env.write_file("in.csv", format!("id,amount\n0,10\n{id},10\n"));
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("--again");
    }
    env.write_file("in.csv", "id,amount\n0,10\n2,11\n");
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("sales").await, RECORD_COUNT + 2);
}

async fn a_load_is_not_repeated_after_its_oldest_rows_are_deleted(env: TestEnvironment) {
    let _consumers = env.start_consumers(1).await;
    let lines: String = (1..=1000).map(|id| format!("{id},10\n")).collect();
    let accumulate_settings = ", mode = 'accumulate', key = 'id', add = 'amount'";
    for (table, settings) in [("inserted", ""), ("accumulated", accumulate_settings)] {
        let step = IMPORT_JOB.replace("chunk_size = 2", "chunk_size = 40");
        env.write_job(&step.replace("\"sales\"", &format!("'{table}'{settings}")));
        env.write_file("in.csv", format!("id,amount\n{lines}"));
        env.run_job(&[]).await.assert_exit_code(0);
        env.run_command(&["prune", "--older-than", "0s"]).await.assert_exit_code(0);
        env.write_file("in.csv", format!("id,amount\n0,10\n{lines}"));
        // Only rows from the middle of the load remain, and then only its last row.
        for sql in [
            format!("DELETE FROM {table} WHERE id NOT BETWEEN 500 AND 530"),
            format!("DELETE FROM {table}; INSERT INTO {table} (id, amount) VALUES (1000, 10)"),
        ] {
            env.execute_sql(&sql).await;
            let output = env.run_job(&[]).await.assert_exit_code(2);
            output.assert_error_code("input_overlaps_earlier_run");
        }
        env.execute_sql(&format!("UPDATE {table} SET id = 5000")).await;
        env.run_job(&[]).await.assert_exit_code(0);
        assert_eq!(env.count_rows(&format!("{table} WHERE amount = 10")).await, 1002);
    }
    assert_eq!(env.count_rows("chunkline_chunk_samples").await, 4, "one for each run");
}

async fn every_earlier_file_is_compared(env: TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE sales (id BIGINT, amount BIGINT, note VARCHAR(10), remark VARCHAR(10))",
    )
    .await;
    env.write_job(IMPORT_JOB);
    let _consumers = env.start_consumers(1).await;
    // The latest run writes nothing, and the others have different columns.
    for content in ["id,amount,note\n1,10,a\n2,20,\n", "amount,id\n30,3\n40,4\n", "id,amount\n"] {
        env.write_file("in.csv", content);
        env.run_job(&[]).await.assert_exit_code(0);
    }
    for content in [
        "note,id,amount\na,1,10\n",
        "id,amount,remark\n1,10,a\n",
        "id,amount\n2,20\n",
        "id,amount,note\n4,40,b\n",
    ] {
        env.write_file("in.csv", content);
        env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("--again");
    }

    // The new file overlaps two runs. The newer run's rows are deleted from the sink, but the older run's remain.
    env.execute_sql("DELETE FROM sales WHERE id > 2").await;
    env.write_file("in.csv", "id,amount,note\n3,30,\n1,10,a\n");
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("--again");
    assert_eq!(env.fetch_texts(SALES_QUERY).await, ["1:10", "2:20"]);
}

async fn a_file_whose_unwritten_tail_was_removed_accepts_appended_lines(env: TestEnvironment) {
    env.write_job(&IMPORT_JOB.replace("chunk_size = 2", "chunk_size = 2\nskip_limit = 10"));
    let _consumers = env.start_consumers(1).await;
    let head = "id,amount\n1,10\n2,20\n3,30\n";
    env.write_file("in.csv", format!("{head}4,x\n5,x\n6,x\n"));
    env.start_run_with_crash_point("before-step-end", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("before-step-end");
    expire_heartbeats(&env).await;
    env.write_file("in.csv", head);
    let run_id = env.run_job(&[]).await.assert_exit_code(0).run_id();
    for tail in ["7,70\n", "7,70\n8,80\n9,90\n"] {
        env.write_file("in.csv", format!("{head}{tail}"));
        assert_eq!(env.run_job(&[]).await.assert_exit_code(0).run_id(), run_id);
    }
    assert_eq!(
        env.fetch_texts(SALES_QUERY).await,
        ["1:10", "2:20", "3:30", "7:70", "8:80", "9:90"]
    );
}

async fn totals_are_not_added_twice(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE events (id BIGINT PRIMARY KEY, shop BIGINT); INSERT INTO events VALUES (1, 7), (2, 7)").await;
    env.write_job(
        r#"[[steps]]
           name = "count"
           source = { type = "sql", table = "events" }
           processors = [{ type = "aggregate", group_by = "shop", count = "n" }]
           sink = { type = "sql", table = "totals", mode = "accumulate", key = "shop", add = "n" }"#,
    );
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0);
    for arguments in [&["--again"][..], &["--run-key", "second"]] {
        env.run_job(arguments).await.assert_exit_code(2).assert_error_code("totals_already_added");
    }
    env.execute_sql("DELETE FROM totals").await;
    env.run_job(&["--again"]).await.assert_exit_code(0);
    // Items that no earlier run has added are accepted.
    env.execute_sql("DELETE FROM events; INSERT INTO events VALUES (3, 7)").await;
    env.run_job(&["--run-key", "third"]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT n || '' FROM totals").await, ["3"]);
}

const COUNT_STEP: &str = "[[steps]]\nname = 'count'\nsource = { type = 'sql', table = 'sales' }
    processors = [{ type = 'aggregate', group_by = 'shop', count = 'n' }]
    sink = { type = 'sql', table = 'totals', mode = 'accumulate', key = 'shop', add = 'n' }";

const CREATE_SALES_SQL: &str = "CREATE TABLE sales (id BIGINT PRIMARY KEY, shop BIGINT); INSERT INTO sales VALUES (1, 7), (2, 7)";

async fn a_reordered_step_is_compared_with_its_earlier_runs(env: TestEnvironment) {
    env.execute_sql(CREATE_SALES_SQL).await;
    let _consumers = env.start_consumers(1).await;
    env.write_job(COUNT_STEP);
    env.run_job(&[]).await.assert_exit_code(0);
    let task = "[[steps]]\nname = 'first'\nsql = 'DELETE FROM totals WHERE shop = 8'";
    for step in [COUNT_STEP.to_owned(), COUNT_STEP.replace("name = 'count'", "name = 'renamed'")] {
        env.write_job(&format!("{task}\n{step}"));
        let output = env.run_job(&["--again"]).await.assert_exit_code(1);
        let run_id = output.assert_error_code("totals_already_added").run_id();
        env.run_command(&["cancel", &run_id]).await.assert_exit_code(0);
    }
    assert_eq!(env.count_rows("totals WHERE n = 2").await, 1);
}

async fn totals_may_be_reset_by_an_update(env: TestEnvironment) {
    env.execute_sql(CREATE_SALES_SQL).await;
    env.execute_sql("CREATE TABLE totals (shop BIGINT PRIMARY KEY, n BIGINT)").await;
    let _consumers = env.start_consumers(1).await;
    env.write_job(&format!(
        "[[steps]]\nname = 'reset'\nsql = 'UPDATE totals SET n = 0'\n{COUNT_STEP}"
    ));
    for _ in 0..2 {
        env.run_job(&["--again"]).await.assert_exit_code(0);
        assert_eq!(env.count_rows("totals WHERE n = 2").await, 1);
    }
}

async fn an_update_must_reset_every_earlier_total(env: TestEnvironment) {
    create_copy_tables(&env, 40).await;
    env.execute_sql(
        "CREATE TABLE totals (day BIGINT, id BIGINT, n DECIMAL(9,2), note TEXT, PRIMARY KEY (day, id));
         INSERT INTO totals VALUES (6, 10, 5, NULL)",
    )
    .await;
    let _consumers = env.start_consumers(1).await;
    for (update, exit_code) in [
        ("note = NULL", 0),
        ("note = NULL", 1),
        ("n = 0 WHERE day = :day AND id <> 20", 1),
        ("n = 0 WHERE day = :day", 0),
    ] {
        env.write_job(&format!(
            "params.day.default = 7
             [[steps]]\nname = 'reset'\nsql = 'UPDATE totals SET {update}'
             [[steps]]\nname = 'count'\nsource = {{ type = 'sql', table = 'src' }}
             processors = [{{ type = 'map', set = {{ day = ':day + 0', n = '1' }}, drop = ['name'] }}]
             sink = {{ type = 'sql', table = 'totals', mode = 'accumulate', key = ['day', 'id'], add = 'n' }}"
        ));
        let output = env.run_job(&["--again"]).await.assert_exit_code(exit_code);
        if exit_code == 1 {
            let run_id = output.assert_error_code("totals_already_added").run_id();
            env.run_command(&["cancel", &run_id]).await.assert_exit_code(0);
        }
    }
    assert_eq!(env.count_rows("totals WHERE day = 7 AND n = 1").await, 40);
}

async fn two_steps_may_add_to_totals_that_a_task_has_reset(env: TestEnvironment) {
    env.execute_sql(CREATE_SALES_SQL).await;
    env.execute_sql("CREATE TABLE totals (shop BIGINT PRIMARY KEY, n BIGINT)").await;
    let _consumers = env.start_consumers(1).await;
    let second_step = COUNT_STEP.replace("name = 'count'", "name = 'second'");
    env.write_job(&format!(
        "[[steps]]\nname = 'reset'\nsql = 'UPDATE totals SET n = 0'\n{COUNT_STEP}\n{second_step}"
    ));
    env.run_job(&[]).await.assert_exit_code(0);
    let run_id = env.run_job(&["--again"]).await.assert_exit_code(0).run_id();
    env.run_command(&["resume", &run_id, "--from-step", "reset"]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("totals WHERE n = 4").await, 1);
}

async fn a_repeated_task_must_remove_the_rows_of_a_repeated_step(env: TestEnvironment) {
    create_copy_tables(&env, 5).await;
    let _consumers = env.start_consumers(1).await;
    let write_job = |sql: &str| {
        env.write_job(&format!("[[steps]]\nname = 'clear'\nsql = '{sql}'\n{}", build_copy_job("")));
    };
    write_job("DELETE FROM dst WHERE id < 0");
    let run_id = env.run_job(&[]).await.assert_exit_code(0).run_id();
    let repeat_arguments = ["resume", &run_id, "--from-step", "clear"];
    for arguments in [&repeat_arguments[..], &repeat_arguments[..2], &repeat_arguments] {
        env.run_command(arguments)
            .await
            .assert_exit_code(1)
            .assert_error_code("step_not_repeatable");
    }
    write_job("DELETE FROM dst");
    env.run_command(&[&repeat_arguments[..], &["--job", "job.toml"]].concat())
        .await
        .assert_exit_code(0);
    assert_copied(&env, "true").await;
}

async fn a_task_must_remove_the_rows_of_an_unchanged_file(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE shops (id BIGINT); CREATE TABLE sales (id BIGINT)").await;
    let _consumers = env.start_consumers(1).await;
    let build_step = |table: &str| {
        format!(
            "[[steps]]\nname = '{table}'\nsource = {{ type = 'file', path = '{table}.csv' }}
             sink = {{ type = 'sql', table = '{table}' }}\n"
        )
    };
    env.write_file("shops.csv", "id\n1\n");
    for (sale_id, cleared_table, exit_code) in [(1, "shops", 0), (2, "shops", 0), (3, "sales", 1)] {
        env.write_file("sales.csv", format!("id\n{sale_id}\n"));
        env.write_job(&format!(
            "[[steps]]\nname = 'clear'\nsql = 'DELETE FROM {cleared_table}'\n{}{}",
            build_step("shops"),
            build_step("sales")
        ));
        env.run_job(&[]).await.assert_exit_code(exit_code);
        assert_eq!(env.count_rows("shops").await, 1);
    }
}

async fn one_shared_row_of_a_table_is_not_added_twice(env: TestEnvironment) {
    // Each row is 1 KB, so the last one is not in the first batch of a read.
    const ROW_COUNT: i64 = 1500;
    let _consumers = env.start_consumers(1).await;
    let padding = "x".repeat(1000);
    let task = "[[steps]]\nname = 'first'\nsql = 'SELECT 1'";
    let cases = [
        ("keyed", "PRIMARY KEY", "", 2),
        ("keyless", "", "", 2),
        ("later", "PRIMARY KEY", task, 1),
    ];
    for (table, constraint, first_step, exit_code) in cases {
        let values =
            (1..=ROW_COUNT).map(|id| format!("({id}, 7, '')")).collect::<Vec<_>>().join(", ");
        env.execute_sql(&format!(
            "CREATE TABLE {table} (id BIGINT {constraint}, shop BIGINT, note TEXT);
                 INSERT INTO {table} VALUES {values}; UPDATE {table} SET note = '{padding}'"
        ))
        .await;
        env.write_job(&format!(
            "{first_step}\n[[steps]]\nname = 'count'\nsource = {{ type = 'sql', table = '{table}' }}
             processors = [{{ type = 'aggregate', group_by = 'shop', count = 'n' }}]
             sink = {{ type = 'sql', table = '{table}_totals', mode = 'accumulate', key = 'shop', add = 'n' }}"
        ));
        env.run_job(&["--again"]).await.assert_exit_code(0);
        env.execute_sql(&format!(
            "DELETE FROM {table} WHERE id < {ROW_COUNT}; INSERT INTO {table} VALUES (9000, 7, '')"
        ))
        .await;
        env.run_job(&["--again"])
            .await
            .assert_exit_code(exit_code)
            .assert_error_code("totals_already_added");
        env.execute_sql(&format!("DELETE FROM {table} WHERE id = {ROW_COUNT}")).await;
        env.run_job(&["--again"]).await.assert_exit_code(0);
        assert_eq!(
            env.fetch_texts(&format!("SELECT n || '' FROM {table}_totals")).await,
            [(ROW_COUNT + 1).to_string()]
        );
    }
}
