//! A loopback TCP proxy that injects network faults.

use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{broadcast, mpsc};
use url::Url;

use crate::{TestEnvironment, wait_until};

/// A COMMIT query in PostgreSQL's wire format.
const COMMIT_MESSAGE: &[u8] = b"Q\0\0\0\x0bCOMMIT\0";

pub struct Proxy {
    /// The server's URL, with the proxy's address.
    pub url: String,
    state: Arc<ProxyState>,
    /// A separate runtime, so that the sockets close even while a test blocks to clean up.
    runtime: Option<Runtime>,
}

struct ProxyState {
    /// Broadcast to every open connection.
    actions: broadcast::Sender<ConnectionAction>,
    trigger: Mutex<Option<Trigger>>,
    is_unreachable: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
enum ConnectionAction {
    Close,
    Stall,
    Resume,
}

/// A fault that fires once, on a connection whose client has sent the given text. sqlx sends a statement's text only
/// the first time that a connection runs the statement.
enum Trigger {
    CloseAfterCommitOf(&'static str),
    StallAfter(&'static str),
}

impl Proxy {
    pub async fn start(url: &str) -> Self {
        let mut url = Url::parse(url).unwrap();
        let is_postgres = url.scheme().starts_with("postgres");
        let port = url.port().unwrap_or(if is_postgres { 5432 } else { 5672 });
        let server_address = format!("{}:{port}", url.host_str().unwrap());
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_io().build().unwrap();
        let listener =
            runtime.spawn(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).await.unwrap().unwrap();
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        if is_postgres {
            url.query_pairs_mut().append_pair("sslmode", "disable");
        }
        let state = Arc::new(ProxyState {
            actions: broadcast::Sender::new(64),
            trigger: Mutex::default(),
            is_unreachable: false.into(),
        });
        runtime.spawn(accept_connections(listener, server_address, state.clone()));
        Self { url: url.into(), state, runtime: Some(runtime) }
    }

    /// Proxies the server whose URL is in `variable`, for the processes that `env` starts afterwards.
    pub async fn start_for_variable(env: &mut TestEnvironment, variable: &str) -> Self {
        let proxy = Self::start(env.get_variable(variable)).await;
        env.set_variable(variable, &proxy.url);
        proxy
    }

    /// Closes every connection. Returns `false` if none was open.
    pub fn close_connections(&self) -> bool {
        self.state.actions.send(ConnectionAction::Close).is_ok()
    }

    /// While `is_unreachable` is true, every connection is closed immediately.
    pub fn set_unreachable(&self, is_unreachable: bool) {
        self.state.is_unreachable.store(is_unreachable, Relaxed);
        if is_unreachable {
            self.close_connections();
        }
    }

    /// Stops forwarding on the open connections, including a TCP close by either side. New connections are unaffected.
    pub fn stall_connections(&self) -> bool {
        self.state.actions.send(ConnectionAction::Stall).is_ok()
    }

    /// Resumes forwarding on the stalled connections.
    pub fn resume_connections(&self) {
        let _ = self.state.actions.send(ConnectionAction::Resume);
    }

    /// Lets the transaction that sends `text` commit, then closes its connection without forwarding the response.
    pub fn close_after_commit_of(&self, text: &'static str) {
        *self.state.lock_trigger() = Some(Trigger::CloseAfterCommitOf(text));
    }

    /// Stalls the connection that sends `text`, immediately after forwarding it.
    pub fn stall_after(&self, text: &'static str) {
        *self.state.lock_trigger() = Some(Trigger::StallAfter(text));
    }

    pub async fn wait_for_trigger(&self) {
        wait_until("the proxy's trigger fires", async || self.state.lock_trigger().is_none()).await;
    }

    /// Removes the trigger, and returns whether it had fired.
    pub fn clear_trigger(&self) -> bool {
        self.state.lock_trigger().take().is_none()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

async fn accept_connections(listener: TcpListener, server_address: String, state: Arc<ProxyState>) {
    while let Ok((client, _)) = listener.accept().await {
        tokio::spawn(relay_connection(client, server_address.clone(), state.clone()));
    }
}

async fn relay_connection(
    mut client: TcpStream,
    server: String,
    state: Arc<ProxyState>,
) -> std::io::Result<()> {
    let mut actions = state.actions.subscribe();
    if state.is_unreachable.load(Relaxed) {
        return Ok(());
    }
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    // Actions for this connection only.
    let (action, mut local_actions) = mpsc::unbounded_channel();
    let drops_response = AtomicBool::new(false);

    let upstream = async {
        let (mut buffer, mut has_sent_text) = (vec![0; 1 << 16], false);
        while let length @ 1.. = from_client.read(&mut buffer).await? {
            let fired_action = state.check_trigger(&buffer[..length], &mut has_sent_text);
            drops_response.fetch_or(fired_action == Some(ConnectionAction::Close), Relaxed);
            to_server.write_all(&buffer[..length]).await?;
            if fired_action == Some(ConnectionAction::Stall) {
                let _ = action.send(ConnectionAction::Stall);
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    };
    let downstream = async {
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = from_server.read(&mut buffer).await?
            && !drops_response.load(Relaxed)
        {
            to_client.write_all(&buffer[..length]).await?;
        }
        Ok(())
    };
    let (mut upstream, mut downstream, mut is_stalled) = (pin!(upstream), pin!(downstream), false);
    loop {
        let action = tokio::select! {
            biased;
            Some(action) = local_actions.recv() => action,
            Ok(action) = actions.recv() => action,
            result = &mut downstream, if !is_stalled => return result,
            result = &mut upstream, if !is_stalled => return result,
        };
        if action == ConnectionAction::Close {
            return Ok(());
        }
        is_stalled = action == ConnectionAction::Stall;
    }
}

impl ProxyState {
    fn lock_trigger(&self) -> MutexGuard<'_, Option<Trigger>> {
        self.trigger.lock().unwrap()
    }

    /// Returns the action for the connection whose client has just sent `sent_bytes`, if the trigger fires.
    fn check_trigger(
        &self,
        sent_bytes: &[u8],
        has_sent_text: &mut bool,
    ) -> Option<ConnectionAction> {
        let mut trigger = self.lock_trigger();
        let (Trigger::CloseAfterCommitOf(text) | Trigger::StallAfter(text)) = trigger.as_ref()?;
        *has_sent_text |= memchr::memmem::find(sent_bytes, text.as_bytes()).is_some();
        let should_fire = |trigger: &mut Trigger| {
            *has_sent_text
                && (matches!(trigger, Trigger::StallAfter(_))
                    || sent_bytes.ends_with(COMMIT_MESSAGE))
        };
        let action = match trigger.take_if(should_fire)? {
            Trigger::CloseAfterCommitOf(_) => ConnectionAction::Close,
            Trigger::StallAfter(_) => ConnectionAction::Stall,
        };
        *has_sent_text = false;
        Some(action)
    }
}
