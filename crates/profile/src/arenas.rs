//! An allocator's own figures at one moment. Their JSON form is what `arenas --format json` writes.

use std::sync::Arc;

use serde::Serialize;

use crate::Heaps;
use crate::split::Split;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Statistics {
    pub command: String,
    pub pid: Option<u32>,
    pub threads: usize,
    /// Every arena was read while no thread was changing it. If not, `doubts` says why.
    pub exact: bool,
    pub doubts: Vec<String>,
    pub total_bytes: u64,
    pub avail_bytes: u64,
    pub used_bytes: u64,
    pub mallinfo: Mallinfo,
    pub trim_threshold: u64,
    pub mmap_threshold: u64,
    pub top_pad: u64,
    /// The thresholds were set, so glibc no longer raises them by itself.
    pub fixed_thresholds: bool,
    pub arena_max: Option<u64>,
    /// What `malloc_trim(0)` would take off the main arena's top.
    pub releasable_top_bytes: u64,
    /// `None` where no thread has one.
    pub tcache: Option<Tcache>,
    pub arenas: Vec<ArenaFigures>,
    pub free_by_size: Vec<SizeClass>,
    /// A core does not record it.
    pub resident: Option<Arc<Split>>,
    /// The part of that which a runtime manages. Only `arenas` fills it.
    #[serde(skip_serializing_if = "Heaps::is_empty")]
    pub runtime_heaps: Heaps,
    /// Only for a core: an estimate of the anonymous memory in use that is neither malloc's nor a stack.
    pub outside_malloc_bytes: Option<u64>,
    /// The length of each stop.
    pub pauses_ms: Vec<f64>,
    pub found: Found,
    /// If that is the allocator, glibc's own fields are zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jemalloc: Option<Jemalloc>,
    /// It has a jemalloc that could not be read, whose heap may be any of the anonymous memory outside malloc.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_unread_jemalloc: bool,
    pub notes: Vec<String>,
}

/// As `mallinfo2` would give them.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Mallinfo {
    pub arena: u64,
    pub ordblks: u64,
    pub smblks: u64,
    pub hblks: u64,
    pub hblkhd: u64,
    /// glibc has this field but never sets it.
    pub usmblks: u64,
    pub fsmblks: u64,
    pub uordblks: u64,
    pub fordblks: u64,
    pub keepcost: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Tcache {
    pub threads: usize,
    pub chunks: u64,
    pub bytes: u64,
    /// Every list was whole.
    pub exact: bool,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct ArenaFigures {
    pub address: u64,
    pub exact: bool,
    /// Every list was read to its end.
    pub whole: bool,
    /// Threads that allocate from it. glibc counts them from 2.23.
    pub threads: Option<u64>,
    pub system_bytes: u64,
    pub peak_bytes: u64,
    pub used_bytes: u64,
    /// In its bins, its fast bins and its top.
    pub free_bytes: u64,
    /// Those in the bins, and the top.
    pub free_chunks: u64,
    pub fast_chunks: u64,
    pub fast_bytes: u64,
    pub top_bytes: u64,
    pub resident_bytes: Option<u64>,
    pub free_resident_bytes: Option<u64>,
}

/// The chunks in bins and fast bins that are larger than a quarter of `up_to`, and no larger than it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SizeClass {
    pub up_to: u64,
    pub chunks: u64,
    pub bytes: u64,
}

/// Where the allocator was found.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Found {
    pub file: String,
    /// The releases of glibc that have the layout that was recognised.
    pub layout: &'static str,
    pub word_size: usize,
    pub main_arena: u64,
    pub mp: u64,
}

/// The first five are address space, as `mallctl` counts it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Jemalloc {
    pub releases: &'static str,
    /// With the blocks in threads' caches.
    pub allocated_bytes: u64,
    /// The free slots of slabs that have blocks in use.
    pub slab_waste_bytes: u64,
    pub dirty_bytes: u64,
    pub muzzy_bytes: u64,
    pub retained_bytes: u64,
    /// What is resident of the last four.
    pub free_resident_bytes: [u64; 4],
    /// The environment variable that this build reads. `None` if its file does not tell.
    pub settings_variable: Option<String>,
}

/// Where an allocator that heaptrace cannot read tells in use from held free.
pub fn own_statistics(allocator: &str) -> Option<&'static str> {
    match allocator {
        "tcmalloc" => Some("MallocExtension::GetStats, or MALLOCSTATS=1 at its exit"),
        "mimalloc" => Some("mi_stats_print, or MIMALLOC_SHOW_STATS=1 at its exit"),
        "jemalloc" => Some("malloc_stats_print"),
        _ => None,
    }
}
