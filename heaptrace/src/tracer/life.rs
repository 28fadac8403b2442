//! Follows processes as they start, map code, run other programs and exit.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use heaptrace_common::event::{Life, kind};

use super::collector::Collector;
use super::files::Source;
use super::process::Process;
use super::{End, monotonic_ns};
use crate::ledger::Books;
use crate::probe::attach::keep_apart;
use crate::probe::features;
use crate::probe::sideband::{Change, Notice};
use crate::target::process;
use crate::units;

/// A child that has run no other program after this long is likely to stay.
const SWEEP_AFTER_NS: u64 = 500_000_000;

fn directory(pid: u32) -> PathBuf {
    process::live_directory(pid).unwrap_or_else(|| format!("/proc/{pid}").into())
}

/// Rounded up, for a note on how long calls may have been missed.
fn time_since(time_ns: u64) -> String {
    units::duration(Duration::from_nanos(monotonic_ns().saturating_sub(time_ns)) + Duration::from_millis(1))
}

impl Collector {
    /// Starts to follow a process that is already running, as it is now.
    pub fn adopt(&mut self, pid: u32, is_target: bool) -> Result<()> {
        let Some(seed) = self.programs.follow(pid)? else { return Ok(()) };
        let (mut process, mut books) = (Process::new(pid, seed), Books::default());
        process.is_target = is_target;
        // From here on the probes report its exit, so if it runs now, that cannot be missed.
        self.inspect(&mut process, &mut books).inspect_err(|_| self.programs.unfollow(pid))?;
        self.enter(process, books);
        Ok(())
    }

    pub fn enter(&mut self, process: Process, books: Books) {
        self.ledger.books.insert(process.pid, books);
        self.processes.insert(process.pid, process);
    }

    fn inspect(&mut self, process: &mut Process, books: &mut Books) -> Result<()> {
        for mapping in
            process.inspect(&mut self.files)?.iter().filter(|m| self.options.growth && m.inode == 0)
        {
            let usable = mapping.readable || mapping.writable || mapping.executable;
            books.add_earlier_range(mapping.start..mapping.end, usable);
        }
        Ok(())
    }

    /// Applies the notices up to `time_ns`.
    pub fn take_notices(&mut self, time_ns: u64) {
        while let Some(Notice { time_ns, pid, change }) =
            self.notices.pop_front_if(|notice| notice.time_ns <= time_ns)
        {
            match (change, self.processes.get_mut(&pid)) {
                (Change::Lost, _) => self.inspect_again(),
                (_, None) => {}
                (Change::Cleared, Some(process)) => {
                    (process.code, process.allocators, process.blind_spots) = Default::default();
                    process.root = self.files.root(&directory(pid)).or(process.root.take());
                }
                (Change::Mapped(mapping), Some(process)) => {
                    let directory = if mapping.inode == 0 { PathBuf::new() } else { directory(pid) };
                    let source = self.files.open(&directory, process.root.as_ref(), &mapping, false);
                    process.code.map(&mapping, source.clone());
                    if let Source::File(known) = source {
                        process.note_file(&known);
                        self.probe_late(&known, time_ns);
                    }
                    if mapping.inode != 0
                        && let Err(error) = crate::descriptors::check()
                    {
                        self.note(format!("Newly loaded code may be unnamed and its calls missed: {error}."));
                    }
                }
            }
        }
    }

    fn probe_late(&mut self, known: &Arc<super::files::Known>, mapped_ns: u64) {
        if self.tally.stopped_ns.is_some() {
            return;
        }
        let (names, path) = (|| known.allocator.names.join(" and "), known.module.path.display());
        match self.probe_file(known) {
            Ok(false) => {}
            Ok(true) => {
                let gap = time_since(mapped_ns);
                self.note(format!(
                    "Now tracing {} in {path}; calls in the {gap} after it was loaded were not seen.",
                    names()
                ));
            }
            Err(error) => self.note(format!("The calls of {} in {path} are not traced: {error:#}.", names())),
        }
    }

    /// After notices were lost, `/proc` is the best that is left.
    fn inspect_again(&mut self) {
        self.note("Some notices of newly mapped code were lost, so frames in code that came and went may be misnamed.".into());
        for pid in self.running_pids() {
            let Some(mut process) = self.processes.remove(&pid) else { continue };
            let _ = process.inspect(&mut self.files);
            let files: Vec<_> = process.code.files().cloned().collect();
            self.processes.insert(pid, process);
            files.iter().for_each(|known| self.probe_late(known, monotonic_ns()));
        }
    }

    pub fn take_life(&mut self, life: &Life) {
        let (pid, time_ns) = (life.header.pid, life.header.time_ns);
        self.take_notices(time_ns);
        let name = bytemuck::bytes_of(&life.name).split(|byte| *byte == 0).next().unwrap_or_default();
        let name = String::from_utf8_lossy(name).into_owned();
        match life.header.kind {
            kind::FORK => self.forked(life, name),
            kind::FORK_IGNORED => {
                self.note(
                    "The target has started child processes, which are not traced without --follow-forks."
                        .into(),
                );
                if self.probes.as_ref().is_some_and(|probes| probes.are_linked_by_process()) {
                    self.tally.ignored_children.push((pid, time_ns));
                }
            }
            kind::EXEC => self.executed(life, name),
            kind::LEADER_EXIT => {
                let probes = self
                    .probes
                    .as_mut()
                    .filter(|probes| probes.are_linked_by_process() && !probes.is_held(pid));
                let risk = match probes.map(|probes| probes.hold(pid)) {
                    None => return,
                    Some(Ok(())) => format!(
                        "calls in the next {} were missed if another tracer detached from its allocator then",
                        time_since(time_ns)
                    ),
                    Some(Err(error)) => format!("later calls may be missed: {error:#}"),
                };
                self.note(format!("The main thread of process {pid} exited; {risk}."));
            }
            _ => {
                if let Some(process) = self.processes.get_mut(&pid) {
                    process.name = name;
                }
                self.retire(pid, time_ns);
            }
        }
    }

    fn forked(&mut self, life: &Life, name: String) {
        let (pid, parent) = (life.header.pid, life.parent as u32);
        let (mut process, books) = match self.processes.get(&parent).zip(self.ledger.books.get(&parent)) {
            Some((process, books)) => (process.forked(pid, life.seed), books.forked()),
            None => {
                let (mut process, mut books) = (Process::new(pid, life.seed), Books::default());
                let _ = self.inspect(&mut process, &mut books);
                (process, books)
            }
        };
        process.name = name;
        if self.probes.as_ref().is_some_and(|probes| probes.are_inherited())
            && features::sample_type_against_swaps().is_none()
        {
            process.apart = keep_apart(pid);
        }
        let files: Vec<_> =
            process.code.files().filter(|known| !known.allocator.names.is_empty()).cloned().collect();
        // The pid was in use if its last owner's exit was lost.
        self.retire(pid, life.header.time_ns);
        self.enter(process, books);
        files.iter().for_each(|known| self.probe_late(known, life.header.time_ns));
    }

    fn executed(&mut self, life: &Life, name: String) {
        let pid = life.header.pid;
        let (Some(process), Some(books)) = (self.processes.get_mut(&pid), self.ledger.books.get_mut(&pid))
        else {
            return;
        };
        self.programs
            .forget_blocks(process.seed, books.live_addresses().filter(|_| self.options.is_selective()));
        let dropped = books.sum().live;
        self.ledger.timeline.watch(
            books,
            self.ledger.settings.millisecond(life.header.time_ns),
            Books::drop_heap,
        );
        books.retire_hashes();
        process.seed = life.seed;
        // A launched command is known already, and may be gone before it can be read.
        let is_launch = process.name.is_empty();
        if !is_launch {
            process.command = process::command_line(&directory(pid)).unwrap_or_else(|| name.clone());
        }
        process.name = name;
        if process.is_target && dropped.count() > 0 {
            let bytes = units::bytes(dropped.bytes);
            self.note(format!(
                "Process {pid} ran another program, which released the {bytes} that were live."
            ));
        }
        let Some(probes) = self.probes.as_mut().filter(|_| !self.system_wide) else { return };
        // The kernel takes perf events from a process that gains privileges.
        let lost_events = !probes.are_linked_by_process() && process::gained_privileges(pid);
        if probes.is_held(pid) || lost_events {
            let failure = probes.renew(pid).err().map(|error| format!(", and later ones too: {error:#}"));
            self.note(format!(
                "The first calls after process {pid} ran another program may be missing{}.",
                failure.unwrap_or_default()
            ));
        }
    }

    fn retire(&mut self, pid: u32, time_ns: u64) {
        let (Some(mut process), Some(mut books)) =
            (self.processes.remove(&pid), self.ledger.books.remove(&pid))
        else {
            return;
        };
        self.programs
            .forget_blocks(process.seed, books.live_addresses().filter(|_| self.options.is_selective()));
        // What a target held at its exit is its leak. On a whole host, it is memory that came back.
        if self.system_wide {
            self.ledger.timeline.watch(
                &mut books,
                self.ledger.settings.millisecond(time_ns),
                Books::drop_heap,
            );
        }
        process.retire(time_ns);
        self.exited.add(process, books);
        if self.processes.is_empty() && !self.system_wide {
            self.stop(End::TargetsExited);
        }
    }

    /// Upkeep, for when no records wait.
    pub fn tidy(&mut self, now_ns: u64) {
        self.pages.expire(now_ns.saturating_sub(10_000_000_000));
        let unused = self.files.forget_unused();
        if let Some(probes) = &mut self.probes {
            probes.remove(|file| unused.contains(file));
            if now_ns - self.tally.swept_ns > SWEEP_AFTER_NS {
                let due = self
                    .tally
                    .ignored_children
                    .extract_if(.., |(_, forked_ns)| now_ns - *forked_ns > SWEEP_AFTER_NS);
                if due.filter(|(pid, _)| process::is_unchanged_fork(*pid)).count() > 0 {
                    probes.sweep();
                }
                self.tally.swept_ns = now_ns;
            }
        }
        // An exit that was lost shows as a process that is gone on two looks in a row.
        if self.lost_events() + self.tally.forgiven_losses + self.programs.skipped_runs() > 0 {
            let is_gone = |pid: &u32| process::live_directory(*pid).is_none();
            let gone: Vec<u32> = self.running_pids().into_iter().filter(is_gone).collect();
            for pid in std::mem::replace(&mut self.tally.missing, gone.clone())
                .into_iter()
                .filter(|pid| gone.contains(pid))
            {
                self.programs.unfollow(pid);
                self.retire(pid, now_ns);
            }
        }
    }
}
