//! `${params.x}`, `${secrets.x}` and `${item.x}` in strings. `$${` is an escaped, literal `${`.

use std::sync::LazyLock;

use chunkline_core::error::{Error, Result, format_name_suggestion};
use chunkline_core::params::Params;
use chunkline_core::secret::Secrets;
use chunkline_core::server_url::check_server_url;
use regex::Regex;
use schemars::JsonSchema;
use serde::Deserialize;

static PLACEHOLDER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\$\$\{|\$\{(?<scope>[^.}]*)\.?(?<name>[^}]*)(?<end>\}?)").expect("valid")
});

/// A string whose parameters are substituted, and whose secrets and item fields are not yet.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Template(pub Vec<TemplateSegment>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TemplateSegment {
    Text(String),
    Secret(String),
    Item(String),
}

impl TryFrom<String> for Template {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let mut segments = Vec::new();
        let mut offset = 0;
        for captures in PLACEHOLDER.captures_iter(&text) {
            let placeholder = captures.get_match();
            segments.push(TemplateSegment::Text(text[offset..placeholder.start()].to_owned()));
            offset = placeholder.end();
            segments.push(match captures.name("scope").map(|scope| scope.as_str()) {
                None => TemplateSegment::Text("${".to_owned()),
                Some(_) if captures["name"].is_empty() || captures["end"].is_empty() => {
                    return Err(build_malformed_placeholder_error(placeholder.as_str()));
                }
                Some("secrets") => TemplateSegment::Secret(captures["name"].to_owned()),
                Some("item") => TemplateSegment::Item(captures["name"].to_owned()),
                Some(_) => return Err(build_malformed_placeholder_error(placeholder.as_str())),
            });
        }
        segments.push(TemplateSegment::Text(text[offset..].to_owned()));
        segments
            .retain(|segment| !matches!(segment, TemplateSegment::Text(text) if text.is_empty()));
        Ok(Self(segments))
    }
}

fn build_malformed_placeholder_error(placeholder: &str) -> Error {
    Error::fatal(format!(
        "`{placeholder}` is not ${{params.NAME}}, ${{secrets.NAME}} or ${{item.NAME}}"
    ))
}

impl Template {
    pub fn has_secret(&self) -> bool {
        self.0.iter().any(|segment| matches!(segment, TemplateSegment::Secret(_)))
    }

    /// Substitutes `secrets`. Fails on an `${item.x}` placeholder, so it is for settings that do not depend on the
    /// item.
    pub fn render(&self, secrets: &Secrets) -> Result<String> {
        let render_segment = |segment: &TemplateSegment| match segment {
            TemplateSegment::Text(text) => Ok(text.clone()),
            TemplateSegment::Secret(name) => Ok(secrets.get(name)?.expose().to_owned()),
            TemplateSegment::Item(name) => {
                Err(Error::fatal(format!("${{item.{name}}} cannot be used here")))
            }
        };
        self.0.iter().map(render_segment).collect()
    }

    /// Like [`Self::render`], and also validates the result as a server URL, including its options.
    pub fn render_url(&self, secrets: &Secrets) -> Result<String> {
        let url = self.render(secrets)?;
        check_server_url(&url)?;
        Ok(url)
    }
}

pub fn fill_params(text: &str, params: &Params) -> Result<String> {
    let mut substituted_text = String::new();
    let mut offset = 0;
    for captures in PLACEHOLDER.captures_iter(text) {
        match captures.name("scope").map(|scope| scope.as_str()) {
            Some("params") if !captures["end"].is_empty() => {
                let name = &captures["name"];
                let value = params.get(name).ok_or_else(|| {
                    let hint = format_name_suggestion(name, params.keys().map(String::as_str));
                    Error::fatal(format!("unknown parameter `{name}`; {hint}"))
                })?;
                if value.contains("${") {
                    return Err(Error::fatal(format!("the parameter `{name}` may not hold `${{`")));
                }
                substituted_text.extend([&text[offset..captures.get_match().start()], value]);
                offset = captures.get_match().end();
            }
            None | Some("secrets" | "item") => {}
            Some(_) => return Err(build_malformed_placeholder_error(&captures[0])),
        }
    }
    Ok(substituted_text + &text[offset..])
}

/// Formats the template with its placeholders, so it never shows a secret's value.
impl std::fmt::Display for Template {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|segment| match segment {
            TemplateSegment::Text(text) => formatter.write_str(text),
            TemplateSegment::Secret(name) => write!(formatter, "${{secrets.{name}}}"),
            TemplateSegment::Item(name) => write!(formatter, "${{item.{name}}}"),
        })
    }
}
