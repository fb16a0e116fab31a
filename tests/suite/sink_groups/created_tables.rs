//! A created table inherits each source constraint that its rows are guaranteed to satisfy.

use chunkline_database::{Access, TableName};
use chunkline_tests::{TestEnvironment, on_each};

use super::write_job;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    copied_fields_keep_the_primary_key_and_not_null,
);

on_each!([sqlite = Sqlite + Memory]: a_table_that_may_repeat_a_key_has_no_primary_key);

async fn create_source_table(env: &TestEnvironment) {
    env.execute_sql(
        "CREATE TABLE src (region VARCHAR(8) NOT NULL, id BIGINT NOT NULL, name TEXT NOT NULL, amount BIGINT NOT NULL,
             note TEXT, PRIMARY KEY (id, region));
         INSERT INTO src VALUES ('a', 1, 'b', 0, NULL)",
    )
    .await;
}

/// Returns the names of the primary key's columns, and of the NOT NULL columns.
async fn describe_constraints(env: &TestEnvironment, name: &str) -> [String; 2] {
    let mut connection = env.database.acquire_connection(Access::Read).await.unwrap();
    let table = connection
        .describe_table(&TableName::try_from(name.to_owned()).unwrap())
        .await
        .unwrap()
        .unwrap();
    let key = table.primary_key.iter().map(|index| &table.columns[*index]).collect();
    let not_null = table.columns.iter().filter(|column| !column.nullable).collect();
    [key, not_null].map(|columns: Vec<_>| {
        Vec::from_iter(columns.iter().map(|column| &*column.column.name)).join(" ")
    })
}

async fn copied_fields_keep_the_primary_key_and_not_null(env: TestEnvironment) {
    create_source_table(&env).await;
    write_job(
        &env,
        "processors = [{ type = 'map', set.amount = 'nullif(amount, 0)' }]
         sinks = [{ type = 'sql', table = 'whole' }, { type = 'sql', table = 'part', fields = ['id', 'note'] }]",
    );
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(describe_constraints(&env, "whole").await, ["id region", "region id name"]);
    assert_eq!(describe_constraints(&env, "part").await, ["", "id"]);
}

async fn a_table_that_may_repeat_a_key_has_no_primary_key(env: TestEnvironment) {
    create_source_table(&env).await;
    let format_step = |name: &str, table: &str, source: &str, processors: &str| {
        format!(
            "[[steps]]\nname = '{name}'\nsource = {{ type = 'sql', table = 'src'{source} }}
             processors = [{processors}]\nsink = {{ type = 'sql', table = '{table}' }}\n"
        )
    };
    let steps = [
        format_step("copy", "copied", "", ""),
        format_step(
            "snapshot",
            "snapshots",
            "",
            "{ type = 'map', set.day = 'CAST(:day AS text)' }",
        ),
        format_step("select", "selected", ", where = 'name <= :day'", ""),
        format_step("filter", "filtered", "", "{ type = 'filter', keep = 'name <= :day' }"),
        format_step("first", "shared", "", ""),
        format_step("second", "shared", "", ""),
        format_step("archive", "archive", ", incremental.by = 'delete'", ""),
    ];
    env.write_job(&format!("params.day.default = 'monday'\n{}", steps.concat()));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(describe_constraints(&env, "copied").await[0], "id region");
    for table in ["snapshots", "selected", "filtered", "shared", "archive"] {
        assert_eq!(describe_constraints(&env, table).await[0], "", "{table}");
    }
}
