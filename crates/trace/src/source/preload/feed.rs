//! Follows the processes of a trace, and empties their channels.
//!
//! No kernel tells of them. A process announces each channel that it makes, and an image has ended once nobody else
//! has its channel attached.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use foldhash::HashSet;
use heaptrace_common::event::{Header, ProcessEvent, flag, kind};
use heaptrace_common::preload::Channel;
use heaptrace_os::elf::is_agent;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_os::own::pace::Pace;
use heaptrace_os::process::launch;
use heaptrace_os::{process, procfs};
use heaptrace_profile::Note;
use procfs_core::process::StatFlags;

use super::attach::{self, Request};
use super::image::Image;
use super::segment::Segment;
use super::{Shared, users};
use crate::ledger::Records;
use crate::recording::Batch;
use crate::source::{Feed, Queue, intake};

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// A process that the recording knows.
#[derive(Default)]
pub struct Member {
    /// With the pid, it tells the process from a later one.
    started: Option<u64>,
    name: String,
    is_target: bool,
    image: Option<Image>,
    /// It has run, or is about to run, a program that the recording has not heard of.
    is_in_new_program: bool,
    /// How often it was found with no library, or with one that it should have joined by.
    failed_looks: u32,
    request: Option<Request>,
}

impl Member {
    fn of(pid: u32) -> Self {
        let stat = process::stat(pid);
        let (started, name) = stat.map(|stat| (stat.starttime, stat.comm)).unzip();
        Self { started, name: name.unwrap_or_default(), ..Self::default() }
    }

    /// With no request, it is a command that has yet to run.
    pub fn target(pid: u32, name: String, request: Option<Request>) -> Self {
        Self { name, is_target: true, is_in_new_program: request.is_none(), request, ..Self::of(pid) }
    }
}

pub struct Channels {
    shared: Arc<Shared>,
    called: OwnedFd,
    members: BTreeMap<u32, Member>,
    /// The processes that are no new children: those from before the trace.
    earlier: HashSet<u32>,
    looks: Pace,
    emptied: Instant,
}

impl Channels {
    pub(super) fn new(shared: Arc<Shared>) -> anyhow::Result<Self> {
        Ok(Self {
            called: shared.control.listen()?,
            shared,
            members: BTreeMap::new(),
            earlier: procfs::pids().into_iter().collect(),
            looks: Pace::new(LOOK_EVERY),
            emptied: Instant::now(),
        })
    }

    fn tell(&self, kind: u8, pid: u32, name: &str, queue: &mut dyn Queue) {
        let parent = process::stat(pid).filter(|_| kind == kind::FORK).map_or(0, |stat| stat.ppid as u32);
        tell(kind, (pid, parent), name, self.shared.lost_events.load(Relaxed), queue);
    }

    fn add_child(&mut self, pid: u32, queue: &mut dyn Queue) {
        let member = Member::of(pid);
        self.tell(kind::FORK, pid, &member.name, queue);
        self.members.insert(pid, member);
    }

    fn admit(&mut self, id: i32, queue: &mut dyn Queue) {
        let is_channel = |it: &Segment<Channel>| it.rest().len() >= self.shared.ring_words && it.creator != 0;
        let attach = || Segment::attach(id).ok();
        let channel = attach().or_else(|| users::take_over(id, &self.shared.control).and_then(|()| attach()));
        let Some(channel) = channel.filter(is_channel).map(Arc::new) else {
            self.shared.missed_processes.fetch_add(1, Relaxed);
            return;
        };
        let (pid, now) = (channel.creator, Member::of(channel.creator));
        if self.members.get(&pid).is_some_and(|it| now.started.is_some() && it.started != now.started) {
            self.end(pid, queue);
        }
        let is_new = !self.members.contains_key(&pid);
        if is_new {
            self.add_child(pid, queue);
        }
        let Some(mut member) = self.members.remove(&pid) else { return };
        let old = member.image.take().map(|mut image| image.deliver(&self.shared, queue));
        let is_first_call_of_target = member.request.is_some() && !member.is_in_new_program && old.is_none();
        if channel.is_forked.load(Relaxed) == 0 && !is_first_call_of_target {
            self.tell(kind::EXEC, pid, &now.name, queue);
        }
        self.shared.handover().channels.insert(id, channel.clone());
        let image = Some(Image::new(channel));
        self.members.insert(
            pid,
            Member { image, name: now.name, is_in_new_program: false, failed_looks: 0, ..member },
        );
    }

    /// The process has exited.
    fn end(&mut self, pid: u32, queue: &mut dyn Queue) {
        // The recording ends with its last process, so it must first hear of any orphans.
        if self.members.len() == 1 && self.shared.follows_forks {
            let variable = self.shared.control.variable();
            let is_ours = |pid: &u32| !self.earlier.contains(pid) && process::has_variable(*pid, &variable);
            let orphans: Vec<u32> =
                procfs::pids().into_iter().filter(|it| *it != pid).filter(is_ours).collect();
            orphans.into_iter().for_each(|orphan| self.add_child(orphan, queue));
        }
        let Some(mut member) = self.members.remove(&pid) else { return };
        member.image.take().map(|mut image| image.deliver(&self.shared, queue));
        let stat = process::stat(pid).filter(|stat| Some(stat.starttime) == member.started);
        let has_run = stat.as_ref().is_none_or(|stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() == 0);
        member.name = stat.map_or(member.name, |stat| stat.comm);
        if member.is_in_new_program && has_run {
            self.give_up(pid, &mut member, queue);
        }
        self.tell(kind::EXIT, pid, &member.name, queue);
    }

    /// The program that the process runs will not join.
    fn give_up(&self, pid: u32, member: &mut Member, queue: &mut dyn Queue) {
        if std::mem::take(&mut member.is_in_new_program) {
            self.tell(kind::EXEC, pid, &member.name, queue);
        }
        self.shared.note(Note::LibraryIgnored { program: member.name.clone(), is_target: member.is_target });
    }

    /// Looks at a running process that has no channel. That is usual for a moment, and for a fork that is idle.
    fn look_at(&self, pid: u32, member: &mut Member, queue: &mut dyn Queue) {
        const MOST_LOOKS: u32 = 5;
        if member.request.as_ref().is_some_and(Request::is_refused) {
            self.shared.note(Note::CannotJoin { pid });
        }
        if process::is_unchanged_fork(pid) || member.failed_looks > MOST_LOOKS {
            return;
        }
        let mappings = attach::mappings(pid).unwrap_or_default();
        let requests = attach::id_among(&mappings);
        if requests.is_some() && requests == member.request.as_ref().map(Request::segment_id) {
            return;
        }
        if requests.is_some()
            && let Ok(request) = Request::make(pid, &self.shared.control)
        {
            self.tell(kind::EXEC, pid, &member.name, queue);
            self.shared.note(Note::GapAfterExec { pid, error: None });
            (member.request, member.is_in_new_program) = (Some(request), false);
        } else if requests.is_some() || !mappings.iter().any(|it| is_agent(&it.path)) {
            member.failed_looks += 1;
            if member.failed_looks > MOST_LOOKS {
                self.give_up(pid, member, queue);
            }
        }
    }

    /// With `is_thorough`, it also finds what no channel shows.
    fn follow_processes(&mut self, is_thorough: bool, queue: &mut dyn Queue) {
        let roots: Vec<u32> = self.members.keys().copied().collect();
        if is_thorough && self.shared.follows_forks {
            for pid in process::descendants(&roots) {
                if !self.earlier.contains(&pid) {
                    self.add_child(pid, queue);
                }
            }
        }
        for pid in roots {
            let Some(member) = self.members.get_mut(&pid) else { continue };
            let has_ended = member.image.as_ref().is_some_and(|image| image.channel.is_detached());
            if !has_ended && !is_thorough && (member.image.is_some() || member.request.is_some()) {
                continue;
            }
            let stat = process::stat(pid).filter(|stat| Some(stat.starttime) == member.started);
            let Some(stat) = stat.filter(|stat| stat.state != 'Z' || stat.num_threads > 1) else {
                // It may have announced another image, and ended, since the control block was last looked at.
                self.admit_all(queue);
                self.end(pid, queue);
                continue;
            };
            let Some(mut member) = self.members.remove(&pid) else { continue };
            if let Some(mut image) = member.image.take_if(|_| has_ended) {
                image.deliver(&self.shared, queue);
                let is_exiting = stat.flags & StatFlags::PF_EXITING.bits() != 0;
                member.is_in_new_program = !is_exiting && !image.is_damaged && self.shared.control.is_on();
                member.failed_looks = if member.is_in_new_program { 0 } else { u32::MAX };
            }
            if member.image.is_none() && stat.flags & StatFlags::PF_FORKNOEXEC.bits() == 0 {
                member.name = stat.comm;
            }
            if member.image.is_none() && is_thorough && self.shared.control.is_on() {
                self.look_at(pid, &mut member, queue);
            }
            self.members.insert(pid, member);
        }
    }

    fn admit_all(&mut self, queue: &mut dyn Queue) {
        let shared = self.shared.clone();
        let taken = shared.control.shared.new_channels.iter().filter(|slot| slot.load(Relaxed) != 0);
        let new_channels: Vec<i32> = taken.map(|slot| slot.swap(0, Acquire).wrapping_sub(1) as i32).collect();
        self.members.extend(shared.handover().targets.drain(..));
        new_channels.into_iter().for_each(|id| self.admit(id, queue));
    }
}

/// Sends a process's start, its `exec` or its end, as the probes would.
pub fn tell(kind: u8, (pid, parent): (u32, u32), name: &str, lost: u64, queue: &mut dyn Queue) {
    let header =
        Header { kind, pid, tid: pid, lost: lost as u32, time_ns: monotonic_ns(), ..Header::default() };
    let mut event = ProcessEvent { header, parent: parent.into(), ..ProcessEvent::default() };
    bytemuck::bytes_of_mut(&mut event.name).iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte);
    if kind == kind::EXIT {
        match launch::wait_status(pid) {
            Some(status) => event.seed = status.into(),
            None => event.header.flags = flag::NO_STATUS,
        }
    }
    let mut records = Records::default();
    records.push_words(bytemuck::cast_slice(bytemuck::bytes_of(&event)).iter().copied());
    queue.push(Batch { records, ..Batch::default() });
}

impl Feed for Channels {
    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.called.as_fd()]
    }

    fn deliver(&mut self, all: bool, queue: &mut dyn Queue) -> bool {
        let (now, wakeup) = (Instant::now(), &self.shared.control.shared.wakeup.0);
        wakeup.is_due.swap(0, Acquire);
        wakeup.is_stalled.store(0, Relaxed);
        self.admit_all(queue);
        let mut is_busy = intake::is_ahead(queue, self.emptied);
        if all || !is_busy {
            self.emptied = now;
            let images = self.members.values_mut().filter_map(|member| member.image.as_mut());
            images.for_each(|image| is_busy |= image.deliver(&self.shared, queue));
        }
        let (begun, is_thorough) = (Instant::now(), self.looks.wait(now).is_zero());
        self.follow_processes(is_thorough, queue);
        if is_thorough {
            self.looks.start_round(begun);
            self.looks.charge(begun.elapsed());
        }
        is_busy
    }
}
