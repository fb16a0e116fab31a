//! One test's isolated database, directory and queue.

use std::path::{Path, PathBuf};
use std::process::Command;

use chunkline_database::{self as database, Access, Database, Record};
use lapin::options::QueueDeleteOptions;
use lapin::{Channel, Connection, ConnectionProperties};
use tempfile::TempDir;
use url::Url;

use crate::process::get_binary_path;
use crate::{Process, ProcessOutput, Server, block_on_cleanup, get_server_variable, wait_until};

const RUN_ARGUMENTS: [&str; 3] = ["run", "job.toml", "--json"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DatabaseKind {
    Postgres,
    /// MySQL or MariaDB, depending on the test server.
    Mysql,
    Sqlite,
}

impl DatabaseKind {
    fn get_server_url(self) -> String {
        get_server_variable(if self == Self::Mysql {
            "CHUNKLINE_TEST_MYSQL_URL"
        } else {
            "CHUNKLINE_TEST_DATABASE_URL"
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TransportKind {
    Rabbit,
    /// No broker: the consumer runs in the producer's process.
    Memory,
}

pub struct TestEnvironment {
    /// The name of the database and of the job, and therefore of the queue.
    pub name: String,
    pub database_kind: DatabaseKind,
    pub transport_kind: TransportKind,
    pub database: Database,
    /// The environment variables of the started processes.
    pub variables: Vec<(String, String)>,
    directory: TempDir,
    /// The kinds that were passed to `new`. They determine which database and queue `drop` deletes on shared servers.
    shared_resources: (DatabaseKind, TransportKind),
}

impl TestEnvironment {
    pub async fn new(database_kind: DatabaseKind, transport_kind: TransportKind) -> Self {
        let name = format!("chunkline_test_{:012x}", rand::random::<u64>() >> 16);
        let directory = TempDir::new().unwrap();
        let url = match database_kind {
            DatabaseKind::Sqlite => {
                format!("sqlite://{}", directory.path().join("results.db").display())
            }
            DatabaseKind::Postgres | DatabaseKind::Mysql => {
                let options =
                    if database_kind == DatabaseKind::Mysql { "CHARACTER SET utf8mb4" } else { "" };
                execute_admin_statement(
                    database_kind,
                    &format!("CREATE DATABASE {name} {options}"),
                )
                .await;
                let mut url = Url::parse(&database_kind.get_server_url()).unwrap();
                url.set_path(&name);
                url.into()
            }
        };
        let database = Database::open(&url).await.unwrap();
        let mut env = Self {
            name,
            database_kind,
            transport_kind,
            database,
            variables: Vec::new(),
            directory,
            shared_resources: (database_kind, transport_kind),
        };
        env.set_variable("CHUNKLINE_DATABASE_URL", &url);
        if transport_kind == TransportKind::Rabbit {
            env.set_variable(
                "CHUNKLINE_BROKER_URL",
                &get_server_variable("CHUNKLINE_TEST_BROKER_URL"),
            );
        }
        env
    }

    /// Creates an environment on PostgreSQL and RabbitMQ, using the shared server for each argument that is `None`.
    pub async fn with_servers(postgres: Option<&Server>, rabbit: Option<&Server>) -> Self {
        // SQLite and `Memory` are placeholders for a private server, so that `new` creates nothing on the shared one.
        let database_kind = postgres.map_or(DatabaseKind::Postgres, |_| DatabaseKind::Sqlite);
        let mut env = Self::new(
            database_kind,
            rabbit.map_or(TransportKind::Rabbit, |_| TransportKind::Memory),
        )
        .await;
        (env.database_kind, env.transport_kind) = (DatabaseKind::Postgres, TransportKind::Rabbit);
        if let Some(postgres) = postgres {
            env.switch_database(DatabaseKind::Postgres, &postgres.url()).await;
        }
        if let Some(rabbit) = rabbit {
            env.set_variable("CHUNKLINE_BROKER_URL", &rabbit.url());
        }
        env
    }

    /// Switches to the database at `url`, on a private server.
    pub async fn switch_database(&mut self, database_kind: DatabaseKind, url: &str) {
        (self.database_kind, self.database) = (database_kind, Database::open(url).await.unwrap());
        self.set_variable("CHUNKLINE_DATABASE_URL", url);
    }

    /// Sets a variable for the processes that start from now on.
    pub fn set_variable(&mut self, variable: &str, value: &str) {
        self.variables.retain(|(name, _)| name != variable);
        self.variables.push((variable.to_owned(), value.to_owned()));
    }

    /// Allows jobs to use the command `name`, which runs `script` with Python.
    pub fn allow_command(&mut self, name: &str, script: &str) {
        let python =
            Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output();
        let python = String::from_utf8(python.expect("the tests need python3").stdout).unwrap();
        self.write_file("script.py", script);
        self.set_variable(
            &format!("CHUNKLINE_COMMAND_{name}"),
            &format!("'{}' script.py", python.trim()),
        );
    }

    pub fn get_variable(&self, variable: &str) -> &str {
        &self.variables.iter().find(|(name, _)| name == variable).unwrap().1
    }

    /// Returns the URL of a MongoDB database with this environment's name. A caller that writes to that database must
    /// drop it.
    pub fn mongodb_url(&self) -> String {
        let mut url = Url::parse(&get_server_variable("CHUNKLINE_TEST_MONGODB_URL")).unwrap();
        url.set_path(&self.name);
        url.into()
    }

    /// The processes' working directory.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.directory().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path
    }

    /// Writes `text` to `job.toml`, with `self.name` as the job name. A leading `name` key in `text` is replaced.
    pub fn write_job(&self, text: &str) {
        let mut lines = text
            .lines()
            .map(str::trim_start)
            .skip_while(|line| line.is_empty() || line.starts_with('#'))
            .peekable();
        lines.next_if(|line| line.starts_with("name ="));
        self.write_file(
            "job.toml",
            format!("name = \"{}\"\n{}", self.name, lines.collect::<Vec<_>>().join("\n")),
        );
    }

    pub fn build_command(&self, program: &str) -> Command {
        let mut command = Command::new(get_binary_path(program));
        command.current_dir(self.directory()).env_clear().envs(self.variables.iter().cloned());
        command
    }

    pub fn start_command(&self, arguments: &[&str]) -> Process {
        Process::start(self.build_command("chunkline").args(arguments))
    }

    pub async fn run_command(&self, arguments: &[&str]) -> ProcessOutput {
        self.start_command(arguments).wait_for_exit().await
    }

    /// Starts `chunkline run job.toml --json`.
    pub fn start_run(&self, extra_arguments: &[&str]) -> Process {
        self.start_command(&[&RUN_ARGUMENTS, extra_arguments].concat())
    }

    /// Like [`Self::start_run`], with the crash points `crash_at`: a list of `NAME`, or `NAME:N` to crash the Nth time
    /// that the point is reached.
    pub fn start_run_with_crash_point(&self, crash_at: &str, extra_arguments: &[&str]) -> Process {
        let mut command = self.build_command("chunkline");
        Process::start(
            command.args(RUN_ARGUMENTS).args(extra_arguments).env("CHUNKLINE_CRASH_AT", crash_at),
        )
    }

    /// Starts one consumer. Unlike [`Self::start_consumers`], does not wait until it is ready.
    pub fn start_consumer(&self, arguments: &[&str]) -> Process {
        Process::start(self.build_command("chunkline-consumer").args(arguments))
    }

    pub fn start_consumer_with_crash_point(&self, crash_at: &str) -> Process {
        Process::start(self.build_command("chunkline-consumer").env("CHUNKLINE_CRASH_AT", crash_at))
    }

    pub async fn run_job(&self, extra_arguments: &[&str]) -> ProcessOutput {
        self.start_run(extra_arguments).wait_for_exit().await
    }

    /// Starts `count` consumers, or none if there is no broker, and waits until they are ready.
    pub async fn start_consumers(&self, count: usize) -> Vec<Process> {
        let count = if self.transport_kind == TransportKind::Rabbit { count } else { 0 };
        let consumers: Vec<_> = (0..count).map(|_| self.start_consumer(&[])).collect();
        for consumer in &consumers {
            consumer.wait_for_log("is ready").await;
        }
        consumers
    }

    /// Opens a session. On MySQL, enables `||`, double-quoted identifiers and deep recursion, as in PostgreSQL and
    /// SQLite.
    async fn open_session(&self, access: Access) -> database::Connection {
        let mut session = self.database.acquire_connection(access).await.unwrap();
        if self.database_kind == DatabaseKind::Mysql {
            let session_settings_sql = "SET sql_mode = concat(@@sql_mode, ',PIPES_AS_CONCAT,ANSI_QUOTES,NO_BACKSLASH_ESCAPES'),
                default_storage_engine = InnoDB
                /*!80000 , cte_max_recursion_depth = 10000000 */ /*M! , max_recursive_iterations = 10000000 */";
            session.execute_script(session_settings_sql).await.unwrap();
        }
        session
    }

    pub async fn fetch_rows<T: Record>(
        &self,
        query: &str,
    ) -> chunkline_core::error::Result<Vec<T>> {
        match self.database_kind {
            DatabaseKind::Mysql => {
                let query = query.replace("AS BIGINT", "AS SIGNED");
                self.open_session(Access::Read).await.fetch(&query, &[]).await
            }
            _ => self.database.fetch(query, &[]).await,
        }
    }

    pub async fn execute_sql(&self, script: &str) {
        let result = self.open_session(Access::Write).await.execute_script(script).await;
        result.unwrap_or_else(|error| panic!("{error} in {script}"));
    }

    /// Returns the single text column of `query`, sorted.
    pub async fn fetch_texts(&self, query: &str) -> Vec<String> {
        let rows = self.fetch_rows::<(Option<String>,)>(query).await;
        let rows = rows.unwrap_or_else(|error| panic!("{error} in {query}"));
        let mut texts: Vec<_> =
            rows.into_iter().map(|(text,)| text.unwrap_or_else(|| "null".to_owned())).collect();
        texts.sort();
        texts
    }

    /// Counts the rows of `from`: a table, optionally with a WHERE clause. Returns 0 for a missing table.
    pub async fn count_rows(&self, from: &str) -> i64 {
        match self.fetch_rows::<(i64,)>(&format!("SELECT count(*) FROM {from}")).await {
            Ok(rows) => rows[0].0,
            Err(error)
                if ["relation", "no such table", "Table '"]
                    .iter()
                    .any(|prefix| error.to_string().starts_with(prefix)) =>
            {
                0
            }
            Err(error) => panic!("{error} in {from}"),
        }
    }

    pub async fn wait_for_row_count(&self, row_count: i64, from: &str) {
        wait_until(&format!("{from} has {row_count} rows"), async || {
            self.count_rows(from).await >= row_count
        })
        .await;
    }

    /// Asserts that two queries of one text column return equal multisets of rows.
    pub async fn assert_same_rows(&self, actual: &str, expected: &str) {
        let (actual, expected) = (self.fetch_texts(actual).await, self.fetch_texts(expected).await);
        assert!(!expected.is_empty(), "no rows are expected, so the check is vacuous");
        let first_difference =
            actual.iter().zip(&expected).find(|(actual, expected)| actual != expected);
        assert_eq!((actual.len(), first_difference), (expected.len(), None));
    }

    pub fn queue_name(&self) -> String {
        format!("chunkline.{}", self.name)
    }

    pub async fn open_channel(&self) -> (Connection, Channel) {
        let url = get_server_variable("CHUNKLINE_TEST_BROKER_URL");
        let connection = Connection::connect(&url, ConnectionProperties::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        (connection, channel)
    }

    pub async fn delete_queue(&self) {
        let (_connection, channel) = self.open_channel().await;
        channel
            .queue_delete(self.queue_name().into(), QueueDeleteOptions::default())
            .await
            .unwrap();
    }
}

async fn execute_admin_statement(database_kind: DatabaseKind, statement: &str) {
    let server = Database::open(&database_kind.get_server_url()).await.unwrap();
    server
        .acquire_connection(Access::Write)
        .await
        .unwrap()
        .execute_script(statement)
        .await
        .unwrap();
}

/// Kills the sessions on the database `name`, which would otherwise block dropping it.
async fn kill_mysql_sessions(name: &str) {
    let server = Database::open(&DatabaseKind::Mysql.get_server_url()).await.unwrap();
    let sql = "SELECT CAST(id AS SIGNED) FROM information_schema.processlist WHERE db = $1";
    for (id,) in server.fetch::<(i64,)>(sql, &[name.into()]).await.unwrap() {
        // The session may have already ended.
        let _ = server.execute("KILL $1", &[id.into()]).await;
    }
}

/// The servers may be user-provided, so the database and the queue are deleted.
impl Drop for TestEnvironment {
    fn drop(&mut self) {
        let cleanup = async {
            if self.shared_resources.1 == TransportKind::Rabbit {
                self.delete_queue().await;
            }
            if self.shared_resources.0 == DatabaseKind::Mysql {
                kill_mysql_sessions(&self.name).await;
                execute_admin_statement(
                    DatabaseKind::Mysql,
                    &format!("DROP DATABASE {}", self.name),
                )
                .await;
            }
            if self.shared_resources.0 == DatabaseKind::Postgres {
                execute_admin_statement(
                    DatabaseKind::Postgres,
                    &format!("DROP DATABASE {} WITH (FORCE)", self.name),
                )
                .await;
            }
        };
        block_on_cleanup(cleanup);
    }
}
