//! Renders what is served. It is done for one client at a time, from a profile that they share, so
//! neither their number nor their leaving early adds work.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use axum::body::Bytes;
use foldhash::HashMap;
use heaptrace_os::own::pace::Pace;
use heaptrace_profile::{Baseline, Profile, Selection, Totals};
use heaptrace_report::{ReportOptions, pprof};
use heaptrace_trace::tracer::{Detail, Status, Tracer};
use tokio::sync::Mutex;

use super::addresses::Disguise;
use super::metrics;

const SHORTEST_REUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Kind {
    Metrics,
    Pprof,
    /// The same, within the limits of continuous profilers.
    FittedPprof,
}

pub struct Page {
    pub body: Bytes,
    pub age: Duration,
}

#[derive(Clone)]
pub struct Pages(Arc<Mutex<PageCache>>);

impl Pages {
    pub fn new(tracer: Tracer, options: ReportOptions) -> Self {
        let (pace, disguise) = (Pace::new(SHORTEST_REUSE), Disguise::default());
        Self(Arc::new(Mutex::new(PageCache { tracer, options, pace, disguise, latest: None, taken: 0 })))
    }

    pub async fn get(self, kind: Kind) -> Result<Page> {
        let mut cache = self.0.lock_owned().await;
        // The task goes on if the client leaves.
        tokio::spawn(async move { cache.page(kind).await }).await?
    }
}

struct Snapshot {
    profile: Arc<Profile>,
    status: Status,
    taken_at: Instant,
    wall_time: SystemTime,
    /// By kind, once asked for.
    bodies: [Option<Bytes>; 3],
}

struct PageCache {
    tracer: Tracer,
    options: ReportOptions,
    pace: Pace,
    disguise: Disguise,
    latest: Option<Snapshot>,
    taken: u64,
}

impl PageCache {
    async fn page(&mut self, kind: Kind) -> Result<Page> {
        let start = Instant::now();
        let snapshot = match self.latest.take().filter(|_| !self.pace.wait(start).is_zero()) {
            Some(snapshot) => snapshot,
            None => self.take_snapshot(start).await?,
        };
        let snapshot = self.latest.insert(snapshot);
        let body = match &snapshot.bodies[kind as usize] {
            Some(body) => body.clone(),
            None => {
                let (profile, status, wall_time, taken) =
                    (snapshot.profile.clone(), snapshot.status.clone(), snapshot.wall_time, self.taken);
                let selection = Selection { wrappers: self.options.wrappers.clone(), ..Selection::default() };
                let render = move || match kind {
                    Kind::Metrics => Ok(metrics::render(&profile, selection, &status, taken).into_bytes()),
                    Kind::Pprof | Kind::FittedPprof => {
                        let (shown, mut body) = (selection.select(&profile, Baseline::None), Vec::new());
                        let fit = matches!(kind, Kind::FittedPprof);
                        pprof::served::write(shown, wall_time, fit, &mut body).map(|()| body)
                    }
                };
                let body = tokio::task::spawn_blocking(render).await??;
                self.pace.charge(start.elapsed());
                snapshot.bodies[kind as usize].insert(body.into()).clone()
            }
        };
        Ok(Page { body, age: snapshot.taken_at.elapsed() })
    }

    async fn take_snapshot(&mut self, now: Instant) -> Result<Snapshot> {
        self.pace.start_round(now);
        self.taken += 1;
        let wall_time = SystemTime::now();
        let mut profile = self.tracer.profile_with(self.options.min_age(), Detail::Totals).await?;
        release_exited(&mut profile);
        self.disguise.apply(&mut profile);
        let status = self.tracer.status().borrow().clone();
        Ok(Snapshot {
            profile: Arc::new(profile),
            status,
            taken_at: now,
            wall_time,
            bodies: Default::default(),
        })
    }
}

/// A report shows what a process still held when it exited, since that is what it leaked. A monitor
/// asks what is in use now.
fn release_exited(profile: &mut Profile) {
    let release = |totals: &mut Totals| {
        (totals.live_count, totals.live_bytes) =
            (totals.live_count.and(Some(0)), totals.live_bytes.and(Some(0)));
    };
    let (mut running, mut totals) = (HashMap::default(), Totals::zero(profile.method.tracked_frees));
    for process in &mut profile.processes {
        if process.exited {
            release(&mut process.totals);
        } else {
            running.insert(process.pid, process.totals.alloc_count);
        }
        totals.absorb(&process.totals);
    }
    profile.totals = totals.into();
    // A pid can be reused. The running process's sites come first, and add up to its totals.
    for site in &mut profile.sites {
        match running.get_mut(&site.pid) {
            Some(calls @ 1..) => *calls = calls.saturating_sub(site.totals.alloc_count),
            _ => release(&mut site.totals),
        }
    }
}

#[cfg(test)]
mod tests {
    use heaptrace_profile::Process;
    use heaptrace_profile::testing::{profile, site};

    use super::*;

    #[test]
    fn an_exited_process_holds_nothing_even_if_its_pid_runs_again() {
        let (mut now, earlier) = (profile([site(1, "a:1"), site(2, "b:2")]), profile([site(4, "a:1")]));
        now.processes.push(Process { exited: true, ..earlier.processes[0].clone() });
        now.sites.extend(earlier.sites);
        release_exited(&mut now);
        let live: Vec<_> = now.sites.iter().map(|site| site.totals.live_count).collect();
        assert_eq!(live, [Some(1), Some(2), Some(0)]);
        assert_eq!((now.totals.live_count, now.totals.alloc_count), (Some(3), 10));
    }
}
