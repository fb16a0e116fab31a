//! Steps that are rejected before the run.

use chunkline_tests::{TestEnvironment, on_each};

use super::write_job;

on_each!([sqlite = Sqlite + Memory]: an_invalid_step_is_rejected_before_the_run);

async fn an_invalid_step_is_rejected_before_the_run(env: TestEnvironment) {
    env.execute_sql("CREATE TABLE src (id BIGINT PRIMARY KEY, amount BIGINT); CREATE TABLE keyless (id BIGINT, amount BIGINT)")
        .await;
    let format_sinks = |second_sink: &str| {
        format!("sinks = [{{ type = 'sql', table = 'dst' }}, {{ {second_sink} }}]")
    };
    let aggregate = "processors = [{ type = 'aggregate', group_by = 'id', sum.amount = 'amount' }]";
    let lookup = "processors = [{ type = 'lookup', table = 'src', on.id = 'id', take.other = 'amount', default.other = 'x' }]";
    for (settings, code) in [
        (String::new(), "step_sink_missing"),
        ("sink = {}\nsinks = []".to_owned(), "step_definition_invalid"),
        (format_sinks("type = 'mongodb'"), "sinks_not_atomic"),
        (
            format_sinks("type = 'sql', table = 'other', url = 'sqlite://other.db'"),
            "sinks_not_atomic",
        ),
        (format_sinks("type = 'sql', table = 'other', mode = 'replace'"), "sinks_not_atomic"),
        (
            format!("{aggregate}\n{}", format_sinks("type = 'sql', table = 'other'")),
            "sinks_not_atomic",
        ),
        (format_sinks("type = 'sql', table = 'dst', mode = 'upsert', key = 'id'"), "sinks_overlap"),
        (
            format_sinks("type = 'sql', table = 'keyless', returning.id = 'id'"),
            "returning_field_duplicate",
        ),
        (
            format_sinks("type = 'sql', table = 'keyless', returning.new = 'id'"),
            "returning_key_missing",
        ),
        (
            format_sinks("type = 'sql', table = 'other', returning = { a = 'a', b = 'b' }"),
            "returning_column_missing",
        ),
        (
            format!("rejects.table = 'keyless'\n{}", format_sinks("type = 'sql', table = 'other'")),
            "reject_table_invalid",
        ),
        (format!("{lookup}\nsink = {{ type = 'sql', table = 'dst' }}"), "lookup_default_invalid"),
    ] {
        write_job(&env, &settings);
        env.run_job(&[]).await.assert_error_code(code);
        assert_eq!(env.count_rows("chunkline_runs").await, 0, "{settings}");
    }
}
