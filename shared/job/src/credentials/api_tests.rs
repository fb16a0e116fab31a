//! Tests credential detection with the credential names of public APIs, fake values, and non-secret request values.

use super::tests::check_job;
use super::*;
use crate::JobFile;

/// Comma-separated `provider table name` triples. `table` is the request setting that contains the credential `name`.
const CREDENTIAL_STYLES: &str = "
    OpenAI headers Authorization, Anthropic headers x-api-key, AzureOpenAI headers api-key,
    AzureAPIM headers Ocp-Apim-Subscription-Key, Google headers X-Goog-Api-Key, GitLab headers PRIVATE-TOKEN,
    Shopify headers X-Shopify-Access-Token, Postmark headers X-Postmark-Server-Token, Datadog headers DD-API-KEY,
    Datadog headers DD-APPLICATION-KEY, Algolia headers X-Algolia-API-Key, Vault headers X-Vault-Token,
    Cloudflare headers X-Auth-Key, RapidAPI headers X-RapidAPI-Key, CoinMarketCap headers X-CMC_PRO_API_KEY,
    Binance headers X-MBX-APIKEY, Naver headers X-Naver-Client-Secret, Naver headers X-Naver-Client-Id,
    ElevenLabs headers xi-api-key, Fastly headers Fastly-Key, Nutritionix headers x-app-id, LTA headers AccountKey,
    Coinbase headers CB-ACCESS-PASSPHRASE, Coinbase headers CB-ACCESS-SIGN, Honeycomb headers X-Honeycomb-Team,
    Metabase headers X-Metabase-Session, Sentry headers X-Sentry-Auth, Hasura headers x-hasura-admin-secret,
    AbuseIPDB headers Key, Browser headers Cookie, OpenWeather query appid, OpenWeather query APPID,
    GoogleMaps query key, DataGoKr query serviceKey, KMA query authKey, OpenDART query crtfc_key, Juso query confmKey,
    Mapbox query access_token, Finnhub query token, AzureFunctions query code, AzureStorage query sig,
    AmazonS3 query X-Amz-Signature, Edamam query app_id, Edamam query app_key, Europeana query wskey,
    HubSpot query hapikey, Firebase query auth, LastFm query api_sig, Scopus query insttoken, Neshan query APIKey,
    AirNow query API_KEY, Synology query _sid, PHP query PHPSESSID, DeepL form auth_key, PayPal form PWD,
    PayPal form SIGNATURE, Pushover form token, Matomo form token_auth, Clickatell form session_id,
    Plaid body secret, Zabbix body auth, AuthorizeNet body transactionKey, OAuth body client_secret,
    Legacy body pass, Legacy body accessCode, Legacy body api_key2";

#[test]
fn a_short_or_pronounceable_credential_is_detected_by_its_setting_name() {
    assert!(CREDENTIAL_STYLES.split(',').count() >= 40);
    for style in CREDENTIAL_STYLES.split(',') {
        let [_, table, name] = style.split_whitespace().collect::<Vec<_>>()[..] else {
            panic!("{style}")
        };
        for value in ["opensesame", "OPENSESAME", "hunter2", "483920", "blue-heron"] {
            let mut cases = vec![format!("{table} = {{ {name} = '{value}' }}")];
            if table == "query" {
                cases.push(format!("path = '/list?page=1&{name}={value}'"));
            }
            for settings in cases {
                let error = check_job("", &settings, &[]).expect_err(&settings).to_string();
                assert!(error.contains("line 15") && !error.contains(value), "{settings}: {error}");
            }
            let settings = format!("{table} = {{ {name} = '${{params.x}}' }}");
            check_job("x = {}", &settings, &[("x", value)]).expect_err(&settings);
        }
        let settings = format!("{table} = {{ {name} = '${{secrets.key}}' }}");
        assert_eq!(check_job("", &settings, &[]), Ok(()), "{settings}");
    }
}

#[test]
fn a_short_or_unpronounceable_generated_key_is_rejected_under_any_name() {
    for value in
        ["qzxkvbwpmt", "WKDJQPZMXNVB", "a8Xk2pQz", "7f3k9x2m4q", "hjwqkdlxmvbzprtgsnfcyhwe"]
    {
        for table in ["query", "body", "form"] {
            let settings = format!("{table} = {{ k = '{value}' }}");
            check_job("", &settings, &[]).expect_err(&settings);
        }
        check_job("k = {}", "", &[("k", value)]).expect_err(value);
    }
}

#[test]
fn ordinary_headers_and_fields_are_accepted() {
    let headers = "Accept=application/vnd.github+json|Accept=*/*|Accept-Language=ko-KR,ko;q=0.9|Accept-Encoding=gzip
        |Content-Type=text/csv; charset=utf-8|User-Agent=shop-import/1.2 (ops@shop.example)|X-Api-Version=2024-01-01
        |anthropic-version=2023-06-01|anthropic-beta=prompt-caching-2024-07-31|OpenAI-Beta=assistants=v2
        |Stripe-Version=2024-09-30.acacia|Prefer=return=representation|Cache-Control=no-cache|If-None-Match=abcd
        |X-RapidAPI-Host=geo.p.rapidapi.com|X-Amz-Target=DynamoDB_20120810.GetItem|X-Goog-FieldMask=places.id
        |X-Requested-With=XMLHttpRequest|HTTP-Referer=https://shop.example/app|X-Tenant-Id=acme|X-Region=eu-west-1
        |X-Acme=true|X-Acme=1000|X-Acme=v2.1.0|X-Acme=en-US|X-Acme=Asia/Seoul|X-Acme=2026-03-25T09:30:00Z
        |X-Acme=application/json|X-Acme=${item.id}|X-Acme=Token ${secrets.key}|Idempotency-Key=order-${item.id}";
    let fields = "units=metric|units=imperial|format=geojson|lang=zh-Hans|timezone=auto|sort=relevance|q=Amsterdam
        |q=Szczecin|q=Pyeongchang|q=strengths|q=nightshift|q=deutschsprachig|q=postgresql|q=exchange|q=BTCUSDT
        |country_code=KOR|postal_code=SW1A1AA|currencyCode=USDT|product_code=AB1234|code=EUR|status_code=shipped
        |token_type=bearer|auth_method=oauth|key_field=email|sort_key=created|keyword=shoes|author=Woolf|passenger=adult
        |bypass=cache|shipping=express|design=modern|signal=strong|max_tokens=4096|nextPageToken=abcdef
        |session_timeout=3600|grant_type=client_credentials|dataType=JSON|base_time=0500|asin=B08N5WRWNW
        |video_id=dQw4w9WgXcQ|encoding_format=base64|size=1024x1024|engine=davinci002|user=report2026";
    let cases = headers.split('|').map(|pair| ("headers", pair));
    let cases = cases.chain(fields.split('|').flat_map(|pair| [("query", pair), ("body", pair)]));
    for (table, pair) in cases {
        let (name, value) = pair.trim().split_once('=').unwrap();
        let settings = format!("{table} = {{ {name} = '{value}' }}");
        assert_eq!(check_job("", &settings, &[]), Ok(()), "{settings}");
    }
}

#[test]
fn not_secret_exempts_only_the_listed_names() {
    let check_settings = |not_secret: &str, settings: &str| {
        let text = format!(
            "name = 'job'\nnot_secret = [{not_secret}]\nparams.session = {{ default = 'morning' }}
             [[steps]]\nname = 'step'\nsource = {{}}\nsink = {{}}\n[[steps.processors]]\n{settings}"
        );
        Job::new(JobFile { path: "job.toml".into(), text }, &[]).unwrap().check_credentials()
    };
    for (name, settings) in [
        ("X-Shop", "headers.X-Shop = 'outlet'"),
        ("key", "query.key = 'email'"),
        ("key", "path = '/list?key=email'"),
        ("channel", "body.channel = 'C02K7X9QZ'"),
    ] {
        let error = check_settings("'session'", settings).unwrap_err().to_string();
        assert!(error.contains(&format!("add \"{name}\" to `not_secret`")), "{error}");
        assert_eq!(check_settings(&format!("'session', '{name}'"), settings), Ok(()));
    }
    assert_eq!(check_settings("'session'", "headers.X-Shift = '${params.session}'"), Ok(()));
    assert!(check_settings("", "").unwrap_err().to_string().contains("add \"session\""));
    check_settings("'session', 'k'", "query.k = 'postgres://app:pw@host/db'").unwrap_err();
    check_settings("'session'", "headers.Authorization = 'abcd ${params.session}'").unwrap_err();
}
