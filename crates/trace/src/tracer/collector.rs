//! Moves a source's records into the recording, and answers requests between batches.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use heaptrace_os::own::clock::monotonic_ns;
use heaptrace_os::own::pace::Pace;
use heaptrace_os::resident::Monitor;
use heaptrace_profile::Note;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;

use super::overhead::Overhead;
use super::{End, Plan, Status, room};
use crate::recording::{Batch, Checks, MappedFile, Process, Recording, Unnamed};
use crate::source::drain::Message;
use crate::source::{Control, Source};

pub type Request = Box<dyn FnOnce(&mut Collector) + Send>;

const TICK: Duration = Duration::from_millis(200);
const PAGE_REST_FACTOR: u32 = 500;
const LONGEST_PAGE_REST: Duration = Duration::from_secs(10);

pub struct Collector {
    plan: Plan,
    source: Box<dyn Source>,
    pub recording: Recording,
    pub status: watch::Sender<Status>,
    monitor: Monitor,
    looks: Pace,
    /// When the pages are next checked at the latest, and how many bytes had been touched at the last check.
    page_check: (Instant, u64),
    overhead: Overhead,
}

impl Collector {
    pub fn new(plan: Plan, source: Box<dyn Source>, recording: Recording) -> Self {
        Self {
            plan,
            source,
            recording,
            status: watch::Sender::default(),
            monitor: Monitor::default(),
            looks: Pace::new(TICK / 2),
            page_check: (Instant::now(), 0),
            overhead: Overhead::default(),
        }
    }

    /// Starts to follow a process that is already running, unless `check` refuses it.
    pub fn adopt(&mut self, pid: u32, is_target: bool, check: impl Fn(&Process) -> Result<()>) -> Result<()> {
        // From here on the source reports its exit, so if it runs now, that cannot be missed.
        let Some(seed) = self.source.follow(pid)? else { return Ok(()) };
        let verdict = self.recording.adopt(pid, seed, is_target).and_then(check);
        verdict.inspect_err(|_| self.recording.reject(pid, &mut *self.source))
    }

    /// Starts to follow a child that has yet to run its command, and opens the files that it will map.
    pub fn expect(&mut self, pid: u32, command: &str, paths: &[PathBuf]) -> Result<Vec<Arc<MappedFile>>> {
        let seed = self.source.follow(pid)?.context("the command is traced already")?;
        self.recording.note_launch();
        Ok(self.recording.expect(pid, seed, command, paths))
    }

    /// Attaches, and starts to record.
    pub fn start(&mut self, expected: &[Arc<MappedFile>]) -> Result<()> {
        self.control(Control::Attach(expected))?;
        self.start_clock();
        self.control(Control::Start)
    }

    pub async fn run(mut self, mut messages: UnboundedReceiver<Message<Request>>) {
        let [mut ticks, mut cost_checks] = [TICK, TICK / 8].map(|period| {
            let mut interval = tokio::time::interval(period);
            interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
            interval
        });
        loop {
            let is_strict = self.plan.cost_limit.is_strict && !self.recording.stopwatch().is_stopped();
            tokio::select! {
                biased;
                _ = ticks.tick() => self.tick(messages.is_empty()),
                _ = cost_checks.tick(), if is_strict => {
                    self.check_cost(monotonic_ns());
                }
                message = messages.recv() => match message {
                    Some(Message::Batch(mut queued)) => self.take(&mut queued.batch),
                    Some(Message::Request(request)) => request(&mut self),
                    None => return,
                },
            }
        }
    }

    pub fn take(&mut self, batch: &mut Batch) {
        self.recording.take(batch, &mut *self.source);
        self.follow_up();
    }

    /// For after the recording has taken something in.
    fn follow_up(&mut self) {
        self.note([]);
        if self.recording.has_no_targets() {
            self.stop(End::TargetsExited);
        }
        self.check_room();
    }

    fn check_room(&mut self) {
        if let Some(left) = room::shortage(&self.plan, self.monitor.limit())
            && !self.recording.stopwatch().is_stopped()
        {
            self.note([Note::LowMemory(left)]);
            self.stop(End::LowMemory);
        }
    }

    fn control(&mut self, control: Control<'_>) -> Result<()> {
        self.source.control(control, self.recording.processes()).map(|caveats| self.note(caveats))
    }

    /// For the controls that no source refuses.
    fn tell(&mut self, control: Control<'_>) {
        let outcome = self.control(control);
        debug_assert!(outcome.is_ok());
    }

    /// Adds to the report's caveats, and shows every new one to whoever watches the status.
    pub fn note(&mut self, caveats: impl IntoIterator<Item = Note>) {
        self.recording.note(caveats);
        self.status.send_if_modified(|status| {
            let fresh = &self.recording.caveats()[status.notes.len()..];
            status.notes.extend_from_slice(fresh);
            !fresh.is_empty()
        });
    }

    /// Gives the recent cost, and ends the trace if that is too high.
    fn check_cost(&mut self, now_ns: u64) -> f64 {
        let cost = self.source.recent_cost(now_ns);
        if let Some(limit) = self.overhead.passed_limit(&self.plan.cost_limit, now_ns, cost) {
            let advice = self.plan.mode.advice(f64::INFINITY);
            self.note([Note::TooCostly {
                percent: format!("{cost:.1}"),
                limit: limit.to_string(),
                advice: advice.map(Into::into),
            }]);
            self.stop(End::TooCostly);
        }
        cost
    }

    pub fn tick(&mut self, is_idle: bool) {
        let now_ns = monotonic_ns();
        self.tell(Control::Tick { now_ns, is_idle });
        if self.recording.stopwatch().is_stopped() {
            return;
        }
        let cost = self.check_cost(now_ns);
        if self.looks.wait(Instant::now()).is_zero() {
            self.look(is_idle && self.are_pages_due());
        }
        if is_idle {
            self.recording.tidy(now_ns, self.source.report().may_have_lost, &mut *self.source);
            self.follow_up();
        }
        self.publish(cost);
    }

    /// A check takes long where the ledger has many pages. Without one, the peak can be too high by no more than has been
    /// touched since, so it can wait while that is a hundredth of the whole.
    fn are_pages_due(&self) -> bool {
        let (totals, (due, touched)) = (self.recording.totals(), self.page_check);
        Instant::now() >= due || totals.alloc_bytes.abs_diff(touched) > totals.live_bytes.unwrap_or(0) / 100
    }

    /// Reads what no record tells. The pages must wait until the ledger has caught up with their faults.
    fn look(&mut self, with_pages: bool) {
        let begun = Instant::now();
        self.looks.start_round(begun);
        let mut processes: Vec<_> =
            self.recording.processes().values().map(|it| (!it.is_target, it.pid)).collect();
        processes.sort_unstable();
        if processes.first().is_some_and(|(is_other, _)| !is_other) {
            self.monitor.sample(&processes.into_iter().map(|(_, pid)| pid).collect::<Vec<_>>());
        }
        if with_pages {
            let begun = Instant::now();
            self.recording.settle_pages(monotonic_ns());
            let rest = (begun.elapsed() * PAGE_REST_FACTOR).min(LONGEST_PAGE_REST);
            self.page_check = (Instant::now() + rest, self.recording.totals().alloc_bytes);
        }
        self.looks.charge(begun.elapsed());
    }

    fn publish(&mut self, cost: f64) {
        self.status.send_modify(|status| {
            (status.totals, status.elapsed) =
                (self.recording.totals(), self.recording.elapsed(monotonic_ns()));
            status.limit = self.monitor.limit();
            status.lost_events = self.recording.lost_events(self.source.lost_events());
            (status.overhead_percent, status.advice) = (cost, self.plan.mode.advice(cost));
        });
    }

    /// The status with every record so far counted.
    pub fn current_status(&mut self) -> Status {
        let cost = self.status.borrow().overhead_percent;
        self.publish(cost);
        self.status.borrow().clone()
    }

    pub fn summarize(&mut self, min_age: Duration, checks: &Checks) -> Unnamed {
        if self.recording.stopwatch().is_stopped() {
            self.recording.retire_missing(monotonic_ns(), &mut *self.source);
        }
        self.tell(Control::Verify);
        self.recording.settle_pages(monotonic_ns());
        self.recording.settle_peak(true);
        let advice = |percent| self.plan.mode.advice(percent);
        let mut unnamed =
            self.recording.summarize(min_age, checks, monotonic_ns(), self.source.report(), advice);
        self.monitor.describe(&mut unnamed.profile);
        unnamed
    }

    /// Gives the notes that a report would have.
    pub fn drop_tap(&mut self) -> Vec<Note> {
        self.recording.drop_tap(monotonic_ns(), self.source.report())
    }

    /// Ends the recording at one instant for every probe, then starts to take them out.
    pub fn stop(&mut self, reason: End) {
        if self.recording.stopwatch().is_stopped() {
            return;
        }
        self.look(true);
        self.recording.look_for_missing(self.source.report().may_have_lost);
        self.recording.stopwatch().stop(monotonic_ns());
        self.tell(Control::Stop);
        self.publish(0.0);
        self.status.send_modify(|status| status.ended = Some(reason));
    }

    /// Waits until every probe is out.
    pub fn close(&mut self) {
        self.tell(Control::Close);
    }

    /// Stops recording allocations. Frees are still followed.
    pub fn pause(&mut self) {
        let stopwatch = self.recording.stopwatch();
        if !stopwatch.is_stopped() && !stopwatch.is_paused() {
            stopwatch.pause(monotonic_ns());
            self.tell(Control::Pause);
            self.status.send_modify(|status| status.paused = true);
        }
    }

    pub fn resume(&mut self) -> Result<()> {
        ensure!(!self.recording.stopwatch().is_stopped(), "the trace has ended");
        if self.recording.stopwatch().is_paused() {
            self.control(Control::Resume)?;
            self.recording.stopwatch().resume(monotonic_ns());
            self.status.send_modify(|status| status.paused = false);
        }
        Ok(())
    }

    /// Forgets every figure, and starts the clock again.
    pub fn reset(&mut self) {
        self.recording.clear(self.source.lost_events());
        self.start_clock();
        self.publish(0.0);
    }

    fn start_clock(&mut self) {
        let now_ns = monotonic_ns();
        self.recording
            .start(now_ns, std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64));
        self.monitor.start_history();
        self.tell(Control::RestartMeter { now_ns });
    }
}
