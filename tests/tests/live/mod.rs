//! The views of a running trace: `top`, `--listen`, and the files that a fleet deploys.

mod host_only_fleet;
mod host_only_listen;
mod host_only_top;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use heaptrace_tests::{Process, Program, copy_executable};

pub use self::host_only_listen::{address_in, get};

/// What one `a` to the program allocates, and what of that it keeps.
const ALLOCATED: (u64, u64) = (3004, (4 << 20) + 100_000 + 20_000);
const LIVE: (u64, u64) = (1004, (4 << 20) + 100_000);

const HOSTILE_FUNCTION: &str = "f<script>\"} 1\n\x1b]2;owned\x07\\;'#xy";
const HOSTILE_PROCESS: &str = "a\"b\n\x1b]2;own\x07";

struct Target(Process);

impl Target {
    fn program() -> Program {
        Program::c("watched.c").flags(["-g", "-O0"])
    }

    fn start() -> Result<Self> {
        Self::ready(&mut Self::program().command()?)
    }

    /// The same program, with escape codes, quotes and a newline in its own name and in a function's.
    fn hostile(directory: &Path) -> Result<Self> {
        let (placeholder, mut bytes) =
            (b"placeholder_for_a_hostile_name", std::fs::read(Self::program().build()?)?);
        let name = format!("{HOSTILE_FUNCTION:\0<30}");
        while let Some(at) = bytes.windows(placeholder.len()).position(|window| window == placeholder) {
            bytes[at..at + placeholder.len()].copy_from_slice(name.as_bytes());
        }
        let (draft, path) = (directory.join("draft"), directory.join("hostile"));
        copy_executable(&Self::program().build()?, &draft)?;
        std::fs::write(&draft, bytes)?;
        copy_executable(&draft, &path)?;
        Self::ready(Command::new(path).arg(HOSTILE_PROCESS))
    }

    fn ready(command: &mut Command) -> Result<Self> {
        let mut process = Process::spawn(command)?;
        process.stdout.wait_for("ready")?;
        Ok(Self(process))
    }

    fn pid(&self) -> u32 {
        self.0.pid()
    }

    fn order(&mut self, command: &str) -> Result<()> {
        self.0.send(command)?;
        self.0.stdout.wait_for(command).map(drop)
    }
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
