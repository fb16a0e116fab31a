//! The special characters of delimited text.

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Copy)]
pub(crate) struct Dialect {
    pub delimiter: u8,
    /// `None` if quotes are ordinary text.
    pub quote: Option<u8>,
    /// Inside quotes, escapes the next special character.
    pub escape: Option<u8>,
}

/// One ASCII character, other than a line break, a letter or a digit.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub(crate) struct Symbol(pub u8);

impl TryFrom<String> for Symbol {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match *text.as_bytes() {
            // A TOML literal string leaves '\t' as two characters.
            [b'\\', b't'] => Ok(Self(b'\t')),
            [byte] if !byte.is_ascii_alphanumeric() && !b"\r\n".contains(&byte) => Ok(Self(byte)),
            _ => Err(r#"expected one ASCII symbol, such as ";" or "\t""#),
        }
    }
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false or one ASCII symbol, such as \"'\"")]
pub(crate) enum Quote {
    Enabled(bool),
    Symbol(Symbol),
}

impl Quote {
    pub fn to_byte(self) -> Option<u8> {
        match self {
            Self::Enabled(is_enabled) => is_enabled.then_some(b'"'),
            Self::Symbol(symbol) => Some(symbol.0),
        }
    }
}
