//! Tells whether one of an allocator's functions may get its block from another.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;

use heaptrace_binary::code::{Flow, Instruction, Linked, Text, decode, destination, resolve};

/// An allocator's own use of its public functions, as in an error's message, lies deeper than this.
const DEEPEST_CALL: u32 = 2;
const MOST_PARTS: usize = 512;

/// The function may call or jump to one that `is_wanted`, itself included. So may code that cannot be read.
pub fn may_reach(text: &impl Text, function: Range<u64>, is_wanted: impl Fn(u64) -> bool) -> bool {
    let (mut seen, mut waiting) = (HashSet::from([function.start]), VecDeque::from([(function, 0)]));
    while let Some((part, depth)) = waiting.pop_front() {
        let Some(code) = decode(text, part.clone()).filter(|_| seen.len() < MOST_PARTS) else { return true };
        for (target, is_call) in code.iter().filter_map(|instruction| edge(text, instruction)) {
            if is_wanted(target) {
                return true;
            }
            if part.contains(&target) || (is_call && depth == DEEPEST_CALL) {
                continue;
            }
            let Some(next) = text.function_at(target) else { return true };
            match seen.insert(next.start) {
                true if is_call => waiting.push_back((next, depth + 1)),
                true => waiting.push_front((next, depth)),
                false => {}
            }
        }
    }
    false
}

/// Where in the same file an instruction leads, and whether by a call.
fn edge(text: &impl Text, instruction: &Instruction) -> Option<(u64, bool)> {
    let (linked, is_call) = match instruction.flow {
        Flow::Call(callee) => (resolve(text, callee), true),
        _ => (destination(text, instruction), false),
    };
    Some((linked.and_then(Linked::function)?, is_call))
}
