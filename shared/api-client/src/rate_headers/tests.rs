use reqwest::header::HeaderName;

use super::*;

/// Unix time 1798887600.
const NOW: &str = "Sat, 02 Jan 2027 11:00:00 GMT";

/// `text` has one header on each line.
fn parse_headers(text: &str) -> HeaderMap {
    let pairs = text.lines().map(|line| line.trim().split_once(": ").unwrap());
    pairs
        .map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap()))
        .collect()
}

#[test]
fn retry_delay_comes_from_retry_after_or_the_reset_of_an_exhausted_limit() {
    for (text, expected) in [
        ("retry-after: 7", Some(7.0)),
        ("retry-after: 0.5", Some(0.5)),
        ("retry-after: Sat, 02 Jan 2027 11:01:30 GMT", Some(90.0)),
        ("retry-after: 99999999999", Some(86_400.0)),
        ("retry-after: Sat, 02 Jan 2027 10:00:00 GMT", None),
        ("retry-after: 0", None),
        ("retry-after: -3", None),
        ("retry-after: NaN", None),
        ("retry-after: soon", None),
        ("retry-after: 1\nretry-after-ms: 250", Some(0.25)),
        (
            "retry-after: Sat, 02 Jan 2027 10:00:09 GMT\ndate: Sat, 02 Jan 2027 10:00:00 GMT",
            Some(9.0),
        ),
        ("x-ratelimit-remaining: 0\nx-ratelimit-reset: 1798887660", Some(60.0)),
        ("x-ratelimit-remaining: 1\nx-ratelimit-reset: 1798887660", None),
        ("x-ratelimit-remaining: 0\nx-ratelimit-reset: 1798887660\nretry-after: 2", Some(2.0)),
        ("ratelimit: \"a\";r=0;t=5, \"b\";r=0;t=50, \"c\";r=9;t=500", Some(50.0)),
    ] {
        let now = httpdate::parse_http_date(NOW).unwrap();
        assert_eq!(get_retry_after(&parse_headers(text), now), expected, "{text}");
    }
}

#[test]
fn size_remaining_amount_and_reset_are_parsed_from_every_header_style() {
    let build_expected = |size, delay| vec![(false, size, 40.0, delay)];
    for (text, expected) in [
        (
            "x-ratelimit-limit-requests: 60
             x-ratelimit-remaining-requests: 40
             x-ratelimit-reset-requests: 250ms
             x-ratelimit-limit-tokens: 9000
             x-ratelimit-remaining-tokens: 70
             x-ratelimit-reset-tokens: 6m0.5s",
            vec![(false, Some(60.0), 40.0, 0.25), (true, Some(9000.0), 70.0, 360.5)],
        ),
        (
            "anthropic-ratelimit-input-tokens-limit: 9000
             anthropic-ratelimit-input-tokens-remaining: 70
             anthropic-ratelimit-input-tokens-reset: 2027-01-02T20:00:30+09:00",
            vec![(true, Some(9000.0), 70.0, 30.0)],
        ),
        ("x-ratelimit-remaining: 40\nx-ratelimit-reset: 1798887630", build_expected(None, 30.0)),
        (
            "X-Rate-Limit-Remaining: 40\nX-Rate-Limit-Reset: 1798887630500",
            build_expected(None, 30.5),
        ),
        (
            "x-ratelimit-remaining: 40\nx-ratelimit-reset: 1798884030
             date: Sat, 02 Jan 2027 10:00:00 GMT",
            build_expected(None, 30.0),
        ),
        (
            "x-ratelimit-remaining: 40\nx-ratelimit-reset: 1\nx-ratelimit-reset-after: 2.5",
            build_expected(None, 2.5),
        ),
        (
            "RateLimit-Limit: 60, 60;w=60\nRateLimit-Remaining: 40\nRateLimit-Reset: 30",
            build_expected(Some(60.0), 30.0),
        ),
        ("RateLimit: limit=60, remaining=40, reset=30", build_expected(Some(60.0), 30.0)),
        (
            "RateLimit: \"hour\"; r=40; t=30\nRateLimit-Policy: \"day\";q=900, \"hour\";q=60;w=3600",
            build_expected(Some(60.0), 30.0),
        ),
        ("x-ratelimit-remaining: 40\nx-ratelimit-reset: 9999999", build_expected(None, 86_400.0)),
        ("x-ratelimit-remaining: 0\nx-ratelimit-reset: 0", vec![(false, None, 0.0, 1.0)]),
        ("x-ratelimit-remaining: -1\nx-ratelimit-reset: 30", vec![]),
        ("x-ratelimit-limit: 0\nx-ratelimit-remaining: 0\nx-ratelimit-reset: 30", vec![]),
        ("x-ratelimit-remaining: 40", vec![]),
        ("x-pages-remaining: 40\nx-pages-reset: 30", vec![]),
    ] {
        let now = parse_time(NOW).unwrap();
        let readings = parse_readings(&parse_headers(text), now, now).into_iter();
        let actual = readings.map(|reading| {
            (reading.counts_tokens, reading.size, reading.remaining, reading.reset_time - now)
        });
        assert_eq!(Vec::from_iter(actual), expected, "{text}");
    }
}
