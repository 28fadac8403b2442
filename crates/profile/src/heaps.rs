//! The resident memory that runtimes manage by themselves.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Profile;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Heap {
    Java,
    Metaspace,
    CodeCache,
    V8,
    #[default]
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
    /// ZGC's heap is a file in memory.
    pub fn is_file(path: &std::path::Path) -> bool {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"memfd:java_heap"))
    }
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
