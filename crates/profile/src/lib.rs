//! The symbolized model that every report reads. Its JSON form is the saved recording.

mod access;
pub mod arenas;
pub mod census;
mod checked;
pub mod collector;
pub mod diagnosis;
mod distribution;
mod ending;
pub mod explanation;
mod figures;
pub mod goroutines;
mod heaps;
mod history;
pub mod holders;
pub mod load;
pub mod measure;
mod memory;
mod memory_history;
mod notes;
pub mod reading;
mod resident;
mod select;
pub mod service;
mod split;
mod stacks;
mod suppress;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod text;
pub mod units;
pub mod unread_runtimes;
mod verdict;

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

pub use access::Access;
pub use checked::{Checked, Leaks, LostBlock, LostBlocks, Sums};
pub use distribution::{Bucket, age_bucket, size_bucket};
pub use ending::{Ending, MemoryLimit};
pub use figures::{Change, Metric};
pub use heaps::{Heap, Heaps};
pub use history::{History, LeftBehind, Peak, Trend, doubling, has_enough_samples};
pub use load::limits;
pub use memory::{Kind, Kinds, MemoryChange, carve};
pub use memory_history::{MemoryHistory, MemoryPoint};
pub use notes::{Fault, Gap, GapKind, Note, SavedNote, Severity};
pub use resident::{Resident, ResidentChange};
pub use select::{Baseline, GroupBy, Highlight, Highlights, Omitted, Reason, Selection, View, WholeCaller};
use serde::{Deserialize, Serialize};
pub use stacks::languages::{JavaAuthor, Language, is_go_library};
pub use stacks::{frame, python};
pub use suppress::{Called, PeakBounds, Suppressed, Suppressions};
pub use verdict::{Cause, Verdict};

use crate::measure::Measure;

/// The version of the JSON form that this build writes.
pub const FORMAT_VERSION: u32 = 1;

/// What a trace saw. It dereferences to what was measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Profile {
    pub format_version: u32,
    #[serde(flatten)]
    pub method: Method,
    #[serde(flatten)]
    pub measured: Measured,
    /// How the sites were ranked and what was left out. [`Selection::select`] fills it.
    pub view: View,
    /// Every format shows them. The report saves them, since it has their sentences.
    #[serde(skip)]
    pub notes: Vec<Note>,
    /// Only a trace's own profile has them, until it is suppressed or selected from.
    #[serde(skip)]
    pub lost_blocks: Option<Vec<LostBlocks>>,
    pub sites: Vec<Site>,
}

impl Deref for Profile {
    type Target = Measured;

    fn deref(&self) -> &Measured {
        &self.measured
    }
}

impl DerefMut for Profile {
    fn deref_mut(&mut self) -> &mut Measured {
        &mut self.measured
    }
}

/// How it was measured, at what cost, and what that missed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Method {
    pub tracked_frees: bool,
    /// Sites are the stacks that first touched pages.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub first_touch: bool,
    #[serde(default)]
    pub capture: Capture,
    pub lost: Lost,
    #[serde(default)]
    pub overhead: Option<Overhead>,
    /// heaptrace's own figures, for `--internal-stats`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub internal: Option<Internal>,
    /// The names of the programs whose memory the preloaded library could not see.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub untraced_programs: Vec<String>,
    /// Why no budget can be met. Without it, the notes tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gaps: Option<Vec<Gap>>,
}

/// What was measured of all the sites and processes together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    pub totals: Sums,
    #[serde(default)]
    pub processes: Vec<Process>,
    /// The errors of `totals`, when they are estimates. [`Selection::select`] sums them from the sites.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Estimate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<History>,
    /// Present when frees were tracked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak: Option<Peak>,
    /// Every allocation, by size.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sizes: Vec<Bucket>,
    /// For each process that was named and still ran at the end.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resident: Vec<ResidentChange>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub runtime_heaps: Vec<heaps::HeapChange>,
    /// Of those processes together, by kind.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<MemoryChange>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_history: Option<MemoryHistory>,
    /// The targets that have ended, and any other process that was killed for memory.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endings: Vec<Ending>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<MemoryLimit>,
    /// Of the Go processes of a trace. `why` has them in its verdict.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub goroutines: Vec<goroutines::Goroutines>,
    /// Only `why` gives one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// The sites are no stacks, but the paths of these holders.
    #[serde(skip)]
    pub census: Option<Arc<holders::Holdings>>,
    /// Until it is suppressed: the peak without the sites that are `left_out_of_peak`.
    #[serde(skip)]
    pub peak_of_rest: Option<u64>,
    /// What `--suppress` has taken out of the sites and the totals.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suppressed: Option<Suppressed>,
}

/// Requested bytes and blocks. Under sampling they are scaled estimates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub alloc_count: u64,
    pub alloc_bytes: u64,
    /// `None` unless frees were tracked.
    pub live_count: Option<u64>,
    pub live_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lost {
    /// Calls that never reached the collector. Any at all make the live figures uncertain.
    pub events: u64,
    /// Allocations that are counted, but whose stack lost frames to a full buffer.
    pub stacks: u64,
}

/// How the trace was taken.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Capture {
    pub started_unix_ms: u64,
    pub duration_ms: u64,
    /// Sites are system calls that grew the address space, not allocator calls.
    pub growth: bool,
    /// Processes were chosen by `--all`, `--cgroup` or `--comm`.
    pub system_wide: bool,
    pub sampling: Option<Sampling>,
    pub stack_depth: u32,
    pub min_size: Option<u64>,
    pub max_size: Option<u64>,
    /// Younger blocks are left out of the live figures.
    pub min_age_ms: u64,
    /// If the trace was ever off, the start and the end of the last stretch for which it was on.
    pub last_on_ms: Option<[u64; 2]>,
}

impl Profile {
    /// With nothing measured yet.
    pub fn new(tracked_frees: bool) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            method: Method { tracked_frees, ..Method::default() },
            measured: Measured { totals: Totals::zero(tracked_frees).into(), ..Measured::default() },
            ..Self::default()
        }
    }

    /// Some of its figures are scaled up from samples.
    pub fn has_estimates(&self) -> bool {
        self.method.capture.sampling.is_some()
            || self.notes.iter().any(|it| matches!(it, Note::GoSamples { .. }))
    }

    pub fn measure(&self) -> Measure {
        if self.method.first_touch {
            Measure::Pages
        } else {
            Measure::of_growth_flag(self.method.capture.growth)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sampling {
    /// One allocation in this many, at random.
    OnlyNth(u64),
    /// One allocation for this many bytes, on average.
    SampleBytes(u64),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    /// Zero for the entry that sums the exited processes which a long trace no longer lists.
    pub pid: u32,
    pub name: String,
    pub command: String,
    pub exited: bool,
    pub allocators: Vec<String>,
    pub totals: Totals,
    /// Allocations that returned null.
    pub failed_allocs: u64,
    /// Frees of blocks from before the trace or the fork. `None` when frees are not all seen.
    pub earlier_frees: Option<u64>,
}

/// An estimate of the CPU time that tracing took from the traced processes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Overhead {
    pub cpu_ms: f64,
    /// The mean over the trace, as a share of one CPU.
    pub percent: f64,
    /// Names a cheaper mode, when the cost is high.
    pub advice: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Internal {
    pub counters: BTreeMap<String, u64>,
    /// A line for each probe: where it sits, and why.
    pub probes: Vec<String>,
}

/// One call stack of one process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub pid: u32,
    #[serde(flatten)]
    pub totals: Totals,
    #[serde(flatten)]
    pub checked: Checked,
    /// It is of a runtime's own heap, and not of a traced call. Without an `estimate` it is a holder, and its frames are the
    /// steps of that one's path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heap: Option<Heap>,
    /// What most of its resident pages are, where the sites are those that touched them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<Kind>,
    /// Where those pages lie, until `kind` is known.
    #[serde(skip)]
    pub extents: Vec<std::ops::Range<u64>>,
    /// Some of its live blocks, until `held_by` is known.
    #[serde(skip)]
    pub samples: Vec<std::ops::Range<u64>>,
    /// The path of the holder that keeps most of them. For several stacks, that of the heaviest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_by: Option<String>,
    /// Under pid 0, the name of the processes whose stack it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    /// When the site sums several processes, the part of each, largest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub by_process: Vec<Share>,
    pub min_size: u64,
    pub max_size: u64,
    /// The walk reached the thread's first frame, by unwind tables alone.
    pub complete: bool,
    /// Why the walk ended as it did, when the stack is not complete.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incomplete: Option<Incomplete>,
    /// Present when the site has live blocks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ages: Option<Ages>,
    /// Present when the figures are estimates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Estimate>,
    /// The site's part of each point of the profile's history. Empty when they are all zero.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<u64>,
    /// The part of `history` that its processes still had when they exited.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_behind: Vec<LeftBehind>,
    /// What `history` says, once selected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trend: Option<Trend>,
    /// The site's live bytes at the moment of the profile's peak.
    #[serde(default)]
    pub bytes_at_peak: u64,
    /// The most that it had live at any moment. For several stacks, the sum of theirs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub most_bytes: Option<u64>,
    /// The trace knew from the start that it would be suppressed.
    #[serde(skip)]
    pub left_out_of_peak: bool,
    /// Blocks that were freed at once.
    #[serde(default)]
    pub temporary_count: u64,
    /// The live blocks, by size.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub live_sizes: Vec<Bucket>,
    /// The index in `frames` of the first frame outside allocator wrappers, once selected.
    #[serde(default)]
    pub caller: usize,
    /// Present when the site sums several stacks. `frames` is then the heaviest of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub merged: Option<Merged>,
    /// The change since the previous report or the base.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change: Option<Change>,
    /// In a difference, where `totals` is the growth: the figures of the base.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Totals>,
    /// In a difference, until it is saved: the caller in whose growth the site has a share.
    #[serde(skip)]
    pub whole_caller: Option<Arc<WholeCaller>>,
    /// The allocator's function that the first frame called.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub called: Option<Called>,
    /// From the allocator's caller outward. An inlined call is a frame.
    pub frames: Vec<Arc<Frame>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub pid: u32,
    #[serde(flatten)]
    pub totals: Totals,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Merged {
    pub stacks: u64,
    /// The figures of the stack that is shown.
    pub heaviest: Totals,
    /// The share of the site that comes through the same call into a library as the stack that is shown, unless all does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call_percent: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Incomplete {
    /// Cut at `--stack-depth`.
    Depth,
    /// Passed through code with no unwind table by its frame pointers, which can skip a caller.
    FramePointers,
    /// Met code with no usable unwind table, or stack memory that could not be read.
    Stuck,
    /// The buffer had no room for the copy of the stack that the walk needed.
    Lost,
}

/// The ages of a site's live blocks.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ages {
    pub oldest_ms: u64,
    pub newest_ms: u64,
    /// The live blocks, by age in milliseconds.
    pub buckets: Vec<Bucket>,
}

/// How far sampled figures can be trusted. Errors are one standard error, and add in quadrature.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Estimate {
    pub samples: u64,
    pub alloc_count_error: f64,
    pub alloc_bytes_error: f64,
    pub live_count_error: f64,
    pub live_bytes_error: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The path of the file that holds the code, as the target saw it.
    pub module: Option<String>,
    pub build_id: Option<String>,
    /// The return address in the target.
    pub address: u64,
    /// The return address as the module's own symbols count it, whatever the load address.
    pub offset: Option<u64>,
    /// The distance of the return address from the start of its function, which may have no name.
    pub function_offset: Option<u64>,
    /// The compiler inlined this call into the next frame.
    pub inlined: bool,
}
