use chunkline_core::item::Type;

use super::archives::compress_gzip;
use super::*;

const BASELINE_JSON_LINES: &str = r#"{"id":1,"name":"Kim, \"J\"","zip":"01234","amount":1234.50,"day":"2026-03-25"}
{"day":"2026-12-31","amount":"-0.10","ID ":2,"name":"\uc774\n서연"}
"#;

fn create_jsonl_file(content: impl AsRef<[u8]>) -> TestFile {
    TestFile::with_name("in.jsonl", content)
}

#[tokio::test]
async fn json_lines_give_the_rows_of_the_baseline_table() {
    for file in [
        create_jsonl_file(BASELINE_JSON_LINES),
        create_jsonl_file(format!(
            "\u{feff}\n{}",
            BASELINE_JSON_LINES.replace('\n', " \r\n\r\n").trim_end()
        )),
        create_jsonl_file(encode_utf16(
            &format!("\u{feff}{BASELINE_JSON_LINES}"),
            u16::to_le_bytes,
        )),
        TestFile::with_name("in.ndjson.gz", compress_gzip(BASELINE_JSON_LINES)),
    ] {
        assert_eq!(file.read_rows(TYPES_SETTING).await, BASELINE_ROWS);
    }
}

#[tokio::test]
async fn a_column_has_the_type_of_its_values_and_full_precision() {
    let file = create_jsonl_file(concat!(
        r#"{"n":1,"d":1,"b":true,"j":{"x": [1.10]},"t":"","m":1,"z":null}"#,
        "\n",
        r#"{"n":null,"d":12345678901234567890.123456789,"b":false,"j":"a","t":" 01","m":"x"}"#,
    ));
    let kinds =
        file.open("").await.unwrap().columns().iter().map(|column| column.kind).collect_vec();
    use Type::*;
    assert_eq!(kinds, [Integer, Decimal, Bool, Json, Text, Text, Text]);
    assert_eq!(
        file.read_rows("").await,
        [
            r#"1|1|true|{"x": [1.10]}||1|null"#,
            r#"null|12345678901234567890.123456789|false|"a"| 01|x|null"#
        ]
    );
}

#[tokio::test]
async fn a_json_number_is_unambiguous_and_a_numeric_string_may_be_ambiguous() {
    let file =
        create_jsonl_file("{\"n\":1.234,\"i\":1e3}\n{\"n\":\"1,234\",\"i\":2.0}\n{\"i\":2.5}");
    let types = "types = { n = 'decimal', i = 'integer' }";
    let rows = file.read_rows(&format!("{types}\ndecimal_mark = ','")).await;
    assert_eq!(rows[..2], ["1.234|1000", "1.234|2"]);
    assert_contains_all(&rows[2], &["column `i`", "would be rounded"]);
    assert_contains_all(&file.read_rows(types).await[1], &["column `n`", "decimal_mark"]);
}

#[tokio::test]
async fn a_key_that_appears_only_on_the_last_line_is_a_column() {
    let file =
        create_jsonl_file(format!("{}{{\"id\":2,\"late\":\"x\"}}", "{\"id\":1}\n".repeat(5_000)));
    assert_eq!(file.read_rows("").await[4_999..], ["1|null", "2|x"]);
    assert_eq!(file.read_rows("columns.note = 'late'").await[5_000], "x");
    assert_contains_all(
        &file.get_open_error("types.lat = 'text'").await,
        &["no line has the key", "`late`"],
    );
}

#[tokio::test]
async fn keys_that_differ_in_case_are_two_columns_if_a_line_has_both() {
    let rows = create_jsonl_file("{\"b\":1}\n{\"B\":2}\n{\"b\":3,\"B\":4}\n").read_rows("").await;
    assert_eq!(rows, ["1|null", "null|2", "3|4"]);
}

#[tokio::test]
async fn an_invalid_line_fails_only_its_item_and_fixing_it_changes_no_other_digest() {
    let create_with_line =
        |line: &str| create_jsonl_file(format!("{line}\n\n{{\"a\":1,\"b\":\"x\"}}\n"));
    let fixed_items = create_with_line(r#"{"new":1,"b":"y","a":2}"#).read_items("").await;
    for (line, expected) in [
        (r#"{"a":2,"b":"#, "not valid JSON"),
        (r#"{"a":2}{"a":3}"#, "trailing characters at byte 8"),
        ("12", "not a JSON object"),
        (r#"{"a":2,"a":3}"#, "the key `a` occurs twice"),
        (r#"{"b":"\ud800"}"#, "column `b`"),
    ] {
        let items = create_with_line(line).read_items("").await;
        assert_eq!(format_line_numbers(&items), "1 3");
        assert_contains_all(items[0].row.as_ref().unwrap_err(), &[expected]);
        assert!(items[1].row.is_ok() && items[1].digest == fixed_items[1].digest);
    }
}

#[tokio::test]
async fn other_formats_are_rejected_and_an_empty_file_is_accepted() {
    for content in ["[\n{\"a\":1},\n{\"a\":2}\n]", "{\n\"a\":\n{\"b\":1}\n}", "a,b\n1,2\n"] {
        assert_contains_all(
            &create_jsonl_file(content).get_open_error("").await,
            &["line 1", "one whole object on each"],
        );
    }
    assert_eq!(create_jsonl_file("").read_items(TYPES_SETTING).await, []);
}
