//! The files of one run, which a guest finds on top of its root file system.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use heaptrace_tests::guest::REQUESTS_VARIABLE;
use heaptrace_tests::workspace;
use tempfile::TempDir;

use crate::shell::Run;

pub struct Overlay(TempDir);

impl Overlay {
    pub fn new() -> Result<Self> {
        let overlay = Self(tempfile::tempdir()?);
        let root = overlay.path();
        // Tests find their sources and data under the path that they were compiled in.
        let checkout = root.join(workspace().strip_prefix("/")?);
        for directory in [&checkout, &root.join("payload"), &root.join("busybox")] {
            fs::create_dir_all(directory)?;
        }
        let sources = ["tests", "examples"].map(|name| workspace().join(name));
        Command::new("cp").arg("-r").args(sources.iter().filter(|path| path.exists())).arg(checkout).run()?;
        fs::write(root.join("init"), include_str!("init.sh"))?;
        fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
        Ok(overlay)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Where to put a file for the guest's working directory, which is also on its `PATH`.
    pub fn payload(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join("payload").join(name)
    }

    /// Copies a file or directory of the host there, and returns its name.
    pub fn add(&self, path: &Path) -> Result<String> {
        let name = path.file_name().with_context(|| format!("{} has no name", path.display()))?;
        Command::new("cp").arg("-rL").arg("--").arg(path).arg(self.payload(name)).run()?;
        Ok(name.to_string_lossy().into_owned())
    }

    /// Sets the shell script that the guest runs.
    pub fn set_job(&self, script: &str) -> Result<()> {
        let variables = format!("export HEAPTRACE_BIN=/payload/heaptrace {REQUESTS_VARIABLE}=/host");
        Ok(fs::write(self.path().join("job"), format!("{variables}\n{script}\n"))?)
    }
}

/// Joins words into a shell command that passes each on as it is.
pub fn quote(words: &[String]) -> String {
    words.iter().map(|word| format!("'{}'", word.replace('\'', r"'\''"))).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_reads_quoted_words_back() {
        let words = ["printf", "<%s>", "it's", "$HOME `x`", ""].map(String::from);
        assert_eq!(Command::new("sh").args(["-c", &quote(&words)]).read().unwrap(), "<it's><$HOME `x`><>");
    }
}
