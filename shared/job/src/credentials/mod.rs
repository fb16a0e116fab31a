//! Rejects literal credentials, because the job's text and parameters are stored in the ledger.

#[cfg(test)]
mod api_tests;
#[cfg(test)]
mod tests;

use chunkline_core::error::{Error, Result};
use chunkline_core::params::Params;
use chunkline_core::secret::detection::{
    find_embedded_credential, has_credential_assignment, is_credential, is_random,
};
use chunkline_core::secret::generated::{has_generated_key, has_generated_path_segment};
use chunkline_core::secret::position::{is_header_credential, is_named_credential};
use toml::Spanned;
use toml::de::DeValue;

use crate::{ConfigTable, Job, Template, TemplateSegment, fill_params};

const LITERAL_CREDENTIAL_CODE: &str = "literal_credential";

/// The kind of keys in a table, which determines how their values are checked.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    /// The settings of the job, a step, a source, a processor or a sink.
    Options,
    /// The names of request headers.
    Headers,
    /// Other names that are sent to an API.
    Request,
    /// Usually the names of fields, whose values are types, paths or expressions: `types = { password = "text" }`.
    Fields,
}

impl Scope {
    fn enter(self, key: &str) -> Self {
        match (self, key) {
            (Self::Options, "steps" | "source" | "processors" | "sink" | "sinks") => Self::Options,
            (Self::Options, "headers") => Self::Headers,
            (Self::Options, "query" | "body" | "form" | "auth") => Self::Request,
            (Self::Options, _) => Self::Fields,
            (scope, _) => scope,
        }
    }
}

impl Job {
    /// Fails if the job's text or parameters contain a credential. The error names its location, never its value.
    pub fn check_credentials(&self) -> Result<()> {
        let text = &self.file.text;
        if let Some((offset, description)) = find_embedded_credential(text) {
            return Err(self.create_credential_error_at(offset, description));
        }
        let mut offset = 0;
        for line in text.split_inclusive('\n') {
            if line.split_once('#').is_some_and(|(_, comment)| has_credential_assignment(comment)) {
                return Err(
                    self.create_credential_error_at(offset, "the credential in this comment")
                );
            }
            offset += line.len();
        }

        let document = ConfigTable::from_file(&self.file, None);
        let root = document.get_value()?;
        // A default is stored with the text even if the run overrides it.
        let mut defaults = self.params.clone();
        defaults.extend(self.params.keys().filter_map(|name| {
            let default = root.get_ref().get("params")?.get_ref().get(name.as_str())?;
            Some((name.clone(), self.get_scalar_text(default.get_ref().get("default")?).to_owned()))
        }));
        for params in [&self.params, &defaults] {
            params.iter().try_for_each(|(name, value)| self.check_parameter(name, value))?;
            self.check_value("", &root, Scope::Options, params)?;
        }
        Ok(())
    }

    /// Checks `value` recursively. `name` is its key, and `scope` is the scope of the table that contains the key.
    fn check_value(
        &self,
        name: &str,
        value: &Spanned<DeValue<'_>>,
        scope: Scope,
        params: &Params,
    ) -> Result<()> {
        match value.get_ref() {
            DeValue::Array(_) if scope == Scope::Options && name == "not_secret" => Ok(()),
            DeValue::Array(elements) => elements
                .iter()
                .try_for_each(|element| self.check_value(name, element, scope, params)),
            DeValue::Table(table) => {
                let scope = if name.is_empty() { scope } else { scope.enter(name) };
                table.iter().try_for_each(|(key, value)| {
                    // In a component that calls no API, `key` names columns and `path` names a file.
                    let is_local = scope == Scope::Options && !table.contains_key("api");
                    let name = match key.get_ref().as_ref() {
                        "key" if is_local || name == "source" && table.contains_key("set") => {
                            "column"
                        }
                        "path" if is_local => "file",
                        name => name,
                    };
                    self.check_value(name, value, scope, params)
                })
            }
            _ => {
                let source_text = self.get_scalar_text(value);
                let text = fill_params(source_text, params)?;
                let mut names = vec![name];
                let is_used = |name: &&str| source_text.contains(&format!("${{params.{name}}}"));
                names.extend(params.keys().map(String::as_str).filter(is_used));
                let offset = value.span().start;
                if let Some((_, description)) = find_embedded_credential(&text) {
                    return Err(self.create_credential_error_at(offset, description));
                }
                let is_exempt_parameter = |parameter: &&str| {
                    self.is_exempt(parameter) && source_text == format!("${{params.{parameter}}}")
                };
                if self.is_exempt(name) || names[1..].iter().any(is_exempt_parameter) {
                    return Ok(());
                }
                match self.find_literal_credential(&names, text, scope) {
                    Some(name) => {
                        let error = self
                            .create_credential_error_at(offset, &format!("the value of `{name}`"));
                        Err(suggest_exemption(error, &name))
                    }
                    None => Ok(()),
                }
            }
        }
    }

    fn check_parameter(&self, name: &str, value: &str) -> Result<()> {
        // `is_bound` means that SQL or an expression uses the parameter as `:name`. Neither can reference a secret, so
        // a UUID or a hash in such a parameter is treated as an id, whatever its name.
        let is_bound = self.file.text.split(':').skip(1).any(|rest| {
            rest.split(|c: char| !c.is_alphanumeric() && c != '_').next() == Some(name)
        });
        let names: &[&str] = if is_bound { &[name, "id"] } else { &[name] };
        let build_error =
            || create_credential_error(&format!("the value of the parameter `{name}`"));
        if find_embedded_credential(value).is_some() {
            return Err(build_error());
        }
        if !self.is_exempt(name)
            && (is_credential(name, value)
                || (!is_bound && is_named_credential(name, value))
                || has_generated_key(names, value)
                || has_path_credential(names, value, false)
                || self.find_query_credential(value).is_some())
        {
            return Err(suggest_exemption(build_error(), name));
        }
        Ok(())
    }

    /// Whether `not_secret` lists `name`.
    fn is_exempt(&self, name: &str) -> bool {
        self.not_secret.iter().any(|exempt_name| exempt_name.eq_ignore_ascii_case(name))
    }

    /// If `text` contains a literal credential (not from a secret or an item), returns the name of its setting or query
    /// parameter. Parameters
    /// are already substituted in `text`. `names` is the setting's name followed by the parameters' names.
    fn find_literal_credential(
        &self,
        names: &[&str],
        text: String,
        scope: Scope,
    ) -> Option<String> {
        // The component that parses the setting reports a malformed placeholder.
        let template = Template::try_from(text).ok()?;
        let literal: String = template
            .0
            .iter()
            .map(
                |segment| {
                    if let TemplateSegment::Text(text) = segment { text.as_str() } else { " " }
                },
            )
            .collect();
        // `check_parameter` checks the path in a parameter's default, under the parameter's name.
        let is_in_path = names[0] != "default"
            && has_path_credential(names, &literal, scope == Scope::Options && names[0] == "path");
        self.find_query_credential(&literal).or_else(|| {
            (is_in_path || is_literal_credential(names, &template, &literal, scope))
                .then(|| names[0].to_owned())
        })
    }

    /// Returns the name of a query parameter that holds a credential, if `text` is an HTTP URL or a path.
    fn find_query_credential(&self, text: &str) -> Option<String> {
        let is_url = ["/", "http://", "https://"].iter().any(|prefix| text.starts_with(prefix));
        let (_, query) = text.split_once('?').filter(|_| is_url)?;
        url::form_urlencoded::parse(query.as_bytes())
            .filter(|(name, _)| !self.is_exempt(name))
            .find(|(name, value)| {
                is_named_credential(name, value) || has_generated_key(&[name], value)
            })
            .map(|(name, _)| name.into_owned())
    }

    fn get_scalar_text<'a>(&'a self, value: &'a Spanned<DeValue<'_>>) -> &'a str {
        value.get_ref().as_str().unwrap_or_else(|| &self.file.text[value.span()])
    }

    /// Returns the error for a credential at byte `offset`. Unlike [`crate::JobFile::error`], it does not quote the
    /// line.
    fn create_credential_error_at(&self, offset: usize, description: &str) -> Error {
        let (path, (line_number, _)) = (self.file.path.display(), self.file.find_line(offset));
        create_credential_error(description).at(format_args!("{path}, line {line_number}"))
    }
}

/// Whether `literal`, which is `template` with a space for each placeholder, is a credential.
fn is_literal_credential(names: &[&str], template: &Template, literal: &str, scope: Scope) -> bool {
    let name = names[0];
    let is_sent_to_api = matches!(scope, Scope::Headers | Scope::Request)
        || (scope == Scope::Options && name == "body");
    if is_sent_to_api && has_generated_key(names, literal) {
        return true;
    }
    let has_field = template.0.iter().any(|segment| matches!(segment, TemplateSegment::Item(_)));
    let is_single_token =
        literal.chars().all(|c| c.is_ascii_alphanumeric() || "'+/=_-".contains(c));
    match scope {
        _ if template.has_secret() => false,
        Scope::Fields => is_single_token && is_random(literal) && is_credential(name, literal),
        _ if has_field => is_random(literal) && is_credential(name, literal),
        _ if is_credential(name, literal) => true,
        Scope::Headers => is_header_credential(name, literal),
        Scope::Options | Scope::Request => is_named_credential(name, literal),
    }
}

/// Whether the path of `text` contains a generated key. `text` is checked only if it is an HTTP URL or
/// `is_request_path` is set.
fn has_path_credential(names: &[&str], text: &str, is_request_path: bool) -> bool {
    let path = match text.strip_prefix("https://").or(text.strip_prefix("http://")) {
        Some(rest) => rest.split_once('/').map(|(_, path)| path),
        None => is_request_path.then_some(text),
    };
    let path = path.and_then(|path| path.split(['?', '#']).next());
    path.is_some_and(|path| has_generated_path_segment(names, path))
}

fn suggest_exemption(error: Error, name: &str) -> Error {
    // `error` displays its code at the end of the text. Remove the code, so that it appears once, after the hint.
    let text = error.to_string();
    let message = text.trim_end_matches(&format!(" [{LITERAL_CREDENTIAL_CODE}]"));
    Error::fatal(format!(
        "{message}; if it is not a credential, add {name:?} to `not_secret`, a list at the top of the job file"
    ))
    .with_code(LITERAL_CREDENTIAL_CODE)
}

fn create_credential_error(description: &str) -> Error {
    Error::fatal(format!(
        "{description} belongs in a secret, because a job's text and parameters are stored in the ledger; \
         write ${{secrets.NAME}} instead, and set CHUNKLINE_SECRET_NAME"
    ))
    .with_code(LITERAL_CREDENTIAL_CODE)
}
