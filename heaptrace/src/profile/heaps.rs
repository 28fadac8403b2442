//! The resident memory that runtimes manage by themselves, and where a profile keeps it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Internal, Profile};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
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

/// The released types can gain no field, so these figures are among the counters, under names that begin so.
const PREFIX: &str = "resident.";

impl Heap {
    const ALL: [Self; 6] = [Self::Java, Self::Metaspace, Self::CodeCache, Self::V8, Self::Go, Self::Python];

    /// Its key, its row in a table, and its name in a sentence.
    fn names(self) -> [&'static str; 3] {
        match self {
            Self::Java => ["java", "Java heap", "the Java heap"],
            Self::Metaspace => ["metaspace", "Metaspace", "the JVM's metaspace"],
            Self::CodeCache => ["code_cache", "Code cache", "the JVM's code cache"],
            Self::V8 => ["v8", "V8's heap", "V8's heap"],
            Self::Go => ["go", "Go's heap", "Go's heap"],
            Self::Python => ["python", "Python's arenas", "Python's arenas of small objects"],
        }
    }

    pub fn label(self) -> &'static str {
        self.names()[1]
    }

    pub fn name(self) -> &'static str {
        self.names()[2]
    }

    /// What shows its contents. It goes after "see".
    pub fn tool(self, pid: u32) -> String {
        match self {
            Self::Java => format!("jcmd {pid} GC.class_histogram"),
            Self::Metaspace => format!("jcmd {pid} VM.classloader_stats"),
            Self::CodeCache => format!("jcmd {pid} Compiler.codecache"),
            Self::V8 => format!("a heap snapshot: takeHeapSnapshot() in node inspect -p {pid}"),
            Self::Go => "its heap profile, with go tool pprof".into(),
            Self::Python => format!("heaptrace -p {pid} --track-free --fast"),
        }
    }

    fn counters(self, pid: u32) -> [String; 2] {
        ["start", "end"].map(|when| format!("{PREFIX}{pid}.{}.{when}", self.names()[0]))
    }
}

impl Profile {
    pub(crate) fn set_heaps(&mut self, pid: u32, start: &Heaps, end: &Heaps) {
        for (heap, end) in end {
            let figures = [start.get(heap).copied().unwrap_or(0), *end];
            self.internal
                .get_or_insert_default()
                .counters
                .extend(heap.counters(pid).into_iter().zip(figures));
        }
    }

    /// The resident bytes of each at the start and at the end.
    pub(crate) fn heaps(&self, pid: u32) -> impl Iterator<Item = (Heap, [u64; 2])> {
        Heap::ALL.into_iter().filter_map(move |heap| {
            let [start, end] =
                heap.counters(pid).map(|name| self.internal.as_ref()?.counters.get(&name).copied());
            Some((heap, [start?, end?]))
        })
    }

    /// What `--internal-stats` shows.
    pub(crate) fn internal_stats(&self) -> Option<Internal> {
        self.internal_part(false)
    }

    pub(super) fn drop_internal_stats(&mut self) {
        self.internal = self.internal_part(true);
    }

    fn internal_part(&self, of_heaps: bool) -> Option<Internal> {
        let mut part = self.internal.clone()?;
        part.counters.retain(|name, _| name.starts_with(PREFIX) == of_heaps);
        part.probes.retain(|_| !of_heaps);
        Some(part).filter(|part| *part != Internal::default())
    }
}
