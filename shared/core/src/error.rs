//! The error type. An error's [`Class`] alone determines how the failure is handled.

use std::fmt;
use std::sync::Arc;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// The error concerns one item. The item is recorded as failed, and the rest of its chunk commits.
    Item,
    /// The operation is retried after a delay.
    Transient,
    /// A quota, a budget or a deadline is exhausted. The run pauses, and the message says when to resume.
    Exhausted,
    /// A retry would fail too. The run fails.
    Fatal,
    /// The operation was cancelled: the process is shutting down, or the run is no longer active.
    Stopped,
}

/// A [`Class`] and a message, with an optional stable code and source error.
///
/// It is one pointer wide, so that the `Result` of each value in a row stays small.
#[derive(Debug, Clone)]
pub struct Error(Box<ErrorDetails>);

#[derive(Debug, Clone)]
struct ErrorDetails {
    class: Class,
    message: String,
    code: Option<&'static str>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    pub fn new(class: Class, message: impl fmt::Display) -> Self {
        Self(Box::new(ErrorDetails {
            class,
            message: message.to_string(),
            code: None,
            source: None,
        }))
    }

    /// Returns an error with the message of `source`, which stays available as [`std::error::Error::source`].
    pub fn from_source(
        class: Class,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        Self::new(class, &source).with_source(source)
    }

    pub fn item(message: impl fmt::Display) -> Self {
        Self::new(Class::Item, message)
    }

    pub fn transient(message: impl fmt::Display) -> Self {
        Self::new(Class::Transient, message)
    }

    pub fn exhausted(message: impl fmt::Display) -> Self {
        Self::new(Class::Exhausted, message)
    }

    pub fn fatal(message: impl fmt::Display) -> Self {
        Self::new(Class::Fatal, message)
    }

    pub fn stopped() -> Self {
        Self::new(
            Class::Stopped,
            "operation cancelled: the process is shutting down or the run is no longer active",
        )
    }

    /// Sets the code that identifies the cause, in `snake_case`. It is displayed in brackets after the first line of
    /// the message. Messages may be reworded between releases, but codes do not change.
    pub fn with_code(mut self, code: &'static str) -> Self {
        self.0.code = Some(code);
        self
    }

    /// Attaches the underlying error. `source` is not displayed, so the message must include any of its details that a
    /// user needs.
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    pub fn class(&self) -> Class {
        self.0.class
    }

    pub fn code(&self) -> Option<&'static str> {
        self.0.code
    }

    /// Turns an item error into a fatal one, for an operation that concerns no single item.
    pub fn escalate_to_fatal(mut self) -> Self {
        if self.0.class == Class::Item {
            self.0.class = Class::Fatal;
        }
        self
    }

    /// Prefixes the message with `context`. The class, the code and the source are kept.
    pub fn at(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// Replaces the message with the result of `transform`. The class, the code and the source are kept.
    pub fn map_message(mut self, transform: impl FnOnce(&str) -> String) -> Self {
        self.0.message = transform(&self.0.message);
        self
    }
}

/// Sources are not compared.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.0.class, self.0.code, &self.0.message)
            == (other.0.class, other.0.code, &other.0.message)
    }
}

impl Eq for Error {}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ErrorDetails { message, code, .. } = &*self.0;
        let Some(code) = code else { return out.write_str(message) };
        let (first_line, rest) = message.split_at(message.find('\n').unwrap_or(message.len()));
        write!(out, "{first_line} [{code}]{rest}")
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

/// Joins the messages of `error` and its sources. Stops at the first [`Error`], since its message already describes its
/// source.
pub fn format_error_chain(error: &(dyn std::error::Error + 'static)) -> String {
    match error.source().filter(|_| !error.is::<Error>()) {
        Some(source) => format!("{error}: {}", format_error_chain(source)),
        None => error.to_string(),
    }
}

/// Returns a hint for an error about `unknown_name`. It suggests the most similar of `valid_names`, or lists all of
/// them if none is similar enough.
pub fn format_name_suggestion<'a>(
    unknown_name: &str,
    valid_names: impl IntoIterator<Item = &'a str>,
) -> String {
    let valid_names: Vec<&str> = valid_names.into_iter().collect();
    let compute_similarity =
        |name: &str| strsim::jaro_winkler(&unknown_name.to_lowercase(), &name.to_lowercase());
    match valid_names.iter().max_by(|a, b| compute_similarity(a).total_cmp(&compute_similarity(b)))
    {
        Some(most_similar_name) if compute_similarity(most_similar_name) > 0.75 => {
            format!("did you mean `{most_similar_name}`?")
        }
        Some(_) => format!("expected one of `{}`", valid_names.join("`, `")),
        None => "there are none".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;

    use super::*;

    #[test]
    fn context_keeps_the_code_and_the_source() {
        let source = io::Error::other("disk full\nsecond line");
        let error =
            Error::from_source(Class::Fatal, source).with_code("write_failed").at("out.csv");
        assert_eq!(format_error_chain(&error), "out.csv: disk full [write_failed]\nsecond line");
        assert_eq!(error.code(), Some("write_failed"));
        assert!(error.source().unwrap().is::<io::Error>());
    }
}
