//! What jemalloc's descriptors say of their extents.

use std::collections::BTreeMap;
use std::ops::Range;

use super::tree::Leaf;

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
    pub(super) decoder: Decoder,
    /// By the first page that each covers.
    pub(super) leaves: BTreeMap<u64, Leaf>,
}

/// The blocks of an extent that is in use.
pub(super) struct Block {
    pub range: Range<u64>,
    /// Of each.
    pub size: u64,
    /// How many slots are not in use.
    pub free: u64,
}

/// The first words of a descriptor, with what the tree says of it.
#[derive(Clone, Copy)]
pub struct Descriptor {
    pub bits: u64,
    /// A large block may begin anywhere in its first page.
    pub address: u64,
    pub size: u64,
    pub marks: Marks,
}

/// The size class of an extent and whether it is a slab, as the tree has them. They outlast the freeing of a slab.
#[derive(Clone, Copy)]
pub enum Marks {
    Packed {
        class: u64,
        is_slab: bool,
    },
    /// In a word of their own, which each release lays out in its way.
    Apart(u64),
}

/// Where some releases keep each field.
struct Layout {
    releases: &'static str,
    state_shift: u32,
    state_mask: u64,
    class_shift: u32,
    /// Set in an extent of the huge page allocator, whose free pages are in no extent.
    huge_page_bit: u64,
    apart: fn(u64) -> (u64, bool),
}

const LAYOUTS: [Layout; 2] = [
    Layout {
        releases: "5.1 to 5.2",
        state_shift: 16,
        state_mask: 3,
        class_shift: 18,
        huge_page_bit: 0,
        apart: |word| (word & 0xff, word >> 32 & 1 != 0),
    },
    Layout {
        releases: "5.3 to 5.4",
        state_shift: 17,
        state_mask: 7,
        class_shift: 20,
        huge_page_bit: 1 << 14,
        apart: |word| (word >> 5 & 0xff, word & 1 != 0),
    },
];

impl Layout {
    fn class(&self, descriptor: &Descriptor) -> u64 {
        descriptor.bits >> self.class_shift & 0xff
    }

    fn state(&self, descriptor: &Descriptor) -> u64 {
        descriptor.bits >> self.state_shift & self.state_mask
    }

    /// The class that the tree gives it, if it is a slab in use.
    fn slab_class(&self, descriptor: &Descriptor) -> Option<u64> {
        let (class, is_slab) = match descriptor.marks {
            Marks::Packed { class, is_slab } => (class, is_slab),
            Marks::Apart(word) => (self.apart)(word),
        };
        (is_slab && self.state(descriptor) == 0).then_some(class)
    }

    fn slabs<'a>(&self, all: &'a [Descriptor]) -> impl Iterator<Item = (&'a Descriptor, u64)> {
        all.iter().filter_map(|it| Some((it, self.slab_class(it)?)))
    }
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

/// The bytes of the one block of an extent that is no slab. From 5.3.1 that is whole pages, and its class is rounded up
/// from those. A small block that the profiler has sampled gets such an extent too.
fn large_block(class_size: u64, pages_size: u64, page: u64) -> Option<u64> {
    let is_small = class_size < 4 * page;
    let fits = is_small || (class_size / 4 * 3..=class_size).contains(&pages_size);
    fits.then_some(class_size.min(pages_size))
}

/// How one build lays out its descriptors and its blocks.
#[derive(Clone, Copy)]
pub(super) struct Decoder {
    layout: &'static Layout,
    quantum: u64,
    /// The bytes that a large extent has beyond its block.
    spare: u64,
    pub page_bits: u32,
}

impl Decoder {
    /// `None` unless it is in use, and makes sense.
    #[inline]
    pub fn blocks(&self, it: &Descriptor) -> Option<Block> {
        let (layout, page) = (self.layout, 1 << self.page_bits);
        let is_used =
            layout.state(it) == 0 && it.bits & layout.huge_page_bit == 0 && (it.address | it.size) >> 56 == 0;
        let size = class_size(layout.class(it), self.quantum).filter(|_| is_used)?;
        if layout.slab_class(it).is_none() {
            let size = large_block(size, it.size.checked_sub(self.spare)?, page).filter(|size| *size > 0)?;
            return Some(Block { range: it.address..it.address + size, size, free: 0 });
        }
        let free = it.bits >> (layout.class_shift + 8) & (page / 4 - 1);
        let range = it.address..it.address + it.size / size * size;
        (size <= it.size && free <= it.size / size).then_some(Block { range, size, free })
    }

    fn extent(&self, it: &Descriptor) -> Option<Extent> {
        let state = match self.layout.state(it) {
            0 => {
                let Block { range, size, free } = self.blocks(it)?;
                State::Active {
                    used: range.end - range.start - free * size,
                    is_slab: self.layout.slab_class(it).is_some(),
                }
            }
            1 => State::Dirty,
            2 => State::Muzzy,
            // The others are free too: pinned, or about to be merged.
            3..=6 => State::Retained,
            _ => return None,
        };
        let start = it.address & u64::MAX << self.page_bits;
        Some(Extent { range: start..start + it.size, state })
    }
}

/// The release and the quantum are those by which the slabs make sense. `None` unless nearly everything then does.
pub fn decode(descriptors: &[Descriptor], page_bits: u32) -> Option<Heap> {
    let page = 1 << page_bits;
    let agreeing =
        |it: &&Layout| it.slabs(descriptors).filter(|(slab, class)| it.class(slab) == *class).count();
    let layout = LAYOUTS.iter().max_by_key(agreeing)?;
    // A slab is the fewest pages that its blocks fill exactly.
    let fits =
        |slab: &Descriptor, size: u64| slab.size >> page_bits == size >> size.trailing_zeros().min(page_bits);
    let fitting = |quantum: &u64| {
        let slabs = layout.slabs(descriptors);
        slabs.filter(|(it, class)| class_size(*class, *quantum).is_some_and(|size| fits(it, size))).count()
    };
    let quantum = [8, 16].into_iter().max_by_key(fitting)?;
    let active = || descriptors.iter().filter(|it| layout.state(it) == 0);
    let size_of_class = |it: &Descriptor| class_size(layout.class(it), quantum);
    // Most builds give each large block a spare page, in which it begins at random.
    let shows_spare_page = |it: &Descriptor| {
        let is_larger = size_of_class(it).is_some_and(|size| size >= 4 * page && it.size == size + page);
        layout.slab_class(it).is_none() && (is_larger || !it.address.is_multiple_of(page))
    };
    let spare = if active().any(shows_spare_page) { page } else { 0 };
    let decoder = Decoder { layout, quantum, spare, page_bits };
    let extent = |it: &Descriptor| decoder.extent(it);
    // While a thread takes or frees an extent, that is active and has no class. It says nothing against the layout.
    let settled = || descriptors.iter().filter(|it| layout.state(it) != 0 || size_of_class(it).is_some());
    let unread: u64 = settled().filter(|it| extent(it).is_none()).map(|it| it.size).sum();
    let is_known = 2 * agreeing(&layout) > layout.slabs(descriptors).count()
        && unread <= settled().filter(|it| layout.state(it) == 0).map(|it| it.size).sum::<u64>() / 16;
    let mut extents: Vec<Extent> = descriptors.iter().filter_map(extent).collect();
    extents.sort_unstable_by_key(|extent| extent.range.start);
    extents.dedup_by(|next, kept| next.range.start < kept.range.end);
    let unsettled = (descriptors.len() - extents.len()) as u64;
    is_known.then_some(Heap {
        unsettled,
        extents,
        releases: layout.releases,
        is_whole: true,
        decoder,
        leaves: BTreeMap::new(),
    })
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

    fn slab(shift: u32, class: u64, pages: u64, marks: Marks) -> Descriptor {
        Descriptor {
            bits: 1 << 12 | class << shift | 5 << (shift + 8),
            address: 1 << 30,
            size: pages << 12,
            marks,
        }
    }

    fn other(bits: u64, address: u64, size: u64) -> Descriptor {
        Descriptor { bits, address, size, marks: Marks::Packed { class: 232, is_slab: false } }
    }

    fn states(descriptors: &[Descriptor]) -> Option<Vec<State>> {
        Some(decode(descriptors, 12)?.extents.iter().map(|it| it.state).collect())
    }

    #[test]
    fn a_slab_of_either_layout_and_quantum_is_read() {
        for (shift, class, pages, size) in [(18, 2, 3, 24), (20, 2, 1, 32), (20, 6, 7, 56)] {
            let (apart, dirty) =
                if shift == 20 { (class << 5 | 1, 1 << 17) } else { (class | 1 << 32, 1 << 16) };
            for marks in [Marks::Packed { class, is_slab: true }, Marks::Apart(apart)] {
                assert_eq!(
                    states(&[other(dirty, 2 << 30, 8192), slab(shift, class, pages, marks)]).unwrap(),
                    [State::Active { used: (pages << 12) - 5 * size, is_slab: true }, State::Dirty]
                );
            }
        }
    }

    #[test]
    fn freed_slabs_may_outnumber_the_others() {
        let marks = Marks::Packed { class: 2, is_slab: true };
        let freed = |n: u64| Descriptor { marks, ..other(1 << 17 | 232 << 20, n << 30, 4096) };
        let read = states(&[slab(20, 2, 1, marks), freed(2), freed(3)]).unwrap();
        assert_eq!(read[1..], [State::Dirty; 2]);
    }

    #[test]
    fn an_extent_that_is_being_freed_is_counted_and_the_rest_is_read() {
        let small = slab(20, 2, 1, Marks::Packed { class: 2, is_slab: true });
        let heap = decode(&[small, other(232 << 20, 2 << 30, 200 << 10)], 12).unwrap();
        assert_eq!((heap.extents.len(), heap.unsettled), (1, 1));
    }

    #[test]
    fn a_large_block_is_its_pages_and_nonsense_is_refused() {
        let class_of_80_kib = 45 << 20;
        let used = |bits, offset: u64, kib: u64| {
            let small = slab(20, 2, 1, Marks::Packed { class: 2, is_slab: true });
            match states(&[small, other(bits, (2 << 30) + offset, kib << 10)])?[..] {
                [_, State::Active { used, .. }] => Some(used >> 10),
                _ => None,
            }
        };
        assert_eq!(used(class_of_80_kib, 0, 84), Some(80));
        assert_eq!(used(class_of_80_kib, 0, 68), Some(68));
        assert_eq!(used(class_of_80_kib, 640, 72), Some(68));
        assert_eq!(used(class_of_80_kib, 0, 400), None);
        assert_eq!(used(class_of_80_kib | 1 << 14, 0, 84), None);
    }
}
