//! Runs a program in user, mount and pid namespaces of its own, where nothing of the host can be seen.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::Process;

const LOADER: &str =
    if cfg!(target_arch = "aarch64") { "/lib/ld-linux-aarch64.so.1" } else { "/lib64/ld-linux-x86-64.so.2" };

/// The host's `/proc` is still mounted at first, and gives the pid as the host sees it.
const ENTER: &str = r#"set -e
read -r pid rest </proc/self/stat
echo "$pid"
mount -t tmpfs image "$ROOT"
cd "$ROOT"
mkdir app lib lib64 proc tmp
mount -t proc proc proc
cp "$PROGRAM" app/server
cp "$LIBC" lib/libc.so.6
cp "$LOADER" ".$LOADER"
mount --move . /
exec chroot . /app/server "$@""#;

/// Its files, a copy of libc among them, exist only in its own mount namespace.
pub struct Container {
    /// Has the program's streams.
    pub process: Process,
    /// Of the program, which is pid 1 inside.
    pub host_pid: u32,
    _root: TempDir,
}

impl Container {
    /// Runs `program` as `/app/server`, and waits until it says `ready`.
    pub fn start(program: &Path, args: &[&str]) -> Result<Self> {
        let maps = fs::read_to_string("/proc/self/maps")?;
        let libc = maps.split_whitespace().find(|word| word.ends_with("/libc.so.6")).context("no libc")?;
        let root = tempfile::tempdir()?;
        let mut command = Command::new("unshare");
        command.args(["-U", "-r", "-m", "-p", "-f", "sh", "-c", ENTER, "sh"]).args(args);
        command.env("ROOT", root.path()).env("PROGRAM", program).env("LIBC", libc).env("LOADER", LOADER);
        let mut process = Process::spawn(&mut command)?;
        let host_pid = process.stdout.line()?.parse()?;
        process.stdout.wait_for("ready").with_context(|| process.stderr.text())?;
        Ok(Self { process, host_pid, _root: root })
    }
}
