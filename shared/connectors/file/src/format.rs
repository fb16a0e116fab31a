//! The file formats that are read and exported, and the extensions that select them.

use std::path::Path;

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(transform = chunkline_core::params::or_parameter)]
pub enum Format {
    Csv,
    Tsv,
    #[serde(rename = "jsonl")]
    JsonLines,
    Xlsx,
}

/// A parsed file name extension.
pub struct Extension {
    /// Lowercase, without any `.gz` suffix. Empty if the file name has no extension.
    pub name: String,
    pub is_gzipped: bool,
}

impl Extension {
    pub fn from_path(path: &Path) -> Self {
        let get_name =
            |path: &Path| path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        match get_name(path) {
            name if name == "gz" => {
                Self { name: get_name(&path.with_extension("")), is_gzipped: true }
            }
            name => Self { name, is_gzipped: false },
        }
    }

    /// Returns the format that a file with this extension is exported in.
    pub fn get_export_format(&self) -> Option<Format> {
        match self.name.as_str() {
            "csv" => Some(Format::Csv),
            "tsv" => Some(Format::Tsv),
            "jsonl" | "ndjson" => Some(Format::JsonLines),
            "xlsx" => Some(Format::Xlsx),
            _ => None,
        }
    }

    /// Returns the format that a file with this extension is read in. Also accepts extensions that exports do not use.
    pub fn get_import_format(&self) -> Option<Format> {
        match self.name.as_str() {
            "" | "txt" => Some(Format::Csv),
            "tab" => Some(Format::Tsv),
            "xlsm" => Some(Format::Xlsx),
            _ => self.get_export_format(),
        }
    }
}
