//! A headless Chromium with one tab, driven through its DevTools pipe.

use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::{WAIT_TIMEOUT, wait_until};

/// These flags disable Chromium's background network requests.
const FLAGS: &str = "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run \
    --no-proxy-server --disable-background-networking --disable-component-update --disable-sync";

pub struct Browser {
    child: Child,
    command_pipe: ChildStdin,
    response_pipe: BufReader<ChildStdout>,
    /// The tab's session id, once it is attached.
    session: Option<Value>,
    _profile: TempDir,
}

impl Browser {
    pub async fn open(url: &str) -> Self {
        let program = std::env::var("CHUNKLINE_TEST_BROWSER").unwrap_or("chromium".to_owned());
        let profile = TempDir::new().unwrap();
        let is_root = profile.path().metadata().unwrap().uid() == 0;
        let mut child = Command::new("sh")
            // Chromium reads commands from descriptor 3, and writes responses to 4.
            .args(["-c", r#"exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh", &program])
            .args(FLAGS.split(' '))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            // Chromium does not start as root unless its sandbox is disabled.
            .args(is_root.then_some("--no-sandbox"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let (command_pipe, response_pipe) =
            (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        let response_pipe = BufReader::new(response_pipe);
        let mut browser =
            Self { child, command_pipe, response_pipe, session: None, _profile: profile };

        let tab =
            browser.send_command("Target.createTarget", json!({ "url": "about:blank" })).await;
        let tab = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session =
            Some(browser.send_command("Target.attachToTarget", tab).await["sessionId"].take());
        browser.send_command("Page.navigate", json!({ "url": url })).await;
        browser
            .wait_for_condition("document.readyState == 'complete' && location.protocol == 'http:'")
            .await;
        browser
    }

    pub async fn evaluate(&mut self, script: &str) -> Value {
        let command = json!({ "expression": script, "returnByValue": true });
        let mut response = self.send_command("Runtime.evaluate", command).await;
        assert!(response["exceptionDetails"].is_null(), "{script}: {response}");
        response["result"]["value"].take()
    }

    pub async fn wait_for_condition(&mut self, condition: &str) {
        wait_until(condition, async || self.evaluate(condition).await == true).await;
    }

    /// Closes the command pipe, which makes Chromium and its child processes exit.
    pub async fn close(self) {
        let Self { mut child, command_pipe, .. } = self;
        drop(command_pipe);
        child.wait().await.unwrap();
    }

    async fn send_command(&mut self, method: &str, params: Value) -> Value {
        const BROWSER_EXITED: &str =
            "the browser is missing or has exited; run the tests with infra/test";
        let mut command = json!({ "id": 1, "method": method, "params": params });
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        self.command_pipe.write_all(format!("{command}\0").as_bytes()).await.expect(BROWSER_EXITED);
        loop {
            let mut message = Vec::new();
            let pending_read = self.response_pipe.read_until(0, &mut message);
            tokio::time::timeout(WAIT_TIMEOUT, pending_read).await.unwrap().unwrap();
            message.pop().expect(BROWSER_EXITED);
            let mut message: Value = serde_json::from_slice(&message).unwrap();
            // Messages without this id are events.
            if message["id"] == 1 {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
        }
    }
}
