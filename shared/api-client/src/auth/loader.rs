//! Builds credentials from an API's secrets, and builds them again when a secret's file changes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use chunkline_core::error::{Error, Result};
use chunkline_core::secret::Secrets;
use chunkline_job::{Api, Auth, Tls};
use parking_lot::Mutex;
use reqwest::header::HeaderName;
use reqwest::{Certificate, Identity};
use tokio::time::Instant;

use super::credential::{Credential, Field};
use super::grant::Grant;
use super::secret_values::SecretValues;
use crate::http::HttpTransport;

/// The minimum interval between periodic reloads of the secrets. A denial forces an immediate reload.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

pub struct Loader {
    api: Api,
    secrets: Secrets,
    state: Mutex<State>,
}

struct State {
    loaded_auth: Arc<LoadedAuth>,
    read_at: Instant,
    /// Whether the latest reload failed, so that a failure is logged once.
    has_reload_failed: bool,
}

/// An API's `auth` and `tls` settings, resolved against one snapshot of its secrets.
pub struct LoadedAuth {
    values: SecretValues,
    pub credential: Option<Credential>,
    pub grant: Option<Grant>,
    pub transport: Option<HttpTransport>,
}

impl Loader {
    pub fn new(api: &Api, secrets: &Secrets) -> Result<Self> {
        let loaded = Arc::new(LoadedAuth::new(api, read_secrets(api, secrets)?, None)?);
        let state = Mutex::new(State {
            loaded_auth: loaded,
            read_at: Instant::now(),
            has_reload_failed: false,
        });
        Ok(Self { api: api.clone(), secrets: secrets.clone(), state })
    }

    pub fn matches(&self, api: &Api, secrets: &Secrets) -> bool {
        self.api.auth == api.auth && self.api.tls == api.tls && self.secrets == *secrets
    }

    /// Returns credentials whose secrets were read within [`RELOAD_INTERVAL`].
    pub fn get_current(&self) -> Arc<LoadedAuth> {
        self.reload_if_older(RELOAD_INTERVAL)
    }

    /// Reads the secrets now. Returns the same `Arc` as before unless one has changed.
    pub fn reload(&self) -> Arc<LoadedAuth> {
        self.reload_if_older(Duration::ZERO)
    }

    /// A rotation is not atomic: a file may be empty, or a certificate may not match its key yet. If the reload fails,
    /// the previous credentials are therefore kept.
    fn reload_if_older(&self, max_age: Duration) -> Arc<LoadedAuth> {
        let state = &mut *self.state.lock();
        if state.read_at.elapsed() >= max_age {
            let result = read_secrets(&self.api, &self.secrets).and_then(|values| {
                if !state.loaded_auth.values.is_equal_to(&values) {
                    let previous = state.loaded_auth.credential.as_ref();
                    state.loaded_auth = Arc::new(LoadedAuth::new(&self.api, values, previous)?);
                    tracing::info!("reloaded the credentials of the API {}", self.api.name);
                }
                Ok(())
            });
            if let (Err(error), false) = (&result, state.has_reload_failed) {
                let name = &self.api.name;
                tracing::warn!("keeping the previous credentials of the API {name}: {error}");
            }
            (state.read_at, state.has_reload_failed) = (Instant::now(), result.is_err());
        }
        state.loaded_auth.clone()
    }
}

fn read_secrets(api: &Api, secrets: &Secrets) -> Result<BTreeMap<String, String>> {
    let read_secret = |name: String| secrets.read_unredacted(&name).map(|value| (name, value));
    api.list_secret_names().into_iter().map(read_secret).collect()
}

impl LoadedAuth {
    fn new(
        api: &Api,
        values: BTreeMap<String, String>,
        previous: Option<&Credential>,
    ) -> Result<Self> {
        let values = SecretValues::new(values);
        let mut loaded = Self { values, credential: None, grant: None, transport: None };
        loaded
            .apply_settings(api, previous)
            .map_err(|error| error.with_code("api_auth_invalid"))?;
        Ok(loaded)
    }

    fn apply_settings(&mut self, api: &Api, previous: Option<&Credential>) -> Result<()> {
        let values = &self.values;
        self.transport = api.tls.as_ref().map(|tls| build_transport(tls, values)).transpose()?;
        let (field, secrets) = match &api.auth {
            None => return Ok(()),
            Some(Auth::OAuth2(settings)) => {
                self.grant = Some(Grant::from_client_credentials(settings, values)?);
                return Ok(());
            }
            Some(Auth::JwtBearer(settings)) => {
                self.grant = Some(Grant::from_jwt_bearer(settings, values)?);
                return Ok(());
            }
            Some(Auth::Bearer { token }) => (
                Field::from_bearer_token(&values.render_template(token))?,
                values.list_referenced_secrets(token),
            ),
            Some(Auth::Basic { username, password }) => {
                let (field, encoded) = Field::from_basic_credentials(
                    &values.render_template(username),
                    &password.as_ref().map_or_default(|password| values.render_template(password)),
                )?;
                let templates = password.iter().chain([username]);
                let secrets =
                    templates.flat_map(|template| values.list_referenced_secrets(template));
                (field, secrets.chain([encoded]).collect())
            }
            Some(Auth::ApiKey { header, query, value }) => {
                let text = values.render_template(value);
                let field = match header {
                    Some(name) => Field::from_header(parse_header_name(name)?, &text)?,
                    None => Field::Query { name: query.clone().unwrap_or_default(), value: text },
                };
                (field, values.list_referenced_secrets(value))
            }
        };
        self.credential = Some(Credential::new(field, secrets, previous));
        Ok(())
    }
}

fn parse_header_name(name: &str) -> Result<HeaderName> {
    HeaderName::try_from(name).map_err(|_| {
        Error::fatal(
            "the `header` of `auth` is not a valid header name; use letters, digits and `-`",
        )
    })
}

fn build_transport(tls: &Tls, values: &SecretValues) -> Result<HttpTransport> {
    let identity = tls.client_certificate.as_ref().map(|certificate| {
        let key = tls.client_key.as_ref().map_or_default(|key| values.render_template(key));
        let pem = format!("{}\n{key}\n", values.render_template(certificate));
        Identity::from_pem(pem.as_bytes()).map_err(|_| {
            Error::fatal(
                "`client_certificate` and `client_key` must contain a PEM certificate and an unencrypted PEM private key",
            )
        })
    });
    let ca_certificates = tls.ca_certificate.as_ref().map(|bundle| {
        let certificates = Certificate::from_pem_bundle(values.render_template(bundle).as_bytes());
        let certificates = certificates.ok().filter(|certificates| !certificates.is_empty());
        certificates.ok_or_else(|| Error::fatal("`ca_certificate` must contain PEM certificates"))
    });
    let ca_certificates = ca_certificates.transpose()?.unwrap_or_default();
    HttpTransport::with_tls(identity.transpose()?, &ca_certificates)
        .map_err(|error| error.at("`tls`"))
}
