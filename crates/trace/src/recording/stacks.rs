//! Turns the stacks that a source sends into sites, and finishes the walks that it could not.

use heaptrace_binary::unwind::{ReadStack, Walk};
use heaptrace_common::event::{CUT_SHORT, PAGE_BYTES, Stack, ending};
use heaptrace_common::python;
use heaptrace_common::rule::Registers;
use heaptrace_common::runtime::Keyed;

use super::frames::RuntimeStack;
use super::{Event, Feedback, NO_RULE, Process, Recording};

impl Recording {
    pub(super) fn take_python_code(
        &mut self,
        code: &python::Code,
        contents: &[u8],
        source: &mut dyn Feedback,
    ) {
        self.take_mappings(code.header.time_ns, source);
        if let Some((file, python, shift)) =
            self.processes.get(&code.header.pid).and_then(|it| it.code.python())
        {
            self.code_objects.add(code, contents, python, &file.module, shift);
        }
    }

    pub(super) fn take_stack(&mut self, stack: &Stack, frames: &[u64], source: &mut dyn Feedback) {
        let header = stack.header;
        self.take_mappings(header.time_ns, source);
        let skipped = self.pages.take_skipped(header.tid);
        let (Some(process), Some(books)) =
            (self.processes.get_mut(&header.pid), self.ledger.books.get_mut(&header.pid))
        else {
            return;
        };
        if std::mem::replace(&mut process.space, stack.space) != stack.space {
            books.retire_hashes();
        }
        let interpreter = process.code.python().map(|(_, python, _)| python);
        let sent =
            self.python_frames.remove(&header.tid).filter(|(head, _)| head.header.time_ns == header.time_ns);
        let runtime = interpreter.zip(sent).map_or_else(RuntimeStack::default, |(python, (head, frames))| {
            RuntimeStack { groups: self.code_objects.groups(python, &frames), ending: head.ending as u32 }
        });
        let depth = self.settings.stack_depth;
        let depth = if interpreter.is_some() { python::native_depth(depth) } else { depth };
        let mut walk = Walk::new(frames, stack.ending, stack.guessed != 0);
        let (mut replaced, known_sites) = (Vec::new(), process.paths.len());
        let mut learn = |at: &Registers, copy: &mut ReadStack| {
            let mut read = |rule, process: &Process, recipes: &_| {
                process.jit()?.read(Keyed::of(rule)?, at, header.time_ns, recipes, copy)
            };
            let lasting = |rule, process: &Process| {
                if process.jit().is_some_and(|jit| jit.doubts(at.pc)) { NO_RULE } else { rule }
            };
            let mut found = None;
            let known = source.rule(stack.space, at.pc, &mut || {
                self.counts.rules += 1;
                lasting(*found.insert(process.rule(at.pc, &mut self.recipes)), process)
            });
            let mut rule = found.unwrap_or(known);
            let mut reading = read(rule, process, &self.recipes);
            // Other code has taken the place of that for which the rule was made.
            if reading.is_none() && Keyed::of(rule).is_some() {
                rule = process.rule(at.pc, &mut self.recipes);
                reading = read(rule, process, &self.recipes);
                replaced.push((at.pc, lasting(rule, process)));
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
                let site = process.site(&walk, &runtime, books, &self.settings);
                books.name_next_call(header.tid, site);
                self.counts.finished_stacks += 1;
                self.tell(source, Event::ShortCopiesSuffice(is_short));
            }
            ending => {
                // Even with no pages, the next walk can get a frame further.
                if ending == ending::LOST {
                    learn(&stack.registers, &mut |_| None);
                }
                let site = process.site(&walk, &runtime, books, &self.settings);
                books.name_hash(stack.hash, site);
                self.counts.whole_stacks += 1;
            }
        }
        if let Some(peak) = &mut self.peak_of_rest
            && let Some(process) = self.processes.get(&header.pid).filter(|it| it.paths.len() > known_sites)
            && let Some(books) = self.ledger.books.get_mut(&header.pid)
        {
            peak.add_site(process, books);
        }
        while let Some((index, recipe)) = self.recipes.next_new() {
            self.tell(source, Event::NewRecipe { index, recipe: &recipe });
        }
        for (pc, rule) in replaced {
            self.tell(source, Event::RuleReplaced { space: stack.space, pc, rule });
        }
    }
}
