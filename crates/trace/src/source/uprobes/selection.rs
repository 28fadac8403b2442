//! The processes that `--cgroup` and `--comm` mean. Only those are probed or patched, so the others pay nothing.

use std::collections::HashSet;
use std::fs::File;

use heaptrace_os::cgroup;
use heaptrace_os::procfs::{Proc, fd_path};

pub struct Selection {
    pub cgroup: Option<File>,
    /// As the kernel keeps it: 15 bytes at most.
    pub name: Option<Vec<u8>>,
}

impl Selection {
    pub fn has(&self, pid: u32) -> bool {
        self.is_named(pid) && self.members().is_none_or(|members| members.contains(&pid))
    }

    pub fn among(&self, pids: impl Iterator<Item = u32>) -> Vec<u32> {
        let members = self.members();
        let is_member = |pid: &u32| members.as_ref().is_none_or(|members| members.contains(pid));
        pids.filter(|pid| *pid != std::process::id() && is_member(pid) && self.is_named(*pid)).collect()
    }

    fn is_named(&self, pid: u32) -> bool {
        self.name.is_none() || Proc::of(pid).name() == self.name
    }

    fn members(&self) -> Option<HashSet<u32>> {
        Some(cgroup::members(&fd_path(self.cgroup.as_ref()?)).into_iter().collect())
    }
}
