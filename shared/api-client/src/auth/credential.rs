//! The header or query parameter that authenticates a request.

use base64::prelude::{BASE64_STANDARD, Engine};
use chunkline_core::error::{Error, Result};
use chunkline_core::secret::{EchoMask, TransientSecret};
use itertools::Itertools;
use reqwest::header::{AUTHORIZATION, HeaderName, HeaderValue};
use url::form_urlencoded;

use crate::Request;
use crate::encoding::{parse_header_value, percent_encode};

/// The maximum number of secrets from earlier credentials that stay masked after a rotation. An API may replay a
/// response that echoes one of them.
const MAX_PREVIOUS_SECRETS: usize = 4;

pub enum Field {
    Header(HeaderName, HeaderValue),
    Query { name: String, value: String },
}

impl Field {
    pub fn from_header(name: HeaderName, value: &str) -> Result<Self> {
        let mut value = parse_header_value(&name, value).map_err(Error::escalate_to_fatal)?;
        value.set_sensitive(true);
        Ok(Self::Header(name, value))
    }

    pub fn from_bearer_token(token: &str) -> Result<Self> {
        Self::from_header(AUTHORIZATION, &format!("Bearer {token}"))
    }

    /// Returns the header, and its Base64 value, which is a secret too.
    pub fn from_basic_credentials(
        username: &str,
        password: &str,
    ) -> Result<(Self, TransientSecret)> {
        let encoded =
            TransientSecret::new(BASE64_STANDARD.encode(format!("{username}:{password}")));
        Ok((Self::from_header(AUTHORIZATION, &format!("Basic {}", encoded.expose()))?, encoded))
    }
}

pub struct Credential {
    field: Field,
    /// The secrets in `field`, followed by those of earlier credentials.
    secrets: Vec<TransientSecret>,
    echo_mask: EchoMask,
}

impl Credential {
    /// `secrets` are the sensitive values in `field`, and `previous` is the credential that this one replaces.
    pub fn new(field: Field, mut secrets: Vec<TransientSecret>, previous: Option<&Self>) -> Self {
        let previous_secrets = previous.into_iter().flat_map(|previous| &previous.secrets);
        secrets.extend(previous_secrets.take(MAX_PREVIOUS_SECRETS).cloned());
        let echo_mask = EchoMask::from_values(secrets.iter().map(TransientSecret::expose));
        Self { field, secrets, echo_mask }
    }

    pub fn get_echo_mask(&self) -> &EchoMask {
        &self.echo_mask
    }

    /// Replaces any header or parameter of the same name, since a URL from a response may contain a masked or outdated
    /// API key.
    pub fn add_to_request(&self, request: &mut Request) {
        match &self.field {
            Field::Header(name, value) => _ = request.headers.insert(name, value.clone()),
            Field::Query { name, value } => {
                let has_other_name = |pair: &&str| {
                    form_urlencoded::parse(pair.as_bytes()).any(|(other, _)| other != **name)
                };
                let pair = format!("{}={}", percent_encode(name), percent_encode(value));
                let pairs = request.url.query().unwrap_or_default().split('&');
                let query = pairs.filter(has_other_name).chain([pair.as_str()]).join("&");
                request.url.set_query(Some(&query));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use chunkline_core::secret::redact;

    use super::*;

    #[test]
    fn only_the_latest_tokens_are_masked() {
        let format_token = |index: usize| format!("rotating-{index:04}-token");
        let latest_credential = (0..100).fold(None, |previous: Option<Credential>, index| {
            let token = TransientSecret::new(format_token(index));
            let field = Field::from_bearer_token(token.expose()).unwrap();
            Some(Credential::new(field, vec![token], previous.as_ref()))
        });
        let latest_credential = latest_credential.unwrap();
        for index in 0..100 {
            let token = format_token(index);
            let expected = if index >= 99 - MAX_PREVIOUS_SECRETS { "[secret]" } else { &token };
            assert_eq!(redact(&token), expected);
            assert_eq!(
                latest_credential.get_echo_mask().apply(token.as_bytes()),
                expected.as_bytes()
            );
        }
    }
}
