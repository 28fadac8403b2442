//! Leak budgets, suppressions, and the check for leaks at the exits of a command's processes.

mod exits;
mod gaps;
mod host_only_witnesses;
mod limits;
mod suppressions;
mod unharmed;
mod verdicts;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use heaptrace_tests::{Finished, Program, heaptrace, run};
use serde_json::Value;
use tempfile::TempDir;

/// Every test that launches a command does so through this.
fn launch(mut heaptrace: Command, options: &[&str], command: &[&str]) -> Command {
    heaptrace.args(options).arg("--").args(command);
    heaptrace
}

fn program() -> Program {
    Program::c("leaky_suite.c").flags(["-g", "-Wl,-z,now"])
}

fn suite() -> Result<String> {
    Ok(program().build()?.display().to_string())
}

/// A directory for a test's files, in which heaptrace runs.
struct Job(TempDir);

impl Job {
    fn new() -> Result<Self> {
        Ok(Self(tempfile::tempdir()?))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) -> Result<()> {
        Ok(std::fs::write(self.path(name), text)?)
    }

    fn heaptrace(&self) -> Result<Command> {
        let mut command = heaptrace()?;
        command.current_dir(&self.0);
        Ok(command)
    }

    /// `options` are separated by spaces.
    fn trace(&self, options: &str, command: &[&str]) -> Result<Finished> {
        run(&mut launch(self.heaptrace()?, &words(options), command))
    }

    fn run(&self, arguments: &str) -> Result<Finished> {
        run(self.heaptrace()?.args(words(arguments)))
    }

    fn json(&self, name: &str) -> Result<Value> {
        Ok(serde_json::from_slice(&std::fs::read(self.path(name))?)?)
    }
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// The unreachable bytes of each process whose stacks pass through `program`, in the order of their sizes.
fn leaks_in(profile: &Value, program: impl AsRef<Path>) -> Vec<u64> {
    let mut by_pid = std::collections::BTreeMap::<Option<u64>, u64>::new();
    let is_its = |frame: &Value| frame["module"].as_str().is_some_and(|it| Path::new(it) == program.as_ref());
    for site in profile["sites"].as_array().into_iter().flatten() {
        if let Some(bytes) = site["unreachable_bytes"].as_u64()
            && site["frames"].as_array().is_some_and(|frames| frames.iter().any(is_its))
        {
            *by_pid.entry(site["pid"].as_u64()).or_default() += bytes;
        }
    }
    let mut leaks: Vec<u64> = by_pid.into_values().collect();
    leaks.sort_unstable();
    leaks
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in:\n{text}");
    }
}
