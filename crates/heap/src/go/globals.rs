//! The global variables, as roots. In a stripped program each goes by the functions that use it.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::rc::Rc;

use heaptrace_binary::runtime::go::{Author, short_name};
use heaptrace_binary::symbols::elf::Kind;
use heaptrace_profile::holders::Runtime;

use super::guess::Origin;
use super::layouts::{Position, Slot, Target};
use super::process::Image;
use super::references::LARGEST_STRUCT;
use super::{GoHeap, rank, word};
use crate::census::{Breadth, Context, Hint, Object, Owner, Reference, Root, Segment, Step, Visitor};

/// A variable stands in the census under an address from here on, where no object can lie.
const ADDRESSES: u64 = 1 << 61;
const LARGE: u64 = 64 << 10;
/// A field lies no further than this into a value that has no name of its own.
const NEARBY: u64 = 1024;
const FUNCTIONS_NAMED: usize = 2;

pub(super) struct Variable {
    range: Range<u64>,
    contents: Contents,
}

#[derive(Clone)]
enum Contents {
    Typed(Rc<[Slot]>),
    Untyped(Origin),
    /// It stands for these objects, each with its descriptor.
    Objects(Rc<[(u64, u64)]>),
}

/// The functions that name the last used address among these, each with its own. The program's own come first, and those
/// that only set it up last.
fn users(image: &Image, addresses: RangeInclusive<u64>) -> Vec<(&str, u64)> {
    let (program, bias) = (&image.program, image.bias);
    let uses = program.nearest_use(addresses.end() - bias).filter(|(it, _)| it + bias >= *addresses.start());
    let instructions = uses.into_iter().flat_map(|(_, all)| all);
    let mut users = Vec::from_iter(
        instructions.filter_map(|at| program.functions.at(at)).map(|(name, code)| (name, code.start + bias)),
    );
    users.sort_by_key(|(name, start)| (is_initializer(name), program.author(name), *start));
    users.dedup();
    users
}

fn is_initializer(function: &str) -> bool {
    short_name(function).split('.').any(|part| part == "init")
}

impl GoHeap<'_> {
    pub(super) fn roots_of_globals(&mut self, context: &mut Context) -> Vec<Root> {
        let (image, mut roots) = (self.process.image.clone(), Vec::new());
        // The words that point into a heap, and for each value among the variables one word that points to it.
        let (mut pointers, mut statics) = (crate::bitmap::Bitmap::default(), BTreeMap::new());
        for run in self.data.iter().flat_map(|section| context.reader.memory.touched(section.clone())) {
            for slot in (run.start.next_multiple_of(8)..run.end).step_by(8) {
                match word(&mut context.reader, slot) {
                    Some(value) if self.may_be_pointer(value) => _ = pointers.insert(slot / 8),
                    Some(value) if self.data[0].contains(&value) => _ = statics.entry(value).or_insert(slot),
                    Some(_) => {}
                    None => context.unread += 8,
                }
            }
        }
        statics.retain(|value, _| pointers.floor((value + NEARBY) / 8) >= Some(value / 8));
        let to_statics = std::collections::BTreeSet::from_iter(statics.values().copied());
        let mut named = BTreeMap::new();
        crate::names::each_symbol(&image.program.module, |symbol| {
            let range = image.loaded(&symbol.range());
            let mut has_pointer = || {
                pointers.floor((range.end - 1) / 8) >= Some(range.start / 8)
                    || to_statics.range(range.clone()).next().is_some()
            };
            if symbol.kind == Kind::Data
                && range.start < range.end
                && self.data.iter().any(|it| it.contains(&range.start))
                && has_pointer()
            {
                named.extend(
                    symbol
                        .name()
                        .filter(|it| !it.contains("..stmp_"))
                        .map(|name| (range.start, (range.end, name.to_owned()))),
                );
            }
        });
        for (&start, (end, name)) in &named {
            let contents = match self.slots_of_global(context, start - image.bias) {
                Some(slots) => Contents::Typed(slots.into()),
                None => {
                    let users = users(&image, start..=end - 1);
                    Contents::Untyped(self.origin_in(&Vec::from_iter(users.iter().map(|(_, it)| *it))))
                }
            };
            let variable = Variable { range: start..*end, contents };
            roots.push(self.add_variable(context, short_name(name), image.program.author(name), variable));
        }
        // By the address that the code knows it by: the words of each variable that has no symbol.
        let mut nameless = BTreeMap::<u64, (Range<u64>, u64, Option<u64>)>::new();
        let slots =
            Vec::from_iter(pointers.firsts().into_iter().flat_map(|it| Vec::from_iter(pointers.batch(it))));
        let is_named = |slot: &u64| named.range(..=*slot).next_back().is_some_and(|(_, (end, _))| end > slot);
        for slot in slots.into_iter().map(|it| 8 * it).filter(|slot| !is_named(slot)) {
            let used =
                |address: u64| image.program.nearest_use(address - image.bias).map(|(it, _)| it + image.bias);
            let own = used(slot)
                .filter(|it| self.data.iter().any(|data| data.contains(it) && data.contains(&slot)));
            let is_only_set_up =
                |address: u64| users(&image, 0..=address).iter().all(|(name, _)| is_initializer(name));
            // The value that a variable points to from the start is used through that variable.
            let around = statics.range(slot.saturating_sub(NEARBY)..=slot).next_back();
            let through =
                around.filter(|(value, _)| own.is_none_or(|own| own <= **value || is_only_set_up(own)));
            let (start, known_by, offset) = match (through, own) {
                (Some((value, pointer)), _) if let Some(pointer) = used(*pointer) => {
                    (slot, pointer, Some(slot - value))
                }
                (_, own) => (own.unwrap_or(slot), own.unwrap_or(slot), None),
            };
            nameless.entry(start).or_insert((start..slot, known_by, offset)).0.end = slot + 8;
        }
        for (range, known_by, offset) in nameless.into_values() {
            let users = users(&image, known_by..=known_by);
            let shown = Vec::from_iter(users.iter().take(FUNCTIONS_NAMED).map(|(name, _)| short_name(name)));
            let used_by =
                if shown.is_empty() { String::new() } else { format!(", used by {}", shown.join(" and ")) };
            let symbol = named.get(&known_by).map(|(_, name)| short_name(name).to_owned());
            let name = symbol.unwrap_or(format!("<global at {:#x}{used_by}>", known_by - image.bias));
            let name = name + &offset.map(|it| format!("+{it:#x}")).unwrap_or_default();
            // Others use the variables of a library too.
            let author = users
                .iter()
                .map(|(name, _)| image.program.author(name))
                .max()
                .unwrap_or(Author::StandardLibrary);
            // With debug information, it is a part of a variable that has a better name for it.
            let author = if self.types.is_some() { author.max(Author::StandardLibrary) } else { author };
            let origin = self.origin_in(&Vec::from_iter(users.iter().map(|(_, it)| *it)));
            roots.push(self.add_variable(
                context,
                &name,
                author,
                Variable { range, contents: Contents::Untyped(origin) },
            ));
        }
        self.add_other_roots(context, &mut roots);
        roots
    }

    /// The pending timers, the variables of plugins, and the objects with finalizers.
    fn add_other_roots(&mut self, context: &mut Context, roots: &mut Vec<Root>) {
        let (processor, mut timers) = (self.process.processor.clone(), Vec::new());
        if let Some(field) = processor.field("timers") {
            let at = Position { offset: field.offset, is_internal: true, ..Position::new(Step::SAME) };
            self.add_slots(context, field.descriptor, at, &mut timers);
        }
        for start in self.process.processors.clone() {
            let variable = Variable { range: start..start, contents: Contents::Typed(timers[..].into()) };
            roots.push(Root {
                rank: rank::TIMERS,
                ..self.add_variable(context, "<pending timers>", Author::Runtime, variable)
            });
        }
        for (file, data) in self.process.plugins.clone() {
            for slot in (data.start.next_multiple_of(8)..data.end).step_by(8) {
                if word(&mut context.reader, slot).is_some_and(|it| self.process.spans.may_have(it)) {
                    let name = format!("<global of {file}, {:#x} into its data>", slot - data.start);
                    let variable =
                        Variable { range: slot..slot + 8, contents: Contents::Untyped(Origin::ANY) };
                    roots.push(self.add_variable(context, &name, Author::Runtime, variable));
                }
            }
        }
        let finalized = Variable {
            range: 0..0,
            contents: Contents::Objects(self.process.finalized(&mut context.reader).into()),
        };
        let root = self.add_variable(context, "<objects with finalizers>", Author::Runtime, finalized);
        roots.push(Root { rank: rank::FINALIZERS, ..root });
    }

    fn add_variable(
        &mut self,
        context: &mut Context,
        name: &str,
        author: Author,
        variable: Variable,
    ) -> Root {
        let rank = match author {
            Author::User => rank::OWN_VARIABLES,
            Author::ThirdParty => rank::OWN_GOROUTINES,
            Author::StandardLibrary => rank::STANDARD_LIBRARY,
            Author::Runtime => rank::RUNTIME,
        };
        // It keeps the goroutines that have ended, which the runtime never frees. Other variables point to its array too.
        let is_list = variable.range.contains(&self.process.all_goroutines);
        let (name, rank) = if is_list { ("runtime.allgs", rank::TIMERS) } else { (name, rank) };
        let (address, step) =
            (ADDRESSES + 16 * self.variables.len() as u64, context.labels.step(Segment::Field(name.into())));
        self.variables.push(variable);
        Root {
            step,
            address,
            hint: self.hint(context, Target::Variable),
            runtime: Runtime::Go,
            rank,
            owner: Owner::Library,
        }
    }

    fn variable(&self, address: u64) -> &Variable {
        &self.variables[((address - ADDRESSES) / 16) as usize]
    }

    pub(super) fn variable_as_object(&self, address: u64, hint: Hint) -> Object {
        let Variable { range, contents } = self.variable(address);
        let breadth = if range.end - range.start > LARGE || matches!(contents, Contents::Objects(_)) {
            Breadth::Many
        } else {
            Breadth::Few
        };
        Object { address, start: address, hint, breadth, ..Object::default() }
    }

    pub(super) fn of_variable(&mut self, context: &mut Context, address: u64, visitor: &mut Visitor) {
        let (range, contents) =
            (self.variable(address).range.clone(), self.variable(address).contents.clone());
        let is_array = range.end - range.start > LARGEST_STRUCT;
        let step = |context: &mut Context, offset| match offset {
            _ if is_array => Step::ELEMENT,
            // An interface has its pointer second.
            ..16 => Step::SAME,
            _ => context.labels.step(Segment::Field(format!("+{offset:#x}").into())),
        };
        match contents {
            Contents::Typed(slots) => self.follow(context, range.start, &slots, visitor),
            Contents::Untyped(origin) => self.of_words(context, range, origin, step, visitor),
            Contents::Objects(objects) => {
                for &(address, descriptor) in objects.iter() {
                    let hint = self.hint(context, Target::Value(descriptor));
                    self.refer(visitor, Reference { slot: 0, address, hint, step: Step::ELEMENT });
                }
            }
        }
    }
}
