//! The allocator probes of a trace: which files have them, and for which processes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use heaptrace_common::probe::Role;
use heaptrace_os::elf::{FileId, Module};
use heaptrace_os::own::descriptors;
use heaptrace_os::process;
use heaptrace_profile::Note;

use super::attach::{Anchors, Attacher, Attachment, Detacher, FEW, Method, Reach};
use super::moves::MoveGuard;
use crate::probe::{self, Probe, ReturnProbe};
use crate::recording::MappedFile;
use crate::source::bpf::programs::Programs;

#[derive(Clone, Copy, PartialEq)]
pub enum Cover {
    Processes,
    Families,
    /// Those that a name or a cgroup [selects](super::selected).
    Selected,
    Everyone,
}

impl Cover {
    fn reach(self, pids: &[u32]) -> Reach<'_> {
        match self {
            Self::Processes => Reach::Processes(pids),
            Self::Families | Self::Selected => Reach::Families(pids),
            Self::Everyone => Reach::Everyone,
        }
    }
}

struct Probed {
    module: Arc<Module>,
    /// Attached before the others, so that no block merely seems live.
    releasing: Group,
    allocating: Group,
    holds: Vec<Attachment>,
}

struct Group {
    probes: Vec<Probe>,
    attachment: Attachment,
}

impl Probed {
    fn probes(&self) -> Vec<Probe> {
        [&self.releasing.probes[..], &self.allocating.probes].concat()
    }
}

pub struct Probes {
    pub attacher: Attacher,
    pub detacher: Detacher,
    /// It lasts until the breakpoints are out.
    move_guard: Option<MoveGuard>,
    pub cover: Cover,
    track_free: bool,
    paused: bool,
    files: BTreeMap<FileId, Probed>,
    /// Processes that a link covers, though their main thread has gone.
    leaderless: Vec<u32>,
    /// By pid, the descriptors that [securing](Self::secure) a process took.
    secured: HashMap<u32, usize>,
}

impl Probes {
    pub fn new(attacher: Attacher, cover: Cover, track_free: bool) -> Self {
        let (detacher, move_guard, files, leaderless, secured) = Default::default();
        Self { attacher, detacher, move_guard, cover, track_free, paused: false, files, leaderless, secured }
    }

    /// The file has an allocator that is not probed.
    pub fn lacks(&self, mapped: &MappedFile) -> bool {
        !mapped.allocator.names.is_empty() && !self.files.contains_key(&mapped.module.id)
    }

    /// Probes a file's allocator in all of `pids`, whether or not they map it yet. The functions up to
    /// `return_probes` get one.
    pub fn add(
        &mut self,
        mapped: &MappedFile,
        pids: &[u32],
        return_probes: Option<ReturnProbe>,
        programs: &mut Programs,
    ) -> Result<()> {
        let (mut releasing, mut allocating) =
            (mapped.allocator.releasing.clone(), mapped.allocator.allocating.clone());
        if !self.track_free {
            // Of these only the resizes matter, as allocations.
            allocating.extend(releasing.drain(..).filter(|probe| !probe.cookie.is(Role::Free)));
        }
        let [releasing, allocating] = [releasing, allocating].map(|it| probe::select(&it, return_probes));
        let guard = self.move_guard.take().map_or_else(|| MoveGuard::start(programs), Ok)?;
        self.move_guard.insert(guard).add(programs, mapped, [&releasing, &allocating])?;
        let attach = |probes: Vec<Probe>, now: bool| {
            let reach = self.cover.reach(pids);
            let attachment = self.attacher.attach(&mapped.module, if now { &probes } else { &[] }, reach)?;
            anyhow::Ok(Group { probes, attachment })
        };
        let (releasing, allocating) = (attach(releasing, true)?, attach(allocating, !self.paused)?);
        let mut probed = Probed { module: mapped.module.clone(), releasing, allocating, holds: Vec::new() };
        for pid in &self.leaderless {
            probed.holds.push(self.attacher.hold(&probed.module, &probed.probes(), *pid)?);
        }
        self.files.insert(mapped.module.id, probed);
        Ok(())
    }

    /// The probes that should be in place, by file.
    pub fn attached(&self) -> impl Iterator<Item = (&Module, impl Iterator<Item = &Probe> + Clone)> {
        self.files.values().map(|probed| {
            let allocating = if self.paused { &[] } else { &probed.allocating.probes[..] };
            (&*probed.module, probed.releasing.probes.iter().chain(allocating))
        })
    }

    /// The processes that have copied breakpoints since the last call.
    pub fn moves(&self) -> impl Iterator<Item = Note> {
        self.move_guard.iter().flat_map(MoveGuard::moves)
    }

    /// Whether the probes depend on each process's main thread, and stay in its children.
    pub fn are_linked_by_process(&self) -> bool {
        self.attacher.method() == Method::Links && self.cover == Cover::Processes
    }

    pub fn are_inherited(&self) -> bool {
        matches!(self.cover, Cover::Families | Cover::Selected)
    }

    /// Keeps a process probed after its main thread has exited.
    pub fn hold(&mut self, pid: u32) -> Result<()> {
        self.leaderless.push(pid);
        for probed in self.files.values_mut() {
            probed.holds.push(self.attacher.hold(&probed.module, &probed.probes(), pid)?);
        }
        Ok(())
    }

    pub fn is_held(&self, pid: u32) -> bool {
        self.leaderless.contains(&pid)
    }

    fn attachments(&mut self) -> impl Iterator<Item = &mut Attachment> {
        self.files.values_mut().flat_map(|it| [&mut it.releasing.attachment, &mut it.allocating.attachment])
    }

    /// Probes more processes through tracefs, or one whose perf events the kernel has dropped.
    pub fn extend(&mut self, pids: &[u32]) -> Result<()> {
        let reach = self.cover.reach(pids);
        self.attachments().try_for_each(|attachment| attachment.extend(reach))
    }

    /// Gives a child anchors that no [swap](super::swaps) can take away. False if it has gone, or if those would take
    /// more than their share of the descriptors.
    pub fn secure(&mut self, pid: u32) -> bool {
        let mut tids = process::threads(pid);
        tids.truncate(FEW);
        let needed = tids.len() * self.attached().map(|(_, probes)| probes.count()).sum::<usize>();
        if needed + self.secured.values().sum::<usize>() > descriptors::limit() / 4 {
            return false;
        }
        self.secured.insert(pid, needed);
        self.attachments().all(|attachment| attachment.secure(pid, &tids))
    }

    /// For a process that has exited.
    pub fn release(&mut self, pid: u32) {
        if self.secured.remove(&pid).is_some() {
            self.attachments().for_each(|attachment| attachment.release(pid));
        }
    }

    /// Dropping the result ends the probes of every process that is not [probed again](Self::extend) first.
    pub fn take_anchors(&mut self) -> Vec<Anchors> {
        self.attachments().flat_map(Attachment::take_anchors).collect()
    }

    /// Takes the breakpoints out of children that are not traced.
    pub fn sweep(&mut self) {
        for probed in self.files.values() {
            let (attacher, module, probes) = (self.attacher.clone(), probed.module.clone(), probed.probes());
            self.detacher.spawn(move || drop(attacher.sweeper(&module, &probes)));
        }
    }

    pub fn pause(&mut self) {
        self.paused = true;
        self.detacher
            .detach(self.files.values_mut().map(|probed| std::mem::take(&mut probed.allocating.attachment)));
    }

    pub fn resume(&mut self, pids: &[u32]) -> Result<()> {
        // Two sets of probes at once would count each call twice.
        self.detacher.wait();
        for Probed { module, allocating, .. } in self.files.values_mut() {
            allocating.attachment =
                self.attacher.attach(module, &allocating.probes, self.cover.reach(pids))?;
        }
        self.paused = false;
        Ok(())
    }

    /// Starts to take out the probes of the chosen files.
    pub fn remove(&mut self, chosen: impl Fn(&FileId) -> bool) {
        let removed = self.files.extract_if(.., |file, _| chosen(file)).map(|(_, probed)| probed);
        self.detacher.detach(removed.flat_map(|probed| {
            probed.holds.into_iter().chain([probed.releasing.attachment, probed.allocating.attachment])
        }));
    }

    /// For files that no process maps any more.
    pub fn forget(&mut self, files: &[FileId]) {
        self.remove(|file| files.contains(file));
        self.move_guard.iter().for_each(|guard| guard.forget(files));
    }

    /// Waits until every probe is out.
    pub fn close(&mut self) {
        self.remove(|_| true);
        self.detacher.wait();
        self.move_guard = None;
    }

    pub fn describe(&self) -> Vec<String> {
        let method = match self.attacher.method() {
            Method::Links => "attached by links",
            Method::Tracefs => "attached through tracefs",
        };
        let probes = self.files.values().flat_map(Probed::probes);
        let describe = |probe: Probe| match probe.cookie.has_return_probe() {
            true => format!("{}; with a return probe", probe.description),
            false => probe.description,
        };
        std::iter::once(method.into()).chain(probes.map(describe)).collect()
    }
}

impl Drop for Probes {
    fn drop(&mut self) {
        self.close();
    }
}
