//! The layouts of global and local variables, from DWARF. The linker leaves out the descriptors that no code needs.

use heaptrace_binary::runtime::go::short_name;
use heaptrace_binary::types::{Die, Frame, Place, Shape, Types};
use heaptrace_profile::census::Kind;

use super::guess::Origin;
use super::layouts::{COLLECTIONS, DEEPEST, Position, Slot, SlotKind, Target, is_internal};
use super::{GoHeap, descriptors};
use crate::census::{Context, Segment, Step};

/// The linker allows no larger variable.
const LARGEST: u64 = 2 << 30;

impl GoHeap<'_> {
    /// `None` unless debug information has a variable that starts at this address of the file.
    pub(super) fn slots_of_global(&mut self, context: &mut Context, address: u64) -> Option<Vec<Slot>> {
        let (types, mut slots) = (self.types.clone()?, Vec::new());
        self.add_declared(context, &types, types.variable(address)?, Position::new(Step::SAME), &mut slots);
        Some(slots)
    }

    /// Of a frame of `size` bytes that goes on at `address`, by their offsets from its stack pointer.
    pub(super) fn slots_of_locals(&mut self, context: &mut Context, address: u64, size: u64) -> Vec<Slot> {
        /// Any stack pointer will do.
        const BASE: u64 = 1 << 40;
        let (Some(types), mut all) = (self.types.clone(), Vec::new()) else { return Vec::new() };
        for local in types.locals(&Frame { address: address - 1, cfa: BASE + size, registers: [None; 32] }) {
            let Place::Memory(start @ BASE..) = local.place else { continue };
            // One that has moved to the heap is called `&name`, and the compiler's own start with other signs.
            let name = local.name.trim_start_matches('&');
            if name.starts_with(['~', '.', '#']) {
                continue;
            }
            let function = short_name(&local.function);
            let step = context.labels.step(Segment::Frame(format!("{function}.<locals>").into()));
            let (at, mut slots) = (Position::new(context.labels.attribute(step, name)), Vec::new());
            self.add_declared(context, &types, local.die, at, &mut slots);
            let piece = local.offset..local.size.map_or(u64::MAX, |size| local.offset.saturating_add(size));
            for Slot { offset, step, kind } in slots {
                // The pieces of one value need not lie together.
                let (offset, kind) = match kind {
                    SlotKind::Slice(hint) if !piece.contains(&(offset + 8)) => {
                        (offset, SlotKind::Pointer(hint))
                    }
                    SlotKind::Interface(_) if !piece.contains(&offset) || !piece.contains(&(offset + 8)) => {
                        (offset + 8, SlotKind::Pointer(self.hint(context, Target::Unknown(Origin::ANY))))
                    }
                    other => (offset, other),
                };
                all.extend(piece.contains(&offset).then(|| Slot {
                    offset: start - BASE + offset - piece.start,
                    step,
                    kind,
                }));
            }
        }
        all
    }

    fn descriptor_of(
        &mut self,
        context: &mut Context,
        types: &Types,
        die: Die,
    ) -> Option<std::rc::Rc<descriptors::Type>> {
        let (value, descriptors) = (types.go_descriptor(die)?, &mut self.process.descriptors);
        let places = [self.process.image.bias, descriptors.range.start].map(|base| base.wrapping_add(value));
        let size = types.describe(die).size;
        // Its meaning depends on the version and on the linker.
        places
            .into_iter()
            .filter_map(|it| descriptors.get(&mut context.reader, it))
            .find(|it| size == 0 || size == it.size)
    }

    pub(super) fn add_declared(
        &mut self,
        context: &mut Context,
        types: &Types,
        die: Die,
        at: Position,
        slots: &mut Vec<Slot>,
    ) {
        if let Some(found) = self.descriptor_of(context, types, die) {
            self.add_slots(context, found.address, at, slots);
            return;
        }
        let (declared, inner) = (types.describe(die), Position { depth: at.depth + 1, ..at });
        let name = short_name(&declared.name);
        if COLLECTIONS.contains(&name) {
            let kind = SlotKind::Collection(context.labels.type_named(name, Kind::Class), None);
            slots.push(Slot { offset: at.offset, step: at.step, kind });
        }
        let pointee = |die| if let Shape::Pointer(to) = types.describe(die).shape { to } else { None };
        let mut pointer = |to: Option<Die>, target: fn(u64) -> Target| {
            let found = to.and_then(|to| self.descriptor_of(context, types, to)).map(|it| target(it.address));
            let declared = to.filter(|_| matches!(target(0), Target::Value(_))).map(Target::Declared);
            let origin = if at.is_internal { Origin::INTERNAL } else { Origin::ANY };
            self.hint(context, found.or(declared).unwrap_or(Target::Unknown(origin)))
        };
        let kind = match declared.shape {
            _ if at.depth >= DEEPEST => return,
            Shape::Plain | Shape::Array(_, None) => return,
            Shape::Pointer(to) => SlotKind::Pointer(pointer(to, Target::Value)),
            Shape::Record(_) if ["runtime.iface", "runtime.eface"].contains(&&*declared.name) => {
                SlotKind::Interface(0)
            }
            Shape::Record(ref record)
                if let [array, _, _] = &record.members[..]
                    && array.name == "array" =>
            {
                SlotKind::Slice(pointer(pointee(array.die), Target::Elements))
            }
            Shape::Record(ref record)
                if let [first, _, _] = &record.members[..]
                    && name.starts_with("atomic.Pointer[")
                    && let Shape::Array(element, _) = types.describe(first.die).shape =>
            {
                SlotKind::Pointer(pointer(pointee(element), Target::Value))
            }
            Shape::Record(record) => {
                let is_internal = is_internal(name);
                for member in record.members {
                    let step =
                        if is_internal { at.step } else { context.labels.attribute(at.step, &member.name) };
                    let at = Position {
                        offset: at.offset.saturating_add(member.offset),
                        step,
                        is_internal,
                        ..inner
                    };
                    self.add_declared(context, types, member.die, at, slots);
                }
                return;
            }
            Shape::Array(element, Some(count)) => {
                let (step, mut of_one) = (context.labels.then(at.step, Segment::Element), Vec::new());
                self.add_declared(
                    context,
                    types,
                    element,
                    Position { offset: 0, step, ..inner },
                    &mut of_one,
                );
                let stride = declared.size / count;
                if of_one.is_empty() || stride < 8 || declared.size > LARGEST {
                    return;
                }
                SlotKind::Array { stride, count, slots: of_one.into() }
            }
        };
        slots.push(Slot { offset: at.offset, step: at.step, kind });
    }
}
