//! Records the calls that gates choose through a copy of the preloaded library in each process. It needs no BPF, and no
//! privilege but the right to ptrace the targets.

mod feed;
mod member;
mod region;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use heaptrace_binary::runtime::go;
use heaptrace_common::preload::{Settings, VERSION};
use heaptrace_common::recorder::{NO_LIVENESS, RING_WORDS};
use heaptrace_common::rule::{Rule, rule_key};
use heaptrace_common::state::{Config, Counters, recording};
use heaptrace_os::process::maps::Mapping;
use heaptrace_os::process::{self, Status};
use heaptrace_profile::Note;

use self::feed::Rings;
use self::member::Member;
use self::region::Region;
use super::bpf::Meter;
use super::{Control, Opened, Source};
use crate::gate::data::{self, Data};
use crate::gate::recorder::{self, Library};
use crate::recording::{Event, Feedback, NO_RULE, Processes, SourceReport};

/// The longest that a call waits for room in its ring, while heaptrace runs. Waiting also frees a CPU for a thread that
/// has lost its own in the middle of a record.
const TIMEOUT_NS: u64 = 500_000_000;
/// A trace that samples this seldom is one for a busy service, whose calls wait for only one round of the feed.
const SELDOM_BYTES: u64 = 512 << 10;
const SHORT_TIMEOUT_NS: u64 = 25_000_000;

/// The calls in so much code fit into the table of rules.
const PRELOADED_CODE_BYTES: u64 = 3 << 20;

/// What the source, its feed and the patcher all use.
pub struct Shared {
    pub library: Library,
    pub token: u64,
    config: Config,
    lost_events: AtomicU64,
    busy_ns: AtomicU64,
    unkept_samples: AtomicU64,
    /// They were gone before their pids could be found.
    missed_processes: AtomicU64,
    handover: Mutex<Handover>,
}

#[derive(Default)]
struct Handover {
    changes: Vec<Change>,
    /// By their family's id, which is also the low half of the space of their rules.
    regions: HashMap<u32, Arc<Region>>,
    /// Of every region that there has been.
    inodes: HashSet<u64>,
    /// The family that each process was last patched into.
    ids: HashMap<u32, u32>,
    recording: u64,
    short_copies: bool,
    caveats: BTreeSet<Note>,
}

/// News for the feed.
enum Change {
    Followed(u32, Member),
    Dropped(u32),
    Patched { pid: u32, id: u32, region: Arc<Region>, setup: u64 },
}

impl Shared {
    fn handover(&self) -> MutexGuard<'_, Handover> {
        self.handover.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, caveat: Note) {
        self.handover().caveats.insert(caveat);
    }

    fn region(&self, space: u64) -> Option<Arc<Region>> {
        self.handover().regions.get(&(space as u32)).cloned()
    }

    /// Starts to read the region that the process has just been given.
    pub fn enter(&self, pid: u32, data: &Data, mappings: &[Mapping]) -> Result<()> {
        let settings = Settings {
            token: self.token,
            timeout_ns: if self.config.sample_bytes >= SELDOM_BYTES { SHORT_TIMEOUT_NS } else { TIMEOUT_NS },
            version: VERSION,
            liveness: NO_LIVENESS,
            first_pid: Status::read(pid)?.inner_pid,
            ring_words: RING_WORDS as u32,
            config: self.config,
        };
        let region = Arc::new(Region::open(pid, &data.memory, data.setup()?.shared, &settings)?);
        let mut handover = self.handover();
        handover.inodes.insert(region.inode);
        let id = handover.inodes.len() as u32;
        region.set_short_copies(handover.short_copies);
        region.set_recording(handover.recording);
        handover.regions.insert(id, region.clone());
        handover.ids.insert(pid, id);
        handover.changes.push(Change::Patched { pid, id, region, setup: data.address + data::SETUP });
        recorder::start(data, mappings, self.token, id.into())
    }

    /// Tells the process's recorder where its interpreter is, or how to get from C to its goroutines.
    pub fn describe_runtime(&self, process: &crate::recording::Process) {
        let Some(space) = self.handover().ids.get(&process.pid).map(|id| u64::from(*id)) else { return };
        let Some(region) = self.region(space) else { return };
        if let Some(interpreter) = process.code.interpreter(1) {
            region.set_interpreter(interpreter);
        }
        // Only a walk that gets as far as Go's frames can copy the goroutine's stack.
        if !region.has_rules() && process.code.files().any(|file| go::is_go(&file.module)) {
            let mut budget = PRELOADED_CODE_BYTES;
            process.code.each_call(&mut budget, |pc, rule| region.install(rule_key(space, pc).0, rule));
        }
    }

    /// Whether the process has a region of this trace's.
    pub fn is_mapped_by(&self, pid: u32) -> bool {
        let mappings = process::mappings(pid).unwrap_or_default();
        mappings.iter().any(|it| it.is_recorders() && self.handover().inodes.contains(&it.inode))
    }

    /// Nothing follows `NOTHING`.
    pub fn record(&self, what: u64) {
        let mut handover = self.handover();
        if handover.recording != recording::NOTHING {
            handover.recording = what;
            handover.regions.values().filter(|it| it.is_of(self.token)).for_each(|it| it.set_recording(what));
        }
    }
}

pub struct Recorder {
    pub shared: Arc<Shared>,
    followed: HashSet<u32>,
    meter: Meter,
    pub(super) cost_in_targets_ns: u64,
}

/// `source` adds the gates.
pub fn open<S: Source + 'static>(config: Config, source: impl FnOnce(Recorder) -> S) -> Result<Opened> {
    let (lost_events, busy_ns, unkept_samples, missed_processes) = Default::default();
    let shared = Arc::new(Shared {
        library: Library::new()?,
        token: RandomState::new().hash_one(0) | 1,
        config,
        lost_events,
        busy_ns,
        unkept_samples,
        missed_processes,
        handover: Handover { recording: recording::FREES, ..Handover::default() }.into(),
    });
    let (followed, meter, cost_in_targets_ns) = Default::default();
    Ok(Opened {
        feed: Box::new(Rings::new(shared.clone())?),
        source: Box::new(source(Recorder { shared: shared.clone(), followed, meter, cost_in_targets_ns })),
        off_switch: Box::new(move || shared.record(recording::NOTHING)),
    })
}

impl Recorder {
    pub fn config(&self) -> &Config {
        &self.shared.config
    }

    pub fn unkept_samples(&self) -> u64 {
        self.shared.unkept_samples.load(Relaxed)
    }

    fn counters(&self) -> Counters {
        Counters {
            busy_ns: self.shared.busy_ns.load(Relaxed) + self.cost_in_targets_ns,
            ..Counters::default()
        }
    }

    fn caveats(&self) -> Vec<Note> {
        std::mem::take(&mut self.shared.handover().caveats).into_iter().collect()
    }
}

impl Feedback for Recorder {
    fn rule(&mut self, space: u64, pc: u64, find: &mut dyn FnMut() -> Rule) -> Rule {
        let (Some(region), (key, _)) = (self.shared.region(space), rule_key(space, pc)) else {
            return find();
        };
        region.rule(key).filter(|rule| *rule != NO_RULE).unwrap_or_else(|| {
            let rule = find();
            region.install(key, rule);
            rule
        })
    }

    fn notify(&mut self, event: Event<'_>, _: &Processes) -> Vec<Note> {
        match event {
            Event::Exited { pid } | Event::Dropped { pid } => {
                self.followed.remove(&pid);
                let mut handover = self.shared.handover();
                handover.ids.remove(&pid);
                handover
                    .changes
                    .extend(matches!(event, Event::Dropped { .. }).then_some(Change::Dropped(pid)));
                drop(handover);
                return self.caveats();
            }
            Event::RuleReplaced { space, pc, rule } => {
                self.shared.region(space).inspect(|region| region.install(rule_key(space, pc).0, rule));
            }
            Event::ShortCopiesSuffice(suffice) => {
                let mut handover = self.shared.handover();
                if std::mem::replace(&mut handover.short_copies, suffice) != suffice {
                    handover.regions.values().for_each(|region| region.set_short_copies(suffice));
                }
            }
            _ => {}
        }
        Vec::new()
    }
}

impl Source for Recorder {
    fn follow(&mut self, pid: u32) -> Result<Option<u64>> {
        if !self.followed.insert(pid) {
            return Ok(None);
        }
        // The recording reads its code next.
        let mut member = Member::of(pid, 0);
        member.code = process::mappings(pid).into_iter().flatten().filter(|it| it.executable).collect();
        self.shared.handover().changes.push(Change::Followed(pid, member));
        Ok(Some(0))
    }

    fn control(&mut self, order: Control<'_>, processes: &Processes) -> Result<Vec<Note>> {
        match order {
            // A call will not wait for long, so this comes before the first.
            Control::Attach(_) => processes.values().for_each(|process| process.code.read_common_tables()),
            Control::Start | Control::Resume => self.shared.record(recording::ALL),
            Control::RestartMeter { now_ns } => self.meter.restart(now_ns, self.counters()),
            Control::Pause => self.shared.record(recording::FREES),
            Control::Stop | Control::Close => self.shared.record(recording::NOTHING),
            Control::Tick { .. } | Control::Verify => {}
        }
        Ok(self.caveats())
    }

    fn lost_events(&self) -> u64 {
        self.shared.lost_events.load(Relaxed)
    }

    fn recent_cost(&mut self, now_ns: u64) -> f64 {
        self.meter.read(now_ns, self.counters())
    }

    fn report(&self) -> SourceReport {
        let missed = Note::unless_zero(Note::ProcessesMissed, self.shared.missed_processes.load(Relaxed));
        let polled = (self.shared.config.follow_forks != 0).then_some(Note::ChildrenPolled);
        SourceReport {
            lost_events: self.lost_events(),
            cost_ns: self.meter.total_ns(&self.counters()),
            caveats: missed.into_iter().chain(polled).collect(),
            counters: vec![("ns_in_library", self.shared.busy_ns.load(Relaxed))],
            ..SourceReport::default()
        }
    }
}
