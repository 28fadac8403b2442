//! A process that the recording knows. No kernel tells of its code or of its end, so both are read from `/proc`.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use heaptrace_common::recorder::Setup;
use heaptrace_os::files::ReadAt;
use heaptrace_os::process::maps::{self, Mapping};
use heaptrace_os::process::{self, Status};
use heaptrace_os::procfs::Proc;

use crate::source::Queue;
use crate::source::preload::image::send_new_code;

#[derive(Default)]
pub struct Member {
    pub name: String,
    /// With the pid, it tells the process from a later one.
    started: Option<u64>,
    /// What its records call it.
    pub inner_pid: u32,
    /// It shows nothing once the process has run another program.
    pub memory: Option<File>,
    /// A child of `vfork` has its parent's memory, which outlasts its `exec`.
    pub is_unchanged_fork: bool,
    /// As the recording knows it.
    pub code: Vec<Mapping>,
    /// The id of the family whose ring it writes to.
    pub family: Option<u32>,
    /// When it was found, or found in a new program.
    pub since_ns: u64,
}

#[derive(PartialEq)]
pub enum Fate {
    Runs,
    Executed,
    Exited,
}

impl Member {
    pub fn of(pid: u32, since_ns: u64) -> Self {
        let is_unchanged_fork = process::is_unchanged_fork(pid);
        let memory = Proc::live(pid).and_then(|proc| proc.writable_memory().ok());
        let (started, name) = process::stat(pid).map(|stat| (stat.starttime, stat.comm)).unzip();
        let inner_pid = Status::read(pid).map_or(pid, |status| status.inner_pid);
        Self {
            name: name.unwrap_or_default(),
            started,
            inner_pid,
            memory,
            is_unchanged_fork,
            since_ns,
            ..Self::default()
        }
    }

    /// A read of memory that has no mapping fails, and one of an image that has ended gives nothing.
    pub fn has_memory(&self) -> bool {
        self.memory.as_ref().is_none_or(|memory| !matches!(memory.read_at(&mut [0], 0), Ok(0)))
    }

    pub fn fate(&self, pid: u32) -> Fate {
        let (has_memory, stat) = (self.has_memory(), process::stat(pid));
        match stat.filter(|stat| Some(stat.starttime) == self.started) {
            Some(stat) if stat.state != 'Z' || stat.num_threads > 1 => {
                let is_replaced = !has_memory || (self.is_unchanged_fork && !process::is_unchanged_fork(pid));
                // One that is exiting has no mappings.
                let has_new_image = || process::mappings(pid).is_some_and(|it| !it.is_empty());
                if is_replaced && has_new_image() { Fate::Executed } else { Fate::Runs }
            }
            _ => Fate::Exited,
        }
    }

    /// Code that is made at run time needs no new look at the mappings.
    pub fn has_generated(&self, address: u64) -> bool {
        maps::at(&self.code, address).is_some_and(|mapping| mapping.inode == 0)
    }

    /// Tells the recording of new code. True if the files have changed, so that the rules may be wrong.
    pub fn read_code(&mut self, pid: u32, queue: &mut dyn Queue) -> bool {
        let mappings = process::mappings(pid).filter(|it| !it.is_empty());
        // They may be those of its next program.
        let Some(mappings) = mappings.filter(|_| self.fate(pid) == Fate::Runs && self.has_memory()) else {
            return false;
        };
        let files = |code: &[Mapping]| Vec::from_iter(code.iter().filter(|it| it.inode != 0).cloned());
        let before = files(&self.code);
        send_new_code(pid, &mut self.code, mappings, queue);
        before != files(&self.code)
    }

    pub fn set_space(&self, setup: u64, token: u64, space: u64) {
        let is_ours = |memory: &&File| memory.value_at::<Setup>(setup).is_ok_and(|it| it.token == token);
        if let Some(memory) = self.memory.as_ref().filter(is_ours) {
            let _ = memory.write_all_at(&space.to_ne_bytes(), setup + offset_of!(Setup, space) as u64);
        }
    }
}
