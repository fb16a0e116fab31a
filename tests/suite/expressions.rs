//! Differential tests: an expression must have the same value and type as in PostgreSQL, or fail in both.

use chrono_tz::Tz;
use chunkline_core::item::{Column, Columns, Type, Value};
use chunkline_core::params::Params;
use chunkline_expression::Environment;
use chunkline_tests::get_server_variable;
use rand::prelude::*;
use sqlx::{AssertSqlSafe, Connection, PgConnection};

/// The (name, type, value) of each field. The values form the input row of `VALID_EXPRESSIONS` and
/// `INVALID_EXPRESSIONS`.
const FIELDS: &[(&str, Type, &str)] = &[
    ("i", Type::Integer, "7"),
    ("j", Type::Integer, "-2"),
    ("n", Type::Decimal, "12.50"),
    ("m", Type::Decimal, "-0.003"),
    ("f", Type::Float, "2.5"),
    ("g", Type::Float, "0.1"),
    ("s", Type::Text, " Straße 서울_é "),
    ("t", Type::Text, "aaa,b,,Cab"),
    ("b", Type::Bool, "true"),
    ("d", Type::Date, "2024-01-31"),
    ("ts", Type::Timestamp, "2026-03-08 02:30:05.25"),
    ("tz", Type::Instant, "2026-11-01 05:30:00+00"),
    ("doc", Type::Json, r#"{"a": [1.50, null, {"b": "é\n"}], "k": 1, "k": 2, "z": null}"#),
];

const TYPE_NAMES: &[(Type, &[&str])] = &[
    (Type::Integer, &["bigint", "integer", "smallint"]),
    (Type::Decimal, &["numeric"]),
    (Type::Float, &["double precision"]),
    (Type::Text, &["text", "character varying", "unknown"]),
    (Type::Bool, &["boolean"]),
    (Type::Bytes, &["bytea"]),
    (Type::Date, &["date"]),
    (Type::Time, &["time without time zone"]),
    (Type::Timestamp, &["timestamp without time zone"]),
    (Type::Instant, &["timestamp with time zone"]),
    (Type::Uuid, &["uuid"]),
    (Type::Json, &["json"]),
];

/// Expressions that evaluate without an error, separated by ` ; ` or a newline.
const VALID_EXPRESSIONS: &str = r#"
i / j ; i % j ; -i % 4 ; i*-1 ; i=-1 ; i<-1 ; i % -2 ; - -i ; +i ; 2 + 3 * 4 - 1 ; -9223372036854775808 % -1
9223372036854775808 ; 1e3 ; 1.5e-3 ; .5 ; 5. ; n + 0.000 ; 0.00 + i ; n * 1.0 ; n * 0.0 ; n - n ; n % 0.3
1 / 3.0 ; n / m ; 0 / n ; 10000 / 9999.0 ; 1e-30 / 7 ; 1e40 / 7 ; f / g ; i + g ; n * g ; i + '1' ; n + '1'
round(f) ; round(n) ; round(-n) ; round(i) ; round(i, 2) ; round(n, -1) ; round(n, 5) ; round(m, 2) ; round(0.5)
round(50, -2) ; round(n, -200000) ; trunc(m, 2) ; trunc(n) ; floor(m) ; ceil(m) ; ceil(g) ; ceiling(n) ; floor(i)
abs(j) ; abs(m) ; sign(m) ; sign(0.00) ; sign(j) ; sign('NaN'::float8) ; mod(n, 5) ; mod(i, j)
sqrt(i) ; sqrt(n) ; sqrt(0.0) ; sqrt(1e-9) ; sqrt(1e40) ; power(i, 2) ; power(n, 2) ; power(n, j) ; power(m, 3)
power(0.0, 0) ; power(0.0, 2) ; power(0.0, 0.5) ; power(1.0, 0.5) ; power(i, 0.16) ; power(100, 0.5) ; power(n, -1.5)
power(1.005, 360) ; power(10.0, 20) ; power(0.1, 2000) ; power(0.1, 3) ; power(1000, 1 / 3.0) ; power(f, g)
'NaN'::float8 > 1e300 ; 'NaN'::float8 = 'NaN' ; 0::float8 = '-0' ; 'inf'::float8 - 'inf' ; 1 / 'inf'::float8
i = 7.0 ; i != f ; 'B' < t ; d < ts ; ts < tz ; d = '2024-01-31' ; tz > '2026-11-01' ; b > false ; b = 'yes'
null ; null = null ; i + null ; not null ; null and false ; null or b ; b and null ; not b or b ; not i = 7
null is null ; i is not null ; b is true ; null is not false ; (i = null) is unknown ; b is not true
i is distinct from null ; null is not distinct from null ; i is distinct from 7 and b ; i = 7 is true
i between 1 and 7 ; i not between 8 and null ; i between 1 and null ; d between '2024-01-01' and ts and b
i in (1, 7) ; i in (1, null) ; i not in (1, null) ; n in (12.5, '3') ; t not in ('a', 'b')
case when i < 0 then 1 when b then n end ; case i when 1 then 'a' when 7 then 'b' end ; case when not b then 1 end
case when j < 0 then 0 else i / (j - j) end ; case null::int when null then 1 else 2 end ; b or i / (j - j) > 0
coalesce(null, i, n) ; coalesce(i, i / (j - j)) ; coalesce(null, 'a') ; coalesce(d, tz) ; nullif(i, 7) ; nullif(i, n)
nullif(d, ts) ; nullif(t, '') ; greatest(i, n, null) ; least(i, f) ; greatest(1.0, 1.00) ; least(d, '2020-01-01')
greatest(null, null) ; s || i ; n || t ; b || t ; t || null ; 'a' || 'b' ; t || d || f ; t || i + 1
concat(i, null, b, n, d, tz, doc) ; concat(null) ; concat_ws('-', null, i, '', t) ; concat_ws(null, i) ; concat_ws(',', null)
upper(s) ; lower(s || 'İΣ') ; length(s) ; length('\x00ff'::bytea) ; char_length(t) ; UPPER(T) ; "t" ; 'it''s' ; E'a\tb' ; $$a'b$$
trim(s) ; ltrim(s) ; rtrim(s) ; btrim(t, 'ab') ; trim(t, 'ab') ; trim(leading 'a' from t) ; trim(trailing from s) ; trim(both 'ab' from t)
substring(s from 3 for 7) ; substring(s for 3) ; substr(s, -1, 4) ; substr(s, 9) ; substr(s, 99) ; substring(s, 2, 0)
left(s, -3) ; right(s, -3) ; right(s, 99) ; left(s, 0) ; lpad(t, 15, 'é서') ; rpad(t, 3) ; lpad(t, -1) ; rpad(t, 20, '')
replace(t, 'a', 'xy') ; replace(t, '', 'x') ; position('울' in s) ; strpos(t, '') ; strpos(t, 'q') ; starts_with(t, 'aa')
split_part(t, ',', 2) ; split_part(t, ',', 9) ; split_part(t, 'aa', -1) ; split_part(t, '', 1) ; split_part(t, '', 2)
s like '%서_\_%' ; t like 'a%b' ; t not like 'A%' ; s ilike '%É_' ; t like '' ; '' like '%%' ; 'a%' like 'a!%' escape '!'
'a\b' like 'a\b' escape '' ; t not ilike '%cAB' ; t like 'a' || '%' ; t ~ '^a+,' ; t !~ 'cab' ; t ~* 'cab$' ; t !~* 'x'
regexp_replace(t, 'a', 'x') ; regexp_replace(t, 'a|aa', 'x', 'g') ; regexp_replace(s, 'x*', '-', 'g') ; regexp_replace(t, 'a*', '-', 'g')
regexp_replace(t, '(a+),(b)(x)?', '\2\3\1\&\\\q$1') ; regexp_replace(t, '[A-B]', '', 'gi') ; regexp_replace(s, '\s+|\W', '_', 'g')
regexp_replace(s, '[[:alpha:]]', 'x', 'g') ; regexp_replace('a-]&[1{', '[]&&[-]|\d{', '', 'g') ; regexp_replace(s, '[^가-힣\d]', '', 'g')
regexp_replace(E'a\nb\n', 'a.b|$', 'x', 'g') ; regexp_replace(t, '^a', '', 'g') ; regexp_replace('a<b>.', '\<(?:b)\>\.', '')
n::int ; f::int ; (-n)::bigint ; i::numeric(5, 2) ; n::numeric(2) ; n::numeric(1, -1) ; m::numeric(2, 4) ; cast(i as text) ; ' 12 '::int
(g + 0.2)::numeric ; (f * 1e20)::numeric ; (f - f)::numeric ; n::float8 ; i::double precision ; t::varchar(3) ; b::int ; i::int::boolean ; b::text
32767::smallint ; ts::date ; tz::time ; d::timestamptz ; ts::timestamp with time zone ; tz::timestamp ; '[1, 2]'::json ; null::date
'2026-03-25 23:00'::date ; date '2026-03-25' ; timestamp '2026-03-25 10:00' ; timestamptz '2026-03-25 10:00+09' ; time '10:00' ; numeric '1.50'
'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid ; 'ab'::bytea ; d + 30 ; 30 + d ; d - 365 ; d - date '2020-01-01' ; d - '2020-01-01' ; d + time '10:00'
d + interval '1 month' ; ts - interval '1 year 2 mons -3 days 04:05:06.5' ; interval '1.5 hours' + tz ; d - interval '2' day ; ts + '90 MINUTES'::interval
d + (i || ' weeks')::interval ; ts + interval '-01:30' ; tz at time zone 'Asia/Seoul' ; ts at time zone 'America/New_York' ; d at time zone 'utc'
timestamp '2026-11-01 01:30' at time zone 'America/New_York' ; timestamptz '2150-07-01 00:00+00' at time zone 'europe/berlin'
extract(year from d) ; extract(epoch from d) ; extract(epoch from tz) ; extract(second from ts) ; extract(milliseconds from ts) ; extract('dow' from d)
extract(epoch from ts::time) ; extract(hour from ts::time) ; date_part('hour', d) ; date_part('epoch', ts) ; date_trunc('month', d) ; date_trunc('WEEK', ts)
to_char(ts, 'YYYY-MM-DD"T"HH24:MI:SS.MS US') ; to_char(d, 'yyyymmdd') ; to_char(tz, 'Month MONTH mon Day DY FMDay FMMM FMMS HH12 am PM') ; to_char(d, '')
to_char(d, 'YYYY년 Q IYYY-IW-ID DDD D YY') ; to_date('20260325', 'YYYYMMDD') ; to_date('5/3/69', 'DD.MM.YY') ; to_date('25 mar 2026', 'DD Mon YYYY')
to_date('March 5, 2026', 'Month DD, YYYY') ; to_date('2026-03-25 10:00', 'YYYY-MM-DD') ; to_date('2026년 3월', 'YYYY"년" MM"월"')
to_timestamp(i) ; to_timestamp(n) ; to_timestamp(-g) ; to_timestamp(1774449000.1234565) ; to_timestamp('1e9') ; to_timestamp(null)
to_date('202603250200', 'YYYYMMDDHH24MI') ; make_date(2024, 2, 29) ; doc -> 'a' ; doc -> 'a' ->> 0 ; doc -> 'a' -> -1 ->> 'b' ; doc ->> 'k' ; doc -> 'z'
doc ->> 'z' ; doc -> 0 ; doc -> 'a' -> 'b' ; doc -> 'a' -> 9 ; doc ->> 'nothing' ; (doc->>'k')::int + 1 ; doc->>'k' = '2'
"#;

const INVALID_EXPRESSIONS: &str = r#"
i / 0 ; n / 0 ; f / 0 ; n % 0 ; i * 9223372036854775807 ; -9223372036854775808 / -1 ; f * 1e308 ; g * 1e-300 * 1e-300 ; f % 2
sqrt(j) ; sqrt(m) ; power(m, 0.5) ; power(-f, g) ; power(0.0, -1) ; power(0, -1) ; power(f, 1000) ; round(f, 1) ; 1e131071 * 10
t = i ; t + 1 ; i = 'x' ; i + '1.5' ; '1' + '2' ; i || j ; b + 1 ; i and b ; not t ; upper(i) ; i like '7' ; doc = doc ; d = 1 ; d + 1.5
coalesce(i, t) ; case when i then 1 end ; case when b then i else t end ; i in (1, t) ; nullif(i) ; coalesce() ; concat_ws(',') ; i i
substr(t, 1, -1) ; split_part(t, ',', 0) ; t like 'a\' ; t like 'a' escape 'ab' ; regexp_replace(t, '(', '') ; t ~ '[a' ; t ~ 'a**' ; t ~ '*a'
n::numeric(3, 2) ; 99.995::numeric(4, 2) ; 32768::smallint ; 2147483648::int ; t::int ; d::int ; i::date ; i::json ; t::json ; 'NaN'::float8::int
date '2026-02-30' ; make_date(2026, 2, 29) ; make_date(0, 1, 1) ; to_date('20260230', 'YYYYMMDD') ; to_date('x', 'YYYY') ; d + 2147483647
extract(hour from d) ; date_trunc('fortnight', ts) ; ts at time zone 'Mars/Base' ; d + interval 'soon' ; t -> 'a'
to_timestamp('NaN'::float8) ; to_timestamp(1e18) ; to_timestamp(t) ; to_timestamp(d)
"#;

/// Expressions that are evaluated in several session time zones. Some results depend on the zone, and others must not.
const TIME_ZONE_EXPRESSIONS: &str = r#"
tz::date ; tz::time ; tz::timestamp ; tz::text ; tz::varchar(13) ; ts::timestamptz ; d::timestamptz ; ts::text::timestamptz
tz || t ; t || tz ; concat(tz, ts) ; concat_ws(',', d, tz) ; timestamptz '2026-03-08 02:30' ; '2026-11-01'::timestamptz
tz > ts ; tz >= d ; tz = tz::timestamp ; tz < '2026-11-01 03:00' ; tz between d and ts ; tz in (d, ts) ; tz is distinct from ts
coalesce(d, tz) ; coalesce(ts, tz)::date ; greatest(ts, tz) ; least(d, tz) ; case when b then ts else tz end ; nullif(ts, tz)
tz + interval '1 day' ; tz + interval '24 hours' ; tz - interval '1.5 days' ; tz + interval '-1.5 weeks' ; tz + interval '0 days'
tz - interval '1 month 1 day 01:00' ; tz + interval '200 years' ; (tz - interval '50 years')::text ; ts + interval '1.5 days'
extract(hour from tz) ; extract(minute from tz) ; extract(dow from tz) ; extract(epoch from tz) ; extract(epoch from ts)
date_part('day', tz) ; date_part('epoch', tz) ; date_part('epoch', d) ; date_part('hour', d) ; extract(epoch from d)
date_trunc('hour', tz) ; date_trunc('day', tz) ; date_trunc('week', tz) ; date_trunc('year', tz) ; date_trunc('day', d) ; date_trunc('day', ts)
to_char(tz, 'YYYY-MM-DD HH24:MI') ; to_char(d, 'DD HH24') ; to_char(ts, 'DD HH24') ; to_timestamp(extract(epoch from ts))::date
tz at time zone 'Asia/Seoul' ; (ts at time zone 'Europe/Berlin')::text ; d at time zone 'UTC'
"#;

/// Each zone, and the date of one of its offset changes. Havana changes at midnight, and Lord Howe by 30 minutes.
const OFFSET_CHANGES: &[(Tz, &str)] = &[
    (Tz::America__New_York, "2026-03-08"),
    (Tz::America__New_York, "2026-11-01"),
    (Tz::America__Havana, "2024-03-10"),
    (Tz::America__Havana, "2024-11-03"),
    (Tz::Australia__Lord_Howe, "2024-04-07"),
    (Tz::Asia__Kathmandu, "1986-01-01"),
];

/// Each type's symbol, terminals and productions for random expressions. `{x}` is a subexpression of type `x`.
const GRAMMAR: &[(char, &str, &str)] = &[
    (
        'i',
        "i ; j",
        "{i} + {i} ; {i} - {i} ; {i} * {i} ; {i} / {i} ; {i} % {i} ; abs({i}) ; {n}::bigint ; {f}::bigint
         length({s})::bigint ; strpos({s}, {s})::bigint ; ({d} - {d})::bigint ; nullif({i}, {i})",
    ),
    (
        'n',
        "n ; m",
        "{n} + {n} ; {n} - {i} ; {n} * {n} ; {n} / {n} ; {i} / {n} ; {n} % {n} ; -{n} ; round({n}, {k})
         trunc({n}, {k}) ; floor({n}) ; ceil({n}) ; sqrt(abs({n})) ; power(n, {k}) ; power(abs(n), m % 3)
         {f}::numeric ; {n}::numeric(9, 3) ; greatest({n}, {i}) ; coalesce({n}, {i})
         extract(epoch from {t}) ; extract(week from {d}) ; extract(isoyear from {t})",
    ),
    (
        'f',
        "f ; g",
        "{f} + {n} ; {f} - {f} ; {f} * {i} ; {f} / {f} ; round({f}) ; sqrt({f}) ; least({f}, {n})
         sign({f}) ; date_part('doy', {d})",
    ),
    (
        's',
        "s ; t",
        "{s} || {s} ; {s} || {n} ; upper({s}) ; lower({s}) ; trim({s}, {s}) ; left({s}, {k}) ; right({s}, {k})
         substr({s}, {k}, {k}) ; lpad({s}, {k}, {s}) ; rpad({s}, {k}) ; replace({s}, {s}, {s})
         split_part({s}, left({s}, 1), {k}) ; concat_ws({s}, {b}, {d}, {i}) ; case when {b} then {s} else {s} end
         regexp_replace({s}, '(a|ab)+|(é?)$', '<\\&>', 'gi') ; s || to_char({t}, 'Dy IW HH12:MI:SS.MS')",
    ),
    (
        'b',
        "b",
        "{b} and {b} ; {b} or {b} ; not {b} ; {n} < {i} ; {f} >= {n} ; {s} <= {s} ; {d} > {t} ; {b} is not true
         {s} like {s} ; {s} ilike {s} ; {i} between {n} and {i} ; i not in (j, n, m) ; {n} is null
         {s} is distinct from {s}",
    ),
    ('d', "d", "{d} + {k} ; {t}::date ; to_date(to_char({d}, 'DDMonYYYY'), 'DDMonYYYY')"),
    (
        't',
        "ts ; tz::timestamp",
        "{t} + interval '13 months -36 hours' ; {d} - interval '1 mon 1 sec' ; date_trunc('week', {t})
         date_trunc('quarter', {t}) ; date_trunc('minute', {t}) ; tz at time zone 'Australia/Sydney'
         ({t} at time zone 'America/New_York')::timestamp",
    ),
    // `k` is a 32-bit integer, which PostgreSQL's functions require for a count or a position.
    ('k', "(i % 7)::int ; (j % 5)::int", "-{k}"),
];

/// Enough to cover every rule of `GRAMMAR` dozens of times, in a few seconds.
const RANDOM_CASE_COUNT: usize = 4000;

type Outcome = Result<(Type, Option<String>), String>;

struct PostgresOracle {
    connection: PgConnection,
    /// A SELECT that casts text parameters to the types of `FIELDS`, to build the input row.
    row_query: String,
    time_zone: Option<Tz>,
}

impl PostgresOracle {
    async fn connect() -> Self {
        let url = get_server_variable("CHUNKLINE_TEST_DATABASE_URL");
        // sqlx sets the session's zone to UTC.
        let mut connection = PgConnection::connect(&url).await.expect("PostgreSQL responds");
        let collation: String = sqlx::query_scalar(
            "select min(collname)::text from pg_collation where collname in ('C.utf8', 'pg_c_utf8')",
        )
        .fetch_one(&mut connection)
        .await
        .expect("the server has a collation that orders UTF-8 by code point");

        let fields = FIELDS.iter().zip(1..).map(|((name, kind, _), number)| {
            let type_name = TYPE_NAMES.iter().find(|entry| entry.0 == *kind).unwrap().1[0];
            format!("(${number}::text collate \"{collation}\")::{type_name} as {name}")
        });
        // `offset 0` keeps the planner from constant-folding the row's values into the expression.
        let row_query = format!("select {} offset 0", fields.collect::<Vec<_>>().join(", "));
        Self { connection, row_query, time_zone: None }
    }

    async fn set_time_zone(&mut self, zone: Tz) {
        let statement = sqlx::query("select set_config('TimeZone', $1, false)").bind(zone.name());
        statement.execute(&mut self.connection).await.expect("PostgreSQL knows the zone");
        self.time_zone = Some(zone);
    }

    async fn evaluate(&mut self, text: &str, row: &[Value]) -> Outcome {
        let sql = format!(
            "select pg_typeof({text})::text, ({text})::text from ({}) item",
            self.row_query
        );
        let mut query = sqlx::query_as(AssertSqlSafe(sql)).persistent(false);
        for value in row {
            query = query.bind(to_text(value));
        }
        let (type_name, value): (String, Option<String>) =
            match query.fetch_one(&mut self.connection).await {
                Err(sqlx::Error::Database(error)) => return Err(error.to_string()),
                result => result.expect("PostgreSQL responds"),
            };
        let kind = TYPE_NAMES.iter().find(|entry| entry.1.contains(&type_name.as_str()));
        let kind = kind.expect(text).0;
        // A float of 16 digits or more can have two text representations.
        let normalize_float =
            |float: String| Value::parse(&float, Type::Float).unwrap().to_string();
        Ok((kind, if kind == Type::Float { value.map(normalize_float) } else { value }))
    }

    /// Evaluates `text` with and without declared column types, and appends any mismatch with PostgreSQL to
    /// `differences`. Returns whether PostgreSQL evaluated it without an error.
    async fn compare_evaluations(
        &mut self,
        text: &str,
        row: &[Value],
        differences: &mut Vec<String>,
    ) -> bool {
        let expected = self.evaluate(text, row).await;
        let typed_outcome = evaluate(text, row, self.time_zone, |kind| kind);
        let untyped_outcome = evaluate(text, row, self.time_zone, |_| Type::Any);
        // Without declared types, a conditional expression has the type of the selected operand.
        let keyword_matches =
            ["case", "coalesce", "nullif", "greatest", "least"].map(|entry| text.contains(entry));
        let get_value = |outcome: &Outcome| outcome.clone().ok().map(|outcome| outcome.1);
        if typed_outcome.as_ref().ok() != expected.as_ref().ok()
            || (get_value(&untyped_outcome) != get_value(&expected)
                && !keyword_matches.contains(&true))
        {
            let row: Vec<_> = row.iter().map(Value::to_string).collect();
            differences.push(format!(
                "{text}\n  PostgreSQL {expected:?}\n  typed {typed_outcome:?}\n  untyped {untyped_outcome:?}\n  on {row:?}"
            ));
        }
        expected.is_ok()
    }
}

fn evaluate(
    text: &str,
    row: &[Value],
    time_zone: Option<Tz>,
    declare_type: fn(Type) -> Type,
) -> Outcome {
    let columns: Columns =
        FIELDS.iter().map(|entry| Column::new(entry.0, declare_type(entry.1))).collect();
    let environment = Environment { params: &Params::new(), time_zone };
    let outcome = environment.compile(text, &columns).and_then(|expression| {
        let (kind, value) = (expression.kind(), expression.evaluate(row)?);
        assert!(value.is_null() || kind == Type::Any || value.kind() == kind, "{text}");
        Ok((kind, (!value.is_null()).then(|| expression.format_value(&value)).transpose()?))
    });
    outcome.map_err(|error| error.to_string())
}

fn to_text(value: &Value) -> Option<String> {
    (!value.is_null()).then(|| value.to_string())
}

fn split_entries(list: &str) -> Vec<&str> {
    list.trim().lines().flat_map(|line| line.trim().split(" ; ")).collect()
}

fn generate_expression(random: &mut StdRng, type_symbol: char, depth: u32) -> String {
    let (_, leaves, rules) = GRAMMAR.iter().find(|entry| entry.0 == type_symbol).unwrap();
    let choices = split_entries(if depth == 0 { leaves } else { rules });
    let mut segments = choices.choose(random).unwrap().split('{');
    let mut text = segments.next().unwrap().to_owned();
    for segment in segments {
        let depth = random.random_range(0..depth);
        text += &generate_expression(random, segment.chars().next().unwrap(), depth);
        text += &segment[2..];
    }
    format!("({text})")
}

fn generate_value(random: &mut StdRng, kind: Type) -> Value {
    let max_magnitude = 10i64.pow(random.random_range(0..12));
    let number = random.random_range(-max_magnitude..=max_magnitude);
    let seconds = random.random_range(0..5_000_000_000);
    let instant =
        chrono::DateTime::from_timestamp(seconds, random.random_range(0..4) * 250_000_000);
    let letters = ['a', 'a', 'b', 'A', ' ', '%', '_', 'é', 'ß', '한'];
    match kind {
        _ if random.random_ratio(1, 12) => Value::Null,
        Type::Integer => number.into(),
        Type::Decimal | Type::Float => {
            Value::parse(&format!("{number}e-{}", random.random_range(0..9)), kind).unwrap()
        }
        Type::Text => {
            let length = random.random_range(0..6);
            (0..length).map(|_| letters.choose(random).unwrap()).collect::<String>().into()
        }
        Type::Bool => random.random::<bool>().into(),
        _ => Value::from(instant).convert(kind).unwrap(),
    }
}

#[tokio::test]
async fn listed_expressions_agree_with_postgresql() {
    let mut postgres = PostgresOracle::connect().await;
    let row: Vec<_> = FIELDS.iter().map(|entry| Value::parse(entry.2, entry.1).unwrap()).collect();
    let mut differences = Vec::new();
    for (list, is_valid) in [(VALID_EXPRESSIONS, true), (INVALID_EXPRESSIONS, false)] {
        for text in split_entries(list) {
            if postgres.compare_evaluations(text, &row, &mut differences).await != is_valid {
                differences.push(format!("{text} is in the wrong list"));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
async fn expressions_in_a_time_zone_agree_with_postgresql() {
    let mut postgres = PostgresOracle::connect().await;
    let mut row: Vec<_> =
        FIELDS.iter().map(|entry| Value::parse(entry.2, entry.1).unwrap()).collect();
    let date_index = FIELDS.iter().position(|field| field.0 == "d").unwrap();
    let mut differences = Vec::new();
    for &(zone, date) in OFFSET_CHANGES {
        postgres.set_time_zone(zone).await;
        let midnight = date.parse::<chrono::NaiveDate>().unwrap().and_time(chrono::NaiveTime::MIN);
        // Interpreted either as local time or as UTC, these times fall in the hour that the offset change skips or
        // repeats, or one day before it.
        for minutes in [-1140, -1020, -555, -525, 10, 90, 150, 270, 330, 390] {
            let local_time = midnight + chrono::TimeDelta::minutes(minutes);
            row[date_index..][..3].clone_from_slice(&[
                local_time.date().into(),
                local_time.into(),
                local_time.and_utc().into(),
            ]);
            for text in split_entries(TIME_ZONE_EXPRESSIONS) {
                assert!(postgres.compare_evaluations(text, &row, &mut differences).await, "{text}");
            }
        }
    }
    assert!(differences.is_empty(), "{} differ:\n{}", differences.len(), differences.join("\n"));
}

#[tokio::test]
async fn random_expressions_agree_with_postgresql() {
    let mut postgres = PostgresOracle::connect().await;
    let mut random = StdRng::seed_from_u64(1);
    let (mut differences, mut valid_count) = (Vec::new(), 0);
    for type_symbol in "nnnifsbdt".chars().cycle().take(RANDOM_CASE_COUNT) {
        let text = generate_expression(&mut random, type_symbol, 3);
        let row: Vec<_> = FIELDS.iter().map(|entry| generate_value(&mut random, entry.1)).collect();
        valid_count +=
            usize::from(postgres.compare_evaluations(&text, &row, &mut differences).await);
    }
    assert!(differences.is_empty(), "{} differ:\n{}", differences.len(), differences.join("\n"));
    assert!(valid_count > RANDOM_CASE_COUNT * 3 / 4, "only {valid_count} had a value");
}
