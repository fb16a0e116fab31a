//! Stores records in a temporary file. The file is anonymous, so it is deleted even after a crash.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use chunkline_core::error::{Error, Result};

use crate::archive::check_decompressed_size;
use crate::input::{Input, create_temp_file_error};
use crate::record::{Record, RecordReader};

pub(crate) struct Spool {
    file: Arc<File>,
    /// The maximum field count of any record.
    pub max_field_count: usize,
}

impl Spool {
    pub fn open_records(&self) -> impl RecordReader + use<> {
        BufReader::with_capacity(64 << 10, OffsetReader { file: self.file.clone(), offset: 0 })
    }
}

pub(super) struct SpoolWriter<'a> {
    input: &'a Input,
    writer: BufWriter<File>,
    max_field_count: usize,
    byte_count: u64,
}

impl<'a> SpoolWriter<'a> {
    pub fn new(input: &'a Input) -> Result<Self> {
        let writer = BufWriter::with_capacity(
            64 << 10,
            tempfile::tempfile().map_err(create_temp_file_error)?,
        );
        Ok(Self { input, writer, max_field_count: 0, byte_count: 0 })
    }

    pub fn write_record(&mut self, record: &Record) -> Result<()> {
        if record.is_blank() {
            return Ok(());
        }
        self.max_field_count = self.max_field_count.max(record.len());
        // A shared string is expanded for each cell that references it, so the total counts towards the size limit.
        self.byte_count += record.text.len() as u64;
        check_decompressed_size(self.input.size(), self.byte_count)
            .map_err(|error| self.input.create_read_error(error))?;
        self.writer
            .write_all(&rmp_serde::to_vec(record).map_err(Error::fatal)?)
            .map_err(create_temp_file_error)
    }

    pub fn finish(self) -> Result<Spool> {
        Ok(Spool {
            file: Arc::new(self.writer.into_inner().map_err(create_temp_file_error)?),
            max_field_count: self.max_field_count,
        })
    }
}

/// Reads a shared file at an independent offset.
struct OffsetReader {
    file: Arc<File>,
    offset: u64,
}

impl Read for OffsetReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file
            .read_at(buffer, self.offset)
            .inspect(|&byte_count| self.offset += byte_count as u64)
    }
}

impl RecordReader for BufReader<OffsetReader> {
    fn read_record(&mut self, record: &mut Record) -> Result<bool> {
        if self.fill_buf().map_err(create_temp_file_error)?.is_empty() {
            return Ok(false);
        }
        *record = rmp_serde::from_read(self).map_err(create_temp_file_error)?;
        Ok(true)
    }
}
