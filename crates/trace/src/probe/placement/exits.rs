//! Chooses where to read a function's result without a return probe.
//!
//! x86's return instruction is single-stepped, so a probe moves back from it to an emulated one. Going
//! backwards through the code tells, for each instruction, whether the result and the stack pointer
//! of the entry are already in registers there, whichever way the function goes on. Every path that
//! returns has to cross into such code, and gets a probe where it does. A path may meet two, and then
//! the second finds its call ended.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use heaptrace_binary::code::{
    Flow, Instruction, Linked, Target, Text, decode, decode_on, destination, has_jump_table, reachable,
    registers,
};
use heaptrace_common::exit::{Condition, Exit, Value};
use heaptrace_common::probe::Cookie;

use super::Place;

/// What is known just before an instruction runs.
#[derive(Clone, Copy, PartialEq)]
enum Future {
    NeverReturns,
    Returns { result: Value, entry_sp: Value },
    Unknown,
}

impl Future {
    fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::NeverReturns, either) | (either, Self::NeverReturns) => either,
            _ if self == other => self,
            _ => Self::Unknown,
        }
    }

    fn exit(self, condition: Condition) -> Option<Cookie> {
        let Self::Returns { result, entry_sp } = self else { return None };
        Exit { condition, result, entry_sp }.cookie()
    }
}

/// An instruction, with the positions of those that can follow it.
struct Node {
    instruction: Instruction,
    next: Option<usize>,
    target: Option<usize>,
    /// What follows outside the code that was decoded.
    beyond: Future,
    /// No probe may sit here or before, unless it is a return.
    is_barrier: bool,
    future: Future,
}

impl Node {
    fn successors(&self) -> impl Iterator<Item = usize> + use<> {
        self.next.into_iter().chain(self.target)
    }
}

/// The places that every returning call of `function` passes after `entry`, its first probe. `None` if
/// its code cannot be decoded. A call that leaves by a jump into unknown code passes none.
pub fn exits(text: &impl Text, function: Range<u64>, entry: &Place) -> Option<Vec<Place>> {
    let inside = |jump: &Instruction| destination(text, jump)?.function().filter(|to| !text.is_probed(*to));
    let code = follow(text, function.clone(), inside)?;
    // A jump through a table could land past a probe. A probe that is single-stepped inside a
    // restartable sequence would keep the kernel from restarting it.
    let only_returns = text.has_restartable_sequences() || has_jump_table(&code);
    // These read memory at the exit, so the function must have finished writing it.
    let cookie = entry.cookie;
    let reads_memory = cookie.out().index().is_some()
        || cookie.has(Cookie::STRING)
        || (cookie.has(Cookie::GLIBC) && !cookie.has(Cookie::LEAF));

    let positions: HashMap<u64, usize> = code.iter().zip(0..).map(|(i, at)| (i.address, at)).collect();
    let (registers, mut ends) = (registers(text), HashMap::new());
    let returning = |result| Future::Returns { result: Value::of(result), entry_sp: Value::of(registers.sp) };
    let node = |i: &Instruction| {
        let goes_on = match i.flow {
            Flow::Call(Target::Address(to)) => !*ends.entry(to).or_insert_with(|| never_returns(text, to)),
            _ => i.goes_on(),
        };
        let target = inside(i).and_then(|to| positions.get(&to).copied());
        let jumps_out = target.is_none() && matches!(i.flow, Flow::Branch(_) | Flow::Jump(_));
        let copies = jumps_out && !i.goes_on() && destination(text, i) == Some(Linked::Copier);
        Node {
            instruction: *i,
            next: positions.get(&i.end).copied().filter(|_| goes_on),
            target,
            beyond: match jumps_out {
                _ if i.flow == Flow::Return => returning(registers.result),
                true if copies && !cookie.has(Cookie::STRING) => returning(registers.first_argument),
                true => Future::Unknown,
                false => Future::NeverReturns,
            },
            is_barrier: only_returns
                || (function.start..=entry.address).contains(&i.address)
                || (reads_memory && !i.plain && !i.emulated),
            future: Future::NeverReturns,
        }
    };
    let mut graph = Graph(code.iter().map(node).collect());
    graph.solve();
    let starts = if only_returns { (0..code.len()).collect() } else { graph.starts(&function) };
    Some(graph.cut(starts))
}

/// Whether `function` can end by jumping through a pointer, and so leave by code that has no probe.
pub fn jumps_through_pointer(text: &impl Text, function: Range<u64>) -> bool {
    decode(text, function).is_some_and(|code| {
        code.iter().any(Instruction::jumps_anywhere) && !code.iter().any(|i| i.reads_table)
    })
}

/// The jumps by which `function` starts over, as glibc's `free` does once it has made a thread's cache.
pub fn restarts(text: &impl Text, function: Range<u64>) -> Vec<Place> {
    let target = |jump: &Instruction| destination(text, jump)?.function();
    let code = reachable(text, function.clone(), |jump| target(jump).filter(|to| !text.is_probed(*to)));
    let place = |jump: Instruction| {
        let condition = jump.condition.unwrap_or(Condition::ALWAYS);
        let cookie = Exit { condition, result: Value::ZERO, entry_sp: Value::ZERO }.cookie()?;
        Some(Place::at(&jump, "a jump back to its start", cookie.with(Cookie::RESTARTS)))
    };
    code.into_iter().flatten().filter(|jump| target(jump) == Some(function.start)).filter_map(place).collect()
}

/// Like [`reachable`], but also through code with no unwind table, as musl's is. There it decodes from
/// where a jump leads to the first instruction that does not go on.
fn follow(
    text: &impl Text,
    function: Range<u64>,
    target: impl Fn(&Instruction) -> Option<u64>,
) -> Option<Vec<Instruction>> {
    const MOST_INSTRUCTIONS: usize = 100_000;
    let (mut code, mut parts) = (Vec::new(), Vec::<Range<u64>>::new());
    let mut open = vec![function.start];
    while let Some(start) = open.pop() {
        if parts.iter().any(|part| part.contains(&start)) {
            continue;
        }
        let whole =
            Some(function.clone()).filter(|own| own.contains(&start)).or_else(|| text.function_at(start));
        let later = parts.iter().map(|part| part.start).filter(|other| *other > start).min();
        let part = whole.or_else(|| Some(start..straight_run(text, start)?.min(later.unwrap_or(u64::MAX))));
        // Other code that cannot be decoded is a way out that has no probe.
        let Some(more) = part.clone().and_then(|part| decode(text, part)) else {
            parts.first()?;
            continue;
        };
        open.extend(more.iter().filter_map(&target));
        parts.extend(part);
        code.extend(more);
        if code.len() > MOST_INSTRUCTIONS {
            return None;
        }
    }
    Some(code)
}

/// The end of the first instruction from `start` on that does not go on.
fn straight_run(text: &impl Text, start: u64) -> Option<u64> {
    const LONGEST_RUN: u64 = 4096;
    let bytes = text.bytes(start..start.checked_add(LONGEST_RUN)?)?;
    let mut code = decode_on(text, &bytes, start).map_while(|instruction| instruction);
    code.find(|instruction| !instruction.goes_on()).map(|last| last.end)
}

/// It has no return instruction, and no jump to other code: it aborts or throws.
fn never_returns(text: &impl Text, start: u64) -> bool {
    let Some(function) = text.function_at(start).filter(|function| function.start == start) else {
        return false;
    };
    let leaves = |i: &Instruction| match i.jumps_to() {
        Some(to) => !function.contains(&to),
        None => matches!(i.flow, Flow::Return | Flow::Jump(_)),
    };
    let ends = |last: &Instruction| last.is_call() || !last.goes_on();
    decode(text, function.clone())
        .is_some_and(|code| !code.iter().any(leaves) && code.last().is_some_and(ends))
}

struct Graph(Vec<Node>);

impl Graph {
    /// Finds each instruction's [`Future`]. One changes at most twice, so this ends.
    fn solve(&mut self) {
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for at in (0..self.0.len()).rev() {
                let future = self.0[at].future.or(self.future_before(&self.0[at]));
                has_changed |= std::mem::replace(&mut self.0[at].future, future) != future;
            }
        }
    }

    fn future_before(&self, node: &Node) -> Future {
        let i = &node.instruction;
        let after = node.successors().fold(node.beyond, |future, next| future.or(self.0[next].future));
        let Future::Returns { result, entry_sp } = after else { return after };
        if node.successors().count() == 0 {
            return after;
        }
        // What a callee allocates and frees still belongs to the pending call.
        if node.is_barrier || i.is_call() || (node.target.is_some() && !i.emulated) {
            return Future::Unknown;
        }
        let before = i.value_before(result).zip(i.value_before(entry_sp));
        let future = before.map(|(result, entry_sp)| Future::Returns { result, entry_sp });
        future.filter(|future| future.exit(Condition::ALWAYS).is_some()).unwrap_or(Future::Unknown)
    }

    /// The entry, and the code of `function` that nothing leads to, such as an exception's handlers.
    fn starts(&self, function: &Range<u64>) -> Vec<usize> {
        let (mut starts, mut reached) = (Vec::new(), vec![false; self.0.len()]);
        for (start, node) in self.0.iter().enumerate() {
            let i = &node.instruction;
            if start != 0 && (reached[start] || !function.contains(&i.address) || i.is_padding) {
                continue;
            }
            starts.push(start);
            let mut open = vec![start];
            while let Some(at) = open.pop() {
                if !std::mem::replace(&mut reached[at], true) {
                    open.extend(self.0[at].successors());
                }
            }
        }
        starts
    }

    /// Puts a probe on every way from `starts` into the code whose future is known.
    fn cut(&self, starts: Vec<usize>) -> Vec<Place> {
        // Each under its position and the first instruction that follows it for certain.
        let mut places: BTreeMap<(usize, Option<usize>), Place> = BTreeMap::new();
        let mut open: Vec<_> = starts.into_iter().map(|start| (None, start)).collect();
        let mut is_seen = vec![false; self.0.len()];
        while let Some((from, at)) = open.pop() {
            match self.0[at].future {
                Future::Returns { .. } => places.extend(self.cover(from, at)),
                Future::Unknown if !std::mem::replace(&mut is_seen[at], true) => {
                    open.extend(self.0[at].successors().map(|next| (Some(at), next)))
                }
                _ => {}
            }
        }
        let is_unconditional = |at: usize| places.contains_key(&(at, self.only_successor(at)));
        let is_needed = |then: Option<usize>| !self.run_from(then).any(is_unconditional);
        places.iter().filter(|((_, then), _)| is_needed(*then)).map(|(_, place)| *place).collect()
    }

    fn only_successor(&self, at: usize) -> Option<usize> {
        let mut successors = self.0[at].successors();
        successors
            .next()
            .filter(|_| successors.next().is_none() && self.0[at].instruction.condition.is_none())
    }

    /// The instructions that run for certain once `first` does.
    fn run_from(&self, first: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(first, |at| self.only_successor(*at)).take(self.0.len())
    }

    /// The cheapest probe for the step from `from` to `first`, whose future is known.
    fn cover(&self, from: Option<usize>, first: usize) -> Option<((usize, Option<usize>), Place)> {
        let on = |at: usize, reason| {
            let node = &self.0[at];
            let place = Place::at(&node.instruction, reason, node.future.exit(Condition::ALWAYS)?);
            Some(((at, self.only_successor(at)), place))
        };
        let first_that = |wanted: fn(&Instruction) -> bool| {
            self.run_from(Some(first)).find(|at| wanted(&self.0[*at].instruction))
        };
        // A failure is rare, so it is better single-stepped than tested for in every call.
        let fails = matches!(self.0[first].future, Future::Returns { result: Value::ZERO, .. });
        let on_the_jump = || {
            let (from, jump) = from.map(|from| (from, &self.0[from])).filter(|(_, jump)| !jump.is_barrier)?;
            let taken = jump.instruction.condition.filter(|_| !fails && jump.next != jump.target)?;
            let condition = if jump.target == Some(first) { taken } else { taken.negated() };
            let place =
                Place::at(&jump.instruction, "a jump to a return", self.0[first].future.exit(condition)?);
            Some(((from, Some(first)), place))
        };
        (first_that(|i| i.emulated).and_then(|at| on(at, "on the way to a return")))
            .or_else(on_the_jump)
            .or_else(|| on(first_that(|i| i.can_be_stepped)?, "on the way to a return"))
    }
}
