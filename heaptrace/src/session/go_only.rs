//! A trace of Go processes that needs no probe: their runtime has done the recording.

use std::process::ExitCode;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Result;
use heaptrace_os::process::Status;
use heaptrace_os::procfs::Proc;
use heaptrace_profile::{GapKind, Note, Process, Profile, Totals, units};
use heaptrace_report::budget::Judgement;
use heaptrace_trace::tracer::{Mode, Plan};

use super::signals::Signals;
use crate::go::GoHeaps;
use crate::reports::output::Output;
use crate::say;

const POLL: Duration = Duration::from_millis(200);

pub struct GoOnly<'a> {
    pub heaps: GoHeaps,
    pub pids: &'a [u32],
    pub plan: &'a Plan,
    /// Why their calls of malloc are not traced, if they can make any.
    pub obstacle: Option<anyhow::Error>,
    pub holder_time: Duration,
}

impl GoOnly<'_> {
    /// With no `duration` and no `interval` it reports at once, unless it has only just turned the sampling on.
    pub async fn run(
        mut self,
        duration: Option<Duration>,
        interval: Option<Duration>,
        mut output: Output,
    ) -> Result<(Judgement, Result<ExitCode>)> {
        let (mut signals, began) = (Signals::take(None)?, Instant::now());
        if self.plan.mode.is_gated() {
            self.heaps.turn_on();
        }
        let waits = duration.is_some() || interval.is_some() || self.heaps.has_turned_on();
        let until = match duration {
            Some(duration) => format!(" The report comes in {}.", units::duration(duration)),
            None if waits => " Press Ctrl-C for the report.".into(),
            None => String::new(),
        };
        let pids = Vec::from_iter(self.pids.iter().map(u32::to_string)).join(", ");
        let turned_on =
            if self.heaps.has_turned_on() { " Its sampling is on until the trace ends." } else { "" };
        say(&format!("Tracing pid {pids} by the samples of Go's runtime, with no probes.{turned_on}{until}"));
        let (mut due, mut previous, mut is_cut_short) = (interval, None, false);
        while waits
            && duration.is_none_or(|it| began.elapsed() < it)
            && self.pids.iter().any(|pid| Proc::live(*pid).is_some())
        {
            let rest = duration.map_or(POLL, |it| it.saturating_sub(began.elapsed()).min(POLL));
            if tokio::time::timeout(rest, signals.interrupted()).await.is_ok() {
                is_cut_short = duration.is_some();
                break;
            }
            if due.is_some_and(|due| began.elapsed() >= due) {
                let mut profile = self.profile(began.elapsed());
                profile.suppress(&output.suppressions);
                output.report(&profile, previous.as_ref())?;
                (previous, due) = (Some(profile), interval.map(|it| began.elapsed() + it));
            }
        }
        let mut profile = self.profile(if waits { began.elapsed() } else { Duration::ZERO });
        anyhow::ensure!(
            profile.processes.iter().any(|it| !it.exited),
            "process {pids} has exited, and its samples are gone with it; --interval reports as it goes"
        );
        if is_cut_short {
            profile.add_gap(GapKind::CutShort);
        }
        drop(self.heaps);
        Ok((
            output.judge(&mut profile),
            output.report(&profile, previous.as_ref()).map(|()| ExitCode::SUCCESS),
        ))
    }

    fn profile(&mut self, elapsed: Duration) -> Profile {
        let mut profile = Profile::new(self.plan.mode.tracks_frees());
        let (totals, capture) = (Totals::zero(profile.method.tracked_frees), &mut profile.method.capture);
        let started = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(elapsed);
        (capture.started_unix_ms, capture.duration_ms) =
            (started.as_millis() as u64, elapsed.as_millis() as u64);
        capture.stack_depth = self.plan.stack_depth;
        if let Mode::Calls { sizes, .. } = self.plan.mode {
            (capture.min_size, capture.max_size) = (sizes.min, sizes.max);
        }
        for &pid in self.pids {
            let (name, command) =
                (Status::read(pid).map(|it| it.name), Proc::live(pid).map(|it| it.command_line()));
            let (name, exited) = (name.unwrap_or_default(), command.is_none());
            let command = command.flatten().unwrap_or_default();
            profile.processes.push(Process { pid, name, command, exited, totals, ..Process::default() });
        }
        profile.notes.extend(self.obstacle.iter().map(|error| Note::MallocNotTraced(format!("{error:#}"))));
        self.heaps.add_to_trace(&mut profile, self.holder_time);
        profile
    }
}
