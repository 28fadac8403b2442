//! Follows processes as they start, run other programs and exit.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use heaptrace_common::event::{ProcessEvent, flag};
use heaptrace_os::procfs::Proc;
use heaptrace_profile::measure::Measure;
use heaptrace_profile::{Ending, Note};

use super::batch::ProcessChange;
use super::mappings::proc_of;
use super::{Event, Feedback, MappedFile, Process, Recording};

fn is_gone(pid: u32) -> bool {
    Proc::live(pid).is_none()
}

impl Recording {
    /// Adds a process that is already running, as it is now.
    pub fn adopt(&mut self, pid: u32, seed: u64, is_target: bool) -> Result<&Process> {
        let mut process = Process::new(pid, seed);
        process.is_target = is_target;
        self.inspect(&mut process)?;
        if is_target {
            process.start_jit();
        }
        self.processes.insert(pid, process);
        Ok(&self.processes[&pid])
    }

    /// Adds a child that has yet to run its command, and opens the files that it is expected to map.
    /// It is still a copy of heaptrace, so its mappings say nothing.
    pub fn expect(&mut self, pid: u32, seed: u64, command: &str, paths: &[PathBuf]) -> Vec<Arc<MappedFile>> {
        let mut process = Process::new(pid, seed);
        (process.is_target, process.command) = (true, command.into());
        process.root = self.mappings.files.root(&Proc::own());
        let open =
            |path: PathBuf| self.mappings.files.add(File::open(&path).ok()?, path, process.root.as_ref());
        let files = paths.iter().filter_map(|path| path.canonicalize().ok()).filter_map(open).collect();
        self.processes.insert(pid, process);
        files
    }

    /// Takes out a process that has no figures yet.
    pub fn reject(&mut self, pid: u32, source: &mut dyn Feedback) {
        self.processes.remove(&pid);
        self.tell(source, Event::Dropped { pid });
    }

    fn inspect(&mut self, process: &mut Process) -> Result<()> {
        let mappings = process.inspect(&mut self.mappings.files)?;
        if self.settings.measure == Measure::AddressSpace {
            for mapping in mappings.iter().filter(|mapping| mapping.inode == 0 || mapping.is_shared_memory())
            {
                let usable = mapping.readable || mapping.writable || mapping.executable;
                process.ledger.add_earlier_range(mapping.start..mapping.end, usable);
            }
        }
        if self.settings.measure == Measure::Pages && !self.settings.system_wide {
            super::pages::add_earlier(process.pid, &mut process.ledger);
        }
        Ok(())
    }

    pub(super) fn take_process_event(
        &mut self,
        change: ProcessChange,
        event: &ProcessEvent,
        source: &mut dyn Feedback,
    ) {
        let (pid, time_ns) = (event.header.pid, event.header.time_ns);
        self.take_mappings(time_ns, source);
        let name = bytemuck::bytes_of(&event.name).split(|byte| *byte == 0).next().unwrap_or_default();
        let name = String::from_utf8_lossy(name).into_owned();
        let selected = (event.header.flags & flag::SELECTED != 0).then_some(Event::Selected { pid, time_ns });
        match change {
            ProcessChange::Fork => {
                self.forked(event, name, source);
                selected.into_iter().for_each(|selected| self.tell(source, selected));
            }
            ProcessChange::ForkIgnored => {
                self.note([Note::ChildrenNotFollowed]);
                self.tell(source, Event::ChildLeftOut { pid, time_ns });
            }
            ProcessChange::Exec => {
                self.executed(event, name, source);
                selected.into_iter().for_each(|selected| self.tell(source, selected));
            }
            ProcessChange::MainThreadExit => self.tell(source, Event::MainThreadExited { pid, time_ns }),
            ProcessChange::Exit => {
                self.keep_gaps(pid);
                selected.into_iter().for_each(|selected| self.tell(source, selected));
                self.note_ending(event, &name);
                self.processes.entry(pid).and_modify(|process| process.name = name);
                self.retire(pid, time_ns, source);
            }
        }
    }

    fn note_ending(&mut self, event: &ProcessEvent, name: &str) {
        const MOST: usize = 100;
        let (pid, signal) = (event.header.pid, (event.seed & 0x7f) as u8);
        // The kernel also marks a process that was ending anyway.
        let out_of_memory =
            event.header.flags & flag::OUT_OF_MEMORY != 0 && i32::from(signal) == libc::SIGKILL;
        let is_wanted = self.processes.get(&pid).is_some_and(|process| process.is_target || out_of_memory);
        if is_wanted && self.endings.len() < MOST {
            let (status, signal) = match signal {
                _ if event.header.flags & flag::NO_STATUS != 0 => (None, None),
                0 => (Some((event.seed >> 8) as u8), None),
                _ => (None, Some(signal)),
            };
            self.endings.push(Ending {
                pid,
                name: name.into(),
                status,
                signal,
                out_of_memory,
                resident_bytes: None,
            });
        }
    }

    fn forked(&mut self, event: &ProcessEvent, name: String, source: &mut dyn Feedback) {
        let (pid, parent, time_ns) = (event.header.pid, event.parent as u32, event.header.time_ns);
        let mut process = match self.processes.get_mut(&parent) {
            Some(process) => process.forked(pid, event.seed, self.settings.measure),
            None => {
                let mut process = Process::new(pid, event.seed);
                let _ = self.inspect(&mut process);
                process
            }
        };
        process.name = name;
        let files: Vec<_> =
            process.code.files().filter(|file| !file.allocator.names.is_empty()).cloned().collect();
        // The pid was in use if its last owner's exit was lost.
        self.retire(pid, time_ns, source);
        self.processes.insert(pid, process);
        self.tell(source, Event::Forked { pid, parent, time_ns });
        files.iter().for_each(|file| self.tell(source, Event::FileMapped { pid, file, time_ns }));
    }

    fn executed(&mut self, event: &ProcessEvent, name: String, source: &mut dyn Feedback) {
        let pid = event.header.pid;
        self.end_heap(pid, source);
        let Some(process) = self.processes.get_mut(&pid) else { return };
        let dropped = process.ledger.sum().live;
        self.ledger.change(&mut process.ledger, event.header.time_ns, |ledger, _| ledger.drop_heap());
        process.ledger.retire_hashes();
        process.seed = event.seed;
        // A launched command is known already, and may be gone before it can be read.
        let is_launch = process.name.is_empty();
        if !is_launch {
            process.command = proc_of(pid).command_line().unwrap_or_else(|| name.clone());
        }
        process.name = name;
        if process.is_target && dropped.count() > 0 && !is_launch {
            self.note([Note::HeapReplaced { pid, live_bytes: dropped.bytes }]);
        }
        self.tell(source, Event::Executed { pid });
    }

    fn end_heap(&mut self, pid: u32, source: &mut dyn Feedback) {
        self.stop_sharing(pid);
        if let Some(Process { seed, ledger, .. }) = self.processes.get(&pid) {
            self.notes.add(source.notify(Event::HeapEnded { seed: *seed, ledger }, &self.processes));
        }
    }

    fn retire(&mut self, pid: u32, time_ns: u64, source: &mut dyn Feedback) {
        self.end_heap(pid, source);
        let Some(mut process) = self.processes.remove(&pid) else { return };
        // What a target held at its exit is its leak. On a whole host, and for a child's pages, it is memory that came back.
        if self.settings.system_wide || (self.settings.measure == Measure::Pages && !process.is_target) {
            self.ledger.change(&mut process.ledger, time_ns, |ledger, _| ledger.drop_heap());
        }
        if self.settings.track_free {
            let now_ms = self.ledger.settings.millisecond(time_ns.min(self.stopwatch.end(time_ns)));
            self.ledger.timeline.retire(&mut process.ledger, now_ms);
        }
        process.retire(time_ns);
        self.exited.add(process);
        self.tell(source, Event::Exited { pid });
    }

    /// Every process that the trace was for has exited.
    pub fn has_no_targets(&self) -> bool {
        self.processes.is_empty() && !self.settings.system_wide
    }

    /// Upkeep, for when no records wait.
    pub fn tidy(&mut self, now_ns: u64, source_may_have_lost: bool, source: &mut dyn Feedback) {
        self.stacks.pages.expire(now_ns.saturating_sub(10_000_000_000));
        let unused = self.mappings.files.forget_unused();
        self.tell(source, Event::FilesDropped(&unused));
        self.retire_missing(now_ns, source);
        self.look_for_missing(source_may_have_lost);
    }

    /// Notes the processes that are gone with no exit seen. Their exits may still be on the way.
    pub fn look_for_missing(&mut self, source_may_have_lost: bool) {
        if source_may_have_lost || self.losses.orphan_calls > 0 {
            self.missing = self.processes.keys().copied().filter(|pid| is_gone(*pid)).collect();
        }
    }

    /// For when the records have caught up with the last look: an exit that has not come by then was lost.
    pub fn retire_missing(&mut self, now_ns: u64, source: &mut dyn Feedback) {
        for pid in std::mem::take(&mut self.missing) {
            if self.processes.contains_key(&pid) && is_gone(pid) {
                self.tell(source, Event::Dropped { pid });
                self.retire(pid, self.stopwatch.end(now_ns), source);
            }
        }
    }
}
