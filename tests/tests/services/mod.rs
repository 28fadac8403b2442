//! `why` on a cgroup, a unit or a container. The program's own amounts and the kernel's total are the witnesses.

mod kinds;
mod large;
mod names;
mod overnight;

use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::cgroup::Cgroup;
use heaptrace_tests::counted::{program, ready};
use heaptrace_tests::{Process, Trace, heaptrace};
use serde_json::Value;
use tempfile::TempDir;

const MIB: u64 = 1 << 20;
/// By most of the program's ways.
const GROWTH: u64 = 24 * MIB;

/// The fields are dropped in this order.
pub struct Service {
    process: Process,
    disk: TempDir,
    tmpfs: TempDir,
    pub group: Cgroup,
}

impl Service {
    pub fn start(name: &str, ways: &[&str]) -> Result<Self> {
        let temporary = |place| std::fs::create_dir_all(place).and_then(|()| tempfile::tempdir_in(place));
        let (group, disk, tmpfs) = (Cgroup::new(name)?, temporary("/var/tmp")?, temporary("/dev/shm")?);
        let process = ready(Self::command(&group, [&disk, &tmpfs])?.args(ways))?;
        Ok(Self { process, disk, tmpfs, group })
    }

    fn command(group: &Cgroup, [disk, tmpfs]: [&TempDir; 2]) -> Result<Command> {
        let mut command = group.command(program("hoards.c").named("hoards").build()?);
        command.arg(disk.path()).arg(tmpfs.path()).current_dir(disk);
        Ok(command)
    }

    pub fn grow(&mut self) -> Result<()> {
        self.process.send("")?;
        self.process.stdout.wait_for("done").map(drop).with_context(|| self.process.stderr.text())
    }

    fn why(&self) -> Result<Command> {
        let mut command = heaptrace()?;
        command.args(["why", "--cgroup"]).arg(&self.group.directory);
        Ok(command)
    }

    /// The verdict of a `why` during which it grows once.
    fn verdict(&mut self, why: &mut Command) -> Result<Value> {
        let watch = Trace::start(why.args(["--format=json", "--duration=1h"]))?;
        self.grow()?;
        Ok(watch.stop()?.success()?.json()?["verdict"].take())
    }

    /// Puts its pid and its directories in the place of `PID`, `DISK` and `SHM`.
    fn expand(&self, words: &str) -> String {
        let words = words.replace("PID", &self.process.pid().to_string());
        words
            .replace("DISK", &self.disk.path().to_string_lossy())
            .replace("SHM", &self.tmpfs.path().to_string_lossy())
    }

    #[track_caller]
    fn assert_says(&self, verdict: &Value, kind: &str, parts: &[&str]) {
        let summary = verdict["summary"].as_str().unwrap_or_default();
        let has_all = parts.iter().all(|it| summary.contains(&self.expand(it)));
        assert!(
            verdict["kind"] == kind && has_all,
            "not {kind} with {parts:?}: {summary}\n{}",
            verdict["service"]
        );
    }
}

/// A name that no other run of the tests has.
fn unique(name: &str) -> String {
    format!("{name}{}", std::process::id())
}
