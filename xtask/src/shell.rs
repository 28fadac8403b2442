//! Runs commands, with errors that show the command, and writes to the terminal.

use std::fmt::Display;
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Runs to the end, and fails unless the exit status is 0.
    fn run(&mut self) -> Result<()>;
    /// The same, and returns the standard output without trailing white space.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start {self:?}"))?;
        ensure!(status.success(), "{self:?} ended with {status}");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output =
            self.stderr(Stdio::inherit()).output().with_context(|| format!("cannot start {self:?}"))?;
        ensure!(output.status.success(), "{self:?} ended with {}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
    }
}

/// Writes a line of results to stdout. A closed pipe is no error.
pub fn say(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// Writes a line of progress to stderr.
pub fn note(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}
