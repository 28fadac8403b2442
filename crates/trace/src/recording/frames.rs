//! Puts a runtime's frames in their places among the native ones.

use std::sync::Arc;

use heaptrace_binary::runtime::python::Group;
use heaptrace_binary::symbols::{Location, Symbolizer};
use heaptrace_profile::Frame;

/// One frame of a site's stack, or several where calls were inlined.
#[derive(Clone)]
pub enum Position {
    Native {
        location: Location,
        /// It is an interpreter's own, and so does not count towards the depth.
        is_interpreters: bool,
    },
    /// It was named when it was seen, since its code may die.
    Runtime(Arc<Frame>),
}

impl Position {
    pub fn location(&self) -> Option<&Location> {
        if let Self::Native { location, .. } = self { Some(location) } else { None }
    }

    pub fn counts(&self) -> bool {
        !matches!(self, Self::Native { is_interpreters: true, .. })
    }
}

/// The frames of each position, innermost first.
pub fn name(positions: &[Position], symbolizer: &mut Symbolizer) -> Vec<Vec<Arc<Frame>>> {
    let locations: Vec<Location> = positions.iter().filter_map(Position::location).cloned().collect();
    let mut native = symbolizer.resolve(&locations).into_iter();
    let frames = |position: &Position| match position {
        Position::Native { .. } => native.next().unwrap_or_default(),
        Position::Runtime(frame) => vec![frame.clone()],
    };
    positions.iter().map(frames).collect()
}

/// A thread's frames in its runtime.
#[derive(Default)]
pub struct RuntimeStack {
    pub groups: Vec<Group>,
    /// One of [`ending`](heaptrace_common::event::ending), or zero if there are no frames.
    pub ending: u32,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step<'a, T> {
    Native(&'a T),
    Runtime(&'a Arc<Frame>),
}

/// Each group goes just before the call of the evaluator that runs it. If both stacks are `whole` and the
/// evaluator has more calls than there are groups, the innermost has yet to link its frame.
pub(super) fn interleave<'a, T>(
    native: &'a [T],
    groups: &'a [Group],
    is_evaluator: impl Fn(&T) -> bool,
    whole: bool,
) -> Vec<Step<'a, T>> {
    let evaluators =
        if groups.is_empty() { 0 } else { native.iter().filter(|address| is_evaluator(address)).count() };
    let unlinked = if whole { evaluators.saturating_sub(groups.len()) } else { 0 };
    let mut groups =
        std::iter::repeat_n(&[][..], unlinked).chain(groups.iter().map(Vec::as_slice)).peekable();
    let mut steps = Vec::new();
    for address in native {
        steps.extend(groups.next_if(|_| is_evaluator(address)).unwrap_or_default().iter().map(Step::Runtime));
        steps.push(Step::Native(address));
    }
    steps.extend(groups.flatten().map(Step::Runtime));
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_precedes_its_evaluator() {
        let group = |lines: &[u32]| {
            lines.iter().map(|line| Arc::new(Frame { line: Some(*line), ..Frame::default() })).collect()
        };
        let groups = [group(&[10, 11]), group(&[20])];
        let merge = |native: &[u64], whole| {
            let number = |step| match step {
                Step::Native(&address) => address,
                Step::Runtime(frame) => frame.line.unwrap().into(),
            };
            interleave(native, &groups, |address| *address == 0, whole)
                .into_iter()
                .map(number)
                .collect::<Vec<u64>>()
        };
        assert_eq!(merge(&[1, 0, 2, 0, 3], true), [1, 10, 11, 0, 2, 20, 0, 3]);
        assert_eq!(merge(&[0, 1, 0, 0], true), [0, 1, 10, 11, 0, 20, 0]);
        assert_eq!(merge(&[1, 0, 2], false), [1, 10, 11, 0, 2, 20]);
    }
}
