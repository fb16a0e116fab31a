//! The settings of a server that decide how it reads times and stores text.

/// The defaults that PostgreSQL reports at start-up. Other databases use `ServerSettings::default()`.
#[derive(Clone)]
pub struct ServerSettings {
    pub time_zone: String,
    pub encoding: String,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self { time_zone: "UTC".to_owned(), encoding: "UTF8".to_owned() }
    }
}

impl ServerSettings {
    /// Replaces each character of `text` that `encoding` may not support with a Unicode escape sequence. Every encoding
    /// includes ASCII.
    pub fn escape_text(&self, text: &str) -> String {
        let max_character = match self.encoding.as_str() {
            "UTF8" | "SQL_ASCII" => return text.to_owned(),
            "LATIN1" => '\u{ff}',
            _ => '\u{7f}',
        };
        let mut escaped = String::new();
        for character in text.chars() {
            if character <= max_character {
                escaped.push(character);
            } else {
                escaped.extend(character.escape_unicode());
            }
        }
        escaped
    }
}
