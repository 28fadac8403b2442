//! The names of types and of the steps of paths. Each is kept once, and has a number.

use std::rc::Rc;

use foldhash::HashMap;
use heaptrace_profile::census::Kind;
use heaptrace_profile::units;

/// Up to here each size is a type of its own, and beyond it each doubling is.
const EXACT_SIZES: u64 = 256;

/// One part of a path. Each has its own punctuation, so a path is their plain sum.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Segment {
    /// A variable, or a field with what goes before it: `.cache`, `->next`.
    Field(Rc<str>),
    /// A module. Its variables are never taken together.
    Scope(Rc<str>),
    /// The local variables of a function. A path is shown from its last one on.
    Frame(Rc<str>),
    /// Somewhere that has no variables, such as a stack.
    Place(Rc<str>),
    /// Any element of a collection.
    Element,
}

impl Segment {
    pub fn text(&self) -> &str {
        match self {
            Self::Field(text) | Self::Scope(text) | Self::Frame(text) | Self::Place(text) => text,
            Self::Element => "[…]",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SegmentId(u32);

/// The segments that one reference adds to a path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Step(pub(super) u32);

impl Step {
    /// It adds none, as from a smart pointer to its object.
    pub const SAME: Self = Self(0);
    /// The object is a part of the one that refers to it, and so is all that it leads to.
    pub const INSIDE: Self = Self(1);
    /// The path goes no further: it is too long, or more of it would say nothing.
    pub const CUT: Self = Self(2);
    pub const ELEMENT: Self = Self(3);
    /// To a key of a map.
    pub const KEY: Self = Self(4);
    const STARTS_WITH_FRAME: u32 = 1 << 31;

    pub(super) fn is_named(self) -> bool {
        self.0 >= Self::ELEMENT.0
    }

    pub(super) fn starts_with_frame(self) -> bool {
        self.0 & Self::STARTS_WITH_FRAME != 0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct TypeId(pub(super) u32);

pub(crate) struct Labels {
    segments: Vec<Segment>,
    segment_ids: HashMap<Segment, SegmentId>,
    /// Each is another step and one more segment.
    steps: Vec<(Step, SegmentId)>,
    step_ids: HashMap<(Step, SegmentId), Step>,
    pub(super) types: Vec<(Rc<str>, Kind)>,
    type_ids: HashMap<Rc<str>, TypeId>,
    untyped: HashMap<(Kind, u64), TypeId>,
    classes: HashMap<TypeId, (Segment, bool)>,
}

impl Default for Labels {
    fn default() -> Self {
        let (segment_ids, step_ids, types, type_ids, untyped, classes) = Default::default();
        let steps = vec![(Step::SAME, Self::ELEMENT); Step::ELEMENT.0 as usize];
        let mut labels =
            Self { segments: Vec::new(), segment_ids, steps, step_ids, types, type_ids, untyped, classes };
        labels.step(Segment::Element);
        labels.attribute(Step::SAME, "<key>");
        labels.type_named("", Kind::Data);
        labels
    }
}

impl Labels {
    pub const ELEMENT: SegmentId = SegmentId(0);
    /// The type of what a runtime keeps one variable in.
    pub const CELL: &str = "cell of a variable";

    pub fn segment(&mut self, segment: Segment) -> SegmentId {
        *self.segment_ids.entry(segment).or_insert_with_key(|segment| {
            self.segments.push(segment.clone());
            SegmentId(self.segments.len() as u32 - 1)
        })
    }

    /// A frame takes the place of all that came before it.
    pub fn extend(&mut self, step: Step, segment: SegmentId) -> Step {
        *self.step_ids.entry((step, segment)).or_insert_with(|| {
            let is_frame = matches!(self.segments[segment.0 as usize], Segment::Frame(_));
            self.steps.push((if is_frame { Step::SAME } else { step }, segment));
            let flag = if is_frame || step.starts_with_frame() { Step::STARTS_WITH_FRAME } else { 0 };
            Step((self.steps.len() as u32 - 1) | flag)
        })
    }

    pub fn step(&mut self, segment: Segment) -> Step {
        self.then(Step::SAME, segment)
    }

    pub fn then(&mut self, step: Step, segment: Segment) -> Step {
        let segment = self.segment(segment);
        self.extend(step, segment)
    }

    /// `.name`
    pub fn attribute(&mut self, step: Step, name: &str) -> Step {
        self.then(step, Segment::Field(format!(".{name}").into()))
    }

    pub fn type_named(&mut self, name: &str, kind: Kind) -> TypeId {
        *self.type_ids.entry(name.into()).or_insert_with_key(|name| {
            self.types.push((name.clone(), kind));
            TypeId(self.types.len() as u32 - 1)
        })
    }

    /// A block of no known type goes by what it looks like, and by its size.
    #[inline]
    pub fn untyped(&mut self, kind: Kind, size: u64) -> TypeId {
        let most = if size <= EXACT_SIZES { size } else { size.checked_next_power_of_two().unwrap_or(size) };
        self.untyped.get(&(kind, most)).copied().unwrap_or_else(|| {
            let sizes = if most <= EXACT_SIZES {
                format!("{most} B")
            } else {
                format!("up to {}", units::bytes(most))
            };
            let found = self.type_named(&format!("{} ({sizes})", format!("{kind:?}").to_lowercase()), kind);
            *self.untyped.entry((kind, most)).or_insert(found)
        })
    }

    /// A class with which a path may start, by its short and its full name. `is_own` says that the program's authors wrote it.
    pub fn class_named(&mut self, name: &str, full_name: &str, is_own: bool) -> TypeId {
        let id = self.type_named(name, Kind::Class);
        self.classes.insert(id, (Segment::Frame(full_name.into()), is_own));
        id
    }

    pub(super) fn class(&self, id: TypeId) -> Option<(&Segment, bool)> {
        self.classes.get(&id).map(|(segment, is_own)| (segment, *is_own))
    }

    pub fn type_name(&self, id: TypeId) -> &str {
        &self.types[id.0 as usize].0
    }

    pub(super) fn get(&self, id: SegmentId) -> &Segment {
        &self.segments[id.0 as usize]
    }

    /// In the order of the path.
    pub(super) fn segments_of(&self, mut step: Step) -> Vec<SegmentId> {
        let mut segments = Vec::new();
        while step.is_named() {
            let (before, segment) = self.steps[(step.0 & !Step::STARTS_WITH_FRAME) as usize];
            segments.insert(0, segment);
            step = before;
        }
        segments
    }
}
