//! Detection of the records and columns of delimited text, in any encoding and layout.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

#[tokio::test]
async fn line_endings_and_encodings_change_neither_items_nor_fingerprint() {
    let baseline_file = TestFile::new(BASELINE_CSV);
    assert_eq!(baseline_file.read_rows(TYPES_SETTING).await, BASELINE_ROWS);
    let fingerprint = baseline_file.open(TYPES_SETTING).await.unwrap().fingerprint();
    let csv_with_bom = format!("\u{feff}{BASELINE_CSV}");
    for (content, encoding) in [
        (BASELINE_CSV.replace('\n', "\r\n").into_bytes(), "utf-8"),
        (BASELINE_CSV.replace('\n', "\r").into_bytes(), "utf-8"),
        (BASELINE_CSV.trim_end().into(), "utf-8"),
        (csv_with_bom.clone().into_bytes(), "cp949"),
        (encode_utf16(&csv_with_bom, u16::to_le_bytes), "utf-8"),
        (encode_utf16(&csv_with_bom, u16::to_be_bytes), "utf-8"),
        (encoding_rs::EUC_KR.encode(BASELINE_CSV).0.into_owned(), "CP949"),
    ] {
        let (file, settings) =
            (TestFile::new(content), format!("{TYPES_SETTING}\nencoding='{encoding}'"));
        assert_eq!(file.read_items(&settings).await, baseline_file.read_items(TYPES_SETTING).await);
        assert_eq!(file.open(&settings).await.unwrap().fingerprint(), fingerprint);
    }
}

#[tokio::test]
async fn a_table_gives_the_same_rows_in_any_layout() {
    let replace_delimiter = |delimiter: &str| {
        BASELINE_CSV.replace(',', delimiter).replace(&format!("Kim{delimiter}"), "Kim,")
    };
    let padded_csv = BASELINE_CSV.replace("25\n", "25,,\n").replace("31\n", "31,,\n");
    for content in [
        replace_delimiter(";"),
        replace_delimiter("\t"),
        replace_delimiter("|"),
        format!("sep=^\n{}", replace_delimiter("^")),
        format!("Orders, March\n\n{}", replace_delimiter(";")),
        format!("Orders,,,,\nPrinted:,2026-04-01,,,\n,,,,\n{BASELINE_CSV}"),
        format!(
            ",,Orders\n,,{}",
            BASELINE_CSV.replace("day\n", "day\n,,").replace("25\n", "25\n,,")
        ),
        format!("\n \n{}\n,,,,\n\"\",\n", BASELINE_CSV.replace("25\n", "25\n\n,,,,\n")),
        BASELINE_CSV.replace("id,name,zip,amount", " ID ,Name,\"zip\n\",AMOUNT\u{a0}"),
        BASELINE_CSV.replace("day\n", "day,,\n"),
        padded_csv.replace("day\n", "day,,\n"),
        padded_csv,
    ] {
        for settings in [TYPES_SETTING, ""] {
            assert_eq!(
                TestFile::new(&content).read_rows(settings).await,
                BASELINE_ROWS,
                "{content}"
            );
        }
    }
}

#[tokio::test]
async fn decimal_commas_are_not_detected_as_delimiters() {
    let file = TestFile::new("a;b\n1,5;2,25\n3,5;4,0\n");
    assert_eq!(file.read_rows("").await, ["1,5|2,25", "3,5|4,0"]);
    assert_eq!(file.read_rows("types.b = 'decimal'").await, ["1,5|2.25", "3,5|4.0"]);
    assert_eq!(TestFile::new("a\n1,5\n2,5\n").read_rows("types.a = 'float'").await, ["1.5", "2.5"]);
}

#[tokio::test]
async fn a_key_is_the_line_on_which_its_record_starts() {
    for line_ending in ["\n", "\r\n", "\r"] {
        let content = "Title\n\na,b\n1,x\n\n\n2,\"y\n\nz\"\n,\n3,w".replace('\n', line_ending);
        assert_eq!(format_line_numbers(&TestFile::new(content).read_items("").await), "4 7 11");
    }
}

#[tokio::test]
async fn any_quoted_text_round_trips_across_buffer_boundaries() {
    let mut rng = StdRng::seed_from_u64(7);
    let characters = ['a', '한', '😀', '"', ',', ';', '\n', ' '];
    let (mut content, mut line, mut expected) = ("id,text\n".to_owned(), 2, Vec::new());
    for id in 0..10_000 {
        let length = rng.random_range(1..20);
        let text: String = (0..length).map(|_| characters[rng.random_range(0..8)]).collect();
        content += &format!("{id},\"{}\"\n", text.replace('"', "\"\""));
        expected.push((Key::from(line), Ok(vec![id.to_string().into(), text.clone().into()])));
        line += 1 + text.matches('\n').count() as i64;
    }
    let content = content.replace('\n', "\r\n");
    for bytes in
        [encode_utf16(&format!("\u{feff}{content}"), u16::to_le_bytes), content.into_bytes()]
    {
        let items = TestFile::new(bytes).read_items("multiline = true").await;
        assert!(items.into_iter().map(|item| (item.key, item.row)).eq(expected.clone()));
    }
}

#[tokio::test]
async fn columns_are_selected_renamed_and_typed_in_the_order_given() {
    let file = TestFile::new("격자  X,x,x,격자 Y,\n60,a,b,127,a note\n");
    let settings = "columns = { ny = '격자 y', nx = '격자 X' }\ntypes.NX = 'integer'";
    let source = file.open(settings).await.unwrap();
    assert_eq!(source.columns().names().collect_vec(), ["ny", "nx"]);
    assert_eq!(read_source(&*source, &FULL_RANGE).await[0].row, Ok(vec!["127".into(), 60.into()]));
}

#[tokio::test]
async fn line_breaks_in_quotes_are_kept_unless_they_may_have_been_converted() {
    let compute_fingerprint = async |file: &TestFile| file.open("").await.unwrap().fingerprint();
    let mut fingerprints = Vec::new();
    for (header, line_ending, expected) in [
        ("\u{feff}text,\"id\"", "\r\n", "a\r\nb\rc\nd"),
        ("text,id", "\n", "a\r\nb\rc\nd"),
        ("\u{feff}text,id", "\r\n", "a\nb\rc\nd"),
        ("text,id", "\r", "a\r\nb\nc\nd"),
    ] {
        let file = TestFile::new(format!(
            "{header}{line_ending}\"a\r\nb\rc\nd\",1{line_ending}e,2{line_ending}"
        ));
        assert_eq!(file.read_rows("").await, [format!("{expected}|1"), "e|2".to_owned()]);
        assert_eq!(format_line_numbers(&file.read_items("").await), "2 6");
        fingerprints.push(compute_fingerprint(&file).await);
    }
    assert!(fingerprints.iter().all_equal());
}

#[tokio::test]
async fn header_line_determines_where_the_table_starts() {
    let file = TestFile::new("Sales,by city\ncity,2026\nSeoul,7\n");
    assert_eq!(file.read_rows("header_line = 2").await, ["Seoul|7"]);
    assert_contains_all(&file.get_open_error("header_line = 9").await, &["line 9", "no header"]);
    assert_eq!(TestFile::new("id,name\n").read_rows("").await, [""; 0]);
}
