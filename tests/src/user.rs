//! A user with no privilege.

use std::fs::{File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::{Program, copy_executable, heaptrace_path, run};

pub const NOBODY: u32 = 65534;
/// What follows these words runs with no capability but `CAP_SYS_PTRACE`.
pub const ONLY_PTRACE: [&str; 2] = ["setpriv", "--bounding-set=-all,+sys_ptrace"];

/// The checkout may be closed to this user, so programs are copied to a home of their own.
pub struct User {
    pub uid: u32,
    home: TempDir,
    heaptrace: File,
    has_only_ptrace: bool,
}

impl User {
    /// It is root where `cargo xtask glibc` has chosen a glibc, since that lies in root's cache.
    pub fn nobody() -> Result<Self> {
        Self::new(if std::env::var_os("HEAPTRACE_TEST_GLIBC_FLAGS").is_some() { 0 } else { NOBODY })
    }

    pub fn new(uid: u32) -> Result<Self> {
        let home = tempfile::tempdir()?;
        std::fs::set_permissions(&home, Permissions::from_mode(0o755))?;
        std::os::unix::fs::chown(&home, Some(uid), Some(uid))?;
        Ok(Self { uid, home, heaptrace: File::open(heaptrace_path()?)?, has_only_ptrace: false })
    }

    /// Root, whose heaptrace has no other capability and so can load no probe.
    pub fn with_only_ptrace() -> Result<Self> {
        Self::new(0).map(|root| Self { has_only_ptrace: true, ..root })
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn copy(&self, file: &Path) -> Result<PathBuf> {
        let copy = self.path(file.file_name().context("a file needs a name")?);
        copy_executable(file, &copy).map(|()| copy)
    }

    pub fn install(&self, program: &Program) -> Result<PathBuf> {
        self.copy(&program.build()?)
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.uid(self.uid).gid(self.uid).current_dir(&self.home).env("HOME", self.home.path());
        command.env_remove("XDG_CACHE_HOME").env("HEAPTRACE_STATE_DIR", self.path("state"));
        command
    }

    pub fn heaptrace(&self) -> Command {
        if self.has_only_ptrace {
            let mut command = self.command(ONLY_PTRACE[0]);
            command.arg(ONLY_PTRACE[1]).arg(format!(
                "/proc/{}/fd/{}",
                std::process::id(),
                self.heaptrace.as_raw_fd()
            ));
            return command;
        }
        self.command(format!("/proc/self/fd/{}", self.heaptrace.as_raw_fd()))
    }

    /// A command with heaptrace's library waiting in it.
    pub fn waiting(&self, program: impl AsRef<Path>) -> Result<Command> {
        let library = run(self.heaptrace().arg("library"))?.success()?.stdout;
        let mut command = self.command(program);
        command.env("LD_PRELOAD", library.trim_end());
        Ok(command)
    }
}
