//! Records from heaptrace's library, which the target has preloaded. It needs no privilege.

mod attach;
mod control;
pub(super) mod feed;
pub(super) mod image;
pub mod library;
pub(super) mod reader;
mod segment;
mod users;

use std::collections::BTreeSet;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use foldhash::HashMap;
use heaptrace_common::preload::{self, Channel};
use heaptrace_common::rule::{Rule, rule_key};
use heaptrace_common::state::{Config, Counters, recording};
use heaptrace_profile::Note;
use rustix::thread::futex;

use self::attach::Request;
pub use self::attach::{check_waiting, is_loaded};
pub use self::control::ControlSegment;
use self::feed::{Channels, Member};
use self::segment::Segment;
use super::bpf::Meter;
use super::{Control, Opened, Source};
use crate::recording::{Event, Feedback, NO_RULE, Process, Processes, SourceReport};

/// What the source and its feed both use.
struct Shared {
    control: Arc<ControlSegment>,
    ring_words: usize,
    follows_forks: bool,
    lost_events: AtomicU64,
    busy_ns: AtomicU64,
    /// They were gone before their channels could be attached.
    missed_processes: AtomicU64,
    handover: Mutex<Handover>,
}

#[derive(Default)]
struct Handover {
    /// For the feed.
    targets: Vec<(u32, Member)>,
    /// For the source, like the next.
    channels: HashMap<i32, Arc<Segment<Channel>>>,
    caveats: BTreeSet<Note>,
}

impl Shared {
    fn handover(&self) -> MutexGuard<'_, Handover> {
        self.handover.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, caveat: Note) {
        self.handover().caveats.insert(caveat);
    }
}

/// What a process waits for, as it passes through the recording.
struct Ticket {
    channel: i32,
    number: u32,
    has_new_code: bool,
}

impl From<Ticket> for u64 {
    fn from(ticket: Ticket) -> Self {
        u64::from(ticket.has_new_code) << 63 | (ticket.channel as u64) << 32 | u64::from(ticket.number)
    }
}

impl From<u64> for Ticket {
    fn from(word: u64) -> Self {
        Self { channel: (word >> 32) as i32 & i32::MAX, number: word as u32, has_new_code: word >> 63 != 0 }
    }
}

/// A channel, as the recording has got to know it.
struct ChannelRules {
    channel: Arc<Segment<Channel>>,
    /// The keys of the rules that say "stuck", which code that comes later may prove wrong.
    stuck: Vec<u64>,
}

impl ChannelRules {
    fn install(&mut self, key: u64, rule: Rule) {
        self.channel.bucket(key).install(key, rule, key);
        if rule == Rule::STUCK {
            self.stuck.push(key);
            self.channel.wants_code.store(1, Relaxed);
        }
    }
}

pub struct Preload {
    shared: Arc<Shared>,
    command: Option<u32>,
    followed: foldhash::HashSet<u32>,
    /// By the channel's id, which is also the low half of the space of its rules.
    rules: HashMap<i32, ChannelRules>,
    by_pid: HashMap<u32, i32>,
    short_copies: bool,
    meter: Meter,
}

/// `command` is the pid of a child that has the control block in its environment. Other targets' libraries must be waiting.
pub fn open(
    control: Arc<ControlSegment>,
    config: &Config,
    buffer_bytes: u32,
    command: Option<u32>,
) -> Result<Opened> {
    let shared = Arc::new(Shared {
        ring_words: control.open(config, buffer_bytes, command) as usize,
        control: control.clone(),
        follows_forks: config.follow_forks != 0,
        lost_events: 0.into(),
        busy_ns: 0.into(),
        missed_processes: 0.into(),
        handover: Mutex::default(),
    });
    if command.is_some() && users::is_root() {
        users::admit_in_background(&control)?;
    }
    let (followed, rules, by_pid, short_copies, meter) = Default::default();
    Ok(Opened {
        feed: Box::new(Channels::new(shared.clone())?),
        source: Box::new(Preload { shared, command, followed, rules, by_pid, short_copies, meter }),
        off_switch: Box::new(move || control.record(recording::NOTHING)),
    })
}

impl Preload {
    fn counters(&self) -> Counters {
        Counters { busy_ns: self.shared.busy_ns.load(Relaxed), ..Counters::default() }
    }

    fn forget(&mut self, pid: u32) {
        self.by_pid.remove(&pid).and_then(|id| self.rules.remove(&id));
    }

    /// The recording has read the process's code, so that can go on.
    fn acknowledge(&mut self, process: &Process, ticket: Ticket) -> Vec<Note> {
        let handed = self.shared.handover().channels.remove(&ticket.channel);
        if let Some(channel) = handed {
            self.forget(process.pid);
            channel.short_copies.store(self.short_copies.into(), Relaxed);
            self.by_pid.insert(process.pid, channel.id);
            self.rules.insert(channel.id, ChannelRules { channel, stuck: Vec::new() });
        }
        let Some(rules) = self.rules.get_mut(&ticket.channel) else { return Vec::new() };
        if ticket.has_new_code {
            std::mem::take(&mut rules.stuck).into_iter().for_each(|key| rules.install(key, NO_RULE));
        }
        let channel = &rules.channel;
        if let Some(interpreter) = process.code.interpreter(1) {
            preload::store(&channel.interpreter, &interpreter);
        }
        channel.acknowledged.fetch_max(ticket.number, Release);
        let _ = futex::wake(&channel.acknowledged, futex::Flags::empty(), i32::MAX as _);
        unreached_allocators(process, channel)
    }
}

/// The library knows only the allocators that were loaded with it, and comes neither before the program nor before
/// whatever precedes it in `LD_PRELOAD`.
fn unreached_allocators(process: &Process, channel: &Channel) -> Vec<Note> {
    let redirected = channel.allocators.each_ref().map(|address| address.load(Relaxed));
    let (mut caveats, mut first_libc) = (Vec::new(), None);
    for (placed, _) in process.code.placements() {
        let (module, names) = (&placed.mapped.module, &placed.mapped.allocator.names);
        let comes_first = module.is_program() || placed.range.contains(&channel.first_malloc.load(Relaxed));
        // `dlmopen` loads another, which no preloaded library precedes.
        let is_second_libc =
            names.contains(&"glibc") && *first_libc.get_or_insert(placed.bias) != placed.bias;
        let is_unreached =
            |name: &&&str| comes_first || is_second_libc || !["glibc", "musl", "malloc"].contains(name);
        let is_redirected = redirected.iter().any(|it| placed.range.contains(it));
        let is_valgrind = module
            .path
            .file_name()
            .is_some_and(|it| it.as_encoded_bytes().starts_with(b"vgpreload_memcheck"));
        let unreached = names.iter().filter(|_| !is_redirected).filter(is_unreached).copied();
        caveats.extend(unreached.chain(is_valgrind.then_some("allocator")).map(|allocator| {
            Note::NotInterposed {
                allocator: allocator.into(),
                file: module.path.clone(),
                is_main: (comes_first || is_valgrind)
                    && process.is_target
                    && !["malloc", "operator new"].contains(&allocator),
            }
        }));
    }
    caveats
}

impl Feedback for Preload {
    fn rule(&mut self, space: u64, pc: u64, find: &mut dyn FnMut() -> Rule) -> Rule {
        let (Some(rules), (key, _)) = (self.rules.get_mut(&(space as i32)), rule_key(space, pc)) else {
            return find();
        };
        rules.channel.bucket(key).find(key).filter(|rule| *rule != NO_RULE).unwrap_or_else(|| {
            let rule = find();
            rules.install(key, rule);
            rule
        })
    }

    fn notify(&mut self, event: Event<'_>, processes: &Processes) -> Vec<Note> {
        match event {
            Event::CodeRead { pid, ticket } => {
                return processes
                    .get(&pid)
                    .map_or(Vec::new(), |process| self.acknowledge(process, ticket.into()));
            }
            Event::Exited { pid } | Event::Dropped { pid } => {
                self.followed.remove(&pid);
                self.forget(pid);
                return std::mem::take(&mut self.shared.handover().caveats).into_iter().collect();
            }
            Event::RuleReplaced { space, pc, rule } => {
                self.rules.entry(space as i32).and_modify(|it| it.install(rule_key(space, pc).0, rule));
            }
            Event::ShortCopiesSuffice(suffice) if suffice != self.short_copies => {
                self.short_copies = suffice;
                self.rules.values().for_each(|it| it.channel.short_copies.store(suffice.into(), Relaxed));
            }
            _ => {}
        }
        Vec::new()
    }
}

impl Source for Preload {
    fn follow(&mut self, pid: u32) -> Result<Option<u64>> {
        if self.command != Some(pid) {
            check_waiting(pid)?;
        } else if let Some((uid, _)) = heaptrace_os::own::user::owner() {
            segment::give(self.shared.control.shared.id, uid)?;
        }
        Ok(self.followed.insert(pid).then_some(0))
    }

    fn control(&mut self, order: Control<'_>, processes: &Processes) -> Result<Vec<Note>> {
        let control = &self.shared.control;
        match order {
            Control::Start => {
                // The feed must know a target by the time that it arrives, so it waits for this lock.
                let mut handover = self.shared.handover();
                for (&pid, process) in processes {
                    let request =
                        (self.command != Some(pid)).then(|| Request::make(pid, control)).transpose()?;
                    let name = if request.is_some() { &process.name } else { &process.command };
                    handover.targets.push((pid, Member::target(pid, name.into(), request)));
                }
            }
            Control::RestartMeter { now_ns } => self.meter.restart(now_ns, self.counters()),
            Control::Pause => control.record(recording::FREES),
            Control::Resume => control.record(recording::ALL),
            Control::Stop | Control::Close => control.record(recording::NOTHING),
            // A service will not wait for long, so this comes before its library is asked to join.
            Control::Attach(_) => processes.values().for_each(|process| process.code.read_common_tables()),
            Control::Tick { .. } | Control::Verify => {}
        }
        let has_left_out = control.shared.children_left_out.load(Relaxed) != 0;
        let caveats = std::mem::take(&mut self.shared.handover().caveats);
        Ok(caveats.into_iter().chain(has_left_out.then_some(Note::ChildrenNotFollowed)).collect())
    }

    fn lost_events(&self) -> u64 {
        self.shared.lost_events.load(Relaxed)
    }

    fn recent_cost(&mut self, now_ns: u64) -> f64 {
        self.meter.read(now_ns, self.counters())
    }

    fn report(&self) -> SourceReport {
        let failures = self.shared.control.shared.failures.load(Relaxed);
        let missed = self.shared.missed_processes.load(Relaxed) + u64::from(failures);
        SourceReport {
            lost_events: self.lost_events(),
            cost_ns: self.meter.total_ns(&self.counters()),
            caveats: Note::unless_zero(Note::ProcessesMissed, missed).into_iter().collect(),
            counters: vec![("ns_in_library", self.counters().busy_ns)],
            ..SourceReport::default()
        }
    }
}

impl Drop for Preload {
    fn drop(&mut self) {
        self.shared.control.record(recording::NOTHING);
    }
}
