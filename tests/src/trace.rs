//! Runs heaptrace itself.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use crate::{Finished, Process, workspace};

/// The binary under test: `$HEAPTRACE_BIN`, or else a development build, made on first use.
pub fn heaptrace_path() -> Result<PathBuf> {
    static BUILT: OnceLock<Result<PathBuf, String>> = OnceLock::new();
    if let Some(path) = std::env::var_os("HEAPTRACE_BIN") {
        return Ok(workspace().join(path));
    }
    BUILT
        .get_or_init(|| build().map_err(|error| format!("{error:#}")))
        .clone()
        .map_err(|error| anyhow!(error))
}

/// A command that runs the binary under test.
pub fn heaptrace() -> Result<Command> {
    Ok(Command::new(heaptrace_path()?))
}

fn build() -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--package=heaptrace", "--message-format=json-render-diagnostics"]);
    // Build scripts watch some of the variables that describe this package, and would run again.
    for (name, _) in std::env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            cargo.env_remove(name);
        }
    }
    let output = cargo.current_dir(workspace()).output().context("cannot run cargo: set HEAPTRACE_BIN")?;
    ensure!(output.status.success(), "cannot build heaptrace:\n{}", String::from_utf8_lossy(&output.stderr));
    let mut messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten();
    let path = messages.find_map(|message| message["executable"].as_str().map(PathBuf::from));
    path.context("cargo built no executable")
}

/// A heaptrace whose probes are all attached. It is also a [`Process`].
pub struct Trace(Process);

impl Trace {
    /// Runs `heaptrace -p PID ARGS`, and waits until it is tracing.
    pub fn attach(pid: u32, args: &[&str]) -> Result<Self> {
        Self::start(heaptrace()?.arg("-p").arg(pid.to_string()).args(args))
    }

    /// Runs any heaptrace command, and waits for its `Tracing` line. An attach gets `--max-overhead=0` unless it
    /// has a limit of its own, since on a slow machine any busy target would pass the default.
    pub fn start(command: &mut Command) -> Result<Self> {
        let words: Vec<_> = command.get_args().map(|word| word.to_string_lossy()).collect();
        let names_pid =
            |pair: &[Cow<str>]| pair[0] == "-p" && pair[1].starts_with(|it: char| it.is_ascii_digit());
        let is_exempt = |word: &Cow<str>| word == "why" || word == "--" || word.starts_with("--max-overhead");
        if words.windows(2).any(names_pid) && !words.iter().any(is_exempt) {
            command.arg("--max-overhead=0");
        }
        let mut process = Process::spawn(command)?;
        process.stderr.wait_for("Tracing")?;
        Ok(Self(process))
    }

    /// Ends the trace as Ctrl-C would.
    pub fn stop(mut self) -> Result<Finished> {
        if self.0.is_running()? {
            self.0.signal(libc::SIGINT)?;
        }
        self.finish()
    }

    /// Waits for the trace to end by itself.
    pub fn finish(self) -> Result<Finished> {
        self.0.finish()
    }
}

impl Deref for Trace {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.0
    }
}

impl DerefMut for Trace {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.0
    }
}
