//! Joins a trace with its targets' resident memory, at its start and at each profile.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Scope;
use crate::caveat::Caveat;
use crate::profile::{Heaps, Profile, Resident, ResidentChange};
use crate::ptmalloc::{Reading, ResidentReader};

/// The second runs beside the naming of frames.
const LIMIT_AT_START: Duration = Duration::from_millis(600);
const LIMIT_AT_REPORT: Duration = Duration::from_millis(900);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    /// The kernel's figures, which cost next to nothing.
    Totals,
    /// Also what glibc's malloc has in use and holds free, which takes a walk over its arenas.
    Arenas,
}

impl Detail {
    fn start_reading(self, pids: impl IntoIterator<Item = u32>, limit: Duration) -> ResidentReader {
        match self {
            Self::Totals => ResidentReader::of_kernel(pids),
            Self::Arenas => ResidentReader::start(pids, limit),
        }
    }
}

/// The targets' resident memory when the figures began.
#[derive(Clone, Default)]
pub(super) struct Start(BTreeMap<u32, Reading>);

impl Start {
    /// Take it once the probes are in: growth from before would pass for growth that no site explains.
    pub fn read(scope: &Scope, detail: Detail) -> Self {
        match scope {
            Scope::Processes(pids) => {
                // A thread's id stands for its process.
                let pids = pids.iter().filter_map(|id| Some(super::find(*id).ok()?.pid));
                Self(detail.start_reading(pids, LIMIT_AT_START).finish())
            }
            Scope::Launched { pid, .. } => {
                Self([(*pid, Reading { resident: Resident::NOTHING, heaps: Some(Ok(Heaps::new())) })].into())
            }
            Scope::Host { .. } => Self::default(),
        }
    }

    pub fn renew(&mut self) {
        self.0 = ResidentReader::of_kernel(self.0.keys().copied()).finish();
    }

    /// Adds the change in each target that still runs, which is read while `profile` is made.
    pub async fn join(
        &self,
        detail: Detail,
        profile: impl Future<Output = anyhow::Result<Profile>>,
    ) -> anyhow::Result<Profile> {
        let reading = detail.start_reading(self.0.keys().copied(), LIMIT_AT_REPORT);
        let mut profile = profile.await?;
        for (pid, end) in reading.finish() {
            // The pid of one that has exited may be another's by now.
            let runs = profile.processes.iter().any(|process| process.pid == pid && !process.exited);
            let Some(start) = self.0.get(&pid).filter(|_| runs) else { continue };
            match start.heaps.as_ref().zip(end.heaps) {
                Some((Ok(start), Ok(end))) => profile.set_heaps(pid, start, &end),
                Some(_) => profile.notes.push(Caveat::HeapsNotMeasured { pid }.to_string()),
                None => {}
            }
            profile.resident.push(ResidentChange {
                pid,
                start: start.resident,
                end: end.resident,
                listed_live_bytes: None,
            });
        }
        Ok(profile)
    }
}
