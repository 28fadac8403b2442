//! Headless Chromium, driven over its debugging pipe, so that no port is opened.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{patience, wait_until};

/// Chromium reads commands from descriptor 3 and answers on 4.
const LAUNCH: &str = r#"exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#;
const FLAGS: &[&str] = &[
    "--headless",
    "--remote-debugging-pipe",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--window-size=1280,1400",
];

pub struct Browser {
    child: Child,
    commands: ChildStdin,
    messages: Receiver<Value>,
    session: Value,
    calls: u64,
    /// Console output, uncaught exceptions, dialogs, and requests for anything but the page.
    pub complaints: Vec<String>,
    _profile: tempfile::TempDir,
}

impl Browser {
    /// Returns once the file has loaded and its scripts have run.
    pub fn open(page: &Path) -> Result<Self> {
        let mut browser = Self::start().context("cannot drive chromium: run `cargo xtask setup`")?;
        browser.load(page)?;
        Ok(browser)
    }

    fn start() -> Result<Self> {
        let profile = tempfile::tempdir()?;
        let mut command = Command::new("sh");
        command.args(["-c", LAUNCH, "sh"]).args(FLAGS);
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        // SAFETY: `geteuid` takes no arguments and cannot fail.
        if unsafe { libc::geteuid() } == 0 {
            command.arg("--no-sandbox");
        }
        let mut child = command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (commands, answers) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        let (sender, messages) = channel();
        std::thread::spawn(move || {
            let mut messages = BufReader::new(answers).split(0).map_while(Result::ok);
            messages.try_for_each(|message| sender.send(serde_json::from_slice(&message).ok()?).ok())
        });
        let complaints = Vec::new();
        let mut browser =
            Self { child, commands, messages, session: Value::Null, calls: 0, complaints, _profile: profile };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }))?;
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = browser.call("Target.attachToTarget", attach)?["sessionId"].take();
        for domain in ["Page", "Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}))?;
        }
        Ok(browser)
    }

    /// Replaces the page.
    pub fn load(&mut self, page: &Path) -> Result<()> {
        let url = format!("file://{}", page.canonicalize()?.display());
        self.call("Page.navigate", json!({ "url": url }))?;
        let loaded =
            format!("decodeURI(location.href) === {} && document.readyState === 'complete'", json!(url));
        wait_until("the page to load", || Ok(self.eval(&loaded).ok().filter(|done| *done == true).map(drop)))
    }

    /// Any method of the DevTools protocol.
    pub fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.calls += 1;
        let mut request = json!({ "id": self.calls, "method": method, "params": params });
        if !self.session.is_null() {
            request["sessionId"] = self.session.clone();
        }
        self.commands.write_all(format!("{request}\0").as_bytes())?;
        loop {
            let mut message =
                self.messages.recv_timeout(patience()).with_context(|| format!("no answer to {method}"))?;
            if message["id"] == self.calls {
                ensure!(message["error"].is_null(), "{method}: {}", message["error"]);
                return Ok(message["result"].take());
            }
            let complains = match message["method"].as_str().unwrap_or_default() {
                "Network.requestWillBeSent" => {
                    let url = message["params"]["request"]["url"].as_str().unwrap_or_default();
                    !(url.starts_with("data:")
                        || url.starts_with("file:") && message["params"]["type"] == "Document")
                }
                "Runtime.consoleAPICalled" | "Runtime.exceptionThrown" | "Log.entryAdded" => true,
                other => other == "Page.javascriptDialogOpening",
            };
            if complains {
                self.complaints.push(message.to_string());
            }
        }
    }

    /// The value of a JavaScript expression, awaited if it is a promise.
    pub fn eval(&mut self, expression: &str) -> Result<Value> {
        let params = json!({ "expression": expression, "returnByValue": true, "awaitPromise": true });
        let mut answer = self.call("Runtime.evaluate", params)?;
        ensure!(answer["exceptionDetails"].is_null(), "{expression}: {}", answer["exceptionDetails"]);
        Ok(answer["result"]["value"].take())
    }

    /// The text of every element that the selector finds.
    pub fn texts(&mut self, selector: &str) -> Result<Vec<String>> {
        let all =
            format!("[...document.querySelectorAll({})].map((node) => node.textContent)", json!(selector));
        Ok(serde_json::from_value(self.eval(&all)?)?)
    }

    /// Clicks, with the mouse, the first element that the selector finds and whose text contains `text`.
    pub fn click(&mut self, selector: &str, text: &str) -> Result<()> {
        let middle = self.eval(&format!(
            "{{ const node = [...document.querySelectorAll({})].find((node) => node.textContent.includes({}));
                node.scrollIntoView({{ block: 'center' }});
                const box = node.getBoundingClientRect();
                [box.x + box.width / 2, box.y + box.height / 2] }}",
            json!(selector),
            json!(text)
        ))?;
        for kind in ["mouseMoved", "mousePressed", "mouseReleased"] {
            let event =
                json!({ "type": kind, "x": middle[0], "y": middle[1], "button": "left", "clickCount": 1 });
            self.call("Input.dispatchMouseEvent", event)?;
        }
        Ok(())
    }

    /// Types into the element that has the focus.
    pub fn type_text(&mut self, text: &str) -> Result<()> {
        self.call("Input.insertText", json!({ "text": text })).map(drop)
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // SAFETY: `kill` touches no memory. The group is the child's, whose id is ours until it is reaped.
        unsafe { libc::kill(-(self.child.id() as i32), libc::SIGKILL) };
        let _ = self.child.wait();
    }
}
