//! Turns the stacks that a source sends into sites, and finishes the walks that it could not.

use foldhash::HashMap;
use heaptrace_binary::runtime::jit::Recipes;
use heaptrace_binary::runtime::python::CodeObjects;
use heaptrace_binary::unwind::{Pages, ReadStack, Walk};
use heaptrace_common::event::{CUT_SHORT, PAGE_BYTES, Stack, ending};
use heaptrace_common::python;
use heaptrace_common::rule::Registers;
use heaptrace_common::runtime::Keyed;

use super::frames::RuntimeStack;
use super::{Event, Feedback, NO_RULE, Process, Settings};

/// What a source sends ahead of its stacks, and what has been learned from them.
#[derive(Default)]
pub(super) struct StackReader {
    pub pages: Pages,
    pub recipes: Recipes,
    pub code_objects: CodeObjects,
    /// By thread, until the stack that they belong to comes.
    python_frames: HashMap<u32, (python::Frames, Vec<python::Frame>)>,
    pub whole_stacks: u64,
    pub finished_stacks: u64,
    pub rules: u64,
}

impl StackReader {
    pub fn add_python_frames(&mut self, head: &python::Frames, frames: &[python::Frame]) {
        self.python_frames.insert(head.header.tid, (*head, frames.into()));
    }

    pub fn add_python_code(&mut self, process: &Process, code: &python::Code, contents: &[u8]) {
        if let Some((file, python, shift)) = process.code.python() {
            self.code_objects.add(code, contents, python, &file.module, shift);
        }
    }

    /// Gives the stack a site in the process's ledger. Returns what the source should hear of.
    pub fn read(
        &mut self,
        stack: &Stack,
        frames: &[u64],
        process: &mut Process,
        settings: &Settings,
        source: &mut dyn Feedback,
    ) -> Vec<Event<'static>> {
        let header = stack.header;
        let skipped = self.pages.take_skipped(header.tid);
        if std::mem::replace(&mut process.space, stack.space) != stack.space {
            process.ledger.retire_hashes();
        }
        let interpreter = process.code.python().map(|(_, python, _)| python);
        let sent =
            self.python_frames.remove(&header.tid).filter(|(head, _)| head.header.time_ns == header.time_ns);
        let runtime = interpreter.zip(sent).map_or_else(RuntimeStack::default, |(python, (head, frames))| {
            RuntimeStack { groups: self.code_objects.groups(python, &frames), ending: head.ending as u32 }
        });
        let depth = settings.stack_depth;
        let depth = if interpreter.is_some() { python::native_depth(depth) } else { depth };
        let mut walk = Walk::new(frames, stack.ending, stack.guessed != 0);
        let mut learned = Vec::new();
        let mut learn = |at: &Registers, copy: &mut ReadStack| {
            let mut read = |rule, process: &Process, recipes: &_| {
                process.jit()?.read(Keyed::of(rule)?, at, header.time_ns, recipes, copy)
            };
            let lasting = |rule, process: &Process| {
                if process.jit().is_some_and(|jit| jit.doubts(at.pc)) { NO_RULE } else { rule }
            };
            let mut found = None;
            let known = source.rule(stack.space, at.pc, &mut || {
                self.rules += 1;
                lasting(*found.insert(process.rule(at.pc, &mut self.recipes)), process)
            });
            let mut rule = found.unwrap_or(known);
            let mut reading = read(rule, process, &self.recipes);
            // Other code has taken the place of that for which the rule was made.
            if reading.is_none() && Keyed::of(rule).is_some() {
                rule = process.rule(at.pc, &mut self.recipes);
                reading = read(rule, process, &self.recipes);
                learned.push(Event::RuleReplaced {
                    space: stack.space,
                    pc: at.pc,
                    rule: lasting(rule, process),
                });
            }
            (rule, reading)
        };
        match stack.ending {
            ending::UNFINISHED => {
                let copied = stack.registers.sp & !(PAGE_BYTES as u64 - 1)..stack.hash & !CUT_SHORT;
                let (mut wanted, mut was_skipped) = (0, false);
                let read = |address: u64| {
                    // What lies further off is another stack, or a wrong guess.
                    let distance = address.wrapping_sub(copied.start);
                    wanted = wanted.max(if distance < 32 << 20 { distance } else { 0 });
                    was_skipped |= skipped.contains(&address);
                    self.pages.word(header.tid, &copied, address).filter(|_| !was_skipped)
                };
                walk.finish(stack.registers, depth as usize, header.time_ns, read, learn);
                let spanned = copied.end.saturating_sub(copied.start);
                if was_skipped || (stack.hash & CUT_SHORT != 0 && wanted >= spanned) {
                    walk.ending = ending::LOST;
                }
                let is_short = self.pages.prefers_short(spanned, wanted);
                let site = process.site(&walk, &runtime, settings);
                process.ledger.name_next_call(header.tid, site);
                self.finished_stacks += 1;
                learned.push(Event::ShortCopiesSuffice(is_short));
            }
            ending => {
                // Even with no pages, the next walk can get a frame further.
                if ending == ending::LOST {
                    learn(&stack.registers, &mut |_| None);
                }
                let site = process.site(&walk, &runtime, settings);
                process.ledger.name_hash(stack.hash, site);
                self.whole_stacks += 1;
            }
        }
        learned
    }
}
