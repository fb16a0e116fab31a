//! The end-to-end test harness: real binaries on real servers, with an isolated environment for each test.

mod browser;
mod checker;
pub mod dashboard;
mod environment;
pub mod forecast;
pub mod model;
mod private;
mod process;
mod proxy;
pub mod scoring;
pub mod soak;
pub mod tickets;

use std::time::{Duration, Instant};

pub use browser::Browser;
pub use checker::Oracle;
pub use environment::{DatabaseKind, TestEnvironment, TransportKind};
pub use private::Server;
pub use process::{Process, ProcessOutput, ResourceUsage, get_binary_path};
pub use proxy::Proxy;

/// Only a hang exceeds this timeout. The slowest command, the demo in a debug build, needs about 30 s of CPU time,
/// and may get only a fifth of a core on a busy machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(240);

/// Returns the value of the environment variable `variable`, which `infra/test` sets. Panics if it is not set.
pub fn get_server_variable(variable: &str) -> String {
    std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} is not set; run the tests with infra/test"))
}

/// Builds a client for loopback servers, which ignores the environment's proxy settings.
pub fn build_http_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

/// Polls until `condition` is true. Panics with `description` after [`WAIT_TIMEOUT`].
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started_at = Instant::now();
    while !condition().await {
        assert!(started_at.elapsed() < WAIT_TIMEOUT, "timed out waiting until {description}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Blocks on `cleanup`, for use in `drop`. A panic in `cleanup` is ignored, since it would hide the test's panic.
pub fn block_on_cleanup(cleanup: impl Future<Output = ()> + Send) {
    let build_runtime =
        || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _ = std::thread::scope(|scope| scope.spawn(|| build_runtime().block_on(cleanup)).join());
}

/// Declares each `async fn(TestEnvironment)` as one test for every listed combination of database and transport.
#[macro_export]
macro_rules! on_each {
    ($matrix:tt: $($test:ident),+ $(,)?) => { $($crate::on_each!(@test $matrix $test);)+ };
    (@test [$($name:ident = $database:ident + $transport:ident),+] $test:ident) => {
        mod $test {$(
            #[tokio::test]
            async fn $name() {
                super::$test($crate::TestEnvironment::new($crate::DatabaseKind::$database, $crate::TransportKind::$transport).await).await;
            }
        )+}
    };
}
