//! Header detection never misclassifies a record as a title or a header.

use super::*;

async fn get_column_names(file: &TestFile, settings: &str) -> String {
    file.open(settings).await.unwrap().columns().names().join("|")
}

#[tokio::test]
async fn a_single_column_is_not_split_at_characters_in_its_values() {
    for (name, content) in [
        ("in.tsv", "Author\nWoolf, V\nEco, U\nHan, K\n"),
        ("in.csv", "Author\nWoolf, V\nEco, U\nHan, K\n"),
        ("in.csv", "tags\nRed\nRed|Blue\nGreen|Blue\nTeal|Red\n"),
        ("in.csv", "styles\nCountry|Folk\nRock|Pop\n"),
        ("in.txt", "Address\nElm St; 4\nOak St; 12\nAsh St; 9\n"),
    ] {
        let (file, lines) = (TestFile::with_name(name, content), content.lines().collect_vec());
        assert_eq!(get_column_names(&file, "header = true").await, lines[0]);
        assert_eq!(file.read_rows("header = true").await, lines[1..]);
        assert_contains_all(&file.get_open_error("").await, &["line 1", "header = true"]);
    }
}

#[tokio::test]
async fn a_lowercase_column_name_above_capitalized_values_is_a_header() {
    for (name, content) in [
        ("in.tsv", "author\nWoolf, V\nEco, U\nHan, K\n"),
        ("in.csv", "author\nWoolf, V\nEco, U\nHan, K\n"),
        ("in.csv", "languages\nDutch\nDutch|French\nGreek|Polish\nCzech|Dutch\n"),
    ] {
        let (file, lines) = (TestFile::with_name(name, content), content.lines().collect_vec());
        assert_eq!(get_column_names(&file, "").await, lines[0]);
        assert_eq!(file.read_rows("").await, lines[1..]);
    }
}

#[tokio::test]
async fn a_first_line_that_may_be_a_record_is_rejected() {
    for (content, expected) in [
        ("K7,Graz,east\nM2,Linz,west\n", "looks like data"),
        ("09.11.2026;Rent;-640,00\n10.11.2026;Tram;-2,40\n", "looks like data"),
        ("ann@example.org\nbo@example.org\n", "looks like data"),
        ("09.11.2026;Rent\n", "looks like data"),
        ("Graz,Styria\nLinz,Upper Austria\n", "header or a record"),
        ("Graz,N/A\nLinz,5\nWels,7\n", "header or a record"),
        ("Kim,Email\nLee,Post\nPark,Email\n", "header or a record"),
        ("Country,Folk\nRock,Pop\nJazz,Soul\n", "header or a record"),
        ("Kim,Email\nLee,Post\n", "header or a record"),
        ("Email,Text\nPost,Email\n", "header or a record"),
        ("Country\nRock\nCountry\n", "header or a record"),
        ("y,n\nn,n\n", "header or a record"),
        ("m,y\nf,n\n", "header or a record"),
        ("Country\nRock\nJazz\n", "header or a record"),
        ("Country\n", "header or a record"),
        ("Graz,Styria\n", "header or a record"),
        ("Your Name,Japan\nUp,USA\n", "header or a record"),
        ("Description,Kim\nSummary,Lee\n", "header or a record"),
        ("Country,Email\nRock,Post\n", "header or a record"),
        ("title\nprice\nRock\n", "header or a record"),
        ("country\nRock\nPop\n", "header or a record"),
        ("other\nRock\nPop\n", "header or a record"),
        ("alice\nbob42\ncarol3\ndave7\n", "header or a record"),
        ("Graz,unknown\nLinz,5\nWels,7\n", "header or a record"),
        ("Graz,unknown\nLinz,5\nWels,unknown\nSteyr,7\n", "header or a record"),
        ("alice\nbob42\ncarol\ndave7\n", "header or a record"),
        ("apple\npear\n", "header or a record"),
        ("Red\nRed|Blue\nGreen|Blue\n", "header or a record"),
        ("Graz,,\nLinz,Danube,west\nWels,Traun,west\n", "header or a record"),
    ] {
        let file = TestFile::new(content);
        assert_contains_all(
            &file.get_open_error("").await,
            &[expected, "header = true", "header_line", "header = false"],
        );
        let line_count = content.lines().count();
        assert_eq!(file.read_items("header = false").await.len(), line_count, "{content}");
        for settings in ["header = true", "header_line = 1"] {
            assert_eq!(file.read_items(settings).await.len(), line_count - 1, "{content}");
        }
    }
}

#[tokio::test]
async fn an_unambiguous_header_is_detected() {
    for (content, settings, expected) in [
        ("Ort,Einwohner\nGraz,291\n", "", "Ort|Einwohner"),
        ("Kontakt\nann@example.org\n", "", "Kontakt"),
        ("First Name,City\nAnn,Graz\n", "", "First Name|City"),
        ("Country,Capital,Continent\nPeru,Lima,America\n", "", "Country|Capital|Continent"),
        ("sku\nA-1\n", "", "sku"),
        ("Title,Author,Shelf\nEmma,Austen,Top\n", "", "Title|Author|Shelf"),
        ("Spalte,Breite\nSpalte,12\n", "", "Spalte|Breite"),
        ("Ort,Fluss\nGraz,Mur\n", "types.Ort = 'text'", "Ort|Fluss"),
        ("Bericht\nOrt,Einwohner\nGraz,291\n", "", "Ort|Einwohner"),
        ("Bericht\n\nName,Region\nGraz,Mur\n", "", "Name|Region"),
        ("Bericht\nOrt,Fluss\nGraz,Mur\n", "header_line = 2", "Ort|Fluss"),
    ] {
        let file = TestFile::new(content);
        assert_eq!(get_column_names(&file, settings).await, expected);
        assert_eq!(file.read_items(settings).await.len(), 1, "{content}");
    }
}

#[tokio::test]
async fn a_header_whose_line_is_ambiguous_is_rejected() {
    for (content, settings, expected_substrings) in [
        ("1,Kim\nid,name\n2,Lee\n", "types.id = 'integer'", ["line 1", "above the header"]),
        ("Sales,March\ncity,total\nSeoul,7\nBusan,5\n", "", ["line 1", "or line 2"]),
        ("styles\nTitle|Genre\nRock|Pop\n", "", ["line 1", "or line 2"]),
        ("Address\nElm St, rear\nOak St, 5\n", "", ["line 1", "or line 2"]),
        ("Bericht\nOrt,Fluss\nGraz,Mur\n", "", ["line 1", "`header_line`"]),
    ] {
        let file = TestFile::new(content);
        assert_contains_all(&file.get_open_error(settings).await, &expected_substrings);
        assert_eq!(
            format_line_numbers(&file.read_items("header_line = 2").await).chars().next(),
            Some('3')
        );
    }
}

#[tokio::test]
async fn the_columns_of_a_file_without_a_header_are_numbered_or_named() {
    let file = TestFile::new("09.11.2026;-640,00;1,5\n13.11.2026;-2,40;2,5\n");
    assert_eq!(get_column_names(&file, "header = false").await, "column_1|column_2|column_3");
    for settings in [
        "header = false\ncolumns = { amount = 'column_2' }\ntypes.amount = 'decimal'",
        "header = ['day', 'amount', 'fee']\ncolumns.amount = 'amount'\ntypes.amount = 'decimal'",
    ] {
        assert_eq!(file.read_rows(settings).await, ["-640.00", "-2.40"]);
        assert_eq!(format_line_numbers(&file.read_items(settings).await), "1 2");
        assert_eq!(TestFile::new("").read_items(settings).await, []);
    }
    assert_eq!(TestFile::new("sep=;\na;b\n").read_rows("header = false").await, ["a|b"]);
    let rows = file.read_rows("header = ['day', 'amount']\ndelimiter = ';'").await;
    assert_contains_all(&rows[0], &["2 fields and this line 3"]);
    let ambiguous_file = TestFile::new("Woolf, V;7\nEco, U;5\n");
    assert_contains_all(
        &ambiguous_file.get_open_error("header = false").await,
        &["`delimiter = \";\"`"],
    );
}
