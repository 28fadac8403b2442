//! `on`, `off`, `dump`, `reset`, `status` and `stop`.

mod access;
mod daemon;
mod figures;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::{Finished, Process, Program, heaptrace, run, wait_until};
use serde_json::Value;
use tempfile::TempDir;

/// A target, and a state directory that no other test shares.
struct Scene {
    target: Process,
    scratch: TempDir,
}

impl Scene {
    fn new() -> Result<Self> {
        let mut target = Process::spawn(&mut Program::c("orders.c").flags(["-g"]).command()?)?;
        target.stdout.wait_for("ready")?;
        let scratch = tempfile::tempdir()?;
        fs::set_permissions(&scratch, fs::Permissions::from_mode(0o755))?;
        Ok(Self { target, scratch })
    }

    /// With a trace that is on.
    fn traced(options: &str) -> Result<Self> {
        let scene = Self::new()?;
        scene.run(&format!("on {options}"))?.success()?;
        Ok(scene)
    }

    fn state(&self) -> PathBuf {
        self.scratch.path().join("state")
    }

    fn sockets(&self) -> Result<Vec<PathBuf>> {
        let paths = fs::read_dir(self.state())?.flatten().map(|entry| entry.path());
        Ok(paths.filter(|path| path.extension().is_some_and(|end| end == "sock")).collect())
    }

    fn prepare<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("HEAPTRACE_STATE_DIR", self.state()).env_remove("SUDO_UID").current_dir(&self.scratch)
    }

    /// Adds `-p PID`.
    fn aim(&self, mut command: Command, words: &str) -> Command {
        self.prepare(&mut command).args(words.split_whitespace());
        command.args(["-p", &self.target.pid().to_string()]);
        command
    }

    fn run(&self, words: &str) -> Result<Finished> {
        run(&mut self.aim(heaptrace()?, words))
    }

    fn order(&mut self, order: &str) -> Result<()> {
        self.target.send(order)?;
        self.target.stdout.wait_for("done").map(drop)
    }

    fn json(&self, words: &str) -> Result<Value> {
        self.run(&format!("{words} --format json"))?.success()?.json()
    }

    /// Calls, and live blocks.
    fn counts(&self) -> Result<(u64, Option<u64>)> {
        let totals = &self.json("dump")?["totals"];
        Ok((totals["alloc_count"].as_u64().context("no count")?, totals["live_count"].as_u64()))
    }

    fn daemon(&self) -> Result<i32> {
        Ok(self.json("status")?["daemon_pid"].as_i64().context("no daemon")? as i32)
    }

    fn await_state(&self, state: &str) -> Result<()> {
        wait_until(state, || Ok((self.json("status")?["state"] == state).then_some(())))
    }

    #[track_caller]
    fn refuses(&self, words: &str, reason: &str) -> Result<()> {
        assert_has(&self.run(words)?.exited_with(1)?.stderr, reason);
        Ok(())
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        let _ = fs::set_permissions(self.state(), fs::Permissions::from_mode(0o755));
        let _ = (self.run("stop"), self.run("stop --earlier"));
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

fn has_exited(pid: i32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count);
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    threads == 0 || (threads == 1 && status.contains("(zombie)"))
}

fn await_exit(pid: i32) -> Result<()> {
    wait_until("the daemon's exit", || Ok(has_exited(pid).then_some(())))
}

/// How many bytes of the target's libc differ from the file, as breakpoints do.
fn patched_bytes(pid: u32) -> Result<usize> {
    use std::os::unix::fs::FileExt;
    let maps = fs::read_to_string(format!("/proc/{pid}/maps"))?;
    let line = maps.lines().find(|line| line.contains(" r-xp ") && line.contains("/libc.so"));
    let fields: Vec<&str> = line.context("no libc")?.split_whitespace().collect();
    let (start, end) = fields[0].split_once('-').context("no range")?;
    let [start, end, offset] = [start, end, fields[2]].map(|hex| u64::from_str_radix(hex, 16).unwrap());
    let mut memory = vec![0; (end - start) as usize];
    fs::File::open(format!("/proc/{pid}/mem"))?.read_exact_at(&mut memory, start)?;
    let file = fs::read(fields[5])?;
    Ok(memory.iter().zip(&file[offset as usize..]).filter(|(ours, theirs)| ours != theirs).count())
}
