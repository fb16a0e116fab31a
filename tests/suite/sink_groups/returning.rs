//! `returning`: each row gets its own stored values.

use chunkline_tests::{DatabaseKind, TestEnvironment, on_each};

use super::{get_generated_key_type, insert_rows, write_job};

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    generated_keys_and_defaults_belong_to_their_rows,
    the_key_of_an_existing_row_is_returned,
);

on_each!([postgres = Postgres + Memory]: a_uuid_key_is_returned_and_a_discarded_item_has_no_children);
on_each!([mysql = Mysql + Memory]: keys_of_concurrent_inserts_are_not_returned, a_key_that_a_trigger_sets_is_an_error);
on_each!([sqlite = Sqlite + Memory]: keys_with_other_rows_between_them_are_returned);

const SINKS: &str = "sinks = [
    { type = 'sql', table = 'parents', fields = { source_id = 'id' }, returning = { parent_id = 'id' } },
    { type = 'sql', table = 'children', fields = { parent_id = 'parent_id', source_id = 'id' } }]";

async fn create_tables(env: &TestEnvironment, row_count: u32, key_type: &str) {
    env.execute_sql(&format!(
        "CREATE TABLE src (id BIGINT PRIMARY KEY);
         CREATE TABLE parents (id {key_type}, source_id BIGINT CHECK (source_id <> 1500), state VARCHAR(8) DEFAULT 'new')"
    ))
    .await;
    insert_rows(env, "src", row_count, "n").await;
    write_job(env, SINKS);
}

async fn assert_children_match(env: &TestEnvironment, expected_count: i64) {
    let matching_rows_join =
        "children JOIN parents ON id = parent_id AND parents.source_id = children.source_id";
    assert_eq!(
        [env.count_rows("children").await, env.count_rows(matching_rows_join).await],
        [expected_count; 2]
    );
}

async fn generated_keys_and_defaults_belong_to_their_rows(env: TestEnvironment) {
    create_tables(&env, 2500, get_generated_key_type(&env)).await;
    if env.database_kind == DatabaseKind::Postgres {
        env.execute_sql("ALTER TABLE parents ALTER id SET INCREMENT BY -3 SET MAXVALUE 100000 RESTART WITH 100000").await;
    }
    let sinks = SINKS
        .replace("returning = {", "returning = { parent_state = 'state',")
        .replace("fields = { parent_id", "fields = { parent_state = 'parent_state', parent_id");
    write_job(&env, &format!("skip_limit = 1\n{sinks}"));
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([2499, 0, 1]);
    assert_children_match(&env, 2499).await;
    assert_eq!(env.count_rows("children WHERE parent_state = 'new'").await, 2499);
}

async fn the_key_of_an_existing_row_is_returned(env: TestEnvironment) {
    env.execute_sql(&format!(
        "CREATE TABLE src (id BIGINT PRIMARY KEY, code VARCHAR(8));
         CREATE TABLE codes (id {}, code VARCHAR(8) UNIQUE); INSERT INTO codes (code) VALUES ('c3')",
        get_generated_key_type(&env)
    ))
    .await;
    insert_rows(&env, "src", 50, "n, CASE WHEN n > 1 THEN 'c' || (n % 7) END").await;
    write_job(
        &env,
        "chunk_size = 10\nsinks = [
         { type = 'sql', table = 'codes', mode = 'upsert', key = 'code', fields = ['code'], when = 'code IS NOT NULL', returning.code_id = 'id' },
         { type = 'sql', table = 'dst', fields = ['id', 'code_id'] }]",
    );
    env.run_job(&[]).await.assert_exit_code(0).assert_item_counts([50, 0, 0]);
    env.assert_same_rows(
        "SELECT dst.id || coalesce(code, '') FROM dst LEFT JOIN codes ON codes.id = code_id",
        "SELECT id || coalesce(code, '') FROM src",
    )
    .await;
    assert_eq!(env.count_rows("codes").await, 7);
    assert_eq!(env.count_rows("dst WHERE code_id = 1").await, 7);

    env.execute_sql("DELETE FROM dst").await;
    let job = std::fs::read_to_string(env.directory().join("job.toml")).unwrap();
    env.write_job(&job.replace("mode = 'upsert'", "on_conflict = 'ignore'"));
    env.run_job(&["--again"]).await.assert_exit_code(0).assert_item_counts([50, 0, 0]);
    assert_eq!(env.count_rows("dst WHERE code_id = 1").await, 7);
}

async fn a_uuid_key_is_returned_and_a_discarded_item_has_no_children(env: TestEnvironment) {
    create_tables(&env, 20, "uuid PRIMARY KEY DEFAULT gen_random_uuid()").await;
    env.execute_sql(
        "CREATE FUNCTION change_row() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             IF new.source_id = 5 THEN RETURN NULL; END IF;
             IF new.source_id = 6 THEN new.id = gen_random_uuid(); END IF;
             RETURN new; END $$;
         CREATE TRIGGER change_row BEFORE INSERT ON parents FOR EACH ROW EXECUTE FUNCTION change_row()",
    )
    .await;
    write_job(&env, &format!("skip_limit = 1\n{SINKS}"));
    env.run_job(&[]).await.assert_exit_code(3).assert_item_counts([18, 1, 1]);
    assert_children_match(&env, 18).await;
    assert_eq!(env.count_rows("parents").await, 18);
}

async fn keys_of_concurrent_inserts_are_not_returned(env: TestEnvironment) {
    create_tables(&env, 1400, get_generated_key_type(&env)).await;
    // The trigger blocks the insert of one row, while another session takes the next key and commits.
    env.execute_sql(
        "CREATE TABLE barrier (id BIGINT PRIMARY KEY, count BIGINT); INSERT INTO barrier VALUES (500, 0);
         CREATE TRIGGER wait_for_barrier AFTER INSERT ON parents FOR EACH ROW
             UPDATE barrier SET count = count + 1 WHERE id = 500 AND new.source_id = 1",
    )
    .await;
    let mut transaction =
        env.database.begin(chunkline_database::Lock::Shared("barrier")).await.unwrap();
    transaction.execute_script("UPDATE barrier SET count = 0").await.unwrap();
    let process = env.start_run(&[]);
    env.wait_for_row_count(
        1,
        "information_schema.processlist WHERE db = database() AND info LIKE 'UPDATE barrier%'",
    )
    .await;
    transaction.execute_script("INSERT INTO parents (source_id) VALUES (-1)").await.unwrap();
    transaction.commit().await.unwrap();
    process.wait_for_exit().await.assert_exit_code(0);
    assert_children_match(&env, 1400).await;
    assert_eq!(env.count_rows("parents").await, 1401);
}

async fn a_key_that_a_trigger_sets_is_an_error(env: TestEnvironment) {
    create_tables(&env, 5, get_generated_key_type(&env)).await;
    env.execute_sql("CREATE TRIGGER set_key BEFORE INSERT ON parents FOR EACH ROW SET new.id = 100 - new.source_id").await;
    env.run_job(&[]).await.assert_error_code("returning_key_missing");
    assert_eq!(env.count_rows("parents").await, 0);
}

async fn keys_with_other_rows_between_them_are_returned(env: TestEnvironment) {
    create_tables(&env, 200, get_generated_key_type(&env)).await;
    env.execute_sql(
        "CREATE TRIGGER add_row AFTER INSERT ON parents WHEN new.source_id % 30 = 0 AND new.source_id > 0
         BEGIN INSERT INTO parents (source_id) VALUES (-1); END",
    )
    .await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_children_match(&env, 200).await;
    assert_eq!(env.count_rows("parents").await, 206);
}
