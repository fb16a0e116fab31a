use std::io::{self, Read, Write};

use rust_xlsxwriter::{Format, Formula, Workbook, Worksheet};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::archives::compress_gzip;
use super::*;

/// The serial date of 25 March 2026 in the 1900 date system.
const SERIAL_DATE: f64 = 46_106.0;

fn build_workbook(write_cells: impl FnOnce(&mut Worksheet)) -> Vec<u8> {
    let mut workbook = Workbook::new();
    write_cells(workbook.add_worksheet());
    workbook.save_to_buffer().unwrap()
}

fn create_xlsx_file(content: impl AsRef<[u8]>) -> TestFile {
    TestFile::with_name("in.xlsx", content)
}

fn create_number_format(format_code: &str) -> Format {
    Format::new().set_num_format(format_code)
}

fn build_number_workbook(number: f64, format_code: &str) -> Vec<u8> {
    build_workbook(|sheet| {
        sheet
            .write(0, 0, "v")
            .unwrap()
            .write_with_format(1, 0, number, &create_number_format(format_code))
            .unwrap();
    })
}

/// Returns `workbook`, uncompressed, with `old` replaced by `new` in its XML.
fn replace_in_xml(workbook: Vec<u8>, old: &str, new: &str) -> Vec<u8> {
    let mut parts = ZipArchive::new(io::Cursor::new(workbook)).unwrap();
    let (mut writer, mut is_found) = (ZipWriter::new(io::Cursor::new(Vec::new())), false);
    for index in 0..parts.len() {
        let (mut part, mut xml) = (parts.by_index(index).unwrap(), String::new());
        part.read_to_string(&mut xml).unwrap();
        is_found |= xml.contains(old);
        let uncompressed_options =
            SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        writer.start_file(part.name().unwrap(), uncompressed_options).unwrap();
        writer.write_all(xml.replace(old, new).as_bytes()).unwrap();
    }
    assert!(is_found, "no part has {old}");
    writer.finish().unwrap().into_inner()
}

fn write_baseline_table(sheet: &mut Worksheet, first_row: u32, first_column: u16) {
    let (money_format, date_format) =
        (create_number_format("#,##0.00"), create_number_format("dd/mm/yy"));
    sheet.write_row(first_row, first_column, [" ID", "Name", "zip", "amount", "day"]).unwrap();
    sheet.write(first_row + 1, first_column, 1).unwrap();
    sheet.write_row(first_row + 1, first_column + 1, ["Kim, \"J\"", "01234"]).unwrap();
    sheet.write_with_format(first_row + 1, first_column + 3, 1234.5, &money_format).unwrap();
    sheet.write_with_format(first_row + 1, first_column + 4, SERIAL_DATE, &date_format).unwrap();
    sheet.write_blank(first_row + 2, first_column + 7, &money_format).unwrap();
    sheet
        .write_row(first_row + 3, first_column, ["2", "이\n서연", "", "-0.10", "2026.12.31"])
        .unwrap();
}

#[tokio::test]
async fn a_sheet_gives_the_rows_of_the_baseline_table_wherever_it_starts() {
    let titled_workbook = build_workbook(|sheet| {
        sheet.merge_range(0, 2, 0, 6, "Orders of March", &Format::new()).unwrap();
        write_baseline_table(sheet, 2, 2);
    });
    for (file, expected_line_numbers) in [
        (create_xlsx_file(build_workbook(|sheet| write_baseline_table(sheet, 0, 0))), "2 4"),
        (create_xlsx_file(&titled_workbook), "4 6"),
        (TestFile::with_name("in.xlsx.gz", compress_gzip(&titled_workbook)), "4 6"),
    ] {
        assert_eq!(file.read_rows(TYPES_SETTING).await, BASELINE_ROWS);
        assert_eq!(format_line_numbers(&file.read_items("").await), expected_line_numbers);
    }
}

#[tokio::test]
async fn a_number_cell_is_parsed_by_its_format_and_column_type() {
    for (number, format_code, kind, expected) in [
        (0.1 + 0.2, "General", "decimal", "0.3"),
        (0.1 + 0.2, "General", "float", "0.30000000000000004"),
        (4.35 * 100.0, "General", "integer", "435"),
        (12_345_678_901_234.56, "General", "decimal", "12345678901234.56"),
        (9_007_199_254_740_991.0, "General", "integer", "9007199254740991"),
        (1.234, "0.0", "decimal", "1.234"),
        (-12.0, "#,##0.00;(#,##0.00)", "decimal", "-12.00"),
        (12.0, "0.00", "integer", "12"),
        (0.5, "0.00%", "decimal", "0.5"),
        (1234.0, "@", "text", "1234"),
        (1234.0, "00000", "text", "01234"),
        (123_456.0, "00000", "text", "123456"),
        (12_345.0, "000\\-000", "text", "012-345"),
        (12_345.0, "000\\-000", "integer", "12345"),
        (SERIAL_DATE, "mm-dd-yy", "text", "2026-03-25"),
        (SERIAL_DATE, "General", "date", "2026-03-25"),
        (20_260_325.0, "General", "date", "2026-03-25"),
        (59.0, "yyyy-mm-dd", "date", "1900-02-28"),
        (SERIAL_DATE + 52_215.25 / 86_400.0, "d/m/yy h:mm", "timestamp", "2026-03-25 14:30:15.25"),
        (0.604_166_666_666_666_6, "h:mm", "time", "14:30:00"),
        (1.25, "[h]:mm", "text", "30:00:00"),
        (1.25, "[h]:mm", "float", "1.25"),
        (-0.1, "[h]:mm:ss", "decimal", "-0.1"),
        (2.0, "[mm]:ss", "integer", "2"),
        (0.5, "h:mm", "float", "0.5"),
        (0.5, "mm:ss.00", "text", "12:00:00"),
        (SERIAL_DATE, "m월 d일", "text", "2026-03-25"),
        (SERIAL_DATE, "[$-411]ggge\"年\"m\"月\"d\"日\"", "text", "2026-03-25"),
        (SERIAL_DATE, "yyyy-mm-ddThh:mm:ssZ", "text", "2026-03-25"),
        (SERIAL_DATE, "TT.MM.JJJJ", "text", "2026-03-25"),
    ] {
        let settings = format!("types.v = '{kind}'\ndecimal_mark = ','");
        assert_eq!(
            create_xlsx_file(build_number_workbook(number, format_code)).read_rows(&settings).await,
            [expected],
            "{format_code}"
        );
    }
}

#[tokio::test]
async fn a_number_cell_that_cannot_be_converted_losslessly_fails() {
    for (number, format_code, kind, expected) in [
        (12_345_678_901_234_567_890.0, "0", "text", "store it as text"),
        (1.5, "0", "integer", "would be rounded"),
        (2026.0, "General", "date", "not a date"),
        (60.0, "yyyy-mm-dd", "date", "is none"),
        (-1.0, "yyyy-mm-dd", "date", "is none"),
        (SERIAL_DATE + 0.5, "yyyy-mm-dd", "date", "not a date"),
        (SERIAL_DATE + 0.5, "d/m/yy h:mm", "timestamptz", "time_zone"),
    ] {
        let rows = create_xlsx_file(build_number_workbook(number, format_code))
            .read_rows(&format!("types.v = '{kind}'"))
            .await;
        assert_contains_all(&rows[0], &["column `v`", expected]);
    }
}

#[tokio::test]
async fn a_non_date_format_that_contains_date_letters_is_read_as_a_number() {
    let general_codes =
        ["G/표준", "G/표준\"원\"", "G/標準", "G/通用格式", "Standard", "Estándar", "Geral"];
    for format_code in
        general_codes.into_iter().chain(["[Red]Standaard", "0 kg", "#,##0 USD", "0.0 m"])
    {
        for (number, expected) in [(45_000.5, "45000.5"), (0.5, "0.5"), (-1.5, "-1.5")] {
            assert_eq!(
                create_xlsx_file(build_number_workbook(number, format_code)).read_rows("").await,
                [expected],
                "{format_code}"
            );
        }
    }
}

#[tokio::test]
async fn a_built_in_east_asian_date_format_gives_a_date() {
    let workbook = replace_in_xml(
        build_number_workbook(SERIAL_DATE, "0.000"),
        "<xf numFmtId=\"164\"",
        "<xf numFmtId=\"31\"",
    );
    assert_eq!(create_xlsx_file(workbook).read_rows("").await, ["2026-03-25"]);
}

#[tokio::test]
async fn an_extension_list_in_a_cell_is_ignored() {
    let workbook = build_workbook(|sheet| write_baseline_table(sheet, 0, 0));
    let expected = create_xlsx_file(&workbook).read_items(TYPES_SETTING).await;
    for extension in ["<extLst/>", "<extLst><ext uri='a'><v>9</v></ext></extLst>\n"] {
        let extended_workbook =
            replace_in_xml(workbook.clone(), "</v></c>", &format!("</v>{extension}</c>"));
        assert_eq!(create_xlsx_file(extended_workbook).read_items(TYPES_SETTING).await, expected);
    }
}

#[tokio::test]
async fn a_sheet_of_text_needs_a_bold_header_or_a_setting() {
    let create_file = |first_row_format: Format| {
        create_xlsx_file(build_workbook(|sheet| {
            sheet.write_row_with_format(0, 0, ["Ort", "Lage"], &first_row_format).unwrap();
            sheet.write_row(1, 0, ["Graz"]).unwrap().write_row(2, 0, ["Linz", "NA"]).unwrap();
        }))
    };
    assert_eq!(create_file(Format::new().set_bold()).read_rows("").await, ["Graz|null", "Linz|NA"]);
    let plain_file = create_file(Format::new());
    assert_contains_all(&plain_file.get_open_error("").await, &["line 1", "header = false"]);
    for header in ["false", "['a', 'b']"] {
        let rows = plain_file.read_rows(&format!("header = {header}\nnull_values = 'NA'")).await;
        assert_eq!(rows, ["Ort|Lage", "Graz|null", "Linz|null"]);
    }
}

#[tokio::test]
async fn days_are_counted_from_1904_if_the_workbook_declares_that_date_system() {
    for format_code in ["yyyy-mm-dd", "General"] {
        let workbook = replace_in_xml(
            build_number_workbook(SERIAL_DATE - 1462.0, format_code),
            "<workbookPr",
            "<workbookPr date1904='1'",
        );
        assert_eq!(create_xlsx_file(workbook).read_rows("types.v = 'date'").await, ["2026-03-25"]);
    }
}

#[tokio::test]
async fn an_error_or_a_formula_with_no_result_fails_its_row_if_its_column_is_selected() {
    let workbook = build_workbook(|sheet| {
        sheet.write_row(0, 0, ["id", "v", "last"]).unwrap().write_column(1, 0, 1..=4).unwrap();
        let formulas = ["6", "#N/A", "777"].map(|result| Formula::new("A2").set_result(result));
        sheet.write_column(1, 1, formulas).unwrap().write(4, 5, "a note").unwrap();
    });
    let file = create_xlsx_file(replace_in_xml(workbook, "<v>777</v>", "<v/>"));
    let rows = file.read_rows("").await;
    assert_eq!(rows[0], "1|6|null");
    assert_contains_all(&rows[1], &["column `v`", "#N/A"]);
    assert_contains_all(&rows[2], &["column `v`", "no result"]);
    assert_contains_all(&rows[3], &["column 6 has a value but no name"]);
    assert_eq!(file.read_rows("columns.id = 'id'").await, ["1", "2", "3", "4"]);
}

#[tokio::test]
async fn the_sheet_setting_is_required_if_several_visible_sheets_have_data() {
    let create_two_sheet_file = |is_hidden| {
        let mut workbook = Workbook::new();
        workbook.add_worksheet().set_name("Empty").unwrap();
        for (name, is_hidden) in [("March", false), ("April", is_hidden)] {
            let sheet = workbook.add_worksheet().set_name(name).unwrap().set_hidden(is_hidden);
            sheet.write_column(0, 0, ["month", name]).unwrap();
        }
        create_xlsx_file(workbook.save_to_buffer().unwrap())
    };
    assert_eq!(create_two_sheet_file(true).read_rows("header = true").await, ["March"]);
    let two_sheet_file = create_two_sheet_file(false);
    assert_contains_all(
        &two_sheet_file.get_open_error("").await,
        &["`March`, `April`", "sheet = \"March\""],
    );
    assert_contains_all(
        &two_sheet_file.get_open_error("types.month = 'text'").await,
        &["`March`, `April`"],
    );
    assert_eq!(two_sheet_file.read_rows("sheet = 'april'\nheader = true").await, ["April"]);
    assert_contains_all(
        &two_sheet_file.get_open_error("sheet = 'Marhc'").await,
        &["did you mean `March`?"],
    );
}

#[tokio::test]
async fn a_sheet_with_none_of_the_names_that_the_job_expects_is_skipped() {
    let mut workbook = Workbook::new();
    workbook.add_worksheet().write(0, 0, "Amounts are in won").unwrap();
    write_baseline_table(workbook.add_worksheet(), 0, 0);
    assert_eq!(
        create_xlsx_file(workbook.save_to_buffer().unwrap()).read_rows(TYPES_SETTING).await,
        BASELINE_ROWS
    );
}

#[tokio::test]
async fn a_workbook_that_is_corrupt_or_exceeds_a_size_limit_is_rejected() {
    let workbook = replace_in_xml(build_number_workbook(777.0, "0"), "777", "888");
    let find_offset = |bytes: &[u8]| memchr::memmem::rfind(&workbook, bytes).unwrap();
    let mut corrupt_workbook = workbook.clone();
    corrupt_workbook[find_offset(b"<v>888") + 3] = b'9';
    for content in [&corrupt_workbook, &workbook[..workbook.len() - 30]] {
        assert_contains_all(
            &create_xlsx_file(content).get_open_error("").await,
            &["not a valid xlsx workbook"],
        );
    }

    // In the zip central directory, a part's uncompressed size is 22 bytes before its name.
    let create_with_declared_size = |mut workbook: Vec<u8>, size: u32| {
        let offset = memchr::memmem::rfind(&workbook, b"xl/sharedStrings.xml").unwrap() - 22;
        workbook[offset..offset + 4].copy_from_slice(&size.to_le_bytes());
        create_xlsx_file(workbook)
    };
    assert_contains_all(
        &create_with_declared_size(workbook.clone(), 50 << 20).get_open_error("").await,
        &["400 times its size"],
    );
    let large_workbook = replace_in_xml(workbook.clone(), "</worksheet>", &" ".repeat(1 << 20));
    assert_contains_all(
        &create_with_declared_size(large_workbook, 300 << 20).get_open_error("").await,
        &["sharedstrings", "256 MiB"],
    );

    let repetitive_workbook = build_workbook(|sheet| {
        sheet.write_column(0, 0, std::iter::repeat_n("x".repeat(32_000), 2_000)).unwrap();
    });
    assert_contains_all(
        &create_xlsx_file(repetitive_workbook).get_open_error("").await,
        &["400 times its size"],
    );
}
