//! Headless Chromium, driven over its debugging pipe, so that no port is opened.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdin, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Driver, Key, Processes};
use crate::patience;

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
    "--window-size=1280,900",
];

pub struct Chromium {
    commands: ChildStdin,
    messages: Receiver<Value>,
    session: Value,
    calls: u64,
    complaints: Vec<String>,
    _processes: Processes,
}

impl Chromium {
    pub fn start() -> Result<Self> {
        let profile = tempfile::tempdir()?;
        let mut command = Command::new("sh");
        command.args(["-c", LAUNCH, "sh"]).args(FLAGS);
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        // SAFETY: `geteuid` takes no arguments and cannot fail.
        if unsafe { libc::geteuid() } == 0 {
            command.arg("--no-sandbox");
        }
        let mut processes = Processes::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()), profile)?;
        let child = &mut processes.child;
        let (commands, answers) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        let (sender, messages) = channel();
        std::thread::spawn(move || {
            let mut messages = BufReader::new(answers).split(0).map_while(Result::ok);
            messages.try_for_each(|message| sender.send(serde_json::from_slice(&message).ok()?).ok())
        });
        let complaints = Vec::new();
        let mut browser =
            Self { commands, messages, session: Value::Null, calls: 0, complaints, _processes: processes };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }))?;
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = browser.call("Target.attachToTarget", attach)?["sessionId"].take();
        for domain in ["Page", "Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}))?;
        }
        Ok(browser)
    }
}

impl Driver for Chromium {
    fn call(&mut self, method: &str, params: Value) -> Result<Value> {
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

    fn navigate(&mut self, url: &str) -> Result<()> {
        self.call("Page.navigate", json!({ "url": url })).map(drop)
    }

    fn eval(&mut self, script: &str) -> Result<Value> {
        let params = json!({ "expression": script, "returnByValue": true, "awaitPromise": true });
        let mut answer = self.call("Runtime.evaluate", params)?;
        ensure!(answer["exceptionDetails"].is_null(), "{}", answer["exceptionDetails"]);
        Ok(answer["result"]["value"].take())
    }

    fn point(&mut self, [x, y]: [i64; 2], clicks: bool) -> Result<()> {
        for kind in &["mouseMoved", "mousePressed", "mouseReleased"][..if clicks { 3 } else { 1 }] {
            let button = if *kind == "mouseMoved" { "none" } else { "left" };
            let event = json!({ "type": kind, "x": x, "y": y, "button": button, "clickCount": 1 });
            self.call("Input.dispatchMouseEvent", event)?;
        }
        Ok(())
    }

    fn press(&mut self, key: Key) -> Result<()> {
        let (name, code, text) = match key {
            Key::Tab => ("Tab", 9, ""),
            Key::Enter => ("Enter", 13, "\r"),
            Key::Space => (" ", 32, " "),
            Key::Escape => ("Escape", 27, ""),
            Key::Backspace => ("Backspace", 8, ""),
            Key::Up => ("ArrowUp", 38, ""),
            Key::Right => ("ArrowRight", 39, ""),
            Key::Down => ("ArrowDown", 40, ""),
            Key::Home => ("Home", 36, ""),
            Key::End => ("End", 35, ""),
        };
        for kind in ["keyDown", "keyUp"] {
            let event = json!({ "type": kind, "key": name, "windowsVirtualKeyCode": code, "text": text });
            self.call("Input.dispatchKeyEvent", event)?;
        }
        Ok(())
    }

    fn type_text(&mut self, text: &str) -> Result<()> {
        self.call("Input.insertText", json!({ "text": text })).map(drop)
    }

    fn complaints(&mut self) -> Result<Vec<String>> {
        Ok(self.complaints.clone())
    }
}
