//! Validates a workbook's zip archive.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::sync::LazyLock;

use chunkline_core::error::{Error, Result};
use regex::bytes::Regex;
use zip::ZipArchive;

use super::extensions::copy_without_extensions;
use crate::archive::check_decompressed_size;
use crate::input::{Input, create_temp_file_error};

/// The parts that calamine loads into memory. Each is limited to `MAX_IN_MEMORY_PART_MIB` when decompressed.
const IN_MEMORY_PARTS: [&str; 2] = ["sharedstrings.xml", "styles.xml"];
const MAX_IN_MEMORY_PART_MIB: u64 = 256;

static CELL_EXTENSION_END: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)extLst\s*/?>\s*</(\w+:)?c>").expect("a valid pattern"));
/// The overlap between consecutive buffers in `scan_part`. It exceeds the length of any markup that is searched for, so
/// that no match is split.
const OVERLAP_BYTES: usize = 256;

pub(super) fn create_invalid_workbook_error(input: &Input, cause: impl fmt::Display) -> Error {
    input.create_read_error(format!(
        "the file is not a valid xlsx workbook ({cause}); save it again as .xlsx, with no password"
    ))
}

/// Verifies the archive's checksums and size limits. Returns the archive and whether it may contain formulas.
pub(super) fn open_archive(input: &Input) -> Result<(BufReader<File>, bool)> {
    let file = BufReader::new(input.open_seekable()?);
    let mut zip =
        ZipArchive::new(file).map_err(|cause| create_invalid_workbook_error(input, cause))?;
    let (mut decompressed_bytes, mut has_formulas) = (0u64, false);
    let mut part_indexes_with_extensions = Vec::new();
    for index in 0..zip.len() {
        let part =
            zip.by_index(index).map_err(|cause| create_invalid_workbook_error(input, cause))?;
        let name = String::from_utf8_lossy(part.name_raw()).to_lowercase();
        // The declared size is an upper bound on the number of bytes that reading the part returns.
        decompressed_bytes = decompressed_bytes.saturating_add(part.size());
        check_decompressed_size(input.size(), decompressed_bytes)
            .map_err(|cause| input.create_read_error(cause))?;
        let is_in_memory = IN_MEMORY_PARTS.iter().any(|suffix| name.ends_with(suffix));
        if is_in_memory && part.size() > MAX_IN_MEMORY_PART_MIB << 20 {
            return Err(input.create_read_error(format!(
                "the decompressed size of {name} exceeds the limit of {MAX_IN_MEMORY_PART_MIB} MiB; save the workbook as CSV"
            )));
        }
        let detected_elements =
            scan_part(part).map_err(|cause| create_invalid_workbook_error(input, cause))?;
        has_formulas |= detected_elements.has_formula && !is_in_memory && name.ends_with(".xml");
        part_indexes_with_extensions.extend(detected_elements.has_cell_extension.then_some(index));
    }
    if part_indexes_with_extensions.is_empty() {
        return Ok((zip.into_inner(), has_formulas));
    }
    let filtered_archive = copy_without_extensions(
        zip,
        &part_indexes_with_extensions,
        tempfile::tempfile().map_err(create_temp_file_error)?,
    );
    Ok((filtered_archive.map_err(|cause| input.create_read_error(cause))?, has_formulas))
}

/// The XML elements that `scan_part` found in one part (zip entry) of the workbook.
#[derive(Default)]
struct DetectedElements {
    has_formula: bool,
    has_cell_extension: bool,
}

/// Reads `part` to its end, where its checksum is verified. calamine stops reading before the end.
fn scan_part(mut part: impl Read) -> io::Result<DetectedElements> {
    let (mut buffer, mut detected_elements) = (Vec::new(), DetectedElements::default());
    while part.by_ref().take(64 << 10).read_to_end(&mut buffer)? > 0 {
        detected_elements.has_formula |= memchr::memmem::find(&buffer, b"f>").is_some();
        detected_elements.has_cell_extension |= CELL_EXTENSION_END.is_match(&buffer);
        buffer.drain(..buffer.len().saturating_sub(OVERLAP_BYTES));
    }
    Ok(detected_elements)
}
