//! What a trace could not see, or saw only in part. A note is a code and its figures, which a report words.

mod gaps;
mod saved;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::gaps::{Gap, GapKind};
pub use self::saved::SavedNote;
use crate::measure::Measure;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// Calls go missing in numbers that nobody counts. It comes before a report's answer.
    Wrong,
    /// The figures hold, but for the memory, the processes or the moments that it names.
    Partial,
    /// The figures hold. Frames or details are missing.
    Minor,
    /// Only a sentence was saved, so it may be any of those.
    #[default]
    #[serde(other)]
    Unknown,
}

/// Why a probe cannot see a process's calls.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// The process runs a copy of the code, which is in no file.
    Moved,
    /// Something has rewritten the code at this place.
    Patched(String),
    /// The code at this place is the file's, with no breakpoint.
    NotPlaced(String),
    /// The process maps the lower layer's file of an overlay, and probes go to the upper layer's.
    CopiedUp,
}

/// The names of the variants and of their fields are saved in profiles and logs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "code", content = "figures", rename_all = "snake_case")]
pub enum Note {
    // Allocators that probes do not reach.
    ProbeFault {
        fault: Fault,
        pid: u32,
        file: PathBuf,
    },
    /// The file was rewritten in an overlay's upper layer, and the process still runs the lower layer's.
    RewrittenOnOverlay {
        file: PathBuf,
    },
    AllocatorNotTraced {
        allocator: String,
        file: PathBuf,
        error: String,
    },
    Undecodable {
        function: String,
        file: PathBuf,
    },
    HiddenAllocator {
        allocator: String,
        file: PathBuf,
    },
    NoAllocator {
        process: String,
        is_pool: bool,
    },
    ProcessesWithNoAllocator(u64),
    OwnRustAllocator {
        file: PathBuf,
    },
    OwnOperatorNew {
        file: PathBuf,
        is_probed: bool,
    },
    PhpHeap,
    PythonPools,

    // Go's heap.
    GoSamples {
        /// In bytes.
        rate: u64,
        is_from_start: bool,
        /// The live figures were counted from the holders, and are not those that the runtime has published.
        is_current: bool,
    },
    GoSamplingOff {
        pid: u32,
    },
    GoNotRead {
        pid: u32,
        error: String,
    },
    MallocNotTraced(String),

    // What gates do not see.
    NotPatched {
        pid: u32,
        error: String,
    },
    /// One that the user did not name.
    ChildNotPatched {
        pid: u32,
        error: String,
    },
    WrapperNotPatched {
        file: PathBuf,
    },
    PoolsNotPatched {
        file: PathBuf,
    },
    PatchedLate {
        times: u64,
        longest: Duration,
    },
    ExitedUnpatched(u64),
    GateBypassed {
        pid: u32,
    },
    GateFull(u64),
    StillPatched {
        pid: u32,
        error: String,
    },

    // What the preloaded library does not see.
    LibraryIgnored {
        program: String,
        is_target: bool,
    },
    NotInterposed {
        allocator: String,
        file: PathBuf,
        /// It serves a target's `malloc`.
        is_main: bool,
    },
    RecorderLeft {
        pid: u32,
    },
    LastCallsMissed {
        pid: u32,
    },
    ChildrenPolled,
    CannotJoin {
        pid: u32,
    },
    ChannelDamaged {
        pid: u32,
    },
    ProcessesMissed(u64),

    // Processes that are not covered.
    LeftOut {
        reason: String,
    },
    ChildrenNotFollowed,
    RunningChildren(u64),
    TooManyProcesses(u64),
    ProcessesSummed(u64),

    // Moments that are not covered.
    LateAllocator {
        allocator: String,
        file: PathBuf,
        gap: Duration,
    },
    ProbedLate {
        processes: u64,
        longest: Duration,
    },
    NeverProbed(u64),
    /// By pid: the first few, and whether there are more.
    ProbesSwapped {
        pids: Vec<u32>,
        has_more: bool,
    },
    MainThreadExited {
        pid: u32,
        gap: Duration,
    },
    MainThreadLost {
        pid: u32,
        error: String,
    },
    GapAfterExec {
        pid: u32,
        error: Option<String>,
    },
    HeapReplaced {
        pid: u32,
        live_bytes: u64,
    },
    WasOff(Duration),
    CutShort,
    TooCostly {
        percent: String,
        limit: String,
        advice: Option<String>,
    },
    /// With so many bytes left.
    LowMemory(u64),

    // Calls that were lost.
    BufferReduced(u64),
    UnfinishedCalls(u64),
    SkippedTracepoints(u64),
    MissedFrees(u64),
    UnknownRecords(u64),
    UnlistedShrinkage(u64),
    CopyNotRestored {
        pid: u32,
        error: String,
    },
    NewCodeUnreadable {
        error: String,
    },

    // Frames and their names.
    MappingsLost,
    TooManySites {
        pid: u32,
        most: usize,
        frames: usize,
    },
    UnknownPython {
        file: PathBuf,
        build: String,
    },
    TooMuchPythonCode(u64),
    /// So many stacks.
    PythonFramesMissing(u64),
    SourceMapUnusable {
        script: String,
        error: String,
    },
    UnknownJit {
        file: PathBuf,
        build: String,
        is_java: bool,
    },
    /// So many stacks.
    NamedTooLate(u64),
    PagesOfExited,
    ExitedUnchecked(u64),
    NotChecked {
        pid: u32,
        reason: String,
    },
    CheckInDoubt {
        pid: u32,
        warning: String,
    },
    HeapsNotMeasured {
        pid: u32,
    },
    NoUnwindTable {
        file: PathBuf,
    },
    Overwritten {
        file: PathBuf,
    },
    DebugInfoUnusable {
        file: PathBuf,
        error: String,
    },
    WrongDebugFile {
        debug_file: PathBuf,
        file: PathBuf,
    },
    SplitDebugInfoMissing {
        unit_file: PathBuf,
        file: PathBuf,
    },
    Stripped(BTreeSet<PathBuf>),
    /// For a profile with no note that says why.
    Nameless(BTreeSet<PathBuf>),
    MoreNamesInDoubt,
    MergedBeforeNaming,

    // Debug files that debuginfod did not give.
    ServerFailed {
        server: String,
        error: String,
    },
    NotFetched {
        server: String,
        files: BTreeSet<PathBuf>,
        reason: String,
    },
    CacheUnwritable {
        cache: PathBuf,
        error: String,
    },
    FetchingSkipped,

    // Traces that `why` could not start.
    PagesNotTraced(String),
    BlocksNotTraced(String),

    // Logs.
    LoggedSizes(u64, Option<u64>),
    UsableSizesUnknown,
    LogLacksInit,
    LogLacksFini,
    LogDiffersFromFini,
    LogMixesPrograms,
    LogLacksFrees(u64),
    LogCutOff,
    DoubleFrees(u64),
    SkippedLines(u64, String),

    // Saved profiles, and options that need more than was saved.
    RestSkipped(String),
    LastOfProfiles(u64),
    /// The figure, its total, and its sum over the sites.
    SitesMissing(String, u64, u64),
    InternalStatsNotSaved,
    FilterSeesHeaviest,
    LeaksHaveNoAges,
    /// The bytes in doubt, `--min-age`, and the nearest age that is exact.
    AgesInRanges(u64, Duration, Duration),
    PreviousHadOtherAge,

    // Differences. A pair has the figure of the base first.
    /// A difference has only what is live at the end.
    PeakChanged(u64, u64),
    LeaksChanged(u64, u64),
    ProgramsSummed,
    BaseLostEvents(u64),
    BaseLacksSites,
    ProfileLacksSites,
    OtherLimits,
    OtherLength(Duration, Duration),
    OtherBuild(String),

    // Suppressions.
    Suppressed {
        stacks: u64,
        bytes: u64,
        measure: Measure,
        is_live: bool,
        is_estimate: bool,
        leaked_bytes: Option<u64>,
        used_patterns: u64,
        patterns: u64,
    },
    SuppressMissesSites,
    SuppressSeesCallers,
    SuppressLacksPointers,

    /// A saved note with no code that this version knows.
    #[serde(skip)]
    Text(String, Severity),
    /// This many more, or an unknown number.
    More(Option<u64>),
}

impl Note {
    pub fn unless_zero(note: fn(u64) -> Self, number: u64) -> Option<Self> {
        (number > 0).then(|| note(number))
    }

    pub fn gravest_first(mut notes: Vec<Self>) -> Vec<Self> {
        notes.sort_by_key(Self::severity);
        notes
    }

    pub fn severity(&self) -> Severity {
        use Note::*;
        match self {
            ProbeFault { .. } | NotPatched { .. } | GateBypassed { .. } | GateFull(_) => Severity::Wrong,
            LibraryIgnored { is_target: true, .. } | NotInterposed { is_main: true, .. } => Severity::Wrong,
            RecorderLeft { .. } => Severity::Wrong,
            ChildrenPolled => Severity::Minor,
            CannotJoin { .. } | ChannelDamaged { .. } | ProcessesMissed(_) => Severity::Wrong,
            HeapReplaced { .. } | BufferReduced(_) => Severity::Minor,
            MappingsLost | TooManySites { .. } | NoUnwindTable { .. } | ProcessesSummed(_) => Severity::Minor,
            Overwritten { .. } | DebugInfoUnusable { .. } | WrongDebugFile { .. } => Severity::Minor,
            UnknownPython { .. } | TooMuchPythonCode(_) | UnknownJit { .. } | NamedTooLate(_) => {
                Severity::Minor
            }
            PythonFramesMissing(_) | SourceMapUnusable { .. } | SplitDebugInfoMissing { .. } => {
                Severity::Minor
            }
            Stripped(_) | Nameless(_) | MoreNamesInDoubt | More(_) => Severity::Minor,
            UsableSizesUnknown | DoubleFrees(_) | LastOfProfiles(_) | InternalStatsNotSaved => {
                Severity::Minor
            }
            PreviousHadOtherAge | ProgramsSummed | Suppressed { .. } => Severity::Minor,
            _ if self.is_on_fetching() => Severity::Minor,
            Text(_, severity) => *severity,
            _ => Severity::Partial,
        }
    }

    /// The name of the program, if this says that the preloaded library misses what serves its `malloc`.
    pub fn untraced_program(&self) -> Option<String> {
        match self {
            Self::LibraryIgnored { program, .. } => Some(program.clone()),
            Self::NotInterposed { file, .. } => Some(file.file_name()?.to_string_lossy().into_owned()),
            _ => None,
        }
    }

    /// Whether the answer leaves out, or may leave out, what the user will take it to cover.
    pub fn qualifies_the_answer(&self) -> bool {
        use Note::*;
        match self {
            RunningChildren(_) | ExitedUnchecked(_) | NotChecked { .. } => true,
            LibraryIgnored { .. } | PeakChanged(..) => true,
            GoSamplingOff { .. } | GoNotRead { .. } => true,
            Text(_, severity) => *severity != Severity::Minor,
            _ => false,
        }
    }

    /// Whether it is about debuginfod.
    pub fn is_on_fetching(&self) -> bool {
        use Note::*;
        matches!(self, ServerFailed { .. } | NotFetched { .. } | CacheUnwritable { .. } | FetchingSkipped)
    }
}
