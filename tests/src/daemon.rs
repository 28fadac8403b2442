//! A background trace, for tests that must know when heaptrace has caught up with its target.

use std::process::Command;

use anyhow::{Context, Result};

use crate::profile::Profile;
use crate::user::User;
use crate::{Finished, run};

/// It is stopped when dropped.
pub struct Daemon<'a> {
    user: &'a User,
    pid: u32,
}

impl<'a> Daemon<'a> {
    /// Runs `heaptrace on -p PID ARGS`, with no limit on its cost.
    pub fn on(user: &'a User, pid: u32, args: &[&str]) -> Result<Self> {
        let daemon = Self { user, pid };
        run(daemon.command("on").arg("--max-overhead=0").args(args))?.success().map(|_| daemon)
    }

    /// Returns once heaptrace has dealt with every call and fork so far.
    pub fn catch_up(&self) -> Result<()> {
        run(&mut self.command("status")).and_then(Finished::success).map(drop)
    }

    /// Does `job` while heaptrace gets no CPU.
    pub fn without_it<T>(&self, job: impl FnOnce() -> T) -> Result<T> {
        let status = run(self.command("status").arg("--format=json"))?.success()?.json()?;
        let daemon = status["daemon_pid"].as_i64().context("no pid")?;
        // SAFETY: the call takes no pointers.
        let signal = |signal| unsafe { libc::kill(daemon as i32, signal) };
        signal(libc::SIGSTOP);
        let outcome = job();
        signal(libc::SIGCONT);
        Ok(outcome)
    }

    pub fn profile(&self) -> Result<Profile> {
        Profile::of(run(self.command("dump").arg("--format=json"))?)
    }

    fn command(&self, name: &str) -> Command {
        let mut command = self.user.heaptrace();
        command.env_remove("SUDO_UID").args([name, "-p", &self.pid.to_string()]);
        command
    }
}

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        let _ = run(&mut self.command("stop"));
    }
}
