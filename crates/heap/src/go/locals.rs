//! The goroutines as roots: each has its stack, and what the live variables of its frames point to.

use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use heaptrace_binary::runtime::go::Author;
use heaptrace_profile::frame::file_name;
use heaptrace_profile::goroutines::{self, Goroutines, PILE};
use heaptrace_profile::holders::Runtime;

use super::guess::Origin;
use super::layouts::{Slot, SlotKind, Target};
use super::spans::Block;
use super::stacks::{Code, Frame, Goroutine, Unwinder};
use super::{GoHeap, maps, rank, word};
use crate::bitmap::Bitmap;
use crate::census::{Context, Owner, Reference, Root, Segment, Step, Visitor};

const MOST_DEFERRED: usize = 1 << 16;
const MOST_KNOWN: usize = 1 << 14;

pub(super) struct Stacks {
    unwinder: Unwinder,
    /// The size of the block of a `runtime.g`, and the address of each that is a root.
    size: u64,
    roots: Bitmap,
    /// Those of a `runtime.g` that lead to what is its own.
    fields: Rc<[Slot]>,
    /// The program's own groups, each with the step that its roots have.
    groups: Vec<(Step, Goroutines)>,
    /// By the address at which a function goes on.
    locals: HashMap<u64, Rc<Locals>>,
}

struct Locals {
    /// Those that debug information names.
    named: Vec<Slot>,
    /// For the others.
    step: Step,
    origin: Origin,
}

impl Stacks {
    pub fn new(unwinder: Unwinder) -> Self {
        let (size, roots, fields, groups, locals) = Default::default();
        Self { unwinder, size, roots, fields, groups, locals }
    }

    /// It is a goroutine that has not ended. No path leads through one.
    #[inline]
    pub fn is_root(&mut self, block: &Block) -> bool {
        block.size == self.size && self.roots.contains(block.data / 8)
    }

    /// `held` has the bytes that were credited to the roots with each step.
    pub fn groups(&mut self, held: &HashMap<Step, u64>) -> Vec<Goroutines> {
        let with_bytes = |(step, group): (Step, Goroutines)| Goroutines {
            bytes: held.get(&step).copied().unwrap_or(0),
            ..group
        };
        goroutines::ranked(self.groups.drain(..).map(with_bytes).collect())
    }
}

impl Locals {
    /// The named slot that has the pointer at this offset.
    fn covering(&self, offset: u64) -> Option<usize> {
        self.named.iter().position(|slot| match slot.kind {
            SlotKind::Pointer(_) | SlotKind::Slice(_) => slot.offset == offset,
            SlotKind::Interface(_) => slot.offset + 8 == offset,
            SlotKind::Array { stride, count, .. } => offset.wrapping_sub(slot.offset) < stride * count,
            SlotKind::Collection(..) => false,
        })
    }
}

impl GoHeap<'_> {
    pub(super) fn roots_of_goroutines(&mut self, context: &mut Context) -> Vec<Root> {
        let groups = self.process.groups(&mut self.stacks.unwinder, &mut context.reader);
        let (hint, mut roots, mut names) =
            (self.hint(context, Target::Goroutine), Vec::new(), HashSet::default());
        for (described, group) in self.process.describe(&mut context.reader, &groups).into_iter().zip(groups)
        {
            let place = |frame: &Option<heaptrace_profile::Frame>| {
                frame.as_ref().and_then(|it| Some(format!("{}:{}", file_name(it.file.as_ref()?), it.line?)))
            };
            let from = place(&described.started_at).map(|it| format!("started at {it}"));
            let from = from.map_or_else(
                || match self.function_name(group.function) {
                    "runtime.main" => "the main goroutine".into(),
                    other => format!("goroutines of {other}"),
                },
                |it| format!("goroutines {it}"),
            );
            let waits = place(&described.waits_at).map(|it| format!(" at {it}")).unwrap_or_default();
            let mut name = format!("<{from}, {}{waits}>", described.state);
            while !names.insert(name.clone()) {
                name.push('\'');
            }
            let step = context.labels.step(Segment::Frame(name.into()));
            let rank = match group.author {
                Author::Runtime => rank::RUNTIME,
                _ if described.count >= PILE => rank::PILES,
                Author::StandardLibrary => rank::STANDARD_LIBRARY,
                Author::User | Author::ThirdParty => rank::OWN_GOROUTINES,
            };
            for address in group.members {
                self.stacks.roots.insert(address / 8);
                roots.push(Root { step, address, hint, runtime: Runtime::Go, rank, owner: Owner::User });
            }
            self.stacks.groups.extend((group.author != Author::Runtime).then_some((step, described)));
        }
        // Its thread leads to all of the scheduler.
        let (thread, own) = (
            self.process.goroutine.field("m").map(|it| it.offset),
            Target::Value(self.process.goroutine.address),
        );
        let own = self.hint(context, own);
        let fields = self
            .slots(context, own)
            .0
            .iter()
            .filter(|it| Some(it.offset) != thread)
            .cloned()
            .collect::<Vec<_>>();
        let (deferred, named) = (
            self.process.deferred.map(|[first, ..]| first),
            context.labels.attribute(Step::SAME, "<deferred calls>"),
        );
        let step = |slot: &Slot| if Some(slot.offset) == deferred { named } else { Step::CUT };
        self.stacks.fields = fields.into_iter().map(|slot| Slot { step: step(&slot), ..slot }).collect();
        let block = roots.first().and_then(|root| self.process.spans.find(&mut context.reader, root.address));
        self.stacks.size = block.map_or(0, |it| it.size);
        roots
    }

    pub(super) fn of_goroutine(
        &mut self,
        context: &mut Context,
        g: u64,
        visitor: &mut Visitor,
    ) -> Option<()> {
        let goroutine = self.stacks.unwinder.read(&mut context.reader, g)?;
        let stack = &goroutine.stack;
        // A thread that C has started runs its first call on its own stack.
        if [stack.start, stack.end - 1]
            .into_iter()
            .all(|it| self.process.spans.is_stack(&mut context.reader, it))
        {
            visitor.part(0, stack.start, stack.end - stack.start);
        }
        self.follow(context, g, &self.stacks.fields.clone(), visitor);
        let mut pointers = self.live_pointers(context, g, &goroutine);
        // The outer frames last longest, so they get the credit.
        pointers.sort_unstable_by_key(|&(frame, slot, _)| (std::cmp::Reverse(frame), slot));
        for of_frame in pointers.chunk_by(|a, b| a.0 == b.0) {
            let frames = &goroutine.frames[of_frame[0].0..];
            // What the runtime was given is its caller's.
            let owner =
                frames.iter().take(16).find(|it| it.code.author != Author::Runtime).unwrap_or(&frames[0]);
            let (locals, mut last) = (self.locals(context, &owner.code), None);
            let mut unnamed = Vec::new();
            for &(_, slot, address) in of_frame {
                match locals.covering(slot.wrapping_sub(owner.sp)) {
                    Some(index) if last.replace(index) != Some(index) => {
                        self.follow(context, owner.sp, std::slice::from_ref(&locals.named[index]), visitor)
                    }
                    Some(_) => {}
                    None => unnamed.push((slot, address)),
                }
            }
            for (slot, address) in unnamed {
                // A map that does not leave its function has its header on the stack.
                let header = slot - maps::CONTENTS;
                let address =
                    if self.first_array(&mut context.reader, header).is_some() { header } else { address };
                let origin = locals.origin.within(0, slot.wrapping_sub(owner.sp));
                if self.may_be_pointer(address) {
                    self.of_word(
                        context,
                        Reference { slot: 0, address, hint: 0, step: locals.step },
                        slot,
                        origin,
                        visitor,
                    );
                }
            }
        }
        let hint = self.hint(context, Target::Unknown(Origin::ANY));
        for slot in goroutine.rest.step_by(8) {
            if let Some(address) =
                word(&mut context.reader, slot).filter(|it| self.process.spans.may_have(*it))
            {
                visitor.doubtful_reference(Reference { slot: 0, address, hint, step: Step::SAME });
            }
        }
        Some(())
    }

    /// The index of the frame, the address and the value of each word of the stack that the collector would follow.
    fn live_pointers(
        &mut self,
        context: &mut Context,
        g: u64,
        goroutine: &Goroutine,
    ) -> Vec<(usize, u64, u64)> {
        let (reader, mut found, mut objects) = (&mut context.reader, Vec::new(), Vec::new());
        let deferred = self.process.deferred.into_iter().flat_map(|[first, link, function]| {
            let records =
                std::iter::successors(word(reader, g + first), |it| word(reader, it.checked_add(link)?));
            let records = Vec::from_iter(records.take_while(|it| *it != 0).take(MOST_DEFERRED));
            Vec::from_iter(records.into_iter().filter_map(|it| word(reader, it.checked_add(function)?)))
        });
        let mut into_stack = Vec::from_iter(deferred.chain([goroutine.closure]));
        let mut add = |index: usize, slot: u64, into_stack: &mut Vec<u64>| match word(reader, slot) {
            Some(0) => {}
            Some(value) => {
                into_stack.extend(goroutine.stack.contains(&value).then_some(value));
                found.push((index, slot, value));
            }
            None => context.unread += 8,
        };
        for (index, Frame { code, sp, is_interrupted }) in goroutine.frames.iter().enumerate() {
            match code.frame.pointers.as_ref().filter(|_| !is_interrupted) {
                Some(offsets) => offsets.iter().for_each(|offset| add(index, sp + offset, &mut into_stack)),
                None => {
                    (*sp..sp + code.frame.size).step_by(8).for_each(|slot| add(index, slot, &mut into_stack))
                }
            }
            objects.extend(
                code.frame.objects.iter().map(|(it, bytes)| (sp + it.start..sp + it.end, *bytes, index)),
            );
        }
        objects.sort_unstable_by_key(|(range, ..)| range.start);
        while let Some(address) = into_stack.pop() {
            let at = objects.partition_point(|(range, ..)| range.end <= address);
            if let Some((range, bytes, index)) =
                objects.get_mut(at).filter(|(range, ..)| range.contains(&address))
            {
                let words = range.start..range.end.min(range.start + std::mem::take(bytes));
                words.step_by(8).for_each(|slot| add(*index, slot, &mut into_stack));
            }
        }
        found
    }

    fn locals(&mut self, context: &mut Context, code: &Code) -> Rc<Locals> {
        if let Some(known) = self.stacks.locals.get(&code.address) {
            return known.clone();
        }
        let step = context
            .labels
            .step(Segment::Frame(format!("{}.<locals>", self.function_name(code.address)).into()));
        let (step, origin) = (context.labels.attribute(step, "<unnamed>"), self.origin_in(&[code.address]));
        let named = self.slots_of_locals(context, code.address - self.process.image.bias, code.frame.size);
        if self.stacks.locals.len() >= MOST_KNOWN {
            self.stacks.locals.clear();
        }
        self.stacks.locals.entry(code.address).or_insert(Locals { named, step, origin }.into()).clone()
    }
}
