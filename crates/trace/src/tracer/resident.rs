//! Joins a trace with its targets' resident memory, at its start and at each profile.

use std::time::Duration;

pub use heaptrace_os::resident::Detail;
use heaptrace_os::resident::{self, Reader};
use heaptrace_profile::Profile;
use heaptrace_profile::reading::{Reading, Readings};

use super::{Scope, Target};

/// The second runs beside the naming of frames.
const LIMIT_AT_START: Duration = Duration::from_millis(600);
const LIMIT_AT_REPORT: Duration = Duration::from_millis(900);

/// The targets' resident memory when the figures began.
#[derive(Clone, Default)]
pub(super) struct Start(Readings);

impl Start {
    /// Take it once the probes are in: growth from before would pass for growth that no site explains.
    pub fn read(scope: &Scope, targets: &[Target], detail: Detail) -> Self {
        match scope {
            Scope::Processes(_) => {
                Self(Reader::start(targets.iter().map(|it| it.pid), detail, LIMIT_AT_START).finish())
            }
            Scope::Launched { pid, .. } => Self([(*pid, Reading::nothing())].into()),
            Scope::Host { .. } => Self::default(),
        }
    }

    pub fn renew(&mut self) {
        self.0 = Reader::start(self.0.keys().copied(), Detail::Totals, Duration::ZERO).finish();
    }

    /// Adds the change in each target that still runs, which is read while `profile` is made.
    pub async fn join(
        &self,
        detail: Detail,
        profile: impl Future<Output = anyhow::Result<Profile>>,
    ) -> anyhow::Result<Profile> {
        let reading = Reader::start(self.0.keys().copied(), detail, LIMIT_AT_REPORT);
        let mut profile = profile.await?;
        // The pid of one that has exited may be another's by now.
        let runs = |pid: &u32| profile.processes.iter().any(|process| process.pid == *pid && !process.exited);
        let mut end = reading.finish();
        end.retain(|pid, _| runs(pid));
        resident::join(&mut profile, &self.0, &end);
        Ok(profile)
    }
}
