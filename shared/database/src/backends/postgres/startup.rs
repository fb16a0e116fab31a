//! Reading the settings that the server gives a client at start-up.
//!
//! sqlx always asks for `TimeZone=UTC`, and no query returns the default time zone that this overrides. So this module
//! logs in without that parameter, and reads what the server reports.

use std::collections::HashMap;
use std::io;

use chunkline_core::error::{Error, Result};
use futures::FutureExt;
use percent_encoding::percent_decode_str;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::{ERROR_RESPONSE_TAG, Message};
use postgres_protocol::message::frontend;
use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx_core::bytes::BytesMut;
use sqlx_core::net::tls::{self, CertificateInput, TlsConfig};
use sqlx_core::net::{self, BufferedSocket, Socket, SocketHost, SocketIntoBox};
use url::Url;

use super::error::{TLS_OPTIONS, TOO_MANY_CONNECTIONS, classify_code, convert_error};
use crate::server_settings::ServerSettings;

type Stream = BufferedSocket<Box<dyn Socket>>;

/// Logs in and returns the settings that the server reports, or `None` if the server is at its connection limit.
pub async fn fetch_server_settings(
    options: &PgConnectOptions,
    session_name: &str,
) -> Result<Option<ServerSettings>> {
    // sqlx exposes the password and the certificates only through `to_url_lossy`. That method does not escape the host
    // or the user, so both are replaced with placeholders.
    let url = options.clone().host("host").username("user").to_url_lossy();
    let password: Vec<u8> = percent_decode_str(url.password().unwrap_or_default()).collect();
    let mut stream =
        open_stream(options, &url).await.map_err(|error| TLS_OPTIONS.classify_error(error))?;
    let parameters = [
        ("user", Some(options.get_username())),
        ("database", options.get_database()),
        ("options", options.get_options()),
        ("application_name", Some(session_name)),
    ];
    let parameters =
        Vec::from_iter(parameters.into_iter().filter_map(|(name, value)| Some((name, value?))));
    let mut out = BytesMut::new();
    frontend::startup_message(parameters, &mut out).map_err(Error::fatal)?;

    let mut login = Login {
        user: options.get_username(),
        password: &password,
        scram: None,
        settings: ServerSettings::default(),
    };
    loop {
        send_buffer(&mut stream, &mut out).await?;
        let Some(message) = receive_message(&mut stream).await? else { return Ok(None) };
        if matches!(message, Message::ReadyForQuery(_)) {
            break;
        }
        login.handle_message(message, &mut out).map_err(Error::fatal)?;
    }
    frontend::terminate(&mut out);
    send_buffer(&mut stream, &mut out).await?;
    // Waits for the server to close the socket, after which the session no longer counts against a connection limit.
    let _ = stream.read_buffered(1).await;
    Ok(Some(login.settings))
}

struct Login<'a> {
    user: &'a str,
    password: &'a [u8],
    scram: Option<ScramSha256>,
    settings: ServerSettings,
}

impl Login<'_> {
    /// Writes the reply to `message`, if it needs one, to `out`.
    fn handle_message(&mut self, message: Message, out: &mut BytesMut) -> io::Result<()> {
        match (message, &mut self.scram) {
            (Message::AuthenticationCleartextPassword, _) => {
                frontend::password_message(self.password, out)
            }
            (Message::AuthenticationMd5Password(body), _) => {
                let hash = md5_hash(self.user.as_bytes(), self.password, body.salt());
                frontend::password_message(hash.as_bytes(), out)
            }
            (Message::AuthenticationSasl(_), scram) => {
                let scram =
                    scram.insert(ScramSha256::new(self.password, ChannelBinding::unsupported()));
                frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)
            }
            (Message::AuthenticationSaslContinue(body), Some(scram)) => {
                scram.update(body.data())?;
                frontend::sasl_response(scram.message(), out)
            }
            (Message::AuthenticationSaslFinal(body), Some(scram)) => scram.finish(body.data()),
            (Message::ParameterStatus(body), _) => {
                match body.name()? {
                    "TimeZone" => body.value()?.clone_into(&mut self.settings.time_zone),
                    "server_encoding" => body.value()?.clone_into(&mut self.settings.encoding),
                    _ => {}
                }
                Ok(())
            }
            (
                Message::AuthenticationOk | Message::BackendKeyData(_) | Message::NoticeResponse(_),
                _,
            ) => Ok(()),
            _ => Err(io::Error::other("the server asks for an unsupported authentication method")),
        }
    }
}

/// Connects as sqlx does with `options`. The options that have no getter are read from `url`.
async fn open_stream(options: &PgConnectOptions, url: &Url) -> Result<Stream, sqlx::Error> {
    let parameters: HashMap<_, _> = url.query_pairs().collect();
    let (host, port) = (options.get_host().trim_matches(['[', ']']), options.get_port());
    let socket_directory = (options.get_socket().map(|path| path.display().to_string()))
        .or_else(|| host.starts_with('/').then(|| host.to_owned()));
    let mut socket = match socket_directory {
        Some(directory) => {
            net::connect_uds(format!("{directory}/.s.PGSQL.{port}"), SocketIntoBox).await?
        }
        None => {
            let address = parameters.get("hostaddr").map_or(host, |address| address);
            net::connect_tcp(SocketHost::Str(address), port, SocketIntoBox).await?
        }
    };
    let mode = options.get_ssl_mode();
    if matches!(mode, PgSslMode::Disable | PgSslMode::Allow) {
        return Ok(Stream::new(socket));
    }
    let (mut request, mut reply) = (BytesMut::new(), [0]);
    frontend::ssl_request(&mut request);
    socket.write(&request).await?;
    socket.read(&mut &mut reply[..]).await?;
    match (&reply, mode) {
        (b"S", _) => {}
        (b"N", PgSslMode::Prefer) => return Ok(Stream::new(socket)),
        (b"N", _) => return Err(sqlx::Error::Tls("server does not support TLS".into())),
        _ => return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
    }
    let parse_certificate_input = |value: &str| match value.strip_prefix("file: ") {
        Some(path) => CertificateInput::File(path.into()),
        None => CertificateInput::Inline(value.into()),
    };
    let [root_certificate, certificate, key] = ["sslrootcert", "sslcert", "sslkey"]
        .map(|name| parameters.get(name).map(|value| parse_certificate_input(value)));
    let config = TlsConfig {
        accept_invalid_certs: !matches!(mode, PgSslMode::VerifyCa | PgSslMode::VerifyFull),
        accept_invalid_hostnames: !matches!(mode, PgSslMode::VerifyFull),
        root_cert_path: root_certificate.as_ref(),
        client_cert_path: certificate.as_ref(),
        client_key_path: key.as_ref(),
    };
    let connector = tls::connector(config).await?;
    // Unless it is boxed here, the compiler cannot prove that this future is `Send`.
    tls::handshake(socket, host, &connector, SocketIntoBox).boxed().await.map(Stream::new)
}

/// Sends and empties `out`.
async fn send_buffer(stream: &mut Stream, out: &mut BytesMut) -> Result<()> {
    stream.write_buffer_mut().put_slice(&out.split());
    // sqlx may return from the TLS handshake before it is complete, so a rejected certificate also fails a write or a
    // read.
    stream.flush().await.map_err(|error| TLS_OPTIONS.classify_error(error.into()))
}

/// Returns the next message, or `None` if the server is at its connection limit.
async fn receive_message(stream: &mut Stream) -> Result<Option<Message>> {
    /// An upper bound on a start-up message's length. A reply in another protocol decodes to an arbitrary length, which
    /// this bound rejects.
    const MAX_MESSAGE_BYTES: usize = 1 << 20;
    let create_protocol_error =
        || Error::transient("the server's reply is not in PostgreSQL's protocol");
    let mut message =
        stream.read_buffered(5).await.map_err(|error| TLS_OPTIONS.classify_error(error))?;
    let length = u32::from_be_bytes([message[1], message[2], message[3], message[4]]) as usize;
    if !(4..MAX_MESSAGE_BYTES).contains(&length) {
        return Err(create_protocol_error());
    }
    message.unsplit(stream.read_buffered(length - 4).await.map_err(convert_error)?);
    if message[0] != ERROR_RESPONSE_TAG {
        return Message::parse(&mut message)
            .ok()
            .flatten()
            .map(Some)
            .ok_or_else(create_protocol_error);
    }
    let fields = String::from_utf8_lossy(&message[5..]);
    let get_field = |tag: char| fields.split('\0').find_map(|field| field.strip_prefix(tag));
    match get_field('C').unwrap_or_default() {
        TOO_MANY_CONNECTIONS => Ok(None),
        code => Err(classify_code(code, get_field('M').unwrap_or_default(), get_field('D'))),
    }
}
