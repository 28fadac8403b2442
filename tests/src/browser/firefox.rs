//! Headless Firefox, driven by its Marionette protocol on a loopback port that it picks.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Driver, Key, Processes};
use crate::{patience, wait_until};

/// With no names to look up, none of its services is reached.
const PREFERENCES: &str = r#"
user_pref("marionette.port", 0);
user_pref("network.dns.disabled", true);
user_pref("network.trr.mode", 5);
user_pref("network.proxy.type", 0);
user_pref("network.captive-portal-service.enabled", false);
user_pref("network.connectivity-service.enabled", false);
user_pref("browser.startup.page", 0);
user_pref("dom.ipc.processPrelaunch.enabled", false);
user_pref("general.smoothScroll", false);
user_pref("fission.autostart", false);
user_pref("browser.newtabpage.enabled", false);
user_pref("browser.newtab.preload", false);
user_pref("toolkit.cosmeticAnimations.enabled", false);
user_pref("ui.prefersReducedMotion", 1);
"#;
/// It sees no exception from before the page has loaded, but such a page lacks what the tests look for.
const WATCH: &str =
    "window.thrown = [], window.addEventListener('error', (event) => window.thrown.push(event.message))";

pub struct Firefox {
    socket: BufReader<TcpStream>,
    calls: u64,
    /// Those of earlier pages.
    complaints: Vec<String>,
    _processes: Processes,
}

impl Firefox {
    pub fn start() -> Result<Self> {
        let profile = tempfile::tempdir()?;
        std::fs::write(profile.path().join("user.js"), PREFERENCES)?;
        let port_file = profile.path().join("MarionetteActivePort");
        let mut command = Command::new("firefox-esr");
        command.args(["--headless", "--marionette", "--no-remote", "--profile"]).arg(profile.path());
        // It refuses to run as root in another user's home, which `sudo` can leave it with.
        command
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", profile.path());
        command.env("MOZ_HEADLESS_WIDTH", "1280").env("MOZ_HEADLESS_HEIGHT", "900");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut processes = Processes::spawn(&mut command, profile)?;
        let port: u16 = wait_until("Firefox to listen", || {
            ensure!(processes.child.try_wait()?.is_none(), "it has exited");
            Ok(std::fs::read_to_string(&port_file).ok().and_then(|text| text.trim().parse().ok()))
        })?;
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        socket.set_read_timeout(Some(patience()))?;
        let socket = BufReader::new(socket);
        let mut firefox = Self { socket, calls: 0, complaints: Vec::new(), _processes: processes };
        firefox.receive()?;
        firefox.call("WebDriver:NewSession", json!({}))?;
        firefox.call("WebDriver:SetTimeouts", json!({ "script": patience().as_millis() as u64 }))?;
        Ok(firefox)
    }

    /// A message is its length, a colon, and JSON.
    fn receive(&mut self) -> Result<Value> {
        let mut length = Vec::new();
        self.socket.read_until(b':', &mut length)?;
        let mut message = vec![0; std::str::from_utf8(&length)?.trim_end_matches(':').parse()?];
        self.socket.read_exact(&mut message)?;
        Ok(serde_json::from_slice(&message)?)
    }

    fn perform(&mut self, device: &str, actions: Vec<Value>) -> Result<()> {
        let actions = json!({ "actions": [{ "type": device, "id": device, "actions": actions }] });
        self.call("WebDriver:PerformActions", actions).map(drop)
    }
}

impl Driver for Firefox {
    fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.calls += 1;
        let request = json!([0, self.calls, method, params]).to_string();
        self.socket.get_mut().write_all(format!("{}:{request}", request.len()).as_bytes())?;
        let mut answer = self.receive()?;
        ensure!(answer[1] == self.calls && answer[2].is_null(), "{method}: {}", answer[2]);
        Ok(answer[3].take())
    }

    fn navigate(&mut self, url: &str) -> Result<()> {
        if self.eval("location.protocol")? == "file:" {
            self.complaints = self.complaints()?;
        }
        self.call("WebDriver:Navigate", json!({ "url": url }))?;
        self.eval(WATCH).map(drop)
    }

    fn eval(&mut self, script: &str) -> Result<Value> {
        let params = json!({ "script": format!("return ({script})"), "args": [] });
        Ok(self.call("WebDriver:ExecuteScript", params)?["value"].take())
    }

    fn point(&mut self, [x, y]: [i64; 2], clicks: bool) -> Result<()> {
        let buttons = ["pointerDown", "pointerUp"].map(|kind| json!({ "type": kind, "button": 0 }));
        let actions = [json!({ "type": "pointerMove", "x": x, "y": y, "duration": 0 })].into_iter();
        self.perform("pointer", actions.chain(buttons.into_iter().filter(|_| clicks)).collect())
    }

    fn press(&mut self, key: Key) -> Result<()> {
        self.type_text(match key {
            Key::Tab => "\u{e004}",
            Key::Enter => "\u{e006}",
            Key::Space => " ",
            Key::Escape => "\u{e00c}",
            Key::Backspace => "\u{e003}",
            Key::Up => "\u{e013}",
            Key::Right => "\u{e014}",
            Key::Down => "\u{e015}",
            Key::Home => "\u{e011}",
            Key::End => "\u{e010}",
        })
    }

    fn type_text(&mut self, text: &str) -> Result<()> {
        let stroke = |letter: char| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": letter }));
        self.perform("key", text.chars().flat_map(stroke).collect())
    }

    fn complaints(&mut self) -> Result<Vec<String>> {
        let thrown: Vec<String> = serde_json::from_value(self.eval("window.thrown")?)?;
        Ok([self.complaints.clone(), thrown].concat())
    }
}
