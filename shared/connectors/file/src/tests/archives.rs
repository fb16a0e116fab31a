use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::*;

pub(super) fn compress_gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn single_member_and_multi_member_gzip_files_yield_the_same_items() {
    let baseline_items = TestFile::new(BASELINE_CSV).read_items(TYPES_SETTING).await;
    for compressed_bytes in [
        compress_gzip(BASELINE_CSV),
        BASELINE_CSV.as_bytes().chunks(7).flat_map(compress_gzip).collect(),
    ] {
        assert_eq!(
            TestFile::with_name("IN.CSV.GZ", compressed_bytes).read_items(TYPES_SETTING).await,
            baseline_items
        );
    }
}

#[tokio::test]
async fn an_archive_that_is_truncated_or_corrupt_is_rejected() {
    let compressed_bytes = compress_gzip("id\n1\n2\n3\n");
    let mut corrupt_bytes = compressed_bytes.clone();
    corrupt_bytes[compressed_bytes.len() - 6] ^= 1;
    for content in (0..compressed_bytes.len())
        .map(|length| &compressed_bytes[..length])
        .chain([&corrupt_bytes[..]])
    {
        assert_contains_all(
            &TestFile::with_name("in.csv.gz", content).get_open_error("").await,
            &["truncated"],
        );
    }
}

#[tokio::test]
async fn an_archive_that_exceeds_the_decompression_limit_is_rejected() {
    let compressed_megabyte = compress_gzip(format!("{}\n", "x".repeat(1 << 20)));
    let file = TestFile::with_name(
        "in.csv.gz",
        [compress_gzip("text\n"), compressed_megabyte.repeat(2_000)].concat(),
    );
    assert_contains_all(
        &file.get_open_error("header = true").await,
        &["in.csv.gz", "exceeds the limit of 32 MiB"],
    );

    let oversized_line = compress_gzip("x".repeat(1 << 20)).repeat(2_000);
    assert_contains_all(
        &TestFile::with_name("in.jsonl.gz", oversized_line).get_open_error("").await,
        &["8 MiB"],
    );
}
