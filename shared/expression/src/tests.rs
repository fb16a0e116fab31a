//! Behaviour that has no PostgreSQL equivalent. `tests/suite/expressions.rs` compares the rest with PostgreSQL.

use chunkline_core::error::Class;

use super::*;

const FIELDS: &[(&str, Type)] = &[
    ("quantity", Type::Integer),
    ("name", Type::Text),
    ("day", Type::Date),
    ("mood", Type::Other),
    ("answer", Type::Any),
];

fn build_params() -> Params {
    [("rate", "1.1"), ("two", "2"), ("zero", "0"), ("date", "2026-03-25"), ("span", "2 days")]
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .into()
}

fn compile_expression(text: &str) -> Result<Expression> {
    let columns = FIELDS.iter().map(|&(name, kind)| Column::new(name, kind)).collect();
    Expression::compile(text, &columns, &build_params())
}

fn build_row() -> Vec<Value> {
    let day = Value::parse("2026-03-27", Type::Date).unwrap();
    vec![5.into(), "kim".into(), day, Value::Other("glad".into()), 3.into()]
}

fn assert_values(row: &[Value], cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        let value = compile_expression(text).and_then(|expression| expression.evaluate(row));
        assert_eq!(value.map(|value| value.to_string()).as_deref(), Ok(*expected), "{text}");
    }
}

fn assert_rejected(cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        let error = compile_expression(text).err().unwrap_or_else(|| panic!("{text} compiled"));
        assert_eq!(error.class(), Class::Fatal, "{text}");
        assert!(error.to_string().contains(expected), "{text}: {error}");
    }
}

fn assert_item_fails(row: &[Value], cases: &[(&str, &str)]) {
    for (text, expected) in cases {
        let error = compile_expression(text).unwrap().evaluate(row).expect_err(text);
        assert_eq!(error.class(), Class::Item, "{text}");
        assert!(error.to_string().contains(expected), "{text}: {error}");
    }
}

#[test]
fn a_parameter_type_is_inferred_from_context() {
    assert_values(
        &build_row(),
        &[
            ("quantity * :rate", "5.5"),
            ("quantity*:rate", "5.5"),
            ("quantity/:two", "2"),
            ("quantity>:rate", "true"),
            ("quantity=:two", "false"),
            ("quantity%:two", "1"),
            ("quantity in (:rate, 5)", "true"),
            ("coalesce(quantity, :rate) / 2", "2.5000000000000000"),
            ("answer * :rate", "3.3"),
            ("answer > :rate", "true"),
            ("greatest(:rate, answer)", "3"),
            ("name||:rate", "kim1.1"),
            ("lpad(:rate, 5, :zero)", "001.1"),
            ("left(name, :two)", "ki"),
            ("day - :date", "2"),
            (":date::date + :two", "2026-03-27"),
            ("day - :span::interval", "2026-03-25 00:00:00"),
            ("day - interval :span", "2026-03-25 00:00:00"),
            ("case when :zero = 0 then quantity else 1 / :zero end", "5"),
        ],
    );
}

#[test]
fn invalid_expressions_are_rejected_at_compile_time() {
    assert_rejected(&[
        ("quantty + 1", "did you mean `quantity`?"),
        ("uper(name)", "did you mean `upper`?"),
        (":rat", "did you mean `rate`?"),
        ("name::txet", "did you mean `text`?"),
        ("name > 1", "text and integer are incompatible"),
        ("name + answer", "`+` does not take (text, any)"),
        ("left(name)", "it takes (text, integer)"),
        ("quantity = :date", ":date: \"2026-03-25\" is not a 64-bit integer"),
        (":two + :two", "cast it"),
        ("mood = 'glad'", "::text"),
        ("day > to_date(:rate, 'YYYYMMDD')", "does not fit the format"),
        ("quantity +", "not an SQL expression"),
        ("quantity; drop table t", "not an SQL expression"),
        ("", "not an SQL expression"),
    ]);
}

#[test]
fn unsupported_syntax_is_rejected_by_name() {
    assert_rejected(&[
        ("quantity ^ 2", "`^`"),
        ("(select 1)", "SELECT 1"),
        ("name similar to 'a'", "SIMILAR TO"),
        ("name collate \"C\"", "COLLATE"),
        ("upper(distinct name)", "DISTINCT"),
        ("upper(name) over ()", "OVER"),
        ("count(*)", "`count`"),
        ("quantity::real", "`real`"),
        ("day::timestamp(0)", "`timestamp(0)`"),
        ("quantity * interval '1 day'", "interval '1 day'"),
        ("day + interval '1.5 months'", "1.5 months"),
        ("to_char(day, 'YYYY-MM-DDTHH24')", "THH24"),
        ("to_char(answer, 'SSSS')", "SSSS"),
        ("to_date(name, 'IYYY')", "`IYYY`"),
        ("extract(century from day)", "`century`"),
        ("day at time zone 'CET'", "CET"),
        (r"name ~ '(a)\1'", r"`\1`"),
        (r"name ~ '\bkim'", r"`\b`"),
        ("name ~ '<.*?>'", "`*?`"),
        ("name ~ 'a(?=b)'", "`(?`"),
    ]);
}

#[test]
fn a_field_of_unknown_type_is_type_checked_at_run_time() {
    assert_values(
        &build_row(),
        &[("answer / 2", "1"), ("answer = '3'", "true"), ("answer || 'x'", "3x")],
    );
    assert_item_fails(
        &build_row(),
        &[
            ("answer = name", "integer and text are incompatible"),
            ("upper(answer)", "does not take (integer)"),
            ("not answer", "expected boolean"),
            ("answer = 'x'", "not a 64-bit integer"),
        ],
    );
}

#[test]
fn a_value_of_the_wrong_type_is_copied_but_rejected_as_an_operand() {
    let mut row = build_row();
    (row[0], row[2]) = ("12".into(), Value::Other("infinity".into()));
    assert_values(
        &row,
        &[("day", "infinity"), ("day is null", "false"), ("mood::text = 'glad'", "true")],
    );
    assert_item_fails(
        &row,
        &[
            ("quantity + 0.5", "`quantity` holds \"12\""),
            ("quantity = '12'", "`quantity` holds"),
            ("day > :date", "`day` holds \"infinity\""),
            ("day::timestamp", "cannot be cast"),
        ],
    );
}

#[test]
fn non_reserved_keywords_are_valid_unquoted_field_names() {
    let reserved = "ALL CASE CURRENT_CATALOG CURRENT_DATE CURRENT_TIME CURRENT_TIMESTAMP CURRENT_USER \
        DISTINCT FALSE LOCALTIME LOCALTIMESTAMP NOT NULL RETURNING SELECT SESSION_USER TRUE WITH";
    let names = sqlparser::keywords::ALL_KEYWORDS.iter().copied().chain(["기온", "größe"]);
    let failed_names: Vec<_> = names
        .filter(|name| !reserved.split(' ').any(|word| word == *name) && !name.contains('-'))
        .filter(|name| {
            let columns = Columns(vec![Column::new(name.to_lowercase(), Type::Integer)]);
            let text = format!("{name} - 1 + abs({name}) * ({name})");
            let expression = Expression::compile(&text, &columns, &Params::new());
            expression.and_then(|compiled| compiled.evaluate(&[3.into()])) != Ok(11.into())
        })
        .collect();
    assert_eq!(failed_names, [""; 0]);
}

#[test]
fn depth_is_bounded() {
    let build_sum = |length| vec!["quantity"; length].join("+");
    let build_nested =
        |open: &str, close: &str, depth| open.repeat(depth) + "quantity" + &close.repeat(depth);
    let list = format!("quantity in ({})", vec!["5"; 4000].join(","));
    assert_values(
        &build_row(),
        &[
            (&build_sum(100), "500"),
            (&build_nested("abs(", ")", 95), "5"),
            (&build_nested("case when true then ", " end", 95), "5"),
            (&list, "true"),
        ],
    );
    assert_rejected(&[
        (&build_sum(101), "more than 100 operations"),
        (&build_sum(5000), "more than 100 operations"),
        (&build_nested("", " notnull", 9999), "more than 100 operations"),
        (&build_nested("(", ")", 4000), "more than 100 operations"),
        (&build_nested("cast(", " as int)", 1000), "expression"),
        (&format!("({}) similar to 'a'", build_sum(4990)), "is not supported"),
        (&build_sum(100_000), "more than 10000 tokens"),
    ]);
}

#[test]
fn results_are_bounded() {
    assert_item_fails(
        &build_row(),
        &[
            ("lpad(name, 9223372036854775807, 'ab')", "over 16 MiB"),
            ("replace(lpad(name, 9000), ' ', lpad(name, 9000))", "over 16 MiB"),
            ("regexp_replace(lpad(name, 99), '', lpad(name, 999999), 'g')", "over 16 MiB"),
            ("lpad(name, 9000000) || lpad(name, 9000000)", "over 16 MiB"),
            ("power(quantity, 999999999.0)", "too large"),
            ("day + 9223372036854775807", "out of range"),
            ("day - interval '999999999 years'", "out of range"),
            ("extract(year from day - 800000)", "years 1 to"),
        ],
    );
}

#[test]
fn only_a_computed_parameter_reads_the_clock() {
    for call in ["now()", "current_date", "current_timestamp", "kma_latest_issue()"] {
        assert_rejected(&[(call, &format!("compute = \"{call}\""))]);
    }
    let start_date = Utc::now().date_naive();
    let today =
        Expression::compile_parameter("current_date", &build_params()).unwrap().evaluate(&[]);
    assert!([start_date, Utc::now().date_naive()].map(Value::from).contains(&today.unwrap()));
}

#[test]
fn kma_latest_issue_returns_the_newest_issue_at_least_ten_minutes_old() {
    for (now, issue) in [
        ("2026-01-01T00:00:00+09:00", "202512312300"),
        ("2026-03-25T02:09:59+09:00", "202603242300"),
        ("2026-03-25T02:10:00+09:00", "202603250200"),
        ("2026-03-25T05:09:59+09:00", "202603250200"),
        ("2026-03-25T05:10:00+09:00", "202603250500"),
        ("2026-03-24T23:10:00Z", "202603250800"),
        ("2026-03-25T13:00:00+09:00", "202603251100"),
        ("2026-03-25T23:09:59+09:00", "202603252000"),
        ("2026-03-25T23:10:00+09:00", "202603252300"),
    ] {
        let now = Some(now.parse().unwrap());
        let scope =
            Scope { columns: &Columns::default(), params: &build_params(), now, zone: Zone::UTC };
        let expression = Expression::new("kma_latest_issue()", scope, Type::Any).unwrap();
        assert_eq!(expression.evaluate(&[]), Ok(issue.into()), "{now:?}");
    }
}

#[test]
fn current_date_is_the_date_in_the_time_zone() {
    let now = "2026-03-24T23:30:00Z".parse().unwrap();
    for (zone, text, expected) in [
        (Tz::UTC, "current_date", "2026-03-24"),
        (Tz::Asia__Seoul, "current_date", "2026-03-25"),
        (Tz::Asia__Seoul, "date_trunc('day', now())", "2026-03-25 00:00:00+09"),
    ] {
        let environment = Environment { params: &build_params(), time_zone: Some(zone) };
        let expression = environment.compile_parameter_at(text, now).unwrap();
        assert_eq!(expression.format_value(&expression.evaluate(&[]).unwrap()).unwrap(), expected);
    }
}
