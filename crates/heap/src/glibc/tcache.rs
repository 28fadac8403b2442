//! The threads' caches of small chunks. Only a thread-local pointer leads to each.

use heaptrace_os::memory::{Memory, Thread};

use super::Fault;
use super::arena::{Free, List, follow};
use super::find::Allocator;
use super::headers::Headers;
use super::layout::{FLAGS, Head, IS_MMAPPED, Layout};
use super::params::Params;

const SMALL_BINS: usize = 64;
/// How far from a thread's anchor to look. The program's own thread-local data comes in between.
const REACHES: [u64; 3] = [4 << 10, 256 << 10, 8 << 20];
/// How many words lie between `tcache` and `thread_arena` at most.
const NEIGHBOURS: usize = 16;
const MOST_PROBES: usize = 20_000;

/// A form of `tcache_perthread_struct`: a count for each bin, then each bin's first entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Shape {
    bins: usize,
    count_size: usize,
}

/// Those of 2.26, 2.30 and 2.42. The last counts the room that is left, not the entries.
const SHAPES: [Shape; 3] =
    [Shape { bins: 64, count_size: 1 }, Shape { bins: 64, count_size: 2 }, Shape { bins: 76, count_size: 2 }];

impl Shape {
    fn size(self, layout: &Layout) -> usize {
        self.bins * (self.count_size + layout.machine.word_size)
    }

    fn counts_room(self) -> bool {
        self.bins > SMALL_BINS
    }

    /// Each bin's count of entries and its first entry, if `address` is a block of this shape's size.
    fn read(
        self,
        memory: &dyn Memory,
        layout: &Layout,
        params: &Params,
        address: u64,
    ) -> Option<Vec<(u64, u64)>> {
        let (machine, size) = (layout.machine, self.size(layout));
        if !layout.is_chunk_address(address.wrapping_sub(layout.header())) {
            return None;
        }
        let bytes = memory.bytes(address - layout.word(), machine.word_size + size)?;
        let (field, bytes) = (machine.word(&bytes)?, &bytes[machine.word_size..]);
        let least = (size as u64 + layout.word()).next_multiple_of(layout.align);
        // 2.43 rounds the size up twice, and any chunk may keep a remainder too small to split off.
        let fits = (least..least + layout.align + layout.min_chunk()).contains(&(field & !FLAGS));
        if !fits && field & IS_MMAPPED == 0 {
            return None;
        }
        let (counts, entries) = bytes.split_at(self.bins * self.count_size);
        let counts =
            counts.chunks(self.count_size).map(|count| machine.u16(count).unwrap_or(count[0].into()).into());
        let entered = counts
            .map(|count| if self.counts_room() { params.tcache_count.wrapping_sub(count) } else { count });
        Some(entered.zip(machine.words(entries)).collect())
    }
}

/// Where every thread keeps its `tcache` pointer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    shape: Shape,
    by_robust_list: bool,
    offset: i64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Tcaches {
    /// The blocks that hold the caches themselves.
    pub blocks: Vec<u64>,
    pub chunks: Vec<Free>,
    pub fault: Option<Fault>,
    /// Threads whose pointer leads to no tcache.
    unread: usize,
}

impl Tcaches {
    /// A sentence on the caches that were not found, if the figures may lack any.
    pub fn missing(found: Option<&Self>, layout: &Layout, params: &Params) -> Option<String> {
        let which = match found {
            Some(caches) if caches.unread > 0 => format!("The tcache of {} threads was not", caches.unread),
            // Later releases make a tcache only when it is needed, and most earlier ones have none.
            None if layout.head == Head::From27 && params.tcache_count > 0 && params.sbrk_base != 0 => {
                "No thread's tcache was".into()
            }
            _ => return None,
        };
        Some(format!("{which} found; freed chunks in one would count as in use."))
    }
}

fn anchor(thread: &Thread, by_robust_list: bool) -> Option<u64> {
    let anchor = if by_robust_list { thread.robust_list } else { thread.thread_pointer };
    anchor.filter(|address| *address < 1 << 60)
}

impl Slot {
    /// Looks around the threads' anchors for a pointer to a sound cache. Zeros would pass for an
    /// empty cache of the older shapes, so there the thread's arena must be named beside it.
    pub fn find(memory: &dyn Memory, layout: &Layout, params: &Params, arenas: &[u64]) -> Option<Self> {
        let by_robust_list = memory.threads().iter().any(|thread| thread.robust_list.is_some());
        let anchors: Vec<u64> = memory.threads().iter().filter_map(|t| anchor(t, by_robust_list)).collect();
        let mut probes = 0;
        for reach in REACHES {
            if reach > REACHES[0] && layout.head == Head::Until26 && !layout.counts_threads {
                break;
            }
            for &anchor in anchors.iter().take(if reach == REACHES[0] { 64 } else { 1 }) {
                let (start, words) = words_around(memory, anchor, reach);
                let address = |index: usize| start + index as u64 * layout.word();
                let may_point =
                    |word| memory.mapping_at(word).is_some_and(|m| m.writable && word % layout.align == 0);
                let mut places: Vec<usize> =
                    (0..words.len()).filter(|i| words[*i] != 0 && may_point(words[*i])).collect();
                places.sort_by_key(|index| address(*index).abs_diff(anchor));
                for index in places {
                    let beside =
                        &words[index.saturating_sub(NEIGHBOURS)..words.len().min(index + NEIGHBOURS)];
                    let by_arena = beside.iter().any(|word| arenas.contains(word));
                    if !by_arena && layout.head != Head::From43 {
                        continue;
                    }
                    probes += 1;
                    if probes > MOST_PROBES {
                        return None;
                    }
                    let fits = |shape: &Shape| {
                        (by_arena || shape.counts_room())
                            && shape
                                .read(memory, layout, params, words[index])
                                .is_some_and(|bins| is_sound(&bins, params))
                    };
                    // An mmapped block does not tell its shape by its size, so the strictest goes first.
                    if let Some(shape) = SHAPES.into_iter().rev().find(fits) {
                        return Some(Self {
                            shape,
                            by_robust_list,
                            offset: address(index).wrapping_sub(anchor) as i64,
                        });
                    }
                }
            }
        }
        None
    }

    pub fn read(
        &self,
        memory: &dyn Memory,
        allocator: &Allocator,
        params: &Params,
        headers: &mut Headers,
    ) -> Tcaches {
        let layout = &allocator.layout;
        let mut caches = Tcaches::default();
        for thread in memory.threads() {
            let slot = anchor(thread, self.by_robust_list).and_then(|at| at.checked_add_signed(self.offset));
            let Some(block) = slot.and_then(|slot| memory.word(slot)) else { continue };
            // A thread with no cache has null here, or from 2.43 a constant in libc.
            let is_constant = memory.mapping_at(block).is_some_and(|m| !m.writable && m.inode != 0);
            if block == 0 || is_constant || caches.blocks.contains(&block) {
                continue;
            }
            let Some(bins) = self.shape.read(memory, layout, params, block) else {
                caches.unread += 1;
                continue;
            };
            caches.blocks.push(block);
            for (bin, (count, first)) in bins.into_iter().enumerate() {
                let size = (bin < SMALL_BINS).then(|| layout.min_chunk() + bin as u64 * layout.align);
                let before = caches.chunks.len();
                let list = follow(
                    allocator,
                    headers,
                    List { first, bias: layout.header(), size },
                    &mut caches.chunks,
                );
                let length = (caches.chunks.len() - before) as u64;
                // A thread changes the count a moment before or after the list.
                let miscounted = || {
                    (length.abs_diff(count) > 1).then(|| format!("has {length} chunks but counts {count}"))
                };
                if let Some(fault) = list.err().or_else(miscounted) {
                    let place = format!("in the tcache of thread {} at {block:#x}, bin {bin}", thread.tid);
                    caches.fault.get_or_insert(format!("{place} {fault}"));
                }
            }
        }
        caches
    }
}

/// The counts agree with the entries, but for the few bins that a running thread may be changing.
fn is_sound(bins: &[(u64, u64)], params: &Params) -> bool {
    let odd =
        bins.iter().filter(|(count, first)| *count > params.tcache_count || (*count == 0) != (*first == 0));
    odd.count() <= 4
}

/// The words within `reach` of `anchor` and in its mapping, and the address of the first.
fn words_around(memory: &dyn Memory, anchor: u64, reach: u64) -> (u64, Vec<u64>) {
    let Some(mapping) = memory.mapping_at(anchor) else { return (0, Vec::new()) };
    let anchor = anchor & !7;
    let range = anchor.saturating_sub(reach).max(mapping.start)..(anchor + reach).min(mapping.end);
    let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
    for part in memory.touched(range.clone()) {
        if let Some(into) =
            bytes.get_mut((part.start - range.start) as usize..(part.end - range.start) as usize)
        {
            memory.read(part.start, into);
        }
    }
    (range.start, memory.machine().words(&bytes).collect())
}
