//! Follows processes as they start, map code, run other programs and exit.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use heaptrace_common::event::{ProcessEvent, flag};
use heaptrace_os::descriptors;
use heaptrace_os::target::process;
use heaptrace_profile::Ending;
use heaptrace_profile::caveat::Caveat;
use heaptrace_profile::measure::Measure;

use super::batch::{MappingChange, MappingEvent, ProcessChange};
use super::files::Backing;
use super::{Event, Feedback, MappedFile, Process, Recording};
use crate::ledger::ProcessLedger;

fn directory(pid: u32) -> PathBuf {
    process::live_directory(pid).unwrap_or_else(|| format!("/proc/{pid}").into())
}

fn is_gone(pid: u32) -> bool {
    process::live_directory(pid).is_none()
}

impl Recording {
    /// Adds a process that is already running, as it is now.
    pub fn adopt(&mut self, pid: u32, seed: u64, is_target: bool) -> Result<&Process> {
        let (mut process, mut books) = (Process::new(pid, seed), ProcessLedger::default());
        process.is_target = is_target;
        self.inspect(&mut process, &mut books)?;
        if is_target {
            process.start_jit();
        }
        self.enter(process, books);
        Ok(&self.processes[&pid])
    }

    /// Adds a child that has yet to run its command, and opens the files that it is expected to map.
    /// It is still a copy of heaptrace, so its mappings say nothing.
    pub fn expect(&mut self, pid: u32, seed: u64, command: &str, paths: &[PathBuf]) -> Vec<Arc<MappedFile>> {
        let mut process = Process::new(pid, seed);
        (process.is_target, process.command) = (true, command.into());
        process.root = self.files.root(Path::new("/proc/self"));
        let open = |path: PathBuf| self.files.add(File::open(&path).ok()?, path, process.root.as_ref());
        let files = paths.iter().filter_map(|path| path.canonicalize().ok()).filter_map(open).collect();
        self.enter(process, ProcessLedger::default());
        files
    }

    /// Takes out a process that has no figures yet.
    pub fn reject(&mut self, pid: u32, source: &mut dyn Feedback) {
        self.processes.remove(&pid);
        self.ledger.books.remove(&pid);
        self.tell(source, Event::Dropped { pid });
    }

    fn enter(&mut self, process: Process, books: ProcessLedger) {
        self.ledger.books.insert(process.pid, books);
        self.processes.insert(process.pid, process);
    }

    fn inspect(&mut self, process: &mut Process, books: &mut ProcessLedger) -> Result<()> {
        let mappings = process.inspect(&mut self.files)?;
        if self.settings.measure == Measure::AddressSpace {
            for mapping in mappings.iter().filter(|mapping| mapping.inode == 0 || mapping.is_shared_memory())
            {
                let usable = mapping.readable || mapping.writable || mapping.executable;
                books.add_earlier_range(mapping.start..mapping.end, usable);
            }
        }
        if self.settings.measure == Measure::Pages && !self.settings.system_wide {
            super::pages::add_earlier(process.pid, books);
        }
        Ok(())
    }

    /// Applies the mappings up to `time_ns`.
    pub(super) fn take_mappings(&mut self, time_ns: u64, source: &mut dyn Feedback) {
        while let Some(MappingEvent { time_ns, pid, change }) =
            self.mappings.pop_front_if(|mapping| mapping.time_ns <= time_ns)
        {
            match (change, self.processes.get_mut(&pid)) {
                (MappingChange::Lost, _) => self.inspect_again(time_ns, source),
                (_, None) => {}
                (MappingChange::Cleared, Some(process)) => {
                    (process.code, process.allocators, process.caveats, process.jit) = Default::default();
                    process.root = self.files.root(&directory(pid)).or(process.root.take());
                }
                (MappingChange::Mapped(mapping), Some(process)) => {
                    let directory = if mapping.inode == 0 { PathBuf::new() } else { directory(pid) };
                    let backing = self.files.open(&directory, process.root.as_ref(), &mapping, false);
                    process.code.map(&mapping, backing.clone());
                    if let Backing::File(file) = backing {
                        process.note_file(&file);
                        self.tell(source, Event::FileMapped { pid, file: &file, time_ns });
                    }
                    if mapping.inode != 0
                        && let Err(error) = descriptors::check()
                    {
                        self.note([Caveat::NewCodeUnreadable { error: error.to_string() }]);
                    }
                }
            }
        }
    }

    /// After mappings were lost, `/proc` is the best that is left.
    fn inspect_again(&mut self, time_ns: u64, source: &mut dyn Feedback) {
        self.note([Caveat::MappingsLost]);
        self.processes.values_mut().for_each(|process| drop(process.inspect(&mut self.files)));
        let files = self.processes.values().flat_map(|it| it.code.files().map(|file| (it.pid, file.clone())));
        for (pid, file) in files.collect::<Vec<_>>() {
            self.tell(source, Event::FileMapped { pid, file: &file, time_ns });
        }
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
                self.note([Caveat::ChildrenNotFollowed]);
                self.tell(source, Event::ChildLeftOut { pid, time_ns });
            }
            ProcessChange::Exec => {
                self.executed(event, name, source);
                selected.into_iter().for_each(|selected| self.tell(source, selected));
            }
            ProcessChange::MainThreadExit => self.tell(source, Event::MainThreadExited { pid, time_ns }),
            ProcessChange::Exit => {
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
        let (mut process, books) = match self.processes.get(&parent).zip(self.ledger.books.get_mut(&parent)) {
            Some((process, books)) if self.settings.measure == Measure::Pages => {
                let mut child = process.forked(pid, event.seed);
                child.shares_with = Some(parent);
                (child, books.share_pages())
            }
            Some((process, books)) => (process.forked(pid, event.seed), books.forked()),
            None => {
                let (mut process, mut books) = (Process::new(pid, event.seed), ProcessLedger::default());
                let _ = self.inspect(&mut process, &mut books);
                (process, books)
            }
        };
        process.name = name;
        let files: Vec<_> =
            process.code.files().filter(|file| !file.allocator.names.is_empty()).cloned().collect();
        // The pid was in use if its last owner's exit was lost.
        self.retire(pid, time_ns, source);
        self.enter(process, books);
        self.tell(source, Event::Forked { pid, parent, time_ns });
        files.iter().for_each(|file| self.tell(source, Event::FileMapped { pid, file, time_ns }));
    }

    fn executed(&mut self, event: &ProcessEvent, name: String, source: &mut dyn Feedback) {
        let pid = event.header.pid;
        self.end_heap(pid, source);
        let (Some(process), Some(books)) = (self.processes.get_mut(&pid), self.ledger.books.get_mut(&pid))
        else {
            return;
        };
        let dropped = books.sum().live;
        self.ledger.timeline.watch(
            books,
            self.ledger.settings.millisecond(event.header.time_ns),
            ProcessLedger::drop_heap,
        );
        books.retire_hashes();
        process.seed = event.seed;
        // A launched command is known already, and may be gone before it can be read.
        let is_launch = process.name.is_empty();
        if !is_launch {
            process.command = process::command_line(&directory(pid)).unwrap_or_else(|| name.clone());
        }
        process.name = name;
        if process.is_target && dropped.count() > 0 && !is_launch {
            self.note([Caveat::HeapReplaced { pid, live_bytes: dropped.bytes }]);
        }
        self.tell(source, Event::Executed { pid });
    }

    fn end_heap(&mut self, pid: u32, source: &mut dyn Feedback) {
        self.stop_sharing(pid);
        if let Some((process, books)) = self.processes.get(&pid).zip(self.ledger.books.get(&pid)) {
            let caveats = source.notify(Event::HeapEnded { seed: process.seed, books }, &self.processes);
            self.note(caveats);
        }
    }

    fn retire(&mut self, pid: u32, time_ns: u64, source: &mut dyn Feedback) {
        self.end_heap(pid, source);
        let (Some(mut process), Some(mut books)) =
            (self.processes.remove(&pid), self.ledger.books.remove(&pid))
        else {
            return;
        };
        // What a target held at its exit is its leak. On a whole host, and for a child's pages, it is memory that came back.
        if self.settings.system_wide || (self.settings.measure == Measure::Pages && !process.is_target) {
            self.ledger.timeline.watch(
                &mut books,
                self.ledger.settings.millisecond(time_ns),
                ProcessLedger::drop_heap,
            );
        }
        if self.settings.track_free {
            self.ledger.timeline.retire(&mut books);
        }
        process.retire(time_ns);
        self.exited.add(process, books);
        self.tell(source, Event::Exited { pid });
    }

    /// Every process that the trace was for has exited.
    pub fn has_no_targets(&self) -> bool {
        self.processes.is_empty() && !self.settings.system_wide
    }

    /// Upkeep, for when no records wait.
    pub fn tidy(&mut self, now_ns: u64, source_may_have_lost: bool, source: &mut dyn Feedback) {
        self.pages.expire(now_ns.saturating_sub(10_000_000_000));
        let unused = self.files.forget_unused();
        self.tell(source, Event::FilesDropped(&unused));
        self.retire_missing(now_ns, source);
        self.look_for_missing(source_may_have_lost);
    }

    /// Notes the processes that are gone with no exit seen. Their exits may still be on the way.
    pub fn look_for_missing(&mut self, source_may_have_lost: bool) {
        if source_may_have_lost || self.counts.orphan_calls > 0 {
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
