//! Follows a target across its restarts, with one watch for each run, and keeps the report that says most.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use heaptrace_profile::Profile;
use heaptrace_report::verdict;
use heaptrace_trace::tracer::Tracer;

use super::variables::Variables;
use super::watch::{Progress, Watch};
use crate::args::target::Target;
use crate::say;
use crate::serve::gauges::{Gauges, SharedPage};

/// A service that has ended is looked for this often at most. What has just started may also still be loading.
const RESTART_POLL: Duration = Duration::from_millis(500);

pub enum Event {
    Checkpoint,
    Ended,
    Started(Target),
}

pub struct Follower {
    target: Target,
    fast: bool,
    /// `None` between two runs.
    watch: Option<Watch>,
    /// Of the runs that are over: the last that was killed for memory, or else the one that grew most.
    best: Option<Profile>,
    restarts: u64,
    page: Option<SharedPage>,
    is_rewritten: bool,
}

impl Follower {
    /// With `is_rewritten`, [`Self::handle`] gives reports along the way.
    pub async fn start(
        target: Target,
        fast: bool,
        variables: Variables,
        page: Option<SharedPage>,
        is_rewritten: bool,
    ) -> Result<Self> {
        let watch =
            Some(Watch::start(target.clone(), fast, variables, is_rewritten || page.is_some()).await?);
        let follower = Self { target, fast, watch, best: None, restarts: 0, page, is_rewritten };
        follower.publish();
        Ok(follower)
    }

    pub fn announcement(&self) -> String {
        self.watch.as_ref().map(Watch::announcement).unwrap_or_default()
    }

    fn publish(&self) {
        let Some(page) = &self.page else { return };
        let gauges = self.watch.as_ref().map(Watch::gauges).unwrap_or_default();
        page.set(&[Gauges {
            name: self.target.name().unwrap_or(gauges.name),
            restarts: Some(self.restarts),
            ..gauges
        }]);
    }

    /// It can be dropped at any time. `None` once the processes that were named have all ended.
    pub async fn next_event(&mut self) -> Option<Event> {
        let mut rest = RESTART_POLL;
        loop {
            if let Some(watch) = &mut self.watch {
                match watch.poll().await {
                    Progress::Goes => self.publish(),
                    Progress::Checkpoint => return Some(Event::Checkpoint),
                    Progress::Ended => return self.target.name().map(|_| Event::Ended),
                }
            } else {
                tokio::time::sleep(rest).await;
                let begun = Instant::now();
                if let Some(target) = self.target.restarted() {
                    return Some(Event::Started(target));
                }
                rest = RESTART_POLL.max(begun.elapsed() * 100);
            }
        }
    }

    /// Gives the report as it stands, if the file is to be rewritten.
    pub async fn handle(&mut self, event: Event) -> Result<Option<Profile>> {
        let mut current = None;
        match (event, &mut self.watch) {
            (Event::Checkpoint, Some(watch)) if self.is_rewritten => {
                current = Some(watch.report_so_far().await?)
            }
            (Event::Ended, Some(watch)) => {
                let profile = watch.conclude().await?;
                self.close().await?;
                let how =
                    heaptrace_report::ending::urgent(&profile).unwrap_or("Its processes have ended.".into());
                say(&format!(
                    "{} Waiting for the service to start again.",
                    heaptrace_profile::text::printable(&how)
                ));
                self.best = self.best_with(Some(profile));
            }
            (Event::Started(target), _) => {
                let variables =
                    crate::progress::showing(|progress| Variables::start(&target.pids(), None, progress))?;
                // It may end again before it can be read.
                match Watch::start(target, self.fast, variables, self.is_rewritten || self.page.is_some())
                    .await
                {
                    Ok(watch) => (self.watch, self.restarts) = (Some(watch), self.restarts + 1),
                    Err(error) => {
                        say(&format!("heaptrace: {error:#}"));
                        return Ok(None);
                    }
                }
                say(&format!("Tracing {} It has started again.", self.announcement()));
            }
            _ => {}
        }
        self.publish();
        Ok(self.is_rewritten.then(|| self.report(current)).flatten())
    }

    fn best_with(&self, latest: Option<Profile>) -> Option<Profile> {
        let weight = |profile: &Profile| {
            let group = profile.verdict.as_ref().and_then(|it| it.service.cgroup.as_ref());
            let grown = group.map(|it| it.end.needed_bytes().saturating_sub(it.start.needed_bytes()));
            let was_killed = profile.endings.iter().any(|it| it.out_of_memory);
            if was_killed {
                u64::MAX
            } else {
                grown.or(profile.memory.as_ref().map(|it| it.growth())).unwrap_or(0)
            }
        };
        self.best.clone().into_iter().chain(latest).max_by_key(weight)
    }

    fn report(&self, current: Option<Profile>) -> Option<Profile> {
        let begun = current.as_ref().map(|it| it.method.capture.started_unix_ms);
        let mut profile = self.best_with(current)?;
        let is_latest = begun == Some(profile.method.capture.started_unix_ms);
        verdict::add_restarts(&mut profile, self.restarts, is_latest);
        Some(profile)
    }

    pub async fn conclude(&mut self) -> Result<Profile> {
        let current = match &mut self.watch {
            Some(watch) => Some(watch.conclude().await?),
            None => None,
        };
        self.report(current).context("nothing was watched")
    }

    /// Waits for the probes to go.
    pub async fn close(&mut self) -> Result<()> {
        match self.watch.take() {
            Some(watch) => watch.traces.each(Tracer::close).await,
            None => Ok(()),
        }
    }
}
