//! Removes the `extLst` element that a cell may have. The schema allows it, but calamine 0.41 fails on it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};

use quick_xml::events::Event;
use quick_xml::{Reader, Writer};
use zip::result::ZipResult;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

/// Copies `archive` to `output`, without the `extLst` elements of the parts at `part_indexes`.
pub(super) fn copy_without_extensions(
    mut archive: ZipArchive<BufReader<File>>,
    part_indexes: &[usize],
    output: File,
) -> ZipResult<BufReader<File>> {
    let mut zip_writer = ZipWriter::new(BufWriter::new(output));
    let uncompressed_options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for index in 0..archive.len() {
        if part_indexes.contains(&index) {
            let part = archive.by_index(index)?;
            zip_writer.start_file(part.name()?, uncompressed_options.large_file(true))?;
            remove_extension_lists(BufReader::new(part), &mut zip_writer)
                .map_err(io::Error::other)?;
        } else {
            zip_writer.raw_copy_file(archive.by_index_raw(index)?)?;
        }
    }
    let mut output = zip_writer.finish()?.into_inner().map_err(|error| error.into_error())?;
    output.rewind()?;
    Ok(BufReader::new(output))
}

fn remove_extension_lists(xml: impl BufRead, output: impl Write) -> quick_xml::Result<()> {
    let (mut reader, mut writer) = (Reader::from_reader(xml), Writer::new(output));
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
        match reader.read_event_into(&mut buffer)? {
            Event::Eof => return Ok(()),
            Event::Empty(element) if element.local_name().as_ref() == "extLst" => {}
            Event::Start(element) if element.local_name().as_ref() == "extLst" => {
                reader.read_to_end_into(element.name(), &mut Vec::new())?;
            }
            event => writer.write_event(event)?,
        }
    }
}
