//! A running trace.
//!
//! The drain thread empties a source's feed, the collector moves the records into the recording, and a
//! [`Tracer`] is a handle through which any task can ask for a profile.

mod collector;
mod examine;
mod leaks;
mod overhead;
mod plan;
mod resident;
mod room;
mod source;
mod start;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use heaptrace_binary::symbols::Symbolizer;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::{Ending, MemoryLimit, Note, Profile, Suppressions, Totals};
use tokio::sync::{oneshot, watch};

use self::collector::{Collector, Request};
pub use self::examine::examine;
pub use self::leaks::ExitWatch;
pub use self::overhead::CostLimit;
pub use self::plan::{CallSource, Children, DEFAULT_SAMPLING, Mode, Plan, Record, Running, Scope, Sizes};
pub use self::resident::Detail;
pub use self::source::open_cgroup;
pub use self::start::find;
pub use crate::probe::allocator::Pool;
pub use crate::probe::{PoolFunction, ReturnProbe};
use crate::recording::Checks;
use crate::source::OffSwitch;
pub use crate::source::bpf::host::Unavailable;
use crate::source::drain::Drain;

/// Why a trace ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Asked,
    TargetsExited,
    /// It passed its [`CostLimit`].
    TooCostly,
    /// heaptrace or its targets came near a limit on memory.
    LowMemory,
}

/// The state of a trace, renewed five times a second.
#[derive(Clone, Debug, Default)]
pub struct Status {
    pub elapsed: Duration,
    pub totals: Totals,
    pub lost_events: u64,
    /// The recent cost, as a share of one CPU.
    pub overhead_percent: f64,
    /// Names a cheaper mode, when that cost is high.
    pub advice: Option<&'static str>,
    pub paused: bool,
    pub ended: Option<End>,
    /// Things that the user should know, in the order in which they arose. The list only grows.
    pub notes: Vec<Note>,
    pub limit: Option<MemoryLimit>,
}

/// A process that a trace was asked for.
#[derive(Clone, Debug)]
pub struct Target {
    pub pid: u32,
    pub name: String,
    pub allocators: Vec<&'static str>,
}

/// The trace ends when the last clone is dropped. Call [`Tracer::close`] to wait for that.
#[derive(Clone)]
pub struct Tracer(Arc<Inner>);

struct Inner {
    drain: Drain<Request>,
    off_switch: OffSwitch,
    status: watch::Receiver<Status>,
    symbolizer: Arc<Mutex<Symbolizer>>,
    resident: Mutex<resident::Start>,
    plan: Plan,
    targets: Vec<Target>,
    rejected: Vec<String>,
}

impl Tracer {
    fn resident(&self) -> MutexGuard<'_, resident::Start> {
        self.0.resident.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Drops the tap once it has seen every call so far, and gives the notes that a report would have.
    pub async fn drop_tap(&self) -> Result<Vec<Note>> {
        self.ask(Collector::drop_tap).await
    }

    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// Empty for a system-wide trace.
    pub fn targets(&self) -> &[Target] {
        &self.0.targets
    }

    /// For each process that was asked for and is left out, the reason.
    pub fn rejected(&self) -> &[String] {
        &self.0.rejected
    }

    pub fn status(&self) -> watch::Receiver<Status> {
        self.0.status.clone()
    }

    /// The status with every call made so far counted.
    pub async fn current_status(&self) -> Result<Status> {
        self.ask(Collector::current_status).await
    }

    /// Runs `job` in the collector, once it has seen every call made so far.
    async fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Collector) -> T + Send + 'static,
    ) -> Result<T> {
        self.request(job).await.context("the collector has failed")
    }

    fn request<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Collector) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        self.0.drain.request(Box::new(move |collector| drop(reply.send(job(collector)))));
        answer
    }

    /// Everything so far, unranked. Blocks younger than `min_age` do not count as live.
    pub async fn profile_with(&self, min_age: Duration, detail: Detail) -> Result<Profile> {
        self.checked_profile(min_age, detail, Checks::default()).await
    }

    /// The same, with further checks.
    pub async fn checked_profile(
        &self,
        min_age: Duration,
        detail: Detail,
        checks: Checks,
    ) -> Result<Profile> {
        let (start, checks) =
            (self.resident().clone(), Checks { resident: !matches!(detail, Detail::Totals), ..checks });
        start.join(detail, self.traced_profile(min_age, checks)).await
    }

    /// With no resident memory beside it.
    pub async fn traced_profile(&self, min_age: Duration, checks: Checks) -> Result<Profile> {
        let unnamed = self.ask(move |collector| collector.summarize(min_age, &checks)).await?;
        let symbolizer = self.0.symbolizer.clone();
        let name = move || unnamed.name(&mut symbolizer.lock().unwrap_or_else(PoisonError::into_inner));
        Ok(tokio::task::spawn_blocking(name).await?)
    }

    /// How the targets that are gone have ended.
    pub async fn endings(&self) -> Result<Vec<Ending>> {
        self.ask(|collector| collector.recording.endings().to_vec()).await
    }

    /// Every running process of the trace.
    pub async fn followed(&self) -> Result<Vec<u32>> {
        self.ask(|collector| collector.recording.processes().keys().copied().collect()).await
    }

    /// Takes out the probes that only allocate. Frees are still followed, so no freed block looks live.
    pub async fn pause(&self) -> Result<()> {
        self.ask(Collector::pause).await
    }

    pub async fn resume(&self) -> Result<()> {
        self.ask(Collector::resume).await?
    }

    /// Clears every figure.
    pub async fn reset(&self) -> Result<()> {
        self.resident().renew();
        self.ask(Collector::reset).await
    }

    /// Waits until the trace has ended, for any reason.
    pub async fn ended(&self) -> End {
        self.status()
            .wait_for(|status| status.ended.is_some())
            .await
            .ok()
            .and_then(|status| status.ended)
            .unwrap_or(End::Asked)
    }

    /// Has the profile say that the trace ended before its time, unless it has ended by itself.
    pub fn cut_short(&self) {
        if self.0.status.borrow().ended.is_none() {
            drop(self.request(|collector| collector.recording.cut_short()));
        }
    }

    /// The same if a launched command still runs. The collector may be behind, so the targets are looked at now.
    fn note_what_outlasts(&self) {
        let runs = self.targets().iter().any(|target| Proc::live(target.pid).is_some());
        drop(self.request(move |collector| collector.recording.note_what_outlasts(runs)));
    }

    /// From now on the collector also keeps the peak without the stacks that match.
    pub async fn leave_out_of_peak(&self, rules: Suppressions) -> Result<()> {
        self.ask(|collector| collector.recording.leave_out_of_peak(rules)).await
    }

    /// Ends the recording at once, and starts to detach. Profiles can still be had.
    pub async fn stop(&self) -> Result<()> {
        self.note_what_outlasts();
        (self.0.off_switch)();
        self.ask(|collector| collector.stop(End::Asked)).await?;
        self.0.drain.close();
        Ok(())
    }

    /// Stops, and waits until every probe is out.
    pub async fn close(&self) -> Result<()> {
        self.stop().await?;
        self.ask(Collector::close).await
    }
}
