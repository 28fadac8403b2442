//! Empties the rings, and follows the processes that write to them.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use heaptrace_common::event::{Header, Stack, ending, kind};
use heaptrace_common::preload::CODE_CHANGED;
use heaptrace_common::state::recording;
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_os::own::pace::Pace;
use heaptrace_os::process::{self, Status};
use heaptrace_os::procfs::{self, Proc};
use heaptrace_profile::Note;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::member::{Fate, Member};
use super::region::{Counts, Region, RingCopy};
use super::{Change, Shared};
use crate::source::intake::{self, Intake};
use crate::source::preload::feed::tell;
use crate::source::{Feed, Queue};

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// For so long a new program's mappings are read in every round, as its loader is at work.
const LOADING_NS: u64 = 300_000_000;

/// A process that was patched, and the children that have its region.
struct Family {
    region: Arc<Region>,
    ring: RingCopy,
    first_pid: u32,
    /// The address of each one's setup.
    setup: u64,
    /// As far as the trace's counts have them.
    counts: Counts,
    /// What the records call the children that were gone before they could be found.
    missed: HashSet<u32>,
}

pub struct Rings {
    shared: Arc<Shared>,
    timer: OwnedFd,
    members: BTreeMap<u32, Member>,
    families: BTreeMap<u32, Family>,
    /// The processes that are no new children: those from before the trace.
    earlier: HashSet<u32>,
    looks: Pace,
    emptied: Instant,
    rounds: u32,
    spaces: u64,
}

impl Rings {
    pub(super) fn new(shared: Arc<Shared>) -> anyhow::Result<Self> {
        Ok(Self {
            shared,
            timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
            members: BTreeMap::new(),
            families: BTreeMap::new(),
            earlier: procfs::pids().into_iter().collect(),
            looks: Pace::new(LOOK_EVERY),
            emptied: Instant::now(),
            rounds: 0,
            spaces: 0,
        })
    }

    fn tell(&self, kind: u8, pid: u32, parent: u32, queue: &mut dyn Queue) {
        let name = self.members.get(&pid).map_or("", |member| &member.name);
        tell(kind, (pid, parent), name, self.shared.lost_events.load(Relaxed), queue);
    }

    fn take_changes(&mut self) {
        for change in std::mem::take(&mut self.shared.handover().changes) {
            match change {
                Change::Followed(pid, member) => drop(self.members.insert(pid, member)),
                Change::Dropped(pid) => drop(self.members.remove(&pid)),
                Change::Patched { pid, id, region, setup } => {
                    self.members.entry(pid).and_modify(|member| member.family = Some(id));
                    let (ring, counts, missed) = (RingCopy::new(), Counts::default(), HashSet::default());
                    self.families.insert(id, Family { region, ring, first_pid: pid, setup, counts, missed });
                }
            }
        }
    }

    /// It starts with the code of its parent, or else with that of `relative`.
    fn add_child(&mut self, pid: u32, relative: Option<u32>, queue: &mut dyn Queue) {
        let mut member = Member::of(pid, monotonic_ns());
        let parent = process::stat(pid).map(|stat| stat.ppid as u32);
        let parent = parent.filter(|it| self.members.contains_key(it)).or(relative).unwrap_or(0);
        if let Some(parent) = self.members.get(&parent) {
            (member.code, member.family) = (parent.code.clone(), parent.family);
            member.name = if member.name.is_empty() { parent.name.clone() } else { member.name };
        }
        // If it has run another program already, that is found next.
        member.is_unchanged_fork = true;
        self.members.insert(pid, member);
        self.tell(kind::FORK, pid, parent, queue);
    }

    /// The pid of the process that a family's records call `inner`.
    fn find(&mut self, (id, family): (u32, &mut Family), inner: u32, intake: &mut Intake) -> Option<u32> {
        let relatives = || self.members.iter().filter(|(_, member)| member.family == Some(id));
        if let Some((pid, _)) = relatives().find(|(_, member)| member.inner_pid == inner) {
            return Some(*pid);
        }
        if family.missed.contains(&inner) || self.shared.config.follow_forks == 0 {
            return None;
        }
        let relative = relatives().next().map(|(pid, member)| (*pid, member.inner_pid));
        let is_new = |pid: &u32| !self.members.contains_key(pid) && !self.earlier.contains(pid);
        let is_it = |pid: &u32| {
            Status::read(*pid).is_ok_and(|status| status.inner_pid == inner)
                && process::mappings(*pid).is_some_and(|it| family.region.is_among(&it))
        };
        // In heaptrace's own pid namespace, the number is good even after an exit.
        let is_own = |pid: u32| Proc::of(pid).namespace("pid") == Proc::own().namespace("pid");
        let pid = match relative {
            Some((pid, its)) if pid == its && is_own(pid) => Some(inner).filter(is_new),
            _ => procfs::pids().into_iter().filter(is_new).find(is_it),
        };
        let Some(pid) = pid else {
            self.shared.missed_processes.fetch_add(family.missed.insert(inner).into(), Relaxed);
            return None;
        };
        self.add_child(pid, relative.map(|it| it.0), intake.flushed_queue());
        self.members.entry(pid).and_modify(|member| (member.family, member.inner_pid) = (Some(id), inner));
        Some(pid)
    }

    /// `emptied` is a family that is out of the table meanwhile.
    fn read_code(&mut self, pid: u32, emptied: Option<&Family>, queue: &mut dyn Queue) {
        let Some(member) = self.members.get_mut(&pid) else { return };
        if member.read_code(pid, queue)
            && let Some(id) = member.family
            && let Some(family) = emptied.or(self.families.get(&id))
        {
            self.spaces += 1;
            member.set_space(family.setup, self.shared.token, self.spaces << 32 | u64::from(id));
        }
    }

    /// False if none of its processes is left to read it through.
    fn reach(&self, id: u32, region: &Region) -> bool {
        let relatives = self.members.values().filter(|member| member.family == Some(id));
        let mut memories = relatives.filter_map(|member| member.memory.as_ref()?.try_clone().ok());
        let mut serves = |memory| {
            region.read_through(memory);
            region.is_of(self.shared.token)
        };
        region.is_of(self.shared.token) || (!region.outlasts_processes && memories.any(&mut serves))
    }

    /// Gives the words that its ring had, or `None` if it is read no more.
    fn empty(&mut self, id: u32, family: &mut Family, queue: &mut dyn Queue) -> Option<usize> {
        let (shared, region) = (self.shared.clone(), family.region.clone());
        let (mut ring, before) = (std::mem::take(&mut family.ring), family.counts);
        let mut intake = Intake::new(queue, id as i32, &shared.lost_events, before.lost_events);
        let (mut last, mut looked_at, damaged, mut words_read) =
            (None, HashSet::default(), ring.reader.damaged, 0);
        let outcome = region.empty(&mut ring, |words| {
            words_read += words.len() + 1;
            let Some((header, rest)) = intake.check(words) else { return };
            // Only a preloaded library sends these.
            if header.kind == CODE_CHANGED {
                shared.lost_events.fetch_add(1, Relaxed);
                return;
            }
            if last.is_none_or(|(inner, _)| inner != header.pid) {
                last = Some((header.pid, self.find((id, family), header.pid, &mut intake)));
            }
            let Some((_, Some(pid))) = last else { return };
            if header.kind == kind::STACK
                && let Some(head) = words.get(..size_of::<Stack>() / 8)
                && let Stack { ending: ending::UNFINISHED, registers, .. } =
                    bytemuck::from_bytes(bytemuck::cast_slice(head))
                && self.members.get(&pid).is_some_and(|member| !member.has_generated(registers.pc))
                && looked_at.insert(pid)
            {
                self.read_code(pid, Some(family), intake.flushed_queue());
            }
            // Threads in different pid namespaces may have the same id, which has 22 bits.
            intake.push(Header { pid, tid: header.tid ^ id << 22, ..header }, rest);
        });
        family.counts.lost_events = intake.known_losses;
        shared.lost_events.fetch_add(ring.reader.damaged - damaged, Relaxed);
        family.ring = ring;
        // If its process has just gone, another is found in the next round.
        let (Ok(is_sound), Ok(counts)) = (outcome, region.counts()) else { return Some(words_read) };
        intake.count_losses(counts.lost_events);
        shared.busy_ns.fetch_add(counts.busy_ns.saturating_sub(before.busy_ns).min(1 << 40), Relaxed);
        shared
            .unkept_samples
            .fetch_add(counts.unkept_samples.saturating_sub(before.unkept_samples).into(), Relaxed);
        if counts.has_left_out_children && !before.has_left_out_children {
            shared.note(Note::ChildrenNotFollowed);
        }
        family.counts = Counts { lost_events: intake.known_losses, ..counts };
        if !is_sound || counts.is_closed {
            let pid = family.first_pid;
            shared.note(if is_sound { Note::RecorderLeft { pid } } else { Note::ChannelDamaged { pid } });
            region.set_recording(recording::NOTHING);
            return None;
        }
        Some(words_read)
    }

    /// Gives the most words that a ring had.
    fn empty_all(&mut self, queue: &mut dyn Queue) -> usize {
        let mut most = 0;
        for id in Vec::from_iter(self.families.keys().copied()) {
            let Some(mut family) = self.families.remove(&id) else { continue };
            let is_reached = self.reach(id, &family.region);
            if !is_reached {
                let pid = family.first_pid;
                let is_replaced = self.members.values().any(|it| it.family == Some(id) && it.has_memory());
                self.shared.note(if is_replaced {
                    Note::RecorderLeft { pid }
                } else {
                    Note::LastCallsMissed { pid }
                });
            }
            match is_reached.then(|| self.empty(id, &mut family, queue)).flatten() {
                Some(words) => {
                    most = most.max(words);
                    let _ = family.region.beat(self.rounds);
                    self.families.insert(id, family);
                }
                None => drop(self.shared.handover().regions.remove(&id)),
            }
        }
        most
    }

    fn find_children(&mut self, queue: &mut dyn Queue) {
        let roots = Vec::from_iter(self.members.keys().copied());
        // A pid can come again.
        self.earlier = procfs::pids().into_iter().filter(|pid| self.earlier.contains(pid)).collect();
        self.families.values_mut().for_each(|family| family.missed.clear());
        for pid in process::descendants(&roots) {
            let is_of_member =
                || process::stat(pid).is_some_and(|it| self.members.contains_key(&(it.ppid as u32)));
            if !self.earlier.contains(&pid) && is_of_member() {
                self.add_child(pid, None, queue);
            }
        }
    }

    fn end_image(&mut self, pid: u32, fate: Fate, queue: &mut dyn Queue) {
        if fate == Fate::Executed {
            self.members.insert(pid, Member::of(pid, monotonic_ns()));
            self.tell(kind::EXEC, pid, 0, queue);
            return self.read_code(pid, None, queue);
        }
        self.tell(kind::EXIT, pid, 0, queue);
        self.members.remove(&pid);
    }

    /// No call can wake heaptrace, so it comes back sooner while a ring fills quickly.
    fn come_back_soon(&self) {
        let (it_value, it_interval) = (Timespec { tv_sec: 0, tv_nsec: 1_000_000 }, Timespec::default());
        let _ = rustix::time::timerfd_settime(
            &self.timer,
            TimerfdTimerFlags::empty(),
            &Itimerspec { it_interval, it_value },
        );
    }
}

impl Feed for Rings {
    fn wakers(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.timer.as_fd()]
    }

    fn deliver(&mut self, all: bool, queue: &mut dyn Queue) -> bool {
        let now = Instant::now();
        self.take_changes();
        self.rounds = self.rounds.wrapping_add(1);
        if !all && intake::is_ahead(queue, self.emptied) {
            let ours = self.families.values().filter(|it| it.region.is_of(self.shared.token));
            ours.for_each(|family| drop(family.region.beat_alone(self.rounds)));
            return true;
        }
        let is_thorough = self.looks.wait(now).is_zero();
        // An image's end is seen first, so that its last records come before the news of it.
        let may_have_ended = self.members.iter().filter(|(_, member)| is_thorough || !member.has_memory());
        let ended = Vec::from_iter(
            may_have_ended.map(|(pid, it)| (*pid, it.fate(*pid))).filter(|it| it.1 != Fate::Runs),
        );
        let looked = now.elapsed();
        let words = self.empty_all(queue);
        let (begun, now_ns) = (Instant::now(), monotonic_ns());
        if is_thorough && self.shared.config.follow_forks != 0 {
            self.find_children(queue);
        }
        ended.into_iter().for_each(|(pid, fate)| self.end_image(pid, fate, queue));
        let is_loading = |member: &Member| member.family.is_none() && now_ns < member.since_ns + LOADING_NS;
        let due = self.members.iter().filter(|(_, member)| is_thorough || is_loading(member));
        Vec::from_iter(due.map(|(pid, _)| *pid)).into_iter().for_each(|pid| self.read_code(pid, None, queue));
        if is_thorough {
            self.looks.start_round(now);
            self.looks.charge(looked + begun.elapsed());
            let is_used = |id: &u32| self.members.values().any(|member| member.family == Some(*id));
            let unused = self.families.extract_if(.., |id, _| !is_used(id));
            unused.for_each(|(id, _)| drop(self.shared.handover().regions.remove(&id)));
        }
        if words > heaptrace_common::recorder::RING_WORDS / 16 {
            self.come_back_soon();
        }
        self.emptied = now;
        // A few samples are no reason to look more often.
        words > heaptrace_common::recorder::RING_WORDS / 256
    }
}
