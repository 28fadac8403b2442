//! Takes a walk through the frames of a JIT, an interpreter or Go.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use heaptrace_common::event::ending;
use heaptrace_common::mix;
use heaptrace_common::rule::Rule;
use heaptrace_common::runtime::{self, Goroutine, KEY_LENGTH_SHIFT, Keyed, MOST_READS, Recipe, STACK_WORDS};

use crate::kernel;
use crate::maps::load;
use crate::thread::Thread;

#[map]
static RECIPES: Array<Recipe> = Array::with_max_entries(runtime::RECIPES, 0);

/// The walk cannot go on, and its record says why.
pub const ENDED: Rule = Rule(0);

/// Adds the frame's key to the record, or moves to its stack. Gives the ordinary rule that leads to its caller.
#[inline(never)]
pub fn enter(thread: &mut Thread, rule: Rule) -> Rule {
    if let Some(goroutine) = Goroutine::of(rule) {
        let registers = &mut thread.record.head.registers;
        let Some(stack) = goroutine.stack(registers.sp, kernel::user_word) else { return Rule::STUCK };
        (registers.sp, thread.copy.goroutine_end) = stack;
        return goroutine.step();
    }
    let rule = Keyed(rule);
    let (head, reading) = (&mut thread.record.head, &mut thread.reading);
    // A recipe may be yet to come, and a rule out of date. The collector then finishes this walk.
    head.ending = ending::UNFINISHED;
    let Some(recipe) = RECIPES.get(rule.recipe().into()).filter(|it| load(&it.0[0].mask) != 0) else {
        return ENDED;
    };
    reading.begin(&head.registers, rule.header(head.registers.pc));
    for index in 0..MOST_READS {
        if load(&recipe.0[index].mask) == 0 {
            break;
        }
        reading.take(index, &recipe.0[index], kernel::user_word);
    }
    if !rule.holds(reading) {
        return ENDED;
    }
    (head.ending, thread.has_keys) = (ending::DEPTH, 1);
    let frames = &mut thread.record.frames;
    frames[head.depth.wrapping_sub(1) as usize % STACK_WORDS] |= reading.key_length << KEY_LENGTH_SHIFT;
    for index in 0..reading.key.len() - 1 {
        if index as u64 >= load(&reading.key_length) {
            break;
        }
        frames[load(&head.depth) as usize % STACK_WORDS] = reading.key[index];
        head.depth += 1;
        head.hash = mix(head.hash, reading.key[index]);
    }
    rule.step()
}
