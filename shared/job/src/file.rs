//! A job file's text, and errors with source locations in it.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use chunkline_core::error::{Error, Result, format_name_suggestion};
use chunkline_core::secret::detection::{find_embedded_credential, has_credential_assignment};
use regex::Regex;
use serde::{Deserialize, Serialize};

/// The size limit of a job file, whose text is stored with each run. The limit allows thousands of lines.
const MAX_FILE_KIB: usize = 256;

/// Matches non-ASCII spaces and non-printing characters. Text copied from a web page often has them.
static INVISIBLE_CHARACTER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"[\p{Z}\p{Cc}\p{Default_Ignorable_Code_Point}--[ \t\r\n]]").expect("valid")
});

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobFile {
    /// Absolute, so that relative paths in the file resolve independently of the working directory.
    pub path: PathBuf,
    pub text: String,
}

impl JobFile {
    pub fn read(path: &Path) -> Result<Self> {
        let build_read_error = |reason: &dyn fmt::Display| {
            Error::fatal(format!("cannot read the job file {}: {reason}", path.display()))
        };
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take((MAX_FILE_KIB << 10) as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| build_read_error(&error).with_source(error))?;
        if bytes.len() > MAX_FILE_KIB << 10 {
            let reason =
                format!("it is over the limit of {MAX_FILE_KIB} KiB; data belongs in a source");
            return Err(build_read_error(&reason));
        }
        let text = String::from_utf8(bytes)
            .map_err(|error| build_read_error(&format!("{error}; save it as UTF-8")))?;
        Ok(Self { path: normalize_path(path), text })
    }

    /// Resolves `path` relative to the job file's directory.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        self.directory().join(path)
    }

    pub(crate) fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Returns an error that quotes the line and underlines `span`. A line that holds a credential is not quoted.
    pub fn error(&self, span: Range<usize>, message: impl fmt::Display) -> Error {
        let start = self.text.floor_char_boundary(span.start);
        let (line_number, line_start) = self.find_line(start);
        let line = self.text[line_start..].lines().next().unwrap_or_default();
        let indent = " ".repeat(self.text[line_start..start].chars().count());
        let underlined_text =
            self.text.get(start..span.end.min(line_start + line.len())).unwrap_or_default();
        let underline = "^".repeat(underlined_text.chars().count().max(1));
        let path = self.path.display();
        let note = self
            .describe_invisible_character(line_start..span.end.max(line_start + line.len()))
            .unwrap_or_default();
        if find_embedded_credential(line).is_some() || has_credential_assignment(line) {
            return Error::fatal(format!("{path}, line {line_number}: {message}{note}"));
        }
        Error::fatal(format!(
            "{path}, line {line_number}: {message}{note}\n  | {line}\n  | {indent}{underline}"
        ))
    }

    /// Returns the number of the line that contains `offset`, and the offset at which that line starts.
    pub(crate) fn find_line(&self, offset: usize) -> (usize, usize) {
        let preceding_text = &self.text[..offset];
        (
            preceding_text.matches('\n').count() + 1,
            preceding_text.rfind('\n').map_or(0, |index| index + 1),
        )
    }

    fn describe_invisible_character(&self, range: Range<usize>) -> Option<String> {
        let text = self.text.get(range.clone()).filter(|text| !text.is_ascii())?;
        let offset = INVISIBLE_CHARACTER
            .find_iter(text)
            .map(|character_match| range.start + character_match.start())
            .find(|offset| *offset > 0 || !self.text.starts_with('\u{feff}'))?;
        let character = self.text[offset..].chars().next()?;
        let name = match character {
            '\u{a0}' | '\u{2007}' | '\u{202f}' => "no-break space",
            '\u{ad}' => "soft hyphen",
            '\u{200b}' => "zero-width space",
            '\u{3000}' => "ideographic space",
            '\u{feff}' => "byte order mark",
            _ if character.is_whitespace() => "non-ASCII space",
            _ => "invisible character",
        };
        let (line_number, line_start) = self.find_line(offset);
        let (column, code_point) =
            (self.text[line_start..offset].chars().count() + 1, character as u32);
        Some(format!(
            "; line {line_number}, column {column} holds U+{code_point:04X} ({name}), so delete it or type a plain space"
        ))
    }

    pub(crate) fn toml_error(&self, error: &toml::de::Error, default_span: Range<usize>) -> Error {
        self.error(error.span().unwrap_or(default_span), rewrite_serde_message(error.message()))
    }
}

/// Returns `path` as an absolute path with a canonical directory. A symlink to the file itself is not resolved, as its
/// target may change.
pub(crate) fn normalize_path(path: &Path) -> PathBuf {
    let absolute_path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    match (
        absolute_path.parent().and_then(|directory| directory.canonicalize().ok()),
        absolute_path.file_name(),
    ) {
        (Some(directory), Some(name)) => directory.join(name),
        _ => absolute_path,
    }
}

/// Rewrites serde's `message` for an unknown or missing name, to suggest the most similar name instead of listing all.
/// `toml::de::Error` exposes only the text. A message that does not match is returned unchanged.
fn rewrite_serde_message(message: &str) -> String {
    let mut names = message.split('`').skip(1).step_by(2);
    match (message.split(" `").next(), names.next()) {
        (Some("unknown field"), Some(name)) => {
            format!("unknown key `{name}`; {}", format_name_suggestion(name, names))
        }
        (Some("unknown variant"), Some(name)) => {
            format!("unknown name `{name}`; {}", format_name_suggestion(name, names))
        }
        (Some("missing field"), Some(name)) => format!("the key `{name}` is missing"),
        _ => message.to_owned(),
    }
}
