use std::sync::Arc;

use chunkline_core::error::Class;
use chunkline_core::params::Params;
use chunkline_core::secret::Secret;
use chunkline_job::{Job, JobFile};
use serde_json::{Value, json};

use super::body::MAX_EXCERPT_CHARS;
use super::*;

fn build_api(rules: &str) -> Api {
    let text = format!(
        "name = 'job'\n[apis.a]\nbase_url = 'http://localhost'\nrules = [{rules}]\n\
         [[steps]]\nname = 'step'\nsql = 'SELECT 1'"
    );
    let job = Job::with_params(Arc::new(JobFile { path: "job.toml".into(), text }), Params::new());
    let names: std::collections::BTreeMap<String, _> = toml::from_str("api = 'a'").unwrap();
    job.unwrap().api(&names["api"]).unwrap().clone()
}

/// `head` is the status, followed by any number of `name=value` headers.
fn build_response(head: &str, body: &str) -> Answer {
    let mut words = head.split(' ');
    let status = words.next().unwrap().parse().unwrap();
    let headers = words.map(|header| header.split_once('=').unwrap());
    let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    Answer { status, headers: headers.collect(), body: body.into() }
}

fn describe_verdict(api: &Api, head: &str, body: &str) -> String {
    match classify(api, &build_response(head, body), &Answer::json::<Value>) {
        Verdict::Accepted(Ok(Value::Null)) => "empty".to_owned(),
        Verdict::Accepted(Ok(_)) => "success".to_owned(),
        Verdict::Accepted(Err(Trouble::Passing(_))) => "truncated".to_owned(),
        Verdict::Accepted(Err(_)) => "unreadable".to_owned(),
        Verdict::Rejected(_) => "fail_item".to_owned(),
        Verdict::Retry { kind, retry_after, .. } => {
            let action = match kind {
                FailureKind::RateLimited => "throttle",
                FailureKind::Denied => "denied",
                _ => "retry",
            };
            retry_after.map_or(action.to_owned(), |seconds| format!("{action}:{seconds}"))
        }
        Verdict::EndRun(error) if error.class() == Class::Exhausted => "pause_run".to_owned(),
        Verdict::EndRun(_) => "fail_run".to_owned(),
    }
}

/// Each line of `table` is `expected | status and headers | body`.
#[track_caller]
fn assert_verdicts(api: &Api, table: &str) {
    let find_mismatch = |line: &str| {
        let [expected, head, body] = line.splitn(3, '|').map(str::trim).collect::<Vec<_>>()[..]
        else {
            panic!("malformed line: {line}");
        };
        let actual = describe_verdict(api, head, body);
        (actual != expected).then(|| format!("{actual} instead of {}", line.trim()))
    };
    let mismatches: Vec<_> = table.trim().lines().filter_map(find_mismatch).collect();
    assert!(mismatches.is_empty(), "\n{}", mismatches.join("\n"));
}

#[test]
fn openai_anthropic_and_gemini_are_classified() {
    assert_verdicts(
        &build_api(""),
        r#"
        throttle     | 429 | {"error":{"message":"Rate limit reached on tokens per min (TPM)","code":"rate_limit_exceeded"}}
        pause_run    | 429 | {"error":{"message":"Rate limit reached on requests per day (RPD)","code":"rate_limit_exceeded"}}
        pause_run    | 429 | {"error":{"message":"See your plan","type":"insufficient_quota"}}
        fail_item    | 429 | {"error":{"message":"Request too large for x on tokens per min","code":"rate_limit_exceeded"}}
        fail_run     | 401 | {"error":{"message":"Wrong key","code":"invalid_api_key"}}
        retry        | 400 x-should-retry=true | {"error":{"message":"Lock timeout"}}
        fail_item    | 500 x-should-retry=false | {"error":{"message":"Cannot encode the output"}}
        throttle:3   | 429 retry-after=3 | {"type":"error","error":{"type":"rate_limit_error"}}
        retry        | 529 | {"type":"error","error":{"type":"overloaded_error"}}
        pause_run    | 402 | {"type":"error","error":{"type":"billing_error"}}
        pause_run    | 400 | {"error":{"type":"invalid_request_error","message":"Your credit balance is too low."}}
        fail_item    | 400 | {"error":{"type":"invalid_request_error","message":"The prompt is too long"}}
        throttle     | 429 | {"error":{"message":"Resource exhausted, check quota","status":"RESOURCE_EXHAUSTED"}}
        throttle:7   | 429 | {"error":{"message":"Over quota; see billing","details":[{"violations":[{"quotaId":"RequestsPerMinute"}]},{"retryDelay":"7s"}]}}
        pause_run    | 429 | {"error":{"details":[{"violations":[{"quotaId":"RequestsPerDayPerProject"}]},{"retryDelay":"7s"}]}}
        fail_run     | 400 | {"error":{"status":"INVALID_ARGUMENT","details":[{"reason":"API_KEY_INVALID"}]}}
    "#,
    );
}

#[test]
fn a_403_is_a_rate_limit_only_if_it_reports_one() {
    assert_verdicts(
        &build_api(""),
        r#"
        throttle     | 403 x-ratelimit-remaining=0 | {"message":"No"}
        throttle:2   | 403 retry-after=2 | {"message":"No"}
        throttle     | 403 | {"message":"You hit a secondary rate limit"}
        throttle     | 403 | {"error":{"errors":[{"reason":"rateLimitExceeded"}]}}
        pause_run    | 403 | {"error":{"errors":[{"reason":"dailyLimitExceeded"}]}}
        pause_run    | 403 | {"error":{"errors":[{"reason":"quotaExceeded"}]}}
        denied       | 403 x-ratelimit-remaining=9 | {"message":"Access blocked","documentation_url":"https://x.example/rate-limit"}
        denied       | 403 | Cannot GET /repos/rate-limit
        denied       | 403 | Forbidden
        denied       | 401 |
    "#,
    );
}

#[test]
fn a_429_pauses_only_for_a_quota_code_or_a_daily_limit() {
    assert_verdicts(
        &build_api(""),
        r#"
        throttle     | 429 |
        throttle     | 429 | {"errors":[{"code":"QuotaExceeded","message":"You are over your quota"}]}
        throttle     | 429 | {"error":true,"reason":"Hourly API request limit exceeded"}
        throttle     | 429 | Limit of 10 per minute reached; you also have 500 per day
        throttle     | 429 | {"message":"Too many requests to /v1/credit/daily-limit/per-day"}
        throttle     | 429 | {"message":"Slow down","query":"daily limit"}
        throttle:1   | 429 retry-after=1 | Daily limit exceeded
        pause_run    | 429 retry-after=7200 | Daily limit exceeded
        pause_run    | 429 | {"error":true,"reason":"Daily API request limit exceeded"}
        pause_run    | 429 | <html><h1>Over 1000/day</h1></html>
    "#,
    );
}

#[test]
fn an_error_envelope_in_a_2xx_is_never_accepted() {
    assert_verdicts(
        &build_api(""),
        r#"
        success      | 200 | {"results":[{"lat":1}],"status":"OK"}
        empty        | 200 | {"results":[],"status":"ZERO_RESULTS"}
        throttle     | 200 | {"results":[],"status":"OVER_QUERY_LIMIT"}
        pause_run    | 200 | {"error_message":"Over your daily request quota","status":"OVER_QUERY_LIMIT"}
        pause_run    | 200 | {"results":[],"status":"OVER_DAILY_LIMIT"}
        fail_run     | 200 | {"results":[],"status":"REQUEST_DENIED"}
        fail_item    | 200 | {"results":[],"status":"INVALID_REQUEST"}
        retry        | 200 | {"results":[],"status":"UNKNOWN_ERROR"}
        throttle     | 200 | <GeocodeResponse><status>OVER_QUERY_LIMIT</status></GeocodeResponse>
        fail_item    | 200 | {"ok":false,"error":"channel_not_found"}
        denied       | 200 | {"ok":false,"error":"missing_scope","needed":"chat:write"}
        fail_run     | 200 | { "ok" : false, "error" : "invalid_auth" }
        throttle:5   | 429 retry-after=5 | {"ok":false,"error":"ratelimited"}
        fail_item    | 200 | {"errors":[{"message":"Unknown field"}]}
        fail_item    | 200 | {"data":{"createUser":null},"errors":[{"message":"Name is taken"}],"extensions":{"cost":1}}
        throttle     | 200 | {"errors":[{"message":"Wait","extensions":{"code":"THROTTLED"}}]}
        fail_item    | 200 | {"jsonrpc":"2.0","id":4,"error":{"code":-32602,"message":"Bad params"}}
        retry        | 200 | {"id":4,"result":null,"error":{"code":-32603,"message":"Oops"}}
        fail_item    | 201 | {"error":"Duplicate e-mail address"}
        fail_item    | 200 | {"success":false,"message":"No such account","data":null}
        fail_item    | 200 | {"success":false,"message":"Invalid recipient","server":"mail-3"}
        fail_item    | 200 | {"status":"error","message":"Invalid recipient","time":3}
        retry        | 200 | {"timestamp":"2027-01-09T09:00:00Z","status":500,"error":"Internal Server Error","path":"/send"}
        fail_item    | 200 | {"status":"error","message":"No such account"}
        throttle     | 200 | {"error":{"code":429,"message":"Upstream refused"}}
        fail_item    | 200 | <s:Envelope xmlns:s="urn:s"><s:Body><s:Fault><faultstring>No</faultstring></s:Fault></s:Body></s:Envelope>
        fail_item    | 200 | <error code="7">No such account</error>
    "#,
    );
}

#[test]
fn the_envelopes_of_data_go_kr_are_classified() {
    assert_verdicts(
        &build_api(""),
        r#"
        success      | 200 | {"response":{"header":{"resultCode":"00"},"body":{}}}
        success      | 200 | <response><header><resultCode>000</resultCode></header></response>
        fail_item    | 200 | {"response":{"header":{"resultCode":"03"}}}
        retry        | 200 | {"response":{"header":{"resultCode":1}}}
        pause_run    | 200 | <response><header><resultCode>22</resultCode></header></response>
        throttle     | 429 | {"OpenAPI_ServiceResponse":{"cmmMsgHeader":{"returnReasonCode":"23"}}}
        fail_run     | 200 | <OpenAPI_ServiceResponse><cmmMsgHeader><returnReasonCode>30</returnReasonCode></cmmMsgHeader></OpenAPI_ServiceResponse>
        denied       | 200 | {"result":{"status":401,"message":"No such key"}}
        pause_run    | 200 | API token quota exceeded
    "#,
    );
}

#[test]
fn data_with_the_field_names_of_an_envelope_is_a_success() {
    assert_verdicts(
        &build_api(""),
        r#"
        success      | 200 | {"status":"active"}
        success      | 200 | {"ok":true,"warning":"superfluous_charset"}
        success      | 200 | {"error":null}
        success      | 200 | {"errors":[],"message":"Saved"}
        success      | 200 | {"error":false,"message":"Saved"}
        success      | 200 | {"error":{"code":0,"message":"Saved"}}
        success      | 200 | {"error":0.03}
        success      | 200 | {"host":"db1","ok":false}
        success      | 200 | {"status":"failed"}
        success      | 200 | {"id":"job_1","status":"failed","result":null,"error":{"code":137,"message":"Killed"}}
        success      | 200 | {"level":"warn","message":"Retrying","error":"invalid_api_key"}
        success      | 200 | {"url":"/a","status":404,"message":"Not Found"}
        success      | 200 | {"valid":false,"errors":["Too short"]}
        success      | 200 | {"data":{"a":1,"b":null},"errors":[{"message":"b is private"}]}
        unreadable   | 200 | {"data":{"a":1,"b":null},"errors":[{"message":"Timed out","path":["b"]}]}
        unreadable   | 200 | {"data":{"createUser":{"user":null,"userErrors":[{"message":"Name is taken"}]}}}
        success      | 200 | {"data":{"createUser":{"user":{"id":1},"userErrors":[]}}}
        success      | 200 | {"data":{"error":"x","ok":false}}
        success      | 200 | [{"ok":false,"error":"x"}]
        success      | 200 | <reply><error>0</error><message>Saved</message></reply>
        success      | 207 | {"results":[{"id":1}],"errors":[{"message":"Invalid e-mail address"}]}
    "#,
    );
}

#[test]
fn other_responses_are_classified_by_status_and_format() {
    assert_verdicts(
        &build_api(""),
        r#"
        empty        | 204 |
        truncated    | 200 | {"a":[1,
        truncated    | 200 | <?xml version="1.0"?><a><b>1</b><c
        unreadable   | 200 |
        unreadable   | 200 | thanks
        unreadable   | 200 | <!DOCTYPE html><title>Welcome</title>
        unreadable   | 200 content-type=text/html | <p>Welcome
        fail_run     | 302 |
        fail_item    | 404 |
        retry        | 408 |
        retry        | 503 | The quota service is down
        pause_run    | 402 |
        fail_item    | 402 | {"error":{"type":"card_error","code":"card_declined"}}
        retry        | 409 | {"error":{"code":"idempotency_key_in_use"}}
        retry        | 409 | {"title":"A request with this key is outstanding"}
        fail_item    | 409 | {"message":"The contact already exists"}
        fail_item    | 400 | {"error":{"type":"idempotency_error","message":"The key was used with other parameters"}}
        fail_item    | 422 | {"title":"This Idempotency-Key was used before"}
    "#,
    );
}

#[test]
fn first_matching_rule_takes_precedence() {
    let api = build_api(
        r#"
        { when = "status = 404", action = "empty" },
        { when = "status = 409 OR body ->> 'error' = 'already_reacted'", action = "success" },
        { when = "headers ->> 'x-state' = 'locked'", action = "fail_run" },
        { when = "body -> 'reply' ->> 'state' = 'busy'", action = "throttle" },
        { when = "body::text LIKE '%maintenance%'", action = "pause_run" },
        { when = "(body ->> 'left')::integer = 0", action = "retry" },
        { when = "status IN (404, 500)", action = "fail_item" },
    "#,
    );
    assert_verdicts(
        &api,
        r#"
        empty        | 404 | <html>
        success      | 409 | {"id":1}
        success      | 200 | {"ok":false,"error":"already_reacted"}
        fail_run     | 200 X-State=locked | {}
        throttle     | 200 | {"reply":{"state":"busy"}}
        throttle:4   | 400 retry-after=4 | <reply><state>busy</state></reply>
        pause_run    | 503 | {down for maintenance
        retry        | 200 | {"left":0}
        unreadable   | 200 | {"left":"many"}
        throttle     | 429 | {"left":"many"}
        fail_item    | 500 |
        success      | 200 | {"left":1}
        fail_item    | 200 | {"ok":false,"error":"other"}
    "#,
    );
}

#[test]
fn processor_can_refine_a_failure_but_not_accept_it_or_override_a_rate_limit() {
    let api = build_api("");
    let throttled_response = build_response("200", r#"{"status":"OVER_QUERY_LIMIT"}"#);
    for processor_result in [Ok(()), Err(Trouble::Item("no `lat`".into()))] {
        let verdict = classify(&api, &throttled_response, &|_| processor_result.clone());
        assert!(matches!(verdict, Verdict::Retry { kind: FailureKind::RateLimited, .. }));
    }
    let not_found_response = build_response("404", "");
    assert!(matches!(classify(&api, &not_found_response, &|_| Ok(())), Verdict::Rejected(_)));
    let verdict =
        classify::<()>(&api, &not_found_response, &|_| Err(Trouble::NotYet(String::new())));
    assert!(matches!(verdict, Verdict::Retry { kind: FailureKind::NotReady, .. }));
}

#[test]
fn xml_is_converted_to_json() {
    let xml = r#"<?xml version="1.0" encoding="EUC-KR"?>
        <n:list xmlns:n="urn:n" page="1 &amp; 2"><!-- note -->
          <row>a &lt;&#x62;&gt; <![CDATA[<c>]]></row><row/><row unit="m">7</row>
        </n:list>"#;
    let expected = json!({ "list": { "@page": "1 & 2", "row": ["a <b> <c>", null, { "@unit": "m", "#text": "7" }] } });
    assert_eq!(build_response("200", xml).json(), Ok(expected));
    for invalid_xml in
        ["<a>".repeat(100_000), "<a>&custom;</a>".into(), "<a></b>".into(), "<a/><b/>".into()]
    {
        assert!(matches!(
            build_response("200", &invalid_xml).json::<Value>(),
            Err(Trouble::Item(_))
        ));
    }
}

#[test]
fn excerpt_never_contains_a_partial_secret() {
    Secret::new("zq7-cut-in-the-middle");
    let text = format!("{}\0\n zq7-cut-in-the-middle and more", "가".repeat(MAX_EXCERPT_CHARS - 6));
    assert!(format_excerpt(&text).ends_with("가 [secr…"), "{}", format_excerpt(&text));
}
