//! Opens the input file and detects changes to it.

use std::fmt;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use chunkline_core::error::{Error, Result};
use encoding_rs::Encoding;

use crate::archive::LimitedGzipReader;
use crate::format::{Extension, Format};

/// The magic numbers of binary formats that are often saved with a text extension, and the error message for each.
const SIGNATURES: [(&[u8], &str); 3] = [
    (b"\x1f\x8b", "it is gzipped; add .gz to its name"),
    (b"PK\x03\x04", "it is a workbook or a zip archive; name it .xlsx, or extract it"),
    (b"\xd0\xcf\x11\xe0", "it is an old Excel workbook; save it as .xlsx or CSV"),
];

/// Returns the error message for an unsupported `extension`.
fn explain_unknown_extension(extension: &Extension) -> &'static str {
    match extension.name.as_str() {
        "xls" | "xlsb" | "ods" | "numbers" => {
            "this workbook format is not supported; save it as .xlsx or CSV"
        }
        "json" => {
            "JSON is read only with one object on each line; name such a file .jsonl, or set `format = \"jsonl\"`"
        }
        _ => {
            "its name does not end in .csv, .tsv, .txt, .jsonl, .ndjson or .xlsx, with \
             or without .gz; set `format` to \"csv\", \"tsv\", \"jsonl\" or \"xlsx\""
        }
    }
}

pub(crate) fn create_temp_file_error(cause: impl fmt::Display) -> Error {
    let temp_directory = std::env::temp_dir();
    Error::fatal(format!(
        "cannot store a workbook's rows in {}: {cause}; set TMPDIR to a directory with free space",
        temp_directory.display()
    ))
}

#[derive(Clone)]
pub(crate) struct Input {
    pub path: PathBuf,
    pub encoding: &'static Encoding,
    pub format: Format,
    is_gzipped: bool,
    version: FileVersion,
}

impl Input {
    pub fn new(path: PathBuf, format: Option<Format>, encoding: &'static Encoding) -> Result<Self> {
        let create_error = |reason: &dyn fmt::Display| {
            Error::fatal(format!("cannot read {}: {reason}", path.display()))
        };
        let metadata = fs::metadata(&path).map_err(|error| create_error(&error))?;
        if !metadata.is_file() {
            return Err(create_error(
                &"the path is a directory, pipe or device; expected a regular file",
            ));
        }
        let extension = Extension::from_path(&path);
        let format = format
            .or(extension.get_import_format())
            .ok_or_else(|| create_error(&explain_unknown_extension(&extension)))?;
        let is_gzipped = extension.is_gzipped;
        let input = Self {
            version: FileVersion::from_metadata(&metadata),
            path,
            encoding,
            format,
            is_gzipped,
        };
        if format != Format::Xlsx {
            input.check_is_text()?;
        }
        Ok(input)
    }

    fn check_is_text(&self) -> Result<()> {
        let mut magic_bytes = Vec::new();
        self.open()?
            .take(4)
            .read_to_end(&mut magic_bytes)
            .map_err(|error| self.create_read_error(error))?;
        match SIGNATURES.iter().find(|(signature, _)| magic_bytes.starts_with(signature)) {
            Some((_, reason)) => Err(self.create_read_error(reason)),
            None => Ok(()),
        }
    }

    /// The file's size on disk, in bytes.
    pub fn size(&self) -> u64 {
        self.version.size
    }

    pub fn open(&self) -> Result<Box<dyn Read + Send>> {
        let file = File::open(&self.path).map_err(|error| self.create_read_error(error))?;
        Ok(if self.is_gzipped { Box::new(LimitedGzipReader::new(file)) } else { Box::new(file) })
    }

    /// Returns a seekable file with the same content as [`Self::open`]. A gzip file is decompressed to a temporary
    /// file.
    pub fn open_seekable(&self) -> Result<File> {
        if !self.is_gzipped {
            return File::open(&self.path).map_err(|error| self.create_read_error(error));
        }
        let mut decompressed_file = tempfile::tempfile().map_err(create_temp_file_error)?;
        io::copy(&mut self.open()?, &mut decompressed_file)
            .map_err(|error| self.create_read_error(error))?;
        Ok(decompressed_file)
    }

    pub fn check_unchanged(&self) -> Result<()> {
        if fs::metadata(&self.path)
            .is_ok_and(|metadata| FileVersion::from_metadata(&metadata) == self.version)
        {
            return Ok(());
        }
        Err(Error::fatal(format!(
            "{self} changed while it was being read; run the same command again"
        )))
    }

    pub fn create_read_error(&self, cause: impl fmt::Display) -> Error {
        Error::fatal(format!("cannot read {self}: {cause}"))
    }

    pub fn create_file_error(&self, message: impl fmt::Display) -> Error {
        Error::fatal(format!("{self}: {message}"))
    }

    /// Returns an error at `line`, or for the whole file if `line` is 0.
    pub fn create_line_error(&self, line: i64, message: impl fmt::Display) -> Error {
        match line {
            0 => self.create_file_error(message),
            _ => Error::fatal(format!("{self}, line {line}: {message}")),
        }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(formatter)
    }
}

/// File metadata that changes with any write or replacement.
#[derive(Clone, PartialEq)]
struct FileVersion {
    inode: u64,
    size: u64,
    mtime: (i64, i64),
    /// A tool that copies files can reset `mtime`, but not `ctime`.
    ctime: (i64, i64),
}

impl FileVersion {
    fn from_metadata(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            size: metadata.size(),
            mtime: (metadata.mtime(), metadata.mtime_nsec()),
            ctime: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}
