use std::net::SocketAddr;

use chunkline_core::error::{Class, Error};
use chunkline_runtime::settings::ProcessSettings;
use chunkline_runtime::signal::create_stop_token;
use chunkline_runtime::telemetry::{NoticeLevel, emit_notice};
use clap::Args;
use tokio::net::TcpListener;

use super::Exit;
use crate::ui;

#[derive(Args)]
pub struct Ui {
    /// Port 0 selects a free port. The dashboard has no authentication, so keep any non-loopback address private
    #[arg(long, default_value = "127.0.0.1:8080", value_name = "ADDR")]
    listen: SocketAddr,

    /// A host name to accept, in addition to localhost and the server's addresses
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
}

impl Ui {
    pub async fn execute(self, settings: &ProcessSettings) -> anyhow::Result<Exit> {
        let (url, stop) = (settings.database_url()?, create_stop_token(Exit::Success as u8)?);
        let listener = TcpListener::bind(self.listen).await.map_err(|error| {
            let context =
                format!("cannot listen on {}; choose another address with --listen", self.listen);
            Error::from_source(Class::Fatal, error).at(context).with_code("listen_failed")
        })?;
        let address = listener.local_addr()?;
        let hosts =
            ui::HostAllowlist { listen_address: address.ip(), allowed_names: self.allow_host };
        if !hosts.is_on_loopback() {
            emit_notice(
                NoticeLevel::Warning,
                "whoever can reach this address can read the dashboard",
            );
        }
        emit_notice(NoticeLevel::Info, &format!("the dashboard of {url} is at http://{address}/"));
        let server_future = axum::serve(listener, ui::build_router(url, hosts)).into_future();
        stop.run_until_cancelled(server_future).await.transpose()?;
        Ok(Exit::Success)
    }
}
