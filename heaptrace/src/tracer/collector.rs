//! The task that owns a trace's state. It takes the records in order, and answers requests between them.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::HashMap;
use heaptrace_common::event::{CUT_SHORT, Header, PAGE_BYTES, Stack, ending, kind};
use heaptrace_common::state::recording;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;

use super::exited::Exited;
use super::files::Files;
use super::meter::{Meter, advice};
use super::probes::Probes;
use super::process::Process;
use super::{End, Options, Status, Tap, monotonic_ns};
use crate::ledger::{Ledger, Record};
use crate::probe::drain::{Batch, Message};
use crate::probe::programs::Programs;
use crate::probe::sideband::Notice;
use crate::unwind::{Pages, Walk};

pub type Request = Box<dyn FnOnce(&mut Collector) + Send>;

const TICK: Duration = Duration::from_millis(200);
const MOST_NOTES: usize = 40;

pub struct Collector {
    pub options: Options,
    pub system_wide: bool,
    /// `None` under `--growth`. Before `programs`, so that it is dropped first.
    pub probes: Option<Probes>,
    pub programs: Programs,
    pub files: Files,
    pub ledger: Ledger,
    /// The running processes. Each has its books in the ledger.
    pub processes: HashMap<u32, Process>,
    pub exited: Exited,
    /// Notices that wait for the records to catch up with them, oldest first.
    pub notices: VecDeque<Notice>,
    pub pages: Pages,
    pub meter: Meter,
    pub tally: Tally,
    pub tap: Option<Box<dyn Tap>>,
    pub status: watch::Sender<Status>,
}

/// What the collector counts and remembers about the trace as a whole.
#[derive(Default)]
pub struct Tally {
    pub started_unix_ms: u64,
    pub stopped_ns: Option<u64>,
    pub on_since_ns: u64,
    pub paused_since_ns: Option<u64>,
    pub paused_ns: u64,
    /// Losses from before the last reset, which no longer matter.
    pub forgiven_losses: u64,
    /// Calls of processes whose start was lost.
    pub orphan_calls: u64,
    pub stacks: u64,
    pub snapshots: u64,
    pub rules: u64,
    /// Children that are not followed and have not run another program, with the time of their fork.
    pub ignored_children: Vec<(u32, u64)>,
    pub swept_ns: u64,
    /// Processes that seemed gone at the last look, with no exit seen.
    pub missing: Vec<u32>,
    pub placements: Vec<String>,
    pub read_back_at: Option<Instant>,
}

impl Tally {
    pub fn was_paused(&self) -> bool {
        self.paused_ns > 0 || self.paused_since_ns.is_some()
    }
}

impl Collector {
    pub async fn run(mut self, mut messages: UnboundedReceiver<Message<Request>>) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = ticks.tick() => self.tick(messages.is_empty()),
                message = messages.recv() => match message {
                    Some(Message::Batch(batch)) => self.take(batch),
                    Some(Message::Request(request)) => request(&mut self),
                    None => return,
                },
            }
        }
    }

    fn take(&mut self, mut batch: Batch) {
        if !batch.notices.is_empty() {
            self.notices.extend(batch.notices.drain(..));
            self.notices.make_contiguous().sort_by_key(|notice| notice.time_ns);
        }
        let mut records = batch.records.iter();
        loop {
            self.feed_tap(&records);
            let Some(record) = self.ledger.apply_calls(&mut records) else { break };
            match record.header().kind {
                kind::STACK => self.take_stack(record),
                kind::PAGE => self.take_page(record),
                kind::FORK..=kind::LEADER_EXIT => {
                    record.split().into_iter().for_each(|(life, _)| self.take_life(life))
                }
                kind::EXITS_WANTED => self.give_up_return_probes(),
                _ => self.tally.orphan_calls += 1,
            }
        }
        self.tap.iter_mut().for_each(|tap| tap.flush());
        if let Some(time_ns) = batch.complete_until_ns {
            self.take_notices(time_ns);
        }
    }

    fn take_page(&mut self, record: Record<'_>) {
        if let Some((header, [address, words @ ..])) = record.split::<Header>() {
            self.pages.add(header, *address, words);
        }
    }

    fn take_stack(&mut self, record: Record<'_>) {
        let Some((stack, frames)) = record.split::<Stack>() else { return };
        let header = stack.header;
        self.take_notices(header.time_ns);
        let skipped = self.pages.take_skipped(header.tid);
        let (Some(process), Some(books)) =
            (self.processes.get_mut(&header.pid), self.ledger.books.get_mut(&header.pid))
        else {
            return;
        };
        if std::mem::replace(&mut process.space, stack.space) != stack.space {
            books.retire_hashes();
        }
        let mut walk = Walk { frames: frames.to_vec(), ending: stack.ending, guessed: stack.guessed != 0 };
        let mut learn = |pc| {
            let rule = self.programs.rule(stack.space, pc);
            rule.unwrap_or_else(|| {
                let rule = process.rule(pc);
                self.programs.install_rule(stack.space, pc, rule);
                self.tally.rules += 1;
                rule
            })
        };
        match stack.ending {
            ending::UNFINISHED => {
                let copied = stack.registers.sp & !(PAGE_BYTES as u64 - 1)..stack.hash & !CUT_SHORT;
                let (mut wanted, mut was_skipped) = (0, false);
                let read = |address: u64| {
                    // What lies further off is another stack, or a wrong guess.
                    let distance = address.wrapping_sub(copied.start);
                    wanted = wanted.max(if distance < 32 << 20 { distance } else { 0 });
                    was_skipped |= skipped.contains(&address);
                    self.pages.word(header.tid, &copied, address).filter(|_| !was_skipped)
                };
                walk.finish(stack.registers, self.options.stack_depth as usize, read, learn);
                let spanned = copied.end.saturating_sub(copied.start);
                if was_skipped || (stack.hash & CUT_SHORT != 0 && wanted >= spanned) {
                    walk.ending = ending::LOST;
                }
                let is_short = self.pages.prefers_short(spanned, wanted);
                self.programs.switches.short_copies().store(is_short.into(), Relaxed);
                let site = process.site(&walk, books, self.options.detailed);
                books.name_next_call(header.tid, site);
                self.tally.snapshots += 1;
            }
            ending => {
                // Even with no pages, the next walk can get a frame further.
                if ending == ending::LOST {
                    learn(stack.registers.pc);
                }
                let site = process.site(&walk, books, self.options.detailed);
                books.name_hash(stack.hash, site);
                self.tally.stacks += 1;
            }
        }
    }

    /// The probes have met calls that need not return in order.
    fn give_up_return_probes(&mut self) {
        let pids = self.running_pids();
        let Some(probes) = &mut self.probes else { return };
        let outcome = probes.probe_exits(&pids).map(|()| self.programs.decline_return_probes());
        let cause = "An allocator call began above an unfinished one, as on a signal stack, where a return probe \
                     could kill the target";
        match outcome {
            Err(error) => self.note(format!("{cause}. Such calls are counted as lost events: {error:#}.")),
            Ok(()) if self.lost_events() > 0 => {
                self.note(format!("{cause}. Such calls count as lost events until other probes took over."))
            }
            Ok(()) => {}
        }
    }

    /// Adds a sentence to the report, once, and shows it to whoever watches the status.
    pub fn note(&mut self, note: String) {
        self.status.send_if_modified(|status| {
            let note =
                if status.notes.len() < MOST_NOTES { note } else { "Further notes were left out.".into() };
            let is_new = !status.notes.contains(&note);
            status.notes.extend(is_new.then_some(note));
            is_new
        });
    }

    fn tick(&mut self, is_idle: bool) {
        self.programs.flush_log();
        if self.tally.stopped_ns.is_some() {
            return;
        }
        let now_ns = monotonic_ns();
        let cost = self.meter.read(now_ns, self.programs.counters());
        if let Some(limit) = self.options.max_overhead.filter(|limit| cost > *limit) {
            let remedy =
                advice(f64::INFINITY, &self.options).map(|advice| format!(" {advice}")).unwrap_or_default();
            self.note(format!(
                "The trace ended early: it cost {cost:.1}% of a CPU, and --max-overhead allows {limit}%.{remedy}"
            ));
            self.stop(End::TooCostly);
        }
        if is_idle {
            self.tidy(now_ns);
        }
        if self.tally.read_back_at.is_none_or(|due| due <= Instant::now()) {
            self.read_back();
        }
        self.publish(cost);
    }

    pub fn publish(&mut self, cost: f64) {
        let (totals, lost_events, elapsed) = (self.totals(), self.lost_events(), self.elapsed());
        self.status.send_modify(|status| {
            (status.totals, status.lost_events, status.elapsed) = (totals, lost_events, elapsed);
            status.overhead_percent = cost;
            status.advice = advice(cost, &self.options);
        });
    }

    pub fn elapsed(&self) -> Duration {
        let until_ns = self.tally.stopped_ns.unwrap_or_else(monotonic_ns);
        Duration::from_nanos(until_ns.saturating_sub(self.ledger.settings.origin_ns))
    }

    pub fn lost_events(&self) -> u64 {
        self.programs.switches.lost_events().load(Relaxed) + self.tally.orphan_calls
            - self.tally.forgiven_losses
    }

    pub fn running_pids(&self) -> Vec<u32> {
        self.processes.keys().copied().collect()
    }

    /// Ends the recording at one instant for every probe, then starts to take them out.
    pub fn stop(&mut self, reason: End) {
        if self.tally.stopped_ns.is_some() {
            return;
        }
        self.programs.switches.recording().store(recording::NOTHING, Relaxed);
        self.tally.stopped_ns = Some(monotonic_ns());
        self.programs.unwatch();
        self.read_back();
        if let Some(probes) = &mut self.probes {
            self.tally.placements = probes.describe();
            probes.remove(|_| true);
        }
        self.publish(0.0);
        self.status.send_modify(|status| status.ended = Some(reason));
    }

    /// Stops recording allocations. Frees are still followed.
    pub fn pause(&mut self) {
        if self.tally.stopped_ns.is_some() || self.tally.paused_since_ns.is_some() {
            return;
        }
        self.programs.switches.recording().store(recording::FREES, Relaxed);
        self.tally.paused_since_ns = Some(monotonic_ns());
        if let Some(probes) = &mut self.probes {
            probes.pause();
            probes.detacher.wait();
        }
        self.status.send_modify(|status| status.paused = true);
    }

    pub fn resume(&mut self) -> Result<()> {
        anyhow::ensure!(self.tally.stopped_ns.is_none(), "the trace has ended");
        let Some(since_ns) = self.tally.paused_since_ns else { return Ok(()) };
        let pids = self.running_pids();
        self.probes.as_mut().map_or(Ok(()), |probes| probes.resume(&pids))?;
        self.programs.switches.generation().fetch_add(1, Relaxed);
        self.programs.switches.recording().store(recording::ALL, Relaxed);
        self.tally.on_since_ns = monotonic_ns();
        self.tally.paused_ns += self.tally.on_since_ns - since_ns;
        self.tally.paused_since_ns = None;
        self.status.send_modify(|status| status.paused = false);
        Ok(())
    }

    /// Forgets every figure, and starts the clock again.
    pub fn reset(&mut self) {
        self.ledger.books.values_mut().for_each(|books| books.reset());
        self.ledger.timeline = Default::default();
        self.exited = Exited::default();
        self.tally.forgiven_losses += self.lost_events();
        self.start_clock();
        self.publish(0.0);
    }

    pub fn start_clock(&mut self) {
        let now_ns = monotonic_ns();
        self.ledger.settings.origin_ns = now_ns;
        self.tally.started_unix_ms =
            std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64);
        (self.tally.on_since_ns, self.tally.paused_ns) = (now_ns, 0);
        self.tally.paused_since_ns = self.tally.paused_since_ns.map(|_| now_ns);
        self.meter.restart(now_ns, self.programs.counters());
    }
}
