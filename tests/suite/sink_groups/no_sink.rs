//! A step with no sink runs only for the side effects of its HTTP requests.

use chunkline_simulator::{Behaviour, Simulator};
use chunkline_tests::{TestEnvironment, on_each};

use super::insert_rows;
use crate::fixtures::expire_heartbeats;

on_each!([postgres = Postgres + Memory, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    each_item_is_pushed_once_and_consumed,
);

async fn each_item_is_pushed_once_and_consumed(env: TestEnvironment) {
    let simulator = Simulator::start(Behaviour::default()).await.unwrap();
    env.execute_sql("CREATE TABLE outbox (id BIGINT PRIMARY KEY, name TEXT)").await;
    insert_rows(&env, "outbox", 20, "n, 'name ' || n").await;
    env.write_job(&format!(
        "apis.objects.base_url = '{}'\n[[steps]]\nname = 'push'
         source = {{ type = 'sql', table = 'outbox', incremental.by = 'delete' }}
         processors = [{{ type = 'http', api = 'objects', path = '/v1/objects', body.name = '${{item.name}}' }}]",
        simulator.url()
    ));
    env.start_run_with_crash_point("before-commit", &[])
        .wait_for_exit()
        .await
        .assert_crashed_at("before-commit");
    expire_heartbeats(&env).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("outbox").await, 0);
    assert_eq!(simulator.list_objects().len(), 20);
}
