//! Parsing of the fields of delimited text.

use super::*;

/// Parses `text` as the only value in a column of type `kind`. Returns the formatted value or the error message.
async fn parse_value(delimiter: char, kind: &str, setting: &str, text: &str) -> String {
    let file = TestFile::new(format!("v{delimiter}other\n\"{text}\"{delimiter}x\n"));
    let settings = format!("columns.v = 'v'\ntypes.v = '{kind}'\n{setting}");
    file.read_rows(&settings).await.remove(0)
}

#[tokio::test]
async fn an_empty_field_is_null_and_text_keeps_its_spaces() {
    let items = TestFile::new("a,b,c,n\n,\"\", x , \n").read_items("types.n = 'integer'").await;
    assert_eq!(items[0].row, Ok(vec![Value::Null, "".into(), " x ".into(), Value::Null]));
}

#[tokio::test]
async fn empty_quotes_are_an_empty_string_unless_fields_are_always_quoted() {
    for (content, expected) in [
        ("\u{feff}a,b,\"n\"\r\nx,\"\",\r\n", "x||null"),
        ("a,b,n\nx,\"\",\"\"\n", "x||null"),
        ("\"a, b\",b,n\n\"x,y\",\"\",\"\"\n", "x,y||null"),
        ("\"a\",\"b\",\"n\"\n\"x\",\"\",1\n", "x|null|1"),
        ("a,b,n\n\"x\",\"\",\"1\"\n", "x|null|1"),
    ] {
        assert_eq!(
            TestFile::new(content).read_rows("types.n = 'integer'").await,
            [expected],
            "{content}"
        );
    }
}

#[tokio::test]
async fn unambiguous_numbers_are_parsed_exactly() {
    for (delimiter, kind, setting, text, expected) in [
        (',', "decimal", "", "1,234.50", "1234.50"),
        (',', "decimal", "", "1.234", "1.234"),
        (',', "decimal", "", "-1,234,567", "-1234567"),
        (',', "decimal", "", "12,34,567.8", "1234567.8"),
        (',', "decimal", "", "0,125", "0.125"),
        (',', "decimal", "", "−1'234.5", "-1234.5"),
        (',', "integer", "", "1,234", "1234"),
        (',', "integer", "", "12.0", "12"),
        (';', "decimal", "", "1.234,50", "1234.50"),
        (';', "decimal", "", "1\u{202f}234,5", "1234.5"),
        (';', "decimal", "", "1,234", "1.234"),
        (';', "decimal", "", "12.50", "12.50"),
        (';', "float", "", "1,5E+03", "1500"),
        (',', "decimal", "decimal_mark = '.'", "1,234", "1234"),
        (',', "decimal", "decimal_mark = ','", "1,234", "1.234"),
        (';', "decimal", "decimal_mark = '.'", "1.234", "1.234"),
        (';', "integer", "decimal_mark = ','", "1.234", "1234"),
    ] {
        assert_eq!(parse_value(delimiter, kind, setting, text).await, expected, "{text}");
    }
}

#[tokio::test]
async fn unambiguous_dates_are_parsed() {
    for text in [
        "2026.03.25",
        "2026. 3. 25.",
        "2026/3/25",
        "20260325",
        "25 Mar 2026",
        "25-MAR-2026",
        "March 25, 2026",
        "2026년 3월 25일",
        "25.03.2026",
        "3/25/2026",
        "2026-03-25 00:00:00",
    ] {
        assert_eq!(parse_value(',', "date", "", text).await, "2026-03-25", "{text}");
    }
    for (kind, setting, text, expected) in [
        ("date", "", "June 5 2026", "2026-06-05"),
        ("date", "date_order = 'dmy'", "03/04/2026", "2026-04-03"),
        ("date", "date_order = 'mdy'", "03/04/2026", "2026-03-04"),
        ("date", "date_system = 1900", "46106", "2026-03-25"),
        ("timestamp", "date_system = 1904", "44644,75", "2026-03-25 18:00:00"),
        ("time", "", "12:05 AM", "00:05:00"),
        ("timestamp", "", "3/25/2026 2:30:15 PM", "2026-03-25 14:30:15"),
        ("timestamptz", "", "2026/03/25 9:30+09:00", "2026-03-25 00:30:00+00"),
        ("timestamptz", "time_zone = 'Asia/Seoul'", "2026-03-25T09:30", "2026-03-25 00:30:00+00"),
    ] {
        assert_eq!(parse_value(',', kind, setting, text).await, expected, "{text}");
    }
}

#[tokio::test]
async fn an_ambiguous_or_invalid_value_fails_its_item_with_a_hint() {
    for (delimiter, kind, setting, text, hint) in [
        (',', "decimal", "", "1,234", "decimal_mark"),
        (';', "decimal", "", "1.234", "decimal_mark"),
        (';', "integer", "", "1,000", "decimal_mark"),
        (';', "decimal", "decimal_mark = ','", "12.5", "decimal_mark"),
        (',', "decimal", "", "1,2,3", "not a number"),
        (',', "decimal", "", "12 34", "not a number"),
        (',', "decimal", "", "-", "not a number"),
        (',', "integer", "", "1.5", "integer"),
        (',', "integer", "", "1.23457E+11", "integer"),
        (',', "date", "", "03/04/2026", "date_order"),
        (',', "date", "date_order = 'mdy'", "25/03/2026", "2026-03-25"),
        (',', "date", "", "46106", "`date_system = 1900` if it is 2026-03-25"),
        (',', "date", "", "25/03/26", "2026-03-25"),
        (',', "date", "", "2026-03-25 14:30", "not a date"),
        (',', "timestamptz", "", "2026-03-25 14:30", "time_zone"),
        (',', "timestamptz", "time_zone = 'Europe/Berlin'", "2026-10-25 02:30", "offset"),
    ] {
        assert_contains_all(
            &parse_value(delimiter, kind, setting, text).await,
            &["column `v`", text, hint],
        );
    }
}

#[tokio::test]
async fn special_postgresql_values_are_accepted_only_from_an_export() {
    for (kind, text) in [
        ("decimal", "NaN"),
        ("decimal", "-Infinity"),
        ("date", "infinity"),
        ("timestamptz", "-infinity"),
        ("time", "24:00:00"),
    ] {
        let (row, mut export) =
            (vec![Value::Other(text.into())], crate::csv::format_header(&["v"], ','));
        crate::csv::append_row(&row, ',', &mut export);
        let items = TestFile::new(export).read_items(&format!("types.v = '{kind}'")).await;
        assert_eq!(items[0].row, Ok(row));
        assert_contains_all(&parse_value(',', kind, "", text).await, &["column `v`", text]);
    }
}

#[tokio::test]
async fn the_conventional_decimal_mark_is_not_used_if_a_number_contradicts_it() {
    for content in ["v;w\n1,234;x\n12.5;x\n", "v\tw\n1.234\tx\n12,5\tx\n"] {
        let rows = TestFile::new(content).read_rows("types.v = 'decimal'").await;
        assert_contains_all(&rows[0], &["ambiguous", "decimal_mark"]);
        assert_eq!(rows[1], "12.5|x");
    }
}

#[tokio::test]
async fn the_decimal_mark_is_inferred_from_thousands_separators() {
    for content in [
        "v,w\n\"2,500\",x\n\"1,234.50\",x\n",
        "v;w\n2.500;x\n1.234,50;x\n",
        "v\tw\n2.500\tx\n1.234,50\tx\n",
    ] {
        assert_eq!(
            TestFile::new(content).read_rows("types.v = 'decimal'").await,
            ["2500|x", "1234.50|x"]
        );
    }
}

#[tokio::test]
async fn decimal_mark_inference_includes_the_last_line() {
    for (last_value, expected_first_value) in
        [("12,5", "2.500"), ("1,234.50", "2500"), ("12.5", "ambiguous")]
    {
        let file = TestFile::new(format!("v;w\n{}{last_value};y\n", "2,500;x\n".repeat(1_000)));
        assert_contains_all(
            &file.read_rows("types.v = 'decimal'\ndistinct = true").await[0],
            &[expected_first_value],
        );
    }
}

#[tokio::test]
async fn a_space_after_every_delimiter_is_not_part_of_the_text() {
    let rows =
        TestFile::new("id, name, zip\n1, Kim, 01234\n2, , 5\n3, \"Lee\", 6\n").read_rows("").await;
    assert_eq!(rows[..2], ["1|Kim|01234", "2|null|5"]);
    assert_contains_all(&rows[2], &["column `name`", "before the opening quote"]);
}
