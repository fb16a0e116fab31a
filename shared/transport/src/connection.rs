//! A RabbitMQ connection that reconnects on demand.
//!
//! lapin's automatic recovery is disabled, because it does not restore a channel that the broker has closed.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use chunkline_core::error::{Class, Error, Result};
use chunkline_core::process::get_process_name;
use chunkline_core::server_url::check_server_url;
use itertools::Itertools;
use lapin::options::ConfirmSelectOptions;
use lapin::protocol::{AMQPErrorKind, AMQPHardError, AMQPSoftError};
use lapin::uri::AMQPUri;
use lapin::{Channel, Connection, ConnectionProperties, ErrorKind};
use parking_lot::Mutex;
use tokio::time::timeout;

/// Long enough for an intercontinental TLS handshake, and short enough for a quick failover to the next node.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(6);

/// The timeout of each request and publisher confirm. It allows for a quorum queue to elect a new leader.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(12);

/// The connection is closed after two missed heartbeats. RabbitMQ advises against a shorter interval.
const HEARTBEAT_SECONDS: u16 = 5;

/// Parses `urls`: one URL, or a comma-separated list with one for each node of a cluster.
pub(crate) fn parse_urls(urls: &str) -> Result<Vec<AMQPUri>> {
    urls.split(',').map(|url| parse_url(url.trim())).collect()
}

fn parse_url(url: &str) -> Result<AMQPUri> {
    check_server_url(url)?;
    // The parser's own message may quote the password.
    let mut uri: AMQPUri = url.parse().map_err(|_| {
        Error::fatal(
            "the broker URL is not valid; write amqp://USER@HOST:PORT/VHOST, or amqps:// for TLS, \
             with `:PASSWORD` after the user, and any / ? # , or @ in it percent-encoded. \
             For a cluster, separate the nodes' complete URLs with commas",
        )
        .with_code("broker_url_invalid")
    })?;
    // Treat a bare trailing slash as the default virtual host, although the specification reads it as an empty name.
    if uri.vhost.is_empty() {
        uri.vhost = "/".to_owned();
    }
    uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
    Ok(uri)
}

pub(crate) struct ReconnectingConnection {
    nodes: Vec<AMQPUri>,
    /// Round-robin index into `nodes`. It starts at random to spread the load, and a failed node is retried last.
    next_node_index: AtomicUsize,
    purpose: &'static str,
    current_connection: Mutex<Option<Arc<OpenConnection>>>,
    connect_lock: tokio::sync::Mutex<()>,
}

pub(crate) struct OpenConnection {
    connection: Connection,
    /// The channel that all publishes share. Publisher confirms are enabled on it.
    pub channel: Channel,
    description: String,
}

impl ReconnectingConnection {
    pub fn new(nodes: &[AMQPUri], purpose: &'static str) -> Self {
        Self {
            nodes: nodes.to_vec(),
            next_node_index: rand::random_range(0..nodes.len()).into(),
            purpose,
            current_connection: Mutex::default(),
            connect_lock: tokio::sync::Mutex::default(),
        }
    }

    /// Runs `requests` on a new channel, so that a channel error does not affect other operations.
    pub async fn with_new_channel<T, F>(&self, requests: impl FnOnce(Channel) -> F) -> Result<T>
    where
        F: Future<Output = lapin::Result<T>>,
    {
        let open_connection = self.get_or_connect().await?;
        self.await_with_timeout(&open_connection, async {
            requests(open_connection.connection.create_channel().await?).await
        })
        .await
    }

    /// Awaits `response` for `RESPONSE_TIMEOUT`, or longer while a resource alarm blocks the connection. After a
    /// timeout `open_connection` is discarded. Heartbeats are not sufficient: a node that is partitioned from its
    /// cluster still sends them.
    pub async fn await_with_timeout<T>(
        &self,
        open_connection: &Arc<OpenConnection>,
        response: impl Future<Output = lapin::Result<T>>,
    ) -> Result<T> {
        let mut response = std::pin::pin!(response);
        let mut was_blocked = false;
        loop {
            if let Ok(outcome) = timeout(RESPONSE_TIMEOUT, &mut response).await {
                return outcome
                    .map_err(|error| convert_lapin_error(error).at(&open_connection.description));
            }
            // Allow one more timeout period after an alarm clears, for the broker to process its backlog.
            if !std::mem::replace(&mut was_blocked, open_connection.is_blocked()) && !was_blocked {
                self.current_connection
                    .lock()
                    .take_if(|current| Arc::ptr_eq(current, open_connection));
                return Err(build_timeout_error(RESPONSE_TIMEOUT).at(&open_connection.description));
            }
        }
    }

    pub fn is_blocked(&self) -> bool {
        self.current_connection
            .lock()
            .as_ref()
            .is_some_and(|open_connection| open_connection.is_blocked())
    }

    pub async fn close(&self) {
        let Some(open_connection) = self.current_connection.lock().take() else { return };
        // A blocked or unresponsive broker does not reply, but detects the closed socket.
        let _ =
            timeout(Duration::from_secs(1), open_connection.connection.close(200, "done".into()))
                .await;
    }

    pub async fn get_or_connect(&self) -> Result<Arc<OpenConnection>> {
        let _connect_guard = self.connect_lock.lock().await;
        if let Some(open_connection) = self
            .current_connection
            .lock()
            .clone()
            .filter(|open_connection| open_connection.is_connected())
        {
            return Ok(open_connection);
        }
        let mut errors = Vec::new();
        for _ in &self.nodes {
            let node = &self.nodes[self.next_node_index.fetch_add(1, Relaxed) % self.nodes.len()];
            match self.connect(node).await {
                Ok(open_connection) => {
                    return Ok(self
                        .current_connection
                        .lock()
                        .insert(Arc::new(open_connection))
                        .clone());
                }
                Err(error) if error.class() == Class::Transient => errors.push(error),
                Err(error) => return Err(error),
            }
        }
        Err(Error::transient(errors.iter().join("; ")))
    }

    async fn connect(&self, node: &AMQPUri) -> Result<OpenConnection> {
        let description = format!("the broker {}:{}", node.authority.host, node.authority.port);
        let name = format!("{} ({})", get_process_name(), self.purpose);
        let connect_future = async {
            let properties = ConnectionProperties::default().with_connection_name(name.into());
            let connection = Connection::connect_uri(node.clone(), properties).await?;
            let channel = connection.create_channel().await?;
            channel.confirm_select(ConfirmSelectOptions::default()).await?;
            Ok::<_, lapin::Error>(OpenConnection {
                connection,
                channel,
                description: description.clone(),
            })
        };
        let result = match timeout(CONNECT_TIMEOUT, connect_future).await {
            Ok(result) => result.map_err(convert_lapin_error),
            Err(_) => Err(build_timeout_error(CONNECT_TIMEOUT)),
        };
        result.map_err(|error| error.at(&description))
    }
}

impl OpenConnection {
    fn is_connected(&self) -> bool {
        self.connection.status().connected() && self.channel.status().connected()
    }

    fn is_blocked(&self) -> bool {
        self.is_connected() && self.connection.status().blocked()
    }
}

fn build_timeout_error(duration: Duration) -> Error {
    Error::transient(format!("no response within {duration:?}"))
}

/// Classifies `error` as fatal or transient, and keeps it as the source.
fn convert_lapin_error(error: lapin::Error) -> Error {
    let class = match error.kind() {
        // Wrong credentials, a missing permission or virtual host, or an existing queue with other settings.
        ErrorKind::ProtocolError(protocol_error) => match protocol_error.kind() {
            AMQPErrorKind::Soft(
                AMQPSoftError::ACCESSREFUSED | AMQPSoftError::PRECONDITIONFAILED,
            )
            | AMQPErrorKind::Hard(AMQPHardError::NOTALLOWED) => Class::Fatal,
            _ => Class::Transient,
        },
        _ => Class::Transient,
    };
    Error::from_source(class, error)
}
