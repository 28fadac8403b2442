//! Modules, the handles by which C++ keeps objects, the isolate's own tables, and its thread's stack.

use std::ops::Range;

use foldhash::HashSet;
use heaptrace_profile::holders::Runtime;

use super::shapes::Form;
use super::values::{Value, small_integer};
use super::{JavaScriptHeap, Target, rank};
use crate::census::{Context, Owner, Root, Segment, Step};
use crate::reader::Reader;

/// No isolate is larger.
const ISOLATE_BYTES: u64 = 128 << 10;
const LARGEST_STACK: u64 = 8 << 20;
const LARGEST_FRAME: u64 = 2 << 10;

impl JavaScriptHeap<'_> {
    pub(super) fn all_roots(&mut self, context: &mut Context) -> Vec<Root> {
        let root = |step, slot, target: Target, rank| {
            let owner = if rank <= rank::OWN_LOCALS { Owner::User } else { Owner::Library };
            Root { step, address: slot, hint: target.hint(0), runtime: Runtime::JavaScript, rank, owner }
        };
        let (mut roots, system) = (Vec::new(), self.steps.system);
        let tables = Vec::from_iter(
            (self.isolate.address..self.isolate.heap)
                .step_by(8)
                .filter(|it| self.load(context, *it, Target::Plain) > Some(0)),
        );
        if !self.has_vocabulary {
            self.has_vocabulary = (0..4).any(|_| self.read_sources(context, &tables));
        }
        let handles = self.handles(context).unwrap_or_default();
        let stack = self.stack(context);
        let slots = handles.iter().copied().chain(stack.iter().map(|(slot, ..)| *slot));
        let first = Vec::from_iter(slots.filter_map(|it| self.load(context, it, Target::Plain)));
        self.find_modules(context, first.into_iter());
        roots.extend(
            self.modules
                .roots
                .iter()
                .map(|(address, (step, rank))| root(*step, *address, Target::Root, *rank)),
        );
        for slot in handles {
            let map = context.reader.long(slot, 0).and_then(|it| context.reader.long(it & !1, 0));
            let shape = map
                .and_then(|it| self.shapes.find(self.build, context, it))
                .map(|it| &self.shapes.all[it as usize]);
            roots.push(match shape.filter(|it| matches!(it.form, Form::Object(_))) {
                Some(shape) => {
                    let name = format!("<{} handle>", context.labels.type_name(shape.type_id));
                    root(context.labels.step(Segment::Field(name.into())), slot, Target::Plain, rank::HANDLES)
                }
                None => root(system, slot, Target::Plain, rank::SYSTEM),
            });
        }
        roots.extend(tables.into_iter().map(|slot| root(system, slot, Target::Maybe, rank::SYSTEM)));
        roots.extend(stack.into_iter().map(|(slot, step, rank)| root(step, slot, Target::Maybe, rank)));
        roots
    }

    /// One of the isolate's `tables` lists the scripts. Tells whether all were read.
    fn read_sources(&mut self, Context { reader, .. }: &mut Context, tables: &[u64]) -> bool {
        reader.forget();
        let (build, mut has_all) = (self.build, false);
        for slot in tables {
            let Some(list) = reader.long(*slot, 0).and_then(|it| Value::at(reader, it)?.of(build.weak_list))
            else {
                continue;
            };
            let length = reader.long(list.start, 16).and_then(small_integer).unwrap_or(0);
            let scripts =
                Vec::from_iter((0..length.min(1 << 17)).filter_map(|it| list.field(reader, 24 + 8 * it)));
            if scripts.first().is_some_and(|it| it.kind == build.script) {
                has_all = scripts.iter().all(|it| it.kind == build.script);
                for script in scripts {
                    script
                        .field(reader, 8)
                        .into_iter()
                        .for_each(|source| self.shapes.vocabulary.add(reader, source));
                }
            }
        }
        has_all
    }

    /// The slots of the strong global handles.
    pub(super) fn handles(&mut self, Context { reader, .. }: &mut Context) -> Option<Vec<u64>> {
        const NODE_BYTES: u64 = 32;
        const BLOCK_BYTES: u64 = 256 * NODE_BYTES;
        const STRONG: u8 = 1;
        // They point back to the isolate, their space to them, and each of its blocks to both.
        let first_block = |reader: &mut Reader, all: u64| {
            reader.long(all, 0).filter(|it| *it == self.isolate.address)?;
            (1..4).find_map(|index| {
                let space = reader.long(all, 8 * index).filter(|it| reader.long(*it, 0) == Some(all))?;
                reader.long(space, 8).filter(|block| {
                    reader.long(*block, BLOCK_BYTES + 8) == Some(all)
                        && reader.long(*block, BLOCK_BYTES + 16) == Some(space)
                })
            })
        };
        let mut fields = (self.isolate.heap..self.isolate.address + ISOLATE_BYTES).step_by(8);
        let first = fields.find_map(|field| {
            reader.long(field, 0).filter(|it| it.is_multiple_of(8)).and_then(|it| first_block(reader, it))
        })?;
        let nodes = reader
            .linked(Some(first), BLOCK_BYTES)
            .into_iter()
            .flat_map(|block| (block..block.saturating_add(BLOCK_BYTES)).step_by(NODE_BYTES as usize));
        Some(nodes.filter(|node| reader.byte(*node, 11).is_some_and(|flags| flags & 3 == STRONG)).collect())
    }

    /// The used part of the stack that the isolate's fields point into. Of a thread that runs, all that was ever used.
    fn stack_range(&self, reader: &mut Reader) -> Option<Range<u64>> {
        let memory = reader.memory;
        // Its first fields are limits, which lie below the part of the main thread's stack that is mapped.
        let stack_above = |limit: u64| {
            let next = memory.mappings().get(memory.mappings().partition_point(|it| it.end <= limit))?;
            let is_stack = next.path.as_os_str() == "[stack]"
                || (next.start <= limit
                    && next.writable
                    && heaptrace_os::memory::pthread::descriptor(memory, next).is_some());
            (is_stack && next.end - limit <= 8 * LARGEST_STACK).then_some(next.range())
        };
        let range =
            (0..16).filter_map(|it| reader.long(self.isolate.address, 8 * it)).find_map(stack_above)?;
        let top = memory.threads().iter().filter_map(|it| it.stack_pointer).find(|it| range.contains(it));
        let start = top.or_else(|| Some(memory.touched(range.clone()).first()?.start))?;
        Some((start & !7).max(range.end.saturating_sub(LARGEST_STACK))..range.end)
    }

    /// The slots of JavaScript's frames that may have pointers, each with its name and its rank.
    fn stack(&mut self, context: &mut Context) -> Vec<(u64, Step, u32)> {
        let (reader, mut slots) = (&mut context.reader, Vec::new());
        let range = self.stack_range(reader).unwrap_or_default();
        reader.forget();
        // While JavaScript runs, the isolate has the frame by which it was entered. Each frame has its caller's.
        let fields = (self.isolate.address..self.isolate.address + ISOLATE_BYTES)
            .step_by(8)
            .filter_map(|it| reader.long(it, 0));
        let mut frames = HashSet::from_iter(fields.filter(|it| range.contains(it)));
        let mut function = None;
        for slot in (range.start / 8..range.end / 8).rev().map(|it| it * 8) {
            let word = context.reader.long(slot, 0).unwrap_or(0);
            if word > slot && frames.contains(&word) {
                frames.insert(slot);
                function = self.function_at(context, slot).map(|(step, rank)| {
                    (
                        slot,
                        context.labels.then(step, Segment::Element),
                        if rank == rank::OWN_MODULES { rank::OWN_LOCALS } else { rank::HANDLES },
                    )
                });
            } else if let Some((_, step, rank)) = function.filter(|(frame, ..)| frame - slot < LARGEST_FRAME)
                && self.pages.tag(&mut context.reader, word) != 0
            {
                slots.push((slot, step, rank));
            }
        }
        slots
    }

    /// A function's frame has its context and the function below its frame pointer.
    fn function_at(&mut self, context: &mut Context, frame: u64) -> Option<(Step, u32)> {
        let [scope, function] = [8, 16].map(|below| {
            let word = context
                .reader
                .long(frame - below, 0)
                .filter(|it| self.pages.tag(&mut context.reader, *it) != 0)?;
            Value::at(&mut context.reader, word)
        });
        scope.filter(|it| self.build.is_context(it.kind))?;
        self.locals_of(context, function?)
    }

    /// The start of the paths of a function's variables, and the rank of its module.
    pub(super) fn locals_of(&mut self, context: &mut Context, function: Value) -> Option<(Step, u32)> {
        let shared = self.build.shared_of(&mut context.reader, function)?;
        if let Some(known) = self.locals.get(&shared.start) {
            return Some(*known);
        }
        let script = self.script(context, shared)?;
        let name =
            self.build.function_name(&mut context.reader, shared).map(|it| it + ".").unwrap_or_default();
        let step = context.labels.step(Segment::Frame(format!("{}:{name}<locals>", script.name).into()));
        Some(*self.locals.entry(shared.start).or_insert((step, script.rank)))
    }
}
