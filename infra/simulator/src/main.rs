use std::net::SocketAddr;

use anyhow::Context;
use chunkline_simulator::{Behaviour, Simulator};
use clap::Parser;

/// Simulates rate-limited HTTP APIs. Prints its URL, then serves until it is stopped.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The address to listen on; port 0 selects a free port. The control routes need no key, so keep it private
    #[arg(long, default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    #[command(flatten)]
    behaviour: Behaviour,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { listen, behaviour } = Arguments::parse();
    let simulator = Simulator::start_at(listen, behaviour)
        .await
        .with_context(|| format!("cannot listen on {listen}; choose another with --listen"))?;
    println!("{}", simulator.url());
    Ok(tokio::signal::ctrl_c().await?)
}
