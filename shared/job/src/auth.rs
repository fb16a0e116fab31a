//! `auth` and `tls` of an API: the credentials that the API client adds to each request.

use std::collections::BTreeMap;
use std::time::Duration;

use chunkline_core::error::{Error, Result};
use chunkline_core::secret::detection::is_credential;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};
use url::Url;

use crate::api::parse_optional_duration;
use crate::{Api, ConfigTable, OneOrMany, Template, TemplateSegment};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
#[serde(expecting = "a table such as { type = \"bearer\", token = \"${secrets.NAME}\" }")]
pub enum Auth {
    /// `Authorization: Bearer TOKEN`.
    Bearer { token: Template },
    /// `Authorization: Basic …`.
    Basic { username: Template, password: Option<Template> },
    /// A key in either the `header` or the `query` parameter of this name.
    ApiKey { header: Option<String>, query: Option<String>, value: Template },
    /// The OAuth2 client credentials grant.
    #[serde(rename = "oauth2")]
    OAuth2(ClientCredentialsGrant),
    /// The OAuth2 JWT bearer grant of RFC 7523.
    JwtBearer(JwtBearerGrant),
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClientCredentialsGrant {
    /// The token endpoint.
    #[serde(deserialize_with = "parse_token_url")]
    #[schemars(with = "String")]
    pub token_url: Url,
    pub client_id: Template,
    /// `${secrets.NAME}`.
    pub client_secret: Template,
    /// How the client's id and secret are sent. The default is client_secret_basic.
    #[serde(default)]
    pub client_authentication: ClientAuthentication,
    #[serde(default)]
    pub scopes: OneOrMany<String>,
    /// More form fields for the token request, such as `audience`.
    #[serde(default)]
    pub parameters: BTreeMap<String, Template>,
    /// An upper bound on a token's lifetime, for an endpoint that reports none or a wrong one.
    #[serde(default, deserialize_with = "parse_optional_duration")]
    #[schemars(with = "Option<String>")]
    pub token_lifetime: Option<Duration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ClientAuthentication {
    #[default]
    ClientSecretBasic,
    ClientSecretPost,
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JwtBearerGrant {
    /// The token endpoint.
    #[serde(deserialize_with = "parse_token_url")]
    #[schemars(with = "String")]
    pub token_url: Url,
    /// `${secrets.NAME}`: a PEM private key, or the JSON key file of a Google service account.
    pub private_key: Template,
    /// The default is RS256.
    #[serde(default)]
    pub algorithm: SigningAlgorithm,
    /// The `kid` header.
    pub key_id: Option<Template>,
    /// The `iss` claim.
    pub issuer: Template,
    /// The `sub` claim.
    pub subject: Option<Template>,
    /// The `aud` claim. The default is `token_url`.
    pub audience: Option<Template>,
    /// The `scope` claim.
    #[serde(default)]
    pub scopes: OneOrMany<String>,
    /// More claims.
    #[serde(default)]
    pub claims: BTreeMap<String, Template>,
    /// More form fields for the token request.
    #[serde(default)]
    pub parameters: BTreeMap<String, Template>,
    /// An upper bound on a token's lifetime, for an endpoint that reports none or a wrong one.
    #[serde(default, deserialize_with = "parse_optional_duration")]
    #[schemars(with = "Option<String>")]
    pub token_lifetime: Option<Duration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum SigningAlgorithm {
    #[default]
    Rs256,
    Rs384,
    Rs512,
    Ps256,
    Es256,
    Es384,
}

/// Each setting is PEM text, usually `${secrets.NAME}`.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The client's certificate chain. It may also contain the private key.
    pub client_certificate: Option<Template>,
    /// The private key of `client_certificate`.
    pub client_key: Option<Template>,
    /// Certificate authorities to trust in addition to the system's.
    pub ca_certificate: Option<Template>,
}

/// A setting of `auth` or `tls` that may reference secrets.
struct Setting<'a> {
    name: &'a str,
    template: &'a Template,
    is_credential: bool,
}

impl<'a> Setting<'a> {
    fn new(name: &'a str, template: &'a Template, is_credential: bool) -> Self {
        Self { name, template, is_credential }
    }

    /// Converts a user-defined entry of `parameters` or `claims`. `is_credential` is inferred from its name and value.
    fn from_entry((name, template): (&'a String, &'a Template)) -> Self {
        Self::new(name, template, is_credential(name, &template.to_string()))
    }
}

impl Auth {
    fn list_settings(&self) -> Vec<Setting<'_>> {
        match self {
            Self::Bearer { token } => vec![Setting::new("token", token, true)],
            Self::ApiKey { value, .. } => vec![Setting::new("value", value, true)],
            // Some APIs take the key as the username, with no password or a placeholder such as `X`.
            Self::Basic { username, password } => {
                match password.as_ref().filter(|password| password.to_string().len() > 1) {
                    Some(password) => vec![
                        Setting::new("username", username, false),
                        Setting::new("password", password, true),
                    ],
                    None => vec![Setting::new("username", username, true)],
                }
            }
            Self::OAuth2(grant) => [
                Setting::new("client_id", &grant.client_id, false),
                Setting::new("client_secret", &grant.client_secret, true),
            ]
            .into_iter()
            .chain(grant.parameters.iter().map(Setting::from_entry))
            .collect(),
            Self::JwtBearer(grant) => [
                ("private_key", Some(&grant.private_key), true),
                ("key_id", grant.key_id.as_ref(), false),
                ("issuer", Some(&grant.issuer), false),
                ("subject", grant.subject.as_ref(), false),
                ("audience", grant.audience.as_ref(), false),
            ]
            .into_iter()
            .filter_map(select_present_setting)
            .chain(grant.claims.iter().chain(&grant.parameters).map(Setting::from_entry))
            .collect(),
        }
    }
}

impl Tls {
    fn list_settings(&self) -> Vec<Setting<'_>> {
        let settings = [
            ("client_certificate", self.client_certificate.as_ref(), self.client_key.is_none()),
            ("client_key", self.client_key.as_ref(), true),
            ("ca_certificate", self.ca_certificate.as_ref(), false),
        ];
        settings.into_iter().filter_map(select_present_setting).collect()
    }
}

fn select_present_setting<'a>(
    (name, template, is_credential): (&'a str, Option<&'a Template>, bool),
) -> Option<Setting<'a>> {
    Some(Setting::new(name, template?, is_credential))
}

impl Api {
    /// Returns the names of the secrets that `auth` and `tls` reference.
    pub fn list_secret_names(&self) -> Vec<String> {
        let segments = self.list_auth_settings().flat_map(|setting| &setting.template.0);
        let names = segments.filter_map(|segment| match segment {
            TemplateSegment::Secret(name) => Some(name.clone()),
            _ => None,
        });
        names.collect()
    }

    /// Returns the settings that determine which data the API's responses may contain, or an empty list for an API
    /// without credentials. A secret is represented by its name, so a rotation does not change the result.
    pub fn get_account_identity(&self) -> Vec<String> {
        let grant = match &self.auth {
            Some(
                Auth::OAuth2(ClientCredentialsGrant { token_url, scopes, .. })
                | Auth::JwtBearer(JwtBearerGrant { token_url, scopes, .. }),
            ) => Some(format!("{token_url} {}", scopes.0.join(" "))),
            _ => None,
        };
        self.list_auth_settings()
            .filter(|setting| !matches!(setting.name, "key_id" | "ca_certificate"))
            .map(|Setting { name, template, .. }| format!("{name}={template}"))
            .chain(grant)
            .collect()
    }

    fn list_auth_settings(&self) -> impl Iterator<Item = Setting<'_>> {
        let auth_settings = self.auth.iter().flat_map(Auth::list_settings);
        auth_settings.chain(self.tls.iter().flat_map(Tls::list_settings))
    }

    /// Validates `auth` and `tls`. `table` is the API's table.
    pub(crate) fn validate_auth(&self, table: &ConfigTable) -> Result<()> {
        // Unlike `ConfigTable::table_error`, this does not quote the line, which may contain a credential.
        let build_error = |key: &str, message: &str| match table.child(key).get_value() {
            Ok(value) => {
                let (line_number, _) = table.file.find_line(value.span().start);
                let path = table.file.path.display();
                Error::fatal(format!("{path}, line {line_number}: {message}"))
            }
            Err(error) => error,
        };
        let tables = [
            ("auth", self.auth.as_ref().map_or_default(Auth::list_settings)),
            ("tls", self.tls.as_ref().map_or_default(Tls::list_settings)),
        ];
        for (key, settings) in tables {
            for Setting { name, template, is_credential } in settings {
                if template.0.iter().any(|segment| matches!(segment, TemplateSegment::Item(_))) {
                    let message = format!("`{name}` cannot reference an item's field");
                    return Err(build_error(key, &message).with_code("api_auth_invalid"));
                }
                if is_credential && !template.has_secret() {
                    let message = format!(
                        "the value of `{name}` belongs in a secret, because a job's text and parameters are stored \
                         in the ledger; write ${{secrets.NAME}} instead, and set CHUNKLINE_SECRET_NAME"
                    );
                    return Err(build_error(key, &message).with_code("literal_credential"));
                }
            }
        }
        let (key, message) = match (&self.auth, &self.tls) {
            (Some(Auth::ApiKey { header, query, .. }), _)
                if header.is_some() == query.is_some() =>
            {
                ("auth", "an `api_key` needs exactly one of `header` and `query`")
            }
            (_, Some(Tls { client_certificate: None, client_key: Some(_), .. })) => {
                ("tls", "`client_key` needs a `client_certificate`")
            }
            (_, Some(_)) if self.base_url.scheme() != "https" => {
                ("tls", "`tls` needs a `base_url` that starts with https://")
            }
            _ => return Ok(()),
        };
        Err(build_error(key, message).with_code("api_auth_invalid"))
    }
}

fn parse_token_url<'de, D: Deserializer<'de>>(input: D) -> Result<Url, D::Error> {
    let text = String::deserialize(input)?;
    let url = Url::parse(&text).ok().filter(|url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
            && !text.contains("${")
    });
    url.ok_or_else(|| {
        de::Error::custom("`token_url` must be an http:// or https:// URL with no user or secret")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Job, JobFile};

    const OAUTH2: &str = "type = 'oauth2', token_url = 'https://id.example/token'";

    fn parse_api(settings: &str) -> Result<Api> {
        let text = format!(
            "name = 'job'\nparams.value.default = 'hunter'\n[apis.crm]\nbase_url = 'https://crm.example'\n{settings}
             [[steps]]\nname = 'step'\nsql = 'SELECT 1'"
        );
        let job = Job::new(JobFile { path: "job.toml".into(), text }, &[])?;
        job.check_credentials()?;
        Ok(job.apis["crm"].clone())
    }

    #[test]
    fn a_literal_credential_is_rejected_and_not_quoted() {
        for settings in [
            "auth = { type = 'bearer', token = 'hunter' }",
            "auth = { type = 'bearer', token = '${params.value}' }",
            "auth = { type = 'basic', username = '${secrets.user}', password = 'hunter' }",
            "auth = { type = 'basic', username = 'hunter', password = 'X' }",
            "auth = { type = 'api_key', query = 'k', value = 'hunter' }",
            &format!("auth = {{ {OAUTH2}, client_id = 'app', client_secret = 'hunter' }}"),
            &format!(
                "auth = {{ {OAUTH2}, client_id = 'app', client_secret = '${{secrets.a}}', parameters.password = 'hunter' }}"
            ),
            "auth = { type = 'jwt_bearer', token_url = 'https://id.example', issuer = 'app', private_key = 'hunter' }",
            "tls = { client_certificate = '${secrets.a}', client_key = 'hunter' }",
        ] {
            let error = parse_api(settings).unwrap_err();
            assert_eq!(error.code(), Some("literal_credential"), "{settings}: {error}");
            let message = error.to_string();
            assert!(message.contains("line 5") && !message.contains("hunter"), "{message}");
        }
    }

    #[test]
    fn inconsistent_settings_are_rejected() {
        for settings in [
            "auth = { type = 'api_key', value = '${secrets.a}' }",
            "auth = { type = 'api_key', header = 'k', query = 'k', value = '${secrets.a}' }",
            "auth = { type = 'bearer', token = '${item.token}' }",
            "tls = { client_key = '${secrets.a}' }",
        ] {
            assert_eq!(parse_api(settings).unwrap_err().code(), Some("api_auth_invalid"));
        }
        let error = parse_api(&format!("auth = {{ {OAUTH2}, scope = 'a' }}")).unwrap_err();
        assert!(error.to_string().contains("did you mean `scopes`?"), "{error}");
    }

    #[test]
    fn the_account_identity_depends_on_the_client_and_its_scopes() {
        let get_identity = |settings: &str| {
            let auth =
                format!("auth = {{ {OAUTH2}, client_secret = '${{secrets.a}}', {settings} }}");
            parse_api(&auth).unwrap().get_account_identity()
        };
        let identity = get_identity("client_id = '0oa1b2c3d4E5f6G7h8i9'");
        assert_eq!(
            identity,
            get_identity("client_id = '0oa1b2c3d4E5f6G7h8i9', token_lifetime = '5s'")
        );
        assert_ne!(identity, get_identity("client_id = 'other'"));
        assert_ne!(identity, get_identity("client_id = '0oa1b2c3d4E5f6G7h8i9', scopes = 'admin'"));
        assert!(parse_api("").unwrap().get_account_identity().is_empty());
    }
}
