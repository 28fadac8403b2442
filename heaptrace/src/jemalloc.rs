//! jemalloc 5's extents, read from outside and with no symbols.
//!
//! jemalloc finds the descriptor of an extent through a radix tree of two levels, whose root is in its data. A leaf has
//! a word for each page, and that of an extent's first page leads to a descriptor which names the page again. That
//! circle shows a word of the root for what it is. The layouts are in jemalloc's `rtree.h` and `edata.h`.

use std::ops::Range;
use std::time::Instant;

use crate::memory::Memory;
use crate::target::maps::Mapping;
use crate::target::module::is_library;

const ADDRESS_BITS: u32 = 48;
const DESCRIPTOR_ALIGNMENT: u64 = 64;
/// The root is nearly all zeros, and so are few of a program's other pages.
const MOST_DATA_BYTES: u64 = 64 << 20;
const MOST_CANDIDATES: usize = 4096;
/// The size of a page is chosen when jemalloc is built.
const PAGE_BITS: [u32; 3] = [12, 14, 16];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// With the bytes of its blocks. The rest of it is free slots or padding.
    Active {
        used: u64,
        is_slab: bool,
    },
    Dirty,
    Muzzy,
    Retained,
}

#[derive(Clone, Debug)]
pub struct Extent {
    pub range: Range<u64>,
    pub state: State,
}

pub struct Heap {
    /// In address order.
    pub extents: Vec<Extent>,
    pub releases: &'static str,
    /// Entries that led to no descriptor that made sense, as while a thread splits an extent.
    pub unsettled: u64,
    /// The time did not run out.
    pub is_whole: bool,
}

/// The first words of a descriptor, with what the tree says of it. A freed slab keeps its own marks.
#[derive(Clone, Copy)]
struct Descriptor {
    bits: u64,
    start: u64,
    size: u64,
    class: u64,
    is_slab: bool,
}

/// `None` if the process has no jemalloc that has been used.
pub fn read(memory: &dyn Memory, deadline: Instant) -> Option<Heap> {
    if memory.machine().word_size != 8 || memory.machine().big_endian {
        return None;
    }
    let candidates = candidates(memory);
    let (page_bits, leaves) = PAGE_BITS.into_iter().find_map(|bits| {
        let leaves: Vec<u64> =
            candidates.iter().copied().filter(|leaf| is_leaf(memory, *leaf, bits)).collect();
        (!leaves.is_empty()).then_some((bits, leaves))
    })?;
    let (mut descriptors, mut unsettled, mut is_whole) = (Vec::new(), 0, true);
    for leaf in leaves {
        for batch in entries(memory, leaf, page_bits).chunks(1 << 14) {
            is_whole &= Instant::now() < deadline;
            if is_whole {
                unsettled += describe(memory, batch, page_bits, &mut descriptors);
            }
        }
    }
    decode(&descriptors, page_bits).map(|heap| Heap {
        unsettled: heap.unsettled + unsettled,
        is_whole,
        ..heap
    })
}

fn words(memory: &dyn Memory, range: Range<u64>) -> Vec<u64> {
    let mut words = vec![0; (range.end - range.start) as usize / 8];
    let read = memory.read(range.start, bytemuck::cast_slice_mut(&mut words));
    words.truncate(read / 8);
    words
}

fn is_anonymous(memory: &dyn Memory, address: u64) -> bool {
    memory.mapping_at(address).is_some_and(|mapping| mapping.inode == 0 && mapping.writable)
}

/// The words on those pages of a program's or jemalloc's zeroed data that have nothing but aligned pointers.
fn candidates(memory: &dyn Memory) -> Vec<u64> {
    let is_data = |pair: &&[Mapping]| {
        let may_have_it = !is_library(&pair[0].path) || pair[0].path.to_string_lossy().contains("jemalloc");
        pair[0].inode != 0
            && pair[0].writable
            && !pair[0].shared
            && may_have_it
            && pair[1].inode == 0
            && pair[1].start == pair[0].end
    };
    let zeroed = memory.mappings().windows(2).filter(is_data).map(|pair| &pair[1]);
    let runs = zeroed.flat_map(|it| memory.touched(it.start..it.end.min(it.start + MOST_DATA_BYTES)));
    let mut pages = Vec::new();
    for run in runs {
        for page in words(memory, run).chunks(512) {
            let set = || page.iter().filter(|word| **word != 0);
            if set().all(|word| word.is_multiple_of(DESCRIPTOR_ALIGNMENT) && is_anonymous(memory, *word)) {
                pages.extend(set().next().map(|_| set().copied().collect::<Vec<_>>()));
            }
        }
    }
    // An array of blocks looks the same, but is fuller.
    pages.sort_by_key(Vec::len);
    let mut found: Vec<u64> = pages.into_iter().flatten().take(MOST_CANDIDATES).collect();
    found.sort_unstable();
    found.dedup();
    found
}

fn leaf_entries(page_bits: u32) -> u64 {
    1 << (ADDRESS_BITS - page_bits).div_ceil(2)
}

/// The position and the value of each word of a leaf that is in use.
fn entries(memory: &dyn Memory, leaf: u64, page_bits: u32) -> Vec<(u64, u64)> {
    let runs = memory.touched(leaf..leaf + 8 * leaf_entries(page_bits)).into_iter();
    let all = runs.flat_map(|run| ((run.start - leaf) / 8..).zip(words(memory, run)));
    all.filter(|(_, entry)| descriptor_of(*entry) != 0).collect()
}

fn descriptor_of(entry: u64) -> u64 {
    entry & ((1 << ADDRESS_BITS) - DESCRIPTOR_ALIGNMENT)
}

fn is_leaf(memory: &dyn Memory, leaf: u64, page_bits: u32) -> bool {
    const TRIED: usize = 16;
    let runs = memory.touched(leaf..leaf + 8 * leaf_entries(page_bits)).into_iter();
    let pages =
        runs.flat_map(|run| run.clone().step_by(4096).map(move |start| start..run.end.min(start + 4096)));
    let all = pages.flat_map(|page| ((page.start - leaf) / 8..).zip(words(memory, page)));
    let tried: Vec<_> = all.filter(|(_, entry)| descriptor_of(*entry) != 0).take(TRIED).collect();
    let mut found = Vec::new();
    let unsettled = describe(memory, &tried, page_bits, &mut found);
    !found.is_empty() && unsettled as usize <= tried.len() / 4
}

/// Adds the descriptors of the extents that start at these entries. Gives how many lie in no extent at all.
fn describe(memory: &dyn Memory, entries: &[(u64, u64)], page_bits: u32, found: &mut Vec<Descriptor>) -> u64 {
    let mut entries = entries.to_vec();
    entries.dedup_by_key(|(_, entry)| descriptor_of(*entry));
    let pieces: Vec<_> =
        entries.iter().map(|(_, entry)| (descriptor_of(*entry), size_of::<[u64; 3]>())).collect();
    let (mut heads, mut done) = (vec![[0u64; 3]; pieces.len()], 0);
    while done < pieces.len() {
        done += memory.read_pieces(&pieces[done..], bytemuck::cast_slice_mut(&mut heads[done..])) + 1;
    }
    let mut unsettled = 0;
    for ((index, entry), [bits, address, size]) in entries.into_iter().zip(heads) {
        let (first, pages) = (address >> page_bits, size >> page_bits);
        match index.wrapping_sub(first) % leaf_entries(page_bits) {
            _ if first == 0 || pages == 0 || (address | size) >> ADDRESS_BITS != 0 => unsettled += 1,
            0 => found.push(Descriptor {
                bits,
                start: first << page_bits,
                size: pages << page_bits,
                class: entry >> ADDRESS_BITS,
                is_slab: entry & 1 != 0,
            }),
            further => unsettled += u64::from(further >= pages),
        }
    }
    unsettled
}

/// The sizes rise in four steps to each doubling. With a quantum of 16 there is also a class of 8 bytes.
fn class_size(class: u64, quantum: u64) -> Option<u64> {
    let Some(class) = class.checked_sub(u64::from(quantum == 16)) else { return Some(8) };
    match class / 4 {
        0 => Some((class + 1) * quantum),
        group @ ..44 => Some((quantum << (group - 1)) * (5 + class % 4)),
        _ => None,
    }
}

/// The release and the quantum are those by which the slabs make sense.
fn decode(descriptors: &[Descriptor], page_bits: u32) -> Option<Heap> {
    let slabs = || descriptors.iter().filter(|it| it.is_slab);
    let agreeing = |shift: &u32| slabs().filter(|it| it.bits >> shift & 0xff == it.class).count();
    let class_shift =
        [18, 20].into_iter().max_by_key(agreeing).filter(|shift| 2 * agreeing(shift) > slabs().count())?;
    // A slab is the fewest pages that its blocks fill exactly.
    let fits =
        |slab: &Descriptor, size: u64| slab.size >> page_bits == size >> size.trailing_zeros().min(page_bits);
    let fitting = |quantum: &u64| {
        slabs().filter(|it| class_size(it.class, *quantum).is_some_and(|size| fits(it, size))).count()
    };
    let quantum = [8, 16].into_iter().max_by_key(fitting)?;
    let (releases, state_shift, state_mask) =
        if class_shift == 20 { ("5.3", 17, 7) } else { ("5.1 to 5.2", 16, 3) };
    let extent = |it: &Descriptor| {
        let state = match it.bits >> state_shift & state_mask {
            0 => {
                let size =
                    class_size(it.bits >> class_shift & 0xff, quantum).filter(|size| *size <= it.size)?;
                let free = it.bits >> (class_shift + 8) & ((1 << (page_bits - 2)) - 1);
                let used = if it.is_slab { (it.size / size).checked_sub(free)? * size } else { size };
                State::Active { used, is_slab: it.is_slab }
            }
            1 => State::Dirty,
            2 => State::Muzzy,
            3 => State::Retained,
            _ => return None,
        };
        Some(Extent { range: it.start..it.start + it.size, state })
    };
    let mut extents: Vec<Extent> = descriptors.iter().filter_map(extent).collect();
    extents.sort_unstable_by_key(|extent| extent.range.start);
    extents.dedup_by(|next, kept| next.range.start < kept.range.end);
    Some(Heap { unsettled: (descriptors.len() - extents.len()) as u64, extents, releases, is_whole: true })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_classes_are_those_of_the_manual() {
        let sizes = |quantum| (0..12).filter_map(|class| class_size(class, quantum)).collect::<Vec<_>>();
        assert_eq!(sizes(16), [8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224]);
        assert_eq!(sizes(8), [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128]);
        assert_eq!((class_size(36, 16), class_size(255, 16)), (Some(16 << 10), None));
    }

    #[test]
    fn a_slab_of_either_layout_and_quantum_is_read() {
        for (shift, class, pages, size) in [(18, 2, 3, 24), (20, 2, 1, 32), (20, 6, 7, 56)] {
            let slab = Descriptor {
                bits: 1 << 12 | class << shift | 5 << (shift + 8),
                start: 1 << 30,
                size: pages << 12,
                class,
                is_slab: true,
            };
            let dirty = Descriptor {
                bits: 1 << if shift == 20 { 17 } else { 16 },
                start: 2 << 30,
                size: 8192,
                class: 232,
                is_slab: false,
            };
            let states: Vec<_> =
                decode(&[dirty, slab], 12).unwrap().extents.iter().map(|it| it.state).collect();
            assert_eq!(
                states,
                [State::Active { used: (pages << 12) - 5 * size, is_slab: true }, State::Dirty]
            );
        }
    }
}
