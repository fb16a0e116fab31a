//! The settings `format`, `delimiter`, `quote`, `escape` and `null_values`.

use super::*;

#[tokio::test]
async fn format_and_delimiter_override_the_extension() {
    for (name, content, settings) in [
        ("in.dat", "id\tname\n1\ta,b\n", "format = 'tsv'"),
        ("in.json", r#"{"id": 1, "name": "a,b"}"#, "format = 'jsonl'"),
        ("in.tsv", "id,name\n1,\"a,b\"\n", "format = 'csv'"),
        ("in.tsv", "id;name\n1;a,b\n", "delimiter = ';'"),
        ("in.csv", "id\u{1f}name\n1\u{1f}a,b\n", r#"delimiter = "\u001f""#),
        ("in.csv", "id\tname\n1\ta,b\n", r"delimiter = '\t'"),
    ] {
        assert_eq!(
            TestFile::with_name(name, content).read_rows(settings).await,
            ["1|a,b"],
            "{settings}"
        );
    }
    let mislabelled_file = TestFile::with_name("in.tsv", "id,name\n1,a\n");
    assert_contains_all(
        &mislabelled_file.get_open_error("").await,
        &["line 1", "no tab", "`delimiter`"],
    );
}

#[tokio::test]
async fn quotes_in_a_tab_separated_file_are_literal_unless_quoting_is_detected() {
    for (content, expected) in [
        ("id\tname\n1\t\"Up\"\n2\t\"Ran\" uncut\n", ["1|\"Up\"", "2|\"Ran\" uncut"]),
        ("id\tname\n1\t\"Up\"\n2\t12\" single\n", ["1|\"Up\"", "2|12\" single"]),
        ("id\tname\n1\t\"Up\n2\tRan\n", ["1|\"Up", "2|Ran"]),
        ("id\tname\n1\t\"Up, 2\"\n2\t\"12\"\" single\"\n", ["1|Up, 2", "2|12\" single"]),
        ("id\tname\n1\t\"Up\"\n2\t\"a\nb\"\n", ["1|Up", "2|a\nb"]),
        ("\"id\"\t\"name\"\n1\t\"Up\"\n2\t\"Ran\"\n", ["1|Up", "2|Ran"]),
    ] {
        for name in ["in.tsv", "in.txt"] {
            assert_eq!(
                TestFile::with_name(name, content).read_rows("").await,
                expected,
                "{content}"
            );
        }
    }
    let ambiguous_file = TestFile::with_name("in.tsv", format!("{}\"Up\"\n", generate_id_csv(300)));
    assert_contains_all(
        &ambiguous_file.get_open_error("").await,
        &["line 302", "quote = false", "quote = true"],
    );
    assert_eq!(ambiguous_file.read_rows("quote = false").await[300], "\"Up\"");
    assert_eq!(ambiguous_file.read_rows("quote = true").await[300], "Up");
    for content in ["name\n\"Up\nRan\n12\"\n", "id\tname\n1\t\"Up\n2\t12\"\n"] {
        let file = TestFile::with_name("in.tsv", content);
        assert_contains_all(&file.get_open_error("").await, &["line 2", "quote = false"]);
        assert_eq!(file.read_items("multiline = true").await.len(), 1);
    }
}

#[tokio::test]
async fn quote_and_escape_choose_how_a_field_is_enclosed() {
    for (line, settings, expected) in [
        (r#"1,"a" b"#, "quote = false", r#"1|"a" b"#),
        (r#"1,'a, ''b'' "c"'"#, r#"quote = "'""#, r#"1|a, 'b' "c""#),
        (r#"1,"a, \"b\" \\ ""c""""#, r"escape = '\'", r#"1|a, "b" \ "c""#),
        (r#"1,"C:\temp""#, "", r"1|C:\temp"),
    ] {
        assert_eq!(
            TestFile::new(format!("id,name\n{line}\n")).read_rows(settings).await,
            [expected]
        );
    }
    let file = TestFile::new("id,name\n1,\"C:\\temp\"\n");
    assert_contains_all(
        &file.read_rows(r"escape = '\'").await[0],
        &["precedes an ordinary character"],
    );
}

#[tokio::test]
async fn null_values_are_null_unless_they_are_quoted_text() {
    let settings = "types.n = 'integer'\nnull_values = ['\\N', 'NA']";
    for (name, content, expected) in [
        ("in.tsv", "n\tnote\n\\N\t\\N\n1\tNAN\n", ["null|null", "1|NAN"]),
        ("in.csv", "n,note\n\"NA\",\"NA\"\n NA ,NA\n", ["null|NA", "null|null"]),
        ("in.csv", "\"n\",\"note\"\n\"1\",\"NA\"\n\"2\",\"na\"\n", ["1|null", "2|na"]),
        ("in.jsonl", "{\"n\":\"NA\",\"note\":\"NA\"}\n{\"n\":1}", ["null|null", "1|null"]),
    ] {
        assert_eq!(
            TestFile::with_name(name, content).read_rows(settings).await,
            expected,
            "{content}"
        );
    }
    let rows = TestFile::new("n\n\\N\n").read_rows("types.n = 'integer'").await;
    assert_contains_all(&rows[0], &[r"null_values = ['\N']"]);
}

#[tokio::test]
async fn an_invalid_or_contradictory_setting_is_rejected() {
    for (settings, expected) in [
        ("delimiter = '||'", "one ASCII symbol"),
        ("delimiter = '\"'", "must differ"),
        ("quote = ''", "true, false or one ASCII symbol"),
        ("escape = '\"'", "must differ"),
        ("escape = '\\'\nquote = false", "inside quotes"),
        ("header = false\nheader_line = 2", "remove `header_line`"),
        ("header = []", "name a column"),
        ("header = 1", "list of column names"),
        ("format = 'cvs'", "`csv`"),
    ] {
        assert_contains_all(
            &TestFile::new("id\n1\n").get_open_error(settings).await,
            &["job.toml, line 8", expected],
        );
    }
}
