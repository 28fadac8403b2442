//! Tells what a block is, from the pointer to it and from its first bytes.

use std::ops::Range;

use foldhash::HashMap;
use heaptrace_profile::census::Kind;

use super::containers::{self, Storage};
use super::fields::Target;
use super::layouts::{LayoutId, Shape};
use super::{LARGE_BLOCK, Native};
use crate::census::{Breadth, Claim, Context, Hint, Object, TypeId};
use crate::names::Vtable;
use crate::text::starts_with_text;

/// What a block looks like is told from so many bytes.
const HEAD: usize = 128;
/// No allocator adds this much to a small request.
const SLACK: u64 = 64;
const MOST_WORDS_KNOWN: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Known {
    /// By the address of a vtable, or of what may be one.
    classes: HashMap<u64, Option<(TypeId, Option<LayoutId>)>>,
    /// By the address of a task's functions.
    tasks: HashMap<u64, Option<LayoutId>>,
    named: HashMap<Target, TypeId>,
}

impl Native<'_> {
    /// `address` points into `block`.
    pub fn block(&mut self, context: &mut Context, address: u64, block: Range<u64>, hint: Hint) -> Object {
        let (size, is_start) = (block.end - block.start, address == block.start);
        let mut class = None;
        let target = match self.targets.get(hint) {
            declared @ (Target::Unknown | Target::Value(_)) => {
                let declared = if let Target::Value(layout) = declared { Some(layout) } else { None };
                class = self.class_at(context, if declared.is_some() { address } else { block.start });
                let actual = class.and_then(|(_, layout)| layout).filter(|_| is_start || declared.is_some());
                let layout = actual.or(declared).map(|layout| self.as_task(context, address, layout));
                layout.map_or(Target::Unknown, |layout| self.fitting(layout, address, &block))
            }
            Target::Elements(..) | Target::Node(..) | Target::Buckets(..) if !is_start => Target::Unknown,
            other => other,
        };
        // A pointer to a link in the middle of a block says little of the block.
        let is_small_part =
            matches!(target, Target::Value(it) if !is_start && size > 2 * self.layouts.size(it) + SLACK / 2);
        let type_id = match class {
            Some((name, _)) if !matches!(target, Target::Elements(..)) => name,
            _ if target == Target::Unknown || is_small_part => self.untyped(context, &block),
            _ => self.name_of(context, target, size),
        };
        let breadth = match target {
            _ if size >= LARGE_BLOCK => Breadth::Many,
            Target::Text => Breadth::None,
            _ => Breadth::Few,
        };
        let claim = if is_start || target != Target::Unknown { Claim::Sure } else { Claim::Interior };
        let hint = self.targets.hint(target);
        Object {
            address,
            start: block.start,
            bytes: size,
            type_id,
            hint,
            breadth,
            claim,
            is_collectable: false,
        }
    }

    fn fitting(&self, layout: LayoutId, address: u64, block: &Range<u64>) -> Target {
        match self.layouts.size(layout) {
            size if size == 0 || size > block.end - address => Target::Unknown,
            _ => Target::Value(layout),
        }
    }

    /// C's pointer to a value and its pointer to an array look the same, but their blocks do not.
    pub(super) fn is_array(&self, layout: LayoutId, size: u64) -> bool {
        let layout = self.layouts.get(layout);
        let is_single = matches!(&layout.shape, Shape::Record(it) if it.is_open || it.storage == Storage::TreeNode || layout.full_name.contains("Inner<"));
        let fills = size % layout.size.max(1) < SLACK / 2 || size / 4 >= layout.size;
        !is_single && size >= (2 * layout.size).max(layout.size + SLACK) && fills
    }

    fn name_of(&mut self, context: &mut Context, target: Target, size: u64) -> TypeId {
        let target = match target {
            Target::Value(layout) if self.is_array(layout, size) => Target::Elements(layout, None),
            Target::Elements(layout, _) | Target::SwissTable(layout) => Target::Elements(layout, None),
            other => other,
        };
        *self.known.named.entry(target).or_insert_with(|| {
            // An entry of a map goes by its value, and so does what a counted pointer holds.
            let name = |layout| {
                let layout = self.layouts.get(layout);
                match containers::split(&layout.full_name) {
                    ("pair", arguments) if arguments.len() == 2 => containers::short_name(arguments[1]),
                    ("ArcInner" | "RcInner", arguments) if !arguments.is_empty() => {
                        containers::short_name(arguments[0])
                    }
                    _ => context.labels.type_name(layout.name).into(),
                }
            };
            let name = match target {
                Target::Value(layout) | Target::Node(layout, _) => name(layout),
                Target::Elements(layout, _) | Target::SwissTable(layout) => format!("{}[]", name(layout)),
                Target::Buckets(..) => "hash buckets".into(),
                Target::Text | Target::Unknown => "string".into(),
            };
            context.labels.type_named(&name, Kind::Class)
        })
    }

    /// The class whose vtable the object starts with.
    #[inline]
    pub(super) fn class_at(
        &mut self,
        context: &mut Context,
        address: u64,
    ) -> Option<(TypeId, Option<LayoutId>)> {
        let vtable = context
            .reader
            .word(address)
            .filter(|word| *word != 0 && self.names.module_at(*word).is_some())?;
        if let Some(known) = self.known.classes.get(&vtable) {
            return *known;
        }
        let name = (self.known.classes.len() < MOST_WORDS_KNOWN).then(|| self.names.vtable(vtable))?;
        let name = match name {
            Vtable::Of(name) => Some(name),
            Vtable::Nameless => self.names.nameless_class(vtable),
            Vtable::No => None,
        };
        let class = name.map(|name| {
            let (base, _) = containers::split(&name);
            let own_name = name.find(&format!("{base}<")).map_or(base, |at| &name[at..]);
            (context.labels.type_named(&name, Kind::Class), self.layouts.named(&mut context.labels, own_name))
        });
        self.known.classes.insert(vtable, class);
        class
    }

    /// A task of tokio starts with a header. That has a table of functions, and the first is `poll<FUTURE, SCHEDULER>`.
    fn as_task(&mut self, context: &mut Context, address: u64, layout: LayoutId) -> LayoutId {
        let header = self.layouts.get(layout);
        let Shape::Record(record) = &header.shape else { return layout };
        let mut tables = record.members.iter().filter(|_| record.storage == Storage::Task && record.is_rust);
        let task = tables.find_map(|member| {
            let table = context
                .reader
                .field(address, member.offset)
                .filter(|it| self.names.module_at(*it).is_some())?;
            *self.known.tasks.entry(table).or_insert_with(|| {
                let poll = context.reader.word(table)?;
                let name = self
                    .layouts
                    .files
                    .iter()
                    .find_map(|(types, bias)| types.function_name(poll.checked_sub(*bias)?))?;
                self.layouts.named(&mut context.labels, &format!("Cell{}", &name[name.find('<')?..]))
            })
        });
        task.unwrap_or(layout)
    }

    fn untyped(&mut self, context: &mut Context, block: &Range<u64>) -> TypeId {
        let (size, machine) = (block.end - block.start, context.reader.machine);
        let head = context.reader.rest_of_page(block.start).unwrap_or_default();
        let head = &head[..head.len().min(size.min(HEAD as u64) as usize)];
        let kind = match machine.words(head).position(|word| self.zones.contains(word)) {
            first if first != Some(0) && starts_with_text(head) => Kind::Text,
            Some(_) => Kind::Pointers,
            None if head.iter().all(|byte| *byte == 0) => Kind::Zeros,
            None => Kind::Data,
        };
        context.labels.untyped(kind, size)
    }
}
