//! What to call a frame, and when two frames are the same place.

use std::borrow::Cow;
use std::sync::Arc;

use crate::{Frame, GroupBy, Incomplete, Site};

/// A frame's identity, as precise as what is known of it.
#[derive(PartialEq, Eq, Hash)]
pub enum Place<'a> {
    Exact(&'a Frame),
    Line {
        module: Option<&'a str>,
        function: &'a str,
        file: Option<&'a str>,
        line: u32,
    },
    InFunction {
        module: Option<&'a str>,
        function: &'a str,
        offset: Option<u64>,
    },
    InModule {
        module: Option<&'a str>,
        offset: u64,
    },
    /// Anywhere in a function that has no name.
    Function {
        module: Option<&'a str>,
        start: u64,
    },
    Address(u64),
    /// Nameless code whose address means nothing in another run.
    Unknown,
}

impl Frame {
    /// The function, else `module+0xOFFSET`, else the address. The offset is that of the function's start, if
    /// that is known, and else of the return address.
    pub fn label(&self) -> Cow<'_, str> {
        match (&self.function, self.module_name(), self.function_start().or(self.offset)) {
            (Some(function), ..) => Cow::Borrowed(function),
            (None, Some(module), Some(offset)) => format!("{module}+{offset:#x}").into(),
            (None, Some(module), None) => format!("{:#x} in {module}", self.address).into(),
            (None, None, _) => format!("{:#x}", self.address).into(),
        }
    }

    /// Where the function starts, counted as `offset` is.
    pub fn function_start(&self) -> Option<u64> {
        self.offset?.checked_sub(self.function_offset?)
    }

    /// `module+0xOFFSET` for the return address and for the function's start, whether or not that has a name.
    pub fn offset_labels(&self) -> impl Iterator<Item = String> {
        let offsets = [self.offset, self.function_start()].into_iter().flatten();
        offsets.filter_map(|offset| Some(format!("{}+{offset:#x}", self.module_name()?)))
    }

    /// What `--filter` looks at.
    pub fn label_contains(&self, text: &str) -> bool {
        match self.function {
            Some(ref function) => function.contains(text),
            None => self.label().contains(text) || self.offset_labels().any(|label| label.contains(text)),
        }
    }

    /// `file:line`, or as much of it as is known.
    pub fn source(&self) -> Option<String> {
        let file = self.file.as_deref()?;
        Some(self.line.map_or_else(|| file.to_owned(), |line| format!("{file}:{line}")))
    }

    /// The module's file name, without its directory.
    pub fn module_name(&self) -> Option<&str> {
        self.module.as_deref().map(file_name)
    }

    /// Two calls on one source line are one place. Without lines, each return address is its own, but
    /// all those of a function with no name are one.
    pub fn place(&self) -> Place<'_> {
        let module = self.module.as_deref();
        match (self.function.as_deref(), self.line.filter(|line| *line > 0), self.offset) {
            (Some(function), Some(line), _) => {
                Place::Line { module, function, file: self.file.as_deref(), line }
            }
            (Some(function), None, offset) => {
                Place::InFunction { module, function, offset: offset.or(Some(self.address)) }
            }
            (None, _, Some(offset)) => self.nameless_place(module, offset, true),
            (None, _, None) => Place::Address(self.address),
        }
    }

    fn nameless_place<'a>(&self, module: Option<&'a str>, offset: u64, by_function: bool) -> Place<'a> {
        match self.function_start().filter(|_| by_function) {
            Some(start) => Place::Function { module, start },
            None => Place::InModule { module, offset },
        }
    }

    /// [`Self::place`] in terms that hold in another run, whose files may have other names. Unless both runs have
    /// this very build, lines and offsets may have moved, and only the function is compared. Calls with no name
    /// are told apart unless `by_function`.
    pub fn place_across_runs(&self, both_have_build: bool, by_function: bool) -> Place<'_> {
        let (file, is_stable) =
            (self.file.as_deref().map(file_name), both_have_build || self.build_id.is_none());
        let module = self.build_id.as_deref().filter(|_| both_have_build).or(self.module_name());
        match (self.function.as_deref(), self.line.filter(|line| *line > 0), self.offset) {
            (Some(function), ..) if !is_stable => Place::Line { module: None, function, file, line: 0 },
            (Some(function), Some(line), _) => Place::Line { module, function, file, line },
            // A JIT lays a function out differently in each run.
            (Some(function), None, _) => Place::InFunction {
                module,
                function,
                offset: module.and(self.function_offset.or(self.offset)),
            },
            (None, _, Some(offset)) => self.nameless_place(module, offset, by_function),
            (None, _, None) => Place::Unknown,
        }
    }
}

impl Site {
    /// The frames that all of the site's figures passed through: of stacks merged by caller, only that.
    pub fn common_frames(&self, group_by: GroupBy) -> &[Arc<Frame>] {
        let caller = self.frames.get(self.caller..=self.caller);
        caller.filter(|_| group_by == GroupBy::Caller && self.merged.is_some()).unwrap_or(&self.frames)
    }

    /// `None` for a complete stack, and for a site that never had one.
    pub fn incomplete_cause(&self) -> Option<Incomplete> {
        self.incomplete.or((!self.frames.is_empty()).then_some(Incomplete::Stuck)).filter(|_| !self.complete)
    }

    /// The first frame outside allocator wrappers, once the profile is selected.
    pub fn caller_frame(&self) -> Option<&Frame> {
        self.frames.get(self.caller).map(|frame| &**frame)
    }
}

pub fn file_name(path: &str) -> &str {
    let path = path.strip_suffix(" (deleted)").unwrap_or(path);
    path.rsplit('/').next().unwrap_or(path)
}
