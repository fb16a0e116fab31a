//! One request to an OAuth2 token endpoint, and the interpretation of its response.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use chunkline_core::error::{Error, Result};
use chunkline_core::secret::{TransientSecret, redact};
use chunkline_job::{
    ClientAuthentication, ClientCredentialsGrant, JwtBearerGrant, SigningAlgorithm,
};
use jsonwebtoken::{Algorithm, EncodingKey, Header, get_current_timestamp};
use reqwest::Url;
use reqwest::header::{ACCEPT, HeaderMap, HeaderValue};
use serde_json::{Value, json};

use super::credential::Field;
use super::secret_values::SecretValues;
use crate::classifier::{classify_failure, format_excerpt};
use crate::encoding::percent_encode;
use crate::http::{HttpTransport, Reply};
use crate::{Answer, Trouble, rate_headers};

/// The lifetime assumed when the token endpoint reports none. Salesforce is one such endpoint, and its shortest session
/// lasts 15 minutes.
const DEFAULT_TOKEN_LIFETIME: Duration = Duration::from_mins(10);

/// Bounds a reported lifetime and a `Retry-After`, so that adding either to a time cannot overflow.
const MAX_REPORTED_DURATION: Duration = Duration::from_hours(24);

/// Salesforce rejects an assertion that expires more than three minutes from now.
const ASSERTION_LIFETIME_SECONDS: u64 = 170;

/// `iat` is backdated by this many seconds, since a server whose clock is behind rejects an `iat` in its future.
const CLOCK_SKEW_SECONDS: u64 = 10;

pub struct Grant {
    token_url: Url,
    headers: HeaderMap,
    form: BTreeMap<String, String>,
    assertion: Option<Assertion>,
    token_lifetime: Option<Duration>,
    /// A secret that is derived from the configured ones, and is redacted while the grant exists.
    _derived_secret: Option<TransientSecret>,
}

/// The parts of a JWT that are the same in every token request.
struct Assertion {
    header: Header,
    claims: BTreeMap<String, String>,
    key: EncodingKey,
}

pub struct IssuedToken {
    pub value: TransientSecret,
    pub lifetime: Duration,
}

pub struct TokenFailure {
    /// Its class is `Transient` if the request may succeed later.
    pub error: Error,
    pub retry_after: Option<Duration>,
}

impl From<Error> for TokenFailure {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None }
    }
}

impl Grant {
    pub fn from_client_credentials(
        settings: &ClientCredentialsGrant,
        values: &SecretValues,
    ) -> Result<Self> {
        let client_id = values.render_template(&settings.client_id);
        let client_secret = values.render_template(&settings.client_secret);
        let mut form = BTreeMap::from([("grant_type".into(), "client_credentials".into())]);
        form.extend(format_scope(&settings.scopes.0));
        let (mut headers, mut derived_secret) = (HeaderMap::new(), None);
        match settings.client_authentication {
            ClientAuthentication::ClientSecretPost => form
                .extend([("client_id".into(), client_id), ("client_secret".into(), client_secret)]),
            // RFC 6749, section 2.3.1, requires both values to be URL-encoded first.
            ClientAuthentication::ClientSecretBasic => {
                let (field, encoded) = Field::from_basic_credentials(
                    &percent_encode(&client_id),
                    &percent_encode(&client_secret),
                )?;
                if let Field::Header(name, value) = field {
                    headers.insert(name, value);
                }
                derived_secret = Some(encoded);
            }
        }
        form.extend(values.render_table(&settings.parameters));
        Ok(Self {
            token_url: settings.token_url.clone(),
            headers,
            form,
            assertion: None,
            token_lifetime: settings.token_lifetime,
            _derived_secret: derived_secret,
        })
    }

    pub fn from_jwt_bearer(settings: &JwtBearerGrant, values: &SecretValues) -> Result<Self> {
        let key_text = values.render_template(&settings.private_key);
        let key_file: Value = serde_json::from_str(&key_text).unwrap_or_default();
        let pem =
            TransientSecret::new(key_file["private_key"].as_str().unwrap_or(&key_text).into());
        let (algorithm, key) = parse_signing_key(settings.algorithm, pem.expose().as_bytes());
        let mut header = Header::new(algorithm);
        header.kid = settings.key_id.as_ref().map(|key_id| values.render_template(key_id));

        let mut claims = BTreeMap::from([("aud".to_owned(), settings.token_url.to_string())]);
        for (name, template) in [
            ("iss", Some(&settings.issuer)),
            ("sub", settings.subject.as_ref()),
            ("aud", settings.audience.as_ref()),
        ] {
            claims.extend(template.map(|template| (name.into(), values.render_template(template))));
        }
        claims.extend(format_scope(&settings.scopes.0));
        claims.extend(values.render_table(&settings.claims));
        let assertion = Assertion { header, claims, key: key.map_err(build_key_error)? };
        // Some invalid keys are detected only by signing.
        assertion.sign_claims()?;

        let grant_type = "urn:ietf:params:oauth:grant-type:jwt-bearer";
        let mut form = BTreeMap::from([("grant_type".into(), grant_type.into())]);
        form.extend(values.render_table(&settings.parameters));
        Ok(Self {
            token_url: settings.token_url.clone(),
            headers: HeaderMap::new(),
            form,
            assertion: Some(assertion),
            token_lifetime: settings.token_lifetime,
            _derived_secret: Some(pem),
        })
    }

    pub async fn request_token(
        &self,
        http: &HttpTransport,
        timeout: Duration,
    ) -> Result<IssuedToken, TokenFailure> {
        let assertion = self.assertion.as_ref().map(Assertion::sign_claims).transpose()?;
        let (mut headers, mut form) = (self.headers.clone(), self.form.clone());
        headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        form.extend(assertion.as_ref().map(|jwt| ("assertion".into(), jwt.expose().into())));
        let error = match http.post_form(&self.token_url, headers, &form, timeout).await {
            Reply::Response(response) => return self.parse_token_response(&response),
            Reply::Failed(_, cause) | Reply::Truncated { cause, .. } => {
                Error::transient(redact(&cause))
            }
            Reply::NonRetryable(error) => error.escalate_to_fatal(),
            Reply::Redirect { status, .. } => build_response_error(&format!(
                "HTTP {}: a redirect is not followed",
                status.as_u16()
            )),
        };
        Err(error.into())
    }

    fn parse_token_response(&self, response: &Answer) -> Result<IssuedToken, TokenFailure> {
        if !response.status.is_success() {
            let retry_after = rate_headers::get_retry_after(&response.headers, SystemTime::now());
            let error = match classify_failure(response) {
                Trouble::Passing(cause) | Trouble::Rate(cause) | Trouble::NotYet(cause) => {
                    Error::transient(cause)
                }
                Trouble::Quota(cause) => Error::exhausted(cause).with_code("api_quota_response"),
                Trouble::Item(cause) | Trouble::Denied(cause) | Trouble::Fatal(cause) => {
                    build_denial_error(&cause)
                }
            };
            return Err(TokenFailure { error, retry_after: retry_after.and_then(to_duration) });
        }
        // Error messages never include the whole body, since it may contain a token in a field other than
        // `access_token`.
        let body: Value = serde_json::from_slice(&response.body).unwrap_or_default();
        let is_valid = |token: &&str| !token.is_empty() && Field::from_bearer_token(token).is_ok();
        let Some(token) = body["access_token"].as_str().filter(is_valid) else {
            let error = match body["error"].as_str() {
                Some(reason) => build_denial_error(&format_excerpt(reason)),
                None => build_response_error("the response is not JSON with an `access_token`"),
            };
            return Err(error.into());
        };
        let lifetimes = read_lifetime(&body, token).into_iter().chain(self.token_lifetime);
        let lifetime = lifetimes.min().unwrap_or(DEFAULT_TOKEN_LIFETIME).min(MAX_REPORTED_DURATION);
        Ok(IssuedToken { value: TransientSecret::new(token.to_owned()), lifetime })
    }
}

impl Assertion {
    fn sign_claims(&self) -> Result<TransientSecret> {
        let (mut claims, now) = (json!(self.claims), get_current_timestamp());
        claims["iat"] = (now - CLOCK_SKEW_SECONDS).into();
        claims["exp"] = (now + ASSERTION_LIFETIME_SECONDS).into();
        claims["jti"] = format!("{:032x}", rand::random::<u128>()).into();
        let jwt = jsonwebtoken::encode(&self.header, &claims, &self.key);
        jwt.map(TransientSecret::new).map_err(build_key_error)
    }
}

fn parse_signing_key(
    algorithm: SigningAlgorithm,
    pem: &[u8],
) -> (Algorithm, jsonwebtoken::errors::Result<EncodingKey>) {
    match algorithm {
        SigningAlgorithm::Rs256 => (Algorithm::RS256, EncodingKey::from_rsa_pem(pem)),
        SigningAlgorithm::Rs384 => (Algorithm::RS384, EncodingKey::from_rsa_pem(pem)),
        SigningAlgorithm::Rs512 => (Algorithm::RS512, EncodingKey::from_rsa_pem(pem)),
        SigningAlgorithm::Ps256 => (Algorithm::PS256, EncodingKey::from_rsa_pem(pem)),
        SigningAlgorithm::Es256 => (Algorithm::ES256, EncodingKey::from_ec_pem(pem)),
        SigningAlgorithm::Es384 => (Algorithm::ES384, EncodingKey::from_ec_pem(pem)),
    }
}

fn format_scope(scopes: &[String]) -> Option<(String, String)> {
    (!scopes.is_empty()).then(|| ("scope".to_owned(), scopes.join(" ")))
}

/// Returns the `expires_in` of `body` (a number or a numeric string). Failing that, if `token` is a JWT, returns the
/// time until its `exp` claim.
fn read_lifetime(body: &Value, token: &str) -> Option<Duration> {
    let expires_in = &body["expires_in"];
    let seconds = expires_in.as_f64().or_else(|| expires_in.as_str()?.parse().ok());
    seconds.and_then(to_duration).or_else(|| {
        let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
        // Add 1 second, since `get_current_timestamp` rounds down to whole seconds.
        to_duration(claims["exp"].as_f64()? - (get_current_timestamp() + 1) as f64)
    })
}

fn to_duration(seconds: f64) -> Option<Duration> {
    (seconds > 0.0)
        .then(|| Duration::from_secs_f64(seconds.min(MAX_REPORTED_DURATION.as_secs_f64())))
}

fn build_key_error(error: jsonwebtoken::errors::Error) -> Error {
    Error::fatal(format!(
        "`private_key` is not an unencrypted PEM private key for `algorithm` ({error}); an EC key must be in PKCS #8"
    ))
}

fn build_denial_error(cause: &str) -> Error {
    Error::fatal(format!("the settings of `auth` were rejected: {cause}"))
        .with_code("api_token_denied")
}

fn build_response_error(cause: &str) -> Error {
    Error::fatal(format!("{cause}; check `token_url`")).with_code("api_token_response_invalid")
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

    use super::*;

    #[test]
    fn the_lifetime_comes_from_expires_in_or_from_the_token() {
        for (expires_in, expected) in [
            (json!(3), Some(Duration::from_secs(3))),
            (json!("3599"), Some(Duration::from_secs(3599))),
            (json!(1e300), Some(MAX_REPORTED_DURATION)),
            (json!(0), None),
            (json!(-1), None),
            (json!("NaN"), None),
            (Value::Null, None),
        ] {
            assert_eq!(read_lifetime(&json!({ "expires_in": expires_in }), "opaque"), expected);
        }
        let parts = [json!({ "alg": "RS256" }), json!({ "exp": get_current_timestamp() + 7200 })];
        let [header, claims] = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
        let lifetime = read_lifetime(&json!({}), &format!("{header}.{claims}.c2ln")).unwrap();
        assert!((3600..7200).contains(&lifetime.as_secs()), "{lifetime:?}");
    }
}
