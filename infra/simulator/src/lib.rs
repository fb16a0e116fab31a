//! A simulator of rate-limited HTTP APIs, which keeps its own statistics of the calls that it receives.
//!
//! | Route | Description |
//! |---|---|
//! | `GET {kma_url}/getVilageFcst` | KMA's short-term forecast on data.go.kr; key in `serviceKey` |
//! | `GET {hub_url}/getVilageFcst` | The same on apihub; key in `authKey` |
//! | `GET /score/{id}?name=` | A plain JSON API that responds with [`compute_score`]; bearer key |
//! | `POST /v1/embeddings` | An OpenAI-style API that responds with [`compute_embedding`]; bearer key |
//! | `POST /v1/chat/completions` | An OpenAI-style language model; bearer key |
//! | `POST /v1/messages` | An Anthropic-style language model; key in `x-api-key` |
//! | `POST /v1/objects` | Creates the object `name`, or one per element of `names`; honours `Idempotency-Key` |
//! | `GET /geocode?address=` | A lookup that reports its cost in `usage`; no key |
//! | `GET /v1/forecast` | Open-Meteo for one location, in GMT; no key |
//! | `GET /tickets` | A listing of `ticket_count` records with cursor, link, page and offset pagination; bearer key |
//! | `GET {holidays_url}/getRestDeInfo` | The public holidays of data.go.kr, in XML with `totalCount`; key in `serviceKey` |
//! | `POST /oauth/token` | Issues an access token that the JSON APIs accept; the client secret is the key |
//! | `POST /control/revoke-tokens` | [`Simulator::revoke_tokens`] |
//! | `POST /control/behaviour` | Changes the fields of [`Behaviour`] that the JSON body names |
//! | `GET /control/counts` | [`Simulator::counts`] |
//! | `GET /control/requests` | [`Simulator::requests`] |
//! | `GET /control/pages` | [`Simulator::get_page_fetch_counts`] |
//! | `GET /control/arrivals` | [`Simulator::arrivals`], in seconds |

mod behaviour;
mod control;
mod conventions;
mod counts;
mod gateway;
mod holidays;
mod json_api;
mod kma;
mod limit_headers;
mod limiter;
mod llm;
mod oauth;
mod objects;
mod open_meteo;
mod random;
#[cfg(test)]
mod tests;
mod tickets;
mod weather;

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use axum::serve::ListenerExt;
use tokio::net::TcpSocket;
use tokio::sync::oneshot;

pub use behaviour::{Behaviour, KEY, KmaGateway};
pub use counts::{Counts, RejectionCounts, RequestHistory, TokenCounts};
use gateway::Gateway;
pub use json_api::{compute_embedding, compute_score};
pub use limit_headers::HeaderStyle;
pub use limiter::{Limiter, LimiterKind};
pub use oauth::ACCESS_TOKEN_PREFIX;
pub use tickets::{TicketOrder, TicketSettings};

/// Consumers may open thousands of connections at once, and one that overflows the backlog is delayed by a second.
const LISTEN_BACKLOG: u32 = 4096;

/// Serves on the current Tokio runtime until it is dropped.
pub struct Simulator {
    address: SocketAddr,
    gateway: Gateway,
    _shutdown_sender: oneshot::Sender<()>,
}

impl Simulator {
    /// Starts on a free loopback port.
    pub async fn start(behaviour: Behaviour) -> io::Result<Self> {
        Self::start_at((Ipv4Addr::LOCALHOST, 0).into(), behaviour).await
    }

    pub async fn start_at(address: SocketAddr, behaviour: Behaviour) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let address = socket.local_addr()?;
        let listener = socket.listen(LISTEN_BACKLOG)?.tap_io(|stream| _ = stream.set_nodelay(true));

        let gateway = Gateway::new(behaviour);
        let routes = kma::build_routes()
            .merge(json_api::build_routes())
            .merge(oauth::build_routes())
            .merge(llm::build_routes())
            .merge(objects::build_routes())
            .merge(open_meteo::build_routes())
            .merge(conventions::build_routes())
            .merge(tickets::build_routes())
            .merge(holidays::build_routes())
            .merge(control::build_routes())
            .with_state(gateway.clone());
        let (shutdown_sender, shutdown_receiver) = oneshot::channel();
        let server = axum::serve(listener, routes)
            .with_graceful_shutdown(async { _ = shutdown_receiver.await });
        tokio::spawn(server.into_future());
        Ok(Self { address, gateway, _shutdown_sender: shutdown_sender })
    }

    /// The base URL of the JSON API, the embeddings, Open-Meteo and the control routes.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The base URL of KMA's service, with the path used on data.go.kr.
    pub fn kma_url(&self) -> String {
        self.url() + kma::PORTAL_PATH
    }

    /// The base URL of KMA's service, with the path used on apihub.
    pub fn hub_url(&self) -> String {
        self.url() + kma::HUB_PATH
    }

    /// The base URL of the holiday service, with the path used on data.go.kr.
    pub fn holidays_url(&self) -> String {
        self.url() + holidays::SERVICE_PATH
    }

    /// The fetch count of each page of `/tickets`, keyed by the id of its first record, or by 0 for an empty page.
    pub fn get_page_fetch_counts(&self) -> BTreeMap<u64, u64> {
        self.gateway.lock().stats.page_fetch_counts.clone()
    }

    /// Changes the behaviour for the calls that arrive from now on.
    pub fn update_behaviour(&self, change: impl FnOnce(&mut Behaviour)) {
        change(&mut self.gateway.lock().behaviour);
    }

    /// Invalidates every access token that has been issued.
    pub fn revoke_tokens(&self) {
        self.gateway.lock().access_tokens.revoke_all();
    }

    pub fn counts(&self) -> Counts {
        self.gateway.lock().stats.counts()
    }

    /// The statistics of each distinct request, keyed by its text (which excludes the API key).
    pub fn requests(&self) -> BTreeMap<String, RequestHistory> {
        self.gateway.lock().stats.requests.clone()
    }

    /// The names of the objects that were created. An object's id is its index.
    pub fn list_objects(&self) -> Vec<String> {
        self.gateway.lock().objects.names.clone()
    }

    /// The arrival time of each call, including rejected ones, relative to the start and in ascending order.
    pub fn arrivals(&self) -> Vec<Duration> {
        self.gateway.lock().stats.arrivals.clone()
    }

    /// Returns the maximum number of calls, including rejected ones, in any interval of length `window`.
    pub fn get_peak_calls(&self, window: Duration) -> usize {
        counts::compute_peak(&self.gateway.lock().stats.arrivals, window)
    }
}

/// Returns a time zone whose date will not change for three hours, so that a daily quota cannot reset
/// during a test.
pub fn choose_quota_time_zone() -> &'static str {
    match chrono::Timelike::hour(&chrono::Utc::now()) {
        12..15 => "America/New_York",
        _ => "Asia/Seoul",
    }
}
