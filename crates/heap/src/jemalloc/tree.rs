//! Follows jemalloc's radix tree from its root to the descriptors of the extents.

use heaptrace_os::memory::Memory;

use super::extents::{Descriptor, Marks};
use super::roots::{ALIGNMENT, Roots, may_be_node, words};
use crate::reader::Reader;

/// Both numbers are chosen when jemalloc is built. On x86_64 it takes the address bits of the machine that builds it.
#[derive(Clone, Copy)]
pub struct Shape {
    address_bits: u32,
    pub page_bits: u32,
}

#[derive(Clone, Copy)]
pub struct Leaf {
    shape: Shape,
    address: u64,
    /// Its place in the node above it, in a tree of three levels.
    slot: u64,
}

#[derive(Clone, Copy)]
pub struct Entry {
    index: u64,
    descriptor: u64,
    marks: Marks,
}

impl Shape {
    pub fn all() -> impl Iterator<Item = Self> {
        let with_pages = |address_bits| [12, 14, 16].map(|page_bits| Self { address_bits, page_bits });
        [48, 57].into_iter().flat_map(with_pages)
    }

    /// How many bits of a page's number the middle level and the leaf take. A short tree has no middle level.
    fn level_bits(self) -> (u32, u32) {
        match self.address_bits - self.page_bits {
            bits @ ..=36 => (0, bits.div_ceil(2)),
            bits => ((bits + 1) / 3, bits.div_ceil(3)),
        }
    }

    /// An entry is one word if a size class fits above an address.
    fn entry_words(self) -> usize {
        if self.address_bits <= 56 { 1 } else { 2 }
    }

    pub fn leaves(self, memory: &dyn Memory, roots: &Roots) -> Vec<Leaf> {
        /// A leaf whose extents were all unmapped is empty, so the first alone does not rule a node out.
        const TRIED: usize = 4;
        let leaf = |slot, address| Leaf { shape: self, address, slot };
        let (middle_bits @ 1.., _) = self.level_bits() else {
            let leaves = roots.of_short_tree.iter().map(|address| leaf(0, *address));
            return leaves.filter(|leaf| leaf.is_one(memory)).collect();
        };
        let below = |node: u64| {
            let slots = slots(memory, node, 1 << middle_bits, 1).map(|(slot, [child, _])| leaf(slot, child));
            slots.take_while(|leaf| may_be_node(memory, leaf.address))
        };
        let nodes =
            roots.of_tall_tree.iter().filter(|it| below(**it).take(TRIED).any(|it| it.is_one(memory)));
        nodes.flat_map(|node| below(*node)).filter(|leaf| leaf.is_one(memory)).collect()
    }
}

/// The index and the words of each element of an array whose first word is not zero. It reads a page at a time.
fn slots(
    memory: &dyn Memory,
    array: u64,
    length: u64,
    width: usize,
) -> impl Iterator<Item = (u64, [u64; 2])> {
    const PAGE: u64 = 4096;
    let size = 8 * width as u64;
    let runs = memory.touched(array..array + size * length).into_iter();
    let pages = runs.flat_map(|run| {
        run.clone().step_by(PAGE as usize).map(move |start| start..run.end.min(start + PAGE))
    });
    pages.flat_map(move |page| {
        let (first, all) = ((page.start - array) / size, words(memory, page));
        let elements = (first..).zip(all.chunks_exact(width).map(|it| [it[0], it[width - 1]]));
        elements.filter(|(_, [word, _])| *word != 0).collect::<Vec<_>>()
    })
}

impl Leaf {
    /// Those that are in use.
    pub fn entries(self, memory: &dyn Memory) -> impl Iterator<Item = Entry> {
        let all = slots(memory, self.address, 1 << self.shape.level_bits().1, self.shape.entry_words());
        all.map(move |(index, words)| self.entry(index, words)).filter(|entry| entry.descriptor != 0)
    }

    fn entry(self, index: u64, [word, second]: [u64; 2]) -> Entry {
        let address_bits = self.shape.address_bits;
        match self.shape.entry_words() {
            1 => Entry {
                index,
                descriptor: word & ((1 << address_bits) - ALIGNMENT),
                marks: Marks::Packed { class: word >> address_bits, is_slab: word & 1 != 0 },
            },
            _ => Entry { index, descriptor: word, marks: Marks::Apart(second) },
        }
    }

    /// The first page that it covers, by any of its extents.
    pub fn first_page(self, descriptor: &Descriptor) -> u64 {
        descriptor.address >> self.shape.page_bits & u64::MAX << self.shape.level_bits().1
    }

    /// The descriptor of one entry, and its address. `Err` if the leaf ends before `index`.
    #[inline]
    pub(crate) fn descriptor(self, reader: &mut Reader, index: u64) -> Result<Option<(u64, Descriptor)>, ()> {
        let width = self.shape.entry_words() as u64;
        let at =
            (index >> self.shape.level_bits().1 == 0).then(|| self.address + 8 * width * index).ok_or(())?;
        let words = [reader.word(at).ok_or(())?, reader.word(at + 8 * (width - 1)).ok_or(())?];
        let Entry { descriptor: at, marks, .. } = self.entry(index, words);
        let Some(head) = (at != 0).then(|| reader.array::<24>(at)).flatten() else { return Ok(None) };
        let [bits, address, size]: [u64; 3] = bytemuck::cast(head);
        Ok(Some((at, Descriptor { bits, address, size: size & u64::MAX << self.shape.page_bits, marks })))
    }

    fn is_one(self, memory: &dyn Memory) -> bool {
        const TRIED: usize = 16;
        let (tried, mut found) = (self.entries(memory).take(TRIED).collect::<Vec<_>>(), Vec::new());
        let unsettled = self.describe(memory, &tried, &mut found);
        !found.is_empty() && unsettled as usize <= tried.len() / 4
    }

    /// Adds the descriptors of the extents that start at these entries. Gives how many lie in no extent at all.
    pub fn describe(self, memory: &dyn Memory, entries: &[Entry], found: &mut Vec<Descriptor>) -> u64 {
        /// No program maps memory above this unless it asks to.
        const USER_BITS: u32 = 48;
        let (page_bits, (middle_bits, leaf_bits)) = (self.shape.page_bits, self.shape.level_bits());
        let mut entries = entries.to_vec();
        entries.dedup_by_key(|entry| entry.descriptor);
        let pieces: Vec<_> = entries.iter().map(|entry| (entry.descriptor, size_of::<[u64; 3]>())).collect();
        let (mut heads, mut done) = (vec![[0u64; 3]; pieces.len()], 0);
        while done < pieces.len() {
            done += memory.read_pieces(&pieces[done..], bytemuck::cast_slice_mut(&mut heads[done..])) + 1;
        }
        let mut unsettled = 0;
        for (Entry { index, marks, .. }, [bits, address, size]) in entries.into_iter().zip(heads) {
            let (first, pages) = (address >> page_bits, size >> page_bits);
            match (self.slot << leaf_bits | index).wrapping_sub(first) % (1 << (middle_bits + leaf_bits)) {
                _ if first == 0 || pages == 0 || (address | size) >> USER_BITS != 0 => unsettled += 1,
                0 => found.push(Descriptor { bits, address, size: pages << page_bits, marks }),
                further => unsettled += u64::from(further >= pages),
            }
        }
        unsettled
    }
}
