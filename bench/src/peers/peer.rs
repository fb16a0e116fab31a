//! The commands that start a peer's processes.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use chunkline_tests::TestEnvironment;
use url::{Position, Url};

use super::mode::{MODES, Mode};

pub const SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers");

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Spring,
    Celery,
}

impl Peer {
    pub fn title(self) -> &'static str {
        match self {
            Self::Spring => "Spring Batch",
            Self::Celery => "Celery",
        }
    }

    pub fn modes(self) -> impl Iterator<Item = Mode> {
        MODES.into_iter().filter(move |mode| mode.peer == self)
    }

    /// The queues that the peer declares. Each name is prefixed with the environment's name and a dot.
    pub fn queues(self) -> &'static [&'static str] {
        match self {
            Self::Spring => &["chunks", "replies", "partitions", "weather"],
            Self::Celery => &["tasks"],
        }
    }

    pub fn install(self) -> InstalledPeer {
        let name = match self {
            Self::Spring => "spring",
            Self::Celery => "celery",
        };
        InstalledPeer { peer: self, directory: install_peer(name) }
    }
}

/// Builds the peer `name`, unless it is already built, and returns its directory.
pub fn install_peer(name: &str) -> PathBuf {
    let mut install = Command::new(format!("{SOURCE_DIRECTORY}/install"));
    let output = install.arg(name).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "cannot install the {name} peer");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

pub struct InstalledPeer {
    pub peer: Peer,
    directory: PathBuf,
}

impl InstalledPeer {
    /// `role` is `worker` or `launcher`.
    pub fn build_command(&self, env: &TestEnvironment, role: &str) -> Command {
        match self.peer {
            Peer::Spring => self.build_java_command(env, "AOTCache", role),
            Peer::Celery => {
                let mut python = build_environment_command(env, &self.directory.join("bin/python"));
                python.arg("-B").arg(format!("{SOURCE_DIRECTORY}/celery/{role}.py"));
                python
            }
        }
    }

    pub fn needs_aot_cache(&self) -> bool {
        self.peer == Peer::Spring && !self.aot_cache_path().exists()
    }

    /// Returns a launcher command that writes the AOT cache on exit, so that later JVMs start faster.
    pub fn build_training_command(&self, env: &TestEnvironment) -> Command {
        self.build_java_command(env, "AOTCacheOutput", "launcher")
    }

    fn aot_cache_path(&self) -> PathBuf {
        self.directory.join("start-up.aot")
    }

    fn build_java_command(&self, env: &TestEnvironment, cache_option: &str, role: &str) -> Command {
        let database = Url::parse(env.get_variable("CHUNKLINE_DATABASE_URL")).unwrap();
        let (server, user) =
            (&database[Position::BeforeHost..Position::AfterPath], database.username());
        let password = database.password().unwrap_or_default();
        let mut java = build_environment_command(env, &self.directory.join("jdk/bin/java"));
        java.env(
            "SPRING_DATASOURCE_URL",
            format!("jdbc:postgresql://{server}?user={user}&password={password}"),
        )
        .args(["-XX:+UseParallelGC", "-Xms1g", "-Xmx1g"])
        .arg(format!("-XX:{cache_option}={}", self.aot_cache_path().display()))
        .arg("-cp")
        .arg(format!(
            "{0}/spring-peer.jar:{0}/dependency/*",
            self.directory.join("target").display()
        ))
        .args(["peer.Peer", role]);
        java
    }
}

pub fn build_environment_command(env: &TestEnvironment, program: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(env.directory()).env_clear().envs(env.variables.iter().cloned());
    command.env("PEER_NAME", &env.name);
    command
}
