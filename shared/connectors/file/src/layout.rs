//! Locates a file's header and records, in any format.

use std::sync::Arc;

use chunkline_core::error::Result;

use crate::delimited::DelimitedReader;
use crate::detection;
use crate::dialect::Dialect;
use crate::format::Format;
use crate::header::Header;
use crate::input::Input;
use crate::json::{JsonLinesReader, KeyIndex};
use crate::options::Options;
use crate::record::RecordReader;
use crate::xlsx::{self, Spool};

pub(crate) struct Layout {
    pub input: Input,
    pub header: Header,
    content: Content,
}

enum Content {
    Delimited(Dialect),
    JsonLines(Arc<KeyIndex>),
    Sheet(Spool),
}

impl Layout {
    pub fn detect(input: Input, options: &Options) -> Result<Self> {
        let (content, header) = match input.format {
            Format::Csv | Format::Tsv => {
                let (dialect, header) = detection::detect_dialect(&input, options)?;
                (Content::Delimited(dialect), header)
            }
            Format::JsonLines => {
                let (keys, header) = KeyIndex::scan_file(&input, options)?;
                (Content::JsonLines(keys), header)
            }
            Format::Xlsx => {
                let (spool, header) = xlsx::read_workbook(&input, options)?;
                (Content::Sheet(spool), header)
            }
        };
        Ok(Self { input, header, content })
    }

    /// Returns a reader of all records, including the header and any title.
    pub fn open_records(&self) -> Result<Box<dyn RecordReader>> {
        Ok(match &self.content {
            Content::Delimited(dialect) => {
                let Header { file_dialect, names, .. } = &self.header;
                let mut records = DelimitedReader::new(&self.input, *dialect)?;
                records.blank_row_width = file_dialect.is_exported.then_some(names.len());
                Box::new(records)
            }
            Content::JsonLines(keys) => Box::new(JsonLinesReader::new(&self.input, keys.clone())?),
            Content::Sheet(spool) => Box::new(spool.open_records()),
        })
    }
}
