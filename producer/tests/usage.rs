//! Command-line tests that need no server. They also make Cargo build the binary for the end-to-end tests.

use std::process::Command;

/// Runs `chunkline` in an empty directory, asserts that the directory stays empty, and returns stderr.
fn get_usage_error(arguments: &[&str]) -> String {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_chunkline"));
    let output = command.args(arguments).env_clear().current_dir(&directory).output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{output:?}");
    assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 0);
    String::from_utf8(output.stderr).unwrap()
}

const JOB_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/jobs/forecast.toml");

#[test]
fn invalid_usage_is_rejected_with_a_hint() {
    for (arguments, hint) in [
        (&["run", "missing.toml"][..], "cannot read the job file missing.toml"),
        (&["run", JOB_PATH, "--param", "grid"], "NAME=VALUE"),
        (&["run", JOB_PATH, "--param", "gird=x"], "did you mean `grid`?"),
        (&["run", JOB_PATH, "--param", "rate=fast"], "not a rate such as \"30/s\""),
        (&["run", JOB_PATH, "--param", "api=apis.example"], "not an http:// or https:// URL"),
        (&["run", JOB_PATH, "--broker", "amqp://localhost"], "CHUNKLINE_DATABASE_URL"),
        (&["check", JOB_PATH], "CHUNKLINE_SECRET_KMA_KEY"),
        (&["runs"], "there is no database chunkline.db"),
    ] {
        let stderr = get_usage_error(arguments);
        assert!(stderr.contains(hint), "{arguments:?} gave {stderr}");
    }
}

#[test]
fn invalid_url_is_rejected_and_omitted_from_stderr() {
    for url_arguments in [
        &["--database", "postgres://me:hunter/2@localhost/db"][..],
        &["--database", "oracle://me:hunter2@localhost/db"],
        &["--database", "sqlite://a.db", "--broker", "http://me:hunter2@localhost"],
    ] {
        let stderr = get_usage_error(&[&["run", JOB_PATH], url_arguments].concat());
        assert!(stderr.contains("URL is not valid") && !stderr.contains("hunter"), "{stderr}");
    }
}

#[test]
fn querying_a_run_creates_no_ledger() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("other.db");
    std::fs::write(&path, "").unwrap();
    let url = format!("sqlite://{}", path.display());
    // If one command created the ledger, the next would report a missing run instead.
    for command in ["status", "failures", "pause", "cancel", "resume", "status"] {
        let stderr = get_usage_error(&[command, "copy-1", "--database", &url]);
        assert!(stderr.contains("there is no ledger in"), "{command}: {stderr}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn stdout_write_failure_is_reported() {
    let dev_full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_chunkline"));
    let output = command.arg("schema").env_clear().stdout(dev_full).output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write to standard output"));
}

#[test]
fn shell_completions_include_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_chunkline"));
        let output = command.args(["completions", shell]).env_clear().output().unwrap();
        let script = String::from_utf8(output.stdout).unwrap();
        assert!(script.contains("failures") && script.contains("run-key"), "{shell}: {script}");
    }
}
