//! Command-line tests that need no server. They also make Cargo build the binary for the end-to-end tests.

use std::process::Command;

#[test]
fn bad_usage_is_rejected_with_a_hint() {
    for (arguments, hint) in [
        (&[][..], "CHUNKLINE_BROKER_URL"),
        (&["--broker", "amqp://localhost"], "CHUNKLINE_DATABASE_URL"),
        (&["--concurrency", "0"], "1..=1000"),
        (&["--pool-size", "2"], "3..=1000"),
        (&["--jobs", "a b"], "with commas between"),
        (&["--drain-timeout", "25"], "unit"),
        (&["--log-format", "xml"], "text, json"),
    ] {
        let output = Command::new(env!("CARGO_BIN_EXE_chunkline-consumer"))
            .args(arguments)
            .env_clear()
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(hint), "{output:?}");
    }
}
