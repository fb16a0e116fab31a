//! No credential reaches the ledger, a log or a sink.

use chunkline_tests::{DatabaseKind, ProcessOutput, TestEnvironment, TransportKind, on_each};

use crate::fixtures::*;

on_each!([postgres = Postgres + Rabbit, mysql = Mysql + Memory, sqlite = Sqlite + Memory]:
    a_literal_credential_is_rejected_before_anything_is_stored,
    a_secret_that_a_command_echoes_reaches_no_sink_or_log,
);

/// A marker that every credential in these tests contains, so that a leak can be detected.
const CANARY: &str = "Zq7canary";

#[track_caller]
fn assert_no_canary(output: ProcessOutput) {
    assert!(!format!("{}{}", output.stdout, output.stderr).contains(CANARY), "{output:?}");
}

async fn a_literal_credential_is_rejected_before_anything_is_stored(env: TestEnvironment) {
    create_copy_tables(&env, 3).await;
    // The second step reads a table that the first step creates, so it cannot be prepared before the run starts.
    let write_job = |source: &str, processor: &str| {
        env.write_job(&format!(
            "[params]
             value = {{ default = '' }}
             [apis.shop]
             base_url = 'http://{}'
             [[steps]]
             name = 'first'
             source = {{ type = 'sql', table = 'src' }}
             sink = {{ type = 'sql', table = 'staged' }}
             [[steps]]
             name = 'second'
             source = {{ type = 'sql', table = 'staged'{source} }}
             processors = [{processor}]
             sink = {{ type = 'sql', table = 'dst' }}",
            reserve_closed_port().1
        ));
    };
    let url = format!("postgres://app:{CANARY}@{}/shop", reserve_closed_port().1);
    let literal_url = format!(", url = '{url}'");
    let literal_body =
        format!("{{ type = 'http', api = 'shop', body = {{ password = '{CANARY}' }} }}");
    for (source, processor, value) in [
        (&*literal_url, "", ""),
        (", url = '${params.value}'", "", &*url),
        ("", &*literal_body, ""),
        ("", "{ type = 'http', api = 'shop', query = { key = '${params.value}' } }", CANARY),
    ] {
        write_job(source, processor);
        for command in ["run", "check"] {
            let arguments = [command, "job.toml", "--param", &format!("value={value}")];
            assert_no_canary(
                env.run_command(&arguments)
                    .await
                    .assert_exit_code(2)
                    .assert_error_code("literal_credential"),
            );
        }
    }
    assert_eq!((env.count_rows("chunkline_runs").await, env.count_rows("staged").await), (0, 0));

    let _consumers = env.start_consumers(1).await;
    write_job(", key = 'id'", "{ type = 'map', set = { name = 'CAST(name AS integer)' } }");
    let run_id = env.run_job(&[]).await.assert_exit_code(1).run_id();
    write_job(", key = 'id'", &literal_body);
    let resume_output = env.run_command(&["resume", &run_id, "--job", "job.toml"]).await;
    assert_no_canary(resume_output.assert_exit_code(2).assert_error_code("literal_credential"));
    assert!(
        !env.fetch_texts("SELECT job_text FROM chunkline_runs").await.concat().contains(CANARY)
    );
}

async fn a_secret_that_a_command_echoes_reaches_no_sink_or_log(mut env: TestEnvironment) {
    create_copy_tables(&env, 1).await;
    // Each long line of standard error makes the key straddle a buffer boundary: 4 KiB or 64 KiB.
    let script = "import json, os, sys\n\
                  key, region, id = os.environ['SHOP_KEY'], os.environ['REGION'], json.loads(input())['id']\n\
                  for size in 4096, 65536: print('.' * (size - 2) + key, file=sys.stderr)\n\
                  print('last line', file=sys.stderr)\n\
                  print(json.dumps({'id': id, 'rows': [{'name_upper': f'{key} in {region}'}]}))\n\
                  input()";
    env.allow_command("IT", script);
    env.set_variable("SHOP_KEY", &format!("clé-{CANARY}"));
    env.set_variable("REGION", "eu-central-1");
    env.set_variable("CHUNKLINE_PASS_ENV", "SHOP_KEY,REGION");
    let command = "type = 'command', name = 'it', set = { name_upper = 'text' }";
    env.write_job(
        &build_copy_job("")
            .replace(r#"type = "map", set = { name_upper = "upper(name)" }"#, command),
    );
    let consumers = env.start_consumers(1).await;
    assert_no_canary(env.run_job(&[]).await.assert_exit_code(0));
    assert_eq!(env.fetch_texts("SELECT name_upper FROM dst").await, ["[secret] in eu-central-1"]);
    for consumer in consumers {
        consumer.wait_for_log("last line").await;
        assert!(!consumer.read_log().contains(CANARY));
    }
}

#[tokio::test]
async fn a_secret_in_source_data_is_masked_before_truncation() {
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    let key = format!("{CANARY}{}", "0123456789".repeat(6));
    create_copy_tables(&env, 1).await;
    env.execute_sql(&format!("UPDATE src SET name = 'no score for {key}'")).await;
    env.allow_command("IT", "");
    env.set_variable("SHOP_KEY", &key);
    env.set_variable("CHUNKLINE_PASS_ENV", "SHOP_KEY");

    env.write_job(&build_copy_job("").replace("upper(name)", "name"));
    assert_no_canary(
        env.run_command(&["check", "job.toml"])
            .await
            .assert_exit_code(0)
            .assert_output_contains("for [secret]"),
    );
    env.write_job(&build_copy_job("").replace("upper(name)", "CAST(name AS integer)"));
    assert_no_canary(env.run_job(&[]).await.assert_exit_code(1));
    let [cause] = env.fetch_texts("SELECT cause FROM chunkline_failures").await.try_into().unwrap();
    assert!(cause.contains("for [secret]") && !cause.contains(CANARY), "{cause}");
}

#[tokio::test]
async fn an_unsupported_url_option_is_rejected_by_name() {
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    let (_socket, address) = reserve_closed_port();
    let build_url =
        |scheme, option| format!("{scheme}://app:{CANARY}@{address}/shop?{option}=true");
    env.write_job(&build_copy_job(""));
    for (flag, scheme, option, expected) in [
        ("--database", "postgres", "ssl", "sslmode=verify-full"),
        ("--database", "postgres", "currentSchema", "search_path"),
        ("--database", "mysql", "sslMode", "ssl-mode=verify_identity"),
        ("--broker", "amqp", "ssl", "amqps://"),
    ] {
        let output = env.run_job(&[flag, &build_url(scheme, option)]).await.assert_exit_code(2);
        assert_no_canary(
            output
                .assert_output_contains(&format!("`{option}` is not supported"))
                .assert_output_contains(expected),
        );
    }
    for (source, scheme, expected) in [
        ("type = 'sql', table = 'src'", "postgres", "sslmode=verify-full"),
        ("type = 'mongodb', collection = 'src', fields = { id = '_id' }", "mongodb", "tls=true"),
    ] {
        let source = format!("{source}, url = '${{secrets.url}}'");
        env.write_job(&build_copy_job("").replace(r#"type = "sql", table = "src""#, &source));
        env.set_variable("CHUNKLINE_SECRET_URL", &build_url(scheme, "useSSL"));
        assert_no_canary(
            env.run_job(&[])
                .await
                .assert_exit_code(2)
                .assert_output_contains("`useSSL` is not supported")
                .assert_output_contains(expected),
        );
    }
}

#[tokio::test]
async fn the_suggested_schema_option_selects_the_schema() {
    let env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    create_copy_tables(&env, 3).await;
    env.execute_sql("CREATE SCHEMA tenant; ALTER TABLE src SET SCHEMA tenant; CREATE TABLE tenant.dst (LIKE dst)").await;
    env.write_job(&build_copy_job(""));
    let url = format!("{}?options=-csearch_path%3Dtenant", env.get_variable(DATABASE_URL));
    env.run_job(&["--database", &url]).await.assert_exit_code(0);
    assert_eq!((env.count_rows("tenant.dst").await, env.count_rows("public.dst").await), (3, 0));
}

#[tokio::test]
async fn a_mistyped_url_never_shows_its_password() {
    let env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    let (_socket, address) = reserve_closed_port();
    env.write_job(&build_copy_job(""));
    for (flag, scheme) in
        [("--database", "postgres"), ("--database", "mysql"), ("--broker", "amqp")]
    {
        // In the first four URLs, an unencoded `/`, `?` or `#` in the password ends the host and port early.
        for url_suffix in [
            format!("://{address}/{CANARY}@{address}/shop"),
            format!("://{address}?{CANARY}@{address}/shop"),
            format!("://{address}#{CANARY}@{address}/shop"),
            format!("://app:a@{address}/{CANARY}@{address}/shop"),
            format!(":/app:{CANARY}@{address}/shop"),
            format!("://{address}/shop;password={CANARY}"),
            format!("://{address}/shop?sslmode=require?password={CANARY}"),
        ] {
            let url = format!("{scheme}{url_suffix}");
            assert_no_canary(
                env.run_job(&[flag, &url, "--log", "trace"]).await.assert_exit_code(2),
            );
        }
    }
    let url = format!("postgres://app:a/{CANARY}@{address}/shop");
    for arguments in
        [&[&*url][..], &["runs", "--log", &url], &["run", "job.toml", &url], &["run", &url]]
    {
        assert_no_canary(
            env.run_command(arguments).await.assert_exit_code(2).assert_output_contains("[secret]"),
        );
    }
    assert_no_canary(
        env.start_consumer(&[&url])
            .wait_for_exit()
            .await
            .assert_exit_code(2)
            .assert_output_contains("[secret]"),
    );
}
