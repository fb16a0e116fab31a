//! Applies an API's `auth` and `tls` settings to a request as it is sent.
//!
//! `loader` reads the secrets and detects their rotation. For an OAuth2 `grant`, `tokens` obtains and refreshes the
//! access token. The `credential` that is added to the request comes from `tokens` for OAuth2, and otherwise from
//! `loader`.

mod credential;
mod grant;
mod loader;
mod secret_values;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use chunkline_core::error::Result;
use chunkline_core::secret::{EchoMask, Secrets};
use chunkline_job::Api;
use parking_lot::Mutex;
use reqwest::Url;
use tokio::time::Instant;

use crate::Request;
use crate::classifier::Denial;
use crate::http::HttpTransport;
use credential::Credential;
use loader::{LoadedAuth, Loader};
use tokens::{Token, TokenSource, TokenSubscription};

/// The maximum number of consecutive times that a denied call is resent with renewed credentials. After that, the
/// denial is handled as a normal failure.
const MAX_RENEWALS: u32 = 3;

/// How long the credentials and the token of an API that has no calls stay in memory.
const IDLE_TTL: Duration = Duration::from_hours(1);

/// Static, so that all API clients of a process share their tokens. Each entry has the time of its last use.
static AUTHENTICATORS: Mutex<Vec<(Arc<Authenticator>, Instant)>> = Mutex::new(Vec::new());

/// Fails if a secret of `api`'s `auth` or `tls` is unset or malformed. It sends no request.
pub fn check_credentials(api: &Api, secrets: &Secrets) -> Result<()> {
    if *secrets == Secrets::Placeholder {
        return Ok(());
    }
    let loader = Loader::new(api, secrets);
    loader.map(drop).map_err(|error| error.at(format_args!("the API {}", api.name)))
}

/// Returns why calls to `api` are waiting for an access token, if its token endpoint is failing.
pub fn get_blocked_reason(api: &Api, secrets: &Secrets) -> Option<String> {
    let authenticators = AUTHENTICATORS.lock();
    let (authenticator, _) = authenticators
        .iter()
        .find(|(authenticator, _)| authenticator.loader.matches(api, secrets))?;
    let cause = authenticator.token_source.as_ref()?.get_blocking_error()?;
    Some(format!("the API {} has no access token ({cause})", api.name))
}

/// The state of one combination of `auth`, `tls` and secret provider.
struct Authenticator {
    loader: Arc<Loader>,
    /// `None` unless `auth` is an OAuth2 grant.
    token_source: Option<Arc<TokenSource>>,
}

impl Authenticator {
    fn get_or_create(api: &Api, secrets: &Secrets, http: &HttpTransport) -> Result<Arc<Self>> {
        let (mut authenticators, now) = (AUTHENTICATORS.lock(), Instant::now());
        authenticators.retain(|(authenticator, last_used_at)| {
            Arc::strong_count(authenticator) > 1 || now - *last_used_at < IDLE_TTL
        });
        if let Some((authenticator, last_used_at)) = authenticators
            .iter_mut()
            .find(|(authenticator, _)| authenticator.loader.matches(api, secrets))
        {
            *last_used_at = now;
            return Ok(authenticator.clone());
        }
        let loader = Arc::new(Loader::new(api, secrets)?);
        let has_grant = loader.get_current().grant.is_some();
        let tokens = has_grant.then(|| Arc::new(TokenSource::new(loader.clone(), http.clone())));
        let authenticator = Arc::new(Self { loader, token_source: tokens });
        authenticators.push((authenticator.clone(), now));
        Ok(authenticator)
    }
}

/// The authentication of one call, across its attempts. While it exists, the access token is refreshed before it
/// expires.
pub struct AuthSession {
    authenticator: Arc<Authenticator>,
    subscription: Option<TokenSubscription>,
    /// The number of consecutive denials after which the credentials were renewed.
    renewal_count: u32,
    has_invalidated_token: bool,
}

impl AuthSession {
    /// Returns `None` if `api` has no credentials, or if the origin of `url` differs from that of `api.base_url`.
    /// Redirects stay within the origin of `url`.
    pub fn open(
        api: &Api,
        url: &Url,
        secrets: &Secrets,
        http: &HttpTransport,
    ) -> Result<Option<Self>> {
        if (api.auth.is_none() && api.tls.is_none()) || url.origin() != api.base_url.origin() {
            return Ok(None);
        }
        let authenticator = Authenticator::get_or_create(api, secrets, http)?;
        let subscription =
            authenticator.token_source.as_ref().map(|tokens| tokens.subscribe(api.timeout));
        Ok(Some(Self {
            authenticator,
            subscription,
            renewal_count: 0,
            has_invalidated_token: false,
        }))
    }

    /// Waits until there is a valid access token, if `api` needs one.
    pub async fn wait_for_token(&mut self, api: &Api) -> Result<()> {
        match &mut self.subscription {
            Some(subscription) => subscription.wait_for_token(api.max_wait).await,
            None => Ok(()),
        }
    }

    /// Returns the credentials for one attempt, or `None` if the access token is no longer valid.
    pub fn get_authorization(&self) -> Option<Authorization> {
        let token = match &self.authenticator.token_source {
            Some(tokens) => Some(tokens.get_valid_token()?),
            None => None,
        };
        Some(Authorization { loaded_auth: self.authenticator.loader.get_current(), token })
    }

    /// Records that the API did not deny an attempt with `authorization`.
    pub fn record_acceptance(&mut self, authorization: &Authorization) {
        (self.renewal_count, self.has_invalidated_token) = (0, false);
        if let Some(token) = &authorization.token {
            token.record_acceptance();
        }
    }

    /// Records that the API denied an attempt with `authorization`. Returns whether the call should be sent again,
    /// because a secret has rotated or the access token is being replaced.
    pub fn renew_credentials(&mut self, authorization: &Authorization, denial: Denial) -> bool {
        let Authenticator { loader, token_source: tokens } = &*self.authenticator;
        let mut is_renewed = !Arc::ptr_eq(&authorization.loaded_auth, &loader.reload());
        if let Some((tokens, token)) = tokens.as_ref().zip(authorization.token.as_ref()) {
            token.record_denial();
            if denial == Denial::Unauthenticated {
                if !self.has_invalidated_token && token.is_replaceable() {
                    self.has_invalidated_token = tokens.invalidate_if_current(token);
                }
                is_renewed |= !tokens.is_current(token);
            }
        }
        self.renewal_count += u32::from(is_renewed);
        is_renewed && self.renewal_count <= MAX_RENEWALS
    }
}

/// The credentials of one attempt. They stay redacted for as long as it exists.
pub struct Authorization {
    loaded_auth: Arc<LoadedAuth>,
    token: Option<Arc<Token>>,
}

impl Authorization {
    /// Returns `request` with the credential added.
    pub fn authorize_request(&self, request: &Request) -> Request {
        let mut request = request.clone();
        if let Some(credential) = self.get_credential() {
            credential.add_to_request(&mut request);
        }
        request
    }

    /// Returns the transport for the API's `tls` settings, if it has any.
    pub fn get_transport(&self) -> Option<&HttpTransport> {
        self.loaded_auth.transport.as_ref()
    }

    pub fn get_echo_mask(&self) -> Option<&EchoMask> {
        self.get_credential().map(Credential::get_echo_mask)
    }

    fn get_credential(&self) -> Option<&Credential> {
        self.token.as_ref().map(|token| &token.credential).or(self.loaded_auth.credential.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use chunkline_core::secret::Secret;
    use chunkline_job::Cost;
    use reqwest::Method;

    use super::*;

    #[test]
    fn api_key_is_added_only_to_same_origin_requests() {
        let settings = "base_url = 'https://crm.example/v2'
                        auth = { type = 'api_key', query = 'api key', value = '${secrets.crm}' }";
        let api: Api = toml::from_str(settings).unwrap();
        let secrets = Secrets::Static([("crm".to_owned(), Secret::new("crm+key"))].into());
        let http = HttpTransport::new().unwrap();
        let authorize_url = |url: &str| {
            let (url, method, headers) = (url.parse().unwrap(), Method::GET, Default::default());
            let request = Request { id: 0, method, url, headers, body: None, cost: Cost::ONE };
            let session = AuthSession::open(&api, &request.url, &secrets, &http).unwrap()?;
            Some(session.get_authorization().unwrap().authorize_request(&request).url.to_string())
        };
        assert_eq!(
            authorize_url("https://crm.example/next?api+key=[secret]&q=a%20b,c").unwrap(),
            "https://crm.example/next?q=a%20b,c&api%20key=crm%2Bkey"
        );
        for url in ["http://crm.example/v2", "https://crm.example:8443/v2", "https://a.crm.example"]
        {
            assert_eq!(authorize_url(url), None);
        }
    }
}
