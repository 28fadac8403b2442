//! A memory cgroup of a test's own, in the version that this machine has.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};

/// Drop it after the processes in it.
pub struct Cgroup {
    pub directory: PathBuf,
    pub is_old: bool,
}

impl Cgroup {
    /// Its parent is a group with no other child, so the name need not be unique.
    pub fn new(name: &str) -> Result<Self> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let groups = fs::read_to_string("/proc/self/cgroup")?;
        let old = groups
            .lines()
            .find_map(|line| Some(Path::new("/sys/fs/cgroup/memory").join(line.split_once(":memory:/")?.1)));
        let (is_old, top) = (old.is_some(), old.unwrap_or("/sys/fs/cgroup".into()));
        let parent = top.join(format!(
            "heaptrace-test-{}-{}",
            std::process::id(),
            SERIAL.fetch_add(1, Ordering::Relaxed)
        ));
        let group = Self { directory: parent.join(name), is_old };
        fs::create_dir_all(&group.directory)
            .with_context(|| format!("cannot make {}", group.directory.display()))?;
        for above in [top, parent].iter().filter(|_| !is_old) {
            fs::write(above.join("cgroup.subtree_control"), "+memory").context("no memory controller")?;
        }
        Ok(group)
    }

    fn file(&self, old: &str, new: &str) -> PathBuf {
        self.directory.join(if self.is_old { old } else { new })
    }

    /// With no swap.
    pub fn limit(&self, bytes: u64) -> Result<()> {
        // A kernel without swap lacks the file.
        let _ = fs::write(self.file("memory.swappiness", "memory.swap.max"), "0");
        Ok(fs::write(self.file("memory.limit_in_bytes", "memory.max"), bytes.to_string())?)
    }

    pub fn current(&self) -> Result<u64> {
        Ok(fs::read_to_string(self.file("memory.usage_in_bytes", "memory.current"))?.trim().parse()?)
    }

    /// The page cache with tmpfs.
    pub fn cache(&self) -> Result<u64> {
        let (statistics, name) = (
            fs::read_to_string(self.directory.join("memory.stat"))?,
            if self.is_old { "cache " } else { "file " },
        );
        Ok(statistics.lines().find_map(|line| line.strip_prefix(name)).context("no cache")?.parse()?)
    }

    pub fn add(&self, pid: u32) -> Result<()> {
        Ok(fs::write(self.directory.join("cgroup.procs"), pid.to_string())?)
    }

    /// The program is in the group from its start.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#]).arg(&self.directory).arg(program);
        command
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // The children of a process that was killed take a moment to follow it.
        let is_empty =
            || Ok(fs::read(self.directory.join("cgroup.procs")).is_ok_and(|it| it.is_empty()).then_some(()));
        let _ = crate::wait::poll("a cgroup to empty", std::time::Duration::from_secs(2), is_empty);
        self.directory.ancestors().take(2).for_each(|it| drop(fs::remove_dir(it)));
    }
}
