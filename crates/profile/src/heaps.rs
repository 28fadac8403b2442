//! The resident memory that runtimes manage by themselves.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Profile;
use crate::Access;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Heap {
    Java,
    Metaspace,
    CodeCache,
    V8,
    Go,
    Python,
}

/// The resident bytes of each.
pub type Heaps = BTreeMap<Heap, u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HeapChange {
    pub pid: u32,
    pub heap: Heap,
    pub start_bytes: u64,
    pub end_bytes: u64,
}

impl Heap {
    /// Its row in a table, and its name in a sentence.
    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Java => ["Java heap", "the Java heap"],
            Self::Metaspace => ["Metaspace", "the JVM's metaspace"],
            Self::CodeCache => ["Code cache", "the JVM's code cache"],
            Self::V8 => ["V8's heap", "V8's heap"],
            Self::Go => ["Go's heap", "Go's heap"],
            Self::Python => ["Python's arenas", "Python's arenas of small objects"],
        }
    }

    pub fn label(self) -> &'static str {
        self.names()[0]
    }

    pub fn name(self) -> &'static str {
        self.names()[1]
    }

    /// What shows its contents, and what that does to the process. It goes after "see".
    pub fn tool(self, pid: u32) -> String {
        match self {
            Self::Java => {
                format!("jcmd {pid} GC.class_histogram, which pauses the JVM for a full collection")
            }
            Self::Metaspace => format!("jcmd {pid} VM.classloader_stats, which pauses the JVM"),
            Self::CodeCache => format!("jcmd {pid} Compiler.codecache, which may pause the JVM briefly"),
            Self::V8 => format!(
                "a heap snapshot: takeHeapSnapshot() in node inspect -p {pid}, which opens a debugging port (9229) \
                 until the process exits, pauses it, and can double its memory"
            ),
            Self::Go => "its heap profile, if it serves or writes one, with go tool pprof".into(),
            Self::Python => format!("heaptrace {}", pools_trace(pid)),
        }
    }

    /// The same as a next step, for a heap that was seen to grow by so many bytes.
    pub fn step(self, pid: u32, growth: u64, access: &Access) -> String {
        let purpose = format!("See what fills {}", self.name());
        match self {
            Self::Python => {
                // At the default rate, a trace of the same length would have too few samples of slow growth.
                let rate = match (growth / (64 * 1024)).next_power_of_two() {
                    kib @ ..256 if growth > 0 => format!(" --sample-bytes {}k", kib.max(4)),
                    _ => String::new(),
                };
                access.step(&(purpose + ", with a small patch in the process"), &(pools_trace(pid) + &rate))
            }
            _ => format!("{purpose}: {}", self.tool(pid)),
        }
    }
}

fn pools_trace(pid: u32) -> String {
    format!("-p {pid} --track-free --fast")
}

impl Profile {
    pub fn set_heaps(&mut self, pid: u32, start: &Heaps, end: &Heaps) {
        self.runtime_heaps.extend(end.iter().map(|(&heap, &end_bytes)| HeapChange {
            pid,
            heap,
            start_bytes: start.get(&heap).copied().unwrap_or(0),
            end_bytes,
        }));
    }

    /// The resident bytes of each at the start and at the end.
    pub fn heaps(&self, pid: u32) -> impl Iterator<Item = (Heap, [u64; 2])> {
        let own = self.runtime_heaps.iter().filter(move |change| change.pid == pid);
        own.map(|change| (change.heap, [change.start_bytes, change.end_bytes]))
    }
}
