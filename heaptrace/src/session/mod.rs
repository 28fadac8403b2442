//! What the commands that run a trace have in common: its start, its signals, its lines on stderr and its end.

pub mod fallback;
pub mod go_only;
pub mod leaks;
pub mod signals;
pub mod status_line;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use heaptrace_heap::arenas;
use heaptrace_os::process::launch::Launched;
use heaptrace_report::ending;
use heaptrace_trace::recording::Tap;
use heaptrace_trace::tracer::{Detail, Plan, Tracer};

use self::signals::Signals;
use crate::reports::output::Output;
pub use crate::runtime::block_on;
use crate::say;
use crate::serve::{Listener, Server};

/// How long a command may take to end after a signal, and still be traced to its end.
const GRACE: Duration = Duration::from_secs(1);

/// A trace in the foreground.
pub struct Session {
    server: Option<Server>,
    pub tracer: Tracer,
    pub signals: Signals,
}

impl Session {
    /// A `child` is held until [`Signals::release_command`]. With a `tap` there will be a log, and no report.
    pub fn start(plan: Plan, child: Option<Launched>, tap: Option<Box<dyn Tap>>) -> Result<Self> {
        let signals = Signals::take(child)?;
        let detail = if tap.is_some() { Detail::Totals } else { arenas::FULL };
        Ok(Self { server: None, tracer: Tracer::start_with(plan, detail, tap)?, signals })
    }

    /// Answers on the port of `--listen`, if there is one, and has the trace keep what the budget needs.
    pub async fn prepare_reports(&mut self, listener: Option<Listener>, output: &Output) -> Result<()> {
        if let Some(listener) = listener {
            say(&listener.announcement(&crate::serve::TRACE_PATHS));
            self.server = Some(listener.serve(&self.tracer, &output.options)?);
        }
        if output.budget.max_peak.is_some() && !output.suppressions.is_empty() {
            self.tracer.leave_out_of_peak(output.suppressions.clone()).await?;
        }
        Ok(())
    }

    /// Waits for the end of the trace. If `writing` ends first, this gives its result.
    pub async fn wait<T>(
        &mut self,
        duration: Option<Duration>,
        writing: impl Future<Output = T>,
    ) -> Option<T> {
        tokio::select! {
            biased;
            () = self.signals.interrupted() => {}
            () = tokio::time::sleep(duration.unwrap_or(Duration::MAX)) => return None,
            _ = self.tracer.ended() => return None,
            written = writing => return Some(written),
        }
        // A command gets a moment to act on the signal. Without one, a trace that had a duration is cut short.
        if self.tracer.plan().scope.launched_pid().is_none() && duration.is_some() {
            self.tracer.cut_short();
        }
        let _ = tokio::time::timeout(GRACE, self.signals.command_status()).await;
        None
    }

    /// Waits for the probes to go and for a launched command to end, even if the output failed.
    pub async fn conclude(self, what: &str, written: Result<()>) -> Result<ExitCode> {
        let Self { server, tracer, mut signals } = self;
        drop(server);
        let closed = tracer.close().await;
        if signals.command_is_running() {
            say(&format!("The {what} is over; waiting for the command to end."));
        }
        let status = signals.command_status().await;
        written.and(closed)?;
        if let Some(status) = status {
            return Ok(status.into());
        }
        // The report may go to a file, or be a log. A target would crash if the trace had harmed it.
        let endings = tracer.endings().await?;
        ending::deaths(&endings).iter().for_each(|line| say(line));
        Ok(u8::from(endings.iter().any(ending::is_crash) || !tracer.rejected().is_empty()).into())
    }
}
