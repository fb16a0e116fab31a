//! A TLS connection to each server succeeds only if the CA that signed its certificate is trusted.

use bson::doc;
use chunkline_tests::{DatabaseKind, Server, TestEnvironment, TransportKind, get_server_variable};

use crate::fixtures::{assert_copied_exactly_once, build_copy_job, create_copy_tables};

/// Returns the path of the broker's CA certificate, which did not sign the certificates of the per-test servers.
fn get_untrusted_ca_path() -> String {
    get_server_variable("CHUNKLINE_TEST_TLS_CA")
}

/// Each of `option_variants` is a URL query string to which the path of the CA certificate is appended.
async fn assert_database_certificate_is_verified(
    server_kind: &str,
    database_kind: DatabaseKind,
    option_variants: &[&str],
) {
    let (database, ca_path) = Server::start_with_tls(server_kind).await;
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    let build_url = |options, ca_path: &str| format!("{}?{options}{ca_path}", database.url());
    env.switch_database(database_kind, &build_url(option_variants[0], &ca_path)).await;
    create_copy_tables(&env, 100).await;
    env.write_job(&build_copy_job(""));

    for options in option_variants {
        let untrusted_url = build_url(options, &get_untrusted_ca_path());
        let rejected_run = env.run_job(&["--database", &untrusted_url]).await.assert_exit_code(2);
        rejected_run.assert_output_contains("invalid peer certificate").assert_output_contains(
            match database_kind {
                DatabaseKind::Postgres => {
                    "`sslrootcert=FILE`. To turn verification off, set `sslmode=require`"
                }
                _ => "`ssl-ca=FILE`. To turn verification off, set `ssl-mode=required`",
            },
        );
        env.run_command(&["check", "job.toml", "--database", &build_url(options, &ca_path)])
            .await
            .assert_exit_code(0);
    }
    if database_kind == DatabaseKind::Postgres {
        let system_ca_url = build_url("sslrootcert=", "system");
        env.run_job(&["--database", &system_ca_url])
            .await
            .assert_exit_code(2)
            .assert_output_contains("UnknownIssuer");
        env.set_variable("SSL_CERT_FILE", &ca_path);
        env.run_command(&["check", "job.toml", "--database", &system_ca_url])
            .await
            .assert_exit_code(0);
    }
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}

#[tokio::test]
async fn the_postgres_certificate_is_verified() {
    assert_database_certificate_is_verified(
        "postgres",
        DatabaseKind::Postgres,
        &["sslmode=verify-full&sslrootcert=", "sslmode=require&sslrootcert=", "sslrootcert="],
    )
    .await;
}

/// `hostaddr` keeps the connection on loopback, while the remote host name selects the default `sslmode`.
fn build_remote_url(loopback_url: &str) -> String {
    let url =
        loopback_url.replace("@127.0.0.1:", "@db.invalid:").replace("@localhost:", "@db.invalid:");
    format!("{url}?hostaddr=127.0.0.1")
}

#[tokio::test]
async fn a_remote_host_is_verified_by_default() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Memory).await;
    create_copy_tables(&env, 100).await;
    let plain_text_url = build_remote_url(env.get_variable("CHUNKLINE_DATABASE_URL"));
    env.write_job(&build_copy_job(""));
    let rejected_run = env.run_job(&["--database", &plain_text_url]).await.assert_exit_code(2);
    rejected_run
        .assert_output_contains("does not support TLS")
        .assert_output_contains("`sslmode=disable`");

    env.write_job(
        &build_copy_job("").replace(r#"table = "src""#, r#"table = "src", url = "${secrets.url}""#),
    );
    env.set_variable("CHUNKLINE_SECRET_URL", &plain_text_url);
    env.run_job(&[])
        .await
        .assert_exit_code(2)
        .assert_output_contains("does not support TLS")
        .assert_output_contains("`sslmode=disable`");
    env.set_variable("PGSSLMODE", "prefer");
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;

    let (database, ca_path) = Server::start_with_tls("postgres").await;
    let url = build_remote_url(&database.url());
    env.set_variable("PGSSLMODE", "");
    let list_runs = async |url: &str| env.run_command(&["runs", "--database", url]).await;
    list_runs(&url)
        .await
        .assert_exit_code(2)
        .assert_output_contains("UnknownIssuer")
        .assert_output_contains("`sslrootcert=FILE`");
    list_runs(&format!("{url}&sslrootcert={ca_path}"))
        .await
        .assert_exit_code(2)
        .assert_output_contains("not valid for name");
    list_runs(&format!("{url}&sslmode=require")).await.assert_exit_code(0);
}

#[tokio::test]
async fn the_mysql_certificate_is_verified() {
    assert_database_certificate_is_verified(
        "mysql",
        DatabaseKind::Mysql,
        &["ssl-mode=verify_identity&ssl-ca=", "ssl-mode=required&ssl-ca=", "ssl-ca="],
    )
    .await;
}

#[tokio::test]
async fn the_mongodb_certificate_is_verified() {
    let (mongodb, ca_path) = Server::start_with_tls("mongodb").await;
    let build_url = |ca_path: &str| format!("{}/shop?tls=true&tlsCAFile={ca_path}", mongodb.url());
    let client = mongodb::Client::with_uri_str(build_url(&ca_path)).await.unwrap();
    client.database("shop").collection("src").insert_one(doc! { "_id": 7 }).await.unwrap();
    let mut env = TestEnvironment::new(DatabaseKind::Sqlite, TransportKind::Memory).await;
    env.write_job(
        r#"[[steps]]
           name = "copy"
           source = { type = "mongodb", url = "${secrets.url}", collection = "src", fields = { id = "_id" } }
           sink = { type = "sql", table = "dst", columns = { id = "integer" } }"#,
    );

    let untrusted_url = build_url(&get_untrusted_ca_path()) + "&serverSelectionTimeoutMS=2000";
    env.set_variable("CHUNKLINE_SECRET_URL", &untrusted_url);
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("certificate");
    env.set_variable("CHUNKLINE_SECRET_URL", &build_url(&ca_path));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.count_rows("dst WHERE id = 7").await, 1);
}

#[tokio::test]
async fn the_rabbitmq_certificate_is_verified() {
    let mut env = TestEnvironment::new(DatabaseKind::Postgres, TransportKind::Rabbit).await;
    create_copy_tables(&env, 100).await;
    env.write_job(&build_copy_job(""));
    env.set_variable("CHUNKLINE_BROKER_URL", &get_server_variable("CHUNKLINE_TEST_TLS_BROKER_URL"));
    env.run_job(&[]).await.assert_exit_code(2).assert_output_contains("certificate");

    env.set_variable("SSL_CERT_FILE", &get_server_variable("CHUNKLINE_TEST_TLS_CA"));
    let _consumers = env.start_consumers(1).await;
    env.run_job(&[]).await.assert_exit_code(0);
    assert_copied_exactly_once(&env).await;
}
