//! A headless browser that is used as a person would: with the mouse and the keyboard.

mod chromium;
mod firefox;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::wait_until;

#[derive(Clone, Copy, Debug)]
pub enum Key {
    Tab,
    Enter,
    Space,
    Escape,
    Backspace,
    Up,
    Right,
    Down,
    Home,
    End,
}

/// What differs between the browsers' protocols.
trait Driver {
    /// Any method of the protocol.
    fn call(&mut self, method: &str, params: Value) -> Result<Value>;
    fn navigate(&mut self, url: &str) -> Result<()>;
    fn eval(&mut self, script: &str) -> Result<Value>;
    /// Moves the mouse to a point of the viewport.
    fn point(&mut self, at: [i64; 2], clicks: bool) -> Result<()>;
    fn press(&mut self, key: Key) -> Result<()>;
    fn type_text(&mut self, text: &str) -> Result<()>;
    fn complaints(&mut self) -> Result<Vec<String>>;
}

pub struct Browser(Box<dyn Driver>);

impl Browser {
    /// Chromium, once the file has loaded and its scripts have run.
    pub fn open(page: &Path) -> Result<Self> {
        let mut browser = Self::chromium()?;
        browser.load(page)?;
        Ok(browser)
    }

    pub fn chromium() -> Result<Self> {
        let driver = chromium::Chromium::start().context("cannot drive chromium: run `cargo xtask setup`")?;
        Ok(Self(Box::new(driver)))
    }

    pub fn firefox() -> Result<Self> {
        let driver =
            firefox::Firefox::start().context("cannot drive firefox-esr: run `cargo xtask setup`")?;
        Ok(Self(Box::new(driver)))
    }

    /// Replaces the page.
    pub fn load(&mut self, page: &Path) -> Result<()> {
        let url = format!("file://{}", page.canonicalize()?.display());
        self.0.navigate(&url)?;
        let loaded =
            format!("decodeURI(location.href) === {} && document.readyState === 'complete'", json!(url));
        wait_until("the page to load", || Ok(self.eval(&loaded).ok().filter(|done| *done == true).map(drop)))
    }

    /// Any method of Chromium's DevTools protocol, or of Firefox's Marionette.
    pub fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.0.call(method, params)
    }

    /// The value of a JavaScript expression, awaited if it is a promise.
    pub fn eval(&mut self, script: &str) -> Result<Value> {
        self.0.eval(script).with_context(|| script.to_owned())
    }

    /// Uncaught exceptions. In Chromium also console output, dialogs, and requests for anything but the page.
    pub fn complaints(&mut self) -> Result<Vec<String>> {
        self.0.complaints()
    }

    /// The text of every element that the selector finds.
    pub fn texts(&mut self, selector: &str) -> Result<Vec<String>> {
        let all =
            format!("[...document.querySelectorAll({})].map((node) => node.textContent)", json!(selector));
        Ok(serde_json::from_value(self.eval(&all)?)?)
    }

    /// Clicks, with the mouse, the first element that the selector finds and whose text contains `text`.
    pub fn click(&mut self, selector: &str, text: &str) -> Result<()> {
        let middle = self.reach(selector, text)?;
        self.0.point(middle, true)
    }

    /// Moves the mouse over it.
    pub fn hover(&mut self, selector: &str, text: &str) -> Result<()> {
        let middle = self.reach(selector, text)?;
        self.0.point(middle, false)
    }

    /// Scrolls to the element if it is out of sight, and gives its middle once that has been painted.
    fn reach(&mut self, selector: &str, text: &str) -> Result<[i64; 2]> {
        Ok(serde_json::from_value(self.eval(&format!(
            "(async () => {{
                const node = [...document.querySelectorAll({})].find((node) => node.textContent.includes({}));
                const middle = () => {{
                    const box = node.getBoundingClientRect();
                    return [box.x + box.width / 2, box.y + box.height / 2].map(Math.round);
                }};
                if (!node.contains(document.elementFromPoint(...middle()))) node.scrollIntoView({{ block: 'center' }});
                await new Promise((painted) => window.requestAnimationFrame(painted));
                return middle();
            }})()",
            json!(selector),
            json!(text)
        ))?)?)
    }

    pub fn press(&mut self, keys: &[Key]) -> Result<()> {
        keys.iter().try_for_each(|key| self.0.press(*key))
    }

    /// Types into the element that has the focus.
    pub fn type_text(&mut self, text: &str) -> Result<()> {
        self.0.type_text(text)
    }
}

/// A browser's processes, which end when it is dropped, and the directory of its settings.
struct Processes {
    child: Child,
    _profile: tempfile::TempDir,
}

impl Processes {
    fn spawn(command: &mut Command, profile: tempfile::TempDir) -> Result<Self> {
        Ok(Self { child: command.process_group(0).spawn()?, _profile: profile })
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        // SAFETY: `kill` touches no memory. The group is the child's, whose id is ours until it is reaped.
        unsafe { libc::kill(-(self.child.id() as i32), libc::SIGKILL) };
        let _ = self.child.wait();
    }
}
