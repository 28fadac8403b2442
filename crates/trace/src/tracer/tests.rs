//! Whole traces of saved records, with no kernel and no thread.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use bytemuck::Pod;
use heaptrace_binary::symbols::Symbolizer;
use heaptrace_common::event::{Call, Header, ProcessEvent, Stack, ending, kind};
use heaptrace_common::rule::{Registers, Rule};
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_os::process::maps::Mapping;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::{Incomplete, Note, Profile};

use super::collector::Collector;
use super::{CallSource, Children, End, Mode, Plan, Scope};
use crate::recording::{Batch, MappingChange, MappingEvent, Recording, Settings};
use crate::source::Feed;
use crate::source::replay::{Replay, Saved};

/// Above any that Linux gives out, so `/proc` knows nothing of it.
const PID: u32 = 5_000_000;

struct Trace {
    collector: Collector,
    replay: Replay,
    batch: Batch,
}

impl Trace {
    fn with(most_overhead: Option<f64>, adjust: impl FnOnce(&mut Settings)) -> Self {
        let mode = Mode::live_blocks(CallSource::probes(None), None);
        let mut plan = Plan::new(Scope::running(&[], Children::None), mode);
        plan.cost_limit.at_once = most_overhead;
        let mut settings = plan.settings();
        adjust(&mut settings);
        let replay = Replay::default();
        let mut collector = Collector::new(plan, Box::new(replay.clone()), Recording::new(settings));
        collector.expect(PID, "app", &[]).unwrap();
        collector.start(&[]).unwrap();
        Self { collector, replay, batch: Batch::default() }
    }

    fn new() -> Self {
        Self::with(None, |_| {})
    }

    fn header(kind: u8, pid: u32) -> Header {
        Header { kind, pid, tid: pid, time_ns: monotonic_ns(), ..Header::default() }
    }

    fn record(&mut self, head: impl Pod, rest: &[u64]) {
        self.batch.records.push_words([bytemuck::cast_slice(&[head]), rest].concat().into_iter());
    }

    fn stack(&mut self, pid: u32, hash: u64, frames: &[u64], ending: u32) {
        let registers = Registers { pc: frames[frames.len() - 1], ..Registers::default() };
        let header = Self::header(kind::STACK, pid);
        self.record(
            Stack { header, hash, registers, depth: frames.len() as u32, ending, ..Stack::default() },
            frames,
        );
    }

    fn call(&mut self, kind: u8, pid: u32, address: u64, size: u64, stack: u64) {
        self.record(Call { header: Self::header(kind, pid), address, size, stack, ..Call::default() }, &[]);
    }

    /// An allocation with a whole stack of its own, at an address of its own.
    fn allocate(&mut self, pid: u32, size: u64, frames: &[u64]) {
        self.stack(pid, size, frames, ending::ROOT);
        self.call(kind::ALLOC, pid, size << 4, size, size);
    }

    fn process_event(&mut self, kind: u8, pid: u32, parent: u32) {
        let name = [u64::from_le_bytes(*b"app\0\0\0\0\0"), 0];
        self.record(
            ProcessEvent { header: Self::header(kind, pid), seed: 1, parent: parent.into(), name },
            &[],
        );
    }

    fn mapping(&mut self, pid: u32, change: MappingChange) {
        self.batch.mappings.push(MappingEvent { time_ns: monotonic_ns(), pid, change });
    }

    fn play(&mut self) {
        let batch = Batch { complete_until_ns: Some(monotonic_ns()), ..std::mem::take(&mut self.batch) };
        let mut queue = Vec::new();
        assert!(Saved([batch].into()).deliver(true, &mut queue));
        queue.iter_mut().for_each(|batch| self.collector.take(batch));
    }

    fn profile(&mut self) -> Profile {
        self.play();
        self.collector.summarize(Duration::ZERO, &Default::default()).name(&mut Symbolizer::of_linker_names())
    }
}

/// Each site as its pid, its bytes allocated and its bytes live.
fn figures(profile: &Profile) -> Vec<(u32, u64, u64)> {
    let mut figures: Vec<_> = profile
        .sites
        .iter()
        .map(|site| (site.pid, site.totals.alloc_bytes, site.totals.live_bytes.unwrap()))
        .collect();
    figures.sort_unstable();
    figures
}

fn has(profile: &Profile, caveat: Note) -> bool {
    profile.notes.contains(&caveat)
}

/// A return address in a function of libc, and the mapping of this process that holds it.
fn in_libc() -> (u64, Mapping) {
    let address = libc::qsort as *const () as u64 + 1;
    let mappings = Proc::own().mappings().unwrap();
    (address, mappings.into_iter().find(|mapping| (mapping.start..mapping.end).contains(&address)).unwrap())
}

fn first_function(profile: &Profile, size: u64) -> Option<&str> {
    profile.sites.iter().find(|site| site.max_size == size).unwrap().frames[0].function.as_deref()
}

#[test]
fn a_child_starts_empty_and_exec_ends_its_heap() {
    let (mut trace, child) = (Trace::new(), PID + 1);
    trace.allocate(PID, 100, &[1]);
    trace.process_event(kind::FORK, child, PID);
    trace.call(kind::FREE, child, 100 << 4, 0, 0);
    trace.allocate(child, 30, &[2]);
    trace.process_event(kind::EXEC, child, 0);
    trace.allocate(child, 7, &[3]);
    trace.process_event(kind::EXIT, PID, 0);
    assert_eq!(figures(&trace.profile()), [(PID, 100, 100), (child, 7, 7), (child, 30, 0)]);
    assert_eq!(trace.collector.current_status().ended, None);

    trace.process_event(kind::EXIT, child, 0);
    trace.play();
    assert_eq!(trace.collector.current_status().ended, Some(End::TargetsExited));
    assert!(!trace.replay.state().is_recording);
}

#[test]
fn an_address_means_what_was_mapped_at_the_time_of_the_call() {
    let (mut trace, (address, libc)) = (Trace::new(), in_libc());
    assert_eq!(libc.path.metadata().unwrap().ino(), libc.inode);
    trace.allocate(PID, 10, &[address]);
    trace.mapping(PID, MappingChange::Mapped(libc.clone()));
    trace.allocate(PID, 20, &[address]);
    trace.mapping(PID, MappingChange::Cleared);
    trace.allocate(PID, 30, &[address + 1]);
    let profile = trace.profile();
    assert_eq!([10, 20, 30].map(|size| first_function(&profile, size)), [None, Some("qsort"), None]);
    assert_eq!(trace.replay.state().files, [libc.path]);
}

#[test]
fn lost_mappings_are_noted_and_read_again_from_proc() {
    let (mut trace, pid, (address, libc)) = (Trace::new(), std::process::id(), in_libc());
    trace.collector.expect(pid, "this test", &[]).unwrap();
    trace.allocate(pid, 10, &[address]);
    assert!(!has(&trace.profile(), Note::MappingsLost));
    trace.mapping(0, MappingChange::Lost);
    trace.allocate(pid, 20, &[address]);
    let profile = trace.profile();
    assert!(has(&profile, Note::MappingsLost));
    assert_eq!([10, 20].map(|size| first_function(&profile, size)), [None, Some("qsort")]);
    assert!(trace.replay.state().files.contains(&libc.path), "the source must hear of libc's allocator");
}

#[test]
fn past_the_limit_on_sites_new_stacks_are_cut_and_no_byte_is_lost() {
    let mut trace = Trace::with(None, |it| it.most_sites = 3);
    let code = Mapping { start: 1, end: 4096, executable: true, ..Mapping::default() };
    trace.mapping(PID, MappingChange::Mapped(code));
    for size in 1..=2 {
        trace.allocate(PID, size, &[11, 12, 13, 14, 15, 100 + size]);
    }
    let limit = || Note::TooManySites { pid: PID, most: 3, frames: 4 };
    assert!(!has(&trace.profile(), limit()));
    for size in 3..=6 {
        trace.allocate(PID, size, &[11, 12, 13, 14, 15, 100 + size]);
    }
    trace.allocate(PID, 50, &[11, 12, 13, 14, 15, 101]);
    let profile = trace.profile();
    let sites =
        profile.sites.iter().map(|site| (site.totals.alloc_bytes, site.frames.len(), site.incomplete));
    assert_eq!(
        sites.collect::<Vec<_>>(),
        [(51, 6, None), (2, 6, None), (3, 6, None), (4 + 5 + 6, 4, Some(Incomplete::Depth))]
    );
    assert!(has(&profile, limit()));
}

#[test]
fn records_that_cannot_be_used_are_lost_events() {
    let mut trace = Trace::new();
    trace.call(200, PID, 16, 1, 0);
    trace.call(0, PID, 16, 1, 0);
    trace.record(Trace::header(kind::STACK, PID), &[]);
    trace.call(kind::ALLOC, PID + 9, 16, 1, 0);
    trace.replay.state().lost_events = 10;
    let profile = trace.profile();
    assert_eq!((profile.method.lost.events, profile.totals.alloc_count), (14, 0));
    assert!(has(&profile, Note::UnknownRecords(3)));

    trace.collector.reset();
    assert_eq!(trace.profile().method.lost.events, 0);
}

#[test]
fn a_walk_that_lacked_a_rule_teaches_the_source() {
    let mut trace = Trace::new();
    trace.stack(PID, 5, &[0x1234], ending::LOST);
    trace.call(kind::ALLOC, PID, 16, 8, 5);
    assert_eq!(trace.profile().method.lost.stacks, 1);
    assert_eq!(trace.replay.state().rules, [((0, 0x1234), Rule::STUCK)].into());
}

#[test]
fn a_lost_exit_is_found_on_the_second_look() {
    let mut trace = Trace::new();
    trace.collector.tick(true);
    trace.collector.tick(true);
    trace.replay.state().lost_events = 1;
    trace.collector.tick(true);
    assert_eq!(trace.collector.current_status().ended, None);
    trace.collector.tick(true);
    assert_eq!(trace.collector.current_status().ended, Some(End::TargetsExited));
    assert_eq!(trace.replay.state().dropped, [PID]);
}

#[test]
fn an_exit_that_is_lost_just_before_the_end_is_in_the_report() {
    for lost_events in [0, 1] {
        let mut trace = Trace::new();
        trace.replay.state().lost_events = lost_events;
        trace.collector.stop(End::TooCostly);
        assert_eq!(trace.profile().processes[0].exited, lost_events > 0);
    }
}

#[test]
fn a_costly_trace_ends_and_says_why() {
    let mut trace = Trace::with(Some(5.0), |_| {});
    for (cost, ended) in [(5.0, None), (5.5, Some(End::TooCostly))] {
        trace.replay.state().cost_percent = cost;
        trace.collector.tick(false);
        assert_eq!(trace.collector.current_status().ended, ended);
    }
    let notes = trace.collector.current_status().notes;
    assert!(matches!(&notes[0], Note::TooCostly { percent, .. } if percent == "5.5"), "{notes:?}");
}
