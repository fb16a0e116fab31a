//! Invalid lines, files and settings.

use super::*;

#[tokio::test]
async fn an_invalid_line_fails_only_its_item() {
    for (line, expected) in [
        ("2,Lee", "the header has 3 fields and this line 2; add the rest, from `note`"),
        ("2,Lee, J,b", "the header has 3 fields and this line 4"),
        ("2,Lee, J,", "the header has 3 fields and this line 4"),
        ("2,\"Al\" Lee,b", "closing quote"),
        ("two,Lee,b", "column `id`: \"two\" is not"),
    ] {
        let file = TestFile::new(format!("id,name,note\n1,Kim,5\" nail\n{line}\n3,Park,c\n"));
        let rows = file.read_rows("types.id = 'integer'").await;
        assert_eq!([&rows[0], &rows[2]], ["1|Kim|5\" nail", "3|Park|c"]);
        assert_contains_all(&rows[1], &[expected]);
    }
    let rows = TestFile::new("a,,b\n1,,2\n3,x,4\n").read_rows("").await;
    assert_eq!(rows[0], "1|2");
    assert_contains_all(&rows[1], &["column 2 has a value but no name", "`columns`"]);
}

#[tokio::test]
async fn a_stray_quote_never_silently_merges_later_lines() {
    for remaining_lines in [
        "2,\"Lee,b\n3,Park,c\n",
        "2,Lee,\"b\n3,Park,c",
        "2,\"Lee,b\n3,\"Park\",c\n",
        "2,\"Lee,b\n3,Park,5\"\n",
        "2,\",b\n3,\",c\n",
    ] {
        let error = TestFile::new(format!("id,name,note\n1,Kim,a\n{remaining_lines}"))
            .get_open_error("")
            .await;
        assert_contains_all(&error, &["in.csv, line 3: a quote", "double each quote"]);
    }
    let file = TestFile::new("id,address\n1,\"Seoul\nJongno, 3\"\n");
    assert_contains_all(&file.get_open_error("").await, &["multiline = true"]);
    assert_eq!(file.read_rows("multiline = true").await, ["1|Seoul\nJongno, 3"]);
}

#[tokio::test]
async fn a_file_level_error_is_reported_with_its_line() {
    let invalid_utf8_at_end = [generate_id_csv(30_000).as_bytes(), b"\xb0\xa1\n"].concat();
    for (content, expected) in [
        (invalid_utf8_at_end, ["line 30002", "encoding = \"cp949\""]),
        (b"a,b\n1,\xed\x95".to_vec(), ["line 2", "not valid UTF-8"]),
        (encode_utf16("a,b\n1,2\n", u16::to_le_bytes), ["line 1", "utf-16le"]),
        (Vec::new(), ["line 1", "no header"]),
        ("1,Kim\n2,Lee\n".into(), ["line 1", "header_line = 1"]),
        ("\na,b, a\n1,2,3\n".into(), ["line 2", "two columns are named `a`"]),
        (format!("a,b\n1,{}\n", "x".repeat(8 << 20)).into(), ["line 2", "8 MiB"]),
        (format!("a,b\n1,2\n{}\n", "x,".repeat(20_000)).into(), ["line 3", "16384 fields"]),
    ] {
        assert_contains_all(&TestFile::new(content).get_open_error("").await, &expected);
    }
    for (name, content, expected) in [
        ("in.xls", &b"a\n"[..], "save it as .xlsx or CSV"),
        ("in.json", b"[]", ".jsonl"),
        ("in.pdf", b"a\n", "does not end in .csv"),
        ("in.xlsx", b"a\n", "not a valid xlsx workbook"),
        ("in.csv.gz", b"a,b\n1,2\n3,4\n", "not gzip"),
        ("in.csv", b"\x1f\x8b\x08", "add .gz"),
        ("in.csv", b"PK\x03\x04", "name it .xlsx"),
    ] {
        assert_contains_all(
            &TestFile::with_name(name, content).get_open_error("").await,
            &[name, expected],
        );
    }
    let deleted_file = TestFile::new("");
    fs::remove_file(&deleted_file.path).unwrap();
    assert_contains_all(
        &deleted_file.get_open_error("").await,
        &["job.toml, line 7: cannot read", "in.csv"],
    );
}

#[tokio::test]
async fn an_invalid_setting_error_has_the_line_number_and_a_suggestion() {
    let file = TestFile::new("id,amount,x,x\n1,2,3,4\n");
    for (setting, hint) in [
        ("columns = { n = 'id', a = 'amuont' }", "did you mean `amount`?"),
        ("columns = { x = 'x' }", "in.csv, line 1: `x` matches more than one column"),
        ("columns = {}", "remove `columns`"),
        ("types.amont = 'date'\ncolumns.amount = 'amount'", "did you mean `amount`?"),
        ("types.id = 'interger'", "did you mean `integer`?"),
        ("encoding = 'cp-949'", "did you mean `cp949`?"),
        ("distnict = true", "did you mean `distinct`?"),
    ] {
        assert_contains_all(&file.get_open_error(setting).await, &["job.toml, line 8", hint]);
    }
}
