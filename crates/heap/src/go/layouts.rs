//! Where a value has pointers, what each is called in a path, and what it is declared to point to.

use std::rc::Rc;

use foldhash::HashMap;
use heaptrace_binary::types::Die;
use heaptrace_profile::census::Kind;

use super::descriptors::{Field, Shape, Type};
use super::guess::Origin;
use super::{FIRST_HINT, GoHeap};
use crate::census::{Context, Hint, Segment, Step, TypeId};

/// The types of these packages are means of holding things. Their fields say nothing of the program.
const MEANS: [&str; 5] = ["runtime.", "sync.", "atomic.", "list.", "weak."];
pub(super) const COLLECTIONS: [&str; 3] = ["sync.Map", "sync.Pool", "list.List"];
/// A type cannot contain itself, unless it is damaged.
pub(super) const DEEPEST: u32 = 24;
const MOST_SLOTS: usize = 1 << 14;

/// What a pointer is taken to point to. Types are given by the addresses of their descriptors.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Target {
    Unknown(Origin),
    Value(u64),
    /// A value among the variables, of a type that only debug information describes.
    Declared(Die),
    /// The array behind a slice or a channel.
    Elements(u64),
    Text,
    /// Zero if its type is not known.
    Map(u64),
    Channel,
    /// With the address of its function, once that is known.
    Closure(u64),
    /// A goroutine as a root, with its stack.
    Goroutine,
    Variable,
}

/// A target, with what is needed of it for each object.
pub(super) struct Expected {
    pub target: Target,
    pub label: TypeId,
    /// Of the value or of an element.
    pub element: Option<TypeId>,
    pub size: u64,
    pub has_pointers: bool,
    /// With a bit for each of their first 64 words that is a pointer.
    slots: Option<(Rc<[Slot]>, u64)>,
}

#[derive(Clone)]
pub(super) struct Slot {
    pub offset: u64,
    pub step: Step,
    pub kind: SlotKind,
}

#[derive(Clone)]
pub(super) enum SlotKind {
    Pointer(Hint),
    Slice(Hint),
    /// With its descriptor, or zero.
    Interface(u64),
    Array {
        stride: u64,
        count: u64,
        slots: Rc<[Slot]>,
    },
    /// No pointer, but a collection of a library. Its length is at this offset, if it has one.
    Collection(TypeId, Option<u64>),
}

#[derive(Default)]
pub(super) struct Layouts {
    all: Vec<Expected>,
    hints: HashMap<Target, Hint>,
}

/// A value within another.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub offset: u64,
    pub step: Step,
    pub depth: u32,
    /// It is a part of one of [`MEANS`], or of a map.
    pub is_internal: bool,
}

impl Layouts {
    #[inline(always)]
    pub fn get(&self, hint: Hint) -> &Expected {
        &self.all[(hint - FIRST_HINT) as usize]
    }

    pub fn has(&self, target: Target) -> bool {
        self.hints.contains_key(&target)
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }
}

impl Position {
    pub fn new(step: Step) -> Self {
        Self { offset: 0, step, depth: 0, is_internal: false }
    }
}

pub(super) fn is_internal(name: &str) -> bool {
    MEANS.iter().any(|package| name.starts_with(package))
}

/// It is a part of a map: a bucket, or a group from Go 1.24 on.
fn is_bucket(found: &Type) -> bool {
    matches!(found.fields(), [first, second, ..] if matches!((&*first.name, &*second.name), ("topbits", "keys") | ("ctrl", "slots")))
}

/// The types of the main package go without it, as in its source.
fn shown(name: &str) -> String {
    let mut parts = name.split("main.");
    let first = String::from(parts.next().unwrap_or_default());
    parts.fold(first, |text, part| {
        let is_in_word = text.ends_with(|c: char| c.is_alphanumeric() || c == '_' || c == '/');
        text + if is_in_word { "main." } else { "" } + part
    })
}

/// The words that are pointers, of the first 64.
fn bits_of(slots: &[Slot], base: u64) -> u64 {
    let bit = |offset: u64| 1u64.unbounded_shl((base + offset).min(512) as u32 / 8);
    let of = |slot: &Slot| match &slot.kind {
        SlotKind::Pointer(_) | SlotKind::Slice(_) => bit(slot.offset),
        SlotKind::Interface(_) => bit(slot.offset + 8),
        SlotKind::Array { stride, count, slots } => {
            let starts =
                (0..*count).map(|index| base + slot.offset + index * stride).take_while(|it| *it < 512);
            starts.fold(0, |bits, start| bits | bits_of(slots, start))
        }
        SlotKind::Collection(..) => 0,
    };
    slots.iter().fold(0, |bits, slot| bits | of(slot))
}

impl GoHeap<'_> {
    #[inline]
    pub(super) fn hint(&mut self, context: &mut Context, target: Target) -> Hint {
        self.layouts.hints.get(&target).copied().unwrap_or_else(|| self.add_target(context, target))
    }

    #[cold]
    fn add_target(&mut self, context: &mut Context, target: Target) -> Hint {
        let mut described = |address| self.process.descriptors.get(&mut context.reader, address);
        let (found, name, element) = match target {
            Target::Value(address) | Target::Elements(address) => {
                let Some(found) = described(address) else {
                    return self.hint(context, Target::Unknown(Origin::ANY));
                };
                // The runtime's own words would say little.
                let element = if ["*runtime.timer", "runtime.timerWhen"].contains(&&*found.name) {
                    "timers"
                } else {
                    &found.name
                };
                let element = element.replace("uint8", "byte");
                let name = match target {
                    _ if is_bucket(&found) => "map buckets".into(),
                    Target::Value(_) => found.name.clone(),
                    _ => format!("[]{}", found.name.replace("uint8", "byte")),
                };
                (Some(found.clone()), name, Some(element))
            }
            Target::Map(address) => match described(address) {
                Some(map) if let Shape::Map { key, value, .. } = map.shape => {
                    // A set goes by its keys.
                    let element = described(value).filter(|it| it.size > 0).or_else(|| described(key));
                    (None, map.name.clone(), element.map(|it| it.name.clone()))
                }
                _ => (None, "map".into(), None),
            },
            Target::Closure(code) => (None, format!("closure {}", self.function_name(code)), None),
            Target::Text => (None, "string".into(), None),
            Target::Channel => (None, "channel".into(), None),
            Target::Goroutine => (None, "goroutine".into(), None),
            Target::Unknown(_) | Target::Declared(_) | Target::Variable => (None, String::new(), None),
        };
        let kind = if target == Target::Text { Kind::Text } else { Kind::Class };
        let mut label = |name: String| context.labels.type_named(&shown(&name), kind);
        let (size, has_pointers) = found.map_or((0, false), |it| (it.size, it.has_pointers));
        let expected = Expected {
            target,
            label: label(name),
            element: element.map(label),
            size,
            has_pointers,
            slots: None,
        };
        self.layouts.all.push(expected);
        let hint = FIRST_HINT + self.layouts.all.len() as Hint - 1;
        self.layouts.hints.insert(target, hint);
        hint
    }

    /// Of a value or of one element, with a bit for each of its first 64 words that is a pointer.
    #[inline]
    pub(super) fn slots(&mut self, context: &mut Context, hint: Hint) -> (Rc<[Slot]>, u64) {
        self.layouts.get(hint).slots.clone().unwrap_or_else(|| self.find_slots(context, hint))
    }

    #[cold]
    fn find_slots(&mut self, context: &mut Context, hint: Hint) -> (Rc<[Slot]>, u64) {
        let mut slots = Vec::new();
        match self.layouts.get(hint).target {
            Target::Value(address) => self.add_slots(context, address, Position::new(Step::SAME), &mut slots),
            Target::Elements(address) => {
                self.add_slots(context, address, Position::new(Step::ELEMENT), &mut slots)
            }
            Target::Declared(die) => self
                .types
                .clone()
                .map(|types| self.add_declared(context, &types, die, Position::new(Step::SAME), &mut slots)),
            _ => None,
        };
        let found = (slots[..].into(), bits_of(&slots, 0));
        self.layouts.all[(hint - FIRST_HINT) as usize].slots.insert(found).clone()
    }

    pub(super) fn add_slots(
        &mut self,
        context: &mut Context,
        descriptor: u64,
        at: Position,
        slots: &mut Vec<Slot>,
    ) -> Option<()> {
        let found = self.process.descriptors.get(&mut context.reader, descriptor)?;
        (found.has_pointers && at.depth < DEEPEST && slots.len() < MOST_SLOTS).then_some(())?;
        let channel = self.process.channel.address;
        let mut pointer = |target| SlotKind::Pointer(self.hint(context, target));
        let kind = match found.shape {
            Shape::Plain => return None,
            Shape::Pointer(to) if to == channel => pointer(Target::Channel),
            Shape::Pointer(to) => pointer(Target::Value(to)),
            Shape::UnsafePointer => {
                pointer(Target::Unknown(if at.is_internal { Origin::INTERNAL } else { Origin::ANY }))
            }
            Shape::Text => pointer(Target::Text),
            Shape::Map { .. } => pointer(Target::Map(descriptor)),
            Shape::Channel => pointer(Target::Channel),
            Shape::Function => pointer(Target::Closure(0)),
            Shape::Slice(element) => SlotKind::Slice(self.hint(context, Target::Elements(element))),
            Shape::Interface => SlotKind::Interface(descriptor),
            Shape::Array(element, count) => {
                let step =
                    if at.is_internal { at.step } else { context.labels.then(at.step, Segment::Element) };
                let (stride, mut inner) = (found.size.checked_div(count)?, Vec::new());
                self.process.descriptors.get(&mut context.reader, element).filter(|it| it.size == stride)?;
                self.add_slots(
                    context,
                    element,
                    Position { offset: 0, step, depth: at.depth + 1, ..at },
                    &mut inner,
                );
                SlotKind::Array { stride, count: if stride < 8 { 0 } else { count }, slots: inner.into() }
            }
            Shape::Struct(_) => return self.add_fields(context, &found, at, slots),
        };
        slots.push(Slot { offset: at.offset, step: at.step, kind });
        Some(())
    }

    fn add_fields(
        &mut self,
        context: &mut Context,
        owner: &Type,
        at: Position,
        slots: &mut Vec<Slot>,
    ) -> Option<()> {
        let slot = |offset, step, kind| Slot { offset: at.offset + offset, step, kind };
        if COLLECTIONS.contains(&&*owner.name) {
            let label = context.labels.type_named(&owner.name, Kind::Class);
            slots.push(slot(0, at.step, SlotKind::Collection(label, owner.field("len").map(|it| it.offset))));
        }
        // The only sign of what an `atomic.Pointer` points to is an empty array.
        if owner.name.starts_with("atomic.Pointer[")
            && let Some(to) = self.process.descriptors.behind(&mut context.reader, owner, "_")
            && owner.fields().len() > 2
        {
            slots.push(slot(0, at.step, SlotKind::Pointer(self.hint(context, Target::Value(to.address)))));
            return Some(());
        }
        let is_internal = is_internal(&owner.name) || is_bucket(owner);
        for field in owner.fields() {
            if field.name == "overflow" && is_bucket(owner) {
                let next = SlotKind::Pointer(self.hint(context, Target::Elements(owner.address)));
                slots.push(slot(field.offset, Step::SAME, next));
                continue;
            }
            let Some(inner) = self.process.descriptors.get(&mut context.reader, field.descriptor) else {
                continue;
            };
            if inner.has_pointers && inner.size <= owner.size - field.offset {
                let step = step_to(context, owner, field, &inner, at);
                let at =
                    Position { offset: at.offset + field.offset, step, depth: at.depth + 1, is_internal };
                self.add_slots(context, field.descriptor, at, slots);
            }
        }
        Some(())
    }
}

fn step_to(context: &mut Context, owner: &Type, field: &Field, inner: &Type, at: Position) -> Step {
    let is_entry = |names: [&str; 2]| owner.fields().iter().map(|it| &*it.name).eq(names);
    match (owner.name.split('[').next().unwrap_or_default(), &*field.name) {
        ("runtime._defer", "link") => context.labels.attribute(at.step, "link"),
        ("list.Element", "Value") | ("sync.entry", "key" | "value") => {
            context.labels.then(at.step, Segment::Element)
        }
        _ if is_internal(&owner.name)
            || is_bucket(owner)
            || (at.is_internal && is_entry(["key", "elem"])) =>
        {
            at.step
        }
        // Its fields count as the owner's.
        _ if field.is_embedded && matches!(inner.shape, Shape::Struct(_)) && !is_internal(&inner.name) => {
            at.step
        }
        (_, name) => context.labels.attribute(at.step, name),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_main_package_is_left_out() {
        assert_eq!(super::shown("map[main.Key][]*main.Session"), "map[Key][]*Session");
        assert_eq!(super::shown("domain.Pair[a/main.T]"), "domain.Pair[a/main.T]");
    }
}
