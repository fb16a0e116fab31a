//! Runs the tutorial's commands in two shells.

use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use chunkline_database::Database;
use chunkline_tests::{build_http_client, get_binary_path, wait_until};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};
use tokio::net::TcpSocket;

use super::{Page, get_repository_root};

/// Replaces the tutorial's row count, which is sized for a run of two minutes.
const CUSTOMER_COUNT: i64 = 600;

/// A shell that exits at the first failing command. Its process group is terminated on drop.
struct Terminal {
    shell: Child,
    output_file: NamedTempFile,
}

impl Terminal {
    fn open(directory: &Path) -> Self {
        let output_file = NamedTempFile::new().unwrap();
        let output = output_file.reopen().unwrap();
        let mut command = Command::new("bash");
        command.current_dir(directory).process_group(0).env_clear();
        command.envs(
            std::env::vars()
                .filter(|(name, _)| !name.starts_with("CHUNKLINE_") && name != "CARGO_TARGET_DIR"),
        );
        command.env("CHUNKLINE_UP_DIR", directory.join("servers"));
        command.stdin(Stdio::piped()).stdout(output.try_clone().unwrap()).stderr(output);
        let mut terminal = Self { shell: command.spawn().unwrap(), output_file };
        // With the trap, the shell survives SIGTERM until its command has cleaned up. `cargo` is stubbed, since the
        // binaries are already built.
        terminal.send_commands("set -e; trap : TERM; cargo() { :; }; export -f cargo");
        terminal
    }

    fn send_commands(&mut self, commands: &str) {
        writeln!(self.shell.stdin.as_ref().unwrap(), "{commands}").unwrap();
    }

    async fn run_commands(&mut self, commands: &str) {
        let end_marker = format!("[{:08x}]", rand::random::<u32>());
        self.send_commands(&format!("{commands}\necho '{end_marker}'"));
        self.wait_for_output(&end_marker).await;
    }

    fn read_output(&self) -> String {
        std::fs::read_to_string(&self.output_file).unwrap()
    }

    async fn wait_for_output(&mut self, text: &str) {
        let has_output = async || {
            assert_eq!(self.shell.try_wait().unwrap(), None, "a command failed");
            self.read_output().contains(text)
        };
        wait_until(&format!("the terminal shows {text:?}"), has_output).await;
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.shell.id().cast_signed()), Signal::SIGTERM);
        let _ = self.shell.wait();
        if std::thread::panicking() {
            eprintln!("--- a terminal showed:\n{}", self.read_output());
        }
    }
}

/// Creates the parts of a checkout that the tutorial uses, with the binaries under test as its release build.
fn create_built_checkout() -> TempDir {
    let directory = TempDir::new().unwrap();
    // Under root, PostgreSQL runs as another user.
    std::fs::set_permissions(&directory, PermissionsExt::from_mode(0o711)).unwrap();
    symlink(get_repository_root().join("infra"), directory.path().join("infra")).unwrap();
    std::fs::create_dir(directory.path().join("target")).unwrap();
    symlink(
        get_binary_path("chunkline").parent().unwrap(),
        directory.path().join("target/release"),
    )
    .unwrap();
    directory
}

/// Reserves a loopback address. While the returned socket is open, Linux assigns its port to no other connection or
/// listener. The socket does not listen, so a server with `SO_REUSEADDR` can still bind the address explicitly.
fn reserve_address() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

/// Returns the port or password `name` that `infra/up` has generated.
fn read_setting(directory: &Path, name: &str) -> String {
    std::fs::read_to_string(directory.join("servers/settings").join(name))
        .unwrap()
        .trim()
        .to_owned()
}

/// Waits until RabbitMQ's UI shows three consumers and the dashboard shows the run.
async fn wait_for_web_interfaces(directory: &Path, dashboard_address: &str) {
    let client = build_http_client();
    let consumers_url =
        format!("http://127.0.0.1:{}/api/consumers", read_setting(directory, "ui-port"));
    let consumers_request = client
        .get(consumers_url)
        .basic_auth("chunkline", Some(read_setting(directory, "rabbitmq-password")));
    wait_until("RabbitMQ's UI shows three consumers", async || {
        let response = consumers_request.try_clone().unwrap().send().await.unwrap();
        let listed_consumers: Vec<Value> = response.json().await.unwrap();
        listed_consumers
            .iter()
            .filter(|consumer| consumer["queue"]["name"] == "chunkline.scores")
            .count()
            == 3
    })
    .await;
    wait_until("the dashboard shows the run", async || {
        let Ok(page) = client.get(format!("http://{dashboard_address}/")).send().await else {
            return false;
        };
        page.text().await.unwrap().contains("scores-")
    })
    .await;
}

#[tokio::test]
async fn the_tutorial_run_survives_a_killed_consumer() {
    let directory = create_built_checkout();
    let directory = directory.path();
    let (mut second_terminal, mut first_terminal) =
        (Terminal::open(directory), Terminal::open(directory));
    let (_api_socket, api_address) = reserve_address();
    let (_dashboard_socket, dashboard_address) = reserve_address();

    for example in Page::load("docs/tutorial.md").examples {
        let text = example.text.replace("127.0.0.1:8089", &api_address);
        let text = text.replace("127.0.0.1:8080", &dashboard_address);
        let text = text.replace("seq 1001 7000", &format!("seq 1001 {}", 1000 + CUSTOMER_COUNT));
        match example.language.as_str() {
            "text" => {
                assert!(
                    first_terminal.read_output().contains(&text),
                    "the terminal output lacks {text}"
                )
            }
            "sh" if text.starts_with("infra/up") => {
                second_terminal.send_commands(&text);
                second_terminal.wait_for_output("Chunkline is up").await;
            }
            "sh" if text.starts_with("chunkline-simulator") => {
                first_terminal.run_commands(&text).await;
                wait_until("the API listens", async || TcpStream::connect(&api_address).is_ok())
                    .await;
            }
            "sh" if text.starts_with("kill -9") => {
                wait_for_web_interfaces(directory, &dashboard_address).await;
                first_terminal.run_commands(&text).await;
            }
            "sh" => first_terminal.run_commands(&text).await,
            _ => {}
        }
    }

    let (password, port) =
        (read_setting(directory, "postgres-password"), read_setting(directory, "postgres-port"));
    let url = format!("postgres://chunkline:{password}@127.0.0.1:{port}/postgres");
    let scores_query =
        "SELECT count(*), count(DISTINCT id) FILTER (WHERE score = id * 37 % 1000) FROM scores";
    let counts = Database::open(&url).await.unwrap().fetch::<(i64, i64)>(scores_query, &[]).await;
    assert_eq!(counts.unwrap(), [(CUSTOMER_COUNT, CUSTOMER_COUNT)]);
}
