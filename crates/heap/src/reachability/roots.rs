//! The pointers into the heap from outside it: globals, threads and all other mappings.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use heaptrace_os::memory::{Cpu, Memory};
use heaptrace_os::process::maps::Mapping;
use object::elf::PF_W;

use super::blocks::Blocks;
use super::contents::{PointerFinder, is_zero, read_touched};
use super::graph::Root;
use super::lists::Edge;
use super::stacks::{self, Stacks};
use crate::Names;
use crate::work::{Progress, in_parallel};

/// How much of a large mapping one thread reads at a time.
const SHARE: u64 = 64 << 20;
/// Less than this is read in the time that it takes to start a thread.
const WORTH_A_THREAD: u64 = 1 << 20;

/// Where pointers lie. A block that several of these hold is credited to the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    Global,
    ThreadLocal(u32),
    Stack(u32),
    Registers(u32),
    Kernel,
    /// By its index in the list of mappings.
    Mapping(usize),
    EndedThread,
}

#[derive(Default)]
pub(super) struct Roots {
    /// Still to be named: that reads files, which a stopped process should not wait for.
    globals: Vec<(u64, Edge)>,
    others: BTreeMap<Origin, Vec<Edge>>,
    /// What might have held pointers, and could not be read.
    pub unread: u64,
    /// What the writer of a core chose to leave out.
    pub left_out: u64,
    /// The pages that hold anything in anonymous mappings of no known purpose, as another allocator's are.
    pub outside_malloc: u64,
    /// The blocks that are kept, but whose contents nothing can use any more.
    pub dead_blocks: Vec<usize>,
}

/// Memory that no kind of root has claimed yet: the end of each range, by its start.
struct Unclaimed(BTreeMap<u64, u64>);

impl Unclaimed {
    fn take(&mut self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut taken = Vec::new();
        while let Some((&start, &end)) = self.0.range(..range.end).next_back()
            && end > range.start
            && !range.is_empty()
        {
            self.0.remove(&start);
            self.0
                .extend([(start, range.start), (range.end, end)].into_iter().filter(|(from, to)| from < to));
            taken.push(start.max(range.start)..end.min(range.end));
        }
        taken
    }
}

/// Reads all that can hold a pointer but `own`, which is malloc's.
pub(super) fn find(
    memory: &dyn Memory,
    names: &Names,
    blocks: &Blocks,
    own: &[Range<u64>],
    progress: &Progress,
) -> Result<Roots> {
    let (mut roots, machine) = (Roots::default(), memory.machine());
    let mut jobs = Vec::new();
    let mut stacks = stacks::find(memory, blocks, names.thread_local_size());
    roots.dead_blocks = std::mem::take(&mut stacks.dead_blocks);
    for (origin, range) in divide(memory, names, stacks, own) {
        let cut = memory.cut(range.clone());
        roots.unread += cut;
        // A file's pages are left out of a core when they are unchanged.
        if memory.mapping_at(range.start).is_some_and(|m| m.writable && m.inode == 0) {
            roots.left_out += memory.absent(range.clone()) - cut;
        }
        let aligned = |address: u64| address & !(machine.word_size as u64 - 1);
        let touched = memory.touched(range.clone());
        let (Some(first), Some(last)) = (touched.first(), touched.last()) else { continue };
        let start = aligned(first.start);
        let end = aligned(last.end.saturating_add(machine.word_size as u64 - 1)).min(range.end);
        jobs.extend(
            (start..end).step_by(SHARE as usize).map(|at| (origin, at..end.min(at.saturating_add(SHARE)))),
        );
    }

    progress.begin("reading globals, stacks and other mappings", jobs.len() as u64);
    let size: u64 = jobs.iter().map(|(_, range)| range.end - range.start).sum();
    let states = in_parallel(
        jobs.len(),
        (size / WORTH_A_THREAD).clamp(1, 64) as usize,
        || (PointerFinder::new(machine, blocks), Vec::new()),
        |(finder, found), index| {
            let (origin, range) = jobs[index].clone();
            let (mut globals, mut edges, mut outside) = (Vec::new(), Vec::new(), 0);
            let is_unknown = matches!(origin, Origin::Mapping(index) if memory.mappings()[index].inode == 0);
            let unread = read_touched(memory, range, |address, bytes| {
                let pages = bytes.chunks(4096).filter(|page| is_unknown && !is_zero(page));
                outside += pages.map(|page| page.len() as u64).sum::<u64>();
                for &(offset, edge) in finder.find(bytes) {
                    let word = || machine.word(&bytes[offset as usize..]).unwrap_or(0);
                    match origin {
                        Origin::Global => globals.push((address + u64::from(offset), edge)),
                        Origin::Stack(_) if is_free_chunk(blocks, word(), machine.word_size) => {}
                        _ => edges.extend((edges.last() != Some(&edge)).then_some(edge)),
                    }
                }
            });
            found.push((index, globals, edges, unread, outside));
            progress.advance(1);
            Ok(())
        },
    )?;
    let mut found: Vec<_> = states.into_iter().flat_map(|(_, found)| found).collect();
    found.sort_unstable_by_key(|(index, ..)| *index);
    for (index, mut globals, mut edges, unread, outside) in found {
        roots.globals.append(&mut globals);
        roots.others.entry(jobs[index].0).or_default().append(&mut edges);
        roots.unread += unread;
        roots.outside_malloc += outside;
    }
    for thread in memory.threads() {
        let words = thread.registers.iter().chain(&thread.thread_pointer);
        let words = words.filter(|word| !is_free_chunk(blocks, **word, machine.word_size));
        roots
            .others
            .entry(Origin::Registers(thread.tid))
            .or_default()
            .extend(words.filter_map(|w| blocks.find(*w)));
    }
    Ok(roots)
}

/// A chunk's header starts in the last word of the block before it. malloc leaves the address of the
/// top chunk in registers and on the stack, where it would seem to hold the newest block.
fn is_free_chunk(blocks: &Blocks, word: u64, word_size: usize) -> bool {
    let after = |words: u64| blocks.find(word.wrapping_add(words * word_size as u64));
    word.is_multiple_of(2 * word_size as u64) && after(1).is_none() && after(2).is_none()
}

pub(super) fn may_hold_pointers(mapping: &Mapping) -> bool {
    let path = mapping.path.as_os_str().as_encoded_bytes();
    let is_device =
        path.starts_with(b"/dev/") && !path.starts_with(b"/dev/zero") && !path.starts_with(b"/dev/shm/");
    // The kernel's own pages, such as `[vvar]`, are the read-only ones with a label.
    let is_anonymous = mapping.inode == 0 && (path.is_empty() || path.starts_with(b"[anon"));
    // What the preloaded library shares with heaptrace is large, and no part of the program.
    let is_ours = mapping.is_heaptraces();
    mapping.readable && !is_device && !is_ours && (mapping.writable || is_anonymous)
}

/// All that can hold a pointer but `own`, in address order.
pub(crate) fn places(memory: &dyn Memory, names: &Names, own: &[Range<u64>]) -> Vec<(Origin, Range<u64>)> {
    divide(memory, names, stacks::find(memory, &Blocks::default(), names.thread_local_size()), own)
}

/// Gives each byte that may hold a pointer to one origin.
fn divide(
    memory: &dyn Memory,
    names: &Names,
    stacks: Stacks,
    own: &[Range<u64>],
) -> Vec<(Origin, Range<u64>)> {
    let (machine, mappings) = (memory.machine(), memory.mappings());
    let mut data: Vec<Range<u64>> = names.modules.iter().flat_map(|module| module.parts(PF_W)).collect();
    data.sort_by_key(|part| part.start);
    // Part of a module's data is made read-only once it has been filled in.
    let is_data = |mapping: &Mapping| {
        let before = data.partition_point(|part| part.start < mapping.end).checked_sub(1);
        mapping.readable && before.is_some_and(|index| data[index].end > mapping.start)
    };
    let wanted = mappings.iter().filter(|mapping| may_hold_pointers(mapping) || is_data(mapping));
    let mut unclaimed = Unclaimed(wanted.map(|mapping| (mapping.start, mapping.end)).collect());
    own.iter().for_each(|range| drop(unclaimed.take(range.clone())));
    let ended = stacks.ended.into_iter().flat_map(|range| unclaimed.take(range));
    let mut parts: Vec<_> = ended.map(|part| (Origin::EndedThread, part)).collect();
    stacks.dead.into_iter().for_each(|range| drop(unclaimed.take(range)));

    let mut claims: Vec<_> = data.into_iter().map(|part| (Origin::Global, part)).collect();
    // `struct pthread`, with the values of `pthread_setspecific`, lies on the pointer's other side.
    let (storage, descriptor) = (names.thread_local_size(), 288 * machine.word_size as u64);
    let is_x86 = matches!(machine.cpu, Cpu::X86_64 | Cpu::X86);
    let (below, above) =
        if is_x86 { (storage, descriptor) } else { (descriptor, storage.saturating_add(16)) };
    for thread in memory.threads() {
        // On arm, the descriptor with its robust list comes just before the pointer.
        let estimate = thread.robust_list.filter(|_| !is_x86).map(|head| head.saturating_add(descriptor));
        let near =
            thread.thread_pointer.or(estimate).map(|at| at.saturating_sub(below)..at.saturating_add(above));
        claims.extend(near.map(|range| (Origin::ThreadLocal(thread.tid), range)));
    }
    claims.extend(stacks.live.into_iter().map(|(tid, range)| (Origin::Stack(tid), range)));
    claims.extend(mappings.iter().enumerate().map(|(index, m)| (Origin::Mapping(index), m.start..m.end)));

    let mask = machine.word_size as u64 - 1;
    for (origin, range) in claims {
        let range = range.start & !mask..range.end.saturating_add(mask) & !mask;
        parts.extend(unclaimed.take(range).into_iter().map(|part| (origin, part)));
    }
    parts.sort_by_key(|(_, part)| part.start);
    parts
}

impl Roots {
    pub fn add_kernel(&mut self, edges: impl Iterator<Item = Edge>) {
        self.others.entry(Origin::Kernel).or_default().extend(edges);
    }

    /// Leaves out the mappings of no known purpose.
    pub fn drop_mappings(&mut self) {
        self.others.retain(|origin, _| !matches!(origin, Origin::Mapping(_)));
    }

    pub fn unnamed(self) -> Vec<Root> {
        let globals = self.globals.into_iter().map(|(_, edge)| edge).collect();
        self.others
            .into_values()
            .chain([globals])
            .map(|edges| Root { name: String::new(), rank: 0, edges })
            .collect()
    }

    /// In the order of their origins. `group_of` gives the group of a block.
    pub fn named(self, memory: &dyn Memory, names: &Names, group_of: impl Fn(usize) -> u32) -> Vec<Root> {
        let addresses: Vec<u64> = self.globals.iter().map(|(address, _)| *address).collect();
        let mut roots: Vec<Root> = Vec::new();
        let mut previous = None;
        for (&(address, edge), symbol) in self.globals.iter().zip(names.symbols(&addresses)) {
            let this = (symbol.as_ref().map(|symbol| symbol.start), address, group_of(edge.object()));
            // Without symbols, a run of pointers to like blocks is taken for one array.
            let continues = previous.replace(this).is_some_and(|(start, before, group): (_, u64, _)| {
                start == this.0 && (start.is_some() || (address - before <= 256 && group == this.2))
            });
            match roots.last_mut().filter(|_| continues) {
                Some(root) => root.edges.push(edge),
                None => {
                    let name = match symbol {
                        Some(symbol) => format!("global {}", symbol.name),
                        None => {
                            format!("global at {}", names.place(address).unwrap_or(format!("{address:#x}")))
                        }
                    };
                    roots.push(Root { name, rank: 0, edges: vec![edge] });
                }
            }
        }
        for (origin, edges) in self.others.into_iter().filter(|(_, edges)| !edges.is_empty()) {
            let (rank, name) = match origin {
                Origin::Global => continue,
                Origin::ThreadLocal(tid) => (1, format!("thread-local storage of thread {tid}")),
                Origin::Stack(tid) => (2, format!("stack of thread {tid}")),
                Origin::Registers(tid) => (3, format!("registers of thread {tid}")),
                Origin::Kernel => (4, "data left with the kernel (epoll, timers, io_uring)".into()),
                Origin::Mapping(index) => match &memory.mappings()[index] {
                    Mapping { path, start, .. } if path.as_os_str().is_empty() => {
                        (5, format!("anonymous mapping at {start:#x}"))
                    }
                    Mapping { path, .. } => (5, format!("mapping of {}", path.display())),
                },
                Origin::EndedThread => (6, "thread-local storage of threads that have ended".into()),
            };
            roots.push(Root { name, rank, edges });
        }
        roots
    }
}
