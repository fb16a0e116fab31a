use std::path::Path;

use super::*;
use crate::JobFile;

/// A substring of the credentials in these tests. Error messages must not contain it.
const CANARY: &str = "Zq7";

/// Runs the credential check on a job with `declaration` in its `[params]` table and `settings` in a processor table.
/// `settings` starts on line 15 of the job file.
pub(super) fn check_job(
    declaration: &str,
    settings: &str,
    arguments: &[(&str, &str)],
) -> Result<()> {
    let text = format!(
        "name = 'job'
         [params]
         {declaration}
         [apis.shop]
         base_url = 'https://shop.example:8443/users/a@b.example'
         [[steps]]
         name = 'first'
         sql = 'SELECT 1'
         [[steps]]
         name = 'second'
         source = {{ type = 'sql', table = 'src', key = 'address1id' }}
         sink = {{ type = 'sql', table = 'dst', key = ['id', 'sha256hash'] }}
         [[steps.processors]]
         type = 'custom'
         {settings}"
    );
    let arguments: Vec<_> =
        arguments.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    Job::new(JobFile { path: "job.toml".into(), text }, &arguments).unwrap().check_credentials()
}

#[track_caller]
fn assert_rejected(result: Result<()>, expected: &str, case: &str) {
    let error = result.expect_err(case).to_string();
    assert!(error.contains(expected) && !error.contains(CANARY), "{case}: {error}");
}

#[test]
fn a_literal_credential_is_rejected_with_its_line_and_without_its_value() {
    for settings in [
        "url = 'postgres://app:Zq7@host/db'",
        "url = 'mysql://app:a/Zq7@host/db'",
        "url = 'mongodb+srv://app:Zq7@host/db'",
        "url = 'redis://:Zq7@host'",
        "url = \"postgres://app\\u003aZq7@host/db\"",
        "url = 'postgres://app:Zq7@${secrets.host}/db'",
        "url = 'postgres://host/db?user=app&password=Zq7x'",
        "url = 'https://host/list?page=1&api_key=Zq7x'",
        "headers = { Authorization = 'Basic Zq7' }",
        "headers.X-API-Key = 'Zq7x'",
        "headers = { X-Key = 'abcdZq7efgh' }",
        "headers = { X-Custom = 'Bearer abcdZq7efgh' }",
        "headers = { Cookie = 'session=abcdZq7efgh; user=${item.id}' }",
        "query = { key = 'AIzaSyZq7FAKE' }",
        "query = { token = 'made-up-Zq7' }",
        "query = { serviceKey = ['Zq7x'] }",
        "body = { id = 1, client_secret = 'Zq7x' }",
        "body = [{ user = { password = 'Zq7x' } }]",
        "body = { password = 123456 }",
        "body = { note = 'sk-proj-abcdefgh-Zq7-ijklmnop' }",
        "password = 'Zq7x'",
        "connection = { api_key = 'abcdZq7efgh' }",
        "key = 'abcdZq7efgh'\napi = 'shop'",
        "query = \"SELECT dblink_connect('host=db user=app password=Zq7')\"",
        "query = \"CREATE USER app PASSWORD 'Zq7'\"",
        "query = \"SELECT dblink_connect('password=Zq7 host=db')\"",
        "query = \"SELECT dblink_connect('host=db sslmode=require password = ''Zq7'' user=app')\"",
        "query = \"SELECT connect('Data Source=db;Initial Catalog=shop;Pwd=Zq7')\"",
        "query = \"ALTER ROLE app ENCRYPTED PASSWORD\\n'Zq7 and more'\"",
        "query = \"ALTER ROLE app PASSWORD $$Zq7$$\"",
        "query = \"CREATE USER app IDENTIFIED WITH caching_sha2_password BY 'Zq7'\"",
        "query = 'CREATE USER app IDENTIFIED BY \"Zq7\"'",
        "query = \"SET PASSWORD FOR app = 'Zq7'\"",
        "password = 'Zq7'",
        "query = { api_key = 'Zq7' }",
        "query = { token = 'Zq7' }",
        "body = { pin = 123 }",
        "headers = { X-Auth = 'Zq7' }",
        "path = '/list?key=Zq7'",
        "url = 'https://api.telegram.org/bot123:Zq7/sendMessage'",
        "url = 'https://hooks.slack.com/services/T01/B02/Zq7'",
        "url = 'https://discord.com/api/webhooks/123/Zq7'",
        "# url = 'postgres://app:Zq7@host/db'",
        "# headers = { X-API-Key = 'abcdZq7efgh' }",
        "# CHUNKLINE_SECRET_SHOP_KEY=abcdZq7efgh chunkline run job.toml",
    ] {
        assert_rejected(check_job("", settings, &[]), "job.toml, line 15: ", settings);
    }
}

const GENERATED_KEY: &str = "Zq7vN2xK9mPb4TzR8wLc5HdY";
const HEX_DIGITS: &str = "9f86d081884c7d659a2feaa0c55ad015";
const UUID: &str = "550e8400-e29b-41d4-a716-446655440000";

#[test]
fn a_generated_key_is_rejected_under_any_name() {
    for pattern in [
        "headers = { X-Acme = 'VALUE' }",
        "headers = { X-Acme = 'Token token=VALUE' }",
        "headers = { X-Acme = '${secrets.user}:VALUE' }",
        "query = { k = 'VALUE' }",
        "query = { k = ['key-VALUE'] }",
        "query = { session_id = 'VALUE' }",
        "body = { account = { license = 'VALUE' } }",
        "body = ['VALUE']",
        "form = { k = 'VALUE' }",
        "path = '/list?page=1&k=VALUE'",
        "url = 'https://host/list?k=VALUE'",
    ] {
        for value in [GENERATED_KEY, HEX_DIGITS, UUID] {
            let settings = pattern.replace("VALUE", value);
            assert_rejected(check_job("", &settings, &[]), "job.toml, line 15: ", &settings);
            assert_rejected(check_job("k = {}", "", &[("k", value)]), "the parameter `k`", value);
        }
    }
    for pattern in [
        "headers = { X-Acme-Id = 'VALUE' }",
        "body = { text = 'log in to the shop with VALUE, please' }",
        "path = '/services/T0123/B0456/VALUE'",
    ] {
        let settings = pattern.replace("VALUE", GENERATED_KEY);
        assert_rejected(check_job("", &settings, &[]), "job.toml, line 15: ", &settings);
    }
}

#[test]
fn only_a_generated_key_is_rejected_in_a_url_path() {
    let check_path = |path: &str| {
        let url = format!("https://shop.example{path}");
        [
            check_job("", &format!("path = '{path}'\napi = 'shop'"), &[]),
            check_job("", &format!("url = '{url}'"), &[]),
            check_job("hook = {}", "", &[("hook", &url)]),
        ]
    };
    for path in [
        format!("/notify/{GENERATED_KEY}"),
        format!("/trigger/with/key/{GENERATED_KEY}/json?page=1"),
        format!("/v3/{HEX_DIGITS}"),
        format!("/hooks/{HEX_DIGITS}"),
    ] {
        for result in check_path(&path) {
            assert_rejected(result, "`not_secret`", &path);
        }
    }
    for path in [
        &format!("/tenant/{UUID}/orders"),
        &format!("/v1/databases/{HEX_DIGITS}/query"),
        "/acme/shop/2fd4e1c67a2d28fced849ee1bb76e7391b93eb12/prices.json",
        "/blog/10-ways-to-speed-up-k8s-v2-internationalization-in-2026",
        "/B552584/ArpltnInforInqireSvc/getMsrstnAcctoRltmMesureDnsty",
        "/1360000/VilageFcstInfoService_2.0/getUltraSrtNcst",
        "/v1beta/models/gemini-1.5-flash-8b-exp-0924:generateContent",
        "/v1/customers/cus_Zq7vN2xK9mPb4TzR",
    ] {
        assert_eq!(check_path(path), [Ok(()), Ok(()), Ok(())], "{path}");
    }
    assert_eq!(check_job("", &format!("path = '/tmp/{GENERATED_KEY}/in'"), &[]), Ok(()));
}

#[test]
fn ordinary_values_are_accepted_in_requests_and_parameters() {
    let prompt = format!("Summarize commit {HEX_DIGITS} of order {UUID} in 3 lines.");
    for (name, value) in [
        ("engine", "text-embedding-3-small"),
        ("engine", "meta-llama/Meta-Llama-3.1-8B-Instruct-Q4_K_M"),
        ("engine", "us.anthropic.claude-3-5-sonnet-20241022-v2:0"),
        ("model", "ft:gpt-4o-mini-2024-07-18:acme::9xK2LmQpZr4T7vBn"),
        ("since", "2026-03-25T14:30:00.123456+09:00"),
        ("since", "20260325T143000Z"),
        ("since", "20260325143000123456"),
        ("period", "P1Y2M10DT2H30M15S"),
        ("tenant_id", UUID),
        ("workspaceId", HEX_DIGITS),
        ("commit", HEX_DIGITS),
        ("order_id", "01ARZ3NDEKTSV4RRFFQ69G5FAV"),
        ("page_token", GENERATED_KEY),
        ("organization", "org-Zq7vN2xK9mPb4TzR8wLc5HdY"),
        ("file", &format!("/tmp/.tmpZq7vN2/{UUID}")),
        ("file", &format!("export-{GENERATED_KEY}.csv")),
        ("directory", &format!("exports/{HEX_DIGITS}/2026")),
        ("prompt", &prompt),
        ("type", "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"),
        ("type", "application/vnd.github.v3+json; charset=utf-8"),
        ("api", "2024-02-15-preview"),
        ("target", "DynamoDB_20120810.GetItem"),
        ("operation", "getUserOrdersByDateV2"),
        ("hourly", "temperature_2m,relative_humidity_2m,wind_speed_10m"),
        ("account", "GB29NWBK60161331926819"),
    ] {
        for table in ["query", "body", "form"] {
            let settings = format!("{table} = {{ {name} = '{value}' }}");
            assert_eq!(check_job("", &settings, &[]), Ok(()), "{settings}");
        }
        let settings = format!("query = {{ q = '${{params.{name}}}' }}");
        let result = check_job(&format!("{name} = {{}}"), &settings, &[(name, value)]);
        assert_eq!(result, Ok(()), "{name} = {value}");
    }
    let settings = format!("query = \"SELECT 1 WHERE md5(a) = '{HEX_DIGITS}' AND b = :tenant\"");
    assert_eq!(check_job("tenant = {}", &settings, &[("tenant", UUID)]), Ok(()));
}

#[test]
fn a_credential_in_a_parameter_is_rejected() {
    for (name, value, settings, expected) in [
        ("api_key", "Zq7x", "", "the parameter `api_key`"),
        ("openai_key", "abcdZq7efgh", "", "the parameter `openai_key`"),
        ("shop", "postgres://app:Zq7@host/db", "", ""),
        ("x", "Zq7", "url = 'postgres://app:${params.x}@host/db'", "line 15"),
        ("x", "Zq7", "headers = { Authorization = 'Bearer ${params.x}' }", "line 15"),
        ("x", "abcdZq7efgh", "query = { key = '${params.x}' }", "line 15"),
    ] {
        let result = check_job(&format!("{name} = {{}}"), settings, &[(name, value)]);
        assert_rejected(result, expected, value);
        let declaration = format!("{name} = {{ default = '{value}' }}");
        assert_rejected(check_job(&declaration, settings, &[]), expected, value);
        assert_rejected(
            check_job(&declaration, settings, &[(name, "")]),
            "[literal_credential]",
            value,
        );
    }
}

#[test]
fn ordinary_settings_are_accepted() {
    for settings in [
        "key = 'id'\napi = 'shop'",
        "key = 'address1id'",
        "url = 'postgres://app@host:5432/db?sslmode=require'",
        "url = 'postgres://app:${secrets.password}@host/db'",
        "url = 'postgres://host/db?password=${secrets.password}&user=app'",
        "urls = ['postgres://host:5432/db','http://host:80','mailto:a@b.example']",
        "headers = { Authorization = 'Bearer ${secrets.key}', X-Auth-Token = '${item.token}' }",
        "headers = { Authorization = 'Bearer ${item.token}', Idempotency-Key = 'batch2026-${item.id}' }",
        "query = { key = 'customer_id', token = 'USDC', page_token = 'CiAKGjBpNDd2', sort_key = 'address1' }",
        "body = { max_tokens = 1000000, project = { key = 'SHOP-1234' }, password = '${item.password}' }",
        "body = { reset_password = true, is_secret = 'no', tokens = '${params.tokens}', author = 'user12345' }",
        "types = { password = 'text', api_key = 'text' }",
        "set = { access_token = '$.oauth2Token', password = 'md5(password)', secret = 'other_column' }",
        "query = \"SELECT * FROM users WHERE password=old_password AND url LIKE 'http://%:%@%'\"",
        "query = \"SELECT format('postgres://%s:%s@%s', a, b, c), 'enter a password ', 'x'\"",
        "query = \"UPDATE users SET a=1, password=hash, b=2 WHERE c=3 AND password=old\"",
        "query = \"SELECT id, password FROM users WHERE password = 'x' OR password <> ''\"",
        "query = { key = 'id', token = 'ETH', code = 'EUR', auth = 'off', session_index = 3, secret = '' }",
        "# postgres://USER:PASSWORD@HOST/NAME, or mysql://app:<password>@host/db",
        "# CHUNKLINE_SECRET_KEY=... or key = 'id'; send a Bearer token",
    ] {
        let declaration = "tokens = { default = '1000000/min' }";
        assert_eq!(check_job(declaration, settings, &[]), Ok(()), "{settings}");
    }
    assert_eq!(check_job("key = {}", "", &[("key", "customer_id")]), Ok(()));
}

#[test]
fn the_shipped_jobs_are_accepted() {
    let repository_root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let text = "name = 'job'\nsteps = [{ name = 'step', sql = 'SELECT 1' }]".to_owned();
    let template = Job::new(JobFile { path: "job.toml".into(), text }, &[]).unwrap();
    let mut job_count = 0;
    for directory in ["jobs", "examples/python", "examples/rust"] {
        for entry in repository_root.join(directory).read_dir().unwrap() {
            let path = entry.unwrap().path();
            if path.extension().is_some_and(|extension| extension == "toml")
                && !path.ends_with("Cargo.toml")
            {
                let file = JobFile::read(&path).unwrap();
                let document: toml::Table = file.text.parse().unwrap();
                let declarations = document.get("params").and_then(toml::Value::as_table);
                // The values are placeholders: `check_credentials` replaces them with the declared defaults.
                let names = declarations.into_iter().flat_map(toml::Table::keys);
                let params = names.map(|name| (name.clone(), "1".to_owned())).collect();
                let job = Job { file: file.into(), params, ..template.clone() };
                assert_eq!(job.check_credentials(), Ok(()), "{}", path.display());
                job_count += 1;
            }
        }
    }
    assert!(job_count >= 8, "{job_count}");
}

#[test]
fn a_syntax_error_does_not_show_a_line_that_holds_a_credential() {
    for text in ["api_key = abcdZq7efgh", "base_url = 'https://host/?apikey=Zq7x"] {
        let result = Job::new(JobFile { path: "job.toml".into(), text: text.into() }, &[]);
        assert_rejected(result.map(drop), "line 1", text);
    }
}
