//! Joins a trace with its targets' resident memory, at its start and at each profile.

use std::time::Duration;

use heaptrace_heap::inspect::{self, Reader, Reading, Readings};
use heaptrace_profile::Profile;

use super::{Scope, Target};

/// The second runs beside the naming of frames.
const LIMIT_AT_START: Duration = Duration::from_millis(600);
const LIMIT_AT_REPORT: Duration = Duration::from_millis(900);

#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    /// The kernel's figures, which cost next to nothing.
    Totals,
    /// Also what malloc has in use and holds free, which takes a walk over its arenas.
    Arenas,
}

impl Detail {
    fn start_reading(self, pids: impl IntoIterator<Item = u32>, limit: Duration) -> Reader {
        match self {
            Self::Totals => Reader::of_kernel(pids),
            Self::Arenas => Reader::start(pids, limit),
        }
    }
}

/// The targets' resident memory when the figures began.
#[derive(Clone, Default)]
pub(super) struct Start(Readings);

impl Start {
    /// Take it once the probes are in: growth from before would pass for growth that no site explains.
    pub fn read(scope: &Scope, targets: &[Target], detail: Detail) -> Self {
        match scope {
            Scope::Processes(_) => {
                Self(detail.start_reading(targets.iter().map(|it| it.pid), LIMIT_AT_START).finish())
            }
            Scope::Launched { pid, .. } => Self([(*pid, Reading::nothing())].into()),
            Scope::Host { .. } => Self::default(),
        }
    }

    pub fn renew(&mut self) {
        self.0 = Reader::of_kernel(self.0.keys().copied()).finish();
    }

    /// Adds the change in each target that still runs, which is read while `profile` is made.
    pub async fn join(
        &self,
        detail: Detail,
        profile: impl Future<Output = anyhow::Result<Profile>>,
    ) -> anyhow::Result<Profile> {
        let reading = detail.start_reading(self.0.keys().copied(), LIMIT_AT_REPORT);
        let mut profile = profile.await?;
        // The pid of one that has exited may be another's by now.
        let runs = |pid: &u32| profile.processes.iter().any(|process| process.pid == *pid && !process.exited);
        let mut end = reading.finish();
        end.retain(|pid, _| runs(pid));
        inspect::join(&mut profile, &self.0, &end);
        Ok(profile)
    }
}
