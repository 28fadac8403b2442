//! What a trace could not see, or saw only in part. Every such sentence is worded here.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::units::{bytes, count, counted, duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Calls go missing in numbers that nobody counts. It comes before a report's answer.
    Wrong,
    /// The figures hold, but for the memory, the processes or the moments that it names.
    Partial,
    /// The figures hold. Frames or details are missing.
    Minor,
}

/// A saved profile has only the sentences, so the worst begin with this label.
const WRONG: &str = "Calls are missing, so these figures are wrong: ";
/// By these words `report` knows the notes that new names put out of date.
const STRIPPED: &str = "stripped, so some frames have no name";
const FETCHING: &str = "The debuginfod ";

impl Severity {
    pub fn is_wrong(note: &str) -> bool {
        note.starts_with(WRONG)
    }
}

/// Why a probe cannot see a process's calls.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The process runs a copy of the code, which is in no file.
    Moved,
    /// Something has rewritten the code at this place.
    Patched(String),
    /// The code at this place is the file's, with no breakpoint.
    NotPlaced(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caveat {
    // Allocators that probes do not reach.
    ProbeFault {
        fault: Fault,
        pid: u32,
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
        allocator: &'static str,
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
        allocator: &'static str,
        file: PathBuf,
        /// It serves a target's `malloc`.
        is_main: bool,
    },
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
    MainThreadExited {
        pid: u32,
        gap: Result<Duration, String>,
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
    /// A difference has only what is live at the end.
    PeakChanged {
        was: u64,
        is: u64,
    },
    TooCostly {
        percent: String,
        limit: String,
        advice: Option<&'static str>,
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

    /// This many more, or an unknown number.
    More(Option<u64>),
}

impl Caveat {
    pub fn unless_zero(caveat: fn(u64) -> Self, number: u64) -> Option<Self> {
        (number > 0).then(|| caveat(number))
    }

    pub fn severity(&self) -> Severity {
        use Caveat::*;
        match self {
            ProbeFault { .. } | NotPatched { .. } | GateBypassed { .. } | GateFull(_) => Severity::Wrong,
            LibraryIgnored { is_target: true, .. } | NotInterposed { is_main: true, .. } => Severity::Wrong,
            CannotJoin { .. } | ChannelDamaged { .. } | ProcessesMissed(_) => Severity::Wrong,
            HeapReplaced { .. } | BufferReduced(_) => Severity::Minor,
            MappingsLost | TooManySites { .. } | NoUnwindTable { .. } | ProcessesSummed(_) => Severity::Minor,
            Overwritten { .. } | DebugInfoUnusable { .. } | WrongDebugFile { .. } => Severity::Minor,
            UnknownPython { .. } | TooMuchPythonCode(_) | UnknownJit { .. } | NamedTooLate(_) => {
                Severity::Minor
            }
            Stripped(_) | Nameless(_) | MoreNamesInDoubt | More(_) => Severity::Minor,
            ServerFailed { .. } | NotFetched { .. } | CacheUnwritable { .. } | FetchingSkipped => {
                Severity::Minor
            }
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

    /// What the user can do about it.
    pub fn remedy(&self) -> Option<String> {
        use Caveat::*;
        let remedy = match self {
            ProbeFault { .. } => "--growth needs no probe there",
            NotPatched { .. } | ChildNotPatched { .. } => {
                "--sample-bytes without --fast needs no patch, and --growth no probe"
            }
            WrapperNotPatched { .. } => "a trace without --fast probes it",
            PoolsNotPatched { .. } => "from 3.6 on, start it with PYTHONMALLOC=malloc",
            ProbedLate { .. } | NeverProbed(_) => "-p with --follow-forks on what starts them leaves no gap",
            RunningChildren(_) => "--tree takes every descendant",
            LibraryIgnored { .. } | NotInterposed { .. } | CannotJoin { .. } => {
                "the probes see it: trace it with root's privileges and without --preload"
            }
            GateBypassed { .. } | ChannelDamaged { .. } => "trace it again",
            LowMemory(_) => "raise the limit, or run heaptrace outside that cgroup and without --preload",
            GateFull(_) => "raise --sample-bytes",
            StillPatched { .. } => "the patches are harmless, and the next trace of it removes them",
            HiddenAllocator { allocator, .. } if allocator.starts_with("Go") => "go tool pprof shows it",
            HiddenAllocator { .. } => "--growth shows it",
            NoAllocator { .. } => "--growth needs no symbols",
            ProcessesWithNoAllocator(_) => "--growth covers them too",
            OwnRustAllocator { .. } | OwnOperatorNew { is_probed: false, .. } => {
                "--growth shows the memory that it maps"
            }
            PhpHeap => "with root, --growth shows that heap growing",
            PythonPools => {
                "with root, --fast samples them in CPython 3.9 to 3.14, and --growth shows the pools growing"
            }
            UnfinishedCalls(_) => {
                "if a malloc ends by jumping to code with no probe, --unsafe-probes sees its result"
            }
            UnknownRecords(_) => "rebuild heaptrace, whose probes do not match the rest of it",
            UnknownJit { is_java: true, .. } => {
                "start it with -XX:+PreserveFramePointer, and have an agent write the map, or from JDK 17 jcmd PID Compiler.perfmap, which may pause the JVM briefly"
            }
            UnknownJit { .. } => "start it with --perf-basic-prof --interpreted-frames-native-stack",
            NoUnwindTable { .. } => "install its debug symbols",
            Stripped(_) => "install debug symbols, or use --debug-dir or DEBUGINFOD_URLS",
            MergedBeforeNaming => "save it with --group-by stack",
            CacheUnwritable { .. } => "set DEBUGINFOD_CACHE_PATH",
            _ => return None,
        };
        Some(remedy.into())
    }

    /// The problem and its remedy, as the reason for a refusal.
    pub fn reason(&self) -> String {
        self.problem() + &self.remedy().map(|remedy| format!("; {remedy}")).unwrap_or_default()
    }

    fn problem(&self) -> String {
        use Caveat::*;
        match self {
            ProbeFault { fault: Fault::Moved, pid, file } => format!(
                "process {pid} has moved the allocator in {} to huge pages or other memory of its own, which \
                 probes cannot reach",
                file.display()
            ),
            ProbeFault { fault: Fault::Patched(place), pid, file } => format!(
                "the code of process {pid} differs from {} at {place}, as when another tool has hooked the \
                 allocator",
                file.display()
            ),
            ProbeFault { fault: Fault::NotPlaced(place), pid, file } => format!(
                "the kernel has not placed the probe at {place} of {} in process {pid}, as when that code is \
                 writable",
                file.display()
            ),
            AllocatorNotTraced { allocator, file, error } => {
                format!("The calls of {allocator} in {} are not traced: {error}", file.display())
            }
            Undecodable { function, file } => {
                format!("The code of {function} in {} could not be decoded, so it is not traced", file.display())
            }
            HiddenAllocator { allocator, file } => format!(
                "{} contains {allocator}, which heaptrace cannot probe, so that memory is not counted",
                file.display()
            ),
            NoAllocator { process, is_pool } => {
                let wanted = if *is_pool { "function of the pool" } else { "allocator" };
                format!("No {wanted} could be seen in {process}, so its memory is not counted")
            }
            ProcessesWithNoAllocator(number) => {
                format!("{} running processes have no allocator that can be seen", count(*number))
            }
            OwnRustAllocator { file } => format!(
                "{} has a Rust global allocator of its own, and only what that takes from malloc is counted",
                file.display()
            ),
            OwnOperatorNew { file, is_probed: false } => format!(
                "{} has an operator new of its own, and only what that takes from malloc is counted",
                file.display()
            ),
            OwnOperatorNew { file, is_probed: true } => format!(
                "{} has an operator new of its own. Where the compiler inlined it or operator delete, calls are \
                 not counted",
                file.display()
            ),
            PhpHeap => "PHP keeps a script's values in a heap of its own, which does not show here unless it \
                        was started with USE_ZEND_ALLOC=0"
                .into(),
            PythonPools => "Python keeps objects of up to 512 bytes in pools of its own, which do not show here \
                            unless it was started with PYTHONMALLOC=malloc"
                .into(),

            NotPatched { pid, error } => format!("--fast cannot patch process {pid}: {error}"),
            ChildNotPatched { pid, error } => format!("Process {pid} is not traced, since --fast cannot patch it: {error}"),
            WrapperNotPatched { file } => format!(
                "{} has a malloc of its own, and only what that takes from another allocator is counted",
                file.display()
            ),
            PoolsNotPatched { file } => format!(
                "The pools of the Python in {} cannot be patched, so objects of up to 512 bytes are not counted",
                file.display()
            ),
            PatchedLate { times, longest } => format!(
                "{} patched only after {} had begun to run, so the first calls, of {} at most, were not seen",
                if *times == 1 { "A program or an allocator was".into() } else { format!("{} programs or allocators were", count(*times)) },
                if *times == 1 { "it" } else { "they" },
                duration(*longest)
            ),
            ExitedUnpatched(number) => {
                format!("{} exited too soon to be patched, and went uncounted", counted(*number, "program"))
            }
            GateBypassed { pid } => {
                format!("something has written over the patches in process {pid}, as another tool's probes or the end of Python's tracemalloc may")
            }
            GateFull(number) => {
                format!("{} dropped, because too many sampled blocks were live", if *number == 1 { "1 sample was".into() } else { format!("{} samples were", count(*number)) })
            }
            StillPatched { pid, error } => format!("The code of process {pid} could not be restored: {error}"),

            LibraryIgnored { program, .. } => format!(
                "{program} did not load heaptrace's library, as happens to a static, set-user-ID or Go program and \
                 after the environment is cleared, so none of its memory is counted"
            ),
            NotInterposed { allocator, file, .. } => format!(
                "{} has its own {allocator}, which a preloaded library cannot stand in front of, so what that serves \
                 is not counted",
                file.display()
            ),
            CannotJoin { pid } => format!("the library in process {pid} cannot reach heaptrace's shared memory, as in another IPC namespace"),
            ChannelDamaged { pid } => {
                format!("something has written over the memory that process {pid} shares with heaptrace, which ended its trace")
            }
            ProcessesMissed(number) => format!(
                "{} not traced, for want of address space or shared memory, or because heaptrace was stopped",
                if *number == 1 { "1 program was".into() } else { format!("{} programs were", count(*number)) }
            ),

            LeftOut { reason } => format!("Left out: {reason}"),
            ChildrenNotFollowed => {
                "The target has started child processes, which are not traced without --follow-forks".into()
            }
            RunningChildren(1) => "1 running child is left out".into(),
            RunningChildren(number) => format!("{} running children are left out", count(*number)),
            TooManyProcesses(number) => {
                format!("{} new processes are not traced, because too many were running at once", count(*number))
            }
            ProcessesSummed(number) => format!(
                "The {} lightest processes that exited are summed under pid 0, with no ages",
                count(*number)
            ),

            LateAllocator { allocator, file, gap } => format!(
                "Now tracing {allocator} in {}; calls in the {} after it was loaded were not seen",
                file.display(),
                duration(*gap)
            ),
            ProbedLate { processes, longest } => format!(
                "{} probed only after {} had begun to run, so the first calls, of {} at most, were not seen",
                if *processes == 1 { "A selected process was".into() } else { format!("{} selected processes were", count(*processes)) },
                if *processes == 1 { "it" } else { "they" },
                duration(*longest)
            ),
            NeverProbed(number) => format!(
                "{} too briefly to be probed, and went uncounted",
                if *number == 1 { "A selected process ran".into() } else { format!("{} selected processes ran", count(*number)) }
            ),
            MainThreadExited { pid, gap: Ok(gap) } => format!(
                "The main thread of process {pid} exited; calls in the next {} were missed if another tracer \
                 detached from its allocator then",
                duration(*gap)
            ),
            MainThreadExited { pid, gap: Err(error) } => {
                format!("The main thread of process {pid} exited; later calls may be missed: {error}")
            }
            GapAfterExec { pid, error } => format!(
                "The first calls after process {pid} ran another program may be missing{}",
                error.as_ref().map(|error| format!(", and later ones too: {error}")).unwrap_or_default()
            ),
            HeapReplaced { pid, live_bytes } => format!(
                "Process {pid} ran another program, which released the {} that were live",
                bytes(*live_bytes)
            ),
            PeakChanged { was, is } => format!("The peak went from {} to {}", bytes(*was), bytes(*is)),
            WasOff(time) => format!(
                "The trace was off for {}, and allocations made then are not counted. Trends are those of the \
                 last stretch for which it was on",
                duration(*time)
            ),
            TooCostly { percent, limit, advice } => format!(
                "The trace ended early: it cost {percent}% of a CPU, and --max-overhead allows {limit}%; --max-overhead 0 sets no limit{}",
                advice.map(|advice| format!(". {}", advice.trim_end_matches('.'))).unwrap_or_default()
            ),
            LowMemory(left) => format!(
                "The trace ended early: only {} of memory was left under the limit, and going on could have had a \
                 process killed",
                bytes(*left)
            ),

            BufferReduced(size) => format!("Memory is short, so the buffer for events has only {}", bytes(*size)),
            UnfinishedCalls(number) => format!(
                "{} {} not seen to return, as after an exception or a longjmp, and gave no block that is counted",
                counted(*number, "call"),
                if *number == 1 { "was" } else { "were" }
            ),
            SkippedTracepoints(number) => format!(
                "{} times the kernel skipped a busy tracepoint, for any process on the host; a fork or a mapping \
                 may be missing",
                count(*number)
            ),
            MissedFrees(number) => format!(
                "{} blocks were handed out again with no free seen, so other blocks listed as live may have been \
                 freed too",
                count(*number)
            ),
            UnknownRecords(number) => {
                format!("{} records were of no known kind, and count as lost events", count(*number))
            }
            UnlistedShrinkage(amount) => format!(
                "Mappings that are not listed, such as those from before the trace, shrank by {}; the net growth \
                 is that much less",
                bytes(*amount)
            ),
            CopyNotRestored { pid, error } => {
                format!("Process {pid} copied its code with breakpoints, and may die of them: {error}")
            }
            NewCodeUnreadable { error } => {
                format!("Newly loaded code may be unnamed and its calls missed: {error}")
            }

            MappingsLost => {
                "Some notices of newly mapped code were lost, so frames in code that came and went may be misnamed"
                    .into()
            }
            TooManySites { pid, most, frames } => {
                format!("Process {pid} has over {most} sites; later ones keep {frames} frames")
            }
            UnknownPython { file, build } => {
                format!("{} has a Python whose frames heaptrace cannot read ({build}), so stacks have only native ones", file.display())
            }
            UnknownJit { file, build, .. } => {
                format!("heaptrace cannot read the frames of {} ({build}), so only a perf map can name them", file.display())
            }
            PagesOfExited => "The pages of a process that has exited are those of the last look at it, so some may have \
                              been given back before its end"
                .into(),
            ExitedUnchecked(number) => format!("The blocks of {} that exited earlier were not checked for leaks", if *number == 1 { "1 process".into() } else { format!("{} processes", count(*number)) }),
            NotChecked { pid, reason } => format!("The blocks of process {pid} were not checked for leaks: {reason}"),
            CheckInDoubt { pid, warning } => format!("The check for leaks in process {pid} is in doubt: {}", warning.trim_end_matches('.')),
            HeapsNotMeasured { pid } => format!("There was no time to measure the heaps of the runtime in process {pid}"),
            NamedTooLate(number) => {
                format!("{} had a Java or JavaScript frame whose code was gone before it could be named", counted(*number, "stack"))
            }
            TooMuchPythonCode(number) => {
                format!("There was no room for the names of {}, whose frames have none", counted(*number, "Python code object"))
            }
            NoUnwindTable { file } => {
                format!("{} has no unwind table for most of its code, so stacks may end there", file.display())
            }
            Overwritten { file } => {
                format!("{} was overwritten while in use, so its functions are not named", file.display())
            }
            DebugInfoUnusable { file, error } => format!(
                "The debug information in {} is unusable ({error}), so its frames have no lines",
                file.display()
            ),
            WrongDebugFile { debug_file, file } => format!(
                "{} is not the debug file of this build of {}, and was not used",
                debug_file.display(),
                file.display()
            ),
            Stripped(files) => {
                format!("{} {} {STRIPPED}", some_names(files), if files.len() == 1 { "is" } else { "are" })
            }
            Nameless(files) => format!("Frames without a name are in {}", some_names(files)),
            MoreNamesInDoubt => "Names are missing or in doubt in further files".into(),
            MergedBeforeNaming => "The profile was saved by caller before its frames were named, so merged stacks \
                                   all count under the caller of the heaviest"
                .into(),

            ServerFailed { server, error } => format!("{FETCHING}server {server} was given up: {error}"),
            NotFetched { server, files, reason } => {
                format!("{FETCHING}server {server} gave no debug file for {}: {reason}", some_names(files))
            }
            CacheUnwritable { cache, error } => {
                format!("{FETCHING}cache {} cannot be written, so downloads ended: {error}", cache.display())
            }
            FetchingSkipped => format!("{FETCHING}downloads were skipped, so names or lines may be missing"),

            More(Some(number)) => format!("{} further notes on what could not be seen are left out", count(*number)),
            More(None) => "Further notes were left out".into(),
        }
    }
}

/// The sentence that reports show.
impl fmt::Display for Caveat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = if self.severity() == Severity::Wrong { WRONG } else { "" };
        write!(formatter, "{label}{}.", self.reason())
    }
}

/// The names of a few of the files, programs first, and the number of the rest.
fn some_names(files: &BTreeSet<PathBuf>) -> String {
    const SHOWN: usize = 3;
    let name = |file: &PathBuf| file.file_name().unwrap_or(file.as_os_str()).to_string_lossy().into_owned();
    let mut names: Vec<String> = files.iter().map(name).collect();
    names.sort_by_key(|name| name.contains(".so"));
    if names.len() > SHOWN + 1 {
        let rest = names.split_off(SHOWN).len();
        names.push(format!("{} more files", count(rest as u64)));
    }
    let last = names.pop().unwrap_or_default();
    if names.is_empty() { last } else { format!("{} and {last}", names.join(", ")) }
}

/// Whether a sentence of a saved profile is a [`Caveat::Stripped`], in this release's words or an earlier one's.
pub fn is_on_stripped_files(note: &str) -> bool {
    note.contains(STRIPPED) || note.contains(" is stripped; install its debug symbols")
}

/// Whether a sentence of a saved profile says that the answer leaves out what the user will take it to cover.
pub fn qualifies_the_answer(note: &str) -> bool {
    [" running child", " not checked for leaks", " did not load heaptrace's library", "The peak went from"]
        .iter()
        .any(|it| note.contains(it))
}

/// Whether a sentence of a saved profile is about debuginfod.
pub fn is_on_fetching(note: &str) -> bool {
    note.starts_with(FETCHING)
}

/// The sentences of a report, the gravest first.
pub fn notes(mut caveats: Vec<Caveat>) -> Vec<String> {
    caveats.sort_by_key(Caveat::severity);
    caveats.iter().map(Caveat::to_string).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caveat_that_limits_the_answer_is_known_by_its_sentence() {
        let limiting = vec![
            Caveat::RunningChildren(1),
            Caveat::RunningChildren(4),
            Caveat::ExitedUnchecked(2),
            Caveat::NotChecked { pid: 7, reason: "it was killed".into() },
            Caveat::PeakChanged { was: 1, is: 2 },
            Caveat::LibraryIgnored { program: "helper".into(), is_target: false },
        ];
        for note in notes(limiting) {
            assert!(qualifies_the_answer(&note), "{note}");
        }
        for note in notes(vec![Caveat::MappingsLost, Caveat::PythonPools]) {
            assert!(!qualifies_the_answer(&note), "{note}");
        }
    }

    #[test]
    fn the_gravest_comes_first_and_is_known_by_its_sentence() {
        let moved = Caveat::ProbeFault { fault: Fault::Moved, pid: 7, file: "/bin/db".into() };
        let notes = notes(vec![Caveat::MappingsLost, Caveat::PythonPools, moved.clone()]);
        assert_eq!(
            notes.iter().map(|note| Severity::is_wrong(note)).collect::<Vec<_>>(),
            [true, false, false]
        );
        assert!(notes[0].ends_with(&format!("{}.", moved.reason())) && notes[0].contains("; --growth"));
        assert!(notes[1].starts_with("Python"), "{notes:?}");
    }
}
