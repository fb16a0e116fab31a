//! The source's settings in the job file.

use std::path::PathBuf;

use chrono_tz::Tz;
use chunkline_core::error::{Result, format_name_suggestion};
use chunkline_core::item::Type;
use chunkline_job::{ConfigTable, Count, OneOrMany, Ordered, Spanned};
use encoding_rs::{Encoding, UTF_8};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::dates::{DateOrder, DateSystem};
use crate::dialect::{Quote, Symbol};
use crate::format::Format;
use crate::numbers::DecimalMark;
use crate::record::is_blank;
use crate::step_names::StepNames;

/// The records of a CSV, TSV, JSON Lines or xlsx file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// The path, relative to the job file. Its extension determines the format, unless `format` is set.
    pub(crate) path: Spanned<PathBuf>,
    /// The format of the file, whatever its extension.
    pub(crate) format: Option<Format>,
    /// `true`: the first line names the columns. `false`: it is a record, and the columns are `column_1`,
    /// `column_2` and so on. A list: it is a record, and these are the columns' names.
    pub(crate) header: Option<Spanned<HeaderSetting>>,
    /// The character between fields, such as ";" or "\t". The default is to detect it.
    pub(crate) delimiter: Option<Spanned<Symbol>>,
    /// The character that encloses a field, or `false` if quotes are ordinary text.
    pub(crate) quote: Option<Quote>,
    /// The character before a quote that is part of a quoted field, such as '\'.
    pub(crate) escape: Option<Spanned<Symbol>>,
    /// Strings that are read as null, such as '\N' or "NA".
    #[serde(default)]
    pub(crate) null_values: OneOrMany<String>,
    /// Which sheet of a workbook to read.
    pub(crate) sheet: Option<String>,
    /// `field = "header"`: selects, renames and orders columns.
    pub(crate) columns: Option<Spanned<Ordered<Spanned<String>>>>,
    /// `field = "type"`: the data type of each field.
    #[serde(default)]
    pub(crate) types: Ordered<Type>,
    /// Drop each item whose values equal those of an earlier item.
    #[serde(default)]
    pub(crate) distinct: bool,
    /// The character encoding, such as "cp949" or "windows-1252". The default is UTF-8.
    #[serde(default)]
    #[schemars(with = "String")]
    pub(crate) encoding: NamedEncoding,
    /// The line number of the header.
    pub(crate) header_line: Option<Count>,
    /// The decimal separator.
    pub(crate) decimal_mark: Option<DecimalMark>,
    /// The order of day and month in a date that ends with its year.
    pub(crate) date_order: Option<DateOrder>,
    /// The epoch of dates that are saved as serial numbers: 1900 or 1904.
    #[schemars(with = "Option<i64>", extend("enum" = [1900, 1904]))]
    pub(crate) date_system: Option<DateSystem>,
    /// The zone of a timestamptz that is written without one, such as "Asia/Seoul".
    #[schemars(with = "Option<String>")]
    pub(crate) time_zone: Option<Tz>,
    /// Read a quoted field that spans lines as part of one record, even if the lines look like separate records.
    #[serde(default)]
    pub(crate) multiline: bool,
    #[serde(skip)]
    pub(crate) step_names: StepNames,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false or a list of column names")]
pub(crate) enum HeaderSetting {
    Present(bool),
    Names(Vec<String>),
}

impl Options {
    /// Rejects settings that contradict each other.
    pub(crate) fn check_consistency(&self, settings: &ConfigTable) -> Result<()> {
        if let Some(header) = &self.header {
            if self.header_line.is_some() && !self.has_header() {
                return Err(
                    settings.error(header, "the file has no header, so remove `header_line`")
                );
            }
            if self.get_column_names().is_some_and(|names| names.iter().all(|name| is_blank(name)))
            {
                return Err(settings.error(header, "name a column, or set `header = false`"));
            }
        }
        let quote = self.quote.unwrap_or(Quote::Enabled(true)).to_byte().map(Symbol);
        let delimiter = self.delimiter.as_ref().map(|symbol| *symbol.get_ref());
        match (&self.delimiter, &self.escape) {
            (Some(setting), _) if delimiter == quote => {
                Err(settings.error(setting, "`delimiter` and `quote` must differ"))
            }
            (_, Some(escape)) if quote.is_none() => Err(settings
                .error(escape, "`escape` applies inside quotes; remove it or `quote = false`")),
            (_, Some(escape)) if [quote, delimiter].contains(&Some(*escape.get_ref())) => {
                Err(settings.error(escape, "`escape` must differ from `quote` and `delimiter`"))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn is_header_line_explicit(&self) -> bool {
        self.header_line.is_some() || self.header.is_some()
    }

    pub(crate) fn has_header(&self) -> bool {
        self.header
            .as_ref()
            .is_none_or(|setting| matches!(setting.get_ref(), HeaderSetting::Present(true)))
    }

    /// Returns the column names that the `header` setting lists for a file without a header line.
    pub(crate) fn get_column_names(&self) -> Option<&[String]> {
        match self.header.as_ref()?.get_ref() {
            HeaderSetting::Names(names) => Some(names),
            HeaderSetting::Present(_) => None,
        }
    }

    /// The names that the job expects in the header.
    pub fn list_expected_headers(&self) -> Vec<&str> {
        match &self.columns {
            Some(columns) => {
                columns.get_ref().0.iter().map(|column| &column.1.get_ref()[..]).collect()
            }
            None => self.types.0.iter().map(|type_entry| &type_entry.0.get_ref()[..]).collect(),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct NamedEncoding(pub &'static Encoding);

impl Default for NamedEncoding {
    fn default() -> Self {
        Self(UTF_8)
    }
}

impl TryFrom<String> for NamedEncoding {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        // The WHATWG Encoding Standard has no `cp949` label.
        let label = if name.eq_ignore_ascii_case("cp949") { "windows-949" } else { &name };
        Encoding::for_label_no_replacement(label.as_bytes()).map(Self).ok_or_else(|| {
            let common_encodings =
                ["utf-8", "utf-16le", "cp949", "windows-1252", "shift_jis", "gbk"];
            format!(
                "unknown encoding `{name}`; {}",
                format_name_suggestion(&name, common_encodings)
            )
        })
    }
}
