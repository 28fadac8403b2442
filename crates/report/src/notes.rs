//! The sentence of each note, and of each gap.

use std::collections::BTreeSet;
use std::path::PathBuf;

use heaptrace_profile::units::{bytes, count, counted, duration};
use heaptrace_profile::{Fault, Gap, GapKind, Note, Profile, SavedNote, Severity};

use crate::words::Words;

pub fn sentence(note: &Note) -> String {
    if let Note::Text(text, _) = note {
        return text.clone();
    }
    let label = if note.severity() == Severity::Wrong {
        "Calls are missing, so these figures are wrong: "
    } else {
        ""
    };
    let remedy = remedy(note).map(|remedy| format!("; {remedy}")).unwrap_or_default();
    format!("{label}{}{remedy}.", problem(note))
}

pub fn sentences(profile: &Profile) -> Vec<String> {
    profile.notes.iter().map(sentence).collect()
}

/// For a profile or a log.
pub fn saved(note: &Note) -> SavedNote {
    SavedNote::new(note, sentence(note))
}

/// What the user can do about it.
fn remedy(note: &Note) -> Option<&'static str> {
    use Note::*;
    Some(match note {
        ProbeFault { fault: Fault::CopiedUp, .. } => {
            "use --fast, which needs no probe there, or restart the process"
        }
        RewrittenOnOverlay { .. } => "restart the process",
        SplitDebugInfoMissing { .. } => {
            "put the .dwo files or their .dwp package beside it, or use --debug-dir"
        }
        ProbeFault { .. } => "--growth needs no probe there",
        NotPatched { .. } | ChildNotPatched { .. } => {
            "`heaptrace why` needs no patch, and with root neither does --sample-bytes without --fast"
        }
        WrapperNotPatched { .. } => "a trace without --fast probes it",
        PoolsNotPatched { .. } => "from 3.6 on, start it with PYTHONMALLOC=malloc",
        ProbedLate { .. } | NeverProbed(_) => "-p with --follow-forks on what starts them leaves no gap",
        ProbesSwapped { .. } => "--preload and Linux 6.12 have no such gap",
        RunningChildren(_) => "--tree takes every descendant",
        LibraryIgnored { .. } | NotInterposed { .. } | CannotJoin { .. } => {
            "to see it, trace it with root's privileges and without --preload"
        }
        GateBypassed { .. } | ChannelDamaged { .. } | RecorderLeft { .. } => "trace it again",
        LowMemory(_) => "raise the limit, or run heaptrace outside that cgroup and without --preload",
        GateFull(_) => "raise --sample-bytes",
        StillPatched { .. } => "the patches are harmless, and the next trace of it removes them",
        HiddenAllocator { allocator, .. } if allocator.starts_with("Go") => "`heaptrace why` reads it",
        GoSamplingOff { .. } => "--fast turns the sampling on",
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
        MergedBeforeNaming | FilterSeesHeaviest | SuppressSeesCallers => "save it with --group-by stack",
        CacheUnwritable { .. } => "set DEBUGINFOD_CACHE_PATH",
        ServerFailed { .. } => "check its URL, or raise the limit that it passed",
        DebugInfoUnusable { .. } => "reinstall its debug symbols",
        WrongDebugFile { .. } => "install the debug symbols of the version that is running",
        Overwritten { .. } => "restart the program, and replace its files by renaming from now on",
        BufferReduced(_) => "for a larger one, run heaptrace outside that memory limit",
        ExitedUnchecked(_) => "to check each process as it exits, let heaptrace start the command",
        InternalStatsNotSaved => "trace again with that option",
        BaseLacksSites | ProfileLacksSites => "save both with no filter and with --max-entries 0",
        BaseLostEvents(_) => "record it again with a larger --buffer-size",
        OtherLimits => "record both with the same options",
        _ => return None,
    })
}

fn problem(note: &Note) -> String {
    use Note::*;
    match note {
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
        ProbeFault { fault: Fault::CopiedUp, pid, file } => format!(
            "overlayfs has copied {} to its upper layer since process {pid} loaded it, so probes reach only that copy",
            file.display()
        ),
        RewrittenOnOverlay { file } => format!(
            "{} was rewritten on overlayfs after it was loaded, so its functions are not named, and an allocator in it \
             is not traced",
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
        RecorderLeft { pid } => format!("process {pid} stopped recording, because heaptrace had not run for some seconds"),
        LastCallsMissed { pid } => format!(
            "Process {pid} took the records of its last 20 ms or so with it when it ended or ran another program"
        ),
        ChildrenPolled => "With no probes, a child that runs another program and ends within a tenth of a second can be missed".into(),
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
        ProbesSwapped { pids, has_more } => {
            let listed = pids.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
            let (noun, whose, whom) = if pids.len() == 1 { ("Process", "its", "it") } else { ("Processes", "their", "them") };
            format!(
                "{noun} {listed}{} may have lost {whose} probes for a moment, as a related process or thread exited \
                 before heaptrace had seen {whom} start",
                if *has_more { " and others" } else { "" }
            )
        }
        MainThreadExited { pid, gap } => format!(
            "The main thread of process {pid} exited; calls in the next {} were missed if another tracer \
             detached from its allocator then",
            duration(*gap)
        ),
        MainThreadLost { pid, error } => {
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
        CutShort => "The trace was cut short, so later calls are missing".into(),
        WasOff(time) => format!(
            "The trace was off for {}, and allocations made then are not counted. Trends are those of the \
             last stretch for which it was on",
            duration(*time)
        ),
        TooCostly { percent, limit, advice } => format!(
            "The trace ended early: it cost {percent}% of a CPU, and --max-overhead allows {limit}%; --max-overhead 0 sets no limit{}",
            advice.as_ref().map(|advice| format!(". {}", advice.trim_end_matches('.'))).unwrap_or_default()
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
        PythonFramesMissing(number) => {
            format!("{} ran Python code whose frames could not be found", counted(*number, "stack"))
        }
        SourceMapUnusable { script, error } => {
            format!("The source map of {script} was not used ({error}), so its frames have the script's own names and lines")
        }
        SplitDebugInfoMissing { unit_file, file } => format!(
            "{} is missing, damaged or of another build, so frames in {} lack their inlined calls",
            unit_file.display(),
            file.display()
        ),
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
            format!("{} {} stripped, so some frames have no name", some_names(files), if files.len() == 1 { "is" } else { "are" })
        }
        Nameless(files) => format!("Frames without a name are in {}", some_names(files)),
        MoreNamesInDoubt => "Names are missing or in doubt in further files".into(),
        MergedBeforeNaming => "The profile was saved by caller before its frames were named, so merged stacks \
                               all count under the caller of the heaviest"
            .into(),

        ServerFailed { server, error } => format!("The debuginfod server {server} was given up: {error}"),
        NotFetched { server, files, reason } => {
            format!("The debuginfod server {server} gave no debug file for {}: {reason}", some_names(files))
        }
        CacheUnwritable { cache, error } => {
            format!("The debuginfod cache {} cannot be written, so downloads ended: {error}", cache.display())
        }
        FetchingSkipped => "The debuginfod downloads were skipped, so names or lines may be missing".into(),

        GoSamples { rate, is_from_start, is_current } => format!(
            "The figures of Go's heap are estimates from its runtime's own samples, one for every {}. They reach back to {}, and {}",
            bytes(*rate),
            if *is_from_start { "the start of the process" } else { "when that sampling was turned on" },
            if *is_current { "leave out garbage" } else { "can be two collections old" }
        ),
        GoSamplingOff { pid } => format!("Go takes no samples in process {pid}, so no line behind its heap is known"),
        GoNotRead { pid, error } => format!("The Go heap of process {pid} has no sites: {error}"),
        MallocNotTraced(error) => format!("What its C code takes from malloc is not shown: {error}"),

        PagesNotTraced(error) => format!("Page faults could not be traced, so code may go unnamed: {error}"),
        BlocksNotTraced(error) => format!("Its allocator could not be traced: {error}"),

        LoggedSizes(least, Some(most)) => format!("Only blocks from {least} bytes to {most} are logged"),
        LoggedSizes(least, None) => format!("Only blocks from {least} bytes to any size are logged"),
        UsableSizesUnknown => "Only glibc's usable sizes are known; other blocks count as their requested size".into(),
        LogLacksInit => "The log has no INIT record, so its start is missing".into(),
        LogLacksFini => "The log has no FINI record, so it is cut off: blocks listed as live may have been freed later".into(),
        LogDiffersFromFini => "The records do not add up to FINI's total, so some are missing and the live figures are uncertain".into(),
        LogMixesPrograms => "The log mixes several programs that it cannot tell apart, so the live figures are uncertain".into(),
        LogLacksFrees(blocks) => format!("The log lacks the free of {} whose address was handed out again", counted(*blocks, "block")),
        LogCutOff => "The log is cut off in its last line, which was skipped".into(),
        DoubleFrees(number) => format!("The log flags {}", counted(*number, "double free")),
        SkippedLines(lines, first) => format!("Skipped text that is no part of a log, on {}; the first is {first}", counted(*lines, "line")),

        RestSkipped(error) => format!("The rest of the file, after this profile, was skipped: {error}"),
        LastOfProfiles(number) => format!("This is the last of the {number} profiles in the file"),
        SitesMissing(figure, total, of_sites) => format!(
            "Sites are missing from the file, or its totals are wrong: `{figure}` is {} in the totals and {} over the sites",
            count(*total),
            count(*of_sites)
        ),
        InternalStatsNotSaved => "The profile was saved without --internal-stats, so it has none".into(),
        FilterSeesHeaviest => "The profile was saved by caller, so --filter sees only each heaviest stack".into(),
        LeaksHaveNoAges => "The saved check for leaks knows no ages, so --min-age leaves it out".into(),
        AgesInRanges(in_doubt, min_age, exact) => format!(
            "Ages were saved in ranges, so {} that may or may not be {} old is not counted as live. --min-age {} is exact",
            bytes(*in_doubt),
            duration(*min_age),
            duration(*exact)
        ),
        PreviousHadOtherAge => "The previous dump had another --min-age, so no change is shown".into(),

        PeakChanged(was, is) => format!("The peak went from {} to {}", bytes(*was), bytes(*is)),
        LeaksChanged(was, is) => format!("What nothing points to went from {} to {}; the sites here are by live bytes", bytes(*was), bytes(*is)),
        ProgramsSummed => "The processes of one program are summed, under the pid of one of them".into(),
        BaseLostEvents(events) => format!("The base lost {} of its events, so the growth is uncertain", count(*events)),
        BaseLacksSites => "The base was saved without some of its sites, and those look new here".into(),
        ProfileLacksSites => "The profile was saved without some of its sites, so their growth is missing".into(),
        OtherLimits => "The base was recorded with other limits on size, age or stack depth, which can look like growth".into(),
        OtherLength(was, is) => format!(
            "This trace ran for {} and the base for {}, so a steady leak or load differs by that alone",
            duration(*is),
            duration(*was)
        ),
        OtherBuild(module) => format!(
            "{module} is another build than in the base, so its frames are matched by function alone, and those \
             with no name may look new"
        ),

        Suppressed { stacks, bytes: size, measure, is_live, is_estimate, leaked_bytes, used_patterns, patterns } => {
            let (words, about) = (Words::of(*measure), if *is_estimate { "~" } else { "" });
            format!(
                "Suppressed: {} with {about}{} {}{}, by {used_patterns} of {}",
                counted(*stacks, "stack"),
                bytes(*size),
                if *is_live { words.live } else { words.allocated },
                leaked_bytes.map(|size| format!(", and {about}{} of leaks", bytes(size))).unwrap_or_default(),
                counted(*patterns, "pattern"),
            )
        }
        SuppressMissesSites => "The profile was saved without some of its sites, which --suppress cannot see; save all of them".into(),
        SuppressSeesCallers => "The profile was saved by caller, so --suppress sees only the caller of merged stacks".into(),
        SuppressLacksPointers => "A saved profile has no pointers, so a block that only suppressed ones point to still counts \
                                  as leaked; give --suppress to the trace"
            .into(),

        Text(text, _) => text.clone(),
        More(Some(number)) => format!("{} further notes on what could not be seen are left out", count(*number)),
        More(None) => "Further notes were left out".into(),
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

/// It completes "the budget may be met, but".
pub(crate) fn gap(gap: &Gap) -> String {
    let program = gap.program.as_deref().unwrap_or("a program");
    let reason = match gap.kind {
        GapKind::CutShort => "the trace was cut short".into(),
        GapKind::Truncated => "a part of the file is missing".into(),
        GapKind::NotTraced => format!("{program} was not traced"),
        GapKind::PythonPools => {
            format!("Python's small objects were left out; start {program} with PYTHONMALLOC=malloc")
        }
        GapKind::OwnHeap => format!("{program} has a heap that was not traced"),
        GapKind::Unclassified => "a note that was saved with no code may say that calls are missing".into(),
        GapKind::CallsMissing => "calls are missing".into(),
    };
    let remedy =
        gap.program.as_ref().map(|it| format!("; `leak:^{it}$` in a suppression file leaves it out"));
    reason + &remedy.unwrap_or_default()
}
