//! What a service holds beyond the resident memory of its processes: its cgroup's charge, its sockets and its children.

mod charge;
mod files;
mod rank;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::charge::{Charge, Estimates, Figures, KernelPart};
pub use self::files::Files;
pub use self::rank::{Ranking, Summary};
use crate::{Kind, MemoryHistory};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Service {
    /// Of the unit, container or cgroup that was asked about. `None` if processes were.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cgroup: Option<Cgroup>,
    /// By process, most bytes first.
    pub sockets: Vec<Sockets>,
    /// The queues and objects of all its sockets and pipes, at the start and at the end.
    pub socket_bytes: [u64; 2],
    /// By program, like the next by the name of the thread. Those that gained most come first.
    pub processes: Vec<Population>,
    pub threads: Vec<Population>,
    /// How often it started again during the watch.
    pub restarts: u64,
    /// What could not be read in full.
    pub incomplete: Vec<Incomplete>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cgroup {
    pub path: String,
    pub version: u8,
    pub start: Charge,
    pub end: Charge,
    pub history: MemoryHistory,
    /// What is behind those two parts. Entries do not overlap.
    pub page_cache: Vec<Files>,
    pub tmpfs: Vec<Files>,
    /// The processes that wrote most and read most from disks, with the bytes. Children that have ended count for their parent.
    pub writer: Option<(Owner, u64)>,
    pub reader: Option<(Owner, u64)>,
    /// The process with the largest page tables, and their bytes.
    pub page_tables: Option<(Owner, u64)>,
}

impl Cgroup {
    pub fn of(&self, kind: Kind) -> [u64; 2] {
        [&self.start, &self.end].map(|it| it.of(kind))
    }

    pub fn total(&self) -> [u64; 2] {
        [self.start.bytes, self.end.bytes]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Owner {
    pub pid: u32,
    pub name: String,
}

/// The sockets and pipes of one process. One that several have open counts for the first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sockets {
    #[serde(flatten)]
    pub owner: Owner,
    /// At the start and at the end, like the next.
    pub count: [u64; 2],
    /// An estimate.
    pub bytes: [u64; 2],
    /// At the end, by protocol and state, as in `TCP CLOSE_WAIT` or `pipe`.
    pub states: BTreeMap<String, Queues>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Queues {
    pub count: u64,
    /// It has arrived, and the process has not read it.
    pub unread_bytes: u64,
    /// It was written, and the other end has not taken it.
    pub unsent_bytes: u64,
}

/// The processes of one program that have parents of one name, or the threads of one name in one process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Population {
    pub name: String,
    /// The parent of most of them. `None` if that is outside the service.
    pub started_by: Option<Owner>,
    /// At the start and at the end, like the next.
    pub count: [u64; 2],
    /// The anonymous memory of the processes, with a shared page counted for each.
    pub bytes: [u64; 2],
    /// Those that have ended, and wait for their parent.
    pub zombies: u64,
}

impl Population {
    pub fn gain(&self) -> u64 {
        growth(self.count)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "what", rename_all = "snake_case")]
pub enum Incomplete {
    /// The search for the files of this kind ended after so many.
    Files { kind: Kind, seen: u64 },
    /// Directories that heaptrace may not list.
    Directories { count: u64 },
    /// Processes whose descriptors may not be listed.
    Descriptors { processes: u64 },
    /// There were too many descriptors to look at each, so the figures of sockets are scaled up.
    SampledDescriptors,
    /// There was no time for the whole table of sockets.
    SocketStates,
    /// The queues of pipes and Unix sockets may not be read.
    Queues,
    /// The service has no memory cgroup that heaptrace can see.
    Cgroup,
}

/// Zero if it shrank.
pub fn growth([start, end]: [u64; 2]) -> u64 {
    end.saturating_sub(start)
}
