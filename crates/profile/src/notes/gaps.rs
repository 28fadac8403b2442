//! What keeps a trace from showing that a budget is met: memory may have been held that it did not see.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Note, Severity};
use crate::Profile;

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
    /// A saved note has only its sentence, which may tell of any of these.
    Unclassified,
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

impl Gap {
    /// The same for one program, unless it names one already.
    pub fn of_program(self, name: &str, path: Option<&Path>) -> Self {
        let path = self.path.or(path.map(|path| path.to_string_lossy().into()));
        Self { program: self.program.or(Some(name.into())), path, ..self }
    }
}

impl Note {
    /// Whatever limits the figures is a gap, unless it is listed here as none.
    pub fn gap(&self) -> Option<Gap> {
        use Note::*;
        let (kind, file) = match self {
            _ if self.severity() == Severity::Wrong => (GapKind::CallsMissing, None),
            _ if self.severity() == Severity::Minor => return None,
            _ if self.severity() == Severity::Unknown => (GapKind::Unclassified, None),
            // The user chose the processes and the time.
            ChildrenNotFollowed | RunningChildren(_) | WasOff(_) | LoggedSizes(..) => return None,
            // A budget counts these blocks as unchecked.
            ExitedUnchecked(_) | NotChecked { .. } | CheckInDoubt { .. } => return None,
            // No block is known to be missing: the figures are right, or too high.
            MissedFrees(_) | UnlistedShrinkage(_) | PagesOfExited | UnfinishedCalls(_) => return None,
            MainThreadExited { .. } | SkippedTracepoints(_) | UnknownRecords(_) => return None,
            StillPatched { .. } | CopyNotRestored { .. } => return None,
            HeapsNotMeasured { .. } | MergedBeforeNaming | LogLacksFrees(_) | SkippedLines(..) => {
                return None;
            }
            PagesNotTraced(_) | BlocksNotTraced(_) => return None,
            // They are about what a report makes of the figures, not about what the trace saw.
            SitesMissing(..) | FilterSeesHeaviest | LeaksHaveNoAges | AgesInRanges(..) => return None,
            PeakChanged(..) | LeaksChanged(..) | BaseLostEvents(_) | BaseLacksSites => return None,
            ProfileLacksSites | OtherLimits | OtherLength(..) | OtherBuild(_) => return None,
            SuppressMissesSites | SuppressSeesCallers | SuppressLacksPointers => return None,

            LogLacksInit | LogLacksFini | LogDiffersFromFini | LogMixesPrograms => (GapKind::Truncated, None),
            LogCutOff | RestSkipped(_) => (GapKind::Truncated, None),
            CutShort | TooCostly { .. } | LowMemory(_) => (GapKind::CutShort, None),
            LibraryIgnored { .. } => (GapKind::NotTraced, None),
            NotInterposed { file, .. } => (GapKind::NotTraced, Some(file)),
            PythonPools | PoolsNotPatched { .. } => (GapKind::PythonPools, None),
            GoSamples { .. } | GoSamplingOff { .. } | GoNotRead { .. } => (GapKind::OwnHeap, None),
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

impl Profile {
    pub fn all_gaps(&self) -> Vec<Gap> {
        let mut gaps = self.method.gaps.clone().unwrap_or_else(|| {
            let untraced = self
                .method
                .untraced_programs
                .iter()
                .map(|it| Gap::from(GapKind::NotTraced).of_program(it, None));
            self.notes.iter().filter_map(Note::gap).chain(untraced).collect()
        });
        if self.endings.iter().any(|ending| ending.signal.is_some() || ending.out_of_memory) {
            gaps.push(GapKind::CutShort.into());
        }
        gaps.sort();
        gaps.dedup();
        gaps
    }

    pub fn add_gap(&mut self, kind: GapKind) {
        self.method.gaps = Some([self.all_gaps(), vec![kind.into()]].concat());
    }
}
