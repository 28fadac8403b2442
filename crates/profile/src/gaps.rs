//! What keeps a trace from showing that a budget is met: memory may have been held that it did not see.

use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Profile;
use crate::caveat::{Caveat, Severity};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GapKind {
    /// The trace ended before its command, or before its time.
    CutShort,
    /// A part of the file that was read is missing.
    Truncated,
    NotTraced,
    PythonPools,
    /// A heap that no probe sees.
    OwnHeap,
    /// Any other, and those of later releases.
    #[serde(other)]
    CallsMissing,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gap {
    pub kind: GapKind,
    /// The name and the file of the one program that it concerns. A suppression of either excuses it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
}

impl From<GapKind> for Gap {
    fn from(kind: GapKind) -> Self {
        Self { kind, program: None, path: None }
    }
}

/// For a log, which has only sentences.
pub const CUT_SHORT: &str = "The trace was cut short, so later calls are missing.";

/// Logs and the profiles of earlier releases have only sentences, and these are their words.
const WORDS: [(GapKind, &[&str]); 5] = [
    (GapKind::CutShort, &[CUT_SHORT, "The trace ended early"]),
    (
        GapKind::Truncated,
        &[
            "The log has no ",
            "The log is cut off",
            "The log mixes several",
            "do not add up to FINI",
            "The rest of the file, after this profile",
        ],
    ),
    (GapKind::PythonPools, &["Python keeps objects of up to", "The pools of the Python in"]),
    (
        GapKind::OwnHeap,
        &[
            "PHP keeps a script's values",
            "memory is not counted",
            " of its own, and only what",
            "Where the compiler inlined",
        ],
    ),
    (
        GapKind::CallsMissing,
        &[
            "Calls are missing, so these figures are wrong",
            "Left out: ",
            " are not traced: ",
            " so it is not traced",
            " is not traced, since",
            " are not traced, because",
            " have no allocator that",
            " patched only after",
            " too soon to be patched",
            " it was loaded were not seen",
            " later calls may be missed",
            "The first calls after process",
            "Newly loaded code may be",
        ],
    ),
];

impl Gap {
    pub fn in_note(note: &str) -> Option<Self> {
        let found = WORDS.iter().find(|(_, words)| words.iter().any(|it| note.contains(it)));
        found.map(|(kind, _)| (*kind).into())
    }

    /// The same for one program, unless it names one already.
    pub fn of_program(self, name: &str, path: Option<&Path>) -> Self {
        let path = self.path.or(path.map(|path| path.to_string_lossy().into()));
        Self { program: self.program.or(Some(name.into())), path, ..self }
    }
}

impl Caveat {
    /// Whatever limits the figures is a gap, unless it is listed here as none.
    pub fn gap(&self) -> Option<Gap> {
        use Caveat::*;
        let (kind, file) = match self {
            _ if self.severity() == Severity::Wrong => (GapKind::CallsMissing, None),
            _ if self.severity() == Severity::Minor => return None,
            // The user chose the processes and the time.
            ChildrenNotFollowed | RunningChildren(_) | WasOff(_) => return None,
            // A budget counts these blocks as unchecked.
            ExitedUnchecked(_) | NotChecked { .. } | CheckInDoubt { .. } => return None,
            // No block is known to be missing: the figures are right, or too high.
            MissedFrees(_) | UnlistedShrinkage(_) | PagesOfExited | UnfinishedCalls(_) => return None,
            MainThreadExited { gap: Ok(_), .. } | SkippedTracepoints(_) | UnknownRecords(_) => return None,
            PeakChanged { .. } | StillPatched { .. } | CopyNotRestored { .. } => return None,
            HeapsNotMeasured { .. } | MergedBeforeNaming => return None,

            TooCostly { .. } | LowMemory(_) => (GapKind::CutShort, None),
            LibraryIgnored { .. } => (GapKind::NotTraced, None),
            NotInterposed { file, .. } => (GapKind::NotTraced, Some(file)),
            PythonPools | PoolsNotPatched { .. } => (GapKind::PythonPools, None),
            PhpHeap | NoAllocator { .. } => (GapKind::OwnHeap, None),
            HiddenAllocator { file, .. }
            | OwnRustAllocator { file }
            | OwnOperatorNew { file, .. }
            | WrapperNotPatched { file } => (GapKind::OwnHeap, Some(file)),
            _ => (GapKind::CallsMissing, None),
        };
        let program = self.untraced_program().filter(|_| kind == GapKind::NotTraced);
        Some(Gap { kind, program, path: file.map(|file| file.to_string_lossy().into()) })
    }
}

/// It completes "the budget may be met, but".
impl fmt::Display for Gap {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let program = self.program.as_deref().unwrap_or("a program");
        match self.kind {
            GapKind::CutShort => write!(out, "the trace was cut short"),
            GapKind::Truncated => write!(out, "a part of the file is missing"),
            GapKind::NotTraced => write!(out, "{program} was not traced"),
            GapKind::PythonPools => {
                write!(out, "Python's small objects were left out; start {program} with PYTHONMALLOC=malloc")
            }
            GapKind::OwnHeap => write!(out, "{program} has a heap that was not traced"),
            GapKind::CallsMissing => write!(out, "calls are missing"),
        }?;
        self.program.iter().try_for_each(|it| write!(out, "; `leak:^{it}$` in a suppression file excuses it"))
    }
}

impl Profile {
    pub fn all_gaps(&self) -> Vec<Gap> {
        let mut gaps = self.gaps.clone().unwrap_or_else(|| {
            let untraced =
                self.untraced_programs.iter().map(|it| Gap::from(GapKind::NotTraced).of_program(it, None));
            self.notes.iter().filter_map(|note| Gap::in_note(note)).chain(untraced).collect()
        });
        if self.endings.iter().any(|ending| ending.signal.is_some() || ending.out_of_memory) {
            gaps.push(GapKind::CutShort.into());
        }
        gaps.sort();
        gaps.dedup();
        gaps
    }

    pub fn add_gap(&mut self, kind: GapKind) {
        self.gaps = Some([self.all_gaps(), vec![kind.into()]].concat());
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_log_tells_the_same_gaps_by_its_sentences() {
        use Caveat::*;
        let (file, error, pid) = (|| "/bin/db".into(), || "it failed".to_owned(), 7);
        let gaps = [
            PythonPools,
            PhpHeap,
            GateFull(1),
            LowMemory(1),
            PoolsNotPatched { file: file() },
            WrapperNotPatched { file: file() },
            HiddenAllocator { allocator: "jemalloc", file: file() },
            OwnRustAllocator { file: file() },
            OwnOperatorNew { file: file(), is_probed: true },
            OwnOperatorNew { file: file(), is_probed: false },
            NoAllocator { process: "db".into(), is_pool: false },
            AllocatorNotTraced { allocator: "musl".into(), file: file(), error: error() },
            Undecodable { function: "malloc".into(), file: file() },
            LateAllocator { allocator: "musl".into(), file: file(), gap: Duration::ZERO },
            ChildNotPatched { pid, error: error() },
            MainThreadExited { pid, gap: Err(error()) },
            GapAfterExec { pid, error: None },
            NewCodeUnreadable { error: error() },
            LeftOut { reason: error() },
            PatchedLate { times: 1, longest: Duration::ZERO },
            ExitedUnpatched(1),
            TooManyProcesses(2),
            ProcessesWithNoAllocator(2),
        ];
        let kinds =
            |caveat: &Caveat| [caveat.gap(), Gap::in_note(&caveat.to_string())].map(|it| Some(it?.kind));
        for caveat in gaps {
            assert!(matches!(kinds(&caveat), [Some(one), Some(other)] if one == other), "{caveat}");
        }
        for caveat in
            [ChildrenNotFollowed, MissedFrees(1), MappingsLost, WasOff(Duration::ZERO), UnfinishedCalls(1)]
        {
            assert_eq!(kinds(&caveat), [None; 2], "{caveat}");
        }
    }
}
