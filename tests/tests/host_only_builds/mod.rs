//! The user's own line, in programs as real tools build, bundle and run them.
//!
//! The ignored tests need large downloads, which `cargo xtask builds` makes. Each has a stand-in beside it.

mod allocators;
mod javascript;
mod kotlin;
mod native;
mod overlay;
mod python;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::counted::ready;
use heaptrace_tests::profile::{Profile, Site};
use heaptrace_tests::{Process, Trace, heaptrace, program_source, run};

/// A file in `tests/programs/builds`.
fn source(name: &str) -> PathBuf {
    program_source("builds").join(name)
}

/// A program of those that `cargo xtask builds` has installed.
fn tool(path: &str) -> Result<Command> {
    let directory = std::env::var_os("HEAPTRACE_TEST_TOOLS").context("run this by `cargo xtask builds`")?;
    Ok(Command::new(Path::new(&directory).join(path)))
}

fn shell(directory: &Path, script: &str) -> Result<()> {
    let mut shell = Command::new("sh");
    run(shell.args(["-ec", script]).env("SOURCES", source("")).current_dir(directory))?.success().map(drop)
}

/// `FUNCTION at FILE:LINE`, for the line that ends with the comment `mark`.
fn marked(function: &str, file: &str, mark: &str) -> Result<String> {
    let text = std::fs::read_to_string(source(file))?;
    let line = text.lines().position(|line| line.ends_with(&format!(" {mark}"))).context("no such mark")?;
    Ok(format!("{function} at {}:{}", file_name(file), line + 1))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The site's frames from its caller outward, as [`marked`] has them.
fn from_caller(site: &Site) -> Vec<String> {
    let frames = site.frames().iter().skip(site.json["caller"].as_u64().unwrap_or(0) as usize);
    let describe = |frame: &serde_json::Value| {
        let [function, file] = ["function", "file"].map(|key| frame[key].as_str().unwrap_or("?"));
        format!("{function} at {}:{}", file_name(file), frame["line"])
    };
    frames.map(describe).collect()
}

struct Seen {
    text: String,
    profile: Profile,
}

impl Seen {
    /// Traces the work that a program does between `ready` and `done`.
    fn of(command: &mut Command) -> Result<Self> {
        Self::of_running(&mut ready(command)?, &[])
    }

    fn of_running(target: &mut Process, args: &[&str]) -> Result<Self> {
        Self::during(target.pid(), args, || {
            target.send("").and_then(|()| target.stdout.wait_for("done").map(drop))
        })
    }

    fn during(pid: u32, args: &[&str], work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let saved = directory.path().join("heap.json");
        let trace = Trace::attach(pid, &[&["--track-free", "-o", &saved.to_string_lossy()], args].concat())?;
        work()?;
        trace.stop()?.success()?;
        let text = run(heaptrace()?.arg("report").arg(&saved))?.success()?.stdout;
        Ok(Self { text, profile: Profile::from_json(serde_json::from_slice(&std::fs::read(saved)?)?)? })
    }

    /// The site with the most live bytes.
    fn heaviest(&self) -> Result<&Site> {
        self.profile.sites.iter().max_by_key(|site| site.totals.live_bytes).context("no site")
    }

    #[track_caller]
    fn assert_blames(&self, caller: &str) {
        let first = self.text.lines().find(|line| line.starts_with("#1 "));
        assert!(
            first.is_some_and(|line| line.contains(&format!(": {caller}"))),
            "not {caller}:\n{}",
            self.text
        );
    }
}
