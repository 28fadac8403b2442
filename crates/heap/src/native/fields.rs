//! Tells what one word of a value is: the field that it lies in, and what it points to.

use super::containers::Storage;
use super::layouts::{LayoutId, Layouts, Length, Member, Record, Role, Shape, TypeRef};
use crate::census::{Collection, Context, Labels, Step, Visitor};

/// What a pointer is known to point to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Target {
    Unknown,
    Text,
    Value(LayoutId),
    /// Of a collection, with how many of them are in use if that is known.
    Elements(LayoutId, Option<u64>),
    /// A block that has a value at this offset, and before that links to more of its kind.
    Node(LayoutId, u64),
    /// An array of pointers to such nodes.
    Buckets(LayoutId, u64),
    /// The pointer is to its control bytes.
    SwissTable(LayoutId),
}

pub(super) const MOST_STEPS: u32 = 2000;

pub(super) enum Word {
    Pointer(Target),
    /// It keeps nothing alive.
    Weak,
    /// By its type it is no pointer.
    Other,
}

/// What the types around a word have said of it.
#[derive(Clone, Copy)]
pub(super) struct Trail {
    pub step: Step,
    /// Which of a member's names fits here.
    pub mark: Mark,
    /// It takes the place of the pointers' own types.
    cast: Option<Target>,
    /// How many elements of the enclosing vector are in use.
    limit: Option<u64>,
    /// The step ends with an element of a collection, whose workings these are.
    is_in_collection: bool,
    is_in_library: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Mark {
    Dot,
    Arrow,
    Scope,
}

impl Trail {
    pub fn new(step: Step, mark: Mark) -> Self {
        Self { step, mark, cast: None, limit: None, is_in_collection: false, is_in_library: false }
    }
}

pub(super) struct Lookup<'a, 'b, 'c> {
    pub layouts: &'a mut Layouts,
    pub context: &'a mut Context<'b>,
    pub visitor: &'a mut Visitor<'c>,
    /// The address of the word.
    pub slot: u64,
    /// A collection has several pointers, and is told of once.
    pub last_collection: u64,
    /// Unions within unions could make the search endless.
    pub steps_left: u32,
}

impl Lookup<'_, '_, '_> {
    /// `base` is the address of a value of this layout.
    pub fn word(&mut self, layout: LayoutId, base: u64, mut trail: Trail) -> (Word, Step) {
        self.steps_left = self.steps_left.saturating_sub(1);
        match &self.layouts.get(layout).shape {
            _ if self.steps_left == 0 => (Word::Other, trail.step),
            Shape::Pointer(to) if self.slot == base => {
                let target = trail.cast.or_else(|| Some(Target::Value(self.id((*to)?))));
                (Word::Pointer(target.unwrap_or(Target::Unknown)), trail.step)
            }
            &Shape::Array(element) if self.layouts.size(element) > 0 => {
                if !trail.is_in_library {
                    (trail.step, trail.mark) =
                        (self.context.labels.extend(trail.step, Labels::ELEMENT), Mark::Dot);
                }
                self.word(element, self.slot - (self.slot - base) % self.layouts.size(element), trail)
            }
            Shape::Record(record) if record.storage == Storage::Weak => (Word::Weak, trail.step),
            Shape::Record(record) => {
                let trail = self.enter(record, base, trail);
                self.member(record, base, trail)
            }
            _ => (Word::Other, trail.step),
        }
    }

    fn id(&mut self, of: TypeRef) -> LayoutId {
        self.layouts.id(&mut self.context.labels, of)
    }

    fn enter(&mut self, record: &Record, base: u64, mut trail: Trail) -> Trail {
        trail.is_in_library = record.is_library;
        if let Some(frame) = record.frame {
            trail = Trail::new(self.context.labels.extend(trail.step, frame), Mark::Scope);
        }
        if let Some(known) = record.collection.as_ref().filter(|_| !trail.is_in_collection) {
            let length = known.length.and_then(|length| self.length(length, base));
            if std::mem::replace(&mut self.last_collection, base) != base {
                self.visitor.collection(
                    trail.step,
                    Collection { type_id: known.type_id, element: Some(known.element), length },
                );
            }
            // Each limit makes a kind of reference of its own, which is too many in the bulk of a heap.
            trail.limit = length.filter(|_| known.is_vector && self.visitor.is_near());
            (trail.step, trail.mark) = (self.context.labels.extend(trail.step, Labels::ELEMENT), Mark::Dot);
            trail.is_in_collection = true;
        }
        let (stored, word) = (record.stored, self.context.reader.machine.word_size as u64);
        let cast = match record.storage {
            _ if trail.cast == Some(Target::Text) => None,
            Storage::Text => {
                trail.is_in_collection = true;
                Some(Target::Text)
            }
            Storage::Array(_) => stored.map(|it| Target::Elements(self.id(it), trail.limit)),
            Storage::Nodes(_, links) => stored.map(|it| Target::Node(self.id(it), links * word)),
            Storage::SwissTable => stored.map(|it| Target::SwissTable(self.id(it))),
            _ => record.trait_object.and_then(|file| self.behind_vtable(record, file, base)),
        };
        Trail { cast: cast.or(trail.cast), ..trail }
    }

    fn length(&mut self, length: Length, base: u64) -> Option<u64> {
        let length = match length {
            Length::At(offset) => self.context.reader.field(base, offset)?,
            Length::Between(offset, element) => {
                let (element, reader) = (self.id(element), &mut self.context.reader);
                let [start, end] = [0, reader.machine.word_size as u64]
                    .map(|next| reader.field(base, offset.wrapping_add(next)));
                end?.checked_sub(start?)?.checked_div(self.layouts.size(element))?
            }
            Length::InBlocks(offset, element) => {
                let (element, reader) = (self.id(element), &mut self.context.reader);
                let word = reader.machine.word_size as u64;
                let [at, start, end, slot, last_at, last_start, _, last_slot] =
                    std::array::from_fn(|index| {
                        reader.field(base, offset.wrapping_add(index as u64 * word)).unwrap_or(0)
                    });
                let whole = (last_slot.checked_sub(slot)? / word).checked_mul(end.checked_sub(start)?)?;
                let bytes = whole
                    .checked_add(last_at.checked_sub(last_start)?)?
                    .checked_sub(at.checked_sub(start)?)?;
                bytes.checked_div(self.layouts.size(element))?
            }
        };
        (length < 1 << 40).then_some(length)
    }

    /// The value of a `Box<dyn Trait>`. That of an `Arc` or an `Rc` follows two counts.
    fn behind_vtable(&mut self, record: &Record, file: usize, base: u64) -> Option<Target> {
        let (word, (types, bias)) = (self.context.reader.machine.word_size as u64, &self.layouts.files[file]);
        let value = types.type_of_vtable(self.context.reader.field(base, word)?.wrapping_sub(*bias))?;
        let Shape::Pointer(Some(declared)) = self.layouts.get(record.members.first()?.layout).shape else {
            return None;
        };
        let (value, declared) = (self.id(TypeRef(file, value)), self.id(declared));
        let is_counted = self.layouts.get(declared).full_name.contains("Inner<");
        Some(if is_counted { Target::Node(value, 2 * word) } else { Target::Value(value) })
    }

    fn member(&mut self, record: &Record, base: u64, trail: Trail) -> (Word, Step) {
        let offset = self.slot - base;
        let mut found = (Word::Other, trail.step);
        if let Some(variants) = &record.variants {
            let tag =
                variants.tag.and_then(|(at, size)| self.context.reader.number(base.wrapping_add(at), size));
            let case = |wanted| variants.cases.iter().position(|(value, _)| *value == wanted);
            let chosen = tag.and_then(|tag| case(Some(tag)).or(case(None)));
            for (_, case) in chosen.map_or(&variants.cases[..], |at| &variants.cases[at..=at]) {
                if case.offset <= offset && matches!(found.0, Word::Other) {
                    found = self.word(case.layout, base + case.offset, trail);
                }
            }
            return found;
        }
        let before = &record.members[..record.members.partition_point(|it| it.offset <= offset)];
        // Only in a union, or with empty base classes, does more than the last one cover it.
        let candidates = &before[if record.is_union { 0 } else { before.len().saturating_sub(4) }..];
        for member in candidates.iter().filter(|it| offset - it.offset < it.size) {
            found = self.in_member(member, base, trail);
            match found.0 {
                Word::Other => {}
                Word::Pointer(_) if record.is_union && !record.is_library => {
                    return (Word::Pointer(Target::Unknown), trail.step);
                }
                _ => break,
            }
        }
        found
    }

    fn in_member(&mut self, member: &Member, base: u64, mut trail: Trail) -> (Word, Step) {
        let word = self.context.reader.machine.word_size as u64;
        let mut shares_block = || {
            let [object, counts] =
                [self.slot.wrapping_sub(word), self.slot].map(|slot| self.context.reader.word(slot));
            object.zip(counts).is_some_and(|(object, counts)| (1..=16).contains(&object.wrapping_sub(counts)))
        };
        if member.role == Role::Cursor || (member.role == Role::Counts && shares_block()) {
            return (Word::Weak, trail.step);
        }
        if let Some(names) = member.names {
            trail = Trail::new(self.context.labels.extend(trail.step, names[trail.mark as usize]), Mark::Dot);
        } else if let (Role::Buckets, Some(Target::Node(value, offset))) = (member.role, trail.cast) {
            trail.cast = Some(Target::Buckets(value, offset));
        }
        self.word(member.layout, base + member.offset, trail)
    }
}
