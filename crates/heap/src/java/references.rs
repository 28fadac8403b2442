//! The references of each kind of Java object.

use heaptrace_profile::JavaAuthor;
use heaptrace_profile::holders::Runtime;

use super::classes::{Class, Field, Length, Meaning, Role, Shape, Turn};
use super::fields::declared;
use super::{JavaHeap, LARGE_TABLE, Part, Slot, Table, Target, Way, rank};
use crate::census::{Collection, Context, MOVING, Object, Owner, Reference, Segment, Step, Visitor};
use crate::reader::{PAGE, Reader};

impl JavaHeap {
    /// `slot` has the tag of the object that it lies in. `None` if it is null, or the object may have moved.
    #[inline(always)]
    fn at(&mut self, reader: &mut Reader, slot: u64, step: Step, way: Way) -> Option<Reference> {
        let address = self.load(reader, slot, way).filter(|it| *it != 0)?;
        Some(Reference { slot, address, hint: way.into(), step })
    }

    /// Of an object that is no array. `target` is what it is to the one that refers to it.
    #[inline]
    pub(super) fn of_instance(
        &mut self,
        context: &mut Context,
        object: &Object,
        class: &Class,
        target: Target,
        visitor: &mut Visitor,
    ) {
        let start = object.start;
        // Whether it is a part of a collection, and if so whether that has its elements as keys.
        let within = match (target, class.role) {
            (Target::Part(Part::Nodes), _) => Some(false),
            (Target::Part(Part::NodesOfSet), _) => Some(true),
            (_, Role::Collection { is_map, .. }) => {
                let length = self.length(context, start & !MOVING, class, 0);
                visitor.collection(Step::SAME, Collection { type_id: class.type_id, element: None, length });
                Some(!is_map)
            }
            _ => None,
        };
        match class.role {
            Role::Plain | Role::Collection { .. } | Role::Thread { .. } => {}
            Role::Mirror => return self.of_mirror(context, object, class, target, visitor),
            Role::ThreadLocal { key, value } => {
                return self.of_thread_local(context, start, [key, value], visitor);
            }
            _ => self.of_special(context, object, class, visitor),
        }
        for &Field { offset, step, meaning, turn } in &class.fields {
            let (step, target) = match within.zip(meaning) {
                None | Some((_, Meaning::Other)) => (step, Target::Plain),
                Some((false, Meaning::Key)) => (Step::KEY, Target::Plain),
                Some((_, Meaning::Key | Meaning::Element)) => (Step::ELEMENT, Target::Plain),
                Some((true, Meaning::Part(Part::Nodes))) => (Step::SAME, Target::Part(Part::NodesOfSet)),
                Some((_, Meaning::Part(part))) => (Step::SAME, Target::Part(part)),
            };
            let Some(reference) = self.at(&mut context.reader, start + offset, step, Way::field(target))
            else {
                continue;
            };
            match turn {
                Turn::Now => visitor.reference(reference),
                Turn::Later(rank) => visitor.later(rank, reference),
                Turn::Soft => visitor.later_as_root(
                    rank::SOFT,
                    (Runtime::Java, Owner::Soft),
                    Reference { step: Step::CUT, ..reference },
                ),
            }
        }
        self.follow_loader(context, class.loader, visitor);
    }

    /// An object keeps its class, and so the class's loader.
    #[inline(always)]
    fn follow_loader(&mut self, context: &mut Context, loader: u64, visitor: &mut Visitor) {
        if !self.disposable.is_empty()
            && let Some(handle) = self.disposable.get(&loader).map(|it| it.handle)
        {
            self.at(&mut context.reader, handle, Step::CUT, Way::handle(Target::Plain))
                .into_iter()
                .for_each(|it| visitor.reference(it));
        }
    }

    pub(super) fn of_array(
        &mut self,
        context: &mut Context,
        object: &Object,
        class: &Class,
        target: Target,
        visitor: &mut Visitor,
    ) {
        let (Shape::Array { header, .. }, start, size) =
            (class.shape, object.start & !MOVING, self.vm.pointer_bytes())
        else {
            return;
        };
        let length = self.vm.length_of(&mut context.reader, start).unwrap_or(0).min(object.bytes / size);
        let (step, way) = match target {
            Target::Part(Part::Nodes | Part::NodesOfSet) => (Step::SAME, Way::field(target)),
            _ => (Step::ELEMENT, Way::field(Target::Plain)),
        };
        if !matches!(target, Target::Part(_)) {
            visitor.collection(
                Step::SAME,
                Collection { type_id: class.type_id, element: None, length: Some(length) },
            );
        }
        let (tag, mut filled) = (object.start & MOVING, 0);
        self.each_element(context, start + header..start + header + length * size, tag, |slot, address| {
            filled += 1;
            visitor.reference(Reference { slot: slot | tag, address, hint: way.into(), step });
        });
        if step == Step::SAME && length >= LARGE_TABLE && tag == 0 {
            self.tables
                .insert(start, Table { elements: start + header..start + header + length * size, filled });
        }
    }

    /// Calls `each` with the slot and the tagged address of those that are not null.
    pub(super) fn each_element(
        &mut self,
        context: &mut Context,
        range: std::ops::Range<u64>,
        tag: u64,
        mut each: impl FnMut(u64, u64),
    ) {
        let mut at = range.start;
        while at < range.end {
            let length = (PAGE - at % PAGE).min(range.end - at);
            context.reader.rest_of_page(at);
            self.spaces.keep_up(&self.vm, &mut context.reader);
            let is_read = context.reader.rest_of_page(at).is_some();
            if tag != 0 && context.reader.has_moved {
                return;
            }
            context.unread += if is_read { 0 } else { length };
            let bytes = context.reader.rest_of_page(at).map_or(&[][..], |it| &it[..length as usize]);
            let mut found = |slot: u64, address: u64| {
                if self.vm.reserved.contains(&address) {
                    each(slot, self.spaces.tag(address));
                }
            };
            match self.vm.narrow {
                Some(narrow) => {
                    let all = (at..).step_by(4).zip(bytes.as_chunks().0).filter(|(_, it)| **it != [0; 4]);
                    all.for_each(|(slot, it)| found(slot, narrow.expand(u32::from_le_bytes(*it))));
                }
                None => (at..)
                    .step_by(8)
                    .zip(bytes.as_chunks().0)
                    .for_each(|(slot, it)| found(slot, u64::from_le_bytes(*it))),
            }
            at += length;
        }
    }

    fn of_mirror(
        &mut self,
        context: &mut Context,
        object: &Object,
        class: &Class,
        target: Target,
        visitor: &mut Visitor,
    ) {
        let mirror = object.start & !MOVING;
        let described = context.reader.long(mirror, self.vm.mirror_class).filter(|it| *it != 0);
        let statics = described.map(|it| self.static_fields(context, it, mirror)).unwrap_or_default();
        for (offset, step) in statics.into_iter().filter(|(offset, _)| *offset < object.bytes) {
            let step = if target == Target::Root { step } else { Step::CUT };
            self.at(&mut context.reader, object.start + offset, step, Way::field(Target::Plain))
                .into_iter()
                .for_each(|it| visitor.reference(it));
        }
        let system = context.labels.step(Segment::Place("the JVM's classes and constants".into()));
        for field in &class.fields {
            match self.at(
                &mut context.reader,
                object.start + field.offset,
                Step::CUT,
                Way::field(Target::Plain),
            ) {
                Some(it) if target == Target::Root => visitor.later_as_root(
                    rank::SYSTEM,
                    (Runtime::Java, Owner::Library),
                    Reference { step: system, ..it },
                ),
                other => other.into_iter().for_each(|it| visitor.reference(it)),
            }
        }
    }

    /// It goes by the static field that has its key. A library's own wait until that library's fields have had their turn.
    fn of_thread_local(
        &mut self,
        context: &mut Context,
        start: u64,
        [key, value]: [u64; 2],
        visitor: &mut Visitor,
    ) {
        let key = self.vm.pointer(&mut context.reader, start & !MOVING, key).filter(|it| *it != 0);
        let named = key
            .and_then(|it| self.thread_local_hash(context, it))
            .and_then(|it| self.thread_locals.get(&it).copied());
        let (step, author) =
            named.unwrap_or_else(|| (context.labels.attribute(Step::SAME, "value"), JavaAuthor::Library));
        let rank = if author == JavaAuthor::User { rank::THREAD_LOCALS } else { rank::THREADS };
        self.at(&mut context.reader, start + value, step, Way::field(Target::Plain))
            .into_iter()
            .for_each(|it| visitor.later(rank, it));
    }

    /// What an object keeps that none of its fields shows.
    #[cold]
    fn of_special(&mut self, context: &mut Context, object: &Object, class: &Class, visitor: &mut Visitor) {
        let (start, reader) = (object.start & !MOVING, &mut context.reader);
        // The census is given an address within the object for memory that lies elsewhere.
        let outside = |target| Reference {
            slot: object.start + 8,
            address: object.start + 8,
            hint: Way { slot: Slot::Itself, target }.into(),
            step: Step::CUT,
        };
        match class.role {
            Role::Finalizer { referent, next }
                if self.vm.pointer(reader, start, next).is_some_and(|it| it != 0) =>
            {
                let step = context.labels.attribute(Step::SAME, "referent");
                self.at(reader, object.start + referent, step, Way::field(Target::Plain))
                    .into_iter()
                    .for_each(|it| visitor.reference(it));
            }
            Role::Buffer { parent, file, .. }
                if [parent, file].iter().all(|it| self.vm.pointer(reader, start, *it) == Some(0)) =>
            {
                visitor.reference(outside(Target::Buffer));
            }
            Role::Deallocator { .. } => {
                visitor.later_as_garbage(rank::UNUSED_BUFFERS, outside(Target::Buffer))
            }
            Role::Stack { words, top } => {
                let (Shape::Instance { bytes }, Some(words), Some(top)) =
                    (class.shape, reader.int(start, words), reader.int(start, top))
                else {
                    return;
                };
                let step = context.labels.attribute(Step::SAME, "<locals>");
                for offset in
                    (bytes + 8 * u64::from(top)..(bytes + 8 * u64::from(words)).min(object.bytes)).step_by(4)
                {
                    let slots = [Slot::MaybeField, Slot::MaybeWide].into_iter().take(if offset % 8 == 0 {
                        2
                    } else {
                        1
                    });
                    let found = slots.filter_map(|slot| {
                        self.at(reader, object.start + offset, step, Way { slot, target: Target::Plain })
                    });
                    found.for_each(|it| visitor.reference(it));
                }
            }
            Role::Loader => {
                let Some(loader) = self
                    .data_of(reader, start, object.bytes)
                    .and_then(|it| self.disposable.get(&it).cloned())
                else {
                    return;
                };
                visitor.reference(outside(Target::Metaspace));
                for (class, _) in &loader.classes {
                    for slot in self.handles_of(reader, *class).into_iter().flatten() {
                        self.at(reader, slot, Step::CUT, Way::handle(Target::Plain))
                            .into_iter()
                            .for_each(|it| visitor.reference(it));
                    }
                }
            }
            _ => {}
        }
    }

    /// The `ClassLoaderData` of a loader, which the JVM keeps in a field of its own.
    pub(super) fn data_of(&self, reader: &mut Reader, loader: u64, bytes: u64) -> Option<u64> {
        let mut words = (8..bytes.min(256)).step_by(8).filter_map(|offset| reader.long(loader, offset));
        words.find(|it| self.current.contains(it) || self.disposable.contains_key(it))
    }

    /// The value of an `int` or a `long`.
    pub(super) fn primitive(
        &mut self,
        context: &mut Context,
        object: u64,
        name: &'static str,
    ) -> Option<u64> {
        let reader = &mut context.reader;
        let class = self
            .vm
            .class_of(reader, object)
            .filter(|it| reader.long(*it, self.vm.offsets.class_first_super) == Some(self.classes.object))?;
        let (offset, is_long) = (*self.primitives.entry((class, name)).or_insert_with(|| {
            let lineage = reader.linked(Some(class), self.vm.offsets.class_super);
            let field = lineage
                .into_iter()
                .filter_map(|it| declared(&self.vm, reader, it, false))
                .flatten()
                .find(|it| it.name == name)?;
            Some((field.offset, field.signature == "J"))
        }))?;
        if is_long { reader.long(object, offset) } else { reader.int(object, offset).map(u64::from) }
    }

    fn length(&mut self, context: &mut Context, start: u64, class: &Class, depth: usize) -> Option<u64> {
        let (Role::Collection { length, .. }, reader) = (class.role, &mut context.reader) else {
            return None;
        };
        let length = match length {
            Length::Unknown => return None,
            Length::Int(offset) => reader.int(start, offset)?.into(),
            Length::Atomic(offset) => {
                self.vm.pointer(reader, start, offset).and_then(|it| self.primitive(context, it, "value"))?
            }
            Length::Array(offset) => {
                self.vm.pointer(reader, start, offset).and_then(|it| self.vm.length_of(reader, it))?
            }
            Length::Ring { head, tail, array } => {
                let room =
                    self.vm.pointer(reader, start, array).and_then(|it| self.vm.length_of(reader, it))?;
                (room + u64::from(reader.int(start, tail)?))
                    .checked_sub(reader.int(start, head)?.into())?
                    .checked_rem(room)?
            }
            Length::Striped { base, cells } => {
                let (base, cells) = (reader.long(start, base)?, self.vm.pointer(reader, start, cells)?);
                self.elements(context, cells)
                    .into_iter()
                    .filter_map(|it| self.primitive(context, it, "value"))
                    .fold(base, u64::wrapping_add)
            }
            Length::Inner(offset) => {
                let inner = self.vm.pointer(reader, start, offset).filter(|_| depth < 4)?;
                let index = self
                    .vm
                    .class_of(reader, inner)
                    .and_then(|it| self.classes.find(&self.vm, context, it))?;
                self.length(context, inner, &self.classes.all[index as usize].clone(), depth + 1)?
            }
        };
        Some(length).filter(|it| *it < 1 << 31)
    }

    /// Of a short array.
    fn elements(&mut self, context: &mut Context, array: u64) -> Vec<u64> {
        let mut read = || {
            let index = self
                .vm
                .class_of(&mut context.reader, Some(array).filter(|it| *it != 0)?)
                .and_then(|it| self.classes.find(&self.vm, context, it))?;
            let Shape::Array { header, .. } = self.classes.all[index as usize].shape else { return None };
            let length = self.vm.length_of(&mut context.reader, array)?.min(1 << 10);
            (0..length)
                .map(|it| self.vm.pointer(&mut context.reader, array, header + it * self.vm.pointer_bytes()))
                .collect()
        };
        read().unwrap_or_default()
    }
}
