//! A loopback proxy that adds network latency without limiting bandwidth.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use chunkline_tests::TestEnvironment;
use url::Url;

/// Half of the round-trip time. Threads sleep for it, since Tokio's timers have a resolution of 1 ms.
const ONE_WAY_DELAY: Duration = Duration::from_millis(1);

/// The maximum number of buffered reads, which approximates a TCP window of a few megabytes.
const MAX_BUFFERED_READS: usize = 64;

/// Adds a round-trip time of 2 ms to the database for the processes that `env` starts afterwards.
pub fn add_database_latency(env: &mut TestEnvironment) {
    let mut url = Url::parse(env.get_variable("CHUNKLINE_DATABASE_URL")).unwrap();
    let server = url.socket_addrs(|| Some(5432)).unwrap();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    url.set_host(Some("127.0.0.1")).unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    env.set_variable("CHUNKLINE_DATABASE_URL", url.as_str());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(&*server).unwrap();
            relay_with_delay(client.try_clone().unwrap(), server.try_clone().unwrap());
            relay_with_delay(server, client);
        }
    });
}

fn relay_with_delay(mut input: TcpStream, mut output: TcpStream) {
    output.set_nodelay(true).unwrap();
    let (sender, receiver) = mpsc::sync_channel(MAX_BUFFERED_READS);
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 17];
        while let Ok(length @ 1..) = input.read(&mut buffer)
            && sender.send((Instant::now() + ONE_WAY_DELAY, buffer[..length].to_vec())).is_ok()
        {
        }
    });
    thread::spawn(move || {
        let _ = receiver.into_iter().try_for_each(|(deliver_at, bytes): (Instant, Vec<u8>)| {
            thread::sleep(deliver_at.saturating_duration_since(Instant::now()));
            output.write_all(&bytes)
        });
        output.shutdown(Shutdown::Write)
    });
}
