//! Sends one HTTP request and reads its response. Retries and redirects are left to the caller, since each needs a new
//! permit.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::error::Error as _;
use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use chunkline_core::error::{Error, Result};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use mime::Mime;
use regex::bytes::Regex;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, LOCATION};
use reqwest::{
    Certificate, Client, ClientBuilder, Identity, Method, RequestBuilder, StatusCode, Url,
    redirect, retry,
};
use url::Host;

use crate::limiter::FailureKind;
use crate::{Answer, Request};

/// The maximum body size: enough for a large batch of embeddings, while bounding the memory that one call uses.
const MAX_RESPONSE_MIB: usize = 16;

/// Shorter than the default `timeout`, so that an unreachable host is not classified as a request timeout.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

static XML_ENCODING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?-u)^\s*<\?xml[^>]*encoding\s*=\s*["']([\w-]+)"#).expect("the regex is valid")
});

/// The TLS alerts with which a server rejects a client certificate, or requires one.
static CERTIFICATE_ALERT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new("received fatal alert: ([A-Za-z]*Certificate|UnknownCA|AccessDenied|DecryptError)")
        .expect("the regex is valid")
});

#[derive(Clone)]
pub struct HttpTransport {
    proxied_client: Client,
    /// Bypasses the proxy. Used for loopback URLs, which a proxy would resolve to its own host.
    direct_client: Client,
}

pub enum Reply {
    Response(Answer),
    Redirect {
        status: StatusCode,
        location: String,
    },
    /// The status was 2xx, so the request took effect, but the body could not be read.
    Truncated {
        status: StatusCode,
        cause: String,
        /// False for a body that is too large or cannot be decompressed.
        is_retryable: bool,
    },
    Failed(FailureKind, String),
    /// A retry would fail in the same way.
    NonRetryable(Error),
}

impl HttpTransport {
    pub fn new() -> Result<Self> {
        Self::with_tls(None, &[])
    }

    /// Presents the client certificate `identity`, and trusts `ca_certificates` in addition to the system's CAs.
    pub fn with_tls(identity: Option<Identity>, ca_certificates: &[Certificate]) -> Result<Self> {
        let build_client = |mut builder: ClientBuilder| {
            if let Some(identity) = &identity {
                builder = builder.identity(identity.clone());
            }
            let client = builder
                .tls_certs_merge(ca_certificates.iter().cloned())
                .user_agent(concat!("chunkline/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(CONNECT_TIMEOUT)
                .redirect(redirect::Policy::none())
                .retry(retry::never())
                .build();
            client.map_err(|error| {
                Error::fatal(format!("cannot set up HTTP: {}", format_root_cause(error)))
            })
        };
        Ok(Self {
            proxied_client: build_client(Client::builder())?,
            direct_client: build_client(Client::builder().no_proxy())?,
        })
    }

    /// Returns a future that sends `request` when it is first polled.
    pub fn prepare_request(
        &self,
        request: &Request,
        timeout: Duration,
    ) -> impl Future<Output = Reply> + use<> {
        let client = self.select_client(&request.url);
        let mut request_builder = client.request(request.method.clone(), request.url.clone());
        if let Some(body) = &request.body {
            request_builder = request_builder.body(body.clone());
        }
        let request_builder = request_builder.headers(request.headers.clone()).timeout(timeout);
        async move {
            send_request(request_builder, timeout)
                .await
                .unwrap_or_else(|error| classify_error(error, timeout))
        }
    }

    pub async fn post_form(
        &self,
        url: &Url,
        headers: HeaderMap,
        form: &BTreeMap<String, String>,
        timeout: Duration,
    ) -> Reply {
        let request = self.select_client(url).post(url.clone()).headers(headers).form(form);
        let result = send_request(request.timeout(timeout), timeout).await;
        result.unwrap_or_else(|error| classify_error(error, timeout))
    }

    fn select_client(&self, url: &Url) -> &Client {
        if is_loopback(url) { &self.direct_client } else { &self.proxied_client }
    }
}

async fn send_request(request: RequestBuilder, timeout: Duration) -> reqwest::Result<Reply> {
    let mut response = request.send().await?;
    let (status, headers) = (response.status(), response.headers());
    if let Some(location) = headers.get(LOCATION).filter(|_| status.is_redirection()) {
        let location = String::from_utf8_lossy(location.as_bytes()).into_owned();
        return Ok(Reply::Redirect { status, location });
    }
    let headers = headers.clone();
    let content_length = response.content_length().unwrap_or(0);
    let mut body = Vec::new();
    while content_length.max(body.len() as u64) <= (MAX_RESPONSE_MIB << 20) as u64 {
        match response.chunk().await {
            Ok(Some(bytes)) => body.extend_from_slice(&bytes),
            Ok(None) => {
                let body = convert_to_utf8(&headers, body);
                return Ok(Reply::Response(Answer { status, headers, body }));
            }
            Err(error) if status.is_success() => {
                return Ok(build_truncated_reply(status, error, timeout));
            }
            Err(error) => return Err(error),
        }
    }
    let cause =
        format!("the response is larger than {MAX_RESPONSE_MIB} MiB; request less data per call");
    Ok(match status.is_success() {
        true => Reply::Truncated { status, cause, is_retryable: false },
        false => Reply::NonRetryable(Error::item(cause)),
    })
}

fn build_truncated_reply(status: StatusCode, error: reqwest::Error, timeout: Duration) -> Reply {
    use io::ErrorKind::{InvalidData, InvalidInput, Other};
    let root_cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
    let root_kind =
        root_cause.and_then(|root_cause| root_cause.downcast_ref().map(io::Error::kind));
    let is_corrupt = matches!(root_kind, Some(InvalidData | InvalidInput | Other));
    let description = match (error.is_timeout(), is_corrupt) {
        (true, _) => {
            format!("did not end within the `timeout` of {}", humantime::format_duration(timeout))
        }
        (false, true) => format!("cannot be decoded: {}", format_root_cause(error)),
        (false, false) => format!("is truncated: {}", format_root_cause(error)),
    };
    let cause = format!("HTTP {}, but the response body {description}", status.as_u16());
    Reply::Truncated { status, cause, is_retryable: !is_corrupt }
}

/// Converts `body` to UTF-8. The source encoding comes from the byte-order mark, else the charset of `Content-Type`,
/// else the XML declaration. A body that is not valid in that encoding is returned unchanged.
fn convert_to_utf8(headers: &HeaderMap, body: Vec<u8>) -> Vec<u8> {
    let content_type =
        headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.parse().ok());
    let content_type: Mime = content_type.unwrap_or(mime::TEXT_PLAIN);
    let label = content_type.get_param(mime::CHARSET).map(|charset| charset.as_str().as_bytes());
    let label = label.or_else(|| Some(XML_ENCODING.captures(&body)?.get(1)?.as_bytes()));
    let encoding = match label.and_then(Encoding::for_label) {
        _ if [mime::IMAGE, mime::AUDIO, mime::VIDEO].contains(&content_type.type_()) => {
            return body;
        }
        // Many servers declare ISO-8859-1 by default, regardless of the actual encoding.
        Some(encoding) if encoding == WINDOWS_1252 && str::from_utf8(&body).is_ok() => UTF_8,
        encoding => encoding.unwrap_or(UTF_8),
    };
    match encoding.decode(&body) {
        (Cow::Borrowed(text), ..) if text.len() == body.len() => body,
        (text, _, false) => text.into_owned().into_bytes(),
        _ => body,
    }
}

/// Sets the URL of `request` to `location`. Fails if `location` has a different origin, since that origin would receive
/// the request's secrets.
pub fn apply_redirect(request: &mut Request, status: StatusCode, location: &str) -> Result<()> {
    let target = request.url.join(location);
    let target = target.map_err(|error| {
        Error::item(format!("the `Location` of a redirect is not a valid URL: {error}"))
    })?;
    if target.origin() != request.url.origin() {
        return Err(Error::fatal(format!(
            "it redirects to {}, which was not called; if that is the API, make it the base_url",
            target.origin().ascii_serialization()
        )));
    }
    request.url = target;
    if status == StatusCode::SEE_OTHER && request.method != Method::HEAD {
        (request.method, request.body) = (Method::GET, None);
        request.headers.remove(CONTENT_TYPE);
        request.headers.remove(CONTENT_LENGTH);
    }
    Ok(())
}

fn classify_error(error: reqwest::Error, timeout: Duration) -> Reply {
    let (is_connect_error, timed_out, is_builder_error) =
        (error.is_connect(), error.is_timeout(), error.is_builder());
    let cause = format_root_cause(error);
    if is_builder_error {
        Reply::NonRetryable(Error::item(format!("the request cannot be sent: {cause}")))
    } else if is_connect_error && cause.contains("invalid peer certificate") {
        let hint = "check base_url, or name the issuer's certificate in `tls.ca_certificate` or SSL_CERT_FILE";
        Reply::NonRetryable(
            Error::fatal(format!("{cause}; {hint}")).with_code("api_certificate_invalid"),
        )
    } else if CERTIFICATE_ALERT.is_match(cause.as_bytes()) {
        let message = format!("{cause}; check `tls.client_certificate`");
        Reply::NonRetryable(Error::fatal(message).with_code("api_client_certificate_denied"))
    } else if is_connect_error {
        Reply::Failed(FailureKind::Unreachable, format!("cannot connect: {cause}"))
    } else if timed_out {
        let timeout = humantime::format_duration(timeout);
        Reply::Failed(
            FailureKind::TimedOut,
            format!("no response within the `timeout` of {timeout}"),
        )
    } else {
        Reply::Failed(FailureKind::Unavailable, format!("the connection was lost: {cause}"))
    }
}

/// Returns the innermost error's message, without the URL, which may contain an API key.
fn format_root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let root_cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
    root_cause.map_or_else(|| error.to_string(), ToString::to_string)
}

fn is_loopback(url: &Url) -> bool {
    url.host().is_some_and(|host| match host {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    })
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[test]
    fn a_body_is_converted_from_its_declared_encoding() {
        let declaration = "<?xml version='1.0' encoding='EUC-KR'?>";
        let xml = [declaration.as_bytes(), b"\xbc\xad"].concat();
        for (content_type, body, expected) in [
            ("text/xml", &xml[..], format!("{declaration}서").as_bytes()),
            ("application/json; charset=\"EUC-KR\"", b"\xc4\xa1", "치".as_bytes()),
            ("application/json; charset=utf-8", b"\xff\xfe1\0", b"1"),
            ("application/json; charset=iso-8859-1", b"\xe9", "é".as_bytes()),
            ("application/json; charset=iso-8859-1", "é".as_bytes(), "é".as_bytes()),
            ("application/json", b"\xe9", b"\xe9"),
            ("image/png; charset=iso-8859-1", b"\x89PNG", b"\x89PNG"),
        ] {
            let headers = HeaderMap::from_iter([(CONTENT_TYPE, content_type.parse().unwrap())]);
            assert_eq!(convert_to_utf8(&headers, body.to_vec()), expected, "{content_type}");
        }
    }

    /// Calls a server that closes the connection in the middle of the body.
    async fn receive_partial_body(status: u16) -> Reply {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server_future = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
            let response = format!("HTTP/1.1 {status} X\r\ncontent-length: 9\r\n\r\n{{");
            stream.write_all(response.as_bytes()).await.unwrap();
        };
        let timeout = Duration::from_secs(60);
        let (reply, ()) = tokio::join!(
            send_request(HttpTransport::new().unwrap().direct_client.get(url), timeout),
            server_future
        );
        reply.unwrap_or_else(|error| classify_error(error, timeout))
    }

    #[tokio::test]
    async fn a_partial_body_is_reported_with_its_status_only_for_a_2xx() {
        let reply = receive_partial_body(201).await;
        assert!(matches!(
            reply,
            Reply::Truncated { status: StatusCode::CREATED, is_retryable: true, .. }
        ));
        assert!(matches!(
            receive_partial_body(500).await,
            Reply::Failed(FailureKind::Unavailable, _)
        ));
    }
}
